//! Whether NCCL would find the plugin. Libraries that hold nothing but a name stand for the plugins.

use crate::{Report, build_library, doctor};

#[test]
fn the_search_is_nccls() {
    let folder = tempfile::tempdir().unwrap();
    for (file, name, abi) in [("multirail", "multirail", 12), ("ofi", "Libfabric", 6), ("old", "old", 5)] {
        let source = format!("const char *ncclNetPlugin_v{abi} = \"{name}\";");
        build_library(&folder.path().join(format!("libnccl-net-{file}.so")), &source);
    }
    let with = |variables: &[(&str, &str)]| {
        Report::of(doctor(&[]).env("LD_LIBRARY_PATH", folder.path()).envs(variables.iter().copied()))
    };
    // The search needs no libfabric, and goes faster without.
    std::fs::write(folder.path().join("libfabric.so.1"), "").unwrap();
    let ours = folder.path().join("libnccl-net-multirail.so").display().to_string();

    for (plugins, net, level, words) in [
        ("multirail", Some("MultiRail"), "ok", &*ours),
        ("libnccl-net-multirail.so", Some("aws libfabric"), "ok", &ours),
        (&ours, Some("OFI"), "ok", &ours),
        ("absent,old,,ofi,multirail", Some("multirail"), "ok", &ours),
        ("multirail", None, "note", "falls back"),
        ("ofi,multirail", Some("Libfabric"), "warning", "the plugin `Libfabric` in"),
        ("ofi,multirail", None, "warning", "and not multirail"),
        ("multirail", Some("Socket"), "warning", "a transport of its own"),
        ("NONE", None, "warning", "names no plugin"),
        ("", Some("multirail"), "failure", "names no plugin"),
        ("multirail", Some("multi-rail"), "failure", "is called `multirail`"),
        ("ofi", Some("multirail"), "failure", "is called `Libfabric`"),
        ("old", None, "failure", "not an NCCL net plugin"),
        ("multirial", None, "failure", "libnccl-net-multirial.so: cannot open"),
        ("libmultirail.so", None, "failure", ": libmultirail.so: cannot open"),
    ] {
        let variables: Vec<_> =
            [("NCCL_NET_PLUGIN", plugins)].into_iter().chain(net.map(|net| ("NCCL_NET", net))).collect();
        with(&variables).says(&[&format!("{level} nccl: "), words]);
    }

    for (plugins, release) in [(&*ours, "2.21"), ("libnccl-net-multirail.so", "2.21"), ("absent,multirail", "2.27")] {
        with(&[("NCCL_NET_PLUGIN", plugins), ("NCCL_NET", "multirail")]).says(&[
            "note nccl: ",
            &format!("only from release {release}"),
            "$LD_LIBRARY_PATH NCCL_NET_PLUGIN=multirail",
        ]);
    }

    std::os::unix::fs::symlink(&ours, folder.path().join("libnccl-net.so")).unwrap();
    with(&[("NCCL_NET", "Libfabric")]).says(&["ok nccl", "libnccl-net.so"]);

    let file = folder.path().join("nccl.conf");
    std::fs::write(&file, "#NCCL_NET=IB\nNCCL_NET_PLUGIN=ofi\r\nNCCL_NET=Socket\n").unwrap();
    let report = with(&[("NCCL_CONF_FILE", file.to_str().unwrap()), ("NCCL_NET", "OFI")]);
    report.says(&["note settings", "nccl.conf sets NCCL_NET_PLUGIN, and"]).says(&["warning nccl", "`Libfabric`"]);
}
