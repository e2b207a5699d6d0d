//! The invariant CRC: zlib's CRC-32 over the packet from its IP header on, with the fields that a
//! network may change set to ones.
//!
//! It covers the IPv4 identification field, which a UDP socket cannot see. [`Icrc::solve_id`] recovers it.

use crate::{Bth, Envelope};

/// The ICRC's length on the wire.
pub const LEN: usize = 4;

/// Ones stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;
const MAX_NETWORK_LEN: usize = 60 + 8;
const IPV4_ID: usize = 4;
const BTH_CONGESTION_BYTE: usize = 4;
/// A packet up to this long is copied behind the network headers, since one CRC call beats two.
const SHORT: usize = 192;

/// The ICRC of packets that share their network headers, as those of one batch do.
#[derive(Clone, Debug)]
pub struct Icrc {
    /// The masked network headers, then room for the start of a packet.
    prefix: [u8; LRH_LEN + MAX_NETWORK_LEN + SHORT],
    network_end: usize,
    is_ipv4: bool,
}

impl Icrc {
    /// For packets of `transport_len` bytes (BTH to ICRC) in this envelope.
    #[inline]
    pub fn new(envelope: &Envelope, transport_len: usize) -> Self {
        let mut icrc = Self::blank(envelope.encoded_len(), envelope.is_ipv4());
        envelope.encode(transport_len, 0, &mut icrc.prefix[LRH_LEN..]);
        icrc.mask(envelope.protocol.udp_port().is_some());
        icrc
    }

    /// For a packet behind these very bytes: an IPv4 or IPv6 header and a UDP header, or a GRH.
    /// Returns the IPv4 ID too, or `None` for bytes that are none of those.
    pub fn from_network_headers(headers: &[u8]) -> Option<(Self, u16)> {
        let first = *headers.first()?;
        let (is_ipv4, has_udp) = match (first >> 4, headers.len()) {
            (4, len @ 28..) if len == usize::from(first & 0xF) * 4 + 8 => (true, true),
            (6, 48) => (false, true),
            (6, 40) => (false, false),
            _ => return None,
        };
        let mut icrc = Self::blank(headers.len(), is_ipv4);
        icrc.prefix[LRH_LEN..icrc.network_end].copy_from_slice(headers);
        icrc.mask(has_udp);
        Some((icrc, if is_ipv4 { u16::from_be_bytes([headers[IPV4_ID], headers[IPV4_ID + 1]]) } else { 0 }))
    }

    #[inline]
    fn blank(network_len: usize, is_ipv4: bool) -> Self {
        Self { prefix: [0xFF; _], network_end: LRH_LEN + network_len, is_ipv4 }
    }

    #[inline]
    fn mask(&mut self, has_udp: bool) {
        let headers = &mut self.prefix[LRH_LEN..self.network_end];
        if self.is_ipv4 {
            // The ToS, the TTL and the header checksum.
            for at in [1, 8, 10, 11] {
                headers[at] = 0xFF;
            }
        } else {
            // The traffic class, the flow label and the hop limit.
            headers[0] |= 0x0F;
            for at in [1, 2, 3, 7] {
                headers[at] = 0xFF;
            }
        }
        if has_udp && let Some(checksum) = headers.last_chunk_mut() {
            *checksum = [0xFF; 2];
        }
    }

    /// The ICRC of `covered`, the bytes from the BTH to the end of the pad.
    #[inline]
    pub fn compute(&mut self, ipv4_id: u16, covered: &[u8]) -> u32 {
        if self.is_ipv4 {
            self.prefix[LRH_LEN + IPV4_ID..][..2].copy_from_slice(&ipv4_id.to_be_bytes());
        }
        // Of a long packet, copy enough to leave whole 64-byte blocks, which the CRC is fastest on.
        let copied =
            if covered.len() <= SHORT { covered.len() } else { Bth::LEN + (covered.len() - Bth::LEN) % 64 };
        let (start, rest) = covered.split_at(copied);
        let end = self.network_end + copied;
        self.prefix[self.network_end..end].copy_from_slice(start);
        self.prefix[self.network_end + BTH_CONGESTION_BYTE] = 0xFF;
        let mut crc = crc32fast::Hasher::new();
        crc.update(&self.prefix[..end]);
        if !rest.is_empty() {
            crc.update(rest);
        }
        crc.finalize()
    }

    /// Fills the last four bytes of `packet` with its ICRC.
    #[inline]
    pub fn seal(&mut self, ipv4_id: u16, packet: &mut [u8]) {
        if let Some((covered, stored)) = packet.split_last_chunk_mut() {
            *stored = self.compute(ipv4_id, covered).to_le_bytes();
        }
    }

    /// Whether `packet` ends in its ICRC.
    #[inline]
    pub fn check(&mut self, ipv4_id: u16, packet: &[u8]) -> bool {
        self.mismatch(ipv4_id, packet) == Some(0)
    }

    /// The IPv4 ID that makes the ICRC of `packet` right, if any does. It costs least if `guess` is it.
    ///
    /// Damage passes for some ID once in 65,536 times, so a caller that knows which IDs its peer uses
    /// should hold it to them. Without an IPv4 header the check is whole, and `guess` comes back.
    #[inline]
    pub fn solve_id(&mut self, guess: u16, packet: &[u8]) -> Option<u16> {
        match self.mismatch(guess, packet)? {
            0 => Some(guess),
            mismatch if self.is_ipv4 => {
                // A CRC is linear: the mismatch is the error in the ID, advanced over the bytes from there on.
                let bytes = self.network_end - LRH_LEN - IPV4_ID + packet.len() - LEN;
                let error = u16::try_from(rewind(mismatch, u16::try_from(bytes).ok()?)).ok()?;
                Some(guess ^ error.swap_bytes())
            }
            _ => None,
        }
    }

    #[inline]
    fn mismatch(&mut self, ipv4_id: u16, packet: &[u8]) -> Option<u32> {
        let (covered, stored) = packet.split_last_chunk()?;
        Some(self.compute(ipv4_id, covered) ^ u32::from_le_bytes(*stored))
    }
}

/// Fills the last four bytes of one packet with its ICRC.
pub fn seal(envelope: &Envelope, ipv4_id: u16, packet: &mut [u8]) {
    Icrc::new(envelope, packet.len()).seal(ipv4_id, packet);
}

// Polynomials are bit-reversed, as in the CRC's register: the top bit is x^0.
const POLYNOMIAL: u32 = 0xEDB8_8320;
const ONE: u32 = 1 << 31;

const fn multiply(mut a: u32, b: u32) -> u32 {
    let (mut product, mut bit) = (0, 0);
    while bit < 32 {
        product ^= a & (b >> (31 - bit) & 1).wrapping_neg();
        a = a >> 1 ^ POLYNOMIAL & (a & 1).wrapping_neg();
        bit += 1;
    }
    product
}

const fn powers(base: u32) -> [u32; 257] {
    let (mut table, mut n) = ([ONE; 257], 1);
    while n < table.len() {
        table[n] = multiply(table[n - 1], base);
        n += 1;
    }
    table
}

/// Undoes feeding `bytes` zero bytes to a CRC register.
fn rewind(register: u32, bytes: u16) -> u32 {
    const BACK_ONE_BIT: u32 = POLYNOMIAL << 1 | 1;
    static BACK_BYTES: [u32; 257] = powers(powers(BACK_ONE_BIT)[8]);
    static BACK_256_BYTES: [u32; 257] = powers(BACK_BYTES[256]);
    let [high, low] = bytes.to_be_bytes().map(usize::from);
    multiply(multiply(register, BACK_BYTES[low]), BACK_256_BYTES[high])
}
