//! A peer's paths: their health, their length, and which of them carries the next run of packets.
//!
//! With no fixed weights, acknowledgments set the weights. A run that comes back leaves a token, and the next
//! run reuses that token's path; with no token, it tries the next path in turn. So each link keeps its runs,
//! however unevenly ECMP has hashed the ports. Now and then a token that came back late moves to a path that
//! came back early, which evens out the queues, or to the next in turn, which finds an idle or mended link.
//!
//! A path that is longer is not late. A *survey* probes all paths at one moment, so that a queue which they share
//! cancels out; what a path then takes beyond the quickest is its *detour*, and is left out of every comparison.
//!
//! A run that suits the sum of the links is itself a long queue on a slow one, which would then never keep a token.
//! So a path whose runs are overtaken gets shorter ones. One link never overtakes itself, and keeps whole batches.

use std::collections::VecDeque;
use std::fmt;

use veroce_wire::RttEth;

use super::Rtt;
use super::detour::Findings;
use super::reps::Reps;
use crate::time::Nanos;
use crate::{Instant, PathMode, Platform, Settings};

/// The tokens that may wait unused: four windows' worth of runs.
const MAX_TOKENS: usize = 32;
/// The lateness, summed over runs as a share of their round trips, for which one token moves. A link's share of
/// lateness is the share of its runs that only queue, so half of those move in each round trip.
const LATENESS_PER_MOVE: f32 = 2.0;
/// What a run that is no earlier than usual counts for at least, so that even queues do not end the search.
const LEAST_LATENESS: f32 = 0.125;
/// A run that later ones overtake by this much, beyond its detour, was too long for its link. It is the default of
/// `model`'s `queue`, which is about the most that links with even queues differ by.
const OVERTAKEN_BY: Nanos = Nanos(1_000_000);
/// Its path's runs are then halved, down to this share. Less would cost more in system calls than it fills.
const LEAST_RUN_SHARE: f32 = 0.25;
/// They grow back by this factor with each, so that one in 350 finds the limit again.
const RUN_REGROWTH: f32 = 1.002;
/// A path that takes this many times the usual round trip is slow, and not just late.
const FAR_BEHIND: u64 = 2;
/// The slow-path windows for which a slow path is left alone.
const SLOW_WINDOWS: u64 = 4;
/// The unanswered probes after which a doubted path is called dead.
const DEAD_AFTER: u8 = 2;
/// The losses in a row that put a path in doubt. Noise of 30% does that to under one packet in a hundred.
const DOUBT_AFTER: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PathId(u8);

impl PathId {
    pub(super) fn from_index(index: usize) -> Self {
        Self(index as u8)
    }

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// Whether a path carries traffic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum PathState {
    /// It does.
    Active,
    /// Slow-Packet Signals have moved its traffic away for a while.
    Slow,
    /// It stopped answering, and carries only probes until one comes back.
    Dead,
}

impl fmt::Display for PathState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Active => "active",
            Self::Slow => "slow",
            Self::Dead => "dead",
        })
    }
}

#[derive(Debug, Default)]
pub(crate) struct Path {
    pub port: u16,
    /// Zero until measured.
    pub rtt: Nanos,
    least: Nanos,
    /// How much longer it is than the shortest path.
    pub detour: Nanos,
    pub packets_sent: u64,
    pub packets_lost: u64,
    pub marks: u64,
    pub last_probe: Option<RttEth>,
    findings: Option<Findings>,
    /// The least time that a probe has spent in the network.
    quickest_probe: Option<Nanos>,
    /// While it is doubted: when to probe it next.
    probe_at: Option<Instant>,
    unanswered: u8,
    lost_in_a_row: u8,
    slow_until: Instant,
    slow_signals: u32,
    slow_since: Instant,
    /// The share by which its runs are shorter than whole ones.
    shortening: f32,
    /// The bytes sent on it, over its weight.
    service: u64,
}

impl Path {
    fn is_usable(&self, now: Instant) -> bool {
        self.probe_at.is_none() && self.slow_until <= now
    }

    pub fn state(&self, now: Instant) -> PathState {
        match self {
            _ if self.unanswered >= DEAD_AFTER => PathState::Dead,
            _ if self.slow_until > now => PathState::Slow,
            _ => PathState::Active,
        }
    }

    fn measure(&mut self, sample: Nanos) {
        self.least = if self.rtt == Nanos(0) { sample } else { self.least.min(sample) };
        self.rtt = if self.rtt == Nanos(0) { sample } else { (self.rtt + sample) / 2 };
    }

    /// What it takes of a whole run of `bytes`.
    #[inline]
    pub fn run_bytes(&self, bytes: u64) -> u64 {
        if self.shortening == 0.0 { bytes } else { (bytes as f32 * (1.0 - self.shortening)) as u64 }
    }

    /// A run has arrived, after one that was sent `overtaken` later than it.
    #[inline]
    pub fn fit_runs(&mut self, overtaken: Nanos) {
        let factor = if overtaken > self.detour + OVERTAKEN_BY { 0.5 } else { RUN_REGROWTH };
        self.shortening = 1.0 - ((1.0 - self.shortening) * factor).clamp(LEAST_RUN_SHARE, 1.0);
    }

    /// Something sent on it arrived.
    #[inline]
    pub fn answered(&mut self) {
        (self.probe_at, self.unanswered, self.lost_in_a_row) = (None, 0, 0);
    }
}

#[derive(Debug, Default)]
struct Survey {
    /// Its probes carry this above their path's index. Zero is for routine probes.
    number: u8,
    unsent: usize,
    least: Option<Nanos>,
}

#[derive(Debug, Default)]
pub(crate) struct Paths {
    pub longest_detour: Nanos,
    all: Vec<Path>,
    tokens: VecDeque<PathId>,
    /// What takes the tokens' place in that mode.
    reps: Option<Box<Reps>>,
    turn: usize,
    /// How late runs have been since a token last moved, and the path that came back earliest since then.
    lateness: f32,
    early: Option<(Nanos, PathId)>,
    /// The least `service` among the paths last chosen from.
    service_floor: u64,
    survey: Survey,
    quickest_probe: Option<Nanos>,
    probe_turn: usize,
    next_routine_probe: Option<Instant>,
    next_doubt_probe: Option<Instant>,
}

impl Paths {
    pub fn new(ports: impl Iterator<Item = u16>) -> Self {
        Self { all: ports.map(|port| Path { port, ..Path::default() }).collect(), ..Self::default() }
    }

    #[inline]
    pub fn all(&self) -> &[Path] {
        &self.all
    }

    pub fn with_port(&self, port: u16) -> Option<PathId> {
        self.all.iter().position(|path| path.port == port).map(|index| PathId(index as u8))
    }

    /// The path for the next run, among those that `has_room` allows.
    pub fn choose(
        &mut self,
        now: Instant,
        settings: &Settings,
        has_room: impl Fn(PathId) -> bool,
    ) -> Option<PathId> {
        if self.all.len() == 1 {
            return Some(PathId(0)).filter(|id| has_room(*id));
        }
        let chosen = match settings.path_mode {
            PathMode::Shared if settings.path_weights.is_empty() => self.by_token(now),
            PathMode::Shared => self.by_weight(now),
            PathMode::Reps => {
                let reps = self.reps.get_or_insert_with(|| Box::new(Reps::new(self.all[0].port.into())));
                Some(reps.choose(self.all.len()))
            }
            _ => self.in_turn(|id, path| path.is_usable(now) && has_room(id)),
        };
        if chosen.is_some() || self.all.iter().any(|path| path.is_usable(now)) {
            return chosen;
        }
        // With no healthy path left, the verdicts are more likely wrong than the network gone.
        self.in_turn(|id, path| path.probe_at.is_none() && has_room(id))
            .or_else(|| self.in_turn(|id, _| has_room(id)))
    }

    /// A path that is not the one in favour, for a packet that must get through.
    pub fn another(&mut self, now: Instant) -> PathId {
        self.in_turn(|_, path| path.is_usable(now)).or_else(|| self.in_turn(|_, _| true)).unwrap_or_default()
    }

    fn in_turn(&mut self, suits: impl Fn(PathId, &Path) -> bool) -> Option<PathId> {
        let start = self.turn.min(self.all.len());
        let index = (start..self.all.len())
            .chain(0..start)
            .find(|index| suits(PathId(*index as u8), &self.all[*index]))?;
        self.turn = index + 1;
        Some(PathId(index as u8))
    }

    fn by_token(&mut self, now: Instant) -> Option<PathId> {
        let token = self.tokens.pop_back().filter(|id| self[*id].is_usable(now));
        token.or_else(|| self.in_turn(|_, path| path.is_usable(now)))
    }

    fn by_weight(&mut self, now: Instant) -> Option<PathId> {
        let usable = self.all.iter_mut().enumerate().filter(|(_, path)| path.is_usable(now));
        let (index, path) = usable.min_by_key(|(_, path)| path.service)?;
        // A path that comes back does not make up for the turns that it missed.
        path.service = path.service.max(self.service_floor);
        self.service_floor = path.service;
        Some(PathId(index as u8))
    }

    #[inline]
    pub fn sent(&mut self, id: PathId, packets: u32, bytes: u32, settings: &Settings) {
        const PRECISION: u64 = 1024;
        self[id].packets_sent += u64::from(packets);
        let weights = &settings.path_weights;
        if !weights.is_empty() {
            self[id].service +=
                u64::from(bytes) * PRECISION / u64::from(weights[id.index() % weights.len()].max(1));
        }
    }

    /// Takes a sample of a path's round trip, and returns its detour: no more than the sample exceeds `least` by.
    #[inline]
    pub fn measure(&mut self, id: PathId, rtt: Nanos, least: Nanos) -> Nanos {
        let path = &mut self[id];
        path.measure(rtt);
        path.detour = path.detour.min(rtt - least);
        path.detour
    }

    /// A run has ended, after `rtt` if that is known, when the shortest path takes `round_trip`.
    #[inline]
    pub fn on_return(
        &mut self,
        now: Instant,
        id: PathId,
        (rtt, round_trip): (Option<Nanos>, &Rtt),
        is_marked: bool,
        settings: &Settings,
    ) {
        if self.all.len() == 1 {
            return;
        }
        if let Some(reps) = &mut self.reps {
            return rtt.filter(|_| !is_marked).into_iter().for_each(|_| reps.on_unmarked(now, id));
        }
        let (detour, usual) = (self[id].detour, round_trip.smoothed);
        let (queued, expected) = (rtt.map(|rtt| rtt - detour), usual + detour);
        if settings.path_mode == PathMode::Connection
            && queued.is_some_and(|queued| queued > usual * FAR_BEHIND)
        {
            // No token moves in this mode, so a path that is far behind the others counts as signalled.
            self.slow_signal(now, id, usual, settings);
        }
        let mut token = id;
        match queued {
            Some(queued) if queued < usual && !is_marked => {
                if self.early.is_none_or(|(earliest, _)| queued < earliest) {
                    self.early = Some((queued, id));
                }
            }
            None if !is_marked => {}
            _ => {
                let late = |queued: Nanos| (queued - usual).0 as f32 / expected.0.max(1) as f32;
                let lateness = queued.filter(|_| !is_marked).map_or(1.0, late);
                self.lateness += lateness.clamp(LEAST_LATENESS, LATENESS_PER_MOVE);
                if self.lateness >= LATENESS_PER_MOVE {
                    self.lateness = 0.0;
                    let early = self
                        .early
                        .take()
                        .filter(|(queued, _)| usual - *queued > (usual - round_trip.least) / 2);
                    token = early.map_or_else(|| self.another(now), |(_, path)| path);
                }
            }
        }
        if self.tokens.len() == MAX_TOKENS {
            self.tokens.pop_front();
        }
        self.tokens.push_back(token);
    }

    /// A packet was lost, and nothing sent after it on its path is known to have arrived.
    pub fn on_silent_loss(&mut self, now: Instant, id: PathId) {
        self[id].lost_in_a_row = self[id].lost_in_a_row.saturating_add(1);
        if self[id].lost_in_a_row >= DOUBT_AFTER {
            self.doubt(now, id);
        }
    }

    pub fn on_timeout(&mut self, now: Instant) {
        self.reps.iter_mut().for_each(|reps| reps.on_timeout(now));
    }

    /// Takes a path out of use until something sent on it is answered.
    pub fn doubt(&mut self, now: Instant, id: PathId) {
        // Ultra Ethernet would learn of such a silence by a timeout.
        self.on_timeout(now);
        if self.all.len() > 1 && self[id].probe_at.is_none() {
            self[id].probe_at = Some(now);
            self.next_doubt_probe = Some(now);
        }
    }

    /// A packet on the path fell far behind. That is no fault of a path whose detour is most of its delay.
    pub fn slow_signal(&mut self, now: Instant, id: PathId, usual: Nanos, settings: &Settings) {
        let window = Nanos::from(settings.slow_path_window);
        let path = &mut self[id];
        if path.detour > Nanos(0) && path.detour * 2 > path.rtt - usual {
            return;
        }
        // Tokens already move what makes a path a little late. Taking all of its traffic would only flood the next.
        if has_tokens(settings) && path.rtt > Nanos(0) && path.rtt - path.detour < usual * FAR_BEHIND {
            return;
        }
        if path.slow_signals == 0 || now.since(path.slow_since) > window {
            (path.slow_signals, path.slow_since) = (0, now);
        }
        path.slow_signals += 1;
        if path.slow_signals >= settings.slow_path_signals {
            (path.slow_signals, path.slow_until) = (0, now + window * SLOW_WINDOWS);
        }
    }

    pub fn begin_survey(&mut self) {
        if self.all.len() > 1 {
            self.survey =
                Survey { number: self.survey.number % u8::MAX + 1, unsent: self.all.len(), least: None };
        }
    }

    /// The next path of a survey, and the name that its probe is to carry.
    #[inline]
    pub fn next_in_survey(&mut self) -> Option<(PathId, u32)> {
        self.survey.unsent = self.survey.unsent.checked_sub(1)?;
        let index = self.survey.unsent as u8;
        Some((PathId(index), u16::from_be_bytes([self.survey.number, index]).into()))
    }

    /// Takes the answer to a probe, and returns its path unless it names none.
    pub fn on_probe(&mut self, probe: &RttEth, shortest: Nanos, platform: &Platform) -> Option<PathId> {
        let [number, index] = u16::try_from(probe.context).ok()?.to_be_bytes();
        let path = self.all.get_mut(usize::from(index))?;
        path.answered();
        path.measure(probe.whole_rtt().into());
        path.last_probe = Some(*probe);
        let rtt = Nanos::from(probe.network_rtt());
        let lower = |least: &mut Option<Nanos>| *least.insert(least.map_or(rtt, |least| least.min(rtt)));
        let beyond_quickest = lower(&mut path.quickest_probe) - lower(&mut self.quickest_probe);
        if number != 0 && number == self.survey.number {
            let least = lower(&mut self.survey.least);
            // Less than an acknowledgment may be delayed is the hosts' jitter.
            let found =
                Some(rtt - least).filter(|found| *found > platform.ack_delay.into()).unwrap_or_default();
            let findings = path.findings.map_or(Findings::first(found), |it| it.then(found));
            let most = (path.least - shortest).min(beyond_quickest);
            path.findings = Some(findings);
            path.detour = findings.detour(path.detour, most, platform.ack_delay.into());
            if path.detour > Nanos(0) {
                path.slow_until = Instant::ZERO;
            }
            self.longest_detour = self.all.iter().map(|path| path.detour).max().unwrap_or_default();
        }
        Some(PathId(index))
    }

    /// A path that is due an RTT probe. `rto` is the first wait between probes of a doubted one.
    pub fn due_probe(
        &mut self,
        now: Instant,
        settings: &Settings,
        rto: impl Fn() -> Nanos,
    ) -> Option<PathId> {
        if self.next_doubt_probe.is_some_and(|due| due <= now) {
            let paths = &mut self.all;
            if let Some(index) = paths.iter().position(|path| path.probe_at.is_some_and(|due| due <= now)) {
                let path = &mut paths[index];
                let wait =
                    (rto() * (1 << path.unanswered.min(16))).min(settings.platform.dead_path_probe.into());
                (path.probe_at, path.unanswered) = (Some(now + wait), path.unanswered.saturating_add(1));
                return Some(PathId(index as u8));
            }
            self.next_doubt_probe = paths.iter().filter_map(|path| path.probe_at).min();
        }
        if settings.probe_interval.is_zero() || self.next_routine_probe.is_some_and(|due| now < due) {
            return None;
        }
        // A peer that has only just begun to send, or to send again, is not yet busy.
        let due = self.next_routine_probe.replace(now + settings.probe_interval);
        due.filter(|due| now - *due < settings.probe_interval)?;
        self.probe_turn = (self.probe_turn + 1) % self.all.len().max(1);
        Some(PathId(self.probe_turn as u8))
    }
}

/// Whether acknowledgments set the paths' weights.
#[inline]
pub(super) fn has_tokens(settings: &Settings) -> bool {
    settings.path_mode == PathMode::Shared && settings.path_weights.is_empty()
}

impl std::ops::Index<PathId> for Paths {
    type Output = Path;
    fn index(&self, id: PathId) -> &Path {
        &self.all[id.index()]
    }
}

impl std::ops::IndexMut<PathId> for Paths {
    fn index_mut(&mut self, id: PathId) -> &mut Path {
        &mut self.all[id.index()]
    }
}
