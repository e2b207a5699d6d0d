//! Connection management: finds a peer by address and port, and agrees with it on how two QPs connect.
//!
//! Most programs need only [`Device::listen`](crate::Device::listen) and
//! [`Device::connect`](crate::Device::connect), which block. They stand on [`Port`] and [`Handshake`], which
//! never block and report through callbacks, for event loops and for librdmacm.

mod agent;
mod backlog;
mod blocking;
mod error;
mod handles;

pub(crate) use agent::Agent;
#[doc(hidden)]
pub use backlog::Backlog;
pub use blocking::{Connection, Incoming, Listener};
pub use error::ConnectError;
pub use handles::{Handshake, Port, Request, is_served, source_for};
pub use veroce_proto::cm::{Event, Offer, Proposal, Route, Terms};
pub use veroce_wire::cm::{PortSpace, RejectReason, SidrStatus};
