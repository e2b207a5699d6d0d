//! Every listener and connection of a device, and which of them a message or a timer is for.
//!
//! A stranger can make us hold [`BACKLOG`] requests for each listener and [`MAX_LINGERING`] ended ones.

mod admission;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, SocketAddr};

use veroce_wire::cm::{
    CommId, Drep, Dreq, Mad, Message, Mra, PortSpace, Rej, RejectReason, Rep, Req, Rtu, SidrRep, SidrReq,
};
use veroce_wire::{DEFAULT_PKEY, Envelope, Protocol, Psn, Qpn, Service};

use super::connection::{Connection, Outbox, Step};
use super::negotiation::carrier;
use super::{Capabilities, CmError, Event, Offer, Proposal, Route, Terms, Transmit};
use crate::{Instant, Mtu};

/// The unanswered requests that a listener holds. More are dropped, and their senders repeat them.
pub const BACKLOG: usize = 1024;
/// The released connections that are remembered. Past that, the oldest is forgotten early.
pub const MAX_LINGERING: usize = 1024;

struct Listener {
    capabilities: Capabilities,
    datagram: bool,
    waiting: usize,
    /// How many more requests its owner has room for.
    room: usize,
}

/// A device's connection manager.
pub struct Cm {
    capabilities: Capabilities,
    link_mtu: Mtu,
    random: Box<dyn FnMut() -> u32 + Send>,
    listeners: HashMap<(PortSpace, SocketAddr), Listener>,
    /// Not a hash table, which would double once more long after its size had settled.
    connections: BTreeMap<CommId, Connection>,
    /// Passive connections by their peer's id, which is all that a repeated request has.
    requests: HashMap<(IpAddr, CommId), CommId>,
    /// The protocol agreed with each remote QP.
    agreed: BTreeMap<(IpAddr, Qpn, CommId), Protocol>,
    timers: BTreeSet<(Instant, CommId)>,
    /// Released connections, by when they were released.
    lingering: BTreeSet<(Instant, CommId)>,
    /// How many connections await a DREP.
    disconnecting: usize,
    /// The connections whose farewell may have changed, if anybody asks.
    changed: Option<BTreeSet<CommId>>,
    outbox: Outbox,
}

impl Cm {
    /// A manager that takes its ids and PSNs from `random`, which on a real network must be unguessable.
    pub fn new(capabilities: Capabilities, random: impl FnMut() -> u32 + Send + 'static) -> Self {
        Self {
            capabilities,
            link_mtu: Mtu::MAX,
            random: Box::new(random),
            listeners: HashMap::new(),
            connections: BTreeMap::new(),
            requests: HashMap::new(),
            agreed: BTreeMap::new(),
            timers: BTreeSet::new(),
            lingering: BTreeSet::new(),
            disconnecting: 0,
            changed: None,
            outbox: Outbox::default(),
        }
    }

    /// Changes the protocol and the largest path MTU that later calls to `listen` and `connect` ask for.
    pub fn prefer(&mut self, protocol: Protocol, mtu: Mtu) {
        (self.capabilities.protocol, self.capabilities.mtu) = (protocol, mtu);
    }

    /// Changes the largest path MTU that the link carries, which also binds those who already listen.
    pub fn set_link_mtu(&mut self, mtu: Mtu) {
        self.link_mtu = mtu;
    }

    /// Takes requests for `address`, or for every address of its family if that is unspecified: requests
    /// for a QP's number if `service` is UD, and to connect otherwise. Gives false if it is taken.
    pub fn listen(&mut self, space: PortSpace, address: SocketAddr, service: Service) -> bool {
        let free = !self.listeners.contains_key(&(space, address));
        if free {
            self.listeners.insert(
                (space, address),
                Listener {
                    capabilities: self.capabilities,
                    datagram: service == Service::Ud,
                    waiting: 0,
                    room: usize::MAX,
                },
            );
        }
        free
    }

    /// Has a listener report only `room` more requests. Others are dropped, and their senders repeat them.
    pub fn set_room(&mut self, space: PortSpace, address: SocketAddr, room: usize) {
        if let Some(listener) = self.listeners.get_mut(&(space, address)) {
            listener.room = room;
        }
    }

    /// Takes no more requests for `address`. Those already reported stay.
    pub fn unlisten(&mut self, space: PortSpace, address: SocketAddr) {
        self.listeners.remove(&(space, address));
    }

    /// Asks to connect, or for the number of a UD QP. The id is the caller's until it is released.
    pub fn connect(
        &mut self,
        now: Instant,
        route: Route,
        proposal: Proposal,
        offer: &Offer,
    ) -> Result<CommId, CmError> {
        let id = self.unused_id();
        let message: Message = if proposal.service == Service::Ud {
            let private_data = route.private_data(&offer.private_data)?;
            SidrReq { request_id: id, pkey: DEFAULT_PKEY, service_id: route.service_id(), private_data }
                .into()
        } else {
            self.capabilities
                .within(self.link_mtu)
                .request(id, &route, proposal, offer, Psn::new((self.random)()))?
                .into()
        };
        let request = Mad::new(u64::from((self.random)()) << 32 | u64::from(id.0), message);
        let mut step = Step { now, capabilities: &self.capabilities, outbox: &mut self.outbox };
        let connection = Connection::active(id, route, request, &mut step);
        self.file(connection);
        Ok(id)
    }

    /// Accepts a request. The QP must be ready by [`Terms::accepting`], as the peer may send at once.
    pub fn accept(&mut self, now: Instant, id: CommId, offer: &Offer) -> Result<(), CmError> {
        self.update(now, id, |connection, step| connection.accept(offer, step))?
    }

    /// Refuses a request or a reply.
    pub fn reject(
        &mut self,
        now: Instant,
        id: CommId,
        reason: RejectReason,
        private_data: &[u8],
    ) -> Result<(), CmError> {
        self.update(now, id, |connection, step| connection.reject(reason, private_data, step))?
    }

    /// Confirms a reply; or, on the passive side, takes the first data in place of the confirmation.
    pub fn establish(&mut self, now: Instant, id: CommId) -> Result<(), CmError> {
        self.update(now, id, Connection::establish)?
    }

    /// Starts to disconnect, or answers the peer that did.
    pub fn disconnect(&mut self, now: Instant, id: CommId) -> Result<(), CmError> {
        self.update(now, id, Connection::disconnect)?
    }

    /// Lets go of an id, which withdraws, rejects or disconnects as its state requires.
    pub fn release(&mut self, now: Instant, id: CommId) {
        if self.connections.get(&id).is_some_and(|connection| connection.released.is_none()) {
            let _ = self.update(now, id, Connection::release);
        }
        while self.lingering.len() > MAX_LINGERING
            && let Some(&(_, oldest)) = self.lingering.first()
        {
            self.unfile(oldest);
        }
    }

    /// How the QP of a connection must be set up, once the peer has spoken.
    pub fn terms(&self, id: CommId) -> Option<Terms> {
        self.connections.get(&id)?.terms
    }

    /// Whether a connection ended because the peer never answered our disconnection.
    pub fn has_timed_out(&self, id: CommId) -> bool {
        self.connections.get(&id).is_some_and(|connection| connection.has_timed_out)
    }

    /// Whether we have accepted a request, and the peer has yet to confirm our reply.
    #[doc(hidden)]
    pub fn is_unconfirmed(&self, id: CommId) -> bool {
        self.connections.get(&id).is_some_and(Connection::is_unconfirmed)
    }

    /// The protocol for a QP that its program connects by hand: what an open connection agreed with that
    /// QP, or else with another on its host, since some programs use the CM only to exchange addresses.
    pub fn agreed_protocol(&self, peer: IpAddr, qpn: Qpn) -> Option<Protocol> {
        let between =
            |low, high| self.agreed.range((peer, low, CommId(0))..=(peer, high, CommId(u32::MAX))).next();
        between(qpn, qpn).or_else(|| between(Qpn::new(0), Qpn::new(u32::MAX))).map(|(_, &protocol)| protocol)
    }

    /// The connections that are established, each with its terms.
    pub fn established(&self) -> impl Iterator<Item = (CommId, Terms)> {
        self.connections.values().filter(|it| it.is_established()).filter_map(|it| Some((it.id, it.terms?)))
    }

    /// How many connections are held, ended ones included.
    pub fn connection_count(&self) -> usize {
        self.connections.len()
    }

    /// Whether a peer has yet to confirm a disconnection, and so may not know of it.
    pub fn is_disconnecting(&self) -> bool {
        self.disconnecting > 0
    }

    /// Starts to keep track of farewells, for [`poll_farewell`](Self::poll_farewell).
    pub fn track_farewells(&mut self) {
        self.changed.get_or_insert_default();
    }

    /// The next connection that has changed, and the message that would end it should our process die.
    pub fn poll_farewell(&mut self) -> Option<(CommId, Option<Transmit>)> {
        let id = self.changed.as_mut()?.pop_first()?;
        Some((id, self.connections.get(&id).and_then(|connection| connection.farewell(&self.capabilities))))
    }

    /// The next handshake whose peer is overdue, with the peer's id if that is known.
    pub fn poll_silent(&mut self) -> Option<(CommId, Route, Option<CommId>)> {
        let connection = self.connections.get(&self.outbox.silent.pop_first()?)?;
        Some((connection.id, connection.route, Some(connection.remote_id).filter(|id| *id != CommId(0))))
    }

    /// Whether a handshake waits for its peer.
    pub fn is_waiting(&self, id: CommId) -> bool {
        self.connections.get(&id).is_some_and(Connection::is_waiting)
    }

    /// A handshake's peer is known to be stopped, so it starts to count its tries anew.
    pub fn excuse(&mut self, id: CommId) {
        self.connections.get_mut(&id).into_iter().for_each(Connection::excuse);
    }

    /// The next message to send.
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.outbox.transmits.pop_front()
    }

    /// The next thing to report. The id of an [`Event::Requested`] is the caller's until it is released.
    pub fn poll_event(&mut self) -> Option<(CommId, Event)> {
        self.outbox.events.pop_front()
    }

    /// When to call [`on_timer`](Self::on_timer).
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.first().map(|&(due, _)| due)
    }

    /// Repeats what is unanswered, and ends what has run out of time.
    pub fn on_timer(&mut self, now: Instant) {
        while let Some(&(_, id)) = self.timers.first().filter(|&&(due, _)| due <= now) {
            let _ = self.update(now, id, Connection::on_timer);
        }
    }

    /// Takes the payload of a packet for QP 1. What is no CM message is ignored.
    pub fn receive(&mut self, now: Instant, envelope: &Envelope, payload: &[u8]) {
        let Ok(mad) = Mad::parse(payload) else { return };
        if let Some(id) = self.named_by(envelope, &mad) {
            let _ = self.update(now, id, |connection, step| connection.receive(&mad, step));
        } else if let Some(answer) = self.receive_from_stranger(envelope, &mad) {
            self.outbox.transmits.push_back(Transmit {
                protocol: carrier(envelope.protocol),
                source: envelope.destination,
                destination: envelope.source,
                mad: Mad::new(mad.transaction, answer),
            });
        }
    }

    /// The same for a dead process's farewell, which may be a recording and is never answered.
    /// Says whether it ended a connection.
    pub fn receive_farewell(&mut self, now: Instant, envelope: &Envelope, payload: &[u8]) -> bool {
        let Ok(mad) = Mad::parse(payload) else { return false };
        let Some(id) = self.named_by(envelope, &mad) else { return false };
        self.update(now, id, |connection, step| connection.receive_farewell(&mad, step)).unwrap_or(false)
    }

    /// The connection that a message is for, if it came from that connection's peer.
    fn named_by(&self, envelope: &Envelope, mad: &Mad) -> Option<CommId> {
        let by_request = |id| self.requests.get(&(envelope.source, id)).copied();
        let id = match mad.message {
            Message::Req(Req { local_id, .. })
            | Message::SidrReq(SidrReq { request_id: local_id, .. })
            | Message::Rej(Rej { local_id, remote_id: CommId(0), .. }) => by_request(local_id),
            Message::Rep(Rep { remote_id, .. })
            | Message::Rtu(Rtu { remote_id, .. })
            | Message::Rej(Rej { remote_id, .. })
            | Message::Mra(Mra { remote_id, .. })
            | Message::Dreq(Dreq { remote_id, .. })
            | Message::Drep(Drep { remote_id, .. })
            | Message::SidrRep(SidrRep { request_id: remote_id, .. }) => Some(remote_id),
            _ => None,
        };
        let from_peer =
            |id: &CommId| self.connections.get(id).is_some_and(|c| c.route.remote.ip() == envelope.source);
        id.filter(from_peer)
    }

    fn unused_id(&mut self) -> CommId {
        loop {
            let id = CommId(u32::from(self.capabilities.slot) << 24 | (self.random)() >> 8);
            if id != CommId(0) && !self.connections.contains_key(&id) {
                return id;
            }
        }
    }

    /// Runs a step of a connection. Taking it out and filing it again keeps every index true.
    fn update<T>(
        &mut self,
        now: Instant,
        id: CommId,
        change: impl FnOnce(&mut Connection, &mut Step) -> T,
    ) -> Result<T, CmError> {
        let mut connection = self.unfile(id).ok_or(CmError::State)?;
        let result = change(
            &mut connection,
            &mut Step { now, capabilities: &self.capabilities, outbox: &mut self.outbox },
        );
        if connection.released.is_none() || connection.deadline().is_some() {
            self.file(connection);
        } else {
            self.outbox.silent.remove(&id);
        }
        Ok(result)
    }

    fn file(&mut self, connection: Connection) {
        let (id, peer) = (connection.id, connection.route.remote.ip());
        self.timers.extend(connection.deadline().map(|due| (due, id)));
        self.lingering.extend(connection.released.map(|at| (at, id)));
        if connection.answers_requests() {
            self.requests.insert((peer, connection.remote_id), id);
        }
        if let Some(terms) = connection.terms.filter(|_| connection.is_open()) {
            self.agreed.insert((peer, terms.remote_qpn, id), terms.protocol);
        }
        if let Some(waiting) = self.waiting(&connection) {
            *waiting += 1;
        }
        self.disconnecting += usize::from(connection.is_disconnecting());
        self.changed.iter_mut().for_each(|changed| _ = changed.insert(id));
        self.connections.insert(id, connection);
    }

    fn unfile(&mut self, id: CommId) -> Option<Connection> {
        let connection = self.connections.remove(&id)?;
        self.changed.iter_mut().for_each(|changed| _ = changed.insert(id));
        let peer = connection.route.remote.ip();
        self.disconnecting -= usize::from(connection.is_disconnecting());
        connection.deadline().map(|due| self.timers.remove(&(due, id)));
        connection.released.map(|at| self.lingering.remove(&(at, id)));
        connection.terms.map(|terms| self.agreed.remove(&(peer, terms.remote_qpn, id)));
        if connection.answers_requests() {
            self.requests.remove(&(peer, connection.remote_id));
        }
        if let Some(waiting) = self.waiting(&connection) {
            // A request may outlive its listener, and meet a new one on the same address.
            *waiting = waiting.saturating_sub(1);
        }
        Some(connection)
    }

    fn waiting(&mut self, connection: &Connection) -> Option<&mut usize> {
        Some(&mut self.listeners.get_mut(&(connection.route.space, connection.backlog?))?.waiting)
    }
}
