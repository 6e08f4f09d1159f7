//! Decides which NICs make up each device, and in what order.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::listing::Nic;
use super::tree::{Function, PciAddress, Place, Tree};
use crate::config::TopologyOptions;
use crate::wire::RAILS_MAX;

/// The NICs of one device.
#[derive(Clone, Debug)]
pub(crate) struct Group {
    /// Indices of NICs, in the order of the rails. One may come several times.
    pub(crate) rails: Vec<usize>,
    /// The GPUs that have no nearer device.
    pub(super) gpus: Vec<PciAddress>,
}

/// A NIC that has a place in the tree, with its index.
type Placed<'a> = (usize, &'a Function);

/// Every NIC gets into a group, unless the settings choose among them. None is empty.
pub(crate) fn group(tree: &Tree, nics: &[Nic], options: &TopologyOptions) -> Vec<Group> {
    let lists = if options.groups.0.is_empty() { by_distance(tree, nics) } else { as_written(nics, options) };
    finish(tree, nics, lists, options)
}

/// For a process that takes a single device. `arrange` may reorder its NICs before those beyond the limit are cut.
pub(crate) fn in_one_group(
    tree: &Tree,
    nics: &[Nic],
    options: &TopologyOptions,
    arrange: impl FnOnce(&mut Vec<usize>),
) -> Vec<Group> {
    let mut rails = match &as_written(nics, options)[..] {
        [] => (0..nics.len()).collect(),
        [only] => only.clone(),
        several => several.iter().flatten().copied().collect::<BTreeSet<_>>().into_iter().collect(),
    };
    arrange(&mut rails);
    rails.truncate(RAILS_MAX);
    finish(tree, nics, vec![rails], options)
}

/// Whether `word` of the groups setting means this NIC. libfabric adds `-rdm` to the names of EFA devices.
pub(crate) fn is_named(word: &str, name: &str, pci_address: Option<&str>) -> bool {
    let address = PciAddress::parse(word);
    word.trim_end_matches("-rdm") == name.trim_end_matches("-rdm")
        || (address.is_some() && address == pci_address.and_then(PciAddress::parse))
}

/// NICs that this host lacks are left out, so that one file serves hosts that are short of one.
fn as_written(nics: &[Nic], options: &TopologyOptions) -> Vec<Vec<usize>> {
    let find = |word: &String| nics.iter().position(|nic| nic.is_named(word));
    let lists = options.groups.0.iter().map(|words| words.iter().filter_map(find).collect::<Vec<_>>());
    lists.filter(|list| !list.is_empty()).collect()
}

/// Each GPU goes up the tree until there are NICs below it. The GPUs that stop at one place share out its NICs, less
/// those that nearer GPUs have taken.
fn by_distance(tree: &Tree, nics: &[Nic]) -> Vec<Vec<usize>> {
    let has_gpus = tree.accelerators().next().is_some();
    let place = |index: usize| nics[index].function(tree).filter(|_| has_gpus).map(|function| (index, function));
    let mut free: Vec<Placed<'_>> = (0..nics.len()).filter_map(place).collect();
    // Names depend on the order in which drivers started, and addresses only on the hardware.
    free.sort_by_key(|(_, function)| function.address);

    let mut claims = BTreeMap::<(Reverse<usize>, &[Place]), usize>::new();
    for gpu in tree.accelerators() {
        let depth = free.iter().map(|(_, nic)| gpu.closeness(nic)).max().unwrap_or(0);
        *claims.entry((Reverse(depth), &gpu.above[..depth])).or_default() += 1;
    }
    let mut lists = Vec::new();
    for ((_, place), gpus) in claims {
        let pool: Vec<_> = free.extract_if(.., |(_, nic)| nic.above.starts_with(place)).collect();
        lists.extend(share_out(&in_rail_order(pool), gpus));
    }
    lists.sort_by_key(|list| list.iter().filter_map(|&index| Some(place(index)?.1.address)).min());
    // A NIC that no GPU is near may be on another network, such as that of the storage.
    lists.extend(free.iter().map(|&(index, _)| vec![index]));
    lists.extend(share_out(&(0..nics.len()).filter(|&index| place(index).is_none()).collect::<Vec<_>>(), 1));
    lists
}

/// By address, except that the functions of EFA cards alternate, so that rail 0 is a first function on every host.
fn in_rail_order(mut pool: Vec<Placed<'_>>) -> Vec<usize> {
    let mut seen = BTreeMap::<u8, usize>::new();
    let mut turn =
        |nic: &Function| (*seen.entry(nic.place_on_card()).and_modify(|n| *n += 1).or_default(), nic.place_on_card());
    let turns: BTreeMap<_, _> = pool.iter().map(|&(index, nic)| (index, turn(nic))).collect();
    pool.sort_by_key(|(index, _)| turns[index]);
    pool.into_iter().map(|(index, _)| index).collect()
}

/// Runs that are as equal as they can be: one for each taker if there are enough NICs, and more if they would be
/// too long.
fn share_out(mut nics: &[usize], takers: usize) -> Vec<Vec<usize>> {
    let runs = takers.min(nics.len()).max(nics.len().div_ceil(RAILS_MAX));
    let take = |left| {
        let run;
        (run, nics) = nics.split_at(nics.len().div_ceil(left));
        run.to_vec()
    };
    (1..=runs).rev().map(take).collect()
}

/// Applies the rail count, and gives each GPU the nearest group that has the fewest so far.
fn finish(tree: &Tree, nics: &[Nic], lists: Vec<Vec<usize>>, options: &TopologyOptions) -> Vec<Group> {
    let fit = |list: Vec<usize>| list.iter().copied().cycle().take(options.rails.unwrap_or(list.len())).collect();
    let mut groups: Vec<_> = lists.into_iter().map(|list| Group { rails: fit(list), gpus: Vec::new() }).collect();
    let functions: Vec<_> = nics.iter().map(|nic| nic.function(tree)).collect();
    let closeness = |gpu: &Function, group: &Group| {
        group.rails.iter().filter_map(|&index| Some(gpu.closeness(functions[index]?))).max()
    };
    // Those that have a device beside them choose first.
    let mut gpus: Vec<_> = tree.accelerators().collect();
    gpus.sort_by_cached_key(|gpu| Reverse(groups.iter().map(|group| closeness(gpu, group)).max()));
    for gpu in gpus {
        if let Some(best) = groups.iter_mut().min_by_key(|group| (Reverse(closeness(gpu, group)), group.gpus.len())) {
            best.gpus.push(gpu.address);
        }
    }
    groups.iter_mut().for_each(|group| group.gpus.sort());
    groups
}
