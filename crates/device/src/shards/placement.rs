//! Which shard a new QP goes to. Its number names the shard's slot, so the choice is made once, at creation.
//!
//! A CQ, an SRQ and a completion channel have no home until their first QP, and later QPs join them there. A QP that
//! shares nothing goes to its creating thread's shard, which is that thread's own for as long as there are enough.
//!
//! Many programs make everything in one thread and only then start their workers. So while only one thread has made
//! QPs, those that share nothing and have no channel are spread too. If that thread keeps them all, it drives all
//! their shards as [companions](super::companions).

use std::collections::VecDeque;
use std::sync::{Arc, MutexGuard, PoisonError};

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{SysconfVar, Uid, geteuid, sysconf};
use veroce_proto::{QpState, Settings};

use super::companions::this_thread;
use super::{MAX_SHARDS, Shards};
use crate::shared::Shared;
use crate::{Error, process};

/// A device's later shards take at most one in this many of the descriptors that `ulimit -n` allows.
const DESCRIPTOR_SHARE: u64 = 16;
/// What a shard holds, with a ring to itself, and what it holds for each address.
const DESCRIPTORS: u64 = 15;
const DESCRIPTORS_PER_ADDRESS: u64 = 3;
/// The creating threads that are remembered.
const MAX_THREADS: usize = 256;
/// The most QPs that are searched for one that lacks its peer.
const MAX_SEARCHED: usize = 256;

/// What ties a new QP to a shard.
pub(crate) enum Affinity {
    /// It uses something that is at home in this one.
    Shard(usize),
    /// It shares nothing, and a CQ of its has a channel. An event loop may have thousands, and can sleep on one shard.
    Announced,
    /// It shares nothing, and its CQs can only be polled.
    Polled,
}

pub(super) struct Placement {
    /// Each thread that has made a QP, and its latest shard. The longest unseen is first.
    threads: VecDeque<(u64, usize)>,
    /// Counts the times that a shard has had to be shared, so that they take turns.
    turn: usize,
    cores: usize,
    /// Where and as whom the device was opened. A shard that was opened otherwise would be another device.
    origin: (Option<u64>, Uid),
    /// A shard could not be opened. Trying may take seconds, so it is not repeated.
    is_closed: bool,
}

impl Placement {
    pub fn new() -> Self {
        // Not the calling thread's affinity: a program may pin each of its threads to a core.
        let cores = sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().map_or(1, |cores| cores as usize);
        Self { threads: VecDeque::new(), turn: 0, cores, origin: origin(), is_closed: false }
    }

    /// Half of them are kept for threads that come later than the spreading of the first one's QPs.
    fn most_shards(&self) -> usize {
        (2 * self.cores).min(MAX_SHARDS)
    }
}

fn origin() -> (Option<u64>, Uid) {
    (process::network_namespace(), geteuid())
}

/// The right to choose shards and to give queues their homes. It is held until the QP exists.
pub(crate) struct Placer<'a> {
    shards: &'a Shards,
    state: MutexGuard<'a, Placement>,
}

impl Shards {
    pub fn placer(&self) -> Result<Placer<'_>, Error> {
        if self.first().is_inherited() {
            return Err(Error::Forked);
        }
        Ok(Placer { shards: self, state: self.placement.lock().unwrap_or_else(PoisonError::into_inner) })
    }
}

impl<'a> Placer<'a> {
    /// The shard for a QP that the calling thread makes through a handle with these settings.
    pub fn choose(&mut self, affinity: Affinity, settings: &Settings) -> Result<&'a Arc<Shared>, Error> {
        let index = match affinity {
            Affinity::Shard(index) => index,
            _ if !self.shards.first().lock()?.may_have_shards(settings) => 0,
            _ => self.choose_for_thread(matches!(affinity, Affinity::Polled)),
        };
        let shard = self.shards.get(index).unwrap_or(self.shards.first());
        shard.driver.take_over();
        Ok(shard)
    }

    fn choose_for_thread(&mut self, may_spread: bool) -> usize {
        let (thread, most) = (this_thread(), self.state.most_shards());
        let threads = &mut self.state.threads;
        let known = threads.iter().position(|(other, _)| *other == thread).and_then(|at| threads.remove(at));
        let is_alone = threads.is_empty();
        let index = match known {
            Some((_, own)) if !(may_spread && is_alone && self.is_complete(own)) => own,
            Some((_, own)) => self.unused(most / 2).unwrap_or_else(|| (own + 1) % self.count(most / 2)),
            None => self.unused(most).unwrap_or_else(|| {
                self.state.turn += 1;
                (self.state.turn - 1) % self.count(most)
            }),
        };
        // Whoever had a shard that is now empty chooses anew, and so does not meet its next user.
        let is_empty = self.is_empty(index);
        let threads = &mut self.state.threads;
        threads.retain(|(_, shard)| !is_empty || *shard != index);
        if threads.len() == MAX_THREADS {
            threads.pop_front();
        }
        threads.push_back((thread, index));
        index
    }

    fn count(&self, most: usize) -> usize {
        self.shards.iter().count().min(most).max(1)
    }

    fn is_empty(&self, index: usize) -> bool {
        let engine = self.shards.get(index).and_then(|shard| shard.lock().ok());
        engine.is_some_and(|engine| engine.endpoint.qps().len() == 0)
    }

    /// Whether a shard has QPs, and none is likely to be waiting for the next QP as its peer.
    fn is_complete(&self, index: usize) -> bool {
        let Some(Ok(engine)) = self.shards.get(index).map(|shard| shard.lock()) else { return false };
        let qps = || engine.endpoint.qps().map(|(_, qp)| qp.state());
        let is_unconnected = |state: &QpState| matches!(state, QpState::Reset | QpState::Init);
        (1..=MAX_SEARCHED).contains(&qps().len()) && qps().filter(is_unconnected).count().is_multiple_of(2)
    }

    /// One of the first `most` shards that has no QP, which is opened if need be.
    fn unused(&mut self, most: usize) -> Option<usize> {
        let count = self.shards.iter().count();
        (0..count.min(most)).find(|index| self.is_empty(*index)).or_else(|| {
            if count >= most || self.state.is_closed || !self.has_descriptors_for(count) {
                return None;
            }
            if origin() != self.state.origin {
                return None;
            }
            let added = self.shards.add().inspect_err(|error| tracing::debug!("no further shard: {error}"));
            self.state.is_closed = added.is_err();
            added.ok().map(|_| count)
        })
    }

    fn has_descriptors_for(&self, later_shards: usize) -> bool {
        let addresses = self.shards.first().lock().map_or(0, |engine| engine.interface.addresses().len());
        let needed = later_shards as u64 * (DESCRIPTORS + DESCRIPTORS_PER_ADDRESS * addresses as u64);
        getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(limit, _)| needed <= limit / DESCRIPTOR_SHARE)
    }
}
