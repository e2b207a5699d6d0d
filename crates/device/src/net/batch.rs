//! Packets that leave in one system call: of one envelope, for one process, and of one length but for the last.

use std::net::Ipv4Addr;

use veroce_wire::icrc::{PayloadCrc, Recent};
use veroce_wire::{Bth, Envelope, Protocol, Qpn, TrafficClass};

/// With its headers, a batch must stay under 64 KiB, or the kernel splits it early.
pub(super) const MAX_BYTES: usize = 65_000;
/// What every kernel with `UDP_SEGMENT` takes.
pub(super) const MAX_PACKETS: usize = 64;

pub(super) struct Batch {
    pub envelope: Envelope,
    pub segment_len: usize,
    /// The receiver steers a batch whole, by the top byte of its first packet's QP number.
    steering: u8,
    /// The packets that may still join.
    vacancies: usize,
    len: usize,
    count: usize,
    bytes: Box<[u8]>,
    /// For each packet, what is already known of its ICRC.
    payload_crcs: [Option<PayloadCrc>; MAX_PACKETS],
    /// Bits to flip once the ICRCs or the tags are written, as a faulty link would.
    damage: Vec<usize>,
    /// For its packets, and for a short last one.
    icrcs: [Recent; 2],
}

impl Batch {
    pub fn new() -> Self {
        let nowhere = Ipv4Addr::UNSPECIFIED.into();
        let envelope = Envelope {
            protocol: Protocol::default(),
            source: nowhere,
            destination: nowhere,
            source_port: 0,
            traffic_class: TrafficClass::default(),
        };
        let bytes = vec![0; MAX_BYTES].into();
        Self {
            envelope,
            segment_len: 0,
            steering: 0,
            vacancies: 0,
            len: 0,
            count: 0,
            bytes,
            payload_crcs: [None; MAX_PACKETS],
            damage: Vec::new(),
            icrcs: Default::default(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn accepts(&self, envelope: &Envelope, dest_qp: Qpn, len: usize) -> bool {
        self.is_empty()
            || self.vacancies > 0
                && len <= self.segment_len
                && self.steering == steering(dest_qp)
                && dest_qp != Qpn::MANAGEMENT
                && self.envelope == *envelope
    }

    /// Room for a packet that the batch [accepts](Self::accepts).
    #[inline]
    pub fn push(&mut self, envelope: &Envelope, dest_qp: Qpn, len: usize) -> &mut [u8] {
        if self.is_empty() {
            (self.envelope, self.steering, self.segment_len) = (*envelope, steering(dest_qp), len.max(1));
            // A CM message is steered by what it says, so it travels alone.
            let alone = dest_qp == Qpn::MANAGEMENT;
            self.vacancies = if alone { 1 } else { (MAX_BYTES / self.segment_len).min(MAX_PACKETS) };
        }
        self.vacancies = if len < self.segment_len { 0 } else { self.vacancies - 1 };
        self.payload_crcs[self.count] = None;
        (self.len, self.count) = (self.len + len, self.count + 1);
        &mut self.bytes[self.len - len..self.len]
    }

    /// Spares the packet that was pushed last a second pass over its payload.
    #[inline]
    pub fn set_payload_crc(&mut self, crc: PayloadCrc) {
        self.payload_crcs[self.count - 1] = Some(crc);
    }

    /// Takes back the packet that was pushed last, which has this length.
    pub fn retract(&mut self, len: usize) {
        (self.len, self.count, self.vacancies) = (self.len - len, self.count - 1, 0);
    }

    /// Flips one bit of the packet that was pushed last, counted from its end, as it leaves.
    pub fn damage_last(&mut self, bit: usize) {
        self.damage.push(self.len * 8 - 1 - bit);
    }

    /// The bits that are to be flipped.
    #[inline]
    pub fn damage(&self) -> &[usize] {
        &self.damage
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }

    #[inline]
    pub fn packets(&self) -> std::slice::Chunks<'_, u8> {
        self.bytes().chunks(self.segment_len.max(1))
    }

    /// Fills in the ICRCs, for IPv4 IDs that start at 0 and go up by `id_step`.
    #[inline]
    pub fn write_icrcs(&mut self, id_step: u16) {
        let mut icrc = self.icrcs[0].get(&self.envelope, self.segment_len);
        for (index, packet) in self.bytes[..self.len].chunks_mut(self.segment_len).enumerate() {
            if packet.len() < self.segment_len {
                icrc = self.icrcs[1].get(&self.envelope, packet.len());
            }
            let id = index as u16 * id_step;
            match self.payload_crcs[index] {
                Some(payload) => icrc.seal_with(id, packet, payload),
                None => icrc.seal(id, packet),
            }
        }
        self.flip_damage();
    }

    /// Does the damage, or undoes it before the ICRCs are written again.
    #[inline]
    pub fn flip_damage(&mut self) {
        for bit in &self.damage {
            self.bytes[bit / 8] ^= 1 << (bit % 8);
        }
    }

    #[inline]
    pub fn clear(&mut self) {
        (self.len, self.count) = (0, 0);
        self.damage.clear();
    }
}

/// The slot of the process that owns a QP.
#[inline]
pub(crate) fn steering(qp: Qpn) -> u8 {
    qp.slot()
}

#[inline]
pub(super) fn dest_qp(packet: &[u8]) -> Qpn {
    Bth::peek_dest_qp(packet).unwrap_or(Qpn::new(0))
}
