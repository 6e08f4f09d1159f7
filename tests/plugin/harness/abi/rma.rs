//! The RMA and GIN tables from the caller's side. Each method calls as the NCCL release with that table does.

use std::ffi::{CString, c_int};
use std::os::fd::AsRawFd;

use super::super::{Arena, Rank, dmabuf, log, wait_for};
use super::{Code, Handle, Net, Pointer, UNWRITTEN};

/// A registration, and an offset in it.
pub(crate) type At = (Pointer, usize);

/// Versions 11 and 13 are GIN's, and 14 and 15 RMA's.
#[derive(Clone, Copy)]
pub(crate) struct Rma {
    table: Net,
    group: Pointer,
    context: Pointer,
}

impl Net {
    pub(crate) fn rma(&self, version: u32) -> Result<Rma, Code> {
        let name = CString::new(format!("nccl{}Plugin_v{version}", if version < 14 { "Gin" } else { "Rma" })).unwrap();
        // SAFETY: the library is open.
        let table = Pointer(unsafe { libc::dlsym(self.library.0 as _, name.as_ptr()) } as usize);
        let mut table = Self { table, version, ..*self };
        call!(table, 8, &raw mut table.context, 77_u64, log::record as *const ())?;
        Ok(Rma { table, group: Pointer::NULL, context: Pointer::NULL })
    }
}

impl Rma {
    /// The entries from `test` on lie 16 bytes earlier in v11.
    fn tail(&self) -> Net {
        Net { table: Pointer(self.table.table.0 - if self.table.version == 11 { 16 } else { 0 }), ..self.table }
    }

    pub(crate) fn devices(&self) -> c_int {
        self.table.devices().unwrap()
    }

    pub(crate) fn properties(&self) -> Vec<u8> {
        Net { version: self.table.version.min(12), ..self.table }.properties(0).unwrap()
    }

    /// Makes a group of both ranks, and a context on it.
    pub(crate) fn join(mut self, rank: &Rank) -> Self {
        let (table, mut own, mut listener) = (self.table, Handle::new([UNWRITTEN; 128]), Pointer::STALE);
        call!(table, 32, table.context, 0 as c_int, &raw mut own.bytes, &raw mut listener).expect("listen");
        own.check_guards();
        rank.send_handle(&own);
        let other = rank.invitation();
        let mut handles = [&raw const own.bytes, &raw const other.bytes];
        handles.rotate_left(rank.index);
        // The host path passes the net plugin's context.
        call!(
            table,
            40,
            Pointer::STALE,
            handles.as_ptr(),
            2 as c_int,
            rank.index as c_int,
            listener,
            &raw mut self.group
        )
        .expect("connect");
        call!(table, 96, listener).expect("closeListen");
        let (config, mut device_handle) = ([1 as c_int; 5], Pointer::NULL);
        self.context = self.group;
        match table.version {
            11 => Ok(()),
            13 => call!(table, 48, self.group, config.as_ptr(), &raw mut self.context, &raw mut device_handle),
            _ => call!(table, 48, self.group, config.as_ptr(), &raw mut self.context),
        }
        .expect("createContext");
        self
    }

    /// GPU memory goes by dmabuf where that is offered.
    pub(crate) fn register(&self, arena: &Arena) -> Result<Pointer, Code> {
        let (Self { table, group, .. }, &Arena { start, len, pointer_kind: kind, .. }) = (*self, arena);
        let (mut handle, mut for_kernels, file) =
            (Pointer::STALE, Pointer::STALE, (kind > 1 && self.properties()[24] & 4 != 0).then(|| dmabuf(start)));
        let (out, out_too) = (&raw mut handle, &raw mut for_kernels);
        match (file.as_ref().map(AsRawFd::as_raw_fd), table.version) {
            (None, ..14) => call!(table, 56, group, start, len, kind, 1_u64, out, out_too),
            (None, _) => call!(table, 56, group, start, len, kind, 1_u64, out),
            (Some(fd), ..14) => call!(table, 64, group, start, len, kind, 0_u64, fd, 1_u64, out, out_too),
            (Some(fd), _) => call!(table, 64, group, start, len, kind, 0_u64, fd, 1_u64, out),
        }?;
        assert!(table.version >= 14 || for_kernels == handle);
        Ok(handle.written().expect("a handle"))
    }

    pub(crate) fn deregister(&self, handle: Pointer) -> Result<(), Code> {
        call!(self.table, 72, self.group, handle)
    }

    pub(crate) fn close(self) {
        if self.table.version > 11 {
            call!(self.table, 80, self.context).expect("destroyContext");
        }
        call!(self.table, 88, self.group).expect("closeColl");
        call!(self.tail(), 160, self.table.context).expect("finalize");
    }

    pub(crate) fn put(&self, (source, from): At, (target, to): At, len: usize, rank: u32) -> Result<Pointer, Code> {
        let (Self { table, context, .. }, mut request) = (*self, Pointer::STALE);
        match table.version {
            11 => call!(table, 104, context, from, source, len, to, target, rank, &raw mut request),
            15 => call!(table, 104, context, 0 as c_int, from, source, len, to, target, rank, 1_u32, &raw mut request),
            _ => call!(table, 104, context, 0 as c_int, from, source, len, to, target, rank, &raw mut request),
        }?;
        Ok(request.written().expect("a request"))
    }

    /// A `signal` is a place, a value and an operation.
    pub(crate) fn put_signal(
        &self,
        (source, from): At,
        (target, to): At,
        len: usize,
        rank: u32,
        ((words, at), value, operation): (At, u64, u32),
    ) -> Result<Pointer, Code> {
        let (Self { table, context: it, .. }, mut request, zero) = (*self, Pointer::STALE, 0 as c_int);
        let out = &raw mut request;
        match table.version {
            11 => call!(table, 112, it, from, source, len, to, target, rank, at, words, value, operation, out),
            13 => call!(table, 112, it, zero, from, source, len, to, target, rank, at, words, value, operation, out),
            14 => {
                call!(table, 112, it, zero, from, source, len, to, target, rank, at, words, value, operation, true, out)
            }
            _ => call!(
                table, 112, it, zero, from, source, len, to, target, rank, at, words, value, operation, true, 0, out
            ),
        }?;
        Ok(request.written().expect("a request"))
    }

    pub(crate) fn get(&self, (source, from): At, (target, to): At, len: usize, rank: u32) -> Result<Pointer, Code> {
        let (Self { table, context, .. }, mut request) = (*self, Pointer::STALE);
        match table.version {
            15 => call!(table, 120, context, 0 as c_int, from, source, len, to, target, rank, 0_u32, &raw mut request),
            _ => call!(table, 120, context, 0 as c_int, from, source, len, to, target, rank, &raw mut request),
        }?;
        Ok(request.written().expect("a request"))
    }

    pub(crate) fn flush(&self, rank: u32) -> Result<Option<Pointer>, Code> {
        let mut request = Pointer::STALE;
        call!(self.table, 128, self.context, 0 as c_int, Pointer::NULL, rank, &raw mut request)
            .map(|()| request.written())
    }

    /// By `test` alone, as NCCL does for a flush.
    #[track_caller]
    pub(crate) fn wait(&self, request: Pointer) -> Result<(), Code> {
        wait_for("a request", || {
            let mut done: c_int = -1;
            call!(self.tail(), 136, self.group, request, &raw mut done).map(|()| (done == 1).then_some(())).transpose()
        })
    }

    pub(crate) fn progress(&self) {
        call!(self.tail(), 144, self.context).expect("progress");
    }

    pub(crate) fn has_error(&self) -> bool {
        let mut has_error = false;
        call!(self.table, 152, self.context, &raw mut has_error).expect("queryLastError");
        has_error
    }
}
