//! Compares the rules of a communicator's ranks on one host, which have no connection of ours to do that over.
//!
//! The first rank with each set of rules takes a name for the set, and then one for the communicator. If that is taken,
//! a rank with other rules was there first. The names are those of abstract sockets, which go with their process.

use std::io::ErrorKind::AddrInUse;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use super::super::status::{Failure, Outcome};

/// Nothing is ever read from them. The communicator's drops first, so that it is never held alone.
pub(super) struct Claim {
    _communicator: Option<UnixDatagram>,
    _rules: Option<UnixDatagram>,
}

impl Claim {
    /// A host that allows no such socket goes unchecked.
    pub(super) fn new(comm_id: u64, digest: u32) -> Outcome<Self> {
        let bind = |suffix: &str| {
            let name = format!("multirail-rules/{comm_id:x}{suffix}");
            UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?)
        };
        let rules = bind(&format!("/{digest:x}")).ok();
        match rules.as_ref().map(|_| bind("")) {
            Some(Err(error)) if error.kind() == AddrInUse => Err(Failure::usage(
                "a rank on this host has other nccl.rules than this process; give every rank the same",
            )),
            communicator => Ok(Self { _communicator: communicator.and_then(Result::ok), _rules: rules }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_other_rules_in_the_same_open_communicator_are_refused() {
        let comm = fastrand::u64(1..);
        let claims =
            [(comm, 7), (comm, 7), (comm - 1, 8), (comm, 8), (comm, 8)].map(|(id, it)| Claim::new(id, it).ok());
        assert_eq!(claims.each_ref().map(Option::is_some), [true, true, true, false, false]);
    }
}
