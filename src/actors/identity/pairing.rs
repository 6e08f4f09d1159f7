//! Which pairs of rails are worth trying as paths.

use crate::actors::identity::Identity;
use crate::actors::message::PathId;
use crate::wire::{Address, RailId};

/// Lists the candidates, each with whether it is preferred. The others stand by.
///
/// An answered ping does not show which wire it took: Linux routes a packet out of whichever
/// interface has the destination's subnet. So rails that share a subnet pair only with each other,
/// and the rails that share none form one more group. Within a group they pair off in order, the
/// shorter side going round again, so that every rail has a path and both peers prefer the same.
/// A remote rail on the subnet of an interface that was left out is used only if all of them are.
pub(super) fn candidates(own: &Identity, theirs: &[Address]) -> Vec<(PathId, bool)> {
    let (locals, remotes) = (RailId::first(own.rails.len()), RailId::first(theirs.len()));
    let near = |local: RailId, remote: RailId| {
        own.profile.rails[local.index()].matches(&theirs[remote.index()], &own.rails[local.index()].subnet_mask)
    };
    let neighbours = |local| remotes.clone().filter(|&remote| near(local, remote)).collect::<Vec<_>>();
    let mut far: Vec<_> = remotes.clone().filter(|&remote| !locals.clone().any(|local| near(local, remote))).collect();
    let detours =
        |remote: &RailId| own.other_subnets.iter().any(|it| it.address.matches(&theirs[remote.index()], &it.mask));
    if far.iter().filter(|remote| detours(remote)).count() < theirs.len() {
        far.retain(|remote| !detours(remote));
    }

    let mut paths = Vec::new();
    for local in locals.clone() {
        let near_ones = neighbours(local);
        let peers: Vec<_> = locals.clone().filter(|&other| neighbours(other) == near_ones).collect();
        let rank = peers.iter().position(|&other| other == local).unwrap_or(0);
        let group = if near_ones.is_empty() { &far } else { &near_ones };
        let shorter = peers.len().min(group.len());
        let pairs = group.iter().enumerate();
        paths.extend(pairs.map(|(place, &remote)| (PathId { local, remote }, place % shorter == rank % shorter)));
    }
    paths
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::actors::identity::RailIdentity;
    use crate::wire::{Incarnation, Modes, Process, Profile, Subnet};

    const LEFT_OUT: u8 = 77;

    /// Each rail is given as its subnet. Returns the preferred pairs, and the count of all.
    fn pair(own: &[u8], theirs: &[u8]) -> (Vec<(usize, usize)>, usize) {
        let addresses = |subnets: &[u8], host| subnets.iter().map(|&it| Address::new(&[it, host]).unwrap()).collect();
        let subnet_mask = Address::new(&[255, 0]).unwrap();
        let rails = vec![
            RailIdentity {
                name: String::new(),
                subnet_mask,
                inbound: Address::NONE,
                outbound: None,
                lasting_loss: false
            };
            own.len()
        ];
        let (modes, process) = (Modes::TAGGED, Process::new(b"", 0));
        let profile =
            Profile { modes, packet_max: 0, part_max: 0, operation_max: 0, process, rails: addresses(own, 1) };
        let other_subnets = vec![Subnet { address: Address::new(&[LEFT_OUT, 1]).unwrap(), mask: subnet_mask }];
        let theirs: Vec<Address> = addresses(theirs, 2);
        let all = candidates(
            &Identity {
                incarnation: Incarnation::default(),
                profile,
                costly_packets: false,
                pieces_max: 1,
                batches: false,
                rails,
                other_subnets,
            },
            &theirs,
        );
        (all.iter().filter(|it| it.1).map(|(path, _)| (path.local.index(), path.remote.index())).collect(), all.len())
    }

    #[test]
    fn subnets_decide_whatever_the_order() {
        assert_eq!(pair(&[1, 2, 3], &[3, 1]), (vec![(0, 1), (2, 0)], 2));
    }

    #[test]
    fn one_subnet_uses_every_rail_of_both_sides() {
        assert_eq!(pair(&[1, 1], &[1, 1, 1]), (vec![(0, 0), (0, 2), (1, 1)], 6));
        assert_eq!(pair(&[1, 1, 1], &[1, 1]), (vec![(0, 0), (1, 1), (2, 0)], 6));
    }

    #[test]
    fn nothing_goes_through_an_interface_that_was_left_out_unless_it_must() {
        assert_eq!(pair(&[1, 2], &[2, LEFT_OUT]), (vec![(1, 0)], 1));
        assert_eq!(pair(&[1], &[LEFT_OUT]), (vec![(0, 0)], 1));
    }

    #[test]
    fn routed_rails_pair_off_in_order() {
        assert_eq!(pair(&[1, 2, 9], &[9, 3, 4]), (vec![(0, 1), (1, 2), (2, 0)], 5));
    }
}
