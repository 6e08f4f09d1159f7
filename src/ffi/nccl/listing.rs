//! Which devices NCCL is shown, and by what names.
//!
//! NCCL's topology has one entry for each name. From 2.29.7 its own InfiniBand devices come first, and a device of
//! ours with the same name would take on their speed and GPU Direct flag. It also has no place for a virtual device
//! whose members have no PCI path. The user's variables name devices as `multirail info` does, so they are translated.

use std::path::Path;
use std::{env, fs};

use slog::{Logger, info};

use super::bandwidth;
use crate::api::Device;
use crate::variables;

const FORCE_MERGE: &str = "NCCL_NET_FORCE_MERGE";
const BOOTSTRAP_DEVICE: &str = "NCCL_OOB_NET_IFNAME";

/// Ends a name that NCCL may have for a device of its own.
const SUFFIX: &str = "-mr";
/// The longest name that NCCL can read from a variable.
const NAME_MAX: usize = 63;

/// The first version of the table that has `makeVDevice`, and that of 2.29.7.
const MERGES_FROM: u32 = 9;
const COLLIDES_FROM: u32 = 11;

/// Chooses the names that NCCL is given.
#[derive(Default)]
pub(super) struct Namer {
    avoids_collisions: bool,
    /// The text of the user's topology file.
    topology: String,
}

impl Namer {
    pub(super) fn new(version: u32) -> Self {
        let avoids_collisions = version >= COLLIDES_FROM;
        // Reading a pipe would leave nothing for NCCL.
        let file = bandwidth::users_file().filter(|file| avoids_collisions && file.is_file());
        Self { avoids_collisions, topology: file.and_then(|file| fs::read_to_string(file).ok()).unwrap_or_default() }
    }

    pub(super) fn name(&self, device: &Device) -> String {
        let info = device.info();
        let is_rdma_device = |name: &String| Path::new("/sys/class/infiniband").join(name).exists();
        let may_collide = info.provider.starts_with("verbs") || info.rails.iter().all(|it| is_rdma_device(&it.name));
        // What the file says under that name is meant for this device.
        let is_described = self.topology.contains(&format!("name=\"{}\"", info.name));
        let has_room = info.name.len() + SUFFIX.len() <= NAME_MAX;
        let renames = self.avoids_collisions && may_collide && has_room && !is_described;
        format!("{}{}", info.name, if renames { SUFFIX } else { "" })
    }
}

/// Gives the devices that NCCL is to take for physical, and makes its variables fit them.
pub(super) fn arrange(devices: &[Device], version: u32, namer: &Namer, log: &Logger) -> Vec<Device> {
    // For each of `devices`, the one that it is part of.
    let mut shown = devices.to_vec();
    if let Some(groups) = env::var(FORCE_MERGE).ok().filter(|_| version >= MERGES_FROM) {
        let kept = groups.split(';').filter(|group| !merge_if_off_pci(group, devices, &mut shown, log));
        let kept = Vec::from_iter(kept.map(|group| translate(group, devices, namer))).join(";");
        if kept != groups {
            rewrite(log, FORCE_MERGE, Some(&*kept).filter(|kept| !kept.is_empty()));
        }
    }
    if let Ok(wanted) = env::var(BOOTSTRAP_DEVICE) {
        let meant = devices.iter().position(|device| selects(&wanted, &device.info().name));
        let found = shown.iter().map(|device| namer.name(device)).find(|name| selects(&wanted, name));
        let meant = meant.map(|at| namer.name(&shown[at])).filter(|name| name.len() <= NAME_MAX);
        if let Some(name) = meant.filter(|name| Some(name) != found.as_ref()) {
            rewrite(log, BOOTSTRAP_DEVICE, Some(&format!("={name}")));
        }
    }
    let is_first = |&(at, device): &(usize, &Device)| shown[..at].iter().all(|it| it.info().name != device.info().name);
    shown.iter().enumerate().filter(is_first).map(|(_, device)| device.clone()).collect()
}

/// Makes a merge that NCCL would lose, and says whether it has. A group that is wrong is left for NCCL to refuse.
fn merge_if_off_pci(group: &str, devices: &[Device], shown: &mut [Device], log: &Logger) -> bool {
    let is_member = |&at: &usize| names(group).any(|name| name == shown[at].info().name);
    let places = Vec::from_iter((0..devices.len()).filter(is_member));
    let members = Vec::from_iter(places.iter().map(|&at| &devices[at]));
    let is_off_pci = members.iter().any(|device| device.info().pci_path.is_none());
    if members.len() < 2 || members.len() != names(group).count() || !is_off_pci {
        return false;
    }
    let Ok(merged) = members[0].merged_with(&members[1..]) else { return false };
    info!(log, "made device {}, since NCCL cannot merge devices that have no PCI path", merged.info().name);
    places.into_iter().for_each(|at| shown[at] = merged.clone());
    true
}

/// The names in a list such as `mlx5_0:1,mlx5_1`.
fn names(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').filter_map(|entry| entry.split(':').next()).filter(|name| !name.is_empty())
}

fn translate(list: &str, devices: &[Device], namer: &Namer) -> String {
    let translate_entry = |entry: &str| {
        let (name, port) = entry.split_at(entry.find(':').unwrap_or(entry.len()));
        let device = devices.iter().find(|device| device.info().name == name);
        device.map_or(entry.into(), |device| namer.name(device) + port)
    };
    Vec::from_iter(list.split(',').map(translate_entry)).join(",")
}

/// Whether NCCL takes `name` for a list of prefixes, or of whole names after `=`, which a `^` turns round.
fn selects(list: &str, name: &str) -> bool {
    let (inverse, list) = list.strip_prefix('^').map_or((false, list), |rest| (true, rest));
    let (exact, list) = list.strip_prefix('=').map_or((false, list), |rest| (true, rest));
    names(list).any(|entry| if exact { name == entry } else { name.starts_with(entry) }) != inverse
}

fn rewrite(log: &Logger, name: &str, value: Option<&str>) {
    variables::replace(name, value);
    match value {
        Some(value) => info!(log, "set {name}={value}, to name the same devices as NCCL sees them"),
        None => info!(log, "unset {name}, since its devices are merged already"),
    }
}
