//! The sweep over sizes, as each of the two processes sees it.

use std::time::{Duration, Instant};

use multirail::units::format_size;

use super::channel::{Channel, Message};
use super::plugin::Plugin;
use super::report::{Report, Row};
use super::round::{Link, Role, Round, Traffic};
use super::watchdog::Watchdog;
use super::{Options, SIZE_MAX, arena};
use crate::{Result, console};

/// Bounds the memory for round-trip times. A size that reaches it ends its latency part early.
const TRIPS_MAX: usize = 1 << 22;
/// Zero, and each doubling up to `SIZE_MAX`.
const ROWS_MAX: usize = SIZE_MAX.ilog2() as usize + 2;

pub(super) fn lead(plugin: Plugin, channel: &Channel, watchdog: &Watchdog, options: &Options) -> Result<Report> {
    let (sizes, window) = (sizes(options.size_min(), options.size_max()), options.window.into());
    let mut report = Report::new(&plugin, window);
    channel.send(&Message::Plan { size_max: options.size_max(), window })?;
    let mut link = Link::connect(plugin, channel, watchdog, Role::Leader, options.size_max(), window)?;
    let progress = console::progress(sizes.len());
    for size in sizes {
        progress.set_message(format_size(size));
        let ping_pong = measure(&mut link, Traffic::PingPong, size, 1, options.time / 2)?;
        let stream = measure(&mut link, Traffic::Stream, size, window, options.time / 2)?;
        let row = Row::new(size, ping_pong.trips, stream.messages, stream.time);
        link.channel.send(&Message::Row(row))?;
        report.results.push(row);
        progress.inc(1);
    }
    link.channel.send(&Message::Done)?;
    link.close()?;
    channel.expect(|message| matches!(message, Message::Done).then_some(report))
}

/// The leader's plan: its largest size, and its window.
pub(super) fn await_plan(channel: &Channel, watchdog: &Watchdog) -> Result<(usize, usize)> {
    watchdog.begin("waiting for the other process to begin");
    channel.expect(|message| match message {
        Message::Plan { size_max: size_max @ ..=SIZE_MAX, window: window @ 1.. } => Some((size_max, window)),
        _ => None,
    })
}

pub(super) fn follow(
    plugin: Plugin,
    channel: &Channel,
    watchdog: &Watchdog,
    (size_max, window): (usize, usize),
) -> Result<Report> {
    let mut report = Report::new(&plugin, window);
    let mut link = Link::connect(plugin, channel, watchdog, Role::Follower, size_max, window)?;
    loop {
        let allowed = |message: &Message| match message {
            Message::Round(round) => round.size <= size_max && (1..=arena::slots(round.size)).contains(&round.count),
            Message::Row(_) => report.results.len() < ROWS_MAX,
            other => matches!(other, Message::Done),
        };
        match link.channel.expect(|message| Some(message).filter(allowed))? {
            Message::Round(round) => link.follow(round)?,
            Message::Row(row) => report.results.push(row),
            _ => break,
        }
    }
    link.close()?;
    channel.send(&Message::Done)?;
    Ok(report)
}

#[derive(Default)]
struct Measurement {
    trips: Vec<Duration>,
    messages: usize,
    time: Duration,
}

/// Runs rounds for about `budget`, filling and checking included, after one of `warm_up` messages that does not count.
fn measure(
    link: &mut Link<'_>,
    traffic: Traffic,
    size: usize,
    warm_up: usize,
    budget: Duration,
) -> Result<Measurement> {
    let (slots, deadline) = (arena::slots(size), Instant::now() + budget);
    let least = warm_up.min(slots);
    let (mut count, mut began) = (least, Instant::now());
    link.lead(Round { traffic, size, count }, &mut Vec::new())?;
    let mut measured = Measurement::default();
    loop {
        // Rounds are as long as they can be, because the window runs empty at the end of each.
        let now = Instant::now();
        let affordable = deadline.saturating_duration_since(now).div_duration_f64(now - began) * count as f64;
        if measured.messages > 0 && (affordable < least as f64 || measured.trips.len() >= TRIPS_MAX) {
            return Ok(measured);
        }
        (count, began) = ((affordable as usize).clamp(least, slots), now);
        measured.time += link.lead(Round { traffic, size, count }, &mut measured.trips)?;
        measured.messages += count;
    }
}

/// `least`, its doublings, and `most`.
fn sizes(least: usize, most: usize) -> Vec<usize> {
    std::iter::successors(Some(least), |&size| (size < most).then(|| (size * 2).clamp(1, most))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_double_and_include_both_ends() {
        assert_eq!(sizes(0, 5), [0, 1, 2, 4, 5]);
        assert_eq!(sizes(1000, 1000), [1000]);
        assert_eq!(sizes(0, SIZE_MAX).len(), ROWS_MAX);
    }
}
