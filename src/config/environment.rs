//! The `MULTIRAIL_*` variables.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::settings::SETTINGS;
use super::wording::{closest, closest_setting, echo, list};
use super::{Config, Source, aws_ofi_nccl, invalid};
use crate::Result;

pub(super) const PREFIX: &str = "MULTIRAIL_";
const FILE_VARIABLE: &str = "MULTIRAIL_CONFIG";
/// Left to test suites.
const TEST_PREFIX: &str = "MULTIRAIL_TEST_";

/// A snapshot of the variables that are, or look like, ours or aws-ofi-nccl's.
pub(super) struct Environment(Vec<(String, OsString)>);

impl Environment {
    pub(super) fn new(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Self {
        let named = variables.into_iter().map(|(name, value)| (name.to_string_lossy().into_owned(), value));
        let mut ours: Vec<_> =
            named.filter(|(name, _)| looks_ours(name) || name.starts_with(aws_ofi_nccl::PREFIX)).collect();
        ours.sort();
        Self(ours)
    }

    /// The file that the environment names, and the variable that does so.
    pub(super) fn file(&self) -> Option<(&Path, &'static str)> {
        self.get(FILE_VARIABLE).map(|path| (Path::new(path), FILE_VARIABLE))
    }

    /// Lays the variables over `config`, and notes those that mean nothing.
    pub(super) fn apply(&self, config: &mut Config) -> Result<()> {
        for setting in SETTINGS {
            let Some(value) = self.get(setting.variable) else { continue };
            let Some(text) = value.to_str() else {
                return Err(invalid(format!("{}: {} is not UTF-8", setting.variable, echo(&value.to_string_lossy()))));
            };
            config.assign(setting, text, Source::Variable(setting.variable))?;
        }
        let unknown = self.names().filter(|name| looks_ours(name) && !is_known(name));
        config.warnings.extend(unknown.map(warning));
        Ok(())
    }

    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    /// Scripts with CRLF line ends leave a CR on values, and `docker --env-file` leaves quotes. Templates expand
    /// what was not given to nothing, so an empty variable counts as unset.
    pub(super) fn get(&self, name: &str) -> Option<&OsStr> {
        let value = self.0.iter().find(|(known, _)| known == name)?.1.as_bytes().trim_ascii();
        let value = match value {
            [b'"', inner @ .., b'"'] | [b'\'', inner @ .., b'\''] => inner.trim_ascii(),
            _ => value,
        };
        (!value.is_empty()).then(|| OsStr::from_bytes(value))
    }
}

fn looks_ours(name: &str) -> bool {
    name.to_ascii_uppercase().starts_with(PREFIX)
}

fn known() -> impl Iterator<Item = &'static str> {
    SETTINGS.iter().map(|setting| setting.variable).chain([FILE_VARIABLE])
}

fn is_known(name: &str) -> bool {
    name.starts_with(TEST_PREFIX) || known().any(|known| known == name)
}

fn warning(name: &str) -> String {
    // The shared prefix would make every name look close.
    let word = &name[PREFIX.len()..];
    let file = || closest(word, [("CONFIG", FILE_VARIABLE), ("CONFIG_FILE", FILE_VARIABLE)]);
    let started = || known().find(|known| known.starts_with(&name.to_ascii_uppercase()) && !word.is_empty());
    match closest_setting(word).map(|setting| setting.variable).or_else(file).or_else(started) {
        Some(meant) => format!("ignoring unknown variable {}; did you mean `{meant}`?", echo(name)),
        None => format!("ignoring unknown variable {}; the variables are {}", echo(name), list(known())),
    }
}
