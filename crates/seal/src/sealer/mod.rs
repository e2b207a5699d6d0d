//! One process's sessions: clear packets go in and sealed ones come out, and the reverse.
//!
//! Nothing clear comes out on the side of the wire, and nothing unverified on the side of the transport. What is not
//! authenticated, which is every notice, can start a handshake or explain a failure, and can end nothing.

mod challenge;
mod epoch;
mod farewell;
mod finding;
mod initiate;
mod receive;
mod respond;
mod send;

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::Duration;

use rustc_hash::FxHashMap;
use veroce_proto::{Instant, Platform};
use veroce_wire::sealed::{Header, Kind};
use veroce_wire::{Ecn, Envelope, Qpn, TrafficClass};

use self::initiate::{Attempts, Destination, Target};
use self::respond::Responses;
use crate::handshake::Identity;
use crate::mismatch::Mismatches;
use crate::rate::RateLimit;
use crate::session::{Peer, Session};
use crate::{ClusterKeys, Limits, Mismatch};

/// The sessions with one peer whose packets are still taken: the ends may each have started one, and be renewing it.
const SESSIONS_PER_PEER: usize = 4;
/// How long a session outlives the removal of its key: time for a handshake under another, with no stall.
const REMOVED_KEY_GRACE: Duration = Duration::from_secs(2);
const LEAST_BETWEEN_SWEEPS: Duration = Duration::from_secs(1);
/// Handshakes and notices take this many source ports in turn, so that a retry does not meet the same dead path.
const PATHS: u16 = 8;

/// Packets in one envelope and for one process, of one length but for the last.
#[derive(Clone, Copy, Debug)]
pub struct Packets<'a> {
    /// Their network headers.
    pub envelope: Envelope,
    /// Each from its BTH to the room for its ICRC.
    pub bytes: &'a [u8],
    /// The length of each but the last.
    pub segment_len: usize,
}

/// Packets for the wire.
#[derive(Clone, Debug)]
pub struct Transmit {
    /// Their network headers.
    pub envelope: Envelope,
    /// Their UDP payloads.
    pub bytes: Vec<u8>,
    /// The length of each but the last.
    pub segment_len: usize,
}

/// A clear packet that was dropped, whose sender may deserve to hear why.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ClearPacket {
    /// Its network headers.
    pub envelope: Envelope,
    /// The QP that it was for.
    pub dest_qp: Qpn,
    /// The process that sent it, if it says: only datagrams and the CM's messages do.
    pub source_slot: Option<u8>,
}

/// What has been refused, and what has been agreed. Each packet that is refused counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the device's counters of the same names say what each is")]
#[non_exhaustive]
pub struct Counters {
    pub dropped_clear: u64,
    pub dropped_forged: u64,
    pub dropped_replayed: u64,
    pub dropped_no_session: u64,
    pub dropped_wrong_key: u64,
    pub dropped_no_key: u64,
    pub dropped_handshakes: u64,
    pub dropped_unsent: u64,
    pub handshakes_answered: u64,
    pub handshakes_repeated: u64,
    pub key_notices: u64,
    pub sessions_established: u64,
}

/// Seals and opens one process's packets. With no keys it only tells those who send it sealed ones so.
pub struct Sealer {
    keys: ClusterKeys,
    limits: Limits,
    slot: u8,
    instance: u64,
    first_port: u16,
    /// By our number for each.
    sessions: FxHashMap<u32, Session>,
    /// The confirmed sessions with each peer, oldest first. We send on the last.
    peers: FxHashMap<Peer, Vec<u32>>,
    /// Which process lately answered for a service, and until when that is believed.
    listeners: FxHashMap<Destination, (u8, Instant)>,
    attempts: Attempts,
    responses: Responses,
    notice_rate: RateLimit,
    mismatches: Mismatches,
    clear_packets: Vec<ClearPacket>,
    farewells: VecDeque<(Envelope, Vec<u8>)>,
    outbox: VecDeque<Transmit>,
    sweep_at: Option<Instant>,
    epoch_packets: usize,
    counters: Counters,
}

impl Sealer {
    /// For the process in `slot`.
    pub fn new(keys: ClusterKeys, slot: u8, limits: Limits) -> Result<Self, getrandom::Error> {
        Ok(Self {
            keys,
            limits,
            slot,
            instance: getrandom::u64()?,
            first_port: Platform::default().first_port,
            sessions: FxHashMap::default(),
            peers: FxHashMap::default(),
            listeners: FxHashMap::default(),
            attempts: Attempts::default(),
            responses: Responses::new(),
            notice_rate: RateLimit::new(1000, 256),
            mismatches: Mismatches::default(),
            clear_packets: Vec::new(),
            farewells: VecDeque::new(),
            outbox: VecDeque::new(),
            sweep_at: None,
            epoch_packets: 0,
            counters: Counters::default(),
        })
    }

    /// Takes up keys that changed `age` ago. Sessions under one that is gone are replaced, or else end.
    pub fn set_keys(&mut self, now: Instant, keys: ClusterKeys, age: Duration) {
        if keys == self.keys {
            return;
        }
        self.keys = keys;
        // The peer may not know yet, so it is given as long again to move.
        let [end, last] = [1, 2].map(|times| now + (times * REMOVED_KEY_GRACE).saturating_sub(age));
        for session in self.sessions.values_mut() {
            if self.keys.fingerprints().all(|it| it != session.fingerprint) {
                session.renew_at = now;
                session.send_until = session.send_until.min(end);
                session.receive_until = session.receive_until.min(last);
            }
        }
        // A peer that only sends to us would otherwise learn of it by losing packets.
        let due = |peer: &&Peer| self.current(peer).is_some_and(|session| session.renew_at == now);
        for peer in self.peers.keys().filter(due).copied().collect::<Vec<_>>() {
            self.renew(now, peer);
        }
        self.restart_attempts(now);
        self.sweep_at = Instant::earliest([self.sweep_at, Some(last)]);
    }

    /// The next thing to send that [`seal`](Self::seal) did not return: a handshake, a notice, or packets that waited.
    #[inline]
    pub fn poll_transmit(&mut self) -> Option<Transmit> {
        self.outbox.pop_front()
    }

    /// When [`on_timer`](Self::on_timer) has something to do.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        Instant::earliest([self.attempts.deadline, self.sweep_at])
    }

    /// Repeats handshakes, and forgets old sessions.
    pub fn on_timer(&mut self, now: Instant) {
        if self.attempts.deadline.is_some_and(|due| due <= now) {
            self.repeat_attempts(now);
        }
        if self.sweep_at.is_some_and(|due| due <= now) {
            self.sessions.retain(|_, session| now < session.receive_until);
            self.peers.retain(|_, ids| {
                ids.retain(|id| self.sessions.contains_key(id));
                !ids.is_empty()
            });
            self.listeners.retain(|_, (_, until)| now < *until);
            let next = self.sessions.values().map(|session| session.receive_until).min();
            self.sweep_at = next.map(|next| next.max(now + LEAST_BETWEEN_SWEEPS));
        }
    }

    /// A mismatch that has not been reported yet, and with whom.
    pub fn poll_mismatch(&mut self) -> Option<(IpAddr, Mismatch)> {
        self.mismatches.take_new()
    }

    /// What lately seemed wrong between this address's keys and ours.
    pub fn mismatch(&self, now: Instant, peer: IpAddr) -> Option<Mismatch> {
        self.mismatches.with(now, peer)
    }

    /// One of the clear packets that were lately dropped.
    pub fn poll_clear_packet(&mut self) -> Option<ClearPacket> {
        self.clear_packets.pop()
    }

    /// Tells the process that sent a clear packet in this envelope that it needs a key.
    pub fn demand_key(&mut self, now: Instant, envelope: &Envelope, source_slot: u8) {
        self.mismatches.note(now, envelope.source, Mismatch::PeerHasNoKey);
        self.notify(now, envelope, Kind::KeyNeeded, source_slot, (0, 0));
    }

    /// What has happened so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// The sessions that are held, confirmed or not.
    pub fn session_count(&self) -> usize {
        self.sessions.len()
    }

    #[inline]
    fn current(&self, peer: &Peer) -> Option<&Session> {
        self.sessions.get(self.peers.get(peer)?.last()?)
    }

    /// Who we are in a new handshake.
    fn new_identity(&self) -> Option<Identity> {
        loop {
            let session = getrandom::u32().ok()?;
            if !self.sessions.contains_key(&session) && !self.attempts.has_id(session) {
                return Some(Identity { slot: self.slot, session, instance: self.instance });
            }
        }
    }

    fn insert(&mut self, id: u32, session: Session) {
        self.sweep_at = Instant::earliest([self.sweep_at, Some(session.receive_until)]);
        self.sessions.insert(id, session);
    }

    /// Starts to use a session that has just been confirmed, unless one with its peer was started later.
    fn establish(&mut self, now: Instant, id: u32) {
        let Some(&Session { peer, started, .. }) = self.sessions.get(&id) else { return };
        self.counters.sessions_established += 1;
        self.mismatches.forget(peer.remote);
        let ids = self.peers.entry(peer).or_default();
        let place =
            ids.partition_point(|id| self.sessions.get(id).is_none_or(|other| other.started <= started));
        ids.insert(place, id);
        let is_current = place + 1 == ids.len();
        if ids.len() > SESSIONS_PER_PEER {
            self.sessions.remove(&ids.remove(0));
        }
        if is_current {
            self.end_attempt(now, &Destination::new(peer, Target::Slot(peer.slot)), peer);
        }
    }

    /// Sends a notice, which is only a header, and so no longer than the packet that drew it.
    fn notify(
        &mut self,
        now: Instant,
        cause: &Envelope,
        kind: Kind,
        dest_slot: u8,
        (session, counter): (u32, u32),
    ) {
        if self.notice_rate.allows(now) {
            let (source_slot, protocol) = (self.slot, cause.protocol);
            let header = Header { kind, source_port: 0, source_slot, dest_slot, protocol, session, counter };
            self.reply(cause, header.encode().to_vec());
        }
    }

    fn reply(&mut self, cause: &Envelope, message: Vec<u8>) {
        let back = Envelope { source: cause.destination, destination: cause.source, ..*cause };
        self.send_message(&back, cause.source_port, message);
    }

    fn send_message(&mut self, envelope: &Envelope, path: u16, bytes: Vec<u8>) {
        let source_port = self.first_port + path % PATHS;
        let traffic_class = TrafficClass::new(envelope.traffic_class.dscp(), Ecn::NotEct);
        let envelope = Envelope { source_port, traffic_class, ..*envelope };
        self.outbox.push_back(Transmit { envelope, segment_len: bytes.len(), bytes });
    }
}
