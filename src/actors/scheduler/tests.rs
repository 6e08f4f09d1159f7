//! The scheduler by itself, with the test as its rails and its peer.

use super::Scheduler;
use crate::actors::fixture::{Fixture, job};
use crate::actors::message::{JobSlot, PathId, PathState, Queue, RailMsg, Room, SchedulerMsg, Terms, Ticket};
use crate::wire::{Address, Epoch, Frame, Incarnation, Modes, Notice, PeerId, RailId, RegionId, RemoteKey, StreamId};

const PEER: PeerId = PeerId(1);
const REGION: RegionId = RegionId(9);

struct Test(Scheduler, Fixture);

impl Test {
    /// Two paths are up, and a message of two stripes has been handed in.
    fn new() -> (Self, JobSlot) {
        let mut test = Self(Scheduler::default(), Fixture::with_session(2, PEER));
        let terms = Terms {
            incarnation: Incarnation([2; 8]),
            mode: Modes::WRITE_NOTICE,
            wide_notices: true,
            operation_max: 1 << 30,
            pieces_max: 1,
        };
        test.tell(SchedulerMsg::PeerUp(PEER, terms));
        for rail in RailId::first(2) {
            test.start_epoch(rail, Epoch(0));
            test.tell(SchedulerMsg::Path(PEER, PathId { local: rail, remote: rail }, PathState::Up));
        }
        let len = 2 * test.1.cx.tunables.stripe_min;
        let (job, _, answer) = job(0, 1, len);
        let advert =
            Room { number: 0, slot: Notice::new(StreamId(0), 0, true), region: REGION, offset: 0, len: len as u64 };
        test.tell(SchedulerMsg::Transfer { peer: PEER, stream: StreamId(0), job, advert, layout: None });
        (test, answer)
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
