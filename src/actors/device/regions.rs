//! Registrations on all rails, and which peers hold their keys.

use std::sync::Arc;

use super::Device;
use crate::actors::context::Context;
use crate::actors::message::{REGIONS_MAX, RailMsg};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::request::Promise;
use crate::wire::{Frame, PeerId, RAILS_MAX, RailId, RailSet, RegionId, RemoteKey, StreamId};

#[derive(Default)]
pub(super) struct Region {
    keys: [Option<RemoteKey>; RAILS_MAX],
    pub(super) peers: Vec<PeerId>,
    pending: Option<Pending>,
}

impl Region {
    fn tell_keys(&self, id: RegionId, peer: PeerId, rails: impl Iterator<Item = RailId>, cx: &mut Context) {
        for rail in rails {
            self.keys[rail.index()].inspect(|&key| cx.tell_peer(peer, Frame::Key { region: id, rail, key }));
        }
    }
}

/// A registration that some rails have yet to answer.
struct Pending {
    rails: usize,
    error: Option<Error>,
    by: Registrant,
}

pub(super) enum Registrant {
    Caller(Promise<()>),
    /// It does not wait, and deregisters even if this failed.
    Stream(StreamId),
}

impl Device {
    pub(super) fn register(&mut self, memory: &Arc<Memory>, by: Registrant, cx: &mut Context) {
        if let Registrant::Stream(stream) = by {
            self.end(stream).adopting.push(memory.id());
        }
        if self.regions.len() == REGIONS_MAX {
            let error = Error::new(ErrorKind::Limit, format!("a device takes {REGIONS_MAX} registrations"));
            return self.answer(memory.id(), by, Some(error), cx);
        }
        let pending = Some(Pending { rails: cx.own.rails.len(), error: None, by });
        self.regions.insert(memory.id(), Region { pending, ..Region::default() });
        cx.own.rail_ids().for_each(|rail| cx.tell_rail(rail, RailMsg::Register(memory.clone())));
    }

    pub(super) fn registered(&mut self, rail: RailId, id: RegionId, key: Result<Option<RemoteKey>>, cx: &mut Context) {
        let Some(Region { pending: Some(pending), .. }) = self.regions.get_mut(&id) else { return };
        pending.rails -= 1;
        match key {
            Ok(key) => self.rekey(rail, id, key, cx),
            Err(error) => _ = pending.error.get_or_insert(error),
        }
        let done = self.regions.get_mut(&id).and_then(|region| region.pending.take_if(|pending| pending.rails == 0));
        done.into_iter().for_each(|pending| self.answer(id, pending.by, pending.error, cx));
    }

    fn answer(&mut self, id: RegionId, by: Registrant, error: Option<Error>, cx: &mut Context) {
        match (by, error) {
            (Registrant::Caller(done), None) => done.keep(()),
            (Registrant::Caller(done), Some(error)) => {
                self.deregister(id, done.split(), cx);
                done.fail(error);
            }
            (Registrant::Stream(stream), error) => {
                if let (Some(()), Some(error)) = (self.end_adoption(stream, id), error) {
                    self.fail(stream, error, cx);
                }
            }
        }
    }

    /// Returns `None` if the end that asked for `region` is gone.
    fn end_adoption(&mut self, stream: StreamId, region: RegionId) -> Option<()> {
        let adopting = &mut self.ends.get_mut(usize::from(stream.0))?.adopting;
        adopting.swap_remove(adopting.iter().position(|&other| other == region)?);
        Some(())
    }

    pub(super) fn deregister(&mut self, region: RegionId, done: Promise<()>, cx: &mut Context) {
        let Region { peers, pending, .. } = self.regions.remove(&region).unwrap_or_default();
        if let Some(Pending { by: Registrant::Stream(stream), .. }) = pending {
            self.end_adoption(stream, region);
        }
        for id in peers {
            cx.session(id).regions.as_mut().map(|known| known.remove(&region));
            cx.tell_peer(id, Frame::Forget { region });
        }
        cx.own.rail_ids().for_each(|rail| cx.tell_rail(rail, RailMsg::Deregister(region, done.split())));
        done.keep(());
    }

    /// Keys go to a peer once, with the first advert that needs them, which keeps adverts small.
    pub(super) fn share_keys(&mut self, peer: PeerId, id: RegionId, cx: &mut Context) {
        let known = cx.sessions.all.get_mut(peer).and_then(|session| session.regions.as_mut());
        let Some((known, region)) = known.zip(self.regions.get_mut(&id)) else { return };
        if known.insert(id) {
            region.peers.push(peer);
            let untold = self.peers.all[peer].untold;
            region.tell_keys(id, peer, cx.own.rail_ids().filter(|&rail| !untold.contains(rail)), cx);
        }
    }

    /// Follows the news of these rails' epochs.
    pub(super) fn share_keys_again(&self, peer: PeerId, rails: RailSet, cx: &mut Context) {
        for id in Vec::from_iter(cx.session(peer).regions.iter().flatten().copied()) {
            self.regions[&id].tell_keys(id, peer, rails.iter(), cx);
        }
    }

    /// Passes on a region's key for a rail, which is new or has a new epoch.
    pub(super) fn rekey(&mut self, rail: RailId, id: RegionId, key: Option<RemoteKey>, cx: &mut Context) {
        let Some(region) = self.regions.get_mut(&id) else { return };
        region.keys[rail.index()] = key;
        for &peer in region.peers.iter().filter(|&&peer| !self.peers.all[peer].untold.contains(rail)) {
            region.tell_keys(id, peer, [rail].into_iter(), cx);
        }
    }
}
