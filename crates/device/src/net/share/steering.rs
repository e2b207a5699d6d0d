//! Which process a packet is for: the kernel's filter, and the same rule for packets that it could not steer.

use libc::sock_filter;
use veroce_wire::cm::{Mad, Recipient};
use veroce_wire::{Bth, Protocol, Qpn};

use crate::net::batch::{dest_qp, steering};
use crate::net::bpf::{DEST_QP, RETURN_LOADED, if_equal, load_u8, load_u16, return_value};

/// The slot that every process reads, so that whichever is running passes its packets on.
pub(super) const COMMON: u8 = 0;

/// A MAD follows the BTH and the DETH.
const MAD: usize = Bth::LEN + 8;
const ATTRIBUTE: usize = MAD + 16;
const FIRST_ID: usize = MAD + 24;
const SECOND_ID: usize = FIRST_ID + 4;
const REQ: u32 = 0x10;
const DREQ: u32 = 0x15;
const SIDR_REQ: u32 = 0x17;
const SIDR_REP: u32 = 0x18;

/// Returns the index, in the port's group, of the socket that gets a datagram. A read past the end returns 0.
///
/// Requests go to the common slot: only a table says who listens, and a DREQ for a dead process needs an answer.
pub(super) const FILTER: [sock_filter; 15] = [
    load_u8(DEST_QP),
    if_equal(0, 1, 0),
    RETURN_LOADED,
    load_u16(DEST_QP + 1),
    if_equal(Qpn::MANAGEMENT.get(), 0, 9),
    load_u16(ATTRIBUTE),
    if_equal(REQ, 7, 0),
    if_equal(DREQ, 6, 0),
    if_equal(SIDR_REQ, 5, 0),
    if_equal(SIDR_REP, 0, 2),
    load_u8(FIRST_ID),
    RETURN_LOADED,
    load_u8(SECOND_ID),
    RETURN_LOADED,
    return_value(COMMON as u32),
];

/// Whether [`FILTER`] gives this packet to the common slot.
pub(in crate::net) fn is_for_common_slot(packet: &[u8]) -> bool {
    let qp = dest_qp(packet);
    if qp != Qpn::MANAGEMENT {
        return steering(qp) == COMMON;
    }
    let attribute =
        packet.get(ATTRIBUTE..).and_then(<[u8]>::first_chunk).map(|word| u16::from_be_bytes(*word));
    let id = match attribute.map(u32::from) {
        None | Some(REQ | DREQ | SIDR_REQ) => return true,
        Some(SIDR_REP) => FIRST_ID,
        Some(_) => SECOND_ID,
    };
    packet.get(id).is_none_or(|slot| *slot == COMMON)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Addressee {
    Slot(u8),
    Service(u64),
    /// A withdrawn request, which names no connection of ours.
    Everyone,
}

impl Addressee {
    #[inline]
    pub fn of(protocol: Protocol, packet: &[u8]) -> Self {
        let qp = dest_qp(packet);
        if qp != Qpn::MANAGEMENT || protocol == Protocol::Veroce {
            return Self::Slot(steering(qp));
        }
        match packet.get(MAD..).and_then(Mad::peek_recipient) {
            Some(Recipient::Listener(service)) => Self::Service(service.0),
            Some(Recipient::Connection(id)) => Self::Slot(id.slot()),
            Some(_) => Self::Everyone,
            None => Self::Slot(COMMON),
        }
    }
}
