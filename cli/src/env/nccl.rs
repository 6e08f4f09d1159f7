//! What NCCL needs. Releases before 2.21 take no path in `NCCL_NET_PLUGIN`, so the loader has to find the plugin.

use std::path::Path;

use super::shell::{Exports, variable};
use crate::{Result, console};

pub(crate) const OURS: &str = "multirail";
/// aws-ofi-nccl's names. It answers to them all, and so does multirail.
pub(crate) const LIBFABRIC_NAMES: [&str; 3] = ["Libfabric", "AWS Libfabric", "OFI"];

pub(crate) fn is_among(name: &str, names: &[&str]) -> bool {
    names.iter().any(|known| known.eq_ignore_ascii_case(name))
}

pub(super) fn export(directory: &Path, exports: &mut Exports) -> Result<()> {
    exports.put_first("LD_LIBRARY_PATH", directory, variable("LD_LIBRARY_PATH")?.as_deref())?;

    // The two must agree: NCCL does not start if no plugin answers to `NCCL_NET`. So if the user has pointed
    // either elsewhere, the other is left alone too.
    let (plugin, network) = (variable("NCCL_NET_PLUGIN")?, variable("NCCL_NET")?);
    let is_our_network = |network: &str| network.eq_ignore_ascii_case(OURS) || is_among(network, &LIBFABRIC_NAMES);
    match (plugin.as_deref(), network.as_deref()) {
        (Some(plugin), _) if !plugin.contains(OURS) => note_kept("NCCL_NET_PLUGIN", plugin),
        (_, Some(network)) if !is_our_network(network) => note_kept("NCCL_NET", network),
        (plugin, network) => {
            exports.set("NCCL_NET_PLUGIN", plugin.unwrap_or(OURS));
            exports.set("NCCL_NET", network.unwrap_or(OURS));
        }
    }
    Ok(())
}

fn note_kept(name: &str, value: &str) {
    console::note(format_args!(
        "warning: kept your {name}={value}, so NCCL may not use multirail; to use it, `unset {name}` and run this again"
    ));
}
