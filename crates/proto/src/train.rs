//! Trains: consecutive packets from the middle of one veRoCE message, which are accounted for at once.
//!
//! Their headers differ only by a step in the PSN, the packet offset and a Write's address, so the first stands for all.
//! A train is no new kind of packet. Whoever cannot take one whole takes its packets one by one, with the same result.

use veroce_wire::{Envelope, Header, Kind, Position};

use crate::{Incoming, Mtu, Outgoing, Payload, Place};

/// The headers of a train.
#[derive(Clone, Copy, Debug)]
pub struct Train<'a> {
    /// Their network headers.
    pub envelope: &'a Envelope,
    /// The first one's transport headers. If it asks for an acknowledgment, it is the last packet that does.
    pub first: &'a Header,
    /// The payload of each.
    pub mtu: Mtu,
    /// How many there are.
    pub packets: u32,
}

impl Train<'_> {
    /// Whether a packet with these headers can be in a train.
    #[inline]
    pub fn can_hold(header: &Header) -> bool {
        header.bth.opcode.position() == Position::Middle && !header.bth.retransmission
    }

    /// The payload of them all.
    #[inline]
    pub fn payload_len(&self) -> u32 {
        self.packets * self.mtu.bytes()
    }

    /// The headers of packet `index`.
    #[inline]
    pub fn header(&self, index: u32) -> Header {
        self.part(index, 1)
    }

    /// What is `first` to the train of `packets` from `index` on.
    #[inline]
    pub fn part(&self, index: u32, packets: u32) -> Header {
        let mut header = *self.first;
        header.bth.psn += index;
        header.bth.ack_request &= index + packets == self.packets;
        header.po = (header.po + index) & Header::UNKNOWN_PO;
        if header.bth.opcode.kind() == Kind::Write {
            header.reth.address = header.reth.address.wrapping_add((index * self.mtu.bytes()).into());
        }
        header
    }

    /// The part of `payload` that `packets` from `index` on carry.
    #[inline]
    pub fn place(&self, payload: Place, index: u32, packets: u32) -> Place {
        let mtu = self.mtu.bytes();
        Place { address: payload.address + u64::from(index * mtu), len: packets * mtu }
    }

    /// Gives `send` its packets one by one.
    #[inline]
    pub fn for_each(&self, payload: Place, mut send: impl FnMut(Outgoing<'_>)) {
        for index in 0..self.packets {
            let (header, place) = (self.header(index), [self.place(payload, index, 1)]);
            send(Outgoing { envelope: *self.envelope, header: &header, payload: Payload::Places(&place) });
        }
    }
}

/// A train whose packets have all passed their ICRCs.
#[derive(Clone, Copy, Debug)]
pub struct IncomingTrain<'a> {
    /// Its headers.
    pub train: Train<'a>,
    /// From the first packet's payload to the end of the last one's.
    pub bytes: &'a [u8],
    /// From one packet's payload to the next one's. Headers may lie between.
    pub stride: usize,
}

impl<'a> IncomingTrain<'a> {
    /// The payload of packet `index`.
    #[inline]
    pub fn payload(&self, index: u32) -> &'a [u8] {
        &self.bytes[index as usize * self.stride..][..self.train.mtu.bytes() as usize]
    }

    /// The first packet, which asks for an acknowledgment if the last does.
    #[inline]
    pub(crate) fn leader(&self) -> Incoming<'a> {
        Incoming::new(self.train.envelope, self.train.first, self.payload(0))
    }

    /// Fills `place`, which has room for just the whole payload.
    #[inline]
    pub(crate) fn store(&self, memory: &mut impl crate::Memory, place: Place) {
        if self.stride == self.train.mtu.bytes() as usize {
            return memory.store(place, self.bytes);
        }
        for index in 0..self.train.packets {
            memory.store(self.train.place(place, index, 1), self.payload(index));
        }
    }
}
