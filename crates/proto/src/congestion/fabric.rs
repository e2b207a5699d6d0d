//! A window for a fabric whose idle round trip is known, and whose hosts add no delay of their own.
//!
//! There a flow can start at line rate and trust every sample, where [`window`](super::window) must search for the
//! path's capacity and sit out a host's jitter. As in Swift, the window grows while the queueing delay is under a
//! target, and is cut in proportion to the excess once a round trip. A few marks mean one hot path, which is for
//! path choice to leave; only marks on most packets cut the window.

use std::time::Duration;

use super::{Ack, Algorithm, Definition, Environment, Limit, Loss, LossCause, Parameters};
use crate::units::{Rate, parse_duration, parse_size};
use crate::{EcnEcho, Instant};

pub(super) static DEFINITION: Definition = Definition { name: "fabric", echo: EcnEcho::Becn, build };

/// Stands for the idle round trip where the platform does not know it.
const HOST_RTT: Duration = Duration::from_micros(500);
/// How much of the excess delay a cut removes. Under 1, a queue that all flows react to never runs dry.
const DELAY_GAIN: f64 = 0.8;
/// What a round trip adds in any case, and what more with no queue, in roots of the window times a packet.
const FAIR_GROWTH: f64 = 0.2;
const IDLE_GROWTH: f64 = 1.0;
/// A queue under this share of the target is none. After two windows of that, growth is exponential.
const CALM: f64 = 0.25;
/// The share of marked bytes beyond which the window is cut.
const MOST_MARKED: f64 = 0.75;
/// The longest round trip that a small window is spread over, as a multiple of the one aimed at.
const SLOWEST_PACE: f64 = 1.25;
/// The share of lost bytes that is congestion, even with no queue to show for it.
const HEAVY_LOSS: f64 = 0.2;
/// The weight of one packet in the running share of lost bytes.
const LOSS_GAIN: f64 = 1.0 / 64.0;
/// What a loss leaves of a window of one packet or less.
const SMALL_KEEP: f64 = 0.85;
/// The least window, in packets.
const MIN_PACKETS: f64 = 1.0 / 16.0;
/// A window of fewer packets is too coarse to hold a rate, so it is paced as well.
const PACED_PACKETS: f64 = 4.0;

fn build(given: &mut Parameters<'_>, environment: &Environment) -> Result<Box<dyn Algorithm>, String> {
    let platform = &environment.platform;
    let (packet, contexts) = (f64::from(environment.mtu.bytes()), f64::from(environment.contexts));
    let idle_rtt = given.get("rtt", platform.base_rtt.unwrap_or(HOST_RTT), parse_duration)?;
    let target = given.get("target", idle_rtt * 5 / 4, parse_duration)?;
    // Several packets share an acknowledgment, so the line stays full only with that many more in flight.
    let filling = |span| {
        let bytes =
            platform.line_rate.bytes_in(span) + u64::from(2 * platform.ack_every * environment.mtu.bytes());
        bytes.min(platform.receive_capacity.unwrap_or(u64::MAX))
    };
    let max = (given.get("max", filling(idle_rtt + target), parse_size)? as f64).max(packet);
    let initial = given.get("initial", filling(idle_rtt * 5 / 4), parse_size)? as f64 / contexts;
    let base_rtt = idle_rtt.as_nanos().max(1) as f64;
    Ok(Box::new(Fabric {
        packet,
        target: target.as_nanos().max(1) as f64,
        max,
        window: initial.clamp(packet, max),
        base_rtt,
        rtt: base_rtt,
        marked: 0.0,
        lost: 0.0,
        calm_bytes: 0.0,
        last_cut: Instant::ZERO,
    }))
}

/// Sizes are in bytes, and times in nanoseconds.
#[derive(Debug)]
struct Fabric {
    packet: f64,
    target: f64,
    max: f64,
    window: f64,
    /// The least round trip seen, and no more than the fabric's, so that a flow that starts behind a queue sees it.
    base_rtt: f64,
    /// The mean round trip, and the share of bytes marked, over about the last half window.
    rtt: f64,
    marked: f64,
    /// The running share of bytes lost.
    lost: f64,
    /// The bytes acknowledged since there was last a sign of a queue.
    calm_bytes: f64,
    last_cut: Instant,
}

impl Fabric {
    /// The queueing delay as a share of the target.
    fn fullness(&self) -> f64 {
        (self.rtt - self.base_rtt).max(0.0) / self.target
    }

    fn set(&mut self, window: f64) {
        self.window = window.clamp(MIN_PACKETS * self.packet, self.max);
    }

    /// What a round trip adds. The square root favours small windows, which makes flows converge, yet lets
    /// hundreds of them share a queue.
    fn growth(&self) -> f64 {
        if self.calm_bytes > 2.0 * self.window {
            return self.window / 2.0;
        }
        let step = FAIR_GROWTH + IDLE_GROWTH * (1.0 - self.fullness()).max(0.0);
        (step * (self.window * self.packet).sqrt()).min(self.window / 2.0)
    }
}

impl Algorithm for Fabric {
    fn limit(&self) -> Limit {
        if self.window >= PACED_PACKETS * self.packet {
            return Limit { window: self.window as u64, rate: None };
        }
        // A round trip far over the target is that of a queue which is already draining.
        let rtt = self.rtt.min(SLOWEST_PACE * (self.base_rtt + self.target));
        Limit {
            window: (self.window + self.packet) as u64,
            rate: Some(Rate::from_bps((self.window * 8e9 / rtt) as u64)),
        }
    }

    fn on_ack(&mut self, now: Instant, ack: &Ack) {
        let (bytes, in_flight) = (f64::from(ack.bytes), ack.in_flight as f64);
        let weight = (2.0 * bytes / self.window.min(in_flight).max(self.packet)).min(1.0);
        self.marked += weight * (f64::from(u8::from(ack.marked)) - self.marked);
        self.lost *= (1.0 - LOSS_GAIN * bytes / self.packet).max(0.0);
        let sample = ack.rtt.map(|rtt| rtt.as_nanos().max(1) as f64);
        if let Some(sample) = sample {
            self.base_rtt = self.base_rtt.min(sample);
            self.rtt += weight * (sample - self.rtt);
        } else if !ack.marked {
            // Resent packets give no sample, and must not keep the memory of a queue alive.
            self.rtt += weight / 2.0 * (self.base_rtt - self.rtt);
        }
        let is_calm = !ack.marked && self.fullness() < CALM;
        self.calm_bytes = if is_calm { self.calm_bytes + bytes } else { 0.0 };

        // Only a packet sent since the last cut can say whether that was enough.
        let is_news = now.since(self.last_cut).0 as f64 >= sample.unwrap_or(self.rtt);
        let excess = sample.map_or(0.0, |sample| sample.min(self.rtt) - self.base_rtt - self.target);
        let cut = (DELAY_GAIN * excess / self.rtt).max(self.marked - MOST_MARKED);
        if is_news && cut > 0.0 {
            self.last_cut = now;
            self.set(self.window.min(2.0 * in_flight) * (1.0 - cut));
        }
        if self.window < 2.0 * in_flight + self.packet {
            self.set(self.window + self.growth() * (bytes / self.window).min(1.0));
        }
    }

    fn on_cnp(&mut self, _now: Instant) {
        // It stands for all the marks since the one before it.
        (self.marked, self.calm_bytes) = (1.0, 0.0);
    }

    fn on_loss(&mut self, now: Instant, loss: &Loss) {
        self.lost += LOSS_GAIN * (1.0 - self.lost);
        let is_noise = loss.cause == LossCause::Hole && self.fullness() < 0.5 && self.lost < HEAVY_LOSS;
        if is_noise {
            return;
        }
        self.calm_bytes = 0.0;
        if self.window > self.packet {
            // Each packet lost is one that the queue had no room for.
            let less = if loss.cause == LossCause::Timeout { self.window / 2.0 } else { loss.bytes.into() };
            self.set((self.window - less).max(self.packet));
        } else if loss.sent > self.last_cut {
            self.last_cut = now;
            self.set(self.window * SMALL_KEEP);
        }
    }
}
