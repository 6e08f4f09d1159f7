//! The ranks that share windows, as one of them knows them.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use slog::warn;

use super::super::abort::{self, Countdown, Hidden};
use super::super::logger::LOG;
use super::super::setup::Id;
use super::super::status::{Failure, Outcome};
use super::requests::{Requests, Work};
use super::ring::Ring;
use crate::api::{Device, Handle, Listener, RawRegion, Span, Window, WindowKey, WindowPeer};
use crate::error::Error;

/// The ring is looked at on one in this many calls for progress.
const RING_CHECK_EVERY: u32 = 1024;

/// An offset in a registration, which stands for the same one on every rank.
pub(super) type Place = (Id, u64);

pub(super) struct Group {
    pub(super) device: Device,
    /// Held for all of a registration, which waits for the other ranks. `None` once the group is closed.
    ring: Mutex<Option<Ring>>,
    /// Never held while waiting, since the data path needs it.
    state: Mutex<State>,
    passes: AtomicU32,
    has_failed: AtomicBool,
    /// NCCL asks for its errors, and so passes them on to the program.
    is_asked: AtomicBool,
}

#[derive(Default)]
struct State {
    requests: Requests,
    peers: Peers,
    windows: Windows,
    countdown: Option<Arc<Countdown>>,
}

#[derive(Default)]
struct Peers {
    handles: Vec<Handle>,
    /// Each is made for its first request.
    reached: FxHashMap<u32, WindowPeer>,
    /// A rank that the ring has found dead. A first request to it would wait for the peer timeout.
    dead: Option<(usize, Error)>,
}

/// This rank's window for each registration, and the keys of all by rank.
#[derive(Default)]
struct Windows(FxHashMap<Id, (Window, Vec<WindowKey>)>);

impl Peers {
    fn get(&mut self, rank: u32, device: &Device) -> Outcome<&WindowPeer> {
        if let Some((_, error)) = self.dead.as_ref().filter(|(dead, _)| *dead == rank as usize) {
            return Err(error.clone().into());
        } else if !self.reached.contains_key(&rank) {
            self.reached.insert(rank, device.window_peer(self.handle(rank)?, format!("rank {rank}"))?);
        }
        Ok(&self.reached[&rank])
    }

    fn handle(&self, rank: u32) -> Outcome<&Handle> {
        let absent = || Failure::argument(format!("there is no rank {rank} in a group of {}", self.handles.len()));
        self.handles.get(rank as usize).ok_or_else(absent)
    }
}

impl Windows {
    /// `name` is that of the argument.
    fn get(&self, id: Id, name: &str) -> Outcome<&(Window, Vec<WindowKey>)> {
        self.0.get(&id).ok_or_else(|| Failure::argument(format!("{name} is not a registration of this group")))
    }

    /// The `rank` exists.
    fn span(&self, local: Place, remote: Place, len: usize, rank: u32) -> Outcome<Span<'_>> {
        let (window, key) =
            (&self.get(local.0, "the local handle")?.0, self.get(remote.0, "the remote handle")?.1[rank as usize]);
        Ok(Span { local: (window, local.1), remote: (key, remote.1), len })
    }
}

impl Group {
    /// Blocks until this rank's two neighbours have called it too.
    pub(super) fn join(
        listener: &Listener,
        handles: Vec<Handle>,
        rank: usize,
        patience: Option<Duration>,
    ) -> Outcome<Self> {
        let device = listener.device().clone();
        let ring = Mutex::new(Some(Ring::join(&device, listener, &handles, rank, patience)?));
        let state = Mutex::new(State { peers: Peers { handles, ..Peers::default() }, ..State::default() });
        let (passes, has_failed, is_asked) = Default::default();
        Ok(Self { device, ring, state, passes, has_failed, is_asked })
    }

    /// Blocks until every rank has registered. What can fail here alone comes first, since NCCL then tries again.
    pub(super) fn register(&self, region: Option<RawRegion>) -> Outcome<Id> {
        let (window, id) = (self.device.window(region)?, Id::fresh());
        let closed = || Failure::usage("the group is closed");
        let items = self.ring.lock().as_mut().ok_or_else(closed)?.gather(&window.key().to_bytes())?;
        let keys = items.iter().map(|item| WindowKey::from_bytes(item)).collect::<Option<_>>();
        let keys = keys.ok_or_else(|| Failure::usage("a rank has sent something other than the key of a window"))?;
        self.state.lock().windows.0.insert(id, (window, keys));
        Ok(id)
    }

    pub(super) fn deregister(&self, id: Id) -> Outcome {
        self.drain();
        let window = self.state.lock().windows.0.remove(&id);
        window.map(drop).ok_or_else(|| Failure::argument("`mhandle` is not a registration of this group"))
    }

    /// A kernel need not wait for its last signals, and NCCL does not either, but their targets do.
    pub(super) fn drain(&self) {
        let drains = Vec::from_iter(self.state.lock().peers.reached.iter().map(|(&rank, peer)| (rank, peer.drain())));
        for (rank, drain) in drains {
            if let Err(error) = drain.wait() {
                let cause = format!("signals to rank {rank} may be lost: {error}");
                warn!(LOG, "{cause}");
                self.give_up(&cause);
            }
        }
    }

    /// Lets go of everything, even if NCCL still holds a context.
    pub(super) fn close(&self) {
        self.drain();
        let state = std::mem::take(&mut *self.state.lock());
        let ring = self.ring.lock().take();
        drop((state, ring));
    }

    /// With no bytes to move, `from` and `to` are not looked at. A `signal` has its amount.
    pub(super) fn put(
        &self,
        from: Place,
        to: Place,
        len: usize,
        rank: u32,
        signal: Option<(Place, u64)>,
    ) -> Outcome<Id> {
        let State { requests, peers, windows, .. } = &mut *self.state.lock();
        requests.add(rank, || {
            let peer = peers.get(rank, &self.device)?;
            let data = (len > 0).then(|| windows.span(from, to, len, rank)).transpose()?;
            let signal = signal.map(|((id, offset), amount)| {
                windows.get(id, "the signal's handle").map(|(_, keys)| (keys[rank as usize], offset, amount))
            });
            Ok(Work::Put(peer.put(data, signal.transpose()?)?))
        })
    }

    pub(super) fn get(&self, from: Place, to: Place, len: usize, rank: u32) -> Outcome<Id> {
        let State { requests, peers, windows, .. } = &mut *self.state.lock();
        requests.add(rank, || {
            let peer = peers.get(rank, &self.device)?;
            Ok(if len == 0 { Work::Over(Ok(())) } else { Work::Get(peer.get(windows.span(to, from, len, rank)?)?) })
        })
    }

    pub(super) fn flush(&self, rank: u32) -> Outcome<Id> {
        let mut state = self.state.lock();
        state.peers.handle(rank)?;
        state.requests.add_flush(rank)
    }

    pub(super) fn test(&self, request: Id) -> Outcome<bool> {
        self.state.lock().requests.test(request)
    }

    pub(super) fn progress(&self) -> Outcome {
        if self.passes.fetch_add(1, Ordering::Relaxed).is_multiple_of(RING_CHECK_EVERY) {
            self.check_ring();
        }
        Ok(self.device.progress()?)
    }

    pub(super) fn has_failed(&self) -> bool {
        self.is_asked.store(true, Ordering::Relaxed);
        self.check_ring();
        self.has_failed.load(Ordering::Relaxed)
    }

    /// This rank may have no more use for the dead one, so the process goes on.
    fn check_ring(&self) {
        let mut ring = self.ring.try_lock();
        let Some(ring) = ring.as_deref_mut().and_then(Option::as_mut) else { return };
        let Some(fault) = ring.check().filter(|_| !self.has_failed.swap(true, Ordering::Relaxed)) else { return };
        let cause = format!("a wait for a signal may never end: {}", fault.1);
        self.state.lock().peers.dead = Some(fault.clone());
        warn!(LOG, "{cause}");
        abort::abort_if_asked(&cause);
        if ring.is_witness && !self.is_asked.load(Ordering::Relaxed) {
            // NCCL's log is off unless the user has asked for it.
            _ = writeln!(io::stderr(), "multirail: {cause}");
        }
    }

    /// Tells the other ranks that signals of this one will not come. If a rank has died, that is what they hear.
    fn give_up(&self, cause: &str) {
        self.check_ring();
        if !self.has_failed.swap(true, Ordering::Relaxed) {
            // A registration that holds the ring is waiting on it, and passes on what it hears.
            self.ring.try_lock().as_deref().and_then(Option::as_ref).inspect(|ring| ring.give_up(cause));
        }
    }

    /// For a call on the data path, whose failure ends NCCL's thread.
    pub(super) fn note_failure(&self, cause: &str) {
        self.give_up(cause);
        let countdown = &mut self.state.lock().countdown;
        if countdown.is_none() && !self.is_asked.load(Ordering::Relaxed) {
            *countdown = Countdown::start(cause, Hidden::Put);
        }
    }
}
