//! Reads a callgrind file, written with no compression, into the costs of each loaded file.

use std::collections::HashMap;
use std::ops::AddAssign;
use std::path::Path;

use crate::Result;

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Cost {
    pub(crate) instructions: u64,
    pub(crate) system_calls: u64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.instructions += other.instructions;
        self.system_calls += other.system_calls;
    }
}

/// What one program or library has cost.
#[derive(Clone, Copy, Default)]
pub(crate) struct Share {
    /// Its own code, and what that calls outside libfabric, such as `memcpy`.
    pub(crate) own: Cost,
    /// Its calls of libfabric, with all that they call.
    pub(crate) libfabric: Cost,
}

/// By file name.
pub(crate) struct Profile(HashMap<String, Share>);

impl Profile {
    pub(crate) fn read(file: &Path) -> Result<Self> {
        let parsed = std::fs::read(file).map_err(Into::into).and_then(|text| parse(&String::from_utf8_lossy(&text)));
        parsed.map_err(|error| format!("cannot read {}: {error}", file.display()).into())
    }

    pub(crate) fn share(&self, file_name: &str) -> Share {
        self.0.get(file_name).copied().unwrap_or_default()
    }
}

fn parse(text: &str) -> Result<Profile> {
    let mut shares = HashMap::<String, Share>::new();
    let (mut object, mut callee, mut is_call) = ("", None, false);
    let (mut sum, mut totals) = (Cost::default(), None);
    for line in text.lines() {
        let file_name = |key| line.strip_prefix(key).and_then(|path| path.rsplit('/').next());
        if let Some(name) = file_name("ob=") {
            object = name;
        } else if let Some(name) = file_name("cob=") {
            callee = Some(name);
        } else if line.starts_with("calls=") {
            is_call = true;
        } else if let Some(figures) = line.strip_prefix("totals:") {
            totals = Some(cost(figures.split_whitespace())?);
        } else if line.starts_with("events:") && !line.starts_with("events: Ir sysCount") {
            return Err(format!("it has other {line}").into());
        } else if line.starts_with(|first: char| first.is_ascii_digit()) {
            // The first figure is a line of source. After `calls=`, the rest include all that the callee did.
            let (cost, share) = (cost(line.split_whitespace().skip(1))?, shares.entry(object.into()).or_default());
            match (std::mem::take(&mut is_call), callee.take().filter(|&callee| callee != object)) {
                (false, _) => [&mut share.own, &mut sum].into_iter().for_each(|total| *total += cost),
                (true, Some(callee)) if callee.starts_with("libfabric.") => share.libfabric += cost,
                (true, Some(_)) => share.own += cost,
                (true, None) => {}
            }
        }
    }
    if totals == Some(sum) { Ok(Profile(shares)) } else { Err("its costs do not add up to its totals".into()) }
}

/// Zeroes at the end are left out.
fn cost<'a>(mut figures: impl Iterator<Item = &'a str>) -> Result<Cost> {
    let mut next = || figures.next().map_or(Ok(0), str::parse);
    Ok(Cost { instructions: next()?, system_calls: next()? })
}
