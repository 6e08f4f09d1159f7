//! Tagged messaging among a group of ranks.

use super::Context;
use super::service::News;

/// What the groups can be told by callers.
#[derive(Debug)]
pub(crate) enum GroupMsg {}

/// All of a device's groups.
#[derive(Default)]
pub(super) struct Groups {}

impl Groups {
    pub(super) fn handle(&mut self, msg: GroupMsg, _cx: &mut Context<'_>) {
        match msg {}
    }

    pub(super) fn hear(&mut self, _group: u32, _news: News, _cx: &mut Context<'_>) {}
}
