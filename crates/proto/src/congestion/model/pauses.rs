//! Steps in which the path was not what set the rate: the program paused, or the flight waited for a timer.
//!
//! Such a step shows that the path carries so much, and not that it carries no more. So as with BBR's
//! application-limited samples, it can only raise what is known. A drain or a cut that began from its own figures would
//! leave the program's next transfer crawling.

use super::step::Outcome;
use super::{Model, drain};

impl Model {
    /// The `outcome` of the present step, with no less flight or rate than the last if it had a pause.
    pub(super) fn allowing_for_pauses(&self, outcome: Outcome) -> Outcome {
        let is_app_limited = self.step.unheld > (1.0 - drain::GAIN) * self.step.busy;
        let allowed = (self.window / outcome.mean_rtt).min(self.rate());
        let has_waited =
            outcome.sending_rate < allowed / 2.0 && self.path.delay(&outcome) < self.path.resolution;
        if !is_app_limited && !has_waited {
            return outcome;
        }
        let ceiling = self.ceiling.map_or(f64::MAX, |ceiling| ceiling.rate);
        Outcome {
            flight: outcome.flight.max(self.last.flight).min(self.window),
            delivery_rate: outcome.delivery_rate.max(self.last.delivery_rate),
            sending_rate: outcome.sending_rate.max(self.last.sending_rate).min(ceiling),
            ..outcome
        }
    }
}
