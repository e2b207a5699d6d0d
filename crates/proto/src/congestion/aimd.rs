//! Additive increase, multiplicative decrease: the smallest useful algorithm, and the one to copy for a new one.

use super::{Ack, Algorithm, Definition, Limit, Loss};
use crate::units::parse_fraction;
use crate::{EcnEcho, Instant};

pub(super) static DEFINITION: Definition = Definition {
    name: "aimd",
    echo: EcnEcho::Becn,
    build: |parameters, environment| {
        let packet = f64::from(environment.mtu.bytes());
        let keep = parameters.get("keep", 0.5, parse_fraction)?;
        Ok(Box::new(Aimd { packet, keep, window: 10.0 * packet, until_next_cut: 0.0 }))
    },
};

#[derive(Debug)]
struct Aimd {
    packet: f64,
    /// The share of the window that is left after a cut.
    keep: f64,
    window: f64,
    /// The bytes still to be acknowledged from before the last cut. Signals about them are old news.
    until_next_cut: f64,
}

impl Aimd {
    fn cut(&mut self) {
        if self.until_next_cut <= 0.0 {
            self.until_next_cut = self.window;
            self.window = (self.window * self.keep).max(self.packet);
        }
    }
}

impl Algorithm for Aimd {
    fn limit(&self) -> Limit {
        Limit { window: self.window as u64, rate: None }
    }

    fn on_ack(&mut self, _now: Instant, ack: &Ack) {
        self.until_next_cut -= f64::from(ack.bytes);
        if ack.marked {
            self.cut();
        } else if 2.0 * ack.in_flight as f64 >= self.window {
            self.window += self.packet * f64::from(ack.bytes) / self.window;
        }
    }

    fn on_cnp(&mut self, _now: Instant) {
        self.cut();
    }

    fn on_loss(&mut self, _now: Instant, _loss: &Loss) {
        self.cut();
    }
}
