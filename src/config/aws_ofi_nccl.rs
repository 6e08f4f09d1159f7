//! The `OFI_NCCL_*` variables that job scripts set for aws-ofi-nccl. `docs/migrating.md` lists them.
//!
//! They are the lowest layer: whatever is set for multirail itself, in a variable or in a file, wins.

use super::environment::Environment;
use super::settings::{COPIES_MAX, EAGER_MAX, SETTINGS, STRIPE_MIN, STRIPE_SIZES};
use super::wording::{echo, printable};
use super::{Config, FabricOptions, Source, invalid};
use crate::Result;
use crate::wire::RAILS_MAX;

pub(super) const PREFIX: &str = "OFI_NCCL_";

/// The most names that the remark on ignored variables gives.
const NAMES_MAX: usize = 64;

struct Alias {
    variable: &'static str,
    key: &'static str,
    meaning: Meaning,
}

/// How a variable's value becomes a setting's.
enum Meaning {
    /// When it is true, the setting has this value.
    Switch(&'static str),
    /// A whole number, which is brought within these bounds. `default` leaves the setting alone.
    Number { least: usize, most: usize, default: Option<i64> },
    /// These values, in any case. `None` leaves the setting alone.
    Choice(&'static [(&'static str, Option<&'static str>)]),
    /// The value, between these two.
    Within(&'static str, &'static str),
}

const fn alias(variable: &'static str, key: &'static str, meaning: Meaning) -> Alias {
    Alias { variable, key, meaning }
}

const fn size(least: usize, most: usize) -> Meaning {
    Meaning::Number { least, most, default: None }
}

const fn count(most: usize) -> Meaning {
    Meaning::Number { least: 1, most, default: Some(0) }
}

/// Of two for one setting, the first wins.
const ALIASES: &[Alias] = {
    use Meaning::{Choice, Switch, Within};
    &[
        // Scripts set SENDRECV because that plugin's RDMA protocol does not suit their provider. Ours is chosen by what does.
        alias("OFI_NCCL_PROTOCOL", "transport.protocol", Choice(&[("RDMA", Some("rdma")), ("SENDRECV", None)])),
        alias("OFI_NCCL_EXCLUDE_TCP_IF", "transport.interfaces", Within("^=", "")),
        alias("OFI_NCCL_EAGER_MAX_SIZE", "transport.eager_limit", size(0, EAGER_MAX)),
        alias("OFI_NCCL_MIN_STRIPE_SIZE", STRIPE_MIN, size(*STRIPE_SIZES.start(), *STRIPE_SIZES.end())),
        alias(
            "OFI_NCCL_PROGRESS_MODEL",
            "fabric.progress",
            Choice(&[("UNSPEC", None), ("AUTO", Some("auto")), ("MANUAL", Some("manual"))]),
        ),
        alias("OFI_NCCL_CQ_READ_COUNT", "fabric.cq_batch", count(FabricOptions::CQ_BATCH_MAX)),
        alias("OFI_NCCL_FORCE_NUM_RAILS", "topology.rails", count(RAILS_MAX)),
        alias("OFI_NCCL_NIC_DUP_CONNS", "topology.copies", count(COPIES_MAX)),
        alias("OFI_NCCL_NET_LATENCY", "topology.latency", Within("", "us")),
        alias("OFI_NCCL_DISABLE_DMABUF", "gpu.dmabuf", Switch("false")),
        alias("OFI_NCCL_GDR_FLUSH_DISABLE", "gpu.flush", Switch("off")),
        alias("OFI_NCCL_CUDA_FLUSH_ENABLE", "gpu.flush", Switch("cuda")),
        alias("OFI_NCCL_PLATFORM", "ec2.instance_type", Choice(&[("AWS", None), ("Default", Some("none"))])),
        alias("OFI_NCCL_FORCE_PRODUCT_NAME", "ec2.instance_type", Within("", "")),
        alias("OFI_NCCL_ABORT_ON_ERROR", "nccl.abort_on_error", Within("", "")),
    ]
};

/// Fills in the settings that are still at their defaults, and remarks on the variables that do nothing.
pub(super) fn apply(environment: &Environment, config: &mut Config) -> Result<()> {
    for Alias { variable, key, meaning } in ALIASES {
        let Some(text) = environment.get(variable) else { continue };
        if !matches!(config.source(key), Source::Default) {
            continue;
        }
        let text = text.to_string_lossy();
        let wrong = |expected| invalid(format!("{variable}: invalid value {}; expected {expected}", echo(&text)));
        let Some(value) = meaning.translate(&text).map_err(wrong)? else { continue };
        if let (Meaning::Number { .. }, Ok(asked @ 0..), Ok(given)) =
            (meaning, text.parse::<i64>(), value.parse::<i64>())
            && asked != given
        {
            config.warnings.push(format!("{variable} is {asked}, and the nearest that {key} can be is {given}"));
        }
        let setting = SETTINGS.iter().find(|setting| setting.key == *key).expect("every alias names a setting");
        config.assign(setting, &value, Source::Alias(variable))?;
    }
    let is_idle = |name: &&str| name.starts_with(PREFIX) && ALIASES.iter().all(|alias| alias.variable != *name);
    let idle = Vec::from_iter(environment.names().filter(is_idle).take(NAMES_MAX).map(printable));
    if !idle.is_empty() {
        let idle = idle.join(", ");
        config.warnings.push(format!("these variables of aws-ofi-nccl mean nothing to multirail: {idle}"));
    }
    Ok(())
}

impl Meaning {
    /// The setting's value, if the variable changes it. An error says what was expected.
    fn translate(&self, text: &str) -> Result<Option<String>, String> {
        let number = text.parse::<i64>();
        Ok(match *self {
            Self::Switch(value) => {
                let on = text.to_ascii_lowercase().parse().or(number.map(|number| number != 0));
                on.map_err(|_| "0, 1, true or false")?.then(|| value.into())
            }
            Self::Number { least, most, default } => {
                let number = number.map_err(|_| "a whole number")?;
                (Some(number) != default).then(|| number.clamp(least as i64, most as i64).to_string())
            }
            Self::Choice(choices) => {
                let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
                let names = || Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(", ");
                chosen.ok_or_else(|| format!("one of {}", names()))?.1.map(String::from)
            }
            Self::Within(before, after) => Some(format!("{before}{text}{after}")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::tests::{from_both, from_variables};

    fn shown(config: &Config, key: &str) -> String {
        (SETTINGS.iter().find(|setting| setting.key == key).unwrap().show)(config)
    }

    #[test]
    fn each_variable_reaches_its_setting_and_is_in_the_manual() {
        let expected = [
            ("RDMA", "rdma"),
            ("lo,docker0", "^=lo,docker0"),
            ("-1", "0B"),
            ("131072", "128KiB"),
            ("AUTO", "auto"),
            ("4", "4"),
            ("2", "2"),
            ("4", "4"),
            ("35.0", "35us"),
            ("1", "false"),
            ("True", "off"),
            ("2", "cuda"),
            ("default", "none"),
            ("p5.48xlarge", "p5.48xlarge"),
            ("1", "true"),
        ];
        assert_eq!(expected.len(), ALIASES.len());
        let manual = include_str!("../../docs/migrating.md");
        for (Alias { variable, key, .. }, (text, value)) in ALIASES.iter().zip(expected) {
            let config = from_variables(&[(variable, text)]).unwrap();
            assert_eq!((shown(&config, key), config.source(key).to_string()), (value.into(), variable.to_string()));
            assert_eq!(config.warnings(), [""; 0]);
            let name = format!("| `{}`", &variable[PREFIX.len()..]);
            assert!(manual.lines().any(|row| row.starts_with(&name) && row.contains(key)), "{variable}");
        }
    }

    #[test]
    fn their_defaults_leave_ours_alone() {
        let zeros = ["OFI_NCCL_FORCE_NUM_RAILS", "OFI_NCCL_NIC_DUP_CONNS", "OFI_NCCL_GDR_FLUSH_DISABLE"];
        let config = from_variables(&zeros.map(|variable| (variable, "0"))).unwrap();
        assert_eq!(config.to_string(), Config::default().to_string());
    }

    #[test]
    fn sendrecv_leaves_the_choice_to_the_provider_and_the_instance_type() {
        let config = from_variables(&[("OFI_NCCL_PROTOCOL", "SENDRECV")]).unwrap();
        assert!(matches!(config.source("transport.protocol"), Source::Default) && config.warnings().is_empty());
    }

    #[test]
    fn whatever_is_set_for_multirail_wins() {
        let protocol = |config: Result<Config>| shown(&config.unwrap(), "transport.protocol");
        assert_eq!(protocol(from_variables(&[("OFI_NCCL_PROTOCOL", "RMDA"), ("MULTIRAIL_PROTOCOL", "auto")])), "auto");
        assert_eq!(protocol(from_both("[transport]\nprotocol='auto'", &[("OFI_NCCL_PROTOCOL", "RDMA")])), "auto");
        let config = from_variables(&[("OFI_NCCL_MIN_STRIPE_SIZE", "131072"), ("MULTIRAIL_STRIPE_MAX", "4K")]).unwrap();
        assert_eq!((config.tunables.stripe_min, config.tunables.stripe_max), (4096, 4096));
        let config = from_variables(&[("OFI_NCCL_MIN_STRIPE_SIZE", "4194304")]).unwrap();
        assert_eq!((config.tunables.stripe_min, config.tunables.stripe_max), (4 << 20, 4 << 20));
    }

    #[test]
    fn a_number_beyond_our_range_is_brought_within_it_and_remarked_on() {
        let config = from_variables(&[("OFI_NCCL_EAGER_MAX_SIZE", "131072")]).unwrap();
        assert_eq!(config.tunables.eager_limit, Some(64 << 10));
        assert!(matches!(config.warnings(), [text] if text.contains("131072") && text.contains("65536")));
    }

    #[test]
    fn a_wrong_value_is_named() {
        for Alias { variable, .. } in ALIASES {
            let text = from_variables(&[(variable, "a/b")]).unwrap_err().to_string();
            assert!(text.starts_with(variable) && text.contains("a/b"), "{text}");
        }
    }

    #[test]
    fn the_others_get_one_remark_together() {
        let config = from_variables(&[("OFI_NCCL_TUNER_TYPE", "MODEL"), ("OFI_NCCL_CQ_SIZE", "9")]).unwrap();
        assert!(matches!(config.warnings(), [text] if text.ends_with(": OFI_NCCL_CQ_SIZE, OFI_NCCL_TUNER_TYPE")));
    }
}
