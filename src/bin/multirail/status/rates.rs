//! The rates of rails, from two reports.

use multirail::monitoring::report::{Activity, Rail};

use super::Seen;

/// Fills them in for each device that has answered both times.
pub(super) fn between(before: &Seen, mut after: Seen) -> Seen {
    for runtime in &mut after.runtimes {
        let Some(earlier) = before.runtimes.iter().find(|it| it.number == runtime.number) else { continue };
        let seconds = runtime.uptime_seconds - earlier.uptime_seconds;
        for (new, old) in runtime.devices.iter_mut().zip(&earlier.devices).filter(|_| seconds > 0.0) {
            new.activity.iter_mut().zip(&old.activity).for_each(|(new, old)| fill(new, old, seconds));
        }
    }
    after
}

/// A rail knows how many stripes have landed on it but not their lengths, so the device's bytes are
/// shared out by that count.
fn fill(new: &mut Activity, old: &Activity, seconds: f64) {
    let growth = |new: u64, old: u64| new.saturating_sub(old) as f64;
    let landed = |new: &Rail, old: &Rail| growth(new.stripes_received, old.stripes_received);
    let stripes: f64 = new.rails.iter().zip(&old.rails).map(|(new, old)| landed(new, old)).sum();
    let stripe_len = growth(new.stripe_bytes_received, old.stripe_bytes_received) / stripes.max(1.0);
    for (new, old) in new.rails.iter_mut().zip(&old.rails).filter(|(new, old)| new.answered && old.answered) {
        let sent =
            growth(new.stripe_bytes_sent, old.stripe_bytes_sent) + growth(new.packet_bytes_sent, old.packet_bytes_sent);
        let received = landed(new, old) * stripe_len + growth(new.packet_bytes_received, old.packet_bytes_received);
        (new.bytes_sent_per_second, new.bytes_received_per_second) = (Some(sent / seconds), Some(received / seconds));
    }
}
