//! A QP's paths: their health, and which of them carries the next run of packets.
//!
//! With no fixed weights, acknowledgments set the weights. A run that comes back leaves a token, and the next
//! run reuses that token's path; with no token, it tries the next path in turn. So each link keeps its runs,
//! however unevenly ECMP has hashed the ports. Now and then a token that came back late moves to a path that
//! came back early, which evens out the queues, or to the next in turn, which finds an idle or mended link.

use std::collections::VecDeque;
use std::fmt;

use crate::time::Nanos;
use crate::{Instant, PathMode, Settings};

const MAX_TOKENS: usize = 32;
/// The lateness, summed over runs in units of the usual round trip, for which one token moves.
const LATENESS_PER_MOVE: f32 = 2.0;
/// What a run that is no earlier than usual counts for at least, so that even queues do not end the search.
const LEAST_LATENESS: f32 = 0.125;
/// The slow-path windows for which a slow path is left alone.
const SLOW_WINDOWS: u64 = 4;
/// The unanswered probes after which a doubted path is called dead.
const DEAD_AFTER: u8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct PathId(u8);

impl PathId {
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
    pub in_flight: u64,
    /// The send order of the latest packet known to have arrived.
    pub delivered_order: u64,
    pub packets_sent: u64,
    pub packets_lost: u64,
    pub marks: u64,
    pub last_probe: Option<(Nanos, Nanos)>,
    /// While it is doubted: when to probe it next.
    probe_at: Option<Instant>,
    unanswered: u8,
    slow_until: Instant,
    slow_signals: u32,
    slow_since: Instant,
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

    pub fn measure(&mut self, sample: Nanos) {
        self.rtt = if self.rtt == Nanos(0) { sample } else { (self.rtt + sample) / 2 };
    }

    /// Something sent on it arrived.
    pub fn answered(&mut self) {
        (self.probe_at, self.unanswered) = (None, 0);
    }
}

#[derive(Debug, Default)]
pub(crate) struct Paths {
    /// It never shrinks, since packets in flight name their paths.
    all: Vec<Path>,
    in_use: usize,
    tokens: VecDeque<PathId>,
    turn: usize,
    /// How late runs have been since a token last moved, and the latest path to come back early since then.
    lateness: f32,
    early: Option<PathId>,
    /// The least `service` among the paths last chosen from.
    service_floor: u64,
    probe_turn: usize,
    next_routine_probe: Option<Instant>,
    next_doubt_probe: Option<Instant>,
}

impl Paths {
    pub fn resize(&mut self, count: usize, port_of: impl Fn(usize) -> u16) {
        let known = self.all.len();
        self.all.extend((known..count).map(|index| Path { port: port_of(index), ..Path::default() }));
        self.in_use = count;
        self.tokens.clear();
        self.early = None;
    }

    pub fn all(&self) -> &[Path] {
        &self.all
    }

    pub fn in_use(&self) -> &[Path] {
        &self.all[..self.in_use]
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
        if self.in_use == 1 {
            return Some(PathId(0)).filter(|id| has_room(*id));
        }
        let chosen = match settings.path_mode {
            PathMode::Shared if settings.path_weights.is_empty() => self.by_token(now),
            PathMode::Shared => self.by_weight(now),
            _ => self.in_turn(|id, path| path.is_usable(now) && has_room(id)),
        };
        if chosen.is_some() || self.in_use().iter().any(|path| path.is_usable(now)) {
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
        let start = self.turn.min(self.in_use);
        let index = (start..self.in_use)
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
        let usable = self.all[..self.in_use].iter_mut().enumerate().filter(|(_, path)| path.is_usable(now));
        let (index, path) = usable.min_by_key(|(_, path)| path.service)?;
        // A path that comes back does not make up for the turns that it missed.
        path.service = path.service.max(self.service_floor);
        self.service_floor = path.service;
        Some(PathId(index as u8))
    }

    pub fn sent(&mut self, id: PathId, bytes: u32, settings: &Settings) {
        const PRECISION: u64 = 1024;
        let weights = &settings.path_weights;
        if !weights.is_empty() {
            self[id].service +=
                u64::from(bytes) * PRECISION / u64::from(weights[id.index() % weights.len()].max(1));
        }
    }

    /// A run came back after `rtt`, when the QP's runs take `usual`.
    pub fn on_return(&mut self, now: Instant, id: PathId, (rtt, usual): (Nanos, Nanos), is_marked: bool) {
        if id.index() >= self.in_use || self.in_use == 1 {
            return;
        }
        let mut token = id;
        if is_marked || rtt >= usual {
            let lateness = if is_marked { 1.0 } else { rtt.0 as f32 / usual.0.max(1) as f32 - 1.0 };
            self.lateness += lateness.clamp(LEAST_LATENESS, LATENESS_PER_MOVE);
            if self.lateness >= LATENESS_PER_MOVE {
                self.lateness = 0.0;
                token = self.early.take().unwrap_or_else(|| self.another(now));
            }
        } else if rtt < usual / 2 {
            self.early = Some(id);
        }
        if self.tokens.len() == MAX_TOKENS {
            self.tokens.pop_front();
        }
        self.tokens.push_back(token);
    }

    /// Takes a path out of use until something sent on it is answered.
    pub fn doubt(&mut self, now: Instant, id: PathId) {
        if self.in_use > 1 && self[id].probe_at.is_none() {
            self[id].probe_at = Some(now);
            self.next_doubt_probe = Some(now);
        }
    }

    pub fn slow_signal(&mut self, now: Instant, id: PathId, settings: &Settings) {
        let window = Nanos::from(settings.slow_path_window);
        let path = &mut self[id];
        if path.slow_signals == 0 || now.since(path.slow_since) > window {
            (path.slow_signals, path.slow_since) = (0, now);
        }
        path.slow_signals += 1;
        if path.slow_signals >= settings.slow_path_signals {
            (path.slow_signals, path.slow_until) = (0, now + window * SLOW_WINDOWS);
        }
    }

    /// A path that is due an RTT probe. `rto` is the first wait between probes of a doubted one.
    pub fn due_probe(
        &mut self,
        now: Instant,
        settings: &Settings,
        rto: impl Fn() -> Nanos,
    ) -> Option<PathId> {
        if self.next_doubt_probe.is_some_and(|due| due <= now) {
            let paths = &mut self.all[..self.in_use];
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
        // A QP that has only just begun to send, or to send again, is not yet busy.
        let due = self.next_routine_probe.replace(now + settings.probe_interval);
        due.filter(|due| now - *due < settings.probe_interval)?;
        self.probe_turn = (self.probe_turn + 1) % self.in_use.max(1);
        Some(PathId(self.probe_turn as u8))
    }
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
