//! Registrations on all rails, and which peers hold their keys.

use std::sync::Arc;

use super::Device;
use crate::actors::Context;
use crate::actors::rail::RailMsg;
use crate::actors::stream::Remote;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::slot::Promise;
use crate::wire::{Advert, Frame, Modes, PeerId, RAILS_MAX, RailId, RegionId, RemoteKey};

/// The most registrations that a device may have.
pub(in crate::actors) const REGIONS_MAX: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Region {
    keys: [Option<RemoteKey>; RAILS_MAX],
    pub(super) peers: Vec<PeerId>,
    pending: Option<Pending>,
}

/// A registration that some rails have yet to answer.
struct Pending {
    rails: usize,
    error: Option<Error>,
    done: Promise<()>,
}

impl Device {
    pub(super) fn register(&mut self, memory: &Arc<Memory>, done: Promise<()>, cx: &mut Context<'_>) {
        if self.regions.len() == REGIONS_MAX {
            return done.fail(Error::new(ErrorKind::Limit, format!("a device takes {REGIONS_MAX} registrations")));
        }
        let pending = Some(Pending { rails: self.own.rails.len(), error: None, done });
        self.regions.insert(memory.id(), Region { pending, ..Region::default() });
        self.own.rail_ids().for_each(|rail| cx.tell_rail(rail, RailMsg::Register(memory.clone())));
    }

    pub(super) fn registered(
        &mut self,
        rail: RailId,
        id: RegionId,
        key: Result<Option<RemoteKey>>,
        cx: &mut Context<'_>,
    ) {
        let Some(Region { keys, pending: Some(pending), .. }) = self.regions.get_mut(&id) else { return };
        match key {
            Ok(key) => keys[rail.index()] = key,
            Err(error) => _ = pending.error.get_or_insert(error),
        }
        pending.rails -= 1;
        match self.regions.get_mut(&id).and_then(|region| region.pending.take_if(|pending| pending.rails == 0)) {
            Some(Pending { error: Some(error), done, .. }) => {
                self.deregister(id, done.split(), cx);
                done.fail(error);
            }
            Some(Pending { done, .. }) => done.keep(()),
            None => {}
        }
    }

    pub(super) fn deregister(&mut self, region: RegionId, done: Promise<()>, cx: &mut Context<'_>) {
        for id in self.regions.remove(&region).unwrap_or_default().peers {
            self.peers.get_mut(&id).map(|peer| peer.regions.remove(&region));
            self.push(id, &Frame::Forget { region }, cx);
        }
        self.own.rail_ids().for_each(|rail| cx.tell_rail(rail, RailMsg::Deregister(region, done.split())));
        done.keep(());
    }

    /// Keys go to a peer once, ahead of the first advert that needs them, which keeps adverts small.
    pub(super) fn advertise(&mut self, to: Remote, advert: Advert, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get_mut(&to.peer) else { return };
        let writes = peer.bound.is_some_and(|(_, mode)| mode != Modes::TAGGED);
        if writes
            && !peer.regions.contains(&advert.region)
            && let Some(region) = self.regions.get_mut(&advert.region)
        {
            peer.regions.insert(advert.region);
            region.peers.push(to.peer);
            for (rail, key) in self.own.rail_ids().zip(region.keys) {
                key.inspect(|&key| self.push(to.peer, &Frame::Key { region: advert.region, rail, key }, cx));
            }
        }
        self.push(to.peer, &Frame::Advert { stream: to.stream, advert }, cx);
    }

    /// Passes on a region's key for a rail's new epoch.
    pub(super) fn rekey(&mut self, rail: RailId, id: RegionId, key: Option<RemoteKey>, cx: &mut Context<'_>) {
        let Some(region) = self.regions.get_mut(&id) else { return };
        region.keys[rail.index()] = key;
        if let Some(key) = key {
            region
                .peers
                .clone()
                .into_iter()
                .for_each(|peer| self.push(peer, &Frame::Key { region: id, rail, key }, cx));
        }
    }
}
