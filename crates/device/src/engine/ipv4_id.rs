//! Which IPv4 IDs to believe of a peer.
//!
//! A UDP socket cannot see the ID, so it is solved from the ICRC, which spends 16 of the ICRC's 32 bits. A peer
//! like us uses only IDs under 128, and holding it to those wins nine back.

use veroce_wire::Protocol;

/// A batch has at most this many packets, numbered from 0.
const SMALL: u16 = 128;
/// A counter cannot stay small for this many packets, so a peer that does is like us.
const SMALL_RUN: u16 = 2 * SMALL;
/// Damage makes this many plausible IDs in a row once in 2^32 times, so a peer that does uses them.
const LARGE_RUN: u8 = 2;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct IdTrust {
    small_run: u16,
    large_run: u8,
    has_used_large: bool,
}

impl IdTrust {
    /// Whether these are IDs that a peer like us uses.
    #[inline]
    pub fn are_small(first: u16, count: u16) -> bool {
        first.saturating_add(count) <= SMALL
    }

    /// Notes that so many packets in a row had small IDs.
    #[inline]
    pub fn count_small(&mut self, count: u16) {
        (self.small_run, self.large_run) = (self.small_run.saturating_add(count), 0);
    }

    /// Whether a packet whose ICRC is right for `id` is to be believed. Cards speak RoCEv2 and send any ID, so
    /// a RoCEv2 peer starts with the benefit of the doubt.
    #[inline]
    pub fn accepts(&mut self, id: u16, protocol: Protocol) -> bool {
        if id < SMALL {
            self.count_small(1);
            return true;
        }
        self.large_run = self.large_run.saturating_add(1);
        let is_open = self.small_run < SMALL_RUN && (protocol != Protocol::Veroce || self.has_used_large);
        let accepts = is_open || self.large_run >= LARGE_RUN;
        if accepts {
            (self.small_run, self.has_used_large) = (0, true);
        }
        accepts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_with_small_ids_is_held_to_them() {
        let mut trust = IdTrust::default();
        assert!(!trust.accepts(40_000, Protocol::Veroce));
        assert!((0..300).all(|id| trust.accepts(id % 15, Protocol::RoceV2)));
        assert!(!trust.accepts(40_000, Protocol::RoceV2));
    }

    #[test]
    fn a_card_that_counts_is_believed_through_the_wrap() {
        let mut trust = IdTrust::default();
        assert!((60_000..=u16::MAX).chain(0..1000).all(|id| trust.accepts(id, Protocol::RoceV2)));
        let mut trust = IdTrust::default();
        assert_eq!([500, 501, 502].map(|id| trust.accepts(id, Protocol::Veroce)), [false, true, true]);
    }
}
