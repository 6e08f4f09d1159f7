//! Requests: polled, waited for, cancelled or awaited.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use super::engine::{Engine, forked};
use super::group::RawRequest;
use crate::actors::{Msg, Status};
use crate::error::{Error, Result};
use crate::request::{RequestId, Slot};

/// An operation that has started, and in the end gives a `T`. It runs whether or not it is polled.
///
/// It is a [`Future`] that works on any executor. Dropping or forgetting it is safe. A send, or a
/// one-sided transfer of a region, then carries on unseen, and its buffer is freed when it is over. A transfer of
/// a pool's pages is cancelled by a drop. A dropped receive leaves
/// its message to the next. A dropped accept, or wait for a notice, takes nothing; a dropped connect is given up.
#[must_use = "the request runs regardless, but only this tells how it ended"]
pub struct Request<T> {
    state: State<T>,
    /// That of a request that is over, until it is given. A tagged one holds the outcome that it has if it succeeds.
    outcome: Option<T>,
}

enum State<T> {
    Open(Box<dyn Operation<T>>),
    /// A tagged send or receive, which allocates nothing. The function amends its outcome.
    Tagged(RawRequest, Amend<T>),
    Over,
}

pub(super) type Amend<T> = fn(T, Result<Status>) -> T;

/// What cancelling a request does.
pub(super) enum Stop<V> {
    /// Nothing: it ends soon in any case.
    Never,
    /// The actors are asked, and the request ends when they have stopped it or it has won.
    Ask(Ask),
    /// The same, and on a drop the actors take back whatever they have put in its slot, or go on to.
    AskOrGiveBack(Ask, GiveBack<V>),
    /// It ends at once. Dropping its `finish` tidies up.
    Now,
    /// It ends at once, on a drop too, and the actors take back whatever they have put in its slot.
    GiveBack(GiveBack<V>),
}

type Ask = Box<dyn Fn(RequestId) -> Msg + Send + Sync>;
type GiveBack<V> = Box<dyn Fn(Slot<V>) -> Msg + Send + Sync>;

/// How a caller waits for a request.
#[derive(Clone, Copy)]
pub(super) enum Wait<'a> {
    No,
    Waking(&'a Waker),
    Blocking(Option<Duration>),
}

impl Wait<'_> {
    /// Makes progress, and says whether the request is over. In a forked child every request is.
    #[inline(always)]
    pub(super) fn until_over<V>(self, engine: &Engine, slot: &Slot<V>) -> bool {
        match self {
            Self::No => engine.test(slot) || !engine.is_ours(),
            Self::Waking(waker) => !engine.is_ours() || engine.poll(slot, waker),
            Self::Blocking(limit) => engine.wait(slot, limit) || !engine.is_ours(),
        }
    }
}

/// Hides the type of the slot.
trait Operation<T>: Send + Sync {
    fn is_over(&self, wait: Wait<'_>) -> bool;
    /// Returns whether the request is now over.
    fn cancel(&mut self) -> bool;
    fn finish(&mut self, cancelled: bool) -> Option<T>;
}

struct Open<V: Default, F> {
    engine: Arc<Engine>,
    slot: Slot<V>,
    stop: Stop<V>,
    finish: Option<F>,
}

impl<V: Default + Send, T, F: FnOnce(Result<V>) -> T + Send + Sync> Operation<T> for Open<V, F> {
    fn is_over(&self, wait: Wait<'_>) -> bool {
        wait.until_over(&self.engine, &self.slot)
    }

    fn cancel(&mut self) -> bool {
        if let Stop::Ask(message) | Stop::AskOrGiveBack(message, _) = &self.stop {
            self.engine.executor.send(message(self.slot.request()));
        }
        matches!(self.stop, Stop::Now | Stop::GiveBack(_)) && !self.slot.is_done()
    }

    fn finish(&mut self, cancelled: bool) -> Option<T> {
        let finish = self.finish.take()?;
        if cancelled || !self.engine.is_ours() {
            return Some(finish(Err(if cancelled { Error::cancelled() } else { forked() })));
        }
        self.stop = Stop::Never;
        Some(finish(self.slot.read(std::mem::take)))
    }
}

impl<V: Default, F> Drop for Open<V, F> {
    fn drop(&mut self) {
        if let Stop::GiveBack(message) | Stop::AskOrGiveBack(_, message) = &self.stop {
            self.engine.executor.send(message(std::mem::replace(&mut self.slot, Slot::new())));
        }
    }
}

impl<T> Request<T> {
    /// `finish` holds what the caller gets back, and runs once `slot` is done.
    pub(super) fn new<V: Default + Send + 'static>(
        engine: &Arc<Engine>,
        slot: Slot<V>,
        stop: Stop<V>,
        finish: impl FnOnce(Result<V>) -> T + Send + Sync + 'static,
    ) -> Self {
        Self {
            state: State::Open(Box::new(Open { engine: engine.clone(), slot, stop, finish: Some(finish) })),
            outcome: None,
        }
    }

    #[inline(always)]
    pub(super) fn tagged(request: RawRequest, outcome: T, amend: Amend<T>) -> Self {
        Self { state: State::Tagged(request, amend), outcome: Some(outcome) }
    }

    pub(super) fn over(outcome: T) -> Self {
        Self { state: State::Over, outcome: Some(outcome) }
    }

    /// Makes progress without blocking, and gives the outcome if there is one.
    ///
    /// # Panics
    /// If the outcome has already been given. So do the other ways of getting it.
    #[inline]
    pub fn test(&mut self) -> Option<T> {
        self.take_if(Wait::No)
    }

    /// Blocks until the request is over. A dead peer ends it after the peer timeout.
    pub fn wait(mut self) -> T {
        loop {
            if let Some(outcome) = self.take_if(Wait::Blocking(None)) {
                return outcome;
            }
        }
    }

    /// Blocks for at most `limit`. If that gives `None`, the request goes on.
    pub fn wait_timeout(&mut self, limit: Duration) -> Option<T> {
        self.take_if(Wait::Blocking(Some(limit)))
    }

    /// Asks for the request to stop. Its outcome then tells whether it did, with
    /// [`ErrorKind::Cancelled`](crate::ErrorKind::Cancelled), or had already gone too far.
    ///
    /// A message that has met its receive is always delivered, and a receive is withdrawn only with
    /// the sender's consent, which takes a round trip. A one-sided transfer ends within a second.
    pub fn cancel(&mut self) {
        if let State::Tagged(request, ..) = &self.state {
            request.cancel();
        } else if let State::Open(operation) = &mut self.state
            && let Some(outcome) = operation.cancel().then(|| operation.finish(true)).flatten()
        {
            *self = Self::over(outcome);
        }
    }

    #[inline(always)]
    fn take_if(&mut self, wait: Wait<'_>) -> Option<T> {
        const TAKEN: &str = "a multirail request was polled after it had given its outcome";
        match &mut self.state {
            State::Over => Some(self.outcome.take().expect(TAKEN)),
            State::Tagged(request, amend) => {
                let result = request.is_over(wait).then(|| request.finish())?;
                Some(amend(self.outcome.take().expect(TAKEN), result))
            }
            State::Open(operation) => {
                let outcome = operation.is_over(wait).then(|| operation.finish(false))?;
                self.state = State::Over;
                outcome
            }
        }
    }
}

// Nothing is ever pinned: the outcome only moves out.
impl<T> Unpin for Request<T> {}

impl<T> Future for Request<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        self.take_if(Wait::Waking(context.waker())).map_or(Poll::Pending, Poll::Ready)
    }
}

impl<T> fmt::Debug for Request<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

/// An error, with the buffer that the operation had taken. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failure<B> {
    /// What went wrong.
    pub error: Error,
    /// Nothing touches it any more. A receive or read may have filled any part of it.
    pub buffer: B,
}

impl<B> Failure<B> {
    /// Pairs `buffer` with either outcome.
    pub(super) fn attach<T>(result: Result<T>, buffer: B) -> Result<(B, T), Self> {
        match result {
            Ok(value) => Ok((buffer, value)),
            Err(error) => Err(Self { error, buffer }),
        }
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failure<B> {}
