//! Communicators match what callers send with what they receive. Rails and failover are the scheduler's business.

pub(super) mod one_sided;
pub(super) mod stream;
pub(super) mod tagged;
