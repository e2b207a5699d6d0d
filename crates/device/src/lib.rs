//! A software RDMA device with a safe verbs API, over ordinary Ethernet.

pub mod settings;

#[allow(dead_code, unused_imports)]
mod net;

pub use net::{Interface, NetCounters, NetError};
