//! One process of a case: how it finds its part, talks to the other rank, and waits.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{self, Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, panic, thread};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::{Bed, Handle, Link, Net, Pointer};

const ROLE_VARIABLE: &str = "PLUGIN_TEST_ROLE";

/// How long nothing may happen before it counts as a hang. A loaded machine stays far below it.
const PATIENCE: Duration = Duration::from_secs(45);

/// What the supervisor tells a rank.
#[derive(Serialize, Deserialize)]
pub(super) struct Role {
    pub(super) case: String,
    pub(super) index: usize,
    pub(super) library: PathBuf,
    pub(super) bed: Option<Bed>,
}

impl Role {
    pub(super) fn hand_to(&self, command: &mut Command) {
        command.env(ROLE_VARIABLE, serde_json::to_string(self).unwrap());
    }

    pub(super) fn inherited() -> Option<Self> {
        Some(serde_json::from_str(&env::var(ROLE_VARIABLE).ok()?).unwrap())
    }
}

/// Rank 0 sends and rank 1 receives, unless a case says otherwise.
pub(crate) struct Rank {
    pub(crate) index: usize,
    pub(crate) version: u32,
    pub(crate) library: PathBuf,
    neuron: bool,
    bed: Option<Bed>,
    /// To the other rank, in place of NCCL's bootstrap network.
    socket: UnixStream,
}

impl Rank {
    pub(super) fn new(role: Role, version: u32, neuron: bool) -> Self {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        // A failure on any thread ends the rank at once, even if another thread is stuck in the plugin.
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |failure| {
            report(failure);
            // SAFETY: it only ends the process.
            unsafe { libc::_exit(101) }
        }));
        let socket = io::stdin().as_fd().try_clone_to_owned().unwrap().into();
        Self { index: role.index, version, library: role.library, neuron, bed: role.bed, socket }
    }

    pub(crate) fn sends(&self) -> bool {
        self.index == 0
    }

    pub(crate) fn bed(&self) -> &Bed {
        self.bed.as_ref().expect("the case runs on a bed")
    }

    /// Sets a variable for this rank alone. Call it before `init` has succeeded.
    pub(crate) fn set_variable(&self, name: &str, value: &str) {
        // SAFETY: until then a rank has one thread.
        unsafe { env::set_var(name, value) };
    }

    /// Loads the plugin and makes a context.
    pub(crate) fn init(&self) -> Net {
        let load = if self.neuron { Net::load_neuron } else { Net::load };
        load(&self.library, self.version).init().expect("init")
    }

    pub(crate) fn tell(&self, number: u64) {
        (&self.socket).write_all(&number.to_le_bytes()).unwrap();
    }

    pub(crate) fn hear(&self) -> u64 {
        u64::from_le_bytes(self.read())
    }

    pub(crate) fn try_hear(&self) -> Option<u64> {
        (rustix::io::ioctl_fionread(&self.socket).unwrap() > 0).then(|| self.hear())
    }

    pub(crate) fn barrier(&self) {
        self.tell(0);
        self.hear();
    }

    /// Both ranks must call it.
    pub(crate) fn peer_pid(&self) -> u32 {
        self.tell(process::id().into());
        self.hear() as u32
    }

    /// Listens, and sends the handle to the other rank.
    pub(crate) fn invite(&self, net: &Net) -> Pointer {
        let (listener, handle) = net.listen().expect("listen");
        self.send_handle(&handle);
        listener
    }

    pub(crate) fn send_handle(&self, handle: &Handle) {
        (&self.socket).write_all(&handle.bytes).unwrap();
    }

    pub(crate) fn invitation(&self) -> Handle {
        Handle::new(self.read())
    }

    /// A connection from rank `from` to the other. Both ranks must call it.
    pub(crate) fn link(&self, net: &Net, from: usize) -> Link {
        if self.index == from {
            return Link::connect(net, &mut self.invitation()).expect("connect");
        }
        let listener = self.invite(net);
        let link = Link::accept(net, listener);
        net.close_listen(listener).expect("closeListen");
        link
    }

    fn read<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        (&self.socket).read_exact(&mut bytes).expect("the other rank has gone");
        bytes
    }
}

/// Polls until there is an answer. It soon takes to sleeping, since the ranks may share a core.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(answer) = poll() {
            return answer;
        }
        let waited = start.elapsed();
        assert!(waited < PATIENCE, "waited {PATIENCE:?} for {what}");
        if waited < Duration::from_micros(200) {
            thread::yield_now();
        } else {
            thread::sleep((waited / 8).min(Duration::from_millis(2)));
        }
    }
}

/// Stops ranks, and has them continue after `length`. Returns once the signal has been sent.
pub(crate) fn pause(pids: &[u32], length: Duration) -> Child {
    let mut helper = Command::new("sh")
        .args(["-c", r#"kill -STOP "$@"; echo; sleep "$0"; kill -CONT "$@""#, &length.as_secs_f32().to_string()])
        .args(pids.iter().map(u32::to_string))
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    BufReader::new(helper.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    helper
}
