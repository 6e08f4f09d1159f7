//! The calls on raw memory, between two runtimes over loopback.

use std::time::{Duration, Instant};

use super::{Group, RawRequest};
use crate::actors::{Pattern, Status};
use crate::wire::Envelope;
use crate::{Config, ErrorKind, Result, Runtime};

const ENVELOPE: Envelope = Envelope { context: u64::MAX, source: u32::MAX, tag: i32::MAX };
const FROM_0: Pattern = Pattern { context: u64::MAX, source: Some(u32::MAX), tag: None, peer: Some(0) };

fn pair(shared_memory: bool) -> ([Group; 2], [Runtime; 2]) {
    let runtimes = [(); 2].map(|()| {
        let mut config = Config { shared_memory, ..Config::default() };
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

unsafe fn send(group: &Group, to: u32, start: *const u8, len: usize, synchronous: bool) -> Result<RawRequest> {
    // SAFETY: the caller's promise.
    group.send_lent(to, ENVELOPE, unsafe { group.lend(start.cast_mut(), len) }?, synchronous)
}

fn wait(groups: &[Group], request: Result<RawRequest>) -> Result<Status> {
    let request = request?;
    until(groups, || request.result())
}

#[test]
fn unregistered_memory_moves_whole_or_truncated_at_every_size() {
    [false, true].into_iter().for_each(move_every_size);
}

fn move_every_size(shared_memory: bool) {
    let (groups, _runtimes) = pair(shared_memory);
    let source: Vec<u8> = (0..3 << 20).map(|at| (at % 251) as u8).collect();
    let sizes = [0, 8, 512, 513, 16384, 16385, 3 << 20];
    for (total, room) in sizes.into_iter().flat_map(|total| sizes.map(|room| (total, room))) {
        for (to, synchronous) in [(1, false), (1, true), (0, false), (0, true)] {
            let (mut target, len) = (vec![0xff; room + 1], total.min(room));
            // SAFETY: both buffers are left alone until both requests are over.
            let (send, receive) = unsafe {
                let send = send(&groups[0], to, source.as_ptr(), total, synchronous);
                (
                    send,
                    groups[to as usize].recv_lent(FROM_0, groups[to as usize].lend(target.as_mut_ptr(), room).unwrap()),
                )
            };
            assert_eq!(wait(&groups, receive).unwrap(), Status { source: u32::MAX, tag: i32::MAX, len, total });
            assert_eq!(wait(&groups, send).unwrap().len, total);
            assert!(target[..len] == source[..len] && target[len..].iter().all(|&byte| byte == 0xff));
        }
    }
}

#[test]
fn a_claimed_synchronous_send_cannot_be_cancelled_and_completes_when_received() {
    let (groups, _runtimes) = pair(true);
    let mut target = [0; 4];
    // SAFETY: the source is static, and the target outlives its request.
    let send = unsafe { send(&groups[0], 1, b"word".as_ptr(), 4, true) }.unwrap();
    let (status, claimed) = until(&groups, || groups[1].claim_now(FROM_0).unwrap());
    send.cancel();
    assert_eq!((status.total, groups[1].probe_now(FROM_0).unwrap()), (4, None));
    // SAFETY: as above.
    wait(&groups, unsafe { groups[1].recv_claimed_lent(claimed, groups[1].lend(target.as_mut_ptr(), 4).unwrap()) })
        .unwrap();
    assert_eq!((&target, wait(&groups, Ok(send)).unwrap().len), (b"word", 4));
}

#[test]
fn a_null_buffer_is_refused_unless_it_is_empty() {
    let (groups, _runtimes) = pair(true);
    // SAFETY: no byte is touched.
    let send = |len| wait(&groups, unsafe { send(&groups[0], 1, std::ptr::null(), len, false) });
    assert_eq!(send(1).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(send(0).unwrap().total, 0);
}
