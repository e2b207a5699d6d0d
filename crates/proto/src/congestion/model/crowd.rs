//! A *crowd* is many flows that have kept a buffer full since before this one began. To a newcomer that looks like a
//! longer path with noise, and if all believe so, none gives way.
//!
//! Probes tell the two apart. A buffer that is too full for data nearly always has room for a probe, whereas most noise
//! strikes packets of any length. Bit errors spare probes too, so the verdict also needs a round trip that wavers as a
//! queue's does, and it is soon dropped unless the least round trip falls.

use std::time::Duration;

use super::drain::Finding;
use super::loss::Tally;
use super::path::PathModel;
use crate::Instant;

/// Against what round trips suggest, the probes' evidence must be this many times as strong.
const BEYOND_DOUBT: f64 = 3.0;
/// Four cycles, in each of which a crowd drains together and may show that its queue is one.
const GRACE: Duration = Duration::from_millis(768);

#[derive(Debug, Default)]
pub(super) struct Crowd {
    probes_sent: f64,
    probes_answered: f64,
    /// So many had been sent by this time. They have had their chance once a later packet is acknowledged.
    mark: (Instant, f64),
    /// Those that have had it.
    pub probes: Tally,
    /// When a crowd was found.
    found: Option<Instant>,
}

impl Crowd {
    pub fn on_probe_sent(&mut self, now: Instant) {
        self.probes_sent += 1.0;
        if self.mark.1 == self.probes.total || self.mark.0 == now {
            self.mark = (now, self.probes_sent);
        }
    }

    pub fn on_probe_answered(&mut self) {
        self.probes_answered += 1.0;
    }

    /// A packet that was `sent` then has been acknowledged.
    #[inline]
    pub fn on_ack(&mut self, now: Instant, sent: Instant) {
        if sent > self.mark.0 {
            self.probes = Tally { lost: (self.mark.1 - self.probes_answered).max(0.0), total: self.mark.1 };
            self.mark = (now, self.probes_sent);
        }
    }

    /// Whether `packets` have lost more one way than probes have there and back, by a standard error and the `factor`.
    fn spares_probes(&self, packets: Tally, factor: f64) -> bool {
        let Tally { lost, total } = self.probes;
        packets.lost > factor && packets.share() * total > factor * (lost + 1.0 + lost.sqrt())
    }

    /// Whether `packets` may have met a crowd, on a path whose round trip has always been about the same.
    pub fn is_suspected(&self, now: Instant, packets: Tally, path: &PathModel) -> bool {
        is_in_doubt(now, path) && path.may_be_full() && self.spares_probes(packets, 1.0)
    }

    /// Takes what a drain has found, and the packets that led to it. Returns whether that was a crowd.
    pub fn judge(&mut self, now: Instant, finding: &Finding, mut packets: Tally, path: &PathModel) -> bool {
        packets.add(finding.packets);
        let waver = finding.crest - path.min_rtt;
        let is_there = match finding.had_room {
            // Hosts that stall make a full buffer seem to have room. What the drain lost would then pass for noise.
            true => waver > path.resolution && self.spares_probes(finding.packets, BEYOND_DOUBT),
            false => waver > path.resolution / 2.0 && self.is_suspected(now, packets, path),
        };
        if is_there && is_in_doubt(now, path) {
            self.found.get_or_insert(now);
        }
        self.is_there(now, path)
    }

    /// While it is, no loss is noise.
    pub fn is_there(&self, now: Instant, path: &PathModel) -> bool {
        self.found.is_some() && is_in_doubt(now, path)
    }

    /// Ends a verdict whose time is up. Returns whether giving way has shown no queue.
    pub fn lapse(&mut self, now: Instant, path: &PathModel) -> bool {
        self.found.take_if(|_| !is_in_doubt(now, path)).is_some_and(|found| path.fell < found)
    }
}

fn is_in_doubt(now: Instant, path: &PathModel) -> bool {
    now < path.fell + GRACE && path.may_be_a_buffer()
}
