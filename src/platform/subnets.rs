//! This host's subnets, as masks over the bytes of a rail's address.

use std::net::IpAddr;

use if_addrs::{IfAddr, Interface};

use super::RailInfo;
use crate::wire::{Address, Subnet};

/// Lays `netmask` over the bytes of a socket address: the family counts, and the port does not.
pub(super) fn subnet_mask(netmask: IpAddr) -> Address {
    socket_address(u16::MAX, netmask)
}

fn socket_address(family: u16, ip: IpAddr) -> Address {
    let bytes = match ip {
        IpAddr::V4(ip) => [&family.to_ne_bytes()[..], &[0; 2], &ip.octets(), &[0; 8]].concat(),
        IpAddr::V6(ip) => [&family.to_ne_bytes()[..], &[0; 6], &ip.octets(), &[0; 4]].concat(),
    };
    Address::new(&bytes).unwrap_or(Address::NONE)
}

/// The subnets of this host's interfaces that are not among `rails`.
pub(super) fn other_subnets(rails: &[RailInfo]) -> Vec<Subnet> {
    let host = if_addrs::get_if_addrs().unwrap_or_default();
    let others = host.iter().filter(|interface| rails.iter().all(|rail| rail.name != interface.name));
    let subnet = |interface: &Interface| {
        let family = if interface.ip().is_ipv4() { libc::AF_INET } else { libc::AF_INET6 } as u16;
        Subnet { address: socket_address(family, interface.ip()), mask: subnet_mask(netmask(interface)) }
    };
    others.map(subnet).collect()
}

pub(super) fn netmask(interface: &Interface) -> IpAddr {
    match &interface.addr {
        IfAddr::V4(address) => address.netmask.into(),
        IfAddr::V6(address) => address.netmask.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mask_compares_family_and_subnet_but_not_port_or_host() {
        let mask = subnet_mask("255.255.254.0".parse().unwrap());
        let address = |head: [u8; 8]| Address::new(&[head, [0; 8]].concat()).unwrap();
        let own = address([2, 0, 1, 1, 10, 0, 2, 1]);
        assert!(own.matches(&address([2, 0, 9, 9, 10, 0, 3, 7]), &mask));
        assert!(!own.matches(&address([2, 0, 1, 1, 10, 0, 4, 1]), &mask));
        assert!(!own.matches(&address([10, 0, 1, 1, 10, 0, 2, 1]), &mask));
        let wide = subnet_mask("ffff:ff00::".parse().unwrap());
        assert_eq!(wide.as_bytes()[..12], [0xff, 0xff, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 0xff, 0]);
        assert_eq!(wide.as_bytes().len(), size_of::<libc::sockaddr_in6>());
    }
}
