//! The variables that NCCL takes from `~/.nccl.conf` and `/etc/nccl.conf`.

use std::fs::File;
use std::io::Read;

use super::finding::{Check, Finding};
use super::settings::variable;

const FILE_BYTES_MAX: u64 = 1 << 20;

/// Sets the variables in NCCL's own files, as NCCL does before it loads a plugin. Gives a finding for each file
/// that bears on multirail.
///
/// # Safety
///
/// The process has one thread.
pub(super) unsafe fn apply() -> Vec<Finding> {
    let named = variable("NCCL_CONF_FILE").filter(|file| !file.is_empty());
    let own = named.or_else(|| Some(variable("HOME")? + "/.nccl.conf"));
    let apply_file = |file: String| {
        let mut bytes = Vec::new();
        File::open(&file).and_then(|open| open.take(FILE_BYTES_MAX).read_to_end(&mut bytes)).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let mut taken = Vec::new();
        for (name, value) in text.lines().filter(|line| !line.contains('\0')).filter_map(|line| line.split_once('=')) {
            let ours = ["NCCL_NET", "NCCL_PROTO", "NCCL_SOCKET_IFNAME", "MULTIRAIL_", "FI_", "OFI_NCCL_"];
            if ours.iter().any(|prefix| name.starts_with(prefix)) && variable(name).is_none() {
                // SAFETY: the caller vouches that no other thread reads the environment.
                unsafe { std::env::set_var(name, value) };
                taken.push(name);
            }
        }
        let message = format!("{file} sets {}, and these checks heed that", taken.join(", "));
        (!taken.is_empty())
            .then(|| Check::Settings.note(message, "only NCCL reads the file; export them for other jobs"))
    };
    own.into_iter().chain(["/etc/nccl.conf".into()]).filter_map(apply_file).collect()
}
