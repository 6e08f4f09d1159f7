//! Picks a provider, and groups its interfaces into devices.

use std::sync::Arc;

use if_addrs::Interface;
use slog::{Logger, debug, warn};

use super::cores::Budget;
use super::device::{DeviceInfo, DevicePlan, RailInfo, RailPlan};
use super::interfaces::{self, Candidate};
use super::providers::{self, Provider};
use super::{spread, sysfs};
use crate::config::{Config, FabricOptions, Interfaces, Protocol};
use crate::error::{Error, ErrorKind, Result};
use crate::fabric::ofi::{self, Needs, Offer};
use crate::wire::{Address, RAILS_MAX};

/// For links that report no speed, such as loopback and most virtual ones.
const SPEED_DEFAULT_MBPS: u64 = 10_000;

/// Why a provider was passed over.
enum Rejection {
    Absent,
    Unfit(String),
}

/// Finds this host's devices, of which there is at least one. Opens nothing.
pub(crate) fn discover(config: &Config, log: &Logger) -> Result<Vec<DevicePlan>> {
    let release = ofi::release()?;
    let filter = std::env::var("FI_PROVIDER").ok().filter(|list| !list.is_empty());
    let (mut absent, mut unfit) = (Vec::new(), Vec::new());
    for name in providers::candidates(config.provider.as_deref(), filter.as_deref()) {
        match survey(&name, config) {
            Ok(devices) => {
                debug!(log, "using provider {name} of libfabric {release}");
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
        unfit.push(format!("the interfaces setting (MULTIRAIL_INTERFACES) is `{}`", config.interfaces));
    }
    let excluded = config.provider.as_ref().and_then(|list| list.strip_prefix('^'));
    unfit.extend(excluded.map(|list| format!("the provider setting (MULTIRAIL_PROVIDER) leaves out {list}")));
    unfit.extend(filter.map(|list| format!("FI_PROVIDER={list} limits what libfabric offers")));
    let named = config.provider.as_ref().filter(|_| excluded.is_none());
    let subject = named.map_or("no provider can".into(), |name| format!("provider {name} cannot"));
    Err(Error::new(ErrorKind::Unavailable, format!("{subject} be used: {}", unfit.join("; "))))
}

fn survey(name: &str, config: &Config) -> Result<Vec<DevicePlan>, Rejection> {
    let provider = Provider::named(name);
    let (needs, offers) = best_offers(name, provider, config)?;
    let filter = if provider.host_only { &Interfaces::default() } else { &config.interfaces };
    let mut rails =
        plan_rails(offers, filter).map_err(|why| Rejection::Unfit(format!("has no usable interface ({why})")))?;

    let sizes = if config.is_mpi_rank { vec![rails.len().min(RAILS_MAX)] } else { device_sizes(rails.len()) };
    let budget = Budget::of_this_thread(if config.is_mpi_rank { config.mpi_contexts } else { sizes.len() }, config.pin);
    let seat = config.is_mpi_rank.then(|| spread::arrange(&mut rails, &budget.allowed)).flatten().map(Arc::new);
    let mut rest = rails.into_iter();
    let device = |size| {
        let rails: Vec<_> = rest.by_ref().take(size).collect();
        let device = rails.iter().map(|rail| rail.info.name.as_str()).collect::<Vec<_>>().join("+");
        let info = DeviceInfo {
            guid: guid(rustix::system::uname().nodename().to_bytes(), &device),
            name: device,
            provider: name.into(),
            protocol: if needs.write { Protocol::Rdma } else { Protocol::SendRecv }.to_string(),
            pci_path: rails[0].pci_path.as_ref().map(|path| path.display().to_string()),
            speed_mbps: rails.iter().map(|rail| rail.info.speed_mbps).sum(),
            latency_us: provider.latency_us,
            rails: rails.iter().map(|rail| rail.info.clone()).collect(),
        };
        DevicePlan { info, provider, rails, budget: budget.clone(), _seat: seat.clone() }
    };
    Ok(sizes.into_iter().map(device).collect())
}

/// The most that the chosen protocol can use of what the provider has.
fn best_offers(name: &str, provider: Provider, config: &Config) -> Result<(Needs, Vec<Offer>), Rejection> {
    let ask = |needs, options| {
        let mut offers = ofi::offers(name, needs, provider.quirks, options)
            .map_err(|cause| Rejection::Unfit(format!("did not answer ({cause})")))?;
        offers.retain(|offer| provider.unfit_fabric != Some(&offer.fabric_name()));
        Ok(offers)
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

fn plan_rails(mut offers: Vec<Offer>, filter: &Interfaces) -> Result<Vec<RailPlan>, String> {
    // Without this list the rails still work; they only lose their netmasks.
    let host = if_addrs::get_if_addrs().unwrap_or_default();
    let place_on_host = |offer: &Offer| host.iter().position(|interface| Some(interface.ip()) == offer.ip());
    // The kernel lists an interface's primary address first, and libfabric does not.
    offers.sort_by_key(|offer| place_on_host(offer).unwrap_or(usize::MAX));
    let candidates: Vec<_> =
        offers.iter().map(|offer| Candidate { name: offer.domain_name(), ip: offer.ip() }).collect();
    let plan = |index: usize| {
        let offer = &offers[index];
        plan_rail(offer, &candidates[index], place_on_host(offer).map(|place| &host[place]))
    };
    Ok(interfaces::choose(&candidates, filter)?.into_iter().map(plan).collect())
}

fn plan_rail(offer: &Offer, candidate: &Candidate, on_host: Option<&Interface>) -> RailPlan {
    let (link_address, bits_per_second) = offer.link().unwrap_or_default();
    let speed_mbps = Some(bits_per_second / 1_000_000).filter(|&speed| speed > 0);
    RailPlan {
        info: RailInfo {
            name: candidate.name.clone(),
            address: candidate.ip.map_or(link_address, |ip| ip.to_string()),
            speed_mbps: speed_mbps.or_else(|| sysfs::speed_mbps(candidate.interface())).unwrap_or(SPEED_DEFAULT_MBPS),
        },
        offer: offer.clone(),
        subnet_mask: on_host.map(interfaces::netmask).map_or(Address::NONE, interfaces::subnet_mask),
        pci_path: sysfs::pci_path(offer.pci_address().as_deref(), candidate.interface()),
    }
}

/// As few devices as can hold the rails, as equal as they can be.
fn device_sizes(rails: usize) -> Vec<usize> {
    let devices = rails.div_ceil(RAILS_MAX);
    (0..devices).map(|index| rails / devices + usize::from(index < rails % devices)).collect()
}

/// NCCL takes devices with one guid for ports of one NIC, even across hosts.
fn guid(host: &[u8], device: &str) -> u64 {
    u64::from(crc32fast::hash(host)) << 32 | u64::from(crc32fast::hash(device.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(provider: Option<&str>, protocol: Protocol, interfaces: &str) -> Result<Vec<DevicePlan>> {
        let (provider, interfaces) = (provider.map(String::from), interfaces.parse().unwrap());
        discover(
            &Config { provider, protocol, interfaces, ..Config::default() },
            &Logger::root(slog::Discard, slog::o!()),
        )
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
            let can = device.open_rails().unwrap()[0].abilities();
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
        assert!(text.contains("left out by the interfaces setting") && text.contains("`absent7`"), "{text}");
    }

    fn found_with(settings: &[(&str, &str)]) -> Result<Vec<DevicePlan>> {
        let mut config = Config { interfaces: "lo".parse().unwrap(), ..Config::default() };
        settings.iter().for_each(|(key, value)| config.set(key, value).unwrap());
        discover(&config, &Logger::root(slog::Discard, slog::o!()))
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
        assert_eq!(with("tcp").unwrap()[0].open_rails().unwrap().len(), 1);
        assert!(with("tcp;ofi_rxm").err().unwrap().to_string().contains("while fabric.progress is auto"));
    }

    #[test]
    fn rails_beyond_the_limit_are_split_evenly() {
        assert_eq!([1, 8, 9, 17].map(device_sizes), [vec![1], vec![8], vec![5, 4], vec![6, 6, 5]]);
    }

    #[test]
    fn a_guid_is_stable_and_tells_hosts_and_devices_apart() {
        assert_eq!(guid(b"a", "b"), 0xe8b7_be43_71be_eff9);
        assert!(guid(b"a", "eth0") != guid(b"a", "eth1") && guid(b"a", "eth0") != guid(b"b", "eth0"));
    }
}
