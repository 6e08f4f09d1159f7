//! A connect for callers that start several and keep one, as NCCL does.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::engine::{Engine, forked};
use super::stream::End;
use super::{Device, Handle, Sender};
use crate::actors::{Condition, DeviceMsg, Msg, OfferId};
use crate::error::{Error, ErrorKind, Result};
use crate::request::Slot;
use crate::wire::Process;

/// A connection that the listener's `accept` does not see until [`Self::test`] has given out its sender.
/// Dropping it before that withdraws it.
pub(crate) struct Offer {
    device: Device,
    engine: Arc<Engine>,
    id: OfferId,
    peer: Process,
    accepted: Slot<()>,
}

impl Device {
    /// It fails if the listener requires another condition.
    pub(crate) fn offer(&self, handle: &Handle, condition: Condition) -> Result<Offer> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let engine = self.engine()?.clone();
        engine.check_provider(&handle.0)?;
        let (id, to) = (OfferId(NEXT.fetch_add(1, Ordering::Relaxed)), Box::new(handle.0.clone()));
        let accepted = engine.ask(|accepted| DeviceMsg::Offer { id, to, condition, accepted });
        Ok(Offer { device: self.clone(), engine, id, peer: handle.0.process.clone(), accepted })
    }
}

impl Offer {
    /// Makes progress. Once the peer has room for the connection, confirms it and gives its sender.
    pub(crate) fn test(&self) -> Result<Option<Sender>> {
        if !self.engine.is_ours() {
            return Err(forked());
        } else if !self.engine.test(&self.accepted) {
            return Ok(None);
        }
        self.accepted.read(|_| ())?;
        let stream = self.engine.call(|confirmed| DeviceMsg::Confirm(self.id, confirmed))?.ok_or_else(|| {
            let message = format!("peer {} closed its listener or was lost before the connect was complete", self.peer);
            Error::new(ErrorKind::Refused, message)
        })?;
        Ok(Some(Sender(End::new(self.device.clone(), self.engine.clone(), stream, true))))
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        self.engine.executor.send(Msg::Device(DeviceMsg::WithdrawOffer(self.id)));
    }
}
