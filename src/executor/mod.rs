//! Threads, mailboxes and sleeping. Knows actors only as [`Actors`].
//!
//! Each set of actors has a seat: a lock round it, a mailbox, and a thread that runs it. Callers
//! may be allowed to *borrow* the first seat and run it themselves; its thread then stands back
//! while they keep coming, and takes over when they stop.

mod habit;
mod mailbox;
mod process;
mod wakeup;
mod worker;

use std::any::Any;
use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use slog::{Logger, error};

pub(crate) use self::process::block_signals;

use self::habit::Habit;
use self::mailbox::Mailbox;
use self::process::Generation;
use crate::error::{Error, ErrorKind, Result};
use crate::hint::{expected, likely};
use crate::platform::Core;

/// The actors that share a thread.
pub(crate) trait Actors: Send + 'static {
    type Msg: Send;

    /// Queues a message for the next turn.
    fn post(&mut self, msg: Self::Msg);

    /// Whether a caller may now call them directly, in place of posting a message.
    fn takes_calls(&self) -> bool;

    /// Takes none before the next turn.
    fn refuse_calls(&mut self);

    /// Polls once, cheaply, and says whether a turn should follow.
    fn glance(&mut self) -> bool;

    /// Takes the place of the turn after a glance, if what that has found needs no clock. Returns whether it has.
    fn turn_briefly(&mut self) -> bool;

    /// Handles what is queued and polls once. `elapsed` is in nanoseconds, and `elsewhere` takes a message for
    /// another seat. Returns whether there was anything to do.
    fn turn(&mut self, elapsed: u64, elsewhere: &mut dyn FnMut(usize, Self::Msg)) -> bool;

    /// Whether a request would be held up if no turn came for some milliseconds.
    fn is_awaited(&self) -> bool;

    /// A descriptor for each source of events, or `None` for one that has to be polled.
    fn wait_fds(&self) -> Vec<Option<RawFd>>;

    /// Prepares those descriptors for sleep, straight after a turn.
    fn rest(&mut self) -> Rest;

    /// Stops all access to callers' memory. Only dropping follows.
    fn halt(&mut self);
}

/// How long actors can do without a turn, if no message or event comes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rest {
    Busy,
    For(Duration),
    UntilWoken,
}

struct Seat<A: Actors> {
    /// `None` once the executor has stopped.
    occupant: Mutex<Option<Occupant<A>>>,
    mailbox: Mailbox<A::Msg>,
}

struct Occupant<A: Actors> {
    actors: A,
    /// By seat: messages that have not yet gone into its mailbox. An actor never waits for room.
    outgoing: Vec<VecDeque<A::Msg>>,
    habit: Habit,
}

/// A caller's hold on the actors, which it may call directly.
pub(crate) struct Visit<'a, A: Actors> {
    shared: &'a Shared<A>,
    occupant: MappedMutexGuard<'a, Occupant<A>>,
}

impl<A: Actors> Visit<'_, A> {
    /// Gives the default if `work` panics.
    #[inline(always)]
    pub(crate) fn call<R: Default>(mut self, work: impl FnOnce(&mut A) -> R) -> R {
        self.shared.guarded(&mut self.occupant.actors, work)
    }

    /// For a caller that catches panics itself. One still stops the executor.
    #[inline(always)]
    pub(crate) fn call_uncaught<R>(mut self, work: impl FnOnce(&mut A) -> R) -> R {
        self.shared.run(&mut self.occupant.actors, work)
    }
}

struct Shared<A: Actors> {
    first: Seat<A>,
    others: Vec<Seat<A>>,
    borrowable: bool,
    callers_compute: bool,
    /// Counts the turns that callers have taken.
    visits: AtomicU64,
    /// A caller has gone to sleep, so the thread should not stand back.
    handed_over: AtomicBool,
    stopping: AtomicBool,
    running: AtomicUsize,
    /// In nanoseconds of [`process::uptime`].
    started: u64,
    log: Logger,
}

/// Runs actors until [`Executor::stop`].
pub(crate) struct Executor<A: Actors> {
    shared: Arc<Shared<A>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    generation: Generation,
    /// The generation whose callers may borrow the first seat.
    borrowers: Generation,
}

impl<A: Actors> Executor<A> {
    /// Starts a thread on each core for the actors at the same place. If `callers_compute` between their calls, as MPI
    /// programs do, the thread of a borrowed seat keeps off their core while nothing waits.
    pub(crate) fn start(
        actors: Vec<A>,
        cores: Vec<Core>,
        borrowable: bool,
        callers_compute: bool,
        log: Logger,
    ) -> Result<Self> {
        let failed = |error| Error::new(ErrorKind::Fabric, format!("cannot start a progress thread: {error}"));
        let count = actors.len();
        let seat = |actors| {
            let outgoing = (0..count).map(|_| VecDeque::new()).collect();
            Ok(Seat {
                occupant: Mutex::new(Some(Occupant { actors, outgoing, habit: Habit::default() })),
                mailbox: Mailbox::new()?,
            })
        };
        let mut others = actors.into_iter().map(seat).collect::<std::io::Result<Vec<_>>>().map_err(failed)?;
        let (first, started) = (others.remove(0), process::uptime());
        let (visits, handed_over, stopping, running) = Default::default();
        let shared =
            Shared { first, others, borrowable, callers_compute, visits, handed_over, stopping, running, started, log };
        let generation = Generation::current();
        let borrowers = if borrowable { generation } else { Generation::NONE };
        let executor = Self { shared: Arc::new(shared), threads: Mutex::default(), generation, borrowers };
        for (index, core) in cores.into_iter().enumerate() {
            let shared = executor.shared.clone();
            executor.shared.running.fetch_add(1, Ordering::SeqCst);
            match thread::Builder::new()
                .name(format!("multirail-{index}"))
                .spawn(move || worker::run(&shared, index, &core))
            {
                Ok(thread) => executor.threads.lock().push(thread),
                Err(error) => {
                    executor.shared.request_stop();
                    executor.shared.leave();
                    return Err(failed(error));
                }
            }
        }
        Ok(executor)
    }

    /// False in a forked child, which has the descriptors but not the threads, and must use neither.
    #[inline(always)]
    pub(crate) fn is_ours(&self) -> bool {
        self.generation.is_current()
    }

    /// Sends to the first seat. If the executor has stopped, or is not ours, the message is dropped.
    #[inline(never)]
    pub(crate) fn send(&self, msg: A::Msg) {
        let mailbox = &self.shared.first.mailbox;
        if let Some(Some(occupant)) = self.borrow().as_deref_mut() {
            // Whatever is in the mailbox was sent first.
            mailbox.drain(|earlier| occupant.actors.post(earlier));
            occupant.actors.post(msg);
            mailbox.wakeup.wake_under_lock();
        } else if self.is_ours() {
            mailbox.send(msg);
        }
    }

    /// `None` if the caller has to [send](Self::send) a message instead.
    #[inline(always)]
    pub(crate) fn visit(&self) -> Option<Visit<'_, A>> {
        self.visit_unless(|_| false)
    }

    /// The same for a send that would complete at once, unless it is better held for a burst.
    #[inline(always)]
    pub(crate) fn visit_to_send(&self) -> Option<Visit<'_, A>> {
        self.visit_unless(
            #[inline(always)]
            |habit| habit.holds_send(),
        )
    }

    /// The same for an empty message of a stream.
    pub(crate) fn visit_to_send_empty(&self) -> Option<Visit<'_, A>> {
        self.visit_unless(Habit::holds_empty_send)
    }

    /// The same for a send that leaves at the next turn in any case.
    #[inline(always)]
    pub(crate) fn visit_to_start_send(&self) -> Option<Visit<'_, A>> {
        self.visit_unless(
            #[inline(always)]
            |habit| {
                habit.holds_send();
                false
            },
        )
    }

    #[inline(always)]
    fn visit_unless(&self, declines: impl FnOnce(&mut Habit) -> bool) -> Option<Visit<'_, A>> {
        let (shared, seat) = (&*self.shared, self.borrow()?);
        let mut occupant = expected(MutexGuard::try_map(seat, Option::as_mut).ok())?;
        let is_free = likely(!declines(&mut occupant.habit)) && occupant.actors.takes_calls();
        (is_free && likely(!shared.first.mailbox.has_mail())).then_some(Visit { shared, occupant })
    }

    /// Makes progress on the caller's thread, if that is allowed and nobody else is making it.
    #[inline(always)]
    pub(crate) fn assist(&self) {
        self.assist_as(false);
    }

    /// The same for a caller who is sure to ask again soon. It may be left to add to a burst of sends first.
    #[inline(always)]
    pub(crate) fn assist_poller(&self) {
        self.assist_as(true);
    }

    #[inline(always)]
    fn assist_as(&self, polls: bool) {
        let (shared, mut seat) = (&*self.shared, self.borrow());
        let Some(Some(occupant)) = seat.as_deref_mut() else { return };
        shared.visits.store(shared.visits.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        if !occupant.habit.defers_progress(polls) && (shared.first.mailbox.has_mail() || occupant.actors.glance()) {
            shared.turn_for_caller(occupant);
        }
    }

    #[inline(always)]
    fn borrow(&self) -> Option<MutexGuard<'_, Option<Occupant<A>>>> {
        likely(self.borrowers.is_current()).then(|| expected(self.shared.first.occupant.try_lock())).flatten()
    }

    /// Catches the panic of a [`Visit::call_uncaught`], and gives the default for it.
    #[inline(always)]
    pub(crate) fn contain<R: Default>(&self, work: impl FnOnce() -> R) -> R {
        self.shared.contain(work)
    }

    /// Says that the caller is going to sleep, so the thread must take over now.
    pub(crate) fn hand_over(&self) {
        if self.shared.borrowable && !self.shared.handed_over.swap(true, Ordering::SeqCst) {
            self.shared.first.mailbox.wakeup.wake_always();
        }
    }

    /// Whether the caller is one of the executor's threads, which must never wait for an actor.
    pub(crate) fn is_inside(&self) -> bool {
        TURNS.get() > 0
    }

    /// Stops the actors, and waits up to `patience` for them to have let go of everything.
    /// It joins no thread, so it may be called at exit.
    pub(crate) fn stop(&self, patience: Duration) -> bool {
        self.shared.request_stop();
        let until = Instant::now() + patience;
        while !self.shared.seats().all(|seat| seat.mailbox.is_closed()) {
            if Instant::now() >= until {
                return false;
            }
            thread::sleep(Duration::from_micros(100));
        }
        true
    }

    /// Waits for the threads to end, after a [`Self::stop`] that succeeded.
    pub(crate) fn join(&self) {
        std::mem::take(&mut *self.threads.lock()).into_iter().for_each(|thread| _ = thread.join());
    }
}

thread_local! {
    /// How many turns this thread is in. Actors wake callers' wakers and drop callers' buffers, and either may call back in.
    static TURNS: std::cell::Cell<u32> = const { std::cell::Cell::new(0) };
}

#[inline(always)]
fn count_turns(change: i32) {
    TURNS.with(|turns| turns.set(turns.get().wrapping_add_signed(change)));
}

impl<A: Actors> Shared<A> {
    fn seats(&self) -> impl Iterator<Item = &Seat<A>> {
        [&self.first].into_iter().chain(&self.others)
    }

    fn seat(&self, index: usize) -> &Seat<A> {
        index.checked_sub(1).map_or(&self.first, |index| &self.others[index])
    }

    #[inline(always)]
    fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    #[inline(never)]
    fn turn_for_caller(&self, occupant: &mut Occupant<A>) {
        let (seat, actors) = (&self.first, &mut occupant.actors);
        if !self.is_stopping() {
            self.guarded(
                actors,
                #[inline(always)]
                |actors| {
                    if seat.mailbox.has_mail() || !actors.turn_briefly() {
                        self.turn_unguarded(seat, actors, &mut |_, _| unreachable!("a seat that is borrowed is alone"));
                    }
                },
            );
        }
        // The turn may have set a timer that the sleeping thread knows nothing of.
        self.first.mailbox.wakeup.wake_under_lock();
    }

    /// One turn of a seat, on its own thread.
    fn turn_for_thread(&self, seat: &Seat<A>, Occupant { actors, outgoing, .. }: &mut Occupant<A>) -> bool {
        let turn = |actors: &mut A| self.turn_unguarded(seat, actors, &mut |to, msg| outgoing[to].push_back(msg));
        let busy = !self.is_stopping() && self.guarded(actors, turn);
        (!self.others.is_empty() && self.pass_on(outgoing)) || busy
    }

    #[inline(always)]
    fn turn_unguarded(&self, seat: &Seat<A>, actors: &mut A, elsewhere: &mut dyn FnMut(usize, A::Msg)) -> bool {
        seat.mailbox.drain(|msg| actors.post(msg));
        actors.turn(process::uptime() - self.started, elsewhere)
    }

    /// Runs actors. A panic stops the executor, which fails every request.
    #[inline(always)]
    fn run<R>(&self, actors: &mut A, work: impl FnOnce(&mut A) -> R) -> R {
        /// It is dropped only by a panic.
        struct Turn<'a, A: Actors>(&'a Shared<A>, &'a mut A);
        impl<A: Actors> Drop for Turn<'_, A> {
            fn drop(&mut self) {
                count_turns(-1);
                self.1.refuse_calls();
                self.0.request_stop();
            }
        }
        count_turns(1);
        let turn = Turn(self, actors);
        let result = work(turn.1);
        std::mem::forget(turn);
        count_turns(-1);
        result
    }

    /// The same, and a panic gives the default.
    #[inline(always)]
    fn guarded<R: Default>(&self, actors: &mut A, work: impl FnOnce(&mut A) -> R) -> R {
        self.contain(
            #[inline(always)]
            || self.run(actors, work),
        )
    }

    #[inline(always)]
    fn contain<R: Default>(&self, work: impl FnOnce() -> R) -> R {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            self.log_panic(panic);
            R::default()
        })
    }

    #[cold]
    fn log_panic(&self, panic: Box<dyn Any + Send>) {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        error!(self.log, "internal error, so this device stops and its requests fail: {}", text.unwrap_or("a panic"));
    }

    /// Returns whether some messages found no room.
    fn pass_on(&self, outgoing: &mut [VecDeque<A::Msg>]) -> bool {
        let mut spilled = false;
        for (seat, queue) in self.seats().zip(outgoing).filter(|(_, queue)| !queue.is_empty()) {
            seat.mailbox.send_batch(queue);
            spilled |= !queue.is_empty();
        }
        spilled
    }

    fn request_stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.seats().for_each(|seat| seat.mailbox.wakeup.wake_always());
    }

    /// The last thread out drops the actors, and with them their requests: only then has every
    /// rail been halted.
    fn leave(&self) {
        if self.running.fetch_sub(1, Ordering::SeqCst) == 1 {
            count_turns(1);
            for seat in self.seats() {
                seat.occupant.lock().iter_mut().for_each(|occupant| occupant.actors.halt());
            }
            for seat in self.seats() {
                let occupant = seat.occupant.lock().take();
                drop(occupant);
                seat.mailbox.close();
            }
            count_turns(-1);
        }
    }
}
