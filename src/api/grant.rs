//! Letting peers reach a region with one-sided transfers.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::engine::{Engine, random};
use super::request::Stop;
use super::{Device, Failure, Region, Request, Rights, Token};
use crate::actors::{AccessMsg, Msg};
use crate::error::Result;
use crate::memory::Slice;
use crate::request::{Promise, Slot};
use crate::wire::{GrantId, ListenerId, Voucher};

/// A region that holders of its [`Token`] may reach. Dropping it revokes it.
///
/// While peers may write, there is no safe view of the bytes: Rust promises that a `&[u8]` does not
/// change. So grant a part for each transfer, wait for its notice, and [revoke](Self::revoke) it.
/// That is cheap, since the memory stays registered.
pub struct Grant {
    /// `None` once it has been revoked.
    region: Option<Region>,
    engine: Arc<Engine>,
    token: Token,
    rights: Rights,
    start: usize,
}

impl Region {
    /// Opens the region to one-sided transfers. No other memory can be reached by them.
    pub fn grant(mut self, rights: Rights) -> Result<Grant, Failure<Self>> {
        let (engine, start, len) = (self.engine().clone(), self.as_mut_ptr().expose_provenance(), self.len() as u64);
        let granted = random().and_then(|id| {
            // SAFETY: the grant keeps the region until it is revoked, and shows it only if it is read-only.
            let slice = unsafe { self.lend(&engine, ..) }?;
            engine.call_with(|done| Msg::Access(AccessMsg::Grant(GrantId(id), slice, rights, done)))?;
            Ok(Token(Arc::new(Voucher { device: engine.identity.invitation(ListenerId(id), engine.family), len })))
        });
        Failure::attach(granted, self).map(|(region, token)| Grant {
            region: Some(region),
            engine,
            token,
            rights,
            start,
        })
    }
}

impl Grant {
    /// What a peer needs to reach the region.
    pub fn token(&self) -> Token {
        self.token.clone()
    }

    /// The bytes, if peers may only read them.
    pub fn bytes(&self) -> Option<&[u8]> {
        self.region.as_ref().filter(|_| self.rights == Rights::Read).map(|region| &**region)
    }

    /// The first byte, valid until the grant is revoked. Using it takes `unsafe`, because only the
    /// application's own protocol can tell which parts no peer is using.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// Gives the next value that a writer has attached to a write, once all of that write has landed.
    pub fn notice(&self) -> Request<Result<u64>> {
        let (slot, id) = (Slot::new(), self.token.0.grant());
        self.engine.executor.send(Msg::Access(AccessMsg::TakeNotice(id, slot.promise())));
        let give_back = Stop::GiveBack(Box::new(move |slot| Msg::Access(AccessMsg::ReturnNotice(id, slot))));
        Request::new(&self.engine, slot, give_back, |result| result)
    }

    /// Refuses further pages, and gives the region back when those under way have ended.
    pub fn revoke(mut self) -> Request<Region> {
        let (slot, region) = (Slot::new(), self.region.take().expect("only this takes the region"));
        self.engine.executor.send(Msg::Access(AccessMsg::Revoke(self.token.0.grant(), slot.promise())));
        // It fails only if the runtime has stopped, and then nothing touches the region either.
        Request::new(&self.engine, slot, Stop::Never, |_| region)
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.region.is_some() {
            self.engine.executor.send(Msg::Access(AccessMsg::Revoke(self.token.0.grant(), Promise::unheeded())));
        }
    }
}

/// Memory of a C front that peers may read and write, by its addresses and a key.
pub(crate) struct Exposed {
    engine: Arc<Engine>,
    id: GrantId,
}

impl Device {
    pub(crate) fn expose(&self, memory: Slice) -> Result<Exposed> {
        let (engine, id) = (self.engine()?.clone(), GrantId(random()?));
        engine.call_with(|done| Msg::Access(AccessMsg::Expose(id, memory, done)))?;
        Ok(Exposed { engine, id })
    }
}

impl Exposed {
    /// What [`PeerMemory`](super::PeerMemory) takes. It is random, so a stale one reaches nothing.
    pub(crate) fn key(&self) -> u64 {
        u64::from_le_bytes(self.id.0)
    }
}

impl Drop for Exposed {
    /// A read is over for its initiator a moment before it is over here. Deregistering in that moment would
    /// abort the initiator's other requests, so pages that are under way first get some time to end.
    fn drop(&mut self) {
        const PATIENCE: Duration = Duration::from_secs(1);
        let slot = Slot::new();
        self.engine.executor.send(Msg::Access(AccessMsg::Revoke(self.id, slot.promise())));
        self.engine.wait(&slot, Some(PATIENCE));
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").field("len", &self.token.region_len()).field("rights", &self.rights).finish()
    }
}
