//! An endpoint with one QP on its host, driven as a device drives it.

use std::sync::Arc;

use veroce_proto::congestion::CongestionStatus;
use veroce_proto::{
    Access, Defer, Endpoint, Event, Failure, Incoming, IncomingTrain, Instant, ModifyError, Mtu, Operation,
    PostError, Qp, QpAttributes, QpId, QpState, ReceiveRequest, Remote, SendRequest, Sge, Status, Train,
};
use veroce_wire::{Header, Packet, Protocol, Service, Template};

use super::host::CheckedHost;
use super::{Frame, Region, Setup, Side};

/// The key that opens all of a node's memory to everything.
pub const ALL: u32 = 1;
pub const QKEY: u32 = 0x1234;

pub struct Node {
    pub endpoint: Endpoint<()>,
    pub id: QpId,
    pub host: CheckedHost,
    /// Its process has stopped: it hears nothing, and no timer runs.
    pub is_gone: bool,
    /// How many trains it has taken, or `None` if it is offered none.
    pub trains: Option<u32>,
    /// Where the next buffer that a conversation asks for starts.
    free: u64,
    next_id: u64,
}

impl Node {
    pub fn new(side: Side, setup: &Setup) -> Self {
        let mut bytes = vec![0; setup.memory];
        fastrand::Rng::with_seed(side as u64).fill(&mut bytes);
        let mut host = CheckedHost::new(side, bytes);
        host.regions.insert(ALL, Region { start: 0, len: setup.memory as u64, access: Access::FULL });
        let mut spec = setup.spec;
        spec.shared_receive |= spec.service == Service::Xrc && side == Side::B;
        let qp = Qp::new(side.qpn(), &spec, Arc::new(setup.settings.clone()));
        let mut endpoint = Endpoint::default();
        let id = endpoint.insert(qp.with_messages_before(setup.messages_before), ());
        Self { endpoint, id, host, is_gone: false, trains: Some(0), free: 0, next_id: 0 }
    }

    pub fn qp(&self) -> &Qp {
        self.endpoint.qp(self.id)
    }

    pub fn congestion(&self, now: Instant) -> CongestionStatus {
        self.endpoint.congestion(now, self.id)
    }

    pub fn transmit(&mut self, now: Instant) {
        if self.is_gone {
            return;
        }
        while self.endpoint.transmit(now, &mut self.host) {}
        self.endpoint.transmit_control(now, Defer::None, &mut self.host);
        assert!(!self.qp().has_control(), "a QP still owes control packets after sending them");
        let has_work = self.qp().state() == QpState::ReadyToSend && self.qp().send_backlog().0 > 0;
        assert!(!has_work || self.deadline().is_some(), "a QP has work and no deadline");
    }

    pub fn receive(&mut self, now: Instant, frame: &Frame) {
        let envelope = &frame.envelope;
        let trimmed = self.qp().is_trimmed(envelope);
        let parsed = if trimmed {
            Header::parse_trimmed(&frame.bytes).map(|header| Packet { header, payload: &[] })
        } else {
            Packet::parse(envelope.protocol, &frame.bytes)
        };
        if let Ok(Packet { header, payload }) = parsed
            && !self.is_gone
        {
            let packet = Incoming::new(envelope, &header, payload).trimmed(trimmed);
            self.endpoint.receive(now, self.id, &packet, &mut self.host);
        }
    }

    /// Offers the trains among packets that came together, and receives the rest one by one.
    pub fn receive_batch(&mut self, now: Instant, mut frames: &[Frame]) {
        while let Some(first) = frames.first() {
            let taken = self.offer_train(now, frames).unwrap_or_else(|| {
                self.receive(now, first);
                1
            });
            frames = &frames[taken..];
        }
    }

    /// Returns how many of the first frames the QP took as a train.
    fn offer_train(&mut self, now: Instant, frames: &[Frame]) -> Option<usize> {
        let Frame { envelope, bytes, .. } = &frames[0];
        let is_open = self.trains.is_some() && !self.is_gone && !self.qp().is_trimmed(envelope);
        let Packet { header: mut first, payload } = Packet::parse(envelope.protocol, bytes).ok()?;
        let mtu = Mtu::new(payload.len() as u32)
            .filter(|_| is_open && envelope.protocol == Protocol::Veroce && Train::can_hold(&first))?;
        let (template, mut joined, mut packets) = (Template::new(&first, mtu.bytes()), Vec::new(), 0);
        for frame in frames.iter().take_while(|it| it.envelope == *envelope && it.bytes.len() == bytes.len())
        {
            let Some(asks) = template.predicts(packets, &frame.bytes) else { break };
            joined.extend_from_slice(&frame.bytes);
            (first.bth.ack_request, packets) = (asks, packets + 1);
            if asks {
                break;
            }
        }
        let (train, stride) = (Train { envelope, first: &first, mtu, packets }, bytes.len());
        let bytes = joined.get(template.header_len()..).filter(|_| packets > 1)?;
        let train = IncomingTrain { train, bytes, stride };
        self.endpoint.receive_train(now, self.id, &train, &mut self.host).then(|| {
            self.trains = self.trains.map(|count| count + 1);
            packets as usize
        })
    }

    pub fn deadline(&mut self) -> Option<Instant> {
        Instant::earliest([self.endpoint.exact_deadline(), self.host.paging.due]).filter(|_| !self.is_gone)
    }

    pub fn run_timers(&mut self, now: Instant) {
        if self.host.paging.due.take_if(|due| *due <= now).is_some() {
            self.host.paging.bring_in();
            self.endpoint.on_paged_in(now, self.id, &mut self.host);
            self.transmit(now);
        }
        // What has just arrived for one PSN space may bring the other's timeout forward, so it takes two rounds.
        for _ in 0..2 {
            if self.deadline().is_some_and(|due| due <= now) {
                self.endpoint.on_timer(now, &mut self.host);
                self.transmit(now);
            }
        }
        assert!(self.deadline().is_none_or(|due| due > now), "on_timer left a deadline in the past");
    }

    pub fn modify(&mut self, now: Instant, changes: &QpAttributes) -> Result<(), ModifyError> {
        self.endpoint.modify(now, self.id, changes, &mut self.host)
    }

    pub fn try_post(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        self.endpoint.post_send(self.id, request)
    }

    /// The next `len` bytes of its memory.
    pub fn buffer(&mut self, len: u32) -> Sge {
        self.free += u64::from(len);
        Sge { address: self.free - u64::from(len), len, lkey: ALL }
    }

    /// Posts a request whose id counts from 0.
    pub fn post_request(&mut self, mut request: SendRequest<'_>) {
        request.id = self.next_id;
        self.next_id += 1;
        self.try_post(&request).unwrap();
    }

    /// Posts `operation` on the next `len` bytes.
    pub fn post(&mut self, operation: Operation, len: u32) -> Sge {
        let sge = self.buffer(len);
        self.post_request(SendRequest::new(0, operation, &[sge]));
        sge
    }

    /// The place in the peer that matches the next buffer here.
    pub fn opposite(&self) -> Remote {
        Remote { address: self.free, rkey: ALL }
    }

    pub fn post_write(&mut self, len: u32) -> Sge {
        self.post(Operation::Write(self.opposite()), len)
    }

    pub fn post_read(&mut self, len: u32) -> Sge {
        self.post(Operation::Read(self.opposite()), len)
    }

    pub fn post_send(&mut self, len: u32) -> Sge {
        self.post(Operation::Send, len)
    }

    /// Posts a receive request, to the shared queue if the QP uses one. Its id is its address.
    pub fn post_receive(&mut self, len: u32) -> Sge {
        let sge = self.buffer(len);
        self.offer(ReceiveRequest::new(sge.address, &[sge]));
        sge
    }

    pub fn offer(&mut self, request: ReceiveRequest) {
        if self.qp().spec().shared_receive {
            self.host.shared_receives.push_back(request);
        } else {
            self.endpoint.post_receive(self.id, request).unwrap();
        }
    }

    pub fn register(&mut self, key: u32, start: u64, len: u64, access: Access) -> Remote {
        self.host.regions.insert(key, Region { start, len, access });
        Remote { address: start, rkey: key }
    }

    pub fn at(&self, sge: Sge) -> &[u8] {
        &self.host.bytes[sge.address as usize..][..sge.len as usize]
    }

    pub fn statuses(&self) -> Vec<Status> {
        self.host.completions.iter().map(|completion| completion.status).collect()
    }

    pub fn failure(&self) -> Option<Failure> {
        self.host
            .events
            .iter()
            .find_map(|event| if let Event::Failed(failure) = event { Some(*failure) } else { None })
    }
}
