//! Reads the caller's variables, and writes new values for a POSIX shell.

use std::env::VarError;
use std::path::Path;

use crate::Result;

/// The lines for the shell to evaluate.
#[derive(Default)]
pub(super) struct Exports(String);

impl Exports {
    pub(super) fn set(&mut self, name: &str, value: &str) {
        self.0 += &format!("export {name}={}\n", quoted(value));
    }

    /// Sets `name` to the search path `present`, with `directory` put or moved to its front.
    pub(super) fn put_first(&mut self, name: &str, directory: &Path, present: Option<&str>) -> Result<()> {
        let directory = text(directory)?;
        // The dynamic loader splits at both, and has no way to escape them.
        if directory.contains([':', ';']) {
            return Err(format!("{name} cannot hold {directory}; install under a path with no `:` or `;`").into());
        }
        let others = present.into_iter().flat_map(|list| list.split(':')).filter(|&entry| entry != directory);
        self.set(name, &Vec::from_iter([directory].into_iter().chain(others)).join(":"));
        Ok(())
    }

    pub(super) fn script(&self) -> &str {
        &self.0
    }
}

/// The value of one of the caller's variables. An empty one counts as unset.
pub(super) fn variable(name: &str) -> Result<Option<String>> {
    match std::env::var(name) {
        Err(VarError::NotUnicode(_)) => Err(format!("{name} is not valid UTF-8").into()),
        value => Ok(value.ok().filter(|value| !value.is_empty())),
    }
}

pub(super) fn text(path: &Path) -> Result<&str> {
    path.to_str().ok_or_else(|| format!("the path {} is not valid UTF-8", path.display()).into())
}

/// `value` as one word, in which the shell expands nothing.
pub(super) fn quoted(value: &str) -> String {
    format!("'{}'", value.replace('\'', r"'\''"))
}
