//! Whether NCCL would find the plugin. This follows the search of NCCL 2.30, and remarks on what older releases lack.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::finding::{Check, Finding, Level};
use super::progress::Progress;
use super::settings::variable;
use crate::env::nccl::{LIBFABRIC_NAMES, OURS, is_among};
use crate::installation::Installation;

const BUILT_IN: [&str; 2] = ["IB", "Socket"];
const PLUGINS_MAX: usize = 14;
const NAME_BYTES_MAX: usize = 254;

/// What the environment asks of NCCL.
pub(super) struct Wishes {
    /// `NCCL_NET_PLUGIN`
    plugins: Option<String>,
    /// `NCCL_NET`
    net: Option<String>,
}

impl Wishes {
    /// Unsets `NCCL_NET`, so that a plugin which would take on that name shows its own.
    ///
    /// # Safety
    ///
    /// The process has one thread.
    pub(super) unsafe fn take() -> Self {
        let wishes = Self { plugins: variable("NCCL_NET_PLUGIN"), net: variable("NCCL_NET") };
        // SAFETY: the caller vouches that no other thread reads the environment.
        unsafe { std::env::remove_var("NCCL_NET") };
        wishes
    }

    /// The entries that NCCL tries, in order.
    fn entries(&self) -> Vec<&str> {
        let list = self.plugins.as_deref().unwrap_or("libnccl-net.so");
        let entries = list.split(',').filter(|entry| (1..=NAME_BYTES_MAX).contains(&entry.len()));
        entries.take(if list.eq_ignore_ascii_case("none") { 0 } else { PLUGINS_MAX }).collect()
    }

    /// What `NCCL_NET_PLUGIN` has that NCCL 2.18 does not understand, and the first release that does.
    fn newer_form(&self) -> Option<(&'static str, &'static str)> {
        match self.plugins.as_deref()? {
            list if list.contains(',') => Some(("a list", "2.27")),
            entry => is_file_name(entry).then_some(("a file's name or path", "2.21")),
        }
    }

    fn accepts(&self, name: &str) -> bool {
        let Some(net) = &self.net else { return true };
        let renames = name == OURS || LIBFABRIC_NAMES.contains(&name);
        net.eq_ignore_ascii_case(name) || (renames && is_among(net, &LIBFABRIC_NAMES))
    }
}

/// A net plugin that has loaded.
struct Plugin {
    name: String,
    file: String,
}

pub(super) fn check(wishes: &Wishes, progress: &Progress) {
    let mut obstacles = Vec::new();
    let chosen = wishes.entries().into_iter().find_map(|entry| {
        progress.begin(format!("loading the NCCL plugin {entry}"));
        match load(entry) {
            Ok(plugin) if wishes.accepts(&plugin.name) => return Some(plugin),
            Ok(Plugin { name, file }) => obstacles.push(format!("{file} is called `{name}`")),
            Err(reason) => obstacles.push(reason),
        }
        None
    });
    let is_ours = chosen.as_ref().is_some_and(|plugin| plugin.name == OURS);
    progress.add(judge(wishes, chosen, &obstacles));
    if let Some((form, release)) = wishes.newer_form().filter(|_| is_ours) {
        let message = format!("NCCL takes {form} in NCCL_NET_PLUGIN only from release {release}");
        progress.add(Check::Nccl.note(message, cure()));
    }
}

fn judge(wishes: &Wishes, chosen: Option<Plugin>, obstacles: &[String]) -> Finding {
    let why = match obstacles {
        [] => "NCCL_NET_PLUGIN names no plugin".into(),
        _ => obstacles.join("; "),
    };
    match (chosen, &wishes.net) {
        (Some(Plugin { name, file }), Some(_)) if name == OURS => Check::Nccl.ok(format!("NCCL would load {file}")),
        (Some(Plugin { name, file }), None) if name == OURS => Check::Nccl.note(
            format!("NCCL would load {file}, but falls back to its own transports if that cannot start"),
            format!("export NCCL_NET={OURS} to make that an error"),
        ),
        (Some(Plugin { name, file }), _) => {
            Check::Nccl.warning(format!("NCCL would use the plugin `{name}` in {file}, and not multirail"), cure())
        }
        (None, Some(net)) if is_among(net, &BUILT_IN) => {
            Check::Nccl.warning(format!("NCCL_NET={net} makes NCCL use a transport of its own"), cure())
        }
        (None, Some(net)) => Check::Nccl
            .failure(format!("NCCL would not start, since no plugin answers to NCCL_NET={net}: {why}"), cure()),
        (None, None) => {
            let level = match &wishes.plugins {
                // This may be a host for MPI or Rust programs.
                None => Level::Note,
                Some(_) if obstacles.is_empty() => Level::Warning,
                Some(_) => Level::Failure,
            };
            Check::Nccl.finding(level, format!("NCCL would fall back to its own transports: {why}"), cure())
        }
    }
}

/// Names the plugin in the one way that every release of NCCL understands.
fn cure() -> String {
    let found = Installation::find().ok().and_then(|installation| match installation {
        Installation::Libdir(_) => installation.nccl_directory().ok(),
        Installation::Checkout(_) => None,
    });
    let folder = found.map_or("<the lib folder of `make install`>".into(), |folder| folder.display().to_string());
    format!("export LD_LIBRARY_PATH={folder}:$LD_LIBRARY_PATH NCCL_NET_PLUGIN={OURS} NCCL_NET={OURS}")
}

fn is_file_name(entry: &str) -> bool {
    entry.contains('/') || (entry.starts_with("lib") && entry.ends_with(".so"))
}

/// An entry is a file, or failing that the `X` of `libnccl-net-X.so`.
fn load(entry: &str) -> Result<Plugin, String> {
    // SAFETY: this runs the constructors of a library that the user has told NCCL to load.
    let open = |file: &str| unsafe { Library::open(Some(file), RTLD_NOW | RTLD_LOCAL) };
    let library = match open(entry) {
        Err(_) if !is_file_name(entry) => open(&format!("libnccl-net-{entry}.so")),
        opened => opened,
    };
    // Not every plugin survives being unloaded.
    let library = std::mem::ManuallyDrop::new(library.map_err(|error| error.to_string())?);
    let table = (6..=12).rev().find_map(|abi| {
        // SAFETY: the symbol's address is only taken.
        unsafe { library.get::<*const c_void>(format!("ncclNetPlugin_v{abi}").as_bytes()) }.ok().map(|it| it.into_raw())
    });
    let table = table.ok_or_else(|| format!("{entry} is not an NCCL net plugin"))?;
    let mut place = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: every version of the table begins with its name. `dladdr` fills in `place`, or leaves it zero.
    unsafe {
        libc::dladdr(table, place.as_mut_ptr());
        Ok(Plugin { name: text(table.cast::<*const c_char>().read()), file: text(place.assume_init().dli_fname) })
    }
}

/// # Safety
///
/// `pointer` is null or a C string.
unsafe fn text(pointer: *const c_char) -> String {
    // SAFETY: the caller vouches for it.
    unsafe { pointer.as_ref().map(|start| CStr::from_ptr(start)) }.unwrap_or_default().to_string_lossy().into_owned()
}
