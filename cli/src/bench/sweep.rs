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
/// In how many parts each of several plugins gets its time for a size. It is even, so each goes first as often as last.
const TURNS: u32 = 4;

/// What the leader has chosen.
pub(super) struct Plan {
    size_max: usize,
    window: usize,
    plugins: usize,
}

impl Plan {
    /// A link and an empty report for each plugin.
    fn connect<'a>(
        &self,
        plugins: Vec<Plugin>,
        channel: &'a Channel,
        watchdog: &'a Watchdog,
        role: Role,
    ) -> Result<(Vec<Link<'a>>, Vec<Report>)> {
        let reports = plugins.iter().map(|plugin| Report::new(plugin, self.window)).collect();
        let connect = |plugin| Link::connect(plugin, channel, watchdog, role, self.size_max, self.window);
        Ok((plugins.into_iter().map(connect).collect::<Result<_>>()?, reports))
    }
}

pub(super) fn lead(
    plugins: Vec<Plugin>,
    channel: &Channel,
    watchdog: &Watchdog,
    options: &Options,
) -> Result<Vec<Report>> {
    let (size_max, window, count) = (options.size_max(), options.window.into(), plugins.len());
    channel.send(&Message::Plan { size_max, window, plugins: count })?;
    let plan = Plan { size_max, window, plugins: count };
    let (mut links, mut reports) = plan.connect(plugins, channel, watchdog, Role::Leader)?;
    let (sizes, turns) = (sizes(options.size_min(), size_max), if count > 1 { TURNS } else { 1 });
    let (progress, budget) = (console::progress(sizes.len()), options.time / 2 / turns);
    for size in sizes {
        progress.set_message(format_size(size));
        let mut measured: Vec<[Measurement; 2]> = links.iter().map(|_| Default::default()).collect();
        for index in order(count, turns) {
            channel.send(&Message::Use(index))?;
            let (link, [ping_pong, stream]) = (&mut links[index], &mut measured[index]);
            measure(link, Round { traffic: Traffic::PingPong, size, count: 1 }, budget, ping_pong)?;
            measure(link, Round { traffic: Traffic::Stream, size, count: window }, budget, stream)?;
        }
        for (index, [ping_pong, stream]) in measured.into_iter().enumerate() {
            let row = Row::new(size, ping_pong.trips, stream.messages, stream.time);
            channel.send(&Message::Use(index))?;
            channel.send(&Message::Row(row))?;
            reports[index].results.push(row);
        }
        progress.inc(1);
    }
    channel.send(&Message::Done)?;
    links.into_iter().try_for_each(Link::close)?;
    channel.expect(|message| matches!(message, Message::Done).then_some(reports))
}

/// The plugins take turns, and the order flips each time, so that a machine's drift favours none of them.
fn order(plugins: usize, turns: u32) -> impl Iterator<Item = usize> {
    (0..turns)
        .flat_map(move |turn| (0..plugins).map(move |place| if turn % 2 == 0 { place } else { plugins - 1 - place }))
}

pub(super) fn await_plan(channel: &Channel, watchdog: &Watchdog) -> Result<Plan> {
    watchdog.begin("waiting for the other process to begin");
    channel.expect(|message| match message {
        Message::Plan { size_max: size_max @ ..=SIZE_MAX, window: window @ 1.., plugins } => {
            Some(Plan { size_max, window, plugins })
        }
        _ => None,
    })
}

pub(super) fn follow(plugins: Vec<Plugin>, channel: &Channel, watchdog: &Watchdog, plan: Plan) -> Result<Vec<Report>> {
    if plan.plugins != plugins.len() {
        let (theirs, ours) = (plan.plugins, plugins.len());
        return Err(format!(
            "the hosts need the same --plugin options: --connect has {theirs}, and --listen has {ours}"
        )
        .into());
    }
    let (mut links, mut reports) = plan.connect(plugins, channel, watchdog, Role::Follower)?;
    let mut index = 0;
    loop {
        let allowed = |message: &Message| match message {
            Message::Use(next) => *next < plan.plugins,
            Message::Round(round) => {
                round.size <= plan.size_max && (1..=arena::slots(round.size)).contains(&round.count)
            }
            Message::Row(_) => reports[index].results.len() < ROWS_MAX,
            other => matches!(other, Message::Done),
        };
        match channel.expect(|message| Some(message).filter(allowed))? {
            Message::Use(next) => index = next,
            Message::Round(round) => links[index].follow(round)?,
            Message::Row(row) => reports[index].results.push(row),
            _ => break,
        }
    }
    links.into_iter().try_for_each(Link::close)?;
    channel.send(&Message::Done)?;
    Ok(reports)
}

#[derive(Default)]
struct Measurement {
    trips: Vec<Duration>,
    messages: usize,
    time: Duration,
}

/// Adds rounds like `warm_up`, which itself does not count, for about `budget`, filling and checking included.
fn measure(link: &mut Link<'_>, warm_up: Round, budget: Duration, measured: &mut Measurement) -> Result<()> {
    let Round { traffic, size, count } = warm_up;
    let (slots, deadline, before) = (arena::slots(size), Instant::now() + budget, measured.messages);
    let least = count.min(slots);
    let (mut count, mut began) = (least, Instant::now());
    link.lead(Round { traffic, size, count }, &mut Vec::new())?;
    loop {
        // Rounds are as long as they can be, because the window runs empty at the end of each.
        let now = Instant::now();
        let affordable = deadline.saturating_duration_since(now).div_duration_f64(now - began) * count as f64;
        if measured.messages > before && (affordable < least as f64 || measured.trips.len() >= TRIPS_MAX) {
            return Ok(());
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
    fn several_plugins_take_turns_in_an_order_that_flips() {
        assert_eq!(order(3, TURNS).collect::<Vec<_>>(), [0, 1, 2, 2, 1, 0, 0, 1, 2, 2, 1, 0]);
    }

    #[test]
    fn sizes_double_and_include_both_ends() {
        assert_eq!(sizes(0, 5), [0, 1, 2, 4, 5]);
        assert_eq!(sizes(1000, 1000), [1000]);
        assert_eq!(sizes(0, SIZE_MAX).len(), ROWS_MAX);
    }
}
