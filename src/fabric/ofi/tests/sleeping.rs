//! The wait descriptor is quiet when there is nothing to do, and only then.

use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;

pub(super) fn readable(side: &Side, within: Duration) -> bool {
    // SAFETY: the descriptor lasts as long as the fabric.
    let fd = unsafe { BorrowedFd::borrow_raw(side.fabric.wait_fd().unwrap()) };
    let within = Timespec::try_from(within).unwrap();
    rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&within))).unwrap() == 1
}

/// Polls until the descriptor is armed, and stays quiet.
#[track_caller]
pub(super) fn fall_asleep(side: &mut Side) {
    eventually(|| {
        side.poll();
        side.fabric.may_sleep() && !readable(side, Duration::from_millis(30))
    });
}

#[test]
fn a_sleeper_is_woken_by_a_connection_a_packet_and_a_write() {
    for kind in TCP {
        let mut pair = Pair::open(kind);
        let (control, inbound) = (pair.control(), pair.inbound());
        let (source, target) = (pair.a.region(1, noise(64)), pair.b.region(1, vec![0; 64]));
        let key = pair.b.key(&target, 0);
        let write =
            |notice| Operation::Write { to: inbound, source: whole(&source), pieces: None, target: key, notice };

        fall_asleep(&mut pair.b);
        assert!(!taken(pair.a.fabric.send_packet(Route::Control, control, b"hello")));
        assert!(readable(&pair.b, PATIENCE));
        pair.deliver(Route::Control, control);

        fall_asleep(&mut pair.b);
        assert!(taken(pair.a.fabric.send_packet(Route::Control, control, b"again")));
        assert!(readable(&pair.b, PATIENCE));
        pair.finish(write(None)).unwrap();

        for notice in [None, pair.a.fabric.abilities().write_notice.then_some(1)] {
            fall_asleep(&mut pair.b);
            assert!(taken(pair.a.fabric.post(OpId(0), &write(notice))));
            assert!(readable(&pair.b, PATIENCE));
        }
        fall_asleep(&mut pair.b);
        fall_asleep(&mut pair.a);
    }
}

#[test]
fn the_descriptor_still_works_after_endpoints_are_replaced() {
    for kind in TCP {
        let mut pair = Pair::open(kind);
        let before = pair.b.fabric.wait_fd();
        pair.b.close(Endpoint::Inbound);
        pair.b.reopen(Endpoint::Inbound).unwrap();
        fall_asleep(&mut pair.b);
        let (to, source) = (pair.inbound(), pair.a.region(1, noise(8)));
        taken(pair.a.fabric.post(OpId(0), &Operation::Send { to, source: whole(&source), tag: 1 }));
        assert!(readable(&pair.b, PATIENCE));
        assert_eq!(pair.b.fabric.wait_fd(), before);
    }
}

#[test]
fn a_completion_that_is_already_queued_forbids_sleep() {
    for kind in TCP {
        let mut pair = Pair::open(kind);
        let (to, source, target) = (pair.inbound(), pair.a.region(1, noise(999)), pair.b.region(1, vec![0; 999]));
        let key = pair.b.key(&target, 0);
        pair.finish(Operation::Write { to, source: whole(&source), pieces: None, target: key, notice: None }).unwrap();
        fall_asleep(&mut pair.a);
        assert!(taken(pair.a.fabric.post(OpId(0), &Operation::Send { to, source: whole(&source), tag: 1 })));
        assert!(!pair.a.fabric.may_sleep());
    }
}

#[test]
fn shm_works_without_a_descriptor() {
    let mut side = Side::open(Kind::Shm);
    assert_eq!((side.fabric.wait_fd(), side.fabric.may_sleep()), (None, true));
}
