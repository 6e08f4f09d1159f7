use std::thread;

use multirail::{Device, ErrorKind, Page, Pool, Rights};

use super::lifetime::watched;
use super::{MIB, Pair, finish, pattern, runtime, wait_for};

const PAGE: usize = 4096;

fn pool(device: &Device, seed: u64, len: usize) -> Pool {
    device.pool(pattern(seed, len)).unwrap()
}

/// Every `step`th page from `first` on, each to its mirror image in a pool of `len` bytes.
fn mirrored(first: usize, step: usize, len: usize) -> Vec<Page> {
    (first * PAGE..len).step_by(step * PAGE).map(|at| Page::new(at, len - PAGE - at, PAGE)).collect()
}

#[test]
fn one_pool_is_source_and_target_of_many_threads_requests_at_once() {
    const THREADS: usize = 4;
    const LEN: usize = 4 * MIB;
    for pair in Pair::of_each_kind() {
        let (ours, theirs) = (pool(&pair.devices[0], 1, LEN), pool(&pair.devices[1], 2, LEN));
        let grant = theirs.grant(Rights::ReadWrite).unwrap();
        let remote = pair.devices[0].remote(&grant.token()).unwrap();
        thread::scope(|scope| {
            for number in 0..THREADS {
                let (remote, ours, pages) = (&remote, ours.clone(), mirrored(number, THREADS, LEN));
                scope.spawn(move || match number % 2 {
                    0 => finish(remote.write_from(&ours, &pages, Some(&[number as u8]))).unwrap(),
                    _ => finish(remote.read_into(&ours, &pages, Some(&[number as u8]))).unwrap(),
                });
            }
            let before = [pattern(1, LEN), pattern(2, LEN)];
            for _ in 0..THREADS {
                let notice = finish(grant.notice()).unwrap();
                assert_eq!(notice.sender, pair.devices[0].peer_name().unwrap());
                for page in mirrored(notice.bytes[0].into(), THREADS, LEN) {
                    let [local, remote] = [page.local(), page.remote()].map(|at| at..at + page.size());
                    let expected =
                        if notice.bytes[0] % 2 == 0 { &before[0][local] } else { &before[1][remote.clone()] };
                    assert!(*theirs.view_mut(remote).unwrap() == *expected);
                }
            }
        });
        let mirror: Vec<u8> = theirs.view(0..LEN).unwrap().rchunks(PAGE).flatten().copied().collect();
        assert!(*ours.view(0..LEN).unwrap() == mirror && grant.token().owner() == pair.devices[1].peer_name().unwrap());
    }
}

#[test]
fn bytes_that_are_being_written_have_one_holder_at_either_end() {
    let pair = Pair::new(&[]);
    let (ours, theirs) = (pool(&pair.devices[0], 1, 4 * PAGE), pool(&pair.devices[1], 2, 4 * PAGE));
    let grant = theirs.grant(Rights::ReadWrite).unwrap();
    let remote = pair.devices[0].remote(&grant.token()).unwrap();
    for pages in [&[Page::new(0, 0, 10)][..], &[Page::new(0, 0, PAGE), Page::new(PAGE, 2 * PAGE, PAGE)]] {
        let write = || finish(remote.write_from(&ours, pages, None)).map_err(|error| error.kind());
        let read = || finish(remote.read_into(&ours, pages, None)).map_err(|error| error.kind());
        let before = [&ours, &theirs].map(|pool| pool.view(0..4 * PAGE).unwrap().to_vec());
        for pool in [&ours, &theirs] {
            let _changing = pool.view_mut(9..10).unwrap();
            assert_eq!(
                (write(), read(), pool.view(0..10).unwrap_err().kind()),
                (Err(ErrorKind::Busy), Err(ErrorKind::Busy), ErrorKind::Busy)
            );
        }
        let views = [&ours, &theirs].map(|pool| pool.view(0..4 * PAGE).unwrap());
        assert_eq!((write(), read()), (Err(ErrorKind::Busy), Err(ErrorKind::Busy)));
        assert!(*views[0] == before[0] && *views[1] == before[1]);
        let [source, target] = views;
        drop(target);
        assert_eq!(write(), Ok(()), "{source:?} only reads, as the write does");
    }
    assert_eq!(ours.view(PAGE..5 * PAGE).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(finish(remote.write_from(&theirs, &[], None)).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_dropped_request_gives_its_pages_back_and_only_the_last_holder_frees_the_pool() {
    const LEN: usize = 8 * MIB;
    for pair in Pair::of_each_kind() {
        let (region, freed) = watched(&pair.devices[0], pattern(1, LEN));
        let (ours, grant) = (region.into_pool(), pool(&pair.devices[1], 2, LEN).grant(Rights::ReadWrite).unwrap());
        let (remote, pages) = (pair.devices[0].remote(&grant.token()).unwrap(), mirrored(0, 1, LEN));
        for round in 0..6 {
            let mut request = if round % 2 == 0 {
                remote.write_from(&ours, &pages, None)
            } else {
                remote.read_into(&ours, &pages, None)
            };
            _ = request.wait_timeout(std::time::Duration::from_micros(round * round * 100));
            drop(request);
            finish(ours.released(0..LEN));
            ours.view_mut(0..LEN).unwrap().fill(round as u8);
            finish(remote.write_from(&ours, &pages, None)).unwrap();
            finish(remote.read_into(&ours, &pages, None)).unwrap();
            assert!(ours.view(0..LEN).unwrap().iter().all(|&byte| byte == round as u8));
        }
        let view = ours.view(0..1).unwrap();
        drop(ours);
        assert!(freed().is_none() && view[0] == 5);
        drop(view);
        wait_for("the pool to be freed", freed);
    }
}

#[test]
fn notices_of_any_length_up_to_the_limit_arrive_in_order() {
    let pair = Pair::new(&[]);
    let grant = pool(&pair.devices[1], 1, 0).grant(Rights::Read).unwrap();
    let remote = pair.devices[0].remote(&grant.token()).unwrap();
    let notices = Vec::from_iter((0..200).map(|number| pattern(number, [0, 1, 9000, 64 << 10][number as usize % 4])));
    let requests = Vec::from_iter(notices.iter().map(|notice| remote.notify(notice)));
    assert!(notices.iter().all(|notice| finish(grant.notice()).unwrap().bytes == *notice));
    requests.into_iter().for_each(|request| finish(request).unwrap());
    assert_eq!(finish(remote.notify(&[0; (64 << 10) + 1])).unwrap_err().kind(), ErrorKind::Limit);
    finish(grant.revoke());
    assert_eq!(finish(remote.notify(b"late")).unwrap_err().kind(), ErrorKind::Denied);
}

#[test]
fn host_memory_is_refused_as_a_gpu_pool() {
    let (runtime, mut bytes) = (runtime(&[]), vec![0; 8]);
    // SAFETY: the owner holds the bytes.
    let error = unsafe { runtime.devices()[0].gpu_pool(bytes.as_mut_ptr(), 8, bytes) }.unwrap_err();
    assert!(
        error.to_string().contains("no accelerator was found") || error.to_string().contains("on no GPU"),
        "{error}"
    );
}
