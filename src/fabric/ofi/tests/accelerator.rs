//! Accelerator memory, which faults if the CPU touches it.

use std::ffi::c_int;
use std::os::fd::{FromRawFd, OwnedFd};

use super::super::posting::READS_MAX;
use super::*;
use crate::error::ErrorKind;
use crate::memory::{DmaBuf, Kind as Place, Memory};

const GPU: Place = Place::Cuda(3);

/// Regions start this far into their allocation, so that a dmabuf has an offset.
const MARGIN: usize = 8192;

/// Zeroed accelerator memory, which lasts as long as the process.
pub(super) fn allocate(place: Place, id: u64, len: usize, by_dmabuf: bool) -> Arc<Lease> {
    let (iface, device) = match place {
        Place::Cuda(device) => (1, device),
        Place::Rocm(device) => (2, device),
        Place::Neuron(device) => (4, device),
        Place::Host => unreachable!(),
    };
    // SAFETY: those are the functions' types. The descriptor is new, and the memory is never freed.
    unsafe {
        let allocate = provider::function::<extern "C" fn(usize, c_int, c_int) -> *mut u8>(c"strict_gpu_alloc");
        let export = provider::function::<extern "C" fn(*mut u8) -> c_int>(c"strict_gpu_dmabuf");
        let start = allocate(MARGIN + len, iface, device).add(MARGIN);
        let dmabuf = by_dmabuf.then(|| DmaBuf { fd: OwnedFd::from_raw_fd(export(start)), offset: MARGIN as u64 });
        Lease::new(Memory::foreign_on(place, dmabuf, RegionId(id), start, len), start, len, None)
    }
}

/// Runs `look` on the bytes as the accelerator has them.
fn on_accelerator<T>(lease: &Arc<Lease>, look: impl FnOnce(&mut [u8]) -> T) -> T {
    // SAFETY: that is the function's type. The view is as long as the lease, and nothing moves unless polled.
    unsafe {
        let view = provider::function::<extern "C" fn(*mut u8) -> *mut u8>(c"strict_gpu_view");
        look(std::slice::from_raw_parts_mut(view(whole(lease).as_ptr()), lease.len()))
    }
}

fn seen(lease: &Arc<Lease>) -> Vec<u8> {
    on_accelerator(lease, |bytes| bytes.to_vec())
}

/// A pair for `place`, with a source of noise at `a` and a target at `b`.
fn equipped(kind: Kind, needs: Needs, place: Place, len: usize, by_dmabuf: bool) -> (Pair, Arc<Lease>, Arc<Lease>) {
    let mut pair = Pair::of(kind, || kind.offer_for(needs).with_accelerator(place));
    assert!(pair.a.fabric.abilities().accelerator);
    let [source, target] = [&mut pair.a, &mut pair.b].map(|side| {
        let lease = allocate(place, 1, len, by_dmabuf);
        side.fabric.register(lease.memory()).unwrap();
        lease
    });
    on_accelerator(&source, |bytes| bytes.copy_from_slice(&noise(len)));
    (pair, source, target)
}

fn all_of(kind: Kind) -> Needs {
    Needs { write: true, tagged: kind.has_tags() }
}

impl Side {
    #[track_caller]
    fn finish_alone(&mut self, operation: &Operation) {
        self.seen.completed.clear();
        eventually(|| {
            self.poll();
            taken(self.fabric.post(OpId(0), operation))
        });
        eventually(|| {
            self.poll();
            !self.seen.completed.is_empty()
        });
        self.seen.completed.remove(0).1.unwrap();
    }
}

#[test]
fn every_vendors_memory_is_written_by_address_or_dmabuf_before_and_after_a_fence() {
    strictly("", || {
        for (kind, place) in
            HARDWARE.into_iter().flat_map(|kind| [GPU, Place::Rocm(1), Place::Neuron(-1)].map(|it| (kind, it)))
        {
            for by_dmabuf in [false, true] {
                let before = provider::count(c"dmabufs");
                let (mut pair, source, target) = equipped(kind, all_of(kind), place, 70_000, by_dmabuf);
                // The first is small enough for any provider to inject.
                for (offset, len) in [(0, 8), (8, 69_992)] {
                    let (to, key) = (pair.inbound(), pair.b.key(&target, offset));
                    let source = source.slice(offset, len).unwrap();
                    pair.finish(Operation::Write { to, source, pieces: None, target: key, notice: None }).unwrap();
                    pair.a.replace(Endpoint::Outbound);
                    pair.b.replace(Endpoint::Inbound);
                }
                assert!(seen(&target) == seen(&source));
                let used = by_dmabuf && kind.offer().with_accelerator(place).features().dmabuf;
                assert_eq!(provider::count(c"dmabufs") > before, used);
                closing::assert_writes_work(&mut pair);
            }
        }
    });
}

#[test]
fn a_dmabuf_is_registered_again_after_a_fence_where_keys_go_with_the_endpoint() {
    strictly("", || {
        // cxi takes the flag in its newest releases.
        let mut offer = Kind::Cxi.offer();
        offer.query.quirks.dmabuf = true;
        let offer = offer.with_accelerator(GPU);
        let (mut side, lease) = (Side::of(Kind::Cxi, offer.clone()), allocate(GPU, 1, 4096, true));
        side.fabric.register(lease.memory()).unwrap();
        DATA.into_iter().for_each(|endpoint| side.replace(endpoint));
        assert_eq!(provider::count(c"dmabufs"), if offer.features().dmabuf { 4 } else { 0 });
    });
}

#[test]
fn without_rma_for_stripes_it_is_sent_by_tag_and_still_flushed() {
    strictly("posted-writes", || {
        for kind in HARDWARE.into_iter().filter(|kind| kind.has_tags()) {
            let (mut pair, source, target) = equipped(kind, Needs { write: false, tagged: true }, GPU, 5000, false);
            let to = pair.inbound();
            assert!(taken(pair.b.fabric.post(OpId(0), &Operation::Receive { target: whole(&target), tag: 9 })));
            pair.finish(Operation::Send { to, source: whole(&source), tag: 9 }).unwrap();
            pair.until(|pair| matches!(pair.b.seen.completed[..], [(0, Ok(()))]));
            assert!(seen(&target) == [0; 5000]);
            pair.b.finish_alone(&Operation::Flush { target: target.slice(4999, 1).unwrap() });
            assert!(seen(&target) == seen(&source));
        }
    });
}

#[test]
fn a_fill_puts_exactly_its_bytes_in_place() {
    strictly("posted-writes", || {
        for kind in HARDWARE {
            let (mut pair, _, target) = equipped(kind, all_of(kind), GPU, 20_000, false);
            let mut expected = vec![0; target.len()];
            for (offset, len) in [(19_999, 1), (3, pair.b.fabric.abilities().packet_max), (17_001, 77)] {
                let (bytes, part) = (Arc::new(noise(len)), target.slice(offset, len).unwrap());
                expected[offset..][..len].copy_from_slice(&bytes);
                pair.b.finish_alone(&Operation::Fill { bytes, target: part.clone() });
                pair.b.finish_alone(&Operation::Flush { target: part });
                assert!(seen(&target) == expected);
                pair.b.replace(Endpoint::Inbound);
            }
            assert_eq!(Arc::strong_count(&target), 1);
        }
    });
}

#[test]
fn fills_meet_back_pressure_and_a_fence_ends_them() {
    strictly("", || {
        for kind in HARDWARE {
            let (Pair { b: mut side, .. }, _, target) = equipped(kind, all_of(kind), GPU, 2 * READS_MAX, false);
            let fill = |at: usize| Operation::Fill {
                bytes: Arc::new(vec![at as u8 | 1]),
                target: target.slice(at, 1).unwrap(),
            };
            side.finish_alone(&fill(0));
            for fenced in [false, true] {
                on_accelerator(&target, |bytes| bytes.fill(0));
                let posted =
                    (0..target.len()).take_while(|&at| taken(side.fabric.post(OpId(at as u32), &fill(at)))).count();
                assert!((100..=READS_MAX).contains(&posted), "{posted}");
                if fenced {
                    side.replace(Endpoint::Inbound);
                }
                eventually(|| {
                    side.poll();
                    side.seen.completed.len() == posted
                });
                assert!(side.seen.completed.drain(..).all(|(_, outcome)| outcome.is_err() == fenced));
                let expected = (0..target.len()).map(|at| if fenced || at >= posted { 0 } else { at as u8 | 1 });
                assert!(expected.eq(seen(&target)));
            }
            side.finish_alone(&fill(0));
        }
    });
}

#[test]
fn a_read_that_breaks_the_rules_is_refused() {
    strictly("", || {
        let (Pair { b: mut side, .. }, _, target) =
            equipped(Kind::EfaDirect, all_of(Kind::EfaDirect), GPU, 9000, false);
        let (host, unknown) = (side.region(2, vec![0; 8]), allocate(GPU, 3, 8, false));
        let fill = |len, target| Operation::Fill { bytes: Arc::new(vec![1; len]), target };
        let flush = |lease| Operation::Flush { target: whole(lease) };
        let mut refused = |operation| matches!(side.fabric.post(OpId(0), &operation), Err(Refusal::Failed(_)));
        assert!(refused(fill(9000, whole(&target))) && refused(fill(9, target.slice(0, 8).unwrap())));
        assert!(refused(flush(&host)) && refused(flush(&unknown)));
        side.close(Endpoint::Inbound);
        assert!(matches!(side.fabric.post(OpId(0), &flush(&target)), Err(Refusal::Failed(_))));
    });
}

/// Checks that the rail carries host memory, and turns CUDA's down for a reason with `word` in it.
#[track_caller]
fn assert_host_only(kind: Kind, asked: Place, word: &str) {
    let mut pair = Pair::of(kind, || kind.offer().with_accelerator(asked));
    closing::assert_writes_work(&mut pair);
    let memory = Memory::foreign_on(GPU, None, RegionId(1), std::ptr::dangling_mut(), 8);
    let error = pair.a.fabric.register(&memory).unwrap_err();
    assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(word), "{error}");
    assert_eq!(pair.a.fabric.abilities().accelerator, matches!(asked, Place::Rocm(_)));
}

#[test]
fn a_provider_that_would_call_cuda_has_no_gpu_direct_for_cuda_alone() {
    strictly("calls-cuda", || {
        // verbs would call it only for tagged messages, which it is never asked for.
        equipped(Kind::Verbs, all_of(Kind::Verbs), GPU, 4096, false);
        for kind in [Kind::Efa, Kind::EfaDirect, Kind::Cxi] {
            assert_host_only(kind, GPU, "call CUDA");
            assert_host_only(kind, Place::Rocm(0), "library was not found");
            assert_host_only(kind, Place::Host, "library was not found");
        }
    });
}

#[test]
fn a_provider_without_hmem_falls_back_to_host_memory() {
    strictly("no-hmem", || HARDWARE.into_iter().for_each(|kind| assert_host_only(kind, GPU, "FI_HMEM")));
}

#[test]
fn a_software_provider_never_takes_accelerator_memory() {
    [Kind::Native, Kind::Rxm, Kind::Shm].into_iter().for_each(|kind| assert_host_only(kind, GPU, "the CPU"));
}

#[test]
fn libfabric_1_17_has_neither_cuda_nor_dmabuf() {
    strictly("release-1.17", || {
        assert_host_only(Kind::Efa, GPU, "libfabric 1.18");
        equipped(Kind::Verbs, all_of(Kind::Verbs), Place::Rocm(0), 4096, true);
        assert_eq!(provider::count(c"dmabufs"), 0);
    });
}
