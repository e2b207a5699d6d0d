//! The invariant CRC: zlib's CRC-32 over the packet from its IP header on, with the fields that a
//! network may change set to ones.
//!
//! It covers the IPv4 identification field, which a UDP socket cannot see. [`Icrc::solve_id`] recovers it.

use veroce_crc::multiply;
use veroce_crc::polynomial::{self, powers, x_to_the};

use crate::Envelope;

/// The ICRC's length on the wire.
pub const LEN: usize = 4;

/// Ones stand in for InfiniBand's local route header.
const LRH_LEN: usize = 8;
const MAX_NETWORK_LEN: usize = 60 + 8;
const IPV4_ID: usize = 4;
const BTH_CONGESTION_BYTE: usize = 4;
/// An IPv4 header with no options, and a UDP header.
const PLAIN_IPV4_LEN: usize = 20 + 8;

/// The ICRC of packets that share their network headers, as those of one batch do.
///
/// A CRC is linear, so what differs from packet to packet before the payload, the ID and the masked byte of the BTH,
/// is a correction to one starting value. Each packet then takes one pass, and no copy.
#[derive(Clone, Copy, Debug)]
pub struct Icrc {
    /// The register after the masked network headers, with an ID of 0.
    start: u32,
    /// With IPv4, the bytes of the network headers from the ID on.
    from_id: Option<u16>,
}

impl Icrc {
    /// For packets of `transport_len` bytes (BTH to ICRC) in this envelope.
    #[inline]
    pub fn new(envelope: &Envelope, transport_len: usize) -> Self {
        let mut prefix = [0xFF; LRH_LEN + Envelope::MAX_LEN];
        let len = envelope.encode(transport_len, 0, &mut prefix[LRH_LEN..]);
        Self::after(&mut prefix[..LRH_LEN + len], envelope.is_ipv4(), envelope.protocol.udp_port().is_some())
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
        let mut prefix = [0xFF; LRH_LEN + MAX_NETWORK_LEN];
        let prefix = &mut prefix[..LRH_LEN + headers.len()];
        prefix[LRH_LEN..].copy_from_slice(headers);
        let id = if is_ipv4 { u16::from_be_bytes([headers[IPV4_ID], headers[IPV4_ID + 1]]) } else { 0 };
        Some((Self::after(prefix, is_ipv4, has_udp), id))
    }

    /// Masks the network headers that follow the LRH in `prefix`.
    #[inline]
    fn after(prefix: &mut [u8], is_ipv4: bool, has_udp: bool) -> Self {
        let headers = &mut prefix[LRH_LEN..];
        let from_id = is_ipv4.then_some((headers.len() - IPV4_ID) as u16);
        if is_ipv4 {
            // The ToS, the TTL and the header checksum.
            for at in [1, 8, 10, 11] {
                headers[at] = 0xFF;
            }
            headers[IPV4_ID..][..2].fill(0);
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
        Self { start: veroce_crc::update(!0, prefix), from_id }
    }

    /// The ICRC of `covered`, the bytes from the BTH to the end of the pad.
    #[inline]
    pub fn compute(&self, ipv4_id: u16, covered: &[u8]) -> u32 {
        !self.register_after(ipv4_id, covered)
    }

    #[inline]
    fn register_after(&self, ipv4_id: u16, covered: &[u8]) -> u32 {
        const PLAIN: u16 = (PLAIN_IPV4_LEN - IPV4_ID) as u16;
        static ID_HIGH: [u32; 256] = multiples(FORWARD_BYTES[PLAIN as usize]);
        static ID_LOW: [u32; 256] = multiples(FORWARD_BYTES[PLAIN as usize - 1]);
        static UNMASKED: [u32; 256] = multiples(BACK_BYTES[BTH_CONGESTION_BYTE]);
        let [high, low] = ipv4_id.to_be_bytes().map(usize::from);
        let for_id = match self.from_id {
            Some(PLAIN) => ID_HIGH[high] ^ ID_LOW[low],
            Some(bytes) => multiply(ipv4_id.swap_bytes().into(), FORWARD_BYTES[usize::from(bytes)]),
            None => 0,
        };
        let for_mask = covered.get(BTH_CONGESTION_BYTE).map_or(0, |byte| UNMASKED[usize::from(!byte)]);
        veroce_crc::update(self.start ^ for_id ^ for_mask, covered)
    }

    /// Fills the last four bytes of `packet` with its ICRC.
    #[inline]
    pub fn seal(&self, ipv4_id: u16, packet: &mut [u8]) {
        if let Some((covered, stored)) = packet.split_last_chunk_mut() {
            *stored = self.compute(ipv4_id, covered).to_le_bytes();
        }
    }

    /// The same as [`seal`](Self::seal), but it reads only the headers, which are what comes before `payload`.
    #[doc(hidden)]
    #[inline]
    pub fn seal_with(&self, ipv4_id: u16, packet: &mut [u8], payload: PayloadCrc) {
        static FORWARD_WORDS: [u32; PayloadCrc::MAX_LEN / 4 + 1] = powers(x_to_the(32));
        if let Some((covered, stored)) = packet.split_last_chunk_mut() {
            let headers =
                self.register_after(ipv4_id, &covered[..covered.len() - 4 * payload.words as usize]);
            let advanced = multiply(headers, FORWARD_WORDS[payload.words as usize]);
            *stored = (!(advanced ^ payload.register)).to_le_bytes();
        }
    }

    /// Whether `packet` ends in its ICRC.
    #[inline]
    pub fn check(&self, ipv4_id: u16, packet: &[u8]) -> bool {
        self.mismatch(ipv4_id, packet) == Some(0)
    }

    /// The IPv4 ID that makes the ICRC of `packet` right, if any does. It costs least if `guess` is it.
    ///
    /// Damage passes for some ID once in 65,536 times, so a caller that knows which IDs its peer uses
    /// should hold it to them. Without an IPv4 header the check is whole, and `guess` comes back.
    #[inline]
    pub fn solve_id(&self, guess: u16, packet: &[u8]) -> Option<u16> {
        match self.mismatch(guess, packet)? {
            0 => Some(guess),
            mismatch => {
                // The mismatch is the error in the ID, advanced over the bytes from there on.
                let bytes = usize::from(self.from_id?) + packet.len() - LEN;
                let error = u16::try_from(rewind(mismatch, u16::try_from(bytes).ok()?)).ok()?;
                Some(guess ^ error.swap_bytes())
            }
        }
    }

    #[inline]
    fn mismatch(&self, ipv4_id: u16, packet: &[u8]) -> Option<u32> {
        let (covered, stored) = packet.split_last_chunk()?;
        Some(self.compute(ipv4_id, covered) ^ u32::from_le_bytes(*stored))
    }
}

/// A payload's share of the ICRC, which can be taken while it is copied, before the packet's port and ID are known.
#[doc(hidden)]
#[derive(Clone, Copy, Debug)]
pub struct PayloadCrc {
    words: u32,
    register: u32,
}

impl PayloadCrc {
    /// Below this, joining the shares costs about as much as a second pass.
    const MIN_LEN: usize = 1024;
    const MAX_LEN: usize = 4096;

    /// Whether a payload of this length should have one. Such a payload has no pad.
    #[inline]
    pub fn suits(len: usize) -> bool {
        (Self::MIN_LEN..=Self::MAX_LEN).contains(&len) && len.is_multiple_of(4)
    }

    /// For a payload whose length [suits](Self::suits), and that takes a register of 0 to `register`.
    #[inline]
    pub fn new(len: usize, register: u32) -> Self {
        debug_assert!(Self::suits(len));
        Self { words: len as u32 / 4, register }
    }
}

/// The [`Icrc`] that was last asked for. Making one costs more than a small packet's whole CRC, and in a
/// conversation it is nearly always the same.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recent(Option<(Envelope, usize, Icrc)>);

impl Recent {
    /// The same as [`Icrc::new`].
    #[inline]
    pub fn get(&mut self, envelope: &Envelope, transport_len: usize) -> Icrc {
        match &self.0 {
            Some((last, len, icrc)) if *len == transport_len && last == envelope => *icrc,
            _ => self.0.insert((*envelope, transport_len, Icrc::new(envelope, transport_len))).2,
        }
    }
}

/// Fills the last four bytes of one packet with its ICRC.
pub fn seal(envelope: &Envelope, ipv4_id: u16, packet: &mut [u8]) {
    Icrc::new(envelope, packet.len()).seal(ipv4_id, packet);
}

/// The product of `factor` and each byte.
const fn multiples(factor: u32) -> [u32; 256] {
    let (mut table, mut byte) = ([0; 256], 0);
    while byte < table.len() {
        table[byte] = polynomial::multiply(byte as u32, factor);
        byte += 1;
    }
    table
}

/// What feeding a register so many zero bytes multiplies it by, and what undoes that.
static FORWARD_BYTES: [u32; 257] = powers(x_to_the(8));
static BACK_BYTES: [u32; 257] = powers(x_to_the(-8));

/// Undoes feeding `bytes` zero bytes to a CRC register.
fn rewind(register: u32, bytes: u16) -> u32 {
    static BACK_256_BYTES: [u32; 257] = powers(BACK_BYTES[256]);
    let [high, low] = bytes.to_be_bytes().map(usize::from);
    multiply(multiply(register, BACK_BYTES[low]), BACK_256_BYTES[high])
}
