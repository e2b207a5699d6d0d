//! How many bytes all QPs together may have in flight to one process: what is on the wire, and a short queue.

use std::time::Duration;

use veroce_proto::Instant;

/// Acknowledgments come in clumps, so a rate is taken over at least this long. It is also as long a queue as the
/// budget makes, on a path that is slower than the receiver.
const SPELL: Duration = Duration::from_millis(5);
/// What may be queued before any rate is known, and however slow the path is.
const LEAST_QUEUED: u64 = 256 << 10;
/// The least time, and the fewest round trips, over which a rate must have halved to call for a check.
const PERIOD: Duration = Duration::from_millis(500);
const PERIOD_RTTS: u32 = 8;

#[derive(Debug)]
pub(super) struct Budget {
    bytes: u64,
    /// The most that may wait in the peer's receive buffer.
    most_queued: u64,
    /// The least round trip of all, the least since a check found the path longer, and the latest.
    shortest_rtt: Duration,
    least_rtt: Option<Duration>,
    latest_rtt: Duration,
    spell: Meter,
    period: Meter,
    /// The best period's bytes a second, since the last check.
    peak: f64,
    check: Check,
}

/// A path that has become longer looks like a slower one with a queue. So when the rate has halved, the QPs let
/// all that is in flight land. If the round trip is no shorter for that, it is the path's.
#[derive(Clone, Copy, Debug)]
enum Check {
    None,
    /// It holds the round trip from before.
    Emptying(Duration),
    /// What was sent from this time on has met no queue of ours.
    Emptied(Duration, Instant),
}

#[derive(Debug, Default)]
struct Meter {
    bytes: u64,
    since: Option<Instant>,
}

impl Meter {
    /// Counts bytes. Each time that `span` has passed, it gives their number a second.
    #[inline]
    fn add(&mut self, now: Instant, bytes: u64, span: Duration) -> Option<f64> {
        self.bytes += bytes;
        let elapsed = now - *self.since.get_or_insert(now);
        (elapsed >= span).then(|| {
            self.since = Some(now);
            std::mem::take(&mut self.bytes) as f64 / elapsed.as_secs_f64()
        })
    }
}

impl Budget {
    pub fn new(most_queued: u64) -> Self {
        Self {
            bytes: LEAST_QUEUED.min(most_queued),
            most_queued,
            shortest_rtt: Duration::MAX,
            least_rtt: None,
            latest_rtt: Duration::ZERO,
            spell: Meter::default(),
            period: Meter::default(),
            peak: 0.0,
            check: Check::None,
        }
    }

    #[inline]
    pub fn rtt(&self) -> Duration {
        self.least_rtt.unwrap_or_default()
    }

    #[inline]
    pub fn latest_rtt(&self) -> Duration {
        self.latest_rtt
    }

    /// Whether a QP may send, beside so many bytes in flight.
    #[inline]
    pub fn allows(&self, in_flight: u64) -> bool {
        in_flight < self.bytes && !matches!(self.check, Check::Emptying(_))
    }

    /// The same for a lone packet, which may go a little beyond.
    pub fn allows_one_more(&self, in_flight: u64) -> bool {
        in_flight < 2 * self.bytes
    }

    /// Nothing is in flight, or what is seems to be lost.
    #[inline]
    pub fn on_empty(&mut self, now: Instant) {
        if let Check::Emptying(before) = self.check {
            self.check = Check::Emptied(before, now);
        }
    }

    /// A packet that was `sent` then has been answered.
    #[inline]
    pub fn on_answer(&mut self, now: Instant, sent: Instant) {
        let rtt = now - sent;
        if let Check::Emptied(before, since) = self.check
            && sent >= since
        {
            self.least_rtt.take_if(|_| rtt >= before * 7 / 8);
            self.check = Check::None;
        }
        self.least_rtt = Some(self.least_rtt.map_or(rtt, |least| least.min(rtt)));
        (self.shortest_rtt, self.latest_rtt) = (self.shortest_rtt.min(rtt), rtt);
    }

    /// The peer has taken `bytes` more. `is_wanted` says that QPs wait in line.
    #[inline]
    pub fn on_delivery(&mut self, now: Instant, bytes: u64, is_wanted: bool) {
        let rtt = self.rtt();
        if let Some(rate) = self.spell.add(now, bytes, rtt.max(SPELL)) {
            // What is on the wire is in no buffer. Allowing twice that lets the rate double each round trip. But
            // what a check added may be another's queue, and two who doubled each other's would never stop.
            let on_wire = bytes_in(rate, rtt + self.shortest_rtt.min(rtt));
            self.bytes = bytes_in(rate, SPELL).max(LEAST_QUEUED).min(self.most_queued) + on_wire;
        }
        if let Some(rate) = self.period.add(now, bytes, PERIOD.max(rtt * PERIOD_RTTS)) {
            self.peak = self.peak.max(rate);
            // At higher rates the budget still grows with the rate, so the path is not why it fell.
            let is_slow = bytes_in(rate, SPELL) < LEAST_QUEUED;
            if is_wanted && is_slow && rate < self.peak / 2.0 {
                (self.check, self.peak) = (Check::Emptying(self.latest_rtt), rate);
            }
        }
    }
}

fn bytes_in(bytes_per_second: f64, span: Duration) -> u64 {
    (bytes_per_second * span.as_secs_f64()) as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Instant {
        Instant::ZERO + Duration::from_millis(millis)
    }

    fn started() -> Budget {
        let mut budget = Budget::new(2_000_000);
        budget.on_delivery(at(0), 0, false);
        budget
    }

    #[test]
    fn it_follows_the_rate_and_the_round_trip() {
        let mut budget = started();
        for (millis, bytes, rtt, expected) in [
            (1000, 125_000_000, 125, 625_000 + 31_250_000),
            (2000, 1_000_000, 0, LEAST_QUEUED),
            (3000, 3_000_000_000, 0, 2_000_000),
        ] {
            budget.on_answer(at(millis), at(millis - rtt));
            budget.on_delivery(at(millis), bytes, false);
            assert_eq!(budget.bytes, expected);
        }
    }

    #[test]
    fn a_path_is_longer_only_if_emptying_it_changes_nothing() {
        for (when_empty, expected) in [(40, 40), (20, 1)] {
            let mut budget = started();
            for (second, rtt, bytes) in
                [(1, 1, 60_000_000), (2, 8, 45_000_000), (3, 8, 31_000_000), (4, 40, 6_000_000)]
            {
                assert!(budget.allows(0));
                budget.on_answer(at(1000 * second), at(1000 * second - rtt));
                budget.on_delivery(at(1000 * second), bytes, true);
            }
            assert!(!budget.allows(0));
            budget.on_empty(at(4040));
            budget.on_answer(at(4050), at(4010));
            budget.on_answer(at(4040 + when_empty), at(4040));
            assert_eq!(budget.rtt(), Duration::from_millis(expected));
            // It checks once for each fall.
            budget.on_delivery(at(5000), 6_000_000, true);
            assert!(budget.allows(0));
        }
    }
}
