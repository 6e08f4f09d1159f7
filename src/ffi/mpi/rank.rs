//! All that one MPI process has of multirail.

use std::io::Write;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use slog::{Logger, Record};

use super::context::{Context, Finished};
use super::host::Host;
use crate::api::{Reuse, Runtime};
use crate::config::Config;
use crate::error::Result;
use crate::memory::Vendor;
use crate::telemetry::TextDrain;

pub(super) struct Rank {
    pub(super) host: Host,
    shares_memory: bool,
    /// Never empty. They close before the runtime stops.
    contexts: Vec<Context>,
    /// Where the next poll starts, if the last one ran out of room.
    resume: AtomicUsize,
    _runtime: Runtime,
}

impl Rank {
    /// Opens the contexts, and gives the address to publish.
    pub(super) fn start(host: Host, own: u32, peers: u32) -> Result<(Self, Vec<u8>)> {
        let vendors = if host.has_gpus { Vendor::GPUS } else { &[] };
        let config = Config { vendors, ..Config::load_own()?.for_mpi_rank() };
        let (count, shares_memory) = (config.mpi_contexts, config.shared_memory);
        let print = move |_: &Record<'_>, text: &str| {
            // One write, so that the lines of several ranks do not mix.
            _ = std::io::stderr().write_all(format!("[rank {own}] multirail: {text}\n").as_bytes());
        };
        let runtime = Runtime::new(config, Logger::root(TextDrain(print), slog::o!()))?;
        let (device, mut address) = (&runtime.devices()[0], Vec::new());
        let open = |index| {
            let device = if index == 0 { device.clone() } else { device.sibling() };
            let (member, reuse) = (device.member()?, Reuse::new(&device, count)?);
            address.extend(member.handle().to_bytes());
            let group = member.join_lazily(own, peers, Box::new(move |peer| host.handle_of(peer, index, count)));
            Ok(Context::new(group, reuse))
        };
        let contexts = (0..count).map(open).collect::<Result<_>>()?;
        Ok((Self { host, shares_memory, contexts, resume: AtomicUsize::new(0), _runtime: runtime }, address))
    }

    /// Open MPI gives a communicator the lowest id that is free on all of its ranks, so this is
    /// round-robin, and the same everywhere. One that is made from a group counts in its upper half instead.
    #[inline(always)]
    pub(super) fn context_of(&self, communicator: u64) -> &Context {
        match &self.contexts[..] {
            [only] => only,
            all => &all[(communicator ^ communicator >> 32) as u32 as usize % all.len()],
        }
    }

    /// The longest message that most likely needs no registration, with a peer that is on this host or may not be.
    pub(super) fn unregistered_max(&self, is_local: bool) -> usize {
        if is_local && self.shares_memory { usize::MAX } else { self.contexts[0].group.copied_max() }
    }

    pub(super) fn unmapped(&self, range: Range<usize>) {
        self.contexts.iter().for_each(|context| context.reuse.unmapped(range.clone()));
    }

    /// Makes progress, and reports at most `room` requests. Open MPI lets one waiting thread poll
    /// for all, so every context has its turn. One on which nobody waits is left to its own thread.
    #[inline(always)]
    pub(super) fn poll(&self, mut room: usize, mut report: impl FnMut(Finished)) {
        let first = self.resume.load(Ordering::Relaxed);
        for index in (first..self.contexts.len()).chain(0..first) {
            let context = &self.contexts[index];
            context.reuse.tidy();
            if index == 0 || !context.is_idle() {
                context.group.progress();
            }
            while room > 0
                && let Some(finished) = context.take_finished()
            {
                report(finished);
                room -= 1;
            }
            if room == 0 {
                return self.resume.store((index + 1) % self.contexts.len(), Ordering::Relaxed);
            }
        }
    }
}
