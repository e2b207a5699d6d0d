//! The transport, tested in virtual time through its public interface.

mod cost;
mod crowds;
mod errors;
mod extended;
mod grid;
mod hostile;
mod lab;
mod model;
mod networks;
mod order;
mod outages;
mod pauses;
mod receiving;
mod recovery;
mod reliability;
mod rig;
mod rivals;
mod signals;
mod states;
mod trains;
mod twins;
mod unreliable;
