//! What the CM reports and sends.

use std::net::{IpAddr, SocketAddr};

use veroce_wire::cm::{Mad, PortSpace, RejectReason, SidrStatus};
use veroce_wire::{Protocol, Qpn};

/// The two ends of a connection. Both are of one address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    /// The space that the ports are in.
    pub space: PortSpace,
    /// This end.
    pub local: SocketAddr,
    /// The other end.
    pub remote: SocketAddr,
}

/// What one side says of its QP in a request or a reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// Its number.
    pub qpn: Qpn,
    /// Its Q_Key, if it is a UD QP.
    pub qkey: u32,
    /// The Reads and atomics that it can answer at once.
    pub responder_resources: u8,
    /// The Reads and atomics that it wants in flight.
    pub initiator_depth: u8,
    /// The `retry_cnt` of both QPs. Only a request has it.
    pub retry_count: u8,
    /// The `rnr_retry` of the *other* QP.
    pub rnr_retry_count: u8,
    /// Whether its ACKs carry credits.
    pub flow_control: bool,
    /// Whether it has a shared receive queue.
    pub srq: bool,
    /// Bytes for the other program. They arrive padded with zeros to the room that the message has.
    pub private_data: Vec<u8>,
}

impl Offer {
    /// Asks for as many Reads at once, and as many retries, as both ends allow.
    pub fn most() -> Self {
        Self {
            responder_resources: u8::MAX,
            initiator_depth: u8::MAX,
            retry_count: 7,
            rnr_retry_count: 7,
            ..Self::default()
        }
    }
}

/// Something that happened to a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A peer asks to connect, or for a UD QP's number. Accept, reject or release it.
    Requested {
        /// The address given to [`Cm::listen`](super::Cm::listen).
        listener: SocketAddr,
        /// Who asks whom.
        route: Route,
        /// What it says.
        offer: Offer,
    },
    /// The peer accepted. Make the QP ready, then [`establish`](super::Cm::establish).
    Replied(Offer),
    /// The peer confirmed our acceptance.
    Established,
    /// The peer named its UD QP.
    Resolved(Offer),
    /// The peer would not name a UD QP.
    Unresolved {
        /// Why.
        status: SidrStatus,
        /// Bytes from its program.
        private_data: Vec<u8>,
    },
    /// The peer refused, or withdrew its request.
    Rejected {
        /// Why.
        reason: RejectReason,
        /// Bytes from its program.
        private_data: Vec<u8>,
    },
    /// The peer never answered the handshake.
    TimedOut,
    /// The peer disconnected, or our own disconnection is over.
    Disconnected,
    /// No packet of the ended connection can still be on its way, so its QP may be used again.
    TimeWaitOver,
}

/// A message to send from QP 1 to the peer's QP 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transmit {
    /// RoCEv1 or RoCEv2: the CM never uses veRoCE's port.
    pub protocol: Protocol,
    /// Our address.
    pub source: IpAddr,
    /// The peer's address.
    pub destination: IpAddr,
    /// The message.
    pub mad: Mad,
}
