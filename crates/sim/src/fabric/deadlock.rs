//! Finds queues that wait on each other for good.
//!
//! A stopped queue restarts only when something that came over its link leaves the next switch. It is stuck
//! if all of that lies in queues that are stuck too, so the test is exact and needs no timeout.

use std::collections::{BTreeMap, BTreeSet};

use super::Fabric;
use super::config::FlowControl;
use crate::topology::PortId;

/// A port and a lane.
type QueueId = (PortId, u8);

impl Fabric<'_> {
    /// The ports of one cycle of stuck queues, each waiting for the next, and the number of their class.
    pub fn find_deadlock(&self) -> Option<(Vec<PortId>, u8)> {
        let mut stuck = BTreeSet::new();
        for (port, id) in self.ports.iter().zip(0..).filter(|(port, _)| !port.on_host) {
            let stopped = port.waiting & port.paused;
            stuck.extend((0..8).filter(|lane| stopped & 1 << lane != 0).map(|lane| (id, lane)));
        }
        // For each ingress account, the bytes that it has in each stopped queue.
        let mut holders = BTreeMap::<usize, BTreeMap<QueueId, u32>>::new();
        for &(port, lane) in &stuck {
            for packet in self.packets_in(&self.queues[self.slot(port, lane)]) {
                let account = self.slot(packet.ingress, self.account(lane, &packet).0);
                *holders.entry(account).or_default().entry((port, lane)).or_default() +=
                    u32::from(packet.size);
            }
        }
        let waits_for = |(port, lane): QueueId, stuck: &BTreeSet<QueueId>| {
            let lane = if self.config.switch.flow_control == FlowControl::Pause { 0 } else { lane };
            let account = self.slot(self.ports[port as usize].peer, lane);
            let held =
                || holders.get(&account).into_iter().flatten().filter(|(queue, _)| stuck.contains(queue));
            let (bytes, state) = (held().map(|(_, bytes)| bytes).sum::<u32>(), &self.lossless[account]);
            let for_good = if self.uses_credits {
                let own = &self.lossless[self.slot(port, lane)];
                own.credit + bytes == own.room
            } else {
                state.pausing && bytes == state.shared + state.headroom
            };
            held().max_by_key(|(_, bytes)| **bytes).map(|(queue, _)| *queue).filter(|_| for_good)
        };
        loop {
            let free: Vec<_> =
                stuck.iter().copied().filter(|&queue| waits_for(queue, &stuck).is_none()).collect();
            if free.is_empty() {
                break;
            }
            free.iter().for_each(|queue| _ = stuck.remove(queue));
        }
        let mut trail = vec![*stuck.first()?];
        loop {
            let next = waits_for(*trail.last()?, &stuck)?;
            if let Some(start) = trail.iter().position(|&queue| queue == next) {
                let class = self.config.switch.classes[usize::from(next.1)].number;
                return Some((trail[start..].iter().map(|&(port, _)| port).collect(), class));
            }
            trail.push(next);
        }
    }
}
