//! The handshakes that we start, and the packets that wait for them.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;
use veroce_proto::Instant;
use veroce_wire::sealed::{ANY_SLOT, Header};
use veroce_wire::{Envelope, Protocol, TrafficClass, icrc};

use super::{Packets, Sealer};
use crate::handshake::Initiator;
use crate::session::{Peer, Session};

/// An initiation is repeated after a quarter of the time waited so far, within these bounds. That is 17 tries in
/// 250 ms, the least that a QP waits for its peer.
const RETRY: (Duration, Duration) = (Duration::from_millis(4), Duration::from_millis(250));
/// Retries that are nearly due leave together, so that many handshakes share one pass over the table.
const RETRY_SLACK: Duration = Duration::from_millis(1);
/// A handshake is overdue at this try, after about 250 ms.
const OVERDUE_TRY: u16 = 17;
const MAX_OVERDUE: usize = 16;
/// The next packet then starts another.
const GIVE_UP: Duration = Duration::from_secs(5);
const MAX_ATTEMPTS: usize = 16_384;
/// What may wait for all handshakes. Those of one peer may take half of what the others leave.
const MAX_HELD_BYTES: usize = 16 << 20;
/// Less than the CM's first wait, so that each retry of a request asks again who listens.
const LISTENER_LIFE: Duration = Duration::from_millis(15);
/// A younger session is not renewed on suspicion, which bounds the work that forged notices cause.
const SUSPICION_AGE: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Target {
    Slot(u8),
    /// Whichever process listens for a service of the CM.
    Service(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Destination {
    local: IpAddr,
    remote: IpAddr,
    target: Target,
}

impl Destination {
    #[inline]
    pub fn new(Peer { local, remote, .. }: Peer, target: Target) -> Self {
        Self { local, remote, target }
    }
}

struct Held {
    envelope: Envelope,
    bytes: Vec<u8>,
    segment_len: usize,
}

impl Held {
    fn packets(&self) -> Packets<'_> {
        Packets { envelope: self.envelope, bytes: &self.bytes, segment_len: self.segment_len }
    }
}

struct Attempt {
    id: u32,
    initiator: Initiator,
    envelope: Envelope,
    started: Instant,
    retry_at: Instant,
    tries: u16,
    held: VecDeque<Held>,
    held_bytes: usize,
}

#[derive(Default)]
pub(super) struct Attempts {
    all: FxHashMap<Destination, Attempt>,
    by_id: FxHashMap<u32, Destination>,
    held_bytes: usize,
    overdue: Vec<([IpAddr; 2], u8)>,
    has_listener_news: bool,
    pub deadline: Option<Instant>,
}

impl Attempts {
    pub fn has_id(&self, id: u32) -> bool {
        self.by_id.contains_key(&id)
    }

    /// The handshake of ours that a response or a notice is about.
    pub fn answered_by(&self, envelope: &Envelope, header: &Header) -> Option<Destination> {
        let destination = *self.by_id.get(&header.session)?;
        let is_its_sender = (destination.local, destination.remote)
            == (envelope.destination, envelope.source)
            && !matches!(destination.target, Target::Slot(slot) if slot != header.source_slot);
        is_its_sender.then_some(destination)
    }

    fn remove(&mut self, destination: &Destination) -> Option<Attempt> {
        let attempt = self.all.remove(destination)?;
        self.by_id.remove(&attempt.id);
        self.held_bytes -= attempt.held_bytes;
        self.deadline = self.deadline.filter(|_| !self.all.is_empty());
        Some(attempt)
    }
}

impl Sealer {
    /// Whether packets are waiting for a handshake.
    pub fn is_holding(&self) -> bool {
        self.attempts.held_bytes > 0
    }

    /// The slot that has just answered for a service, between our address and the peer's.
    pub fn listener(&self, now: Instant, [local, remote]: [IpAddr; 2], service: u64) -> Option<u8> {
        let found = self.listeners.get(&Destination { local, remote, target: Target::Service(service) });
        found.filter(|(_, until)| now < *until).map(|&(slot, _)| slot)
    }

    /// Whether a listener has answered since this was last asked.
    #[inline]
    pub fn take_listener_news(&mut self) -> bool {
        std::mem::take(&mut self.attempts.has_listener_news)
    }

    /// A handshake that has long had no answer: our address and the peer's, and the peer's slot.
    pub fn poll_overdue(&mut self) -> Option<([IpAddr; 2], u8)> {
        self.attempts.overdue.pop()
    }

    /// For a process that is ending: gives up every handshake, with the packets that wait for it, and every timer.
    pub fn abandon_handshakes(&mut self) {
        self.sweep_at = None;
        for destination in self.attempts.all.keys().copied().collect::<Vec<_>>() {
            self.abandon(&destination);
        }
    }

    /// Renews the sessions with an address that has fallen silent, where a process may have been restarted.
    pub fn on_silence(&mut self, now: Instant, local: IpAddr, remote: IpAddr) {
        let is_there = |peer: &&Peer| (peer.local, peer.remote) == (local, remote);
        for peer in self.peers.keys().filter(is_there).copied().collect::<Vec<_>>() {
            self.suspect(now, peer);
        }
    }

    /// The peer may have lost the session. We go on using it until there is another.
    pub(super) fn suspect(&mut self, now: Instant, peer: Peer) {
        if self.current(&peer).is_some_and(|it| it.sent() > 0 && now >= it.started + SUSPICION_AGE) {
            self.renew(now, peer);
        }
    }

    pub(super) fn renew(&mut self, now: Instant, peer: Peer) {
        // Every process receives on both ports, but a firewall may pass only the one that is in use.
        let Some(protocol) = self.current(&peer).map(|session| session.protocol) else { return };
        let envelope = envelope_to(peer, protocol);
        self.start_attempt(now, Destination::new(peer, Target::Slot(peer.slot)), &envelope);
    }

    /// Keeps packets until there is a session for them, as ARP does until there is an address.
    #[cold]
    pub(super) fn hold(&mut self, now: Instant, destination: Destination, clear: Packets<'_>) {
        self.start_attempt(now, destination, &clear.envelope);
        let (cost, total) = (clear.bytes.len() + size_of::<Held>(), self.attempts.held_bytes);
        match self.attempts.all.get_mut(&destination) {
            Some(attempt) if total + attempt.held_bytes + cost <= MAX_HELD_BYTES => {
                let Packets { envelope, bytes, segment_len } = clear;
                attempt.held.push_back(Held { envelope, bytes: bytes.to_vec(), segment_len });
                attempt.held_bytes += cost;
                self.attempts.held_bytes += cost;
            }
            _ => self.counters.dropped_unsent += clear.count() as u64,
        }
    }

    /// Starts a handshake, unless one is under way.
    #[cold]
    pub(super) fn start_attempt(&mut self, now: Instant, destination: Destination, envelope: &Envelope) {
        let (slot, service) = match destination.target {
            // No process has this slot.
            Target::Slot(ANY_SLOT) => return,
            Target::Slot(slot) => (slot, 0),
            Target::Service(service) => (ANY_SLOT, service),
        };
        if self.attempts.all.contains_key(&destination) || self.attempts.all.len() == MAX_ATTEMPTS {
            return;
        }
        let Some(ours) = self.new_identity() else { return };
        let Some(initiator) = Initiator::new(&self.keys, envelope, ours, slot, service) else { return };
        let (id, retry_at) = (ours.session, now + RETRY.0);
        self.send_message(envelope, id as u16, initiator.message.clone());
        let (envelope, held) = (*envelope, VecDeque::new());
        let attempt =
            Attempt { id, initiator, envelope, started: now, retry_at, tries: 0, held, held_bytes: 0 };
        self.attempts.all.insert(destination, attempt);
        self.attempts.by_id.insert(id, destination);
        self.attempts.deadline = Instant::earliest([self.attempts.deadline, Some(retry_at)]);
    }

    pub(super) fn repeat_attempts(&mut self, now: Instant) {
        let is_due = |(_, attempt): &(&Destination, &Attempt)| attempt.retry_at <= now + RETRY_SLACK;
        for destination in self.attempts.all.iter().filter(is_due).map(|(it, _)| *it).collect::<Vec<_>>() {
            match self.attempts.all.get_mut(&destination) {
                Some(attempt) if now < attempt.started + GIVE_UP => {
                    attempt.retry_at = now + ((now - attempt.started) / 4).clamp(RETRY.0, RETRY.1);
                    attempt.tries += 1;
                    let (envelope, message) = (attempt.envelope, attempt.initiator.message.clone());
                    let path = attempt.tries.wrapping_add(attempt.id as u16);
                    if let (Target::Slot(slot), OVERDUE_TRY) = (destination.target, attempt.tries)
                        && self.attempts.overdue.len() < MAX_OVERDUE
                    {
                        self.attempts.overdue.push(([destination.local, destination.remote], slot));
                    }
                    self.send_message(&envelope, path, message);
                }
                _ => self.abandon(&destination),
            }
        }
        self.attempts.deadline = self.attempts.all.values().map(|attempt| attempt.retry_at).min();
    }

    /// Starts every handshake again, with the keys as they are now.
    pub(super) fn restart_attempts(&mut self, now: Instant) {
        for (destination, attempt) in std::mem::take(&mut self.attempts).all {
            self.start_attempt(now, destination, &attempt.envelope);
            attempt.held.iter().for_each(|held| self.hold(now, destination, held.packets()));
        }
    }

    fn abandon(&mut self, destination: &Destination) {
        let held = self.attempts.remove(destination).into_iter().flat_map(|attempt| attempt.held);
        self.counters.dropped_unsent += held.map(|held| held.packets().count() as u64).sum::<u64>();
    }

    /// Sends what waited for a handshake to the peer that there is now a session with.
    pub(super) fn end_attempt(&mut self, now: Instant, destination: &Destination, peer: Peer) {
        for held in self.attempts.remove(destination).into_iter().flat_map(|attempt| attempt.held) {
            self.seal_to_outbox(now, peer, held.packets());
        }
    }

    /// Sends empty packets, so that a peer that does all the sending moves to the new session too.
    fn confirm(&mut self, now: Instant, peer: Peer, envelope: &Envelope) {
        const COPIES: u16 = 3;
        // They are sealed for any source port, since the datapath may have to use others than these.
        let (envelope, bytes) = (Envelope { source_port: 0, ..*envelope }, &[0; icrc::LEN]);
        let queued = self.outbox.len();
        for _ in 0..COPIES {
            self.seal_to_outbox(now, peer, Packets { envelope, bytes, segment_len: bytes.len() });
        }
        for (copy, port) in self.outbox.range_mut(queued..).zip(self.first_port..) {
            copy.envelope.source_port = port;
        }
    }

    pub(super) fn on_response(&mut self, now: Instant, envelope: &Envelope, header: &Header, packet: &[u8]) {
        let Some(destination) = self.attempts.answered_by(envelope, header) else {
            return self.counters.handshakes_repeated += 1;
        };
        let Some(attempt) = self.attempts.all.get_mut(&destination) else { return };
        let Some(agreement) = attempt.initiator.finish(header, packet) else {
            return self.counters.dropped_forged += 1;
        };
        let peer = Peer { slot: agreement.remote.slot, ..Peer::sender_of(envelope, header) };
        let (id, started, protocol) = (attempt.id, attempt.started, attempt.envelope.protocol);
        let (has_packets, out) = (!attempt.held.is_empty(), attempt.envelope);
        let is_lookup = matches!(destination.target, Target::Service(_));
        if is_lookup {
            self.listeners.insert(destination, (peer.slot, now + LISTENER_LIFE));
            self.attempts.has_listener_news = true;
        }
        // Connecting again and again to one process must not push out the sessions that its packets are on.
        let is_good =
            |it: &Session| it.remote_instance == agreement.remote.instance && !it.is_due(now, &self.limits);
        if !(is_lookup && self.current(&peer).is_some_and(is_good)) {
            self.insert(id, Session::new(started, peer, protocol, &agreement, &self.limits));
            self.establish(now, id);
            if !has_packets {
                self.confirm(now, peer, &out);
            }
        }
        self.end_attempt(now, &destination, peer);
    }
}

fn envelope_to(peer: Peer, protocol: Protocol) -> Envelope {
    let (source, destination) = (peer.local, peer.remote);
    Envelope { protocol, source, destination, source_port: 0, traffic_class: TrafficClass::default() }
}
