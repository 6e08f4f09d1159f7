//! Spreads the ranks of one host over its NICs.
//!
//! A rank stripes large messages over all of its rails, but small ones take the first. So each rank
//! puts first the near NIC that the fewest others have put first. They count each other by claims
//! rather than by rank, which works however the launcher lays them out, and between jobs.

use std::os::unix::net::UnixDatagram;

use super::cores::claim_name;
use super::sysfs;
use super::topology::Nic;

/// Ranks beyond this many for each NIC are not spread.
const RANKS_PER_NIC_MAX: usize = 1024;

/// Reorders `rails`, which are indices of `nics`, for a rank that runs on the cores `allowed`. The result holds its
/// place.
pub(super) fn arrange(rails: &mut Vec<usize>, nics: &[Nic], allowed: &[usize]) -> Option<UnixDatagram> {
    let is_near = |&index: &usize| {
        let path = nics[index].pci_path.as_deref();
        path.is_some_and(|path| sysfs::near_cores(path).iter().any(|core| allowed.contains(core)))
    };
    take_seat("multirail-nic", rails, is_near, |&index| &nics[index].info.name)
}

fn take_seat<'a, T>(
    scope: &str,
    rails: &mut Vec<T>,
    is_near: impl Fn(&T) -> bool,
    name: impl Fn(&T) -> &'a str,
) -> Option<UnixDatagram> {
    if rails.len() < 2 {
        return None;
    }
    let (mut near, mut far): (Vec<_>, Vec<_>) = rails.drain(..).partition(is_near);
    if near.is_empty() {
        near.append(&mut far);
    }
    let seat = (0..RANKS_PER_NIC_MAX * near.len()).find_map(|seat| {
        let (round, first) = (seat / near.len(), seat % near.len());
        Some((first, claim_name(&format!("{scope}-{round}-{}", name(&near[first])))?))
    });
    near.rotate_left(seat.as_ref().map_or(0, |&(first, _)| first));
    rails.extend(near.into_iter().chain(far));
    seat.map(|(_, claim)| claim)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rank is given as the NICs that are near it, of a, b, c and d. Returns each one's order.
    fn orders<const N: usize>(ranks: [&str; N]) -> [String; N] {
        let scope = format!("multirail-test-{}", fastrand::u64(..));
        let seated = ranks.map(|near| {
            let mut rails = vec!["a", "b", "c", "d"];
            (take_seat(&scope, &mut rails, |rail| near.contains(rail), |rail| *rail), rails.concat())
        });
        seated.map(|(_, order)| order)
    }

    #[test]
    fn ranks_take_their_near_nics_in_turn_and_keep_the_far_ones_last() {
        assert_eq!(orders(["ab", "cd", "ab", "cd", "ab"]), ["abcd", "cdab", "bacd", "dcab", "abcd"]);
    }

    #[test]
    fn with_no_topology_ranks_take_all_nics_in_turn() {
        assert_eq!(orders([""; 5]), ["abcd", "bcda", "cdab", "dabc", "abcd"]);
    }
}
