//! The state machine of one connection, or of one question about a UD QP.

use std::collections::{BTreeSet, VecDeque};
use std::mem::discriminant;
use std::net::SocketAddr;

use veroce_wire::Protocol;
use veroce_wire::cm::{
    CommId, Drep, Dreq, Mad, Message, Mra, Rej, RejectReason, Rep, Rtu, ServiceId, SidrRep, SidrStatus,
    Subject,
};

use super::negotiation::{carrier, padded};
use super::retry::{Retry, SERVICE_TIMEOUT, TIME_WAIT};
use super::{Capabilities, CmError, Event, Offer, Route, Terms, Transmit};
use crate::{Instant, Mtu};

/// What is yet to be sent and reported.
#[derive(Default)]
pub(super) struct Outbox {
    pub transmits: VecDeque<Transmit>,
    pub events: VecDeque<(CommId, Event)>,
    /// The handshakes whose peers are overdue.
    pub silent: BTreeSet<CommId>,
}

/// What a step of a connection may use.
pub(super) struct Step<'a> {
    pub now: Instant,
    pub capabilities: &'a Capabilities,
    pub outbox: &'a mut Outbox,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// Our request is unanswered.
    Requesting(Retry),
    /// The reply waits for our owner.
    Replied,
    /// The request waits for our owner.
    Requested,
    /// Our reply is unconfirmed.
    Accepted(Retry),
    Established,
    /// Our DREQ is unanswered.
    Disconnecting(Retry),
    /// The peer's DREQ waits for our owner: programs take the DREP to mean that the peer is done.
    Leaving,
    /// Ended, and remembered so that late duplicates start nothing.
    TimeWait(Instant),
    Closed,
}

#[derive(Clone)]
pub(super) struct Connection {
    pub id: CommId,
    pub remote_id: CommId,
    pub route: Route,
    /// Known once the peer has spoken. A question about a UD QP has none.
    pub terms: Option<Terms>,
    /// The listener whose backlog this request counts against, until our owner answers it.
    pub backlog: Option<SocketAddr>,
    /// When our owner let go. It hears no more after that.
    pub released: Option<Instant>,
    /// Our DREQ was never answered.
    pub has_timed_out: bool,
    passive: bool,
    carrier: Protocol,
    transaction: u64,
    state: State,
    /// What a timer or a duplicate makes us repeat.
    last_sent: Option<Message>,
    was_established: bool,
    /// A farewell ended it, so there is nobody to send to.
    is_peer_dead: bool,
}

impl Connection {
    fn new(id: CommId, route: Route, carrier: Protocol, transaction: u64, state: State) -> Self {
        Self {
            id,
            remote_id: CommId(0),
            route,
            terms: None,
            backlog: None,
            released: None,
            has_timed_out: false,
            passive: matches!(state, State::Requested),
            carrier,
            transaction,
            state,
            last_sent: None,
            was_established: false,
            is_peer_dead: false,
        }
    }

    /// Sends `request`, a REQ or a SIDR_REQ.
    pub fn active(id: CommId, route: Route, request: Mad, step: &mut Step) -> Self {
        let state = State::Requesting(Retry::start(step.now));
        let mut connection =
            Self::new(id, route, carrier(step.capabilities.protocol), request.transaction, state);
        connection.send_and_keep(request.message, step);
        connection
    }

    pub fn passive(ids: [CommId; 2], route: Route, carrier: Protocol, transaction: u64) -> Self {
        Self { remote_id: ids[1], ..Self::new(ids[0], route, carrier, transaction, State::Requested) }
    }

    pub fn deadline(&self) -> Option<Instant> {
        match self.state {
            State::Requesting(retry) | State::Accepted(retry) | State::Disconnecting(retry) => {
                Some(retry.due)
            }
            State::TimeWait(until) => Some(until),
            _ => None,
        }
    }

    pub fn is_open(&self) -> bool {
        !matches!(self.state, State::TimeWait(_) | State::Closed)
    }

    /// Whether a request with the peer's id is a copy of the one that made this connection.
    pub fn answers_requests(&self) -> bool {
        self.passive && !matches!(self.state, State::Closed)
    }

    pub fn is_established(&self) -> bool {
        matches!(self.state, State::Established)
    }

    pub fn is_unconfirmed(&self) -> bool {
        matches!(self.state, State::Accepted(_))
    }

    pub fn is_disconnecting(&self) -> bool {
        matches!(self.state, State::Disconnecting(_))
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.state, State::Requesting(_) | State::Accepted(_))
    }

    /// Gives a handshake all its tries again.
    pub fn excuse(&mut self) {
        if let State::Requesting(retry) | State::Accepted(retry) = &mut self.state {
            retry.excuse();
        }
    }

    pub fn accept(&mut self, offer: &Offer, step: &mut Step) -> Result<(), CmError> {
        let State::Requested = self.state else { return Err(CmError::State) };
        if let Some(terms) = self.terms.map(|terms| terms.accepting(offer)) {
            let rep = step.capabilities.reply([self.id, self.remote_id], &terms, offer)?;
            self.terms = Some(terms);
            self.state = State::Accepted(Retry::start(step.now));
            self.send_and_keep(rep, step);
        } else {
            let rep = self.sidr_rep(SidrStatus::SUCCESS, &offer.private_data)?;
            self.send_and_keep(SidrRep { qpn: offer.qpn, qkey: offer.qkey, ..rep }, step);
            self.end(step);
        }
        self.backlog = None;
        Ok(())
    }

    pub fn reject(
        &mut self,
        reason: RejectReason,
        private_data: &[u8],
        step: &mut Step,
    ) -> Result<(), CmError> {
        let refusal = |subject| {
            padded(&[], private_data)
                .map(|private_data| Rej { private_data, ..self.rej(subject, reason) }.into())
        };
        let message: Message = match self.state {
            State::Requested if self.terms.is_none() => {
                self.sidr_rep(SidrStatus::REJECTED, private_data)?.into()
            }
            State::Requested => refusal(Subject::REQ)?,
            State::Replied => refusal(Subject::REP)?,
            State::Accepted(_) => refusal(Subject::OTHER)?,
            _ => return Err(CmError::State),
        };
        self.send_and_keep(message, step);
        self.backlog = None;
        self.end(step);
        Ok(())
    }

    /// The active side confirms the reply; the passive side stops waiting for the confirmation.
    pub fn establish(&mut self, step: &mut Step) -> Result<(), CmError> {
        match self.state {
            State::Replied => self.send(self.rtu(), step),
            State::Accepted(_) => self.report(Event::Established, step),
            _ => return Err(CmError::State),
        }
        (self.state, self.was_established) = (State::Established, true);
        Ok(())
    }

    pub fn disconnect(&mut self, step: &mut Step) -> Result<(), CmError> {
        match (self.state, self.terms) {
            (State::Established | State::Accepted(_), Some(terms)) => {
                let (local_id, remote_id) = (self.id, self.remote_id);
                let dreq = Dreq { local_id, remote_id, remote_qpn: terms.remote_qpn, ..Dreq::default() };
                self.state = State::Disconnecting(Retry::start(step.now));
                self.send_and_keep(dreq, step);
            }
            (State::Leaving, _) => self.answer_dreq(step),
            (State::Disconnecting(_) | State::TimeWait(_) | State::Closed, _) => {}
            _ => return Err(CmError::State),
        }
        Ok(())
    }

    /// Ends whatever is under way, and tells the peer.
    pub fn release(&mut self, step: &mut Step) {
        (self.released, self.backlog) = (Some(step.now), None);
        if let State::Requesting(_) = self.state {
            self.withdraw(step);
        } else if self.disconnect(step).is_err() {
            // Only a request or a reply that waits for us is left, and either can be refused.
            let _ = self.reject(RejectReason::CONSUMER, &[], step);
        }
    }

    /// What to tell the peer if our process dies now: what releasing would send, or has sent and is unanswered.
    pub fn farewell(&self, capabilities: &Capabilities) -> Option<Transmit> {
        let mut outbox = Outbox::default();
        let mut step = Step { now: Instant::ZERO, capabilities, outbox: &mut outbox };
        match self.state {
            State::TimeWait(_) | State::Closed => {}
            State::Disconnecting(_) => self.repeat(&mut step),
            _ => self.clone().release(&mut step),
        }
        outbox.transmits.pop_front()
    }

    pub fn on_timer(&mut self, step: &mut Step) {
        match &mut self.state {
            State::Requesting(retry) | State::Accepted(retry) | State::Disconnecting(retry) => {
                if retry.advance(step.now) {
                    if retry.is_overdue() && !self.is_disconnecting() {
                        step.outbox.silent.insert(self.id);
                    }
                    self.repeat(step);
                } else if self.is_disconnecting() {
                    self.has_timed_out = true;
                    self.report(Event::Disconnected, step);
                    self.end(step);
                } else {
                    self.report(Event::TimedOut, step);
                    self.withdraw(step);
                }
            }
            State::TimeWait(_) => {
                self.state = State::Closed;
                if self.was_established {
                    self.report(Event::TimeWaitOver, step);
                }
            }
            _ => {}
        }
    }

    /// Takes a message from the peer's address that names this connection.
    pub fn receive(&mut self, mad: &Mad, step: &mut Step) {
        match (&mad.message, &mut self.state) {
            (Message::Req(_) | Message::SidrReq(_), _) => self.on_repeated_request(step),
            (Message::Rep(rep), State::Requesting(_)) => self.on_reply(rep, step),
            (Message::Rep(rep), _) if rep.local_id == self.remote_id => self.on_repeated_reply(step),
            (Message::Rep(rep), _) => {
                self.send(
                    Rej { remote_id: rep.local_id, ..self.rej(Subject::REP, RejectReason::STALE_CONNECTION) },
                    step,
                );
            }
            (
                Message::Rej(Rej { reason: RejectReason::INVALID_SERVICE_ID, .. })
                | Message::SidrRep(SidrRep { status: SidrStatus::UNSUPPORTED, .. }),
                State::Requesting(retry),
            ) if retry.is_early() => {}
            (Message::SidrRep(rep), State::Requesting(_)) => self.on_resolution(rep, step),
            (Message::Rtu(rtu), State::Accepted(_)) if rtu.local_id == self.remote_id => {
                let _ = self.establish(step);
            }
            (Message::Mra(mra), State::Requesting(retry)) => {
                retry.extend(step.now, mra.service_timeout);
                // With the peer's id, a withdrawal finds its process.
                self.remote_id = mra.local_id;
            }
            (Message::Mra(mra), State::Accepted(retry)) => retry.extend(step.now, mra.service_timeout),
            (Message::Rej(rej), _) => self.on_rejection(rej, step),
            (Message::Dreq(dreq), _) if dreq.local_id == self.remote_id => {
                self.on_dreq(mad.transaction, step)
            }
            (Message::Drep(drep), State::Disconnecting(_)) if drep.local_id == self.remote_id => {
                self.report(Event::Disconnected, step);
                self.end(step);
            }
            _ => {}
        }
    }

    /// The same for a message that the peer left to be sent when it died. Says whether that ended the connection.
    pub fn receive_farewell(&mut self, mad: &Mad, step: &mut Step) -> bool {
        if self.is_peer_dead || !self.is_open() {
            return false;
        }
        let before = discriminant(&self.state);
        // Set first, so that not even a farewell that changes nothing is answered.
        self.is_peer_dead = true;
        self.receive(mad, step);
        self.is_peer_dead = discriminant(&self.state) != before;
        self.is_peer_dead
    }

    fn on_repeated_request(&mut self, step: &mut Step) {
        match (self.state, &self.last_sent) {
            (State::Requested, _) if self.terms.is_some() => self.ask_for_patience(Subject::REQ, step),
            (State::Accepted(_), _) | (_, Some(Message::Rej(_) | Message::SidrRep(_))) => self.repeat(step),
            (State::Requested | State::Established, _) => {}
            _ => self.send(self.rej(Subject::REQ, RejectReason::STALE_CONNECTION), step),
        }
    }

    fn on_reply(&mut self, rep: &Rep, step: &mut Step) {
        let Some(Message::Req(req)) = &self.last_sent else { return };
        self.terms = step.capabilities.active_terms(self.route, req, rep);
        (self.remote_id, self.state) = (rep.local_id, State::Replied);
        self.report(Event::Replied(rep.into()), step);
    }

    fn on_repeated_reply(&mut self, step: &mut Step) {
        match (self.state, &self.last_sent) {
            (State::Replied, _) => self.ask_for_patience(Subject::REP, step),
            (State::Established | State::Disconnecting(_), _) => self.send(self.rtu(), step),
            (_, Some(Message::Rej(_))) => self.repeat(step),
            _ => self.send(self.rej(Subject::REP, RejectReason::STALE_CONNECTION), step),
        }
    }

    fn on_resolution(&mut self, rep: &SidrRep, step: &mut Step) {
        let Some(Message::SidrReq(_)) = self.last_sent else { return };
        let private_data = rep.private_data.to_vec();
        self.state = State::Closed;
        let event = match rep.status {
            SidrStatus::SUCCESS => {
                Event::Resolved(Offer { qpn: rep.qpn, qkey: rep.qkey, private_data, ..Offer::default() })
            }
            status => Event::Unresolved { status, private_data },
        };
        self.report(event, step);
    }

    fn on_rejection(&mut self, rej: &Rej, step: &mut Step) {
        let event = match (self.state, &mut self.last_sent) {
            (State::Requesting(_), Some(Message::Req(req))) => {
                // The peer names the largest MTU that it takes. One that is no smaller than we now ask
                // for answers an earlier try.
                let largest = Mtu::from_code(rej.info[0] >> 4).filter(|_| rej.info_len > 0);
                if let (RejectReason::INVALID_MTU, Some(largest)) = (rej.reason, largest) {
                    if largest.code() < req.mtu {
                        req.mtu = largest.code();
                        self.repeat(step);
                    }
                    return;
                }
                Event::Rejected { reason: rej.reason, private_data: rej.private_data.to_vec() }
            }
            // Once there is a reply, a refusal of the request can only answer a stray copy of it.
            _ if rej.local_id != self.remote_id || rej.subject == Subject::REQ => return,
            (State::Requested | State::Accepted(_) | State::Replied, _) => {
                Event::Rejected { reason: rej.reason, private_data: rej.private_data.to_vec() }
            }
            (State::Established | State::Disconnecting(_), _) => Event::Disconnected,
            _ => return,
        };
        self.report(event, step);
        self.end(step);
    }

    fn on_dreq(&mut self, transaction: u64, step: &mut Step) {
        if let State::Accepted(_) = self.state {
            // The RTU was lost, but only a peer that sent one disconnects.
            let _ = self.establish(step);
        }
        match self.state {
            State::Requesting(_) | State::Requested | State::Accepted(_) | State::Leaving => {}
            State::Established | State::Replied => {
                (self.state, self.transaction) = (State::Leaving, transaction);
                self.report(Event::Disconnected, step);
            }
            State::Disconnecting(_) => {
                self.transaction = transaction;
                self.report(Event::Disconnected, step);
                self.answer_dreq(step);
            }
            State::TimeWait(_) | State::Closed => {
                self.transaction = transaction;
                self.send(self.drep(), step);
            }
        }
    }

    fn answer_dreq(&mut self, step: &mut Step) {
        self.send(self.drep(), step);
        self.end(step);
    }

    /// Gives up on our own request or reply.
    fn withdraw(&mut self, step: &mut Step) {
        if !matches!(self.last_sent, Some(Message::SidrReq(_))) {
            // Linux finds a request whose id we never learned by our GUID.
            let mut rej = Rej { info_len: 8, ..self.rej(Subject::OTHER, RejectReason::TIMEOUT) };
            rej.info[..8].copy_from_slice(&step.capabilities.guid.to_be_bytes());
            self.send_and_keep(rej, step);
        }
        self.end(step);
    }

    fn end(&mut self, step: &Step) {
        self.state = State::TimeWait(step.now + TIME_WAIT);
    }

    fn ask_for_patience(&self, subject: Subject, step: &mut Step) {
        let (local_id, remote_id) = (self.id, self.remote_id);
        self.send(
            Mra { local_id, remote_id, subject, service_timeout: SERVICE_TIMEOUT, ..Mra::default() },
            step,
        );
    }

    fn rej(&self, subject: Subject, reason: RejectReason) -> Rej {
        Rej { local_id: self.id, remote_id: self.remote_id, subject, reason, ..Rej::default() }
    }

    fn rtu(&self) -> Rtu {
        Rtu { local_id: self.id, remote_id: self.remote_id, ..Rtu::default() }
    }

    fn drep(&self) -> Drep {
        Drep { local_id: self.id, remote_id: self.remote_id, ..Drep::default() }
    }

    fn sidr_rep(&self, status: SidrStatus, private_data: &[u8]) -> Result<SidrRep, CmError> {
        Ok(SidrRep {
            request_id: self.remote_id,
            status,
            service_id: ServiceId::new(self.route.space, self.route.local.port()),
            private_data: padded(&[], private_data)?,
            ..SidrRep::default()
        })
    }

    fn send(&self, message: impl Into<Message>, step: &mut Step) {
        if self.is_peer_dead {
            return;
        }
        step.outbox.transmits.push_back(Transmit {
            protocol: self.carrier,
            source: self.route.local.ip(),
            destination: self.route.remote.ip(),
            mad: Mad::new(self.transaction, message),
        });
    }

    fn send_and_keep(&mut self, message: impl Into<Message>, step: &mut Step) {
        self.last_sent = Some(message.into());
        self.repeat(step);
    }

    fn repeat(&self, step: &mut Step) {
        if let Some(message) = self.last_sent.clone() {
            self.send(message, step);
        }
    }

    fn report(&self, event: Event, step: &mut Step) {
        if self.released.is_none() {
            step.outbox.events.push_back((self.id, event));
        }
    }
}
