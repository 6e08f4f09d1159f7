//! A process that uses multirail over loopback as it is told to, line by line. It is this test binary again.

use std::any::Any;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::pin::Pin;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use multirail::slog::{self, Drain};
use multirail::{Destination, Device, Filter, Listener, Page, Receiver, Rights, Runtime, Sender};
use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::command::{Outcome, eventually, exit_code, multirail, run};

const ROLE: &str = "MULTIRAIL_TEST_PUPPET";
const MARK: &str = "puppet: ";

pub(crate) struct Puppet {
    child: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
    /// The warnings that it has logged so far.
    pub(crate) warnings: Vec<String>,
}

impl Puppet {
    pub(crate) fn start(variables: &[(&str, &str)]) -> Self {
        Self::start_with(variables, |_| {})
    }

    pub(crate) fn start_with(variables: &[(&str, &str)], prepare: impl FnOnce(&mut Command)) -> Self {
        // By this name another user can run it, wherever it lies.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("puppet").args(["--exact", "puppet::obey", "--ignored", "--nocapture"]);
        multirail(&[]).get_envs().for_each(|(name, _)| _ = command.env_remove(name));
        command.envs([(ROLE, "1"), ("MULTIRAIL_INTERFACES", "lo")]).envs(variables.iter().copied());
        prepare(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let mut child = command.spawn().unwrap();
        let (input, output) = (child.stdin.take(), BufReader::new(child.stdout.take().unwrap()));
        let mut puppet = Self { child, input, output, warnings: Vec::new() };
        puppet.say("open");
        puppet
    }

    pub(crate) fn say(&mut self, order: &str) -> String {
        writeln!(self.input.as_ref().unwrap(), "{order}").unwrap();
        for line in (&mut self.output).lines().map(Result::unwrap) {
            match line.split_once(MARK) {
                Some((_, answer)) => return answer.into(),
                None => self.warnings.extend(line.split_once("warning: ").map(|(_, text)| text.into())),
            }
        }
        panic!("the puppet died at `{order}`")
    }

    /// Opens a stream from `sender` to this one.
    pub(crate) fn hear(&mut self, sender: &mut Self) {
        sender.say(&format!("connect {}", self.say("listen")));
        self.say("accept");
    }

    pub(crate) fn hear_itself(&mut self) {
        let handle = self.say("listen");
        self.say(&format!("connect {handle}"));
        self.say("accept");
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn stop(&self) {
        rustix::process::kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        let state = || std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
        eventually(|| state().contains("State:\tT").then_some(())).unwrap();
    }

    /// It exits with its runtime open, as an NCCL job does.
    pub(crate) fn exit(mut self) {
        self.input = None;
        assert_eq!(exit_code(&mut self.child), Some(0));
    }

    pub(crate) fn status(&self, options: &[&str]) -> Outcome {
        run(multirail(&["status", &self.pid().to_string()]).args(options))
    }

    /// Its first runtime's part of the JSON, once `ready` holds for the first device's activity.
    pub(crate) fn report_when(&self, ready: impl Fn(&Value) -> bool) -> Value {
        let look = || {
            let mut listing: Value = serde_json::from_str(&self.status(&["--json"]).stdout).unwrap();
            Some(listing["processes"][0]["runtimes"][0].take()).filter(|it| ready(&it["devices"][0]["activity"]))
        };
        eventually(look).unwrap_or_else(|| panic!("{:#?}", self.status(&[])))
    }
}

impl Drop for Puppet {
    fn drop(&mut self) {
        _ = (self.child.kill(), self.child.wait());
    }
}

#[derive(Default)]
struct State {
    runtimes: Vec<Runtime>,
    listener: Option<Listener>,
    sender: Option<Sender>,
    receiver: Option<Receiver>,
    kept: Vec<Box<dyn Any>>,
}

#[test]
#[ignore = "not a test: the body of the process that the tests start"]
fn obey() {
    if std::env::var_os(ROLE).is_some() {
        let mut state = State::default();
        for line in std::io::stdin().lines().map(Result::unwrap) {
            println!("{MARK}{}", state.obey(&line.split(' ').collect::<Vec<_>>()).unwrap_or_default());
        }
        std::process::exit(0);
    }
}

impl State {
    fn device(&self) -> Device {
        self.runtimes[0].devices()[0].clone()
    }

    fn keep(&mut self, thing: impl Any) {
        self.kept.push(Box::new(thing));
    }

    fn obey(&mut self, words: &[&str]) -> Option<String> {
        let number = |at: usize| words[at].parse::<usize>().unwrap();
        let region = |len| self.device().register(vec![0; len]).unwrap();
        match words[0] {
            "open" => {
                let runtime =
                    Runtime::builder().logger(slog::Logger::root(Warnings.fuse(), slog::o!())).build().unwrap();
                runtime.devices()[0].stats().unwrap();
                self.runtimes.push(runtime);
            }
            "close" => *self = Self::default(),
            "listen" => return Some(self.listener.insert(self.device().listen().unwrap()).handle().to_string()),
            "accept" => self.receiver = Some(self.listener.as_ref()?.accept().wait().unwrap()),
            "connect" => self.sender = Some(self.device().connect(&words[1].parse().unwrap()).wait().unwrap()),
            "send" => self.keep(self.sender.as_ref()?.send(region(number(1)), ..)),
            "receive" => self.keep(self.receiver.as_ref()?.recv(region(number(1)), ..)),
            // Through a stream to itself: this many messages of that size.
            "loop" => {
                let (sender, receiver) = (self.sender.as_ref()?, self.receiver.as_ref()?);
                for _ in 0..number(1) {
                    let send = sender.send(region(number(2)), ..);
                    receiver.recv(region(number(2)), ..).wait().unwrap();
                    send.wait().unwrap();
                }
            }
            "offer" => {
                let (grant, member) = (region(1 << 20).grant(Rights::Write).unwrap(), self.device().member().unwrap());
                let answer = format!("{} {}", grant.token(), member.handle());
                self.keep((grant, member));
                return Some(answer);
            }
            "join" => {
                let member = self.device().member().unwrap();
                let table = vec![member.handle(), words[2].parse().unwrap()];
                let group = member.join(table).unwrap();
                let send = group.send(Destination::rank(1).tag(5), region(1 << 20), ..);
                let named = group.recv(Filter::any().source(1).tag(7), region(300), ..);
                self.keep((send, named, group.recv(Filter::any(), region(400), ..), group));
            }
            "write" => {
                let remote = self.device().remote(&words[1].parse().unwrap()).unwrap();
                self.keep((
                    remote.write(region(5000), &[Page::new(0, 0, 2000), Page::new(2000, 2000, 3000)], None),
                    remote,
                ));
            }
            "dial" => self.keep(self.device().connect(&words[1].parse().unwrap())),
            "await" => self.keep(self.listener.as_ref()?.accept()),
            // The next message holds up the actors for good.
            "trap" => {
                let mut receive = self.receiver.as_ref()?.recv_bytes(100);
                let waker = Waker::from(Arc::new(Trap));
                assert!(Pin::new(&mut receive).poll(&mut Context::from_waker(&waker)).is_pending());
                self.keep(receive);
            }
            "fork" => return Some(self.fork(words[1] == "close").to_string()),
            order => panic!("no such order: {order}"),
        }
        None
    }

    /// The child closes its copy of everything and exits, or else stays until its parent dies.
    fn fork(&mut self, close: bool) -> i32 {
        // SAFETY: the child only calls multirail and the allocator, which glibc keeps usable.
        match unsafe { libc::fork() } {
            0 if close => {
                *self = Self::default();
                std::process::exit(0)
            }
            0 => {
                rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
                std::thread::sleep(std::time::Duration::from_secs(120));
                std::process::exit(0)
            }
            child => {
                let wait = || rustix::process::waitpid(Pid::from_raw(child), rustix::process::WaitOptions::empty());
                assert!(!close || wait().unwrap().unwrap().1.exit_status() == Some(0));
                child
            }
        }
    }
}

struct Trap;

impl Wake for Trap {
    fn wake(self: Arc<Self>) {
        loop {
            std::thread::park();
        }
    }
}

struct Warnings;

impl Drain for Warnings {
    type Ok = ();
    type Err = slog::Never;

    fn log(&self, record: &slog::Record<'_>, _: &slog::OwnedKVList) -> Result<(), slog::Never> {
        (record.level() == slog::Level::Warning).then(|| println!("warning: {}", record.msg()));
        Ok(())
    }
}
