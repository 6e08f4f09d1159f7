//! Asks the kernel about routes and neighbours. Nothing is sent on the network.

use std::net::IpAddr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with};

/// The length of `nlmsghdr`.
const HEADER_LEN: usize = 16;
/// The length of `rtmsg`, and of `ndmsg`.
const FIXED_LEN: usize = 12;

/// The interface that `ip route get TO from FROM` gives.
pub(crate) fn outgoing_interface(from: IpAddr, to: IpAddr) -> Option<u32> {
    let route = route(from, to, 0)?;
    attribute(&route, libc::RTA_OIF)?.first_chunk().copied().map(u32::from_ne_bytes)
}

/// Whether the link address of the next hop is missing, or could be lost at any moment because its probes go unanswered.
pub(crate) fn is_next_hop_in_doubt(interface: u32, from: IpAddr, to: IpAddr) -> Option<bool> {
    let (route, to) = (route(from, to, interface)?, octets(to));
    let next_hop = attribute(&route, libc::RTA_GATEWAY).unwrap_or(&to);
    let mut fixed = [0; FIXED_LEN];
    fixed[0] = family(from);
    fixed[4..8].copy_from_slice(&interface.to_ne_bytes());
    let neighbour = ask(libc::RTM_GETNEIGH, fixed, &[(libc::NDA_DST, next_hop)])?;
    Some(word(&neighbour, 8)? & (libc::NUD_PROBE | libc::NUD_INCOMPLETE | libc::NUD_FAILED) != 0)
}

/// An `interface` of 0 is any.
fn route(from: IpAddr, to: IpAddr, interface: u32) -> Option<Vec<u8>> {
    let bits = if from.is_ipv4() { 32 } else { 128 };
    let mut fixed = [0; FIXED_LEN];
    fixed[..3].copy_from_slice(&[family(from), bits, bits]);
    let (from, to, interface) = (octets(from), octets(to), interface.to_ne_bytes());
    ask(libc::RTM_GETROUTE, fixed, &[(libc::RTA_SRC, &from), (libc::RTA_DST, &to), (libc::RTA_OIF, &interface)])
}

/// Returns the reply without its header. Each value's length must be a multiple of 4.
fn ask(question: u16, fixed: [u8; FIXED_LEN], attributes: &[(u16, &[u8])]) -> Option<Vec<u8>> {
    let mut request = [&[0; HEADER_LEN][..], &fixed].concat();
    for &(kind, value) in attributes {
        request.extend([4 + value.len() as u16, kind].map(u16::to_ne_bytes).concat());
        request.extend(value);
    }
    let len = request.len() as u32;
    request[..4].copy_from_slice(&len.to_ne_bytes());
    request[4..8].copy_from_slice(&[question, libc::NLM_F_REQUEST as u16].map(u16::to_ne_bytes).concat());

    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None).ok()?;
    send(&socket, &request, SendFlags::empty()).ok()?;
    let mut reply = [0; 1024];
    let (len, _) = recv(&socket, &mut reply, RecvFlags::DONTWAIT).ok()?;
    reply.get(HEADER_LEN..len).filter(|_| word(&reply, 4) != Some(libc::NLMSG_ERROR as u16)).map(<[u8]>::to_vec)
}

fn attribute(reply: &[u8], kind: u16) -> Option<&[u8]> {
    let mut rest = reply.get(FIXED_LEN..)?;
    while word(rest, 2)? != kind {
        rest = rest.get(usize::from(word(rest, 0)?).next_multiple_of(4).max(4)..)?;
    }
    rest.get(4..word(rest, 0)?.into())
}

fn word(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_ne_bytes)
}

fn family(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::Command;

    use super::*;

    #[test]
    fn a_next_hop_is_in_doubt_while_it_is_probed_be_it_the_host_or_a_router() {
        let in_own_namespace = || {
            // SAFETY: it changes only this thread's network namespace.
            if unsafe { libc::unshare(libc::CLONE_NEWNET) } != 0 {
                return writeln!(std::io::stderr(), "*** SKIPPED: the test of next hops needs root ***").unwrap();
            }
            let ip = |words: &str| assert!(Command::new("ip").args(words.split(' ')).status().unwrap().success());
            ip("link add near index 7 up type veth peer name far");
            ip("link set far up");
            ip("address add 10.9.0.1/24 dev near");
            ip("route add 10.8.0.0/24 via 10.9.0.2");
            ip("ntable change name arp_cache dev near retrans 600000");
            for (state, is_in_doubt) in [("reachable", false), ("probe", true), ("stale", false), ("failed", true)] {
                ip(&format!("neighbour replace 10.9.0.2 dev near lladdr 2:0:0:0:0:2 nud {state}"));
                for to in [[10, 9, 0, 2], [10, 8, 0, 5]] {
                    assert_eq!(is_next_hop_in_doubt(7, [10, 9, 0, 1].into(), to.into()), Some(is_in_doubt), "{state}");
                }
            }
        };
        std::thread::spawn(in_own_namespace).join().unwrap();
    }
}
