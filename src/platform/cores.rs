//! Decides how many threads a device gets, and on which cores.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use rustix::process::{Pid, getppid};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use slog::{Logger, debug};

use super::device::DevicePlan;
use super::sysfs;
use crate::config::{Config, Placement};

/// With a smaller share, a thread that spins takes too much from the application.
const SHARE_MIN: usize = 4;

/// Where launchers say how many ranks this host has. The innermost launcher comes first.
const LOCAL_RANKS_VARIABLES: [&str; 8] = [
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "PALS_LOCAL_SIZE",
    "PMI_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
];

/// The cores that a device may count on, as they were at discovery. NCCL narrows the affinity of
/// its own threads later, and new threads would inherit that.
#[derive(Clone)]
pub(super) struct Budget {
    pub(super) allowed: Vec<usize>,
    /// How many cores' worth of time is this rank's.
    share: usize,
    /// How many devices draw on the share.
    devices: usize,
    pin: bool,
    is_polled: bool,
}

impl Budget {
    pub(super) fn of_this_thread(devices: usize, &Config { pin, is_polled, .. }: &Config) -> Self {
        let allowed = allowed_cores(None);
        let launcher = getppid().map_or(0, |parent| allowed_cores(Some(parent)).len());
        // This is below the allowed count only under a cgroup's quota.
        let quota = std::thread::available_parallelism().map(usize::from).ok().filter(|&cores| cores < allowed.len());
        let ranks = local_ranks(|name| std::env::var(name).ok());
        Self { share: share(allowed.len(), launcher, quota, ranks), allowed, devices, pin, is_polled }
    }
}

/// How many of the host's `groups` one rank opens, if each keeps to those that are near its GPUs.
pub(super) fn groups_per_rank(groups: usize) -> usize {
    groups.div_ceil(local_ranks(|name| std::env::var(name).ok()))
}

fn allowed_cores(process: Option<Pid>) -> Vec<usize> {
    let Ok(set) = sched_getaffinity(process) else { return Vec::new() };
    (0..CpuSet::MAX_CPU).filter(|&core| set.is_set(core)).collect()
}

fn local_ranks(variable: impl Fn(&str) -> Option<String>) -> usize {
    // Slurm writes `8(x2),4` for a job of three nodes. The largest count is the safe one.
    let count = |text: String| text.split(',').filter_map(|part| part.split('(').next()?.trim().parse().ok()).max();
    LOCAL_RANKS_VARIABLES.into_iter().find_map(|name| count(variable(name)?).filter(|&ranks| ranks > 0)).unwrap_or(1)
}

/// The ranks divide their launcher's cores. One that is bound to fewer has no more than those.
fn share(allowed: usize, launcher: usize, quota: Option<usize>, ranks: usize) -> usize {
    (quota.unwrap_or(launcher.max(allowed)) / ranks).min(allowed)
}

/// Takes threads only while the application keeps at least half of the share.
fn decide(budget: &Budget, rails: usize, burns_cpu: bool) -> Placement {
    let threads_max = if budget.share < SHARE_MIN { 0 } else { budget.share / 2 / budget.devices };
    match threads_max {
        0 => Placement::Caller,
        // One rail on a thread of its own would gain nothing but a hop.
        _ if burns_cpu && rails > 1 && threads_max > rails => Placement::Dedicated,
        // So would one thread for it all, unless that takes several devices' copying off a thread that polls them.
        _ if budget.is_polled && !(burns_cpu && budget.devices > 1) => Placement::Caller,
        _ => Placement::Shared,
    }
}

/// Near cores first. Within each kind the highest first, as interrupts and applications start at 0.
fn preference(allowed: &[usize], near: &[usize]) -> Vec<usize> {
    let mut cores = allowed.to_vec();
    cores.sort_by_key(|core| (!near.contains(core), std::cmp::Reverse(*core)));
    cores
}

/// Where one thread runs.
pub(crate) struct Core {
    claim: Option<Claim>,
    allowed: Vec<usize>,
}

/// A core that no other thread of ours on this host will pick. The claim is an abstract socket
/// name, so it needs no file and ends with the process. It holds within one network namespace.
struct Claim {
    core: usize,
    _name: UnixDatagram,
}

fn claim_first(scope: &str, cores: &[usize]) -> Option<Claim> {
    cores.iter().find_map(|&core| Some(Claim { core, _name: claim_name(&format!("{scope}-{core}"))? }))
}

/// Holds `name` against the other processes of this host, if none of them has it.
pub(super) fn claim_name(name: &str) -> Option<UnixDatagram> {
    UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name).ok()?).ok()
}

impl Core {
    /// Moves the calling thread here. Returns whether it has a core to itself, with others left for the application.
    pub(crate) fn enter(&self) -> bool {
        let pin = |claim: &Claim| core_affinity::set_for_current(core_affinity::CoreId { id: claim.core });
        let pinned = self.claim.as_ref().is_some_and(pin);
        if !pinned {
            let mut set = CpuSet::new();
            self.allowed.iter().for_each(|&core| set.set(core));
            // If the cores have been taken away since, the inherited ones will have to do.
            let _ = sched_setaffinity(None, &set);
        }
        pinned && self.allowed.len() > 1
    }
}

/// Settles `wanted`, which then is not `Auto`, and gives one [`Core`] for each thread: under
/// `Dedicated` the router's and then each rail's, otherwise one.
pub(crate) fn place(wanted: Placement, plan: &DevicePlan, log: &Logger) -> (Placement, Vec<Core>) {
    let budget = &plan.budget;
    let placement = match wanted {
        Placement::Auto => decide(budget, plan.rails.len(), plan.provider.burns_cpu),
        chosen => chosen,
    };
    let rail_threads = if placement == Placement::Dedicated { plan.rails.len() } else { 0 };
    let core = |rail: usize| {
        let near = plan.rails[rail].nic.pci_path.as_deref().map(sysfs::near_cores).unwrap_or_default();
        let claim = (budget.pin && placement != Placement::Caller)
            .then(|| claim_first("multirail-core", &preference(&budget.allowed, &near)));
        Core { claim: claim.flatten(), allowed: budget.allowed.clone() }
    };
    let cores: Vec<_> = std::iter::once(0).chain(0..rail_threads).map(core).collect();
    let pinned: Vec<_> = cores.iter().filter_map(|core| Some(core.claim.as_ref()?.core)).collect();
    debug!(
        log,
        "{}: placement {placement}, pinned to {pinned:?}, with a share of {} cores", plan.info.name, budget.share
    );
    (placement, cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_are_taken_only_from_an_ample_share() {
        use Placement::{Caller, Dedicated, Shared};
        let auto = |share, devices, rails, burns_cpu| {
            decide(&Budget { allowed: Vec::new(), share, devices, pin: true, is_polled: false }, rails, burns_cpu)
        };
        assert_eq!(
            [0, 2, 3, 4, 9, 10].map(|share| auto(share, 1, 4, true)),
            [Caller, Caller, Caller, Shared, Shared, Dedicated]
        );
        assert_eq!([auto(64, 1, 4, false), auto(64, 1, 1, true)], [Shared, Shared]);
        assert_eq!([auto(10, 2, 4, true), auto(4, 3, 4, true)], [Shared, Caller]);
    }

    #[test]
    fn a_caller_that_polls_is_given_threads_only_to_copy_in_parallel() {
        let auto = |devices, rails, burns_cpu| {
            decide(&Budget { allowed: Vec::new(), share: 64, devices, pin: true, is_polled: true }, rails, burns_cpu)
        };
        assert_eq!([auto(1, 1, true), auto(1, 4, false), auto(2, 4, false)], [Placement::Caller; 3]);
        assert_eq!([auto(1, 4, true), auto(2, 1, true)], [Placement::Dedicated, Placement::Shared]);
    }

    #[test]
    fn the_share_follows_ranks_binding_and_quota() {
        assert_eq!(share(96, 96, None, 8), 12);
        assert_eq!(share(12, 96, None, 8), 12);
        assert_eq!(share(1, 96, None, 8), 1);
        assert_eq!(share(8, 0, None, 8), 1);
        assert_eq!(share(96, 96, Some(4), 2), 2);
    }

    #[test]
    fn the_innermost_launcher_gives_the_rank_count() {
        let ranks = |set: &[(&str, &str)]| local_ranks(|name| Some(set.iter().find(|pair| pair.0 == name)?.1.into()));
        assert_eq!(ranks(&[]), 1);
        assert_eq!(ranks(&[("SLURM_STEP_TASKS_PER_NODE", "4(x12),6")]), 6);
        assert_eq!(ranks(&[("SLURM_STEP_TASKS_PER_NODE", "1"), ("LOCAL_WORLD_SIZE", "8")]), 8);
        assert_eq!(ranks(&[("LOCAL_WORLD_SIZE", "0"), ("MPI_LOCALNRANKS", "many")]), 1);
    }

    #[test]
    fn near_cores_come_first_and_only_allowed_ones_at_all() {
        assert_eq!(preference(&[0, 1, 4, 5], &[0, 1, 2, 3]), [1, 0, 5, 4]);
    }

    #[test]
    fn a_core_has_one_claim_at_a_time() {
        let scope = format!("multirail-test-{}", fastrand::u64(..));
        let claims = [(); 3].map(|()| claim_first(&scope, &[7, 3]));
        assert_eq!(claims.each_ref().map(|claim| claim.as_ref().map(|claim| claim.core)), [Some(7), Some(3), None]);
    }

    #[test]
    fn a_thread_gets_its_core_or_else_the_whole_allowed_set() {
        let allowed = allowed_cores(None);
        let scope = format!("multirail-test-{}", fastrand::u64(..));
        std::thread::spawn(move || {
            Core { claim: claim_first(&scope, &allowed), allowed: allowed.clone() }.enter();
            assert_eq!(allowed_cores(None), allowed[..1]);
            Core { claim: None, allowed: allowed.clone() }.enter();
            assert_eq!(allowed_cores(None), allowed);
        })
        .join()
        .unwrap();
    }

    #[test]
    fn each_thread_of_a_placement_has_a_core_and_some_are_never_pinned() {
        let log = Logger::root(slog::Discard, slog::o!());
        for (wanted, pin, threads) in
            [(Placement::Dedicated, false, 2), (Placement::Shared, false, 1), (Placement::Caller, true, 1)]
        {
            let config = Config { interfaces: "lo".parse().unwrap(), pin, ..Config::default() };
            let (placement, cores) = place(wanted, &crate::platform::discover(&config, &log).unwrap()[0], &log);
            assert_eq!((placement, cores.len()), (wanted, threads));
            assert!(cores.iter().all(|core| core.claim.is_none()));
        }
    }
}
