//! The pace of UC and UD. Nothing tells their sender how the receiver is doing, and what overruns its buffer is lost
//! for good, so they send no faster than a receiver that is briefly off the CPU can make up for.

use std::time::Duration;

use super::Environment;
use crate::Instant;
use crate::qp::Link;
use crate::time::Nanos;
use crate::units::Rate;

/// The least time in which a QP fills a receive buffer like ours.
const FILL_TIME: Duration = Duration::from_millis(2);
/// How far a QP may run ahead of its pace. It resumes at half of that, so that a late timer costs nothing.
const LEAD: Nanos = Nanos(500_000);

#[derive(Debug, Default)]
pub(crate) struct Pace {
    rate: Option<Rate>,
    /// When all that it has sent would have left, at that rate.
    clear_at: Instant,
    pub deadline: Option<Instant>,
}

impl Pace {
    pub fn new(link: &Link) -> Self {
        let platform = link.settings.platform;
        let rate = if link.cc().name() == super::none::DEFINITION.name {
            link.cc().build(&Environment { platform, mtu: link.mtu, contexts: 1 }).limit().rate
        } else {
            let bps = |bytes: u64| (bytes as f64 * 8.0 / FILL_TIME.as_secs_f64()) as u64;
            platform.receive_capacity.map(|bytes| Rate::from_bps(bps(bytes)))
        };
        Self { rate, ..Self::default() }
    }

    /// Whether a burst may start. If not, `deadline` says when to ask again.
    #[inline]
    pub fn allows(&mut self, now: Instant) -> bool {
        let lead = self.clear_at.since(now);
        self.deadline = (lead > LEAD).then(|| now + (lead - LEAD / 2));
        self.deadline.is_none()
    }

    #[inline]
    pub fn sent(&mut self, now: Instant, bytes: u32) {
        if let Some(rate) = self.rate {
            let span = Nanos(u64::from(bytes) * 8_000_000_000 / rate.bps().max(8_000));
            self.clear_at = self.clear_at.max(now) + span;
        }
    }

    pub fn on_timer(&mut self, now: Instant) {
        self.deadline.take_if(|due| *due <= now);
    }
}
