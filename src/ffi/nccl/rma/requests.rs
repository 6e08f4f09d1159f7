//! A group's puts, gets and flushes that NCCL has not yet seen done.

use rustc_hash::FxHashMap;

use super::super::setup::Id;
use super::super::status::{Failure, Outcome};
use crate::api::Request;
use crate::error::{Error, ErrorKind, Result};

/// NCCL keeps 256 for each context and rank.
const REQUESTS_MAX: usize = 1 << 22;

pub(super) enum Work {
    Put(Request<Result<()>>),
    Get(Request<Result<()>>),
    /// A get is flushed as it lands, so a flush only waits for those before it.
    Flush(Vec<Id>),
    /// A flush has seen it end, or it has failed.
    Over(Result<()>),
}

#[derive(Default)]
pub(super) struct Requests {
    /// With the rank that each is for.
    open: FxHashMap<Id, (u32, Work)>,
    /// A rank's death fails every request with the same words, which are worth logging once.
    last_failure: Option<String>,
}

impl Requests {
    /// `start` runs only if there is room.
    pub(super) fn add(&mut self, rank: u32, start: impl FnOnce() -> Outcome<Work>) -> Outcome<Id> {
        if self.open.len() == REQUESTS_MAX {
            let message = format!("a group takes {REQUESTS_MAX} requests that are not yet tested");
            return Err(Error::new(ErrorKind::Limit, message).into());
        }
        let id = Id::fresh();
        self.open.insert(id, (rank, start()?));
        Ok(id)
    }

    /// `Id::NONE` if there is nothing to wait for.
    pub(super) fn add_flush(&mut self, rank: u32) -> Outcome<Id> {
        let gets = self.open.iter().filter(|(_, (of, work))| *of == rank && matches!(work, Work::Get(_)));
        let gets = Vec::from_iter(gets.map(|(&id, _)| id));
        if gets.is_empty() { Ok(Id::NONE) } else { self.add(rank, || Ok(Work::Flush(gets))) }
    }

    /// Frees a request that has succeeded. One that has failed stays, and fails again.
    pub(super) fn test(&mut self, id: Id) -> Outcome<bool> {
        let unknown = || Failure::usage("the request is not this group's, or has already been reported done");
        let rank = self.open.get(&id).ok_or_else(unknown)?.0;
        let Some(result) = self.poll(id) else { return Ok(false) };
        let failed = |error: Error| Failure::from(error.about(&format!("rank {rank}")));
        result.map_err(|error| failed(error).unless_repeated(&mut self.last_failure))?;
        self.open.remove(&id);
        Ok(true)
    }

    fn poll(&mut self, id: Id) -> Option<Result<()>> {
        let result = match self.open.get_mut(&id).map(|(_, work)| work) {
            None => return Some(Ok(())),
            Some(Work::Over(result)) => return Some(result.clone()),
            Some(Work::Put(request) | Work::Get(request)) => request.test()?,
            Some(Work::Flush(gets)) => gets.clone().into_iter().map(|get| self.poll(get)).collect::<Option<_>>()?,
        };
        self.open.entry(id).and_modify(|(_, work)| *work = Work::Over(result.clone()));
        Some(result)
    }
}
