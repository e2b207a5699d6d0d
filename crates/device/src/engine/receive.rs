//! From datagrams to QPs: the ICRC first, then the headers, and only then any change of state.

use veroce_proto::{Incoming, Instant};
use veroce_wire::{Bth, Ecn, Envelope, Header, Kind, Packet, Protocol, Qpn, Service, Syndrome, TrafficClass};

use super::Engine;
use crate::net::Datagram;

/// A reply may take a few requests, such as data and then a flag.
const REPLIES: u8 = 3;

/// What a pass over the sockets brought.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Arrivals {
    pub packets: u32,
    /// There were Reads or atomics among them, which the program takes no part in.
    pub has_fetches: bool,
    /// There were Sends among them.
    pub has_sends: bool,
}

impl Engine {
    /// Reads what has arrived, once.
    #[inline]
    pub(super) fn receive(&mut self, now: Instant, thorough: bool) -> Arrivals {
        let mut arrivals = Arrivals::default();
        let Some(mut inbox) = self.inbox.take() else { return arrivals };
        if self.resources.network.receive(now, &mut inbox, thorough) {
            let now = self.clock.now();
            for datagram in inbox.datagrams() {
                self.receive_datagram(now, datagram, inbox.is_backlogged(), &mut arrivals);
            }
        }
        self.inbox = Some(inbox);
        arrivals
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
        for (index, bytes) in datagram.bytes.chunks(datagram.segment_len).enumerate() {
            if index > 0 && bytes.len() != datagram.segment_len {
                icrc = self.icrcs[1].get(&envelope, bytes.len());
            }
            let id = if datagram.ipv4_id.is_some() {
                icrc.check(guess, bytes).then_some(guess)
            } else {
                icrc.solve_id(guess, bytes)
            };
            guess = id.unwrap_or(guess).wrapping_add(1);
            arrivals.packets += 1;
            let solved = id.filter(|_| datagram.ipv4_id.is_none() && envelope.is_ipv4());
            let kind = self.receive_packet(now, &envelope, bytes, id.is_some(), solved);
            arrivals.has_sends |= kind == Some(Kind::Send);
            arrivals.has_fetches |=
                matches!(kind, Some(Kind::ReadRequest | Kind::CompareSwap | Kind::FetchAdd));
        }
    }

    /// `solved` is the IPv4 ID, where the ICRC is all that vouches for it. Returns what the packet was.
    #[inline]
    fn receive_packet(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        bytes: &[u8],
        passes: bool,
        solved: Option<u16>,
    ) -> Option<Kind> {
        let Some(dest_qp) =
            Bth::peek_dest_qp(bytes).filter(|_| bytes.len() >= Bth::LEN + veroce_wire::icrc::LEN)
        else {
            self.counters.dropped_malformed += 1;
            return None;
        };
        let key = self.qps.find(dest_qp);
        let is_believed = |engine: &mut Self, key: usize, id| {
            let entry = &mut engine.qps.all[key];
            // Datagrams come from many senders, and a stranger must not teach us about the peer.
            let is_peer =
                entry.qp.spec().service != Service::Ud && entry.qp.envelope().destination == envelope.source;
            !is_peer || entry.ids.accepts(id, envelope.protocol)
        };
        if !passes || key.zip(solved).is_some_and(|(key, id)| !is_believed(self, key, id)) {
            self.counters.dropped_icrc += 1;
            key.into_iter().for_each(|key| self.on_icrc_failure(key, envelope));
            return None;
        }
        let trimmed = bytes.len() == Header::TRIMMED_LEN
            && envelope.protocol == Protocol::Veroce
            && envelope.traffic_class.dscp() == self.settings.trimmed_dscp;
        let cut = trimmed
            .then(|| Header::parse_trimmed(bytes).ok())
            .flatten()
            .map(|header| Packet { header, payload: &[] });
        let trimmed = cut.is_some();
        let Ok(packet) = cut.map_or_else(|| Packet::parse(envelope.protocol, bytes), Ok) else {
            self.counters.dropped_malformed += 1;
            return None;
        };
        if envelope.destination.is_multicast() {
            if dest_qp == Qpn::MULTICAST {
                self.receive_multicast(
                    now,
                    &Incoming { envelope, header: &packet.header, payload: packet.payload, trimmed },
                );
            } else {
                self.counters.dropped_no_qp += 1;
            }
            return None;
        }
        if dest_qp == Qpn::MANAGEMENT {
            self.receive_management(envelope, &packet);
            return None;
        }
        let Some(key) = key else {
            self.counters.dropped_no_qp += 1;
            return None;
        };
        let entry = &mut self.qps.all[key];
        entry.icrc_failures = 0;
        if packet.header.bth.opcode.kind().is_request() {
            entry.replies_left = REPLIES;
        }
        let (qp, mut host) = entry.split(now, &mut self.resources);
        qp.receive(
            now,
            &Incoming { envelope, header: &packet.header, payload: packet.payload, trimmed },
            &mut host,
        );
        let is_other_protocol = envelope.protocol != qp.envelope().protocol;
        if entry.next_retry.is_some_and(|(_, progress)| progress != entry.progress()) {
            entry.next_retry = None;
        }
        if matches!(packet.header.aeth.syndrome, Syndrome::Rnr(_)) {
            self.qps.space_retries(key, now);
        }
        if is_other_protocol {
            self.on_other_protocol(key, envelope);
        }
        self.settle(key);
        self.qps.make_ready(key);
        Some(packet.header.bth.opcode.kind())
    }
}
