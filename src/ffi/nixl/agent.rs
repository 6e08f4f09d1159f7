//! All that one NIXL agent has of multirail: a device, its peers by name, and its notices.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use slog::{Logger, Record, warn};

use super::transfer::{Far, Near};
use crate::api::{Device, Link, Order, Permit, Request, Run, Runtime, Token, Verb};
use crate::config::Config;
use crate::error::{Error, ErrorKind, Result};
use crate::memory::{Kind, Slice, Vendor};
use crate::platform::accelerator;
use crate::telemetry::TextDrain;

/// The longest name of an agent, in bytes. It travels with each notice.
const NAME_MAX: usize = 1024;
/// With this many notices to one peer not yet answered, the next waits.
const NOTICES_OPEN_MAX: usize = 4096;

pub(super) struct Peer {
    pub(super) link: Link,
    /// Names the grant, of no memory, that takes its notices.
    pub(super) mailbox: Token,
    /// Notices that went alone, oldest first. NIXL has no handle on them.
    notices: Mutex<VecDeque<Request<Result<()>>>>,
}

/// The fields drop in this order.
pub(super) struct Agent {
    name: Vec<u8>,
    peers: RwLock<FxHashMap<Vec<u8>, Arc<Peer>>>,
    mailbox: Permit,
    device: Device,
    log: Logger,
    _runtime: Runtime,
}

pub(super) fn print(text: &str) {
    // One write, so that the lines of several processes do not mix.
    _ = std::io::stderr().write_all(format!("multirail: {text}\n").as_bytes());
}

/// The one that is `wanted`, by number or name; or else the nearest to the calling thread's GPU; or else the first.
fn choose<'a>(devices: &'a [Device], wanted: &str, vendors: &[Vendor]) -> Result<&'a Device> {
    if wanted.is_empty() {
        let gpu = accelerator::find(vendors).ok().and_then(|driver| driver.current_gpu());
        let nearest = gpu.and_then(|gpu| devices.iter().find(|device| device.info().gpus.contains(&gpu)));
        return Ok(nearest.unwrap_or(&devices[0]));
    }
    let by_name = || devices.iter().find(|device| device.info().name == wanted);
    wanted.parse().ok().and_then(|index: usize| devices.get(index)).or_else(by_name).ok_or_else(|| {
        let names = Vec::from_iter(devices.iter().map(|device| device.info().name.as_str())).join(", ");
        Error::new(ErrorKind::Config, format!("the parameter `device` is `{wanted}`, and this host has {names}"))
    })
}

impl Agent {
    pub(super) fn start(name: &[u8], device: &str) -> Result<Self> {
        if name.len() > NAME_MAX {
            return Err(Error::new(
                ErrorKind::Limit,
                format!("an agent's name takes {NAME_MAX} bytes, not {}", name.len()),
            ));
        }
        // Starting a driver that the process has no use for would take time and memory.
        let vendors = if Vendor::GPUS.iter().any(|vendor| vendor.is_in_use()) { Vendor::GPUS } else { &[] };
        let log = Logger::root(TextDrain(|_: &Record<'_>, text: &str| print(text)), slog::o!());
        let runtime = Runtime::new(Config { vendors, ..Config::load_own()?.quiet() }, log.clone())?;
        let device = choose(runtime.devices(), device, vendors)?.clone();
        let mailbox = device.expose(Slice::default(), 0)?;
        let agent = Self { name: name.into(), peers: RwLock::default(), mailbox, device, log, _runtime: runtime };
        agent.add_peer(name, agent.address().clone())?;
        Ok(agent)
    }

    pub(super) fn address(&self) -> &Token {
        self.mailbox.token()
    }

    /// Replaces any peer of that name.
    pub(super) fn add_peer(&self, name: &[u8], mailbox: Token) -> Result<()> {
        let peer = Peer { link: self.device.link(&mailbox)?, mailbox, notices: Mutex::default() };
        let replaced = self.peers.write().insert(name.into(), Arc::new(peer));
        drop(replaced);
        Ok(())
    }

    /// Connects in the background. That speeds the first transfer up, and only a peer that has been reached can be seen to die.
    pub(super) fn connect(&self, name: &[u8]) -> Result<()> {
        let peer = self.peer(name)?;
        if name != self.name {
            let nothing = Run::new(Verb::Write, Slice::default(), peer.mailbox.grant(), [].into_iter());
            drop(peer.link.start(Order::new(Verb::Write, vec![nothing], None), drop));
        }
        Ok(())
    }

    /// Notices that are on their way to it carry on.
    pub(super) fn remove_peer(&self, name: &[u8]) {
        let removed = self.peers.write().remove(name);
        drop(removed);
    }

    pub(super) fn peer(&self, name: &[u8]) -> Result<Arc<Peer>> {
        let unknown = || format!("no agent named `{}` has been added", String::from_utf8_lossy(name).escape_debug());
        self.peers.read().get(name).cloned().ok_or_else(|| Error::new(ErrorKind::InvalidInput, unknown()))
    }

    /// # Safety
    /// The range must stay allocated until the result is dropped.
    pub(super) unsafe fn register(&self, start: *mut u8, len: usize, on_gpu: bool) -> Result<Near> {
        // SAFETY: the caller's promise. Keeping transfers off bytes that are in use is the job of NIXL's user.
        let region = unsafe {
            match on_gpu && len > 0 {
                true => self.device.register_raw_gpu(start, len),
                false => self.device.register_raw(start, len, Kind::Host, None),
            }
        }?;
        let permit = self.device.expose(region.slice_at(start, len)?, 0)?;
        Ok(Near { far: Far { token: permit.token().clone(), start: start.addr() }, _permit: permit, region })
    }

    /// A notice as it travels: the length of our name, the name, and `text`.
    pub(super) fn sign(&self, text: &[u8]) -> Vec<u8> {
        [&(self.name.len() as u16).to_le_bytes()[..], &self.name, text].concat()
    }

    /// Returns before the answer has come. If an earlier notice to that peer has failed, this fails and sends nothing.
    pub(super) fn notify(&self, name: &[u8], text: &[u8]) -> Result<()> {
        let (peer, signed) = (self.peer(name)?, self.sign(text));
        let mut order = Order::new(Verb::Write, Vec::new(), Some((peer.mailbox.grant(), &signed)))?;
        order.is_promised = true;
        let mut open = peer.notices.lock();
        reap(&mut open)?;
        open.push_back(peer.link.start(Ok(order), |result| result));
        Ok(())
    }

    /// Gives `take` the sender and the text of each that has come.
    pub(super) fn take_notices(&self, mut take: impl FnMut(&[u8], &[u8])) -> Result<()> {
        for notice in self.mailbox.notices()? {
            let signed = notice.bytes.split_first_chunk();
            match signed.and_then(|(len, rest)| rest.split_at_checked(u16::from_le_bytes(*len).into())) {
                Some((sender, text)) => take(sender, text),
                None => warn!(self.log, "peer {} left a notice that is not NIXL's", notice.sender),
            }
        }
        Ok(())
    }
}

/// Takes out the notices that have been answered, and waits until there is room for one more. Gives the first failure.
fn reap(open: &mut VecDeque<Request<Result<()>>>) -> Result<()> {
    let mut outcome = Ok(());
    while let Some(mut oldest) = open.pop_front() {
        let result = match oldest.test() {
            Some(result) => result,
            None if open.len() + 1 >= NOTICES_OPEN_MAX => oldest.wait(),
            None => {
                open.push_front(oldest);
                break;
            }
        };
        outcome = outcome.and(result);
    }
    outcome
}
