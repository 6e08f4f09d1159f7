//! Asking a runtime's devices about themselves, without ever depending on their answer.
//!
//! Nothing here runs the actors or takes their lock, so a thread that is stuck inside a provider
//! makes an answer late, and no more.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::events::{Inspection, Recording};
use super::report::{self, Activity};
use crate::config::Placement;
use crate::platform::DeviceInfo;
use crate::request::{Promise, Slot};

/// How long all of a runtime's devices together have to answer.
const PATIENCE: Duration = Duration::from_secs(2);
/// The most questions that may lie in the mailbox of a device that does not read it.
const UNREAD_MAX: usize = 64;

/// An open device.
pub(crate) struct Watched {
    /// With neither activity nor error.
    about: report::Device,
    /// What the times of its trace count from.
    opened: Instant,
    pub(super) ask: Box<dyn Fn(Inspection) + Send + Sync>,
}

impl Watched {
    /// `ask` must not wait, and drops the question if the device has stopped.
    pub(crate) fn new(
        info: &DeviceInfo,
        placement: Placement,
        opened: Instant,
        ask: impl Fn(Inspection) + Send + Sync + 'static,
    ) -> Self {
        let (name, provider, protocol) = (info.name.clone(), info.provider.clone(), info.protocol.to_string());
        let about = report::Device { name, provider, protocol, placement: placement.to_string(), ..Default::default() };
        Self { about, opened, ask: Box::new(ask) }
    }
}

struct Entry {
    device: Watched,
    /// For each question that was given up on: whether it still has no answer.
    unread: Mutex<Vec<Box<dyn Fn() -> bool + Send>>>,
}

/// What a device has recorded, with what it takes to show that.
pub(super) struct Trace {
    pub(super) recording: Recording,
    pub(super) opened: Instant,
}

pub(super) struct Devices {
    about: report::Runtime,
    started: Instant,
    entries: Mutex<Vec<Arc<Entry>>>,
}

impl Devices {
    pub(super) fn new(about: report::Runtime) -> Self {
        Self { about, started: Instant::now(), entries: Mutex::default() }
    }

    pub(super) fn add(&self, mut device: Watched) {
        let (mut entries, name) = (hold(&self.entries), device.about.name.clone());
        // An MPI rank opens its device once for each context.
        let mut names = (1..).map(|count| if count == 1 { name.clone() } else { format!("{name}@{count}") });
        device.about.name =
            names.find(|name| entries.iter().all(|it| it.device.about.name != *name)).unwrap_or_default();
        entries.push(Arc::new(Entry { device, unread: Mutex::default() }));
    }

    /// Has devices that are open already keep so many events, or none.
    pub(super) fn trace(&self, capacity: usize) {
        hold(&self.entries).iter().for_each(|entry| (entry.device.ask)(Inspection::Trace { capacity, is_late: true }));
    }

    pub(super) fn report(&self) -> report::Runtime {
        // A rail that is late still looks for its place in the slot.
        let take = |slot: &mut Activity| {
            let rails = slot.rails.clone();
            (!rails.is_empty()).then(|| std::mem::replace(slot, Activity { rails, ..Activity::default() }))
        };
        let devices = self.ask_all(Inspection::Report, take).into_iter().map(|(entry, answer)| report::Device {
            error: answer.as_ref().err().cloned(),
            activity: answer.ok(),
            ..entry.device.about.clone()
        });
        let devices = devices.collect();
        report::Runtime { devices, uptime_seconds: self.started.elapsed().as_secs_f64(), ..self.about.clone() }
    }

    /// In the order of a report's devices.
    pub(super) fn traces(&self) -> Vec<Result<Trace, String>> {
        let take = |slot: &mut Recording| (!slot.rails.is_empty()).then(|| std::mem::take(slot));
        let answers = self.ask_all(Inspection::Recording, take).into_iter();
        answers.map(|(entry, answer)| Ok(Trace { recording: answer?, opened: entry.device.opened })).collect()
    }

    /// `take` gives `None` for a slot that the router has not filled.
    fn ask_all<T: Default + Send + 'static>(
        &self,
        question: fn(Promise<T>) -> Inspection,
        take: impl Fn(&mut T) -> Option<T>,
    ) -> Vec<(Arc<Entry>, Result<T, String>)> {
        let entries = hold(&self.entries).clone();
        let slots: Vec<_> = entries.iter().map(|entry| entry.ask(question)).collect();
        let until = Instant::now() + PATIENCE;
        while !slots.iter().flatten().all(Slot::is_done) && Instant::now() < until {
            std::thread::sleep(Duration::from_micros(500));
        }
        let answer = |entry: &Entry, slot: Option<Slot<T>>| {
            match slot.as_ref().map(|slot| slot.read(&take)) {
                Some(Ok(Some(answer))) => return Ok(answer),
                Some(Err(_)) => return Err("it has stopped; the log says why".into()),
                _ => hold(&entry.unread).extend(slot.map(|slot| Box::new(move || !slot.is_done()) as _)),
            }
            Err(format!(
                "its actors have not answered for {} s: the thread that runs them is starved, or stuck in libfabric, \
                 a driver, or a logger or waker of the application",
                PATIENCE.as_secs()
            ))
        };
        entries.into_iter().zip(slots).map(|(entry, slot)| (entry.clone(), answer(&entry, slot))).collect()
    }
}

impl Entry {
    fn ask<T: Default>(&self, question: fn(Promise<T>) -> Inspection) -> Option<Slot<T>> {
        let mut unread = hold(&self.unread);
        unread.retain(|is_unread| is_unread());
        let slot = (unread.len() < UNREAD_MAX).then(Slot::new)?;
        (self.device.ask)(question(slot.promise()));
        Some(slot)
    }
}

pub(super) fn hold<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
