//! A stream of verified messages that runs for as long as a script does something to its rails or its peer.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::{Lane, Link, MIB, Rank, RdmaBed, Shape, wait_for};

/// Eager messages among striped ones, so that a fault catches both kinds on their way.
const MIXED_STREAM: Shape = Shape { window: 16, ..Shape::varied(8 * MIB) };
/// The same for the verbs bed, whose CPU would spend most of its time checking buffers of that size.
const LIGHT_STREAM: Shape = Shape { window: 16, ..Shape::varied(MIB) };

/// How the sends are going.
pub(crate) struct Progress {
    window: usize,
    done: AtomicUsize,
    longest_stall_us: AtomicU64,
}

impl Progress {
    /// Waits for several windows of messages, which cannot all have been on their way already.
    #[track_caller]
    pub(crate) fn await_more(&self) {
        let goal = self.done.load(Ordering::Relaxed) + 4 * self.window;
        wait_for("more messages", || (self.done.load(Ordering::Relaxed) >= goal).then_some(()));
    }

    /// The longest time between two completions since the last call.
    pub(crate) fn take_longest_stall(&self) -> Duration {
        Duration::from_micros(self.longest_stall_us.swap(0, Ordering::Relaxed))
    }
}

/// Streams without a break for as long as `script` runs, on a thread of the sender. Then closes the link.
pub(crate) fn stream_during(rank: &Rank, link: Link, script: impl FnOnce(&Progress) + Send) {
    let is_emulated = rank.bed().rdma() == Some(RdmaBed::Verbs);
    stream_shape_during(rank, link, if is_emulated { LIGHT_STREAM } else { MIXED_STREAM }, script);
}

pub(crate) fn stream_shape_during(rank: &Rank, link: Link, shape: Shape, script: impl FnOnce(&Progress) + Send) {
    let mut lane = Lane::new(link, shape);
    lane.goal = usize::MAX;
    let progress = Progress { window: shape.window, done: AtomicUsize::new(0), longest_stall_us: AtomicU64::new(0) };
    let mut last_completion = Instant::now();
    thread::scope(|scope| {
        let script = link.sends.then(|| scope.spawn(|| script(&progress)));
        while lane.done < lane.goal {
            if lane.goal == usize::MAX && script.as_ref().is_some_and(|script| script.is_finished()) {
                // The receiver cannot have posted further than this, and hears of it before it could.
                lane.goal = lane.posted() + shape.window;
                rank.tell(lane.goal as u64);
            } else if let Some(goal) = (!link.sends && lane.goal == usize::MAX).then(|| rank.try_hear()).flatten() {
                lane.goal = goal as usize;
            }
            wait_for("the stream to move", || lane.step().expect("the stream").then_some(()));
            if lane.done > progress.done.load(Ordering::Relaxed) {
                progress.longest_stall_us.fetch_max(last_completion.elapsed().as_micros() as u64, Ordering::Relaxed);
                progress.done.store(lane.done, Ordering::Relaxed);
                last_completion = Instant::now();
            }
        }
    });
    lane.finish();
    link.close();
}
