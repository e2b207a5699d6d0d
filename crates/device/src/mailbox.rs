//! A queue of events with a descriptor that is readable while it holds any.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Error;

#[derive(Debug)]
pub(crate) struct Mailbox<T> {
    events: Mutex<VecDeque<T>>,
    /// It blocks until a program says otherwise, as a verbs descriptor does. We read it only when it is readable.
    bell: EventFd,
}

impl<T> Mailbox<T> {
    pub fn new() -> Result<Self, Error> {
        let bell = EventFd::from_flags(EfdFlags::EFD_CLOEXEC)
            .map_err(|errno| Error::System("make an event descriptor", errno.into()))?;
        Ok(Self { events: Mutex::default(), bell })
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<T>> {
        self.events.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn push(&self, event: T) {
        let mut events = self.lock();
        events.push_back(event);
        _ = self.bell.write(1);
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
                None if left != Some(Duration::ZERO) => _ = self.is_ringing(left),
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
        let had_events = !events.is_empty();
        let outcome = change(&mut events);
        if had_events && events.is_empty() && self.is_ringing(Some(Duration::ZERO)) {
            _ = self.bell.read();
        }
        outcome
    }

    fn is_ringing(&self, wait: Option<Duration>) -> bool {
        // Far enough off, and within what any kernel's timespec takes.
        let wait = wait.map(|wait| wait.min(Duration::from_secs(86_400)).into());
        ppoll(&mut [PollFd::new(self.bell.as_fd(), PollFlags::POLLIN)], wait, None) == Ok(1)
    }
}

impl<T> AsFd for Mailbox<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
