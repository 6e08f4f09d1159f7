//! Whether NIXL and Open MPI would find multirail. scripts/mpi-test checks a component that loads.

use crate::{Report, doctor};

#[test]
fn what_nixl_and_open_mpi_would_miss_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().to_str().unwrap();
    let with =
        |variables: &[&str]| Report::of(doctor(&[]).envs(variables.iter().chain(&["PATH"]).map(|it| (it, path))));
    let both = ["NIXL_PLUGIN_DIR", "OMPI_MCA_mca_base_component_path"];

    let bare = with(&[]);
    bare.says(&["note nixl: ", "has no NIXL wheel"]);
    bare.says(&["note mpi: ", "no ompi_info"]);
    let empty = with(&both);
    empty.says(&["warning nixl: ", path, "multirail env nixl"]);
    empty.says(&["note mpi: ", "would not find", path]);

    for name in ["libplugin_MULTIRAIL.so", "mca_mtl_multirail.so"] {
        std::fs::write(folder.path().join(name), "").unwrap();
    }
    let found = with(&both);
    found.says(&["ok nixl: ", path]);
    found.says(&["warning mpi: ", "cannot use it"]);
}
