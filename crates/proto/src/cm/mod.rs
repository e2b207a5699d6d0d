//! Connection management: the InfiniBand CM's handshakes, for the ports of the RDMA IP service.
//!
//! ```text
//! active                              passive
//! connect    ─── REQ ──────────────►  Event::Requested
//! Event::Replied  ◄────────── REP ──  accept, once its QP is ready
//! establish  ─── RTU ──────────────►  Event::Established
//! disconnect ─── DREQ ─────────────►  Event::Disconnected
//! Event::Disconnected ◄───── DREP ──  disconnect
//! ```
//!
//! [`Cm`] is driven like a QP: give it messages and the time, then take what it wants to send and to
//! report. It never touches a QP; [`Terms`] says how its owner must set one up.

mod connection;
mod event;
mod negotiation;
mod retry;
mod table;

pub use event::{Event, Offer, Route, Transmit};
pub use negotiation::{Capabilities, Proposal, Terms};
pub use table::{BACKLOG, Cm, MAX_LINGERING};

/// Why a call was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CmError {
    /// The step does not follow from the connection's state.
    #[error("the connection is not at the step where that can be done\nhelp: the peer may have withdrawn")]
    State,
    /// The message has no room for the private data.
    #[error(
        "{len} bytes of private data do not fit: this message has room for {max}\nhelp: send the rest once connected"
    )]
    PrivateData {
        /// What was given.
        len: usize,
        /// What fits.
        max: usize,
    },
}
