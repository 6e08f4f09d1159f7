//! What the shim does for us, and the edge at which failures and panics become MPI error codes.

use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::api::{Handle, note_failure};
use crate::error::{Error, ErrorKind, Result};

/// In place of a peer's number: any source, or a failure that is no peer's.
pub(super) const NO_PEER: u32 = u32::MAX;

/// The room for a rank's address, which is the handles of its contexts, one after the other.
pub(super) const ADDRESS_MAX: usize = 8192;

/// `multirail_host_t`. Both functions may be called from any thread that is inside MPI.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Host {
    /// Copies the address that `peer` has published, and gives its length, or 0.
    address_of: extern "C" fn(peer: u32, address: &mut [u8; ADDRESS_MAX]) -> usize,
    /// Reports a failure, and gives the MPI error code for it.
    fail: unsafe extern "C" fn(peer: u32, text: *const c_char) -> c_int,
    /// Open MPI has found a GPU, and tells its memory from the host's.
    pub(super) has_gpus: bool,
}

impl Host {
    /// The handle of one of the `contexts` that `peer` must have.
    pub(super) fn handle_of(&self, peer: u32, context: usize, contexts: usize) -> Result<Handle> {
        let mut address = [0; ADDRESS_MAX];
        let len = (self.address_of)(peer, &mut address);
        let problem = match len / Handle::LEN {
            0 => "it has published no address; every rank needs `--mca pml cm --mca mtl multirail`".into(),
            theirs if theirs != contexts => {
                format!("mpi.contexts (MULTIRAIL_MPI_CONTEXTS) is {theirs} there and {contexts} here; they must agree")
            }
            _ => return Handle::from_bytes(&address[context * Handle::LEN..][..Handle::LEN]),
        };
        Err(Error::new(ErrorKind::Refused, problem))
    }

    #[cold]
    pub(super) fn fail(&self, peer: u32, text: &str) -> c_int {
        note_failure();
        // The group names a peer by our number for it, which the shim can put in MPI's terms.
        let named = text.strip_prefix("rank ").and_then(|rest| rest.split_once(": "));
        let (peer, text) = named.and_then(|(number, rest)| Some((number.parse().ok()?, rest))).unwrap_or((peer, text));
        let text = CString::new(text.replace(char::is_control, " ")).unwrap_or_default();
        // SAFETY: the text is a C string, and outlives the call.
        unsafe { (self.fail)(peer, text.as_ptr()) }
    }

    /// Runs the body of a call about `peer`. Gives 0 or an MPI error code, and never unwinds.
    #[inline(always)]
    pub(super) fn entry(&self, peer: u32, body: impl FnOnce() -> Result<()>) -> c_int {
        match catch_unwind(AssertUnwindSafe(body)) {
            Ok(Ok(())) => 0,
            Ok(Err(error)) => self.fail(peer, &error.to_string()),
            // The panic hook has printed the message and its place.
            Err(_) => self.fail(NO_PEER, "a call panicked; this is a bug in multirail"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    /// Peer N has published N handles.
    extern "C" fn address_of(peer: u32, _: &mut [u8; ADDRESS_MAX]) -> usize {
        peer as usize * Handle::LEN
    }

    /// The code is the length of the text.
    unsafe extern "C" fn fail(_: u32, text: *const c_char) -> c_int {
        // SAFETY: `Host::fail` passes a C string.
        unsafe { CStr::from_ptr(text) }.count_bytes() as c_int
    }

    const HOST: Host = Host { address_of, fail, has_gpus: false };

    #[test]
    fn failures_and_panics_become_codes() {
        assert_eq!(HOST.entry(1, || Ok(())), 0);
        assert_eq!(HOST.entry(1, || Err(Error::new(ErrorKind::PeerLost, "a\0b"))), 3);
        assert_eq!(HOST.fail(NO_PEER, "rank 7: gone"), 4);
        assert_ne!(HOST.entry(1, || panic!("on purpose")), 0);
    }

    #[test]
    fn a_peer_that_is_set_up_otherwise_is_refused_with_the_reason() {
        let refusal = |peer| HOST.handle_of(peer, 1, 2).err().unwrap().to_string();
        assert!(refusal(0).contains("--mca mtl multirail"));
        assert!(refusal(3).contains("is 3 there and 2 here"));
        assert!(refusal(2).contains("not made by multirail"));
    }
}
