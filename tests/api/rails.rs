//! Rails that are cut under traffic.

use std::io::Write;
use std::sync::{Barrier, Mutex, mpsc};
use std::thread::{self, Scope};

use multirail::{Destination, Filter, Page, Rights, Runtime};

use super::bed::{Bed, OwnedBed};
use super::namespace::spawn_in;
use super::{MIB, finish, pattern, patterned, wait_for};

const PAGE: usize = 64 * 1024;
const LEN: usize = 48 * MIB;

fn bed(rails: usize, purpose: &str) -> Option<OwnedBed> {
    let Some(obstacle) = Bed::obstacle() else { return Some(Bed::up(rails).unwrap()) };
    // The test harness would swallow an `eprintln!`.
    _ = writeln!(std::io::stderr(), "*** SKIPPED: {purpose}: {obstacle} ***");
    None
}

/// Gives `work` a thread on side 0 or 1, and a runtime with all that side's rails.
fn spawn_on_side<'scope>(
    scope: &'scope Scope<'scope, '_>,
    bed: &'scope Bed,
    side: usize,
    work: impl FnOnce(Runtime) + Send + 'scope,
) {
    let work = move || {
        let runtime = super::runtime(&[("transport.interfaces", &bed.interfaces(side, 0..bed.rails()))]);
        assert_eq!(runtime.devices()[0].info().rails.len(), bed.rails());
        work(runtime)
    };
    match bed.rdma() {
        Some(_) => scope.spawn(work),
        None => spawn_in(scope, &bed.namespace(side), work),
    };
}

#[test]
fn one_sided_batches_lose_nothing_when_a_rail_is_cut_under_them() {
    let Some(bed) = &bed(3, "rail loss under one-sided batches") else { return };
    let (tokens, token) = mpsc::channel();
    let pages: Vec<_> = (0..LEN).step_by(PAGE).map(|at| Page::new(at, at, PAGE)).collect();
    thread::scope(|scope| {
        spawn_on_side(scope, bed, 1, move |runtime| {
            let grant = runtime.devices()[0].register(vec![0; LEN]).unwrap().grant(Rights::ReadWrite).unwrap();
            tokens.send(grant.token()).unwrap();
            assert_eq!([finish(grant.notice()).unwrap(), finish(grant.notice()).unwrap()], [1, 2]);
            assert!(*finish(grant.revoke()) == pattern(1, LEN));
        });
        spawn_on_side(scope, bed, 0, move |runtime| {
            let device = &runtime.devices()[0];
            let (remote, rail) =
                (device.remote(&token.recv().unwrap()).unwrap(), |at: usize| device.stats().unwrap().rails[at].clone());

            // A bed's rails may be so fast that a batch is over before the cut. So batches follow each other until the
            // cut has been noticed.
            let write = remote.write(patterned(device, 1, LEN), &pages, Some(1));
            wait_for("data on rail0", || (rail(0).bytes_sent > 0).then_some(()));
            bed.apply("cut", 0);
            let mut region = finish(write).unwrap();
            while rail(0).paths_down == 0 {
                region = finish(remote.write(region, &pages, None)).unwrap();
            }

            let start_read = || remote.read(device.register(vec![0; LEN]).unwrap(), &pages);
            let read = start_read();
            bed.apply("cut", 1);
            assert!(*finish(read).unwrap() == pattern(1, LEN));
            while rail(1).fences == 0 {
                assert!(*finish(start_read()).unwrap() == pattern(1, LEN));
            }
            // The target may have left the rail before this side has noticed, and a path is watched only while requests
            // are open. So these have no pause between them.
            region.fill(0);
            region = finish(remote.read(region, &pages)).unwrap();
            while rail(1).paths_down == 0 {
                region = finish(remote.read(region, &pages)).unwrap();
            }
            assert!(*region == pattern(1, LEN));

            assert_eq!([0, 1, 2].map(|at| (rail(at).paths_up, rail(at).paths_down)), [(0, 1), (0, 1), (1, 0)]);
            assert!(device.stats().unwrap().stripes_voided > 0 && rail(1).fences > 0);
            finish(remote.write_inline(&[], 0, Some(2))).unwrap();
        });
    });
}

/// Each rail is cut in turn, so one cut hits the rail of the small messages, and the second is survived only if the
/// first rail has come back.
#[test]
fn tagged_messages_keep_their_order_and_bytes_when_a_rail_is_cut() {
    const SIZES: [usize; 6] = [2 * MIB, 0, 8, MIB + 1, 9000, 1];
    let Some(bed) = &bed(2, "rail loss under tagged messages") else { return };
    let (handles, both) = (Mutex::new([None, None]), Barrier::new(2));
    let rank = &|side: usize, runtime: Runtime| {
        let device = &runtime.devices()[0];
        let member = device.member().unwrap();
        handles.lock().unwrap()[side] = Some(member.handle());
        both.wait();
        let table = handles.lock().unwrap().clone().map(Option::unwrap);
        let group = member.join(Vec::from(table)).unwrap();
        let other = Destination::rank(1 - side as u32);

        // Both ways at once. Then rank 0 says whether there is more to come.
        let mut seed = 0;
        let mut swap = |more: bool| {
            let sends = SIZES.map(|len| group.send_bytes(other, pattern(seed + side as u64, len)));
            for len in SIZES {
                let (region, status) = finish(group.recv(Filter::any(), patterned(device, 0, len + 1), ..)).unwrap();
                assert!(region[..status.len] == pattern(seed + 1 - side as u64, len));
            }
            sends.into_iter().for_each(|send| _ = finish(send).unwrap());
            seed += 2;
            if side == 0 {
                finish(group.send_bytes(other, vec![more.into()])).unwrap();
                return more;
            }
            finish(group.recv(Filter::any(), patterned(device, 0, 1), ..)).unwrap().0[0] == 1
        };
        if side == 1 {
            while swap(false) {}
        } else {
            for (verb, rail, paths_up) in [("cut", 0, 0), ("mend", 0, 1), ("cut", 1, 0)] {
                swap(true);
                bed.apply(verb, rail);
                wait_for(verb, || {
                    (swap(true) && device.stats().unwrap().rails[rail].paths_up == paths_up).then_some(())
                });
            }
            swap(false);
        }
        both.wait();
    };
    thread::scope(|scope| {
        for side in [0, 1] {
            spawn_on_side(scope, bed, side, move |runtime| rank(side, runtime));
        }
    });
}
