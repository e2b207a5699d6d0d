//! What round trips have shown of the path: how long it is, how deep its buffer, and when its queue was last empty.

use super::scale::Scale;
use super::step::Outcome;
use crate::Instant;

/// On a long path, a delay under this share of the round trip is no queue: it is within what routers add anyway.
const RELATIVE_RESOLUTION: f64 = 1.0 / 128.0;

/// A full buffer's delay varies by a few packets' time, which is taken to be under this share of it.
const LEVEL: f64 = 1.0 / 16.0;
/// At 1 Gbit/s, this makes the queue as long as a host's jitter.
const MOST_RESERVE: f64 = 5.0;
/// It fades within a cycle or so. The one dry step that another flow's drain makes in each then adds up to nothing.
const RESERVE_FADING: f64 = 0.2;
/// With less than this share of the buffer free, a loss may be its overflow.
const NEAR_THE_TOP: f64 = 0.25;
/// Bursts may overflow a buffer while a queue of this share of it stands.
const LONG_QUEUE: f64 = 1.0 / 3.0;

/// Times are in seconds.
#[derive(Debug)]
pub(super) struct PathModel {
    /// A shorter delay than this cannot be told from the hosts' own.
    pub resolution: f64,
    /// A round trip under this may be nothing but a buffer that a drain can empty.
    short: f64,
    pub min_rtt: f64,
    /// When that last fell by more than the resolution.
    pub fell: Instant,
    /// The longest round trip that has stood for two steps: the top of the buffer, if that has been reached.
    pub max_rtt: f64,
    /// The same for the mean round trip, which also shows a buffer too shallow for a queue to stand in.
    pub peak_rtt: f64,
    /// When a round trip last showed no queue.
    pub emptied: Instant,
    /// The part of the delay that acknowledgments meet on their way back, in a buffer that is not this one.
    pub return_queue: f64,
    /// The factor by which the queue is kept longer, because hosts that stall have let it run dry.
    pub reserve: f64,
}

impl PathModel {
    pub fn new(resolution: f64, scale: &Scale) -> Self {
        Self {
            resolution,
            short: scale.longest_step(),
            min_rtt: f64::MAX,
            fell: Instant::ZERO,
            max_rtt: 0.0,
            peak_rtt: 0.0,
            emptied: Instant::ZERO,
            return_queue: 0.0,
            reserve: 1.0,
        }
    }

    #[inline]
    pub fn measure(&mut self, now: Instant, rtt: f64) {
        if rtt < self.min_rtt - self.resolution {
            self.fell = now;
        }
        self.min_rtt = self.min_rtt.min(rtt);
        if rtt - self.min_rtt < self.resolution.max(RELATIVE_RESOLUTION * self.min_rtt) {
            self.emptied = now;
        }
    }

    /// A probe's time in the network shows an empty queue even where the hosts delay every acknowledgment.
    pub fn on_probe(&mut self, now: Instant, network_rtt: f64) {
        if network_rtt < self.min_rtt + self.resolution / 2.0 {
            self.emptied = now;
        }
    }

    /// Takes `rtt` for the path's own from now on.
    pub fn lengthen(&mut self, now: Instant, rtt: f64) {
        (self.min_rtt, self.emptied) = (rtt, now);
    }

    /// Whether the least round trip was `earlier`, and has proved to have been a queue's.
    #[inline]
    pub fn has_fallen_from(&self, earlier: f64) -> bool {
        self.min_rtt < earlier - self.resolution
    }

    /// The delay of the queue that stood throughout a step.
    pub fn delay(&self, outcome: &Outcome) -> f64 {
        (outcome.standing_rtt - self.min_rtt).max(0.0)
    }

    /// The part of a step's flight that was in no standing queue.
    pub fn pipe(&self, outcome: &Outcome) -> f64 {
        outcome.flight - outcome.rate() * self.delay(outcome)
    }

    /// Whether a round trip has met under half of the `usual` delay, or none.
    #[inline]
    pub fn is_lull(&self, rtt: f64, usual: f64) -> bool {
        rtt - self.min_rtt < (usual / 2.0).max(2.0 * self.resolution)
    }

    /// Whether round trips have never varied: there is no buffer, or it has always been empty, or always full.
    pub fn is_level(&self) -> bool {
        self.max_rtt.max(self.peak_rtt) - self.min_rtt < self.ripple()
    }

    /// By how much the round trip varies while a buffer stays full.
    #[inline]
    pub fn ripple(&self) -> f64 {
        self.resolution + LEVEL * self.min_rtt
    }

    /// Whether the least round trip may be that of a buffer that has been full from the start. A short one may
    /// vary by half, since hosts that crowd a link are often busy too.
    pub fn may_be_full(&self) -> bool {
        let is_level = self.is_level() || self.min_rtt < self.short && self.max_rtt < 1.5 * self.min_rtt;
        is_level && self.min_rtt > 2.0 * self.resolution
    }

    /// Whether the least round trip is long enough to be a queue's, and short enough for one drain to empty that.
    pub fn may_be_a_buffer(&self) -> bool {
        (2.0 * self.resolution..self.short).contains(&self.min_rtt)
    }

    /// Takes a step that lasted for `span`, in which the queue was meant to stand.
    pub fn adapt_reserve(&mut self, span: f64, ran_dry: bool) {
        let factor = if ran_dry { super::PROBE_GAIN } else { 1.0 / (1.0 + span / RESERVE_FADING) };
        self.reserve = (self.reserve * factor).clamp(1.0, MOST_RESERVE);
    }

    /// Whether a step met a long queue on its way out. Beyond a host's jitter, the longest delay may have been a stall.
    pub fn is_queued(&self, outcome: &Outcome, scale: &Scale) -> bool {
        let depth = (self.max_rtt - self.min_rtt).min(scale.jitter);
        self.delay(outcome) - self.return_queue > self.ripple() + LONG_QUEUE * depth
    }

    /// Whether a step was clear of the buffer's top, so that what it lost did not overflow. A level path does not
    /// show that, unless its round trip is too short to have any queue in it.
    pub fn had_room(&self, outcome: &Outcome) -> bool {
        let top = self.max_rtt.max(self.peak_rtt);
        let nearly_full = if self.is_level() { 0.0 } else { top - NEAR_THE_TOP * (top - self.min_rtt) };
        outcome.mean_rtt - outcome.detour < nearly_full.max(2.0 * self.resolution)
    }
}
