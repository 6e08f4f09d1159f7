//! Whether NIXL would find the back end.

use std::path::PathBuf;

use super::finding::Check;
use super::progress::Progress;
use super::settings::variable;
use crate::env::nixl::{VARIABLE, has_nixl, plugin_directories};
use crate::installation::NIXL_BACKEND;

const CURE: &str = "for vLLM or SGLang, run eval \"$(multirail env nixl)\"";

pub(super) fn check(progress: &Progress) {
    progress.begin("asking python3 for NIXL's plugin directories");
    let chosen = variable(VARIABLE).filter(|directory| !directory.is_empty()).map(PathBuf::from);
    let of_wheels = || Vec::from_iter(plugin_directories().into_iter().filter(|directory| has_nixl(directory)));
    let directories = chosen.map_or_else(of_wheels, |directory| vec![directory]);
    if directories.is_empty() {
        let cure = format!("{CURE} in the Python environment that has NIXL");
        progress.add(Check::Nixl.note(format!("python3 has no NIXL wheel, and {VARIABLE} is not set"), cure));
    }
    for directory in directories {
        let file = directory.join(NIXL_BACKEND);
        progress.add(match file.is_file() {
            true => Check::Nixl.ok(format!("NIXL would find {}", file.display())),
            false => {
                Check::Nixl.warning(format!("NIXL searches {}, which has no {NIXL_BACKEND}", directory.display()), CURE)
            }
        });
    }
}
