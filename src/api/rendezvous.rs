//! Passing a handle over plain TCP, for programs that have no side channel of their own.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Handle;
use crate::error::{Error, ErrorKind, Result};

const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// So that one address that swallows packets does not use up the time of the others.
const ATTEMPT_MAX: Duration = Duration::from_secs(3);

/// A thread that writes a handle to whoever connects, and reads nothing.
pub(super) struct Publisher {
    socket: Arc<(TcpListener, AtomicBool)>,
    thread: Option<JoinHandle<()>>,
    pid: u32,
}

impl Publisher {
    pub(super) fn start(address: impl ToSocketAddrs, handle: &Handle) -> Result<(Self, SocketAddr)> {
        let bytes = handle.to_bytes();
        let start = || {
            let socket = Arc::new((TcpListener::bind(address)?, AtomicBool::new(false)));
            let (address, shared) = (socket.0.local_addr()?, socket.clone());
            let thread = thread::Builder::new().name("multirail-meet".into()).spawn(move || {
                while !shared.1.load(Ordering::SeqCst) {
                    match shared.0.accept() {
                        // It fits any socket's buffer, so a client that does not read holds nobody up.
                        Ok((mut client, _)) => _ = client.write_all(&bytes),
                        Err(_) => thread::park_timeout(RETRY_PAUSE),
                    }
                }
            })?;
            Ok((Self { socket, thread: Some(thread), pid: std::process::id() }, address))
        };
        start().map_err(|error: io::Error| Error::new(ErrorKind::Fabric, format!("cannot publish the handle: {error}")))
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        // A forked child shares the socket with its parent, and has no thread to join.
        let thread = self.thread.take();
        if self.pid != std::process::id() {
            return std::mem::forget(thread);
        }
        self.socket.1.store(true, Ordering::SeqCst);
        // On Linux this ends a blocked `accept`.
        if rustix::net::shutdown(&self.socket.0, rustix::net::Shutdown::Both).is_ok() {
            thread.inspect(|thread| thread.thread().unpark()).map(JoinHandle::join);
        }
    }
}

impl Handle {
    /// Gets the handle that a listener has [published](super::Listener::publish) at `host:port`.
    ///
    /// It blocks, and keeps trying for `patience`, so either side may start first.
    pub fn fetch(address: impl ToSocketAddrs, patience: Duration) -> Result<Self> {
        let invalid =
            |why: String| Error::new(ErrorKind::InvalidInput, format!("cannot use the rendezvous address: {why}"));
        let addresses: Vec<_> = address.to_socket_addrs().map_err(|error| invalid(error.to_string()))?.collect();
        let start = Instant::now();
        let left = || patience.saturating_sub(start.elapsed()).clamp(RETRY_PAUSE, ATTEMPT_MAX);
        for address in addresses.iter().cycle() {
            let mut bytes = [0; Self::LEN];
            let read = TcpStream::connect_timeout(address, left()).and_then(|mut server| {
                server.set_read_timeout(Some(left()))?;
                server.read_exact(&mut bytes)
            });
            match read {
                Ok(()) => return Self::from_bytes(&bytes),
                Err(error) if start.elapsed() >= patience => {
                    let message = format!("no multirail listener answered at {address} within {patience:?}: {error}");
                    return Err(Error::new(ErrorKind::Refused, message));
                }
                Err(_) => thread::sleep(RETRY_PAUSE),
            }
        }
        Err(invalid("it names no host".into()))
    }
}
