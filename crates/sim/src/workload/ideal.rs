//! How long things would take on an idle, faultless fabric: what slowdowns are measured against.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};

use veroce_proto::Mtu;
use veroce_wire::{Header, Opcode, Protocol, Psn, Qpn};

use super::{Flow, Plan, TriggerId};
use crate::fabric::packet::Framing;
use crate::time::Time;
use crate::topology::{NodeId, Routes, Topology};

/// The fabric with nothing in it.
#[derive(Clone, Copy)]
pub struct Idle<'a> {
    pub topology: &'a Topology,
    pub routes: &'a Routes,
    pub framing: Framing,
}

/// One Write alone on one shortest path.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Until the receiver has its last byte.
    pub received: Time,
    /// Until the sender has the acknowledgment.
    pub completed: Time,
    /// What its data occupies on a link.
    pub wire_bytes: u64,
}

impl Idle<'_> {
    pub fn transfer(
        &self,
        (from, to): (NodeId, NodeId),
        bytes: u64,
        protocol: Protocol,
        mtu: Mtu,
    ) -> Transfer {
        let size = |opcode, payload: u64| {
            let header = Header::new(opcode, Qpn::new(0), Psn::new(0));
            self.framing.size(Some(protocol), header.packet_len(protocol, payload as usize))
        };
        let mtu = u64::from(mtu.bytes());
        let runs = match bytes.div_ceil(mtu) {
            0 | 1 => [(size(Opcode::WRITE_ONLY, bytes), 1), (0, 0), (0, 0)],
            packets => [
                (size(Opcode::WRITE_FIRST, mtu), 1),
                (size(Opcode::WRITE_MIDDLE, mtu), packets - 2),
                (size(Opcode::WRITE_LAST, bytes - (packets - 1) * mtu), 1),
            ],
        };
        let received = self.cross(from, to, &runs);
        Transfer {
            received,
            completed: received + self.cross(to, from, &[(size(Opcode::ACK, 0), 1)]),
            wire_bytes: runs.iter().map(|&(size, count)| u64::from(size) * count).sum(),
        }
    }

    /// The time for runs of equal frames, each a size and a count, to be stored and forwarded along a path.
    fn cross(&self, from: NodeId, to: NodeId, runs: &[(u16, u64)]) -> Time {
        let cables: Vec<_> =
            self.routes.path(self.topology, from, to).map(|port| self.topology.port(port).cable).collect();
        // When each link has sent the runs so far, leaving propagation aside.
        let mut done = vec![Time::ZERO; cables.len()];
        for &(size, count) in runs.iter().filter(|run| run.1 > 0) {
            for last in (0..cables.len()).rev() {
                // The run waits at some link, crosses the rest, and is paced by the slowest of those.
                let (mut sum, mut slowest, mut latest) = (Time::ZERO, Time::ZERO, Time::ZERO);
                for first in (0..=last).rev() {
                    let each = cables[first].speed.time_of(size);
                    (sum, slowest) = (sum + each, slowest.max(each));
                    latest = latest.max(done[first] + sum + slowest.times(count - 1));
                }
                done[last] = latest;
            }
        }
        cables.iter().fold(done.last().copied().unwrap_or_default(), |time, cable| time + cable.delay)
    }

    /// The round trip of a full packet and its acknowledgment between the hosts farthest apart.
    pub fn longest_round_trip(&self, mtu: Mtu) -> Time {
        let farthest = |from: NodeId| {
            let trip = |to| self.transfer((from, to), mtu.bytes().into(), Protocol::Veroce, mtu).completed;
            self.topology.hosts.iter().map(|&to| (trip(to), to)).max().unwrap_or_default()
        };
        farthest(farthest(self.topology.hosts[0]).1).0
    }
}

/// What one host sends, or receives, for one group.
struct Load {
    earliest: Time,
    busy: Time,
    /// The least that any of its flows takes beyond its time on this host's links.
    latency: Time,
}

impl Plan {
    pub fn ideal(&self, idle: &Idle<'_>, flow: &Flow) -> Transfer {
        let settings = &self.groups[usize::from(flow.group)].settings[0].1;
        idle.transfer((flow.source, flow.destination), flow.bytes, settings.protocol, settings.mtu)
    }

    /// When each group would end if it were alone: after its longest chain of flows and computations, and
    /// after its busiest host has sent, or received, all that it must.
    pub fn ideal_ends(&self, topology: &Topology, transfers: &[Transfer]) -> Vec<Time> {
        let mut ends = vec![Time::ZERO; self.groups.len()];
        let mut loads = HashMap::new();
        for (flow, (start, transfer)) in
            self.flows.iter().zip(self.ideal_starts(transfers, &mut ends).iter().zip(transfers))
        {
            let Some(start) = *start else { continue };
            let end = &mut ends[usize::from(flow.group)];
            *end = (*end).max(start + transfer.completed);
            for (host, sends) in [(flow.source, true), (flow.destination, false)] {
                let busy = Time::from_seconds(transfer.wire_bytes as f64 * 8.0 / topology.capacity(host));
                let new = Load { earliest: Time::NEVER, busy: Time::ZERO, latency: Time::NEVER };
                let load = loads.entry((flow.group, host, sends)).or_insert(new);
                load.earliest = load.earliest.min(start);
                load.busy += busy;
                load.latency = load.latency.min(transfer.completed - busy);
            }
        }
        for ((group, ..), load) in loads {
            let end = &mut ends[usize::from(group)];
            *end = (*end).max(load.earliest + load.busy + load.latency);
        }
        ends
    }

    /// When each flow would start if none delayed another. Each group's last firing goes in `ends`.
    fn ideal_starts(&self, transfers: &[Transfer], ends: &mut [Time]) -> Vec<Option<Time>> {
        let mut starts: Vec<_> = self.flows.iter().map(|flow| flow.start).collect();
        let signals_of = |flow: usize, start: Time| {
            let (Flow { on_sent, on_received, .. }, transfer) = (self.flows[flow], transfers[flow]);
            let signals = [(transfer.completed, on_sent), (transfer.received, on_received)];
            signals
                .into_iter()
                .filter_map(move |(after, trigger)| Some(Reverse((start + after, trigger?, 1))))
        };
        // A signal that counts for nothing gives the triggers that need none their turn.
        let mut signals: BinaryHeap<Reverse<(Time, TriggerId, u32)>> =
            (0..self.triggers.len() as TriggerId).map(|id| Reverse((Time::ZERO, id, 0))).collect();
        for (flow, start) in starts.iter().enumerate() {
            signals.extend(start.iter().flat_map(|&start| signals_of(flow, start)));
        }
        let mut counts = vec![0; self.triggers.len()];
        while let Some(Reverse((now, id, weight))) = signals.pop() {
            let (trigger, count) = (&self.triggers[id as usize], &mut counts[id as usize]);
            *count += weight;
            if !trigger.fires_at(*count) || (weight == 0 && *count > 0) {
                continue;
            }
            let fired = now + trigger.delay;
            let end = &mut ends[usize::from(trigger.group)];
            *end = (*end).max(fired);
            signals.extend(trigger.signals.iter().map(|&later| Reverse((fired, later, 1))));
            for &flow in trigger.flows_after(count.saturating_sub(1)) {
                starts[flow as usize] = Some(fired);
                signals.extend(signals_of(flow as usize, fired));
            }
        }
        starts
    }
}
