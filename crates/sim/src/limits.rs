//! The largest scenario that is run. Each limit is checked before anything of that size is built.

use std::ops::RangeInclusive;

use crate::time::Time;

/// Hosts and switches together.
pub const NODES: u64 = 65_536;
pub const LINKS: u64 = 500_000;
/// Ports of one node.
pub const PORTS: usize = 1023;
/// Switches times the switches and multi-homed hosts that routes lead to.
pub const ROUTES: u64 = 32_000_000;
pub const FLOWS: u64 = 4_000_000;
/// Data packets of one run, before any retransmission.
pub const PACKETS: u64 = 10_000_000_000;
pub const FLOW_BYTES: u64 = 1 << 40;
/// Variants times the points of the sweep.
pub const RUNS: u64 = 4096;
pub const FILE_BYTES: u64 = 1 << 30;
/// Any time in a scenario.
pub const TIME: Time = Time::from_micros(100_000 * 1_000_000);
pub const BITS_PER_SECOND: RangeInclusive<f64> = 1e6..=1e13;
/// Any buffer or threshold of a switch.
pub const BUFFER_BYTES: u64 = 1 << 30;
