//! Registrations on all rails, and which peers hold their keys.

use std::sync::Arc;

use super::Device;
use super::session::Payload;
use crate::actors::Context;
use crate::actors::rail::RailMsg;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Memory;
use crate::slot::Promise;
use crate::wire::{Frame, Modes, PeerId, RAILS_MAX, RailId, RegionId, RemoteKey, StreamId};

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
    by: Registrant,
}

pub(super) enum Registrant {
    Caller(Promise<()>),
    /// It does not wait, and deregisters even if this failed.
    Stream(StreamId),
}

impl Device {
    pub(super) fn register(&mut self, memory: &Arc<Memory>, by: Registrant, cx: &mut Context<'_>) {
        if let Registrant::Stream(stream) = by {
            self.end(stream).adopting.push(memory.id());
        }
        if self.regions.len() == REGIONS_MAX {
            let error = Error::new(ErrorKind::Limit, format!("a device takes {REGIONS_MAX} registrations"));
            return self.answer(memory.id(), by, Some(error), cx);
        }
        let pending = Some(Pending { rails: self.own.rails.len(), error: None, by });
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
        let Some(Region { pending: Some(pending), .. }) = self.regions.get_mut(&id) else { return };
        pending.rails -= 1;
        match key {
            Ok(key) => self.rekey(rail, id, key, cx),
            Err(error) => _ = pending.error.get_or_insert(error),
        }
        let done = self.regions.get_mut(&id).and_then(|region| region.pending.take_if(|pending| pending.rails == 0));
        done.into_iter().for_each(|pending| self.answer(id, pending.by, pending.error, cx));
    }

    fn answer(&mut self, id: RegionId, by: Registrant, error: Option<Error>, cx: &mut Context<'_>) {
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

    pub(super) fn deregister(&mut self, region: RegionId, done: Promise<()>, cx: &mut Context<'_>) {
        let Region { peers, pending, .. } = self.regions.remove(&region).unwrap_or_default();
        if let Some(Pending { by: Registrant::Stream(stream), .. }) = pending {
            self.end_adoption(stream, region);
        }
        for id in peers {
            self.peers.get_mut(&id).map(|peer| peer.regions.remove(&region));
            self.push(id, &Frame::Forget { region }, cx);
        }
        self.own.rail_ids().for_each(|rail| cx.tell_rail(rail, RailMsg::Deregister(region, done.split())));
        done.keep(());
    }

    /// Keys go to a peer once, ahead of the first advert that needs them, which keeps adverts small.
    pub(super) fn advertise(&mut self, to: PeerId, id: RegionId, frame: &Frame, patient: bool, cx: &mut Context<'_>) {
        let Some(peer) = self.peers.get_mut(&to) else { return };
        let writes = peer.bound.is_some_and(|(_, mode)| mode != Modes::TAGGED);
        if writes
            && !peer.regions.contains(&id)
            && let Some(region) = self.regions.get_mut(&id)
        {
            peer.regions.insert(id);
            region.peers.push(to);
            for (rail, key) in self.own.rail_ids().zip(region.keys) {
                key.inspect(|&key| self.push(to, &Frame::Key { region: id, rail, key }, cx));
            }
        }
        self.push_with(to, frame, Payload::Bytes(&[]), patient, cx);
    }

    /// Passes on a region's key for a rail, which is new or has a new epoch.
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
