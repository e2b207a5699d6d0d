//! A policer's rate. Its bucket lets any rate through for a while, so no one step shows that.
//!
//! The bucket is empty whenever it drops packets. So what has arrived between two such moments is what the policer
//! has allowed in that time, as in BBR's long-term sampling.

use super::Ack;
use super::step::seconds;
use crate::Instant;

/// Rates are in bytes a second.
#[derive(Debug, Default)]
pub(super) struct Policer {
    /// When the present sample began, and the bytes that have arrived since.
    began: Option<Instant>,
    bytes: f64,
    last_ack: Instant,
    rate: Option<f64>,
}

impl Policer {
    /// With nothing in flight for over `pause` seconds, a bucket overflows, and what arrives is less than it allowed.
    #[inline]
    pub fn on_ack(&mut self, now: Instant, ack: &Ack, pause: f64) {
        if seconds(ack.sent, self.last_ack) > pause {
            *self = Self::default();
        }
        (self.last_ack, self.bytes) = (now, self.bytes + f64::from(ack.bytes));
    }

    /// Loss has risen. With a queue, it was no policer's. A sample lasts for at least `least` seconds.
    pub fn on_alarm(&mut self, now: Instant, had_no_queue: bool, least: f64) {
        if !had_no_queue {
            *self = Self::default();
            return;
        }
        let span = self.began.map(|began| seconds(now, began));
        if span.is_none_or(|span| span >= least) {
            (self.began, self.bytes, self.rate) = (Some(now), 0.0, span.map(|span| self.bytes / span));
        }
    }

    /// The rate that the last sample has shown.
    pub fn rate(&self) -> Option<f64> {
        self.rate
    }
}
