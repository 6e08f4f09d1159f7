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
    bytes: u64,
    seconds: f64,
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

    /// Ends a measurement. `best` is the capacity of the best other path. Returns whether the verdict has changed.
    pub(super) fn judge(&mut self, best: Option<f64>) -> bool {
        let own = *self.measured.insert(std::mem::take(&mut self.bytes) as f64 / std::mem::take(&mut self.seconds));
        let factor = if self.is_slow { CAUGHT_UP } else { FAR_BEHIND };
        let disagrees = best.is_some_and(|best| (own * factor < best) != self.is_slow);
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
        let mut gauge = Gauge::default();
        let verdicts = [1, 50, 1, 20, 1, 1, 1, 20, 20, 50, 1, 50, 50].map(|rate| {
            gauge.add(rate, 1.0);
            gauge.judge(Some(100.0));
            u8::from(gauge.is_slow)
        });
        assert_eq!(verdicts, [0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 0]);
    }
}
