//! The rules of `--fail` as they run: what each has counted, and what it has put out of order.
//!
//! They belong to the process, so a program that recovers by opening its device again does not start them afresh.
//! Their lock is taken last, after any engine's.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use veroce_wire::Qpn;

use super::{Action, Rule, Rules, WATCHES_CALLS, checks, verb_of};
use crate::{Interface, after_unlock, diagnostics};

/// How often a rule whose time has come looks for a QP or a connection, until there is one.
const LOOK_AGAIN: Duration = Duration::from_millis(10);

static PLAN: Mutex<Plan> = Mutex::new(Plan { rules: Vec::new(), given: None, given_to: Vec::new() });
static HAS_CALL_RULES: AtomicBool = AtomicBool::new(false);

pub(crate) struct Plan {
    rules: Vec<Running>,
    /// The rules for the whole process, as last given, and the interfaces whose devices have been given those.
    given: Option<Rules>,
    given_to: Vec<u32>,
}

struct Running {
    rule: Rule,
    seed: u64,
    /// The only QP that it is for.
    qp: Option<Qpn>,
    since: Instant,
    chance: fastrand::Rng,
    occasions: u64,
    fired: u64,
    /// The interfaces on which it has fired, or is over, each with the time.
    done: Vec<(u32, Instant)>,
}

/// What a rule has decided on, and the only QP that it is for.
pub(crate) type Verdict = (Action, Option<Qpn>);

pub(crate) fn lock() -> MutexGuard<'static, Plan> {
    PLAN.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Running {
    fn new(rule: Rule, seed: u64, qp: Option<Qpn>) -> Self {
        let (since, chance) = (Instant::now(), fastrand::Rng::with_seed(seed));
        Self { rule, seed, qp, since, chance, occasions: 0, fired: 0, done: Vec::new() }
    }

    fn covers(&self, device: &Interface) -> bool {
        self.rule.device.as_ref().is_none_or(|name| name == device.name() || name == device.netdev())
    }

    /// Counts an occasion, and says whether the rule fires on it.
    fn count(&mut self) -> bool {
        let rule = &self.rule;
        let window = rule.lasting.filter(|_| !matches!(rule.action, Action::PortDown | Action::DeviceFatal));
        if !rule.after.is_zero() || window.is_some() {
            let Some(open_for) = self.since.elapsed().checked_sub(rule.after) else { return false };
            if window.is_some_and(|window| open_for >= window) {
                return false;
            }
        }
        self.occasions += 1;
        // Drawn first, so that the other conditions do not change which occasions a seed picks.
        rule.share.is_none_or(|share| self.chance.f64() < share)
            && rule.nth.as_ref().is_none_or(|nth| nth.contains(&self.occasions))
            && rule.every.is_none_or(|every| self.occasions.is_multiple_of(every))
            && rule.times.is_none_or(|times| self.fired < times)
    }

    fn fire(&mut self, device: Option<&Interface>) -> Verdict {
        if self.fired == 0 {
            let occasion = match self.rule.action {
                _ if self.rule.is_timed() => format!("after {:.3} s", self.since.elapsed().as_secs_f64()),
                Action::Call(..) => format!("on call {}", self.occasions),
                Action::Late(_) => format!("on completion {}", self.occasions),
                Action::Reject(_) | Action::Unreachable => format!("on connection {}", self.occasions),
                _ => format!("on request {}", self.occasions),
            };
            diagnostics::note_under_lock(format!("--fail {} fires {occasion}", self.rule), super::is_quiet());
        }
        self.fired += 1;
        if let Some(device) = device {
            self.done.retain(|(index, _)| *index != device.index());
            self.done.push((device.index(), Instant::now()));
        }
        (self.rule.action, self.qp)
    }

    /// If it has this interface's port or device out, for how much longer.
    fn outage(&self, action: Action, interface: u32) -> Option<Duration> {
        let (_, since) =
            self.done.iter().find(|(index, _)| *index == interface && self.rule.action == action)?;
        self.rule.lasting.unwrap_or(Duration::MAX).checked_sub(since.elapsed())
    }
}

impl Plan {
    fn replace(&mut self, rules: &Rules, qp: Option<Qpn>) {
        self.rules.retain(|running| qp.is_some() && running.qp != qp);
        // Each rule draws from a sequence of its own.
        let mut seeds = fastrand::Rng::with_seed(rules.seed);
        self.rules.extend(rules.all.iter().map(|rule| Running::new(rule.clone(), seeds.u64(..), qp)));
        if qp.is_none() {
            (self.given, self.given_to) = (Some(rules.clone()), Vec::new());
        }
    }

    fn publish(&self) {
        let has_call_rules = self.rules.iter().any(|running| matches!(running.rule.action, Action::Call(..)));
        HAS_CALL_RULES.store(has_call_rules, Relaxed);
        WATCHES_CALLS.store(has_call_rules || checks().any(), Relaxed);
    }

    /// Takes new rules from a management program, which gives the same to each of the process's devices in turn.
    pub fn change(&mut self, rules: &Rules, qp: Option<Qpn>, device: &Interface) {
        let is_repeat = self.given.as_ref() == Some(rules)
            && !self.given_to.is_empty()
            && !self.given_to.contains(&device.index());
        if qp.is_some() || !is_repeat {
            self.replace(rules, qp);
        }
        if qp.is_none() {
            self.given_to.push(device.index());
        }
        self.publish();
    }

    /// A forked child counts for itself, from now.
    pub fn restart(&mut self) {
        self.rules.retain(|running| running.qp.is_none());
        self.rules.iter_mut().for_each(|it| *it = Running::new(it.rule.clone(), it.seed, None));
    }

    /// Drops the rules of a QP that is gone, but for any outage that they have begun.
    pub fn forget(&mut self, qpn: Qpn) {
        let is_outage = |action| matches!(action, Action::PortDown | Action::DeviceFatal);
        self.rules.retain(|running| running.qp != Some(qpn) || is_outage(running.rule.action));
    }

    /// Whether any rule is about more than calls.
    pub fn concerns_devices(&self) -> bool {
        self.rules.iter().any(|running| !matches!(running.rule.action, Action::Call(..)))
    }

    /// Counts something on a device for each rule that it `is_for`, and gives the verdicts of those that fire.
    pub fn on_occasion(
        &mut self,
        device: &Interface,
        qpn: Option<Qpn>,
        is_for: impl Fn(&Rule) -> bool,
    ) -> Vec<Verdict> {
        let applies = |it: &&mut Running| {
            is_for(&it.rule)
                && !it.rule.is_timed()
                && it.covers(device)
                && it.qp.is_none_or(|qp| Some(qp) == qpn)
        };
        self.rules
            .iter_mut()
            .filter(applies)
            .filter_map(|it| it.count().then(|| it.fire(Some(device))))
            .collect()
    }

    /// The verdicts of the rules whose time has come on a device, and how soon to ask again.
    pub fn on_timer(
        &mut self,
        device: &Interface,
        has_victim: impl Fn(Verdict) -> bool,
    ) -> (Vec<Verdict>, Option<Duration>) {
        let (mut verdicts, mut waits) = (Vec::new(), Vec::new());
        for running in self.rules.iter_mut().filter(|running| running.covers(device)) {
            let is_done = running.done.iter().any(|(index, _)| *index == device.index());
            let (rule, age) = (&running.rule, running.since.elapsed());
            let is_over =
                rule.lasting.is_some_and(|lasting| running.fired > 0 && age >= rule.after + lasting);
            if !rule.is_timed() || is_done || is_over {
            } else if age < rule.after {
                waits.push(rule.after - age);
            } else if has_victim((rule.action, running.qp)) {
                verdicts.push(running.fire(Some(device)));
            } else if running.fired == 0 {
                waits.push(LOOK_AGAIN);
            } else {
                running.done.push((device.index(), Instant::now()));
            }
            let outages =
                [Action::PortDown, Action::DeviceFatal].map(|it| running.outage(it, device.index()));
            waits.extend(outages.into_iter().flatten().filter(|_| running.rule.lasting.is_some()));
        }
        (verdicts, waits.into_iter().min())
    }

    pub fn is_out(&self, action: Action, interface: u32) -> bool {
        self.rules.iter().any(|running| running.outage(action, interface).is_some())
    }
}

pub(super) fn start(rules: &Rules) {
    let mut plan = lock();
    if plan.given.is_none() && !rules.all.is_empty() {
        plan.replace(rules, None);
    }
    plan.publish();
}

#[inline]
pub(super) fn on_call(call: &str) -> Option<i32> {
    if !HAS_CALL_RULES.load(Relaxed) {
        return None;
    }
    let (called, mut first) = (verb_of(call), None);
    for running in &mut lock().rules {
        if let Action::Call(verb, errno) = running.rule.action
            && verb == called
            && running.count()
        {
            running.fire(None);
            first.get_or_insert(errno);
        }
    }
    after_unlock::run();
    first
}

/// Whether a rule has the device on this interface dead.
pub fn is_dead(interface: u32) -> bool {
    lock().is_out(Action::DeviceFatal, interface)
}

/// Whether a rule has its port down.
pub fn is_port_down(interface: u32) -> bool {
    lock().is_out(Action::PortDown, interface)
}

/// Says which rules never fired, since a test that counted on them has shown nothing.
pub fn note_unused_rules() {
    // The exit may come from a signal handler that interrupted a call of ours.
    let Ok(plan) = PLAN.try_lock() else { return };
    let note = |running: &Running| {
        let count = format!(", in {} occasions", running.occasions);
        let count = if running.rule.is_timed() { "" } else { &count };
        format!("--fail {} never fired{count}", running.rule)
    };
    let notes: Vec<_> = plan.rules.iter().filter(|running| running.fired == 0).map(note).collect();
    drop(plan);
    notes.iter().for_each(|text| diagnostics::note(text, super::is_quiet()));
}
