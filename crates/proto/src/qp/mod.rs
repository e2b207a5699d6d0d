//! A queue pair, and the gate that every packet passes before its transport sees it.

/// The context of a call, borrowed apart from the transport and the queues.
macro_rules! cx {
    ($self:ident, $now:ident, $host:ident) => {
        &mut Cx { now: $now, host: &mut *$host, link: &$self.link, counters: &mut $self.counters }
    };
}

mod access;
mod assembler;
mod go_back_n;
mod idle;
mod link;
mod receive_queue;
mod request;
mod retry;
mod selective;
mod send_queue;
mod states;
mod transport;
mod unreliable;

use std::sync::Arc;

use idle::IdleWatch;
pub(crate) use link::{Cx, Link};
use receive_queue::ReceiveQueue;
use send_queue::SendQueue;
use transport::Transport;
use veroce_wire::{DEFAULT_PKEY, Envelope, Header, Qpn, Service};

use crate::congestion::CongestionStatus;
use crate::time::earliest;
use crate::{
    Counters, Crowd, Event, Flight, Host, Incoming, Instant, Payload, PostError, QpAttributes, QpSpec,
    QpState, ReceiveRequest, SendRequest, Settings, Status,
};

/// The bit of a P_Key that gives full membership. The others name the partition.
const FULL_MEMBER: u16 = 0x8000;

#[derive(Debug)]
struct Queues {
    sends: SendQueue,
    receives: ReceiveQueue,
}

/// A queue pair.
///
/// After giving it anything (a request, a packet, a timeout), call [`transmit`](Self::transmit) until that
/// returns false, [`transmit_control`](Self::transmit_control) if it [`has_control`](Self::has_control), and
/// [`on_timer`](Self::on_timer) when its [`deadline`](Self::deadline) comes.
#[derive(Debug)]
pub struct Qp {
    state: QpState,
    link: Link,
    transport: Transport,
    queues: Queues,
    counters: Counters,
    spec: QpSpec,
    attributes: QpAttributes,
    /// The event that is due when the first packet arrives, or when draining ends.
    awaited_event: Option<Event>,
    /// In the error state: the acknowledgment to repeat for a peer that missed it.
    last_ack: Option<Box<Header>>,
    idle: IdleWatch,
    messages_before: u32,
}

impl Qp {
    /// A QP in the reset state.
    pub fn new(qpn: Qpn, spec: &QpSpec, settings: Arc<Settings>) -> Self {
        let attributes = QpAttributes::to(QpState::Reset);
        Self {
            state: QpState::Reset,
            link: Link::new(qpn, spec.service, settings, &attributes),
            transport: Transport::Closed,
            queues: Queues { sends: SendQueue::new(spec), receives: ReceiveQueue::new(spec) },
            counters: Counters::default(),
            spec: *spec,
            attributes,
            awaited_event: None,
            last_ack: None,
            idle: IdleWatch::default(),
            messages_before: 0,
        }
    }

    /// Numbers messages as if `messages` had gone before, so that a test can reach the wrap. Both ends must agree.
    #[doc(hidden)]
    pub fn with_messages_before(self, messages: u32) -> Self {
        Self { messages_before: messages, ..self }
    }

    /// Its number.
    #[inline]
    pub fn qpn(&self) -> Qpn {
        self.link.qpn
    }

    /// Its state.
    #[inline]
    pub fn state(&self) -> QpState {
        self.state
    }

    /// What it was created with.
    pub fn spec(&self) -> &QpSpec {
        &self.spec
    }

    /// Its state, and every attribute that has been set.
    pub fn attributes(&self) -> QpAttributes {
        QpAttributes {
            state: Some(self.state),
            protocol: Some(self.link.envelope.protocol),
            ..self.attributes
        }
    }

    /// The network headers of its packets, once it is connected.
    #[inline]
    pub fn envelope(&self) -> &Envelope {
        &self.link.envelope
    }

    /// Its settings.
    pub fn settings(&self) -> &Arc<Settings> {
        &self.link.settings
    }

    /// Its running totals.
    #[inline]
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// Its window, its rate and its paths.
    pub fn congestion(&self, now: Instant) -> CongestionStatus {
        self.transport.congestion().map(|congestion| congestion.status(now)).unwrap_or_default()
    }

    /// The send requests that are not complete, and how many of them have yet to start.
    #[inline]
    pub fn send_backlog(&self) -> (usize, usize) {
        let sends = &self.queues.sends;
        (sends.len(), sends.len() - sends.started())
    }

    /// Whether its only send request has yet to start, and is one packet.
    pub fn has_lone_packet(&self) -> bool {
        let is_short = |request: &request::Request| request.len <= self.link.mtu.bytes();
        self.send_backlog() == (1, 1) && self.queues.sends.iter().all(is_short)
    }

    /// Whether it has sent all that it must before it can say that it has drained.
    pub fn is_draining(&self) -> bool {
        self.state == QpState::Draining && self.queues.sends.started() > 0
    }

    /// Whether any request that is not complete names this lkey.
    pub fn uses_key(&self, lkey: u32) -> bool {
        let lists = self
            .queues
            .sends
            .iter()
            .map(|request| request.sges())
            .chain(self.queues.receives.iter().map(ReceiveRequest::sges));
        lists.flatten().any(|sge| sge.lkey == lkey)
    }

    /// Changes its settings while it runs. Congestion control starts afresh if its own have changed.
    pub fn configure(&mut self, settings: Arc<Settings>) {
        let shape = |link: &Link| (link.cc().clone(), link.path_count(), link.settings.path_mode);
        let before = shape(&self.link);
        self.link = Link::new(self.link.qpn, self.spec.service, settings, &self.attributes);
        if shape(&self.link) != before {
            self.transport.reconfigure(&self.link);
        }
    }

    /// Tells it of the other QPs that send to its receiver, before a [`transmit`](Self::transmit).
    #[inline]
    pub fn set_crowd(&mut self, crowd: Crowd) {
        self.link.crowd = crowd;
    }

    /// Its own part in that crowd.
    #[inline]
    pub fn flight(&self) -> Flight {
        self.transport.congestion().map(|congestion| congestion.flight(&self.link)).unwrap_or_default()
    }

    /// Checks that `post_send` would take this request, if the queue had room.
    pub fn check_send(&self, request: &SendRequest<'_>) -> Result<(), PostError> {
        self.check_can_send()?;
        self.queues.sends.check(request).map(drop)
    }

    #[inline]
    fn check_can_send(&self) -> Result<(), PostError> {
        match self.state {
            QpState::Reset | QpState::Init | QpState::ReadyToReceive => {
                Err(PostError::State(self.state, QpState::ReadyToSend))
            }
            _ => Ok(()),
        }
    }

    /// Queues a send request. In an error state, the next `transmit` flushes it.
    #[inline]
    pub fn post_send(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        self.check_can_send()?;
        self.queues.sends.post(request)
    }

    /// Queues a receive request. In the error state, the next `transmit` flushes it.
    #[inline]
    pub fn post_receive(&mut self, request: ReceiveRequest) -> Result<(), PostError> {
        if self.state == QpState::Reset {
            return Err(PostError::State(self.state, QpState::Init));
        }
        self.queues.receives.post(request)
    }

    /// Takes a packet that is addressed to it.
    #[inline]
    pub fn receive(&mut self, now: Instant, packet: &Incoming<'_>, host: &mut impl Host) {
        let (bth, ours, theirs) = (&packet.header.bth, &self.link.envelope, packet.envelope);
        let service = self.spec.service;
        let counters = &mut self.counters;
        if matches!(self.state, QpState::Reset | QpState::Init) {
            return counters.dropped_state += 1;
        }
        if service != Service::Ud && (theirs.source != ours.destination || theirs.destination != ours.source)
        {
            return counters.dropped_stranger += 1;
        }
        if theirs.protocol != ours.protocol {
            return counters.dropped_protocol += 1;
        }
        if bth.pkey | FULL_MEMBER != DEFAULT_PKEY {
            return counters.dropped_key += 1;
        }
        // Congestion signals name no service, and only RC acts on them.
        if bth.opcode.service().unwrap_or(Service::Rc) != service {
            return counters.dropped_malformed += 1;
        }
        if self.state == QpState::Error {
            counters.dropped_state += 1;
            if let Some(ack) =
                self.last_ack.as_deref().filter(|_| bth.opcode.kind().is_request() && bth.ack_request)
            {
                cx!(self, now, host).send(theirs.source_port, ack, Payload::NONE);
            }
            return;
        }
        if self.awaited_event.take_if(|event| *event == Event::Established).is_some() {
            host.notify(Event::Established);
        }
        let outcome = self.transport.receive(cx!(self, now, host), &mut self.queues, packet);
        self.settle(now, outcome, host);
    }

    /// Sends one burst of data, if it has any that its window and its pace allow. Returns whether it did.
    #[inline]
    pub fn transmit(&mut self, now: Instant, host: &mut impl Host) -> bool {
        if matches!(self.state, QpState::Error | QpState::SendError) {
            self.queues.sends.flush(cx!(self, now, host), None);
            if self.state == QpState::Error {
                self.queues.receives.flush(cx!(self, now, host), Status::Flushed);
            }
            return false;
        }
        let outcome = self.transport.transmit(cx!(self, now, host), &mut self.queues);
        self.settle(now, outcome.map(drop), host);
        self.watch_for_idleness(now);
        outcome == Ok(true)
    }

    /// Whether it owes acknowledgments or congestion signals.
    #[inline]
    pub fn has_control(&self) -> bool {
        self.transport.has_control()
    }

    /// Sends the acknowledgments and congestion signals that it owes. Right after a `transmit` at the same
    /// instant, they leave from that burst's port where they can, and so can share its batch.
    #[inline]
    pub fn transmit_control(&mut self, now: Instant, host: &mut impl Host) {
        self.transport.transmit_control(cx!(self, now, host));
        self.watch_for_idleness(now);
    }

    #[inline]
    fn watch_for_idleness(&mut self, now: Instant) {
        if self.transport.congestion().is_some() {
            self.idle.watch(now, &self.counters, &self.link.settings.platform);
        }
    }

    /// When it next needs `on_timer`.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        earliest([self.transport.deadline(&self.link, &self.queues), self.idle.deadline])
    }

    /// Acts on the timers that are due. Calling it early is harmless.
    pub fn on_timer(&mut self, now: Instant, host: &mut impl Host) {
        if self.idle.on_timer(now, &self.counters, &self.link.settings.platform) {
            self.transport.tidy();
        }
        let outcome = self.transport.on_timer(cx!(self, now, host), &self.queues);
        self.settle(now, outcome, host);
    }
}
