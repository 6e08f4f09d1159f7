//! Finds out whether anything still listens at a tcp or verbs endpoint's address. The providers keep a refusal to themselves.
//!
//! An attempt that a stopped process leaves waiting stays open, so that process has only one to deal with. It ends when
//! the process dies, and the next is then refused.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::sockopt::socket_error;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, connect, getpeername, socket_with};

use super::object::failure;
use super::offer::socket_address;
use super::quirks::Quirks;
use super::rdma_cm::{RdmaCm, Request};
use crate::error::Result;
use crate::fabric::Destination;
use crate::wire::Address;

/// The most attempts of one NIC. Further peers are left to the timeout.
const KNOCKS_MAX: usize = 256;
/// After this long a tcp attempt is made afresh, which spares it the back-off, and any that nobody asks about is closed.
const PATIENCE: Duration = Duration::from_secs(1);

enum Attempt {
    Tcp { socket: OwnedFd, started: Instant },
    Verbs(Request),
}

impl Attempt {
    /// Once it is over, whether it was refused.
    fn outcome(&mut self) -> Option<bool> {
        match self {
            Self::Tcp { socket, started } => match socket_error(&*socket).and_then(|state| state) {
                Ok(()) => (started.elapsed() >= PATIENCE && getpeername(&*socket).is_err()).then_some(false),
                Err(cause) => Some(cause == Errno::CONNREFUSED),
            },
            Self::Verbs(request) => request.outcome(),
        }
    }
}

struct Knock {
    attempt: Attempt,
    asked: Instant,
}

pub(super) struct Knocks {
    /// `None` on tcp.
    rdma_cm: Option<RdmaCm>,
    open: FxHashMap<Destination, Knock>,
}

impl Knocks {
    /// `None` for a provider that has no listeners.
    pub(super) fn new(quirks: &Quirks) -> Option<Self> {
        let rdma_cm = quirks.verbs.then(RdmaCm::find).flatten();
        (quirks.hang_up_first || rdma_cm.is_some()).then(|| Self { rdma_cm, open: Default::default() })
    }

    /// Whether the attempt that an earlier call began has been refused. If none is under way, this begins one.
    pub(super) fn is_refused(&mut self, to: Destination, own: &Address, address: &Address) -> Result<bool> {
        self.close_unwanted();
        let Some(knock) = self.open.get_mut(&to) else { return self.begin(to, own, address) };
        knock.asked = Instant::now();
        Ok(knock.attempt.outcome().inspect(|_| self.forget(to)) == Some(true))
    }

    /// Says whether it was refused at once.
    fn begin(&mut self, to: Destination, own: &Address, address: &Address) -> Result<bool> {
        let sockets = socket_address(own.as_bytes()).zip(socket_address(address.as_bytes()));
        let Some((own_socket, socket)) = sockets.filter(|_| self.open.len() < KNOCKS_MAX) else { return Ok(false) };
        let now = Instant::now();
        let attempt = match self.rdma_cm {
            Some(rdma_cm) => rdma_cm.request(own, address).map(Attempt::Verbs),
            None => match start(own_socket, socket) {
                Ok(socket) => Some(Attempt::Tcp { socket, started: now }),
                // The provider's own connections fail in the same way, and it does not say so.
                Err(cause @ (Errno::MFILE | Errno::NFILE)) => {
                    return Err(failure("opening a socket", cause.raw_os_error()));
                }
                Err(cause) => return Ok(cause == Errno::CONNREFUSED),
            },
        };
        self.open.extend(attempt.map(|attempt| (to, Knock { attempt, asked: now })));
        Ok(false)
    }

    pub(super) fn forget(&mut self, to: Destination) {
        self.open.remove(&to);
    }

    pub(super) fn close_unwanted(&mut self) {
        self.open.retain(|_, knock| knock.asked.elapsed() < PATIENCE);
    }
}

fn start(mut own: SocketAddr, address: SocketAddr) -> rustix::io::Result<OwnedFd> {
    let family = if own.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)?;
    own.set_port(0);
    bind(&socket, &own)?;
    match connect(&socket, &address) {
        Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
        Err(error) => Err(error),
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_listener_that_accepts_nothing_gets_one_connection_and_is_refused_once_it_closes() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut knocks = Knocks { rdma_cm: None, open: Default::default() };
        let (family, port) = (libc::AF_INET as u16, listener.local_addr().unwrap().port());
        let bytes = [&family.to_ne_bytes()[..], &port.to_be_bytes(), &[127, 0, 0, 1], &[0; 8]].concat();
        let address = Address::new(&bytes).unwrap();
        let mut is_refused = |_| knocks.is_refused(Destination(0), &address, &address).unwrap();
        assert!(!(0..100).any(&mut is_refused));
        drop(listener);
        assert!((0..10_000).inspect(|_| std::thread::sleep(Duration::from_millis(1))).any(is_refused));
    }
}
