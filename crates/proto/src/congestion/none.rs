//! No congestion control: only the receive window, or a fixed one, limits what is in flight.

use super::{Algorithm, Definition, Limit};
use crate::EcnEcho;
use crate::units::{Rate, parse_size};

pub(super) static DEFINITION: Definition = Definition {
    name: "none",
    echo: EcnEcho::Becn,
    build: |parameters, environment| {
        let capacity = environment.platform.receive_capacity.unwrap_or(u64::MAX);
        let contexts = u64::from(environment.contexts);
        let window = parameters.get("window", capacity, parse_size)? / contexts;
        let rate = parameters.rate("rate", Rate::default())?.bps() / contexts;
        Ok(Box::new(Fixed(Limit { window, rate: (rate > 0).then_some(Rate::from_bps(rate)) })))
    },
};

#[derive(Debug)]
struct Fixed(Limit);

impl Algorithm for Fixed {
    fn limit(&self) -> Limit {
        self.0
    }
}
