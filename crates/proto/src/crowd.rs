//! What a QP and its host tell each other, where several QPs send to one receiver.

use std::time::Duration;

/// The host's other QPs with the same receiver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crowd {
    /// Their bytes in flight. These keep paths busy too, so the more there are, the longer this QP's runs can be.
    pub in_flight: u64,
    /// Whether this QP may start a run.
    pub has_turn: bool,
}

impl Crowd {
    pub(crate) const NONE: Self = Self { in_flight: 0, has_turn: true };
}

/// One QP's part in a crowd.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flight {
    /// Its bytes in flight, unless they have gone unanswered for so long that they are in no queue.
    pub bytes: u64,
    /// The bytes that it has delivered in all.
    pub delivered: u64,
    /// The least round trip that it has seen.
    pub least_rtt: Option<Duration>,
    /// It would have sent, had it had its turn.
    pub wants_turn: bool,
}
