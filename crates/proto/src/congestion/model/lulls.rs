//! The packets that were sent in *lulls*, while the queue was under half its usual length. None of them overflowed.
//!
//! One flow of many cannot shorten the queue for long enough to judge its loss, and the buffer's top is not known
//! well where hosts stall. But all flows drain together now and then, and those moments add up to a bound on the noise.

use super::loss::Tally;
use crate::Instant;
use crate::congestion::{Ack, Loss};

/// Older packets fade beyond so many, which show noise of the 1% that is tolerated anyway.
const MEMORY: f64 = 256.0;
/// It starts as if one in so many had been lost. Noise of a few percent is then believed at once, and more
/// needs lulls that show it, which is quick.
const PRIOR: f64 = 12.0;
/// A loss is found up to a round trip late, and a queue that wavers makes several lulls in that time.
const RECENT: usize = 16;

#[derive(Debug, Default)]
pub(super) struct Lulls {
    packets: Tally,
    /// When the first and the last packet of each recent lull were sent, the latest first.
    recent: [(Instant, Instant); RECENT],
    is_on: bool,
}

impl Lulls {
    /// Takes an acknowledgment with a round trip, which did or did not meet a short queue.
    #[inline]
    pub fn on_ack(&mut self, ack: &Ack, is_short: bool) {
        match (std::mem::replace(&mut self.is_on, is_short), is_short) {
            (false, true) => {
                self.recent.rotate_right(1);
                self.recent[0] = (ack.sent, ack.sent);
            }
            (true, true) => {
                self.recent[0].1 = self.recent[0].1.max(ack.sent);
                self.packets.total += f64::from(ack.packets);
                if self.packets.total > 2.0 * MEMORY {
                    self.packets = self.packets.times(0.5);
                }
            }
            (_, false) => {}
        }
    }

    pub fn on_loss(&mut self, loss: &Loss) {
        let is_in = |&(first, last): &(Instant, Instant)| (first..=last).contains(&loss.sent);
        if self.is_on && loss.sent >= self.recent[0].0 || self.recent.iter().any(is_in) {
            self.packets.add(Tally { lost: 1.0, total: 1.0 });
        }
    }

    pub fn share(&self) -> f64 {
        self.packets.share()
    }

    /// What is left of `claimed` noise. Half as much again as is likely refutes it, and their own loss is then all
    /// that is known.
    pub fn bear_out(&self, claimed: f64) -> f64 {
        let most = self.most_noise();
        if claimed > 1.5 * most { self.share() } else { claimed.min(most) }
    }

    /// The most noise that they leave likely: their share, with the prior's, and a standard error.
    pub fn most_noise(&self) -> f64 {
        let Tally { lost, total } = self.packets;
        (lost + 1.0 + lost.sqrt()) / (total + PRIOR)
    }
}
