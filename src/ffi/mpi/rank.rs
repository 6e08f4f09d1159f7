//! All that one MPI process has of multirail.

use std::io::Write;
use std::sync::atomic::{AtomicUsize, Ordering};

use slog::{Logger, Record};

use super::context::{Context, Finished};
use super::host::Host;
use crate::api::Runtime;
use crate::config::Config;
use crate::error::Result;
use crate::telemetry::TextDrain;

pub(super) struct Rank {
    pub(super) host: Host,
    /// Never empty. They close before the runtime stops.
    contexts: Vec<Context>,
    /// Where the next poll starts, if the last one ran out of room.
    resume: AtomicUsize,
    _runtime: Runtime,
}

impl Rank {
    /// Opens the contexts, and gives the address to publish.
    pub(super) fn start(host: Host, own: u32, peers: u32) -> Result<(Self, Vec<u8>)> {
        let config = Config::load_own()?.for_mpi_rank();
        let count = config.mpi_contexts;
        let print = move |_: &Record<'_>, text: &str| {
            // One write, so that the lines of several ranks do not mix.
            _ = std::io::stderr().write_all(format!("[rank {own}] multirail: {text}\n").as_bytes());
        };
        let runtime = Runtime::new(config, Logger::root(TextDrain(print), slog::o!()))?;
        let (device, mut address) = (&runtime.devices()[0], Vec::new());
        let open = |index| {
            let member = if index == 0 { device.member() } else { device.sibling().member() }?;
            address.extend(member.handle().to_bytes());
            Ok(Context::new(member.join_lazily(own, peers, Box::new(move |peer| host.handle_of(peer, index, count)))))
        };
        let contexts = (0..count).map(open).collect::<Result<_>>()?;
        Ok((Self { host, contexts, resume: AtomicUsize::new(0), _runtime: runtime }, address))
    }

    /// Open MPI gives a communicator the lowest id that is free on all of its ranks, so this is
    /// round-robin, and the same everywhere.
    pub(super) fn context_of(&self, communicator: u32) -> &Context {
        &self.contexts[communicator as usize % self.contexts.len()]
    }

    /// Makes progress, and reports at most `room` requests. Open MPI lets one waiting thread poll
    /// for all, so every context has its turn. One on which nobody waits is left to its own thread.
    pub(super) fn poll(&self, mut room: usize, mut report: impl FnMut(Finished)) {
        let first = self.resume.load(Ordering::Relaxed);
        for index in (first..self.contexts.len()).chain(0..first) {
            let context = &self.contexts[index];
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
