//! Opens what arrives. A packet changes nothing but a counter until its tag has been checked.

use veroce_proto::Instant;
use veroce_wire::cm::Mad;
use veroce_wire::sealed::{ANY_SLOT, Header, Kind};
use veroce_wire::{Envelope, Layout, Qpn, icrc};

use super::send::MAD_START;
use super::{ClearPacket, Sealer};
use crate::session::Peer;
use crate::{Fingerprint, Mismatch};

const MAX_CLEAR_PACKETS: usize = 16;
/// A CM message starts, after the MAD's header, with its sender's id, whose top byte is the sender's slot.
const CM_SENDER_SLOT: usize = MAD_START + 24;

impl Sealer {
    /// Opens a batch in place, and returns the length of the authentic packets, which it moves to the start.
    ///
    /// Each is then `OVERHEAD` shorter, and ends in room for an ICRC.
    #[inline]
    pub fn open(&mut self, now: Instant, envelope: &Envelope, batch: &mut [u8], segment_len: usize) -> usize {
        let mut len = 0;
        for start in (0..batch.len()).step_by(segment_len.max(1)) {
            let end = batch.len().min(start + segment_len.max(1));
            match Header::parse(envelope.protocol, &batch[start..end]) {
                Some(header) if header.kind == Kind::Data && !self.keys.0.is_empty() => {
                    let opened = self.open_data(now, envelope, &header, &mut batch[len..end], start - len);
                    len += opened.map_or(0, |opened| opened + icrc::LEN);
                }
                Some(header) => self.on_message(now, envelope, &header, &batch[start..end]),
                None => self.on_clear(envelope, &batch[start..end]),
            }
        }
        len
    }

    #[inline]
    fn open_data(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        header: &Header,
        buffer: &mut [u8],
        start: usize,
    ) -> Option<usize> {
        let Some(session) = self.sessions.get_mut(&header.session).filter(|it| it.can_receive(now)) else {
            self.counters.dropped_no_session += 1;
            if header.dest_slot == self.slot {
                self.notify(now, envelope, Kind::NoSession, header.source_slot, (header.session, 0));
            }
            return None;
        };
        let is_in_place = session.peer == Peer::sender_of(envelope, header)
            && [envelope.source_port, 0].contains(&header.source_port);
        if is_in_place && !session.window.is_fresh(header.counter) {
            self.counters.dropped_replayed += 1;
            return None;
        }
        let Some(len) = is_in_place.then(|| session.open(header, buffer, start)).flatten() else {
            self.counters.dropped_forged += 1;
            return None;
        };
        session.window.record(header.counter);
        (session.protocol, session.is_heard) = (envelope.protocol, true);
        if !std::mem::replace(&mut session.is_confirmed, true) {
            self.establish(now, header.session);
        }
        self.count_toward_epoch(1);
        // An empty one only confirms its session.
        Some(len).filter(|len| *len > 0)
    }

    #[cold]
    fn on_message(&mut self, now: Instant, envelope: &Envelope, header: &Header, packet: &[u8]) {
        let is_ours =
            header.dest_slot == self.slot || (header.kind, header.dest_slot) == (Kind::Initiation, ANY_SLOT);
        if !is_ours {
            return self.counters.dropped_no_session += 1;
        }
        let Some(ours) = self.keys.fingerprints().next() else {
            return self.on_message_with_no_key(now, envelope, header);
        };
        let mismatch = match header.kind {
            _ if header.source_port != 0 => return self.counters.dropped_forged += 1,
            Kind::Initiation => return self.on_initiation(now, envelope, header, packet),
            Kind::Response => return self.on_response(now, envelope, header, packet),
            Kind::Farewell => return self.on_farewell(envelope, header, packet),
            Kind::WrongKey => Some(Mismatch::WrongKey { ours, theirs: Fingerprint(header.counter) }),
            Kind::NoKey => Some(Mismatch::PeerHasNoKey),
            // These never come to a process's own ports.
            Kind::Challenge | Kind::Running | Kind::Stopped | Kind::Inquiry => {
                return self.counters.dropped_forged += 1;
            }
            Kind::Data | Kind::NoSession | Kind::KeyNeeded => None,
        };
        self.counters.key_notices += 1;
        // A notice must name a handshake or a session of ours, which only those who see our packets can do.
        let peer = Peer::sender_of(envelope, header);
        if let Some(mismatch) = mismatch.filter(|_| self.attempts.answered_by(envelope, header).is_some()) {
            self.mismatches.note(now, peer.remote, mismatch);
        } else if self.current(&peer).is_some_and(|session| session.remote_id == header.session) {
            self.suspect(now, peer);
        }
    }

    fn on_message_with_no_key(&mut self, now: Instant, envelope: &Envelope, header: &Header) {
        self.counters.dropped_no_key += 1;
        if matches!(header.kind, Kind::Initiation | Kind::KeyNeeded) {
            self.mismatches.note(now, envelope.source, Mismatch::WeHaveNoKey);
        }
        // A notice never draws another.
        if matches!(header.kind, Kind::Initiation | Kind::Data) {
            self.notify(now, envelope, Kind::NoKey, header.source_slot, (header.session, 0));
        }
    }

    #[cold]
    fn on_clear(&mut self, envelope: &Envelope, packet: &[u8]) {
        self.counters.dropped_clear += 1;
        let Ok(veroce_wire::Packet { header, payload }) =
            veroce_wire::Packet::parse(envelope.protocol, packet)
        else {
            return;
        };
        let dest_qp = header.bth.dest_qp;
        let source_slot = if dest_qp == Qpn::MANAGEMENT {
            Mad::peek_recipient(payload).and(packet.get(CM_SENDER_SLOT).copied())
        } else {
            let is_datagram = header.bth.opcode.layout(envelope.protocol).contains(Layout::DETH);
            is_datagram.then(|| header.deth.source_qp.slot())
        };
        if self.clear_packets.len() < MAX_CLEAR_PACKETS {
            self.clear_packets.push(ClearPacket { envelope: *envelope, dest_qp, source_slot });
        }
    }
}
