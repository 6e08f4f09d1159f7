//! One-sided requests to one peer, for every front.

use std::sync::Arc;

use bytes::Bytes;

use super::engine::Engine;
use super::request::Stop;
use super::stream::{End, read_only};
use super::{Device, Page, Receiver, Remote, Request, Sender, Token};
use crate::actors::{AccessMsg, Backing, Callee, LinkId, Msg, Run, Transaction, Verb};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Hold, Slice};
use crate::request::Slot;
use crate::wire::{ACCESS_LISTENER, GrantId, Invitation, NOTICE_MAX};

/// The most pages in one request.
const PAGES_MAX: usize = 1 << 20;

/// Keeps the streams to the peer open between requests.
pub(crate) struct Link {
    pub(super) engine: Arc<Engine>,
    id: LinkId,
}

/// A request that has been checked.
pub(crate) struct Order {
    verb: Verb,
    runs: Vec<Run>,
    notice: Option<(GrantId, Bytes)>,
    pub(super) hold: Option<Hold>,
    /// Dropping its request aborts it. Otherwise it carries on unseen.
    pub(super) ends_on_drop: bool,
    /// The application will be told at once that it is done, so exit waits for it.
    pub(crate) is_promised: bool,
    pub(super) landing: Backing,
}

impl Order {
    /// A `notice` goes to its grant once the `runs` have landed.
    pub(crate) fn new(verb: Verb, mut runs: Vec<Run>, notice: Option<(GrantId, &[u8])>) -> Result<Self> {
        if let Some((_, bytes)) = notice.filter(|(_, bytes)| bytes.len() > NOTICE_MAX) {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("a notice takes {NOTICE_MAX} bytes, not {}", bytes.len()),
            ));
        }
        runs.reverse();
        let notice = notice.map(|(grant, bytes)| (grant, Bytes::copy_from_slice(bytes)));
        Ok(Self {
            verb,
            runs,
            notice,
            hold: None,
            ends_on_drop: false,
            is_promised: false,
            landing: Backing::Registered,
        })
    }
}

/// Refuses pages that lie outside either end's memory.
pub(crate) fn check_pages(pages: &[Page], local_len: usize, remote_len: usize) -> Result<()> {
    if pages.len() > PAGES_MAX {
        return Err(Error::new(ErrorKind::Limit, format!("a request takes {PAGES_MAX} pages, not {}", pages.len())));
    }
    for (index, page) in pages.iter().enumerate() {
        for (side, start, len) in [("local", page.local, local_len), ("remote", page.remote, remote_len)] {
            if start.checked_add(page.len).is_none_or(|end| end > len) {
                let message = format!(
                    "page {index}, {} bytes at {start}, lies outside the {side} region of {len} bytes",
                    page.len
                );
                return Err(Error::new(ErrorKind::InvalidInput, message));
            }
        }
    }
    Ok(())
}

impl Device {
    /// To the owner of `token`.
    pub(crate) fn link(&self, token: &Token) -> Result<Link> {
        self.link_to(&token.0.device)
    }

    pub(super) fn link_to(&self, device: &Invitation) -> Result<Link> {
        let engine = self.engine()?;
        engine.check_provider(device)?;
        let to = Callee::Invited(Box::new(Invitation { listener: ACCESS_LISTENER, ..device.clone() }));
        Ok(Link::new(engine, LinkId::Device(device.incarnation), to))
    }
}

impl Link {
    fn new(engine: &Arc<Engine>, id: LinkId, to: Callee) -> Self {
        engine.executor.send(Msg::Access(AccessMsg::Link(id, to)));
        Self { engine: engine.clone(), id }
    }

    /// A copy of `bytes`, for [`Verb::Inline`].
    pub(super) fn inline(&self, bytes: &[u8]) -> Result<Slice> {
        let too_long = |len| format!("an inline write takes {} bytes, not {len}", Remote::INLINE_MAX);
        match bytes.len() {
            ..=Remote::INLINE_MAX => Ok(read_only(&self.engine, Bytes::copy_from_slice(bytes))),
            len => Err(Error::new(ErrorKind::InvalidInput, too_long(len))),
        }
    }

    pub(crate) fn start<T>(
        &self,
        order: Result<Order>,
        finish: impl FnOnce(Result<()>) -> T + Send + Sync + 'static,
    ) -> Request<T> {
        let Order { verb, runs, notice, hold, ends_on_drop, is_promised, landing } = match order {
            Ok(order) => order,
            Err(error) => return Request::over(finish(Err(error))),
        };
        let slot = Slot::new();
        let work = Box::new(Transaction { verb, runs, notice, hold, is_promised, landing, done: slot.promise() });
        self.engine.executor.send(Msg::Access(AccessMsg::Start(self.id, work)));
        let (abort, asked) = (|slot| Msg::Access(AccessMsg::Abort(slot)), slot.clone());
        let ask = Box::new(move |_| abort(asked.clone()));
        let stop = if ends_on_drop { Stop::AskOrGiveBack(ask, Box::new(abort)) } else { Stop::Ask(ask) };
        Request::new(&self.engine, slot, stop, finish)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.engine.executor.send(Msg::Access(AccessMsg::Unlink(self.id)));
    }
}

/// What the device at the other end of a stream has [exposed](Device::expose) by address.
pub(crate) struct PeerMemory(Link);

impl PeerMemory {
    pub(crate) fn of_sender(sender: &Sender) -> Self {
        Self::of(&sender.0)
    }

    pub(crate) fn of_receiver(receiver: &Receiver) -> Self {
        Self::of(&receiver.0)
    }

    fn of(End { engine, id, .. }: &End) -> Self {
        Self(Link::new(engine, LinkId::Beside(engine.new_region_id().0), Callee::Beside(*id, ACCESS_LISTENER)))
    }

    pub(crate) fn write(&self, source: Slice, address: usize, key: u64) -> Request<Result<()>> {
        self.start(Verb::Write, source, address, key)
    }

    pub(crate) fn write_inline(&self, bytes: &[u8], address: usize, key: u64) -> Result<Request<Result<()>>> {
        Ok(self.start(Verb::Inline, self.0.inline(bytes)?, address, key))
    }

    pub(crate) fn read(&self, target: Slice, address: usize, key: u64) -> Request<Result<()>> {
        self.start(Verb::Read, target, address, key)
    }

    fn start(&self, verb: Verb, buffer: Slice, address: usize, key: u64) -> Request<Result<()>> {
        let pages = [Page::new(0, address, buffer.len())];
        // No grant reaches past the last address, so this is the answer that the peer would give.
        let checked = check_pages(&pages, buffer.len(), usize::MAX).map_err(|error| error.with_kind(ErrorKind::Denied));
        let order = checked.and_then(|()| {
            Order::new(verb, vec![Run::new(verb, buffer, GrantId(key.to_le_bytes()), pages.into_iter())], None)
        });
        self.0.start(order, |result| result)
    }
}
