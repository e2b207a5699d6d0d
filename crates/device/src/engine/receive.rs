//! From datagrams to QPs: the ICRC first, then the headers, and only then any change of state.

use std::time::Duration;

use veroce_proto::{Incoming, Instant, QpId, Train};
use veroce_wire::{Bth, Ecn, Envelope, Header, Kind, Opcode, Packet, Qpn, Service, TrafficClass};

use super::Engine;
use super::prediction::Prediction;
use crate::net::{Datagram, Timestamp};

/// What a pass over the rings and the sockets brought.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arrivals {
    pub packets: u32,
    /// There were Reads or atomics among them, which the program takes no part in.
    pub has_fetches: bool,
    /// There were Sends among them.
    pub has_sends: bool,
    /// The last came from a socket, and its message has more.
    pub is_mid_message: bool,
}

impl Arrivals {
    /// Counts a packet, which was of this kind if a QP took it.
    #[inline]
    pub(super) fn count(&mut self, kind: Option<Kind>) {
        self.packets += 1;
        self.has_sends |= kind == Some(Kind::Send);
        self.has_fetches |= kind.is_some_and(Kind::has_response);
    }

    /// Counts the packets of a train that a QP took.
    #[inline]
    pub(super) fn count_train(&mut self, train: &Train<'_>) {
        self.count(Some(train.first.bth.opcode.kind()));
        self.packets += train.packets - 1;
    }
}

impl Engine {
    /// Reads what has arrived, once.
    #[inline]
    pub(super) fn receive(&mut self, now: Instant, thorough: bool) -> Arrivals {
        let mut arrivals = Arrivals::default();
        if let Some(thorough) = self.receive_from_rings(now, thorough, &mut arrivals) {
            self.receive_from_sockets(now, thorough, &mut arrivals);
        }
        arrivals
    }

    #[inline]
    fn receive_from_sockets(&mut self, now: Instant, thorough: bool, arrivals: &mut Arrivals) {
        let Some(mut inbox) = self.inbox.take() else { return };
        if self.resources.network.receive(now, &mut inbox, thorough) {
            let now = self.clock.now();
            self.guarded(|engine| {
                for datagram in inbox.datagrams() {
                    engine.receive_datagram(now, datagram, inbox.is_backlogged(), arrivals);
                }
            });
            if self.resources.network.take_key_news() {
                self.guarded(Self::receive_farewells);
                self.explain_keys(now);
            }
        }
        self.inbox = Some(inbox);
    }

    fn receive_datagram(
        &mut self,
        now: Instant,
        datagram: Datagram<'_>,
        is_backlogged: bool,
        arrivals: &mut Arrivals,
    ) {
        let mut envelope = datagram.envelope;
        // The receive buffer is a queue like any other, so it marks like one.
        if is_backlogged {
            envelope.traffic_class = TrafficClass::new(envelope.traffic_class.dscp(), Ecn::Ce);
        }
        let mut icrc = self.icrcs[0].get(&envelope, datagram.segment_len.min(datagram.bytes.len()));
        let mut guess = datagram.ipv4_id.unwrap_or(0);
        let is_sealed = self.resources.network.is_sealed();
        // A train that a QP has declined is not looked for again in its own packets.
        let (mut packets, mut next_look) = (datagram.bytes.chunks(datagram.segment_len).enumerate(), 0);
        while let Some((index, bytes)) = packets.next() {
            if index >= next_look && packets.len() > 0 {
                let rest = &datagram.bytes[index * datagram.segment_len..];
                let check = Some((icrc, guess)).filter(|_| !is_sealed);
                match self.receive_predicted(now, &envelope, (rest, datagram.segment_len), check, arrivals) {
                    Prediction::Taken(count) => {
                        packets.nth(count - 2);
                        guess = guess.wrapping_add(count as u16);
                        continue;
                    }
                    Prediction::Declined(count) => next_look = index + count,
                }
            }
            if index > 0 && bytes.len() != datagram.segment_len {
                icrc = self.icrcs[1].get(&envelope, bytes.len());
            }
            let id = if is_sealed {
                Some(guess)
            } else if datagram.ipv4_id.is_some() {
                icrc.check(guess, bytes).then_some(guess)
            } else {
                icrc.solve_id(guess, bytes)
            };
            guess = id.unwrap_or(guess).wrapping_add(1);
            let solved = id.filter(|_| !is_sealed && datagram.ipv4_id.is_none() && envelope.is_ipv4());
            let opcode = self.receive_packet((now, datagram.arrived), &envelope, bytes, id.is_some(), solved);
            arrivals.count(opcode.map(Opcode::kind));
            arrivals.is_mid_message = opcode.is_some_and(|opcode| !opcode.position().ends());
        }
    }

    /// `solved` is the IPv4 ID, where the ICRC is all that vouches for it. Returns what the packet was.
    #[inline]
    fn receive_packet(
        &mut self,
        (now, arrived): (Instant, Option<Timestamp>),
        envelope: &Envelope,
        bytes: &[u8],
        passes: bool,
        solved: Option<u16>,
    ) -> Option<Opcode> {
        let Some(dest_qp) =
            Bth::peek_dest_qp(bytes).filter(|_| bytes.len() >= Bth::LEN + veroce_wire::icrc::LEN)
        else {
            self.counters.dropped_malformed += 1;
            return None;
        };
        let key = self.numbers.find(dest_qp);
        let (mut ids, mut is_believed, mut trimmed) = (None, passes, false);
        if let Some(key) = key.filter(|_| passes) {
            let (qp, entry) = self.endpoint.attached_mut(key);
            // Datagrams come from many senders, and a stranger must not teach us about the peer.
            let is_peer = qp.spec().service != Service::Ud && qp.envelope().destination == envelope.source;
            if let Some(id) = solved.filter(|_| is_peer) {
                let mut learnt = entry.ids;
                is_believed = learnt.accepts(id, envelope.protocol);
                // A second large ID in a row is believed, so the first must be remembered.
                if is_believed { ids = Some(learnt) } else { entry.ids = learnt }
            }
            // A packet that has opened is whole, and nothing vouches for its DSCP.
            trimmed = qp.is_trimmed(envelope) && !self.resources.network.is_sealed();
        }
        if !is_believed {
            self.counters.dropped_icrc += 1;
            key.into_iter().for_each(|key| self.on_icrc_failure(key, envelope));
            return None;
        }
        // What has no payload to cut is whole, whatever its DSCP.
        let cut = trimmed.then(|| Header::parse_trimmed(bytes).ok()).flatten();
        let Ok(packet) = cut.map_or_else(
            || Packet::parse(envelope.protocol, bytes),
            |header| Ok(Packet { header, payload: &[] }),
        ) else {
            self.counters.dropped_malformed += 1;
            return None;
        };
        let kind = packet.header.bth.opcode.kind();
        let is_probe = matches!(kind, Kind::RttRequest | Kind::RttResponse);
        let waited = arrived.filter(|_| is_probe).map_or(Duration::ZERO, |arrived| {
            // `now` may be milliseconds old, if this thread has been off the CPU since.
            let age = arrived.age();
            age.saturating_sub(self.clock.now() - now)
        });
        let incoming =
            Incoming::new(envelope, &packet.header, packet.payload).trimmed(cut.is_some()).waited(waited);
        let key = match key {
            _ if envelope.destination.is_multicast() && dest_qp == Qpn::MULTICAST => {
                self.receive_multicast(now, &incoming);
                return None;
            }
            _ if !envelope.destination.is_multicast() && dest_qp == Qpn::MANAGEMENT => {
                self.receive_management(envelope, &packet);
                return None;
            }
            Some(key) if !envelope.destination.is_multicast() => key,
            _ => {
                self.counters.dropped_no_qp += 1;
                return None;
            }
        };
        if !self.deliver(now, key, &incoming) {
            self.on_other_protocol(key, envelope);
            return None;
        }
        let (_, entry) = self.endpoint.attached_mut(key);
        (entry.icrc_failures, entry.ids) = (0, ids.unwrap_or(entry.ids));
        // Whoever asks for a wire gets it in both directions.
        if entry.attached.ring.is_some() {
            self.move_to_wire(key);
        }
        self.on_taken(key, kind);
        Some(packet.header.bth.opcode)
    }

    /// A QP has taken a packet, from either datapath.
    #[inline]
    pub(super) fn on_taken(&mut self, key: QpId, kind: Kind) -> Kind {
        if kind.is_request() {
            self.endpoint.attached_mut(key).1.posting.on_request();
        }
        self.settle();
        kind
    }
}
