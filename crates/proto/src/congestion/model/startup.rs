//! Startup: the window doubles each round trip until the path is seen to be full.

use super::loss::{LEAST_ALARM, Tally};
use super::step::Step;

/// It looks at the path this often in a round trip, so that it overshoots by little more than it must.
pub(super) const LOOKS_PER_ROUND: f64 = 4.0;
/// BBR's test for a full pipe: delivery has not grown by a quarter while the window has doubled three times.
const PLATEAU_GAIN: f64 = 1.25;
const PLATEAU_GROWTH: f64 = 8.0;
/// Doubling past a full buffer soon loses half of what is sent. A quarter of that is a rise in loss.
const LOSS_RISE: f64 = 0.125;
/// Two steps' packets, with the noise that the protocol is meant to bear.
const PRIOR: Tally = Tally { lost: 10.0, total: 32.0 };

/// Sizes are in bytes, and rates in bytes a second.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Startup {
    /// What the window may grow to in this step, which on a short path is many round trips.
    pub most: f64,
    pub best_rate: f64,
    pub has_surveyed: bool,
    /// That rate and the window, when the rate last grew by enough.
    plateau: (f64, f64),
    /// The packets before loss began to rise, and the losses since beyond what those explain.
    pub early: Tally,
    excess: f64,
    /// The packets that arrived in the last step.
    arrived: f64,
}

impl Startup {
    pub fn new(window: f64) -> Self {
        Self { most: 2.0 * window, ..Self::default() }
    }

    /// The window once `bytes` have left the network. Those that noise took count too, or it would slow the start.
    #[inline]
    pub fn grown(&self, window: f64, bytes: u32) -> f64 {
        (window + f64::from(bytes)).min(self.most.max(window))
    }

    /// Whether a step has lost more than any noise would. Until it ends, what it loses is then not replaced.
    #[inline]
    pub fn is_flooding(packets: Tally) -> bool {
        Tally { lost: packets.lost - LEAST_ALARM, ..packets }.is_flood()
    }

    /// The early packets, and those of the last step if it was not among them.
    pub fn packets(&self, last: &Step) -> Tally {
        let mut packets = self.early;
        if self.excess > 0.0 {
            packets.add(last.packets);
        }
        packets
    }

    /// Takes a step that `window` has ended, and says whether the path is full by any sign but its delay.
    pub fn is_full(&mut self, step: &Step, delivery_rate: f64, window: f64) -> bool {
        self.most = 2.0 * window;
        self.best_rate = self.best_rate.max(delivery_rate);
        if self.best_rate >= PLATEAU_GAIN * self.plateau.0 {
            self.plateau = (self.best_rate, window);
        }
        // The noise is not yet known, but it does not rise. A small sample is not trusted, and nor is the first,
        // whose losses are found last. So it is given two standard errors.
        let early = self.early;
        let usual = (early.lost + 2.0 * early.lost.sqrt() + PRIOR.lost) / (early.total + PRIOR.total);
        // Losses are found late. In the gap between two flights, they are those of the step before.
        let Tally { lost, total } = step.packets;
        let total = total.max(lost + std::mem::replace(&mut self.arrived, total - lost));
        self.excess = (self.excess + lost - (usual + LOSS_RISE) * total).max(0.0);
        if self.excess == 0.0 {
            self.early.add(step.packets);
        }
        self.excess > super::loss::alarm_level(usual, LOSS_RISE)
            || step.loss_weight() > 2.0
            || step.marked > 0.0
            || Self::is_flooding(Tally { lost, total })
            || window >= PLATEAU_GROWTH * self.plateau.1
    }
}
