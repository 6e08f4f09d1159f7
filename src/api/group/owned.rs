//! Tagged messages in buffers that a request takes and gives back.

use std::ops::RangeBounds;

use bytes::Bytes;

use super::{Claimed, Group};
use crate::actors::{Backing, Msg};
use crate::actors::{Call, Dropped, GroupMsg, Incoming, Loan, Outgoing, Pattern, Status};
use crate::api::request::{Stop, numbered_slot};
use crate::api::stream::read_only;
use crate::api::{Failure, Region, Request};
use crate::error::Result;
use crate::memory::Slice;
use crate::wire::Envelope;

/// Where a tagged message goes, and under what name: `Destination::rank(1).tag(7)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Destination {
    rank: u32,
    context: u64,
    tag: i32,
    synchronous: bool,
}

impl Destination {
    /// To this rank, which may be the sender's own, with tag 0 in context 0.
    pub const fn rank(rank: u32) -> Self {
        Self { rank, context: 0, tag: 0, synchronous: false }
    }

    /// A negative tag is private: only a receive that names it takes the message.
    pub const fn tag(self, tag: i32) -> Self {
        Self { tag, ..self }
    }

    /// Only a receive in the same context takes the message.
    pub const fn context(self, context: u64) -> Self {
        Self { context, ..self }
    }

    /// The send does not complete before a receive has the message, however small that is.
    pub const fn synchronous(self) -> Self {
        Self { synchronous: true, ..self }
    }
}

/// Which tagged messages a receive or probe takes: `Filter::any().source(0).tag(7)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Filter(Pattern);

impl Filter {
    /// From any rank, with any tag that is not negative, in context 0.
    pub const fn any() -> Self {
        Self(Pattern { context: 0, source: None, tag: None, peer: None })
    }

    /// From this rank only. The receive then fails if that rank dies or leaves.
    pub const fn source(self, rank: u32) -> Self {
        Self(Pattern { source: Some(rank), peer: Some(rank), ..self.0 })
    }

    /// With this tag only.
    pub const fn tag(self, tag: i32) -> Self {
        Self(Pattern { tag: Some(tag), ..self.0 })
    }

    /// In this context instead.
    pub const fn context(self, context: u64) -> Self {
        Self(Pattern { context, ..self.0 })
    }
}

impl Group {
    /// Sends `range` of `region` (`..` for all of it) as one message.
    ///
    /// A small message usually completes once it is copied, and the runtime then sees it through.
    /// Any other waits for its receive, and can be cancelled until it is matched.
    pub fn send(
        &self,
        to: Destination,
        region: Region,
        range: impl RangeBounds<usize>,
    ) -> Request<Result<Region, Failure<Region>>> {
        // SAFETY: the request keeps the region until it is done.
        let buffer = unsafe { region.lend(&self.shared().engine, range) };
        self.start_send(to, buffer, Backing::Registered, region)
    }

    /// Sends a `Vec<u8>`, `Bytes` or the like. A large one is registered for the time that it takes.
    pub fn send_bytes(&self, to: Destination, bytes: impl Into<Bytes>) -> Request<Result<Bytes, Failure<Bytes>>> {
        let bytes = bytes.into();
        self.start_send(to, Ok(read_only(&self.shared().engine, bytes.clone())), Backing::Loose, bytes)
    }

    /// Receives the oldest message that `filter` takes, into `range` of `region`.
    ///
    /// One that is too long is cut to fit, which is no error: its status has `len < total`.
    pub fn recv(
        &self,
        filter: Filter,
        region: Region,
        range: impl RangeBounds<usize>,
    ) -> Request<Result<(Region, Status), Failure<Region>>> {
        let call =
            self.introduce_source(&filter.0).map(|()| |loan| Call::Receive(Incoming { pattern: filter.0, loan }));
        self.start_receive(call, Some(filter.0.context), region, range)
    }

    /// Describes the message that a receive would take now, if one has come. It waits for no peer.
    ///
    /// Another thread may receive that message first. [`Self::claim`] rules that out.
    pub fn probe(&self, filter: Filter) -> Result<Option<Status>> {
        self.probe_now(filter.0)
    }

    /// Like [`Self::probe`], but sets the message aside for [`Self::recv_claimed`].
    pub fn claim(&self, filter: Filter) -> Result<Option<Claimed>> {
        Ok(self.claim_now(filter.0)?.map(|(_, claimed)| claimed))
    }

    /// Receives a claimed message, as [`Self::recv`] does. If the call is refused or the request is dropped,
    /// the message is discarded.
    pub fn recv_claimed(
        &self,
        claimed: Claimed,
        region: Region,
        range: impl RangeBounds<usize>,
    ) -> Request<Result<(Region, Status), Failure<Region>>> {
        self.start_receive(self.redeem(claimed), None, region, range)
    }

    fn start_send<B: Send + Sync + 'static>(
        &self,
        to: Destination,
        buffer: Result<Slice>,
        backing: Backing,
        owner: B,
    ) -> Request<Result<B, Failure<B>>> {
        let Destination { rank: to, context, tag, synchronous } = to;
        let envelope = Envelope { context, source: self.rank, tag };
        let call = self.introduce(to).map(|()| |loan| Call::Send(Outgoing { to, envelope, synchronous, loan }));
        self.start(call, buffer, backing, None, |result| Failure::attach(result, owner).map(|(owner, _)| owner))
    }

    fn start_receive(
        &self,
        call: Result<impl FnOnce(Loan) -> Call>,
        context: Option<u64>,
        region: Region,
        range: impl RangeBounds<usize>,
    ) -> Request<Result<(Region, Status), Failure<Region>>> {
        // SAFETY: the closure keeps the region until the request is done.
        let buffer = unsafe { region.lend(&self.shared().engine, range) };
        self.start(call, buffer, Backing::Registered, context, |result| Failure::attach(result, region))
    }

    /// If the request is dropped, its message goes to the next receive in `context`.
    fn start<T>(
        &self,
        call: Result<impl FnOnce(Loan) -> Call>,
        buffer: Result<Slice>,
        backing: Backing,
        context: Option<u64>,
        finish: impl FnOnce(Result<Status>) -> T + Send + Sync + 'static,
    ) -> Request<T> {
        let (shared, slot) = (self.shared(), numbered_slot());
        let kept = context.and_then(|context| Some((context, buffer.as_ref().ok()?.clone())));
        match call.and_then(|call| Ok((call, buffer?))) {
            Ok((call, buffer)) => shared.tell(call(Loan { buffer, backing, promise: slot.promise() })),
            Err(error) => return Request::over(finish(Err(error))),
        }
        let id = shared.id;
        let cancel = move |request| Msg::Group(GroupMsg(id, Call::Cancel(request)));
        let Some((context, buffer)) = kept else {
            return Request::new(&shared.engine, slot, Stop::Ask(Box::new(cancel)), finish);
        };
        let give_back = move |slot| {
            Msg::Group(GroupMsg(id, Call::Dropped(context, Box::new(Dropped { slot, buffer: buffer.clone() }))))
        };
        Request::new(&shared.engine, slot, Stop::AskOrGiveBack(Box::new(cancel), Box::new(give_back)), finish)
    }
}
