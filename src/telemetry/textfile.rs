//! The metrics as a file for node_exporter's textfile collector.
//!
//! Each runtime takes the lowest free slot, `multirail-SLOT.prom`, so that series carry on from job
//! to job and do not multiply. It holds a lock on that file. One that nobody holds was left by a
//! killed process, and whoever sees it removes it, if its janitor has not.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};

use super::janitor::Janitor;

/// The most runtimes that can write to one folder.
const SLOTS: usize = 256;

/// Dropping it removes the file, so it must stay on a thread that a fork does not copy.
pub(super) struct Textfile {
    folder: PathBuf,
    held: Option<(usize, File)>,
    janitor: Option<Janitor>,
}

impl Textfile {
    pub(super) fn new(folder: PathBuf, janitor: Option<Janitor>) -> Self {
        Self { folder, held: None, janitor }
    }

    /// Replaces the file in one step with the text for its slot.
    pub(super) fn write(&mut self, text: impl FnOnce(usize) -> String) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        self.sweep()?;
        let slot = match self.slot() {
            Some(slot) => slot,
            None => self.claim().inspect(|&slot| self.tell_janitor(Some(slot)))?,
        };
        let (path, draft) = self.paths(slot);
        _ = fs::remove_file(&draft);
        let mut file = create(&draft)?;
        lock(&file)
            .and_then(|()| file.write_all(text(slot).as_bytes()))
            .and_then(|()| fs::rename(&draft, path))
            .inspect_err(|_| _ = fs::remove_file(&draft))?;
        self.held = Some((slot, file));
        Ok(())
    }

    fn tell_janitor(&mut self, slot: Option<usize>) {
        self.janitor.iter_mut().for_each(|janitor| janitor.watch(slot));
    }

    /// node_exporter reads only the first.
    fn paths(&self, slot: usize) -> (PathBuf, PathBuf) {
        ["prom", "draft"].map(|ending| self.folder.join(format!("multirail-{slot}.{ending}"))).into()
    }

    /// `None` too if somebody has removed the file, since the slot may be another's by now.
    fn slot(&self) -> Option<usize> {
        self.held.as_ref().filter(|(slot, file)| is_at(file, &self.paths(*slot).0)).map(|(slot, _)| *slot)
    }

    fn claim(&mut self) -> io::Result<usize> {
        for slot in 0..SLOTS {
            let path = self.paths(slot).0;
            let file = match create(&path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => continue,
                outcome => outcome?,
            };
            // Until it is locked, another runtime's sweep may take it for a leftover.
            match lock(&file) {
                Ok(()) if is_at(&file, &path) => return Ok(self.held.insert((slot, file)).0),
                Err(error) if error.kind() != ErrorKind::WouldBlock => return fs::remove_file(&path).and(Err(error)),
                _ => {}
            }
        }
        Err(io::Error::other(format!("all {SLOTS} slots are taken")))
    }

    fn sweep(&self) -> io::Result<()> {
        let slot_of = |name: &str| name.strip_prefix("multirail-")?.strip_suffix(".prom")?.parse().ok();
        let names = fs::read_dir(&self.folder)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        for slot in names.filter_map(|name| slot_of(&name)).filter(|&slot| slot < SLOTS && Some(slot) != self.slot()) {
            let (path, draft) = self.paths(slot);
            let file = File::options().write(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(&path);
            if file.as_ref().is_ok_and(|file| lock(file).is_ok() && is_at(file, &path)) {
                _ = (fs::remove_file(draft), fs::remove_file(path));
            }
        }
        Ok(())
    }
}

impl Drop for Textfile {
    fn drop(&mut self) {
        self.slot().map(|slot| fs::remove_file(self.paths(slot).0));
        self.tell_janitor(None);
    }
}

/// It follows no link that another user has put there. node_exporter is another user, whatever the umask.
fn create(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    _ = file.set_permissions(Permissions::from_mode(0o644));
    Ok(file)
}

fn lock(file: &File) -> io::Result<()> {
    Ok(flock(file, FlockOperation::NonBlockingLockExclusive)?)
}

fn is_at(file: &File, path: &Path) -> bool {
    let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
    file.metadata().is_ok_and(|own| fs::symlink_metadata(path).is_ok_and(|other| identity(own) == identity(other)))
}
