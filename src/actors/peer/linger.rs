//! Callers who wait for a peer to acknowledge what completed requests depend on.

use slog::warn;

use super::{Peer, Peers};
use crate::actors::context::Context;
use crate::actors::message::Patience;
use crate::actors::time::Time;
use crate::request::Promise;
use crate::wire::{Frame, PeerId};

const UNACKED: &str = "has not acknowledged the last messages yet";

/// How many path timeouts of silence end a brief wait.
const BRIEF_TIMEOUTS: u32 = 2;

pub(super) struct Linger {
    pub(super) peer: PeerId,
    pub(super) done: Promise<()>,
    patience: Patience,
    owed: u64,
    /// The part of that on which completed sends depend.
    promised: u64,
    /// Once all that is in a channel: the records that the peer must have read.
    records: Option<u64>,
    until: Time,
}

impl Linger {
    fn is_met(&mut self, cx: &Context) -> bool {
        let session = &cx.sessions.all[self.peer];
        session.acked() >= self.owed
            && (self.patience != Patience::Linger
                || session.has_read(*self.records.get_or_insert(session.unread().unwrap_or(0))))
    }

    fn has_run_out(&self, peer: &Peer, cx: &Context) -> bool {
        match self.patience {
            Patience::Brief => cx.now >= self.until || peer.silent_for >= BRIEF_TIMEOUTS * cx.tunables.path_timeout,
            Patience::Linger => cx.now >= self.until,
            Patience::Full => cx.now >= self.until && cx.sessions.all[self.peer].acked() >= self.promised,
        }
    }
}

impl Peers {
    /// The time that the peer has been silent counts, so closing many streams to a dead one waits only once.
    pub(super) fn start_linger(&mut self, id: PeerId, patience: Patience, done: &Promise<()>, cx: &mut Context) {
        let Some(peer) = self.all.get(id) else { return };
        let session = cx.session(id);
        let asks_for_reading = patience == Patience::Linger && session.has_joined_channel() && session.may_lose_sends();
        let Some(owed) = session.owed().or(asks_for_reading.then_some(0)) else { return };
        if asks_for_reading {
            cx.tell_peer(id, Frame::Probe {});
        }
        let (promised, until) =
            (cx.session(id).promised(), cx.now + cx.tunables.linger.saturating_sub(peer.silent_for));
        let linger = Linger { peer: id, done: done.split(), patience, owed, promised, records: None, until };
        match linger.has_run_out(peer, cx) {
            true => linger.done.fail(peer.error(&cx.own, UNACKED)),
            false => self.lingers.push(linger),
        }
    }

    /// A peer that is owed something is watched, so a tick comes to end a wait that runs out.
    #[cold]
    pub(super) fn end_lingers(&mut self, cx: &mut Context) {
        let is_over = |linger: &mut Linger| linger.is_met(cx) || linger.has_run_out(&self.all[linger.peer], cx);
        for mut linger in self.lingers.extract_if(.., is_over) {
            if linger.is_met(cx) {
                linger.done.keep(());
                continue;
            }
            let error = self.all[linger.peer].error(&cx.own, UNACKED);
            if linger.patience == Patience::Linger {
                warn!(cx.log, "{error}");
            }
            linger.done.fail(error);
        }
    }
}
