//! The two messages of `Noise_NNpsk0_25519_AESGCM_SHA256`, in veroce's framing.
//!
//! ```text
//! initiation: header, service (8), a fingerprint (4) for each key, then for each key  -> psk, e  with an identity
//! response:   header, then for the first key that the responder has                   <- e, ee   with an identity
//! ```
//!
//! The prologue is both addresses and all that precedes the Noise messages, so none of that can be changed either.

use snow::resolvers::{DefaultResolver, FallbackResolver, RingResolver};
use snow::{Builder, HandshakeState};
use veroce_wire::Envelope;
use veroce_wire::sealed::{Header, Kind, TAG_LEN};

use crate::keys::{Key, gid};
use crate::{ClusterKeys, Fingerprint};

const PATTERN: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";
const PROLOGUE_LABEL: &[u8] = b"veroce seal 1";
const SERVICE_END: usize = Header::LEN + 8;
const FINGERPRINT_LEN: usize = 4;
/// An ephemeral public key, and an encrypted identity.
const NOISE_LEN: usize = 32 + Identity::LEN + TAG_LEN;

/// The payload of either Noise message: who sent it.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub slot: u8,
    pub session: u32,
    /// Tells a process from an earlier one in its slot.
    pub instance: u64,
}

impl Identity {
    const LEN: usize = 16;

    fn write(self, noise: &mut HandshakeState, out: &mut Vec<u8>) -> Option<()> {
        let payload =
            u128::from(self.slot) << 96 | u128::from(self.session) << 64 | u128::from(self.instance);
        let mut message = [0; NOISE_LEN];
        noise.write_message(&payload.to_be_bytes(), &mut message).ok()?;
        out.extend_from_slice(&message);
        Some(())
    }

    /// A message that fails leaves `noise` as it was.
    fn read(noise: &mut HandshakeState, message: &[u8; NOISE_LEN]) -> Option<Self> {
        let mut payload = [0; Self::LEN];
        noise.read_message(message, &mut payload).ok()?;
        let payload = u128::from_be_bytes(payload);
        Some(Self { slot: (payload >> 96) as u8, session: (payload >> 64) as u32, instance: payload as u64 })
    }
}

/// What a handshake gives one end.
pub(crate) struct Agreement {
    pub is_initiator: bool,
    pub remote: Identity,
    pub fingerprint: Fingerprint,
    pub sending: [u8; 32],
    pub receiving: [u8; 32],
}

impl Agreement {
    /// The Noise state is to be dropped after this, so that nothing else encrypts with its keys.
    fn split(noise: &mut HandshakeState, remote: Identity, fingerprint: Fingerprint) -> Self {
        let (is_initiator, (first, second)) = (noise.is_initiator(), noise.dangerously_get_raw_split());
        let (sending, receiving) = if is_initiator { (first, second) } else { (second, first) };
        Self { is_initiator, remote, fingerprint, sending, receiving }
    }
}

/// Our first message, while it awaits the second.
pub(crate) struct Initiator {
    pub message: Vec<u8>,
    offers: Vec<(Fingerprint, HandshakeState)>,
}

impl Initiator {
    /// Fails only if the system gives no random numbers.
    pub fn new(
        keys: &ClusterKeys,
        envelope: &Envelope,
        ours: Identity,
        dest_slot: u8,
        service: u64,
    ) -> Option<Self> {
        let header = Header {
            kind: Kind::Initiation,
            source_port: 0,
            source_slot: ours.slot,
            dest_slot,
            protocol: envelope.protocol,
            session: ours.session,
            counter: 0,
        };
        let mut message = [&header.encode()[..], &service.to_be_bytes()].concat();
        message.extend(keys.fingerprints().flat_map(|it| it.0.to_be_bytes()));
        let (prologue, mut offers) = (prologue(envelope, &message), Vec::new());
        for key in &keys.0 {
            let mut noise = builder(&key.psk, &prologue)?.build_initiator().ok()?;
            ours.write(&mut noise, &mut message)?;
            offers.push((key.fingerprint, noise));
        }
        Some(Self { message, offers })
    }

    /// Reads a response. After one that is not authentic, the true one still works; after the true one, none does.
    pub fn finish(&mut self, header: &Header, packet: &[u8]) -> Option<Agreement> {
        // Nothing vouches for the header, so it may say only what we know already, and which offer to try.
        let sent = Header::parse(header.protocol, &self.message)?;
        (*header == response_header(&sent, header.counter)).then_some(())?;
        let (fingerprint, noise) = self.offers.get_mut(header.counter as usize)?;
        let remote = Identity::read(noise, packet.get(Header::LEN..)?.try_into().ok()?)?;
        let agreement = Agreement::split(noise, remote, *fingerprint);
        self.offers.clear();
        Some(agreement)
    }
}

/// Why an initiation gets no response.
pub(crate) enum Refusal {
    /// We have none of its keys, of which this is the first.
    WrongKey(Fingerprint),
    Forged,
}

/// The part of an initiation that we take up. Its other offers cannot be checked, and so must count for nothing.
pub(crate) struct Offer<'a> {
    index: u32,
    key: &'a Key,
    /// All that precedes the Noise messages.
    clear: &'a [u8],
    message: &'a [u8; NOISE_LEN],
}

impl<'a> Offer<'a> {
    pub fn choose(keys: &'a ClusterKeys, packet: &'a [u8]) -> Result<Self, Refusal> {
        let count = packet.len().saturating_sub(SERVICE_END) / (FINGERPRINT_LEN + NOISE_LEN);
        if !(1..=ClusterKeys::MAX).contains(&count)
            || packet.len() != SERVICE_END + count * (FINGERPRINT_LEN + NOISE_LEN)
        {
            return Err(Refusal::Forged);
        }
        let (clear, messages) = packet.split_at(SERVICE_END + count * FINGERPRINT_LEN);
        let offered: Vec<_> = clear[SERVICE_END..]
            .as_chunks()
            .0
            .iter()
            .map(|it| Fingerprint(u32::from_be_bytes(*it)))
            .collect();
        let known =
            |offer: usize| Some((offer, keys.0.iter().find(|key| key.fingerprint == offered[offer])?));
        let (offer, key) = (0..count).find_map(known).ok_or(Refusal::WrongKey(offered[0]))?;
        Ok(Self { index: offer as u32, key, clear, message: &messages.as_chunks().0[offer] })
    }

    /// What makes two initiations the same.
    pub fn to_bytes(&self) -> Vec<u8> {
        [self.clear, self.message].concat()
    }
}

/// An authentic first message, though perhaps a recorded one. Reading it has cost no Diffie-Hellman.
pub(crate) struct Responder {
    noise: HandshakeState,
    remote: Identity,
    fingerprint: Fingerprint,
    offer: u32,
}

impl Responder {
    /// `None` if the offer is not authentic.
    pub fn new(offer: &Offer<'_>, envelope: &Envelope) -> Option<Self> {
        let prologue = prologue(envelope, offer.clear);
        let mut noise = builder(&offer.key.psk, &prologue)?.build_responder().ok()?;
        let remote = Identity::read(&mut noise, offer.message)?;
        Some(Self { noise, remote, fingerprint: offer.key.fingerprint, offer: offer.index })
    }

    /// The response. Fails only if the system gives no random numbers.
    pub fn finish(mut self, initiation: &Header, ours: Identity) -> Option<(Vec<u8>, Agreement)> {
        let mut message = response_header(initiation, self.offer).encode().to_vec();
        ours.write(&mut self.noise, &mut message)?;
        Some((message, Agreement::split(&mut self.noise, self.remote, self.fingerprint)))
    }
}

fn response_header(initiation: &Header, offer: u32) -> Header {
    let (source_slot, dest_slot) = (initiation.dest_slot, initiation.source_slot);
    Header { kind: Kind::Response, source_slot, dest_slot, counter: offer, ..*initiation }
}

/// `envelope` and `clear` are the initiation's.
fn prologue(envelope: &Envelope, clear: &[u8]) -> Vec<u8> {
    [PROLOGUE_LABEL, &gid(envelope.source), &gid(envelope.destination), clear].concat()
}

/// AES-GCM, SHA-256 and random numbers come from ring, and X25519 from curve25519-dalek.
fn builder<'a>(psk: &'a [u8; 32], prologue: &'a [u8]) -> Option<Builder<'a>> {
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    Builder::with_resolver(PATTERN.parse().ok()?, Box::new(resolver))
        .psk(0, psk)
        .ok()?
        .prologue(prologue)
        .ok()
}

#[cfg(test)]
mod tests {
    use ring::aead::Aad;

    use super::*;
    use crate::session::{nonce, traffic_key};

    /// The values are those of the Cacophony test vectors for this pattern, which are in the public domain.
    #[test]
    fn the_handshake_and_the_traffic_keys_give_the_published_bytes() {
        let bytes = |text: &str| hex::decode(text).unwrap();
        let psk = b"This is my Austrian perspective!";
        let ephemerals = [
            bytes("893e28b9dc6ca8d611ab664754b8ceb7bac5117349a4439a6b0569da977c464a"),
            bytes("bbdb4cdbd309f1a1f2e1456967fe288cadd6f712d65dc7b7793d5e63da6b375b"),
        ];
        let start = |end: usize| {
            builder(psk, b"John Galt").unwrap().fixed_ephemeral_key_for_testing_only(&ephemerals[end])
        };
        let mut ends = [start(0).build_initiator().unwrap(), start(1).build_responder().unwrap()];
        let handshake = [
            (
                "4c756477696720766f6e204d69736573",
                "ca35def5ae56cec33dc2036731ab14896bc4c75dbb07a61f879f8e3afa4c79447c37a89fc17813788d30df2d59501d6066f5f8aecc3406bbd9829f2d24a531b1",
            ),
            (
                "4d757272617920526f746862617264",
                "95ebc60d2b1fa672c1f46a8aa265ef51bfe38e7ccb39ec5be34069f1448088432f29d79368ef9de4e1ae7a362fb05bf0ad668e026bf5714554497b3a720461",
            ),
        ];
        for (sender, (payload, expected)) in handshake.into_iter().enumerate() {
            let mut message = [0; 100];
            let len = ends[sender].write_message(&bytes(payload), &mut message).unwrap();
            assert_eq!(hex::encode(&message[..len]), expected);
            ends[1 - sender].read_message(&message[..len], &mut [0; 100]).unwrap();
        }
        assert_eq!(
            hex::encode(ends[0].get_handshake_hash()),
            "9f3b1f9afd7767767b5b9d1069844a6154fdbdcc36dfb3e31c0fffc5c973d530"
        );
        let nobody = Identity { slot: 0, session: 0, instance: 0 };
        let keys = ends.map(|mut noise| Agreement::split(&mut noise, nobody, Fingerprint(0)));
        let transport = [
            ("462e20412e20486179656b", "7c01e898a6201f36aecee532e29cd0b7f8ffa29d3366ad0dce39a6"),
            ("4361726c204d656e676572", "a9ff535aace3db6a1da1a7fb00fe2de2622bb373abad9fb42c00e0"),
            (
                "4a65616e2d426170746973746520536179",
                "6cfc49a3e65472edc2d0152abe5ce950170a8a47c959f30bd48b5f0aacf29adbfd",
            ),
            (
                "457567656e2042f6686d20766f6e2042617765726b",
                "9bc86e6d974ed21ba04604a94aa68de21677eb409ead070c0cd569b069ee19ba142aa4c1a9",
            ),
        ];
        for (index, (payload, expected)) in transport.into_iter().enumerate() {
            let (sender, counter, mut message) = (index % 2, index as u32 / 2, bytes(payload));
            let tag = traffic_key(&keys[sender].sending).seal_in_place_separate_tag(
                nonce(counter),
                Aad::empty(),
                &mut message,
            );
            assert_eq!(hex::encode(message) + &hex::encode(tag.unwrap()), expected);
            assert_eq!(keys[sender].sending, keys[1 - sender].receiving);
        }
    }
}
