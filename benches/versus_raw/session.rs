//! One side's part in the measurement. Both sides take the same steps, in step.

use std::io::stdout;
use std::time::Duration;

use multirail::units::format_duration;
use multirail::{Config, DeviceInfo, Runtime};

use crate::exchange::{Link, Traffic, WINDOW, calibrate};
use crate::nccl::Nccl;
use crate::processes::{Channel, Side};
use crate::puts::Puts;
use crate::raw::Raw;
use crate::rows::{Contender, HEADING, Measure, Row};
use crate::watchdog::Watchdog;
use crate::{Options, Result, console, pattern};

/// How much longer than planned one run may take.
pub(crate) const OVERRUN_MAX: Duration = Duration::from_secs(30);

struct Session {
    side: Side,
    channel: Channel,
    watchdog: Watchdog,
    nccl: Nccl,
    /// Only if a row needs it, since a host with a GPU may not offer it.
    puts: Option<Puts>,
    raw: Raw,
    runs: u64,
}

pub(crate) fn run(options: &Options, side: Side) -> Result<()> {
    let watchdog = Watchdog::start(OVERRUN_MAX + 4 * options.time)?;
    watchdog.begin("connecting");
    let rows = options.rows_between_processes();
    let room = rows.iter().map(|row| row.shape().room).max().unwrap_or_default();
    // multirail places its threads on the cores that it was started with.
    if !options.spread {
        side.pin()?;
    }
    let (channel, device) = (Channel::inherited()?, first_device()?);
    let nccl = Nccl::connect(side.name(), room, |handle| channel.trade(&handle, || Ok(())))?;
    side.pin()?;
    let raw = Raw::connect(&channel, &device, &nccl.outbound.arena, &nccl.inbound.arena)?;
    let has_puts = rows.iter().any(|row| matches!(row.contenders().0, Contender::Puts));
    let puts = has_puts.then(|| Puts::join(side, &channel, &nccl.outbound.arena, &nccl.inbound.arena)).transpose()?;
    let mut session = Session { side, channel, watchdog, nccl, puts, raw, runs: 0 };

    let print = |text: &str| if side == Side::First { console::deliver(stdout(), text) } else { Ok(()) };
    print(&preamble(options, &device)?)?;
    for row in rows {
        print(&session.compare(row, options)?)?;
    }
    session.watchdog.begin("closing");
    session.raw.close()?;
    session.puts.map(Puts::close).transpose()?;
    session.nccl.close()
}

/// The device that the plugin will find too.
fn first_device() -> Result<DeviceInfo> {
    let runtime = Runtime::new(Config::load()?, slog::Logger::root(slog::Discard, slog::o!()))?;
    Ok(runtime.devices()[0].info().clone())
}

fn preamble(options: &Options, device: &DeviceInfo) -> Result<String> {
    let (DeviceInfo { name, provider, protocol, .. }, version) = (device, libfabric_sys::library()?.version);
    let (major, minor, pairs, time) = (version >> 16, version & 0xffff, options.pairs, format_duration(options.time));
    let build = if cfg!(debug_assertions) { "; A DEBUG BUILD" } else { "" };
    let fabric = format!("libfabric {major}.{minor}, provider {provider} on {name}, protocol {protocol}");
    Ok(format!("{fabric}; {pairs} x {time}{build}\n{HEADING}"))
}

impl Session {
    /// The lines of the table for `row`.
    fn compare(&mut self, row: Row, options: &Options) -> Result<String> {
        let (ours, baselines) = row.contenders();
        let mut entries = Vec::new();
        for contender in baselines.iter().copied().chain([ours]) {
            entries.push((
                contender,
                calibrate(options.time, |count| self.checked_run(row, contender, count))?,
                Vec::new(),
            ));
        }
        // multirail runs between its baselines, and the order flips, so that drift favours nobody.
        let last = entries.len() - 1;
        let mut order: Vec<_> = (0..last).collect();
        order.insert(1, last);
        for _ in 0..options.pairs {
            for &index in &order {
                let (contender, count, figures) = &mut entries[index];
                figures.push(row.figure(*count, self.checked_run(row, *contender, *count)?));
            }
            order.reverse();
        }
        let lines =
            entries[..last].iter().map(|(baseline, _, theirs)| row.line(baseline.name(), &entries[last].2, theirs));
        Ok(lines.collect())
    }

    /// The first side's time for `count` messages. Each run, direction and slot has bytes of its own.
    fn checked_run(&mut self, row: Row, contender: Contender, count: usize) -> Result<Duration> {
        let activity = format!("measuring {} with {}", row.name(), contender.name());
        self.watchdog.begin(&activity);
        self.runs += 1;
        let forth = Traffic { shape: row.shape(), count };
        let (outbound, inbound) = row.exchange().traffic(forth, self.side);
        let (ours, theirs) = (2 * self.runs + self.side as u64, 2 * self.runs + 1 - self.side as u64);
        let slots = |traffic: Traffic, flow: u64| (0..traffic.count.min(WINDOW)).zip(flow * WINDOW as u64..);

        for (slot, message) in slots(outbound, ours) {
            // SAFETY: the last run has ended on both sides, and this one has not begun.
            pattern::fill(unsafe { self.nccl.outbound.arena.slot(outbound.shape.size, slot) }, message);
        }
        for (slot, message) in slots(inbound, theirs) {
            // SAFETY: as above.
            let room = unsafe { self.nccl.inbound.arena.slot(inbound.shape.room, slot) };
            pattern::spoil(&mut room[..inbound.shape.size], message);
        }
        let elapsed = match contender {
            Contender::Stream => timed(&mut self.nccl, row, forth, self.side, &self.channel),
            Contender::Puts => timed(self.puts.as_mut().expect("a row has puts"), row, forth, self.side, &self.channel),
            Contender::Raw(verb) => {
                // Small messages gain nothing from more rails, and polling those would slow the baseline.
                let rails_max = if row.measure() == Measure::Bandwidth { usize::MAX } else { 1 };
                // SAFETY: `run` has connected with these arenas.
                let mut link =
                    unsafe { self.raw.link(verb, rails_max, &self.nccl.outbound.arena, &self.nccl.inbound.arena) };
                timed(&mut link, row, forth, self.side, &self.channel)
            }
        }
        .map_err(|error| format!("{error} while {activity}"))?;
        for (slot, message) in slots(inbound, theirs) {
            // SAFETY: the run has ended on both sides, and the next one waits for this side.
            let room = unsafe { self.nccl.inbound.arena.slot(inbound.shape.room, slot) };
            if let Some(offset) = pattern::first_wrong(&room[..inbound.shape.size], message) {
                return Err(format!("byte {offset} of slot {slot} is wrong after {activity}").into());
            }
        }
        Ok(elapsed)
    }
}

/// Starts and ends together with the other side.
fn timed(link: &mut impl Link, row: Row, forth: Traffic, side: Side, channel: &Channel) -> Result<Duration> {
    channel.trade(&(), || Ok(()))?;
    let ours = row.exchange().run(link, forth, side)?;
    let theirs = channel.trade(&ours, || link.idle())?;
    Ok(if side == Side::First { ours } else { theirs })
}
