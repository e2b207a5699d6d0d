//! A shard's lock, and how a program's threads and the progress thread hand the work to each other.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, TryLockError, Weak};
use std::time::Duration;

use nix::sys::eventfd::EventFd;
use veroce_proto::Instant;

use crate::engine::Engine;
use crate::net::{self, FileId};
use crate::shards::{Driver, Letters};
use crate::{Error, after_unlock, process};

/// What the progress thread is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Watch {
    /// It will look at the engine again before it sleeps for long.
    Awake,
    /// The program is polling, so it leaves the sockets alone and only checks now and then that the polls go on.
    Napping,
    /// It sleeps on the sockets until this time.
    Until(Instant),
    /// The device is closing.
    Ended,
}

pub(crate) struct State {
    pub engine: Engine,
    pub watch: Watch,
    /// The polls in a row that have found nothing to do.
    pub idle_polls: u32,
}

pub(crate) struct Shared {
    state: Mutex<State>,
    /// The threads that wait for the lock. One that only spins gives way to them.
    contenders: AtomicU32,
    /// The program has polled since the progress thread last looked.
    pub is_polled: AtomicBool,
    /// When the lease ends, in nanoseconds, for the progress thread to read without disturbing its holder.
    lease_end: AtomicU64,
    /// Wakes the progress thread.
    pub bell: EventFd,
    bell_id: Option<FileId>,
    /// Its place among the shards of its device.
    pub index: usize,
    pub driver: Driver,
    pub letters: Letters,
    completed: Condvar,
    generation: u32,
    this: Weak<Self>,
}

impl Shared {
    pub fn new(mut engine: Engine) -> Result<Arc<Self>, Error> {
        let bell = net::open_event_fd().map_err(|error| Error::System("make an event descriptor", error))?;
        Ok(Arc::new_cyclic(|this| {
            engine.resources.flushes.shard = Weak::clone(this);
            engine.resources.pager.shard = Weak::clone(this);
            Self {
                index: engine.kin.index,
                driver: Driver::default(),
                letters: Letters::default(),
                state: Mutex::new(State { engine, watch: Watch::Awake, idle_polls: 0 }),
                contenders: AtomicU32::new(0),
                is_polled: AtomicBool::new(false),
                lease_end: AtomicU64::new(0),
                bell_id: FileId::of(&bell),
                bell,
                completed: Condvar::new(),
                generation: process::generation(),
                this: Weak::clone(this),
            }
        }))
    }

    pub fn downgrade(&self) -> Weak<Self> {
        Weak::clone(&self.this)
    }

    /// The end of the latest lease, as it was when the lock was last let go.
    pub fn lease_end(&self) -> Instant {
        Instant::from_nanos(self.lease_end.load(Relaxed))
    }

    /// Whether this process is a child of the one that opened the device.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.generation != process::generation()
    }

    /// Whether the descriptors are still ours. A program may close them all, as it would a card's, and open files of its
    /// own. Every device then counts as inherited, so that nothing touches those numbers again. It costs a system call.
    pub fn check_descriptors(&self) -> bool {
        if !self.is_inherited() && FileId::of(&self.bell) != self.bell_id {
            process::end_generation(self.generation);
        }
        !self.is_inherited()
    }

    #[inline]
    pub fn lock(&self) -> Result<Guard<'_>, Error> {
        if self.is_inherited() {
            return Err(Error::Forked);
        }
        Ok(self.try_lock().unwrap_or_else(|| {
            self.contenders.fetch_add(1, Relaxed);
            let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
            self.contenders.fetch_sub(1, Relaxed);
            self.guard(state)
        }))
    }

    #[inline]
    pub fn try_lock(&self) -> Option<Guard<'_>> {
        let state = match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return None,
        };
        Some(self.guard(state))
    }

    #[inline]
    fn guard<'a>(&'a self, mut state: MutexGuard<'a, State>) -> Guard<'a> {
        self.letters.deliver(&mut state.engine);
        Guard { shared: self, state: Some(state) }
    }

    /// Locks for a thread that would take the lock again at once, and so could starve the others.
    #[inline]
    pub fn lock_politely(&self) -> Result<Guard<'_>, Error> {
        const PATIENCE: u32 = 64;
        for _ in (0..PATIENCE).take_while(|_| self.contenders.load(Relaxed) > 0) {
            std::thread::yield_now();
        }
        self.lock()
    }
}

impl std::fmt::Debug for Shared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Shard").field(&self.index).finish()
    }
}

/// The locked engine. Letting go of it wakes whoever has been given something to do.
pub(crate) struct Guard<'a> {
    shared: &'a Shared,
    /// It is empty only while the thread sleeps, and as the guard is dropped.
    state: Option<MutexGuard<'a, State>>,
}

impl Guard<'_> {
    #[inline]
    pub fn state(&mut self) -> &mut State {
        self.state.as_mut().expect("the guard holds the lock")
    }

    /// The program is going to sleep, so the progress thread must take over now.
    pub fn hand_over(&mut self) {
        let now = self.clock.now();
        self.flush_posts(now);
        self.pay_acks(now);
        self.stop_napping();
    }

    /// The program's polls are over, and the progress thread need not wait to find that out.
    pub fn stop_napping(&mut self) {
        self.shared.is_polled.store(false, Relaxed);
        if self.state().watch == Watch::Napping {
            self.state().watch = Watch::Awake;
            _ = self.shared.bell.write(1);
        }
    }

    /// Lets go while the thread still holds another shard, and so leaves what it has put off for later.
    pub fn drop_nested(mut self) {
        self.unlock();
    }

    #[inline]
    fn unlock(&mut self) {
        let wakes = self.wakes();
        self.state = None;
        self.wake(wakes);
    }

    /// Sleeps until a queue with sleepers has a completion, or for `timeout`. It may return sooner.
    pub fn sleep(&mut self, timeout: Duration) {
        if after_unlock::has_jobs() {
            return;
        }
        let wakes = self.wakes();
        self.wake(wakes);
        let state = self.state.take().map(|state| self.shared.completed.wait_timeout(state, timeout));
        self.state = state.map(|state| state.unwrap_or_else(PoisonError::into_inner).0);
    }

    /// Whether the progress thread, and whether the sleeping threads, have cause to wake.
    #[inline]
    fn wakes(&mut self) -> (bool, bool) {
        let shared = self.shared;
        let State { engine, watch, .. } = self.state();
        if let Some(end) = engine.lease.deadline() {
            shared.lease_end.store(end.as_nanos(), Relaxed);
        }
        engine.resources.keys.end_access();
        let is_before = |due: Option<Instant>, until| due.is_some_and(|due| due < until);
        let rings = match *watch {
            // The holder of the lease does all the work, the timers' too.
            Watch::Until(until) if engine.lease.is_held() => is_before(engine.lease.deadline(), until),
            // A thread that takes a ring's doorbell must ask for another, since the progress thread sleeps on.
            Watch::Until(until) => {
                engine.has_deferred() || engine.is_deaf_to_rings() || is_before(engine.deadline(), until)
            }
            _ => false,
        };
        if rings {
            *watch = Watch::Awake;
        }
        (rings, std::mem::take(&mut engine.resources.cqs.must_wake))
    }

    #[inline]
    fn wake(&self, (progress, sleepers): (bool, bool)) {
        if progress {
            _ = self.shared.bell.write(1);
        }
        if sleepers {
            self.shared.completed.notify_all();
        }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        if self.state.is_some() {
            self.unlock();
            after_unlock::run();
        }
    }
}

impl Deref for Guard<'_> {
    type Target = Engine;
    #[inline]
    fn deref(&self) -> &Engine {
        &self.state.as_ref().expect("the guard holds the lock").engine
    }
}

impl DerefMut for Guard<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Engine {
        &mut self.state().engine
    }
}
