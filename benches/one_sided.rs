//! The bandwidth of one-sided batches of 64 KiB pages, and the CPU that an awaiting service uses.
//!
//! `cargo bench --bench one_sided [-- NAMESPACE NAMESPACE]` uses loopback, or all rails of the two.

#[path = "../tests/api/namespace.rs"]
mod namespace;

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use multirail::{Page, Result, Rights, Runtime, Token};
use rustix::time::{ClockId, clock_gettime};

const PAGE: usize = 64 * 1024;
const BATCH: usize = 128 * PAGE;
const BATCHES: usize = 2;
const SPAN: Duration = Duration::from_secs(3);

fn runtime(interfaces: &str) -> Result<Runtime> {
    Runtime::builder().set("transport.interfaces", interfaces).build()
}

/// Awaits a notice all along, which is how a service waits.
fn target(interfaces: &str, tokens: &Sender<Token>) -> Result<()> {
    let runtime = runtime(interfaces)?;
    let grant = runtime.devices()[0].register(vec![0; BATCHES * BATCH])?.grant(Rights::ReadWrite)?;
    tokens.send(grant.token()).expect("the initiator has gone");
    let executor = tokio::runtime::Builder::new_current_thread().build().expect("cannot start tokio");
    executor.block_on(grant.notice()).map(drop)
}

fn initiator(interfaces: &str, tokens: &Receiver<Token>) -> Result<()> {
    let runtime = runtime(interfaces)?;
    let device = &runtime.devices()[0];
    let remote = device.remote(&tokens.recv().expect("the target has gone"))?;
    let expected: Vec<u8> = (0..BATCHES * BATCH).map(|at| (at ^ at >> 16) as u8).collect();
    let mut regions = device.register(expected.clone())?.into_chunks(BATCH);
    for verb in ["write", "read"] {
        let start = |batch: usize, region| {
            let page = |at| Page::new(at, batch % BATCHES * BATCH + at, PAGE);
            let pages: Vec<_> = (0..BATCH).step_by(PAGE).map(page).collect();
            (batch, if verb == "write" { remote.write(region, &pages, None) } else { remote.read(region, &pages) })
        };
        let began = Instant::now();
        let mut open: VecDeque<_> = regions.drain(..).enumerate().map(|(batch, region)| start(batch, region)).collect();
        let (mut done, mut stopping) = (0, false);
        while let Some((batch, request)) = open.pop_front() {
            let region = request.wait()?;
            done += 1;
            stopping |= batch % BATCHES == 0 && began.elapsed() > SPAN;
            if stopping { regions.push(region) } else { open.push_back(start(batch + BATCHES, region)) }
        }
        println!("{verb}: {:.3} Gbit/s", (8 * done * BATCH) as f64 / began.elapsed().as_secs_f64() / 1e9);
        if verb == "write" {
            regions.iter_mut().for_each(|region| region.fill(0));
        }
    }
    assert!(regions.iter().map(|region| &**region).eq(expected.chunks(BATCH)), "the bytes read back are wrong");

    let cpu = || Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    let before = cpu();
    thread::sleep(SPAN);
    println!("idle, both runtimes: {:.3}% of a core", 100.0 * (cpu() - before).as_secs_f64() / SPAN.as_secs_f64());
    remote.write_inline(&[], 0, Some(0)).wait()
}

fn main() {
    let namespaces: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with('-')).collect();
    let interfaces = if namespaces.is_empty() { "lo" } else { "^lo" };
    let (tokens, token) = mpsc::channel();
    let sides: [Box<dyn FnOnce() -> Result<()> + Send>; 2] =
        [Box::new(move || initiator(interfaces, &token)), Box::new(move || target(interfaces, &tokens))];
    thread::scope(|scope| {
        for (index, side) in sides.into_iter().enumerate() {
            // The other side would wait for good.
            let work = move || side().unwrap_or_else(|error| std::process::exit((eprintln!("{error}"), 1).1));
            match namespaces.is_empty() {
                true => scope.spawn(work),
                false => namespace::spawn_in(scope, namespaces.get(index).expect("give two namespaces"), work),
            };
        }
    });
}
