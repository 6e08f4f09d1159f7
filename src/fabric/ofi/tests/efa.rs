//! What efa's endpoints cannot share, and what it remembers of a peer, from release to release.

use super::super::destinations::IDLE_MAX;
use super::super::domains::RESERVE;
use super::*;
use crate::memory::Kind as Place;

/// The rules change in 2.2, 2.3 and 2.6. efa-direct came in 2.1.
fn in_each_release(test: impl Fn(Kind)) {
    let releases = ["release-1.17", "release-1.22", "release-2.1", "release-2.2", "release-2.5", "release-2.6"];
    rerun::in_releases(&releases, |release| {
        test(Kind::Efa);
        if !release.starts_with("release-1") {
            test(Kind::EfaDirect);
        }
    });
}

fn addresses() -> usize {
    provider::count(c"addresses") as usize
}

#[test]
fn every_endpoint_works_and_can_be_replaced() {
    in_each_release(|kind| {
        let mut pair = Pair::open(kind);
        let control = pair.control();
        for _ in 0..3 {
            pair.a.replace(Endpoint::Spare);
            pair.deliver(Route::Control, control);
            pair.deliver(Route::Spare, control);
            closing::assert_writes_work(&mut pair);
            DATA.into_iter().for_each(|endpoint| pair.a.replace(endpoint));
            closing::assert_writes_work(&mut pair);
            DATA.into_iter().for_each(|endpoint| pair.b.replace(endpoint));
        }
    });
}

#[test]
fn a_writer_is_still_known_after_a_fence() {
    in_each_release(|kind| {
        let mut pair = Pair::open(kind);
        let (_, source, target) = (pair.inbound(), pair.a.region(1, vec![1; 64]), pair.b.region(1, vec![0; 64]));
        pair.b.replace(Endpoint::Inbound);
        let to = pair.a.fabric.resolve(&pair.b.fabric.inbound_address()).unwrap();
        let write =
            Operation::Write { to, source: whole(&source), pieces: None, target: pair.b.key(&target, 0), notice: None };
        pair.finish(write).unwrap();
        assert_eq!(contents(&target), [1; 64]);
    });
}

#[test]
fn a_peer_that_was_forgotten_takes_packets_and_tagged_sends_again() {
    in_each_release(|kind| {
        let mut pair = Pair::open(kind);
        let (source, target) = (pair.a.region(1, vec![1; 64]), pair.b.region(1, vec![0; 64]));
        for tag in 0..3 {
            let (control, to) = (pair.control(), pair.inbound());
            pair.deliver(Route::Control, control);
            if kind.has_tags() {
                assert!(taken(pair.b.fabric.post(OpId(0), &Operation::Receive { target: whole(&target), tag })));
                pair.finish(Operation::Send { to, source: whole(&source), tag }).unwrap();
                pair.until(|pair| pair.b.seen.completed.len() > tag as usize);
            }
            [control, to].into_iter().for_each(|destination| pair.a.fabric.forget(destination));
        }
    });
}

#[test]
fn the_address_that_has_been_idle_longest_goes_at_the_limit() {
    strictly("", || {
        let mut pair = Pair::open(Kind::Efa);
        let own = pair.a.fabric.control_address().as_bytes().to_vec();
        // Nothing is sent to these. They differ from every endpoint's in the last byte of the IP address.
        let stale = |port: u16| Address::new(&[&own[..2], &port.to_be_bytes(), &own[4..7], &[2], &own[8..]].concat());
        for port in 1..=IDLE_MAX as u16 + 100 {
            if port % 1000 == 1 {
                let control = pair.control();
                pair.deliver(Route::Control, control);
                pair.a.fabric.forget(control);
            }
            let destination = pair.a.fabric.resolve(&stale(port).unwrap()).unwrap();
            // The vector takes an address at its first use. This one has no tag or region, and goes no further.
            let unsendable = Operation::Send { to: destination, source: Slice::default(), tag: 0 };
            assert!(matches!(pair.a.fabric.post(OpId(0), &unsendable), Err(Refusal::Failed(_))));
            pair.a.fabric.forget(destination);
        }
        assert_eq!(addresses(), IDLE_MAX);
    });
}

#[test]
fn where_none_can_be_removed_old_addresses_go_with_their_endpoint() {
    strictly("release-2.1", || {
        let mut pair = Pair::open(Kind::Efa);
        for _ in 0..5 {
            closing::assert_writes_work(&mut pair);
            pair.b.replace(Endpoint::Inbound);
        }
        assert_eq!(addresses(), 5);
        pair.a.replace(Endpoint::Outbound);
        eventually(|| addresses() == 0);
    });
}

/// Replaces the writer's endpoint in the middle of a write, and waits for the target to hear of it.
pub(super) fn break_off_a_write(pair: &mut Pair) {
    const LEN: usize = 32 << 20;
    let (to, source, target) = (pair.inbound(), pair.a.region(1, vec![1; LEN]), pair.b.region(1, vec![0; LEN]));
    pair.post(
        0,
        Operation::Write { to, source: whole(&source), pieces: None, target: pair.b.key(&target, 0), notice: None },
    );
    let first = target.slice(0, 1).unwrap();
    pair.until(|_| {
        let mut bytes = Vec::new();
        first.append_to(&mut bytes);
        bytes == [1]
    });
    pair.a.replace(Endpoint::Outbound);
    pair.until(|pair| !pair.b.seen.faults.is_empty());
}

#[test]
fn a_write_that_breaks_off_is_a_fault_at_its_target() {
    in_each_release(|kind| {
        if kind == Kind::Efa {
            let mut pair = Pair::open(kind);
            break_off_a_write(&mut pair);
            assert!(pair.b.seen.faults[0].to_string().contains("the provider's own work"));
            closing::assert_writes_work(&mut pair);
        }
    });
}

#[test]
fn a_failure_that_is_reported_again_does_not_end_the_next_operation() {
    strictly("release-2.1", || {
        let mut pair = Pair::open(Kind::Efa);
        let (to, source, target) = (pair.inbound(), pair.a.region(1, vec![1; 64]), pair.b.region(1, vec![0; 64]));
        let key = pair.b.key(&target, 0);
        let write = |target| Operation::Write { to, source: whole(&source), pieces: None, target, notice: None };
        pair.finish(write(RemoteKey { key: key.key ^ 1 << 20, ..key })).unwrap_err();
        pair.finish(write(key)).unwrap();
        assert_eq!(pair.a.seen.faults.len(), 1);
    });
}

#[test]
fn libfabric_1_opens_no_domain_while_a_kernel_may_be_waiting() {
    strictly("release-1.22", || {
        let mut pair = Pair::of(Kind::Efa, || Kind::Efa.offer().with_accelerator(Place::Cuda(0)));
        rerun::set_words("release-1.22 kernel-runs");
        for _ in 0..2 * RESERVE {
            Endpoint::ALL.into_iter().for_each(|endpoint| pair.a.replace(endpoint));
        }
        closing::assert_writes_work(&mut pair);

        // The domain of a spare endpoint is used again, though a packet was in flight.
        let control = pair.control();
        assert!(taken(pair.a.fabric.send_packet(Route::Spare, control, &[0; 4096])));
        pair.a.replace(Endpoint::Spare);
        pair.run(10);

        // Only a send that is broken off spoils its domain.
        let (to, source) = (pair.inbound(), pair.a.region(1, vec![1; 64]));
        for left in (0..=RESERVE).rev() {
            pair.post(0, Operation::Send { to, source: whole(&source), tag: 1 });
            pair.a.close(Endpoint::Outbound);
            let opened = pair.a.reopen(Endpoint::Outbound);
            assert_eq!(opened.is_err_and(|error| error.to_string().contains("upgrade to libfabric 2")), left == 0);
        }
    });
}
