//! The settings, the network and the kind of program that a seed stands for.

use std::time::Duration;

use fastrand::Rng;
use veroce_proto::units::Rate;
use veroce_proto::{Instant, Mtu, Ordering, Settings};
use veroce_wire::{Protocol, Psn};

use crate::rig::{Faults, Pair, Setup, ms, us};

/// Each side's memory has four zones of this many packets, and every gap between buffers is a guard.
const ZONE_PACKETS: u32 = 48;
/// The same for the occasional program whose flights outgrow one SACK.
const LONG_ZONE_PACKETS: u32 = 700;

#[derive(Debug)]
pub struct Scenario {
    pub setup: Setup,
    pub faults: Faults,
    delay: Duration,
    batching: Duration,
    /// The bytes of each zone of memory.
    pub zone: u32,
    /// The most requests from each side.
    pub requests: usize,
    /// The most requests posted at once.
    pub eagerness: usize,
    /// Whether requests write over each other's bytes.
    pub overlaps: bool,
    /// Whether receive requests are posted at their own pace, which makes RNR NAKs.
    pub receives_lag: bool,
    /// How long each side takes to bring in a page, if they are not all in.
    pub page_delays: [Option<Duration>; 2],
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

impl Scenario {
    pub fn draw(rng: &mut Rng, protocol: Protocol) -> Self {
        let delay = us(pick(rng, &[2, 10, 100, 2000]));
        let is_long = rng.u32(..8) == 0;
        let mut setup = Setup::new(protocol);
        if rng.u32(..3) == 0 {
            setup.settings = Settings::for_fabric(Rate::from_gbps(10), 2 * delay + us(4));
            setup.settings.protocol = protocol;
        }
        let ccs = [
            "window",
            "window",
            "dcqcn",
            "dcqcn:preset=hpcc",
            "aimd",
            "fabric",
            "nscc",
            "swift",
            "timely",
            "dctcp",
            "none",
            "none:window=4k,rate=1Gbps",
        ];
        let mut setup = setup
            .set("cc", pick(rng, &ccs))
            .set("paths", pick(rng, &["1", "2", "8", "32", "256"]))
            .set("path-mode", pick(rng, &["shared", "shared", "per-path", "connection", "reps"]))
            .set("ecn-echo", pick(rng, &["becn", "cnp"]));
        let settings = &mut setup.settings;
        settings.path_weights = pick(rng, &[&[][..], &[], &[1, 3]]).to_vec();
        settings.ordering = if rng.u32(..8) == 0 { Ordering::Relaxed } else { Ordering::Strict };
        settings.sack_threshold = pick(rng, &[0, 4, 32]);
        settings.slow_packet_threshold = pick(rng, &[0, 4, 256]);
        let near_wrap = |rng: &mut Rng, reach: u32| {
            if rng.bool() { 0u32.wrapping_sub(rng.u32(..reach)) } else { rng.u32(..) }
        };
        setup.first_psns = [(); 2].map(|()| Psn::new(near_wrap(rng, 200)));
        setup.messages_before = near_wrap(rng, 30);
        setup.mtu = if is_long { Mtu::MIN } else { Mtu::from_code(rng.u8(1..=5)).unwrap() };
        setup.spec.shared_receive = rng.u32(..3) == 0;
        setup.max_reads = pick(rng, &[1, 2, 16, 128]);
        setup.timeout = 20;
        let zone = setup.mtu.bytes() * if is_long { LONG_ZONE_PACKETS } else { ZONE_PACKETS };
        setup.memory = 4 * zone as usize;

        let blackout = |rng: &mut Rng| {
            let start = Instant::ZERO + us(rng.u64(..5000));
            start..start + ms(pick(rng, &[1, 10, 300]))
        };
        let faults = Faults {
            loss: pick(rng, &[0.0, 0.01, 0.05, 0.15, 0.3]),
            reorder: pick(rng, &[0.0, 0.02, 0.3]),
            duplicate: pick(rng, &[0.0, 0.02, 0.2]),
            trim: pick(rng, &[0.0, 0.0, 0.1]),
            mark: pick(rng, &[0.0, 0.0, 0.1]),
            lateness: us(pick(rng, &[5, 100, 20_000])),
            skew: us(pick(rng, &[0, 0, 3, 200])),
            has_dead_route: protocol == Protocol::Veroce && setup.settings.paths >= 8 && rng.u32(..6) == 0,
            blackouts: (0..rng.u32(..6).saturating_sub(3)).map(|_| blackout(rng)).collect(),
        };
        Self {
            overlaps: setup.settings.ordering == Ordering::Strict && rng.u32(..4) > 0,
            setup,
            faults,
            delay,
            batching: us(pick(rng, &[0, 0, 20])),
            zone,
            requests: if is_long { pick(rng, &[20, 400]) } else { 40 },
            eagerness: pick(rng, &[1, 8, 400]),
            receives_lag: rng.u32(..3) == 0,
            page_delays: [None; 2],
        }
    }

    pub fn pair(&self, rng: &mut Rng) -> Pair {
        let mut pair = self.setup.pair();
        (pair.link.faults, pair.link.delay, pair.link.rng) = (self.faults.clone(), self.delay, rng.fork());
        pair.batching = self.batching;
        [pair.a.host.paging.delay, pair.b.host.paging.delay] = self.page_delays;
        pair
    }
}
