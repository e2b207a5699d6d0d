//! Completion queues, and the channels that announce their completions.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use arrayvec::ArrayVec;
use veroce_proto::{Completion, Status};

use super::home::Home;
use crate::engine::{Cq, Moderation};
use crate::mailbox::Mailbox;
use crate::shards::Forwarder;
use crate::shared::{Guard, Shared};
use crate::{Device, Error, diagnostics, limits};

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
pub struct CompletionChannel {
    mailbox: Arc<Mailbox<u64>>,
    /// The shard of its first queue to have a QP.
    home: Arc<OnceLock<usize>>,
}

impl CompletionChannel {
    /// Makes a channel.
    pub fn new() -> Result<Self, Error> {
        Ok(Self { mailbox: Arc::new(Mailbox::new()?), home: Arc::default() })
    }

    /// The tag of the next queue to announce a completion, if one does within `timeout`.
    pub fn next(&self, timeout: Duration) -> Option<u64> {
        self.mailbox.pop(Some(timeout))
    }

    pub(super) fn mailbox(&self) -> &Arc<Mailbox<u64>> {
        &self.mailbox
    }

    pub(super) fn home(&self) -> Option<usize> {
        self.home.get().copied()
    }
}

/// It is readable while [`CompletionChannel::next`] has a tag.
impl AsFd for CompletionChannel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.mailbox.as_fd()
    }
}

/// Where requests end. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct CompletionQueue(Arc<Queue>);

#[derive(Debug)]
struct Queue {
    device: Device,
    home: Home,
    channel: Option<CompletionChannel>,
    /// What stands for it in each other shard that has had a QP of its.
    proxies: Mutex<Vec<(Arc<Shared>, usize)>>,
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
        self.make_cq(depth, Some(channel.clone()))
    }

    fn make_cq(&self, depth: u32, channel: Option<CompletionChannel>) -> Result<CompletionQueue, Error> {
        check_depth(self, depth)?;
        let mut engine = self.lock_alive()?;
        let all = &mut engine.resources.cqs.all;
        limits::make_room("completion queues", all.len(), self.limits().cqs)?;
        let cq = Cq::new(depth, self.reporter(), channel.as_ref().map(|it| Arc::clone(&it.mailbox)));
        Ok(CompletionQueue(Arc::new(Queue {
            device: self.clone(),
            home: Home::new(self, all.insert(cq)),
            channel,
            proxies: Mutex::default(),
            was_prompt: AtomicBool::new(true),
        })))
    }
}

impl CompletionQueue {
    /// Gives up to `max` completions to `take`, and returns how many. If there are none, it first moves
    /// whatever traffic is waiting. It never blocks, and `take` may use the device.
    #[inline]
    pub fn poll(&self, max: usize, mut take: impl FnMut(Completion)) -> Result<usize, Error> {
        let (shared, key) = self.0.home.get();
        let (mut taken, mut has_yielded) = (0, false);
        let mut take = |completion: Completion| {
            if completion.status != Status::Success {
                diagnostics::await_unwritten();
            }
            take(completion);
        };
        loop {
            let mut engine = shared.lock_politely()?;
            let mut idle_polls = 0;
            let cq = &engine.resources.cqs.all[key];
            if taken == 0 && cq.entries.is_empty() && !(cq.armed.is_some() && engine.lease.excuses_poll()) {
                idle_polls = if engine.poll() { 0 } else { engine.state().idle_polls.saturating_add(1) };
                engine.state().idle_polls = idle_polls;
                if !engine.is_awaited() {
                    shared.is_polled.store(true, Relaxed);
                }
            }
            // An event loop ends each event with an empty poll, and is not spinning.
            if !engine.resources.cqs.all[key].entries.is_empty() {
                engine.state().idle_polls = 0;
            }
            let count = engine.resources.cqs.all[key].entries.len().min(max - taken).min(HANDFUL);
            engine.check(|checker, engine| checker.on_poll(engine, key, count));
            let cq = &mut engine.resources.cqs.all[key];
            if count == 0 {
                let overrun = (taken == 0 && cq.has_overrun && cq.entries.is_empty()).then_some(cq.depth);
                drop(engine);
                self.0.device.shards().poll_companions(shared);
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
            if now >= spin_until {
                device.shards().hand_over_companions(self.0.home.get().0);
            }
            let (mut engine, key) = self.0.home.lock()?;
            if engine.state().idle_polls == 0 {
                // Traffic is moving, and moves fastest on this thread.
                spin_until = spin_until.max(now + SHORT_SPIN);
            } else if now >= spin_until {
                engine.lease.end();
                engine.hand_over();
                let cqs = &mut engine.resources.cqs;
                if cqs.all[key].entries.is_empty() {
                    cqs.awaited += 1;
                    cqs.all[key].sleepers += 1;
                    engine.sleep(left);
                    let cqs = &mut engine.resources.cqs;
                    cqs.awaited -= 1;
                    cqs.all[key].sleepers -= 1;
                }
            }
        }
    }

    /// Asks for one announcement on its channel. Completions that are already there make none, so poll after arming.
    pub fn arm(&self, notify: Notify) -> Result<(), Error> {
        if self.0.channel.is_some() {
            self.0.device.shards().hand_over_companions(self.0.home.get().0);
        }
        let (mut engine, key) = self.0.home.lock()?;
        // With no channel there is nobody to tell, and nobody can be asleep on it.
        if engine.resources.cqs.all[key].channel.is_some() {
            engine.resources.cqs.arm(key, notify);
            if !engine.lease.is_held_here() {
                engine.hand_over();
            } else if !engine.lease.is_in_round() {
                engine.flush_posts_only();
                engine.stop_napping();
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
        let (mut engine, key) = self.0.home.lock()?;
        engine.resources.cqs.all[key].moderation = Moderation { count, period };
        Ok(())
    }

    /// Changes how many completions it has room for.
    pub fn resize(&self, depth: u32) -> Result<(), Error> {
        check_depth(&self.0.device, depth)?;
        let (mut engine, key) = self.0.home.lock()?;
        engine.poll();
        let cq = &mut engine.resources.cqs.all[key];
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
        if let Ok((mut engine, key)) = self.0.home.lock() {
            engine.check(|checker, engine| checker.on_create_cq(engine, key, asked));
        }
    }

    /// Chooses the tag that its announcements and events carry.
    pub fn set_tag(&self, tag: u64) -> Result<(), Error> {
        let (mut engine, key) = self.0.home.lock()?;
        engine.resources.cqs.all[key].reporter.tag = tag;
        Ok(())
    }

    pub(super) fn check_is_on(&self, device: &Device) -> Result<(), Error> {
        device.check_owns(&self.0.device, "completion queue")
    }

    pub(super) fn home(&self) -> Option<usize> {
        self.0.home.shard()
    }

    pub(super) fn channel(&self) -> Option<&CompletionChannel> {
        self.0.channel.as_ref()
    }

    /// Its key for a QP of this shard, which becomes its home if it has none. The caller is the device's placer.
    pub(super) fn key_in(&self, shard: &Arc<Shared>) -> Result<usize, Error> {
        self.0.home.settle(shard, |first, key, engine| {
            let key = first.resources.cqs.move_to(key, &mut engine.resources.cqs);
            engine.hand_over();
            Some(key)
        })?;
        let (home, key) = self.0.home.get();
        self.channel().inspect(|channel| _ = channel.home.set(home.index));
        if Arc::ptr_eq(home, shard) {
            return Ok(key);
        }
        let mut proxies = self.0.proxies.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, proxy)) = proxies.iter().find(|(other, _)| Arc::ptr_eq(other, shard)) {
            return Ok(*proxy);
        }
        let forwarder = Some(Forwarder::new(home, key));
        let proxy = Cq { forwarder, ..Cq::new(u32::MAX, self.0.device.reporter(), None) };
        let proxy = shard.lock()?.resources.cqs.all.insert(proxy);
        proxies.push((Arc::clone(shard), proxy));
        Ok(proxy)
    }

    /// Locks the shard of a QP whose sends complete here through `proxy`. If they could overrun the queue, the proxy
    /// shows what waits here, so that the QP refuses posts as it would at home.
    #[cold]
    pub(super) fn lock_for_sends<'a>(
        &self,
        shard: &'a Shared,
        proxy: usize,
        send_depth: u32,
    ) -> Result<Guard<'a>, Error> {
        // Both locks, in their order, so that no completion is on its way between the two.
        let (home, key) = self.0.home.get();
        let earlier = (shard.index < home.index).then(|| shard.lock()).transpose()?;
        let mut at_home = home.lock()?;
        let mut engine = earlier.map_or_else(|| shard.lock(), Ok)?;
        home.letters.deliver(&mut at_home);
        let (cq, proxy) = (&at_home.resources.cqs.all[key], &mut engine.resources.cqs.all[proxy]);
        proxy.depth = cq.depth;
        proxy.entries.clear();
        if cq.entries.len() + send_depth as usize > cq.depth as usize {
            proxy.entries.extend(&cq.entries);
        }
        Ok(engine)
    }

    /// Takes out the completions of a QP of another shard that has been reset.
    pub(super) fn forget(&self, qpn: veroce_wire::Qpn) -> Result<(), Error> {
        let (mut engine, key) = self.0.home.lock()?;
        engine.resources.cqs.all[key].entries.retain(|completion| completion.qpn != qpn);
        Ok(())
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Ok((mut engine, key)) = self.home.lock() {
            engine.resources.cqs.remove(key);
        }
        let proxies = self.proxies.get_mut().unwrap_or_else(PoisonError::into_inner);
        for (shard, key) in proxies.iter().map(|(shard, key)| (shard, *key)).chain(self.home.left_behind()) {
            _ = shard.lock().map(|mut engine| engine.resources.cqs.all.remove(key));
        }
    }
}
