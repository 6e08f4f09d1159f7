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

/// A rail knows how many stripes have landed on it but not their lengths, so each is taken to be as long
/// as those of the messages that have ended meanwhile. If none has, they are long ones, cut at the limit.
fn fill(new: &mut Activity, old: &Activity, seconds: f64) {
    let growth = |new: u64, old: u64| new.saturating_sub(old) as f64;
    let landed = |new: &Rail, old: &Rail| growth(new.stripes_received, old.stripes_received);
    let stripes: f64 = new.rails.iter().zip(&old.rails).map(|(new, old)| landed(new, old)).sum();
    let ended = stripes + old.stripes_of_open_receives as f64 - new.stripes_of_open_receives as f64;
    let bytes = growth(new.stripe_bytes_received, old.stripe_bytes_received);
    let stripe_len = if bytes > 0.0 { bytes / ended.max(1.0) } else { new.stripe_max as f64 };
    for (new, old) in new.rails.iter_mut().zip(&old.rails).filter(|(new, old)| new.answered && old.answered) {
        let sent =
            growth(new.stripe_bytes_sent, old.stripe_bytes_sent) + growth(new.packet_bytes_sent, old.packet_bytes_sent);
        let received = landed(new, old) * stripe_len + growth(new.packet_bytes_received, old.packet_bytes_received);
        (new.bytes_sent_per_second, new.bytes_received_per_second) = (Some(sent / seconds), Some(received / seconds));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(stripes: [u64; 2], stripes_of_open_receives: u64, stripe_bytes_received: u64) -> Activity {
        let rails = stripes.map(|stripes_received| Rail { stripes_received, answered: true, ..Rail::default() }).into();
        Activity { rails, stripes_of_open_receives, stripe_bytes_received, stripe_max: 1000, ..Activity::default() }
    }

    #[test]
    fn a_message_that_outlasts_a_refresh_shows_a_steady_rate() {
        let reports = [after([0, 0], 0, 0), after([6, 2], 8, 0), after([12, 4], 1, 15000)];
        for pair in reports.windows(2) {
            let mut new = pair[1].clone();
            fill(&mut new, &pair[0], 2.0);
            assert!(new.rails.iter().map(|rail| rail.bytes_received_per_second).eq([Some(3000.0), Some(1000.0)]));
        }
    }
}
