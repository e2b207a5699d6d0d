//! The smoothed round trip, and the timeouts that follow from it (RFC 6298).

use crate::Platform;
use crate::time::Nanos;

/// The longest that needless timeouts can make the next one.
const MAX_FLOOR: Nanos = Nanos(4_000_000_000);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rtt {
    /// Zero until the first sample.
    pub smoothed: Nanos,
    pub variation: Nanos,
    pub least: Nanos,
    /// A packet that was resent gives no sample, so timeouts that are too short would never learn better. Until
    /// the next sample, each that proves needless doubles this least wait.
    floor: Nanos,
    has_timed_out: bool,
}

impl Rtt {
    pub fn update(&mut self, sample: Nanos) {
        let sample = sample.max(Nanos(1));
        if self.is_known() {
            self.variation = (self.variation * 3 + Nanos(self.smoothed.0.abs_diff(sample.0))) / 4;
            self.smoothed = (self.smoothed * 7 + sample) / 8;
            self.least = self.least.min(sample);
            (self.floor, self.has_timed_out) = (Nanos(0), false);
        } else {
            *self = Self { smoothed: sample, variation: sample / 2, least: sample, ..Self::default() };
        }
    }

    /// A timer has made a packet go again.
    pub fn on_timeout(&mut self) {
        self.has_timed_out = true;
    }

    /// The peer has had a packet twice.
    pub fn on_duplicate(&mut self, platform: &Platform) {
        if std::mem::take(&mut self.has_timed_out) {
            self.floor = (self.tail_probe(platform) * 2).min(MAX_FLOOR);
        }
    }

    pub fn is_known(&self) -> bool {
        self.smoothed > Nanos(0)
    }

    /// The silence after which the tail of a flight is probed for.
    pub fn tail_probe(&self, platform: &Platform) -> Nanos {
        let least = if self.is_known() { platform.min_tail_probe } else { platform.initial_rto };
        (self.smoothed * 2 + self.variation).max(least.into()).max(self.floor)
    }

    pub fn rto(&self, platform: &Platform) -> Nanos {
        let least = if self.is_known() { platform.min_rto } else { platform.initial_rto };
        (self.smoothed * 2 + self.variation * 4).max(least.into()).max(self.floor)
    }
}
