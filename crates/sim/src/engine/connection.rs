//! A pair of the protocol core's QPs, and the host that each of them sees.
//!
//! Memory moves no bytes: an address is a flow's number and an offset, and storing counts.

use std::sync::Arc;

use veroce_proto::{
    Access, Atomic, Completion, Event, Fault, Host, Incoming, Instant, Memory, Operation, Outgoing, Peering,
    Place, Pool, Qp, QpSpec, Remote, Route, SendRequest, Settings, Sge, Status,
};
use veroce_wire::{Header, Protocol, Qpn, Service};

use super::flows::Flows;
use crate::fabric::Fabric;
use crate::fabric::packet::{Body, Form, Packet, address};
use crate::limits;
use crate::time::Time;
use crate::topology::{NodeId, PortId};
use crate::workload::FlowId;

const OFFSET_BITS: u32 = limits::FLOW_BYTES.ilog2();
/// A longer flow is posted as several Writes.
const MESSAGE_BYTES: u64 = 1 << 30;
/// The id of a Write that is not its flow's last.
const PART: u64 = u64::MAX;
static ZEROS: [u8; 4096] = [0; 4096];

/// A QP: twice its connection's number, and one more for the receiver.
pub type EndId = u32;

pub struct Connection {
    pub ends: [End; 2],
    /// The flows that have yet to end on it.
    pub remaining: u32,
    pub group: u16,
}

pub struct End {
    pub seat: Seat,
    /// The earliest timer event that is pending.
    pub armed: Time,
    /// It is waiting for its turn at its port.
    pub is_ready: bool,
    pub lane: u8,
    pub qp: Qp,
}

/// Where a QP is.
#[derive(Clone, Copy)]
pub struct Seat {
    pub id: EndId,
    pub port: PortId,
    pub host: NodeId,
    pub peer: NodeId,
}

/// The surroundings of one QP during one call.
pub struct Card<'a, 'f> {
    pub now: Time,
    pub seat: Seat,
    pub fabric: &'a mut Fabric<'f>,
    pub flows: &'a mut Flows<'f>,
    pub pool: &'a mut Pool,
    /// The flows that ended during the call.
    pub ended: u32,
}

impl End {
    /// `qpns` are its own number and its peer's.
    pub fn new(card: &mut Card<'_, '_>, settings: &Arc<Settings>, qpns: [Qpn; 2], flow_label: u32) -> Self {
        let seat = card.seat;
        let mut qp = Qp::new(qpns[0], &QpSpec::new(Service::Rc).depth(u32::MAX), Arc::clone(settings));
        let mut route = Route::new(address(seat.host).into(), address(seat.peer).into());
        route.flow_label = flow_label;
        qp.connect(card.instant(), &Peering::new(route, qpns[1], settings.mtu), card)
            .expect("a new QP takes the attributes of a peering");
        let class = qp.envelope().traffic_class;
        let form = if settings.protocol == Protocol::RoceV1 { Form::NotIp } else { Form::Ip };
        let lane = card.fabric.classify(class, card.fabric.priority_of(class.dscp()), form);
        Self { seat, armed: Time::NEVER, is_ready: false, lane, qp }
    }

    pub fn post(&mut self, flow: FlowId, bytes: u64) {
        for offset in (0..bytes).step_by(MESSAGE_BYTES as usize) {
            let (address, len) = (u64::from(flow) << OFFSET_BITS | offset, MESSAGE_BYTES.min(bytes - offset));
            let id = if offset + len == bytes { flow.into() } else { PART };
            let sges = [Sge { address, len: len as u32, lkey: 0 }];
            let write = SendRequest::new(id, Operation::Write(Remote { address, rkey: 0 }), &sges);
            self.qp.post_send(&write).expect("a connected QP with room takes a Write");
        }
    }

    #[inline]
    pub fn receive(&mut self, packet: &Packet, body: &Body, protocol: Protocol, card: &mut Card<'_, '_>) {
        let trimmed = packet.form == Form::Trimmed;
        let header = if trimmed {
            Header::parse_trimmed(&body.headers)
        } else {
            Header::parse(protocol, &body.headers)
        };
        let header = header.expect("the headers were encoded by the same codec");
        let envelope = packet.envelope(body, protocol);
        let payload = &ZEROS[..if trimmed { 0 } else { body.payload_len.into() }];
        self.qp.receive(
            card.instant(),
            &Incoming { envelope: &envelope, header: &header, payload, trimmed },
            card,
        );
    }
}

impl Card<'_, '_> {
    #[inline]
    pub fn instant(&self) -> Instant {
        Instant::from_nanos(self.now.nanos())
    }
}

impl Memory for Card<'_, '_> {
    #[inline]
    fn locate(&mut self, _key: u32, address: u64, len: u32, _access: Access) -> Result<Place, Fault> {
        Ok(Place { address, len })
    }

    #[inline]
    fn store(&mut self, place: Place, _bytes: &[u8]) {
        self.flows.place(self.now, (place.address >> OFFSET_BITS) as FlowId, place.len, self.fabric);
    }

    fn atomic(&mut self, _place: Place, _atomic: Atomic) -> u64 {
        unreachable!("flows are Writes")
    }
}

impl Host for Card<'_, '_> {
    #[inline]
    fn send(&mut self, Outgoing { envelope, header, payload }: Outgoing<'_>) {
        let (protocol, payload_len) = (envelope.protocol, payload.len());
        let mut body = Body {
            receiver: self.seat.id ^ 1,
            protocol: Some(protocol),
            source: self.seat.host,
            source_port: envelope.source_port,
            payload_len: payload_len as u16,
            ..Body::default()
        };
        header.encode(protocol, payload_len, &mut body.headers);
        let packet = Packet {
            destination: self.seat.peer,
            size: self.fabric.framing.size(Some(protocol), header.packet_len(protocol, payload_len)),
            traffic_class: envelope.traffic_class,
            priority: self.fabric.priority_of(envelope.traffic_class.dscp()),
            form: match protocol {
                Protocol::RoceV1 => Form::NotIp,
                Protocol::Veroce if payload_len > 0 => Form::Trimmable,
                _ => Form::Ip,
            },
            ..Packet::default()
        };
        self.fabric.inject(self.seat.port, packet, body);
    }

    fn complete(&mut self, completion: Completion) {
        if completion.id != PART {
            self.flows.end(
                self.now,
                completion.id as FlowId,
                completion.status == Status::Success,
                self.fabric,
            );
            self.ended += 1;
        }
    }

    /// A failure also shows in the completions, which is where a flow learns of it.
    fn notify(&mut self, _event: Event) {}

    fn pool(&mut self) -> &mut Pool {
        self.pool
    }
}
