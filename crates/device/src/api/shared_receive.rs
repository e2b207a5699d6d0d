//! Shared receive queues.

use std::collections::VecDeque;
use std::sync::Arc;

use veroce_proto::{PostError, Sge};

use super::home::Home;
use crate::engine::{DomainId, ReceiveQueue, Srq};
use crate::shared::Shared;
use crate::{CompletionQueue, Device, Error, EventKind, ProtectionDomain, XrcDomain, limits};

/// Receive requests that several QPs take from. Clones are the same queue.
#[derive(Clone, Debug)]
pub struct SharedReceiveQueue(pub(super) Arc<Queue>);

#[derive(Debug)]
pub(super) struct Queue {
    pub domain: ProtectionDomain,
    pub home: Home,
    max_sges: u32,
    /// In an XRC domain: its number, and where its requests complete.
    xrc: Option<(u32, CompletionQueue)>,
}

fn check_depth(device: &Device, depth: u32) -> Result<(), Error> {
    if depth == 0 {
        return Err(Error::invalid("a shared receive queue needs at least one entry"));
    }
    limits::enforce("shared receive queue entries", depth as usize, device.limits().srq_depth)
}

impl ProtectionDomain {
    /// Makes a shared receive queue for `depth` requests of up to `max_sges` entries each.
    pub fn shared_receive_queue(&self, depth: u32, max_sges: u32) -> Result<SharedReceiveQueue, Error> {
        self.make_srq(depth, max_sges, None)
    }

    /// The same, for a queue that the targets of an XRC domain fill, and whose requests complete on `cq`. Peers
    /// name it by its [number](SharedReceiveQueue::number), also to reach this protection domain's memory.
    pub fn xrc_receive_queue(
        &self,
        depth: u32,
        max_sges: u32,
        domain: &XrcDomain,
        cq: &CompletionQueue,
    ) -> Result<SharedReceiveQueue, Error> {
        let (domain, shards) = (domain.id_on(self.device())?, self.device().shards());
        cq.check_is_on(self.device())?;
        // All of a domain's targets must reach all its queues, so they are in the first shard.
        let key = shards.placer().and_then(|_placer| cq.key_in(shards.first()))?;
        self.make_srq(depth, max_sges, Some((domain, key, cq)))
    }

    fn make_srq(
        &self,
        depth: u32,
        max_sges: u32,
        xrc: Option<(DomainId, usize, &CompletionQueue)>,
    ) -> Result<SharedReceiveQueue, Error> {
        check_depth(self.device(), depth)?;
        limits::enforce("scatter-gather entries", max_sges as usize, self.device().limits().srq_sges)?;
        let mut engine = self.device().lock_alive()?;
        let srqs = &mut engine.resources.srqs;
        limits::make_room("shared receive queues", srqs.len(), self.device().limits().srqs)?;
        let key = srqs.insert(Srq {
            requests: VecDeque::new(),
            depth,
            limit: 0,
            reporter: self.device().reporter(),
            xrc: None,
        });
        let xrc = xrc.map(|(domain, cq_key, cq)| {
            (engine.add_to_xrc_domain(key, domain, self.id(), cq_key), cq.clone())
        });
        let home = Home::new(self.device(), key);
        Ok(SharedReceiveQueue(Arc::new(Queue { domain: self.clone(), home, max_sges, xrc })))
    }
}

impl SharedReceiveQueue {
    #[inline]
    fn with<R>(&self, work: impl FnOnce(&mut Srq) -> Result<R, Error>) -> Result<R, Error> {
        let (mut engine, key) = self.0.home.lock()?;
        work(&mut engine.resources.srqs[key])
    }

    /// Its home and its key there. If it has none, that is `wanted` if it can be. The caller is the device's placer.
    pub(super) fn settle(&self, wanted: &Arc<Shared>) -> Result<(&Arc<Shared>, usize), Error> {
        self.0.home.settle(wanted, |first, key, engine| {
            let can_move =
                !first.resources.srqs[key].requests.iter().any(|it| first.names_retired(it.sges()));
            can_move.then(|| engine.resources.srqs.insert(first.resources.srqs[key].move_out()))
        })?;
        Ok(self.0.home.get())
    }

    /// What XRC requests name it by, if it is in an XRC domain.
    pub fn number(&self) -> Option<u32> {
        self.0.xrc.as_ref().map(|(number, _)| *number)
    }

    /// Adds a request to fill this memory.
    #[inline]
    pub fn post(&self, id: u64, sges: &[Sge]) -> Result<(), Error> {
        if sges.len() > self.0.max_sges as usize {
            return Err(PostError::TooManySges(sges.len(), self.0.max_sges).into());
        }
        let (mut engine, key) = self.0.home.lock()?;
        engine.before_posting(sges);
        let request = engine.receive_request(ReceiveQueue::Shared(key), id, sges);
        let srq = &mut engine.resources.srqs[key];
        if srq.requests.len() >= srq.depth as usize {
            return Err(PostError::Full(srq.depth).into());
        }
        srq.requests.push_back(request);
        Ok(())
    }

    /// Asks for one [`EventKind::SrqLimitReached`] when fewer than `limit` requests are left. Zero asks for none.
    pub fn set_limit(&self, limit: u32) -> Result<(), Error> {
        self.with(|srq| {
            limits::enforce("requests as the limit", limit as usize, srq.depth).map(|()| srq.limit = limit)
        })
    }

    /// The limit, which is zero once it has been reached.
    pub fn limit(&self) -> Result<u32, Error> {
        self.with(|srq| Ok(srq.limit))
    }

    /// Changes how many requests it has room for.
    pub fn resize(&self, depth: u32) -> Result<(), Error> {
        check_depth(self.0.domain.device(), depth)?;
        self.with(|srq| {
            let needed = srq.requests.len().max(srq.limit as usize);
            if needed > depth as usize {
                return Err(Error::invalid(format!(
                    "the queue's requests and its limit need {needed} entries, not {depth}"
                )));
            }
            srq.depth = depth;
            Ok(())
        })
    }

    /// Chooses the tag that its events carry.
    pub fn set_tag(&self, tag: u64) -> Result<(), Error> {
        self.with(|srq| {
            srq.reporter.tag = tag;
            Ok(())
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        if let Ok((mut engine, key)) = self.home.lock() {
            self.xrc.iter().for_each(|(number, _)| engine.abandon_xrc_srq(*number));
            engine.resources.srqs.remove(key).reporter.withdraw(|kind| kind == EventKind::SrqLimitReached);
            engine.check(|checker, _| checker.on_destroy_srq(key));
            engine.reap_regions();
        }
        if let Some((first, key)) = self.home.left_behind() {
            _ = first.lock().map(|mut engine| engine.resources.srqs.remove(key));
        }
    }
}
