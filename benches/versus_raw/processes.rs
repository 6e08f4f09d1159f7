//! The two measuring processes: starting them, pinning them, and the side channel between them.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use clap::ValueEnum;
use rustix::io::Errno;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socketpair};
use rustix::process::{Signal, WaitOptions, set_parent_process_death_signal, wait};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Options, Result};

const MESSAGE_BYTES_MAX: usize = 16 << 10;
const GONE: &str = "the other process went away";

/// The first side sends, keeps the time and prints.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Side {
    First,
    Second,
}

impl Side {
    pub(crate) fn name(self) -> &'static str {
        ["first process", "second process"][self as usize]
    }

    /// The lowest cores are taken, since multirail's threads start from the highest.
    pub(crate) fn pin(self) -> Result<()> {
        let cores = core_affinity::get_core_ids().unwrap_or_default();
        let core = cores.get(self as usize).or(cores.first());
        if core.is_some_and(|&core| core_affinity::set_for_current(core)) { Ok(()) } else { Err("cannot pin".into()) }
    }
}

/// Runs both sides with `arguments`. If one fails, or this process dies, they are killed.
pub(crate) fn supervise(options: &Options, arguments: &[String]) -> Result<()> {
    let (one, other) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
    let mut running = Vec::new();
    for (side, channel) in [(Side::First, one), (Side::Second, other)] {
        let flag = ["--side=first", "--side=second"][side as usize];
        let child = command(options, arguments, side).and_then(|mut command| command.arg(flag).stdin(channel).spawn());
        running.push((side, child.map_err(|error| format!("cannot start the {}: {error}", side.name()))?));
    }
    while !running.is_empty() {
        let Some((pid, status)) = wait(WaitOptions::empty())? else { continue };
        let Some(place) = running.iter().position(|(_, child)| child.id() == pid.as_raw_pid() as u32) else { continue };
        let (side, status) = (running.remove(place).0, ExitStatus::from_raw(status.as_raw()));
        if !status.success() {
            for (_, mut child) in running {
                child.kill().and_then(|()| child.wait())?;
            }
            return Err(format!("the {} ended badly ({status})", side.name()).into());
        }
    }
    Ok(())
}

/// This program, in the network of `side`. It dies with this process.
pub(crate) fn command(options: &Options, arguments: &[String], side: Side) -> io::Result<Command> {
    let program = std::env::current_exe()?;
    let mut command = Command::new(if options.netns.is_some() { "ip".as_ref() } else { program.as_os_str() });
    match &options.netns {
        // Unlike a bare setns, this also gives the namespace's own /sys. It does not fork.
        Some(names) => command.args(["netns", "exec", &names[side as usize]]).arg(&program),
        None => command.env("MULTIRAIL_INTERFACES", "lo"),
    };
    command.args(arguments);
    // SAFETY: the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(set_parent_process_death_signal(Some(Signal::KILL))?)) };
    Ok(command)
}

/// Both sides run the same steps, so all that they ever do here is trade one value for another.
pub(crate) struct Channel(OwnedFd);

impl Channel {
    pub(crate) fn inherited() -> Result<Self> {
        Ok(Self(io::stdin().as_fd().try_clone_to_owned()?))
    }

    /// Gives `ours`, and calls `idle` until the other side's value comes.
    pub(crate) fn trade<T: Serialize + DeserializeOwned>(
        &self,
        ours: &T,
        mut idle: impl FnMut() -> Result<()>,
    ) -> Result<T> {
        send(&self.0, &serde_json::to_vec(ours)?, SendFlags::NOSIGNAL).map_err(|_| GONE)?;
        let mut message = [0; MESSAGE_BYTES_MAX];
        loop {
            match recv(&self.0, &mut message, RecvFlags::DONTWAIT) {
                Ok((len @ 1.., _)) => return Ok(serde_json::from_slice(&message[..len])?),
                Err(Errno::AGAIN) => idle()?,
                _ => return Err(GONE.into()),
            }
            std::thread::yield_now();
        }
    }
}
