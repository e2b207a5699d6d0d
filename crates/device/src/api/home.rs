//! Where a CQ or an SRQ is. It starts in the first shard, and moves at most once, to the shard of its first QP.

use std::sync::{Arc, OnceLock};

use crate::shared::{Guard, Shared};
use crate::{Device, Error};

#[derive(Debug)]
pub(super) struct Home {
    /// The first shard, and the key there. That entry stays if the queue moves, since the first counts the queues.
    origin: (Arc<Shared>, usize),
    /// It is set under the first shard's lock.
    settled: OnceLock<(Arc<Shared>, usize)>,
}

impl Home {
    pub fn new(device: &Device, key: usize) -> Self {
        Self { origin: (Arc::clone(device.shards().first()), key), settled: OnceLock::new() }
    }

    /// The shard and the key. If the queue is just moving, they may be those of the empty entry that it leaves.
    #[inline]
    pub fn get(&self) -> (&Arc<Shared>, usize) {
        let (shard, key) = self.settled.get().unwrap_or(&self.origin);
        (shard, *key)
    }

    /// Locks the shard that has the queue, and gives its key there.
    #[inline]
    pub fn lock(&self) -> Result<(Guard<'_>, usize), Error> {
        loop {
            let (shard, key) = self.get();
            let engine = shard.lock()?;
            if Arc::ptr_eq(shard, self.get().0) {
                return Ok((engine, key));
            }
        }
    }

    /// Its shard, once it has had a QP.
    pub fn shard(&self) -> Option<usize> {
        self.settled.get().map(|(shard, _)| shard.index)
    }

    /// The entry in the first shard, if the queue has moved from there.
    pub fn left_behind(&self) -> Option<(&Arc<Shared>, usize)> {
        self.shard().filter(|index| *index > 0).map(|_| (&self.origin.0, self.origin.1))
    }

    /// Gives a queue that has no home this one. `relocate` moves it there and gives its new key, or else it stays.
    pub fn settle(
        &self,
        shard: &Arc<Shared>,
        relocate: impl FnOnce(&mut Guard<'_>, usize, &mut Guard<'_>) -> Option<usize>,
    ) -> Result<(), Error> {
        if self.settled.get().is_none() {
            let mut first = self.origin.0.lock()?;
            let mut key = None;
            if shard.index > 0 {
                let mut engine = shard.lock()?;
                key = relocate(&mut first, self.origin.1, &mut engine);
                engine.drop_nested();
            }
            _ = self.settled.set(key.map_or_else(|| self.origin.clone(), |key| (Arc::clone(shard), key)));
        }
        Ok(())
    }
}
