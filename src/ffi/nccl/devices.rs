//! The devices as NCCL numbers them: the runtime's own, and then those that `makeVDevice` has added.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::{CString, c_int};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::bandwidth::MERGE_LEVEL;
use super::lifecycle::Plugin;
use super::listing::Namer;
use super::setup::Id;
use super::status::{Failure, Outcome, Status, entry_that_may_fail, put};
use crate::api::Device;

/// The size of NCCL's own device tables.
const PHYSICAL_MAX: usize = 128;
/// Before 2.27, NCCL asks for one in place of each physical device.
const VIRTUAL_MAX: usize = PHYSICAL_MAX;

/// A device's properties that are not the runtime's to know.
pub(super) struct Labels {
    pub(super) name: CString,
    pub(super) pci_path: Option<CString>,
    /// The physical devices that it consists of.
    pub(super) members: Vec<c_int>,
}

/// Never freed, since NCCL keeps the strings.
type Listed = &'static (Device, Labels);

pub(super) struct Devices {
    physical: Vec<Listed>,
    added: Mutex<Added>,
    namer: Namer,
}

#[derive(Default)]
struct Added {
    /// In order of index.
    list: Vec<Listed>,
    /// How many of those `devices` counts.
    counted: usize,
    /// By members, so that merging them again opens no more endpoints.
    merged: BTreeMap<Vec<c_int>, Listed>,
    contexts: BTreeSet<Id>,
}

impl Devices {
    pub(super) fn new(devices: &[Device], namer: Namer) -> Self {
        let list = |(device, index): (&Device, _)| listed(device.clone(), vec![index], &namer);
        let physical = devices.iter().take(PHYSICAL_MAX).zip(0..).map(list).collect();
        Self { physical, added: Mutex::default(), namer }
    }

    pub(super) fn count(&self) -> usize {
        self.physical.len() + self.added().counted
    }

    pub(super) fn physical_count(&self) -> usize {
        self.physical.len()
    }

    pub(super) fn get(&self, index: c_int) -> Outcome<Listed> {
        let find = |index: usize| {
            self.physical.get(index).copied().or_else(|| self.added().list.get(index - self.physical.len()).copied())
        };
        let absent = || Failure::argument(format!("there is no device {index}; this host has {}", self.count()));
        usize::try_from(index).ok().and_then(find).ok_or_else(absent)
    }

    pub(super) fn enter(&self, context: Id) {
        self.added().contexts.insert(context);
    }

    /// After its last context NCCL unloads the plugin, and on the next load takes all that `devices` counts for
    /// physical. The virtual ones stay valid meanwhile, as `NCCL_NET_PLUGIN_REF_COUNT` can prevent the unloading.
    pub(super) fn leave(&self, context: Id) {
        let mut added = self.added();
        if added.contexts.remove(&context) && added.contexts.is_empty() {
            added.counted = 0;
        }
    }

    /// Adds a device with the rails of those `offered`, and gives its index.
    fn add(&self, offered: &[c_int], members_max: usize) -> Outcome<usize> {
        // NCCL 2.28 may take a virtual device for a physical one, and offer it beside its own members.
        let mut members = Vec::new();
        for &index in offered {
            let new: Vec<_> = self.get(index)?.1.members.iter().filter(|member| !members.contains(*member)).collect();
            members.extend(new);
        }
        let mut added = self.added();
        if members.len() > members_max || added.counted.max(added.merged.len()) == VIRTUAL_MAX {
            let limits = format!("there may be {VIRTUAL_MAX} virtual devices, of {members_max} members each");
            return Err(Failure::argument(limits));
        }
        let device = match (&members[..], added.merged.get(&members)) {
            (&[only], _) => self.physical[only as usize],
            (_, Some(&known)) => known,
            _ => {
                let devices: Vec<_> = members.iter().map(|&index| &self.physical[index as usize].0).collect();
                check_placeable(&devices)?;
                let merged = listed(devices[0].merged_with(&devices[1..])?, members.clone(), &self.namer);
                added.merged.insert(members, merged);
                merged
            }
        };
        let place = added.counted;
        added.list.splice(place.., [device]);
        added.counted += 1;
        Ok(self.physical.len() + place)
    }

    fn added(&self) -> MutexGuard<'_, Added> {
        self.added.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// NCCL puts a virtual device where its members meet on the PCI tree, and loses it if the first is not on that tree.
/// Forced merges of such devices have been made at `init`, so this refuses those that it asks for by their distance.
fn check_placeable(members: &[&Device]) -> Outcome {
    let first = members[0].info();
    if first.pci_path.is_some() || env::var(MERGE_LEVEL).is_ok_and(|level| level == "LOC") {
        return Ok(());
    }
    let name = &first.name;
    Err(Failure::argument(format!("{name} has no PCI path, so NCCL would lose the merged device; use topology.groups")))
}

fn listed(device: Device, members: Vec<c_int>, namer: &Namer) -> Listed {
    let (info, c_string) = (device.info(), |text: &str| CString::new(text.replace('\0', "")).unwrap_or_default());
    let (name, pci_path) = (c_string(&namer.name(&device)), info.pci_path.as_deref().map(c_string));
    let labels = Labels { name, pci_path, members };
    Box::leak(Box::new((device, labels)))
}

/// `ncclNetVDeviceProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Members<const ROOM: usize> {
    count: c_int,
    indices: [c_int; ROOM],
}

impl<const ROOM: usize> Members<ROOM> {
    pub(super) fn new(members: &[c_int]) -> Self {
        let indices = std::array::from_fn(|place| members.get(place).copied().unwrap_or(0));
        Self { count: members.len().min(ROOM) as c_int, indices }
    }
}

/// A refusal is never `ncclInvalidUsage`, which NCCL 2.24 and 2.25 do not survive.
pub(super) unsafe extern "C" fn make_vdevice<const ROOM: usize>(
    index: *mut c_int,
    members: *const Members<ROOM>,
) -> Status {
    entry_that_may_fail("makeVDevice", || {
        let devices = &Plugin::get()?.devices;
        if index.is_null() {
            return Err(Failure::null("d"));
        }
        // SAFETY: NCCL's contract; each table names the room that its version has.
        let Members { count, indices } = unsafe { members.as_ref() }.ok_or_else(|| Failure::null("props"))?;
        let offered = usize::try_from(*count).ok().filter(|&count| count > 0).and_then(|count| indices.get(..count));
        let wrong = || Failure::argument(format!("a virtual device has 1 to {ROOM} members, not {count}"));
        let added = devices.add(offered.ok_or_else(wrong)?, ROOM)?;
        // SAFETY: NCCL's contract.
        unsafe { put("d", index, added as c_int) }
    })
}
