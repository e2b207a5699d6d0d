//! The veRoCE values that no public description settles.
//!
//! *Model* values come from one independent simulation model, and *ours* are this project's choice.
//! `docs/protocol.md` lists them. The layouts of [`SackEth`](crate::SackEth) and [`RttEth`](crate::RttEth)
//! are also the model's, and the MSNETH of an Atomic Acknowledge is ours.

/// Model: the retransmission flag, in byte 8 of the BTH.
pub const RETRANSMISSION_FLAG: u8 = 0x40;
/// Model: the opcode of an RTT Request.
pub const RTT_REQUEST: u8 = 0x82;
/// Model: the opcode of an RTT Response.
pub const RTT_RESPONSE: u8 = 0x83;
/// Model: the opcode of a Slow-Packet Signal.
pub const SLOW_PACKET_SIGNAL: u8 = 0x84;
/// Model: the PSNs that one SACK covers.
pub const SACK_BITS: u32 = 128;

/// Ours: the PSNs past aPSN that a receiver tracks. 400 Gbit/s for 100 us is 4,883 packets of 1 KiB,
/// and recovery needs about three such flights.
pub const RECEIVE_WINDOW: u32 = 16_384;
/// Ours: the default DSCP of a trimmed packet.
pub const TRIMMED_DSCP: u8 = 25;
/// Ours: the top 20 bits of the Vendor ID of a CM REQ that offers a profile.
pub const VENDOR_OFFER: u32 = 0x7_6520;
/// Ours: the top 20 bits of the Vendor ID of a CM REP that accepts one. Linux echoes the REQ's value,
/// so this one must differ from it.
pub const VENDOR_ACCEPT: u32 = 0x7_6521;
