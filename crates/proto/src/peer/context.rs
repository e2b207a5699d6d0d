//! One congestion context: an algorithm, the flight that its window holds, and the pacer that keeps its rate.

use super::{Burst, Load, cost};
use crate::congestion::{Ack, Algorithm, Limit};
use crate::qp::Link;
use crate::time::Nanos;
use crate::{Instant, Platform};

/// A window holds this many runs, so that several links are busy and acknowledgments keep coming.
const RUNS_PER_WINDOW: u64 = 8;
/// Or only this many, if it is a small receive buffer that keeps it from holding so many whole batches.
const FEWEST_RUNS: u64 = 3;
/// Runs that are delivered faster than this are held back by their system calls, and not by a link.
const SHORTEST_RUN: Nanos = Nanos(25_000);
/// How long the rate of delivery is measured for.
const DELIVERY_PERIOD: Nanos = Nanos(2_000_000);

#[derive(Debug)]
pub(super) struct Context {
    algorithm: Box<dyn Algorithm>,
    pub limit: Limit,
    /// When the pacer allows the next burst.
    pub next_send: Instant,
    /// What has refused a burst since the last acknowledgment.
    pub was_window_full: bool,
    pub was_paced: bool,
    flight: Packets,
    packet_charge: u64,
    /// What the acknowledgment being read has shown so far: what arrived, when the latest of that was sent, and a
    /// round trip with its path's detour.
    acked: Packets,
    acked_sent: Instant,
    sample: Option<(Nanos, Nanos)>,
    /// The bytes that were delivered since this period began, and in each [`SHORTEST_RUN`] of the last.
    period: (Instant, u64),
    shortest_run_bytes: u64,
}

/// Some packets, and their [`cost`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Packets {
    pub count: u32,
    pub bytes: u64,
}

impl Packets {
    #[inline]
    pub fn of(count: u32, cost: u32) -> Self {
        Self { count, bytes: u64::from(count) * u64::from(cost) }
    }
}

impl Context {
    pub fn new(algorithm: Box<dyn Algorithm>, platform: &Platform) -> Self {
        Self {
            limit: algorithm.limit(),
            algorithm,
            next_send: Instant::ZERO,
            was_window_full: false,
            was_paced: false,
            flight: Packets::default(),
            packet_charge: platform.packet_charge.into(),
            acked: Packets::default(),
            acked_sent: Instant::ZERO,
            sample: None,
            period: (Instant::ZERO, 0),
            shortest_run_bytes: 0,
        }
    }

    #[inline]
    pub fn signal(&mut self, tell: impl FnOnce(&mut dyn Algorithm)) {
        tell(self.algorithm.as_mut());
        self.limit = self.algorithm.limit();
    }

    pub fn paces_responses(&self) -> bool {
        self.algorithm.paces_responses()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.flight.count == 0
    }

    /// What its flight takes of the window: its bytes, or what a receiver is charged for so many packets.
    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.charge(self.flight)
    }

    #[inline]
    fn charge(&self, packets: Packets) -> u64 {
        packets.bytes.max(u64::from(packets.count) * self.packet_charge)
    }

    /// The bytes of a whole run: a share of the window, and no more than the pacer is trusted to spread.
    #[inline]
    pub fn run_bytes(&self, link: &Link) -> u64 {
        let platform = &link.settings.platform;
        let packet = u64::from(cost(link.mtu.bytes()));
        let paced = self
            .limit
            .rate
            .map_or(u64::MAX, |rate| rate.bytes_in(platform.pacing_slack.max(platform.ack_delay)));
        let share = (self.limit.window / RUNS_PER_WINDOW).max(self.least_run_bytes(platform));
        let packets = (share.min(paced) / packet).clamp(1, platform.ack_every.into());
        // Whole bursts make whole batches.
        let burst = u64::from(link.burst_packets);
        packet * if packets > burst { packets - packets % burst } else { packets }
    }

    /// A small receive buffer must not make runs short on a fast path. Slower ones need many, to keep each link busy.
    #[inline]
    fn least_run_bytes(&self, platform: &Platform) -> u64 {
        if platform.receive_capacity.is_none_or(|capacity| self.limit.window < capacity / 2) {
            return 0;
        }
        self.shortest_run_bytes.min(platform.burst_bytes.into()).min(self.limit.window / FEWEST_RUNS)
    }

    #[inline]
    fn measure_delivery(&mut self, now: Instant, bytes: u64) {
        self.period.1 += bytes;
        let elapsed = now.since(self.period.0);
        if elapsed >= DELIVERY_PERIOD {
            self.shortest_run_bytes = self.period.1 / (elapsed.0 / SHORTEST_RUN.0);
            self.period = (now, 0);
        }
    }

    /// The bytes of the run that its window lets start now. One packet may always be in flight.
    #[inline]
    pub fn room(&self, link: &Link, load: Load, is_short: bool) -> Option<u64> {
        let run = self.run_bytes(link);
        let free = self.limit.window.saturating_sub(self.in_flight());
        match free {
            _ if free >= run || self.is_empty() || load == Load::Unacknowledged => Some(run),
            1.. if is_short => Some(free),
            _ => None,
        }
    }

    /// The short packets that its window has room for beside a run of `bytes`.
    #[inline]
    pub fn spare_packets(&self, bytes: u64) -> u32 {
        let free = self.limit.window.saturating_sub(self.in_flight() + bytes);
        free.checked_div(self.packet_charge).unwrap_or(0).try_into().unwrap_or(u32::MAX)
    }

    /// The pacer. A burst that is late by up to the slack is made up for. Returns what a full packet takes.
    #[inline]
    pub fn on_sent(&mut self, now: Instant, burst: &Burst, link: &Link) -> Nanos {
        self.signal(|algorithm| algorithm.on_sent(now, burst.bytes));
        let Some(rate) = self.limit.rate else { return Nanos(0) };
        let nanos_a_byte = 8e9 / rate.bps().max(8_000) as f64;
        let time = |bytes: u32| Nanos((f64::from(bytes) * nanos_a_byte) as u64);
        // Probes take tokens from a policer too. But they run up little debt, or they alone could use all of a slow pace.
        if !burst.is_probe || burst.packets == 1 && self.next_send <= now + time(burst.bytes) * 2 {
            // One Read request may ask for many times a small window. Each retry would then wait as many round trips.
            let most = self.limit.window.max((burst.packets * cost(link.mtu.bytes())).into());
            let bytes = burst.bytes.min(most.try_into().unwrap_or(u32::MAX));
            self.next_send =
                self.next_send.max(now.minus(link.settings.platform.pacing_slack.into())) + time(bytes);
        }
        time(cost(link.mtu.bytes()))
    }

    #[inline]
    pub fn add(&mut self, packets: Packets) {
        self.flight.count += packets.count;
        self.flight.bytes += packets.bytes;
    }

    #[inline]
    pub fn remove(&mut self, packets: Packets) {
        self.flight.count -= packets.count;
        self.flight.bytes -= packets.bytes;
    }

    #[inline]
    pub fn deliver(&mut self, packets: Packets, sent: Instant) {
        self.remove(packets);
        self.acked.count += packets.count;
        self.acked.bytes += packets.bytes;
        self.acked_sent = self.acked_sent.max(sent);
    }

    /// Of several samples in one acknowledgment, all but the least have also waited for it.
    #[inline]
    pub fn sample(&mut self, rtt: Nanos, detour: Nanos) {
        if self.sample.is_none_or(|(other, others)| rtt - detour < other - others) {
            self.sample = Some((rtt, detour));
        }
    }

    /// Tells the algorithm of the acknowledgment, and says whether it wants the paths surveyed.
    #[inline]
    pub fn end_ack(&mut self, now: Instant, marked: bool) -> bool {
        if self.acked.count == 0 && !marked {
            return false;
        }
        let (acked, sample) = (std::mem::take(&mut self.acked), self.sample.take());
        self.measure_delivery(now, acked.bytes);
        let before =
            Packets { count: self.flight.count + acked.count, bytes: self.flight.bytes + acked.bytes };
        let ack = Ack {
            bytes: acked.bytes.try_into().unwrap_or(u32::MAX),
            packets: acked.count,
            sent: std::mem::take(&mut self.acked_sent),
            in_flight: self.charge(before),
            rtt: sample.map(|(rtt, _)| rtt.into()),
            detour: sample.map(|(_, detour)| detour).unwrap_or_default().into(),
            marked,
            was_window_full: std::mem::take(&mut self.was_window_full),
            was_paced: std::mem::take(&mut self.was_paced),
        };
        self.signal(|algorithm| algorithm.on_ack(now, &ack));
        self.algorithm.wants_survey()
    }
}
