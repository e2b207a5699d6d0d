//! The RoCE and veRoCE transport, with no clock, socket or thread.
//!
//! An [`Endpoint`] is given requests, packets and the time, and gives back packets, completions and its next deadline.
//! It reaches memory and the wire through [`Host`], so the same code runs on sockets and in the simulator.
//!
//! Only [`congestion`], and the types that `veroce-device` re-exports, are stable API. The rest serves veroce's own crates.

#![forbid(unsafe_code)]

mod attributes;
pub mod cm;
pub mod congestion;
mod counters;
mod endpoint;
mod failure;
mod host;
mod peer;
mod qp;
mod settings;
mod time;
mod train;
pub mod units;
mod work;

pub use attributes::{
    AttributeSet, MAX_READS, MAX_SGES, ModifyError, Mtu, Peering, QpAttributes, QpSpec, QpState, Route,
};
pub use counters::Counters;
pub use endpoint::{Defer, Driver, Endpoint, QpId};
pub use failure::{Failure, Fault, Violation};
pub use host::{Atomic, Event, Flushed, Host, Incoming, Memory, Outgoing, Payload, Place, Pool};
pub use qp::Qp;
pub use settings::{
    Datapath, EcnEcho, Impairment, Key, Ordering, PathMode, Platform, SettingError, Settings, SharedMemory,
    nearest, testing,
};
pub use time::Instant;
pub use train::{IncomingTrain, Train};
pub use work::{
    Access, Bind, Completed, Completion, Data, DatagramSource, Destination, MAX_MESSAGE, Operation,
    PostError, ReceiveRequest, Remote, SendRequest, Sge, Status,
};
