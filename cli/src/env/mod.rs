//! `multirail env`: the variables through which NCCL, NIXL and Open MPI find multirail.

pub(crate) mod nccl;
pub(crate) mod nixl;
pub(crate) mod open_mpi;
mod shell;

use std::path::PathBuf;

use clap::{Args, ValueEnum};

use crate::installation::Installation;
use crate::{Result, console};
use shell::Exports;

#[derive(Args)]
pub(crate) struct Options {
    /// Set up only these [default: all that multirail is installed for]
    #[arg(value_enum, value_name = "LIBRARY")]
    libraries: Vec<Library>,
    /// The LIBDIR that `make install` was given, if it is in an unusual place
    #[arg(long, value_name = "DIRECTORY")]
    libdir: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Library {
    Nccl,
    Nixl,
    Mpi,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let installation = options.libdir.as_deref().map_or_else(Installation::find, Installation::in_libdir)?;
    let named = |library| options.libraries.contains(&library);
    let wanted = |library| options.libraries.is_empty() || named(library);
    let mut exports = Exports::default();

    if wanted(Library::Nccl) {
        nccl::export(&installation.nccl_directory()?, &mut exports)?;
    }
    match installation.nixl_directory() {
        Some(directory) if wanted(Library::Nixl) => nixl::export(&directory, named(Library::Nixl), &mut exports)?,
        None if named(Library::Nixl) => {
            return Err("the NIXL back end is not installed with this command; see `make install NIXL=yes`".into());
        }
        _ => {}
    }
    match installation.open_mpi_directory() {
        Some(directory) if wanted(Library::Mpi) => open_mpi::export(&directory, &mut exports)?,
        None if named(Library::Mpi) => open_mpi::require_on_search_path()?,
        _ => {}
    }
    console::deliver(std::io::stdout(), exports.script())
}
