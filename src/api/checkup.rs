//! What `multirail doctor` needs to know of a device's insides. No part of the API.

use std::path::PathBuf;

use super::Device;
use crate::error::{Error, ErrorKind, Result};
use crate::wire::{Address, ListenerId, RAILS_MAX};

/// The libfabric file that is loaded.
pub fn libfabric_file() -> Result<PathBuf> {
    crate::fabric::ofi::location()
}

/// Whether a GPU may read a buffer while this device fills it, as it does under NCCL's LL128.
pub fn writes_in_order(device: &Device) -> bool {
    device.direct().is_ok_and(|direct| direct.ordered)
}

/// The address of each rail, as a peer learns it. This opens the device, and fails unless every rail has opened.
pub fn addresses(device: &Device) -> Result<Vec<Vec<u8>>> {
    let invitation = device.engine()?.identity.invitation(ListenerId::default(), 0);
    if invitation.rails.len() < device.info().rails.len() {
        return Err(Error::new(ErrorKind::Unavailable, format!("a rail of {} did not open", device.info().name)));
    }
    Ok(invitation.rails.iter().map(|address| address.as_bytes().into()).collect())
}

/// The paths that this device would try to a peer that has these [`addresses`]: the local rail, the remote one, and
/// whether the path is used while nothing has failed.
pub fn paths(device: &Device, theirs: &[Vec<u8>]) -> Result<Vec<(usize, usize, bool)>> {
    let theirs: Option<Vec<_>> = theirs.iter().map(|bytes| Address::new(bytes)).collect();
    let theirs = theirs.filter(|rails| rails.len() <= RAILS_MAX);
    let theirs =
        theirs.ok_or_else(|| Error::new(ErrorKind::InvalidInput, "the peer's addresses cannot be a device's"))?;
    let paths = device.engine()?.identity.paths_to(&theirs).into_iter();
    Ok(paths.map(|(path, preferred)| (path.local.index(), path.remote.index(), preferred)).collect())
}
