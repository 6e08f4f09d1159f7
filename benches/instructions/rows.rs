//! What is counted, and how the counts are shown.

use std::io::stdout;
use std::time::Duration;

use clap::ValueEnum;

use crate::profile::{Profile, Share};
use crate::streams::{Flow, Idle, PingPong, Stream, open_ends};
use crate::tagged::Tagged;
use crate::watchdog::Watchdog;
use crate::{ENDS, Options, Result, console, lockstep};

pub(crate) const HEADING: &str =
    "row                      own    sender  receiver  libfabric  system calls  idle tests\n";

const STALL_MAX: Duration = Duration::from_secs(120);

#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Row {
    Idle,
    #[value(name = "lat-8")]
    Latency,
    #[value(name = "rate-8")]
    Rate,
    #[value(name = "bw-128k")]
    Bandwidth128K,
    #[value(name = "bw-1m")]
    Bandwidth1M,
    #[value(name = "lat-8-x1024")]
    LatencyOfMany,
    #[value(name = "bw-128k-x1024")]
    BandwidthOfMany,
    #[value(name = "tagged-10")]
    FewPosted,
    #[value(name = "tagged-10000")]
    ManyPosted,
    #[value(name = "tagged-shared")]
    SharedMemory,
}

enum Traffic {
    Idle,
    PingPong { connections: usize },
    Stream { connections: usize, size: usize },
    Tagged { posted: usize, shares_memory: bool },
}

impl Row {
    pub(crate) fn name(self) -> String {
        self.to_possible_value().expect("no row is hidden").get_name().into()
    }

    fn traffic(self) -> Traffic {
        match self {
            Self::Idle => Traffic::Idle,
            Self::Latency => Traffic::PingPong { connections: 1 },
            Self::Rate => Traffic::Stream { connections: 1, size: 8 },
            Self::Bandwidth128K => Traffic::Stream { connections: 1, size: 128 << 10 },
            Self::Bandwidth1M => Traffic::Stream { connections: 1, size: 1 << 20 },
            Self::LatencyOfMany => Traffic::PingPong { connections: 1024 },
            Self::BandwidthOfMany => Traffic::Stream { connections: 1024, size: 128 << 10 },
            Self::FewPosted => Traffic::Tagged { posted: 10, shares_memory: false },
            Self::ManyPosted => Traffic::Tagged { posted: 10_000, shares_memory: false },
            Self::SharedMemory => Traffic::Tagged { posted: 10, shares_memory: true },
        }
    }

    /// The part that runs under callgrind. It prints the number of idle tests.
    pub(crate) fn run(self, options: &Options) -> Result<()> {
        let (watchdog, messages) = (Watchdog::start(STALL_MAX)?, options.messages);
        watchdog.begin("connecting");
        // Every connection must have carried traffic before any is counted.
        let warm_up = |connections: usize| messages.max((connections * 2) as u32);
        let ends = || open_ends(&options.output);
        let idle_tests = match self.traffic() {
            Traffic::Idle => {
                let [one, other] = &ends()?;
                let stream = Stream(Flow::connect(one, other, 1, 8)?);
                lockstep::count(&mut Idle { stream, quiet: false }, messages, messages, &watchdog)
            }
            Traffic::PingPong { connections } => {
                let [one, other] = &ends()?;
                let forth = Flow::connect(one, other, connections, 8)?;
                let back = Flow::connect(other, one, connections, 8)?;
                lockstep::count(&mut PingPong { forth, back }, warm_up(2 * connections), messages, &watchdog)
            }
            Traffic::Stream { connections, size } => {
                let [one, other] = &ends()?;
                let flow = Flow::connect(one, other, connections, size)?;
                lockstep::count(&mut Stream(flow), warm_up(connections), messages, &watchdog)
            }
            Traffic::Tagged { posted, shares_memory } => {
                lockstep::count(&mut Tagged::connect(posted, shares_memory)?, messages, messages, &watchdog)
            }
        }?;
        console::deliver(stdout(), &idle_tests.to_string())
    }

    /// A line under [`HEADING`].
    pub(crate) fn line(self, profile: &Profile, idle_tests: u64, messages: u32) -> Result<String> {
        let each = |total: u64| total as f64 / f64::from(messages);
        let shares = match self.traffic() {
            Traffic::Tagged { .. } => {
                vec![profile.share(&std::env::current_exe()?.file_name().unwrap_or_default().to_string_lossy())]
            }
            _ => ENDS.map(|end| profile.share(end)).into(),
        };
        let sum = |part: fn(&Share) -> u64| each(shares.iter().map(part).sum());
        let (own, libfabric) = (sum(|share| share.own.instructions), sum(|share| share.libfabric.instructions));
        let system_calls = sum(|share| share.own.system_calls + share.libfabric.system_calls);
        if own == 0.0 {
            return Err(format!("callgrind has counted nothing for {}", self.name()).into());
        }
        let [sender, receiver] = [0, 1].map(|end| match self.traffic() {
            Traffic::Stream { .. } => format!("{:.0}", each(shares[end].own.instructions)),
            _ => "-".into(),
        });
        let (name, idle) = (self.name(), each(idle_tests));
        Ok(format!(
            "{name:<18} {own:>9.0} {sender:>9} {receiver:>9} {libfabric:>10.0} {system_calls:>13.2} {idle:>11.2}\n"
        ))
    }
}
