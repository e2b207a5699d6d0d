//! Tags on what one process tells another of the path between them, for which there may never be a session.
//!
//! They cover no address from the IP header, which NAT may have changed, and nothing fresh. So a finding can be
//! replayed, and must cause no more than a message.

use ring::hmac;

use super::Sealer;
use crate::ClusterKeys;
use crate::keys::{Key, expand};

const TAG_LEN: usize = 32;
/// There is a tag for each key, since the peer may have only one of them.
const TAGS_LEN: usize = ClusterKeys::MAX * TAG_LEN;

fn hmac_key(key: &Key) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, &expand(&key.presence, &[b"finding"]))
}

impl Sealer {
    /// Writes the tags over the last 128 bytes of a finding.
    pub fn sign_finding(&self, packet: &mut [u8]) {
        let Some((text, tags)) = packet.split_last_chunk_mut::<TAGS_LEN>() else { return };
        for (key, tag) in self.keys.0.iter().zip(tags.chunks_mut(TAG_LEN)) {
            tag.copy_from_slice(hmac::sign(&hmac_key(key), text).as_ref());
        }
    }

    /// Whether a holder of one of our keys made this finding. Any other is counted.
    pub fn check_finding(&mut self, packet: &[u8]) -> bool {
        let is_authentic = packet.split_last_chunk::<TAGS_LEN>().is_some_and(|(text, tags)| {
            let mut keys = self.keys.0.iter().map(hmac_key);
            keys.any(|key| tags.chunks(TAG_LEN).any(|tag| hmac::verify(&key, text, tag).is_ok()))
        });
        self.counters.dropped_forged += u64::from(!is_authentic);
        is_authentic
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Limits;

    #[test]
    fn a_finding_passes_under_any_shared_key_and_with_no_byte_changed() {
        let [old, new, other] = [(); 3].map(|()| ClusterKeys::generate().unwrap());
        let sealer =
            |text: &str| Sealer::new(ClusterKeys::parse(text).unwrap(), 1, Limits::default()).unwrap();
        let mut packet = [7; 2 * TAGS_LEN];
        sealer(&format!("{old}\n{new}")).sign_finding(&mut packet);
        assert_eq!([&old, &new, &other].map(|key| sealer(key).check_finding(&packet)), [true, true, false]);
        let mut receiver = sealer(&old);
        for at in 0..TAGS_LEN + TAG_LEN {
            let mut changed = packet;
            changed[at] ^= 1;
            assert!(!receiver.check_finding(&changed) && !receiver.check_finding(&packet[..at]));
        }
        assert_eq!(receiver.counters().dropped_forged, 2 * (TAGS_LEN + TAG_LEN) as u64);
    }
}
