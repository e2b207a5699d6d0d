//! When the model drains, and what it concludes from a drain's finding.

use std::time::Duration;

use super::contest::{self, Contest};
use super::drain::{self, Cause, Drain, Finding};
use super::path::PathModel;
use super::step::{Outcome, Step, seconds};
use super::{LEAST_SHARE, Model, Phase, STARTUP_GAIN};
use crate::Instant;
use crate::congestion::Ack;

/// A least round trip is checked at half its age, which counts up to this many cycles: about as often as BBR does.
const LONGEST_TRUST: f64 = 64.0;

/// A queue varies between probes, so a delay may exceed it by half. A longer route adds as much again the other way.
const MOSTLY: f64 = 1.5;

impl Model {
    /// Drains are due at whole cycles from the moment that all flows last saw the queue empty. Flows that have
    /// never seen it so, or only believe that they have, need another common moment, and go by the clock.
    #[inline]
    pub(super) fn due_drain(&self, now: Instant) -> Option<Cause> {
        let (path, scale) = (&self.path, &self.scale);
        let has_passed = |origin: Instant, cycle: f64| {
            (seconds(now, origin) / cycle).floor() > (seconds(self.drained, origin) / cycle).floor()
        };
        let cycle = scale.cycle(path.min_rtt + self.last.detour);
        let period = match &self.contest {
            Some(contest) => contest.cycle(self.last.standing_rtt, scale),
            None => cycle.max(seconds(self.drained, path.fell).min(LONGEST_TRUST * cycle) / 2.0),
        };
        match has_passed(Instant::ZERO, scale.on_the_clock(period)) {
            true => Some(Cause::Joint),
            false => (self.contest.is_none() && has_passed(path.emptied, cycle)).then_some(Cause::Delay),
        }
    }

    pub(super) fn begin_drain(&mut self, now: Instant, cause: Cause, pipe: f64) {
        if cause.suspect().lost == 0.0 && self.flight < self.light_flight() {
            (self.phase, self.step, self.drained) = (Phase::Cruise, Step::new(now, now), now);
            return;
        }
        self.path.max_rtt = self.path.max_rtt.max(self.last.standing_rtt);
        // A step in which go-back-N went back has delivered next to nothing, whatever the path carries.
        let last = &self.last;
        let arrived =
            last.delivery_rate.max(self.earlier.delivery_rate).min(last.sending_rate).min(last.rate());
        // Startup's steps are so short that one lost acknowledgment leaves a step with next to nothing too.
        let arrived = if matches!(cause, Cause::Startup(_)) {
            arrived.max(pipe / last.mean_rtt / STARTUP_GAIN)
        } else {
            arrived
        };
        // Noise that probes bear out is no crowd's overflow.
        let has_lost = match self.loss.is_quiet() {
            true => cause.suspect().lost > 0.0 || last.lost > 0.0,
            false => self.crowd.probes.share() < self.loss.noise.max(cause.suspect().share()),
        };
        let dips = matches!(cause, Cause::Joint | Cause::Startup(_))
            && has_lost
            && last.detour < self.path.resolution
            && self.path.may_be_a_buffer()
            && (self.path.may_be_full() || self.crowd.is_there(now, &self.path));
        self.phase = Phase::Drain(Drain::new(now, cause, (pipe.min(self.window), arrived), dips, &self.path));
        // A loss is known later than an arrival, by RACK's quarter of a round trip. Both count from then on.
        let lag = if cause.suspect().lost > 0.0 { self.path.min_rtt / 4.0 } else { 0.0 };
        self.step = Step::new(now, now).after(Duration::from_secs_f64(lag));
    }

    /// A drain cannot empty the queue of the flow that comes the other way. If that is most of the delay that an
    /// acknowledgment has met, it counts as a detour. Cruise does count it, which keeps the two flows' windows alike.
    pub(super) fn without_return_queue(&self, now: Instant, mut ack: Ack) -> Ack {
        let path = &self.path;
        let queue = self.return_path.queue(now, self.scale.cycle(path.min_rtt));
        // The probes of unequal paths cannot be compared.
        if let Some(rtt) = ack.rtt.filter(|_| ack.detour.is_zero()) {
            let delay = rtt.as_secs_f64() - path.min_rtt;
            if delay > path.resolution && delay < MOSTLY * queue + path.resolution {
                ack.detour = Duration::from_secs_f64(delay.min(queue));
            }
        }
        ack
    }

    pub(super) fn end_drain(&mut self, now: Instant, cause: Cause, during: &Outcome, finding: Finding) {
        (self.phase, self.step, self.drained) = (Phase::Cruise, Step::new(now, now), now);
        let (before, suspect) = (self.last, cause.suspect());
        let is_alarm = matches!(cause, Cause::Alarm(_));
        let is_crowded = self.crowd.judge(now, &finding, suspect, &self.path);
        if is_crowded {
            self.loss.forget_noise();
            self.restraint.on_crowd();
            self.window = self.window.min(during.flight);
        }
        let had_room = !is_crowded && (finding.had_room || self.path.is_level());
        let is_congested = suspect.lost > 0.0
            && self.loss.judge(suspect, finding.packets, (had_room, finding.is_lull), self.path.min_rtt);
        self.is_full = is_congested && !had_room;
        if is_congested && self.loss.is_overflow(suspect.share()) {
            self.restraint.on_overflow(suspect.share());
        }
        if finding.has_flooded {
            self.window = self.window.min(STARTUP_GAIN * during.flight);
        }
        // A window is a share of the queue, and the round trip moves with it by that share.
        let withdrawn = (1.0 - during.flight / before.flight).max(1.0 - drain::GAIN);
        let share = (1.0 - during.standing_rtt / before.standing_rtt) / withdrawn;
        let is_slight =
            self.contest.is_some_and(|contest| contest.is_slight(during, &self.path, &self.scale));
        if is_slight && !finding.is_empty {
            self.path.lengthen(now, during.standing_rtt);
        }
        if finding.is_empty || is_slight {
            let target = self.target(before.rate().min(before.delivery_rate / (1.0 - self.loss.noise)));
            self.best_rate = self.best_rate.min(STARTUP_GAIN * before.delivery_rate);
            self.contest = self.contest.filter(|_| !is_slight).and_then(Contest::after_empty_queue);
            self.set_window(self.window.min(self.path.pipe(&before) + target));
            self.last.standing_rtt = before.standing_rtt.min(self.path.min_rtt + target / before.rate());
        } else if share.abs() < LEAST_SHARE
            && finding.spread < self.path.resolution + LEAST_SHARE * during.standing_rtt
            && self.contest.map_or(!is_congested, |it| it.is_steady(during, self.path.resolution))
        {
            (self.path, self.return_path) =
                (PathModel::new(self.path.resolution, &self.scale), Default::default());
            self.path.measure(now, during.standing_rtt);
            self.start_again();
        } else {
            self.contest =
                Some(Contest::new(self.contest, &before, during, (share, withdrawn), self.best_rate));
            // Its own packets are about to lengthen the queue again.
            let mean_rtt = before.mean_rtt.clamp(during.mean_rtt, during.mean_rtt / (1.0 - contest::SHARE));
            self.last = Outcome { standing_rtt: during.standing_rtt, mean_rtt, ..before };
            self.set_window(0.0);
        }
        if is_alarm {
            self.ceiling = None;
        }
        if is_alarm && is_congested {
            self.on_congestion(
                now,
                self.loss.overflow(suspect).max(before.lost - self.loss.noise),
                suspect.lost,
            );
        }
    }
}
