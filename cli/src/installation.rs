//! Finds the libraries that were built or installed together with this command.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;

/// The name under which NCCL looks for `NCCL_NET_PLUGIN=multirail`.
const NCCL_PLUGIN: &str = "libnccl-net-multirail.so";
/// The same file as cargo names it.
const NCCL_PLUGIN_AS_BUILT: &str = "libnccl_net_multirail.so";
pub(crate) const NIXL_BACKEND: &str = "libplugin_MULTIRAIL.so";
pub(crate) const OPEN_MPI_COMPONENT: &str = "mca_mtl_multirail.so";

/// Where the libraries are.
pub(crate) enum Installation {
    /// Cargo's output directory, such as `target/release`.
    Checkout(PathBuf),
    /// The `lib` directory of a wheel, a Debian package or `make install`.
    Libdir(PathBuf),
}

impl Installation {
    /// Looks beside this command, and then in the usual library directories of its prefix.
    pub(crate) fn find() -> Result<Self> {
        let directory = command_directory()?;
        if directory.join(NCCL_PLUGIN_AS_BUILT).is_file() {
            return Ok(Self::Checkout(directory));
        }
        let prefix = directory.parent().unwrap_or(&directory);
        let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        ["lib", "lib64", &multiarch].into_iter().find_map(|name| Self::in_libdir(&prefix.join(name)).ok()).ok_or_else(
            || {
                let advice = "install the wheel or run `make install`; if that was given a LIBDIR, pass it as --libdir";
                format!("multirail's libraries are not installed under {}; {advice}", prefix.display()).into()
            },
        )
    }

    pub(crate) fn in_libdir(libdir: &Path) -> Result<Self> {
        let plugin = libdir.join("multirail").join(NCCL_PLUGIN);
        match libdir.canonicalize() {
            Ok(libdir) if plugin.is_file() => Ok(Self::Libdir(libdir)),
            _ => Err(format!("there is no {}; --libdir takes the LIBDIR of `make install`", plugin.display()).into()),
        }
    }

    /// A directory in which the loader finds the NCCL plugin and no other library, so that it can go first on
    /// `LD_LIBRARY_PATH`. In a checkout this makes it, since cargo cannot give the file the name that NCCL wants.
    pub(crate) fn nccl_directory(&self) -> Result<PathBuf> {
        let directory = match self {
            Self::Libdir(libdir) => return Ok(libdir.join("multirail")),
            Self::Checkout(built) => built.join("nccl"),
        };
        let link = directory.join(NCCL_PLUGIN);
        let make_link = || std::os::unix::fs::symlink(Path::new("..").join(NCCL_PLUGIN_AS_BUILT), &link);
        match std::fs::create_dir_all(&directory).and_then(|()| make_link()) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists || !link.is_file() => {
                Err(format!("cannot make the link {}: {error}", link.display()).into())
            }
            _ => Ok(directory),
        }
    }

    /// The directory of the NIXL back end, if that is there.
    pub(crate) fn nixl_directory(&self) -> Option<PathBuf> {
        let directory = match self {
            Self::Checkout(built) => built.join("nixl"),
            Self::Libdir(libdir) => libdir.join("multirail/nixl"),
        };
        directory.join(NIXL_BACKEND).is_file().then_some(directory)
    }

    /// The directory of the Open MPI component, if that is in its default place.
    pub(crate) fn open_mpi_directory(&self) -> Option<PathBuf> {
        let (Self::Checkout(parent) | Self::Libdir(parent)) = self;
        Some(parent.join("openmpi")).filter(|directory| directory.join(OPEN_MPI_COMPONENT).is_file())
    }
}

/// The directory of this command's file, after any links to it.
pub(crate) fn command_directory() -> Result<PathBuf> {
    let mut path = std::env::current_exe().map_err(|error| format!("cannot tell where this command is: {error}"))?;
    path.pop();
    Ok(path)
}
