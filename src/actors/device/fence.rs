//! Making sure that no stripe can still land: by the sender's word, or failing that by a fence.
//!
//! A silent peer is told of a new endpoint only when it is heard again. Until then it cannot write there, so one
//! fence serves for all of its streams that close meanwhile.

use super::Device;
use crate::actors::context::Context;
use crate::actors::message::{Msg, RailMsg, ReceiverMsg, Reopened};
use crate::actors::time::Time;
use crate::telemetry::events::Event;
use crate::wire::{Address, Epoch, Frame, PeerId, RailId, RailSet, StreamId};

/// A rail's inbound endpoint, as peers have been told of it.
pub(super) struct Inbound {
    pub(super) epoch: Epoch,
    address: Address,
    resetting: bool,
}

impl Inbound {
    pub(super) fn first(address: Address) -> Self {
        Self { epoch: Epoch(0), address, resetting: false }
    }

    pub(super) fn frame(&self, rail: RailId) -> Frame {
        Frame::Inbound { rail, epoch: self.epoch, address: self.address }
    }
}

/// What keeps a closed receiver from giving its buffers back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Exposure {
    #[default]
    None,
    /// It waits until this time for the sender's `Close`.
    Draining(Time),
    /// It waits for these rails to be reset.
    Fencing(RailSet),
}

impl Device {
    /// Ends `epoch`, unless it is over or about to be.
    pub(super) fn fence(&mut self, rail: RailId, epoch: Epoch, cx: &mut Context) {
        if let Some(inbound) = self.inbound.get_mut(rail.index()).filter(|it| it.epoch == epoch && !it.resetting) {
            inbound.resetting = true;
            self.counters.rails[rail.index()].fences += 1;
            cx.trace(|| Event::Fence(rail));
            cx.journal.remember(format!("fence: {}", cx.own.rails[rail.index()].name));
            cx.tell_rail(rail, RailMsg::Reset);
        }
    }

    /// `None` if there is no such rail.
    pub(in crate::actors) fn is_current(&self, rail: RailId, epoch: Epoch) -> Option<bool> {
        Some(self.inbound.get(rail.index())?.epoch == epoch)
    }

    /// For a stripe that a frame announces.
    pub(in crate::actors) fn count_write(&mut self, rail: RailId) {
        self.wrote[rail.index()] += 1;
    }

    pub(super) fn start_epoch(&mut self, Reopened { rail, epoch, address, keys }: Reopened, cx: &mut Context) {
        self.inbound[rail.index()] = Inbound { epoch, address, resetting: false };
        for peer in self.peers.all.values_mut().filter(|peer| peer.bound.is_some()) {
            match peer.is_silent(cx) || !peer.untold.is_empty() {
                true => peer.untold.insert(rail),
                false => cx.tell_peer(peer.id, self.inbound[rail.index()].frame(rail)),
            }
        }
        for (region, key) in keys {
            self.rekey(rail, region, key, cx);
        }

        let mut fenced = Vec::new();
        for (id, end) in &mut self.ends {
            if let Exposure::Fencing(rails) = &mut end.exposure {
                rails.remove(rail);
                fenced.extend(rails.is_empty().then_some(StreamId(id as u16)));
            }
        }
        fenced.into_iter().for_each(|stream| self.end_exposure(stream, cx));
    }

    /// For a peer that has been heard.
    pub(super) fn tell_untold(&mut self, id: PeerId, cx: &mut Context) {
        let untold = std::mem::take(&mut self.peers.all[id].untold);
        if !untold.is_empty() {
            untold.iter().for_each(|rail| cx.tell_peer(id, self.inbound[rail.index()].frame(rail)));
            self.share_keys_again(id, untold, cx);
        }
    }

    /// Whether every endpoint that the stream's sender knows of has been closed.
    fn is_shut_out(&mut self, stream: StreamId) -> bool {
        let peer = self.end(stream).peer.and_then(|id| self.peers.all.get(id));
        peer.is_some_and(|peer| peer.untold == RailSet::first(self.inbound.len()))
    }

    pub(super) fn start_drain(&mut self, stream: StreamId, cx: &mut Context) {
        if self.is_shut_out(stream) {
            return cx.send(Msg::Receiver(stream, ReceiverMsg::Fenced));
        }
        let until = cx.wake_at(cx.now + cx.tunables.path_timeout);
        self.end(stream).exposure = Exposure::Draining(until);
        self.drains.push_back((until, stream));
    }

    pub(super) fn end_drains(&mut self, cx: &mut Context) {
        while let Some(&(until, stream)) = self.drains.front().filter(|&&(until, _)| until <= cx.now) {
            self.drains.pop_front();
            if self.ends.get(usize::from(stream.0)).is_some_and(|end| end.exposure == Exposure::Draining(until)) {
                match self.is_shut_out(stream) {
                    true => self.end_exposure(stream, cx),
                    false => self.fence_if_draining(stream, cx),
                }
            }
        }
    }

    /// A reset that is already under way will do: the sender learns its new address only after the
    /// stream's `Close`, or never.
    pub(super) fn fence_if_draining(&mut self, stream: StreamId, cx: &mut Context) {
        if matches!(self.end(stream).exposure, Exposure::Draining(_)) {
            self.end(stream).exposure = Exposure::Fencing(RailSet::first(self.inbound.len()));
            cx.own.rail_ids().for_each(|rail| self.fence(rail, self.inbound[rail.index()].epoch, cx));
        }
    }

    pub(super) fn end_exposure(&mut self, stream: StreamId, cx: &mut Context) {
        if std::mem::take(&mut self.end(stream).exposure) != Exposure::None {
            cx.send(Msg::Receiver(stream, ReceiverMsg::Fenced));
        }
        self.free_if_done(stream, cx);
    }
}
