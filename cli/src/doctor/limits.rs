//! The limits on locked memory and on open files.

use std::fs;

use multirail::Config;
use multirail::units::format_size;
use rustix::process::{Resource, Rlimit, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::finding::{Check, Finding, Level};
use super::host::Host;
use super::progress::Progress;
use super::settings;

/// NCCL registers some MiB for each connection, and each rail counts them again.
const LOCKED_MIN: u64 = 256 << 20;
const LOCKED_AMPLE: u64 = 16 << 30;

/// What a process holds whatever its rails.
const FILES_BASE: u64 = 32;
/// Over tcp, a rail holds about this many, and this many more for each peer: control, outbound and inbound.
const FILES_PER_RAIL: u64 = 16;
const FILES_PER_PATH: u64 = 3;
const PEERS_MIN: u64 = 8;
const PEERS_AMPLE: u64 = 256;

pub(super) fn check(config: Option<&Config>, host: Option<&Host>, progress: &Progress) {
    progress.begin("reading the limits");
    let asked = || config.map_or("auto".into(), |config| settings::value(config, "transport.provider"));
    let provider = host.map_or_else(asked, |host| host.provider().into());
    let has_rdma_nic = ["infiniband", "cxi"]
        .iter()
        .any(|class| fs::read_dir(format!("/sys/class/{class}")).is_ok_and(|mut nics| nics.next().is_some()));
    let locker = Some(provider.as_str()).filter(|provider| locks_memory(provider));
    progress.add(locked_memory(getrlimit(Resource::Memlock), locker, has_rdma_nic, is_exempt()));
    let socket_rails = host.filter(|_| locker.is_none()).map(|host| host.rails().len() as u64);
    progress.add(open_files(getrlimit(Resource::Nofile), socket_rails));
}

/// `providers` is one provider, or the setting that failed to find one.
fn locks_memory(providers: &str) -> bool {
    let in_software =
        |name: &str| ["auto", "tcp", "net", "shm", "sockets", "udp"].iter().any(|it| name.starts_with(it));
    !providers.starts_with('^') && !providers.split(',').all(in_software)
}

/// The kernel heeds `CAP_IPC_LOCK` only in the first user namespace, which maps every id.
fn is_exempt() -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK))
        && fs::read_to_string("/proc/self/uid_map").map_or(true, |map| map.contains("4294967295"))
}

fn locked_memory(limit: Rlimit, locker: Option<&str>, has_rdma_nic: bool, exempt: bool) -> Finding {
    let Some(bytes) = limit.current else { return Check::Memlock.ok("unlimited") };
    let (level, remark) = match locker {
        _ if bytes >= LOCKED_AMPLE => return Check::Memlock.ok(format_size(bytes as usize)),
        _ if exempt => (Level::Note, "which binds only jobs that lack this process's CAP_IPC_LOCK".into()),
        Some(name) if bytes < LOCKED_MIN => (Level::Failure, format!("too little for {name} to register buffers")),
        Some(name) => (Level::Warning, format!("and {name} locks each registered buffer once for each rail")),
        None if has_rdma_nic => (Level::Warning, "which may be why this host's RDMA NICs are not used".into()),
        None => (Level::Note, "which is enough for tcp, but would not be for an RDMA NIC".into()),
    };
    let advice = match limit.maximum {
        None => "run `ulimit -l unlimited` before the job",
        Some(_) => {
            "lift the hard limit: `memlock unlimited` in /etc/security/limits.conf, `LimitMEMLOCK=infinity` for a \
             service such as slurmd, or `docker run --ulimit memlock=-1`"
        }
    };
    let message = format!("locked memory (ulimit -l) is limited to {}, {remark}", format_size(bytes as usize));
    Check::Memlock.finding(level, message, advice)
}

/// `socket_rails` is the number of rails, if the provider takes sockets for each peer.
fn open_files(limit: Rlimit, socket_rails: Option<u64>) -> Finding {
    let Some(files) = limit.current else { return Check::Descriptors.ok("unlimited") };
    let rails = socket_rails.unwrap_or(1);
    let peers = files.saturating_sub(FILES_BASE + FILES_PER_RAIL * rails) / (FILES_PER_PATH * rails);
    let room = socket_rails.map_or(String::new(), |_| format!(", which leaves room for about {peers} peers"));
    let message = format!("open files (ulimit -n) are limited to {files}{room}");
    let advice = match limit.maximum.filter(|&most| most > files) {
        Some(most) => format!("run `ulimit -n {most}` before the job"),
        None => "raise the hard limit: `nofile` in /etc/security/limits.conf, `LimitNOFILE` for a service such as \
                 slurmd, or `docker run --ulimit nofile=65536`"
            .into(),
    };
    match peers {
        ..PEERS_MIN => Check::Descriptors.failure(message, advice),
        PEERS_MIN..PEERS_AMPLE => Check::Descriptors.warning(message, advice),
        _ => Check::Descriptors.ok(message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn little_locked_memory_fails_only_where_memory_gets_locked() {
        let level = |mib: u64, locker, has_rdma_nic, exempt| {
            locked_memory(Rlimit { current: Some(mib << 20), maximum: None }, locker, has_rdma_nic, exempt).level
        };
        assert_eq!(level(8, Some("efa"), true, false), Level::Failure);
        assert_eq!(level(8, Some("efa"), true, true), Level::Note);
        assert_eq!(level(1024, Some("efa"), true, false), Level::Warning);
        assert_eq!(level(1 << 16, Some("efa"), true, false), Level::Ok);
        assert_eq!(level(8, None, true, false), Level::Warning);
        assert_eq!(level(8, None, false, false), Level::Note);
        assert!(["efa-direct", "verbs;ofi_rxm", "cxi,tcp"].into_iter().all(locks_memory));
        assert!(!["auto", "^efa", "tcp;ofi_rxm", "net,shm"].into_iter().any(locks_memory));
    }
}
