//! Keeps `fi_close` on `efa` from waiting for the network.
//!
//! That call spins until the endpoint's sends have completed, which on a cut NIC takes as long as
//! the NIC keeps trying. Before libfabric 2.5 it also goes on copying to and from user memory
//! meanwhile, so it cannot be left to another thread. No option turns the wait off, but the
//! provider skips it for an endpoint that was never enabled, and destroys the queue pair all the
//! same. So this clears the provider's own `efa_qp_enabled`, in the releases whose source has been
//! read. Any other release is left alone, and waits.

use std::ops::Range;

use libfabric_sys::{self as sys, fid_ep};

use super::object::Object;
use super::offer::Offer;
use crate::wire::Address;

/// In `struct efa_base_ep`, the flag follows the endpoint's address, a pointer until 2.5, and one other flag.
/// These are the releases, each with the bytes between the address and the flags.
const LAYOUTS: [(Range<(u32, u32)>, usize); 2] = [((1, 19)..(2, 5), size_of::<usize>()), ((2, 5)..(2, 7), 0)];

/// Returns whether closing `endpoint`, which must come next, will be prompt.
pub(super) fn skip_wait(endpoint: &Object<fid_ep>, address: &Address, offer: &Offer) -> bool {
    // This debugging aid of 2.5 has a use of its own for the flag.
    let tracks_registrations = offer.release() >= (2, 5) && std::env::var_os("FI_EFA_TRACK_MR").is_some();
    let layout = LAYOUTS.iter().find(|(releases, _)| releases.contains(&offer.release()));
    let flag = layout.filter(|_| !tracks_registrations).and_then(|&(_, gap)| find_flag(endpoint, address, gap));
    let Some(flag) = flag else { return false };

    // The provider calls this option invalid just while the flag is set, which shows that the right byte was found.
    let allows_option = || {
        let retries = endpoint.get::<usize>(sys::FI_OPT_EFA_RNR_RETRY);
        retries.is_some_and(|retries| endpoint.try_set(sys::FI_OPT_EFA_RNR_RETRY, retries) != -libc::EINVAL)
    };
    // SAFETY: the byte is inside the endpoint, which no other thread uses. It held 1, which it gets back
    // before the provider does anything else, unless it is the flag.
    unsafe {
        flag.write(0);
        let found = allows_option();
        flag.write(u8::from(!found));
        found
    }
}

/// The second of two set flags that stand `gap` bytes after `address` in the provider's structure.
fn find_flag(endpoint: &Object<fid_ep>, address: &Address, gap: usize) -> Option<*mut u8> {
    let (start, address) = (endpoint.as_ptr().cast::<u8>(), address.as_bytes());
    // SAFETY: in these releases an endpoint is the start of a block from `calloc`, which no other thread uses.
    let bytes = unsafe { std::slice::from_raw_parts(start, libc::malloc_usable_size(start.cast())) };
    let flags = bytes.windows(address.len()).position(|window| window == address)? + address.len() + gap;
    (bytes.get(flags..flags + 2)? == [1, 1]).then(|| start.wrapping_add(flags + 1))
}
