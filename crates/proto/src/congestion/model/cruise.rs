//! Cruise: what each step does to the window and to the ceiling.

use super::ceiling::Ceiling;
use super::drain::{self, Cause};
use super::policer::Policer;
use super::step::{Step, seconds};
use super::{Model, PROBE_GAIN, STARTUP_GAIN, TARGET_BAND};
use crate::Instant;

/// The packets that it sends at a policer's rate for each one that finding it has cost.
const QUIET_PER_LOSS: f64 = 32.0;
/// What go-back-N throws away hides how much overflowed. It then cuts by no more than this, as CUBIC nearly does.
const MOST_FOR_DISCARDS: f64 = 0.2;
/// What is cut beyond an overflow, to empty the queue. It is what a policer's bucket then has to lend.
const HEADROOM: f64 = 0.05;

impl Model {
    pub(super) fn end_cruise_step(&mut self, now: Instant) {
        if self.crowd.lapse(now, &self.path) && self.loss.is_there_in_lulls() {
            (self.loss, self.policer) = Default::default();
            self.window = self.scale.initial_window;
            return self.start_again();
        }
        let next = self.step.next(now);
        let (step, last) = (std::mem::replace(&mut self.step, next), self.last);
        let was_queued = [last, self.earlier].iter().any(|step| self.path.is_queued(step, &self.scale));
        self.restraint.step(step.busy, step.packets, self.crowd.probes, was_queued);
        let was_held = step.was_window_full || step.was_paced;
        if !was_held {
            self.policer = Policer::default();
        }
        if !was_held && self.flight < self.scale.least_window {
            // The program sends less than any window would let it. A ceiling at that rate would only hold up its next burst.
            return;
        }
        // A loss costs go-back-N its whole flight, so one is enough for an alarm behind a long queue, or if
        // most of a step was thrown away.
        let is_long = last.rate() * self.path.delay(&last) > 2.0 * self.scale.target(last.rate());
        let weight = if is_long || last.discarded > drain::GAIN { step.loss_weight() } else { 1.0 };
        if let Some(suspect) = self.loss.watch(step.packets, weight) {
            self.policer.on_alarm(
                now,
                self.path.delay(&last) < self.path.resolution,
                self.scale.patience() / 2.0,
            );
            return match self.contest.is_some() && self.is_full
                || self.crowd.is_there(now, &self.path)
                || self.loss.is_trusted()
            {
                true => self.on_congestion(now, self.loss.overflow(suspect), suspect.lost),
                false => self.begin_drain(now, Cause::Alarm(suspect), self.path.pipe(&last)),
            };
        }
        if step.marked > 0.0 {
            // As in DCTCP (RFC 8257).
            self.back_off(now, (step.marked / step.delivered).min(1.0) / 2.0);
            return self.ceiling.iter_mut().for_each(Ceiling::hasten);
        }
        if !was_held {
            // The program has less to send than the path holds, so nothing is learnt.
            return;
        }
        // On a short path, stalls show in the mean round trip, and so are in the window already.
        if self.path.min_rtt > self.scale.jitter {
            let is_steady = self.grown < PROBE_GAIN && self.ceiling.is_none();
            self.path.adapt_reserve(step.busy, is_steady && seconds(now, self.path.emptied) < step.busy);
        }
        if let Some(ceiling) = self.ceiling.as_mut().filter(|_| step.was_paced) {
            ceiling.rise(step.packets.total);
        }
        let pace = self.pace();
        self.ceiling.take_if(|ceiling| ceiling.rate > STARTUP_GAIN * pace);
        if let Some(contest) = &mut self.contest {
            contest.step(&last, step.packets.share() > self.loss.noise);
        }
        let is_paced_window = self.window < self.least_window()
            && self.ceiling.is_none_or(|ceiling| ceiling.rate > last.rate());
        self.steer(
            now,
            (step.was_window_full || is_paced_window)
                && self.restart_window > self.window
                && last.discarded < 0.5,
        );
    }

    /// Moves the window so that the queue comes to its target. It grows only if it was what held the flow back.
    fn steer(&mut self, now: Instant, was_limit: bool) {
        let rate = self.last.rate();
        let (queued, target) = (rate * self.path.delay(&self.last), self.target(rate));
        let (growth, grown) = (std::mem::take(&mut self.growth), std::mem::replace(&mut self.grown, 1.0));
        let mut window = self.window;
        let has_jumped =
            self.path.delay(&self.last) > TARGET_BAND * self.path.delay(&self.earlier) + self.interval();
        let is_long = queued > TARGET_BAND * target || queued > target && has_jumped;
        if self.contest.is_none() && is_long && queued > window / TARGET_BAND {
            // It may be no queue at all, but a longer route.
            return self.begin_drain(now, Cause::Delay, self.path.pipe(&self.last));
        } else if queued > target {
            window = (window - queued + target).max(window / STARTUP_GAIN);
        } else if was_limit && TARGET_BAND * queued > target {
            window = (window + target - queued).min(PROBE_GAIN * window);
        } else if was_limit {
            // With no queue at all there is no telling how much more the path holds, so it grows ever faster.
            self.growth = (TARGET_BAND * growth).min(window).max(target - queued);
            let gain = if grown < STARTUP_GAIN { PROBE_GAIN } else { STARTUP_GAIN };
            window = (window + self.growth).min(gain * window);
            self.grown = grown * window / self.window;
        }
        self.set_window(window);
    }

    /// The share `excess` of what was sent has been lost to congestion, which was `lost` packets.
    pub(super) fn on_congestion(&mut self, now: Instant, excess: f64, lost: f64) {
        self.back_off(now, excess.max(self.last.discarded.min(MOST_FOR_DISCARDS)));
        if let Some(rate) = self.policer.rate() {
            let rate = (rate / (1.0 - self.loss.noise)).max(self.scale.least_rate());
            let packets = (QUIET_PER_LOSS * lost).min(rate * self.scale.patience() / self.scale.packet);
            self.ceiling = Some(Ceiling::at(rate).held_for(packets));
            self.set_window(self.window.max(PROBE_GAIN * rate * self.last.mean_rtt));
        }
    }

    /// The path had no room for the share `excess` of what was sent.
    fn back_off(&mut self, now: Instant, excess: f64) {
        self.step = Step::new(now, now);
        let most = if self.is_full { drain::GAIN } else { 1.0 };
        let keep = (1.0 - excess - excess.min(HEADROOM)).clamp(1.0 / STARTUP_GAIN, most);
        self.ceiling = Some(Ceiling::at((self.last.sending_rate * keep).max(self.scale.least_rate())));
        if let Some(contest) = &mut self.contest {
            contest.rate = contest.rate.min(self.last.sending_rate) * keep;
        }
        (self.growth, self.grown) = (0.0, 1.0);
        self.set_window(self.window * keep);
    }
}
