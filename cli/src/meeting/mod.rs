//! How two processes find each other: one starts the other, or they meet over TCP.

mod channel;

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};

pub(crate) use self::channel::{Channel, Dialect};
use crate::{Failure, Result, console};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a second process that is failing may take to end by itself, so that its own cause of death is seen.
const EXIT_GRACE: Duration = Duration::from_millis(500);

/// This program, started again as the follower. It is killed when this is dropped, or when this process dies.
pub(crate) struct SecondProcess(Child);

impl SecondProcess {
    /// Must be called on the main thread, because the kernel ties the child's life to the thread that started it.
    pub(crate) fn start<M: Dialect>() -> Result<(Self, Channel<M>)> {
        let spawn = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.args(std::env::args_os().skip(1)).arg("--second-process").stdin(OwnedFd::from(theirs));
            // Whatever a library prints there must stay out of the result.
            command.stdout(io::stderr());
            // SAFETY: the closure makes one system call. Should the parent die before it, the channel's end tells.
            unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
            Ok((Self(command.spawn()?), ours))
        };
        let (child, stream) = spawn().map_err(|error| format!("cannot start the second process: {error}"))?;
        Ok((child, Channel::new(stream.try_clone()?, stream, "the second process".into())?))
    }

    pub(crate) fn join(mut self) -> Result<()> {
        let status = self.0.wait()?;
        if status.success() { Ok(()) } else { Err(format!("the second process ended badly ({status})").into()) }
    }

    /// Adds the signal that killed the process, if one did.
    pub(crate) fn explain(mut self, error: Failure) -> Failure {
        let deadline = Instant::now() + EXIT_GRACE;
        while matches!(self.0.try_wait(), Ok(None)) && Instant::now() < deadline {
            std::thread::sleep(EXIT_GRACE / 50);
        }
        match self.0.try_wait() {
            Ok(Some(status)) if status.signal().is_some() => {
                format!("{error}; the second process was killed by {status}").into()
            }
            _ => error,
        }
    }
}

impl Drop for SecondProcess {
    fn drop(&mut self) {
        // Both are harmless if it has already been reaped.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// The second process's end of the channel, which is its stdin.
pub(crate) fn inherited<M: Dialect>() -> Result<Channel<M>> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    Channel::new(stream.try_clone()?, stream, "the first process".into())
}

/// Parses the value of `--listen` or `--connect`.
pub(crate) fn endpoint(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once(':') {
        Some((host, port)) if !host.is_empty() && port.parse::<u16>().is_ok() => Ok(text.into()),
        _ => Err("expected a host or address and a port, such as node1:7000, 0.0.0.0:7000 or [::1]:7000"),
    }
}

/// Waits for one connection. `begin` is told of each wait, which the caller must bound.
pub(crate) fn listen<M: Dialect>(address: &str, mut begin: impl FnMut(String)) -> Result<Channel<M>> {
    begin(format!("looking up {address}"));
    let listener = TcpListener::bind(address).map_err(|error| format!("cannot listen on {address}: {error}"))?;
    let address = listener.local_addr()?;
    console::note(format_args!("listening on {address}"));
    begin(format!("waiting for `multirail {} --connect` to reach {address}", M::COMMAND));
    over_tcp(listener.accept()?.0)
}

/// Tries until the other host listens, so that the two may be started in either order.
pub(crate) fn connect<M: Dialect>(address: &str, mut begin: impl FnMut(String)) -> Result<Channel<M>> {
    begin(format!("connecting to {address}"));
    let unreachable = |error| format!("cannot connect to {address}: {error}");
    let candidates: Vec<_> = address.to_socket_addrs().map_err(unreachable)?.collect();
    let mut refused = false;
    loop {
        let mut errors = Vec::new();
        for candidate in &candidates {
            match TcpStream::connect(candidate) {
                Ok(stream) => return over_tcp(stream),
                Err(error) => errors.push(error),
            }
        }
        if !errors.iter().any(|error| error.kind() == ErrorKind::ConnectionRefused) {
            return Err(unreachable(errors.pop().unwrap_or(ErrorKind::NotFound.into())).into());
        }
        if !std::mem::replace(&mut refused, true) {
            let activity =
                format!("waiting for `multirail {} --listen` on {address}, which refuses connections", M::COMMAND);
            console::note(&activity);
            begin(activity);
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

fn over_tcp<M: Dialect>(stream: TcpStream) -> Result<Channel<M>> {
    stream.set_nodelay(true)?;
    let peer = stream.peer_addr().map_or("the peer".into(), |address| format!("the peer at {address}"));
    Channel::new(stream.try_clone()?, stream, peer)
}
