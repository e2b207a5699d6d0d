//! An even sample of a stream of points, of bounded size.

use crate::summary::Observation;

pub struct Point {
    pub nanos: i64,
    pub frame: u64,
    pub seen: Observation,
}

pub struct Sample {
    /// Each point, with the number of halvings that it survives.
    kept: Vec<(u32, Point)>,
    capacity: usize,
    offered: u64,
    halvings: u32,
}

impl Sample {
    pub fn new(capacity: usize) -> Self {
        Self { kept: Vec::new(), capacity, offered: 0, halvings: 0 }
    }

    pub fn offer(&mut self, point: Point) {
        // Steps of the golden ratio are even, and unlike every nth point they fall in step with no rotation of paths.
        self.offered += 1;
        let survives = self.offered.wrapping_mul(0x9E37_79B9_7F4A_7C15).leading_zeros();
        if survives < self.halvings {
            return;
        }
        self.kept.push((survives, point));
        if self.kept.len() > self.capacity {
            self.halvings += 1;
            self.kept.retain(|(survives, _)| *survives >= self.halvings);
        }
    }

    pub fn one_in(&self) -> u64 {
        1 << self.halvings
    }

    pub fn points(&self) -> impl Iterator<Item = &Point> {
        self.kept.iter().map(|(_, point)| point)
    }
}
