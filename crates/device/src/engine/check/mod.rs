//! `--check`: finds the misuse that shows in a device's queues and packets. It changes nothing but timing.

mod budget;
mod cq_size;
mod marks;
mod memory;
mod read_depth;
mod receives;
mod sends;
mod wire;

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use veroce_proto::{Failure, QpId, QpState};

use self::budget::Budget;
use self::cq_size::Load;
use self::read_depth::HeldReads;
use self::receives::Stock;
use self::sends::Sends;
use super::{Engine, ReceiveQueue};
use crate::testing::Site;

#[derive(Default)]
pub(crate) struct Checker {
    qps: FxHashMap<QpId, Watch>,
    loads: FxHashMap<usize, Load>,
    stocks: FxHashMap<ReceiveQueue, Stock>,
    /// The regions that receive requests have named. Deregistering any other needs no search of them.
    receive_keys: FxHashSet<u32>,
    /// The requests posted so far that take one of the peer's receive requests.
    messages: u64,
    budget: Budget,
    held: Option<HeldReads>,
    /// How many connections have had their Reads held.
    holds: u32,
    /// Where registered memory is copied to be looked at.
    scratch: Vec<u8>,
}

/// What is known of one QP.
struct Watch {
    made: Arc<Site>,
    /// The call that made it ready to receive, in this life.
    connected: Option<Arc<Site>>,
    /// Its CQs have been judged with it among their queues.
    is_judged: bool,
    has_been_held: bool,
    sends: Sends,
    /// A deregistration that is misuse unless the QP ends next.
    deferred: Option<Box<(String, Site)>>,
    /// The packets that it had accepted, and the requests that it had completed, before this life.
    totals_before: (u64, u64),
}

impl Watch {
    fn connection(&self) -> (&'static str, &Site) {
        self.connected.as_ref().map_or(("it was made by", &self.made), |site| ("it was connected by", site))
    }
}

impl Engine {
    /// Runs `look`, if checks are on.
    #[inline]
    pub(crate) fn check(&mut self, look: impl FnOnce(&mut Checker, &Self)) {
        if self.checker.is_some() {
            self.run_check(look);
        }
    }

    #[inline(never)]
    fn run_check(&mut self, look: impl FnOnce(&mut Checker, &Self)) {
        if let Some(mut checker) = self.checker.take() {
            look(&mut checker, self);
            self.checker = Some(checker);
        }
    }
}

impl Checker {
    pub(super) fn on_create(&mut self, engine: &Engine, key: QpId) {
        let made = Arc::new(Site::under_lock());
        let watch = Watch {
            made,
            connected: None,
            is_judged: false,
            deferred: None,
            has_been_held: false,
            sends: Sends::default(),
            totals_before: (0, 0),
        };
        self.qps.insert(key, watch);
        self.attach_to_cqs(engine, key, true);
    }

    /// The program has moved a QP that was in the state `was`.
    pub(super) fn on_modify(&mut self, engine: &Engine, key: QpId, was: QpState) {
        let (qp, Some(watch)) = (engine.endpoint.qp(key), self.qps.get_mut(&key)) else { return };
        match (was, qp.state()) {
            (QpState::Init, QpState::ReadyToReceive) => {
                watch.connected = Some(Arc::new(Site::under_lock()));
                watch.totals_before = (qp.counters().packets_received, qp.counters().requests_completed);
                self.judge_cqs(engine, key);
            }
            (_, QpState::Reset) => {
                watch.connected = None;
                self.drop_held(key);
                self.forget_sends(engine, key);
                self.stocks.remove(&ReceiveQueue::Own(key));
            }
            _ => {}
        }
    }

    /// The program is about to reset a QP, or to flush it, or is exiting.
    pub(super) fn before_end(&mut self, engine: &Engine, key: QpId) {
        self.judge_cqs(engine, key);
        self.find_unmapped(engine, key);
        if let Some(watch) = self.qps.get_mut(&key) {
            watch.deferred = None;
            watch.sends.marks.judge(engine.endpoint.qp(key));
        }
    }

    pub(super) fn on_destroy(&mut self, engine: &Engine, key: QpId) {
        self.before_end(engine, key);
        self.drop_held(key);
        self.forget_sends(engine, key);
        self.stocks.remove(&ReceiveQueue::Own(key));
        if self.qps.remove(&key).is_some() {
            self.attach_to_cqs(engine, key, false);
        }
    }

    pub(super) fn on_exit(&mut self, engine: &Engine) {
        self.qps.values_mut().for_each(memory::report_deferred);
        engine.endpoint.qps().for_each(|(key, _)| self.before_end(engine, key));
    }

    /// A QP has entered an error state, which may be how a misuse ends.
    pub(super) fn on_failure(&mut self, engine: &Engine, key: QpId, failure: Failure) {
        let (qp, Some(watch)) = (engine.endpoint.qp(key), self.qps.get_mut(&key)) else { return };
        memory::report_deferred(watch);
        memory::on_failure(qp, watch, failure);
        wire::on_failure(qp, watch, failure);
        if let Failure::RnrRetriesExceeded(_) = failure {
            receives::blame_sender(qp, watch);
        }
    }
}
