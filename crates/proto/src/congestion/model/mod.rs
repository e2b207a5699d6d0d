//! veRoCE's default algorithm on sockets. Like BBR, it keeps a model of the path, which is its delivery rate and its
//! least round trip, and it paces. It also models what BBR does not: the noise, and whose the queue is.
//!
//! - **Startup** doubles the window each round trip, until a queue stands, loss rises or delivery stops growing.
//! - **Cruise** sets the window, step by step, to what the path holds and a short standing queue, as FAST TCP does:
//!   `window = flight - rate x queueing delay + target`. Lost packets are part of the flight, so noise costs only
//!   what it loses. Congestion that makes no queue sets a [`Ceiling`] on the pace.
//! - **Drain** is the experiment that it makes when delay or loss surprises it: it sends less than the path holds,
//!   and sees what changes. If the delay goes, the queue was ours, and loss that stays is noise. If none of it goes,
//!   the path is longer. If a part goes, the queue is shared with a flow that does not yield, and a [`Contest`]
//!   keeps a floor under the rate.
//!
//! Flows at one bottleneck meet the same surprise, and each drains until the queue is gone. So they drain together,
//! and all learn the true least round trip.
//!
//! Sizes are in bytes, times in seconds, and rates in bytes a second.

mod ceiling;
mod contest;
mod crowd;
mod cruise;
mod drain;
mod experiment;
mod host_delay;
mod loss;
mod lulls;
mod path;
mod pauses;
mod policer;
mod restraint;
mod return_path;
mod scale;
mod short_packets;
mod startup;
mod step;

use ceiling::Ceiling;
use contest::Contest;
use crowd::Crowd;
use drain::{Cause, Drain};
use host_delay::HostDelay;
use loss::{LossModel, MOST_NOISE, Tally};
use path::PathModel;
use policer::Policer;
use restraint::Restraint;
use return_path::ReturnPath;
use scale::Scale;
use short_packets::ShortPackets;
use startup::{LOOKS_PER_ROUND, Startup};
use step::{Outcome, Step, seconds};
use veroce_wire::RttEth;

use super::{Ack, Algorithm, Definition, Environment, Limit, Loss, LossCause, Parameters};
use crate::units::Rate;
use crate::{EcnEcho, Instant};

pub(super) static DEFINITION: Definition = Definition { name: "model", echo: EcnEcho::Becn, build };

/// BBR's least window, in packets: enough for a loss to show without a timer.
const MIN_PACKETS: f64 = 4.0;
/// BBR's gains for startup and for probing. In cruise, pacing at the second leaves it to the window to set the rate.
const STARTUP_GAIN: f64 = 2.0;
const PROBE_GAIN: f64 = 1.25;
/// The packets in a step, which give its rates to about a quarter.
const STEP_PACKETS: f64 = 16.0;
/// A queue under the target by this factor is as good as none, and one over it by as much is a surprise.
const TARGET_BAND: f64 = 4.0;
/// A drain that moves the round trip by less than this share of what it withdrew has not moved it. A flow with so
/// small a share of a queue cannot tell it from a longer route.
const LEAST_SHARE: f64 = 1.0 / 64.0;

fn build(given: &mut Parameters<'_>, environment: &Environment) -> Result<Box<dyn Algorithm>, String> {
    let scale = Scale::new(given, environment)?;
    Ok(Box::new(Model {
        phase: Phase::Startup(Startup::new(scale.initial_window)),
        window: scale.initial_window,
        short_packets: ShortPackets::new(environment.platform.packet_charge, &scale),
        path: PathModel::new(environment.platform.ack_delay.as_secs_f64(), &scale),
        scale,
        step: Step::default(),
        last: Outcome::default(),
        earlier: Outcome::default(),
        flight: 0.0,
        latest_rtt: 0.0,
        restart_window: f64::INFINITY,
        growth: 0.0,
        grown: 1.0,
        is_full: false,
        best_rate: 0.0,
        drained: Instant::ZERO,
        return_path: ReturnPath::default(),
        host_delay: HostDelay::default(),
        loss: LossModel::default(),
        crowd: Crowd::default(),
        restraint: Restraint::default(),
        policer: Policer::default(),
        ceiling: None,
        contest: None,
    }))
}

#[derive(Debug)]
struct Model {
    scale: Scale,
    path: PathModel,
    return_path: ReturnPath,
    host_delay: HostDelay,
    loss: LossModel,
    crowd: Crowd,
    restraint: Restraint,
    short_packets: ShortPackets,
    phase: Phase,
    step: Step,
    /// The last step that was not a drain's, and the one before it.
    last: Outcome,
    earlier: Outcome,
    /// What the last step really had in flight.
    flight: f64,
    latest_rtt: f64,
    /// A bound on the window since a flood of losses, or since go-back-N timed out, when what it sends again may all be
    /// still on its way. It doubles each round trip.
    restart_window: f64,
    /// Under the least window, the pacer sends this much in each latest round trip, as in Swift.
    window: f64,
    /// What the last step added because it found no queue, and the factor by which such steps in a row have.
    growth: f64,
    grown: f64,
    /// The last drain found the buffer overflowing however little it sent.
    is_full: bool,
    /// The best delivery rate of late, which the link is therefore known to carry.
    best_rate: f64,
    /// When the last drain ended.
    drained: Instant,
    policer: Policer,
    ceiling: Option<Ceiling>,
    contest: Option<Contest>,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    Startup(Startup),
    Cruise,
    Drain(Drain),
}

impl Model {
    /// The bytes to keep queued at `rate`. It shrinks while the buffer overflows, so that many flows settle below its top.
    fn target(&self, rate: f64) -> f64 {
        self.path.reserve * self.restraint.kept * self.scale.target(rate)
    }

    #[inline]
    fn least_window(&self) -> f64 {
        self.scale.least_window.max(self.scale.flight_to_outlast(self.loss.noise))
    }

    /// The flight of short packets that it allows whatever the delay, unless the network has dropped or marked some.
    #[inline]
    fn light_flight(&self) -> f64 {
        if self.ceiling.is_none() { self.short_packets.light_flight(&self.scale) } else { 0.0 }
    }

    /// The pace that spreads the window over a round trip, with room to spare.
    #[inline]
    fn pace(&self) -> f64 {
        PROBE_GAIN * self.window / (self.last.standing_rtt + self.last.detour)
    }

    /// A time in which both hosts have run, and long paths have been heard from as well as short ones.
    #[inline]
    fn interval(&self) -> f64 {
        self.scale.jitter + self.last.detour / 2.0
    }

    /// What fits in the buffer of a receiver that is off the CPU, beside `gain` times what a long path holds.
    fn most_window(&self, gain: f64) -> f64 {
        let length = (self.path.min_rtt + self.last.detour - self.path.resolution).max(0.0);
        self.scale.capacity + gain * self.last.rate() * length
    }

    /// The queueing delay that ends startup. With half as much again queued as the path holds, it has a fair part
    /// of any queue that it shares. HyStart++ (RFC 9406) has the same bound of 16 ms.
    #[inline]
    fn startup_delay(&self) -> f64 {
        (self.path.min_rtt / 2.0).min(self.scale.longest_step())
    }

    /// The rate that the pacer is to keep.
    #[inline]
    fn rate(&self) -> f64 {
        let rate = match &self.phase {
            Phase::Startup(_) => STARTUP_GAIN * self.window / (self.path.min_rtt + self.last.detour),
            Phase::Cruise if self.window < self.least_window() && self.light_flight() == 0.0 => {
                (self.window / self.latest_rtt).min(STARTUP_GAIN * self.last.sending_rate)
            }
            Phase::Cruise => self.pace(),
            Phase::Drain(drain) => drain.rate,
        };
        self.ceiling.map_or(rate, |ceiling| rate.min(ceiling.rate))
    }

    fn set_window(&mut self, window: f64) {
        let contested = self.contest.map_or(0.0, |contest| contest.rate * self.last.mean_rtt);
        let most = self.most_window(1.0).max(self.window * drain::GAIN);
        self.window = window.min(most).max(contested).max(self.scale.least_window / STEP_PACKETS);
    }

    /// What the present step has measured, if it has had `packets` and lasted for `rounds` round trips.
    #[inline]
    fn outcome(&self, packets: f64, rounds: f64) -> Option<Outcome> {
        // Slow flows must act about as often as fast ones, or they would never catch up.
        let Step { packets: Tally { total, .. }, busy, .. } = self.step;
        let has_enough = total >= packets || busy >= self.scale.longest_step() && total >= packets / 8.0;
        has_enough.then(|| self.step.outcome(rounds, self.interval() * rounds))?
    }

    fn remember(&mut self, outcome: Outcome) {
        self.path.max_rtt = self.path.max_rtt.max(outcome.standing_rtt.min(self.last.standing_rtt));
        self.path.peak_rtt = self
            .path
            .peak_rtt
            .max((outcome.mean_rtt - outcome.detour).min(self.last.mean_rtt - self.last.detour));
        // With no queue, a shaper's bucket may let through more than the link goes on carrying.
        if self.path.delay(&outcome) > self.path.resolution {
            self.best_rate = self.best_rate.max(outcome.delivery_rate.min(outcome.rate()));
        }
        self.flight = outcome.flight;
        let outcome = self.allowing_for_pauses(outcome);
        self.earlier = std::mem::replace(&mut self.last, outcome);
    }

    fn start_again(&mut self) {
        (self.contest, self.ceiling) = (None, None);
        (self.phase, self.step) = (Phase::Startup(Startup::new(self.window)), Step::default());
    }

    fn end_startup_step(&mut self, now: Instant, mut startup: Startup) {
        let (last, path) = (self.last, &self.path);
        // A drain by the clock may fall at any moment, and must not cut short a startup that is going well.
        let is_overdue = (self.step.was_window_full || self.step.was_paced)
            && seconds(now, self.drained) > self.scale.cycle(path.min_rtt) / 2.0;
        let is_queued = path.delay(&last)
            > (self.target(last.rate()) / last.rate()).max(self.startup_delay())
            || is_overdue && self.due_drain(now).is_some();
        let delivery_rate = last.delivery_rate.midpoint(self.earlier.delivery_rate);
        let is_full = startup.is_full(&self.step, delivery_rate, self.window);
        if !(is_full || is_queued || self.crowd.is_suspected(now, startup.packets(&self.step), path)) {
            startup.most = startup.most.min(self.most_window(STARTUP_GAIN));
            (self.phase, self.step) = (Phase::Startup(startup), self.step.next_at_once(now));
            return;
        }
        // The flight is no guide, since it may have overflowed.
        let mut rate = startup.best_rate / (1.0 - startup.early.share().min(MOST_NOISE));
        if Startup::is_flooding(self.step.packets) && path.delay(&last) < self.scale.jitter / 2.0 {
            // Nor is the best rate, which a policer's bucket may have lent. What arrives in a flood is all there is.
            rate = rate.min(last.delivery_rate);
        }
        let pipe = (rate * (last.mean_rtt - path.delay(&last))).min(path.pipe(&last));
        self.set_window(pipe + self.target(rate));
        self.growth = self.window / (STEP_PACKETS * TARGET_BAND);
        let mut suspect = startup.early;
        if suspect.lost > 0.0 || self.path.may_be_full() {
            suspect.add(self.step.packets);
        }
        self.begin_drain(now, Cause::Startup(suspect), pipe);
    }
}

impl Algorithm for Model {
    #[inline]
    fn limit(&self) -> Limit {
        let window = match &self.phase {
            Phase::Startup(_) => self.window,
            Phase::Cruise => self.window.max(self.least_window()).max(self.light_flight()),
            Phase::Drain(drain) => {
                let loss = self.loss.noise.max(drain.cause.suspect().share());
                drain.window.max(self.scale.least_window / 2.0).max(self.scale.flight_to_outlast(loss))
            }
        };
        let least = self.short_packets.least_flight(&self.scale, self.path.min_rtt);
        let window = window.min(self.restart_window).max(least);
        let rate = (self.path.min_rtt < f64::MAX)
            .then(|| if least > 0.0 { self.rate().max(self.scale.least_rate()) } else { self.rate() });
        Limit { window: window as u64, rate: rate.map(|rate| Rate::from_bps((8.0 * rate) as u64)) }
    }

    fn on_ack(&mut self, now: Instant, ack: &Ack) {
        let ack = &match self.phase {
            Phase::Drain(_) => self.without_return_queue(now, *ack),
            _ => *ack,
        };
        let stall = self.host_delay.within(ack, &self.path, &self.scale);
        let min_rtt = self.path.min_rtt;
        let silence = self.step.silence(now) / 2.0 - self.latest_rtt - self.scale.longest_step();
        if silence > 0.0 && silence * self.rate() > self.scale.packet {
            // An outage says nothing of what the path holds.
            self.step = Step::new(now, now).next_at_once(now);
        }
        if let Some(rtt) = ack.rtt {
            if min_rtt == f64::MAX {
                self.drained = now;
            }
            self.latest_rtt = rtt.as_secs_f64();
            self.path.measure(now, (rtt.saturating_sub(ack.detour).as_secs_f64() - stall).max(1e-9));
            self.loss.on_min_rtt(&self.path);
            if self.path.has_fallen_from(min_rtt) {
                self.loss.lulls = Default::default();
            }
            let usual = self.path.delay(&self.last).min(self.path.delay(&self.earlier));
            self.loss.lulls.on_ack(ack, self.path.is_lull(self.latest_rtt - ack.detour.as_secs_f64(), usual));
        }
        self.restart_window += f64::from(ack.bytes);
        self.crowd.on_ack(now, ack.sent);
        self.policer.on_ack(now, ack, self.scale.longest_step());
        self.short_packets.on_ack(ack);
        self.step.on_ack(now, (ack, stall), self.interval());
        let was_held = ack.was_window_full || ack.was_paced;
        match self.phase {
            Phase::Startup(startup) => {
                let is_used = STARTUP_GAIN * ack.in_flight as f64 >= self.window || ack.was_window_full;
                // On a slow link, a step is too long to wait for.
                let delay = self.latest_rtt - ack.detour.as_secs_f64() - self.path.min_rtt;
                if is_used && delay < self.startup_delay() + self.scale.jitter {
                    self.window = startup.grown(self.window, ack.bytes);
                }
                let has_enough = self.step.packets.total >= STEP_PACKETS / 2.0;
                if let Some(outcome) = self.outcome(0.0, 1.0 / LOOKS_PER_ROUND).filter(|_| has_enough) {
                    self.remember(outcome);
                    self.end_startup_step(now, startup);
                }
            }
            Phase::Cruise => {
                let has_fallen = self.path.has_fallen_from(min_rtt);
                if was_held
                    && let Some(cause) = has_fallen.then_some(Cause::Joint).or_else(|| self.due_drain(now))
                {
                    self.begin_drain(now, cause, self.path.pipe(&self.last));
                } else if let Some(outcome) = self.outcome(STEP_PACKETS, 1.0) {
                    let standing_rtt = outcome.standing_rtt.max(self.path.min_rtt);
                    self.remember(Outcome {
                        standing_rtt,
                        flight: outcome.flight.min(self.window),
                        ..outcome
                    });
                    self.end_cruise_step(now);
                }
            }
            Phase::Drain(mut drain) => {
                let is_due = self.step.busy >= self.scale.jitter;
                if let Some(outcome) = self.outcome(MIN_PACKETS, 0.5).filter(|_| is_due) {
                    let steps = (&self.last, &outcome, self.step.packets);
                    match drain.step(now, steps, (&mut self.path, &self.loss, &self.scale)) {
                        Some(finding) => self.end_drain(now, drain.cause, &outcome, finding),
                        None => (self.phase, self.step) = (Phase::Drain(drain), self.step.next_at_once(now)),
                    }
                }
            }
        }
    }

    /// It stands for a packet that was marked, and for any others within the interval between CNPs.
    fn on_cnp(&mut self, _now: Instant) {
        self.step.marked += 2.0 * self.scale.packet;
    }

    fn on_loss(&mut self, now: Instant, loss: &Loss) {
        if !matches!(loss.cause, LossCause::Timeout | LossCause::Trimmed) {
            self.loss.lulls.on_loss(loss);
        }
        if loss.cause == LossCause::Timeout {
            if loss.discarded > 0 {
                self.restart_window = self.scale.least_window;
            }
            // A stalled host says nothing of what the path holds, and nor do the packets that an outage took.
            if !matches!(self.phase, Phase::Drain(_)) {
                let is_outage = seconds(now, loss.sent) > 2.0 * self.latest_rtt + self.scale.longest_step();
                self.step = if is_outage { Step::new(now, now) } else { self.step.next(now) };
            }
        } else if loss.cause == LossCause::Trimmed {
            // Each is a packet that a queue had no room for, where a mark asks only for half.
            self.step.marked += 2.0 * f64::from(loss.bytes);
        } else if self.step.on_loss(loss) {
            let less = |window: f64| (window - f64::from(loss.bytes)).max(self.scale.initial_window);
            match (&self.phase, Startup::is_flooding(self.step.packets)) {
                (Phase::Startup(_), true) => self.window = less(self.window),
                (Phase::Startup(startup), false) => self.window = startup.grown(self.window, loss.bytes),
                // A step is too long to wait for when a policer's bucket has run out.
                (_, true) => self.restart_window = less(self.restart_window.min(self.limit().window as f64)),
                (_, false) => {}
            }
        }
    }

    fn on_probe_sent(&mut self, now: Instant) {
        self.crowd.on_probe_sent(now);
    }

    /// A probe's timestamps leave out both hosts' delays, so it may show that there is no queue in the network.
    fn on_probe(&mut self, now: Instant, probe: &RttEth) {
        self.return_path.on_probe(now, probe, self.path.resolution);
        self.path.return_queue = self.return_path.queue(now, self.scale.cycle(self.path.min_rtt));
        self.host_delay.on_probe(now, probe);
        self.crowd.on_probe_answered();
        self.path.on_probe(now, probe.network_rtt().as_secs_f64());
        if !matches!(self.phase, Phase::Drain(_)) {
            self.step.sample(now, probe.network_rtt().as_secs_f64(), self.interval());
        }
    }

    fn wants_survey(&mut self) -> bool {
        let has_surveyed = match &mut self.phase {
            Phase::Startup(startup) if startup.best_rate > 0.0 => &mut startup.has_surveyed,
            Phase::Drain(drain) if self.step.is_settled() => &mut drain.has_surveyed,
            _ => return false,
        };
        !std::mem::replace(has_surveyed, true)
    }

    fn paces_responses(&self) -> bool {
        false
    }
}
