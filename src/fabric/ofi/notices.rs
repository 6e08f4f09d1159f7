//! A write's notice on verbs, which is a message of its own that follows the write on its connection.
//!
//! ofi_rxm posts a receive to a connection that it has freed, if the connection ends with a completion unread.
//! Only a shared receive queue avoids that, and with one verbs takes a write with immediate data for a message.
//! With `FI_ORDER_SAW` both use one reliable connection, which delivers a send only after the writes before it, and
//! never after one that failed.

use super::buffers::Buffer;
use super::ledger::Work;
use super::nic::Parts;
use super::port::Verb;
use super::posting::STAGING_ACCESS;
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::{Destination, Endpoint, Event, Refusal};

/// The receives that the inbound endpoint keeps posted. The provider holds on to any further notices.
const NOTICE_RECEIVES: usize = 16;

impl Parts {
    /// Call straight after posting the write, so that the connection is the same, or else once that has succeeded.
    pub(super) fn send_notice(&mut self, to: Destination, notice: u64) -> Result<(), Refusal> {
        let port = self.ports[Endpoint::Outbound as usize].as_ref().ok_or(Refusal::Again)?;
        let (handle, _) = self.destinations.reach(to, Some(Endpoint::Outbound))?;
        // SAFETY: the destination is resolved, and every provider injects eight bytes.
        unsafe { port.inject(handle, &notice.to_le_bytes()) }
    }

    /// For a write that has succeeded, and whose notice found no room before. The write has just made some.
    #[cold]
    pub(super) fn send_late_notice(&mut self, to: Destination, notice: u64) -> Result<()> {
        self.send_notice(to, notice).map_err(|refusal| match refusal {
            Refusal::Again => Error::new(ErrorKind::Fabric, "the provider has no room for a write's notice"),
            Refusal::Failed(error) => error,
        })
    }

    pub(super) fn post_notice_receives(&mut self) -> Result<(), Refusal> {
        let Some(port) = &self.ports[Endpoint::Inbound as usize] else { return Ok(()) };
        while self.notice_receives < NOTICE_RECEIVES {
            let buffer = self
                .staging
                .take(self.domains.of(Some(Endpoint::Inbound)), port, STAGING_ACCESS)
                .map_err(Refusal::Failed)?;
            let span = self.staging.span(buffer, self.abilities.packet_max);
            // SAFETY: the buffer is ours until the ledger gives the work back, and its pool outlives the endpoint.
            unsafe { self.ledger.post(port, Verb::Receive, span, || Work::NoticeIn(buffer)) }
                .inspect_err(|_| self.staging.give_back(buffer))?;
            self.notice_receives += 1;
        }
        Ok(())
    }

    pub(super) fn take_notice(&mut self, buffer: Buffer, outcome: Result<usize>, sink: &mut dyn FnMut(Event<'_>)) {
        if outcome.is_ok_and(|len| len == size_of::<u64>()) {
            // SAFETY: the provider has filled that much, and is done with the buffer.
            let bytes = unsafe { self.staging.span(buffer, size_of::<u64>()).start.cast::<[u8; 8]>().read() };
            sink(Event::Landed(u64::from_le_bytes(bytes)));
        } else if self.ports[Endpoint::Inbound as usize].is_some() {
            sink(Event::Fault(Error::new(
                ErrorKind::Fabric,
                "something other than a notice came to the inbound endpoint",
            )));
        }
        self.staging.give_back(buffer);
        self.notice_receives -= 1;
    }
}
