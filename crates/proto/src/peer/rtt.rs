//! The smoothed round trip, and the timeouts that follow from it (RFC 6298).

use crate::Platform;
use crate::time::Nanos;

/// The longest that needless timeouts can make the next one.
const MAX_FLOOR: Nanos = Nanos(1_000_000_000);
/// The same, once a round trip has been measured again.
const MAX_LASTING_FLOOR: Nanos = Nanos(20_000_000);

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rtt {
    /// Zero until the first sample.
    pub smoothed: Nanos,
    pub variation: Nanos,
    pub least: Nanos,
    /// A packet that was resent gives no sample, so timeouts that are too short would never learn better. Each
    /// that proves needless doubles this least wait.
    floor: Nanos,
    /// Samples only wear the floor down. A delay that has caused one timeout comes again and again, and the
    /// samples in between do not show it.
    floor_lasts: bool,
    has_timed_out: bool,
    /// The least sample in the acknowledgment that is being read.
    sample: Option<Nanos>,
    /// Its only sample came after a timeout, and may be far too long.
    is_rough: bool,
}

impl Rtt {
    /// Of several samples in one acknowledgment, all but the least have also waited for it.
    #[inline]
    pub fn sample(&mut self, sample: Nanos) {
        self.sample = Some(self.sample.map_or(sample, |other| other.min(sample)).max(Nanos(1)));
    }

    #[inline]
    pub fn end_ack(&mut self) {
        let Some(sample) = self.sample.take() else { return };
        let was_too_long = std::mem::take(&mut self.is_rough) && sample < self.smoothed / 2;
        if self.is_known() && !was_too_long {
            self.variation = (self.variation * 3 + Nanos(self.smoothed.0.abs_diff(sample.0))) / 4;
            self.smoothed = (self.smoothed * 7 + sample) / 8;
            self.least = self.least.min(sample);
            let floor =
                if self.floor_lasts { self.floor.min(MAX_LASTING_FLOOR) * 255 / 256 } else { Nanos(0) };
            (self.floor, self.has_timed_out) = (floor, false);
        } else {
            let is_rough = self.has_timed_out;
            *self =
                Self { smoothed: sample, variation: sample / 2, least: sample, is_rough, ..Self::default() };
        }
    }

    /// A timer has made a packet go again.
    pub fn on_timeout(&mut self) {
        self.has_timed_out = true;
    }

    /// The peer has had a packet twice. `was_late` says that the first answer came, and so had not been lost.
    pub fn on_duplicate(&mut self, platform: &Platform, was_late: bool) {
        if std::mem::take(&mut self.has_timed_out) {
            self.floor = (self.tail_probe(platform) * 2).min(MAX_FLOOR);
            self.floor_lasts = was_late;
        }
    }

    pub fn is_known(&self) -> bool {
        self.smoothed > Nanos(0)
    }

    /// The silence after which the tail of a flight is probed for (RFC 8985, section 7.2).
    #[inline]
    pub fn tail_probe(&self, platform: &Platform) -> Nanos {
        let least = if self.is_known() { platform.min_tail_probe } else { platform.initial_rto };
        (self.smoothed * 2 + self.variation).max(least.into()).max(self.floor)
    }

    #[inline]
    pub fn rto(&self, platform: &Platform) -> Nanos {
        let least = if self.is_known() { platform.min_rto } else { platform.initial_rto };
        (self.smoothed * 2 + self.variation * 4).max(least.into()).max(self.floor)
    }
}
