//! One flow on one link, as in the benchmark's grid: at random cells, and with its start included.
//!
//! `CELLS=64..2000 cargo test -p veroce-proto --test transport grid` tries others.

use std::time::Duration;

use fastrand::Rng;
use veroce_proto::{Operation, Remote};

use crate::lab::{Lab, Workload};
use crate::networks::log_uniform;
use crate::rig::ms;

const MIB: u32 = 1 << 20;

#[derive(Debug)]
pub struct Cell {
    seed: u64,
    pub megabits: u32,
    pub round_trip: Duration,
    /// In bandwidth-delay products.
    buffer: f64,
    pub loss: f64,
    has_bit_errors: bool,
    pub reads: bool,
}

impl Cell {
    pub fn draw(seed: u64) -> Self {
        let rng = &mut Rng::with_seed(seed);
        let millis = if rng.u8(..7) == 0 { 0.0 } else { log_uniform(rng, 0.5..=100.0) };
        Self {
            seed,
            // Long runs must be slow, to be quick to simulate.
            megabits: if millis > 30.0 { 100 } else { log_uniform(rng, 100.0..=400.0) as u32 },
            round_trip: Duration::from_secs_f64(millis / 1e3),
            buffer: log_uniform(rng, 0.15..=4.0).max(0.25),
            loss: [0.0, 0.001, 0.02, 0.05, 0.1, 0.2, 0.3, 0.3][seed as usize % 8],
            has_bit_errors: rng.u8(..4) == 0,
            reads: rng.bool(),
        }
    }

    fn bandwidth_delay(&self) -> f64 {
        f64::from(self.megabits) * 125e3 * self.round_trip.as_secs_f64()
    }

    pub fn lab(&self) -> Lab {
        let mut lab = Lab::routed(1, self.megabits, self.seed);
        (lab.network.loss, lab.network.has_bit_errors) = (self.loss, self.has_bit_errors);
        lab.network.routes[0].set_round_trip(self.round_trip);
        lab.network.routes[0].set_queue(((self.buffer * self.bandwidth_delay()) as u32).max(64 << 10));
        lab
    }

    pub fn operation(&self) -> Operation {
        if self.reads { Operation::Read(Remote::default()) } else { Operation::Write(Remote::default()) }
    }

    /// Its goodput as a share of link x (1 - loss).
    fn share(&self) -> f64 {
        let depth = ((8.0 * self.bandwidth_delay() / f64::from(MIB)).ceil() as usize).max(8);
        let mut lab = self.lab().start(Workload::Stream { operation: self.operation(), len: MIB, depth });
        lab.measure(ms(4000) + self.round_trip * 100).goodput() / f64::from(self.megabits) / (1.0 - self.loss)
    }
}

fn check(cells: impl Iterator<Item = Cell>) {
    let shares = cells.map(|cell| (cell.share(), cell));
    let misses: Vec<_> = shares
        .filter(|(share, _)| *share < 0.85)
        .map(|(share, cell)| format!("{share:.2}: {cell:?}"))
        .collect();
    assert!(misses.is_empty(), "{} missed:\n{}", misses.len(), misses.join("\n"));
}

/// The same cell of 100 Mbit/s with 30% loss, for each seed.
fn lossy(seeds: impl Iterator<Item = u64>, millis: u64, reads: bool) -> impl Iterator<Item = Cell> {
    let round_trip = ms(millis);
    seeds.map(move |seed| Cell {
        seed,
        megabits: 100,
        round_trip,
        buffer: 0.25,
        loss: 0.3,
        has_bit_errors: false,
        reads,
    })
}

#[test]
fn a_flow_uses_what_a_random_cell_allows() {
    let cells = std::env::var("CELLS").unwrap_or_else(|_| "0..64".into());
    let (first, end) = cells.split_once("..").expect("CELLS is a range, such as 0..100");
    check((first.parse().unwrap()..end.parse().unwrap()).map(Cell::draw));
}

/// Startup's overflow is found late, and a few packets lose over half by chance.
#[test]
fn heavy_noise_behind_a_shallow_buffer_is_not_taken_for_a_flood() {
    check(lossy(0..24, 5, false).map(|cell| Cell { megabits: 170, ..cell }));
}

/// Such a path looks like a crowd's full buffer, but for the probes that it loses.
#[test]
fn noise_behind_a_shallow_buffer_draws_no_deep_drains() {
    let cells = lossy(0..4, 1, false).map(|cell| Cell { megabits: 1000, loss: 0.02, ..cell });
    let mean = cells.map(|cell| cell.share()).sum::<f64>() / 4.0;
    assert!(mean > 0.95, "{mean}");
}

/// They spare probes, as a crowd's overflow does. In this cell the round trip wavers too, and most of a second is lost.
#[test]
fn bit_errors_are_not_long_taken_for_a_crowd() {
    let share = Cell::draw(287).share();
    assert!(share > 0.7, "{share}");
}

/// A request whose acknowledgment is lost is answered only when its turn comes, which says nothing of the round trip.
#[test]
fn a_lost_read_request_is_soon_sent_again() {
    check(lossy(398..406, 0, true).chain(lossy(0..4, 100, true)));
}

/// Startup finds its losses late and in lumps, and a Read request may take a path that has never been timed.
#[test]
fn heavy_noise_neither_ends_startup_nor_stalls_a_long_path() {
    for (seed, cell) in lossy(0..40, 100, false).enumerate() {
        let cell = Cell { megabits: 300, reads: seed % 2 == 1, buffer: [0.25, 1.0, 4.0][seed % 3], ..cell };
        let mut lab = cell.lab().start(Workload::Stream { operation: cell.operation(), len: MIB, depth: 29 });
        let share = lab.measure(cell.round_trip * 40).goodput() / 300.0 / (1.0 - cell.loss);
        // Six round trips go to doubling, and what is being repaired at the end does not count yet.
        assert!(share > 1.0 - 14.0 / 40.0, "{share:.2}: {cell:?}");
    }
}

#[test]
fn a_link_that_slows_is_not_taken_for_a_rival() {
    let resent = |seed| {
        let cell = Cell { round_trip: ms(1 + seed % 10), loss: 0.0, ..Cell::draw(seed) };
        let mut lab = cell.lab().start(Workload::Stream { operation: cell.operation(), len: MIB, depth: 8 });
        // Drains fall on whole multiples of 192 ms, and one that has just begun knows only the old rate.
        lab.run_for(ms(760 + seed));
        lab.network.routes[0].set_rate(f64::from(cell.megabits) / 10.0);
        lab.run_for(ms(400));
        lab.measure(ms(1000)).retransmitted_share()
    };
    let most = (0..24).map(resent).fold(0.0, f64::max);
    assert!(most < 0.15, "{most}");
}
