//! What NIXL needs. It searches one directory: `NIXL_PLUGIN_DIR`, or else the one that holds its own back ends.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::shell::{Exports, quoted, text, variable};
use crate::installation::{NIXL_BACKEND, command_directory};
use crate::{Result, console};

pub(crate) const VARIABLE: &str = "NIXL_PLUGIN_DIR";

/// Prints the `plugins` directory of each NIXL wheel on Python's path, with a NUL after each.
const LIST_PLUGIN_DIRECTORIES: &str = "
import sys
sys.path = [entry for entry in sys.path if entry]
import glob
for entry in sys.path:
    for found in sorted(glob.glob(glob.escape(entry) + '/.nixl*.mesonpy.libs/plugins')):
        print(found, end='\\0')
";

/// `is_named` if the user has asked for NIXL in particular.
pub(super) fn export(directory: &Path, is_named: bool, exports: &mut Exports) -> Result<()> {
    let has_backend = |directory: &Path| directory.join(NIXL_BACKEND).is_file();
    let backend = directory.join(NIXL_BACKEND);
    let link_into =
        |other: &Path| -> Result<String> { Ok(format!("ln -sf {} {}", quoted(text(&backend)?), quoted(text(other)?))) };

    let chosen = variable(VARIABLE)?.map(PathBuf::from);
    if let Some(chosen) = chosen.filter(|chosen| chosen != directory) {
        if !has_backend(&chosen) {
            let cure = link_into(&chosen)?;
            console::note(format_args!(
                "warning: kept your {VARIABLE}, where NIXL will not find multirail; run: {cure}"
            ));
        }
        return Ok(());
    }

    // The wheel of multirail puts the back end among NIXL's own, whichever of the two is installed first.
    // With no NIXL wheel yet, the variable would hide the back ends of one that comes later.
    let mut own_directories = plugin_directories();
    own_directories.retain(|own| !is_named || has_nixl(own));
    match own_directories.iter().find(|own| !has_backend(own)) {
        None if !own_directories.is_empty() => return Ok(()),
        None => {}
        Some(own) => console::note(format_args!(
            "warning: {VARIABLE} hides NIXL's own back ends, such as UCX; to have both, run: {} && unset {VARIABLE}",
            link_into(own)?
        )),
    }
    exports.set(VARIABLE, text(directory)?);
    Ok(())
}

/// False for a directory that only our own wheel has made.
pub(crate) fn has_nixl(plugin_directory: &Path) -> bool {
    plugin_directory.read_dir().into_iter().flatten().flatten().any(|entry| entry.file_name() != NIXL_BACKEND)
}

/// Asks the Python of the virtual environment that this command is in, or else the one on `PATH`.
/// With no Python there is no wheel of NIXL, and the list is empty.
pub(crate) fn plugin_directories() -> Vec<PathBuf> {
    let beside = command_directory().ok().filter(|bin| bin.with_file_name("pyvenv.cfg").is_file());
    let python = beside.unwrap_or_default().join("python3");
    let listed = Command::new(python).args(["-c", LIST_PLUGIN_DIRECTORIES]).output();
    let listed = listed.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&listed).split_terminator('\0').map(PathBuf::from).collect()
}
