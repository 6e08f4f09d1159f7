//! GPU memory for one-sided transfers: registered with the rails where they can reach it, and staged where not.

use std::any::Any;
use std::sync::{Arc, Weak};
use std::thread;

use crossbeam_channel::Receiver;
use slog::{info, warn};

use super::Device;
use super::engine::Engine;
use super::region::Registration;
use crate::actors::{AccessMsg, Gate, Msg, StagedCopy, Staging};
use crate::error::{Error, ErrorKind, Result};
use crate::executor::block_signals;
use crate::memory::{Driver, Kind, Lease, Memory, Pinned, Vendor};
use crate::platform::accelerator;
use crate::wire::BATCH_BYTES_MAX;

/// Half of them serve each way.
const CHUNKS: usize = 64;

impl Device {
    /// # Safety
    /// The range must stay allocated until `owner` is dropped, or without one until the lease has no slice left.
    pub(super) unsafe fn lease_gpu(
        &self,
        start: *mut u8,
        len: usize,
        owner: Option<Arc<dyn Any + Send + Sync>>,
    ) -> Result<Arc<Lease>> {
        let driver = accelerator::find(Vendor::GPUS).map_err(|why| Error::new(ErrorKind::Unavailable, why))?;
        let (engine, kind, log) = (self.engine()?, driver.locate_range(start.addr(), len)?, self.log());
        let memory = |is_staged| {
            let owner = owner.clone().map(|owner| Box::new(owner) as _);
            Memory::on_accelerator(kind, is_staged, engine.new_region_id(), start, len, owner)
        };
        let registered = self.direct().map(|_| Registration::new(engine, memory(false)));
        let (memory, registration) = match registered {
            Ok(Ok(registration)) => (registration.memory.clone(), Some(Box::new(registration) as _)),
            _ => {
                engine.staging.get_or_try_init(|| {
                    match registered {
                        Ok(Err(error)) => warn!(log, "GPU memory goes through host memory, which is slower: {error}"),
                        Err(why) => info!(log, "GPU memory goes through host memory: {why}"),
                        Ok(Ok(_)) => {}
                    }
                    start_staging(engine, driver, kind)
                })?;
                (memory(true), None)
            }
        };
        // SAFETY: the caller's promise. The CPU never touches such memory, so there is no view to keep apart.
        Ok(unsafe { Lease::new(memory, start, len, registration) })
    }
}

fn start_staging(engine: &Arc<Engine>, driver: &'static dyn Driver, gpu: Kind) -> Result<()> {
    let mut pinned = Pinned::new(driver, gpu, CHUNKS * BATCH_BYTES_MAX)?;
    let (start, len) = (pinned.as_mut_ptr(), CHUNKS * BATCH_BYTES_MAX);
    let memory = Memory::held(engine.new_region_id(), start, len, Box::new(pinned));
    let registration = Box::new(Registration::new(engine, memory.clone())?);
    // SAFETY: the memory holds the bytes, and the actors give each chunk to one batch at a time.
    let lease = unsafe { Lease::new(memory, start, len, Some(registration)) };
    let chunks = (0..CHUNKS).filter_map(|at| lease.slice(at * BATCH_BYTES_MAX, BATCH_BYTES_MAX)).collect();

    let ((copies, to_make), weak) = (crossbeam_channel::bounded(CHUNKS), Arc::downgrade(engine));
    let staging = Staging { chunks, copies, gate: Gate::default() };
    let (builder, gate) = (thread::Builder::new().name("multirail-copy".into()), staging.gate.clone());
    let spawned = builder.spawn(move || copy(driver, &to_make, &gate, &weak));
    spawned.map_err(|error| Error::new(ErrorKind::Fabric, format!("cannot start a thread for GPU copies: {error}")))?;
    engine.executor.send(Msg::Access(AccessMsg::Stage(staging)));
    Ok(())
}

/// A copy can wait on the GPU, so the actors' thread makes none. This ends when they stop.
fn copy(driver: &dyn Driver, copies: &Receiver<StagedCopy>, gate: &Gate, engine: &Weak<Engine>) {
    block_signals();
    for StagedCopy { ticket, from, to, pieces } in copies {
        let Some(result) = gate.if_open(|| driver.copy(&from, &to, &pieces)) else { return };
        drop((from, to));
        engine.upgrade().inspect(|engine| engine.executor.send(Msg::Access(AccessMsg::Copied(ticket, result))));
    }
}
