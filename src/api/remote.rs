//! One-sided transfers to and from a peer's granted region.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::engine::Engine;
use super::request::Stop;
use super::stream::read_only;
use super::{Device, Failure, Page, Region, Request, Token};
use crate::actors::{AccessMsg, Msg, Transaction, Verb};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Slice;
use crate::slot::Slot;

/// The most pages in one request.
const PAGES_MAX: usize = 1 << 20;

impl Device {
    /// Prepares to use a peer's token. Nothing is sent until the first transfer.
    pub fn remote(&self, token: &Token) -> Result<Remote> {
        let engine = self.engine()?.clone();
        engine.check_provider(&token.0.device)?;
        Ok(Remote(Arc::new(Link { id: engine.new_region_id().0, engine, token: token.clone() })))
    }
}

/// A peer's granted region. The peer's application takes no part in transfers to and from it.
///
/// Pages land in any order, within a request and between requests. A request that fails may have
/// moved some of them. It takes 4,096 requests at once, each of up to 2<sup>20</sup> pages.
pub struct Remote(Arc<Link>);

/// Shared with the requests.
struct Link {
    engine: Arc<Engine>,
    id: u64,
    token: Token,
}

impl Remote {
    /// The most that [`Self::write_inline`] takes.
    pub const INLINE_MAX: usize = 512;

    /// Copies `pages` from `source` to the remote region, and succeeds when all have landed.
    /// With a `notice`, the owner's [`Grant::notice`](super::Grant::notice) then gives that value.
    pub fn write(
        &self,
        source: Region,
        pages: &[Page],
        notice: Option<u64>,
    ) -> Request<Result<Region, Failure<Region>>> {
        self.transfer(Verb::Write, source, pages, notice)
    }

    /// Copies `pages` from the remote region into `target`.
    pub fn read(&self, target: Region, pages: &[Page]) -> Request<Result<Region, Failure<Region>>> {
        self.transfer(Verb::Read, target, pages, None)
    }

    /// Writes a few bytes at `offset`. They are copied at once, so they need no region.
    pub fn write_inline(&self, bytes: &[u8], offset: usize, notice: Option<u64>) -> Request<Result<()>> {
        let buffer = match bytes.len() {
            ..=Self::INLINE_MAX => Ok(read_only(&self.0.engine, Bytes::copy_from_slice(bytes))),
            len => Err(invalid(format!("an inline write takes {} bytes, not {len}", Self::INLINE_MAX))),
        };
        self.start(Verb::Inline, buffer, &[Page::new(0, offset, bytes.len())], notice, |result| result)
    }

    fn transfer(
        &self,
        verb: Verb,
        region: Region,
        pages: &[Page],
        notice: Option<u64>,
    ) -> Request<Result<Region, Failure<Region>>> {
        // SAFETY: the closure keeps the region until the request is done.
        let buffer = unsafe { region.lend(&self.0.engine, ..) };
        self.start(verb, buffer, pages, notice, |result| Failure::attach(result, region).map(|(region, ())| region))
    }

    fn start<T>(
        &self,
        verb: Verb,
        buffer: Result<Slice>,
        pages: &[Page],
        notice: Option<u64>,
        finish: impl FnOnce(Result<()>) -> T + Send + Sync + 'static,
    ) -> Request<T> {
        let buffer = match buffer.and_then(|buffer| self.check(verb, pages, buffer.len()).map(|()| buffer)) {
            Ok(buffer) => buffer,
            Err(error) => return Request::over(finish(Err(error))),
        };
        // Even a request with nothing to move asks the target, so that a bad token is never a success.
        let pages = if pages.is_empty() { vec![Page::new(0, 0, 0)] } else { pages.to_vec() }.into_iter();
        let (slot, link) = (Slot::new(), self.0.clone());
        let transaction = Transaction { verb, buffer, pages, notice, done: slot.promise() };
        link.engine.executor.send(Msg::Access(AccessMsg::Start {
            link: link.id,
            to: link.token.0.clone(),
            transaction,
        }));
        let cancel = move |request| Msg::Access(AccessMsg::Cancel { link: link.id, request });
        Request::new(&self.0.engine, slot, Stop::Ask(Box::new(cancel)), finish)
    }

    fn check(&self, verb: Verb, pages: &[Page], local_len: usize) -> Result<()> {
        if pages.len() > PAGES_MAX {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("a request takes {PAGES_MAX} pages, not {}", pages.len()),
            ));
        }
        for (index, page) in pages.iter().enumerate() {
            for (side, start, len) in
                [("local", page.local, local_len), ("remote", page.remote, self.0.token.region_len())]
            {
                if start.checked_add(page.len).is_none_or(|end| end > len) {
                    let what = format!("page {index}, {} bytes at {start},", page.len);
                    return Err(invalid(format!("{what} lies outside the {side} region of {len} bytes")));
                }
            }
        }
        // Which page would win is left to chance, so this is sure to be a mistake.
        let target = |page: &Page| if verb == Verb::Read { page.local } else { page.remote };
        let mut spans: Vec<_> = pages.iter().filter(|page| page.len > 0).map(|page| (target(page), page.len)).collect();
        spans.sort_unstable();
        match spans.windows(2).find(|pair| pair[0].0 + pair[0].1 > pair[1].0) {
            Some(pair) => Err(invalid(format!("two pages of one request both go to offset {}", pair[1].0))),
            None => Ok(()),
        }
    }
}

fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Drop for Link {
    fn drop(&mut self) {
        self.engine.executor.send(Msg::Access(AccessMsg::Unlink(self.id)));
    }
}

impl fmt::Debug for Remote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Remote").field("peer", &self.0.token.0.device.process).finish_non_exhaustive()
    }
}
