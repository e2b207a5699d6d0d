//! The UDP ports on which a later user's process receives, so that the first user sees nothing of its packets.
//!
//! Such a process takes a slot above those of any group, and binds the two ports that follow from the slot, unshared.
//! The kernel gives them to nobody else. A peer knows the slot from the QP number, which it has from its own program,
//! so it need not believe anything that the holder of port 4791 says.

use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;

use nix::sys::socket::{MsgFlags, sendto};
use veroce_wire::Protocol;
use veroce_wire::guest::BASE_PORT;
pub(in crate::net) use veroce_wire::guest::{SLOTS, port};

use super::socket_store::Listener;
use crate::net::{Datagram, NetError, socket};

const _: () = assert!(super::slots::LAST_SLOT < *SLOTS.start());

/// A probe asks whether a guest's port can be reached, and its answer repeats its token.
const PROBE: &[u8; 8] = b"veroce?1";
const ANSWER: &[u8; 8] = b"veroce!1";
pub(in crate::net) const PROBE_LEN: usize = 16;

/// A slot's two sockets on an address.
pub(super) fn bind(slot: u8, address: IpAddr, link: u32) -> Result<Vec<Listener>, NetError> {
    let bind_one = |protocol| {
        let port = port(slot, protocol);
        let socket = socket::open_udp(address).map_err(NetError::cannot("open a UDP socket"))?;
        match socket::bind(&socket, address, port, link) {
            Ok(()) => Ok(Listener { socket, protocol, address, port }),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                Err(NetError::PortInUse { address: (address, port).into() })
            }
            Err(error) => Err(NetError::cannot("open a UDP socket")(error)),
        }
    };
    [Protocol::Veroce, Protocol::RoceV2].into_iter().map(bind_one).collect()
}

pub(in crate::net) fn probe(token: [u8; 8]) -> Vec<u8> {
    [*PROBE, token].concat()
}

pub(in crate::net) fn answer(token: &[u8]) -> Vec<u8> {
    [ANSWER, token].concat()
}

impl Listener {
    #[inline]
    pub(in crate::net) fn is_a_guests(&self) -> bool {
        self.port >= BASE_PORT
    }

    /// Answers a datagram that came to this socket, if it is a probe, and says whether it was.
    pub(in crate::net) fn answer_probe(&self, datagram: &Datagram<'_>, link: u32) -> bool {
        let Datagram { envelope, bytes, segment_len, .. } = datagram;
        let first = bytes.get(..PROBE_LEN).filter(|_| *segment_len == PROBE_LEN);
        let Some(token) = first.and_then(|first| first.strip_prefix(PROBE)) else { return false };
        let to = socket::endpoint(envelope.source, envelope.source_port, link);
        _ = sendto(self.socket.as_raw_fd(), &answer(token), &to, MsgFlags::empty());
        true
    }
}
