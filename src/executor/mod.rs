//! Threads, mailboxes and sleeping. Knows actors only as [`Actors`].
//!
//! Each set of actors has a seat: a lock round it, a mailbox, and a thread that runs it. Callers
//! may be allowed to *borrow* the first seat and run it themselves; its thread then stands back
//! while they keep coming, and takes over when they stop.

mod mailbox;
mod process;
mod wakeup;
mod worker;

use std::collections::VecDeque;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use slog::{Logger, error};

pub(crate) use self::process::block_signals;

use self::mailbox::Mailbox;
use self::process::Generation;
use crate::error::{Error, ErrorKind, Result};
use crate::platform::Core;

/// The actors that share a thread.
pub(crate) trait Actors: Send + 'static {
    type Msg: Send;

    /// Queues a message for the next turn.
    fn post(&mut self, msg: Self::Msg);

    /// Handles what is queued and polls once. `elsewhere` takes a message for another seat.
    /// Returns whether there was anything to do.
    fn turn(&mut self, elapsed: Duration, elsewhere: &mut dyn FnMut(usize, Self::Msg)) -> bool;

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

/// Whether callers send prompt messages one at a time, or in bursts that gain by sharing a turn.
#[derive(Default)]
struct Habit {
    /// Since a caller last asked for progress.
    sent: usize,
    bursts: bool,
}

impl Habit {
    /// Returns whether the message should have a turn to itself.
    fn note_sent(&mut self) -> bool {
        self.sent += 1;
        self.sent == 1 && !self.bursts
    }

    fn note_asked(&mut self) {
        if self.sent > 0 {
            self.bursts = std::mem::take(&mut self.sent) > 1;
        }
    }
}

struct Shared<A: Actors> {
    seats: Vec<Seat<A>>,
    borrowable: bool,
    /// Counts the turns that callers have taken.
    visits: AtomicU64,
    /// A caller has gone to sleep, so the thread should not stand back.
    handed_over: AtomicBool,
    stopping: AtomicBool,
    running: AtomicUsize,
    started: Duration,
    log: Logger,
}

/// Runs actors until [`Executor::stop`].
pub(crate) struct Executor<A: Actors> {
    shared: Arc<Shared<A>>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    generation: Generation,
}

impl<A: Actors> Executor<A> {
    /// Starts a thread on each core for the actors at the same place.
    pub(crate) fn start(actors: Vec<A>, cores: Vec<Core>, borrowable: bool, log: Logger) -> Result<Self> {
        let failed = |error| Error::new(ErrorKind::Fabric, format!("cannot start a progress thread: {error}"));
        let count = actors.len();
        let seat = |actors| {
            let outgoing = (0..count).map(|_| VecDeque::new()).collect();
            Ok(Seat {
                occupant: Mutex::new(Some(Occupant { actors, outgoing, habit: Habit::default() })),
                mailbox: Mailbox::new()?,
            })
        };
        let seats = actors.into_iter().map(seat).collect::<std::io::Result<_>>().map_err(failed)?;
        let (visits, handed_over, stopping, running) = Default::default();
        let shared =
            Shared { seats, borrowable, visits, handed_over, stopping, running, started: process::uptime(), log };
        let executor = Self { shared: Arc::new(shared), threads: Mutex::default(), generation: Generation::current() };
        for (index, core) in cores.into_iter().enumerate() {
            let shared = executor.shared.clone();
            executor.shared.running.fetch_add(1, Ordering::SeqCst);
            match thread::Builder::new()
                .name(format!("multirail-{index}"))
                .spawn(move || worker::run(&shared, index, &core))
            {
                Ok(thread) => hold(&executor.threads).push(thread),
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
    pub(crate) fn is_ours(&self) -> bool {
        self.generation.is_current()
    }

    /// Sends to the first seat. If the executor has stopped, or is not ours, the message is dropped.
    #[inline]
    pub(crate) fn send(&self, msg: A::Msg) {
        self.send_as(false, msg);
    }

    /// A `prompt` message is one that a peer may be waiting for. Unless callers send those in bursts, it is
    /// handled at once.
    #[inline]
    pub(crate) fn send_as(&self, prompt: bool, msg: A::Msg) {
        let mailbox = &self.shared.seats[0].mailbox;
        if let Some(Some(occupant)) = self.borrow().as_deref_mut() {
            // Whatever is in the mailbox was sent first.
            mailbox.drain(|earlier| occupant.actors.post(earlier));
            occupant.actors.post(msg);
            if prompt && occupant.habit.note_sent() {
                self.shared.turn(0, occupant);
            }
            return mailbox.wakeup.wake_under_lock();
        }
        if self.is_ours() {
            mailbox.send(msg);
        }
    }

    /// Takes a turn on the caller's thread, if that is allowed and nobody else is taking one.
    #[inline]
    pub(crate) fn assist(&self) {
        let (shared, mut seat) = (&*self.shared, self.borrow());
        let Some(Some(occupant)) = seat.as_deref_mut() else { return };
        shared.visits.store(shared.visits.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        occupant.habit.note_asked();
        shared.turn(0, occupant);
        // The turn may have set a timer that the sleeping thread knows nothing of.
        shared.seats[0].mailbox.wakeup.wake_under_lock();
    }

    #[inline]
    fn borrow(&self) -> Option<MutexGuard<'_, Option<Occupant<A>>>> {
        (self.shared.borrowable && self.is_ours()).then(|| self.shared.seats[0].occupant.try_lock().ok()).flatten()
    }

    /// Says that the caller is going to sleep, so the thread must take over now.
    pub(crate) fn hand_over(&self) {
        if self.shared.borrowable && !self.shared.handed_over.swap(true, Ordering::SeqCst) {
            self.shared.seats[0].mailbox.wakeup.wake_always();
        }
    }

    /// Whether the caller is one of the executor's threads, which must never wait for an actor.
    pub(crate) fn is_inside(&self) -> bool {
        IN_TURN.get()
    }

    /// Stops the actors, and waits up to `patience` for them to have let go of everything.
    /// It joins no thread, so it may be called at exit.
    pub(crate) fn stop(&self, patience: Duration) -> bool {
        self.shared.request_stop();
        let until = Instant::now() + patience;
        while !self.shared.seats.iter().all(|seat| seat.mailbox.is_closed()) {
            if Instant::now() >= until {
                return false;
            }
            thread::sleep(Duration::from_micros(100));
        }
        true
    }

    /// Waits for the threads to end, after a [`Self::stop`] that succeeded.
    pub(crate) fn join(&self) {
        std::mem::take(&mut *hold(&self.threads)).into_iter().for_each(|thread| _ = thread.join());
    }
}

thread_local! {
    /// Actors wake callers' wakers and drop callers' buffers, and either may call back in.
    static IN_TURN: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

impl<A: Actors> Shared<A> {
    /// One turn of a seat. A panic in it stops the executor, which fails every request.
    fn turn(&self, index: usize, Occupant { actors, outgoing, .. }: &mut Occupant<A>) -> bool {
        if self.stopping.load(Ordering::Relaxed) {
            return false;
        }
        let outer = IN_TURN.replace(true);
        let turn = catch_unwind(AssertUnwindSafe(|| {
            self.seats[index].mailbox.drain(|msg| actors.post(msg));
            actors.turn(process::uptime() - self.started, &mut |to, msg| outgoing[to].push_back(msg))
        }));
        IN_TURN.set(outer);
        let busy = turn.unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            error!(
                self.log,
                "internal error, so this device stops and its requests fail: {}",
                text.unwrap_or("a panic")
            );
            self.request_stop();
            false
        });
        (self.seats.len() > 1 && self.pass_on(outgoing)) || busy
    }

    /// Returns whether some messages found no room.
    fn pass_on(&self, outgoing: &mut [VecDeque<A::Msg>]) -> bool {
        let mut spilled = false;
        for (seat, queue) in self.seats.iter().zip(outgoing).filter(|(_, queue)| !queue.is_empty()) {
            seat.mailbox.send_batch(queue);
            spilled |= !queue.is_empty();
        }
        spilled
    }

    fn request_stop(&self) {
        self.stopping.store(true, Ordering::SeqCst);
        self.seats.iter().for_each(|seat| seat.mailbox.wakeup.wake_always());
    }

    /// The last thread out drops the actors, and with them their requests: only then has every
    /// rail been halted.
    fn leave(&self) {
        if self.running.fetch_sub(1, Ordering::SeqCst) == 1 {
            IN_TURN.set(true);
            for seat in &self.seats {
                hold(&seat.occupant).iter_mut().for_each(|occupant| occupant.actors.halt());
            }
            for seat in &self.seats {
                let occupant = hold(&seat.occupant).take();
                drop(occupant);
                seat.mailbox.close();
            }
            IN_TURN.set(false);
        }
    }
}

fn hold<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
