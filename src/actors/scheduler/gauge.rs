//! A path's capacity as an operator sees it, and the verdict that it has fallen far behind the others to its peer.
//!
//! The rate that places stripes is forgotten at each fault, and follows every burst. This one is slower and steadier.

/// The seconds of work that make one measurement.
const SPAN: f64 = 0.1;
/// A path is slow once it is this many times behind the best in two measurements in a row.
const FAR_BEHIND: f64 = 8.0;
/// It has caught up once it is within this many times in two.
const CAUGHT_UP: f64 = 3.0;

#[derive(Default)]
pub(super) struct Gauge {
    /// Of the measurement that is under way.
    bytes: u64,
    seconds: f64,
    /// What this path, and the average other one, had carried when that began.
    own_before: u64,
    others_before: u64,
    /// Bytes per second, in the last measurement.
    measured: Option<f64>,
    pub(super) is_slow: bool,
    /// The last measurement spoke against that verdict.
    is_wavering: bool,
}

impl Gauge {
    #[inline(always)]
    pub(super) fn add(&mut self, bytes: usize, seconds: f64) {
        (self.bytes, self.seconds) = (self.bytes + bytes as u64, self.seconds + seconds);
    }

    /// Before the first measurement is whole, it gives what there is of it.
    pub(super) fn capacity(&self) -> Option<f64> {
        self.measured.or((self.seconds > 0.0).then(|| self.bytes as f64 / self.seconds))
    }

    pub(super) fn is_due(&self) -> bool {
        self.seconds >= SPAN
    }

    pub(super) fn carried(&self) -> u64 {
        self.own_before + self.bytes
    }

    /// Ends a measurement, and returns whether the verdict has changed. `best` is the capacity of the best other path,
    /// and `others` what the average one has carried.
    pub(super) fn judge(&mut self, best: Option<f64>, others: u64) -> bool {
        // The path that small messages favour measures their latency, while the idle ones keep their old figures.
        let is_shunned = 2 * self.bytes < others.saturating_sub(self.others_before);
        (self.own_before, self.others_before) = (self.carried(), others);
        let own = *self.measured.insert(std::mem::take(&mut self.bytes) as f64 / std::mem::take(&mut self.seconds));
        let disagrees = best.is_some_and(|best| match self.is_slow {
            true => own * CAUGHT_UP >= best,
            false => own * FAR_BEHIND < best && is_shunned,
        });
        let changes = disagrees && self.is_wavering;
        (self.is_slow, self.is_wavering) = (self.is_slow != changes, disagrees && !changes);
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_two_measurements_in_a_row_to_change_the_verdict_and_more_to_clear_than_to_keep_clear() {
        let (mut gauge, mut others) = (Gauge::default(), 0);
        let verdicts = [1, 50, 1, 20, 1, 1, 1, 20, 20, 50, 1, 50, 50].map(|rate| {
            gauge.add(rate, 1.0);
            others += 100;
            gauge.judge(Some(100.0), others);
            u8::from(gauge.is_slow)
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0]);
    }

    #[test]
    fn a_path_that_carries_nearly_everything_is_not_slow_beside_the_old_figures_of_idle_ones() {
        let mut gauge = Gauge::default();
        for others in 1000..1010 {
            gauge.add(5, 1.0);
            assert!(!gauge.judge(Some(100.0), others));
        }
    }
}
