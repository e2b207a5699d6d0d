//! What all of this process's QPs have in flight to each other process.
//!
//! Each QP's window keeps within the peer's receive buffer, but a thousand windows do not. So QPs that share a peer
//! also share a budget, and while it is spent they wait in line.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::time::Duration;

use slab::Slab;
use veroce_proto::{Crowd, Flight, Instant};
use veroce_wire::Qpn;

use crate::net::steering;

/// Acknowledgments come in clumps, so a rate is taken over at least this long.
const LEAST_SPELL: Duration = Duration::from_millis(5);

/// A host, and the slot of a process on it.
type Name = (IpAddr, u8);

#[derive(Debug)]
struct Peer {
    name: Name,
    qps: usize,
    in_flight: u64,
    budget: u64,
    line: VecDeque<usize>,
    least_rtt: Duration,
    /// The bytes delivered since this time.
    spell: (u64, Instant),
}

/// One QP's part in its peer's budget.
#[derive(Debug)]
pub(crate) struct Share {
    peer: usize,
    qp: usize,
    flight: Flight,
    is_in_line: bool,
}

#[derive(Debug)]
pub(crate) struct Peers {
    all: Slab<Peer>,
    keys: HashMap<Name, usize>,
    /// What may wait in a peer's receive buffer.
    queued: u64,
}

impl Peers {
    /// Peers are taken to have as large a receive buffer as ours, which holds `capacity` and marks at half of that.
    pub fn new(capacity: u64) -> Self {
        Self { all: Slab::new(), keys: HashMap::new(), queued: capacity / 2 }
    }

    pub fn join(&mut self, qp: usize, host: IpAddr, their_qp: Qpn) -> Share {
        let name = (host, steering(their_qp));
        let new = || Peer {
            name,
            qps: 0,
            in_flight: 0,
            budget: self.queued,
            line: VecDeque::new(),
            least_rtt: Duration::MAX,
            spell: (0, Instant::ZERO),
        };
        let peer = *self.keys.entry(name).or_insert_with(|| self.all.insert(new()));
        self.all[peer].qps += 1;
        Share { peer, qp, flight: Flight::default(), is_in_line: false }
    }

    /// Returns a QP whose turn has come.
    pub fn leave(&mut self, share: Share) -> Option<usize> {
        let peer = &mut self.all[share.peer];
        peer.in_flight -= share.flight.bytes;
        peer.line.retain(|qp| *qp != share.qp);
        peer.qps -= 1;
        if peer.qps > 0 {
            return peer.next();
        }
        self.keys.remove(&self.all.remove(share.peer).name);
        None
    }

    /// The other QPs, as this one is to see them while it sends.
    #[inline]
    pub fn crowd(&mut self, share: &mut Share) -> Crowd {
        let peer = &mut self.all[share.peer];
        let in_flight = peer.in_flight - share.flight.bytes;
        let has_turn = in_flight < peer.budget && peer.line.front().is_none_or(|qp| *qp == share.qp);
        if has_turn && std::mem::take(&mut share.is_in_line) {
            peer.line.pop_front();
        }
        Crowd { in_flight, has_turn }
    }

    /// Notes where a QP stands once it has sent what it could. Returns a QP whose turn has come.
    #[inline]
    pub fn account(&mut self, now: Instant, share: &mut Share, flight: Flight) -> Option<usize> {
        let peer = &mut self.all[share.peer];
        let before = std::mem::replace(&mut share.flight, flight);
        peer.in_flight = peer.in_flight - before.bytes + flight.bytes;
        // The count ends when the QP fails.
        peer.spell.0 += flight.delivered.saturating_sub(before.delivered);
        peer.least_rtt = flight.least_rtt.map_or(peer.least_rtt, |rtt| rtt.min(peer.least_rtt));
        let (delivered, elapsed) = (peer.spell.0, now - peer.spell.1);
        if elapsed >= peer.least_rtt.max(LEAST_SPELL) {
            // What is on the wire is in no buffer. Allowing twice that lets the rate double each round trip.
            let on_wire = delivered as f64 * peer.least_rtt.div_duration_f64(elapsed);
            (peer.budget, peer.spell) = (self.queued + 2 * on_wire as u64, (0, now));
        }
        if flight.wants_turn && !std::mem::replace(&mut share.is_in_line, true) {
            peer.line.push_back(share.qp);
        }
        peer.next()
    }
}

impl Share {
    #[inline]
    pub fn is_in_line(&self) -> bool {
        self.is_in_line
    }
}

impl Peer {
    #[inline]
    fn next(&self) -> Option<usize> {
        self.line.front().copied().filter(|_| self.in_flight < self.budget)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOST: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

    /// Sends `bytes` if the QP has its turn. Returns whether it had, and who is next.
    fn offer(peers: &mut Peers, share: &mut Share, bytes: u64) -> (bool, Option<usize>) {
        let has_turn = peers.crowd(share).has_turn;
        let flight =
            Flight { bytes: if has_turn { bytes } else { 0 }, wants_turn: !has_turn, ..Flight::default() };
        (has_turn, peers.account(Instant::ZERO, share, flight))
    }

    #[test]
    fn qps_wait_in_line_for_their_own_peer_alone() {
        let mut peers = Peers::new(200);
        let [mut a, mut b, mut c] = [0, 1, 2].map(|qp| peers.join(qp, HOST, Qpn::new(0x01_0000 + qp as u32)));
        let mut elsewhere = peers.join(3, HOST, Qpn::new(0x02_0000));
        assert_eq!(offer(&mut peers, &mut a, 500), (true, None));
        assert_eq!(offer(&mut peers, &mut b, 100), (false, None));
        assert_eq!(offer(&mut peers, &mut c, 100), (false, None));
        assert_eq!(offer(&mut peers, &mut elsewhere, 100), (true, None));
        // Its flight has landed, and it goes to the back.
        assert_eq!(offer(&mut peers, &mut a, 100), (false, Some(1)));
        assert_eq!(offer(&mut peers, &mut b, 100), (true, None));
        assert_eq!(peers.leave(b), Some(2));
        assert_eq!(peers.leave(c), Some(0));
        assert_eq!((peers.leave(a), peers.leave(elsewhere)), (None, None));
        assert!(peers.all.is_empty() && peers.keys.is_empty());
    }

    #[test]
    fn a_long_path_holds_more() {
        let mut peers = Peers::new(200);
        let [mut a, mut b] = [0, 1].map(|qp| peers.join(qp, HOST, Qpn::new(2)));
        // A megabyte is delivered every 10 ms.
        for (step, rtt_millis, has_turn) in [(1, 10, true), (2, 6, true), (3, 4, false)] {
            let least_rtt = Some(Duration::from_millis(rtt_millis));
            let flight = Flight { bytes: 1 << 20, delivered: step << 20, least_rtt, wants_turn: false };
            peers.account(Instant::ZERO + Duration::from_millis(10 * step), &mut a, flight);
            assert_eq!(peers.crowd(&mut b), Crowd { in_flight: 1 << 20, has_turn });
        }
    }
}
