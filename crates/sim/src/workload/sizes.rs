//! A distribution of flow sizes.

use fastrand::Rng;

use crate::error::{Error, Result};
use crate::limits;

/// Points of a cumulative distribution, joined by straight lines.
#[derive(Clone, Debug, Default)]
pub struct Sizes {
    /// Bytes, and the share of flows that are no longer.
    points: Vec<(f64, f64)>,
}

impl Sizes {
    pub fn fixed(bytes: u64) -> Self {
        Self { points: vec![(bytes as f64, 1.0)] }
    }

    pub fn push(&mut self, bytes: f64, share: f64) -> Result<()> {
        let (last_bytes, last_share) = self.points.last().copied().unwrap_or_default();
        if !(bytes >= last_bytes && share >= last_share) {
            return Err(Error::new("the sizes and their cumulative shares must both rise")
                .help("write `bytes percent` for each point, from the shortest flows to the longest"));
        }
        Error::limit(bytes as u64, limits::FLOW_BYTES, "bytes in one flow")?;
        self.points.push((bytes, share));
        Ok(())
    }

    /// Checks that the shares end at 100, or at 1.
    pub fn finish(mut self) -> Result<Self> {
        let last = self.points.last().map_or(0.0, |point| point.1);
        if [1.0, 100.0].iter().all(|whole| (last / whole - 1.0).abs() > 1e-6) {
            return Err(Error::new(format!("the cumulative share ends at {last}"))
                .help("it must end at 100, or at 1"));
        }
        self.points.iter_mut().for_each(|point| point.1 /= last);
        Ok(self)
    }

    pub fn mean(&self) -> f64 {
        let slices =
            self.points.windows(2).map(|pair| (pair[0].0 + pair[1].0) / 2.0 * (pair[1].1 - pair[0].1));
        (self.points[0].0 * self.points[0].1 + slices.sum::<f64>()).max(1.0)
    }

    pub fn draw(&self, rng: &mut Rng) -> u64 {
        let share = rng.f64();
        let above = self.points.partition_point(|point| point.1 <= share);
        let high = self.points[above];
        let low = above.checked_sub(1).map_or((high.0, 0.0), |below| self.points[below]);
        ((low.0 + (high.0 - low.0) * (share - low.1) / (high.1 - low.1)).round() as u64).max(1)
    }
}
