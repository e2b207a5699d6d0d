//! Lets one thread that uses several shards drive them all, as it would drive one.
//!
//! A shard's *driver* is the thread that last posted to it, polled it or made a QP on it. A thread's other shards are
//! the *companions* of the one that it polls. So a thread never touches the lock of a shard that another is using.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::Shards;
use crate::shared::Shared;

/// After this many turns with nothing to do, a companion is polled only at every `IDLE_STRIDE`th. That is still
/// sooner than its progress thread would wake.
const EAGER_TURNS: u32 = 256;
const IDLE_STRIDE: u32 = 16;

/// On cache lines of its own, which CPUs fetch in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Padded<T>(T);

#[derive(Default)]
pub(crate) struct Driver {
    /// Every polling thread reads it, so it is written only when it changes.
    thread: Padded<AtomicU64>,
    idle_turns: AtomicU32,
}

/// A number that no other thread has had. Never 0.
#[inline]
pub(super) fn this_thread() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: u64 = NEXT.fetch_add(1, Relaxed));
    NUMBER.with(|number| *number)
}

impl Driver {
    #[inline]
    pub(super) fn take_over(&self) {
        let thread = this_thread();
        if self.thread.0.load(Relaxed) != thread {
            self.thread.0.store(thread, Relaxed);
        }
    }
}

impl Shards {
    /// The calling thread posts to a shard, which will then have work.
    #[inline]
    pub fn note_post(&self, shard: &Shared) {
        if self.are_several() {
            shard.driver.take_over();
            shard.driver.idle_turns.store(0, Relaxed);
        }
    }

    /// The calling thread has polled a queue of `shard` in vain, and holds no lock.
    #[inline]
    pub fn poll_companions(&self, shard: &Shared) {
        if self.are_several() {
            shard.driver.take_over();
            // A program that polls the queues of each shard in turn needs no help in between.
            shard.driver.idle_turns.store(EAGER_TURNS + 1, Relaxed);
            self.companions(shard).for_each(poll);
        }
    }

    /// The calling thread is about to sleep for a queue of `shard`, and holds no lock.
    #[inline]
    pub fn hand_over_companions(&self, shard: &Shared) {
        if self.are_several() {
            self.companions(shard).filter_map(Shared::try_lock).for_each(|mut engine| engine.hand_over());
        }
    }

    fn companions(&self, shard: &Shared) -> impl Iterator<Item = &Shared> {
        let thread = this_thread();
        let others = self.iter().map(|other| &**other).filter(move |other| !std::ptr::eq(*other, shard));
        others.filter(move |other| other.driver.thread.0.load(Relaxed) == thread)
    }
}

fn poll(shard: &Shared) {
    let turns = shard.driver.idle_turns.load(Relaxed);
    let is_due = turns < EAGER_TURNS || turns.is_multiple_of(IDLE_STRIDE);
    let mut has_moved = false;
    if is_due && let Some(mut engine) = shard.try_lock() {
        has_moved = engine.poll();
        if !engine.is_awaited() {
            shard.is_polled.store(true, Relaxed);
        }
    }
    shard.driver.idle_turns.store(if has_moved { 0 } else { turns.wrapping_add(1) }, Relaxed);
}
