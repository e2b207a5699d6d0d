//! What a thread does before it sleeps for a completion event, on the channel itself or in an event loop.
//!
//! If its events have been coming fast, it takes the engine's lease and does its own receiving: it polls for a moment,
//! and then sleeps on the sockets. So the next message wakes this thread or none, and never the progress thread first.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::Weak;
use std::time::Duration;

use crate::engine::Engine;
use crate::process;
use crate::progress::interest;
use crate::shared::{Guard, Shared};
use crate::{CompletionChannel, Device};

/// How long a thread polls before it sleeps. Both ends of a conversation must outlast the other's waking, or two that
/// once slept would keep each other sleeping.
const SPIN: Duration = Duration::from_micros(100);
/// After this many polls in vain, each gives up the core: the peer may be waiting for it.
const POLLS_BEFORE_YIELDING: u32 = 16;
/// An event loop's other descriptors are looked at once in so many polls, since that costs as much as a poll.
const POLLS_PER_LOOK: u32 = 4;

thread_local! {
    /// The engine whose lease this thread has earned. It is taken out while in use, so our own calls do not nest.
    static EARNED: Cell<Option<Weak<Shared>>> = const { Cell::new(None) };
}

impl Device {
    /// The tag of the next queue to announce on a channel that has only this device's queues. It waits for one only
    /// under the lease.
    #[doc(hidden)]
    pub fn take_announcement(&self, channel: &CompletionChannel) -> Option<u64> {
        let home = channel.home().and_then(|index| self.shards().get(index));
        let (shared, mailbox) = (home.map_or(self.shared(), |home| home), channel.mailbox());
        let Ok(mut engine) = shared.lock() else { return mailbox.try_pop() };
        let mut tag = mailbox.try_pop();
        let other = engine.lease.channels.turn_to(mailbox);
        if tag.is_none() && engine.lease.is_earned(engine.clock.now()) && mailbox.seems_blocking() {
            let look = |engine: &mut Engine, has_slept| {
                tag = mailbox.intercept(|| match &other {
                    Some(other) => other.hush(|| receive(engine, has_slept)),
                    None => receive(engine, has_slept),
                });
                match tag {
                    Some(_) => engine.lease.channels.hush(),
                    None => other.iter().for_each(|other| other.show()),
                }
                tag.is_some()
            };
            engine = wait(shared, engine, channel.as_fd().as_raw_fd(), look)?;
            tag = tag.or_else(|| mailbox.try_pop());
        }
        if tag.is_some() {
            let (now, announced) = (engine.clock.now(), engine.resources.cqs.announced);
            engine.lease.on_event(now, announced);
            if engine.lease.take_overdue_pass(now) {
                engine.poll();
            }
            engine.state().idle_polls = 0;
            if engine.lease.is_earned(now) {
                _ = EARNED.try_with(|earned| earned.set(Some(shared.downgrade())));
            }
        }
        tag
    }

    /// The calling thread is about to wait on an epoll set. If it has been taking a device's events in quick
    /// succession, it does that device's receiving until the set is ready, or for as long as its events were apart.
    #[doc(hidden)]
    #[inline]
    pub fn before_event_loop_waits(epoll: RawFd, may_sleep: bool) {
        let Some(earned) = EARNED.try_with(Cell::take).ok().flatten() else { return };
        let Some(shared) = earned.upgrade().filter(|shared| !shared.is_inherited()) else { return };
        // The engine has an epoll set of its own, and this thread may be inside it.
        if let Some(mut engine) = shared.try_lock() {
            engine.lease.channels.show();
            if !engine.lease.is_earned(engine.clock.now()) {
                return;
            }
            let (announced, mut polls) = (engine.resources.cqs.announced, 0);
            let look = |engine: &mut Engine, has_slept| {
                receive(engine, has_slept);
                let is_due = has_slept || polls % POLLS_PER_LOOK == 0;
                polls += 1;
                // An announcement is nearly always for this set. If not, peers wait for one term at most.
                !may_sleep || engine.resources.cqs.announced != announced || is_due && is_ready(epoll)
            };
            wait(&shared, engine, epoll, look);
        }
        EARNED.set(Some(earned));
    }
}

fn is_ready(epoll: RawFd) -> bool {
    let mut set = [interest(epoll)];
    process::wait_for(&mut set, Some(Duration::ZERO));
    set[0].revents != 0
}

/// After a sleep it reads every socket, since any may have been what woke it.
fn receive(engine: &mut Engine, has_slept: bool) {
    if has_slept {
        engine.progress(true);
    } else {
        engine.poll();
    }
}

/// Takes the lease, and has `look` receive until it finds what is awaited, which also makes `awaited` readable. If
/// that takes too long, it hands the work back to the progress thread.
fn wait<'a>(
    shared: &'a Shared,
    mut engine: Guard<'a>,
    awaited: RawFd,
    mut look: impl FnMut(&mut Engine, bool) -> bool,
) -> Option<Guard<'a>> {
    let (start, mut has_slept) = (engine.clock.now(), false);
    engine.lease.renew(start);
    for polls in 0.. {
        if look(&mut engine, has_slept) {
            let announced = engine.resources.cqs.announced;
            engine.lease.start_round(start, announced);
            return Some(engine);
        }
        let now = engine.clock.now();
        let Some(left) = engine.lease.patience(start, now) else { break };
        has_slept = now > start + SPIN && !engine.has_deferred() && engine.resources.network.rings.arm();
        if has_slept {
            let timeout = engine.deadline().map_or(left, |due| left.min(due - now));
            let mut descriptors = engine.resources.network.descriptors();
            // The last announces changes to the interface, which are the progress thread's to read.
            descriptors.pop();
            drop(engine);
            let mut interests: Vec<_> = descriptors.into_iter().chain([awaited]).map(interest).collect();
            process::wait_for(&mut interests, Some(timeout));
        } else {
            drop(engine);
            if polls >= POLLS_BEFORE_YIELDING {
                std::thread::yield_now();
            }
        }
        engine = shared.lock_politely().ok()?;
    }
    engine.lease.end();
    engine.hand_over();
    Some(engine)
}
