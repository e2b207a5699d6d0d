//! Carries out the rules of `--fail` on one device, with the events and flushes that a card would give.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Weak;

use veroce_proto::{
    Completed, Completion, Instant, PostError, Qp, QpAttributes, QpId, QpState, ReceiveRequest, SendRequest,
    Settings, Sge, Status,
};
use veroce_wire::Qpn;

use super::host::Resources;
use super::{Engine, ReceiveQueue, Reporter};
use crate::shards::Letter;
use crate::testing::plan::{self, Verdict};
use crate::testing::{Action, RequestKind, Rule};
use crate::{Error, EventKind, Interface};

#[derive(Default)]
pub(crate) struct Faults {
    /// The device, while there are rules that concern it.
    ruled: Option<Interface>,
    /// No packet comes or goes, since the port is down or the device dead.
    pub is_cut_off: bool,
    is_port_down: bool,
    is_dead: bool,
    /// When the rules next need a look, or something that was held back is due.
    pub deadline: Option<Instant>,
    /// For each CQ, a late completion and those behind it, each with its time and its QP.
    late: BTreeMap<usize, VecDeque<(Instant, QpId, Completion)>>,
    /// What has fired in later shards, for the first to carry out.
    deferred: Vec<Verdict>,
}

/// A QP that is connected or ready for datagrams, and its peer.
type Working = (Qpn, (IpAddr, Option<Qpn>));

impl Faults {
    pub fn defer(&mut self, verdict: Verdict) {
        self.deferred.push(verdict);
        self.deadline = Some(Instant::ZERO);
    }

    pub fn are_active(&self) -> bool {
        self.ruled.is_some() || !self.late.is_empty()
    }

    pub fn for_connections(&self) -> Option<ConnectionRules> {
        self.ruled.clone().map(ConnectionRules)
    }

    fn on_occasion(&self, qpn: Option<Qpn>, is_for: impl Fn(&Rule) -> bool) -> Vec<Verdict> {
        self.ruled.as_ref().map_or_else(Vec::new, |device| plan::lock().on_occasion(device, qpn, is_for))
    }
}

/// What judges the requests to connect of a device that has rules.
pub(crate) struct ConnectionRules(Interface);

impl ConnectionRules {
    /// Counts a request, of ours or of a peer's, and says how it is to end if it is to fail.
    pub fn judge(&self, is_ours: bool) -> Option<Action> {
        let is_for = |rule: &Rule| {
            matches!(rule.action, Action::Reject(_)) || is_ours && rule.action == Action::Unreachable
        };
        plan::lock().on_occasion(&self.0, None, is_for).first().map(|(action, _)| *action)
    }
}

impl Resources {
    /// Keeps a completion back if it is to be late, or is behind one that is. Says whether it did.
    #[inline(never)]
    pub(super) fn holds_back(&mut self, (now, qp): (Instant, QpId), cq: usize, done: Completion) -> bool {
        let (faults, kind) = (&mut self.faults, kind_of(done.completed));
        let is_for = |rule: &Rule| matches!(rule.action, Action::Late(_)) && is_of_kind(rule, kind);
        let delays =
            faults.on_occasion(Some(done.qpn), is_for).into_iter().filter_map(|verdict| match verdict {
                (Action::Late(delay), _) => Some(delay),
                _ => None,
            });
        let due = delays.max().map(|delay| now + delay);
        if due.is_none() && !faults.late.contains_key(&cq) {
            return false;
        }
        faults.late.entry(cq).or_default().push_back((due.unwrap_or(now), qp, done));
        faults.deadline = Instant::earliest([faults.deadline, due]);
        true
    }
}

impl Engine {
    /// Refuses what a dead device cannot do.
    pub(crate) fn require_life(&self) -> Result<(), Error> {
        let dead = || {
            Error::System("use a device that --fail has killed", std::io::Error::from_raw_os_error(libc::EIO))
        };
        if self.resources.faults.is_dead { Err(dead()) } else { Ok(()) }
    }

    /// Takes the rules that a management program gives, for one QP or for the process.
    pub(super) fn change_rules(&mut self, settings: &Settings, qpn: Option<Qpn>) -> Result<(), Error> {
        let rules = &settings.fail;
        crate::testing::check_devices(settings)?;
        let has_no_qp =
            |rule: &&Rule| matches!(rule.action, Action::Call(..) | Action::Reject(_) | Action::Unreachable);
        if let Some(rule) = rules.all.iter().find(has_no_qp).filter(|_| qpn.is_some()) {
            return Err(Error::invalid(format!(
                "`{rule}` is not about one QP; name the process with --pid instead"
            )));
        }
        if qpn.is_some() || self.kin.index == 0 {
            plan::lock().change(rules, qpn, &self.interface);
        }
        self.follow_rules(self.clock.now());
        Ok(())
    }

    /// Does what is due: fires the timed rules, follows outages, and lets late completions go.
    #[cold]
    pub(super) fn follow_rules(&mut self, now: Instant) {
        // Only the first shard fires timed rules. It waits for no other shard while it has the plan locked.
        let (is_first, later) = (self.kin.index == 0, self.working_in_later_shards());
        let mut plan = plan::lock();
        let has_victim = |(action, qpn)| match action {
            Action::QpError => self.working_qps(&later, qpn).next().is_some(),
            Action::Disconnect => !self.connections(&later, qpn).is_empty(),
            _ => true,
        };
        let (mut verdicts, wait) =
            if is_first { plan.on_timer(&self.interface, has_victim) } else { Default::default() };
        verdicts.append(&mut self.resources.faults.deferred);
        let [is_port_down, is_dead] =
            [Action::PortDown, Action::DeviceFatal].map(|action| plan.is_out(action, self.interface.index()));
        self.resources.faults.ruled = plan.concerns_devices().then(|| self.interface.clone());
        drop(plan);
        self.resources.faults.deadline = wait.map(|wait| now + wait);
        self.choose_interception();
        let held_until = self.release_reads(now, None);
        self.resources.faults.deadline = Instant::earliest([self.resources.faults.deadline, held_until]);
        self.follow_outages(is_port_down, is_dead);
        verdicts.into_iter().for_each(|verdict| self.strike(verdict));
        self.release_late(now);
        self.settle();
        if !self.kin.is_ending {
            self.in_later_shards(|engine| engine.follow_rules(now));
        }
    }

    fn follow_outages(&mut self, is_port_down: bool, is_dead: bool) {
        let faults = &mut self.resources.faults;
        faults.is_cut_off = is_port_down || is_dead;
        let port = if is_port_down { EventKind::PortDown } else { EventKind::PortUp };
        let has_port_changed = std::mem::replace(&mut faults.is_port_down, is_port_down) != is_port_down;
        let has_life_changed = std::mem::replace(&mut faults.is_dead, is_dead) != is_dead;
        let has_died = has_life_changed && is_dead;
        for events in self.handles.iter().filter_map(Weak::upgrade) {
            let reporter = Reporter { events, tag: 0 };
            let kinds =
                [(has_port_changed && self.interface.is_up(), port), (has_died, EventKind::DeviceRemoved)];
            kinds.into_iter().filter(|(is_due, _)| *is_due).for_each(|(_, kind)| reporter.report(kind));
        }
        if has_died {
            let in_use = self.endpoint.qps().filter(|(_, qp)| qp.state() != QpState::Reset);
            in_use.map(|(key, _)| key).collect::<Vec<_>>().into_iter().for_each(|key| self.flush_qp(key));
        }
        if has_life_changed {
            crate::process::announce_interface_change();
        }
    }

    /// Outages are not struck but followed, since they also end.
    fn strike(&mut self, (action, qpn): Verdict) {
        let later = self.working_in_later_shards();
        match action {
            Action::QpError => {
                let victims: Vec<_> = self.working_qps(&later, qpn).map(|(qpn, _)| qpn).collect();
                self.flush_qps(&victims, Some(EventKind::QpFatal));
            }
            Action::Disconnect => {
                for (id, qpn) in self.connections(&later, qpn) {
                    self.flush_qps(qpn.as_slice(), None);
                    self.manage(|agent, now, _| agent.drop_connection(now, id));
                }
            }
            _ => {}
        }
    }

    fn flush_qps(&mut self, qpns: &[Qpn], event: Option<EventKind>) {
        self.in_all_shards(|engine| {
            for qpn in qpns {
                let Some(key) = engine.numbers.find(*qpn) else { continue };
                event.into_iter().for_each(|kind| engine.endpoint.attached(key).report(kind));
                engine.flush_qp(key);
            }
        });
    }

    fn flush_qp(&mut self, key: QpId) {
        // Every state may move there.
        _ = self.endpoint.modify(
            self.clock.now(),
            key,
            &QpAttributes::to(QpState::Error),
            &mut self.resources,
        );
        self.endpoint.attached_mut(key).1.failure.get_or_insert_with(|| "--fail asked for it".to_owned());
    }

    fn working_in_later_shards(&self) -> Vec<Working> {
        let mut all = Vec::new();
        if !self.kin.later.is_empty() && !self.kin.is_ending && plan::lock().concerns_devices() {
            self.in_later_shards(|engine| all.extend(engine.working_qps(&[], None)));
        }
        all
    }

    /// Of this shard's working QPs and `later`: all, or the one with this number.
    fn working_qps(&self, later: &[Working], only: Option<Qpn>) -> impl Iterator<Item = Working> {
        let works = |qp: &&Qp| !matches!(qp.state(), QpState::Reset | QpState::Init | QpState::Error);
        let own = self.endpoint.qps().map(|(_, qp)| qp).filter(works);
        let own = own.map(|qp| (qp.qpn(), (qp.envelope().destination, qp.attributes().peer)));
        own.chain(later.iter().copied()).filter(move |(qpn, _)| only.is_none_or(|only| only == *qpn))
    }

    /// The established connections, each with its QP: all, or that of the QP with this number.
    fn connections(
        &self,
        later: &[Working],
        only: Option<Qpn>,
    ) -> Vec<(veroce_wire::cm::CommId, Option<Qpn>)> {
        let by_peer: BTreeMap<_, _> = self.working_qps(later, only).map(|(qpn, peer)| (peer, qpn)).collect();
        let qp_of =
            |terms: &veroce_proto::cm::Terms| by_peer.get(&(terms.route.remote.ip(), Some(terms.remote_qpn)));
        let all = self.agent.cm.established().map(|(id, terms)| (id, qp_of(&terms).copied()));
        all.filter(|(_, qpn)| only.is_none() || qpn.is_some()).collect()
    }

    /// Counts a send request that is about to be posted, and marks it if it is to fail. Gives what else is to happen.
    pub(super) fn judge_send(
        &mut self,
        key: QpId,
        request: &mut SendRequest<'_>,
    ) -> Result<Vec<Verdict>, Error> {
        let (faults, qp) = (&self.resources.faults, self.endpoint.qp(key));
        if !faults.are_active() {
            return Ok(Vec::new());
        }
        qp.check_send(request)?;
        // A request keeps its place in its queue for as long as its completion is late.
        let late = faults.late.get(&self.endpoint.attached(key).attached.send_cq);
        let (backlog, depth) = (qp.send_backlog().0, qp.spec().send_depth as usize);
        let is_ours =
            |(_, owner, done): &&(_, QpId, Completion)| *owner == key && !done.completed.is_receive();
        if late.is_some_and(|late| {
            backlog + late.len() >= depth && backlog + late.iter().filter(is_ours).count() >= depth
        }) {
            return Err(PostError::Full(qp.spec().send_depth).into());
        }
        let (kind, is_reliable) = (kind_of(request.operation.completed()), qp.spec().service.is_reliable());
        let is_for = |rule: &Rule| {
            let can_happen = match rule.action {
                Action::Complete(status) => is_reliable || !needs_a_peer(status),
                action => action.is_event(),
            };
            can_happen && is_of_kind(rule, kind) && qp.state() == QpState::ReadyToSend
        };
        let mut verdicts = faults.on_occasion(Some(qp.qpn()), is_for);
        verdicts.retain(|(action, _)| match action {
            Action::Complete(status) => {
                request.failure.get_or_insert(*status);
                false
            }
            _ => true,
        });
        if !verdicts.is_empty() {
            self.flush_posts(self.clock.now());
        }
        Ok(verdicts)
    }

    /// Acts on the verdicts of a request, before it can be sent.
    pub(super) fn carry_out(&mut self, verdicts: &[Verdict], key: QpId) {
        let qpn = self.endpoint.qp(key).qpn();
        for &(action, _) in verdicts {
            self.strike((action, Some(qpn)));
            // The first shard has the connections and the port.
            let first = self.kin.first.upgrade().filter(|_| action != Action::QpError);
            first.inspect(|first| first.send(Letter::Verdict((action, Some(qpn)))));
        }
        self.follow_rules(self.clock.now());
    }

    /// A receive request that is to fail is given a buffer that no message can use, so its sender is refused too.
    pub(super) fn judge_receive(&self, queue: ReceiveQueue, id: u64, sges: &[Sge]) -> ReceiveRequest {
        let qpn = if let ReceiveQueue::Own(key) = queue { Some(self.endpoint.qp(key).qpn()) } else { None };
        let is_for = |rule: &Rule| {
            matches!(rule.action, Action::Complete(_)) && rule.kind == Some(RequestKind::Receive)
        };
        match self.resources.faults.on_occasion(qpn, is_for).first() {
            None => ReceiveRequest::new(id, sges),
            Some((Action::Complete(Status::LocalLength), _)) => ReceiveRequest::new(id, &[]),
            // No region has key 0.
            Some(_) => {
                ReceiveRequest::new(id, &sges.iter().map(|sge| Sge { lkey: 0, ..*sge }).collect::<Vec<_>>())
            }
        }
    }

    fn release_late(&mut self, now: Instant) {
        let Resources { faults, cqs, overruns, .. } = &mut self.resources;
        faults.late.retain(|&cq, late| {
            while let Some(&(_, qp, mut done)) = late.front().filter(|(due, ..)| *due <= now) {
                late.pop_front();
                done.time = now;
                if !cqs.push(cq, done) && overruns.last() != Some(&qp) {
                    overruns.push(qp);
                }
            }
            faults.deadline = Instant::earliest([faults.deadline, late.front().map(|(due, ..)| *due)]);
            !late.is_empty()
        });
    }

    /// A QP is about to be destroyed, and its number may go to another.
    pub(super) fn forget_rules(&mut self, key: QpId) {
        self.forget_late(key);
        if self.resources.faults.ruled.is_some() {
            plan::lock().forget(self.endpoint.qp(key).qpn());
        }
    }

    /// A QP is reset or destroyed, which takes its completions out of its CQs.
    pub(super) fn forget_late(&mut self, key: QpId) {
        let faults = &mut self.resources.faults;
        if !faults.late.is_empty() {
            faults.late.values_mut().for_each(|late| late.retain(|(_, qp, _)| *qp != key));
            faults.late.retain(|_, late| !late.is_empty());
            faults.deadline = Some(Instant::ZERO);
        }
    }
}

/// Whether only a QP that is answered can have this status.
fn needs_a_peer(status: Status) -> bool {
    use Status::*;
    !matches!(
        status,
        LocalLength | LocalOperation | LocalProtection | LocalAccess | Flushed | WindowBind | Fatal | General
    )
}

fn is_of_kind(rule: &Rule, kind: Option<RequestKind>) -> bool {
    rule.kind.is_none() || rule.kind == kind
}

fn kind_of(completed: Completed) -> Option<RequestKind> {
    match completed {
        Completed::Send => Some(RequestKind::Send),
        Completed::Write => Some(RequestKind::Write),
        Completed::Read => Some(RequestKind::Read),
        Completed::CompareSwap | Completed::FetchAdd => Some(RequestKind::Atomic),
        _ => completed.is_receive().then_some(RequestKind::Receive),
    }
}
