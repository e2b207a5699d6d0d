//! The encoded headers of consecutive packets from the middle of one veRoCE message.

use crate::{Bth, Header, Layout, Protocol, Psn};

/// Where the BTH has its AckReq bit and its PSN.
const PSN_WORD: usize = Bth::LEN - 4;
const ACK_REQUEST: u32 = 1 << 31;

/// One packet's headers, from which those of the packets after it follow by a few additions.
#[derive(Clone, Copy, Debug)]
pub struct Template {
    bytes: [u8; Header::MAX_LEN],
    len: usize,
    psn: Psn,
    po: u32,
    /// A Write's address, and where its RETH starts.
    address: Option<(u64, usize)>,
    mtu: u32,
}

impl Template {
    /// For the packets from `first` on, which is a middle packet with a payload of `mtu` bytes, and no retransmission.
    #[inline]
    pub fn new(first: &Header, mtu: u32) -> Self {
        const RETH_AND_POETH: usize = 16 + 4;
        let mut bytes = [0; Header::MAX_LEN];
        let len = first.encode(Protocol::Veroce, mtu as usize, &mut bytes);
        let has_reth = first.bth.opcode.layout(Protocol::Veroce).contains(Layout::RETH);
        let address = has_reth.then(|| (first.reth.address, len - RETH_AND_POETH));
        Self { bytes, len, psn: first.bth.psn, po: first.po, address, mtu }
    }

    /// The bytes of each packet's headers.
    #[inline]
    pub fn header_len(&self) -> usize {
        self.len
    }

    /// Writes the headers of packet `index`, and perhaps overwrites bytes that its payload will have.
    #[inline]
    pub fn write(&self, index: u32, ack_request: bool, out: &mut [u8; Header::MAX_LEN]) {
        *out = self.bytes;
        out[PSN_WORD..][..4].copy_from_slice(&self.psn_word(index, ack_request));
        out[self.len - 4..][..4].copy_from_slice(&self.po_word(index));
        if let Some((address, at)) = self.address_of(index) {
            out[at..][..8].copy_from_slice(&address);
        }
    }

    /// If `packet` starts with the headers of packet `index`: whether it asks for an acknowledgment.
    #[inline]
    pub fn predicts(&self, index: u32, packet: &[u8]) -> Option<bool> {
        let headers = packet.get(..self.len)?;
        let ack_request = headers[PSN_WORD] >> 7 == 1;
        let address = self.address_of(index);
        let mut differences = 0;
        for (at, (word, usual)) in
            (0..).step_by(4).zip(headers.as_chunks::<4>().0.iter().zip(self.bytes.as_chunks::<4>().0))
        {
            let expected = match address {
                _ if at == PSN_WORD => self.psn_word(index, ack_request),
                _ if at == self.len - 4 => self.po_word(index),
                Some(([a, b, c, d, ..], start)) if at == start => [a, b, c, d],
                Some(([.., a, b, c, d], start)) if at == start + 4 => [a, b, c, d],
                _ => *usual,
            };
            differences |= u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(expected);
        }
        (differences == 0).then_some(ack_request)
    }

    #[inline]
    fn psn_word(&self, index: u32, ack_request: bool) -> [u8; 4] {
        ((self.psn + index).get() | if ack_request { ACK_REQUEST } else { 0 }).to_be_bytes()
    }

    /// The POETH is the last header of every middle packet.
    #[inline]
    fn po_word(&self, index: u32) -> [u8; 4] {
        ((self.po + index) & Header::UNKNOWN_PO).to_be_bytes()
    }

    #[inline]
    fn address_of(&self, index: u32) -> Option<([u8; 8], usize)> {
        let offset = u64::from(index) * u64::from(self.mtu);
        self.address.map(|(address, at)| (address.wrapping_add(offset).to_be_bytes(), at))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Kind, Opcode, Position, Qpn};

    #[test]
    fn it_writes_and_predicts_just_what_the_encoder_gives() {
        let middles = (0..=u8::MAX).filter_map(|code| {
            let mut bytes = [0; Header::MAX_LEN];
            bytes[0] = code;
            Header::parse(Protocol::Veroce, &bytes).ok().map(|header| header.bth.opcode)
        });
        let middles: Vec<Opcode> = middles.filter(|opcode| opcode.position() == Position::Middle).collect();
        assert_eq!(middles.len(), 6, "Sends, Writes and Read Responses, in RC and XRC");
        for opcode in middles {
            let mut header = Header::new(opcode, Qpn::new(0x12_3456), Psn::new(0xFF_FFFE));
            (header.po, header.xrc_srq, header.reth.address, header.reth.rkey) = (7, 9, 0xFFFF_F800, 11);
            let template = Template::new(&header, 1024);
            for index in 0..5 {
                header.bth.ack_request = index == 3;
                let expected = header.to_packet(Protocol::Veroce, &[0; 1024]);
                let (mut written, len) = ([0; Header::MAX_LEN], template.header_len());
                template.write(index, index == 3, &mut written);
                assert_eq!(written[..len], expected[..len], "{opcode:?}");
                assert_eq!(template.predicts(index, &expected), Some(index == 3));
                for bit in (0..len * 8).filter(|bit| *bit != PSN_WORD * 8 + 7) {
                    let mut changed = expected.clone();
                    changed[bit / 8] ^= 1 << (bit % 8);
                    assert_eq!(template.predicts(index, &changed), None, "{opcode:?}, bit {bit}");
                }
                (header.bth.psn, header.po) = (header.bth.psn + 1, header.po + 1);
                header.reth.address += if opcode.kind() == Kind::Write { 1024 } else { 0 };
            }
        }
    }
}
