//! Picks a provider, and groups its interfaces into devices.

use std::io;
use std::net::UdpSocket;
use std::sync::Arc;

use if_addrs::Interface;
use slog::{Logger, debug, warn};

use super::cores::{Budget, groups_per_rank};
use super::device::{DevicePlan, RailInfo, RailPlan};
use super::interfaces::{self, Candidate, Ruling, UNBINDABLE};
use super::providers::{self, Provider};
use super::routes::{DETOURED, Detour, detour};
use super::topology::{self, Group, Nic, SPEED_DEFAULT_MBPS, Source, Tree};
use super::{accelerator, spread, subnets, sysfs};
use crate::config::{Config, FabricOptions, Interfaces, Protocol, TopologyOptions};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::ofi::{self, Needs, Offer};
use crate::variables;
use crate::wire::Address;

/// Why a provider was passed over.
pub(super) enum Rejection {
    Absent,
    Unfit(String),
}

/// What one provider has on this host.
pub(super) struct Findings {
    name: String,
    provider: Provider,
    needs: Needs,
    /// One for each candidate.
    rails: Vec<RailPlan>,
    pub(super) candidates: Vec<Candidate>,
    pub(super) rulings: Vec<Ruling>,
    pub(super) detours: Vec<Detour>,
}

/// The value of `FI_PROVIDER`.
pub(super) fn libfabric_filter() -> Option<String> {
    std::env::var("FI_PROVIDER").ok().filter(|list| !list.is_empty())
}

/// Finds this host's devices, of which there is at least one. Opens nothing.
pub(crate) fn discover(config: &Config, log: &Logger) -> Result<Vec<DevicePlan>> {
    let rdma_nics = sysfs::rdma_nics();
    // verbs crashes without a shared receive queue, as `fabric/ofi/notices.rs` explains. Its own depth takes 68 MiB.
    if !rdma_nics.is_empty() {
        variables::set_default("FI_OFI_RXM_USE_SRX", "1");
        variables::set_default("FI_OFI_RXM_MSG_RX_SIZE", "512");
    }
    // To watch its cache of registrations, verbs rewrites libc's `mmap` and its like, which crashes a thread that is
    // in one. We bypass that cache, and efa ignores the variable. cxi needs its cache for our packets.
    if !rdma_nics.is_empty() && !rdma_nics.iter().any(|nic| nic.starts_with("cxi")) {
        variables::set_default("FI_MR_CACHE_MAX_COUNT", "0");
    }
    let release = ofi::release()?;
    let filter = libfabric_filter();
    let (mut absent, mut unfit, mut nics) = (Vec::new(), Vec::new(), Vec::new());
    for name in providers::candidates(config.provider.as_deref(), filter.as_deref()) {
        let found = Findings::of(&name, config);
        nics.extend(found.iter().flat_map(|found| &found.candidates).map(|candidate| candidate.name.clone()));
        match found.and_then(|found| Ok((found.devices(config)?, found))) {
            Ok((devices, found)) => {
                for word in found.missing_from_groups(config) {
                    warn!(log, "topology.groups names {word}, which is not a usable NIC of provider {name} here");
                }
                for (index, _) in found.rulings.iter().filter(|(_, reason)| *reason == Some(UNBINDABLE)) {
                    warn!(log, "{} is left out: {UNBINDABLE}", found.candidates[*index].name);
                }
                for Detour { fault, cure, .. } in &found.detours {
                    warn!(log, "{fault}; {cure}");
                }
                debug!(log, "using provider {name} of libfabric {release}");
                if unfit.is_empty() && found.provider.burns_cpu && config.provider.is_none() && filter.is_none() {
                    unfit.extend(unoffered(&rdma_nics, &release));
                }
                for reason in unfit {
                    warn!(log, "using provider {name}, because {reason}");
                }
                if name == "tcp;ofi_rxm"
                    && !config.provider.iter().flat_map(|list| list.split(',')).any(|it| it == name)
                {
                    let hint =
                        if filter.is_some() { "; FI_PROVIDER may be hiding it, as 1.17 calls it `net`" } else { "" };
                    warn!(log, "using provider {name}, which needs far more memory than native tcp{hint}");
                }
                return Ok(devices);
            }
            Err(Rejection::Absent) => absent.push(name),
            Err(Rejection::Unfit(reason)) => unfit.push(format!("{name} {reason}")),
        }
    }
    if !absent.is_empty() {
        unfit.push(format!(
            "libfabric {release} finds no device for {} (`fi_info -l` lists its providers)",
            absent.join(", ")
        ));
    }
    if !config.interfaces.is_default() {
        let setting = format!("the interfaces setting (MULTIRAIL_INTERFACES) is `{}`", config.interfaces);
        match !nics.is_empty() && !nics.iter().any(|name| config.interfaces.admits(name)) {
            true => unfit.insert(0, format!("{setting}, which selects no NIC here")),
            false => unfit.push(setting),
        }
    }
    if !config.topology.groups.0.is_empty() {
        unfit.push(format!("the groups setting (MULTIRAIL_GROUPS) is `{}`", config.topology.groups));
    }
    let excluded = config.provider.as_ref().and_then(|list| list.strip_prefix('^'));
    unfit.extend(excluded.map(|list| format!("the provider setting (MULTIRAIL_PROVIDER) leaves out {list}")));
    unfit.extend(filter.map(|list| format!("FI_PROVIDER={list} limits what libfabric offers")));
    let named = config.provider.as_ref().filter(|_| excluded.is_none());
    let subject = named.map_or("no provider can".into(), |name| format!("provider {name} cannot"));
    Err(Error::new(ErrorKind::Unavailable, format!("{subject} be used: {}", unfit.join("; "))))
}

/// Why `nics`, this host's RDMA NICs, go unused when no hardware provider has answered at all.
fn unoffered(nics: &[String], release: &str) -> Option<String> {
    (!nics.is_empty()).then(|| {
        format!(
            "libfabric {release} has no provider for {} (`fi_info -l` lists its providers, and FI_LOG_LEVEL=warn \
             shows why one gave up; MULTIRAIL_PROVIDER=tcp says that this is meant)",
            nics.join(", ")
        )
    })
}

impl Findings {
    pub(super) fn of(name: &str, config: &Config) -> Result<Self, Rejection> {
        let provider = Provider::named(name);
        let (needs, mut offers) = best_offers(name, provider, config)?;
        // Without this list the rails still work; they only lose their netmasks.
        let host = if_addrs::get_if_addrs().unwrap_or_default();
        let place_on_host = |offer: &Offer| host.iter().position(|interface| Some(interface.ip()) == offer.ip());
        // The kernel lists an interface's primary address first, and libfabric does not.
        offers.sort_by_key(|offer| place_on_host(offer).unwrap_or(usize::MAX));
        let (candidates, rails): (Vec<_>, _) =
            offers.iter().map(|offer| plan_rail(offer, place_on_host(offer).map(|place| &host[place]))).unzip();
        let mut rulings = match provider.host_only {
            true => interfaces::judge(&candidates, &Interfaces::default(), &TopologyOptions::default()),
            false => interfaces::judge(&candidates, &config.interfaces, &config.topology),
        };
        let detours = leave_out_detours(&candidates, &mut rulings, &host);
        Ok(Self { name: name.into(), provider, needs, rails, candidates, rulings, detours })
    }

    pub(super) fn address(&self, candidate: usize) -> &str {
        &self.rails[candidate].nic.info.address
    }

    /// The words of the groups setting that name no rail.
    pub(super) fn missing_from_groups<'c>(&self, config: &'c Config) -> impl Iterator<Item = &'c String> {
        let rails = || self.rulings.iter().filter(|(_, objection)| objection.is_none());
        let words = config.topology.groups.0.iter().flatten().filter(|_| !self.provider.host_only);
        words.filter(move |word| !rails().any(|&(index, _)| self.candidates[index].is_named(word)))
    }

    /// At least one.
    pub(super) fn devices(&self, config: &Config) -> Result<Vec<DevicePlan>, Rejection> {
        let chosen = interfaces::chosen(&self.candidates, &self.rulings)
            .map_err(|why| Rejection::Unfit(format!("has no usable interface ({why})")))?;
        let memory = accelerator::kind(config);
        let equip = |rail: &RailPlan| RailPlan { offer: rail.offer.with_accelerator(memory), ..rail.clone() };
        let rails: Vec<_> = chosen.iter().map(|&index| equip(&self.rails[index])).collect();
        let nics: Vec<_> = rails.iter().map(|rail| rail.nic.clone()).collect();
        let (tree, mut options) = (Tree::of_this_host(), config.topology.clone());
        if self.provider.host_only {
            options.groups.0.clear();
        }

        let mut seat = None;
        let (groups, budget) = if config.is_mpi_rank {
            let budget = Budget::of_this_thread(config.mpi_contexts, config);
            let arrange = |order: &mut _| seat = spread::arrange(order, &nics, &budget.allowed).map(Arc::new);
            options.copies = 1;
            (topology::in_one_group(&tree, &nics, &options, arrange), budget)
        } else {
            let groups = topology::group(&tree, &nics, &options);
            let opened = if tree.gpus().count() > 1 { groups_per_rank(groups.len()) } else { groups.len() };
            (groups, Budget::of_this_thread(opened * options.copies, config))
        };

        let system = rustix::system::uname();
        let protocol = if self.needs.write { Protocol::Rdma } else { Protocol::SendRecv };
        let source =
            Source { host: system.nodename().to_bytes(), provider: &self.name, protocol, tree: &tree, nics: &nics };
        let plan = |(info, group): (_, &Group)| {
            let rails = group.rails.iter().map(|&index| rails[index].clone()).collect();
            DevicePlan { info, provider: self.provider, rails, budget: budget.clone(), _seat: seat.clone() }
        };
        Ok(topology::list(&source, &groups, &options).into_iter().map(plan).collect())
    }
}

/// A rail whose traffic leaves by another rail is left out. One that leaves by an unused interface stays.
fn leave_out_detours(candidates: &[Candidate], rulings: &mut [Ruling], host: &[Interface]) -> Vec<Detour> {
    let chosen = Vec::from_iter(rulings.iter().filter(|it| it.1.is_none()).map(|it| candidates[it.0].interface()));
    let judge = |(index, objection): &mut Ruling| {
        let Candidate { name, ip, .. } = &candidates[*index];
        let detour = detour(host.iter().find(|it| it.name == *name && Some(it.ip()) == *ip)?, host)?;
        *objection = chosen.contains(&detour.leaves_by.as_str()).then_some(DETOURED);
        Some(detour)
    };
    rulings.iter_mut().filter(|it| it.1.is_none()).filter_map(judge).collect()
}

/// The most that the chosen protocol can use of what the provider has.
fn best_offers(name: &str, provider: Provider, config: &Config) -> Result<(Needs, Vec<Offer>), Rejection> {
    let ask = |needs, options| {
        ofi::offers(name, needs, provider.quirks, options)
            .map_err(|cause| Rejection::Unfit(format!("did not answer ({cause})")))
    };
    let least = Needs { write: false, tagged: false };
    if ask(least, FabricOptions::default())?.is_empty() {
        return Err(Rejection::Absent);
    }
    if !provider.quirks.allow(config.fabric.progress) {
        return Err(Rejection::Unfit("cannot reset a rail safely while fabric.progress is auto".into()));
    }
    if config.fabric != FabricOptions::default() && ask(least, config.fabric)?.is_empty() {
        return Err(Rejection::Unfit("does not have the fabric.progress or fabric.av_type that is set".into()));
    }
    let (choices, lack): (&[_], _) = match config.protocol {
        Protocol::Auto => (&[(true, true), (true, false), (false, true)], "has neither RMA nor 48-bit tags"),
        Protocol::Rdma => (&[(true, true), (true, false)], "has no RMA, which protocol rdma needs"),
        Protocol::SendRecv if provider.quirks.verbs => (&[(true, false)], "has no RMA"),
        Protocol::SendRecv => (&[(false, true)], "has no 48-bit tags, which protocol sendrecv needs"),
    };
    for &(write, tagged) in choices {
        let needs = Needs { write, tagged };
        let offers = ask(needs, config.fabric)?;
        if !offers.is_empty() {
            return Ok((needs, offers));
        }
    }
    Err(Rejection::Unfit(lack.into()))
}

fn plan_rail(offer: &Offer, on_host: Option<&Interface>) -> (Candidate, RailPlan) {
    let failure = on_host.and_then(|interface| UdpSocket::bind((interface.ip(), 0)).err());
    let unbindable = failure.is_some_and(|error| error.kind() == io::ErrorKind::AddrNotAvailable);
    let mut candidate =
        Candidate { name: offer.domain_name(), ip: offer.ip(), pci_address: offer.pci_address(), unbindable };
    let pci_path = sysfs::pci_path(candidate.pci_address.as_deref(), candidate.interface());
    if let Some(address) = pci_path.as_ref().and_then(|path| path.file_name()) {
        candidate.pci_address = Some(address.to_string_lossy().into());
    }
    let (link_address, bits_per_second) = offer.link().unwrap_or_default();
    let speed_mbps = Some(bits_per_second / 1_000_000).filter(|&speed| speed > 0);
    let info = RailInfo {
        name: candidate.name.clone(),
        address: candidate.ip.map_or(link_address, |ip| ip.to_string()),
        speed_mbps: speed_mbps.or_else(|| sysfs::speed_mbps(candidate.interface())).unwrap_or(SPEED_DEFAULT_MBPS),
        pci_address: candidate.pci_address.clone(),
    };
    let subnet_mask = on_host.map(subnets::netmask).map_or(Address::NONE, subnets::subnet_mask);
    (candidate, RailPlan { nic: Nic { info, pci_path }, offer: offer.clone(), subnet_mask })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn silence() -> Logger {
        Logger::root(slog::Discard, slog::o!())
    }

    fn found(provider: Option<&str>, protocol: Protocol, interfaces: &str) -> Result<Vec<DevicePlan>> {
        let (provider, interfaces) = (provider.map(String::from), interfaces.parse().unwrap());
        discover(&Config { provider, protocol, interfaces, ..Config::default() }, &silence())
    }

    #[test]
    fn tcp_and_net_both_mean_the_native_provider() {
        for provider in [None, Some("tcp"), Some("net")] {
            let devices = found(provider, Protocol::Auto, "lo").unwrap();
            let [device] = &devices[..] else { panic!("loopback is one device") };
            assert_eq!((device.family(), &*device.info.name, &*device.info.protocol), ("tcp", "lo", "rdma"));
            assert_eq!((&*device.info.rails[0].address, device.info.speed_mbps), ("127.0.0.1", SPEED_DEFAULT_MBPS));
        }
        assert_eq!(found(Some("tcp;ofi_rxm"), Protocol::Auto, "lo").unwrap()[0].family(), "tcp;ofi_rxm");
    }

    #[test]
    fn the_protocol_decides_what_the_rails_can_do() {
        for (protocol, write) in [(Protocol::Rdma, true), (Protocol::SendRecv, false)] {
            let device = found(Some("tcp"), protocol, "lo").unwrap().remove(0);
            let can = crate::fabric::Fabric::abilities(&*device.open_rails(&silence()).unwrap().1[0]);
            assert_eq!((can.write, can.write_notice, can.tagged), (write, write, true));
            assert_eq!(device.info.protocol, protocol.to_string());
            assert_eq!(can.subnet_mask.as_bytes()[..8], [0xff, 0xff, 0, 0, 0xff, 0, 0, 0]);
        }
    }

    #[test]
    fn a_failure_says_what_was_rejected_and_why() {
        let failure = |provider, interfaces| found(provider, Protocol::Auto, interfaces).err().unwrap();
        let error = failure(Some("pigeon"), "auto");
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().contains("finds no device for pigeon"), "{error}");
        let text = failure(None, "absent7").to_string();
        let cause = "the interfaces setting (MULTIRAIL_INTERFACES) is `absent7`, which selects no NIC here";
        assert!(text.starts_with(&format!("no provider can be used: {cause}")), "{text}");
        assert!(text.contains("left out by the interfaces setting"), "{text}");
    }

    #[test]
    fn falling_to_tcp_beside_rdma_nics_has_a_reason_that_names_them() {
        assert!(unoffered(&["cxi0".into(), "cxi1".into()], "2.3").unwrap().contains("no provider for cxi0, cxi1"));
        assert_eq!(unoffered(&[], "2.3"), None);
    }

    fn found_with(settings: &[(&str, &str)]) -> Result<Vec<DevicePlan>> {
        let mut config = Config { interfaces: "lo".parse().unwrap(), ..Config::default() };
        settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
        discover(&config, &silence())
    }

    #[test]
    fn a_list_gives_its_first_provider_that_is_there() {
        let devices = found_with(&[("transport.provider", "pigeon,tcp;ofi_rxm,tcp")]).unwrap();
        assert_eq!(devices[0].family(), "tcp;ofi_rxm");
        let text = found_with(&[("transport.provider", "^efa,cxi,verbs,tcp")]).err().unwrap().to_string();
        assert!(text.starts_with("no provider can") && text.contains("leaves out efa,cxi,verbs,tcp"), "{text}");
    }

    #[test]
    fn automatic_progress_is_refused_where_it_would_break_the_fence() {
        let with = |provider| found_with(&[("transport.provider", provider), ("fabric.progress", "auto")]);
        assert_eq!(with("tcp").unwrap()[0].open_rails(&silence()).unwrap().1.len(), 1);
        assert!(with("tcp;ofi_rxm").err().unwrap().to_string().contains("while fabric.progress is auto"));
    }

    #[test]
    fn an_mpi_rank_gets_one_device_and_a_seat_among_its_rails() {
        let mut config = Config::default().for_mpi_rank();
        [("topology.groups", "lo+lo"), ("topology.copies", "3")].iter().for_each(|it| config.set(it.0, it.1).unwrap());
        let devices = discover(&config, &silence()).unwrap();
        assert!(matches!(&devices[..], [only] if only.rails.len() == 2 && only._seat.is_some()));
    }

    #[test]
    fn groups_choose_the_rails_and_a_missing_nic_is_left_out() {
        let devices = found_with(&[("transport.interfaces", "auto"), ("topology.groups", "lo+absent7+lo,absent8")]);
        let [device] = &devices.unwrap()[..] else { panic!("one group has a NIC") };
        assert_eq!((&*device.info.name, device.open_rails(&silence()).unwrap().1.len()), ("lo+lo#2", 2));
        let text = found_with(&[("topology.groups", "absent7")]).err().unwrap().to_string();
        assert!(text.contains("lo: left out by the groups setting") && text.contains("`absent7`"), "{text}");
    }
}
