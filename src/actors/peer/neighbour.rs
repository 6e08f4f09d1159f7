//! Whether a peer on this host is alive. Its channel tells, so it is not pinged, and a dead rail costs it nothing.

use std::time::Duration;

use super::Peer;
use super::path::{Pace, Path};
use crate::actors::context::Context;
use crate::actors::session::Session;
use crate::actors::time::Time;
use crate::error::Error;
use crate::wire::Frame;

/// What errors call the way to such a peer.
const CHANNEL: &str = "shared memory";

/// Whether nothing between this device and the session's peer needs a rail.
pub(super) fn needs_no_rail(session: &mut Session) -> bool {
    session.is_shared() && session.channel.as_ref().is_some_and(|channel| !channel.has_stripes)
}

impl Peer {
    /// Like [`Self::tick`], for a peer that needs no rail.
    pub(super) fn tick_as_neighbour(&mut self, since: Time, cx: &mut Context) -> bool {
        let (pace, now, session) = (Pace::new(&cx.tunables), cx.now, cx.session(self.id));
        let pause = if session.has_unacked() { pace.brisk } else { pace.slow };
        if session.channel.as_mut().is_some_and(|channel| std::mem::take(&mut channel.is_heard)) {
            (self.answered_at, self.is_probed) = (Some(now), false);
            self.note_life(cx);
        }
        let silence = if self.is_probed { now.since(since) } else { Duration::ZERO };
        self.judge_silence(silence, Some(CHANNEL), cx);
        self.paths.iter_mut().for_each(Path::rest);
        let has_work = self.has_work(cx.session(self.id));
        if has_work && !self.is_probed && self.answered_at.is_none_or(|at| now.since(at) >= pause) {
            self.is_probed = true;
            cx.tell_peer(self.id, Frame::Probe {});
        }
        cx.session(self.id).watched = has_work;
        has_work
    }

    /// For a peer whose channel has hung up without a word.
    pub(in crate::actors) fn take_hang_up(&self, cx: &mut Context) {
        self.give_up_as(&format!("is gone: it has ended without closing its {CHANNEL}"), Error::into_final, cx);
    }
}
