//! Lets a program that waits for completion events in quick succession do its own receiving.
//!
//! Otherwise a packet wakes the progress thread, which then wakes the program. While one of the program's threads has
//! the *lease*, the progress thread sleeps off the sockets and the rings until its term ends. Each event renews
//! the lease, so a program that turns to something else leaves its peers waiting for no longer than one term.
//!
//! A thread that gets a *round* of many events at once is a busy server, and its replies leave in batches.

use std::thread::ThreadId;
use std::time::Duration;

use veroce_proto::Instant;

use super::Engine;
use super::channels::Channels;

/// About as long as the progress thread naps behind a program that polls.
const TERM: Duration = Duration::from_millis(1);
/// One thread must take this many events in a row, which come no more than `GAP` apart on average over as many.
/// Polling for slower events would only use up the CPU.
const STREAK: u32 = 16;
const GAP: Duration = Duration::from_micros(400);
/// The fewest events that make a round. One conversation has up to three at once: two queues', and a late one.
const ROUND: u32 = 4;
/// The replies in a batch. With more, the peer would sit idle for much of the round.
const REPLIES_AT_ONCE: u32 = 16;

#[derive(Debug, Default)]
pub(crate) struct Lease {
    /// When the progress thread takes over again.
    until: Option<Instant>,
    /// The thread that took the last event, how many it has taken in quick succession, and by when the next must come.
    taker: Option<ThreadId>,
    streak: u32,
    streak_ends: Instant,
    /// The device's count of announcements when the last round began.
    announced: u32,
    /// The posts to expect, at one for each event of the round, and those that wait for them.
    replies_left: u32,
    replies_held: u32,
    /// When the holder last sent all that waited, and looked for packets.
    last_pass: Instant,
    /// An event has been taken, and the empty poll that ends its handling has yet to come.
    is_in_event: bool,
    pub channels: Channels,
}

impl Lease {
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.until
    }

    pub fn is_held(&self) -> bool {
        self.until.is_some_and(|until| until != Instant::ZERO)
    }

    /// Whether the calling thread's events come fast enough for it to have the lease.
    pub fn is_earned(&self, now: Instant) -> bool {
        self.streak >= STREAK && self.continues_streak(now)
    }

    /// How much longer the calling thread, which began to wait at `start`, may go on and keep the lease.
    pub fn patience(&self, start: Instant, now: Instant) -> Option<Duration> {
        let end = self.streak_ends.min(start + GAP);
        (self.is_earned(now) && now < end).then(|| end - now)
    }

    fn continues_streak(&self, now: Instant) -> bool {
        self.taker == Some(this_thread()) && now <= self.streak_ends
    }

    /// The calling thread has taken an event. Another thread's event ends the lease, which might keep it waiting.
    pub fn on_event(&mut self, now: Instant, announced: u32) {
        self.streak = if self.continues_streak(now) { self.streak.saturating_add(1) } else { 0 };
        let saved = if self.streak > 0 { self.streak_ends } else { now };
        (self.streak_ends, self.is_in_event) = ((saved + GAP).min(now + STREAK * GAP), true);
        if self.taker.replace(this_thread()) != Some(this_thread()) {
            self.end();
        } else if self.is_held() && self.streak > 0 {
            self.renew(now);
        }
        // The progress thread may have brought a round, which is then worth the lease.
        if !self.is_held() {
            self.replies_left = 0;
            self.start_round(now, announced);
            if self.replies_left > 0 && self.is_earned(now) {
                self.renew(now);
            }
        }
    }

    /// The thread has come back for events, and the device has now `announced` so many events in all.
    pub fn start_round(&mut self, now: Instant, announced: u32) {
        let events = announced.wrapping_sub(std::mem::replace(&mut self.announced, announced));
        (self.replies_held, self.last_pass) = (0, now);
        if events > 0 {
            self.replies_left = if events >= ROUND { events } else { 0 };
        }
    }

    /// Whether the calling thread is in a round, and so will soon post or wait again.
    #[inline]
    pub fn is_in_round(&self) -> bool {
        self.replies_left > 0 && self.is_held_here()
    }

    #[inline]
    pub fn is_held_here(&self) -> bool {
        self.is_held() && self.taker == Some(this_thread())
    }

    /// Whether a long round has kept peers waiting for a term, so that the holder must now make a pass.
    pub fn take_overdue_pass(&mut self, now: Instant) -> bool {
        let is_overdue = self.is_in_round() && now > self.last_pass + TERM;
        if is_overdue {
            self.last_pass = now;
        }
        is_overdue
    }

    /// Counts a post, and says whether it is to wait for the next.
    #[inline]
    pub fn holds_reply(&mut self) -> bool {
        if !self.is_in_round() {
            return false;
        }
        self.replies_left -= 1;
        self.replies_held = (self.replies_held + 1) % REPLIES_AT_ONCE;
        self.replies_left > 0 && self.replies_held > 0
    }

    /// Whether an empty poll of an armed queue need not look for packets. A program that polls on does look.
    #[inline]
    pub fn excuses_poll(&mut self) -> bool {
        self.is_held_here() && std::mem::take(&mut self.is_in_event)
    }

    /// Starts a term, for a thread that polls.
    pub fn renew(&mut self, now: Instant) {
        self.until = Some(now + TERM);
    }

    /// Hands the sockets and the rings back. The deadline that this leaves is what wakes the progress thread.
    pub fn end(&mut self) {
        self.channels.show();
        (self.until, self.replies_left) = (self.until.map(|_| Instant::ZERO), 0);
    }

    #[inline]
    pub(super) fn on_timer(&mut self, now: Instant) {
        if self.until.is_some_and(|until| until <= now) {
            self.end();
            self.until = None;
        }
    }
}

/// `std::thread::current` counts references, and this is asked for each event.
fn this_thread() -> ThreadId {
    thread_local!(static ID: ThreadId = std::thread::current().id());
    ID.with(|id| *id)
}

impl Engine {
    /// Whether the rings have records, or could get some, that would wake nobody.
    #[inline]
    pub(crate) fn is_deaf_to_rings(&mut self) -> bool {
        let rings = &mut self.resources.network.rings;
        !rings.is_armed() && !self.lease.is_held() && !rings.arm()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A lease that has just been given a round of so many events.
    fn in_round(events: u32) -> Lease {
        let mut lease = Lease::default();
        (1..=STREAK + 1).for_each(|announced| lease.on_event(Instant::ZERO + GAP * announced, announced));
        lease.renew(Instant::ZERO + GAP * (STREAK + 1));
        lease.start_round(Instant::ZERO + GAP * (STREAK + 1), STREAK + 1 + events);
        lease
    }

    #[test]
    fn replies_leave_in_batches_and_with_the_last_and_a_conversation_never_waits() {
        let sent_at = |events| {
            let mut lease = in_round(events);
            (1..=events + 1).filter(|_| !lease.holds_reply()).collect::<Vec<_>>()
        };
        assert_eq!(sent_at(40), [16, 32, 40, 41]);
        assert_eq!(sent_at(3), [1, 2, 3, 4]);
    }

    #[test]
    fn another_threads_post_and_a_second_empty_poll_are_not_put_off() {
        let mut lease = in_round(40);
        assert!(!std::thread::scope(|scope| scope.spawn(|| lease.holds_reply()).join().unwrap()));
        assert_eq!([lease.excuses_poll(), lease.excuses_poll()], [true, false]);
    }

    #[test]
    fn a_slow_round_makes_a_pass_in_each_term() {
        let (mut lease, start) = (in_round(40), Instant::ZERO + GAP * (STREAK + 1));
        let passes = (1..=12).filter(|event| lease.take_overdue_pass(start + TERM * *event * 3 / 10));
        assert_eq!(passes.collect::<Vec<_>>(), [4, 8, 12]);
    }

    #[test]
    fn events_that_come_in_bunches_keep_the_streak_and_slow_ones_lose_it() {
        let is_earned = |bunch: u32, pause: Duration| {
            let (mut lease, mut now) = (Lease::default(), Instant::ZERO);
            for event in 0..200 {
                now += if event % bunch == 0 { pause } else { Duration::ZERO };
                lease.on_event(now, 0);
            }
            lease.is_earned(now + pause)
        };
        assert!(is_earned(20, 10 * GAP) && !is_earned(2, 3 * GAP));
    }
}
