//! A queue of events with a descriptor that is readable while it holds any.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};

use crate::{Error, Readiness};

#[derive(Debug)]
pub(crate) struct Mailbox<T> {
    events: Mutex<VecDeque<T>>,
    readiness: Readiness,
    /// The next event is about to be taken, so the descriptor need not show it.
    is_intercepted: AtomicBool,
    /// How many more times the descriptor is taken to be non-blocking without asking.
    trusted: AtomicU8,
    /// The descriptor is readable. It changes only under the lock of the events.
    is_raised: AtomicBool,
    is_closed: AtomicBool,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self, Error> {
        let readiness = Readiness::new().map_err(|error| Error::System("make an event descriptor", error))?;
        Ok(Self {
            events: Mutex::default(),
            readiness,
            is_intercepted: false.into(),
            trusted: 0.into(),
            is_raised: false.into(),
            is_closed: false.into(),
        })
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<T>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, event: T) {
        let mut events = self.lock();
        if self.is_closed.load(Relaxed) {
            return;
        }
        events.push_back(event);
        if !self.is_intercepted.load(Relaxed) {
            self.readiness.raise(!self.is_raised.swap(true, Relaxed));
        }
    }

    pub fn len(&self) -> usize {
        self.lock().len()
    }

    /// Takes no more events.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Takes the oldest event, or else the first that `work` pushes, which then costs no system call. The caller must
    /// [`show`](Self::show) any others.
    pub fn intercept(&self, work: impl FnOnce()) -> Option<T> {
        self.try_pop().or_else(|| {
            self.hush(work);
            if self.is_raised.load(Relaxed) { self.try_pop() } else { self.lock().pop_front() }
        })
    }

    /// The descriptor does not show the events that `work` pushes, until one is taken or until `show`.
    pub fn hush(&self, work: impl FnOnce()) {
        self.is_intercepted.store(true, Relaxed);
        work();
        self.is_intercepted.store(false, Relaxed);
    }

    pub fn show(&self) {
        self.change(|_| ());
    }

    /// Whether a read of the descriptor would block. A yes is certain, and a no may be out of date for a few calls.
    pub fn seems_blocking(&self) -> bool {
        if self.trusted.fetch_update(Relaxed, Relaxed, |times| times.checked_sub(1)).is_ok() {
            return false;
        }
        let is_blocking =
            fcntl(self, FcntlArg::F_GETFL).is_ok_and(|flags| flags & OFlag::O_NONBLOCK.bits() == 0);
        self.trusted.store(if is_blocking { 0 } else { 32 }, Relaxed);
        is_blocking
    }

    pub fn try_pop(&self) -> Option<T> {
        self.change(VecDeque::pop_front)
    }

    /// Waits for an event, for ever if `timeout` is `None`.
    pub fn pop(&self, timeout: Option<Duration>) -> Option<T> {
        let start = Instant::now();
        loop {
            let left = timeout.map(|timeout| timeout.saturating_sub(start.elapsed()));
            match self.try_pop() {
                None if left != Some(Duration::ZERO) => self.wait(left),
                event => return event,
            }
        }
    }

    /// Withdraws events, as those of a destroyed object must be.
    pub fn retain(&self, keep: impl FnMut(&T) -> bool) {
        self.change(|events| events.retain(keep));
    }

    fn change<R>(&self, change: impl FnOnce(&mut VecDeque<T>) -> R) -> R {
        let mut events = self.lock();
        let outcome = change(&mut events);
        match (self.is_raised.swap(!events.is_empty(), Relaxed), events.is_empty()) {
            (true, true) => self.readiness.clear(),
            (false, false) => self.readiness.raise(true),
            _ => {}
        }
        outcome
    }

    fn wait(&self, wait: Option<Duration>) {
        // Far enough off, and within what any kernel's timespec takes.
        let wait = wait.map(|wait| wait.min(Duration::from_secs(86_400)).into());
        _ = ppoll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], wait, None);
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.readiness.as_fd()
    }
}
