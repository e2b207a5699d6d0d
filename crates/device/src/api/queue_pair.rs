//! Queue pairs.

use std::sync::Arc;

use veroce_proto::congestion::CongestionStatus;
use veroce_proto::{
    Completion, Counters, Data, PostError, QpAttributes, QpId, QpSpec, QpState, SendRequest, Sge,
};
use veroce_wire::{Qpn, Service};

use crate::engine::{Attachments, DomainId, ReceiveQueue, User, is_unroutable_loopback};
use crate::net::Membership;
use crate::shards::Affinity;
use crate::shared::{Guard, Shared};
use crate::{CompletionQueue, Error, EventKind, ProtectionDomain, SharedReceiveQueue, limits};

/// A send queue and a receive queue, connected to a peer's or exchanging datagrams.
///
/// Dropping it abandons its requests without completions.
#[derive(Debug)]
pub struct QueuePair {
    shard: Arc<Shared>,
    key: QpId,
    qpn: Qpn,
    spec: QpSpec,
    domain: ProtectionDomain,
    cqs: [CompletionQueue; 2],
    _srq: Option<SharedReceiveQueue>,
    /// What stands for its send CQ, if that is at home in another shard.
    send_proxy: Option<usize>,
    /// Its key among the QP's openers, unless it is the handle that created the QP.
    opener: Option<usize>,
}

impl ProtectionDomain {
    /// Makes a QP, in the reset state.
    pub fn queue_pair(
        &self,
        spec: &QpSpec,
        send_cq: &CompletionQueue,
        receive_cq: &CompletionQueue,
    ) -> Result<QueuePair, Error> {
        self.make_qp(*spec, send_cq, receive_cq, None, None)
    }

    /// The same, for a QP that takes its receive requests from `shared`.
    pub fn queue_pair_sharing(
        &self,
        spec: &QpSpec,
        send_cq: &CompletionQueue,
        receive_cq: &CompletionQueue,
        shared: &SharedReceiveQueue,
    ) -> Result<QueuePair, Error> {
        self.device().check_owns(shared.0.domain.device(), "shared receive queue")?;
        if spec.service == Service::Xrc || shared.number().is_some() {
            return Err(Error::invalid(
                "an XRC request names its shared receive queue, so no QP is attached to one",
            ));
        }
        let mut spec = *spec;
        (spec.receive_depth, spec.receive_sges) = (0, 0);
        self.make_qp(spec, send_cq, receive_cq, Some(shared), None)
    }

    pub(super) fn make_qp(
        &self,
        mut spec: QpSpec,
        send_cq: &CompletionQueue,
        receive_cq: &CompletionQueue,
        shared: Option<&SharedReceiveQueue>,
        xrc_domain: Option<DomainId>,
    ) -> Result<QueuePair, Error> {
        let most = self.device().limits();
        limits::enforce("queue entries", spec.send_depth.max(spec.receive_depth) as usize, most.queue_depth)?;
        limits::enforce("scatter-gather entries", spec.send_sges.max(spec.receive_sges) as usize, most.sges)?;
        limits::enforce("bytes inline", spec.inline as usize, most.inline)?;
        spec.shared_receive = shared.is_some() || xrc_domain.is_some();
        let device = self.device();
        let cqs = [send_cq, receive_cq];
        cqs.iter().try_for_each(|cq| cq.check_is_on(device))?;
        device.lock_alive().map(drop)?;
        let mut placer = device.shards().placer()?;
        let affinity = if xrc_domain.is_some() { Affinity::Shard(0) } else { affinity(cqs, shared) };
        let chosen = placer.choose(affinity, device.settings())?;
        let srq = shared.map(|shared| shared.settle(chosen)).transpose()?;
        let shard = srq.map_or(chosen, |(home, _)| home);
        let attached = Attachments {
            user: User { qpn: Qpn::default(), domain: self.id() },
            receive_domain: shared.map_or(self, |shared| &shared.0.domain).id(),
            send_cq: send_cq.key_in(shard)?,
            receive_cq: receive_cq.key_in(shard)?,
            srq: srq.map(|(_, key)| key),
            xrc_domain,
            ring: None,
        };
        let (key, qpn) =
            shard.lock()?.create_qp(&spec, device.shared_settings(), attached, device.reporter())?;
        Ok(QueuePair {
            shard: Arc::clone(shard),
            key,
            qpn,
            spec,
            domain: self.clone(),
            cqs: cqs.map(Clone::clone),
            _srq: shared.cloned(),
            send_proxy: (send_cq.home() != Some(shard.index)).then_some(attached.send_cq),
            opener: None,
        })
    }

    pub(super) fn open_qp(
        &self,
        xrc_domain: DomainId,
        qpn: Qpn,
        cq: &CompletionQueue,
    ) -> Result<QueuePair, Error> {
        let mut engine = self.device().lock()?;
        let (key, opener) = engine.open_xrc_target(xrc_domain, qpn, self.device().reporter())?;
        Ok(QueuePair {
            shard: Arc::clone(self.device().shards().first()),
            key,
            qpn,
            spec: *engine.endpoint.qp(key).spec(),
            domain: self.clone(),
            cqs: [cq.clone(), cq.clone()],
            _srq: None,
            send_proxy: None,
            opener: Some(opener),
        })
    }
}

/// A QP must be where its SRQ is. Completions can be passed on, and the send CQ's are best not.
fn affinity(cqs: [&CompletionQueue; 2], srq: Option<&SharedReceiveQueue>) -> Affinity {
    let channels = || cqs.into_iter().filter_map(CompletionQueue::channel);
    let home = (srq.and_then(|srq| srq.0.home.shard()))
        .or_else(|| cqs.into_iter().find_map(CompletionQueue::home))
        .or_else(|| channels().find_map(|channel| channel.home()));
    home.map_or(
        if channels().next().is_some() { Affinity::Announced } else { Affinity::Polled },
        Affinity::Shard,
    )
}

impl QueuePair {
    /// Its number.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// What it was created with.
    pub fn spec(&self) -> &QpSpec {
        &self.spec
    }

    /// Its protection domain.
    pub fn domain(&self) -> &ProtectionDomain {
        &self.domain
    }

    #[inline]
    fn lock(&self) -> Result<Guard<'_>, Error> {
        self.shard.lock()
    }

    /// Changes its state or its attributes. An error names those that are missing or wrong, and changes nothing.
    pub fn modify(&self, changes: &QpAttributes) -> Result<(), Error> {
        let mut changes = *changes;
        if changes.route.is_some() {
            self.domain.device().lock()?.add_agreed_protocol(&mut changes);
        }
        let is_unroutable = changes.route.map(|it| is_unroutable_loopback(it.source, it.destination));
        self.lock()?.modify_qp(self.key, &changes, is_unroutable)?;
        let is_reset = changes.state == Some(QpState::Reset);
        let mut elsewhere = self.cqs.iter().filter(|cq| is_reset && cq.home() != Some(self.shard.index));
        elsewhere.try_for_each(|cq| cq.forget(self.qpn))
    }

    /// Its state, and every attribute that has been set.
    pub fn attributes(&self) -> QpAttributes {
        self.lock()
            .map_or(QpAttributes::to(QpState::Error), |engine| engine.endpoint.qp(self.key).attributes())
    }

    /// The same, with the PSNs that it has come to in place of its first ones.
    #[doc(hidden)]
    pub fn current_attributes(&self) -> QpAttributes {
        let engine = self.lock();
        engine.map_or(QpAttributes::to(QpState::Error), |it| it.endpoint.qp(self.key).current_attributes())
    }

    /// Its state.
    pub fn state(&self) -> QpState {
        self.attributes().state.unwrap_or_default()
    }

    /// Whether it is in SQD, with requests that have started still to finish.
    pub fn is_draining(&self) -> bool {
        self.lock().is_ok_and(|engine| engine.endpoint.qp(self.key).is_draining())
    }

    /// How many handles there are on it. Only an XRC target can have several.
    #[doc(hidden)]
    pub fn handles(&self) -> usize {
        self.lock().map_or(0, |engine| {
            let entry = engine.endpoint.attached(self.key);
            entry.openers.len() + usize::from(entry.has_creator)
        })
    }

    /// Its running totals.
    pub fn counters(&self) -> Counters {
        self.lock().map(|engine| *engine.endpoint.qp(self.key).counters()).unwrap_or_default()
    }

    /// Its window, its rate and its paths.
    pub fn congestion(&self) -> CongestionStatus {
        self.lock().map(|engine| engine.endpoint.congestion(engine.clock.now(), self.key)).unwrap_or_default()
    }

    /// Whether its packets go through shared memory.
    pub fn uses_shared_memory(&self) -> bool {
        self.lock().is_ok_and(|engine| engine.endpoint.attached(self.key).attached.ring.is_some())
    }

    /// Why it entered an error state, and the remedy.
    pub fn failure(&self) -> Option<String> {
        self.lock().ok()?.endpoint.attached(self.key).failure.clone()
    }

    /// Has a UD QP also receive what is sent to an IP multicast group, at [`Qpn::MULTICAST`].
    pub fn attach(&self, group: std::net::IpAddr) -> Result<(), Error> {
        let (group, mut membership) = (group.to_canonical(), None);
        loop {
            let mut engine = self.lock()?;
            if engine.attach(self.key, group, &mut membership)? {
                return Ok(());
            }
            let (link, receive_buffer) = (engine.interface.index(), engine.settings.receive_buffer);
            drop(engine);
            membership = Some(Membership::open(group, link, receive_buffer)?);
        }
    }

    /// Undoes [`attach`](Self::attach).
    pub fn detach(&self, group: std::net::IpAddr) -> Result<(), Error> {
        self.lock()?.detach(self.key, group.to_canonical())
    }

    /// Chooses the tag that its events carry.
    pub fn set_tag(&self, tag: u64) -> Result<(), Error> {
        let mut engine = self.lock()?;
        let entry = engine.endpoint.attached_mut(self.key).1;
        let reporter = self.opener.map_or(&mut entry.reporter, |opener| &mut entry.openers[opener]);
        reporter.withdraw(EventKind::is_about_qp);
        reporter.tag = tag;
        Ok(())
    }

    /// Adds a request to fill this memory with the next message.
    #[inline]
    pub fn post_receive(&self, id: u64, sges: &[Sge]) -> Result<(), Error> {
        let mut engine = self.lock()?;
        engine.before_posting(sges);
        let request = engine.receive_request(ReceiveQueue::Own(self.key), id, sges);
        engine.endpoint.post_receive(self.key, request)?;
        if engine.endpoint.qp(self.key).state() == QpState::Error {
            let now = engine.clock.now();
            engine.flush_posts(now);
        }
        Ok(())
    }

    /// Adds a send request.
    #[inline]
    pub fn post_send(&self, request: &SendRequest<'_>) -> Result<(), Error> {
        self.batch()?.post(request)
    }

    /// Adds all of these send requests, or none.
    pub fn post_send_all(&self, requests: &[SendRequest<'_>]) -> Result<(), Error> {
        let mut batch = self.batch()?;
        batch.check_room(requests.len())?;
        requests.iter().try_for_each(|request| batch.check(request))?;
        requests.iter().try_for_each(|request| batch.post(request))
    }

    /// Posts under one hold of its shard's lock: any other call on the device may block until the batch is dropped.
    #[doc(hidden)]
    #[inline]
    pub fn batch(&self) -> Result<SendBatch<'_>, Error> {
        self.domain.device().shards().note_post(&self.shard);
        let engine = match self.send_proxy {
            None => self.lock()?,
            Some(proxy) => self.cqs[0].lock_for_sends(&self.shard, proxy, self.spec.send_depth)?,
        };
        Ok(SendBatch { engine, key: self.key, has_posted: false })
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.lock() {
            engine.close_qp(self.key, self.opener);
        }
    }
}

/// Send requests that go out together when it is dropped.
#[doc(hidden)]
pub struct SendBatch<'a> {
    engine: Guard<'a>,
    key: QpId,
    has_posted: bool,
}

impl SendBatch<'_> {
    /// Checks that the send queue has room for `count` more requests.
    #[inline]
    pub fn check_room(&self, count: usize) -> Result<(), Error> {
        let (qp, entry) = (self.engine.endpoint.qp(self.key), self.engine.endpoint.attached(self.key));
        let (cq, backlog) = (&self.engine.resources.cqs.all[entry.attached.send_cq], qp.send_backlog().0);
        let room = qp.spec().send_depth as usize - backlog;
        // On a card a request keeps its place until it is polled, so a program may post until it is refused. Here
        // that matters only once the completion queue could overrun.
        let spare = (cq.depth as usize).saturating_sub(cq.entries.len() + backlog);
        let is_ours = |done: &&Completion| done.qpn == qp.qpn() && !done.completed.is_receive();
        if count > room || count > spare && count + cq.entries.iter().filter(is_ours).count() > room {
            return Err(PostError::Full(qp.spec().send_depth).into());
        }
        Ok(())
    }

    /// Checks that `post` would take this request, given room.
    pub fn check(&self, request: &SendRequest<'_>) -> Result<(), Error> {
        Ok(self.engine.endpoint.qp(self.key).check_send(request)?)
    }

    /// Adds a request.
    #[inline]
    pub fn post(&mut self, request: &SendRequest<'_>) -> Result<(), Error> {
        request.destination.iter().try_for_each(|destination| self.engine.check_route(&destination.route))?;
        self.check_room(1).map_err(|full| self.check(request).err().unwrap_or(full))?;
        let len = match request.data {
            Data::Gather(sges) => {
                self.engine.before_posting(sges);
                sges.iter().map(|sge| sge.len as usize).sum()
            }
            Data::Inline(bytes) => bytes.len(),
        };
        self.engine.post_send(self.key, request)?;
        let (qp, entry) = self.engine.endpoint.attached_mut(self.key);
        entry.posting.on_post(qp.send_backlog(), len, request.signaled || qp.spec().signal_all);
        self.has_posted = true;
        Ok(())
    }
}

impl Drop for SendBatch<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.has_posted {
            return;
        }
        let program = (!self.engine.is_awaited(), self.engine.lease.holds_reply());
        let (qp, entry) = self.engine.endpoint.attached_mut(self.key);
        if !entry.posting.waits(qp.send_backlog(), entry.attached.ring.is_some(), program) {
            let now = self.engine.clock.now();
            if self.engine.lease.is_in_round() {
                self.engine.lease.renew(now);
            }
            self.engine.flush_posts(now);
        }
    }
}
