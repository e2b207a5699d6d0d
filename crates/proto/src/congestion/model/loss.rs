//! Tells noise from congestion: noise loses the same share of packets at any rate.
//!
//! A CUSUM (Page, 1954) watches for loss beyond the noise. The controller answers its alarm with a drain, in
//! which it sends less than arrived. What is still lost then is the noise, and the rest was congestion.

use super::lulls::Lulls;
use super::path::PathModel;

/// The loss beyond noise that raises no alarm, however long it lasts: half of BBR's threshold of 2%.
pub(super) const TOLERANCE: f64 = 0.01;
/// The tolerance also grows by this share of the noise, which is known only to within a few standard errors.
const NOISE_MARGIN: f64 = 0.25;
/// With no noise, this many losses beyond the tolerance are an alarm. One or two may be a lone event.
pub(super) const LEAST_ALARM: f64 = 4.0;
/// Noise alone raises an alarm once in about e^(2 x this) x variance / (2 x tolerance^2) packets: a few million.
const ALARM_DEVIATIONS: f64 = 6.0;
/// A drain lasts for as many packets as would have had this many losses before it. If nothing has changed, under
/// half of them come one time in twenty-five.
const LOSSES_TO_JUDGE: f64 = 8.0;
/// And for at least so many packets, which give noise of 30% to within half of its margin.
const PACKETS_TO_JUDGE: f64 = 128.0;

/// More loss than this is never noise.
pub(super) const MOST_NOISE: f64 = 0.45;
/// From this much noise on, a step has several bursts if it has any, so one cannot pass for a clear rise in loss.
const HEAVY_NOISE: f64 = 0.1;
/// However often drains have found congestion, one alarm in 2^this has another.
const MOST_FINDINGS: u32 = 4;

/// Packets, and those of them that were lost.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub lost: f64,
    pub total: f64,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.lost += other.lost;
        self.total += other.total;
    }

    pub fn times(self, factor: f64) -> Self {
        Self { lost: self.lost * factor, total: self.total * factor }
    }

    pub fn share(self) -> f64 {
        self.lost / self.total.max(1.0)
    }

    /// The greatest share that could have lost so few, by three standard errors.
    fn most_share(self) -> f64 {
        (self.lost + 3.0 * (self.lost + 1.0).sqrt()) / self.total.max(1.0)
    }

    /// Whether more was lost than any noise would, by two standard errors.
    pub fn is_flood(self) -> bool {
        self.lost > MOST_NOISE * self.total + self.total.sqrt()
    }

    /// Whether these have lost enough to show that the loss goes on, however little there was before.
    pub fn is_enough(self) -> bool {
        self.lost >= LOSSES_TO_JUDGE && self.total >= PACKETS_TO_JUDGE
    }

    /// The packets that a drain must send to show whether this loss goes on.
    pub fn packets_to_judge(self) -> f64 {
        if self.lost == 0.0 {
            0.0
        } else {
            (LOSSES_TO_JUDGE / self.share().max(TOLERANCE)).max(PACKETS_TO_JUDGE)
        }
    }
}

/// The losses beyond `noise` and `tolerance` that are not chance.
pub(super) fn alarm_level(noise: f64, tolerance: f64) -> f64 {
    LEAST_ALARM + ALARM_DEVIATIONS * noise * (1.0 - noise) / tolerance
}

#[derive(Debug, Default)]
pub(super) struct LossModel {
    /// The share of packets that is lost whatever the rate.
    pub noise: f64,
    /// The same by a drain that had a long queue, which counts only as far as the lulls bear it out.
    claimed: Option<f64>,
    pub lulls: Lulls,
    /// The last drain had no room, so only the lulls tell of noise.
    is_unjudged: bool,
    /// The losses beyond noise and tolerance, and all packets, since there were last none.
    excess: f64,
    suspect: Tally,
    /// All packets since the noise was set.
    since_set: Tally,
    /// The least round trip at that time.
    min_rtt: f64,
    /// The drains in a row that have found congestion, and the alarms since the last.
    findings: u32,
    alarms: u32,
}

impl LossModel {
    /// Takes a step's packets, where each loss has cost `weight` packets. At an alarm, returns those that raised it.
    pub fn watch(&mut self, packets: Tally, weight: f64) -> Option<Tally> {
        self.since_set.add(packets);
        // Noise may also end, and what is left of it must not hide congestion.
        // One step's losses may be found late, so it falls by only a part of its margin.
        let bound = self.since_set.most_share();
        let lower = |noise: f64| bound.clamp(noise * (1.0 - NOISE_MARGIN / 2.0), noise);
        self.claimed = self.claimed.map(lower);
        self.noise = self.claimed.map_or(lower(self.noise), |claimed| self.lulls.bear_out(claimed));
        // More than a few percent may be the overflow of a buffer that has never been seen but full.
        if self.is_unjudged && self.lulls.most_noise() < 4.0 * TOLERANCE {
            self.noise = self.noise.max(self.lulls.share());
        }
        if self.since_set.total > 100.0 * PACKETS_TO_JUDGE {
            self.since_set = Tally::default();
        }
        let tolerance = TOLERANCE / weight + NOISE_MARGIN * self.noise;
        self.excess = (self.excess + packets.lost - (self.noise + tolerance) * packets.total).max(0.0);
        self.suspect.add(packets);
        let is_alarm = self.excess > alarm_level(self.noise, tolerance) - LEAST_ALARM * (1.0 - 1.0 / weight);
        let suspect = self.suspect;
        if is_alarm || self.excess == 0.0 {
            (self.excess, self.suspect) = (0.0, Tally::default());
        }
        is_alarm.then_some(suspect)
    }

    /// The share of what is sent that the path has no room for, if `packets` met congestion.
    pub fn overflow(&self, packets: Tally) -> f64 {
        (packets.share() - self.noise).max(0.0) / (1.0 - self.noise).max(TOLERANCE)
    }

    /// Whether this alarm may be taken for congestion with no drain. Each drain that agrees doubles how many may.
    pub fn is_trusted(&mut self) -> bool {
        self.alarms += 1;
        self.findings > 0 && self.alarms < 1 << self.findings.min(MOST_FINDINGS)
    }

    /// Whether this share of packets is far more than lulls have lost.
    pub fn is_overflow(&self, lost: f64) -> bool {
        lost > 2.0 * self.lulls.most_noise()
    }

    /// What was taken for noise when the least round trip seemed longer was met behind a queue, and may have been
    /// its overflow.
    #[inline]
    pub fn on_min_rtt(&mut self, path: &PathModel) {
        if self.min_rtt > path.min_rtt + path.ripple() {
            *self = Self::default();
        }
    }

    /// What was taken for noise was a crowd's overflow.
    pub fn forget_noise(&mut self) {
        (self.noise, self.claimed) = (0.0, None);
    }

    /// Whether packets are lost even while the queue is short.
    pub fn is_there_in_lulls(&self) -> bool {
        self.lulls.share() > 2.0 * TOLERANCE
    }

    /// Whether noise is too rare to explain a loss.
    pub fn is_quiet(&self) -> bool {
        self.noise <= TOLERANCE
    }

    /// Whether the loss `before` a drain has gone, and `during` it there is only noise.
    pub fn has_gone(&self, before: Tally, during: Tally) -> bool {
        during.total >= before.packets_to_judge()
            && during.share() < self.noise + (before.share() - self.noise) / 8.0
    }

    /// Compares the loss `before` a drain with that `during` it, and returns whether the first was congestion.
    /// Unless the drain had room in the buffer, loss may be its overflow however little we send. Unless it was a lull,
    /// that room may only have seemed to be there.
    pub fn judge(
        &mut self,
        mut before: Tally,
        during: Tally,
        (had_room, is_lull): (bool, bool),
        min_rtt: f64,
    ) -> bool {
        let has_fallen = during.share() < before.share().midpoint(self.noise);
        // By how many standard errors.
        let share = (before.lost + during.lost) / (before.total + during.total);
        let error = (share * (1.0 - share) * (1.0 / before.total + 1.0 / during.total)).sqrt();
        let is_clear = before.share() - during.share() > 3.0 * error;
        let mut is_congestion = has_fallen || is_clear || !had_room || share > MOST_NOISE;
        // Noise that comes in bursts may spare a whole drain, or most of one, and still be there.
        let may_be_burst = !(self.is_quiet() || is_clear && self.noise >= HEAVY_NOISE);
        let is_close = is_lull && may_be_burst && during.share() > before.share() / 8.0;
        let unrefuted = if is_lull { self.noise.min(during.most_share()) } else { 0.0 };
        before.add(during);
        self.is_unjudged = !had_room;
        if had_room {
            self.noise = if is_congestion { during.share().max(unrefuted) } else { before.share() };
            if self.noise > MOST_NOISE {
                self.noise = 0.0;
            }
            self.claimed = (!is_lull).then_some(self.noise);
            if !is_lull {
                is_congestion |= self.is_overflow(before.share());
                self.noise = self.lulls.bear_out(self.noise);
            }
            (self.since_set, self.min_rtt) = (Tally::default(), min_rtt);
        }
        (self.excess, self.suspect) = (0.0, Tally::default());
        (self.findings, self.alarms) = (if is_congestion && !is_close { self.findings + 1 } else { 0 }, 0);
        is_congestion
    }
}
