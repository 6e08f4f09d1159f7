//! Passes on the rails' introductions, which `rail/writers.rs` explains.

use super::Device;
use crate::actors::context::Context;
use crate::actors::message::{RailMsg, TargetId};
use crate::wire::{Address, Epoch, Frame, PeerId, RailId};

impl Device {
    /// For a session that has just begun.
    pub(super) fn introduce_to(&mut self, peer: PeerId, cx: &mut Context) {
        for rail in cx.own.rail_ids() {
            if let Some((life, address)) = self.outbound[rail.index()] {
                cx.tell_peer(peer, Frame::Outbound { rail, life, address });
            }
        }
    }

    pub(super) fn relocate(&mut self, rail: RailId, life: Epoch, address: Address, cx: &mut Context) {
        self.outbound[rail.index()] = Some((life, address));
        self.broadcast(Frame::Outbound { rail, life, address }, cx);
    }

    /// Any of our rails may come to be paired with `writer`.
    pub(super) fn take_outbound(&self, peer: PeerId, writer: RailId, life: Epoch, address: Address, cx: &mut Context) {
        for rail in cx.own.rail_ids() {
            cx.tell_rail(rail, RailMsg::Admit { peer, writer, life, address: Box::new(address) });
        }
    }

    pub(super) fn take_admitted(&self, to: TargetId, writer: RailId, life: Epoch, cx: &mut Context) -> Option<()> {
        self.outbound.get(writer.index())?.map(|_| cx.tell_rail(writer, RailMsg::Admitted(to, life)))
    }

    pub(super) fn dismiss(&self, peer: PeerId, cx: &mut Context) {
        for rail in cx.own.rail_ids().filter(|rail| self.outbound[rail.index()].is_some()) {
            cx.tell_rail(rail, RailMsg::Dismiss(peer));
        }
    }
}
