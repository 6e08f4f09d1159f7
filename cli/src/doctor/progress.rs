//! What the process that runs the checks tells the one that prints.

use serde::{Deserialize, Serialize};

use super::finding::{Finding, one_line};
use super::verdict::Path;
use crate::Result;
use crate::meeting::{Channel, Dialect};

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// The one message the other way.
    Start,
    /// What it does next, which completes "while ...".
    Step(String),
    Finding(Finding),
    Path(Path),
    Done,
    Failed(String),
}

impl Dialect for News {
    const COMMAND: &str = "doctor";
    const VERSION: u8 = 0;

    fn failed(reason: String) -> Self {
        Self::Failed(reason)
    }

    fn failure(&self) -> Option<&str> {
        if let Self::Failed(reason) = self { Some(reason) } else { None }
    }
}

pub(super) struct Progress(Channel<News>);

impl Progress {
    /// Waits to be told to start, since the first process could not open the channel to one that had already ended.
    pub(super) fn new(channel: Channel<News>) -> Result<Self> {
        channel.expect(|news| matches!(news, News::Start).then_some(()))?;
        Ok(Self(channel))
    }

    /// Starts a step, which has `--timeout` to end.
    pub(super) fn begin(&self, activity: impl AsRef<str>) {
        self.tell(News::Step(one_line(activity.as_ref())));
    }

    pub(super) fn add(&self, finding: Finding) {
        self.tell(News::Finding(finding));
    }

    pub(super) fn add_path(&self, path: Path) {
        self.tell(News::Path(path));
    }

    pub(super) fn finish(self) {
        self.tell(News::Done);
    }

    fn tell(&self, news: News) {
        if self.0.send(&news).is_err() {
            // Nobody is left to read the findings.
            std::process::exit(1);
        }
    }
}
