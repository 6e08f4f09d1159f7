//! Windows, and the puts, signals and gets that reach them. They serve NCCL's RMA table.

use std::sync::Arc;

use once_cell::unsync::OnceCell;

use super::engine::Engine;
use super::grant::Permit;
use super::link::{Link, Order};
use super::request::Stop;
use super::{Device, Handle, Page, RawRegion, Request, Rights};
use crate::actors::{
    AccessMsg, Backing, Callee, Granted, Msg, Put, PutData, QueueId, QueueMsg, Run, Signal, Verb, WindowTerms,
};
use crate::config::Flush;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{GdrCopy, Slice, Vendor};
use crate::request::Slot;
use crate::wire::{GrantId, Invitation, PUT_LISTENER, Piece};

/// Memory that takes puts, signals and gets. Dropping it waits until nothing can touch the memory.
pub(crate) struct Window {
    permit: Permit,
    bytes: Slice,
    landing: Backing,
    /// It drops last, since it waits for the slices. `None` for an empty window.
    _region: Option<RawRegion>,
}

/// What another process needs to reach a window.
#[derive(Clone, Copy)]
pub(crate) struct WindowKey {
    grant: GrantId,
    len: u64,
    is_on_host: bool,
}

impl WindowKey {
    pub(crate) fn to_bytes(self) -> Vec<u8> {
        [&self.grant.0[..], &self.len.to_le_bytes(), &[self.is_on_host.into()]].concat()
    }

    pub(crate) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let ([grant, len], &[is_on_host]) = bytes.as_chunks() else { return None };
        Some(Self { grant: GrantId(*grant), len: u64::from_le_bytes(*len), is_on_host: is_on_host != 0 })
    }

    /// The offset, if the window has `len` bytes there. `what` names them, and the window.
    fn check(self, offset: u64, len: usize, what: impl FnOnce() -> [String; 2]) -> Result<usize> {
        if offset.checked_add(len as u64).is_some_and(|end| end <= self.len) {
            return Ok(offset as usize);
        }
        let ([bytes, window], size) = (what(), self.len);
        let message = format!("{bytes}, {len} bytes at offset {offset}, lies outside {window} of {size} bytes");
        Err(Error::new(ErrorKind::InvalidInput, message))
    }
}

impl Window {
    pub(crate) fn key(&self) -> WindowKey {
        let (grant, len) = (self.permit.token().grant(), self.bytes.len() as u64);
        WindowKey { grant, len, is_on_host: !self.bytes.is_on_accelerator() }
    }
}

impl Device {
    /// How it adds signals to words of GPU memory, or why it cannot.
    pub(crate) fn gpu_signals(&self) -> Result<&'static GdrCopy, String> {
        let direct = self.direct().map_err(|why| format!("device {} has no GPU Direct: {why}", self.info().name))?;
        match direct.driver.vendor() {
            Vendor::Cuda => GdrCopy::get().map_err(|why| format!("signals in GPU memory need GDRCopy: {why}")),
            vendor => Err(format!("signals in GPU memory need GDRCopy, which does not serve {vendor}")),
        }
    }

    pub(crate) fn window(&self, region: Option<RawRegion>) -> Result<Window> {
        let bytes = region.as_ref().map(RawRegion::whole).unwrap_or_default();
        let gdrcopy = bytes.is_on_accelerator().then(|| self.gpu_signals()).transpose();
        let words = gdrcopy.map_err(|why| Error::new(ErrorKind::Unavailable, why))?.map(GdrCopy::words);
        let landing = match self.direct().ok().filter(|_| bytes.is_on_accelerator()).map(|direct| direct.flush) {
            Some(Flush::Read) => Backing::FlushedByRails,
            Some(Flush::Cuda) => Backing::FlushedByDriver,
            Some(Flush::Off) | None => Backing::Registered,
        };
        let window = Some(WindowTerms { landing, words });
        let granted = Granted { window, region: bytes.clone(), rights: Rights::ReadWrite, base: 0, holds: None };
        Ok(Window { permit: Permit::new(self.engine()?, granted)?, bytes, landing, _region: region })
    }

    /// To the device that has the listener `peer`, which need not stay open. `name` stands for it in errors.
    pub(crate) fn window_peer(&self, peer: &Handle, name: String) -> Result<WindowPeer> {
        let (engine, to) = (self.engine()?.clone(), Invitation { listener: PUT_LISTENER, ..peer.0.clone() });
        engine.check_provider(&to)?;
        let queue = QueueId(engine.new_region_id().0);
        let peer = WindowPeer { device: self.clone(), engine, to, name, queue, gets: OnceCell::new() };
        peer.tell(QueueMsg::Open(Callee::Invited(Box::new(peer.to.clone()))));
        Ok(peer)
    }

    /// Makes progress, for a caller who will soon call again.
    pub(crate) fn progress(&self) -> Result<()> {
        self.engine().map(|engine| engine.executor.assist_poller())
    }
}

/// `len` bytes, at an offset in a local window and at one in a peer's.
pub(crate) struct Span<'a> {
    pub(crate) local: (&'a Window, u64),
    pub(crate) remote: (WindowKey, u64),
    pub(crate) len: usize,
}

/// The way to one peer's windows. Dropping it fails the puts that are open.
pub(crate) struct WindowPeer {
    device: Device,
    engine: Arc<Engine>,
    to: Invitation,
    name: String,
    queue: QueueId,
    gets: OnceCell<Link>,
}

impl WindowPeer {
    /// Writes `data`, and then adds to a word: a window, an offset and the amount. It succeeds once the peer can see both.
    /// The addition also waits for all earlier puts. If either lies outside its window, nothing is sent.
    pub(crate) fn put(&self, data: Option<Span>, signal: Option<(WindowKey, u64, u64)>) -> Result<Request<Result<()>>> {
        let data = data.map(|span| -> Result<PutData> {
            let Page { local: from, remote: to, len } = self.page(&span, ["source", "destination"])?;
            let (source, WindowKey { grant, is_on_host, .. }) = (span.local.0.bytes.clone(), span.remote.0);
            Ok(PutData { source, grant, piece: Piece { from, to, len }, to_host: is_on_host })
        });
        let signal = signal.map(|(key, offset, amount)| {
            let offset = key.check(offset, size_of::<u64>(), || ["the signal".into(), self.window_name()])?;
            let misplaced = || format!("a signal's offset must be a multiple of 8, and is {offset}");
            let signal = offset.is_multiple_of(size_of::<u64>()).then_some(Signal { grant: key.grant, offset, amount });
            signal.ok_or_else(|| Error::new(ErrorKind::InvalidInput, misplaced()))
        });
        let (data, signal, slot) =
            (data.transpose()?.filter(|data| data.piece.len > 0), signal.transpose()?, Slot::new());
        self.tell(QueueMsg::Put(Put { data, signal, done: slot.promise() }));
        Ok(Request::new(&self.engine, slot, Stop::Never, |result| result))
    }

    /// It succeeds once the local accelerator can see the bytes. It keeps no order with puts that are open.
    pub(crate) fn get(&self, span: Span) -> Result<Request<Result<()>>> {
        let (page, (window, _)) = (self.page(&span, ["destination", "source"])?, span.local);
        let run = Run::new(Verb::Read, window.bytes.clone(), span.remote.0.grant, [page].into_iter());
        let mut order = Order::new(Verb::Read, vec![run], None)?;
        (order.landing, order.ends_on_drop) = (window.landing, true);
        Ok(self.gets.get_or_try_init(|| self.device.link_to(&self.to))?.start(Ok(order), |result| result))
    }

    /// Ends when the puts so far have. After the linger time it fails, and so do they and all later ones.
    pub(crate) fn drain(&self) -> Request<Result<()>> {
        let slot = Slot::new();
        self.tell(QueueMsg::Drain(slot.promise()));
        Request::new(&self.engine, slot, Stop::Never, |result| result)
    }

    /// `roles` are those of the local bytes and of the remote ones.
    fn page(&self, Span { local, remote, len }: &Span, roles: [&str; 2]) -> Result<Page> {
        let here = local.0.key().check(local.1, *len, || [format!("the {}", roles[0]), "the local window".into()])?;
        let there = remote.0.check(remote.1, *len, || [format!("the {}", roles[1]), self.window_name()])?;
        Ok(Page::new(here, there, *len))
    }

    fn window_name(&self) -> String {
        format!("{}'s window", self.name)
    }

    fn tell(&self, msg: QueueMsg) {
        self.engine.executor.send(Msg::Access(AccessMsg::Queue(self.queue, msg)));
    }
}

impl Drop for WindowPeer {
    fn drop(&mut self) {
        self.tell(QueueMsg::Close);
    }
}
