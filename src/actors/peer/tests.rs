//! One peer of two rails, with the test as the network.

use std::time::Duration;

use super::Peers;
use crate::actors::fixture::{Fixture, profile};
use crate::actors::message::{DeviceMsg, Msg, PathId, PathState, Queue, RailMsg, SchedulerMsg};
use crate::actors::session::Need;
use crate::wire::{Frame, Header, Incarnation, Kind, PeerId, Ping, StreamId};

const STEP: Duration = Duration::from_millis(5);
const SECOND: Duration = Duration::from_secs(1);

struct Test {
    fixture: Fixture,
    peers: Peers,
    id: PeerId,
    /// The local rail of each `Data` packet so far.
    data: Vec<usize>,
    pings: usize,
    /// How often the actors get a turn.
    step: Duration,
}

impl Test {
    /// Both paths are up, and a receive waits on the peer.
    fn new() -> Self {
        let (mut fixture, mut peers) = (Fixture::new(2), Peers::default());
        let id = peers.add(Incarnation([2; 8]), profile(2, 2).process, &mut fixture.cx);
        assert!(peers.all[id].bind(PeerId(7), profile(2, 2), &mut fixture.cx));
        fixture.cx.sessions.count_waiting(id, Need::Receive, true);
        let mut test = Self { fixture, peers, id, data: Vec::new(), pings: 0, step: STEP };
        assert_eq!(test.run(SECOND, &[0, 1]), ["rail 0 is Up", "rail 1 is Up"]);
        test
    }

    /// Answers the pings on the `working` rails. Returns what the scheduler and the device are told.
    fn run(&mut self, span: Duration, working: &[usize]) -> Vec<String> {
        for _ in 0..span.as_millis() / self.step.as_millis() {
            self.fixture.wait(self.step);
            self.peers.on_time(&mut self.fixture.cx);
            self.peers.flush(&mut Queue, &mut self.fixture.cx);
            for (local, msg) in self.fixture.rail_messages() {
                let RailMsg::Packet(to, packet) = msg else { continue };
                let (header, body) = Header::decode(&packet).unwrap();
                if header.kind == Kind::Data {
                    self.data.push(local.index());
                } else if working.contains(&local.index()) {
                    self.pings += 1;
                    let (path, ping) = (PathId { local, remote: to.rail }, Ping::decode(body).unwrap().0);
                    self.peers.take_pong(self.id, path, ping, &mut self.fixture.cx).unwrap();
                }
            }
        }
        let told = self.fixture.messages().into_iter().filter_map(|msg| match msg {
            Msg::Scheduler(SchedulerMsg::Path(_, path, state)) => {
                assert_ne!(state, PathState::Retired);
                Some(format!("rail {} is {state:?}", path.local.index()))
            }
            Msg::Device(DeviceMsg::PeerLost { error, missed: true, .. }) => Some(error.to_string()),
            _ => None,
        });
        told.collect()
    }
}

#[test]
fn a_path_fails_while_another_answers_and_comes_back_by_itself() {
    let mut test = Test::new();
    assert_eq!(test.run(2 * SECOND, &[0]), ["rail 1 is Down"]);
    assert_eq!(test.run(2 * SECOND, &[0, 1]), ["rail 1 is Up"]);
    assert_eq!(test.peers.path_failures[..2], [0, 1]);
}

#[test]
fn the_pong_that_laps_a_path_has_it_judged_without_waiting_for_a_tick() {
    let mut test = Test::new();
    let step = |test: &mut Test, working| {
        test.fixture.cx.session(test.id).used_at = test.fixture.cx.now;
        assert_eq!(test.run(STEP, working), [""; 0]);
    };
    (0..100).for_each(|_| step(&mut test, &[0, 1]));
    (0..4).for_each(|_| step(&mut test, &[0]));
    test.peers.on_time(&mut test.fixture.cx);
    assert_eq!(test.peers.path_failures[..2], [0, 1]);
}

#[test]
fn a_program_that_computes_between_requests_draws_no_quick_pings() {
    let [late_and_new, late, new] = [(8, true), (8, false), (4, true)].map(|(step, has_new_request)| {
        let mut test = Test::new();
        (test.step, test.pings) = (Duration::from_millis(step), 0);
        for _ in 0..100 {
            test.fixture.cx.session(test.id).used_at = test.fixture.cx.now;
            if has_new_request {
                test.fixture.cx.sessions.count_waiting(test.id, Need::Receive, false);
                test.fixture.cx.sessions.count_waiting(test.id, Need::Receive, true);
            }
            assert_eq!(test.run(test.step, &[0, 1]), [""; 0]);
        }
        test.pings
    });
    // Quick pings are one for each path and turn.
    assert!(late_and_new < 50 && late > 180 && new > 180, "{late_and_new}, {late} and {new} pings");
}

#[test]
fn what_is_not_acked_moves_to_a_path_that_works() {
    let mut test = Test::new();
    test.fixture.cx.tell_peer(test.id, Frame::Close { stream: StreamId(0) });
    test.run(SECOND, &[1]);
    assert_eq!(test.data[0], 0);
    assert!(test.data.len() > 1 && test.data[1..].iter().all(|&rail| rail == 1), "{:?}", test.data);
}

#[test]
fn a_peer_that_is_silent_on_every_path_loses_none_and_is_given_up_at_its_timeout() {
    let mut test = Test::new();
    let timeout = test.fixture.cx.tunables.peer_timeout.unwrap();
    assert_eq!(test.run(timeout - SECOND, &[]), [""; 0]);
    let told = test.run(3 * SECOND, &[]);
    assert!(told[0].starts_with("peer host (pid 2) has not answered on rail0 or rail1"), "{told:?}");
    assert!(told[0].ends_with("waiting on it: receives on 1 connection"), "{told:?}");
}

#[test]
fn a_peer_that_nothing_waits_on_is_neither_pinged_nor_blamed() {
    let mut test = Test::new();
    test.fixture.cx.sessions.count_waiting(test.id, Need::Receive, false);
    assert_eq!(test.run(2 * test.fixture.cx.tunables.peer_timeout.unwrap(), &[]), [""; 0]);
    assert_eq!(test.peers.deadline(), crate::actors::time::Time::NEVER);
}
