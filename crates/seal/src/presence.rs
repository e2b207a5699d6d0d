//! How a stand-in proves that a process exists, and whether it runs, with no key that seals or opens anything.
//!
//! ```text
//! challenge: header, subject (8), nonce (16), zeros (4), the asker's fingerprints (4 x 4), zeros (16)
//! answer:    header, subject (8), nonce (16), milliseconds stopped (4), HMAC-SHA256 of both addresses and all that precedes it (32)
//! ```
//!
//! The process gives its stand-in a [`Credential`], which the asker derives for itself from the cluster key. So no session
//! is needed, which would expire while the process is stopped.
//!
//! An answer says how long the stop has lasted. The asker could not tell that from a series of answers, since whoever is on
//! the path chooses which of them arrive, and when.

use std::collections::VecDeque;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use ring::hmac;
use veroce_wire::Protocol;
use veroce_wire::sealed::{ANY_SLOT, Header, Kind};

use crate::keys::{Key, expand, gid};
use crate::{ClusterKeys, Fingerprint};

const NONCE_LEN: usize = 16;
const TAG_LEN: usize = 32;
/// The challenges that can still be answered. This bounds how long an answer can be held back.
const OUTSTANDING: usize = 16;

/// What a stand-in says of a process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    /// It runs.
    Running,
    /// It exists, and has not run for this long.
    Stopped(Duration),
}

/// Lets its holder answer challenges about one slot on one address, under one cluster key, and do nothing else.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    address: IpAddr,
    slot: u8,
    fingerprint: Fingerprint,
    key: [u8; 32],
}

impl Credential {
    /// The length of [`to_bytes`](Self::to_bytes).
    pub const LEN: usize = 16 + 1 + 4 + 32;

    pub(crate) fn derive(key: &Key, address: IpAddr, slot: u8) -> Self {
        let derived = expand(&key.presence, &[&gid(address), &[slot]]);
        Self { address, slot, fingerprint: key.fingerprint, key: derived }
    }

    /// For handing it to a stand-in.
    pub fn to_bytes(&self) -> Vec<u8> {
        [&gid(self.address)[..], &[self.slot], &self.fingerprint.0.to_be_bytes(), &self.key].concat()
    }

    /// Undoes [`to_bytes`](Self::to_bytes).
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (address, rest) = bytes.split_first_chunk::<16>()?;
        let (&[slot, ref fingerprint @ ..], key) = rest.split_first_chunk::<5>()?;
        Some(Self {
            address: Ipv6Addr::from(*address).to_canonical(),
            slot,
            fingerprint: Fingerprint(u32::from_be_bytes(*fingerprint)),
            key: key.try_into().ok()?,
        })
    }

    /// The answer to a challenge that came from `asker` to `address`, if this is a credential for it.
    pub fn answer(
        &self,
        challenge: &Challenge,
        [asker, address]: [IpAddr; 2],
        presence: Presence,
    ) -> Option<Vec<u8>> {
        (address == self.address && challenge.offered.contains(&self.fingerprint)).then_some(())?;
        let (kind, millis) = match presence {
            Presence::Running => (Kind::Running, 0),
            Presence::Stopped(span) => (Kind::Stopped, span.as_millis().try_into().unwrap_or(u32::MAX)),
        };
        let mut packet = challenge.head(kind, self.slot, self.fingerprint.0, millis);
        packet.extend(hmac::sign(&self.hmac_key(), &self.covered(asker, &packet)).as_ref());
        Some(packet)
    }

    fn hmac_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.key)
    }

    fn covered(&self, asker: IpAddr, head: &[u8]) -> Vec<u8> {
        [&gid(asker), &gid(self.address), head].concat()
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Credential({}, slot {}, {})", self.address, self.slot, self.fingerprint)
    }
}

/// A question about a process. Anybody can ask one, so its answer is no longer.
#[derive(Clone, Copy, Debug)]
pub struct Challenge {
    /// A slot, or if over 255 the service id of a listener.
    pub subject: u64,
    /// The asker's number for its [`Challenger`].
    number: u32,
    nonce: [u8; NONCE_LEN],
    offered: [Fingerprint; ClusterKeys::MAX],
}

impl Challenge {
    /// Its length on the wire, and its answer's.
    pub const LEN: usize = Header::LEN + 8 + NONCE_LEN + 4 + TAG_LEN;

    /// Reads a packet that came to RoCEv2's port.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let parts = Parts::of(packet).filter(|parts| parts.header.kind == Kind::Challenge)?;
        let words = parts.tail.as_chunks().0;
        let offered = std::array::from_fn(|index| Fingerprint(u32::from_be_bytes(words[index])));
        Some(Self { subject: parts.subject, number: parts.header.session, nonce: parts.nonce, offered })
    }

    /// All of a challenge or an answer but its last field.
    fn head(&self, kind: Kind, source_slot: u8, counter: u32, stopped_millis: u32) -> Vec<u8> {
        let (protocol, session) = (Protocol::RoceV2, self.number);
        let header =
            Header { kind, source_port: 0, source_slot, dest_slot: ANY_SLOT, protocol, session, counter };
        [&header.encode()[..], &self.subject.to_be_bytes(), &self.nonce, &stopped_millis.to_be_bytes()]
            .concat()
    }
}

/// The fields that a challenge and an answer share.
struct Parts<'a> {
    header: Header,
    subject: u64,
    nonce: [u8; NONCE_LEN],
    stopped: Duration,
    head: &'a [u8],
    tail: &'a [u8; TAG_LEN],
}

impl<'a> Parts<'a> {
    fn of(packet: &'a [u8]) -> Option<Self> {
        let (head, tail) = packet.split_last_chunk().filter(|_| packet.len() == Challenge::LEN)?;
        let header = Header::parse(Protocol::RoceV2, head).filter(|header| header.dest_slot == ANY_SLOT)?;
        let (subject, rest) = head[Header::LEN..].split_first_chunk()?;
        let (&nonce, millis) = rest.split_first_chunk()?;
        let stopped = Duration::from_millis(u32::from_be_bytes(*millis.first_chunk()?).into());
        Some(Self { header, subject: u64::from_be_bytes(*subject), nonce, stopped, head, tail })
    }
}

/// Why an answer is not believed.
pub(crate) enum Refusal {
    Forged,
    /// It is to no outstanding challenge.
    Stale,
}

/// One who asks about one process again and again. Each challenge is new, and is answered at most once.
#[derive(Debug)]
pub struct Challenger {
    number: u32,
    /// Ours, and the process's.
    addresses: [IpAddr; 2],
    subject: u64,
    /// Newest first.
    outstanding: VecDeque<[u8; NONCE_LEN]>,
}

impl Challenger {
    /// `number` tells its answers from those of the process's other challengers.
    pub fn new(number: u32, addresses: [IpAddr; 2], subject: u64) -> Self {
        Self { number, addresses, subject, outstanding: VecDeque::new() }
    }

    /// Whether a packet claims to be an answer to one of its challenges.
    pub fn is_addressed_by(&self, packet: &[u8]) -> bool {
        Header::parse(Protocol::RoceV2, packet).is_some_and(|header| header.session == self.number)
    }

    /// Fails only if the system gives no random numbers.
    pub(crate) fn next(&mut self, keys: &ClusterKeys) -> Option<Vec<u8>> {
        let mut nonce = [0; NONCE_LEN];
        getrandom::fill(&mut nonce).ok()?;
        self.outstanding.truncate(OUTSTANDING - 1);
        self.outstanding.push_front(nonce);
        let offered = [Fingerprint(0); ClusterKeys::MAX];
        let challenge = Challenge { subject: self.subject, number: self.number, nonce, offered };
        let mut packet = challenge.head(Kind::Challenge, ANY_SLOT, 0, 0);
        packet.extend(keys.fingerprints().flat_map(|it| it.0.to_be_bytes()));
        packet.resize(Challenge::LEN, 0);
        Some(packet)
    }

    /// An answer that is refused leaves its challenge open for the true one. One that is believed closes all earlier ones too.
    pub(crate) fn check(&mut self, keys: &ClusterKeys, packet: &[u8]) -> Result<Presence, Refusal> {
        let Parts { header, subject, nonce, stopped, head, tail } =
            Parts::of(packet).ok_or(Refusal::Forged)?;
        let index = self.outstanding.iter().position(|it| *it == nonce).ok_or(Refusal::Stale)?;
        let presence = match header.kind {
            Kind::Running => Presence::Running,
            Kind::Stopped => Presence::Stopped(stopped),
            _ => return Err(Refusal::Forged),
        };
        // A listener may be in any slot.
        let is_ours = (header.session, subject) == (self.number, self.subject)
            && u8::try_from(subject).ok().is_none_or(|slot| slot == header.source_slot);
        let key = keys.0.iter().find(|key| is_ours && key.fingerprint.0 == header.counter);
        let [asker, address] = self.addresses;
        let credential = Credential::derive(key.ok_or(Refusal::Forged)?, address, header.source_slot);
        hmac::verify(&credential.hmac_key(), &credential.covered(asker, head), tail)
            .map_err(|_| Refusal::Forged)?;
        self.outstanding.truncate(index);
        Ok(presence)
    }
}
