//! Farewells: CM messages that are sealed in advance, for the stand-in to send if the process dies.
//!
//! A session would have expired by then, so each is sealed under a key of its own, derived from a cluster key, its
//! addresses and the 64 random bits of its header. It can be replayed, but names only a connection that has ended.

use ring::aead::{Aad, LessSafeKey, Tag};
use veroce_wire::sealed::{Header, Kind, TAG_LEN};
use veroce_wire::{Bth, Envelope, Qpn, icrc};

use super::Sealer;
use crate::keys::{Key, expand, gid};
use crate::session::{nonce, traffic_key};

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

    /// Opens the farewell at `buffer[start..]` into the start of `buffer`, and returns its length if it is authentic.
    #[cold]
    pub(super) fn open_farewell(
        &mut self,
        envelope: &Envelope,
        header: &Header,
        buffer: &mut [u8],
        start: usize,
    ) -> Option<usize> {
        let open = |key: &Key| {
            let (body, tag) = buffer.get(start + Header::LEN..)?.split_last_chunk::<TAG_LEN>()?;
            let (mut body, key) = (body.to_vec(), one_time_key(key, envelope, header));
            key.open_in_place_separate_tag(nonce(0), Aad::empty(), Tag::from(*tag), &mut body, 0..).ok()?;
            Some(body)
        };
        let is_ours = |clear: &Vec<u8>| {
            header.dest_slot == self.slot && Bth::peek_dest_qp(clear) == Some(Qpn::MANAGEMENT)
        };
        let clear = self.keys.0.iter().find_map(open).filter(is_ours);
        self.counters.dropped_forged += u64::from(clear.is_none());
        clear.inspect(|clear| buffer[..clear.len()].copy_from_slice(clear)).map(|clear| clear.len())
    }
}

fn one_time_key(key: &Key, envelope: &Envelope, header: &Header) -> LessSafeKey {
    traffic_key(&expand(
        &key.farewell,
        &[&gid(envelope.source), &gid(envelope.destination), &header.encode()],
    ))
}
