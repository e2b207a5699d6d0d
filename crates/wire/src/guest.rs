//! The UDP ports on which a later user's process receives: veroce's own extension, which docs/security.md specifies.
//!
//! A packet to such a port is the same as to its protocol's standard port, whose number its ICRC covers.

use std::ops::RangeInclusive;

use crate::Protocol;

/// The slots that have ports of their own. Slot 255 is the top byte of the multicast QP number.
pub const SLOTS: RangeInclusive<u8> = 161..=254;
/// Slot 0's first port, if it had one. The ports in use, 61762 to 61949, are above Linux's ephemeral ones.
pub const BASE_PORT: u16 = 0xF000;
/// What is sent to these ports comes from this one or a higher: one of ours, from 0xFA00, or the one that a peer used.
pub const FIRST_SOURCE_PORT: u16 = 0xC000;

/// A slot's port for veRoCE or for RoCEv2.
#[inline]
pub fn port(slot: u8, protocol: Protocol) -> u16 {
    BASE_PORT + 2 * u16::from(slot) + u16::from(protocol != Protocol::Veroce)
}

/// The slot and the protocol that have this port.
pub fn from_port(port: u16) -> Option<(u8, Protocol)> {
    let offset = port.checked_sub(BASE_PORT)?;
    let slot = u8::try_from(offset / 2).ok().filter(|slot| SLOTS.contains(slot))?;
    Some((slot, if offset % 2 == 0 { Protocol::Veroce } else { Protocol::RoceV2 }))
}
