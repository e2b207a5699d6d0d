//! The part of its usual queue that a flow keeps, where the queues of all flows together would overflow the buffer.
//!
//! It falls with each loss that noise does not explain, and rises with time. Faster flows meet more losses, so all come
//! to the same rate, as with TCP's additive increase and multiplicative decrease (Chiu and Jain, 1989).
//!
//! Noise of a percent takes seconds to show in lulls, and a flow that alone gave way to it would starve. But noise takes
//! probes too, there and back, whereas a full buffer has room for them. So their loss is what it allows for. Bit errors
//! spare probes, and all flows then give way alike, until the queue is short.

use super::STEP_PACKETS;
use super::loss::{TOLERANCE, Tally};

/// What a loss takes away. It is also about the variance of the flows' rates, relative to their mean.
const DECREASE: f64 = 0.125;
/// What a second adds. A flow with half of its queue then settles at eight losses a second.
const INCREASE: f64 = 0.5;
/// A flow's rate goes with the square of what it keeps, so this makes room for 64 times the flows.
const LEAST: f64 = 0.125;
/// The seconds for which losses are remembered: some 500 probes, of which noise of 1% takes ten.
const MEMORY: f64 = 2.0;

#[derive(Debug)]
pub(super) struct Restraint {
    pub kept: f64,
    /// Recent probes.
    probes: Tally,
    /// All probes as of the last step, unless a buffer has overflowed since.
    all_probes: Option<Tally>,
}

impl Default for Restraint {
    fn default() -> Self {
        Self { kept: 1.0, probes: Tally::default(), all_probes: None }
    }
}

impl Restraint {
    /// It has joined a crowd, whose other flows have given way already.
    pub fn on_crowd(&mut self) {
        self.keep(self.kept.min(0.5));
    }

    /// A drain has shown that losing the share `lost` was overflow. That counts as a step with at least two losses.
    pub fn on_overflow(&mut self, lost: f64) {
        self.keep(self.kept * (-DECREASE * (lost * STEP_PACKETS).max(2.0)).exp());
    }

    /// After a heavy overflow, which takes some probes too. Those are no sign of noise.
    fn keep(&mut self, kept: f64) {
        (self.kept, self.probes, self.all_probes) = (kept.max(LEAST), Tally::default(), None);
    }

    /// Takes a step of `span` seconds. Only behind a queue is loss an overflow.
    pub fn step(&mut self, span: f64, packets: Tally, all_probes: Tally, was_queued: bool) {
        let before = self.all_probes.replace(all_probes).unwrap_or(all_probes);
        self.probes = self.probes.times((-span / MEMORY).exp());
        self.probes
            .add(Tally { lost: all_probes.lost - before.lost, total: all_probes.total - before.total });
        // An answer may come after its probe has been counted as lost.
        let noise = self.probes.share().max(0.0);
        // A fast flow's step counts as a slow one's, or a slight error in the noise would outweigh the increase.
        let excess = (packets.share() - noise) * packets.total.min(STEP_PACKETS);
        let excess = if was_queued { excess } else { excess.min(0.0) };
        // The more noise there is, the less a loss says.
        let decrease = DECREASE * TOLERANCE / noise.max(TOLERANCE);
        self.kept = (self.kept * (-decrease * excess).exp() + INCREASE * span).clamp(LEAST, 1.0);
    }
}
