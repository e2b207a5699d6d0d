//! Notices when a QP that was busy has gone idle, so that it can free what its flights made it allocate.
//!
//! A QP that freed it whenever nothing was in flight would allocate again for every message.

use crate::time::Nanos;
use crate::{Counters, Instant, Platform};

/// So few packets cannot make a QP large, so they set no timer.
const FEW_PACKETS: u64 = 16;
/// A QP is idle after this many of the least retransmission timeout.
const IDLE_TIMEOUTS: u64 = 64;

#[derive(Debug, Default)]
pub(super) struct IdleWatch {
    pub deadline: Option<Instant>,
    /// The QP's packets when the timer was last set.
    packets: u64,
}

fn packets(counters: &Counters) -> u64 {
    counters.packets_sent + counters.packets_received
}

impl IdleWatch {
    #[inline]
    pub fn watch(&mut self, now: Instant, counters: &Counters, platform: &Platform) {
        if self.deadline.is_none() && packets(counters) > self.packets + FEW_PACKETS {
            self.set(now, counters, platform);
        }
    }

    fn set(&mut self, now: Instant, counters: &Counters, platform: &Platform) {
        let wait = (Nanos::from(platform.min_rto) * IDLE_TIMEOUTS).max(Nanos(1));
        *self = Self { deadline: Some(now + wait), packets: packets(counters) };
    }

    /// Whether the QP has now been idle for a whole period.
    pub fn on_timer(&mut self, now: Instant, counters: &Counters, platform: &Platform) -> bool {
        if self.deadline.take_if(|due| *due <= now).is_none() {
            return false;
        }
        let is_idle = packets(counters) == self.packets;
        if !is_idle {
            self.set(now, counters, platform);
        }
        is_idle
    }
}
