//! Why a connection was not made.

use std::io;
use std::net::{IpAddr, SocketAddr};

use veroce_proto::cm::{CmError, Event};
use veroce_wire::cm::{RejectReason, SidrStatus};

/// Why a connection was not made. The message gives the cause, then a `help:` line with the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum ConnectError {
    #[error("{peer} refused the connection: {reason}\nhelp: {}", remedy(*.reason))]
    Rejected { peer: SocketAddr, reason: RejectReason, private_data: Vec<u8> },
    #[error(
        "{peer} did not answer the connection manager in time\n\
         help: check that the program runs there, and that UDP port 4791 is open both ways (`veroce doctor {}`)",
        .peer.ip()
    )]
    TimedOut { peer: SocketAddr },
    #[error("cannot reach {peer}: {cause}\nhelp: {}", crate::limits::remedy(.cause).unwrap_or("check the address, and this host's routes with `ip route`"))]
    NoRoute { peer: IpAddr, cause: io::Error },
    #[error(
        "this device has no address to use for {address}\n\
         help: `ibv_devinfo -v` lists each device's addresses; pick another device with --device"
    )]
    NoAddress { address: IpAddr },
    #[error(
        "port {port} is already taken on this device\nhelp: choose another port, or end the program that has it"
    )]
    PortInUse { port: u16 },
    #[error("the QP's type does not fit the connection\nhelp: use RC QPs at both ends, or UC QPs")]
    Service,
    #[error(transparent)]
    Refused(#[from] CmError),
}

impl ConnectError {
    /// The failure that an event reports, if it reports one.
    pub fn from_event(peer: SocketAddr, event: &Event) -> Option<Self> {
        let (reason, private_data) = match event {
            Event::TimedOut => return Some(Self::TimedOut { peer }),
            Event::Rejected { reason, private_data } => (*reason, private_data),
            Event::Unresolved { status: SidrStatus::UNSUPPORTED, private_data } => {
                (RejectReason::INVALID_SERVICE_ID, private_data)
            }
            Event::Unresolved { private_data, .. } => (RejectReason::CONSUMER, private_data),
            _ => return None,
        };
        Some(Self::Rejected { peer, reason, private_data: private_data.clone() })
    }

    /// The nearest `errno` value.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Rejected { .. } => libc::ECONNREFUSED,
            Self::TimedOut { .. } => libc::ETIMEDOUT,
            Self::NoRoute { cause, .. } => cause.raw_os_error().unwrap_or(libc::EHOSTUNREACH),
            Self::NoAddress { .. } => libc::EADDRNOTAVAIL,
            Self::PortInUse { .. } => libc::EADDRINUSE,
            Self::Service | Self::Refused(_) => libc::EINVAL,
        }
    }
}

fn remedy(reason: RejectReason) -> &'static str {
    match reason {
        RejectReason::INVALID_SERVICE_ID => "start the server first, and check its address and port",
        RejectReason::INVALID_MTU => "give both hosts' interfaces the same MTU",
        _ => "the peer's own output may say more",
    }
}
