//! The device's clock. Every poll and post reads it, so it skips the checked arithmetic of `std::time`.

use nix::time::{ClockId, clock_gettime};
use veroce_proto::Instant;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Clock {
    start_nanos: u64,
}

impl Clock {
    pub fn start() -> Self {
        Self { start_nanos: monotonic_nanos() }
    }

    #[inline]
    pub fn now(self) -> Instant {
        Instant::from_nanos(monotonic_nanos().saturating_sub(self.start_nanos))
    }
}

#[inline]
fn monotonic_nanos() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_MONOTONIC).expect("Linux has a monotonic clock");
    time.tv_sec() as u64 * 1_000_000_000 + time.tv_nsec() as u64
}
