//! Throughput and queues over time, in a bounded number of samples however long the run.

use super::flows::GroupState;
use crate::time::Time;

const MAX_SAMPLES: usize = 256;

pub struct Series {
    start: Time,
    /// It doubles whenever the samples fill up.
    pub interval: Time,
    /// Each group's bytes placed so far, at the end of each interval.
    pub placed: Vec<Vec<u64>>,
    /// The longest queue of any switch port in each interval.
    pub queue: Vec<u32>,
}

impl Series {
    pub fn new(start: Time, groups: usize) -> Self {
        Self { start, interval: Time::from_micros(1), placed: vec![Vec::new(); groups], queue: Vec::new() }
    }

    /// When the interval being sampled ends.
    pub fn due(&self) -> Time {
        self.start + self.interval.times(self.queue.len() as u64 + 1)
    }

    pub fn record(&mut self, groups: &[GroupState], queue: u32) {
        self.placed.iter_mut().zip(groups).for_each(|(placed, group)| placed.push(group.placed));
        self.queue.push(queue);
        if self.queue.len() == MAX_SAMPLES {
            self.interval = self.interval.times(2);
            self.queue = self.queue.chunks(2).map(|pair| pair[0].max(pair[1])).collect();
            for placed in &mut self.placed {
                *placed = placed.chunks(2).map(|pair| pair[1]).collect();
            }
        }
    }
}
