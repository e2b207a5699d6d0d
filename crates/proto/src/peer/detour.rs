//! What surveys say of how much longer a path is than the shortest: its *detour*.
//!
//! A detour that is not there hides as much of the queue. A queue that moves during a survey looks like one, and so
//! does a path whose packets have never met the queue empty. So each kind of evidence bounds the other.

use crate::time::Nanos;

/// So many surveys in a row outweigh a path's least round trip, which is out of date once its route has changed.
const LASTING: usize = 4;

/// What the last surveys found, the latest first.
#[derive(Clone, Copy, Debug)]
pub(super) struct Findings([Nanos; LASTING]);

impl Findings {
    pub fn first(found: Nanos) -> Self {
        Self([found; LASTING])
    }

    pub fn then(mut self, found: Nanos) -> Self {
        self.0.rotate_right(1);
        self.0[0] = found;
        self
    }

    /// The detour of a path that had `before`, and whose least round trip exceeds the shortest's by `most`.
    /// Less than `jitter` is none.
    pub fn detour(self, before: Nanos, most: Nanos, jitter: Nanos) -> Nanos {
        // A host's stall can only add, so the lesser of two is believed.
        let found = self.0[0].min(self.0[1]);
        if found.max(before) <= jitter {
            return Nanos(0);
        }
        // The quickest path may have had a queue of its own, which hid a part of the detour, or once all of it.
        let likely = (found * 2).max(before * 3 / 4).min(most);
        self.0.into_iter().fold(found, Nanos::min).max(likely)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The detour after each of these surveys, in microseconds.
    fn detours(surveys: &[u64], most: u64) -> Vec<u64> {
        let (us, mut findings, mut detour) = (|micros| Nanos(micros * 1000), None::<Findings>, Nanos(0));
        let step = |found: &u64| {
            let latest = findings.map_or(Findings::first(us(*found)), |it| it.then(us(*found)));
            (findings, detour) = (Some(latest), latest.detour(detour, us(most), us(200)));
            detour.0 / 1000
        };
        surveys.iter().map(step).collect()
    }

    #[test]
    fn a_ripple_in_a_queue_that_was_never_seen_empty_is_not_all_of_that_queue() {
        assert_eq!(detours(&[300, 0, 0, 0, 0, 0], 3000), [600, 450, 337, 253, 189, 0]);
    }

    #[test]
    fn a_path_that_was_once_as_quick_as_any_must_be_found_longer_four_times() {
        assert_eq!(detours(&[0, 3000, 3000, 3000, 3000], 0), [0, 0, 0, 0, 3000]);
    }

    #[test]
    fn a_queue_on_the_quickest_path_does_not_hide_a_detour() {
        assert_eq!(detours(&[4000, 2500, 4000], 4000), [4000; 3]);
    }
}
