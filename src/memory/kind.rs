//! Where memory is: on the host, or on an accelerator.

use std::fmt::Debug;
use std::os::fd::OwnedFd;

use super::Slice;
use crate::error::Result;

/// The number is the accelerator's, as its vendor's library counts them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    #[default]
    Host,
    Cuda(i32),
    Rocm(i32),
    Neuron(i32),
}

/// The kernel's handle on accelerator memory. It is kept open, because a fence registers again.
#[derive(Debug)]
pub(crate) struct DmaBuf {
    pub(crate) fd: OwnedFd,
    /// Where the memory starts within the descriptor's.
    pub(crate) offset: u64,
}

/// The CPU's way to the words of some accelerator memory.
pub(crate) trait GpuWords: Debug + Send {
    /// As [`Slice::add`] does on the host. It is atomic only with regard to other such calls in this process.
    fn add(&self, word: &Slice, amount: u64) -> Result<()>;
}
