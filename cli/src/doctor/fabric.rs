//! libfabric, its providers and their interfaces.

use multirail::host::{ProviderReport, Survey, Verdict, survey};
use multirail::{Config, RailInfo, checkup};

use super::finding::{Check, Finding, Level};
use super::host::Host;
use super::progress::Progress;

/// The oldest release that multirail has run on.
const RELEASE_MIN: (u32, u32) = (1, 17);

/// Gives the devices, unless there are none. Without settings it can check only the library.
pub(super) fn check(config: Option<&Config>, progress: &Progress) -> Option<Host> {
    progress.begin("loading libfabric and asking its providers");
    let found = checkup::libfabric_file().and_then(|file| Ok((file, survey(config.unwrap_or(&Config::default()))?)));
    let advice = "install libfabric 1.17 or later (the package libfabric1), or put its directory on LD_LIBRARY_PATH";
    let (file, survey) =
        found.map_err(|error| progress.add(Check::Libfabric.failure(error.to_string(), advice))).ok()?;
    let loaded = format!("{}, from {}", survey.libfabric, file.display());
    let release = survey.libfabric.split_once('.').and_then(|(a, b)| Some((a.parse().ok()?, b.parse().ok()?)));
    progress.add(match release.is_some_and(|release| release < RELEASE_MIN) {
        true => Check::Libfabric.warning(format!("{loaded}, is older than any that multirail has run on"), advice),
        false => Check::Libfabric.ok(loaded),
    });

    let host = Host::new(config?);
    let mut findings = providers(&survey.providers);
    if let Err(error) = &host {
        let advice = "unset or correct any setting that this names, \
                      or load the NIC's driver and a libfabric that has its provider";
        findings.push(Check::Provider.failure(error.to_string(), advice));
    }
    findings.extend(interfaces(&survey));
    findings.extend(host.iter().flat_map(|host| unequal_speeds(&host.rails())));
    findings.into_iter().for_each(|finding| progress.add(finding));
    host.ok()
}

fn providers(reports: &[ProviderReport]) -> Vec<Finding> {
    let chosen = reports.iter().position(|report| matches!(report.verdict, Verdict::Chosen));
    let judge = |(at, ProviderReport { name, verdict, .. }): (usize, &ProviderReport)| match verdict {
        Verdict::Chosen if name == "tcp;ofi_rxm" => Some(Check::Provider.warning(
            format!("{name} is used, which needs far more memory than native tcp"),
            "unset FI_PROVIDER or add `net` to it, and name no provider but `tcp` in MULTIRAIL_PROVIDER",
        )),
        Verdict::Chosen if name == "shm" => Some(Check::Provider.warning(
            format!("{name} is used, which reaches no other host"),
            "unset FI_PROVIDER and MULTIRAIL_PROVIDER for a job on several hosts",
        )),
        Verdict::Chosen => Some(Check::Provider.ok(format!("{name} is used"))),
        Verdict::Usable => Some(Check::Provider.ok(format!("{name} would work too, and comes later in the order"))),
        Verdict::Unfit(reason) => Some(Check::Provider.finding(
            if chosen.is_some_and(|chosen| at < chosen) { Level::Warning } else { Level::Note },
            format!("{name} is passed over, because it {reason}"),
            "if you want it, change that setting or mend that fault",
        )),
        Verdict::Absent => None,
    };
    let mut findings: Vec<_> = reports.iter().enumerate().filter_map(judge).collect();
    let absent = reports.iter().filter(|report| matches!(report.verdict, Verdict::Absent));
    // Each release of libfabric has the native tcp provider under just one of its two names.
    let is_tcp = |report: &&ProviderReport| ["tcp", "net"].contains(&&*report.name);
    let has_tcp = reports.iter().filter(is_tcp).any(|report| report.verdict != Verdict::Absent);
    let absent: Vec<_> = absent.filter(|report| !(has_tcp && is_tcp(report))).map(|report| &*report.name).collect();
    if !absent.is_empty() {
        findings.push(Check::Provider.note(
            format!("libfabric finds no device for {}", absent.join(", ")),
            "if the host has such a NIC, check its driver, FI_PROVIDER, and that `fi_info -l` lists the provider",
        ));
    }
    findings
}

fn interfaces(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    // The interfaces of a provider that merely lost to another say nothing new.
    let telling =
        survey.providers.iter().filter(|report| matches!(report.verdict, Verdict::Chosen | Verdict::Unfit(_)));
    for ProviderReport { name: provider, interfaces, .. } in telling {
        let mut rejected = std::collections::BTreeMap::<_, Vec<_>>::new();
        for interface in interfaces {
            let address =
                if interface.address.is_empty() { String::new() } else { format!(" ({})", interface.address) };
            rejected
                .entry((&interface.rejection, interface.is_faulty))
                .or_default()
                .push(format!("{}{address}", interface.name));
        }
        findings.extend(rejected.into_iter().map(|((rejection, is_faulty), names)| match rejection {
            None => Check::Interface.ok(format!("{provider} uses {}", names.join(", "))),
            Some(reason) => Check::Interface.note(
                format!("{provider} does not use {}: {reason}", names.join(", ")),
                if is_faulty { "mend its address or route" } else { "to use one, name it in MULTIRAIL_INTERFACES" },
            ),
        }));
    }
    for down in &survey.down {
        findings.push(Check::Interface.finding(
            if down.named { Level::Failure } else { Level::Warning },
            format!("the link of {} is down, so it is no rail", down.name),
            format!("check its cable and `ip link show {}`, or leave it out of MULTIRAIL_INTERFACES", down.name),
        ));
    }
    findings.extend(survey.detours.iter().map(|detour| Check::Interface.warning(detour.fault.clone(), &detour.cure)));
    findings.extend(survey.unmatched.iter().map(|name| {
        Check::Interface.warning(
            format!("`{name}` in the settings matches no interface of this host"),
            "correct it, unless the name is meant for other hosts",
        )
    }));
    findings
}

/// A link that has settled on a lower speed than its like is a common fault of cables.
fn unequal_speeds(rails: &[&RailInfo]) -> Vec<Finding> {
    let fastest = rails.iter().map(|rail| rail.speed_mbps).max().unwrap_or(0);
    let slower = rails.iter().filter(|rail| rail.speed_mbps < fastest);
    let finding = |rail: &&RailInfo| {
        Check::Interface.warning(
            format!("{} has a link of {} Mbit/s, and another rail has {fastest}", rail.name, rail.speed_mbps),
            "check its cable and switch port; if it is a management NIC, leave it out with MULTIRAIL_INTERFACES",
        )
    };
    slower.map(finding).collect()
}
