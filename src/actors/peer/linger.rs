//! Callers who wait for a peer to acknowledge what completed requests depend on.

use slog::warn;

use super::{Peer, Peers};
use crate::actors::context::Context;
use crate::actors::message::Patience;
use crate::actors::time::Time;
use crate::request::Promise;
use crate::wire::PeerId;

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
    until: Time,
}

impl Linger {
    fn is_met(&self, cx: &Context) -> bool {
        cx.sessions.all[self.peer].acked() >= self.owed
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
        let Some(owed) = cx.session(id).owed() else { return };
        let (promised, until) =
            (cx.session(id).promised(), cx.now + cx.tunables.linger.saturating_sub(peer.silent_for));
        let linger = Linger { peer: id, done: done.split(), patience, owed, promised, until };
        match linger.has_run_out(peer, cx) {
            true => linger.done.fail(peer.error(&cx.own, UNACKED)),
            false => self.lingers.push(linger),
        }
    }

    /// A peer that is owed something is watched, so a tick comes to end a wait that runs out.
    #[cold]
    pub(super) fn end_lingers(&mut self, cx: &mut Context) {
        let is_over = |linger: &mut Linger| linger.is_met(cx) || linger.has_run_out(&self.all[linger.peer], cx);
        for linger in self.lingers.extract_if(.., is_over) {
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
