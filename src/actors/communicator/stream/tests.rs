//! Each end of a stream by itself, with the test as its peer.

use super::{Receiver, Sender};
use crate::actors::fixture::{Fixture, job};
use crate::actors::message::{
    DeviceMsg, JobSlot, Msg, Queue, ReceiverMsg, Remote, SchedulerMsg, SenderMsg, WideNotice,
};
use crate::error::Error;
use crate::wire::{Advert, Frame, Notice, PeerId, RailId, RegionId, StreamId, Tag};

const PEER: PeerId = PeerId(1);
const OWN: StreamId = StreamId(3);
const REMOTE: Remote = Remote { peer: PEER, stream: StreamId(4) };
const CREDIT: u64 = 64 << 10;
const LARGE: usize = 1 << 20;

fn sender() -> (Sender, Fixture) {
    let (mut sender, mut fixture) = (Sender::new(OWN), Fixture::with_session(1, PEER));
    sender.handle(SenderMsg::Accepted { remote: REMOTE, eager_max: 1000, credit: CREDIT }, &mut Queue, &mut fixture.cx);
    (sender, fixture)
}

fn advert() -> Frame {
    let (slot, len) = (Notice::new(REMOTE.stream, 0, true), LARGE as u64);
    Frame::Advert {
        stream: OWN,
        advert: Advert { tag: Tag(0), slot, region: RegionId(1), offset: 0, len, arrived: 0, released: 0 },
    }
}

/// With one large receive posted, and the name of its slot.
fn receiver() -> (Receiver, Fixture, JobSlot, Notice) {
    let (mut receiver, mut fixture) = (Receiver::new(OWN, REMOTE, CREDIT), Fixture::with_session(1, PEER));
    let (job, _, answer) = job(0, 0, LARGE);
    receiver.handle(ReceiverMsg::Receive(job), &mut fixture.cx);
    let [Frame::Advert { advert, .. }] = fixture.frames(PEER)[..] else { panic!("no advert") };
    (receiver, fixture, answer, advert.slot)
}

#[test]
fn an_advert_that_a_small_message_has_crossed_is_not_used_again() {
    let (mut sender, mut fixture) = sender();
    let ((small, _, small_answer), (large, ..)) = (job(0, 1, 8), job(0, 1, LARGE));
    sender.handle(SenderMsg::Send(small), &mut Queue, &mut fixture.cx);
    assert!(small_answer.is_done() && matches!(fixture.frames(PEER)[..], [Frame::Eager { len: 8, .. }]));
    sender.handle(SenderMsg::Send(large), &mut Queue, &mut fixture.cx);
    sender.take_frame(PEER, advert(), &mut Queue, &mut fixture.cx).unwrap();
    assert!(fixture.messages().is_empty() && fixture.cx.sessions.all[PEER].is_waited_on());
    sender.take_frame(PEER, advert(), &mut Queue, &mut fixture.cx).unwrap();
    assert!(matches!(fixture.messages()[..], [Msg::Scheduler(SchedulerMsg::Transfer { .. })]));
}

#[test]
fn a_sender_ignores_another_peer_and_closes_only_when_no_stripe_can_land() {
    let (mut sender, mut fixture) = sender();
    assert_eq!(sender.take_frame(PeerId(2), advert(), &mut Queue, &mut fixture.cx), None);
    sender.take_frame(PEER, advert(), &mut Queue, &mut fixture.cx).unwrap();
    sender.handle(SenderMsg::Send(job(0, 1, LARGE).0), &mut Queue, &mut fixture.cx);
    sender.end(Error::cancelled(), &mut fixture.cx);
    assert!(matches!(fixture.messages()[..], [Msg::Scheduler(_), Msg::Scheduler(SchedulerMsg::Cancel(..))]));
    sender.settle(&mut fixture.cx);
    assert!(matches!(fixture.messages()[..], [Msg::Device(DeviceMsg::Close { exposed: false, .. })]));
    assert!(!fixture.cx.sessions.all[PEER].is_waited_on());
}

#[test]
fn a_receive_completes_when_all_its_stripes_have_landed_in_any_order() {
    let (mut receiver, mut fixture, answer, slot) = receiver();
    let stripes = [slot.with_stripe(1, true), slot.with_stripe(0, false)];
    for stripe in stripes {
        assert!(!answer.is_done());
        receiver.handle(ReceiverMsg::Landed(WideNotice::of(stripe), RailId::default()), &mut fixture.cx);
    }
    assert_eq!(answer.status().unwrap().len, LARGE);
    assert_eq!(fixture.frames(PEER), stripes.map(|stripe| Frame::Got { stream: REMOTE.stream, stripe }));
}

#[test]
fn a_joint_write_completes_the_receives_that_were_advertised_in_a_row_and_no_others() {
    for (joined, is_understood) in [(1, true), (3, false)] {
        let (mut receiver, mut fixture, first, slot) = receiver();
        let [second, _withdrawn, fourth, fifth] = [(); 4].map(|()| {
            let (job, _, answer) = job(0, 0, LARGE);
            receiver.handle(ReceiverMsg::Receive(job), &mut fixture.cx);
            answer
        });
        let Frame::Advert { advert, .. } = fixture.frames(PEER)[1] else { panic!("no advert") };
        receiver.take_frame(Frame::Withdrawn { slot: advert.slot }, &[], RailId::default(), &mut fixture.cx);
        let notice = WideNotice { total: 1000, joined, ..WideNotice::of(slot.of_whole_message()) };
        receiver.take_stripe(WideNotice::from_bits(notice.to_bits()), RailId::default(), &mut fixture.cx);
        assert_eq!([first, second].map(|answer| answer.status().unwrap().len), [1000; 2]);
        assert!(!fourth.is_done() && !fifth.is_done());
        assert!(matches!(fixture.frames(PEER)[..], [Frame::Got { .. }, Frame::Got { .. }]));
        assert_eq!(fixture.messages().is_empty(), is_understood);
    }
}

#[test]
fn an_advertised_buffer_goes_back_only_after_the_fence() {
    let (mut receiver, mut fixture, answer, _) = receiver();
    receiver.end(Error::cancelled(), &mut fixture.cx);
    assert!(
        !answer.is_done() && matches!(fixture.messages()[..], [Msg::Device(DeviceMsg::Close { exposed: true, .. })])
    );
    receiver.handle(ReceiverMsg::Fenced, &mut fixture.cx);
    assert!(answer.is_done() && answer.read(|_| ()).is_err());
}

#[test]
fn a_message_that_came_before_an_orderly_close_is_still_delivered() {
    let (mut receiver, mut fixture) = (Receiver::new(OWN, REMOTE, CREDIT), Fixture::with_session(1, PEER));
    let frame = Frame::Eager { stream: OWN, tag: Tag(5), floor: 0, len: 3 };
    receiver.take_frame(frame, b"abc", RailId::default(), &mut fixture.cx);
    receiver.end(Error::cancelled(), &mut fixture.cx);
    let ((job, buffer, answer), mut bytes) = (job(5, 0, 4), Vec::new());
    receiver.handle(ReceiverMsg::Receive(job), &mut fixture.cx);
    buffer.append_to(&mut bytes);
    assert_eq!((answer.status().unwrap().len, &bytes[..]), (3, &b"abc\0"[..]));
}
