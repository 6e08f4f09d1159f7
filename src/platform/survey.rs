//! All that discovery could choose from on this host, with the reason for each rejection.

use std::collections::BTreeSet;

use super::discovery::{Findings, Rejection, libfabric_filter};
use super::interfaces::{UNBINDABLE, is_missed};
use super::routes::{DETOURED, Detour};
use super::{DeviceInfo, providers};
use crate::config::Config;
use crate::error::Result;
use crate::fabric::ofi;

/// What [`survey`] finds.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// Its version, such as `1.17`.
    pub libfabric: String,
    /// Every provider that the settings allow, best first.
    pub providers: Vec<ProviderReport>,
    /// Those of the chosen provider. Empty if there is none.
    pub devices: Vec<DeviceInfo>,
    /// Interfaces that have an address but no link. libfabric does not offer them.
    pub down: Vec<DownInterface>,
    /// Rails whose traffic leaves by another interface.
    pub detours: Vec<Detour>,
    /// Names in `transport.interfaces` or `topology.groups` that match nothing.
    pub unmatched: Vec<String>,
}

/// One provider.
#[derive(Clone, Debug)]
pub struct ProviderReport {
    /// As libfabric has it.
    pub name: String,
    /// Whether it would be used.
    pub verdict: Verdict,
    /// All that it offers, in natural order of names.
    pub interfaces: Vec<InterfaceReport>,
}

/// Whether a provider would be used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// A job would use it.
    Chosen,
    /// It would do, but a better one is chosen.
    Usable,
    /// libfabric lacks it, or finds no device for it.
    Absent,
    /// The reason goes on from the provider's name: "has no RMA, which ...".
    Unfit(String),
}

/// One interface of one provider.
#[derive(Clone, Debug)]
pub struct InterfaceReport {
    /// The name that it has as a rail.
    pub name: String,
    /// Its best address.
    pub address: String,
    /// Why it is not a rail, if it is not.
    pub rejection: Option<String>,
    /// No setting would make it a rail.
    pub is_faulty: bool,
}

/// An interface that would be a rail if its link were up.
#[derive(Clone, Debug)]
pub struct DownInterface {
    /// As the kernel has it.
    pub name: String,
    /// Whether the settings ask for it by name.
    pub named: bool,
}

/// Asks every provider, and opens nothing. It fails only if libfabric cannot be loaded.
pub fn survey(config: &Config) -> Result<Survey> {
    let mut survey = Survey { libfabric: ofi::release()?, ..Survey::default() };
    let mut offered = Vec::new();
    for name in providers::candidates(config.provider.as_deref(), libfabric_filter().as_deref()) {
        let mut interfaces = Vec::new();
        let devices = Findings::of(&name, config).and_then(|mut found| {
            interfaces.extend(found.rulings.iter().map(|&(index, objection)| InterfaceReport {
                name: found.candidates[index].name.clone(),
                address: found.address(index).into(),
                rejection: objection.map(String::from),
                is_faulty: matches!(objection, Some(UNBINDABLE | DETOURED)),
            }));
            let devices = found.devices(config);
            if devices.is_ok() && survey.devices.is_empty() {
                survey.detours = found.detours;
            }
            offered.append(&mut found.candidates);
            devices
        });
        let verdict = match devices {
            Ok(devices) if survey.devices.is_empty() => {
                survey.devices = devices.into_iter().map(|plan| plan.info).collect();
                Verdict::Chosen
            }
            Ok(_) => Verdict::Usable,
            Err(Rejection::Absent) => Verdict::Absent,
            Err(Rejection::Unfit(reason)) => Verdict::Unfit(reason),
        };
        survey.providers.push(ProviderReport { name, verdict, interfaces });
    }

    let host = if_addrs::get_if_addrs().unwrap_or_default();
    let down: BTreeSet<_> = host.iter().filter(|it| !it.is_oper_up()).map(|it| it.name.as_str()).collect();
    let (filter, words) = (&config.interfaces, config.topology.groups.0.concat());
    let missed = down.iter().filter(|name| is_missed(name, filter, &config.topology));
    survey.down.extend(missed.map(|&name| DownInterface {
        name: name.into(),
        named: filter.names_explicitly(name) || words.iter().any(|word| word == name),
    }));
    let names: Vec<_> = offered.iter().map(|candidate| &*candidate.name).chain(down.iter().copied()).collect();
    let is_known = |word: &&String| down.contains(word.as_str()) || offered.iter().any(|it| it.is_named(word));
    // Where no provider has answered, the names are not at fault.
    let unmatched = filter.unmatched(&names).chain(words.iter().filter(|word| !is_known(word)));
    survey.unmatched = unmatched.filter(|_| !offered.is_empty()).cloned().collect();
    Ok(survey)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn surveyed(providers: &str, interfaces: &str) -> Survey {
        let mut config = Config::default();
        config.set("transport.provider", providers).unwrap();
        config.set("transport.interfaces", interfaces).unwrap();
        survey(&config).unwrap()
    }

    #[test]
    fn each_provider_gets_a_verdict_and_a_name_that_matches_nothing_is_listed() {
        let survey = surveyed("pigeon,tcp;ofi_rxm,udp", "lo,absent7");
        let verdicts: Vec<_> = survey.providers.iter().map(|provider| &provider.verdict).collect();
        assert_eq!(verdicts, [&Verdict::Absent, &Verdict::Chosen, &Verdict::Usable]);
        assert_eq!((&*survey.devices[0].name, survey.unmatched), ("lo", vec!["absent7".into()]));
    }

    #[test]
    fn an_absent_provider_puts_no_blame_on_the_name_of_an_interface() {
        assert_eq!(surveyed("pigeon", "lo").unmatched, [""; 0]);
    }

    #[test]
    fn a_provider_with_no_rail_still_lists_its_interfaces() {
        let survey = surveyed("tcp;ofi_rxm", "absent7");
        let ProviderReport { verdict, interfaces, .. } = &survey.providers[0];
        assert!(survey.devices.is_empty() && matches!(verdict, Verdict::Unfit(_)));
        let loopback = interfaces.iter().find(|interface| interface.name == "lo").unwrap();
        assert_eq!(loopback.rejection.as_deref(), Some("left out by the interfaces setting"));
    }
}
