//! Programs that pause between transfers, as most do. What they send meanwhile says nothing of what the path holds.

use std::time::Duration;

use fastrand::Rng;
use veroce_proto::QpId;

use crate::grid::Cell;
use crate::lab::{Lab, Workload};
use crate::networks::log_uniform;
use crate::rig::ms;

/// Posts the first QP's request again, and returns how long it takes.
fn transfer(lab: &mut Lab) -> Duration {
    let (start, done) = (lab.now, lab.processes[0].intervals(0).len());
    lab.processes[0].start(QpId::default());
    lab.processes[0].wakes_at = start;
    while lab.processes[0].intervals(0).len() == done {
        lab.run_for(ms(1));
    }
    lab.now - start
}

#[test]
fn pings_between_transfers_do_not_shrink_the_window() {
    let mut cell = Cell::draw(0);
    (cell.megabits, cell.round_trip, cell.loss, cell.reads) = (200, ms(40), 0.0, false);
    let once = Workload::Once { operation: cell.operation(), len: 4 << 20 };
    let mut lab = cell.lab().start_process(&[once, Workload::Ping]);
    let rng = &mut Rng::with_seed(0);
    for _ in 0..60 {
        lab.run_for(ms(rng.u64(500..1500)));
        // The link takes 170 ms for it, and the last acknowledgment a round trip. Each loss may add another.
        let taken = transfer(&mut lab);
        assert!(taken < ms(340), "{taken:?}");
    }
}

/// The last packets of a transfer have only each other and the timer to show their loss, and the QP has eight tries.
#[test]
fn transfers_end_soon_on_a_long_path_with_heavy_loss() {
    let mut taken = Duration::ZERO;
    for seed in 0..12 {
        let mut cell = Cell::draw(seed);
        (cell.megabits, cell.round_trip, cell.loss) = (1000, ms(50), 0.3);
        let mut lab = cell.lab().start(Workload::Once { operation: cell.operation(), len: 8 << 20 });
        lab.run_for(ms(4000));
        taken += (0..10).map(|_| transfer(&mut lab)).sum::<Duration>();
    }
    assert!(taken / 120 < ms(50) * 9, "{:?}", taken / 120);
}

#[test]
fn no_transfer_crawls_on_a_random_link() {
    for seed in 0..200 {
        let (mut cell, rng) = (Cell::draw(seed), &mut Rng::with_seed(!seed));
        cell.loss = cell.loss.min(0.05);
        let (operation, len) = (cell.operation(), log_uniform(rng, 1e5..=4e6) as u32);
        let small = |len, depth| Workload::Stream { operation, len, depth };
        // On a short path the others would be most of the load.
        let kinds = if cell.round_trip < ms(1) { 1 } else { 4 };
        let other = [Workload::Serve, Workload::Ping, small(4096, 1), small(64, 8)][rng.usize(..kinds)];
        let mut lab = cell.lab().start_process(&[Workload::Once { operation, len }, other]);
        lab.run_for(ms(500) + cell.round_trip * 20);
        (0..2).for_each(|_| _ = transfer(&mut lab));
        let on_the_link = Duration::from_secs_f64(f64::from(len) * 8e-6 / f64::from(cell.megabits));
        let fair = on_the_link + cell.round_trip * if cell.loss > 0.01 { 3 } else { 1 } + ms(2);
        let longest_pause = log_uniform(rng, 1.0..=1000.0) as u64;
        let mut taken = [(); 20].map(|()| {
            lab.run_for(ms(rng.u64(..=longest_pause)));
            transfer(&mut lab)
        });
        taken.sort();
        assert!(
            taken[10] < fair * 2 && taken[19] < fair * 6,
            "{cell:?}, {len} bytes: {taken:?} for {fair:?}"
        );
    }
}
