//! Tagged messages in buffers that a request takes and gives back.

use std::ops::RangeBounds;

use bytes::Bytes;

use super::{Claimed, Group, Lent, RawRequest};
use crate::actors::{Backing, Call, Outgoing, Pattern, Status};
use crate::api::stream::read_only;
use crate::api::{Failure, Region, Request};
use crate::error::Result;
use crate::memory::{Slice, SliceRef};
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
        // SAFETY: the request keeps the region until it is done.
        let buffer =
            self.introduce_source(&filter.0).and_then(|()| unsafe { region.borrow(&self.shared().engine, range) });
        let post = |buffer: SliceRef| {
            let request = self.post_receive(filter.0, move || Lent::registered(buffer.to_slice()));
            request.passing_on(filter.0.context, buffer.to_slice())
        };
        follow_receive(buffer.map(post), region)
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
        let post = |call| {
            // SAFETY: the request keeps the region until it is done.
            Ok(self.post(Lent::registered(unsafe { region.lend(&self.shared().engine, range) }?), call))
        };
        follow_receive(self.redeem(claimed).and_then(post), region)
    }

    #[inline(always)]
    fn start_send<B>(
        &self,
        to: Destination,
        buffer: Result<Slice>,
        backing: Backing,
        owner: B,
    ) -> Request<Result<B, Failure<B>>> {
        let Destination { rank: to, context, tag, synchronous } = to;
        let envelope = Envelope { context, source: self.rank, tag };
        match self.introduce(to).and(buffer) {
            Ok(buffer) if !synchronous && self.send_small(to, envelope, buffer.borrow()).is_some() => {
                Request::over(Ok(owner))
            }
            Ok(buffer) => {
                let call = |loan| Call::Send(Outgoing { to, envelope, synchronous, loan });
                let amend = |owner: Result<B, _>, result| Failure::attach(result, owner?).map(|(owner, _)| owner);
                Request::tagged(self.post(Lent { buffer, backing, larger: None }, call), Ok(owner), amend)
            }
            Err(error) => Request::over(Err(Failure { error, buffer: owner })),
        }
    }
}

#[inline(always)]
fn follow_receive(request: Result<RawRequest>, region: Region) -> Request<Result<(Region, Status), Failure<Region>>> {
    let amend = |outcome: Result<(Region, Status), _>, result| Failure::attach(result, outcome?.0);
    match request {
        Ok(request) => Request::tagged(request, Ok((region, Status::default())), amend),
        Err(error) => Request::over(Err(Failure { error, buffer: region })),
    }
}
