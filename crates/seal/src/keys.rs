//! A cluster's secrets, and the text of a key file.

use std::fmt;
use std::net::IpAddr;

use ring::hkdf;

const SECRET_LEN: usize = 32;

/// A public name for a key, which also shows damage to its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub u32);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:08x}", self.0)
    }
}

/// What is derived from one secret. Noise asks that its pre-shared key serve nothing else.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Key {
    pub psk: [u8; 32],
    pub farewell: [u8; 32],
    pub presence: [u8; 32],
    pub fingerprint: Fingerprint,
}

impl Key {
    fn derive(secret: &[u8; SECRET_LEN]) -> Self {
        let master = hkdf::Salt::new(hkdf::HKDF_SHA256, b"veroce key 1").extract(secret);
        let expand = |label: &[u8]| {
            let mut bytes = [0; 32];
            let filled =
                master.expand(&[label], hkdf::HKDF_SHA256).and_then(|output| output.fill(&mut bytes));
            filled.map(|()| bytes).expect("SHA-256 gives 32 bytes")
        };
        let [a, b, c, d, ..] = expand(b"fingerprint");
        Self {
            psk: expand(b"psk"),
            farewell: expand(b"farewell"),
            presence: expand(b"presence"),
            fingerprint: Fingerprint(u32::from_be_bytes([a, b, c, d])),
        }
    }
}

/// HKDF-Expand of one of a [`Key`]'s parts.
pub(crate) fn expand(secret: &[u8; 32], info: &[&[u8]]) -> [u8; 32] {
    let (secret, mut bytes) = (hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, secret), [0; 32]);
    let filled = secret.expand(info, hkdf::HKDF_SHA256).and_then(|output| output.fill(&mut bytes));
    filled.map(|()| bytes).expect("SHA-256 gives 32 bytes")
}

/// An address, as keys and tags cover it.
pub(crate) fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

/// Why text is not a key file. No message quotes the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[allow(missing_docs, reason = "each message shows what its field is")]
#[non_exhaustive]
pub enum KeyError {
    #[error("it holds no key")]
    Empty,
    #[error("line {0} is not a key, which starts with `{prefix}`", prefix = ClusterKeys::PREFIX)]
    NotAKey(usize),
    #[error("the key on line {0} is cut short")]
    Short(usize),
    #[error("the key on line {0} is damaged")]
    Damaged(usize),
    #[error("it holds more than {} keys", ClusterKeys::MAX)]
    TooMany,
}

/// The keys that a process accepts, in its order of preference. It shows only as their fingerprints.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct ClusterKeys(pub(crate) Vec<Key>);

impl ClusterKeys {
    /// The most in one file.
    pub const MAX: usize = 4;
    /// How each starts, so that scanners for leaked secrets can know it.
    pub const PREFIX: &str = "veroce-key-1:";

    /// The text of a file with one new key.
    pub fn generate() -> Result<String, getrandom::Error> {
        let mut secret = [0; SECRET_LEN];
        getrandom::fill(&mut secret)?;
        Ok(format!("{}{}:{}\n", Self::PREFIX, hex::encode(secret), Key::derive(&secret).fingerprint))
    }

    /// Reads a key file. Letter case, white space between keys, and comments from `#` on mean nothing.
    pub fn parse(text: &str) -> Result<Self, KeyError> {
        let mut keys = Vec::new();
        for (number, line) in (1..).zip(text.to_ascii_lowercase().lines()) {
            // Files that have lost their last newline run together when they are joined.
            let mut parts = line.split('#').next().unwrap_or_default().split(Self::PREFIX).map(str::trim);
            if parts.next().is_some_and(|before| !before.is_empty()) {
                return Err(KeyError::NotAKey(number));
            }
            for part in parts {
                let key = parse_key(part, number)?;
                if !keys.contains(&key) {
                    keys.push(key);
                }
                if keys.len() > Self::MAX {
                    return Err(KeyError::TooMany);
                }
            }
        }
        if keys.is_empty() { Err(KeyError::Empty) } else { Ok(Self(keys)) }
    }

    /// Each key's fingerprint.
    pub fn fingerprints(&self) -> impl Iterator<Item = Fingerprint> {
        self.0.iter().map(|key| key.fingerprint)
    }
}

fn parse_key(text: &str, line: usize) -> Result<Key, KeyError> {
    const TEXT_LEN: usize = 2 * SECRET_LEN + ":".len() + 8;
    if text.len() < TEXT_LEN {
        return Err(KeyError::Short(line));
    }
    let (digits, fingerprint) = text.split_once(':').ok_or(KeyError::Damaged(line))?;
    let mut secret = [0; SECRET_LEN];
    hex::decode_to_slice(digits, &mut secret).map_err(|_| KeyError::Damaged(line))?;
    Some(Key::derive(&secret))
        .filter(|key| key.fingerprint.to_string() == fingerprint)
        .ok_or(KeyError::Damaged(line))
}

impl fmt::Display for ClusterKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.fingerprints().map(|it| it.to_string()).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for ClusterKeys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ClusterKeys({self})")
    }
}
