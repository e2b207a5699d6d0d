//! The smoothed round trip, and the timeouts that follow from it (RFC 6298).

use crate::Platform;
use crate::time::Nanos;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rtt {
    /// Zero until the first sample.
    pub smoothed: Nanos,
    pub variation: Nanos,
    pub least: Nanos,
}

impl Rtt {
    pub fn update(&mut self, sample: Nanos) {
        let sample = sample.max(Nanos(1));
        if self.is_known() {
            self.variation = (self.variation * 3 + Nanos(self.smoothed.0.abs_diff(sample.0))) / 4;
            self.smoothed = (self.smoothed * 7 + sample) / 8;
            self.least = self.least.min(sample);
        } else {
            *self = Self { smoothed: sample, variation: sample / 2, least: sample };
        }
    }

    pub fn is_known(&self) -> bool {
        self.smoothed > Nanos(0)
    }

    /// The silence after which the tail of a flight is probed for.
    pub fn tail_probe(&self, platform: &Platform) -> Nanos {
        if self.is_known() {
            (self.smoothed * 2 + self.variation).max(platform.min_tail_probe.into())
        } else {
            platform.initial_rto.into()
        }
    }

    pub fn rto(&self, platform: &Platform) -> Nanos {
        if self.is_known() {
            (self.smoothed * 2 + self.variation * 4).max(platform.min_rto.into())
        } else {
            platform.initial_rto.into()
        }
    }
}
