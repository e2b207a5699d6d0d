//! Anybody can ask about a process that has a key. This bounds the work that they cause, and counts what it refuses.

use std::time::{Duration, Instant};

use veroce_seal::RateLimit;

/// A peer with the usual patience asks 30 times a second, and needs only some of the answers.
const PER_SECOND: u32 = 20_000;
const BURST: u32 = 256;
/// Refusals are reported together, so that a flood does not reach the process.
const REPORT_DELAY: Duration = Duration::from_millis(100);

pub(super) struct QuestionLimit {
    started: Instant,
    rate: RateLimit,
    unreported: u32,
    pub report_at: Option<Instant>,
}

impl QuestionLimit {
    pub fn new(now: Instant) -> Self {
        Self { started: now, rate: RateLimit::new(PER_SECOND, BURST), unreported: 0, report_at: None }
    }

    /// Whether to take a question. One for which there is no room is refused at any rate.
    pub fn admits(&mut self, now: Instant, has_room: bool) -> bool {
        let is_admitted = has_room && self.rate.allows(veroce_proto::Instant::ZERO + (now - self.started));
        if !is_admitted {
            self.unreported = self.unreported.saturating_add(1);
            self.report_at.get_or_insert(now + REPORT_DELAY);
        }
        is_admitted
    }

    /// How many have been refused since the last report, if another is due.
    pub fn poll_report(&mut self, now: Instant) -> Option<u32> {
        self.report_at.take_if(|due| *due <= now).map(|_| std::mem::take(&mut self.unreported))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_cut_short_and_each_refusal_is_reported_once() {
        let (now, later) = (Instant::now(), Instant::now() + REPORT_DELAY);
        let mut limit = QuestionLimit::new(now);
        assert!(!limit.admits(now, false));
        assert_eq!((0..1000).filter(|_| limit.admits(now, true)).count(), BURST as usize);
        assert_eq!([now, later, later].map(|at| limit.poll_report(at)), [None, Some(1001 - BURST), None]);
        assert!(limit.admits(later, true));
    }
}
