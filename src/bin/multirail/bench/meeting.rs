//! How the two processes find each other: one starts the other, or they meet over TCP.

use std::io::{self, ErrorKind};
use std::net::{TcpListener, TcpStream, ToSocketAddrs};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Signal, set_parent_process_death_signal};

use super::channel::Channel;
use super::watchdog::Watchdog;
use crate::{Failure, Result, console};

const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// How long a second process that is failing may take to end by itself, so that its own cause of death is seen.
const EXIT_GRACE: Duration = Duration::from_millis(500);

/// Keeps the built-in plugin, libfabric's socket providers and the plugins that we know of on `lo`.
///
/// # Safety
///
/// The process has one thread.
pub(super) unsafe fn confine_to_loopback(foreign_plugin: bool) {
    let given = |name| std::env::var_os(name).filter(|value| !value.is_empty());
    if given("MULTIRAIL_INTERFACES").is_some_and(|interfaces| interfaces != "lo") {
        console::note("ignoring MULTIRAIL_INTERFACES: without --listen or --connect the sweep runs over loopback");
    }
    let mut variables = vec![("MULTIRAIL_INTERFACES", "lo")];
    if foreign_plugin {
        let interfaces = ["FI_TCP_IFACE", "FI_NET_IFACE", "FI_SOCKETS_IFACE", "FI_UDP_IFACE", "NCCL_SOCKET_IFNAME"];
        variables.extend(interfaces.map(|name| (name, "lo")));
        // aws-ofi-nccl leaves out `lo` unless this list is replaced.
        variables.push(("OFI_NCCL_EXCLUDE_TCP_IF", "docker0"));
        if given("FI_PROVIDER").or(given("MULTIRAIL_PROVIDER")).is_none() {
            variables.push(("FI_PROVIDER", "tcp,net"));
        }
    }
    for (name, value) in variables {
        // SAFETY: the caller vouches that no other thread reads the environment.
        unsafe { std::env::set_var(name, value) };
    }
}

/// This program, started again as the follower. It is killed when this is dropped, or when this process dies.
pub(super) struct SecondProcess(Child);

impl SecondProcess {
    /// Must be called on the main thread, because the kernel ties the child's life to the thread that started it.
    pub(super) fn start() -> Result<(Self, Channel)> {
        let spawn = || -> io::Result<_> {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(std::env::current_exe()?);
            command.args(std::env::args_os().skip(1)).arg("--second-process").stdin(OwnedFd::from(theirs));
            // SAFETY: the closure makes one system call. Should the parent die before it, the channel's end tells.
            unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
            Ok((Self(command.spawn()?), ours))
        };
        let (child, stream) = spawn().map_err(|error| format!("cannot start the second process: {error}"))?;
        Ok((child, Channel::new(stream.try_clone()?, stream, "the second process".into())?))
    }

    pub(super) fn join(mut self, watchdog: &Watchdog) -> Result<()> {
        watchdog.begin("waiting for the second process to exit");
        let status = self.0.wait()?;
        if status.success() { Ok(()) } else { Err(format!("the second process ended badly ({status})").into()) }
    }

    /// Adds the signal that killed the process, if one did.
    pub(super) fn explain(mut self, error: Failure) -> Failure {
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
pub(super) fn inherited() -> Result<Channel> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    Channel::new(stream.try_clone()?, stream, "the first process".into())
}

/// Waits for one connection.
pub(super) fn listen(address: &str, watchdog: &Watchdog) -> Result<Channel> {
    watchdog.begin(format!("looking up {address}"));
    let listener = TcpListener::bind(address).map_err(|error| format!("cannot listen on {address}: {error}"))?;
    let address = listener.local_addr()?;
    console::note(format_args!("listening on {address}"));
    watchdog.begin(format!("waiting for `multirail bench --connect` to reach {address}"));
    over_tcp(listener.accept()?.0)
}

/// Tries until the other host listens, so that the two may be started in either order.
pub(super) fn connect(address: &str, watchdog: &Watchdog) -> Result<Channel> {
    watchdog.begin(format!("connecting to {address}"));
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
            let activity = format!("waiting for `multirail bench --listen` on {address}, which refuses connections");
            console::note(&activity);
            watchdog.begin(activity);
        }
        std::thread::sleep(RETRY_PAUSE);
    }
}

fn over_tcp(stream: TcpStream) -> Result<Channel> {
    stream.set_nodelay(true)?;
    let peer = stream.peer_addr().map_or("the peer".into(), |address| format!("the peer at {address}"));
    Channel::new(stream.try_clone()?, stream, peer)
}
