use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::ErrorKind;

fn address() -> impl Strategy<Value = Address> {
    (vec(any::<u8>(), 0..=32), 0..=32usize).prop_map(|(mut bytes, padding)| {
        bytes.resize(bytes.len() + padding, 0);
        Address::new(&bytes).unwrap()
    })
}

fn rail() -> impl Strategy<Value = RailId> {
    (0..RAILS_MAX).prop_map(|index| RailId::first(RAILS_MAX).nth(index).unwrap())
}

/// Of every magnitude.
fn number() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64u32).prop_map(|(value, shift)| value >> shift)
}

fn process() -> impl Strategy<Value = Process> {
    (vec(any::<u8>(), 0..100), any::<u32>()).prop_map(|(host, pid)| Process::new(&host, pid))
}

fn every_frame([a, b, c, d, e]: [u64; 5], small: u32, rail: RailId, address: Address) -> Vec<Frame> {
    let (stream, other, tag) = (StreamId(small as u16), StreamId((small >> 16) as u16), Tag(!small));
    let (stripe, epoch, region) = (Notice(small), Epoch(small.rotate_left(9)), RegionId(a));
    let advert = Advert { tag, slot: stripe, region, offset: b, len: c, arrived: d, released: e };
    vec![
        Frame::Connect { listener: ListenerId(a.to_le_bytes()), sender: stream },
        Frame::Accept { stream, receiver: other },
        Frame::Refuse { stream, reason: Refusal::BACKLOG_FULL },
        Frame::Close { stream },
        Frame::Advert { stream, advert },
        Frame::Eager { stream, tag, floor: a, len: 3 },
        Frame::Credit { stream, arrived: a, released: b },
        Frame::Sent { slot: stripe, total: a, stripes: b },
        Frame::Got { stream, stripe },
        Frame::Wrote { stripe, rail, epoch },
        Frame::Expect { stripe, rail, epoch, offset: a, len: b },
        Frame::Ready { stream, stripe, rail, epoch },
        Frame::Fence { rail, epoch },
        Frame::Inbound { rail, epoch, address },
        Frame::Key { region, rail, key: RemoteKey { key: b, base: c } },
        Frame::Forget { region },
        Frame::Withdraw { stream, slot: stripe },
        Frame::Withdrawn { slot: stripe },
        Frame::Length { slot: stripe, total: a },
        Frame::Place { stream, slot: stripe, region, offset: c, len: b },
        Frame::Note { stream, len: 3 },
        Frame::Outbound { rail, life: epoch, address },
        Frame::Admitted { rail, writer: RailId::default(), life: epoch },
        Frame::Demand { stream, adverts: a % 2 == 1 },
        Frame::Offer { listener: ListenerId(b.to_le_bytes()), sender: other, condition: c },
        Frame::Confirm { stream },
        Frame::Mismatch { stream, condition: d },
        Frame::Share {},
        Frame::Probe {},
        Frame::Alive {},
    ]
}

fn body_of(frames: &[Frame]) -> Vec<u8> {
    let mut body = Vec::new();
    for frame in frames {
        let before = body.len();
        frame.encode(&mut body);
        assert!(body.len() - before <= Frame::LEN_MAX);
        if matches!(frame, Frame::Eager { .. } | Frame::Note { .. }) {
            body.extend(b"abc");
        }
    }
    body
}

fn invitation(process: Process, rails: Vec<Address>) -> Invitation {
    Invitation { incarnation: Incarnation([1; 8]), listener: ListenerId([2; 8]), family: 3, process, rails }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default()
    })]

    #[test]
    fn frames_read_back_and_a_cut_is_noticed(
        numbers in [number(), number(), number(), number(), number()], small: u32, rail in rail(),
        address in address(), cut: prop::sample::Index,
    ) {
        let frames = every_frame(numbers, small, rail, address);
        let body = body_of(&frames);
        let (read, _) = Frame::read_all(&body);
        prop_assert_eq!(read.iter().map(|it| it.0).collect::<Vec<_>>(), &frames[..]);
        prop_assert_eq!(read[5].1, b"abc");

        let short = &body[..cut.index(body.len())];
        let (read, whole) = Frame::read_all(short);
        let read: Vec<_> = read.into_iter().map(|it| it.0).collect();
        prop_assert_eq!(&read[..], &frames[..read.len()]);
        prop_assert_eq!(whole, body_of(&read).len() == short.len());
    }

    #[test]
    fn pings_read_back_and_fit_the_smallest_packet(
        seq in number(), ack in number(), rail in rail(), process in process(), rails in vec(address(), 1..=8),
        spare: bool, renew: bool, full: bool,
    ) {
        let (from, to, from_session, to_session) = (Incarnation([1; 8]), Incarnation([2; 8]), PeerId(3), PeerId(4));
        let header = Header { kind: Kind::Ping, rail, from, to, from_session, to_session, seq, ack };
        let ping = Ping { stamp: !seq, spare, renew, full };
        let profile = Profile { modes: Modes::WRITE, packet_max: 4096, part_max: 4096, operation_max: u64::MAX, process, rails };
        let mut packet = header.to_bytes().to_vec();
        ping.encode(&profile, &mut packet);
        prop_assert!(packet.len() <= PACKET_MIN);
        let (read_header, body) = Header::decode(&packet).unwrap();
        let (read_ping, rest) = Ping::decode(body).unwrap();
        prop_assert_eq!((read_header, read_ping, Profile::decode(rest)), (header, ping, Some(profile)));
    }

    #[test]
    fn noise_is_refused_or_read_within_bounds(noise in vec(prop_oneof![0..20u8, any::<u8>()], 0..200)) {
        prop_assert!(Frame::read_all(&noise).0.iter().map(|(_, bytes)| bytes.len()).sum::<usize>() <= noise.len());
        let packet = [&MAGIC[..], &[VERSION], &noise].concat();
        prop_assert!(Header::decode(&packet).ok().is_none_or(|(header, _)| header.rail.index() < RAILS_MAX));
        prop_assert!(Profile::decode(&noise).is_none_or(|profile| profile.rails.len() <= RAILS_MAX));
        prop_assert!(Invitation::decode(&packet).is_err());
    }

    #[test]
    fn a_handle_keeps_what_fits_and_any_flipped_bit_is_refused(
        process in process(), rails in vec(address(), 1..=8), bit in 0..Invitation::LEN * 8,
    ) {
        let whole = invitation(process, rails);
        let mut bytes = whole.encode();
        let read = Invitation::decode(&bytes).unwrap();
        prop_assert!(whole.rails.starts_with(&read.rails) && whole.process.host.starts_with(&read.process.host));
        prop_assert_eq!((read.listener, read.process.pid), (whole.listener, whole.process.pid));
        bytes[bit / 8] ^= 1 << (bit % 8);
        prop_assert!(Invitation::decode(&bytes).is_err());
    }
}

#[test]
fn a_handle_holds_eight_ipv4_rails_or_one_of_the_longest_address() {
    let ipv4 = Address::new(&[2, 0, 9, 9, 10, 1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0]).unwrap();
    for rails in [vec![ipv4; 8], vec![Address::new(&[7; 64]).unwrap()]] {
        let bytes = invitation(Process::new(&[b'h'; 64], 1), rails.clone()).encode();
        assert_eq!(Invitation::decode(&bytes).unwrap().rails, rails);
    }
}

#[test]
fn a_handle_whose_fields_run_into_its_checksum_is_refused() {
    let mut bytes = invitation(Process::new(&[b'h'; 64], 1), vec![Address::new(&[7; 22]).unwrap()]).encode();
    // The address ends where the checksum begins. Make it two bytes longer.
    assert_eq!(bytes[92..95], [22, 22, 7]);
    bytes[92..94].fill(24);
    let sum = crc32fast::hash(&bytes[..116]);
    bytes[116..].copy_from_slice(&sum.to_le_bytes());
    assert_eq!(Invitation::decode(&bytes).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn another_wire_version_is_refused_by_name() {
    let mut bytes = invitation(Process::new(b"host", 1), vec![Address::NONE]).encode();
    bytes[4] = 9;
    let error = Invitation::decode(&bytes).unwrap_err();
    assert!(error.kind() == ErrorKind::Refused && error.to_string().contains("wire version 9"), "{error}");
    assert_eq!(Header::decode(&bytes), Err(BadPacket::Version(9)));
}

#[test]
fn the_codes_of_the_common_frames_are_theirs() {
    let frames = every_frame([0; 5], 0, RailId::default(), Address::NONE);
    let code = |wanted: fn(&Frame) -> bool| body_of(&[frames.iter().copied().find(wanted).unwrap()])[0];
    assert_eq!(code(|it| matches!(it, Frame::Advert { .. })), Frame::ADVERT);
    assert_eq!(code(|it| matches!(it, Frame::Eager { .. })), Frame::EAGER);
    assert_eq!(code(|it| matches!(it, Frame::Got { .. })), Frame::GOT);
    assert_eq!(code(|it| matches!(it, Frame::Note { .. })), Frame::NOTE);
}

/// Peers of one wire version must agree on these bytes. Changing them takes a new `VERSION`.
#[test]
fn version_7_has_not_changed() {
    let (rail, address) = (RailId::first(3).last().unwrap(), Address::new(&[1, 2, 0]).unwrap());
    let mut bytes = body_of(&every_frame([1, 300, 3, u64::MAX, 5], 0x0102_0304, rail, address));
    let (from, to, from_session, to_session) = (Incarnation([1; 8]), Incarnation([2; 8]), PeerId(3), PeerId(4));
    bytes.extend(Header { kind: Kind::Pong, rail, from, to, from_session, to_session, seq: 5, ack: 6 }.to_bytes());
    let (process, rails) = (Process::new(b"host", 7), vec![address]);
    bytes.extend(invitation(process.clone(), rails.clone()).encode());
    let profile = Profile { modes: Modes::WRITE, packet_max: 4096, part_max: 4096, operation_max: 999, process, rails };
    Ping { stamp: 8, spare: true, renew: false, full: false }.encode(&profile, &mut bytes);
    let (batch, grant) = (1, GrantId([9; 8]));
    Piece::encode_all(&[Piece { from: 2, to: 3, len: 4 }], &mut bytes);
    for note in [
        AccessNote::Write { batch, grant },
        AccessNote::Inline { batch, grant, offset: 2 },
        AccessNote::Read { batch, grant },
        AccessNote::Notify { batch, grant },
        AccessNote::Part {},
        AccessNote::Go { batch, packed: true },
        AccessNote::Coming { batch },
        AccessNote::Landed { batch },
        AccessNote::Denied { batch, reason: Denial::RANGE },
        AccessNote::Door { queue: StreamId(5), grant },
        AccessNote::Store { grant, offset: 2 },
        AccessNote::Await { grant, rooms: 3 },
        AccessNote::Signal { grant, offset: 8, amount: 4 },
        AccessNote::Mark { count: 6 },
    ] {
        note.encode(&mut bytes);
    }
    bytes.extend(Voucher { device: invitation(profile.process, profile.rails), len: 300 }.encode());
    assert_eq!((VERSION, bytes.len(), crc32fast::hash(&bytes)), (7, 930, 0x4c90_2666));
}
