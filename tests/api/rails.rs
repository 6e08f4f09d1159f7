use std::io::Write;
use std::sync::mpsc;
use std::thread;

use multirail::{Page, Rights, Runtime};

use super::bed::Bed;
use super::namespace::spawn_in;
use super::{MIB, finish, pattern, patterned, wait_for};

const PAGE: usize = 64 * 1024;
const LEN: usize = 48 * MIB;

#[test]
fn one_sided_batches_lose_nothing_when_a_rail_is_cut_under_them() {
    if let Some(obstacle) = Bed::obstacle() {
        return writeln!(std::io::stderr(), "*** SKIPPED: rail loss under one-sided batches: {obstacle} ***").unwrap();
    }
    let (bed, (tokens, token)) = (Bed::up(3).unwrap(), mpsc::channel());
    let runtime = || Runtime::builder().config(Default::default()).set("transport.interfaces", "rail").build().unwrap();
    let pages: Vec<_> = (0..LEN).step_by(PAGE).map(|at| Page::new(at, at, PAGE)).collect();
    let bed = &bed;
    thread::scope(|scope| {
        spawn_in(scope, &bed.namespace(1), move || {
            let runtime = runtime();
            let grant = runtime.devices()[0].register(vec![0; LEN]).unwrap().grant(Rights::ReadWrite).unwrap();
            tokens.send(grant.token()).unwrap();
            assert_eq!([finish(grant.notice()).unwrap(), finish(grant.notice()).unwrap()], [1, 2]);
            assert!(*finish(grant.revoke()) == pattern(1, LEN));
        });
        spawn_in(scope, &bed.namespace(0), move || {
            let runtime = runtime();
            let device = &runtime.devices()[0];
            let (remote, rail) =
                (device.remote(&token.recv().unwrap()).unwrap(), |at: usize| device.stats().unwrap().rails[at].clone());

            let write = remote.write(patterned(device, 1, LEN), &pages, Some(1));
            wait_for("data on rail0", || (rail(0).bytes_sent > 0).then_some(()));
            bed.apply("cut", 0);
            finish(write).unwrap();
            let read = remote.read(device.register(vec![0; LEN]).unwrap(), &pages);
            bed.apply("cut", 1);
            assert!(*finish(read).unwrap() == pattern(1, LEN));

            assert_eq!([0, 1, 2].map(|at| (rail(at).paths_up, rail(at).paths_down)), [(0, 1), (0, 1), (1, 0)]);
            assert!(device.stats().unwrap().stripes_voided > 0 && rail(1).fences > 0);
            finish(remote.write_inline(&[], 0, Some(2))).unwrap();
        });
    });
}
