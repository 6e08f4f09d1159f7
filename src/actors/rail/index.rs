//! Finds a target's place in the ledger with no hashing.

use crate::actors::message::TargetId;
use crate::actors::peer_map::PeerMap;
use crate::wire::RAILS_MAX;

const ABSENT: u32 = u32::MAX;
/// For each of a peer's rails: its control endpoint by either route, and its inbound endpoint.
const KINDS: usize = 3;

#[derive(Default)]
pub(super) struct Index {
    places: PeerMap<[[u32; KINDS]; RAILS_MAX]>,
}

#[inline(always)]
fn kind(id: TargetId) -> usize {
    id.route.map_or(KINDS - 1, |route| route as usize)
}

impl Index {
    #[inline(always)]
    pub(super) fn get(&self, id: TargetId) -> Option<usize> {
        let place = self.places.get(id.peer)?[id.rail.index()][kind(id)];
        (place != ABSENT).then_some(place as usize)
    }

    /// The target must be absent.
    pub(super) fn insert(&mut self, id: TargetId, place: usize) {
        if self.places.get(id.peer).is_none() {
            self.places.insert(id.peer, [[ABSENT; KINDS]; RAILS_MAX]);
        }
        self.places[id.peer][id.rail.index()][kind(id)] = place as u32;
    }

    pub(super) fn remove(&mut self, id: TargetId) -> Option<usize> {
        let (place, places) = (self.get(id)?, &mut self.places[id.peer]);
        places[id.rail.index()][kind(id)] = ABSENT;
        if places.as_flattened().iter().all(|&place| place == ABSENT) {
            self.places.remove(id.peer);
        }
        Some(place)
    }
}
