//! Whether the Open MPI on `PATH` would find the component, and could load it.

use std::process::Command;

use super::finding::Check;
use super::progress::Progress;
use crate::env::open_mpi::search_path;
use crate::installation::OPEN_MPI_COMPONENT;

pub(super) fn check(progress: &Progress) {
    progress.begin("asking ompi_info for Open MPI's components");
    let Ok(Some(path)) = search_path() else {
        let cure = "for MPI jobs, put the bin directory of their Open MPI on PATH and run this again";
        return progress.add(Check::Mpi.note("no ompi_info on PATH gives Open MPI's search path", cure));
    };
    let found = std::env::split_paths(&path).map(|it| it.join(OPEN_MPI_COMPONENT)).find(|file| file.is_file());
    progress.add(match found.as_ref().map(|file| file.display()) {
        None => Check::Mpi.note(
            format!("Open MPI would not find {OPEN_MPI_COMPONENT} in {path}"),
            "for MPI jobs, run `make install PREFIX=$HOME/.local OPENMPI=yes OPENMPI_DIR=$HOME/.openmpi/components`",
        ),
        Some(file) if is_loaded() => {
            Check::Mpi.ok(format!("Open MPI would load {file}, given --mca pml cm --mca mtl multirail"))
        }
        Some(file) => Check::Mpi.warning(
            format!("Open MPI finds {file} and cannot use it"),
            "build it again with MPICC set to this Open MPI's mpicc; `ompi_info --mca mtl multirail` shows the cause",
        ),
    });
}

/// A component that does not fit registers no parameter.
fn is_loaded() -> bool {
    let report = Command::new("ompi_info").args(["--parsable", "--level", "9", "--param", "mtl", "multirail"]).output();
    report.is_ok_and(|report| String::from_utf8_lossy(&report.stdout).contains("mtl_multirail_priority"))
}
