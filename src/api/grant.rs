//! Letting peers reach memory with one-sided transfers.

use std::fmt;
use std::sync::Arc;

use super::engine::{Engine, random};
use super::request::Stop;
use super::{Device, Failure, Notice, Region, Request, Rights, Token};
use crate::actors::{AccessMsg, Granted, Msg};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Slice;
use crate::request::{Promise, Slot};
use crate::wire::{GrantId, ListenerId, Voucher};

/// A grant as the actors know it, for every front. Dropping it revokes it.
pub(crate) struct Permit {
    engine: Arc<Engine>,
    token: Token,
}

impl Permit {
    pub(super) fn new(engine: &Arc<Engine>, granted: Granted) -> Result<Self> {
        let (id, len) = (random()?, granted.region.len() as u64);
        engine.call_with(|done| Msg::Access(AccessMsg::Grant(GrantId(id), granted, done)))?;
        let device = engine.identity.invitation(ListenerId(id), engine.family);
        Ok(Self { engine: engine.clone(), token: Token(Arc::new(Voucher { device, len })) })
    }

    pub(crate) fn token(&self) -> &Token {
        &self.token
    }

    pub(super) fn notice<T>(&self, finish: impl FnOnce(Result<Notice>) -> T + Send + Sync + 'static) -> Request<T> {
        let (slot, id) = (Slot::new(), self.token.grant());
        self.engine.executor.send(Msg::Access(AccessMsg::TakeNotice(id, slot.promise())));
        let give_back = Stop::GiveBack(Box::new(move |slot| Msg::Access(AccessMsg::ReturnNotice(id, slot))));
        Request::new(&self.engine, slot, give_back, finish)
    }

    /// All that have come, with no wait for more.
    pub(crate) fn notices(&self) -> Result<Vec<Notice>> {
        self.engine.call_with(|promise| Msg::Access(AccessMsg::TakeNotices(self.token.grant(), promise)))
    }

    /// Gives `outcome` once nothing touches the memory.
    pub(super) fn revoke<T: Send + Sync + 'static>(self, outcome: T) -> Request<T> {
        let slot = Slot::new();
        self.engine.executor.send(Msg::Access(AccessMsg::Revoke(self.token.grant(), slot.promise())));
        // It fails only if the runtime has stopped, and then nothing touches the memory either.
        Request::new(&self.engine, slot, Stop::Never, |_| outcome)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.engine.executor.send(Msg::Access(AccessMsg::Revoke(self.token.grant(), Promise::unheeded())));
    }
}

impl Device {
    /// Lets peers read and write memory of a C front. They call its first byte `base`.
    pub(crate) fn expose(&self, region: Slice, base: usize) -> Result<Permit> {
        Permit::new(self.engine()?, Granted { window: None, region, rights: Rights::ReadWrite, base, holds: None })
    }
}

/// A region that holders of its [`Token`] may reach. Dropping it revokes it.
///
/// While peers may write, there is no safe view of the bytes: Rust promises that a `&[u8]` does not
/// change. So grant a part for each transfer, wait for its notice, and [revoke](Self::revoke) it; or use
/// a [`Pool`](super::Pool), which has safe views.
pub struct Grant {
    permit: Permit,
    region: Region,
    rights: Rights,
    start: usize,
}

impl Region {
    /// Opens the region to one-sided transfers. No other memory can be reached by them.
    pub fn grant(mut self, rights: Rights) -> Result<Grant, Failure<Self>> {
        let start = self.as_mut_ptr().expose_provenance();
        // SAFETY: the grant keeps the region until it is revoked, and shows it only if it is read-only.
        let slice = unsafe { self.lend(self.engine(), ..) };
        let permit = slice.and_then(|region| {
            Permit::new(self.engine(), Granted { window: None, region, rights, base: 0, holds: None })
        });
        Failure::attach(permit, self).map(|(region, permit)| Grant { permit, region, rights, start })
    }
}

impl Grant {
    /// What a peer needs to reach the region.
    pub fn token(&self) -> Token {
        self.permit.token.clone()
    }

    /// The bytes, if peers may only read them.
    pub fn bytes(&self) -> Option<&[u8]> {
        (self.rights == Rights::Read).then(|| &*self.region)
    }

    /// The first byte, valid until the grant is revoked. Using it takes `unsafe`, because only the
    /// application's own protocol can tell which parts no peer is using.
    pub fn as_ptr(&self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.start)
    }

    /// Gives the next number that a writer has attached to a write, once all of that write has landed.
    ///
    /// A number is a notice of eight little-endian bytes. One of another length gives [`ErrorKind::InvalidInput`].
    pub fn notice(&self) -> Request<Result<u64>> {
        self.permit.notice(|result| {
            let Notice { sender, bytes } = result?;
            let message = || format!("peer {sender} left a notice of {} bytes, which is no number", bytes.len());
            bytes[..].try_into().map(u64::from_le_bytes).map_err(|_| Error::new(ErrorKind::InvalidInput, message()))
        })
    }

    /// Refuses further pages, and gives the region back when those under way have ended. That takes under a second,
    /// whatever peers do.
    pub fn revoke(self) -> Request<Region> {
        self.permit.revoke(self.region)
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Grant").field("len", &self.permit.token.region_len()).field("rights", &self.rights).finish()
    }
}
