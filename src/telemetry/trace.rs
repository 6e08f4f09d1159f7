//! Recordings as events in the Chrome JSON format, which Perfetto opens.

use std::collections::HashMap;
use std::fmt::Write;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use super::devices::{Devices, Trace};
use super::events::Event;
use super::report::{Description, Identity, Request};
use crate::request::RequestId;
use crate::wire::{Notice, PeerId};

/// Makes one file of the events of any number of runtimes. Each event is a line that ends in a comma.
pub fn document(events: &[u8]) -> Vec<u8> {
    [b"{\"traceEvents\":[\n", events.strip_suffix(b",\n").unwrap_or(events), b"\n]}\n"].concat()
}

/// Fails if no device has answered.
pub(super) fn events(devices: &Devices) -> Result<Vec<u8>, String> {
    let (traces, runtime, mut text) = (devices.traces(), devices.report(), String::new());
    if let (Some(Err(error)), true) = (traces.first(), traces.iter().all(Result::is_err)) {
        return Err(format!("no device gave its trace: {error}"));
    }
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let name = runtime.rank.map_or(host.clone(), |rank| format!("{host} rank {rank}"));
    emit(&mut text, json!({ "ph": "M", "name": "process_name", "args": { "name": name } }));
    for (trace, device) in traces.iter().zip(&runtime.devices) {
        let prefix = match runtime.number {
            0 => format!("{}:", device.name),
            number => format!("runtime {number}, {}:", device.name),
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let origin = now.saturating_sub(trace.as_ref().map_or(Duration::ZERO, |trace| trace.opened.elapsed()));
        let mut writer = Writer { text: &mut text, prefix, origin, spans: 0, open: HashMap::new() };
        match trace {
            Ok(trace) => writer.write(trace, device.activity.as_ref().map_or(&[], |it| &it.requests)),
            Err(error) => writer.instant(Duration::ZERO, "no trace", json!({ "reason": error })),
        }
    }
    Ok(text.into_bytes())
}

fn emit(text: &mut String, mut event: Value) {
    (event["pid"], event["tid"]) = (std::process::id().into(), std::process::id().into());
    _ = writeln!(text, "{event},");
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Span {
    Request(RequestId),
    Stripe(PeerId, Notice),
}

struct Writer<'a> {
    text: &'a mut String,
    prefix: String,
    /// When the device was opened, by the time of day, so that the traces of several ranks line up.
    origin: Duration,
    spans: u64,
    /// What each has in its first event, which its last must repeat.
    open: HashMap<Span, Value>,
}

impl Writer<'_> {
    fn write(&mut self, Trace { recording, .. }: &Trace, waiting: &[Request]) {
        let gone = recording.events.iter().filter_map(|(_, event)| match event {
            Event::PeerGone(id, identity) => Some((*id, &**identity)),
            _ => None,
        });
        let peers: HashMap<_, _> = recording.peers.iter().map(|(id, identity)| (*id, identity)).chain(gone).collect();
        let name = |peer: &PeerId| peers.get(peer).map(ToString::to_string);
        let oldest_kept = recording.events.first().filter(|_| recording.dropped > 0).map(|&(at, _)| at);
        if let Some(first) = oldest_kept {
            self.instant(first, "earlier events were dropped", json!({ "count": recording.dropped }));
        }
        if let Some(first) = oldest_kept.or(recording.late_start) {
            // What has waited longest matters most, and is the first to have been dropped.
            for request in waiting {
                let began = recording.taken_at.saturating_sub(Duration::from_secs_f64(request.age_seconds));
                if began < first {
                    self.begin_request(first, &request.what, request.peer.as_ref().map(Identity::to_string));
                }
            }
        }
        for &(at, ref event) in &recording.events {
            match event {
                Event::Posted(key, what, peer) => {
                    let span = self.begin_request(at, what, peer.as_ref().and_then(name));
                    self.open.insert(Span::Request(*key), span);
                }
                Event::Finished { key, succeeded } => {
                    self.end(at, Span::Request(*key), if *succeeded { "done" } else { "failed" });
                }
                Event::StripeSent { peer, stripe, rail, len } => {
                    let track = format!("stripe on {}", recording.rails[rail.index()]);
                    let span = self.begin(at, &track, json!({ "bytes": len, "peer": name(peer) }));
                    self.open.insert(Span::Stripe(*peer, *stripe), span);
                }
                Event::StripeEnded { peer, stripe, confirmed } => {
                    self.end(at, Span::Stripe(*peer, *stripe), if *confirmed { "confirmed" } else { "voided" });
                }
                Event::Path { peer, rail, up } => {
                    let args = json!({ "rail": recording.rails[rail.index()], "peer": name(peer) });
                    self.instant(at, if *up { "path up" } else { "path down" }, args);
                }
                Event::Fence(rail) => self.instant(at, "fence", json!({ "rail": recording.rails[rail.index()] })),
                Event::PeerGone(peer, identity) => {
                    let lost = self.open.keys().filter(|span| matches!(span, Span::Stripe(to, _) if to == peer));
                    lost.copied().collect::<Vec<_>>().into_iter().for_each(|span| self.end(at, span, "lost"));
                    self.instant(at, "peer gone", json!({ "peer": identity.to_string() }));
                }
            }
        }
        // Viewers draw an unfinished span up to the last event.
        self.instant(recording.taken_at, "trace taken", json!({}));
    }

    fn begin_request(&mut self, at: Duration, what: &Description, peer: Option<String>) -> Value {
        let mut args = json!({ "bytes": what.bytes, "tag": what.tag, "rank": what.rank, "peer": peer });
        args.as_object_mut().into_iter().for_each(|args| args.retain(|_, value| !value.is_null()));
        self.begin(at, what.kind.words(), args)
    }

    /// Spans overlap freely, so they are of the asynchronous kind. Perfetto gives each name a track.
    fn begin(&mut self, at: Duration, track: &str, args: Value) -> Value {
        self.spans += 1;
        // The origin keeps ids apart where containers repeat a pid.
        let (name, id) = (format!("{} {track}", self.prefix), format!("{:x}-{}", self.origin.as_nanos(), self.spans));
        let span = json!({ "cat": "multirail", "name": name, "id2": { "local": id } });
        self.emit(span.clone(), "b", at, args);
        span
    }

    /// Does nothing if the span's beginning has been dropped.
    fn end(&mut self, at: Duration, span: Span, outcome: &str) {
        self.open.remove(&span).into_iter().for_each(|span| self.emit(span, "e", at, json!({ "outcome": outcome })));
    }

    fn instant(&mut self, at: Duration, what: &str, args: Value) {
        self.emit(json!({ "cat": "multirail", "name": format!("{} {what}", self.prefix), "s": "p" }), "i", at, args);
    }

    fn emit(&mut self, mut event: Value, phase: &str, at: Duration, args: Value) {
        let microseconds = (self.origin + at).as_micros() as u64;
        (event["ph"], event["ts"], event["args"]) = (phase.into(), microseconds.into(), args);
        emit(self.text, event);
    }
}
