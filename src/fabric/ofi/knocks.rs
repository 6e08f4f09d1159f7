//! Finds out whether anything still listens at a tcp endpoint's address. The provider keeps a refusal to itself.
//!
//! A connection that is made stays open and unused, so a stopped process has only one to accept. It is reset when
//! that process dies, and the next is then refused.

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;
use rustix::io::Errno;
use rustix::net::sockopt::socket_error;
use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, connect, getpeername, socket_with};

use super::object::failure;
use crate::error::Result;
use crate::fabric::Destination;

/// The most sockets of one NIC. Further peers are left to the timeout.
const KNOCKS_MAX: usize = 256;
/// After this long an attempt is made afresh, which spares it TCP's back-off, and one that nobody asks about is closed.
const PATIENCE: Duration = Duration::from_secs(1);

struct Knock {
    socket: OwnedFd,
    started: Instant,
    asked: Instant,
}

#[derive(Default)]
pub(super) struct Knocks(FxHashMap<Destination, Knock>);

impl Knocks {
    /// Whether the attempt that an earlier call began has been refused. If none is under way, this begins one.
    pub(super) fn is_refused(&mut self, to: Destination, own: SocketAddr, address: SocketAddr) -> Result<bool> {
        self.close_unwanted();
        let now = Instant::now();
        let Some(knock) = self.0.get_mut(&to) else {
            match (self.0.len() < KNOCKS_MAX).then(|| start(own, address)) {
                Some(Ok(socket)) => _ = self.0.insert(to, Knock { socket, started: now, asked: now }),
                // The provider's own connections fail in the same way, and it does not say so.
                Some(Err(cause @ (Errno::MFILE | Errno::NFILE))) => {
                    return Err(failure("opening a socket", cause.raw_os_error()));
                }
                Some(Err(cause)) => return Ok(cause == Errno::CONNREFUSED),
                None => {}
            }
            return Ok(false);
        };
        knock.asked = now;
        let state = socket_error(&knock.socket).and_then(|state| state);
        if state.is_err() || knock.started.elapsed() >= PATIENCE && getpeername(&knock.socket).is_err() {
            self.forget(to);
        }
        Ok(state == Err(Errno::CONNREFUSED))
    }

    pub(super) fn forget(&mut self, to: Destination) {
        self.0.remove(&to);
    }

    pub(super) fn close_unwanted(&mut self) {
        self.0.retain(|_, knock| knock.asked.elapsed() < PATIENCE);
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
        let (listener, mut knocks) = (TcpListener::bind("127.0.0.1:0").unwrap(), Knocks::default());
        let address = listener.local_addr().unwrap();
        let mut is_refused = |_| knocks.is_refused(Destination(0), address, address).unwrap();
        assert!(!(0..100).any(&mut is_refused));
        drop(listener);
        assert!((0..10_000).inspect(|_| std::thread::sleep(Duration::from_millis(1))).any(is_refused));
    }
}
