//! The Rust API as a service would use it, on real providers: over loopback and in namespaces, or on the NICs of the
//! efa or verbs bed when it is run there.

#[path = "../plugin/harness/bed.rs"]
#[allow(dead_code, reason = "the plugin's tests use the rest")]
mod bed;
mod lifetime;
mod namespace;
mod one_sided;
mod pools;
mod rails;
mod streams;

use std::thread;
use std::time::{Duration, Instant};

use multirail::{Device, Receiver, Region, Request, Runtime, Sender};

const MIB: usize = 1 << 20;
/// Only a hang takes this long, even under valgrind.
const PATIENCE: Duration = Duration::from_secs(120);

fn runtime(settings: &[(&str, &str)]) -> Runtime {
    let builder =
        Runtime::builder().config(Default::default()).set("transport.interfaces", &bed::rdma::shared_interface());
    let builder =
        builder.set("transport.shared_memory", &std::env::var("MULTIRAIL_SHARED_MEMORY").unwrap_or("true".into()));
    let runtime = settings.iter().fold(builder, |builder, (key, value)| builder.set(key, value)).build().unwrap();
    bed::rdma::check_provider(&runtime.devices()[0].info().provider);
    runtime
}

/// Two runtimes, and a stream from the first to the second.
struct Pair {
    sender: Sender,
    receiver: Receiver,
    devices: [Device; 2],
    runtimes: [Runtime; 2],
}

impl Pair {
    fn new(settings: &[(&str, &str)]) -> Self {
        let runtimes = [runtime(settings), runtime(settings)];
        let devices = runtimes.each_ref().map(|runtime| runtime.devices()[0].clone());
        let listener = devices[1].listen().unwrap();
        let sender = finish(devices[0].connect(&listener.handle())).unwrap();
        Self { sender, receiver: finish(listener.accept()).unwrap(), devices, runtimes }
    }

    /// Each protocol, and each placement.
    fn of_each_kind() -> impl Iterator<Item = Self> {
        let kinds = [("rdma", "caller"), ("sendrecv", "shared"), ("rdma", "dedicated")].into_iter();
        kinds.map(|(protocol, placement)| {
            Self::new(&[("transport.protocol", protocol), ("runtime.placement", placement)])
        })
    }

    /// Shows that the stream is in step. All that either side did before has then been handled.
    fn check_next_message(&self, seed: u64) {
        let receive = self.receiver.recv_bytes(MIB);
        finish(self.sender.send_bytes(pattern(seed, 20_000))).unwrap();
        assert!(finish(receive).unwrap() == pattern(seed, 20_000));
    }
}

#[track_caller]
fn finish<T>(mut request: Request<T>) -> T {
    request.wait_timeout(PATIENCE).expect("a request hung")
}

#[track_caller]
fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "gave up waiting for {what}");
        thread::sleep(Duration::from_micros(200));
    }
}

fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn patterned(device: &Device, seed: u64, len: usize) -> Region {
    device.register(pattern(seed, len)).unwrap()
}
