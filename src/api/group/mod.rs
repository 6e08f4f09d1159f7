//! Tagged messaging: making a group, and the calls that all of its fronts share.

mod owned;
mod posting;
mod raw;
mod reuse;
#[cfg(all(test, not(multirail_loom)))]
mod tests;

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;

pub use self::owned::{Destination, Filter};
pub(crate) use self::posting::RawRequest;
pub(crate) use self::raw::{COPIED_MAX, Lent};
pub(crate) use self::reuse::{Buffer, Reuse};

use super::engine::{Engine, random};
use super::request::Stop;
use super::{Device, Handle, Request};
use crate::actors::{Call, Claim, GroupMsg, JobSlot, Loan, Msg, Pattern, Status};
use crate::error::{Error, ErrorKind, Result};
use crate::memory::Lease;
use crate::request::{Promise, Slot};
use crate::wire::ListenerId;

/// Finds the handle of a rank.
type Lookup = Box<dyn Fn(u32) -> Result<Handle> + Send + Sync>;

/// What a group shares with its requests and claimed messages, which may outlive it.
struct Shared {
    engine: Arc<Engine>,
    id: u32,
    /// Slots of finished requests, so that steady traffic allocates none.
    spare: Mutex<Vec<JobSlot>>,
}

impl Shared {
    fn tell(&self, call: Call) {
        self.engine.executor.send(Msg::Group(GroupMsg(self.id, call)));
    }

    /// For a call that the group answers within a bounded time.
    fn call<T: Default>(&self, call: impl FnOnce(Promise<T>) -> Call) -> Result<T> {
        self.engine.call_with(|promise| Msg::Group(GroupMsg(self.id, call(promise))))
    }
}

impl Device {
    /// Makes one rank of a group for tagged messaging.
    pub fn member(&self) -> Result<Member> {
        static LAST_ID: AtomicU32 = AtomicU32::new(0);
        let (engine, listener) = (self.engine()?.clone(), ListenerId(random()?));
        let shared = Arc::new(Shared { engine, id: LAST_ID.fetch_add(1, Ordering::Relaxed), spare: Mutex::default() });
        shared.call(|opened| Call::Open(listener, opened))?;
        Ok(Member { device: self.clone(), shared, listener, left: false })
    }
}

/// A rank that has yet to learn who the others are. Messages that come meanwhile are kept for it.
pub struct Member {
    device: Device,
    shared: Arc<Shared>,
    listener: ListenerId,
    left: bool,
}

impl Member {
    /// What the other ranks need in their tables.
    pub fn handle(&self) -> Handle {
        let engine = &self.shared.engine;
        Handle(engine.identity.invitation(self.listener, engine.family))
    }

    /// Joins the group whose handles are in `table`, which must be the same at every rank. A member's
    /// rank is its place there. This waits for nobody: two ranks connect when they first need to.
    pub fn join(self, table: Vec<Handle>) -> Result<Group> {
        let invalid = |why| Error::new(ErrorKind::InvalidInput, format!("the table of the group {why}"));
        let listeners = || table.iter().map(|handle| handle.0.listener);
        let size = u32::try_from(table.len()).map_err(|_| invalid("has too many ranks"))?;
        let rank =
            listeners().position(|it| it == self.listener).ok_or_else(|| invalid("lacks this member's handle"))?;
        if listeners().collect::<FxHashSet<_>>().len() < table.len() {
            return Err(invalid("has the same handle twice"));
        }
        table.iter().try_for_each(|handle| self.shared.engine.check_provider(&handle.0))?;
        Ok(self.join_lazily(rank as u32, size, Box::new(move |rank| Ok(table[rank as usize].clone()))))
    }

    /// `lookup` runs on the calling thread, when a rank is first used.
    pub(crate) fn join_lazily(self, rank: u32, size: u32, lookup: Lookup) -> Group {
        self.shared.tell(Call::Join(rank));
        let introduced = (0..size.div_ceil(u64::BITS)).map(|_| AtomicU64::new(0)).collect();
        let group = Group { member: self, rank, size, lookup, introduced, anywhere: raw::anywhere() };
        group.note_introduced(rank);
        group
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        match &self.shared.engine {
            engine if self.left || !engine.is_ours() => {}
            engine if engine.executor.is_inside() => self.shared.tell(Call::Leave(Promise::unheeded())),
            _ => _ = self.shared.call(Call::Leave),
        }
    }
}

impl fmt::Debug for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Member").field(&self.device).finish()
    }
}

/// One rank of a group, which sends and receives by context, source and tag, under MPI's rules.
///
/// Threads may share it. Dropping it fails the requests that are open, and waits, for at most the
/// linger time, until the other ranks have the sends that completed. Stopping large messages that
/// are in transit can add `timeouts.path` to that.
pub struct Group {
    member: Member,
    rank: u32,
    size: u32,
    lookup: Lookup,
    /// A bit for each rank, set once the actor has its handle.
    introduced: Box<[AtomicU64]>,
    anywhere: Arc<Lease>,
}

impl Group {
    /// This rank's place in the table.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Leaves the group as dropping it does, but without blocking. The request succeeds once the other
    /// ranks have acknowledged every send that had completed, and fails if they have not within the linger time.
    pub fn close(mut self) -> Request<Result<()>> {
        let slot = Slot::new();
        self.member.left = true;
        self.shared().tell(Call::Leave(slot.promise()));
        Request::new(&self.shared().engine, slot, Stop::Never, |result| result)
    }

    #[inline(always)]
    fn shared(&self) -> &Arc<Shared> {
        &self.member.shared
    }

    /// Makes sure that the actor can reach `rank`.
    #[inline(always)]
    fn introduce(&self, rank: u32) -> Result<()> {
        let word = self.introduced.get((rank / u64::BITS) as usize).map_or(0, |word| word.load(Ordering::Acquire));
        if word >> (rank % u64::BITS) & 1 == 1 { Ok(()) } else { self.look_up(rank) }
    }

    #[cold]
    fn look_up(&self, rank: u32) -> Result<()> {
        if !self.shared().engine.is_ours() {
            return Err(super::engine::forked());
        } else if rank >= self.size {
            return Err(Error::new(ErrorKind::InvalidInput, format!("a group of {} has no rank {rank}", self.size)));
        }
        let (Handle(address), engine) = ((self.lookup)(rank)?, &self.shared().engine);
        engine.check_provider(&address)?;
        self.shared().tell(Call::Introduce(rank, Box::new(address)));
        self.note_introduced(rank);
        Ok(())
    }

    fn note_introduced(&self, rank: u32) {
        self.introduced[(rank / u64::BITS) as usize].fetch_or(1 << (rank % u64::BITS), Ordering::Release);
    }

    #[inline(always)]
    fn introduce_source(&self, pattern: &Pattern) -> Result<()> {
        pattern.peer.map_or(Ok(()), |rank| self.introduce(rank))
    }

    /// Runs the actors, if the placement leaves that to callers.
    pub(crate) fn progress(&self) {
        self.shared().engine.executor.assist();
    }

    /// Describes the message that a receive would take. Makes progress.
    pub(crate) fn probe_now(&self, pattern: Pattern) -> Result<Option<Status>> {
        Ok(self.look(pattern, false)?.map(|(status, _)| status))
    }

    /// Like [`Self::probe_now`], but keeps the message from every other receive.
    pub(crate) fn claim_now(&self, pattern: Pattern) -> Result<Option<(Status, Claimed)>> {
        let claimed = |(status, claim)| (status, Claimed { shared: self.shared().clone(), claim, status });
        Ok(self.look(pattern, true)?.map(claimed))
    }

    fn look(&self, pattern: Pattern, claim: bool) -> Result<Option<(Status, Option<Claim>)>> {
        self.introduce_source(&pattern)?;
        self.shared().call(|found| Call::Probe { pattern, claim, found })
    }

    /// The call that receives a claimed message. Until it is made, a failure still discards the message.
    fn redeem(&self, mut claimed: Claimed) -> Result<impl FnOnce(Loan) -> Call + use<>> {
        if !Arc::ptr_eq(&claimed.shared, self.shared()) {
            return Err(Error::new(ErrorKind::InvalidInput, "the message was claimed from another group"));
        }
        Ok(move |loan| Call::ReceiveClaimed(claimed.claim.take().expect("only this and drop take a claim"), loan))
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank).field("size", &self.size).finish_non_exhaustive()
    }
}

/// A message that no other receive can take. Dropping it discards the message, and completes its send.
pub struct Claimed {
    shared: Arc<Shared>,
    /// `None` once it has been received.
    claim: Option<Claim>,
    status: Status,
}

impl Claimed {
    /// Its source, tag and length.
    pub fn status(&self) -> Status {
        self.status
    }
}

impl Drop for Claimed {
    fn drop(&mut self) {
        if let Some(claim) = self.claim.take() {
            self.shared.tell(Call::ReceiveClaimed(claim, Loan::default()));
        }
    }
}

impl fmt::Debug for Claimed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claimed").field(&self.status).finish()
    }
}
