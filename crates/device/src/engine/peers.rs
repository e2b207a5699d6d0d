//! What all of this process's QPs have in flight to each other process.
//!
//! Each QP's window keeps within the peer's receive buffer, but a thousand windows do not. So QPs that share a peer
//! also share a budget, and while it is spent they wait in line.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use slab::Slab;
use veroce_proto::{Crowd, Flight, Instant, Turn};
use veroce_wire::Qpn;

use super::budget::Budget;
use crate::net::steering;

/// A peer that has delivered nothing for this long, beyond two round trips, may be dead; or only the QPs that hold
/// the budget may be. Those in line then find out, one each `SCOUT_GAP`.
const SILENCE: Duration = Duration::from_millis(30);
const SCOUT_GAP: Duration = Duration::from_millis(1);

/// A host, and the slot of a process on it.
type Name = (IpAddr, u8);

#[derive(Debug)]
struct Peer {
    name: Name,
    qps: usize,
    in_flight: u64,
    budget: Budget,
    line: VecDeque<usize>,
    /// When the latest packet known to have arrived was sent.
    answered: Instant,
    delivered_at: Instant,
    /// When the first in line may scout, unless something is delivered before.
    scouts_at: Instant,
    may_scout: bool,
}

/// One QP's part in its peer's budget.
#[derive(Debug)]
pub(crate) struct Share {
    peer: usize,
    qp: usize,
    in_flight: u64,
    delivered: u64,
    is_in_line: bool,
}

#[derive(Debug)]
pub(crate) struct Peers {
    all: Slab<Peer>,
    keys: HashMap<Name, usize>,
    /// The most that may wait in a peer's receive buffer.
    most_queued: u64,
    /// No peer needs a scout before this.
    deadline: Option<Instant>,
}

impl Peers {
    /// Peers are taken to have as large a receive buffer as ours, which holds `capacity`.
    pub fn new(capacity: u64) -> Self {
        Self { all: Slab::new(), keys: HashMap::new(), most_queued: capacity / 2, deadline: None }
    }

    pub fn join(&mut self, qp: usize, host: IpAddr, their_qp: Qpn) -> Share {
        let name = (host, steering(their_qp));
        let new = || Peer {
            name,
            qps: 0,
            in_flight: 0,
            budget: Budget::new(self.most_queued),
            line: VecDeque::new(),
            answered: Instant::ZERO,
            delivered_at: Instant::ZERO,
            scouts_at: Instant::ZERO,
            may_scout: false,
        };
        let peer = *self.keys.entry(name).or_insert_with(|| self.all.insert(new()));
        self.all[peer].qps += 1;
        Share { peer, qp, in_flight: 0, delivered: 0, is_in_line: false }
    }

    /// Returns a QP whose turn has come.
    pub fn leave(&mut self, share: Share) -> Option<usize> {
        let peer = &mut self.all[share.peer];
        peer.in_flight -= share.in_flight;
        peer.line.retain(|qp| *qp != share.qp);
        peer.qps -= 1;
        if peer.qps > 0 {
            return peer.next();
        }
        self.keys.remove(&self.all.remove(share.peer).name);
        None
    }

    /// The other QPs, as this one is to see them while it sends. One that has only a lone packet to send passes
    /// the line, or a short message would wait for a whole turn of every bulk QP.
    #[inline]
    pub fn crowd(&mut self, share: &mut Share, has_lone_packet: impl FnOnce() -> bool) -> Crowd {
        let peer = &mut self.all[share.peer];
        let in_flight = peer.in_flight - share.in_flight;
        let mut turn = match peer.line.front() {
            Some(first) if *first != share.qp => Turn::Wait,
            _ if peer.budget.allows(in_flight) => Turn::Full,
            Some(_) if std::mem::take(&mut peer.may_scout) => Turn::Scout,
            _ => Turn::Wait,
        };
        if turn != Turn::Wait && std::mem::take(&mut share.is_in_line) {
            peer.line.pop_front();
        }
        if turn == Turn::Wait && peer.budget.allows_one_more(in_flight) && has_lone_packet() {
            turn = Turn::Scout;
        }
        Crowd { turn, ..self.crowd_for_timer(share) }
    }

    /// The same, as it is to see them when a timer ends. That gives it no turn.
    #[inline]
    pub fn crowd_for_timer(&self, share: &Share) -> Crowd {
        let peer = &self.all[share.peer];
        let in_flight = peer.in_flight - share.in_flight;
        let rtt = if in_flight > 0 { peer.budget.latest_rtt() } else { Duration::ZERO };
        Crowd { in_flight, turn: Turn::Wait, delivered_at: peer.delivered_at, answered: peer.answered, rtt }
    }

    /// Notes where a QP stands once it has sent what it could. Returns a QP whose turn has come.
    #[inline]
    pub fn account(&mut self, now: Instant, share: &mut Share, flight: Flight) -> Option<usize> {
        let peer = &mut self.all[share.peer];
        if flight.answered > peer.answered {
            peer.answered = flight.answered;
            peer.budget.on_answer(now, flight.answered);
        }
        // The count ends when the QP fails.
        let delivered =
            flight.delivered.saturating_sub(std::mem::replace(&mut share.delivered, flight.delivered));
        if delivered > 0 {
            peer.delivered_at = now;
        }
        if delivered > 0 || peer.in_flight == 0 {
            peer.on_life(now, delivered);
        }
        // A flight that later packets have overtaken is in no queue.
        let bytes =
            if flight.unanswered_since.is_some_and(|since| since < peer.answered) { 0 } else { flight.bytes };
        peer.in_flight = peer.in_flight - std::mem::replace(&mut share.in_flight, bytes) + bytes;
        if peer.in_flight == 0 {
            peer.budget.on_empty(now);
        }
        if flight.wants_turn && !std::mem::replace(&mut share.is_in_line, true) {
            peer.line.push_back(share.qp);
            self.deadline = Some(self.deadline.map_or(peer.scouts_at, |due| due.min(peer.scouts_at)));
        }
        peer.next()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Gives `wake` the QPs that are to scout.
    #[inline]
    pub fn on_timer(&mut self, now: Instant, mut wake: impl FnMut(usize)) {
        if self.deadline.take_if(|due| *due <= now).is_none() {
            return;
        }
        for (_, peer) in &mut self.all {
            let Some(&first) = peer.line.front() else { continue };
            if peer.scouts_at <= now {
                (peer.may_scout, peer.scouts_at) = (true, now + SCOUT_GAP);
                peer.budget.on_empty(now);
                wake(first);
            }
            self.deadline = Some(self.deadline.map_or(peer.scouts_at, |due| due.min(peer.scouts_at)));
        }
    }
}

impl Peer {
    #[inline]
    fn next(&self) -> Option<usize> {
        self.line.front().copied().filter(|_| self.budget.allows(self.in_flight))
    }

    /// It has taken `delivered` more bytes, or owes no answer.
    #[inline]
    fn on_life(&mut self, now: Instant, delivered: u64) {
        (self.scouts_at, self.may_scout) = (now + SILENCE + 2 * self.budget.rtt(), false);
        self.budget.on_delivery(now, delivered, !self.line.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    fn at(millis: u64) -> Instant {
        Instant::ZERO + Duration::from_millis(millis)
    }

    /// Sends `bytes` if the QP has a full turn. Returns its turn, and who is next.
    fn offer(peers: &mut Peers, share: &mut Share, bytes: u64) -> (Turn, Option<usize>) {
        let turn = peers.crowd(share, || false).turn;
        let wants_turn = turn != Turn::Full;
        let flight = Flight { bytes: if wants_turn { 0 } else { bytes }, wants_turn, ..Flight::default() };
        (turn, peers.account(at(0), share, flight))
    }

    #[test]
    fn qps_wait_in_line_for_their_own_peer_alone() {
        let mut peers = Peers::new(200);
        let [mut a, mut b, mut c] = [0, 1, 2].map(|qp| peers.join(qp, HOST, Qpn::new(0x01_0000 + qp as u32)));
        let mut elsewhere = peers.join(3, HOST, Qpn::new(0x02_0000));
        assert_eq!(offer(&mut peers, &mut a, 500), (Turn::Full, None));
        assert_eq!(offer(&mut peers, &mut b, 100), (Turn::Wait, None));
        assert_eq!(offer(&mut peers, &mut c, 100), (Turn::Wait, None));
        assert_eq!(offer(&mut peers, &mut elsewhere, 100), (Turn::Full, None));
        // Its flight has landed, and it goes to the back.
        assert_eq!(offer(&mut peers, &mut a, 100), (Turn::Wait, Some(1)));
        assert_eq!(offer(&mut peers, &mut b, 100), (Turn::Full, None));
        assert_eq!(peers.leave(b), Some(2));
        assert_eq!(peers.leave(c), Some(0));
        assert_eq!((peers.leave(a), peers.leave(elsewhere)), (None, None));
        assert!(peers.all.is_empty() && peers.keys.is_empty());
    }

    #[test]
    fn a_lone_packet_passes_the_line_up_to_twice_the_budget() {
        for (held, turn) in [(150, Turn::Scout), (200, Turn::Wait)] {
            let mut peers = Peers::new(200);
            let [mut a, mut b, mut ping] = [0, 1, 2].map(|qp| peers.join(qp, HOST, Qpn::new(2)));
            offer(&mut peers, &mut a, held);
            offer(&mut peers, &mut b, 100);
            assert_eq!(peers.crowd(&mut ping, || true).turn, turn);
            assert_eq!(offer(&mut peers, &mut a, 100), (Turn::Wait, Some(1)));
        }
    }

    #[test]
    fn a_silent_flight_holds_the_budget_until_a_scout_is_answered() {
        let mut peers = Peers::new(200);
        let [mut dead, mut live] = [0, 1].map(|qp| peers.join(qp, HOST, Qpn::new(2)));
        offer(&mut peers, &mut dead, 500);
        offer(&mut peers, &mut live, 100);
        let retrying = Flight { bytes: 500, unanswered_since: Some(at(5)), ..Flight::default() };
        assert_eq!(peers.account(at(29), &mut dead, retrying), None);

        assert_eq!(peers.deadline(), Some(at(30)));
        let mut woken = Vec::new();
        peers.on_timer(at(30), |qp| woken.push(qp));
        assert_eq!((woken, peers.crowd(&mut live, || false).turn), (vec![1], Turn::Scout));
        let answered = Flight { delivered: 1, answered: at(30), wants_turn: true, ..Flight::default() };
        assert_eq!(peers.account(at(31), &mut live, answered), None);
        assert_eq!(peers.account(at(32), &mut dead, retrying), Some(1));
    }
}
