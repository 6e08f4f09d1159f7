//! One-sided transfers to and from a peer's granted memory.

use std::fmt;

use super::link::{Link, Order, check_pages};
use super::{Device, Failure, Page, PeerName, Pool, Region, Request, Token};
use crate::actors::{Run, Verb};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Slice;

impl Device {
    /// Prepares to use a peer's token. Nothing is sent until the first transfer.
    pub fn remote(&self, token: &Token) -> Result<Remote> {
        Ok(Remote { link: self.link(token)?, token: token.clone() })
    }

    /// What peers find as the sender of its notices, and as the owner of its tokens. This opens the device.
    pub fn peer_name(&self) -> Result<PeerName> {
        Ok(self.engine()?.identity.name())
    }
}

/// A peer's granted memory. The peer's application takes no part in transfers to and from it.
///
/// Pages land in any order, within a request and between requests. A request that fails may have moved some of them.
/// A cancelled one ends within a second, whatever the peer does.
///
/// Once the peer is known to be dead, requests fail at once. It takes requests of up to 2<sup>20</sup> pages.
pub struct Remote {
    link: Link,
    token: Token,
}

impl Remote {
    /// The most that [`Self::write_inline`] takes.
    pub const INLINE_MAX: usize = 512;

    /// Copies `pages` from `pool` to the remote memory, and succeeds when all have landed. The owner then gets
    /// the `notice`, of up to 64 KiB.
    ///
    /// Until it ends, nothing may write those pages of the pool. Dropping it cancels it.
    pub fn write_from(&self, pool: &Pool, pages: &[Page], notice: Option<&[u8]>) -> Request<Result<()>> {
        self.with_pool(Verb::Write, pool, pages, notice)
    }

    /// Copies `pages` from the remote memory into `pool`. The owner then gets the `notice`, and may use them again.
    ///
    /// Until it ends, nothing else may use those pages of the pool. Dropping it cancels it.
    pub fn read_into(&self, pool: &Pool, pages: &[Page], notice: Option<&[u8]>) -> Request<Result<()>> {
        self.with_pool(Verb::Read, pool, pages, notice)
    }

    /// Leaves a notice, and moves nothing. Such notices arrive in the order of the calls.
    pub fn notify(&self, notice: &[u8]) -> Request<Result<()>> {
        self.link.start(Order::new(Verb::Write, Vec::new(), Some((self.token.grant(), notice))), |result| result)
    }

    /// Copies `pages` from `source` to the remote memory, and succeeds when all have landed.
    /// With a `notice`, the owner's [`Grant::notice`](super::Grant::notice) then gives that value.
    pub fn write(
        &self,
        source: Region,
        pages: &[Page],
        notice: Option<u64>,
    ) -> Request<Result<Region, Failure<Region>>> {
        self.with_region(Verb::Write, source, pages, notice)
    }

    /// Copies `pages` from the remote memory into `target`.
    pub fn read(&self, target: Region, pages: &[Page]) -> Request<Result<Region, Failure<Region>>> {
        self.with_region(Verb::Read, target, pages, None)
    }

    /// Writes a few bytes at `offset`. They are copied at once, so they need no region.
    pub fn write_inline(&self, bytes: &[u8], offset: usize, notice: Option<u64>) -> Request<Result<()>> {
        let (pages, notice) = ([Page::new(0, offset, bytes.len())], notice.map(u64::to_le_bytes));
        let order = |copy| self.order(Verb::Inline, copy, &pages, notice.as_ref().map(|bytes| &bytes[..]));
        self.link.start(self.link.inline(bytes).and_then(order), |result| result)
    }

    fn with_pool(&self, verb: Verb, pool: &Pool, pages: &[Page], notice: Option<&[u8]>) -> Request<Result<()>> {
        let order = pool.lend(&self.link.engine).and_then(|buffer| {
            let mut order = self.order(verb, buffer, pages, notice)?;
            let ranges = pages.iter().map(|page| page.local..page.local + page.len);
            (order.hold, order.ends_on_drop) = (Some(pool.hold(ranges, verb == Verb::Read)?), true);
            Ok(order)
        });
        self.link.start(order, |result| result)
    }

    fn with_region(
        &self,
        verb: Verb,
        region: Region,
        pages: &[Page],
        notice: Option<u64>,
    ) -> Request<Result<Region, Failure<Region>>> {
        // SAFETY: the closure keeps the region until the request is done.
        let (buffer, notice) = (unsafe { region.lend(&self.link.engine, ..) }, notice.map(u64::to_le_bytes));
        let order = buffer.and_then(|buffer| self.order(verb, buffer, pages, notice.as_ref().map(|bytes| &bytes[..])));
        self.link.start(order, |result| Failure::attach(result, region).map(|(region, ())| region))
    }

    fn order(&self, verb: Verb, buffer: Slice, pages: &[Page], notice: Option<&[u8]>) -> Result<Order> {
        check_pages(pages, buffer.len(), self.token.region_len())?;
        let run = Run::new(verb, buffer, self.token.grant(), pages.iter().copied());
        // Which page would win is left to chance, so this is sure to be a mistake.
        if let Some(offset) = run.collision() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("two pages of one request both go to offset {offset}"),
            ));
        }
        Order::new(verb, vec![run], notice.map(|bytes| (self.token.grant(), bytes)))
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("peer", &self.token.0.device.process).finish_non_exhaustive()
    }
}
