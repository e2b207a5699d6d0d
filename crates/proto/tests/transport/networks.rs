//! Random networks. A seed draws one, and the flows on it must use what it allows, share it, and resend little.
//!
//! `SEEDS=100..400 cargo test -p veroce-proto --test transport networks` tries others.

use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use fastrand::Rng;

use crate::lab::{Bucket, Lab, Measurement, Workload};
use crate::rig::{ms, us};

/// The packets that a run is to last for at most, which keeps fast networks quick to simulate.
const PACKETS: f64 = 40_000.0;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Trouble {
    None,
    /// Noise comes in bursts of this mean length.
    Bursts(f64),
    /// A policer with a bucket of so many bytes is the bottleneck.
    Policer(f64),
    /// The round trip changes by this factor before the measurement.
    RouteChange(f64),
    /// One host, or both, is off the CPU for this long in each period.
    Stalls {
        hosts: [bool; 2],
        stall: Duration,
        period: Duration,
    },
    Cubic,
    /// So many more processes join, this far apart.
    Rivals(usize, Duration),
    /// There are so many links, which differ in rate and in delay by up to these factors.
    Paths(usize, f64, f64),
}

#[derive(Debug)]
struct Case {
    seed: u64,
    megabits: f64,
    round_trip: Duration,
    /// In bandwidth-delay products.
    buffer: f64,
    loss: f64,
    /// The shaper lets a burst through after a lull, as Linux's does.
    has_bucket: bool,
    qps: usize,
    reads: bool,
    trouble: Trouble,
}

pub fn log_uniform(rng: &mut Rng, range: RangeInclusive<f64>) -> f64 {
    range.start() * (range.end() / range.start()).powf(rng.f64())
}

impl Case {
    fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let trouble = match seed % 8 {
            0 => Trouble::None,
            1 => Trouble::Bursts(log_uniform(rng, 2.0..=8.0)),
            2 => Trouble::Policer(log_uniform(rng, 64e3..=2e6)),
            3 => Trouble::RouteChange(log_uniform(rng, 0.25..=4.0)),
            4 => {
                let stall = us(rng.u64(200..4000));
                let hosts = [[true, false], [false, true], [true, true]][rng.usize(..3)];
                Trouble::Stalls { hosts, stall, period: stall * rng.u32(5..20) }
            }
            5 => Trouble::Cubic,
            6 => Trouble::Rivals(rng.usize(1..8), ms(rng.u64(..100))),
            _ => Trouble::Paths(rng.usize(2..=4), log_uniform(rng, 1.0..=5.0), log_uniform(rng, 1.0..=5.0)),
        };
        let most_loss = match trouble {
            Trouble::None => 0.3,
            Trouble::Cubic => 0.0,
            _ => 0.05,
        };
        Self {
            seed,
            megabits: log_uniform(rng, 50.0..=500.0),
            round_trip: if rng.u8(..4) == 0 { us(0) } else { us(log_uniform(rng, 200.0..=60_000.0) as u64) },
            buffer: log_uniform(rng, 0.25..=4.0),
            loss: most_loss * rng.f64().powi(2) * f64::from(rng.u8(..3).min(1)),
            has_bucket: rng.bool(),
            qps: [1, 1, 4, 64][rng.usize(..4)],
            reads: rng.bool(),
            trouble,
        }
    }

    /// The network, and the Mbit/s that its links add up to.
    fn lab(&self) -> (Lab, f64) {
        let (links, slowest, longest) = match self.trouble {
            Trouble::Paths(links, slowest, longest) => (links, slowest, longest),
            _ => (1, 1.0, 1.0),
        };
        let (mut lab, mut total) = (Lab::routed(links, 1, self.seed), 0.0);
        let mut rng = lab.network.rng.fork();
        for route in &mut lab.network.routes {
            let megabits = self.megabits / log_uniform(&mut rng, 1.0..=slowest);
            let round_trip = self.round_trip.mul_f64(log_uniform(&mut rng, 1.0..=longest));
            route.set_rate(megabits);
            route.set_round_trip(round_trip);
            route.set_queue((self.buffer * megabits * 125e3 * round_trip.as_secs_f64()).max(192e3) as u32);
            if !self.has_bucket {
                route.set_burst(4200.0);
            }
            total += megabits;
        }
        lab.network.loss = self.loss;
        match self.trouble {
            Trouble::Bursts(length) => lab.network.loss_burst = length,
            Trouble::Policer(depth) => {
                lab.network.droppers = Some([(); 2].map(|()| Bucket::new(self.megabits, depth)));
                lab.network.routes[0].set_rate(10.0 * self.megabits);
            }
            _ => {}
        }
        (lab, total)
    }

    /// What each process gets once all have started, as shares of what the network allows.
    fn run(&self) -> (Vec<f64>, Measurement) {
        let (lab, megabits) = self.lab();
        let workload = if self.reads { Workload::READS } else { Workload::WRITES };
        let mut lab = lab.start_process(&vec![workload; self.qps]);
        let mut round_trip = self.round_trip;
        match self.trouble {
            Trouble::RouteChange(factor) => {
                lab.run_for(ms(300) + round_trip * 20);
                round_trip = round_trip.mul_f64(factor);
                lab.network.routes[0].set_round_trip(round_trip);
            }
            Trouble::Stalls { hosts, stall, period } => {
                let stalled = lab.processes.iter_mut().zip(hosts).filter(|(_, stalls)| *stalls);
                stalled.for_each(|(process, _)| process.stall = Some((stall, period)));
            }
            // The flow's data must go the same way as TCP's.
            Trouble::Cubic => lab = self.lab().0.start_process(&vec![Workload::WRITES; self.qps]).start_tcp(),
            Trouble::Rivals(count, gap) => {
                for _ in 0..count {
                    lab.run_for(gap);
                    lab = lab.start(workload);
                }
            }
            _ => {}
        }
        lab.run_for(ms(600) + round_trip * 30);
        let span = Duration::from_secs_f64(PACKETS * 4096.0 * 8e-6 / megabits).max(round_trip * 50);
        let measured = lab.measure(span);
        let (ours, others) = measured.goodputs.split_at(self.qps);
        let each = [ours.iter().sum()].into_iter().chain(others.iter().copied());
        let each = each.chain((self.trouble == Trouble::Cubic).then_some(measured.tcp_goodput));
        (each.map(|goodput| goodput / megabits / (1.0 - self.loss)).collect(), measured)
    }

    fn check(&self) -> Result<(), String> {
        // The test's output shows this if a QP fails.
        println!("{self:?}");
        let (shares, measured) = self.run();
        let (total, least) = (shares.iter().sum::<f64>(), shares.iter().copied().fold(1.0, f64::min));
        let ours = &measured.goodputs[..self.qps];
        let evenness =
            ours.iter().copied().fold(f64::MAX, f64::min) * ours.len() as f64 / ours.iter().sum::<f64>();
        let needless = measured.retransmitted_share() - self.loss;
        let most_needless =
            if matches!(self.trouble, Trouble::Policer(_) | Trouble::Cubic) { 0.1 } else { 0.05 };
        let least_total = match self.trouble {
            // A burst may take all that is in flight, and then only a timer finds the loss.
            Trouble::Bursts(_) => 0.65,
            // Its rate is found by trial, and on a long path each trial takes long.
            Trouble::Policer(_) => 0.75,
            _ => 0.8,
        };
        let is_good = total >= least_total
            && least * shares.len() as f64 >= 0.4
            && evenness >= 0.7
            && needless <= most_needless;
        match is_good {
            true => Ok(()),
            false => Err(format!(
                "{self:.3?}\n  shares {shares:.2?}, evenness {evenness:.2}, needless {needless:.3}"
            )),
        }
    }
}

fn check(seeds: Range<u64>) {
    let failures: Vec<_> = seeds.filter_map(|seed| Case::draw(seed).check().err()).collect();
    assert!(failures.is_empty(), "{} failed:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn flows_use_and_share_what_a_random_network_allows() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..96".into());
    let (first, end) = seeds.split_once("..").expect("SEEDS is a range, such as 0..100");
    check(first.parse().unwrap()..end.parse().unwrap());
}

/// With 64 QPs behind a policer, each has few tries, and they fall when the bucket is empty.
#[test]
fn a_qp_among_many_outlasts_a_run_of_lost_probes() {
    for seed in [90, 450] {
        let (shares, _) = Case::draw(seed).run();
        assert!(shares[0] > 0.75, "{seed}: {shares:?}");
    }
}

/// Its requester's window shrinks to a few requests, and one QP's lost request once waited seconds for its turn.
#[test]
fn qps_take_turns_with_their_read_requests() {
    check(393..394);
}
