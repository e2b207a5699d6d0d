//! How a shard tells another something without taking its lock. Whoever takes that lock next reads the letters first.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use veroce_proto::Completion;

use crate::engine::Engine;
use crate::shared::Shared;
use crate::testing::plan::Verdict;

pub(crate) enum Letter {
    /// For a CQ, from a QP of another shard.
    Completion(Arc<Forwarder>, Completion),
    /// For the first shard: a rule of `--fail` has fired, and concerns the whole device.
    Verdict(Verdict),
}

#[derive(Default)]
pub(crate) struct Letters {
    unread: Mutex<Vec<Letter>>,
    /// It changes only under that lock.
    are_waiting: AtomicBool,
}

impl Letters {
    #[inline]
    pub fn deliver(&self, engine: &mut Engine) {
        if self.are_waiting.load(Relaxed) {
            self.deliver_each(engine);
        }
    }

    #[cold]
    fn deliver_each(&self, engine: &mut Engine) {
        let mut unread = self.unread.lock().unwrap_or_else(PoisonError::into_inner);
        self.are_waiting.store(false, Relaxed);
        let letters = std::mem::take(&mut *unread);
        drop(unread);
        for letter in letters {
            match letter {
                Letter::Completion(to, completion) => {
                    to.has_overrun.fetch_or(!engine.resources.cqs.push(to.key, completion), Relaxed);
                }
                Letter::Verdict(verdict) => engine.resources.faults.defer(verdict),
            }
        }
    }
}

impl Shared {
    /// The progress thread is woken to read it, in case nobody else comes.
    pub fn send(&self, letter: Letter) {
        let mut unread = self.letters.unread.lock().unwrap_or_else(PoisonError::into_inner);
        unread.push(letter);
        let is_first = !self.letters.are_waiting.swap(true, Relaxed);
        drop(unread);
        if is_first {
            _ = self.bell.write(1);
        }
    }
}

/// The way to a CQ from the QPs of another shard than its own.
#[derive(Debug)]
pub(crate) struct Forwarder {
    home: Arc<Shared>,
    key: usize,
    has_overrun: AtomicBool,
}

impl Forwarder {
    pub fn new(home: &Arc<Shared>, key: usize) -> Arc<Self> {
        Arc::new(Self { home: Arc::clone(home), key, has_overrun: AtomicBool::new(false) })
    }

    /// Returns whether the CQ had room for the completions before this one.
    #[cold]
    pub fn forward(self: &Arc<Self>, completion: Completion) -> bool {
        self.home.send(Letter::Completion(Arc::clone(self), completion));
        !self.has_overrun.load(Relaxed)
    }
}
