//! Settings that are wrong, misspelt or at odds with each other.

use std::time::Duration;

use multirail::Config;
use multirail::units::parse_duration;

use super::finding::{Check, Finding};
use super::progress::Progress;

/// Other programs' variables that decide what multirail gets. A misspelt one is silently ignored.
const NEIGHBOURS: [&str; 3] = ["NCCL_NET_PLUGIN", "NCCL_SOCKET_IFNAME", "FI_PROVIDER"];
const PREFIX: &str = "MULTIRAIL";

/// Gives the settings, unless they cannot be used.
pub(super) fn check(progress: &Progress) -> Option<Config> {
    progress.begin("reading the settings");
    let names = std::env::vars_os().map(|(name, _)| name.to_string_lossy().into_owned());
    let mut findings: Vec<_> = names.filter_map(|name| misspelt(&name)).collect();
    let config = Config::load().map(multirail::ffi::nccl::as_plugin);
    match &config {
        Ok(config) => {
            let ignored = |warning| Check::Settings.warning(warning, "correct or unset it");
            findings.extend(config.warnings().iter().map(ignored).chain(conflicts(config)));
        }
        Err(error) => findings.push(
            Check::Settings.failure(error.to_string(), "correct it and run this again: the rails have not been tested"),
        ),
    }
    if findings.is_empty() {
        findings.push(Check::Settings.ok("all are valid; `multirail config` shows them"));
    }
    findings.into_iter().for_each(|finding| progress.add(finding));
    config.ok()
}

/// The value of a setting, as a variable would give it.
pub(super) fn value(config: &Config, key: &str) -> String {
    let table: toml::Value = toml::from_str(&config.to_string()).expect("the settings are shown as TOML");
    let value = key.split('.').fold(&table, |table, name| &table[name]);
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// The library remarks on what follows a correct `MULTIRAIL_`. This finds the rest.
fn misspelt(name: &str) -> Option<Finding> {
    let upper = name.to_ascii_uppercase();
    let near = |word: &str, meant| strsim::osa_distance(word, meant) <= 1;
    let ours = || {
        let mut splits = upper.match_indices('_').map(|(at, _)| upper.split_at(at));
        let (prefix, rest) = splits.find(|(prefix, _)| near(prefix, PREFIX))?;
        (prefix != PREFIX).then(|| format!("{PREFIX}{rest}"))
    };
    let neighbour = NEIGHBOURS.into_iter().find(|&meant| name != meant && near(&upper, meant));
    let meant = neighbour.map(String::from).or_else(ours)?;
    Some(Check::Settings.warning(format!("nothing reads the variable {name}"), format!("did you mean {meant}?")))
}

fn conflicts(config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    let [peer, path] = ["timeouts.peer", "timeouts.path"].map(|key| value(config, key));
    match [&peer, &path].map(|text| parse_duration(text, Duration::ZERO..=Duration::MAX).ok()) {
        [None, _] => findings.push(Check::Settings.warning(
            "timeouts.peer is off, so a job whose peer dies will hang",
            "set MULTIRAIL_PEER_TIMEOUT, except while a rank is under a debugger",
        )),
        [Some(peer_time), Some(path_time)] if peer_time <= path_time => findings.push(Check::Settings.warning(
            format!("timeouts.peer ({peer}) is no longer than timeouts.path ({path}), so one dead rail may end a job"),
            "raise MULTIRAIL_PEER_TIMEOUT to many times MULTIRAIL_PATH_TIMEOUT",
        )),
        _ => {}
    }

    let given = |name| Some((name, variable(name).filter(|value| !value.is_empty())?));
    if let Some((name, list)) = given("NCCL_SOCKET_IFNAME").filter(|_| value(config, "transport.interfaces") == "auto")
    {
        findings.push(Check::Settings.note(
            format!("{name}={list} chooses NCCL's bootstrap network, and not multirail's rails"),
            "to limit the rails too, set MULTIRAIL_INTERFACES",
        ));
    }
    findings.extend(["FI_TCP_IFACE", "FI_NET_IFACE", "FI_VERBS_IFACE"].into_iter().filter_map(given).map(
        |(name, interface)| {
            Check::Settings.warning(
                format!("{name}={interface} can hide every other interface from that provider"),
                "unset it, and choose the rails with MULTIRAIL_INTERFACES",
            )
        },
    ));
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_near_miss_gets_the_name_that_was_meant_and_other_names_get_nothing() {
        for (name, meant) in [
            ("MULTI_RAIL_PROVIDER", "MULTIRAIL_PROVIDER"),
            ("MUTLIRAIL_PEER_TIMEOUT", "MULTIRAIL_PEER_TIMEOUT"),
            ("NCCL_NET_PLUGINS", "NCCL_NET_PLUGIN"),
            ("fi_provider", "FI_PROVIDER"),
        ] {
            assert_eq!(misspelt(name).unwrap().advice.unwrap(), format!("did you mean {meant}?"));
        }
        for name in ["MULTIRAIL_PROVIDER", "MULTIRAIL_X_Y", "FI_PROVIDER", "FI_PROVIDER_PATH", "NCCL_GIN_PLUGIN", "_"] {
            assert!(misspelt(name).is_none(), "{name}");
        }
    }
}
