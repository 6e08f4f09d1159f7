//! Switches by which a test shows that the simulation notices a missing safeguard.

/// A safeguard that a test can take out, to show that the simulation would notice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Safeguard {
    Fence,
    DuplicateCheck,
    SignalOrder,
}

impl Safeguard {
    #[cfg(not(test))]
    pub(super) fn is_on(self) -> bool {
        true
    }

    #[cfg(test)]
    pub(super) fn is_on(self) -> bool {
        REMOVED.get() != Some(self)
    }
}

#[cfg(test)]
thread_local! {
    pub(crate) static REMOVED: std::cell::Cell<Option<Safeguard>> = const { std::cell::Cell::new(None) };
}
