//! Refuses a peer that no packet could reach, so that nobody waits for its answer.

use std::net::IpAddr;
use std::path::Path;

use crate::error::{Error, ErrorKind, Result};
use crate::fabric::ofi::socket_address;
use crate::wire::{Address, Invitation};

/// `own` describes this device, which uses `provider`.
pub(super) fn check(own: &Invitation, provider: &str, peer: &Invitation) -> Result<()> {
    let obstacle = match provider {
        _ if peer.family != own.family => {
            Some(format!("does not use the provider {provider}; set MULTIRAIL_PROVIDER alike at both ends"))
        }
        "shm" => on_another_host(own, peer),
        "tcp" | "net" | "tcp;ofi_rxm" | "verbs;ofi_rxm" => of_another_family(own, peer),
        _ => None,
    };
    obstacle.map_or(Ok(()), |what| Err(Error::new(ErrorKind::Refused, format!("peer {} {what}", peer.process))))
}

/// Containers with different host names may still share memory, so the peer's file is looked for too.
fn on_another_host(own: &Invitation, peer: &Invitation) -> Option<String> {
    let address = String::from_utf8_lossy(peer.rails.first()?.as_bytes());
    let (_, file) = address.trim_end_matches('\0').split_once("://")?;
    let near = own.process.host.starts_with(&peer.process.host) || Path::new("/dev/shm").join(file).exists();
    let cure = "take shm out of MULTIRAIL_PROVIDER and FI_PROVIDER";
    (!near).then(|| format!("is on another host, which the provider shm cannot reach; {cure}"))
}

fn of_another_family(own: &Invitation, peer: &Invitation) -> Option<String> {
    let ip = |address: &Address| socket_address(address.as_bytes()).map(|it| it.ip());
    let [ours, theirs] = [own, peer].map(|side| side.rails.iter().map(ip).collect::<Option<Vec<_>>>());
    let (ours, theirs) = (ours?, theirs?);
    if ours.iter().any(|a| theirs.iter().any(|b| a.is_ipv4() == b.is_ipv4())) {
        return None;
    }
    let [ours, theirs] = [ours, theirs].map(|ips| Vec::from_iter(ips.iter().map(IpAddr::to_string)).join(", "));
    Some(format!(
        "has its rails at {theirs} and this process at {ours}, and IPv4 cannot reach IPv6; a rail takes its \
         interface's IPv4 address if there is one, so give both hosts one, or neither"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Incarnation, ListenerId, Process};

    #[test]
    fn shm_is_refused_only_for_another_host() {
        let on = |host: &str| Invitation {
            incarnation: Incarnation::default(),
            listener: ListenerId([0; 8]),
            family: 0,
            process: Process::new(host.as_bytes(), 1),
            rails: vec![Address::new(b"fi_shm://absent:0:0\0").unwrap()],
        };
        assert!(check(&on("gpu-1"), "shm", &on("gpu-1")).is_ok());
        let error = check(&on("gpu-1"), "shm", &on("gpu-2")).unwrap_err().to_string();
        assert!(error.starts_with("peer gpu-2 (pid 1) is on another host"), "{error}");
    }
}
