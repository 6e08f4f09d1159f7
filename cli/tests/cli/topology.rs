//! `multirail info --topology`.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::command::{multirail, run};

const MACHINE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/machine.xml");

fn info(path: impl AsRef<Path>) -> Command {
    let mut command = multirail(&["info", "--topology"]);
    command.arg(path.as_ref());
    command
}

#[test]
fn another_machine_is_drawn_with_no_libfabric_at_hand() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("libfabric.so.1"), "").unwrap();
    run(multirail(&["info"]).env("LD_LIBRARY_PATH", folder.path())).assert_failure("cannot load libfabric");
    let outcome = run(info(MACHINE).env("LD_LIBRARY_PATH", folder.path()));
    let (devices, tree) = outcome.success().split_once("machine\n").unwrap();
    assert!(devices.starts_with("device 0: mlx5_1+mlx5_0 (provider verbs;ofi_rxm, protocol rdma, 400 Gbit/s, at "));
    let expected = "\
├─ CPU 0 (cores 0-3,64-67)
│  └─ bus 0000:10
│     └─ switch 0000:11:00.0
│        ├─ NIC 0000:13:00.0 mlx5_1, in device 0
│        ├─ NIC 0000:14:00.0 mlx5_0, in device 0
│        └─ GPU 0000:15:00.0 NVIDIA, uses device 0
└─ CPU 1 (cores 4-7,68-71)
   ├─ bus 0000:80
   │  └─ GPU 0000:80:01.0 AMD, uses device 1
   └─ bus 0000:90
      └─ NIC 0000:90:01.0 mlx5_2, in device 1
";
    assert_eq!(tree, expected);
    assert!(include_str!("../../../docs/topology.md").contains(expected));
}

#[test]
fn the_settings_apply_to_the_other_machine() {
    let outcome = run(info(MACHINE).arg("--json").env("MULTIRAIL_GROUPS", "mlx5_2+mlx5_9,mlx5_2+0000:14:00.0"));
    assert!(outcome.stderr.contains("names mlx5_9"), "{outcome:?}");
    let listing = crate::json(&outcome);
    let devices = &listing["devices"];
    assert_eq!([&devices[0]["name"], &devices[1]["name"]], ["mlx5_2", "mlx5_2+mlx5_0"]);
    assert_eq!(devices[1]["gpus"], json!(["0000:15:00.0"]));
    assert_eq!(devices[1]["rails"][1]["pci_address"], "0000:14:00.0");
    let nic = json!({"kind": "nic", "id": "0000:90:01.0", "label": "mlx5_2", "devices": [0, 1], "children": []});
    assert_eq!(listing["tree"][1]["children"][1]["children"], json!([nic]));
    run(info(MACHINE).env("MULTIRAIL_PROVIDER", "efa")).assert_failure("no NIC for the provider setting `efa`");
    run(info(MACHINE).env("MULTIRAIL_INTERFACES", "lo")).assert_failure("ib1: left out by the interfaces setting");
}

#[test]
fn a_file_means_the_same_however_it_was_saved_up_to_16_mebibytes() {
    let (text, file) = (fs::read_to_string(MACHINE).unwrap(), tempfile::NamedTempFile::new().unwrap());
    let show = |bytes: Vec<u8>| fs::write(&file, bytes).map(|()| run(&mut info(&file))).unwrap();
    let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let padded = |size: usize| (text.clone() + &" ".repeat(size - text.len())).into_bytes();
    let expected = run(&mut info(MACHINE));
    let utf16 = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [utf16, windows.into(), text.replace('"', "'").into(), padded(16 << 20)] {
        assert_eq!(show(bytes).success(), expected.success());
    }
    show(padded((16 << 20) + 1)).assert_failure("larger than the limit of 16MiB");
    show(text.as_bytes()[..700].into()).assert_failure(&format!("{}:10: ", file.path().display()));
}

#[test]
fn what_is_not_a_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let fifo = folder.path().join("fifo");
    run(&mut info(&fifo)).assert_failure("No such file");
    rustix::fs::mkfifoat(rustix::fs::CWD, &fifo, rustix::fs::Mode::RWXU).unwrap();
    run(&mut info(&fifo)).assert_failure("it is a pipe or device");
    run(&mut info("/dev/zero")).assert_failure("it is a pipe or device");
    run(&mut info(&folder)).assert_failure("it is a directory");
}
