//! What Open MPI needs to find the component. Selecting it is left to each job.

use std::path::Path;
use std::process::Command;

use super::shell::{Exports, variable};
use crate::installation::OPEN_MPI_COMPONENT;
use crate::{Result, console};

const VARIABLE: &str = "OMPI_MCA_mca_base_component_path";

pub(super) fn export(directory: &Path, exports: &mut Exports) -> Result<()> {
    // The variable replaces Open MPI's search path, so without the present one no job would start.
    match search_path()? {
        Some(present) => exports.put_first(VARIABLE, directory, Some(&present))?,
        None => console::note("warning: Open MPI is not set up, because no `ompi_info` on PATH gives its search path"),
    }
    Ok(())
}

/// For a component that is not beside our other libraries. The Debian package puts it among Open MPI's own.
pub(super) fn require_on_search_path() -> Result<()> {
    let present = search_path()?.unwrap_or_default();
    match std::env::split_paths(&present).any(|directory| directory.join(OPEN_MPI_COMPONENT).is_file()) {
        true => Ok(()),
        false => Err("the Open MPI component is not installed; see `make install OPENMPI=yes`".into()),
    }
}

/// Where Open MPI looks for components now. `ompi_info` heeds the user's parameter files.
pub(crate) fn search_path() -> Result<Option<String>> {
    let ask_open_mpi = || {
        let arguments = ["--parsable", "--level", "9", "--param", "mca", "base"];
        let report = String::from_utf8(Command::new("ompi_info").args(arguments).output().ok()?.stdout).ok()?;
        let prefix = "mca:mca:base:param:mca_base_component_path:value:";
        let value = report.lines().find_map(|line| line.strip_prefix(prefix))?;
        // It quotes a value that has a colon.
        Some(value.trim_matches('"').to_owned()).filter(|path| !path.is_empty())
    };
    Ok(variable(VARIABLE)?.or_else(ask_open_mpi))
}
