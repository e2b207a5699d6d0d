//! A queue pair, and the gate that every packet passes before its transport sees it.

/// The context of a call, borrowed apart from the transport and the queues.
macro_rules! cx {
    ($self:ident, $now:ident, $peer:ident, $host:ident) => {
        &mut Cx {
            now: $now,
            host: &mut *$host,
            link: &$self.link,
            peer: &mut *$peer,
            counters: &mut $self.counters,
        }
    };
}

mod access;
mod answer;
mod assembler;
mod echo;
mod go_back_n;
mod host_wait;
mod idle;
mod link;
mod paging;
mod receive_queue;
mod request;
mod retry;
mod selective;
mod send_queue;
mod states;
mod transport;
mod unreliable;

use std::sync::Arc;

use host_wait::HostWait;
use idle::IdleWatch;
use link::Cx;
pub(crate) use link::{Link, PeerKey};
use receive_queue::ReceiveQueue;
use send_queue::SendQueue;
use transport::{Heard, Transport};
use veroce_wire::{DEFAULT_PKEY, Ecn, Envelope, Header, Psn, Qpn, Service};

use crate::congestion::CongestionStatus;
use crate::peer::Peer;
use crate::time::earliest;
use crate::{
    Counters, Event, Host, Incoming, IncomingTrain, Instant, Payload, PostError, QpAttributes, QpSpec,
    QpState, ReceiveRequest, SendRequest, Settings, Status, Train,
};

/// The bit of a P_Key that gives full membership. The others name the partition.
const FULL_MEMBER: u16 = 0x8000;

/// A QP with no more than this many packets ready has a short message: a request or two, and perhaps a flag.
const SHORT_PACKETS: u32 = 4;

/// What a QP has ready to send, in the order in which the scheduler serves it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    /// What no window holds: a probe after a timeout, or packets that nothing acknowledges.
    Unwindowed,
    Short,
    Bulk,
}

impl Demand {
    #[inline]
    fn for_packets(count: u32) -> Option<Self> {
        match count {
            0 => None,
            1..=SHORT_PACKETS => Some(Self::Short),
            _ => Some(Self::Bulk),
        }
    }
}

#[derive(Debug)]
struct Queues {
    sends: SendQueue,
    receives: ReceiveQueue,
}

/// A queue pair. It runs inside an [`Endpoint`](crate::Endpoint).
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
    /// In the error state: the PSN that its transport expected.
    last_expected: Psn,
    host_wait: Option<Box<HostWait>>,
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
            last_expected: Psn::default(),
            host_wait: None,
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

    /// The same, with the PSNs that it has come to in place of its first ones.
    #[doc(hidden)]
    pub fn current_attributes(&self) -> QpAttributes {
        let mut now = self.attributes();
        now.send_psn = now.send_psn.and(Some(self.queues.sends.next_psn()));
        now.receive_psn = now.receive_psn.and(self.transport.expected().or(Some(self.last_expected)));
        now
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

    /// How long it waits for a silent peer, unless for ever.
    pub fn patience(&self) -> Option<std::time::Duration> {
        self.link.patience.map(Into::into)
    }

    pub(crate) fn congestion(&self, now: Instant, peer: &Peer) -> CongestionStatus {
        if self.transport.is_reliable() { peer.status(now, &self.link) } else { CongestionStatus::default() }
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

    /// Its path MTU, once it is connected.
    #[inline]
    pub fn path_mtu(&self) -> Option<crate::Mtu> {
        self.attributes.mtu
    }

    /// The receive requests that it holds.
    pub fn receives(&self) -> impl Iterator<Item = &ReceiveRequest> {
        self.queues.receives.iter()
    }

    /// The lkeys that its requests name, until they are complete.
    pub fn keys_in_use(&self) -> impl Iterator<Item = u32> {
        let sends = self.queues.sends.iter().map(|request| request.sges());
        sends.chain(self.queues.receives.iter().map(ReceiveRequest::sges)).flatten().map(|sge| sge.lkey)
    }

    /// Whether it has taken requests from this XRC shared receive queue, for messages that are not yet complete.
    pub fn holds_receives_of(&self, xrc_srq: u32) -> bool {
        self.queues.receives.holds_any_of(xrc_srq)
    }

    /// Whether a packet for it is one that a switch has trimmed. Only the DSCP tells, since some switches leave a
    /// part of the payload.
    #[inline]
    pub fn is_trimmed(&self, envelope: &Envelope) -> bool {
        Some(envelope.traffic_class.dscp()) == self.link.trimmed_dscp
    }

    /// Changes its settings while it runs. Returns whether those of its congestion control have changed.
    pub(crate) fn configure(&mut self, settings: Arc<Settings>) -> bool {
        let before = self.link.shape();
        self.link = Link::new(self.link.qpn, self.spec.service, settings, &self.attributes);
        self.link.shape() != before
    }

    pub(crate) fn peer_key(&self) -> Option<Box<PeerKey>> {
        self.transport.is_reliable().then(|| self.link.peer_key()).flatten().map(Box::new)
    }

    /// Gives back the room that its flight takes in the peer's window.
    pub(crate) fn forget_flight(&mut self, peer: &mut Peer) {
        self.transport.forget_flight(peer);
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

    #[inline]
    pub(crate) fn post_send(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        self.check_can_send()?;
        self.queues.sends.post(request)
    }

    #[inline]
    pub(crate) fn post_receive(&mut self, request: ReceiveRequest) -> Result<(), PostError> {
        if self.state == QpState::Reset {
            return Err(PostError::State(self.state, QpState::Init));
        }
        self.queues.receives.post(request)
    }

    /// Takes a packet that is addressed to it. Returns whether it took notice.
    #[inline]
    pub(crate) fn receive(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        peer: &mut Peer,
        host: &mut impl Host,
    ) -> bool {
        let (bth, is_in_error) = (&packet.header.bth, self.state == QpState::Error);
        match self.screen(packet) {
            Some(refusals) => *refusals += 1,
            None if !is_in_error => return self.take(now, packet, peer, host),
            None => {
                if let Some(ack) =
                    self.last_ack.as_deref().filter(|_| bth.opcode.kind().is_request() && bth.ack_request)
                {
                    cx!(self, now, peer, host).send(packet.envelope.source_port, ack, Payload::NONE);
                }
                self.counters.dropped_state += 1;
            }
        }
        false
    }

    /// Whether a train is next in order. One that is not is sure to be declined.
    #[inline]
    pub fn expects(&self, train: &Train<'_>) -> bool {
        matches!(&self.transport, Transport::Selective(rc) if rc.expects(train))
    }

    /// Takes a whole train, or else leaves its packets to be received one by one. Returns which.
    #[inline]
    pub(crate) fn receive_train(
        &mut self,
        now: Instant,
        incoming: &IncomingTrain<'_>,
        peer: &mut Peer,
        host: &mut impl Host,
    ) -> bool {
        let train = &incoming.train;
        let is_usual = Train::can_hold(train.first)
            && train.mtu == self.link.mtu
            && train.envelope.traffic_class.ecn() != Ecn::Ce
            && self.state != QpState::Error
            && self.host_wait.is_none()
            && self.screen(&incoming.leader()).is_none();
        match &mut self.transport {
            Transport::Selective(rc) if is_usual => {
                rc.receive_train(cx!(self, now, peer, host), &mut self.queues, incoming)
            }
            _ => false,
        }
    }

    /// The counter of the reason why a packet is not for this QP, if there is one.
    #[inline]
    fn screen(&mut self, packet: &Incoming<'_>) -> Option<&mut u64> {
        let (bth, ours, theirs) = (&packet.header.bth, &self.link.envelope, packet.envelope);
        let service = self.spec.service;
        let counters = &mut self.counters;
        let is_stranger = theirs.source != ours.destination || theirs.destination != ours.source;
        Some(match () {
            () if matches!(self.state, QpState::Reset | QpState::Init) => &mut counters.dropped_state,
            () if service != Service::Ud && is_stranger => &mut counters.dropped_stranger,
            () if theirs.protocol != ours.protocol => &mut counters.dropped_protocol,
            () if bth.pkey | FULL_MEMBER != DEFAULT_PKEY => &mut counters.dropped_key,
            // Congestion signals name no service, and only RC and XRC act on them.
            () if bth.opcode.service().map_or(!service.is_reliable(), |named| named != service) => {
                &mut counters.dropped_malformed
            }
            () => return None,
        })
    }

    #[inline]
    fn take(&mut self, now: Instant, packet: &Incoming<'_>, peer: &mut Peer, host: &mut impl Host) -> bool {
        if self.host_wait.is_some() && self.holds_back(now, packet, peer, host) {
            return true;
        }
        let cx = cx!(self, now, peer, host);
        let outcome = match paging::request_awaits(cx, packet) && self.state != QpState::Error {
            true => Ok(Heard::Paging),
            false => self.transport.receive(cx, &mut self.queues, packet),
        };
        match outcome {
            Ok(Heard::Refused) => return false,
            Ok(heard @ (Heard::Flushing | Heard::Paging)) => self.wait_for_host(packet, heard, host.pool()),
            _ => {}
        }
        if self.awaited_event.take_if(|event| *event == Event::Established).is_some() {
            host.notify(Event::Established);
        }
        self.settle(now, outcome.map(drop), peer, host);
        true
    }

    /// What it has ready to send, were the window and the pace to allow it.
    #[inline]
    pub(crate) fn demand(&mut self) -> Option<Demand> {
        if self.has_failed() { None } else { self.transport.demand(&self.link, &self.queues) }
    }

    /// The bytes of its turn among others.
    #[inline]
    pub(crate) fn quantum(&self, peer: &Peer) -> u64 {
        peer.run_bytes(&self.link)
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        matches!(self.state, QpState::Error | QpState::SendError)
    }

    /// Ends the requests that have been posted since it failed.
    pub(crate) fn flush(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        self.queues.sends.flush(cx!(self, now, peer, host), None);
        if self.state == QpState::Error {
            self.queues.receives.flush(cx!(self, now, peer, host), Status::Flushed);
        }
    }

    /// Sends one burst of data, if it has any that its peer grants. Returns whether it did.
    #[inline]
    pub(crate) fn transmit(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) -> bool {
        let outcome = self.transport.transmit(cx!(self, now, peer, host), &mut self.queues);
        self.settle(now, outcome.map(drop), peer, host);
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
    pub(crate) fn transmit_control(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        self.transport.transmit_control(cx!(self, now, peer, host));
    }

    #[inline]
    pub(crate) fn watch_for_idleness(&mut self, now: Instant) {
        if self.transport.is_reliable() {
            self.idle.watch(now, &self.counters, &self.link.settings.platform);
        }
    }

    /// When it next needs `on_timer`.
    #[inline]
    pub(crate) fn deadline(&self, peer: &Peer) -> Option<Instant> {
        earliest([self.transport.deadline(&self.link, peer, &self.queues), self.idle.deadline])
    }

    /// Acts on the timers that are due. Calling it early is harmless.
    pub(crate) fn on_timer(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        if self.idle.on_timer(now, &self.counters, &self.link.settings.platform) {
            self.transport.tidy();
        }
        let outcome = self.transport.on_timer(cx!(self, now, peer, host), &self.queues);
        self.settle(now, outcome, peer, host);
    }
}
