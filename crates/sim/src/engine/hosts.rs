//! The hosts' cards. A free port asks its QPs in turn for one packet, so they share it fairly and no data
//! waits in a host. Acknowledgments and congestion signals do not wait for a turn.

use std::collections::VecDeque;
use std::sync::Arc;

use veroce_proto::{Pool, QpAttributes, QpState};
use veroce_wire::{Ecn, Qpn, TrafficClass};

use super::Engine;
use super::connection::{Card, Connection, End, EndId, Seat};
use crate::fabric::packet::{Body, Form, Packet};
use crate::fabric::{Event, Lanes};
use crate::time::Time;
use crate::topology::PortId;
use crate::workload::FlowId;

/// QPs 0 and 1 are for management.
const FIRST_QPN: u32 = 2;
const FLOW_LABELS: u32 = 1 << 20;
const FIRST_STREAM_PORT: u16 = 0x8000;
/// The packets by which a background stream may fall behind.
const STREAM_SLACK: u64 = 8;

#[derive(Clone, Copy)]
pub enum Sender {
    Qp(EndId),
    Stream(u32),
}

pub struct Hosts {
    connections: Vec<Option<Box<Connection>>>,
    /// For each class of each port, who may have something to send.
    turns: Vec<VecDeque<Sender>>,
    /// For each port, the classes that have someone in `turns`.
    ready: Vec<Lanes>,
    lanes: usize,
    next_qpn: Vec<u32>,
    pools: Vec<Pool>,
}

impl Hosts {
    pub fn new(connections: usize, nodes: usize, ports: usize, lanes: usize) -> Self {
        Self {
            connections: (0..connections).map(|_| None).collect(),
            turns: vec![VecDeque::new(); ports * lanes],
            ready: vec![0; ports],
            lanes,
            next_qpn: vec![FIRST_QPN; nodes],
            pools: (0..nodes).map(|_| Pool::default()).collect(),
        }
    }

    #[inline]
    pub fn connection(&self, id: EndId) -> Option<&Connection> {
        self.connections.get(id as usize / 2)?.as_deref()
    }

    /// The QP whose turn is likely to be next at a port.
    #[inline]
    pub fn next_qp(&self, port: PortId) -> Option<EndId> {
        let lane = self.ready[port as usize].checked_ilog2()?;
        match self.turns[port as usize * self.lanes + lane as usize].front()? {
            Sender::Qp(id) => Some(*id),
            Sender::Stream(_) => None,
        }
    }

    #[inline]
    fn wait_for_turn(&mut self, port: PortId, lane: u8, sender: Sender) {
        self.turns[port as usize * self.lanes + usize::from(lane)].push_back(sender);
        self.ready[port as usize] |= 1 << lane;
    }

    #[inline]
    fn next_turn(&mut self, port: PortId, lane: u8) -> Option<Sender> {
        let turns = &mut self.turns[port as usize * self.lanes + usize::from(lane)];
        let sender = turns.pop_front();
        if turns.is_empty() {
            self.ready[port as usize] &= !(1 << lane);
        }
        sender
    }
}

impl<'a> Engine<'a> {
    pub(super) fn start_flow(&mut self, now: Time, id: FlowId) {
        let flow = &self.case.plan.flows[id as usize];
        if self.hosts.connections[flow.connection as usize].is_none() {
            self.connect(now, id);
        }
        let posted = self.visit(now, flow.connection * 2, |end, _| {
            end.post(id, flow.bytes);
            true
        });
        posted.into_iter().for_each(|port| self.serve_host(now, port));
    }

    fn connect(&mut self, now: Time, id: FlowId) {
        let plan = &self.case.plan;
        let flow = &plan.flows[id as usize];
        let hosts = [flow.source, flow.destination];
        let qpns = hosts.map(|host| {
            self.hosts.next_qpn[usize::from(host)] += 1;
            Qpn::new(self.hosts.next_qpn[usize::from(host)] - 1)
        });
        let flow_label = self.rng.u32(1..FLOW_LABELS);
        let ends = [0, 1].map(|side| {
            let (id, host, peer) = (flow.connection * 2 + side as u32, hosts[side], hosts[1 - side]);
            let seat = Seat { id, port: self.fabric.host_port(host, peer, id), host, peer };
            let speed = self.case.topology.port(seat.port).cable.speed;
            let mut settings = Arc::clone(plan.groups[usize::from(flow.group)].settings_for(speed));
            if let Some(priority) = flow.priority.filter(|&priority| priority != settings.dscp / 8) {
                Arc::make_mut(&mut settings).dscp = priority * 8;
            }
            let (fabric, flows, pool) =
                (&mut self.fabric, &mut self.flows, &mut self.hosts.pools[usize::from(host)]);
            let mut card = Card { now, seat, fabric, flows, pool, ended: 0 };
            End::new(&mut card, &settings, [qpns[side], qpns[1 - side]], flow_label)
        });
        let remaining = plan.connections[flow.connection as usize];
        self.hosts.connections[flow.connection as usize] =
            Some(Box::new(Connection { ends, remaining, group: flow.group }));
    }

    /// Lets `act` at a QP, and then does what the core asks after every call. `act` says whether the QP may now
    /// have data to send. Returns the QP's port, unless the QP is gone.
    #[inline]
    fn visit(
        &mut self,
        now: Time,
        id: EndId,
        act: impl FnOnce(&mut End, &mut Card<'_, 'a>) -> bool,
    ) -> Option<PortId> {
        let connection = self.hosts.connections[id as usize / 2].as_deref_mut()?;
        let end = &mut connection.ends[id as usize % 2];
        let (seat, lane) = (end.seat, end.lane);
        let pool = &mut self.hosts.pools[usize::from(seat.host)];
        let mut card = Card { now, seat, fabric: &mut self.fabric, flows: &mut self.flows, pool, ended: 0 };
        let wants_turn = act(end, &mut card) && !end.is_ready && end.qp.send_backlog().0 > 0;
        if end.qp.has_control() {
            end.qp.transmit_control(card.instant(), &mut card);
        }
        end.is_ready |= wants_turn;
        let deadline =
            end.qp.deadline().map_or(Time::NEVER, |deadline| Time::from_nanos(deadline.as_nanos()));
        // A deadline that has passed is that of a paced packet, which is now only waiting for its turn.
        if deadline < end.armed && (deadline > now || !end.is_ready) {
            end.armed = deadline.max(Time::from_nanos(now.nanos() + 1));
            card.fabric.calendar.schedule(end.armed, Event::Timer(id));
        }
        connection.remaining -= card.ended;
        if connection.remaining == 0 {
            self.close(now, id / 2);
        } else if wants_turn {
            self.hosts.wait_for_turn(seat.port, lane, Sender::Qp(id));
        }
        Some(seat.port)
    }

    fn close(&mut self, now: Time, connection: u32) {
        let Some(mut connection) = self.hosts.connections[connection as usize].take() else { return };
        let has_failed = connection.ends[0].qp.state() == QpState::Error;
        for end in &mut connection.ends {
            self.flows.groups[usize::from(connection.group)].counters += end.qp.counters();
            if has_failed {
                // A receiver whose sender gave up may still hold packets, in buffers that its host must get back.
                let pool = &mut self.hosts.pools[usize::from(end.seat.host)];
                let (fabric, flows) = (&mut self.fabric, &mut self.flows);
                let mut card = Card { now, seat: end.seat, fabric, flows, pool, ended: 0 };
                end.qp
                    .modify(card.instant(), &QpAttributes::to(QpState::Reset), &mut card)
                    .expect("any QP can be reset");
                self.fabric.wake_when_free(now, end.seat.port);
            }
        }
    }

    /// Adds the counters of the QPs that are still open to their groups'.
    pub(super) fn collect_counters(&mut self) {
        for connection in self.hosts.connections.iter().flatten() {
            let group = &mut self.flows.groups[usize::from(connection.group)];
            connection.ends.iter().for_each(|end| group.counters += end.qp.counters());
        }
    }

    #[inline]
    pub(super) fn receive(&mut self, now: Time, packet: &Packet) {
        let body = self.fabric.deliver(now, packet);
        let Some(protocol) = body.protocol else {
            let group = self.case.plan.streams[body.receiver as usize].group;
            return self.flows.groups[usize::from(group)].placed += u64::from(body.payload_len);
        };
        let port = self.visit(now, body.receiver, |end, card| {
            end.receive(packet, &body, protocol, card);
            true
        });
        port.into_iter().for_each(|port| self.serve_host(now, port));
    }

    pub(super) fn timer(&mut self, now: Time, id: EndId) {
        let connection = self.hosts.connections[id as usize / 2].as_deref();
        if connection.is_some_and(|connection| connection.ends[id as usize % 2].armed == now) {
            let port = self.visit(now, id, |end, card| {
                end.armed = Time::NEVER;
                let is_due = end.qp.deadline().is_some_and(|deadline| deadline <= card.instant());
                if is_due {
                    end.qp.on_timer(card.instant(), card);
                }
                is_due
            });
            port.into_iter().for_each(|port| self.serve_host(now, port));
        }
    }

    /// Sends a host port's next packet, if it is free to.
    #[inline]
    pub(super) fn serve_host(&mut self, now: Time, id: PortId) {
        let port = &self.fabric.ports[id as usize];
        if !port.is_busy(now) {
            let mut hungry = self.hosts.ready[id as usize] & !port.paused & !port.waiting;
            while hungry != 0 {
                let lane = hungry.trailing_zeros() as u8;
                hungry &= hungry - 1;
                while let Some(sender) = self.hosts.next_turn(id, lane) {
                    if self.give_turn(now, id, sender) {
                        break;
                    }
                }
            }
            self.fabric.send_from_host(now, id);
        }
        let port = &self.fabric.ports[id as usize];
        if (self.hosts.ready[id as usize] | port.waiting) & !port.paused != 0 {
            self.fabric.wake_when_free(now, id);
        }
    }

    /// Says whether the sender queued a packet at this port.
    #[inline]
    fn give_turn(&mut self, now: Time, port: PortId, sender: Sender) -> bool {
        let id = match sender {
            Sender::Qp(id) => id,
            Sender::Stream(stream) => return self.send_stream(now, port, stream),
        };
        let mut sent = false;
        let seat = self.visit(now, id, |end, card| {
            end.is_ready = false;
            sent = end.seat.port == port && end.qp.transmit(card.instant(), card);
            sent || end.seat.port != port
        });
        // A QP that has moved to another of its host's ports waits there instead.
        seat.filter(|&seat| seat != port).into_iter().for_each(|seat| self.fabric.wake_when_free(now, seat));
        sent
    }

    /// Moves the QPs of hosts with several ports to those that the routes now use.
    pub(super) fn reseat(&mut self) {
        for end in self.hosts.connections.iter_mut().flatten().flat_map(|connection| &mut connection.ends) {
            end.seat.port = self.fabric.host_port(end.seat.host, end.seat.peer, end.seat.id);
        }
    }

    pub(super) fn stream_is_due(&mut self, now: Time, index: u32) {
        let stream = &self.case.plan.streams[index as usize];
        let port = self.fabric.host_port(stream.source, stream.destination, !index);
        let class = TrafficClass::new(stream.dscp, Ecn::NotEct);
        let lane = self.fabric.classify(class, self.fabric.priority_of(stream.dscp), Form::Ip);
        self.hosts.wait_for_turn(port, lane, Sender::Stream(index));
        self.serve_host(now, port);
    }

    fn send_stream(&mut self, now: Time, port: PortId, index: u32) -> bool {
        let stream = &self.case.plan.streams[index as usize];
        if now >= stream.stop {
            return false;
        }
        let packet = Packet {
            destination: stream.destination,
            size: self.fabric.framing.size(None, stream.payload.into()),
            traffic_class: TrafficClass::new(stream.dscp, Ecn::NotEct),
            priority: self.fabric.priority_of(stream.dscp),
            ..Packet::default()
        };
        let source_port = FIRST_STREAM_PORT | index as u16;
        let body = Body {
            receiver: index,
            source: stream.source,
            source_port,
            payload_len: stream.payload,
            ..Body::default()
        };
        self.fabric.inject(port, packet, body);
        // It keeps to its schedule through short waits, but does not make up for a long one.
        let gap = stream.speed.time_of(packet.size);
        let due = &mut self.streams_due[index as usize];
        *due = (*due + gap).max(now - gap.times(STREAM_SLACK));
        self.fabric.calendar.schedule(now.max(*due), Event::Stream(index));
        true
    }
}
