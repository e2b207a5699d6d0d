//! Farewells: CM messages that are sealed in advance, for the stand-in to send if the process dies.
//!
//! A session would have expired by then, so each is sealed under a key of its own, derived from a cluster key, its
//! addresses and the 64 random bits of its header. It can be replayed, but names only a connection that has ended. So it
//! never comes out among the packets of a session, which would be answered.

use ring::aead::{Aad, LessSafeKey};
use veroce_wire::cm::MAD_LEN;
use veroce_wire::sealed::{Header, Kind, OVERHEAD};
use veroce_wire::{Bth, Envelope, Qpn, icrc};

use super::Sealer;
use super::send::MAD_START;
use crate::keys::{Key, expand, gid};
use crate::session::{nonce, traffic_key};

/// That of every CM message, from its BTH to its ICRC.
const CLEAR_LEN: usize = MAD_START + MAD_LEN + icrc::LEN;
/// More than a device reads at once.
const MAX_WAITING: usize = 8192;

impl Sealer {
    /// A packet for QP 1 of the process in `dest_slot`, sealed under each key, since the peer may have only one of them.
    pub fn seal_farewell(&self, envelope: &Envelope, dest_slot: u8, packet: &[u8]) -> Vec<Vec<u8>> {
        let seal = |key: &Key| {
            let header = Header {
                kind: Kind::Farewell,
                source_port: 0,
                source_slot: self.slot,
                dest_slot,
                protocol: envelope.protocol,
                session: getrandom::u32().ok()?,
                counter: getrandom::u32().ok()?,
            };
            let mut body = packet[..packet.len().checked_sub(icrc::LEN)?].to_vec();
            one_time_key(key, envelope, &header)
                .seal_in_place_append_tag(nonce(0), Aad::empty(), &mut body)
                .ok()?;
            Some([&header.encode()[..], &body].concat())
        };
        self.keys.0.iter().filter_map(seal).collect()
    }

    /// A farewell that has been opened, which ends in room for an ICRC.
    pub fn poll_farewell(&mut self) -> Option<(Envelope, Vec<u8>)> {
        self.farewells.pop_front()
    }

    /// Counts a farewell that ended no connection.
    pub fn on_stale_farewell(&mut self) {
        self.counters.dropped_replayed += 1;
    }

    #[cold]
    pub(super) fn on_farewell(&mut self, envelope: &Envelope, header: &Header, packet: &[u8]) {
        let open = |key: &Key| {
            let (mut body, key) = (packet[Header::LEN..].to_vec(), one_time_key(key, envelope, header));
            key.open_in_place(nonce(0), Aad::empty(), &mut body).ok()?;
            body.truncate(CLEAR_LEN);
            Some(body).filter(|clear| Bth::peek_dest_qp(clear) == Some(Qpn::MANAGEMENT))
        };
        let has_right_len = packet.len() == CLEAR_LEN + OVERHEAD;
        match has_right_len.then(|| self.keys.0.iter().find_map(open)).flatten() {
            None => self.counters.dropped_forged += 1,
            Some(_) if self.farewells.len() == MAX_WAITING => self.on_stale_farewell(),
            Some(clear) => self.farewells.push_back((*envelope, clear)),
        }
    }
}

fn one_time_key(key: &Key, envelope: &Envelope, header: &Header) -> LessSafeKey {
    traffic_key(&expand(
        &key.farewell,
        &[&gid(envelope.source), &gid(envelope.destination), &header.encode()],
    ))
}
