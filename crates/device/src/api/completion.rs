//! Completion queues, and the channels that announce their completions.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arrayvec::ArrayVec;
use veroce_proto::Completion;

use crate::engine::{Cq, Moderation};
use crate::mailbox::Mailbox;
use crate::{Device, Error, limits};

/// The completions that are taken under the lock at a time.
const HANDFUL: usize = 32;
/// After this many polls with nothing to do, each gives up the core: there may be more pollers than cores.
const POLLS_BEFORE_YIELDING: u32 = 64;
/// The polls that `wait` makes between two looks at the clock.
const POLLS_PER_LOOK: u32 = 16;
/// How long `wait` polls before it sleeps, where completions have been slow.
const SHORT_SPIN: Duration = Duration::from_micros(60);
/// The same where the last one came within this time. Waking takes longer than the short spin, so with that
/// alone, two ends that once slept would keep each other sleeping.
const LONG_SPIN: Duration = Duration::from_millis(1);

/// Which completion an armed queue announces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notify {
    /// The next.
    Any,
    /// The next that is solicited, or an error.
    Solicited,
}

/// Where armed completion queues announce a completion. Clones are the same channel.
#[derive(Clone, Debug)]
pub struct CompletionChannel(Arc<Mailbox<u64>>);

impl CompletionChannel {
    /// Makes a channel.
    pub fn new() -> Result<Self, Error> {
        Ok(Self(Arc::new(Mailbox::new()?)))
    }

    /// The tag of the next queue to announce a completion, if one does within `timeout`.
    pub fn next(&self, timeout: Duration) -> Option<u64> {
        self.0.pop(Some(timeout))
    }

    pub(super) fn mailbox(&self) -> &Mailbox<u64> {
        &self.0
    }
}

/// It is readable while [`CompletionChannel::next`] has a tag.
impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Where requests end. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<Queue>);

#[derive(Debug)]
struct Queue {
    device: Device,
    key: usize,
    /// The last completion that was waited for came within the long spin.
    was_prompt: AtomicBool,
}

fn check_depth(device: &Device, depth: u32) -> Result<(), Error> {
    if depth == 0 {
        return Err(Error::invalid("a completion queue needs at least one entry"));
    }
    limits::enforce("completion queue entries", depth as usize, device.limits().cq_depth)
}

impl Device {
    /// Makes a completion queue with room for `depth` completions.
    pub fn completion_queue(&self, depth: u32) -> Result<CompletionQueue, Error> {
        self.make_cq(depth, None)
    }

    /// The same, for a queue that can be [armed](CompletionQueue::arm) to announce on `channel`.
    pub fn completion_queue_on(
        &self,
        depth: u32,
        channel: &CompletionChannel,
    ) -> Result<CompletionQueue, Error> {
        self.make_cq(depth, Some(Arc::clone(&channel.0)))
    }

    fn make_cq(&self, depth: u32, channel: Option<Arc<Mailbox<u64>>>) -> Result<CompletionQueue, Error> {
        check_depth(self, depth)?;
        let mut engine = self.lock_alive()?;
        let all = &mut engine.resources.cqs.all;
        limits::make_room("completion queues", all.len(), self.limits().cqs)?;
        let cq = Cq {
            entries: VecDeque::new(),
            depth,
            has_overrun: false,
            reporter: self.reporter(),
            channel,
            armed: None,
            moderation: Moderation::default(),
            held: None,
            sleepers: 0,
        };
        Ok(CompletionQueue(Arc::new(Queue {
            device: self.clone(),
            key: all.insert(cq),
            was_prompt: AtomicBool::new(true),
        })))
    }
}

impl CompletionQueue {
    /// Gives up to `max` completions to `take`, and returns how many. If there are none, it first moves
    /// whatever traffic is waiting. It never blocks, and `take` may use the device.
    #[inline]
    pub fn poll(&self, max: usize, mut take: impl FnMut(Completion)) -> Result<usize, Error> {
        let shared = self.0.device.shared();
        let (mut taken, mut has_yielded) = (0, false);
        loop {
            let mut engine = shared.lock_politely()?;
            let mut idle_polls = 0;
            let cq = &engine.resources.cqs.all[self.0.key];
            if taken == 0 && cq.entries.is_empty() && !(cq.armed.is_some() && engine.lease.excuses_poll()) {
                idle_polls = if engine.poll() { 0 } else { engine.state().idle_polls.saturating_add(1) };
                engine.state().idle_polls = idle_polls;
                if !engine.is_awaited() {
                    shared.is_polled.store(true, Relaxed);
                }
            }
            // An event loop ends each event with an empty poll, and is not spinning.
            if !engine.resources.cqs.all[self.0.key].entries.is_empty() {
                engine.state().idle_polls = 0;
            }
            let count = engine.resources.cqs.all[self.0.key].entries.len().min(max - taken).min(HANDFUL);
            engine.check(|checker, engine| checker.on_poll(engine, self.0.key, count));
            let cq = &mut engine.resources.cqs.all[self.0.key];
            if count == 0 {
                let overrun = (taken == 0 && cq.has_overrun && cq.entries.is_empty()).then_some(cq.depth);
                drop(engine);
                if idle_polls > POLLS_BEFORE_YIELDING && !has_yielded {
                    // Milliseconds may pass here, so look again. A program that is told of an empty queue
                    // and then of a disconnection concludes that no message came before it.
                    std::thread::yield_now();
                    has_yielded = true;
                    continue;
                }
                return overrun.map_or(Ok(taken), |depth| Err(Error::Overrun(depth)));
            }
            if let (1, Some(only)) = (cq.entries.len(), cq.entries.front().copied()) {
                cq.entries.clear();
                drop(engine);
                take(only);
                return Ok(taken + 1);
            }
            let mut handful = ArrayVec::<Completion, HANDFUL>::new();
            handful.extend(cq.entries.drain(..count));
            let has_more = !cq.entries.is_empty();
            drop(engine);
            handful.iter().copied().for_each(&mut take);
            taken += count;
            if taken == max || !has_more {
                return Ok(taken);
            }
        }
    }

    /// The next completion. It polls briefly, and then sleeps for up to `timeout`.
    pub fn wait(&self, timeout: Duration) -> Result<Completion, Error> {
        let device = &self.0.device;
        let start = device.now();
        let spin = if self.0.was_prompt.load(Relaxed) { LONG_SPIN } else { SHORT_SPIN };
        let (mut next, mut spin_until) = (None, start + spin);
        loop {
            for _ in 0..if timeout.is_zero() { 1 } else { POLLS_PER_LOOK } {
                if self.poll(1, |completion| next = Some(completion))? > 0 {
                    break;
                }
            }
            if let Some(completion) = next {
                if completion.time > start {
                    self.0.was_prompt.store(completion.time - start < LONG_SPIN, Relaxed);
                }
                return Ok(completion);
            }
            let now = device.now();
            let Some(left) = timeout.checked_sub(now - start) else {
                self.0.was_prompt.fetch_and(timeout < LONG_SPIN, Relaxed);
                return Err(Error::Timeout(timeout));
            };
            let mut engine = device.lock()?;
            if engine.state().idle_polls == 0 {
                // Traffic is moving, and moves fastest on this thread.
                spin_until = spin_until.max(now + SHORT_SPIN);
            } else if now >= spin_until {
                engine.lease.end();
                engine.hand_over();
                let cqs = &mut engine.resources.cqs;
                if cqs.all[self.0.key].entries.is_empty() {
                    cqs.awaited += 1;
                    cqs.all[self.0.key].sleepers += 1;
                    engine.sleep(left);
                    let cqs = &mut engine.resources.cqs;
                    cqs.awaited -= 1;
                    cqs.all[self.0.key].sleepers -= 1;
                }
            }
        }
    }

    /// Asks for one announcement on its channel. Completions that are already there make none, so poll after arming.
    pub fn arm(&self, notify: Notify) -> Result<(), Error> {
        let mut engine = self.0.device.lock()?;
        // With no channel there is nobody to tell, and nobody can be asleep on it.
        if engine.resources.cqs.all[self.0.key].channel.is_some() {
            engine.resources.cqs.arm(self.0.key, notify);
            if !engine.lease.is_in_round() {
                engine.hand_over();
            }
        }
        Ok(())
    }

    /// Has each announcement wait until `count` completions have come, or for `period` after the first, which is at
    /// most a second. A zero in either turns this off. Polling is not affected.
    pub fn moderate(&self, count: u16, period: Duration) -> Result<(), Error> {
        if period > Duration::from_secs(1) {
            return Err(Error::invalid("a moderation period is at most 1 s"));
        }
        self.0.device.lock()?.resources.cqs.all[self.0.key].moderation = Moderation { count, period };
        Ok(())
    }

    /// Changes how many completions it has room for.
    pub fn resize(&self, depth: u32) -> Result<(), Error> {
        check_depth(&self.0.device, depth)?;
        let mut engine = self.0.device.lock()?;
        engine.poll();
        let cq = &mut engine.resources.cqs.all[self.0.key];
        if cq.entries.len() > depth as usize {
            return Err(Error::invalid(format!(
                "the queue holds {} completions, which {depth} entries cannot",
                cq.entries.len()
            )));
        }
        cq.depth = depth;
        Ok(())
    }

    /// Tells `--check` the depth that a program asked for, which it may have been given more than.
    #[doc(hidden)]
    pub fn note_asked_depth(&self, asked: u32) {
        if let Ok(mut engine) = self.0.device.lock() {
            engine.check(|checker, engine| checker.on_create_cq(engine, self.0.key, asked));
        }
    }

    /// Chooses the tag that its announcements and events carry.
    pub fn set_tag(&self, tag: u64) -> Result<(), Error> {
        self.0.device.lock()?.resources.cqs.all[self.0.key].reporter.tag = tag;
        Ok(())
    }

    pub(super) fn key_on(&self, device: &Device) -> Result<usize, Error> {
        device.check_owns(&self.0.device, "completion queue").map(|()| self.0.key)
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.device.lock() {
            engine.resources.cqs.remove(self.key);
        }
    }
}
