//! One-sided transfers to and from a peer's granted region.

use std::fmt;
use std::sync::Arc;

use bytes::Bytes;

use super::engine::Engine;
use super::request::Stop;
use super::stream::{End, read_only};
use super::{Device, Failure, Page, Receiver, Region, Request, Sender, Token};
use crate::actors::{AccessMsg, Msg, Transaction, Verb};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Slice;
use crate::request::Slot;
use crate::wire::{GrantId, StreamId};

/// The most pages in one request.
const PAGES_MAX: usize = 1 << 20;

impl Device {
    /// Prepares to use a peer's token. Nothing is sent until the first transfer.
    pub fn remote(&self, token: &Token) -> Result<Remote> {
        let engine = self.engine()?.clone();
        engine.check_provider(&token.0.device)?;
        Ok(Remote { link: Link::new(engine), token: token.clone() })
    }
}

/// A peer's granted region. The peer's application takes no part in transfers to and from it.
///
/// Pages land in any order, within a request and between requests. A request that fails may have
/// moved some of them. It takes 4,096 requests at once, each of up to 2<sup>20</sup> pages.
pub struct Remote {
    link: Arc<Link>,
    token: Token,
}

/// Shared with the requests.
struct Link {
    engine: Arc<Engine>,
    id: u64,
}

impl Link {
    fn new(engine: Arc<Engine>) -> Arc<Self> {
        Arc::new(Self { id: engine.new_region_id().0, engine })
    }

    fn inline(&self, bytes: &[u8]) -> Result<Slice> {
        match bytes.len() {
            ..=Remote::INLINE_MAX => Ok(read_only(&self.engine, Bytes::copy_from_slice(bytes))),
            len => Err(invalid(format!("an inline write takes {} bytes, not {len}", Remote::INLINE_MAX))),
        }
    }

    /// `pages` must lie within `buffer`.
    fn start<T>(
        self: &Arc<Self>,
        message: impl FnOnce(u64, Transaction) -> AccessMsg,
        verb: Verb,
        buffer: Slice,
        pages: Vec<Page>,
        notice: Option<u64>,
        finish: impl FnOnce(Result<()>) -> T + Send + Sync + 'static,
    ) -> Request<T> {
        let (slot, link) = (Slot::new(), self.clone());
        let transaction = Transaction { verb, buffer, pages: pages.into_iter(), notice, done: slot.promise() };
        self.engine.executor.send(Msg::Access(message(self.id, transaction)));
        let cancel = move |request| Msg::Access(AccessMsg::Cancel { link: link.id, request });
        Request::new(&self.engine, slot, Stop::Ask(Box::new(cancel)), finish)
    }
}

/// What the device at the other end of a stream has [exposed](Device::expose), for the C fronts.
pub(crate) struct PeerMemory {
    link: Arc<Link>,
    stream: StreamId,
}

impl PeerMemory {
    pub(crate) fn of_sender(sender: &Sender) -> Self {
        Self::of(&sender.0)
    }

    pub(crate) fn of_receiver(receiver: &Receiver) -> Self {
        Self::of(&receiver.0)
    }

    fn of(end: &End) -> Self {
        Self { link: Link::new(end.engine.clone()), stream: end.id }
    }

    pub(crate) fn write(&self, source: Slice, address: usize, key: u64) -> Request<Result<()>> {
        self.start(Verb::Write, source, address, key)
    }

    pub(crate) fn write_inline(&self, bytes: &[u8], address: usize, key: u64) -> Result<Request<Result<()>>> {
        Ok(self.start(Verb::Inline, self.link.inline(bytes)?, address, key))
    }

    pub(crate) fn read(&self, target: Slice, address: usize, key: u64) -> Request<Result<()>> {
        self.start(Verb::Read, target, address, key)
    }

    fn start(&self, verb: Verb, buffer: Slice, address: usize, key: u64) -> Request<Result<()>> {
        let pages = vec![Page::new(0, address, buffer.len())];
        let (stream, grant) = (self.stream, GrantId(key.to_le_bytes()));
        let message = |link, transaction| AccessMsg::StartBeside { link, stream, grant, transaction };
        self.link.start(message, verb, buffer, pages, None, |result| result)
    }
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
        self.start(Verb::Inline, self.link.inline(bytes), &[Page::new(0, offset, bytes.len())], notice, |result| result)
    }

    fn transfer(
        &self,
        verb: Verb,
        region: Region,
        pages: &[Page],
        notice: Option<u64>,
    ) -> Request<Result<Region, Failure<Region>>> {
        // SAFETY: the closure keeps the region until the request is done.
        let buffer = unsafe { region.lend(&self.link.engine, ..) };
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
        let pages = if pages.is_empty() { vec![Page::new(0, 0, 0)] } else { pages.to_vec() };
        let message = |link, transaction| AccessMsg::Start { link, to: self.token.0.clone(), transaction };
        self.link.start(message, verb, buffer, pages, notice, finish)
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
                [("local", page.local, local_len), ("remote", page.remote, self.token.region_len())]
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
        f.debug_struct("Remote").field("peer", &self.token.0.device.process).finish_non_exhaustive()
    }
}
