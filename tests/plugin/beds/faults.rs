//! Faults that only a real RDMA provider shows.

use std::thread;

use rustix::process::{Pid, Resource, Rlimit, Signal, kill_process, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::harness::{
    Arena, Case, Code, KIB, Lane, Link, MIB, Net, Rank, SYSTEM_ERROR, Shape, drive, lines, stream_during,
    stream_shape_during, wait_for, warnings,
};

/// Values of `ulimit -l`, in KiB. Which step meets the limit differs between them. 8 MiB is the kernel's default.
pub(super) const MEMORY_LIMITS: [usize; 4] = [8192, 1024, 64, 0];

/// Large enough to be spread over the rails.
const STRIPED: Shape = Shape { window: 4, ..Shape::fixed(MIB) };

macro_rules! case {
    ($function:ident $(, $argument:expr)*) => {{
        let name = [format!("beds::{}", stringify!($function)) $(, $argument.to_string())*].join("::");
        Case::new(name, move |rank| $function(rank $(, $argument)*))
    }};
}

/// For a NIC that keeps trying for as long as it is cut.
pub(super) fn with_work_pending() -> Vec<Case> {
    let mut cases = Vec::new();
    for protocol in ["rdma", "sendrecv"] {
        let all = [
            case!(other_rails_go_on_and_the_job_ends_while_a_rail_stays_cut),
            case!(a_late_write_after_a_mend_never_reaches_a_reused_buffer),
        ];
        cases.extend(all.map(|case| case.variant("MULTIRAIL_PROTOCOL", protocol)));
    }
    cases
}

pub(super) fn with_completions_unread() -> Case {
    case!(a_fence_with_completions_unread_harms_nothing)
        .variable("MULTIRAIL_PLACEMENT", "dedicated")
        .variable("MULTIRAIL_STRIPE_MAX", "4K")
        .variable("MULTIRAIL_CQ_BATCH", "1")
        .variable("MULTIRAIL_PEER_TIMEOUT", "off")
        .variable("MULTIRAIL_LINGER", "100ms")
}

pub(super) fn at_start_up(memory_limits: &[usize]) -> Vec<Case> {
    let mut cases =
        vec![case!(a_rail_that_is_dead_from_the_start_is_logged), case!(the_code_of_libc_is_never_rewritten).alone()];
    for &kib in memory_limits {
        for side in ["connects", "listens"] {
            let case = case!(a_low_limit_on_locked_memory_is_named_and_the_peer_is_not_blamed, kib, side);
            // The timeout is short so that an error which blames the peer comes before the test gives up.
            cases.push(case.variable("MULTIRAIL_PEER_TIMEOUT", "15s").may_not_open());
        }
    }
    cases
}

pub(super) fn without_writes_or_tags() -> Case {
    case!(a_provider_that_cannot_carry_large_messages_is_refused).alone().may_not_open()
}

fn a_provider_that_cannot_carry_large_messages_is_refused(rank: &Rank) {
    assert_eq!(Net::load(&rank.library, rank.version).init().err(), Some(SYSTEM_ERROR));
    let warnings = warnings();
    assert!(warnings.iter().any(|line| line.contains("efa-direct has neither RMA nor")), "{warnings:#?}");
}

/// Waits for the sender to log that a rail is down.
#[track_caller]
fn await_down(rank: &Rank, rail: usize) {
    let name = rank.bed().rail_name(rank.index, rail);
    let says_down = |line: &String| line.contains(&name) && line.contains("is down");
    wait_for(&format!("a warning that {name} is down"), || warnings().iter().any(says_down).then_some(()));
}

/// The cut outlasts the test, so whatever waits for the cut NIC's work waits for ever. No clock is needed to see it.
fn other_rails_go_on_and_the_job_ends_while_a_rail_stays_cut(rank: &Rank) {
    let (net, bed) = (rank.init(), rank.bed());
    for (from, rail) in [(0, 0), (1, 1)] {
        stream_during(rank, rank.link(&net, from), |progress| {
            bed.apply("mend", 1 - rail);
            bed.await_data(0..2);
            lines();
            bed.apply("cut", rail);
            await_down(rank, rail);
            // Endpoints are replaced again and again while a rail is probed.
            for _ in 0..5 {
                progress.await_more();
                bed.await_data([1 - rail]);
            }
        });
    }
    rank.barrier();
    net.finalize();
}

/// Stripes wait on the cut rail while their messages arrive over the other. Then both ends reuse the buffers.
fn a_late_write_after_a_mend_never_reaches_a_reused_buffer(rank: &Rank) {
    let (net, bed) = (rank.init(), rank.bed());
    let link = rank.link(&net, 0);
    let mut lane = Lane::new(link, STRIPED);
    for rail in 0..2 {
        lane.transfer(2 * STRIPED.window).unwrap();
        if rank.sends() {
            lines();
            bed.apply("cut", rail);
        }
        rank.barrier();
        let name = bed.rail_name(0, rail);
        loop {
            lane.transfer(STRIPED.window).unwrap();
            let noticed = rank.sends() && warnings().iter().any(|line| line.contains(&name));
            rank.tell(noticed.into());
            if noticed | (rank.hear() != 0) {
                break;
            }
        }
        if rank.sends() {
            // A late write carries what its buffer holds by then, which must differ from the receiver's blank.
            (lane.done..lane.done + STRIPED.window).for_each(|message| _ = lane.buffer(message));
        }
        // Once new data has crossed the rail, whatever waited on it has had its turn.
        stream_shape_during(rank, rank.link(&net, 0), STRIPED, |_| {
            bed.apply("mend", rail);
            bed.await_data([rail]);
        });
        rank.barrier();
        // The receiver finds each buffer blank before it posts it.
        lane.transfer(STRIPED.window).unwrap();
    }
    lane.finish();
    link.close();
}

/// A connection from this process's second device to its first.
fn link_between_own_devices(net: &Net) -> [Link; 2] {
    let (listener, mut handle) = net.listen().unwrap();
    let (mut sender, mut receiver) = (None, None);
    let (sender, receiver) = wait_for("both ends", || {
        sender = sender.or_else(|| net.on_device(1).connect(&mut handle).unwrap());
        receiver = receiver.or_else(|| net.accept(listener).unwrap());
        sender.zip(receiver)
    });
    [Link::new(net, sender, true), Link::new(net, receiver, false)]
}

/// A receiver that aborts must fence its rails if the sender does not answer. Here it does so again and again, while
/// another sender floods the same rails with small stripes.
fn a_fence_with_completions_unread_harms_nothing(rank: &Rank) {
    const FENCES: usize = 4;
    if !rank.sends() {
        rank.set_variable("MULTIRAIL_DEVICE_COPIES", "2");
    }
    let (net, peer) = (rank.init(), Pid::from_raw(rank.peer_pid() as i32).unwrap());
    let doomed = [(); FENCES].map(|()| Lane::new(rank.link(&net, 0), Shape::fixed(64 * KIB)));
    if rank.sends() {
        return rank.barrier();
    }
    let doomed = doomed.map(|mut lane| {
        lane.goal = 1;
        assert_eq!(lane.step(), Ok(true));
        lane
    });
    let mut flood = link_between_own_devices(&net).map(|link| Lane::new(link, Shape::fixed(128 * KIB)));
    let mut flow_until = |is_over: &dyn Fn(usize) -> bool| {
        let start = flood[1].done;
        flood.iter_mut().for_each(|lane| lane.goal = usize::MAX);
        while !is_over(flood[1].done - start) {
            wait_for("the flood to move", || (flood[0].step().unwrap() | flood[1].step().unwrap()).then_some(()));
        }
    };
    flow_until(&|done| done >= 8);
    kill_process(peer, Signal::STOP).unwrap();
    for lane in doomed {
        let abort = thread::spawn(|| assert!(lane.abort().is_blank()));
        flow_until(&|_| abort.is_finished());
        flow_until(&|done| done >= 9);
    }
    let goal = flood[0].posted().max(flood[1].posted());
    flood.iter_mut().for_each(|lane| lane.goal = goal);
    drive(&mut flood.each_mut()).unwrap();
    flood.into_iter().for_each(Lane::finish);
    kill_process(peer, Signal::CONT).unwrap();
    rank.barrier();
}

fn a_rail_that_is_dead_from_the_start_is_logged(rank: &Rank) {
    if rank.sends() {
        rank.bed().apply("cut", 1);
    }
    rank.barrier();
    stream_shape_during(rank, rank.link(&rank.init(), 0), STRIPED, |_| {
        let name = rank.bed().rail_name(0, 1);
        let names_it = |line: &String| line.contains(&name);
        wait_for(&format!("a warning about {name}"), || warnings().iter().any(names_it).then_some(()));
    });
}

/// libfabric's memory hooks would, under any thread that is running it.
fn the_code_of_libc_is_never_rewritten(rank: &Rank) {
    // SAFETY: code can be read, and the function is longer than this.
    let code = || unsafe { (libc::munmap as *const [u8; 16]).read_volatile() };
    let before = code();
    rank.init().listen().unwrap();
    assert_eq!(code(), before);
}

/// Call it while the process has one thread.
fn limit_locked_memory(bytes: usize) {
    let limit = Some(bytes as u64);
    setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
    // With this the kernel would let root pin any amount.
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
}

/// Does what NCCL would, up to registering more than any of the limits allows. Tells the peer whether it listens.
fn start_under_limit(rank: &Rank, listens: bool) -> Result<(), Code> {
    let started = Net::load(&rank.library, rank.version).init();
    let (net, comm) = if listens {
        let listening = started.and_then(|net| Ok((net, net.listen()?)));
        rank.tell(listening.is_ok().into());
        let (net, (listener, handle)) = listening?;
        rank.send_handle(&handle);
        (net, wait_for("accept", || net.accept(listener).transpose())?)
    } else {
        let mut handle = rank.invitation();
        let net = started?;
        (net, Link::connect(&net, &mut handle)?.comm)
    };
    let arena = Arena::new(1, 64 * MIB);
    net.register(comm, arena.start, arena.len).map(drop)
}

fn a_low_limit_on_locked_memory_is_named_and_the_peer_is_not_blamed(rank: &Rank, kib: usize, side: &str) {
    let limited_listens = side == "listens";
    if rank.index == 0 {
        rank.set_variable("FAKE_EFA_MEMLOCK", "1");
        limit_locked_memory(kib * KIB);
        let outcome = start_under_limit(rank, limited_listens);
        let warnings = warnings();
        assert!(outcome.is_err(), "64 MiB were registered");
        let names_limit = |line: &String| line.contains("ulimit -l") && line.contains(&format!("{kib} KiB"));
        assert!(warnings.last().is_some_and(names_limit), "the error does not name the limit: {warnings:#?}");
        assert!(!warnings.iter().any(|line| line.contains("has not answered")), "{warnings:#?}");
        return rank.tell(0);
    }
    // The healthy peer plays its part, whatever comes of it, until the other has its error.
    let net = rank.init();
    let listener = (!limited_listens).then(|| rank.invite(&net));
    let mut handle = (limited_listens && rank.hear() == 1).then(|| rank.invitation());
    wait_for("the other rank's error", || {
        _ = listener.map(|listener| net.accept(listener));
        handle.take_if(|handle| net.connect(handle) != Ok(None));
        rank.try_hear()
    });
}
