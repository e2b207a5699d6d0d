//! A queue pair: its states, and the gate that every packet passes before its transport sees it.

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
use crate::{
    Counters, Crowd, Event, Failure, Flight, Host, Incoming, Instant, ModifyError, Payload, Peering,
    PostError, QpAttributes, QpSpec, QpState, ReceiveRequest, SendRequest, Settings, Status,
};

/// Nothing resends the last acknowledgment of a QP that is going, so it goes out this often, on as many paths.
const FAREWELL_COPIES: usize = 3;
/// The bit of a P_Key that gives full membership. The others name the partition.
const FULL_MEMBER: u16 = 0x8000;

#[derive(Debug)]
struct Queues {
    sends: SendQueue,
    receives: ReceiveQueue,
}

#[inline]
fn earliest<const N: usize>(times: [Option<Instant>; N]) -> Option<Instant> {
    times.into_iter().flatten().min()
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

/// The context of a call, borrowed apart from the transport and the queues.
macro_rules! cx {
    ($self:ident, $now:ident, $host:ident) => {
        &mut Cx { now: $now, host: &mut *$host, link: &$self.link, counters: &mut $self.counters }
    };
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
    pub fn flight(&self, now: Instant) -> Flight {
        self.transport.congestion().map(|congestion| congestion.flight(now, &self.link)).unwrap_or_default()
    }

    /// Takes a new RC or UC QP to RTS.
    pub fn connect(
        &mut self,
        now: Instant,
        peering: &Peering,
        host: &mut impl Host,
    ) -> Result<(), ModifyError> {
        peering.steps(self.spec.service).iter().try_for_each(|step| self.modify(now, step, host))
    }

    /// Changes its state or its attributes. An error changes nothing. Move a QP to reset before dropping it, so
    /// that its last acknowledgment goes out and its buffers go back to the pool.
    pub fn modify(
        &mut self,
        now: Instant,
        changes: &QpAttributes,
        host: &mut impl Host,
    ) -> Result<(), ModifyError> {
        let (from, to) = (self.state, changes.check(self.spec.service, self.state)?);
        if to == QpState::Reset {
            self.say_farewell(now, host);
            self.transport.close(host);
            let fresh = Self::new(self.qpn(), &self.spec, Arc::clone(&self.link.settings));
            *self = Self { counters: self.counters, ..fresh };
            return Ok(());
        }
        if to == QpState::Error {
            self.close(now, None, host);
            return Ok(());
        }
        // The protocol is fixed when the transport is made.
        let is_fixed = !matches!(from, QpState::Reset | QpState::Init);
        self.attributes
            .update(&QpAttributes { protocol: changes.protocol.filter(|_| !is_fixed), ..*changes });
        self.link =
            Link::new(self.link.qpn, self.spec.service, Arc::clone(&self.link.settings), &self.attributes);
        self.state = to;
        self.queues.sends.is_open = to == QpState::ReadyToSend;
        self.awaited_event = match (from, to) {
            (QpState::Init, QpState::ReadyToReceive) => {
                self.attributes.protocol = Some(self.link.envelope.protocol);
                self.transport =
                    Transport::new(&self.link, changes.receive_psn.unwrap_or_default(), self.messages_before);
                (self.spec.service != Service::Ud).then_some(Event::Established)
            }
            (QpState::ReadyToReceive, QpState::ReadyToSend) => {
                let first = changes.send_psn.unwrap_or_default();
                self.queues.sends.number_from(first, self.messages_before);
                self.transport.begin_sending(first, self.messages_before);
                None
            }
            (QpState::ReadyToSend, QpState::Draining) => {
                (changes.notify_drained == Some(true)).then_some(Event::Drained)
            }
            (QpState::Draining, QpState::Draining) => self.awaited_event,
            _ => None,
        };
        self.settle(now, Ok(()), host);
        Ok(())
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

    /// Acknowledges all that it has taken, for a QP or a process that is about to go.
    pub fn say_farewell(&mut self, now: Instant, host: &mut impl Host) {
        let cx = cx!(self, now, host);
        let acks = self.transport.last_acks(cx, None);
        for ack in acks.iter().flatten().chain(self.last_ack.as_deref()) {
            for copy in 0..FAREWELL_COPIES {
                cx.send(cx.link.port(copy % cx.link.path_count()), ack, Payload::NONE);
            }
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

    #[inline]
    fn settle(&mut self, now: Instant, outcome: Result<(), Failure>, host: &mut impl Host) {
        match outcome {
            Err(failure) => self.fail(now, failure, host),
            Ok(()) if self.awaited_event == Some(Event::Drained) && !self.is_draining() => {
                self.awaited_event = None;
                host.notify(Event::Drained);
            }
            Ok(()) => {}
        }
    }

    #[cold]
    fn fail(&mut self, now: Instant, failure: Failure, host: &mut impl Host) {
        host.notify(Event::Failed(failure));
        if self.spec.service != Service::Rc && !failure.is_responders() {
            (self.state, self.queues.sends.is_open) = (QpState::SendError, false);
            return self.queues.sends.flush(cx!(self, now, host), Some(failure));
        }
        self.close(now, Some(failure), host);
    }

    /// Enters the error state.
    fn close(&mut self, now: Instant, failure: Option<Failure>, host: &mut impl Host) {
        if std::mem::replace(&mut self.state, QpState::Error) == QpState::Error {
            return;
        }
        let (responders, requesters) =
            (failure.filter(Failure::is_responders), failure.filter(|failure| !failure.is_responders()));
        let cx = cx!(self, now, host);
        let acks = self.transport.last_acks(cx, responders.map(|failure| failure.nak()));
        acks.iter().flatten().for_each(|ack| cx.send(cx.link.envelope.source_port, ack, Payload::NONE));
        self.last_ack = acks[0].map(Box::new);
        self.transport.close(cx.host);
        self.awaited_event = None;
        self.queues.sends.is_open = false;
        self.queues.sends.flush(cx, requesters);
        self.queues.receives.flush(cx, responders.map_or(Status::Flushed, |failure| failure.status()));
        if self.spec.shared_receive {
            host.notify(Event::LastReceiveTaken);
        }
    }
}
