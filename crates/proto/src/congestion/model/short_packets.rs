//! Traffic of short packets, such as requests and replies.
//!
//! A window counts them as a receiver's socket is charged, which is up to ten times their bytes. To the network, a
//! flight of a hundred is still only the least window of a bulk flow: it makes no queue that is worth a drain.

use super::scale::Scale;
use super::{Ack, MIN_PACKETS, STEP_PACKETS};
use crate::Mtu;
use crate::peer::cost;

/// The least window of the largest packets.
const LIGHT_BYTES: f64 = MIN_PACKETS * cost(Mtu::MAX.bytes()) as f64;

#[derive(Debug)]
pub(super) struct ShortPackets {
    charge: f64,
    /// The mean length of about a step's packets, the latest to arrive.
    mean_len: f64,
}

impl ShortPackets {
    pub fn new(charge: u32, scale: &Scale) -> Self {
        Self { charge: charge.into(), mean_len: scale.packet }
    }

    #[inline]
    pub fn on_ack(&mut self, ack: &Ack) {
        let packets = f64::from(ack.packets);
        self.mean_len = (self.mean_len * STEP_PACKETS + f64::from(ack.bytes)) / (STEP_PACKETS + packets);
    }

    /// The flight, in a window's terms, that is too light to hold back. It is 0 unless packets are short.
    #[inline]
    pub fn light_flight(&self, scale: &Scale) -> f64 {
        // The full packets of the least MTU are not short.
        let is_short = 2.0 * self.mean_len < self.charge.min(scale.packet);
        if is_short { (LIGHT_BYTES * self.charge / self.mean_len).min(scale.capacity) } else { 0.0 }
    }

    /// The part of that which the least rate needs on a path of this round trip. Nothing is gained by cutting it, and
    /// a few Read requests may stand for all that the link carries.
    #[inline]
    pub fn least_flight(&self, scale: &Scale, rtt: f64) -> f64 {
        self.light_flight(scale) * (scale.least_rate() * rtt / LIGHT_BYTES).min(1.0)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::congestion::{Ack, Choice, Environment, Loss, LossCause};
    use crate::{Instant, Mtu, Platform};

    /// The share of rounds in which `clients` that each have one packet of `len` in flight would have been held back.
    /// The far host is nearly always a whole round behind.
    fn held_back(clients: u32, len: u32, mtu: Mtu) -> f64 {
        const ROUNDS: u32 = 4000;
        let (platform, round) = (Platform::default(), Duration::from_micros(1500));
        let mut model = "model".parse::<Choice>().unwrap().build(&Environment { platform, mtu, contexts: 1 });
        let (bytes, in_flight) = (clients * len, u64::from(clients * len.max(platform.packet_charge)));
        let mut held = 0;
        for count in 0..ROUNDS {
            let (sent, limit) = (Instant::ZERO + round * count, model.limit());
            let was_window_full = limit.window < in_flight;
            let was_paced = limit.rate.is_some_and(|rate| rate.bytes_in(round) < bytes.into());
            held += u32::from(was_window_full || was_paced);
            let rtt = Some(if count % 50 == 0 { round / 20 } else { round });
            let (packets, detour, marked) = (clients, Duration::ZERO, false);
            let ack =
                Ack { bytes, packets, sent, in_flight, rtt, detour, marked, was_window_full, was_paced };
            model.on_sent(sent, bytes);
            model.on_ack(sent + round, &ack);
        }
        f64::from(held) / f64::from(ROUNDS)
    }

    #[test]
    fn loss_on_a_long_path_does_not_hold_back_a_few_requests() {
        let (platform, round) = (Platform::default(), Duration::from_millis(100));
        let environment = Environment { platform, mtu: Mtu::MAX, contexts: 1 };
        let mut model = "model".parse::<Choice>().unwrap().build(&environment);
        let (bytes, charge) = (64, u64::from(platform.packet_charge));
        let mut random = fastrand::Rng::with_seed(0);
        for count in 0..2000 {
            let sent = Instant::ZERO + round / 12 * count;
            if random.u8(..10) < 3 {
                model.on_loss(sent + round, &Loss { bytes, discarded: 0, sent, cause: LossCause::Hole });
                continue;
            }
            let ack = Ack {
                bytes,
                packets: 1,
                sent,
                in_flight: 12 * charge,
                rtt: Some(round),
                detour: Duration::ZERO,
                marked: false,
                was_window_full: true,
                was_paced: false,
            };
            model.on_ack(sent + round, &ack);
            let limit = model.limit();
            let requests =
                (limit.window / charge).min(limit.rate.unwrap().bytes_in(round) / u64::from(bytes));
            assert!(count < 200 || requests >= 100, "{count}: {requests}");
        }
    }

    #[test]
    fn a_busy_server_s_delay_does_not_slow_short_requests_but_does_slow_bulk() {
        for mtu in [Mtu::MAX, Mtu::new(1024).unwrap()] {
            assert!(held_back(100, 110, mtu) < 0.05, "{}", held_back(100, 110, mtu));
            assert!(held_back(400, mtu.bytes(), mtu) > 0.5, "{}", held_back(400, mtu.bytes(), mtu));
        }
    }
}
