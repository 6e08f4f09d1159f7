//! What a provider does not say about itself. `platform::providers` has the values.

use crate::config::Progress;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Quirks {
    /// A write with immediate data works, even when either end closes under it.
    pub(crate) write_notice: bool,
    /// Given virtual addresses, a writer copies straight into the target process, and closing the
    /// target's endpoint does not stop it.
    pub(crate) offsets_only: bool,
    /// A queue cannot be slept on once one of its endpoints has closed.
    pub(crate) queue_per_endpoint: bool,
    /// Closing an endpoint whose TCP connections are still up can crash.
    pub(crate) hang_up_first: bool,
    /// This is the native tcp provider, in which the endpoints of a domain share one progress
    /// engine. Its faults are described where they are worked round.
    pub(crate) native_tcp: bool,
    /// The NIC moves the bytes, so it may reach accelerator memory with no help from the CPU.
    pub(crate) offloads: bool,
    /// It registers a dmabuf by its descriptor, in every release that has the flag.
    pub(crate) dmabuf: bool,
    /// It has EFA's endpoint options, goes through shared memory unless told not to, and needs an
    /// event queue. `destinations.rs` and `queues.rs` say what its endpoints cannot share.
    pub(crate) efa: bool,
    /// A write lands only if its target has inserted the writer's address.
    pub(crate) known_writers: bool,
    /// This is `verbs;ofi_rxm`, which crashes if an endpoint closes with a completion unread. So its
    /// fence is the closing of registrations. That would not stop a tagged send, which `ofi_rxm` copies
    /// with the CPU, so it is never asked for tags.
    pub(crate) verbs: bool,
    /// This is `cxi`. A key of its own choosing stays good after its registration has closed, and a
    /// new endpoint gets the address of the last, so only keys of our choosing make a fence.
    pub(crate) cxi: bool,
}

impl Quirks {
    /// Whether the provider may open and close its sockets on a thread of its own. The native tcp
    /// provider starts none for a domain that one thread at a time calls.
    pub(super) fn runs_alone(self, progress: Progress) -> bool {
        progress == Progress::Auto && !self.native_tcp
    }

    /// Hanging up needs the provider's sockets to hold still.
    pub(crate) fn allow(self, progress: Progress) -> bool {
        !(self.hang_up_first && self.runs_alone(progress))
    }
}
