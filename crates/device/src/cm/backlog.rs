//! The count of a listener's requests that wait to be adopted, over all its ports and devices.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// How many requests may wait to be adopted. The ports that listen with clones of one share its room.
#[derive(Clone, Debug, Default)]
pub struct Backlog {
    most: usize,
    waiting: Arc<AtomicUsize>,
}

/// One request's place in a backlog, until it is dropped.
pub(super) struct Place(Arc<AtomicUsize>);

impl Backlog {
    /// Room for `most` requests.
    pub fn new(most: usize) -> Self {
        Self { most, waiting: Arc::default() }
    }

    pub(super) fn room(&self) -> usize {
        self.most.saturating_sub(self.waiting.load(Relaxed))
    }

    pub(super) fn take_place(&self) -> Place {
        self.waiting.fetch_add(1, Relaxed);
        Place(Arc::clone(&self.waiting))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
