//! Permission to send, and what packets count for.

use veroce_wire::Header;

use super::PathId;
use crate::qp::Link;
use crate::{Mtu, Platform};

/// What a packet costs beyond its payload: about its Ethernet, IP, UDP and transport headers.
const PACKET_OVERHEAD: u32 = 64;

/// What a packet counts for in a rate, and in a window unless its receiver is charged more for it.
#[inline]
pub(crate) const fn cost(payload: u32) -> u32 {
    payload + PACKET_OVERHEAD
}

/// The full packets that make one burst.
pub(crate) fn burst_packets(platform: &Platform, mtu: Mtu) -> u32 {
    (platform.burst_bytes / (mtu.bytes() + Header::MAX_LEN as u32)).clamp(1, platform.burst_packets)
}

/// What a burst is to carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Load {
    /// Packets that stay in flight until they are acknowledged.
    Acknowledged,
    /// The same, from a QP that has none in flight.
    First,
    /// Packets that nothing acknowledges, and so no window holds.
    Unacknowledged,
}

/// One call into a QP by the scheduler.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Turn {
    /// The QP has only a few packets, so it need not wait until there is room for a whole run.
    pub is_short: bool,
    /// Another QP is next in line, and can finish a run that this one has no packets for.
    pub is_followed: bool,
    /// What it has taken of the window.
    pub bytes: u64,
    /// Its burst has left room in the batch for the QP that follows.
    pub leaves_room: bool,
}

/// What is left of a run.
#[derive(Clone, Copy, Debug)]
pub(super) struct Run {
    pub path: PathId,
    pub bytes: u64,
    pub packets: u32,
    /// So many short packets take only their own length of `bytes`, since the window has room for the rest.
    pub spare_packets: u32,
}

/// What a packet is to its run.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    /// It is its QP's last for now, or the run's, and so asks for an acknowledgment.
    pub asks: bool,
    pub ends_run: bool,
    /// It may well be a second copy in flight, so which copy is answered cannot be told.
    pub is_probe: bool,
}

/// Permission to send a burst on one path.
#[derive(Debug)]
pub(crate) struct Burst {
    pub port: u16,
    /// Its run is to go on with a later burst, though it has run out of packets.
    pub lingers: bool,
    pub(super) bytes: u32,
    pub(super) packets: u32,
    /// It is no part of a run, and is not paced.
    pub(super) is_probe: bool,
    run: Run,
    room: u32,
    least_charge: u32,
    is_followed: bool,
}

impl Burst {
    #[inline]
    pub(super) fn new(run: Run, port: u16, link: &Link, turn: Turn) -> Self {
        Self {
            port,
            lingers: false,
            bytes: 0,
            packets: 0,
            is_probe: false,
            run,
            room: link.burst_packets,
            least_charge: link.settings.platform.packet_charge,
            is_followed: turn.is_followed,
        }
    }

    pub(super) fn probe(path: PathId, port: u16, link: &Link) -> Self {
        Self {
            is_probe: true,
            ..Self::new(Run { path, bytes: 0, packets: 1, spare_packets: 0 }, port, link, Turn::default())
        }
    }

    /// A whole batch, which like a probe is outside the runs and the pace.
    pub(super) fn unpaced(port: u16, link: &Link) -> Self {
        let run =
            Run { path: PathId::default(), bytes: u64::MAX, packets: link.burst_packets, spare_packets: 0 };
        Self { is_probe: true, ..Self::new(run, port, link, Turn::default()) }
    }

    #[inline]
    pub fn path(&self) -> PathId {
        self.run.path
    }

    #[inline]
    pub fn has_room(&self) -> bool {
        self.room > 0 && self.run.packets > 0
    }

    /// Counts a packet. `more_follow` says that its QP has another ready.
    #[inline]
    pub fn add(&mut self, cost: u32, more_follow: bool) -> Position {
        let charge = if self.run.spare_packets > 0 { cost } else { cost.max(self.least_charge) };
        self.run.spare_packets = self.run.spare_packets.saturating_sub(1);
        self.run.bytes = self.run.bytes.saturating_sub(charge.into());
        let goes_on = self.run.bytes > 0 && (more_follow || self.is_followed);
        self.run.packets = if goes_on { self.run.packets - 1 } else { 0 };
        self.room -= 1;
        self.bytes += cost;
        self.packets += 1;
        let is_over = self.run.packets == 0;
        Position {
            asks: is_over || !more_follow,
            ends_run: is_over && !self.is_probe,
            is_probe: self.is_probe,
        }
    }

    /// How many more packets of this cost it takes.
    #[inline]
    pub fn room_for(&self, cost: u32) -> u32 {
        let by_bytes = self.run.bytes.div_ceil(cost.max(self.least_charge).into()).max(1);
        u64::from(self.room.min(self.run.packets)).min(by_bytes) as u32
    }

    /// Counts a train that it has room for, and after which its QP has more. Returns what its last packet is.
    #[inline]
    pub fn add_train(&mut self, cost: u32, packets: u32) -> Position {
        let before_last = packets - 1;
        self.run.bytes -= u64::from(before_last * cost.max(self.least_charge));
        self.run.packets -= before_last;
        self.room -= before_last;
        self.bytes += before_last * cost;
        self.packets += before_last;
        self.add(cost, true)
    }

    /// What it takes of a window: its bytes, or what a receiver is charged for so many packets.
    #[inline]
    pub(super) fn charge(&self) -> u32 {
        self.bytes.max(self.packets * self.least_charge)
    }

    /// Counts a second copy of a packet, which only the pace pays for.
    pub fn add_copy(&mut self, cost: u32) {
        self.bytes += cost;
    }

    /// A burst with room to spare has run out of packets, which ends its run unless more are expected.
    #[inline]
    pub(super) fn rest_of_run(&self) -> Option<Run> {
        Some(self.run).filter(|run| run.packets > 0 && (self.room == 0 || self.lingers || self.is_followed))
    }
}
