//! The entries that only accelerator memory and Neuron's runtime use.

use std::ffi::c_int;
use std::path::Path;

use super::{Buffer, Code, Net, Pointer};

/// A place in the peer's memory.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) address: u64,
    pub(crate) key: u64,
}

impl Net {
    /// Neuron's v5 begins as NCCL's v6 does, and its v6 has one more entry after `init`.
    pub(crate) fn load_neuron(path: &Path, version: u32) -> Self {
        Self { version: 6, neuron: Some(version), ..Self::load(path, version) }
    }

    pub(crate) fn fini(&self) {
        if self.neuron == Some(6) {
            // SAFETY: that is the type of the third entry.
            let fini: extern "C" fn() -> c_int = unsafe { *((self.table.0 + 16) as *const _) };
            assert_eq!(fini(), 0);
        }
    }

    /// `ptrSupport`.
    pub(crate) fn pointer_kinds(&self) -> c_int {
        c_int::from_ne_bytes(self.properties(0).unwrap()[24..28].try_into().unwrap())
    }

    pub(crate) fn register_dmabuf(
        &self,
        comm: Pointer,
        (start, len): (Pointer, usize),
        kind: c_int,
        (fd, offset): (c_int, u64),
    ) -> Result<Pointer, Code> {
        let mut registration = Pointer::STALE;
        let result = call!(self, 64, comm, start, len, kind, offset, fd, &raw mut registration);
        assert_eq!(registration.written().is_some(), result.is_ok());
        result.map(|()| registration)
    }

    pub(crate) fn key(&self, registration: Pointer) -> Result<u64, Code> {
        let mut key = 0_u64;
        call!(self, 136, registration, &raw mut key).map(|()| key)
    }

    pub(crate) fn iwrite(&self, comm: Pointer, from: Buffer, to: Place) -> Result<Option<Pointer>, Code> {
        let mut request = Pointer::STALE;
        call!(self, 144, comm, from.start, from.len, from.registration, to.address, to.key, &raw mut request)?;
        Ok(request.written())
    }

    pub(crate) fn iwrite_inline(&self, comm: Pointer, bytes: &[u8], to: Place) -> Result<Option<Pointer>, Code> {
        let mut request = Pointer::STALE;
        call!(self, 152, comm, bytes.as_ptr(), bytes.len(), to.address, to.key, &raw mut request)?;
        Ok(request.written())
    }

    pub(crate) fn iread(&self, comm: Pointer, to: Buffer, from: Place) -> Result<Option<Pointer>, Code> {
        let mut request = Pointer::STALE;
        call!(self, 160, comm, to.start, to.len, to.registration, from.address, from.key, &raw mut request)?;
        Ok(request.written())
    }
}
