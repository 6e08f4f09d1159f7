use std::collections::VecDeque;
use std::os::fd::BorrowedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::*;
use crate::wire::{Incarnation, Notice, PACKET_MAX, PeerId};

const PEER: PeerId = PeerId(7);

struct Side {
    broker: Broker,
    reader: Reader,
    writer: Writer,
}

fn brokers<const N: usize>() -> [Broker; N] {
    let scope = format!("multirail-test-{}", fastrand::u64(..));
    std::array::from_fn(|index| Broker::new(&scope, Incarnation([index as u8; 8])).unwrap())
}

fn pair() -> [Side; 2] {
    let [first, mut second] = brokers();
    let offered = first.offer(PEER, Incarnation([1; 8])).unwrap().unwrap();
    let accepted = second.accept(PEER, Incarnation([0; 8]), PEER).unwrap();
    [(first, offered), (second, accepted)].map(|(broker, (reader, writer))| Side { broker, reader, writer })
}

impl Side {
    /// Sleeps as a thread would. Returns whether it was woken in time.
    fn sleep(&self, tv_sec: i64) -> bool {
        // SAFETY: the broker keeps it open.
        let fd = unsafe { BorrowedFd::borrow_raw(self.broker.wait_fd()) };
        let is_woken = poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Timespec { tv_sec, tv_nsec: 0 })) != Ok(0);
        self.broker.stirred(|_| _ = self.reader.has_hung_up());
        is_woken
    }
}

#[test]
fn records_of_every_length_keep_their_order_and_bytes_and_a_drained_ring_takes_any() {
    let ([mut from, mut to], mut random, mut model) = (pair(), fastrand::Rng::with_seed(1), VecDeque::new());
    for number in 0..20_000u32 {
        let len = random.usize(..=PACKET_MAX) >> [0, 2, 10, 10, 11, 11, 12][random.usize(..7)];
        let (bytes, is_chunk) = (vec![number as u8; if number % 2000 < 600 { len % 57 } else { len }], random.bool());
        let write = |writer: &mut Writer| match is_chunk {
            true => writer.write_chunk(Notice(number), !0 << 9, bytes.len(), |room| room.copy_from_slice(&bytes)),
            false => writer.write_frames(&bytes),
        };
        if !write(&mut from.writer) {
            from.writer.await_room();
            assert!(to.reader.read(|record| match model.pop_front().unwrap() {
                (number, true, bytes @ Vec::<u8> { .. }) => {
                    assert_eq!(record, Record::Chunk { slot: Notice(number), offset: !0 << 9, bytes: &bytes });
                }
                (_, false, bytes) => assert_eq!(record, Record::Frames(&bytes)),
            }));
            from.writer.refresh();
            assert!(model.is_empty() && from.writer.has_gained_room() && from.writer.read() == from.writer.written());
            assert!(write(&mut from.writer));
        }
        model.push_back((number, is_chunk, bytes));
    }
}

#[test]
fn two_threads_that_sleep_whenever_they_can_lose_no_wake_up() {
    const COUNT: u32 = 30_000;
    let ([mut from, mut to], len_of) = (pair(), |number: u32| 4 + (number as usize * 7919) % 9000);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..COUNT {
                let bytes = number.to_le_bytes().repeat(len_of(number) / 4);
                while !from.writer.write_frames(&bytes) {
                    from.writer.await_room();
                    assert!(!from.writer.may_sleep() || from.sleep(30), "the writer was not woken");
                    from.writer.refresh();
                }
                from.writer.wake_reader();
            }
        });
        let mut number = 0u32;
        while number < COUNT {
            assert!(!to.reader.may_sleep() || to.sleep(30), "the reader was not woken");
            to.reader.read(|record| {
                assert_eq!(record, Record::Frames(&number.to_le_bytes().repeat(len_of(number) / 4)));
                number += 1;
            });
        }
    });
}

#[test]
fn what_was_written_outlives_its_writer_who_is_seen_to_have_closed_or_died() {
    for closes in [true, false] {
        let [mut from, mut to] = pair();
        assert!(from.writer.write_frames(b"last") && !to.sleep(0));
        closes.then(|| from.writer.close(Presence::Exited, 9));
        drop(from);
        assert!(to.sleep(0) && to.reader.has_hung_up() && to.reader.has_record());
        to.reader.read(|record| assert_eq!(record, Record::Frames(b"last")));
        assert_eq!(to.writer.peer(), if closes { (Presence::Exited, 9) } else { (Presence::Joined, 0) });
    }
}

#[test]
fn offers_are_taken_in_any_order_and_only_on_their_own_host() {
    let ([first, second, mut third], to) = (brokers(), Incarnation([2; 8]));
    let mut offered = [&first, &second].map(|broker| broker.offer(PEER, to).unwrap().unwrap().1);
    for from in [1, 0] {
        assert!(!offered[from].is_joined() && offered[from].write_frames(&[from as u8]));
        let (mut reader, _) = third.accept(PeerId(1), Incarnation([from as u8; 8]), PEER).unwrap();
        assert!(offered[from].is_joined() && reader.has_record());
        reader.read(|record| assert_eq!(record, Record::Frames(&[from as u8])));
    }
    assert!(third.accept(PeerId(1), Incarnation([0; 8]), PEER).is_err());
    assert!(brokers::<1>()[0].offer(PEER, to).unwrap().is_none());
}
