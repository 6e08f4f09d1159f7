//! What the targets in `fuzz/` run. The tests here run the same code on seeded noise.
#![cfg_attr(not(fuzzing), allow(unreachable_pub, reason = "exported only to the fuzzer"))]

use std::time::Duration;

use super::World;
use super::cluster::NodeSpec;
use super::flow::{Flow, Message};
use crate::actors::{AccessMsg, Backing, DeviceMsg, Granted, Msg, Rights, WindowTerms};
use crate::config::Config;
use crate::memory::Lease;
use crate::request::Promise;
use crate::wire::{GrantId, Header, Invitation, Kind, RegionId, Voucher};

/// Feeds a device packets in its peer's name, while it has streams both ways with work in flight.
/// It may drop the peer, but must not panic or write outside a buffer.
///
/// The first byte picks the protocol. Each packet is then a byte for its kind, one for its length, and its body.
pub fn frames(input: &[u8]) {
    let Some((&protocol, mut input)) = input.split_first() else { return };
    let (mut world, mut spec) = (World::new(1), NodeSpec::plain(&[1e6; 2]));
    (spec.abilities.write, spec.abilities.write_notice) = (protocol % 3 < 2, protocol % 3 == 0);
    (spec.tunables.eager_limit, spec.tunables.stripe_min) = (Some(50), 256);
    spec.tunables.peer_timeout = Some(Duration::from_millis(500));
    let [peer, victim] = [(); 2].map(|()| world.cluster.add_node(&spec));
    let messages = [600, 10, 900, 600].map(|len| Message { tag: 0, len, room: 700, grouped: false }).to_vec();
    for nodes in [[peer, victim], [victim, peer]] {
        world.flows.push(Flow::open(&mut world.cluster, nodes, [4, 4], messages.clone()));
    }
    let granted = Lease::owned(RegionId(1), vec![0; 1000]).whole();
    world.cluster.network.lock().lent.entry(RegionId(1)).or_default().push(0..1000);
    granted.memory().inspect(|&memory| _ = world.cluster.ask(victim, |done| DeviceMsg::Register(memory.clone(), done)));
    let window = Some(WindowTerms { landing: Backing::Registered, words: None });
    let grant = AccessMsg::Grant(
        GrantId([0; 8]),
        Granted { window, region: granted, rights: Rights::ReadWrite, base: 0, holds: None },
        Promise::unheeded(),
    );
    world.cluster.send(victim, Msg::Access(grant));
    world.run_for(Duration::from_micros(400));
    world.cluster.crash(peer);
    world.cluster.network.lock().trusts_peers = false;
    world.cluster.idle_for(Duration::from_millis(30));

    // The victim's last ping says what it expects next.
    let nic = world.cluster.nodes[victim].nics[0];
    let last = world.cluster.network.lock().nics[nic].last_head.clone();
    let (sent, _) = Header::decode(&last).expect("the victim has pinged");
    let (from, to, from_session, to_session) = (sent.to, sent.from, sent.to_session, sent.from_session);
    let mut header = Header { from, to, from_session, to_session, seq: sent.ack, ack: 0, ..sent };
    while let Some((&[kind, len], rest)) = input.split_first_chunk() {
        let (body, rest) = rest.split_at(usize::from(len).min(rest.len()));
        let kinds = [Kind::Data, Kind::Data, Kind::Data, Kind::Ping, Kind::Pong, Kind::Forgotten];
        let mut packet = Vec::new();
        if let Some(&kind) = kinds.get(usize::from(kind % 7)) {
            packet.extend(Header { kind, ..header }.to_bytes());
            header.seq += u64::from(kind == Kind::Data);
        }
        packet.extend(body);
        world.cluster.network.lock().inject(nic, packet);
        world.cluster.idle_for(Duration::from_micros(100));
        input = rest;
    }
    world.cluster.idle_for(Duration::from_millis(700));
}

/// Whatever is taken for a handle or token must survive being passed on.
pub fn handles(input: &[u8]) {
    // A fuzzer cannot guess a checksum, so it is given the right one.
    let mut summed = input.to_vec();
    summed.resize(Invitation::LEN - 4, 0);
    summed.extend(crc32fast::hash(&summed).to_le_bytes());
    let mut token = [&summed, input.get(Invitation::LEN..).unwrap_or_default()].concat();
    token.extend(crc32fast::hash(&token).to_le_bytes());
    for bytes in [input, &summed, &token] {
        if let Ok(handle) = Invitation::decode(bytes) {
            assert_eq!(Invitation::decode(&handle.encode()).ok(), Some(handle));
        }
        if let Ok(token) = Voucher::decode(bytes) {
            assert_eq!(token.encode(), bytes);
        }
    }
    if let Ok(handle) = String::from_utf8_lossy(input).parse::<crate::Handle>() {
        assert_eq!(handle.to_string().parse().ok(), Some(handle));
    }
}

/// Whatever is taken for a file, or for one setting, must print as a file that is taken too.
pub fn configuration(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let mut set = Config::default();
    let (key, value) = text.split_once('=').unwrap_or_default();
    for config in [Config::from_toml(&text, "input"), set.set(key, value).map(|()| set)].into_iter().flatten() {
        let printed = config.to_string();
        Config::from_toml(&printed, "printed").unwrap_or_else(|error| panic!("{error}\n{printed}"));
    }
}

#[test]
fn seeded_noise_panics_no_fuzz_target() {
    for seed in 0..1000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        // Mostly small numbers of up to eight bytes, which is what ids, codes and lengths are.
        let mut noise = Vec::new();
        for _ in 0..rng.usize(..300) {
            noise.push(rng.u8(..) >> [7, 7, 4, 3, 0][rng.usize(..5)]);
            noise.resize(noise.len() + [0, 0, 0, 1, 3, 7][rng.usize(..6)], 0);
        }
        frames(&noise);
        handles(&[b"MRAL\x04", &*noise].concat());
        configuration(&noise);
    }
}
