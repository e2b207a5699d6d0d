//! Whether a post is sent at once, or waits for others to share a batch.
//!
//! An idle or a replying QP sends at once. A streaming one waits for a full batch or the next poll, since a system call
//! for each request would cap its rate; the progress thread sends if neither comes.

/// With this many requests outstanding, a program is streaming.
const STREAMING: usize = 4;
/// So is one whose queue has just emptied, if it posted this many before that, and also before the time before.
/// Programs that poll for one completion in a hundred empty their queue each time.
const LONG_BURST: u32 = 16;
const LONG_BURSTS: u8 = 2;
/// A reply may take a few requests, such as data and then a flag.
const REPLIES: u8 = 3;
/// A batch holds this many packets, or this much payload.
const BATCH: (usize, usize) = (64, 56 << 10);
/// A ring takes no system call, so its reader can start sooner.
const RING_BATCH: (usize, usize) = (16, 16 << 10);

/// The send requests that are not complete, and how many of them have yet to start.
type Backlog = (usize, usize);

#[derive(Debug, Default)]
pub(crate) struct Posting {
    /// The payload that has been posted since the QP was last offered the wire.
    deferred_bytes: usize,
    /// The posts that may still be replies to the peer's last request.
    replies_left: u8,
    /// The posts since the queue was last empty, and how many such bursts in a row before it were long.
    burst: u32,
    long_bursts: u8,
    /// The unsignalled posts in a row, and those before the latest signalled one that has not been offered the wire.
    unsignaled: usize,
    awaited_run: usize,
}

impl Posting {
    /// The peer has sent a request.
    #[inline]
    pub fn on_request(&mut self) {
        self.replies_left = REPLIES;
    }

    /// A request of `len` bytes has been added to the backlog.
    #[inline]
    pub fn on_post(&mut self, (outstanding, unstarted): Backlog, len: usize, is_signaled: bool) {
        if is_signaled {
            self.awaited_run = std::mem::take(&mut self.unsignaled);
        } else {
            self.unsignaled += 1;
        }
        self.deferred_bytes = if unstarted == 1 { len } else { self.deferred_bytes + len };
        if outstanding == 1 {
            let was_long = std::mem::take(&mut self.burst) >= LONG_BURST;
            self.long_bursts = if was_long { self.long_bursts.saturating_add(1) } else { 0 };
        }
        self.burst = self.burst.saturating_add(1);
    }

    /// Says whether what a call has posted is to wait. `will_poll` is whether the program can be expected to, and
    /// `is_held` whether it is an event loop with more replies to come.
    #[inline]
    pub fn waits(
        &mut self,
        (outstanding, unstarted): Backlog,
        has_ring: bool,
        (will_poll, is_held): (bool, bool),
    ) -> bool {
        let (packets, bytes) = if has_ring { RING_BATCH } else { BATCH };
        // A completion that stands for a batch or more is what the program will wait for next.
        let is_awaited = std::mem::take(&mut self.awaited_run) >= packets;
        let is_partial = !unstarted.is_multiple_of(packets) && self.deferred_bytes < bytes && !is_awaited;
        let is_streaming = outstanding > STREAMING || self.long_bursts >= LONG_BURSTS;
        let waits = is_partial && (is_held || will_poll && is_streaming && self.replies_left == 0);
        self.replies_left = self.replies_left.saturating_sub(1);
        if !waits {
            self.deferred_bytes = 0;
        }
        waits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The times that posts are sent in each burst, when the queue empties between bursts.
    fn sends(bursts: &[usize]) -> Vec<usize> {
        let mut posting = Posting::default();
        let mut count = |burst: &usize| {
            let (mut unstarted, mut sends) = (0, 0);
            for outstanding in 1..=*burst {
                unstarted += 1;
                posting.on_post((outstanding, unstarted), 64, true);
                if !posting.waits((outstanding, unstarted), false, (true, false)) {
                    (unstarted, sends) = (0, sends + 1);
                }
            }
            sends
        };
        bursts.iter().map(&mut count).collect()
    }

    #[test]
    fn a_stream_that_keeps_emptying_its_queue_sends_whole_batches() {
        assert_eq!(sends(&[100, 100, 100, 100]), [5, 5, 1, 1]);
    }

    #[test]
    fn a_rare_signalled_request_ends_its_batch() {
        let sent_at = |every: usize| {
            let (mut posting, mut unstarted) = (Posting::default(), 0);
            let leaves = |post: &usize| {
                unstarted += 1;
                posting.on_post((STREAMING + post, unstarted), 64, post.is_multiple_of(every));
                let waits = posting.waits((STREAMING + post, unstarted), false, (true, false));
                unstarted *= usize::from(waits);
                !waits
            };
            (1..=200).filter(leaves).collect::<Vec<_>>()
        };
        assert_eq!((sent_at(100), sent_at(20)), (vec![64, 100, 164, 200], vec![64, 128, 192]));
    }

    #[test]
    fn lone_messages_leave_at_once_but_for_the_first_after_a_stream() {
        assert_eq!(sends(&[100, 1, 100, 1, 100, 2]), [5, 1, 5, 1, 5, 2]);
        assert_eq!(sends(&[100, 100, 1, 1]), [5, 5, 0, 1]);
    }
}
