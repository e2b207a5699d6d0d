//! How two ends disagree about keys. Nothing here is authenticated, so it only ever explains a failure.

use std::collections::VecDeque;
use std::fmt;
use std::net::IpAddr;
use std::time::Duration;

use veroce_proto::Instant;

use crate::Fingerprint;

/// It reads as the end of "gave up on 10.0.0.7: ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mismatch {
    /// The ends have no key in common.
    WrongKey {
        /// Our first.
        ours: Fingerprint,
        /// The peer's first.
        theirs: Fingerprint,
    },
    /// Only we have a key.
    PeerHasNoKey,
    /// Only the peer has a key.
    WeHaveNoKey,
}

impl Mismatch {
    /// The remedy.
    pub fn help(&self) -> &'static str {
        match self {
            Self::WrongKey { .. } => {
                "give both ends the same --key-file; `veroce doctor` shows a file's fingerprints"
            }
            Self::PeerHasNoKey => {
                "run the peer on veroce with the same --key-file; nothing is sent or taken clear"
            }
            Self::WeHaveNoKey => "run this end with the peer's --key-file",
        }
    }
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::WrongKey { ours, theirs } => {
                write!(f, "it has a different key (fingerprint {theirs}, and ours is {ours})")
            }
            Self::PeerHasNoKey => f.write_str("it has no key, and this end has one"),
            Self::WeHaveNoKey => f.write_str("it has a key, and this end has no key"),
        }
    }
}

struct Entry {
    peer: IpAddr,
    mismatch: Mismatch,
    heard: Instant,
    is_reported: bool,
}

/// The latest mismatch with each of a few addresses.
#[derive(Default)]
pub(crate) struct Mismatches(VecDeque<Entry>);

impl Mismatches {
    const MOST: usize = 64;
    const LIFE: Duration = Duration::from_secs(60);

    pub fn note(&mut self, now: Instant, peer: IpAddr, mismatch: Mismatch) {
        let is_reported =
            self.0.iter().any(|it| (it.peer, it.mismatch) == (peer, mismatch) && it.is_reported);
        self.forget(peer);
        self.0.truncate(Self::MOST - 1);
        self.0.push_front(Entry { peer, mismatch, heard: now, is_reported });
    }

    pub fn forget(&mut self, peer: IpAddr) {
        self.0.retain(|it| it.peer != peer);
    }

    pub fn with(&self, now: Instant, peer: IpAddr) -> Option<Mismatch> {
        self.0.iter().find(|it| it.peer == peer && now < it.heard + Self::LIFE).map(|it| it.mismatch)
    }

    pub fn take_new(&mut self) -> Option<(IpAddr, Mismatch)> {
        let entry = self.0.iter_mut().find(|it| !it.is_reported)?;
        entry.is_reported = true;
        Some((entry.peer, entry.mismatch))
    }
}
