//! Any NCCL net plugin, ABI v6 to v12, behind one set of calls.
//!
//! Nothing here closes on drop. After a failure the plugin may be stuck, and the process is about to end.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::Path;
use std::ptr::{NonNull, null_mut};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::arena::Arena;
use super::logger;
use crate::Result;

pub(super) const HANDLE_BYTES: usize = 128;
const HOST_MEMORY: c_int = 1;

type Pointer = *mut c_void;

/// The entries that the sweep uses: the name of each, and its index in the table. Versions only append.
mod entry {
    pub(super) type Entry = (&'static str, usize);

    pub(super) const INIT: Entry = ("init", 1);
    pub(super) const DEVICES: Entry = ("devices", 2);
    pub(super) const PROPERTIES: Entry = ("getProperties", 3);
    pub(super) const LISTEN: Entry = ("listen", 4);
    pub(super) const CONNECT: Entry = ("connect", 5);
    pub(super) const ACCEPT: Entry = ("accept", 6);
    pub(super) const REGISTER: Entry = ("regMr", 7);
    pub(super) const DEREGISTER: Entry = ("deregMr", 9);
    pub(super) const SEND: Entry = ("isend", 10);
    pub(super) const RECEIVE: Entry = ("irecv", 11);
    pub(super) const TEST: Entry = ("test", 13);
    pub(super) const CLOSE_SEND: Entry = ("closeSend", 14);
    pub(super) const CLOSE_RECEIVE: Entry = ("closeRecv", 15);
    pub(super) const CLOSE_LISTEN: Entry = ("closeListen", 16);
    pub(super) const FINALIZE: Entry = ("finalize", 20);
}

/// Calls an entry as a C function of exactly the given types. The caller vouches that they fit the ABI version.
macro_rules! call {
    ($plugin:expr, $entry:expr $(, $argument:expr => $type:ty)*) => {
        $plugin.function($entry).and_then(|function| {
            let function = std::mem::transmute::<NonNull<c_void>, unsafe extern "C" fn($($type),*) -> c_int>(function);
            check($entry, function($($argument),*))
        })
    };
}

/// An initialised plugin, and the device that the sweep uses.
pub(super) struct Plugin {
    table: NonNull<Pointer>,
    pub(super) abi: u32,
    pub(super) name: String,
    /// `None` for the built-in one.
    pub(super) file: Option<String>,
    context: Pointer,
    device: c_int,
    pub(super) device_name: String,
}

pub(super) struct Listener(Pointer);

/// One end of a one-way connection, with the arena that is registered on it.
pub(super) struct Comm {
    comm: Pointer,
    registration: Pointer,
    pub(super) arena: Arena,
}

/// A connection whose memory is not registered yet.
pub(super) struct BareComm(NonNull<c_void>);

pub(super) struct Request(NonNull<c_void>);

impl Plugin {
    /// Initialises the plugin in `file`, or else the built-in one. Its log lines will begin with `speaker`.
    pub(super) fn open(file: Option<&Path>, device: u16, speaker: &'static str) -> Result<Self> {
        let (table, abi) = match file {
            Some(file) => load(file)?,
            None => (NonNull::from(&multirail::ffi::nccl::V12).cast(), 12),
        };
        // SAFETY: every version of the table begins with its name.
        let name = unsafe { text(table.read().cast()) };
        let file = file.map(|file| file.display().to_string());
        let mut plugin =
            Self { table, abi, name, file, context: null_mut(), device: device.into(), device_name: String::new() };
        plugin.init(logger::callback(speaker))?;
        plugin.device_name = plugin.find_device()?;
        Ok(plugin)
    }

    fn init(&mut self, log: *const c_void) -> Result<()> {
        let (mut context, mut traffic_class) = (null_mut(), -1);
        // SAFETY: each arm has its version's signature. No request has a profiler handle, so none is called.
        unsafe {
            match self.abi {
                ..=9 => call!(self, entry::INIT, log => *const c_void),
                10 => call!(self, entry::INIT, log => *const c_void, null_mut() => Pointer),
                _ => call!(self, entry::INIT, &mut context => *mut Pointer, 1 => u64, &mut traffic_class => *mut c_int,
                    log => *const c_void, null_mut() => Pointer),
            }
        }?;
        self.context = context;
        Ok(())
    }

    fn find_device(&self) -> Result<String> {
        let mut count = 0;
        // SAFETY: the signature is the same in every version.
        unsafe { call!(self, entry::DEVICES, &mut count => *mut c_int) }?;
        if self.device >= count {
            return Err(format!("there is no device {}: the plugin has {count}, numbered from 0", self.device).into());
        }
        let mut properties: [Pointer; 32] = [null_mut(); 32];
        // SAFETY: the properties take at most 128 bytes, and begin with the name in every version.
        unsafe {
            call!(self, entry::PROPERTIES, self.device => c_int, properties.as_mut_ptr().cast() => Pointer)?;
            Ok(text(properties[0].cast()))
        }
    }

    /// How many requests NCCL promises not to exceed on one connection.
    pub(super) fn requests_max(&self) -> usize {
        if self.abi == 6 { 8 } else { 32 }
    }

    pub(super) fn listen(&self, handle: &mut [u8; HANDLE_BYTES]) -> Result<Listener> {
        let mut comm = null_mut();
        // SAFETY: each arm has its version's signature, and the handle has NCCL's size.
        unsafe {
            match self.abi {
                ..=10 => call!(self, entry::LISTEN, self.device => c_int, handle => *mut _, &mut comm => *mut Pointer),
                _ => call!(self, entry::LISTEN, self.context => Pointer, self.device => c_int, handle => *mut _,
                    &mut comm => *mut Pointer),
            }
        }?;
        Ok(Listener(comm))
    }

    /// Every retry must be given the same `handle`, because the plugin may keep its state there.
    pub(super) fn try_connect(&self, handle: &mut [u8; HANDLE_BYTES]) -> Result<Option<BareComm>> {
        let (mut comm, mut offload, mut traffic_class) = (null_mut(), null_mut(), -1);
        let (device, out, offload) = (self.device, &raw mut comm, &raw mut offload);
        // SAFETY: each arm has its version's signature, and the handle has NCCL's size.
        unsafe {
            match self.abi {
                6 => call!(self, entry::CONNECT, device => c_int, handle => *mut _, out => *mut Pointer),
                7..=9 => call!(self, entry::CONNECT, device => c_int, handle => *mut _, out => *mut Pointer,
                    offload => *mut Pointer),
                10 => call!(self, entry::CONNECT, device => c_int, &mut traffic_class => *mut c_int, handle => *mut _,
                    out => *mut Pointer, offload => *mut Pointer),
                _ => call!(self, entry::CONNECT, self.context => Pointer, device => c_int, handle => *mut _,
                    out => *mut Pointer, offload => *mut Pointer),
            }
        }?;
        Ok(NonNull::new(comm).map(BareComm))
    }

    pub(super) fn try_accept(&self, listener: &Listener) -> Result<Option<BareComm>> {
        let (mut comm, mut offload) = (null_mut(), null_mut());
        // SAFETY: each arm has its version's signature, and the listener is open.
        unsafe {
            match self.abi {
                6 => call!(self, entry::ACCEPT, listener.0 => Pointer, &mut comm => *mut Pointer),
                _ => call!(self, entry::ACCEPT, listener.0 => Pointer, &mut comm => *mut Pointer,
                    &mut offload => *mut Pointer),
            }
        }?;
        Ok(NonNull::new(comm).map(BareComm))
    }

    pub(super) fn close_listener(&self, listener: Listener) -> Result<()> {
        // SAFETY: the signature is the same in every version, and the listener is consumed.
        unsafe { call!(self, entry::CLOSE_LISTEN, listener.0 => Pointer) }
    }

    pub(super) fn register(&self, comm: BareComm, arena: Arena) -> Result<Comm> {
        let (comm, start, mut registration) = (comm.0.as_ptr(), arena.address(0, 0), null_mut());
        // SAFETY: each arm has its version's signature, and an arena is never unmapped.
        unsafe {
            match self.abi {
                ..=7 => {
                    call!(self, entry::REGISTER, comm => Pointer, start => *mut u8,
                    c_int::try_from(arena.len())? => c_int, HOST_MEMORY => c_int, &mut registration => *mut Pointer)
                }
                _ => call!(self, entry::REGISTER, comm => Pointer, start => *mut u8, arena.len() => usize,
                    HOST_MEMORY => c_int, &mut registration => *mut Pointer),
            }
        }?;
        Ok(Comm { comm, registration, arena })
    }

    /// Sends slot `index` of the arena. `None` means that the plugin has no room yet.
    pub(super) fn try_send(&self, comm: &Comm, size: usize, index: usize) -> Result<Option<Request>> {
        let (data, mut request) = (comm.arena.address(size, index), null_mut());
        let (Comm { comm, registration, .. }, out) = (comm, &raw mut request);
        // SAFETY: each arm has its version's signature, and the slot lies in the registered arena.
        unsafe {
            match self.abi {
                ..=8 => call!(self, entry::SEND, *comm => Pointer, data => *mut u8, c_int::try_from(size)? => c_int,
                    0 => c_int, *registration => Pointer, out => *mut Pointer),
                9 => call!(self, entry::SEND, *comm => Pointer, data => *mut u8, size => usize, 0 => c_int,
                    *registration => Pointer, out => *mut Pointer),
                _ => call!(self, entry::SEND, *comm => Pointer, data => *mut u8, size => usize, 0 => c_int,
                    *registration => Pointer, null_mut() => Pointer, out => *mut Pointer),
            }
        }?;
        Ok(NonNull::new(request).map(Request))
    }

    /// Receives into slot `index` of the arena. `None` means that the plugin has no room yet.
    pub(super) fn try_receive(&self, comm: &Comm, mut size: usize, index: usize) -> Result<Option<Request>> {
        let (mut data, mut registration) = (comm.arena.address(size, index), comm.registration);
        let (mut narrow_size, mut tag, mut profile, mut request) = (c_int::try_from(size)?, 0, null_mut(), null_mut());
        let (data, tag, registration, out) = (&raw mut data, &raw mut tag, &raw mut registration, &raw mut request);
        let size: Pointer = if self.abi <= 8 { (&raw mut narrow_size).cast() } else { (&raw mut size).cast() };
        // SAFETY: each arm has its version's signature, every array has one element, and the slot lies in the arena.
        unsafe {
            match self.abi {
                ..=9 => {
                    call!(self, entry::RECEIVE, comm.comm => Pointer, 1 => c_int, data => *mut *mut u8, size => Pointer,
                    tag => *mut c_int, registration => *mut Pointer, out => *mut Pointer)
                }
                _ => {
                    call!(self, entry::RECEIVE, comm.comm => Pointer, 1 => c_int, data => *mut *mut u8, size => Pointer,
                    tag => *mut c_int, registration => *mut Pointer, &mut profile => *mut Pointer, out => *mut Pointer)
                }
            }
        }?;
        Ok(NonNull::new(request).map(Request))
    }

    /// The size that was moved, once the request is done. It must not be tested again then.
    pub(super) fn test(&self, request: &Request) -> Result<Option<c_int>> {
        let (mut done, mut size) = (0, 0);
        // SAFETY: the signature is the same in every version, and a request has one buffer.
        unsafe {
            call!(self, entry::TEST, request.0.as_ptr() => Pointer, &mut done => *mut c_int, &mut size => *mut c_int)
        }?;
        Ok((done != 0).then_some(size))
    }

    /// Takes everything down in NCCL's order.
    pub(super) fn close(self, outbound: Comm, inbound: Comm) -> Result<()> {
        for (Comm { comm, registration, .. }, close) in [(outbound, entry::CLOSE_SEND), (inbound, entry::CLOSE_RECEIVE)]
        {
            // SAFETY: the signatures are the same in every version, and the connection is consumed.
            unsafe {
                call!(self, entry::DEREGISTER, comm => Pointer, registration => Pointer)?;
                call!(self, close, comm => Pointer)?;
            }
        }
        if self.abi < 11 {
            return Ok(());
        }
        // SAFETY: the table has this entry from v11, and the context is consumed.
        unsafe { call!(self, entry::FINALIZE, self.context => Pointer) }
    }

    /// # Safety
    ///
    /// The entry exists in this version of the table.
    unsafe fn function(&self, (name, index): entry::Entry) -> Result<NonNull<c_void>> {
        // SAFETY: the caller vouches for the index, and the library is never unloaded.
        NonNull::new(unsafe { self.table.add(index).read() }).ok_or_else(|| format!("the plugin has no {name}").into())
    }
}

/// Tries `connect` and `accept` in turn until each has succeeded once, since either may wait for the other.
pub(super) fn meet(
    mut connect: impl FnMut() -> Result<Option<BareComm>>,
    mut accept: impl FnMut() -> Result<Option<BareComm>>,
    mut idle: impl FnMut() -> Result<()>,
) -> Result<(BareComm, BareComm)> {
    let (mut outbound, mut inbound) = (None, None);
    loop {
        outbound = if outbound.is_some() { outbound } else { connect()? };
        inbound = if inbound.is_some() { inbound } else { accept()? };
        (outbound, inbound) = match (outbound, inbound) {
            (Some(outbound), Some(inbound)) => return Ok((outbound, inbound)),
            waiting => waiting,
        };
        idle()?;
        std::thread::yield_now();
    }
}

/// The newest table that `file` exports, and its version.
fn load(file: &Path) -> Result<(NonNull<Pointer>, u32)> {
    let shown = file.display();
    // The loader searches its own path for a bare name, and never the working directory.
    let path = if file.exists() { &Path::new(".").join(file) } else { file };
    // SAFETY: loading runs the library's code, which is what the user has asked for.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
    let library = library.map_err(|error| format!("cannot load the plugin {shown}: {error}"))?;
    let table = (6..=12).rev().find_map(|abi| {
        // SAFETY: the symbol is only taken as an address.
        let symbol = unsafe { library.get::<Pointer>(format!("ncclNetPlugin_v{abi}").as_bytes()) }.ok()?;
        Some((NonNull::new(symbol.into_raw())?.cast(), abi))
    });
    // The plugin's threads may run until the process ends.
    std::mem::forget(library);
    table
        .ok_or_else(|| format!("{shown} is not an NCCL net plugin: it exports none of ncclNetPlugin_v6 to _v12").into())
}

fn check((name, _): entry::Entry, code: c_int) -> Result<()> {
    let meaning = match code {
        0 => return Ok(()),
        1 => "a CUDA error",
        2 => "a system error",
        3 => "an internal error",
        4 => "an invalid argument",
        5 => "invalid usage",
        6 => "a remote error",
        8 => "a timeout",
        _ => "an unexpected result",
    };
    Err(format!("the plugin's {name} failed with {meaning} (NCCL result {code})").into())
}

/// # Safety
///
/// `string` is null or a C string.
unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return "unnamed".into();
    }
    // SAFETY: the caller vouches for it.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().chars().take(256).collect()
}
