//! Closing an endpoint is a fence.

use super::*;

/// Far more in all than the kernel buffers, so most of it is still in flight.
const PARTS: u32 = 16;
const PART_LEN: usize = 2 << 20;

#[derive(Clone, Copy, Debug)]
enum Flow {
    Notices,
    Writes,
    Tagged,
}

fn flows() -> impl Iterator<Item = (Kind, Flow)> {
    let flows = and_hardware(&NETWORKED).flat_map(|kind| {
        let able = [(Flow::Notices, kind.has_notices()), (Flow::Writes, true), (Flow::Tagged, kind.has_tags())];
        able.into_iter().filter(|&(_, able)| able).map(move |(flow, _)| (kind, flow))
    });
    flows.inspect(|(_, flow)| println!("{flow:?}"))
}

/// Starts a large transfer, and returns its source and target once a part of it has arrived.
fn start(pair: &mut Pair, flow: Flow) -> (Arc<Lease>, Arc<Lease>) {
    let (to, len) = (pair.inbound(), PARTS as usize * PART_LEN);
    let (source, target) = (pair.a.region(1, vec![1; len]), pair.b.region(1, vec![0; len]));
    for id in 0..PARTS {
        let (offset, tag) = (id as usize * PART_LEN, id.into());
        let (part, key) = (source.slice(offset, PART_LEN).unwrap(), pair.b.key(&target, offset));
        let operation = match flow {
            Flow::Notices => Operation::Write { to, source: part, pieces: None, target: key, notice: Some(tag) },
            Flow::Writes => Operation::Write { to, source: part, pieces: None, target: key, notice: None },
            Flow::Tagged => {
                let receive = Operation::Receive { target: target.slice(offset, PART_LEN).unwrap(), tag };
                assert!(taken(pair.b.fabric.post(OpId(id), &receive)));
                Operation::Send { to, source: part, tag }
            }
        };
        pair.post(id, operation);
    }
    pair.until(|_| contents(&target)[0] == 1);
    (source, target)
}

#[track_caller]
fn assert_each_reported_once_and_some_failed(seen: &Seen) {
    let mut ids: Vec<_> = seen.completed.iter().map(|&(id, _)| id).collect();
    ids.sort_unstable();
    assert_eq!(ids, Vec::from_iter(0..PARTS));
    assert!(seen.completed.iter().any(|(_, outcome)| outcome.is_err()));
}

#[track_caller]
pub(super) fn assert_writes_work(pair: &mut Pair) {
    let (to, source, target) = (pair.inbound(), pair.a.region(9, noise(999)), pair.b.region(9, vec![0; 999]));
    let key = pair.b.key(&target, 0);
    pair.finish(Operation::Write { to, source: whole(&source), pieces: None, target: key, notice: None }).unwrap();
    assert_eq!(contents(&target), contents(&source));
    pair.a.fabric.deregister(RegionId(9));
    pair.b.fabric.deregister(RegionId(9));
    pair.a.fabric.forget(to);
}

#[test]
fn nothing_lands_once_the_inbound_endpoint_is_closed() {
    for (kind, flow) in flows() {
        let mut pair = Pair::open(kind);
        let control = pair.control();
        let (_source, target) = start(&mut pair, flow);
        pair.b.close(Endpoint::Inbound);
        assert_eq!((pair.b.fabric.inbound_address(), Arc::strong_count(&target)), (Address::NONE, 1));
        if let Flow::Tagged = flow {
            assert_each_reported_once_and_some_failed(&pair.b.seen);
        }
        let fenced = contents(&target);
        assert!(fenced.contains(&0));

        pair.b.seen = Seen::default();
        pair.b.reopen(Endpoint::Inbound).unwrap();
        pair.deliver(Route::Control, control);
        pair.run(200);
        pair.a.close(Endpoint::Outbound);
        assert_each_reported_once_and_some_failed(&pair.a.seen);
        pair.a.reopen(Endpoint::Outbound).unwrap();
        assert_writes_work(&mut pair);
        let seen = &pair.b.seen;
        assert!(seen.landed.is_empty() && seen.completed.is_empty() && seen.faults.is_empty());
        assert!(contents(&target) == fenced);
    }
}

#[test]
fn nothing_is_read_once_the_outbound_endpoint_is_closed() {
    for (kind, flow) in flows() {
        let mut pair = Pair::open(kind);
        let (source, target) = start(&mut pair, flow);
        pair.a.close(Endpoint::Outbound);
        assert_each_reported_once_and_some_failed(&pair.a.seen);
        assert_eq!(Arc::strong_count(&source), 1);

        whole(&source).fill_from(&vec![2; source.len()]);
        pair.run(200);
        assert_eq!(pair.a.seen.completed.len(), PARTS as usize);
        pair.a.reopen(Endpoint::Outbound).unwrap();
        assert_writes_work(&mut pair);
        let arrived = contents(&target);
        assert!(!arrived.contains(&2));
        let received = pair.b.seen.completed.iter().filter(|(_, outcome)| outcome.is_ok()).map(|&(id, _)| id.into());
        for id in pair.b.seen.landed.iter().copied().chain(received) {
            assert!(!arrived[id as usize * PART_LEN..][..PART_LEN].contains(&0));
        }
    }
}

#[test]
fn idle_receives_fail_on_close_and_a_closed_endpoint_takes_no_more() {
    for kind in and_hardware(&ALL).filter(|kind| kind.has_tags()) {
        let mut side = Side::open(kind);
        let target = side.region(1, vec![0; 8]);
        let receive = |id: u32| Operation::Receive { target: whole(&target), tag: id.into() };
        (0..PARTS).for_each(|id| assert!(taken(side.fabric.post(OpId(id), &receive(id)))));
        side.close(Endpoint::Outbound);
        assert!(side.seen.completed.is_empty());
        side.close(Endpoint::Inbound);
        side.close(Endpoint::Inbound);
        assert_each_reported_once_and_some_failed(&side.seen);
        assert!(matches!(side.fabric.post(OpId(0), &receive(0)), Err(Refusal::Failed(_))));
        assert!(side.seen.faults.is_empty(), "{kind:?}: {:?}", side.seen.faults);
    }
}

#[test]
fn a_fence_does_not_register_again_what_was_only_kept_for_reuse() {
    let mut side = Side::open(Kind::Native);
    let [kept, used] = [1, 2].map(|id| side.region(id, vec![0; 64]));
    kept.memory().remove_user();
    side.close(Endpoint::Inbound);
    side.reopen(Endpoint::Inbound).unwrap();
    let state = |lease: &Arc<Lease>| (side.fabric.key(lease.memory().id()).is_some(), lease.memory().add_user());
    assert_eq!([state(&kept), state(&used)], [(false, false), (true, true)]);
}

#[test]
fn a_new_inbound_endpoint_has_new_keys_for_old_and_new_regions() {
    for kind in and_hardware(&[Kind::Native, Kind::Virtual, Kind::Rxm]).filter(|&kind| kind != Kind::EfaDirect) {
        let mut pair = Pair::open(kind);
        let (source, old) = (pair.a.region(1, vec![1; 64]), pair.b.region(1, vec![0; 64]));
        let stale = pair.b.key(&old, 0);
        pair.b.close(Endpoint::Inbound);
        let new = pair.b.region(2, vec![0; 64]);
        assert_eq!([1, 2].map(|id| pair.b.fabric.key(RegionId(id))), [None, None]);
        pair.b.reopen(Endpoint::Inbound).unwrap();

        let to = pair.inbound();
        for target in [&old, &new] {
            let key = pair.b.key(target, 0);
            pair.finish(Operation::Write { to, source: whole(&source), pieces: None, target: key, notice: None })
                .unwrap();
            assert_eq!(contents(target), [1; 64]);
        }
        whole(&source).fill_from(&[2; 64]);
        pair.finish(Operation::Write { to, source: whole(&source), pieces: None, target: stale, notice: None })
            .unwrap_err();
        assert_eq!(contents(&old), [1; 64]);
    }
}

/// Closes each end at every step of setting up a connection.
pub(super) fn interrupt_connections(pair: &mut Pair) {
    let (source, target) = (pair.a.region(1, vec![1; 64]), pair.b.region(1, vec![0; 64]));
    for (steps, inbound) in (0..7).flat_map(|steps| [(steps, true), (steps, false)]) {
        let to = pair.inbound();
        let write =
            Operation::Write { to, source: whole(&source), pieces: None, target: pair.b.key(&target, 0), notice: None };
        taken(pair.a.fabric.post(OpId(1), &write));
        for step in 0..steps {
            if step % 2 == 0 { pair.b.poll() } else { pair.a.poll() }
        }
        let (side, endpoint) =
            if inbound { (&mut pair.b, Endpoint::Inbound) } else { (&mut pair.a, Endpoint::Outbound) };
        side.replace(endpoint);
        pair.run(10);
        pair.a.fabric.forget(to);
        assert_writes_work(pair);
        pair.a.replace(Endpoint::Outbound);
    }
    pair.a.fabric.deregister(RegionId(1));
    pair.b.fabric.deregister(RegionId(1));
}

#[test]
fn closing_in_the_middle_of_connecting_harms_nothing() {
    for kind in and_hardware(&TCP) {
        interrupt_connections(&mut Pair::open(kind));
    }
}

#[test]
fn dropping_a_busy_fabric_lets_its_memory_go() {
    for (kind, flow) in flows() {
        let mut pair = Pair::open(kind);
        let (source, target) = start(&mut pair, flow);
        drop(pair);
        for lease in [source, target] {
            assert_eq!((Arc::strong_count(&lease), Arc::strong_count(lease.memory())), (1, 1));
        }
    }
}
