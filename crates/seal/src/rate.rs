//! A limit on how often strangers can make us do something: the generic cell rate algorithm.

use std::time::Duration;

use veroce_proto::Instant;

/// Allows events at a steady rate, and a burst of them after a pause.
pub struct RateLimit {
    interval: Duration,
    tolerance: Duration,
    /// When the next event would be due at the steady rate.
    due: Instant,
}

impl RateLimit {
    /// `per_second` must not be 0.
    pub fn new(per_second: u32, burst: u32) -> Self {
        let interval = Duration::from_secs(1) / per_second;
        Self { interval, tolerance: interval * burst, due: Instant::ZERO }
    }

    /// Whether an event may happen now. If so, it is taken to.
    pub fn allows(&mut self, now: Instant) -> bool {
        let is_allowed = self.due < now + self.tolerance;
        if is_allowed {
            self.due = self.due.max(now) + self.interval;
        }
        is_allowed
    }
}
