//! Introductions, for a provider whose targets take writes only from addresses that they know.
//!
//! Each life of an outbound endpoint is announced to every peer, and its stripes to a peer's rail
//! wait until that rail has answered.

use slog::debug;

use super::Rail;
use crate::actors::context::Context;
use crate::actors::message::{DeviceMsg, Msg, PeerMsg, TargetId};
use crate::fabric::{Destination, Fabric};
use crate::wire::{Address, Epoch, Frame, PeerId, RAILS_MAX, RailId};

/// What a rail and one peer know of each other. Both are indexed by the peer's rails.
#[derive(Default)]
pub(super) struct Acquaintance {
    /// Its present outbound endpoint, and the one before, whose last stripes may still be on their way.
    writers: [[Option<Destination>; 2]; RAILS_MAX],
    /// The life of our outbound endpoint that it knows.
    admitted: [Option<Epoch>; RAILS_MAX],
}

impl<F: Fabric + ?Sized> Rail<F> {
    #[inline]
    pub(super) fn is_admitted(&self, to: TargetId) -> bool {
        self.acquaintances.as_ref().is_none_or(|all| {
            all.get(&to.peer).is_some_and(|it| it.admitted[to.rail.index()] == Some(self.endpoints.outbound_life))
        })
    }

    pub(super) fn admit(&mut self, peer: PeerId, writer: RailId, life: Epoch, address: &Address, cx: &mut Context) {
        let Some(all) = &mut self.acquaintances else { return };
        let new = self.fabric.resolve(address).inspect_err(|error| debug!(cx.log, "cannot admit {address:?}: {error}"));
        let known = &mut all.entry(peer).or_default().writers[writer.index()];
        known[1].into_iter().for_each(|old| self.fabric.forget(old));
        *known = [new.clone().ok(), known[0]];
        if new.is_ok() {
            cx.send(Msg::Peer(peer, PeerMsg::Send(Frame::Admitted { rail: self.ledger.rail, writer, life })));
        }
    }

    pub(super) fn admitted(&mut self, to: TargetId, life: Epoch) {
        let Some(all) = &mut self.acquaintances else { return };
        all.entry(to.peer).or_default().admitted[to.rail.index()] = Some(life);
        self.index.get(to).into_iter().for_each(|at| self.ledger.targets[at].retry.reset());
    }

    pub(super) fn dismiss(&mut self, peer: PeerId) {
        let gone = self.acquaintances.as_mut().and_then(|all| all.remove(&peer));
        gone.iter().flat_map(|it| it.writers).flatten().flatten().for_each(|writer| self.fabric.forget(writer));
    }

    /// Follows the opening of a new outbound endpoint.
    pub(super) fn introduce(&mut self, cx: &mut Context) {
        if self.acquaintances.is_some() {
            self.endpoints.outbound_life.0 += 1;
            let address = Box::new(self.fabric.outbound_address());
            cx.tell_device(DeviceMsg::Relocated(self.ledger.rail, self.endpoints.outbound_life, address));
        }
    }
}
