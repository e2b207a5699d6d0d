//! The Ethernet frame around a packet.

use veroce_wire::{Envelope, Protocol, ROCEV1_ETHERTYPE};

const ETHERNET_LEN: usize = 14;
const TAG_LEN: usize = 4;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;
pub(super) const MAX_HEADERS_LEN: usize = ETHERNET_LEN + TAG_LEN + Envelope::MAX_LEN;

/// The Ethernet header, but for its type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link {
    pub source: [u8; 6],
    pub destination: [u8; 6],
    /// The 802.1Q priority and VLAN id.
    pub tag: Option<u16>,
}

impl Link {
    /// Writes every header that precedes a packet of `packet_len` bytes, and returns them.
    pub fn encode<'a>(
        &self,
        envelope: &Envelope,
        packet_len: usize,
        ipv4_id: u16,
        out: &'a mut [u8; MAX_HEADERS_LEN],
    ) -> &'a mut [u8] {
        let ethertype = match envelope.protocol {
            Protocol::RoceV1 => ROCEV1_ETHERTYPE,
            _ if envelope.is_ipv4() => libc::ETH_P_IP as u16,
            _ => libc::ETH_P_IPV6 as u16,
        };
        out[..12].copy_from_slice([self.destination, self.source].as_flattened());
        let mut len = 12;
        for word in self.tag.into_iter().flat_map(|tag| [libc::ETH_P_8021Q as u16, tag]).chain([ethertype]) {
            out[len..len + 2].copy_from_slice(&word.to_be_bytes());
            len += 2;
        }
        len += envelope.encode(packet_len, ipv4_id, &mut out[len..]);
        &mut out[..len]
    }
}

/// Fills in the checksum of `headers`, which end in IPv6 and UDP.
pub(super) fn fill_udp6_checksum(headers: &mut [u8], packet: &[u8]) {
    let Some(headers) = headers.last_chunk_mut::<{ IPV6_LEN + UDP_LEN }>() else { return };
    let sum = |bytes: &[u8]| -> u64 {
        bytes
            .chunks(2)
            .map(|word| u64::from(word[0]) << 8 | u64::from(word.get(1).copied().unwrap_or(0)))
            .sum()
    };
    // The pseudo-header is the addresses, which UDP's header follows, the length and the protocol.
    let total = sum(&headers[8..]) + sum(&headers[4..6]) + libc::IPPROTO_UDP as u64 + sum(packet);
    let checksum = (0xFFFF - total % 0xFFFF) as u16;
    headers[IPV6_LEN + 6..].copy_from_slice(&checksum.to_be_bytes());
}
