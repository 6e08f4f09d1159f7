//! The way into a seat from other threads.

use std::collections::VecDeque;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use super::wakeup::{EventFd, Wakeup};

/// Messages beyond this wait in a queue at their sender.
const CAPACITY: usize = 1024;

pub(super) struct Mailbox<M> {
    sender: Sender<M>,
    receiver: Receiver<M>,
    /// Callers' messages that found the channel full. Each stands for a request or a handle, and
    /// those have limits. A caller cannot wait for room, since it may be a drop inside a turn.
    spill: Mutex<VecDeque<M>>,
    spilling: AtomicBool,
    /// Set after each send, and cleared before each drain. It is cheaper to read than the channel.
    has_mail: AtomicBool,
    closed: AtomicBool,
    pub(super) wakeup: Wakeup<EventFd>,
}

impl<M> Mailbox<M> {
    pub(super) fn new() -> io::Result<Self> {
        let (sender, receiver) = crossbeam_channel::bounded(CAPACITY);
        let (spill, spilling, has_mail, closed) = Default::default();
        Ok(Self { sender, receiver, spill, spilling, has_mail, closed, wakeup: Wakeup::new(EventFd::new()?) })
    }

    /// For callers. One thread's messages keep their order.
    pub(super) fn send(&self, msg: M) {
        let refused = match self.spilling.load(Ordering::Acquire) {
            true => Some(msg),
            false => self.sender.try_send(msg).err().map(|full| full.into_inner()),
        };
        if let Some(msg) = refused {
            let mut spill = self.spill.lock();
            spill.push_back(msg);
            self.spilling.store(true, Ordering::Release);
        }
        self.has_mail.swap(true, Ordering::Release);
        // The fence in `wake` also orders the message before this look at `closed`.
        self.wakeup.wake();
        if self.is_closed() {
            self.discard();
        }
    }

    /// For other seats. Leaves in `queue` what does not fit.
    pub(super) fn send_batch(&self, queue: &mut VecDeque<M>) {
        while let Some(msg) = queue.pop_front() {
            if let Err(full) = self.sender.try_send(msg) {
                queue.push_front(full.into_inner());
                break;
            }
        }
        self.has_mail.swap(true, Ordering::Release);
        self.wakeup.wake();
    }

    #[inline(always)]
    pub(super) fn has_mail(&self) -> bool {
        self.has_mail.load(Ordering::Relaxed)
    }

    /// Takes what is there now.
    #[inline(always)]
    pub(super) fn drain(&self, take: impl FnMut(M)) {
        if self.has_mail() && self.has_mail.swap(false, Ordering::Acquire) {
            self.drain_all(take);
        }
    }

    #[inline(never)]
    fn drain_all(&self, mut take: impl FnMut(M)) {
        let mut empty_channel =
            || (0..self.receiver.len()).map_while(|_| self.receiver.try_recv().ok()).for_each(&mut take);
        if !self.spilling.load(Ordering::Acquire) {
            return empty_channel();
        }
        // While the lock is held, what is in the channel is older than its sender's spill.
        let mut spill = self.spill.lock();
        empty_channel();
        spill.drain(..).for_each(take);
        self.spilling.store(false, Ordering::Release);
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.receiver.is_empty() && !self.spilling.load(Ordering::Acquire)
    }

    /// From now on messages are dropped, which fails their requests.
    pub(super) fn close(&self) {
        self.closed.store(true, Ordering::SeqCst);
        fence(Ordering::SeqCst);
        self.discard();
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.load(Ordering::SeqCst)
    }

    fn discard(&self) {
        // Dropping a message may send another, so none is dropped under the lock.
        let mut dropped = Vec::new();
        self.drain_all(|msg| dropped.push(msg));
    }
}

#[cfg(all(test, not(multirail_loom)))]
mod tests {
    use super::*;

    #[test]
    fn each_senders_messages_keep_their_order_through_the_spill() {
        let (mailbox, count) = (Mailbox::new().unwrap(), 20 * CAPACITY);
        (0..2 * CAPACITY).for_each(|number| mailbox.send((2, number)));
        let mut next = [0; 3];
        std::thread::scope(|scope| {
            for sender in 0..2 {
                let mailbox = &mailbox;
                scope.spawn(move || (0..count).for_each(|number| mailbox.send((sender, number))));
            }
            while next != [count, count, 2 * CAPACITY] {
                mailbox.drain(|(sender, number): (usize, usize)| {
                    assert_eq!(number, next[sender]);
                    next[sender] += 1;
                });
            }
        });
        assert!(mailbox.is_empty());
    }
}
