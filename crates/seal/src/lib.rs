//! Authenticated encryption of veroce's packets, with no I/O. docs/security.md has the format and the threat model.
//!
//! Two processes that hold one of a cluster's [`ClusterKeys`] agree on a session by Noise's `NNpsk0`, and seal each packet
//! with AES-256-GCM under an explicit counter. A [`Sealer`] does all of that for one process.
//!
//! This crate is a part of veroce, and its Rust API is not stable. Programs use `veroce-device`.

#![forbid(unsafe_code)]

mod handshake;
mod keys;
mod mismatch;
mod presence;
mod rate;
mod replay;
mod sealer;
mod session;

pub use keys::{ClusterKeys, Fingerprint, KeyError};
pub use mismatch::Mismatch;
pub use presence::{Challenge, Challenger, Credential, Presence};
pub use rate::RateLimit;
pub use sealer::{ClearPacket, Counters, Packets, Sealer, Transmit};
pub use session::Limits;
