//! The headers, opcodes and ICRC of RoCEv1, RoCEv2 and veRoCE.
//!
//! Nothing here has state. [`Header::parse`] and [`Header::encode`] are inverses, and both follow the
//! one table in [`Opcode::layout`].
//!
//! This crate is a part of veroce, and its Rust API is not stable. Programs use `veroce-device`.

#![forbid(unsafe_code)]

pub mod assumed;
pub mod cm;
mod envelope;
mod extension;
pub mod guest;
mod header;
pub mod icrc;
mod opcode;
pub mod sealed;
mod sequence;
mod template;

pub use envelope::{Ecn, Envelope, Protocol, TrafficClass};
pub use extension::{Aeth, AtomicEth, Deth, Feth, Nak, Reth, RttEth, SackEth, Syndrome};
pub use header::{Bth, Header, Packet, ParseError};
pub use opcode::{Kind, Layout, Opcode, Position, Service};
pub use sequence::{Msn, Psn, Qpn, RqMsn};
pub use template::Template;

/// The Ethernet type of RoCEv1.
pub const ROCEV1_ETHERTYPE: u16 = 0x8915;
/// The UDP destination port of RoCEv2.
pub const ROCEV2_PORT: u16 = 4791;
/// The UDP destination port of veRoCE.
pub const VEROCE_PORT: u16 = 4794;
/// The default partition, with full membership.
pub const DEFAULT_PKEY: u16 = 0xFFFF;
