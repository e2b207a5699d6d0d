//! What a QP and its host tell each other, where several QPs send to one receiver.

use std::time::Duration;

use crate::Instant;

/// The host's other QPs with the same receiver.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Crowd {
    /// Their bytes in flight. These keep paths busy too, so the more there are, the longer this QP's runs can be.
    pub in_flight: u64,
    /// The new data that this QP may send. It may always resend.
    pub turn: Turn,
    /// When any QP last learnt of a delivery to the receiver.
    pub delivered_at: Instant,
    /// When the latest packet was sent that any QP has timed there and back.
    pub answered: Instant,
    /// That packet's round trip, or zero if they have nothing in flight. This QP's packets wait in the same queue.
    pub rtt: Duration,
}

/// How much new data a QP in a crowd may send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Turn {
    /// What its own window allows.
    #[default]
    Full,
    /// One packet, if it has none in flight: to learn whether the receiver lives, or because it has no more.
    Scout,
    /// None.
    Wait,
}

/// One QP's part in a crowd.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flight {
    /// Its bytes in flight.
    pub bytes: u64,
    /// The bytes that it has delivered in all.
    pub delivered: u64,
    /// When it sent the latest packet that was timed there and back.
    pub answered: Instant,
    /// When it first retried, if no acknowledgment has come since.
    pub unanswered_since: Option<Instant>,
    /// It would have sent more, had it had its turn.
    pub wants_turn: bool,
}
