//! What a provider tells only by taking or refusing an option on an endpoint.

use std::ffi::c_int;

use libfabric_sys::{self as sys, fid_ep};

use super::domain::Domain;
use super::object::Object;
use super::offer::Offer;
use super::port::Port;
use super::query::cache_switch;
use super::queue::Queue;
use super::vector::Vector;
use crate::error::Result;
use crate::fabric::Endpoint;
use crate::memory::Kind;

/// The first API with `FI_MR_DMABUF`: 1.20.
const DMABUF_API_MIN: u32 = 1 << 16 | 20;

/// The first Linux whose RDMA drivers import a dmabuf.
const DMABUF_KERNEL_MIN: [u32; 2] = [5, 12];

/// What a rail has besides the moving of host memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features {
    /// The NIC reaches accelerator memory by itself: GPU Direct.
    pub(crate) accelerator: bool,
    /// Such memory can be registered by its dmabuf.
    pub(crate) dmabuf: bool,
    /// Each aligned 128 bytes of a write land in order, and once.
    pub(crate) ordered_writes: bool,
    /// The same for a tagged send.
    pub(crate) ordered_sends: bool,
    /// Why there is no `accelerator`, if it was asked for.
    pub(crate) obstacle: Option<&'static str>,
}

impl Features {
    pub(super) fn probe(offer: &Offer) -> Self {
        let query = offer.query;
        let asked = query.accelerator != Kind::Host;
        // While its cache is on, verbs takes whatever bypasses the cache for host memory, and reads it with the CPU.
        let is_on = |switch| std::env::var_os(switch).is_none_or(|value| value != "0");
        let cached = query.quirks.verbs && cache_switch(query.accelerator).is_some_and(is_on);
        let accelerator = asked && query.quirks.offloads && !cached && offer.info().caps & sys::FI_HMEM != 0;
        let kernel = rustix::system::uname();
        let hoped = Self {
            accelerator,
            dmabuf: accelerator
                && query.quirks.dmabuf
                && offer.library().api_version >= DMABUF_API_MIN
                && imports_dmabufs(&kernel.release().to_string_lossy()),
            ordered_writes: query.quirks.efa && query.needs.write,
            ordered_sends: query.quirks.efa && query.needs.tagged,
            obstacle: (asked && !accelerator).then_some(match query.quirks.offloads {
                true if cached => {
                    "libfabric's cache of GPU registrations is on: set FI_MR_CUDA_CACHE_MONITOR_ENABLED and \
                     FI_MR_ROCR_CACHE_MONITOR_ENABLED to 0"
                }
                true => {
                    "the provider does not offer FI_HMEM: libfabric was built without the vendor's library, or \
                         the kernel has neither a peer-memory module nor dmabuf"
                }
                false => "the provider is not one that moves data without the CPU",
            }),
        };
        if !accelerator && !query.quirks.efa {
            return hoped;
        }
        let unopened = Self { obstacle: asked.then_some("an endpoint cannot be opened"), ..Self::default() };
        hoped.try_out(offer).unwrap_or(unopened)
    }

    /// Some providers cannot close an endpoint that was never enabled, so this opens a whole one.
    fn try_out(self, offer: &Offer) -> Result<Self> {
        let domain = Domain::open(&offer.sized_for(Some(Endpoint::Spare)))?;
        let queue = Queue::open(&domain, offer.query.quirks)?;
        let vector = Vector::open(&domain)?;
        let port = Port::open(&domain, &vector, &queue, self)?;
        Ok(port.features())
    }

    /// Asks for these features on an endpoint that is not yet enabled. Returns those that it has.
    pub(super) fn request(self, endpoint: &Object<fid_ep>, offer: &Offer) -> Self {
        // Closing an endpoint does not stop a peer that copies through shared memory, and a flush
        // that goes that way flushes nothing. A provider that refuses has no such path.
        endpoint.set(sys::FI_OPT_SHARED_MEMORY_PERMITTED, false);

        // A call into CUDA can wait for the very kernel that waits for the data. verbs always refuses the
        // option, but calls CUDA only to copy a message, and its user memory moves by RMA alone.
        let calls_cuda = self.accelerator
            && matches!(offer.query.accelerator, Kind::Cuda(_))
            && !offer.query.quirks.verbs
            && !endpoint.set(sys::FI_OPT_CUDA_API_PERMITTED, false);
        let obstacle =
            "the provider would have to call CUDA: it needs libfabric 1.18, GPU Direct RDMA and, on cxi, gdrcopy";
        Self {
            accelerator: self.accelerator && !calls_cuda,
            dmabuf: self.dmabuf && !calls_cuda,
            // An emulated write is copied into place by the CPU, whatever the NIC promises.
            ordered_writes: self.ordered_writes
                && endpoint.get::<u8>(sys::FI_OPT_EFA_EMULATED_WRITE) == Some(0)
                && endpoint.set(sys::FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES, true),
            ordered_sends: self.ordered_sends
                && endpoint.set(sys::FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES, true),
            obstacle: self.obstacle.or(calls_cuda.then_some(obstacle)),
        }
    }
}

impl Object<fid_ep> {
    /// Returns whether the provider took the option.
    fn set(&self, option: c_int, value: bool) -> bool {
        self.try_set(option, value) == 0
    }

    /// Returns the provider's status. `T` is the option's type.
    pub(super) fn try_set<T: Copy>(&self, option: c_int, value: T) -> c_int {
        // SAFETY: the endpoint is open, and the value has the length that is passed.
        unsafe {
            let set = (*(*self.as_ptr()).ops).setopt;
            set(self.fid(), sys::FI_OPT_ENDPOINT, option, (&raw const value).cast(), size_of::<T>())
        }
    }

    /// `T` is an integer of the option's size.
    pub(super) fn get<T: Default + Into<usize>>(&self, option: c_int) -> Option<usize> {
        let (mut value, mut len) = (T::default(), size_of::<T>());
        // SAFETY: the endpoint is open, and the value has room for `len` bytes of any pattern.
        let status = unsafe {
            let get = (*(*self.as_ptr()).ops).getopt;
            get(self.fid(), sys::FI_OPT_ENDPOINT, option, (&raw mut value).cast(), &mut len)
        };
        (status == 0).then(|| value.into())
    }
}

fn imports_dmabufs(kernel_release: &str) -> bool {
    let numbers =
        kernel_release.split(|letter: char| !letter.is_ascii_digit()).map_while(|word| word.parse::<u32>().ok());
    numbers.take(2).ge(DMABUF_KERNEL_MIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dmabuf_needs_linux_5_12() {
        let releases = ["4.18.0-553.el8", "5.10.230", "5.12.0-rc1", "6.1", "unknown"];
        assert_eq!(releases.map(imports_dmabufs), [false, false, true, true, false]);
    }
}
