//! How many bytes all QPs together may have in flight to one process: what is on the wire, and a short queue.

use std::time::Duration;

use veroce_proto::Instant;

/// Acknowledgments come in clumps, so a rate is taken over at least this long. It is also as long a queue as the
/// budget makes, on a path that is slower than the receiver.
const SPELL: Duration = Duration::from_millis(5);
/// What may be queued before any rate is known, and however slow the path is.
const LEAST_QUEUED: u64 = 256 << 10;
/// The least time, and the fewest round trips, between two checks of the round trip.
const CHECK_GAP: Duration = Duration::from_secs(1);
const CHECK_GAP_RTTS: u32 = 32;

#[derive(Debug)]
pub(super) struct Budget {
    bytes: u64,
    /// The most that may wait in the peer's receive buffer.
    most_queued: u64,
    least_rtt: Option<Duration>,
    /// The bytes delivered since this time.
    spell: (u64, Instant),
    check: Check,
}

/// A path that has become longer looks like a slow one with a queue. So QPs that wait on a slow path now and then
/// let all that is in flight land, and measure its round trip anew.
#[derive(Clone, Copy, Debug)]
enum Check {
    /// Nothing has been delivered yet.
    NotYet,
    /// When the last one ended.
    Done(Instant),
    Emptying,
    /// What was sent from this time on has met no queue of ours.
    Emptied(Instant),
}

impl Budget {
    pub fn new(most_queued: u64) -> Self {
        Self {
            bytes: LEAST_QUEUED.min(most_queued),
            most_queued,
            least_rtt: None,
            spell: (0, Instant::ZERO),
            check: Check::NotYet,
        }
    }

    #[inline]
    pub fn rtt(&self) -> Duration {
        self.least_rtt.unwrap_or_default()
    }

    /// Whether a QP may send, beside so many bytes in flight.
    #[inline]
    pub fn allows(&self, in_flight: u64) -> bool {
        in_flight < self.bytes && !matches!(self.check, Check::Emptying)
    }

    /// Nothing is in flight, or what is seems to be lost.
    #[inline]
    pub fn on_empty(&mut self, now: Instant) {
        if let Check::Emptying = self.check {
            self.check = Check::Emptied(now);
        }
    }

    /// A packet that was `sent` then has been answered.
    #[inline]
    pub fn on_answer(&mut self, now: Instant, sent: Instant) {
        if matches!(self.check, Check::Emptied(since) if sent >= since) {
            (self.least_rtt, self.check) = (None, Check::Done(now));
        }
        self.least_rtt = Some(self.least_rtt.unwrap_or(Duration::MAX).min(now - sent));
    }

    /// The peer has taken `bytes` more. `is_wanted` says that QPs wait in line.
    #[inline]
    pub fn on_delivery(&mut self, now: Instant, bytes: u64, is_wanted: bool) {
        self.spell.0 += bytes;
        let (elapsed, rtt) = (now - self.spell.1, self.rtt());
        if elapsed < rtt.max(SPELL) {
            return;
        }
        let bytes_in = |span: Duration| (self.spell.0 as f64 * span.div_duration_f64(elapsed)) as u64;
        // What is on the wire is in no buffer. Allowing twice that lets the rate double each round trip.
        self.bytes = bytes_in(SPELL).max(LEAST_QUEUED).min(self.most_queued) + 2 * bytes_in(rtt);
        let is_slow = bytes_in(SPELL) < LEAST_QUEUED;
        self.spell = (0, now);
        let gap = CHECK_GAP.max(rtt * CHECK_GAP_RTTS);
        self.check = match self.check {
            Check::NotYet => Check::Done(now),
            Check::Done(then) if is_wanted && is_slow && now - then >= gap => Check::Emptying,
            check => check,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: u64) -> Instant {
        Instant::ZERO + Duration::from_millis(millis)
    }

    #[test]
    fn it_follows_the_rate_and_the_round_trip() {
        let mut budget = Budget::new(2_000_000);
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
    fn only_an_empty_path_shows_that_it_has_become_longer() {
        let mut budget = Budget::new(2_000_000);
        budget.on_answer(at(10), at(9));
        for millis in (40..=1040).step_by(40) {
            assert!(budget.allows(0));
            budget.on_answer(at(millis), at(millis - 40));
            budget.on_delivery(at(millis), LEAST_QUEUED, true);
        }
        assert!(!budget.allows(0));
        budget.on_empty(at(1080));
        assert!(budget.allows(0));
        budget.on_answer(at(1100), at(1030));
        assert_eq!(budget.rtt(), Duration::from_millis(1));
        budget.on_answer(at(1120), at(1080));
        assert_eq!(budget.rtt(), Duration::from_millis(40));
    }
}
