//! One step of the controller: a time in which it holds its limits still, and measures what comes of them.
//!
//! Sizes are in bytes, and times in seconds.

use std::time::Duration;

use super::loss::Tally;
use crate::Instant;
use crate::congestion::{Ack, Loss};

#[derive(Clone, Debug, Default)]
pub(super) struct Step {
    /// When the limits were set. Packets from before that say nothing of them.
    changed: Instant,
    /// Measuring starts with the acknowledgment of a packet that was sent from this time on.
    settles: Instant,
    /// How much later than the first such packet it starts.
    lag: Duration,
    last_ack: Option<Instant>,
    /// The time in which it had something in flight or held back.
    pub busy: f64,
    /// The part of that in which neither the window nor the pace held anything back.
    pub unheld: f64,
    pub packets: Tally,
    pub delivered: f64,
    lost: f64,
    /// What go-back-N threw away behind a loss.
    discarded: f64,
    pub marked: f64,
    pub was_window_full: bool,
    pub was_paced: bool,
    /// The least round trip, less its path's detour, of the interval that began then; and the sum and the number
    /// of those before it.
    interval: Option<(Instant, f64)>,
    intervals: (f64, f64),
    rtt_sum: f64,
    detour_sum: f64,
    flight_sum: f64,
    samples: f64,
}

impl Step {
    pub fn new(changed: Instant, settles: Instant) -> Self {
        Self { changed, settles, ..Self::default() }
    }

    /// The same, but it measures only once packets have been leaving for `lag`. A cut may first stop them for a while.
    pub fn after(self, lag: Duration) -> Self {
        Self { lag, ..self }
    }

    /// The one after this, with limits that have only been trimmed. A loss that is found late still counts.
    pub fn next(&self, now: Instant) -> Self {
        Self::new(self.changed, now)
    }

    /// The same, but it measures from `now` on, though older packets are still arriving.
    pub fn next_at_once(&self, now: Instant) -> Self {
        Self { changed: self.changed, last_ack: Some(now), ..Self::default() }
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.last_ack.is_some()
    }

    /// The time since its last acknowledgment.
    #[inline]
    pub fn silence(&self, now: Instant) -> f64 {
        self.last_ack.map_or(0.0, |last| seconds(now, last))
    }

    /// `stall` is the part of the round trip that was spent in the hosts.
    #[inline]
    pub fn on_ack(&mut self, now: Instant, (ack, stall): (&Ack, f64), interval: f64) {
        let Some(last_ack) = &mut self.last_ack else {
            if ack.sent >= self.settles {
                self.settles = ack.sent + std::mem::take(&mut self.lag);
            }
            self.last_ack = (ack.sent >= self.settles).then_some(now);
            return;
        };
        let since = std::mem::replace(last_ack, now);
        let was_held = ack.was_window_full || ack.was_paced;
        let span = seconds(now, if was_held { since } else { since.max(ack.sent) });
        self.busy += span;
        self.unheld += if was_held { 0.0 } else { span };
        self.was_window_full |= ack.was_window_full;
        self.was_paced |= ack.was_paced;
        let bytes = f64::from(ack.bytes);
        self.packets.total += f64::from(ack.packets);
        self.delivered += bytes;
        self.marked += if ack.marked { bytes } else { 0.0 };
        if let Some(rtt) = ack.rtt {
            self.sample(now, rtt.saturating_sub(ack.detour).as_secs_f64() - stall, interval);
            self.rtt_sum += rtt.as_secs_f64();
            self.detour_sum += ack.detour.as_secs_f64();
            self.flight_sum += ack.in_flight as f64;
            self.samples += 1.0;
        }
    }

    /// A queue that a burst or a stalled host makes is gone at some moment of an `interval`,
    /// so only a *standing* queue shows in its least round trip, as in CoDel (RFC 8289). Intervals are
    /// the same for all flows, or those with longer steps would see less of the queue, and take more of it.
    #[inline]
    pub fn sample(&mut self, now: Instant, rtt: f64, interval: f64) {
        if !self.is_settled() {
            return;
        }
        let (began, least) = self.interval.get_or_insert((now, rtt));
        if seconds(now, *began) > interval && *least < rtt {
            self.intervals = (self.intervals.0 + *least, self.intervals.1 + 1.0);
            (*began, *least) = (now, rtt);
        }
        *least = least.min(rtt);
    }

    /// Returns whether the loss is this step's.
    pub fn on_loss(&mut self, loss: &Loss) -> bool {
        let is_ours = self.is_settled() && loss.sent >= self.changed;
        if is_ours {
            self.packets.add(Tally { lost: 1.0, total: 1.0 });
            self.lost += f64::from(loss.bytes);
            self.discarded += loss.discarded as f64;
        }
        is_ours
    }

    /// The packets that each loss has cost.
    pub fn loss_weight(&self) -> f64 {
        1.0 + self.discarded / self.lost.max(1.0)
    }

    /// What it has measured, once it has lasted for `rounds` round trips and for `least`.
    #[inline]
    pub fn outcome(&self, rounds: f64, least: f64) -> Option<Outcome> {
        if self.busy < least || self.samples == 0.0 || self.busy * self.samples < rounds * self.rtt_sum {
            return None;
        }
        let sent = (self.delivered + self.lost + self.discarded).max(1.0);
        // The last interval may have only just begun, so it counts only where it lowers the mean.
        let ((_, least), (sum, count)) = (self.interval?, self.intervals);
        Some(Outcome {
            standing_rtt: ((sum + least) / (count + 1.0)).min(if count > 0.0 { sum / count } else { least }),
            mean_rtt: (self.rtt_sum / self.samples).max(f64::MIN_POSITIVE),
            detour: self.detour_sum / self.samples,
            flight: self.flight_sum / self.samples,
            delivery_rate: self.delivered / self.busy,
            sending_rate: sent / self.busy,
            lost: self.lost / sent,
            discarded: self.discarded / sent,
        })
    }
}

/// What a step has measured. Rates are in bytes a second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Outcome {
    pub standing_rtt: f64,
    pub mean_rtt: f64,
    /// The part of that which is owed to paths that are longer than the shortest.
    pub detour: f64,
    pub flight: f64,
    pub delivery_rate: f64,
    pub sending_rate: f64,
    /// The shares of what was sent that were lost, and that go-back-N threw away.
    pub lost: f64,
    pub discarded: f64,
}

impl Outcome {
    /// The rate in a window's terms, by Little's law.
    pub fn rate(&self) -> f64 {
        self.flight / self.mean_rtt
    }
}

#[inline]
pub(super) fn seconds(now: Instant, since: Instant) -> f64 {
    now.since(since).0 as f64 * 1e-9
}
