//! The scheduler by itself, with the test as its rails and its peer.

use std::sync::Arc;

use super::Scheduler;
use crate::actors::fixture::{Fixture, job};
use crate::actors::message::{
    Carrier, DirectWrite, Job, JobSlot, PathId, PathState, Queue, RailMsg, Rails, Room, SchedulerMsg, Stripe, TargetId,
    Terms, Ticket, WideNotice,
};
use crate::wire::{Address, Epoch, Frame, Incarnation, Modes, Notice, PeerId, RailId, RegionId, RemoteKey, StreamId};

const PEER: PeerId = PeerId(1);
const REGION: RegionId = RegionId(9);

struct Test(Scheduler, Fixture);

impl Test {
    /// Two paths are up, and a message of two stripes has been handed in.
    fn new() -> (Self, JobSlot) {
        let mut test = Self::with_paths(2);
        let len = 2 * test.1.cx.tunables.stripe_min;
        let (job, _, answer) = job(0, 1, len);
        test.hand_in(0, job);
        (test, answer)
    }

    fn with_paths(count: u8) -> Self {
        let mut test = Self(Scheduler::default(), Fixture::with_session(count, PEER));
        let terms = Terms {
            incarnation: Incarnation([2; 8]),
            mode: Modes::WRITE_NOTICE,
            wide_notices: true,
            operation_max: 1 << 30,
            pieces_max: 4,
        };
        test.tell(SchedulerMsg::PeerUp(PEER, terms));
        for rail in RailId::first(count.into()) {
            test.start_epoch(rail, Epoch(0));
            test.tell(SchedulerMsg::Path(PEER, PathId { local: rail, remote: rail }, PathState::Up));
        }
        test
    }

    /// Its receive has just its length, and the advert with this `number`.
    fn hand_in(&mut self, number: u8, job: Job) {
        let (slot, len) = (Notice::new(StreamId(0), number, true), job.buffer.len() as u64);
        let advert = Room { number: number.into(), slot, region: REGION, offset: 0, len };
        self.tell(SchedulerMsg::Transfer { peer: PEER, stream: StreamId(0), job, advert, layout: None });
    }

    fn tell(&mut self, msg: SchedulerMsg) {
        self.0.handle(msg, &mut self.1.cx);
    }

    fn hear(&mut self, frame: Frame) {
        self.0.take_frame(PEER, frame, &mut self.1.cx).unwrap();
    }

    fn confirm(&mut self, ticket: Ticket) {
        self.0.confirm(PEER, StreamId(0), ticket.stripe, &mut self.1.cx).unwrap();
    }

    fn start_epoch(&mut self, rail: RailId, epoch: Epoch) {
        self.hear(Frame::Inbound { rail, epoch, address: Address::new(&[1]).unwrap() });
        self.hear(Frame::Key { region: REGION, rail, key: RemoteKey { key: 1, base: 0 } });
    }

    /// The stripes that start now.
    fn stripes(&mut self) -> Vec<(RailId, Ticket)> {
        self.0.dispatch(&mut Queue, &mut self.1.cx);
        let ticket = |(rail, msg)| if let RailMsg::Stripe(it) = msg { Some((rail, it.ticket)) } else { None };
        self.1.rail_messages().into_iter().filter_map(ticket).collect()
    }
}

#[test]
fn a_send_is_done_when_each_stripe_is_both_confirmed_and_returned() {
    let (mut test, answer) = Test::new();
    let [(first_rail, first), (second_rail, second)] = test.stripes()[..] else { panic!("not two stripes") };
    assert_ne!(first_rail, second_rail);
    test.tell(SchedulerMsg::Returned { ticket: first, sent: true });
    [first, second].into_iter().for_each(|ticket| test.confirm(ticket));
    assert!(!answer.is_done());
    test.tell(SchedulerMsg::Returned { ticket: second, sent: true });
    assert!(answer.is_done() && answer.read(|_| ()).is_ok());
}

#[test]
fn a_stripe_of_a_dead_path_is_sent_again_only_after_the_peer_has_fenced() {
    let (mut test, _answer) = Test::new();
    let [(dead, lost), (alive, other)] = test.stripes()[..] else { panic!("not two stripes") };
    test.confirm(other);
    test.tell(SchedulerMsg::Path(PEER, PathId { local: dead, remote: dead }, PathState::Down));
    test.tell(SchedulerMsg::Returned { ticket: lost, sent: false });
    assert_eq!(test.1.frames(PEER), [Frame::Fence { rail: dead, epoch: Epoch(0) }]);
    assert!(test.stripes().is_empty());
    test.start_epoch(dead, Epoch(1));
    assert!(matches!(test.stripes()[..], [(rail, again)] if rail == alive && again.stripe == lost.stripe));
}

/// Rails that take every write, and keep its ticket and notice.
impl Rails for Vec<(Ticket, WideNotice)> {
    fn try_packet(&mut self, _: RailId, _: TargetId, _: &[u8]) -> bool {
        false
    }

    fn try_lent_packet(&mut self, _: RailId, _: TargetId, _: &Arc<Vec<u8>>, _: usize) -> bool {
        false
    }

    fn try_write(&mut self, _: RailId, stripe: &DirectWrite) -> bool {
        self.push((stripe.ticket, WideNotice::from_bits(stripe.write.notice.unwrap())));
        true
    }
}

/// One tcp path that has carried a message, and sends of one buffer for the adverts with these `numbers`.
fn with_waiting_messages(numbers: &[u8]) -> (Test, Vec<JobSlot>) {
    let (mut test, (first, buffer, _)) = (Test::with_paths(1), job(0, 1, 1000));
    test.1.cx.own.batches = true;
    test.hand_in(0, first);
    assert_eq!(test.stripes().len(), 1);
    let hand_in = |&number| {
        let (job, _, answer) = job(0, 1, 0);
        test.hand_in(number, Job { buffer: buffer.clone(), ..job });
        answer
    };
    let answers = numbers.iter().map(hand_in).collect();
    (test, answers)
}

#[test]
fn a_write_joins_only_adverts_in_a_row_and_holds_all_their_buffers_until_it_returns() {
    let ((mut test, answers), mut writes) =
        (with_waiting_messages(&[1, 2, 3, 5, 6, 7]), Vec::<(Ticket, WideNotice)>::new());
    test.0.dispatch(&mut writes, &mut test.1.cx);
    let shapes: Vec<_> = writes.iter().map(|(_, it)| (it.stripe.slot(), it.joined, it.more)).collect();
    // The second closes a batch of four.
    assert_eq!(shapes, [(1, 2, true), (5, 0, false), (6, 1, false)]);
    for slot in 1..=3 {
        test.confirm(Ticket { stripe: Notice::new(StreamId(0), slot, true).of_whole_message(), ..writes[0].0 });
    }
    assert!(!answers.iter().any(JobSlot::is_done));
    test.tell(SchedulerMsg::Returned { ticket: writes[0].0, sent: true });
    assert_eq!(answers.iter().map(JobSlot::is_done).collect::<Vec<_>>(), [true, true, true, false, false, false]);
}

#[test]
fn messages_whose_joint_write_is_refused_are_still_confirmed_four_at_a_time() {
    let (mut test, _answers) = with_waiting_messages(&[1, 2, 3, 4, 5, 6, 7, 8]);
    test.0.dispatch(&mut Queue, &mut test.1.cx);
    let more = test.1.rail_messages().into_iter().map(|(_, msg)| match msg {
        RailMsg::Stripe(Stripe { carrier: Carrier::Write(write), .. }) => {
            WideNotice::from_bits(write.notice.unwrap()).more
        }
        _ => panic!("not a write"),
    });
    assert_eq!(more.collect::<Vec<_>>(), [[true, true, true, false]; 2].concat());
}
