//! NCCL's net ABI from the caller's side, by the byte offsets of its tables.
//!
//! The methods are not marked `unsafe`, for the sake of the cases; a wrong pointer crashes one rank.

use std::ffi::{CStr, c_int};
use std::path::Path;
use std::ptr;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::log;

/// An `ncclResult_t` other than success.
pub(crate) type Code = c_int;

pub(crate) const SYSTEM_ERROR: Code = 2;
pub(crate) const INVALID_ARGUMENT: Code = 4;
pub(crate) const INVALID_USAGE: Code = 5;
pub(crate) const REMOTE_ERROR: Code = 6;

/// An address that only the plugin follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Pointer(pub(crate) usize);

impl Pointer {
    pub(crate) const NULL: Self = Self(0);
    /// What an output holds before the call.
    const STALE: Self = Self(0xdead_0000);
    const OPTIONAL_COMPLETION: Self = Self(1);

    fn written(self) -> Option<Self> {
        assert_ne!(self, Self::STALE, "the plugin did not write its output");
        (self != Self::NULL).then_some(self)
    }
}

const UNWRITTEN: u8 = 0xc7;

/// 128 bytes at an odd address, with a guard on each side.
#[derive(Clone)]
#[repr(C, align(8))]
pub(crate) struct Handle {
    before: [u8; 3],
    pub(crate) bytes: [u8; 128],
    after: [u8; 13],
}

impl Handle {
    pub(crate) fn new(bytes: [u8; 128]) -> Self {
        Self { before: [UNWRITTEN; 3], bytes, after: [UNWRITTEN; 13] }
    }

    fn check_guards(&self) {
        assert_eq!((self.before, self.after), ([UNWRITTEN; 3], [UNWRITTEN; 13]), "a write outside the handle");
    }
}

/// What a request names.
#[derive(Clone, Copy)]
pub(crate) struct Buffer {
    pub(crate) start: Pointer,
    pub(crate) len: usize,
    pub(crate) tag: c_int,
    pub(crate) registration: Pointer,
}

/// Calls the entry at a byte offset, with the signature that the arguments imply.
macro_rules! call {
    ($net:expr, $offset:literal, $($argument:expr),+) => {{
        let entry = $net.entry($offset);
        assert!(!entry.is_null(), "the entry at {} is NULL", $offset);
        // SAFETY: each use passes the types that NCCL's header has for this entry in this version.
        let function: extern "C" fn($(call!(@any $argument)),+) -> c_int = unsafe { std::mem::transmute(entry) };
        match function($($argument),+) {
            0 => Ok(()),
            code => Err(code),
        }
    }};
    (@any $argument:expr) => { _ };
}

mod direct;
mod rma;

pub(crate) use direct::Place;
pub(crate) use rma::{At, Rma};

/// One version's table and, from v11, a context.
#[derive(Clone, Copy)]
pub(crate) struct Net {
    version: u32,
    /// The version of Neuron's table, if it is one.
    neuron: Option<u32>,
    table: Pointer,
    library: Pointer,
    context: Pointer,
    /// Where `listen` and `connect` go.
    device: c_int,
}

impl Net {
    pub(crate) fn load(path: &Path, version: u32) -> Self {
        // SAFETY: the library is the one under test, and the symbol is read only as an address.
        unsafe {
            let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL).unwrap();
            let table = library.get::<*const ()>(format!("ncclNetPlugin_v{version}").as_bytes()).unwrap().into_raw();
            Self {
                version,
                neuron: None,
                table: Pointer(table as _),
                library: Pointer(library.into_raw() as _),
                context: Pointer::NULL,
                device: 0,
            }
        }
    }

    pub(crate) fn on_device(self, device: c_int) -> Self {
        Self { device, ..self }
    }

    pub(crate) fn unload(self) {
        // SAFETY: `load` opened it.
        assert_eq!(unsafe { libc::dlclose(self.library.0 as _) }, 0);
    }

    fn entry(&self, offset: usize) -> *const () {
        let offset = if self.neuron == Some(6) && offset > 8 { offset + 8 } else { offset };
        // SAFETY: each caller stays within the table of this version.
        unsafe { *((self.table.0 + offset) as *const *const ()) }
    }

    pub(crate) fn name(&self) -> &CStr {
        // SAFETY: a table begins with its name.
        unsafe { CStr::from_ptr(self.entry(0).cast()) }
    }

    pub(crate) fn init(mut self) -> Result<Self, Code> {
        let (log, profiler, traffic_class) = (log::record as *const (), Pointer::NULL, -1 as c_int);
        match self.version {
            ..=9 => call!(self, 8, log),
            10 => call!(self, 8, log, profiler),
            // Every context gets the same commId, as the ranks of one communicator do.
            _ => call!(self, 8, &raw mut self.context, 77_u64, &raw const traffic_class, log, profiler),
        }?;
        Ok(self)
    }

    pub(crate) fn finalize(&self) {
        if self.version >= 11 {
            call!(self, 160, self.context).expect("finalize");
        }
    }

    pub(crate) fn devices(&self) -> Result<c_int, Code> {
        let mut count: c_int = -1;
        call!(self, 16, &raw mut count).map(|()| count)
    }

    /// The bytes of the structure, which is checked to end where it should.
    pub(crate) fn properties(&self, device: c_int) -> Result<Vec<u8>, Code> {
        let size = self.neuron.map_or([48, 56, 64, 104, 104, 112, 128][self.version as usize - 6], |_| 80);
        let mut words = [[UNWRITTEN; 8]; 24].map(u64::from_ne_bytes);
        call!(self, 24, device, words.as_mut_ptr())?;
        let mut bytes = words.map(u64::to_ne_bytes).concat();
        assert!(bytes.drain(size..).all(|byte| byte == UNWRITTEN), "a write past the properties");
        Ok(bytes)
    }

    /// `count` need not be the number of `members`.
    pub(crate) fn make_vdevice(&self, count: c_int, members: &[c_int]) -> Result<c_int, Code> {
        let (mut properties, mut index) = ([&[count], members].concat(), -1 as c_int);
        properties.resize(if self.version < 12 { 5 } else { 9 }, -1);
        call!(self, 152, &raw mut index, properties.as_ptr()).map(|()| index)
    }

    pub(crate) fn listen(&self) -> Result<(Pointer, Handle), Code> {
        let (mut handle, mut listener, device) = (Handle::new([UNWRITTEN; 128]), Pointer::STALE, self.device);
        match self.version {
            ..=10 => call!(self, 32, device, &raw mut handle.bytes, &raw mut listener),
            _ => call!(self, 32, self.context, device, &raw mut handle.bytes, &raw mut listener),
        }?;
        handle.check_guards();
        Ok((listener.written().expect("listen gives a comm at once"), handle))
    }

    pub(crate) fn connect(&self, handle: &mut Handle) -> Result<Option<Pointer>, Code> {
        let (mut comm, mut offload, device, traffic_class) = (Pointer::STALE, Pointer::NULL, self.device, -1 as c_int);
        let (bytes, comm_out, offload_out) = (&raw mut handle.bytes, &raw mut comm, &raw mut offload);
        let result = match self.version {
            6 => call!(self, 40, device, bytes, comm_out),
            7..=9 => call!(self, 40, device, bytes, comm_out, offload_out),
            10 => call!(self, 40, device, &raw const traffic_class, bytes, comm_out, offload_out),
            _ => call!(self, 40, self.context, device, bytes, comm_out, offload_out),
        };
        handle.check_guards();
        assert_eq!(offload, Pointer::NULL);
        let comm = comm.written();
        assert!(result.is_ok() || comm.is_none(), "a failed connect gave a comm");
        result.map(|()| comm)
    }

    pub(crate) fn accept(&self, listener: Pointer) -> Result<Option<Pointer>, Code> {
        let mut comm = Pointer::STALE;
        match self.version {
            6 => call!(self, 48, listener, &raw mut comm),
            _ => call!(self, 48, listener, &raw mut comm, Pointer::NULL),
        }?;
        Ok(comm.written())
    }

    pub(crate) fn register_kind(
        &self,
        comm: Pointer,
        start: Pointer,
        len: usize,
        kind: c_int,
    ) -> Result<Pointer, Code> {
        let mut registration = Pointer::STALE;
        let result = match self.version {
            ..=7 if self.neuron.is_none() => call!(self, 56, comm, start, len as c_int, kind, &raw mut registration),
            _ => call!(self, 56, comm, start, len, kind, &raw mut registration),
        };
        assert_eq!(registration.written().is_some(), result.is_ok());
        result.map(|()| registration)
    }

    pub(crate) fn register(&self, comm: Pointer, start: Pointer, len: usize) -> Result<Pointer, Code> {
        self.register_kind(comm, start, len, 1)
    }

    pub(crate) fn deregister(&self, comm: Pointer, registration: Pointer) -> Result<(), Code> {
        call!(self, 72, comm, registration)
    }

    pub(crate) fn isend(&self, comm: Pointer, buffer: Buffer) -> Result<Option<Pointer>, Code> {
        let (Buffer { start, len, tag, registration }, mut request) = (buffer, Pointer::STALE);
        match self.version {
            ..=8 => call!(self, 80, comm, start, len as c_int, tag, registration, &raw mut request),
            9 => call!(self, 80, comm, start, len, tag, registration, &raw mut request),
            _ => call!(self, 80, comm, start, len, tag, registration, Pointer::NULL, &raw mut request),
        }?;
        Ok(request.written())
    }

    /// `optional` passes the hint that the caller does not need the completion, where the version has it.
    pub(crate) fn irecv(&self, comm: Pointer, buffers: &[Buffer], optional: bool) -> Result<Option<Pointer>, Code> {
        let mut request = if optional && self.version >= 9 { Pointer::OPTIONAL_COMPLETION } else { Pointer::STALE };
        let starts: Vec<_> = buffers.iter().map(|buffer| buffer.start).collect();
        let wide: Vec<_> = buffers.iter().map(|buffer| buffer.len).collect();
        let narrow: Vec<_> = buffers.iter().map(|buffer| buffer.len as c_int).collect();
        let tags: Vec<_> = buffers.iter().map(|buffer| buffer.tag).collect();
        let keys: Vec<_> = buffers.iter().map(|buffer| buffer.registration).collect();
        let (count, starts, tags, keys) = (buffers.len() as c_int, starts.as_ptr(), tags.as_ptr(), keys.as_ptr());
        match self.version {
            ..=8 => call!(self, 88, comm, count, starts, narrow.as_ptr(), tags, keys, &raw mut request),
            9 => call!(self, 88, comm, count, starts, wide.as_ptr(), tags, keys, &raw mut request),
            _ => call!(self, 88, comm, count, starts, wide.as_ptr(), tags, keys, Pointer::NULL, &raw mut request),
        }?;
        assert_ne!(request, Pointer::OPTIONAL_COMPLETION, "irecv left the hint in place");
        Ok(request.written())
    }

    pub(crate) fn iflush(&self, comm: Pointer, buffer: Buffer) -> Result<Option<Pointer>, Code> {
        let (len, mut request) = (buffer.len as c_int, Pointer::STALE);
        let (starts, keys) = (&raw const buffer.start, &raw const buffer.registration);
        call!(self, 96, comm, 1 as c_int, starts, &raw const len, keys, &raw mut request)?;
        Ok(request.written())
    }

    /// Once the request is done, the sizes that the plugin wrote.
    pub(crate) fn test(&self, request: Pointer) -> Result<Option<Vec<usize>>, Code> {
        let mut sizes = [-1 as c_int; 9];
        let done = self.test_into(request, sizes.as_mut_ptr())?;
        Ok(done.then(|| sizes.iter().filter(|&&size| size != -1).map(|&size| size as usize).collect()))
    }

    pub(crate) fn test_without_sizes(&self, request: Pointer) -> Result<bool, Code> {
        self.test_into(request, ptr::null_mut())
    }

    fn test_into(&self, request: Pointer, sizes: *mut c_int) -> Result<bool, Code> {
        let mut done: c_int = -1;
        call!(self, 104, request, &raw mut done, sizes)?;
        assert!(matches!(done, 0 | 1), "test wrote {done} to `done`");
        Ok(done == 1)
    }

    pub(crate) fn close_send(&self, comm: Pointer) -> Result<(), Code> {
        call!(self, 112, comm)
    }

    pub(crate) fn close_recv(&self, comm: Pointer) -> Result<(), Code> {
        call!(self, 120, comm)
    }

    pub(crate) fn close_listen(&self, listener: Pointer) -> Result<(), Code> {
        call!(self, 128, listener)
    }
}
