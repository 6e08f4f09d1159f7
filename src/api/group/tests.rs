//! The calls on raw memory, between two runtimes over loopback.

use std::time::{Duration, Instant};

use super::{Group, RawRequest};
use crate::actors::{Pattern, Status};
use crate::wire::Envelope;
use crate::{Config, ErrorKind, Result, Runtime};

const ENVELOPE: Envelope = Envelope { context: u64::MAX, source: u32::MAX, tag: i32::MAX };
const FROM_0: Pattern = Pattern { context: u64::MAX, source: Some(u32::MAX), tag: None, peer: Some(0) };

fn pair() -> ([Group; 2], [Runtime; 2]) {
    let runtimes = [(); 2].map(|()| {
        let mut config = Config::default();
        config.set("transport.interfaces", "lo").unwrap();
        Runtime::new(config, slog::Logger::root(slog::Discard, slog::o!())).unwrap()
    });
    let members = runtimes.each_ref().map(|runtime| runtime.devices()[0].member().unwrap());
    let (table, mut ranks) = (members.each_ref().map(|member| member.handle()), 0..);
    let groups = members.map(|member| {
        let table = table.clone();
        member.join_lazily(ranks.next().unwrap(), 2, Box::new(move |rank| Ok(table[rank as usize].clone())))
    });
    (groups, runtimes)
}

fn until<T>(groups: &[Group], mut ready: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        groups.iter().for_each(Group::progress);
        match ready() {
            Some(value) => return value,
            None => assert!(start.elapsed() < Duration::from_secs(60), "it never came"),
        }
        std::thread::yield_now();
    }
}

fn wait(groups: &[Group], request: Result<RawRequest>) -> Result<Status> {
    let request = request?;
    until(groups, || request.result())
}

#[test]
fn unregistered_memory_moves_whole_or_truncated_at_every_size() {
    let (groups, _runtimes) = pair();
    let source: Vec<u8> = (0..3 << 20).map(|at| (at % 251) as u8).collect();
    let sizes = [0, 8, 512, 513, 8192, 8193, 3 << 20];
    for (total, room) in sizes.into_iter().flat_map(|total| sizes.map(|room| (total, room))) {
        for (to, synchronous) in [(1, false), (1, true), (0, false), (0, true)] {
            let (mut target, len) = (vec![0xff; room + 1], total.min(room));
            // SAFETY: both buffers are left alone until both requests are over.
            let (send, receive) = unsafe {
                let send = groups[0].send_raw(to, ENVELOPE, source.as_ptr(), total, synchronous);
                (send, groups[to as usize].recv_raw(FROM_0, target.as_mut_ptr(), room))
            };
            assert_eq!(wait(&groups, receive).unwrap(), Status { source: u32::MAX, tag: i32::MAX, len, total });
            assert_eq!(wait(&groups, send).unwrap().len, total);
            assert!(target[..len] == source[..len] && target[len..].iter().all(|&byte| byte == 0xff));
        }
    }
}

#[test]
fn a_claimed_synchronous_send_cannot_be_cancelled_and_completes_when_received() {
    let (groups, _runtimes) = pair();
    let mut target = [0; 4];
    // SAFETY: the source is static, and the target outlives its request.
    let send = unsafe { groups[0].send_raw(1, ENVELOPE, b"word".as_ptr(), 4, true) }.unwrap();
    let (status, claimed) = until(&groups, || groups[1].claim_now(FROM_0).unwrap());
    send.cancel();
    assert_eq!((status.total, groups[1].probe_now(FROM_0).unwrap()), (4, None));
    // SAFETY: as above.
    wait(&groups, unsafe { groups[1].recv_claimed_raw(claimed, target.as_mut_ptr(), 4) }).unwrap();
    assert_eq!((&target, wait(&groups, Ok(send)).unwrap().len), (b"word", 4));
}

#[test]
fn a_null_buffer_is_refused_unless_it_is_empty() {
    let (groups, _runtimes) = pair();
    // SAFETY: no byte is touched.
    let send = |len| wait(&groups, unsafe { groups[0].send_raw(1, ENVELOPE, std::ptr::null(), len, false) });
    assert_eq!(send(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(send(0).unwrap().total, 0);
}
