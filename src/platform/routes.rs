//! Finds rails whose traffic Linux sends out of another interface, as it does when two share a subnet.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use if_addrs::{IfAddr, Interface};

use crate::netlink::outgoing_interface;

pub(super) const DETOURED: &str = "its traffic would leave by another rail";

/// The routing table that the cure gives an interface is this plus its index, which keeps clear of Linux's own.
const TABLE_BASE: u32 = 1000;

/// A rail that adds neither speed nor safety, because its traffic takes another's link.
#[derive(Clone, Debug)]
pub struct Detour {
    /// Which interface it leaves by.
    pub fault: String,
    /// The commands that give it a route of its own.
    pub cure: String,
    pub(super) leaves_by: String,
}

pub(super) fn detour(interface: &Interface, host: &[Interface]) -> Option<Detour> {
    let (name, ip, index) = (&interface.name, interface.ip(), interface.index?);
    let (prefix, member) = subnet(interface);
    let network = member(0)?;
    let sharers = host.iter().filter(|other| other.index != Some(index) && subnet(other).1(0) == Some(network));
    let neighbour = (1..).map_while(member).find(|&address| host.iter().all(|own| own.ip() != address))?;
    let taken = sharers.clone().next().and_then(|_| outgoing_interface(ip, neighbour))?;
    let other = &sharers.into_iter().find(|other| other.index == Some(taken))?.name;

    let table = TABLE_BASE + index;
    let (tool, arp) = match ip {
        IpAddr::V4(_) => ("ip", "; sysctl net.ipv4.conf.all.arp_ignore=1 net.ipv4.conf.all.arp_announce=2"),
        IpAddr::V6(_) => ("ip -6", ""),
    };
    let fault = format!("{name} is no rail of its own: its traffic leaves by {other}, which is on the same subnet");
    let cure = format!(
        "give it another subnet, or run `{tool} route add {network}/{prefix} dev {name} table {table}; \
         {tool} rule add from {ip} table {table}{arp}`"
    );
    Some(Detour { fault, cure, leaves_by: other.clone() })
}

/// The length of the interface's prefix, and the subnet's addresses by their number.
fn subnet(interface: &Interface) -> (u8, impl Fn(u32) -> Option<IpAddr> + Copy) {
    let (prefix, ip, mask, v4) = match &interface.addr {
        IfAddr::V4(it) => (it.prefixlen, it.ip.to_bits().into(), it.netmask.to_bits().into(), true),
        IfAddr::V6(it) => (it.prefixlen, it.ip.to_bits(), it.netmask.to_bits(), false),
    };
    let member = move |number: u32| {
        let bits: u128 = ip & mask | u128::from(number);
        let address = if v4 { Ipv4Addr::from_bits(bits as u32).into() } else { Ipv6Addr::from_bits(bits).into() };
        (u128::from(number) & mask == 0).then_some(address)
    };
    (prefix, member)
}
