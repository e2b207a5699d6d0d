//! Turns the state at the end of a run into its figures.

use super::Engine;
use crate::report::{
    Deadlock, Distribution, FlowRecord, LinkLoad, Outcome, Packets, Parameter, Run, Timeline, Workload,
};
use crate::time::Time;
use crate::topology::PortId;
use crate::workload::Transfer;

/// The most links that a report lists.
const LINKS_LISTED: usize = 256;

impl Engine<'_> {
    pub fn measure(
        &mut self,
        variant: &str,
        parameters: &[Parameter],
        outcome: Outcome,
        keep_flows: bool,
    ) -> Run {
        self.collect_counters();
        let (case, tally) = (self.case, &self.fabric.tally);
        let (plan, topology, idle) = (&case.plan, &case.topology, case.idle());
        let transfers: Vec<_> = plan.flows.iter().map(|flow| plan.ideal(&idle, flow)).collect();
        let ideal_ends = plan.ideal_ends(topology, &transfers);
        let elapsed = self.now - case.start();
        let paused = (0..topology.ports.len() as PortId)
            .map(|port| self.fabric.paused_time(self.now, port).nanos_f64());
        let records = plan.flows.iter().zip(&self.flows.flows).zip(&transfers).filter(|_| keep_flows);
        Run {
            variant: variant.to_owned(),
            parameters: parameters.to_vec(),
            seed: case.seed,
            outcome,
            hosts: topology.hosts.len(),
            simulated_ns: elapsed.nanos_f64(),
            workloads: (0..plan.groups.len())
                .map(|group| self.workload(group, &transfers, ideal_ends[group]))
                .collect(),
            packets: Packets {
                sent: tally.sent,
                delivered: tally.delivered,
                in_fabric: self.fabric.packets_inside(),
                drops: tally.drops,
                trimmed: tally.trimmed,
                marked: tally.marked,
                hops: tally.hops,
            },
            pause_frames: tally.pause_frames,
            paused_ns: paused.sum::<f64>().round(),
            peak_queue_bytes: self.series.queue.iter().copied().fold(tally.peak_queue, u32::max),
            uplink_imbalance: self.uplink_imbalance(),
            deadlock: self.deadlock.as_ref().map(|(at, ports, class)| Deadlock {
                found_at_ns: at.nanos_f64(),
                class: *class,
                cycle: ports.iter().map(|&port| topology.name(topology.port(port).node)).collect(),
            }),
            timeline: Timeline {
                interval_ns: self.series.interval.nanos_f64(),
                queue_bytes: self.series.queue.clone(),
            },
            links: self.links(elapsed),
            flows: records
                .filter_map(|((flow, state), transfer)| {
                    Some(FlowRecord {
                        flow: *flow,
                        start: state.start?,
                        end: state.end?,
                        ideal: transfer.completed,
                    })
                })
                .collect(),
        }
    }

    fn workload(&self, index: usize, transfers: &[Transfer], ideal_end: Time) -> Workload {
        let (group, state) = (&self.case.plan.groups[index], &self.flows.groups[index]);
        let (mut times, mut slowdowns, mut flows, mut failed, mut bytes) = (Vec::new(), Vec::new(), 0, 0, 0);
        let all = self.case.plan.flows.iter().zip(&self.flows.flows).zip(transfers);
        for ((flow, state), transfer) in all.filter(|((flow, _), _)| usize::from(flow.group) == index) {
            (flows, failed, bytes) = (flows + 1, failed + usize::from(state.failed), bytes + flow.bytes);
            if let Some((start, end)) = state.start.zip(state.end) {
                times.push((end - start).nanos_f64());
                slowdowns.push((end - start).0 as f64 / transfer.completed.0 as f64);
            }
        }
        let is_background = group.settings.is_empty();
        let is_complete = !is_background && times.len() == flows && state.computing == 0;
        let stream = self.case.plan.streams.iter().find(|stream| usize::from(stream.group) == index);
        let end =
            if is_complete { state.end } else { stream.map_or(self.now, |stream| stream.stop.min(self.now)) };
        let gbps = |bytes: u64, span: Time| {
            if span == Time::ZERO { 0.0 } else { bytes as f64 * 8.0 / span.nanos_f64() }
        };
        let placed = &self.series.placed[index];
        let steps = placed.iter().zip([0].iter().chain(placed)).map(|(after, before)| after - before);
        Workload {
            name: group.name.clone(),
            flows,
            unfinished: flows - times.len(),
            failed,
            bytes,
            delivered_bytes: state.placed,
            completion_ns: is_complete.then(|| (end - group.start).nanos_f64()),
            ideal_ns: (!is_background).then(|| (ideal_end - group.start).nanos_f64()),
            goodput_gbps: gbps(state.placed, end - group.start),
            fct_ns: Distribution::new(times, flows),
            slowdown: Distribution::new(slowdowns, flows),
            counters: state.counters.iter().collect(),
            throughput_gbps: steps.map(|bytes| gbps(bytes, self.series.interval) as f32).collect(),
        }
    }

    /// Over the switches with several uplinks: what their busiest carried, against an even share.
    fn uplink_imbalance(&self) -> Option<f64> {
        let (topology, tiers) = (&self.case.topology, self.case.topology.tiers());
        let (mut busiest, mut even) = (0.0, 0.0);
        for switch in topology.switches() {
            let ports = topology.ports_of(switch).map(|port| &self.fabric.ports[port as usize]);
            let uplinks =
                ports.filter(|port| tiers[usize::from(port.peer_node)] > tiers[usize::from(switch)]);
            let loads: Vec<_> = uplinks.map(|port| port.bytes_sent as f64).collect();
            if loads.len() > 1 {
                busiest += loads.iter().copied().fold(0.0, f64::max);
                even += loads.iter().sum::<f64>() / loads.len() as f64;
            }
        }
        (even > 0.0).then(|| busiest / even)
    }

    /// The links between switches, or in a star those from the switch, busiest first. Of too many, an even sample.
    fn links(&self, elapsed: Time) -> Vec<LinkLoad> {
        let topology = &self.case.topology;
        let matching = |keep: &dyn Fn(bool, bool) -> bool| -> Vec<PortId> {
            let ports = topology.ports.iter().zip(0..);
            let kept = ports
                .filter(|(port, _)| keep(topology.is_switch(port.node), topology.is_switch(port.peer_node)));
            kept.map(|(_, id)| id).collect()
        };
        let mut ports = matching(&|from, to| from && to);
        if ports.is_empty() {
            ports = matching(&|_, to| !to);
        }
        let load = |id: PortId| {
            let capacity = topology.port(id).cable.speed.bytes_in(elapsed).max(1);
            self.fabric.ports[id as usize].bytes_sent as f64 / capacity as f64
        };
        ports.sort_by(|&a, &b| load(b).total_cmp(&load(a)));
        let listed = ports.len().min(LINKS_LISTED);
        let sample = (0..listed).map(|rank| ports[rank * (ports.len() - 1) / (listed - 1).max(1)]);
        sample
            .map(|id| LinkLoad {
                from: topology.name(topology.port(id).node),
                to: topology.name(topology.port(id).peer_node),
                bytes: self.fabric.ports[id as usize].bytes_sent,
                load: load(id),
                paused_ns: self.fabric.paused_time(self.now, id).nanos_f64(),
            })
            .collect()
    }
}
