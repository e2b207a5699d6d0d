//! When a sender tries again, and when it gives up.
//!
//! It retries on the measured round trip, but gives up only after the time that the QP's `timeout` and
//! `retry_count` promise.

use veroce_wire::Syndrome;

use super::{Cx, Link};
use crate::peer::Peer;
use crate::time::Nanos;
use crate::{Event, Failure, Host, Instant};

/// However far the timeout backs off, it leaves room for this many tries before giving up.
const MIN_TRIES: u64 = 32;
/// The longest back-off, for a QP that waits long or for ever.
const MAX_BACKOFF: Nanos = Nanos(50_000_000);
/// The `rnr_retry` that means for ever.
const FOR_EVER: u8 = 7;

#[derive(Debug, Default)]
pub(super) struct Retry {
    pub silent_since: Instant,
    last_try: Instant,
    /// The timeouts since the last progress.
    pub tries: u32,
    has_warned: bool,
    /// A try has once been needed and answered, so silence may be the network's loss again.
    has_recovered: bool,
    /// Tries have had to wait for their turn, and so have been few.
    was_held_up: bool,
    /// A try is due, and waits for its turn among the peer's QPs.
    turn: Option<Instant>,
    rnr_naks: u8,
    /// The end of the wait that an RNR NAK asked for.
    pub rnr_until: Option<Instant>,
}

impl Retry {
    /// The peer has shown life, or a new wait begins.
    #[inline]
    pub fn restart(&mut self, now: Instant) {
        self.has_recovered |= self.tries > 0;
        (self.silent_since, self.last_try, self.tries, self.has_warned) = (now, now, 0, false);
        (self.turn, self.was_held_up) = (None, false);
    }

    /// The oldest packet was acknowledged.
    #[inline]
    pub fn advance(&mut self, now: Instant) {
        self.restart(now);
        (self.rnr_naks, self.rnr_until) = (0, None);
    }

    /// The peer lives, and is working through old copies. What was sent since is in the same queue, behind them.
    pub fn postpone(&mut self, now: Instant) {
        (self.silent_since, self.last_try) = (now, now);
    }

    /// A packet left with none before it in flight, so the wait for an answer starts now. The time for which the
    /// window held it back was no silence of the peer's.
    pub fn resume(&mut self, now: Instant) {
        if self.tries == 0 {
            self.silent_since = now;
        }
        self.last_try = now;
    }

    /// Whether the peer has answered another QP for what that sent since our silence began.
    #[inline]
    pub fn is_overtaken(&self, peer: &Peer) -> bool {
        peer.answered > self.silent_since
    }

    /// When the next try is due, if the first is due after `wait` and each doubles it.
    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer, wait: Nanos) -> Instant {
        // While what was sent before is still being answered, our packet may be in the same queue.
        let start = if self.is_overtaken(peer) { self.last_try } else { self.last_try.max(peer.heard) };
        if let Some(turn) = self.turn {
            return turn.max(start + wait);
        } else if self.tries == 0 {
            return start + wait;
        }
        let most = link.patience.map_or(MAX_BACKOFF, |patience| (patience / MIN_TRIES).min(MAX_BACKOFF));
        start + (wait * (1 << (self.tries - 1).min(20))).min(most).max(wait)
    }

    /// Whether a try that is due may go now. If not, the deadline moves to when it may.
    pub fn has_turn(&mut self, cx: &mut Cx<'_, impl Host>) -> bool {
        if self.turn.take().is_none() {
            let tried = (self.tries > 0).then_some(self.last_try);
            self.turn = Some(cx.peer.reserve_probes(cx.now, cx.link, tried)).filter(|turn| *turn > cx.now);
            self.was_held_up |= self.turn.is_some();
        }
        self.turn.is_none()
    }

    pub fn awaits_turn(&self) -> bool {
        self.turn.is_some()
    }

    /// Counts a timeout, and fails once the promised time and retries are both spent. A process that was itself
    /// paused finds the time spent and not the retries.
    pub fn expire(&mut self, cx: &Cx<'_, impl Host>) -> Result<(), Failure> {
        (self.last_try, self.tries) = (cx.now, self.tries.saturating_add(1));
        let silence = cx.now.since(self.silent_since);
        let is_spent =
            cx.link.patience.is_some_and(|patience| silence >= patience) && cx.now >= cx.peer.excused_until;
        // Among many QPs on a lossy path to a peer that lives, one would sooner or later lose a handful in a row.
        let is_unlucky = self.has_recovered && self.was_held_up && self.is_overtaken(cx.peer);
        let most = if is_unlucky { MIN_TRIES as u32 } else { cx.link.retry_count.into() };
        if self.tries > most && is_spent {
            return Err(Failure::RetriesExceeded(silence.into()));
        }
        Ok(())
    }

    /// Tells the host, once, that half the time is spent, so that it can find out why.
    pub fn warn(&mut self, cx: &mut Cx<'_, impl Host>) {
        if !self.has_warned
            && cx.link.patience.is_some_and(|patience| cx.now.since(self.silent_since) >= patience / 2)
        {
            self.has_warned = true;
            cx.host.notify(Event::PeerSilent);
        }
    }

    /// Starts the wait that an RNR NAK asks for, unless one is running or the retries are spent.
    pub fn on_rnr(&mut self, cx: &mut Cx<'_, impl Host>, timer: u8) -> Result<(), Failure> {
        cx.counters.rnr_naks_received += 1;
        if self.rnr_until.is_some() {
            return Ok(());
        }
        if cx.link.rnr_retry != FOR_EVER && self.rnr_naks >= cx.link.rnr_retry {
            return Err(Failure::RnrRetriesExceeded(self.rnr_naks));
        }
        self.rnr_naks = self.rnr_naks.saturating_add(1);
        self.rnr_until = Some(cx.now + Syndrome::rnr_wait(timer));
        Ok(())
    }

    /// Whether an RNR wait ends now.
    pub fn rnr_ends(&mut self, now: Instant) -> bool {
        let ends = self.rnr_until.take_if(|until| *until <= now).is_some();
        if ends {
            self.restart(now);
        }
        ends
    }
}

/// When an acknowledgment is due.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum AckDue {
    #[default]
    No,
    At(Instant),
    Now,
}

impl AckDue {
    /// A packet arrived that the peer did or did not ask to have acknowledged.
    #[inline]
    pub fn owe(&mut self, cx: &Cx<'_, impl Host>, asked: bool) {
        match self {
            _ if asked => *self = Self::Now,
            Self::No => *self = Self::At(cx.now + cx.link.settings.platform.ack_delay),
            _ => {}
        }
    }

    #[inline]
    pub fn deadline(self) -> Option<Instant> {
        if let Self::At(due) = self { Some(due) } else { None }
    }

    pub fn on_timer(&mut self, now: Instant) {
        if self.deadline().is_some_and(|due| due <= now) {
            *self = Self::Now;
        }
    }
}
