//! Puts and signals: one-sided writes that leave at once, and additions that follow them.
//!
//! A batch of a request waits a round trip for the target's `Go`. A put does not, because the target says `Go` ahead of
//! time: it keeps [`ROOMS`] receives posted, each over the whole of a window, on a stream called a *door*. Puts fill
//! these rooms in turn, as scattered messages, and so get the striping and failover of any stream.
//!
//! The order is kept by one more stream, the *queue*. Its notes arrive once and in order, and the target acts on each
//! only after those before it: wait for these rooms, add this signal, report this far. So data may be sent twice, and a
//! signal never is.
//!
//! The first failure ends a queue at both ends, so that no signal can vouch for data that did not arrive.

mod inbound;
mod outbound;
mod queue;

pub(super) use self::inbound::Inbound;
pub(super) use self::outbound::Outbound;

/// How many receives a door keeps posted. When all are in use, the puts that wait share the next.
const ROOMS: u64 = 16;
/// The most puts that a queue has started and not finished. Each is at most three steps for the target.
const STARTED_MAX: usize = 4096;
