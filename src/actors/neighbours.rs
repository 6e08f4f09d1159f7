//! The actor for peers on this host: it sets up a channel of shared memory with each, and holds its reading end.
//!
//! The writing end belongs to the peer's session. A peer with which no channel comes about stays on the rails.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use slog::{debug, warn};

use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, NeighbourMsg};
use crate::actors::time::Time;
use crate::fabric::shared::{Broker, Reader, Writer};
use crate::wire::{Frame, PeerId};

/// How often a thread that never sleeps looks for channels that have hung up, which takes a system call.
const HANG_UP_PAUSE: Duration = Duration::from_millis(2);

pub(super) struct Neighbour {
    pub(super) peer: PeerId,
    pub(super) reader: Reader,
    has_hung_up: bool,
}

#[derive(Default)]
pub(super) struct Neighbours {
    /// `None` if this device shares no memory.
    broker: Option<Broker>,
    pub(super) all: Vec<Neighbour>,
    has_hang_ups: bool,
    look_at: Time,
    has_warned: bool,
}

impl Neighbours {
    pub(super) fn new(broker: Option<Broker>) -> Self {
        Self { broker, ..Self::default() }
    }

    pub(super) fn handle(&mut self, msg: NeighbourMsg, cx: &mut Context) {
        let (NeighbourMsg::Meet(peer, _) | NeighbourMsg::Accept { peer, .. }) = msg;
        let lacks_channel = cx.sessions.all.get(peer).is_some_and(|session| session.channel.is_none());
        let Some(broker) = self.broker.as_mut().filter(|_| lacks_channel) else { return };
        let channel = match msg {
            // Only one of the two offers. A device's session with itself stays on the rails.
            NeighbourMsg::Meet(_, to) if to <= cx.own.incarnation => return,
            NeighbourMsg::Meet(_, to) => {
                broker.offer(peer, to).inspect(|made| made.iter().for_each(|_| cx.tell_peer(peer, Frame::Share {})))
            }
            NeighbourMsg::Accept { from, theirs, .. } => broker.accept(peer, from, theirs).map(Some),
        };
        match channel {
            Ok(channel) => channel.into_iter().for_each(|ends| self.add(peer, ends, cx)),
            Err(error) => self.note_failure(&error, cx),
        }
    }

    fn add(&mut self, peer: PeerId, (reader, writer): (Reader, Writer), cx: &mut Context) {
        self.all.push(Neighbour { peer, reader, has_hung_up: false });
        cx.session(peer).add_channel(writer);
        cx.sessions.touch(peer);
        cx.has_neighbours = true;
    }

    fn note_failure(&mut self, error: &io::Error, cx: &Context) {
        let words = "cannot share memory with a peer, so it is reached through the rails";
        // The peer has ended meanwhile, which has its own error.
        let is_gone = matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset);
        match is_gone || std::mem::replace(&mut self.has_warned, true) {
            true => debug!(cx.log, "{words}: {error}"),
            false => warn!(cx.log, "{words}: {error}"),
        }
    }

    /// Whether a channel has something to read, or room that is waited for.
    #[inline(always)]
    pub(super) fn has_events(&self, cx: &Context) -> bool {
        let has_room = |&peer: &PeerId| writer_of(peer, cx).is_none_or(Writer::has_gained_room);
        self.all.iter().any(|it| it.reader.has_record()) || cx.sessions.starved.iter().any(has_room)
    }

    /// Gives `resume` each peer whose channel had no room, and has gained some.
    #[inline(never)]
    pub(super) fn feed_starved(cx: &mut Context, mut resume: impl FnMut(PeerId)) {
        for at in (0..cx.sessions.starved.len()).rev() {
            let peer = cx.sessions.starved[at];
            match cx.sessions.all.get_mut(peer).and_then(|session| session.channel.as_mut()) {
                Some(channel) if !channel.writer.has_gained_room() => continue,
                Some(channel) => channel.is_starved = false,
                None => {}
            }
            cx.sessions.starved.swap_remove(at);
            cx.sessions.touch(peer);
            resume(peer);
        }
    }

    /// Follows the reading of the channels.
    #[inline(always)]
    pub(super) fn tend(&mut self, cx: &mut Context) {
        if cx.now >= self.look_at || self.has_hang_ups {
            self.end_channels(cx);
        }
    }

    #[inline(never)]
    fn end_channels(&mut self, cx: &mut Context) {
        self.look_for_hang_ups(cx);
        for ended in self.all.extract_if(.., |it| it.has_hung_up && !it.reader.has_record()) {
            self.broker.iter().for_each(|broker| broker.forget(&ended.reader));
            cx.tell_device(DeviceMsg::HungUp(ended.peer));
        }
        self.has_hang_ups = self.all.iter().any(|it| it.has_hung_up);
        cx.has_neighbours = !self.all.is_empty();
    }

    fn look_for_hang_ups(&mut self, cx: &Context) {
        self.look_at = cx.now + HANG_UP_PAUSE;
        let Some(broker) = &self.broker else { return };
        broker.stirred(|peer| {
            for neighbour in self.all.iter_mut().filter(|it| it.peer == peer) {
                neighbour.has_hung_up |= neighbour.reader.has_hung_up();
                self.has_hang_ups |= neighbour.has_hung_up;
            }
        });
    }

    pub(super) fn wait_fd(&self) -> Option<RawFd> {
        self.broker.as_ref().map(Broker::wait_fd)
    }

    /// Has the peers wake [`Self::wait_fd`]. False if there is work.
    pub(super) fn may_sleep(&mut self, cx: &Context) -> bool {
        self.look_for_hang_ups(cx);
        let is_still_full = |&peer: &PeerId| writer_of(peer, cx).is_some_and(Writer::may_sleep);
        !self.has_hang_ups
            && self.all.iter().all(|it| it.reader.may_sleep())
            && cx.sessions.starved.iter().all(is_still_full)
    }
}

fn writer_of(peer: PeerId, cx: &Context) -> Option<&Writer> {
    Some(&cx.sessions.all.get(peer)?.channel.as_ref()?.writer)
}
