//! Registrations, writes and tagged messages.

use super::*;

const SIZES: [usize; 4] = [1, 4097, 70_000, 3 << 20];

#[test]
fn a_write_without_a_notice_is_in_place_when_it_completes() {
    for kind in and_hardware(&ALL) {
        let mut pair = Pair::open(kind);
        let to = pair.inbound();
        for (id, len) in (0..).zip(SIZES) {
            let (source, target) = (pair.a.region(id, noise(len + 3)), pair.b.region(id, vec![0; len + 10]));
            let (part, key) = (source.slice(3, len).unwrap(), pair.b.key(&target, 5));
            pair.finish(Operation::Write { to, source: part, pieces: None, target: key, notice: None }).unwrap();
            assert!(contents(&target) == [&[0; 5], &contents(&source)[3..], &[0; 5]].concat());
            assert_eq!(Arc::strong_count(&source), 1);
        }
        assert!(pair.b.seen.landed.is_empty());
    }
}

#[test]
fn a_notice_arrives_whole_and_after_its_bytes() {
    for kind in and_hardware(&ALL) {
        let mut pair = Pair::open(kind);
        assert_eq!(pair.a.fabric.abilities().write_notice, kind.has_notices());
        let to = pair.inbound();
        for (id, len) in (0..).zip(SIZES) {
            let (source, target) = (pair.a.region(id, noise(len)), pair.b.region(id, vec![0; len]));
            let notice = (u64::MAX >> if pair.a.fabric.abilities().wide_notice { 0 } else { 32 }) - id;
            let write = Operation::Write {
                to,
                source: whole(&source),
                pieces: None,
                target: pair.b.key(&target, 0),
                notice: Some(notice),
            };
            if !kind.has_notices() {
                assert!(matches!(pair.a.fabric.post(OpId(0), &write), Err(Refusal::Failed(_))));
                continue;
            }
            pair.post(id as u32, write);
            pair.until(|pair| pair.b.seen.landed.last() == Some(&notice));
            assert!(contents(&target) == contents(&source));
            pair.until(|pair| matches!(pair.a.seen.completed.last(), Some(&(done, Ok(()))) if done == id as u32));
        }
    }
}

#[test]
fn tagged_messages_find_their_receives_by_all_48_bits() {
    for kind in and_hardware(&ALL).filter(|kind| kind.has_tags()) {
        let mut pair = Pair::open(kind);
        let (to, mut buffers) = (pair.inbound(), Vec::new());
        for (id, len) in (0..4).zip(SIZES) {
            let (source, target) = (pair.a.region(id, noise(len)), pair.b.region(id, vec![0; len]));
            let receive = Operation::Receive { target: whole(&target), tag: id << 46 | 1 };
            assert!(taken(pair.b.fabric.post(OpId(id as u32), &receive)));
            buffers.push((id, source, target));
        }
        for (id, source, target) in buffers.iter().rev() {
            pair.finish(Operation::Send { to, source: whole(source), tag: id << 46 | 1 }).unwrap();
            pair.until(|pair| matches!(pair.b.seen.completed.last(), Some(&(done, Ok(()))) if done == *id as u32));
            assert!(contents(target) == contents(source));
        }
    }
}

#[test]
fn a_receive_that_is_not_filled_exactly_fails() {
    for (kind, sent) in and_hardware(&TCP).filter(|kind| kind.has_tags()).flat_map(|kind| [(kind, 63), (kind, 65)]) {
        let mut pair = Pair::open(kind);
        let (to, source, target) = (pair.inbound(), pair.a.region(1, noise(sent)), pair.b.region(1, vec![0; 65]));
        assert!(taken(
            pair.b.fabric.post(OpId(7), &Operation::Receive { target: target.slice(0, 64).unwrap(), tag: 1 })
        ));
        pair.post(0, Operation::Send { to, source: whole(&source), tag: 1 });
        pair.until(|pair| !pair.b.seen.completed.is_empty());
        assert!(matches!(pair.b.seen.completed[..], [(7, Err(_))]));
        assert_eq!(contents(&target)[64], 0);
    }
}

#[test]
fn deregistering_lets_the_memory_go_and_voids_its_key() {
    for kind in and_hardware(&NETWORKED) {
        let mut pair = Pair::open(kind);
        let (to, source, target) = (pair.inbound(), pair.a.region(1, vec![1; 64]), pair.b.region(1, vec![0; 64]));
        let key = pair.b.key(&target, 0);
        assert_eq!(Arc::strong_count(target.memory()), 2);
        for _ in 0..2 {
            pair.b.fabric.deregister(RegionId(1));
        }
        assert_eq!((Arc::strong_count(target.memory()), pair.b.fabric.key(RegionId(1))), (1, None));
        pair.finish(Operation::Write { to, source: whole(&source), pieces: None, target: key, notice: None })
            .unwrap_err();
        assert_eq!(contents(&target), [0; 64]);
    }
}

#[test]
fn two_fabrics_do_not_share_keys() {
    let mut pair = Pair::open(Kind::Native);
    let (first, second) = (pair.a.region(1, vec![0]), pair.b.region(1, vec![0]));
    assert_ne!(pair.a.key(&first, 0), pair.b.key(&second, 0));
}

#[test]
fn an_operation_that_breaks_the_rules_is_refused() {
    let mut side = Side::open(Kind::Virtual);
    let (known, unknown) = (side.region(1, vec![0; 8]), Lease::owned(RegionId(2), vec![0; 8]));
    for operation in [
        Operation::Receive { target: whole(&known), tag: 1 << 48 },
        Operation::Receive { target: Slice::default(), tag: 1 },
        Operation::Receive { target: whole(&unknown), tag: 1 },
        Operation::Send { to: Destination(0), source: whole(&known), tag: 1 },
    ] {
        assert!(matches!(side.fabric.post(OpId(0), &operation), Err(Refusal::Failed(_))), "{operation:?}");
    }
    assert_eq!(Arc::strong_count(&known), 1);
}
