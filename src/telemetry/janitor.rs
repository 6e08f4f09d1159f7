//! A process that outlives this one just long enough to remove its metrics file.
//!
//! A killed rank cannot remove the file itself, and node_exporter would serve its figures for ever.

use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStdin, Command, Stdio};

/// It gives up the descriptors that it has inherited, and leaves a child of nobody's that reads slots until the pipe
/// closes. That removes the last slot's file and draft, unless another runtime has taken its lock.
const SCRIPT: &str = r#"
for fd in /proc/self/fd/*; do fd=${fd##*/}; ((fd > 2)) && exec {fd}>&-; done
trap '' HUP INT TERM
{
    while read -r slot; do file=${slot:+$1/multirail-$slot.prom}; done
    [[ -f $file ]] && flock --wait 1 "$file" rm -f -- "${file%.prom}.draft" "$file"
} <&0 &
"#;

pub(super) struct Janitor(ChildStdin);

impl Janitor {
    pub(super) fn start(folder: &Path) -> io::Result<Self> {
        let mut command = Command::new("/bin/bash");
        command.args(["--norc", "-c", SCRIPT, "multirail-janitor"]).arg(std::path::absolute(folder)?);
        // Launchers signal a rank's whole group.
        command.env_clear().process_group(0).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        let mut shell = command.spawn()?;
        let pipe = shell.stdin.take().expect("it was asked for");
        // This fails if the application reaps every child.
        _ = shell.wait();
        Ok(Self(pipe))
    }

    /// Names the slot whose file it is to remove, if any.
    pub(super) fn watch(&mut self, slot: Option<usize>) {
        _ = writeln!(self.0, "{}", slot.map_or(String::new(), |slot| slot.to_string()));
    }
}

#[cfg(all(test, not(multirail_loom)))]
mod tests {
    use std::time::{Duration, Instant};
    use std::{fs, thread};

    use super::*;

    #[test]
    fn a_rank_that_is_killed_in_mid_write_leaves_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let [file, draft] = ["multirail-6.prom", "multirail-6.draft"].map(|name| folder.path().join(name));
        [&file, &draft].into_iter().for_each(|path| fs::write(path, "").unwrap());
        Janitor::start(folder.path()).unwrap().watch(Some(6));
        let start = Instant::now();
        while file.exists() {
            assert!(start.elapsed() < Duration::from_secs(60), "the file stays");
            thread::sleep(Duration::from_millis(10));
        }
        assert!(!draft.exists());
    }
}
