//! The way that requests and packets take while `--check`, `--fail` or a profile must see them.
//!
//! Each entry here tests one flag, and otherwise goes straight to the endpoint.

use veroce_proto::{
    Incoming, IncomingTrain, Instant, MAX_MESSAGE, QpId, ReceiveRequest, SendRequest, Settings, Sge, Status,
};

use super::Engine;
use crate::{Error, testing};

impl Engine {
    /// Takes up the settings of a handle that has been opened.
    pub(crate) fn intercept_for(&mut self, settings: &Settings) {
        testing::start(settings);
        if settings.check.any() && self.checker.is_none() {
            self.checker = Some(Box::default());
        }
        self.follow_rules(self.clock.now());
    }

    pub(super) fn choose_interception(&mut self) {
        let limits_messages = self.settings.profile.limits.message < MAX_MESSAGE;
        let resources = &mut self.resources;
        resources.is_intercepted = self.checker.is_some() || resources.faults.are_active() || limits_messages;
    }

    #[inline]
    pub(crate) fn post_send(&mut self, key: QpId, request: &SendRequest<'_>) -> Result<(), Error> {
        if self.resources.is_intercepted {
            return self.intercept_send(key, *request);
        }
        Ok(self.endpoint.post_send(key, request)?)
    }

    #[inline(never)]
    fn intercept_send(&mut self, key: QpId, mut request: SendRequest<'_>) -> Result<(), Error> {
        let verdicts = self.judge_send(key, &mut request)?;
        if let veroce_proto::Data::Gather(sges) = request.data {
            let len: u64 = sges.iter().map(|sge| u64::from(sge.len)).sum();
            if len > self.settings.profile.limits.message.into() {
                request.failure = Some(Status::LocalLength);
            }
        }
        self.endpoint.post_send(key, &request)?;
        self.check(|checker, engine| checker.on_post(engine, key, &request));
        if !verdicts.is_empty() {
            self.carry_out(&verdicts, key);
        }
        Ok(())
    }

    /// The request to queue on a QP, or else on a shared receive queue.
    #[inline]
    pub(crate) fn receive_request(&mut self, queue: ReceiveQueue, id: u64, sges: &[Sge]) -> ReceiveRequest {
        if self.resources.is_intercepted {
            return self.intercept_receive(queue, id, sges);
        }
        ReceiveRequest::new(id, sges)
    }

    #[inline(never)]
    fn intercept_receive(&mut self, queue: ReceiveQueue, id: u64, sges: &[Sge]) -> ReceiveRequest {
        self.check(|checker, engine| checker.on_post_receive(engine, queue, sges));
        self.judge_receive(queue, id, sges)
    }

    /// Gives a QP a packet. Returns whether it took notice.
    #[inline]
    pub(super) fn deliver(&mut self, now: Instant, key: QpId, packet: &Incoming<'_>) -> bool {
        if self.resources.is_intercepted {
            return self.intercept_packet(now, key, packet);
        }
        self.endpoint.receive(now, key, packet, &mut self.resources)
    }

    /// Offers a QP a train, unless each packet must be seen. Returns whether it was taken.
    #[inline]
    pub(super) fn deliver_train(&mut self, now: Instant, key: QpId, train: &IncomingTrain<'_>) -> bool {
        !self.resources.is_intercepted && self.endpoint.receive_train(now, key, train, &mut self.resources)
    }

    #[inline(never)]
    fn intercept_packet(&mut self, now: Instant, key: QpId, packet: &Incoming<'_>) -> bool {
        if self.resources.faults.is_cut_off {
            return false;
        }
        let refusals = self.endpoint.qp(key).counters().dropped_no_resource;
        let mut held_until = None;
        self.check(|checker, engine| {
            checker.on_packet(engine, key, packet);
            held_until = checker.hold(engine, now, key, packet);
        });
        if held_until.is_some() {
            let deadline = &mut self.resources.faults.deadline;
            *deadline = Instant::earliest([*deadline, held_until]);
            return false;
        } else if packet.header.bth.opcode.kind().is_request() {
            self.release_reads(now, Some(key));
        }
        let is_taken = self.endpoint.receive(now, key, packet, &mut self.resources);
        if self.endpoint.qp(key).counters().dropped_no_resource != refusals {
            self.check(|checker, engine| checker.on_refusal(engine, key, packet));
        }
        is_taken
    }
}

/// Where a receive request is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ReceiveQueue {
    Own(QpId),
    Shared(usize),
}
