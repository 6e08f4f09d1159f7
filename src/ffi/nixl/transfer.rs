//! NIXL's registrations, and its transfers between them.

use std::ptr;
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;

use super::agent::Peer;
use crate::api::{Order, Page, Permit, RawRegion, Request, Run, Token, Verb, check_pages};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Lease;
use crate::wire::GrantId;

/// Memory of this agent. The fields drop in this order.
pub(super) struct Near {
    /// The same as peers see it.
    pub(super) far: Far,
    pub(super) _permit: Permit,
    pub(super) region: RawRegion,
}

/// Memory of a peer, which may be this agent.
#[derive(Clone)]
pub(super) struct Far {
    pub(super) token: Token,
    /// Its address in the peer's process.
    pub(super) start: usize,
}

/// `multirail_range_t`, which is NIXL's own descriptor.
#[repr(C)]
pub(super) struct Range<'a, T> {
    start: usize,
    len: usize,
    _device: u64,
    memory: Option<&'a T>,
}

/// The pages that join one registration of each side.
struct Pair {
    /// A transfer may outlive the registration, and must not keep that from ending.
    lease: Weak<Lease>,
    grant: GrantId,
    pages: Vec<Page>,
}

/// It may be posted again once it is over. Dropping it aborts it, and waits until its memory is free.
pub(super) struct Transfer {
    peer: Arc<Peer>,
    verb: Verb,
    pairs: Vec<Pair>,
    open: Option<Request<Result<()>>>,
    /// Of the last that was posted, once that is over.
    outcome: Result<()>,
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}

impl Transfer {
    pub(super) fn new(
        peer: Arc<Peer>,
        verb: Verb,
        local: &[Range<'_, Near>],
        remote: &[Range<'_, Far>],
    ) -> Result<Self> {
        if local.len() != remote.len() {
            return Err(invalid(format!(
                "a transfer has {} local ranges and {} remote ones",
                local.len(),
                remote.len()
            )));
        }
        let (mut pairs, mut by_ends) = (Vec::<(&Near, &Far, Vec<Page>)>::new(), FxHashMap::default());
        for (index, (here, there)) in local.iter().zip(remote).enumerate() {
            let (Some(near), Some(far), true) = (here.memory, there.memory, here.len == there.len) else {
                return Err(invalid(format!("range {index} is not registered at both ends, or its lengths differ")));
            };
            let at = *by_ends.entry((ptr::from_ref(near), ptr::from_ref(far))).or_insert_with(|| {
                pairs.push((near, far, Vec::new()));
                pairs.len() - 1
            });
            // A range that starts too early wraps round, and is refused below.
            pairs[at].2.push(Page::new(
                here.start.wrapping_sub(near.far.start),
                there.start.wrapping_sub(far.start),
                here.len,
            ));
        }
        let check = |(near, far, pages): (&Near, &Far, Vec<Page>)| {
            if far.token.owner() != peer.mailbox.owner() {
                return Err(invalid("the remote memory is another agent's, or that of an earlier life of this one"));
            }
            check_pages(&pages, near.far.token.region_len(), far.token.region_len())?;
            Ok(Pair { lease: near.region.downgrade(), grant: far.token.grant(), pages })
        };
        let pairs = pairs.into_iter().map(check).collect::<Result<_>>()?;
        Ok(Self { peer, verb, pairs, open: None, outcome: Err(invalid("the transfer has not been posted")) })
    }

    pub(super) fn post(&mut self, notice: Option<&[u8]>) -> Result<()> {
        if self.test().is_none() {
            return Err(invalid("the transfer is posted again before it is over"));
        }
        let run = |pair: &Pair| {
            let lease = pair.lease.upgrade().ok_or_else(|| invalid("memory of the transfer has been deregistered"))?;
            Ok(Run::new(self.verb, lease.whole(), pair.grant, pair.pages.iter().copied()))
        };
        let runs = self.pairs.iter().map(run).collect::<Result<_>>()?;
        let order = Order::new(self.verb, runs, notice.map(|bytes| (self.peer.mailbox.grant(), bytes)))?;
        self.open = Some(self.peer.link.start(Ok(order), |result| result));
        Ok(())
    }

    /// Makes progress. `None` while it is under way.
    pub(super) fn test(&mut self) -> Option<Result<()>> {
        if let Some(open) = &mut self.open {
            (self.outcome, self.open) = (open.test()?, None);
        }
        Some(self.outcome.clone())
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if let Some(mut open) = self.open.take() {
            open.cancel();
            _ = open.wait();
        }
    }
}
