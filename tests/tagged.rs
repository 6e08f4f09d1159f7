//! Tagged messaging through the public API, between runtimes on the loopback interface, or on a NIC of the efa or
//! verbs bed when it is run there.

#[path = "beds/rdma.rs"]
mod rdma;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use multirail::{Destination, Device, ErrorKind, Filter, Group, Region, Request, Runtime, Status};

const PATIENCE: Duration = Duration::from_secs(120);
const LARGE: usize = 300_000;

/// Fields drop in this order, so the group leaves before its runtime stops.
struct Rank {
    group: Group,
    runtime: Runtime,
}

fn runtime(settings: &[(&str, &str)]) -> Runtime {
    let builder = Runtime::builder().set("transport.interfaces", &rdma::shared_interface());
    let runtime = settings.iter().fold(builder, |builder, (key, value)| builder.set(key, value)).build().unwrap();
    rdma::check_provider(&runtime.devices()[0].info().provider);
    runtime
}

fn ranks_with<const N: usize>(settings: &[(&str, &str)]) -> [Rank; N] {
    let runtimes = [(); N].map(|()| runtime(settings));
    let members = runtimes.map(|runtime| (runtime.devices()[0].member().unwrap(), runtime));
    let table: Vec<_> = members.iter().map(|(member, _)| member.handle()).collect();
    members.map(|(member, runtime)| Rank { group: member.join(table.clone()).unwrap(), runtime })
}

fn ranks<const N: usize>() -> [Rank; N] {
    ranks_with(&[])
}

fn finish<T>(mut request: Request<T>) -> T {
    request.wait_timeout(PATIENCE).expect("the request hung")
}

fn eventually<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(start.elapsed() < PATIENCE, "it never happened"),
        }
        thread::sleep(Duration::from_millis(1));
    }
}

fn message(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

impl Rank {
    fn device(&self) -> &Device {
        &self.runtime.devices()[0]
    }

    fn region(&self, len: usize) -> Region {
        self.device().register(vec![0; len]).unwrap()
    }

    fn take(&self, filter: Filter) -> (Vec<u8>, Status) {
        let (region, status) = finish(self.group.recv(filter, self.region(LARGE), ..)).unwrap();
        (region[..status.len].to_vec(), status)
    }
}

#[test]
fn small_messages_do_not_overtake_large_ones() {
    for protocol in ["rdma", "sendrecv"] {
        let ranks = ranks_with::<2>(&[("transport.protocol", protocol)]);
        for to in [1, 0] {
            let messages: Vec<_> = (0..).zip([LARGE, 0, 8, LARGE, 9000, 1]).map(|(n, len)| message(n, len)).collect();
            let send = |bytes: &Vec<u8>| ranks[0].group.send_bytes(Destination::rank(to), bytes.clone());
            let sends: Vec<_> = messages.iter().map(send).collect();
            assert!(messages.iter().all(|sent| ranks[to as usize].take(Filter::any()).0 == *sent));
            assert!(sends.into_iter().all(|send| finish(send).is_ok()));
        }
    }
}

#[test]
fn a_receive_takes_only_its_context_source_and_tag() {
    let [a, b, c] = ranks();
    let to = Destination::rank(2);
    for (from, to, text) in [
        (&a, to.tag(i32::MIN), "private"),
        (&a, to.tag(i32::MAX).context(u64::MAX), "far"),
        (&a, to.tag(1), "one"),
        (&a, to.tag(2), "two"),
        (&b, to.tag(2), "other"),
    ] {
        finish(from.group.send_bytes(to, text)).unwrap();
    }
    let any = Filter::any();
    for (filter, text, source, tag) in [
        (any.source(1), "other", 1, 2),
        (any.tag(2), "two", 0, 2),
        (any, "one", 0, 1),
        (any.context(u64::MAX), "far", 0, i32::MAX),
        (any.source(0).tag(i32::MIN), "private", 0, i32::MIN),
    ] {
        let (bytes, status) = c.take(filter);
        assert_eq!((&bytes[..], status.source, status.tag), (text.as_bytes(), source, tag));
    }
}

#[test]
fn a_message_that_is_too_long_is_cut_to_its_range() {
    let [a, b] = ranks();
    for (total, room) in [(100, 0), (100, 10), (LARGE, 10), (LARGE, 100_000)] {
        let source = a.device().register(message(1, total + 3)).unwrap();
        let send = a.group.send(Destination::rank(1), source, 3..);
        let (target, status) = finish(b.group.recv(Filter::any(), b.region(room + 2), 1..=room)).unwrap();
        assert_eq!((status.len, status.total), (room, total));
        assert!(*target == [&[0], &finish(send).unwrap()[3..3 + room], &[0]].concat());
    }
}

#[test]
fn a_synchronous_send_waits_for_its_receive_and_a_claim_hides_it_from_others() {
    let [a, b] = ranks();
    let mut send = a.group.send_bytes(Destination::rank(1).synchronous(), "first");
    finish(a.group.send_bytes(Destination::rank(1), "second")).unwrap();
    assert_eq!(eventually(|| b.group.probe(Filter::any()).unwrap()).total, 5);
    let claimed = b.group.claim(Filter::any()).unwrap().unwrap();
    assert_eq!(b.take(Filter::any()).0, b"second");
    assert!(send.wait_timeout(Duration::from_millis(50)).is_none());

    let region = b.region(claimed.status().total);
    assert_eq!(&*finish(b.group.recv_claimed(claimed, region, ..)).unwrap().0, b"first");
    finish(send).unwrap();
}

#[test]
fn receives_that_time_out_and_are_dropped_lose_no_message_and_keep_the_order() {
    const COUNT: u64 = 300;
    let ([a, b], mut random, mut next) = (ranks(), fastrand::Rng::with_seed(1), 0);
    let numbered = |seed: u64| message(seed, [0, 8, 3000, LARGE][seed as usize % 4]);
    let send = |seed| finish(a.group.send_bytes(Destination::rank(1).tag(seed as i32), numbered(seed))).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| (0..COUNT).for_each(|seed| _ = send(seed)));
        while next < COUNT {
            let receive = |_| b.group.recv(Filter::any(), b.region(LARGE), ..);
            let mut receives = Vec::from_iter((0..random.usize(1..4)).map(receive));
            if let Some(outcome) = receives[0].wait_timeout(Duration::from_micros(random.u64(..2000))) {
                let (region, status) = outcome.unwrap();
                assert!(status.tag == next as i32 && region[..status.len] == numbered(next), "{next}: {status:?}");
                next += 1;
            }
            random.shuffle(&mut receives);
        }
    });
    assert_eq!(b.group.probe(Filter::any()).unwrap(), None);
}

#[test]
fn dropping_a_claimed_message_completes_its_send() {
    let [a, b] = ranks();
    let send = a.group.send_bytes(Destination::rank(1), message(1, LARGE));
    drop(eventually(|| b.group.claim(Filter::any()).unwrap()));
    finish(send).unwrap();
    assert_eq!(b.group.probe(Filter::any()).unwrap(), None);
}

#[test]
fn cancelled_requests_give_their_buffers_back_and_match_nothing() {
    let [a, b] = ranks();
    let mut receive = b.group.recv(Filter::any().source(0), b.region(16), ..);
    receive.cancel();
    let failure = finish(receive).unwrap_err();
    assert_eq!((failure.error.kind(), failure.buffer.len()), (ErrorKind::Cancelled, 16));

    for (to, len) in [(Destination::rank(1), LARGE), (Destination::rank(1).synchronous(), 8)] {
        let mut send = a.group.send_bytes(to, message(1, len));
        eventually(|| b.group.probe(Filter::any()).unwrap());
        send.cancel();
        let failure = finish(send).unwrap_err();
        assert_eq!((failure.error.kind(), failure.buffer.len()), (ErrorKind::Cancelled, len));
        assert_eq!(b.group.probe(Filter::any()).unwrap(), None);
    }
}

#[test]
fn ten_thousand_posted_receives_each_get_their_own_message() {
    let [a, b] = ranks();
    let buffers = b.region(4 * 10_000).into_chunks(4);
    let post = |(tag, buffer)| b.group.recv(Filter::any().source(0).tag(tag), buffer, ..);
    let receives: Vec<_> = (0..).zip(buffers).map(post).collect();
    for tag in (0..10_000_i32).rev() {
        drop(a.group.send_bytes(Destination::rank(1).tag(tag), tag.to_le_bytes().to_vec()));
    }
    assert!((0_i32..).zip(receives).all(|(tag, receive)| *finish(receive).unwrap().0 == tag.to_le_bytes()));
}

#[test]
fn threads_that_share_a_group_each_keep_their_order() {
    for placement in ["caller", "shared"] {
        let ranks = ranks_with::<2>(&[("runtime.placement", placement)]);
        let sent = |rank: u32, tag: i32, number: u64| {
            let seed = u64::from(rank) << 48 | (tag as u64) << 32 | number;
            message(seed, [8, 0, 700, 9000, 8, 70_000][fastrand::Rng::with_seed(seed).usize(..6)])
        };
        thread::scope(|scope| {
            for (rank, tag) in ranks.iter().flat_map(|rank| (0..4).map(move |tag| (rank, tag))) {
                scope.spawn(move || {
                    let (group, mut buffer) = (&rank.group, rank.region(70_000));
                    let other = 1 - group.rank();
                    let filter = if tag < 2 { Filter::any().source(other) } else { Filter::any() }.tag(tag);
                    for first in (0..400).step_by(8) {
                        let send = |n| group.send_bytes(Destination::rank(other).tag(tag), sent(group.rank(), tag, n));
                        let sends: Vec<_> = (first..first + 8).map(send).collect();
                        for number in first..first + 8 {
                            let status;
                            (buffer, status) = finish(group.recv(filter, buffer, ..)).unwrap();
                            assert!(buffer[..status.len] == sent(other, tag, number), "message {number} is wrong");
                        }
                        assert!(sends.into_iter().all(|send| finish(send).is_ok()));
                    }
                });
            }
        });
    }
}

#[test]
fn threads_that_race_to_claim_get_every_message_once() {
    let ([a, b], count) = (ranks(), 1000_u32);
    (0..count).for_each(|number| drop(a.group.send_bytes(Destination::rank(1), number.to_le_bytes().to_vec())));
    let claim = |_| {
        let claimed = eventually(|| b.group.claim(Filter::any()).unwrap());
        let (bytes, _) = finish(b.group.recv_claimed(claimed, b.region(4), ..)).unwrap();
        u32::from_le_bytes((*bytes).try_into().unwrap())
    };
    let shares = thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| (0..count / 4).map(claim).collect::<Vec<_>>()));
        threads.map(|thread| thread.join().unwrap())
    });
    assert!(shares.iter().all(|share| share.is_sorted()));
    let mut all = shares.concat();
    all.sort();
    assert!(all.into_iter().eq(0..count));
}

/// Needs a little over 4 GiB of memory: the source is mostly pages that are never written.
#[test]
fn a_message_over_4_gib_arrives_whole() {
    let ([a, b], len) = (ranks(), (4 << 30) + (1 << 20) + 5);
    let mut source = a.region(len);
    for (mark, at) in (1_u32..).zip((0..len - 4).step_by((1 << 20) - 3).chain([len - 4])) {
        source[at..at + 4].copy_from_slice(&mark.to_le_bytes());
    }
    let send = a.group.send(Destination::rank(1), source, ..);
    assert_eq!(eventually(|| b.group.probe(Filter::any()).unwrap()).total, len);
    let target = b.device().register(vec![0xff; len]).unwrap();
    let (target, status) = finish(b.group.recv(Filter::any(), target, ..)).unwrap();
    assert_eq!((status.len, status.total), (len, len));
    assert!(*target == *finish(send).unwrap());
}

#[test]
fn a_rank_that_leaves_fails_only_what_it_had_not_sent() {
    let [a, b, c] = ranks();
    let wildcard = b.group.recv(Filter::any().tag(9), b.region(8), ..);
    let in_vain = b.group.recv(Filter::any().source(0).tag(8), b.region(8), ..);
    finish(a.group.send_bytes(Destination::rank(1), "last words")).unwrap();
    drop(a);

    let error = finish(in_vain).unwrap_err().error;
    assert!(error.to_string().starts_with("rank 0: ") && error.peer().is_some(), "{error}");
    assert_eq!(b.take(Filter::any().source(0)).0, b"last words");
    assert!(finish(b.group.send_bytes(Destination::rank(0), "too late")).is_err());
    finish(c.group.send_bytes(Destination::rank(1).tag(9), "still on")).unwrap();
    assert_eq!(finish(wildcard).unwrap().1.source, 2);
}

/// Tells when the runtime has let go of a buffer.
struct Watched(Vec<u8>, Arc<AtomicBool>);

impl AsRef<[u8]> for Watched {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.store(true, Ordering::SeqCst);
    }
}

#[test]
fn a_dropped_or_forgotten_request_carries_on() {
    let ([a, b], freed) = (ranks(), Arc::new(AtomicBool::new(false)));
    std::mem::forget(b.group.recv(Filter::any(), b.region(LARGE), ..));
    finish(a.group.send_bytes(Destination::rank(1), message(1, LARGE))).unwrap();

    let watched = multirail::Bytes::from_owner(Watched(message(2, LARGE), freed.clone()));
    drop(a.group.send_bytes(Destination::rank(1), watched));
    eventually(|| b.group.probe(Filter::any()).unwrap());
    assert!(!freed.load(Ordering::SeqCst));
    assert!(b.take(Filter::any()).0 == message(2, LARGE));
    eventually(|| freed.load(Ordering::SeqCst).then_some(()));
}

#[test]
fn closing_a_group_fails_its_requests_and_frees_its_streams() {
    let [Rank { group, runtime }, b] = ranks();
    let device = &runtime.devices()[0];
    let receive = group.recv(Filter::any(), device.register(vec![0; 8]).unwrap(), ..);
    let sends = [0, 1].map(|rank| group.send_bytes(Destination::rank(rank).tag(-1), message(1, LARGE)));
    eventually(|| b.group.probe(Filter::any().tag(-1)).unwrap());
    assert_eq!(device.stats().unwrap().streams, 1);

    finish(group.close()).unwrap();
    assert_eq!(finish(receive).unwrap_err().error.kind(), ErrorKind::Closed);
    assert!(sends.into_iter().all(|send| finish(send).unwrap_err().error.kind() == ErrorKind::Closed));
    eventually(|| (device.stats().unwrap().streams + b.device().stats().unwrap().streams == 0).then_some(()));
}

#[test]
fn mistakes_are_refused_with_their_cause() {
    let [a, b] = ranks();
    let member = || a.device().member().unwrap();
    let (twice, to) = (member(), Destination::rank(0));
    let table = vec![twice.handle(); 2];
    finish(b.group.send_bytes(Destination::rank(1), "own")).unwrap();
    let foreign = b.group.claim(Filter::any()).unwrap().unwrap();
    for (error, cause) in [
        (member().join(table.clone()).unwrap_err(), "lacks this member's handle"),
        (twice.join(table).unwrap_err(), "same handle twice"),
        (finish(a.group.send_bytes(Destination::rank(2), "")).unwrap_err().error, "no rank 2"),
        (a.group.probe(Filter::any().source(7)).unwrap_err(), "no rank 7"),
        (finish(a.group.send(to, a.region(8), 4..9)).unwrap_err().error, "4..9"),
        (finish(a.group.recv(Filter::any(), b.region(8), ..)).unwrap_err().error, "another device"),
        (finish(a.group.recv_claimed(foreign, a.region(8), ..)).unwrap_err().error, "another group"),
    ] {
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause), "{error}");
    }
}
