//! Flexible congestion control: signals, paths, and the algorithms that `--cc` chooses among.
//!
//! To add an algorithm, copy `aimd.rs`, implement [`Algorithm`], and list its [`Definition`] below. It then
//! runs on sockets and in the simulator alike. One that lives outside this crate goes into the settings
//! through [`Choice::new`].

mod aimd;
mod algorithm;
mod backstop;
mod control;
mod dcqcn;
mod echo;
mod fabric;
mod none;
mod pace;
mod paths;
mod reroute;
mod rtt;
mod status;
mod window;

pub use algorithm::{
    Ack, Algorithm, Build, Choice, Definition, Environment, Limit, Loss, LossCause, Parameters,
};
pub(crate) use control::{Burst, Congestion, Load, burst_packets, cost};
pub(crate) use echo::Echo;
pub(crate) use pace::Pace;
pub(crate) use paths::PathId;
pub use paths::PathState;
pub use status::{CongestionStatus, PathStatus};

/// The first is the default.
static ALGORITHMS: &[&Definition] =
    &[&window::DEFINITION, &dcqcn::DEFINITION, &aimd::DEFINITION, &fabric::DEFINITION, &none::DEFINITION];

/// The manual's example is compiled and run with the other documentation tests.
#[cfg(doctest)]
#[doc = include_str!("../../../../docs/congestion.md")]
struct Manual;
