//! The sending side of congestion control: it hands signals to the algorithm's contexts, and grants runs.
//!
//! A *run* is packets that go out in a row on one path. Its last one asks for an acknowledgment, which
//! gives that path a round-trip sample.

use veroce_wire::{Header, RttEth};

use super::paths::{PathId, Paths};
use super::rtt::Rtt;
use super::{Ack, Algorithm, Environment, Limit, Loss, LossCause};
use crate::qp::Link;
use crate::time::Nanos;
use crate::{Flight, Instant, PathMode, Turn};

/// What a packet costs beyond its payload, so that small packets are not free.
const PACKET_OVERHEAD: u32 = 64;
/// The flight to a receiver holds this many runs, so that several links are busy and acknowledgments keep coming.
const RUNS_PER_FLIGHT: u64 = 8;

/// What a packet counts for in a window.
#[inline]
pub(crate) const fn cost(payload: u32) -> u32 {
    payload + PACKET_OVERHEAD
}

#[derive(Debug)]
pub(super) struct Context {
    algorithm: Box<dyn Algorithm>,
    pub limit: Limit,
    pub in_flight: u64,
    next_send: Instant,
    /// What the acknowledgment being read has shown so far.
    acked: u32,
    sample: Option<Nanos>,
}

impl Context {
    fn signal(&mut self, tell: impl FnOnce(&mut dyn Algorithm)) {
        tell(self.algorithm.as_mut());
        self.limit = self.algorithm.limit();
    }

    /// The bytes of this context's next run.
    fn run_bytes(&self, link: &Link) -> u64 {
        let platform = &link.settings.platform;
        let packet = u64::from(cost(link.mtu.bytes()));
        let paced = self.limit.rate.map_or(u64::MAX, |rate| rate.bytes_in(platform.ack_delay));
        let window = self.limit.window;
        let runs = match link.crowd.in_flight {
            0 => RUNS_PER_FLIGHT,
            others => RUNS_PER_FLIGHT.div_ceil(1 + others / window.max(1)),
        };
        let packets = ((window / runs).min(paced) / packet).clamp(1, platform.ack_every.into());
        // Whole bursts make whole batches.
        let burst = u64::from(link.burst_packets);
        packet * if packets > burst { packets - packets % burst } else { packets }
    }

    fn has_room(&self, link: &Link) -> bool {
        self.in_flight == 0 || self.in_flight + self.run_bytes(link) <= self.limit.window
    }
}

#[derive(Clone, Copy, Debug)]
struct Run {
    path: PathId,
    bytes: u64,
    packets: u32,
}

/// What a burst is to carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Load {
    /// Packets that have not been sent before. They wait for the QP's turn.
    New,
    /// Packets that take the place of lost ones.
    Resent,
    /// Packets that nothing acknowledges, and so no window holds.
    Unacknowledged,
}

/// Permission to send a burst on one path.
#[derive(Debug)]
pub(crate) struct Burst {
    pub port: u16,
    run: Run,
    room: u32,
    bytes: u32,
    packets: u32,
    /// Its run is to go on with a later burst, though it has run out of packets.
    pub lingers: bool,
}

impl Burst {
    pub fn path(&self) -> PathId {
        self.run.path
    }

    pub fn has_room(&self) -> bool {
        self.room > 0 && self.run.packets > 0
    }

    /// Counts a packet, and says whether it ends the run, and so should ask for an acknowledgment.
    #[inline]
    pub fn add(&mut self, cost: u32, more_follow: bool) -> bool {
        self.run.bytes = self.run.bytes.saturating_sub(cost.into());
        self.run.packets = if more_follow && self.run.bytes > 0 { self.run.packets - 1 } else { 0 };
        self.room -= 1;
        self.bytes += cost;
        self.packets += 1;
        self.run.packets == 0
    }
}

/// It holds no paths or contexts until the QP first sends.
#[derive(Debug, Default)]
pub(crate) struct Congestion {
    pub paths: Paths,
    pub rtt: Rtt,
    pub(super) contexts: Vec<Context>,
    run: Option<Run>,
    delivered: u64,
    paced_until: Option<Instant>,
    /// The path that the acknowledgment being read names with BECN.
    marked: Option<PathId>,
    /// When it first retried, if no acknowledgment has come since.
    unanswered_since: Option<Instant>,
    /// When it sent the latest run that has come back.
    answered: Instant,
    /// The last burst that it asked for was refused for want of a turn.
    is_waiting: bool,
    /// The platform does not know how long its paths are.
    is_uncharted: bool,
}

impl Congestion {
    /// Follows a change of settings. What is in flight stays counted.
    pub fn reconfigure(&mut self, link: &Link) {
        if !self.contexts.is_empty() {
            self.build(link);
        }
    }

    fn build(&mut self, link: &Link) {
        let settings = &link.settings;
        self.is_uncharted = settings.platform.base_rtt.is_none();
        let paths = link.path_count();
        self.paths.resize(paths, |index| link.port(index));
        let contexts = if settings.path_mode == PathMode::PerPath { paths } else { 1 };
        let environment =
            Environment { platform: settings.platform, mtu: link.mtu, contexts: contexts as u32 };
        let context = |_| {
            let algorithm = link.cc().build(&environment);
            Context {
                limit: algorithm.limit(),
                algorithm,
                in_flight: 0,
                next_send: Instant::ZERO,
                acked: 0,
                sample: None,
            }
        };
        self.contexts = (0..contexts).map(context).collect();
        for (index, path) in self.paths.all().iter().enumerate() {
            self.contexts[index % contexts].in_flight += path.in_flight;
        }
        (self.run, self.paced_until) = (None, None);
    }

    #[inline]
    fn context(&mut self, path: PathId) -> &mut Context {
        let count = self.contexts.len();
        &mut self.contexts[if count == 1 { 0 } else { path.index() % count }]
    }

    /// When pacing will allow the burst that was last refused.
    pub fn deadline(&self) -> Option<Instant> {
        self.paced_until
    }

    pub fn on_timer(&mut self, now: Instant) {
        self.paced_until = self.paced_until.filter(|due| *due > now);
    }

    #[inline]
    pub fn flight(&self, link: &Link) -> Flight {
        Flight {
            bytes: self.in_flight(),
            delivered: self.delivered,
            answered: self.answered,
            unanswered_since: self.unanswered_since,
            wants_turn: self.is_waiting && link.crowd.turn != Turn::Full,
        }
    }

    #[inline]
    pub fn in_flight(&self) -> u64 {
        self.contexts.iter().map(|context| context.in_flight).sum()
    }

    pub fn is_mid_run(&self) -> bool {
        self.run.is_some()
    }

    /// Grants a burst, if the window and the pace allow one.
    pub fn open(&mut self, now: Instant, link: &Link, load: Load) -> Option<Burst> {
        if self.contexts.is_empty() {
            self.build(link);
        }
        let turn = if load == Load::New && self.run.is_none() { link.crowd.turn } else { Turn::Full };
        self.is_waiting = turn == Turn::Wait || turn == Turn::Scout && self.in_flight() > 0;
        if self.is_waiting {
            self.paced_until = None;
            return None;
        }
        let packets = if turn == Turn::Scout { 1 } else { link.settings.platform.ack_every };
        let contexts = &self.contexts;
        let has_room = |context: &Context| load == Load::Unacknowledged || context.has_room(link);
        let run = match self.run {
            Some(run) => Some(run).filter(|run| contexts[run.path.index() % contexts.len()].next_send <= now),
            None => {
                let is_open = |context: &Context| context.next_send <= now && has_room(context);
                let path = match &contexts[..] {
                    [only] => {
                        is_open(only).then(|| self.paths.choose(now, &link.settings, |_| true)).flatten()
                    }
                    each => self.paths.choose(now, &link.settings, |path| is_open(&each[path.index()])),
                };
                path.map(|path| Run {
                    path,
                    bytes: contexts[path.index() % contexts.len()].run_bytes(link),
                    packets,
                })
            }
        };
        let Some(run) = run else {
            let waits = contexts
                .iter()
                .filter(|context| context.next_send > now && (self.run.is_some() || has_room(context)));
            self.paced_until = waits.map(|context| context.next_send).min();
            return None;
        };
        self.paced_until = None;
        Some(Burst {
            port: self.paths[run.path].port,
            run,
            room: link.burst_packets,
            bytes: 0,
            packets: 0,
            lingers: false,
        })
    }

    /// Grants one packet whatever the window says, on a path that is not the one in favour.
    pub fn open_for_probe(&mut self, now: Instant) -> Burst {
        self.unanswered_since.get_or_insert(now);
        let path = self.paths.another(now);
        Burst {
            port: self.paths[path].port,
            run: Run { path, bytes: 0, packets: 1 },
            room: 1,
            bytes: 0,
            packets: 0,
            lingers: false,
        }
    }

    /// Accounts for a burst, and says whether it had any packets.
    pub fn close(&mut self, now: Instant, link: &Link, burst: Burst) -> bool {
        // A burst with room to spare has run out of packets, which ends its run.
        self.run = Some(burst.run).filter(|run| run.packets > 0 && (burst.room == 0 || burst.lingers));
        if burst.packets == 0 {
            return false;
        }
        let path = burst.path();
        self.paths[path].packets_sent += u64::from(burst.packets);
        self.paths.sent(path, burst.bytes, &link.settings);
        let context = self.context(path);
        context.signal(|algorithm| algorithm.on_sent(now, burst.bytes));
        // A probe that went ahead of the pace runs up no debt, or probes alone could use all of a slow one.
        if let Some(rate) = context.limit.rate.filter(|_| context.next_send <= now) {
            let slack = Nanos::from(link.settings.platform.pacing_slack);
            let start = context.next_send.max(Instant::from_nanos(now.as_nanos().saturating_sub(slack.0)));
            context.next_send = start + Nanos(u64::from(burst.bytes) * 8_000_000_000 / rate.bps().max(8_000));
        }
        true
    }

    /// Counts bytes as in flight until they are `delivered`, `lost` or `forgotten`.
    #[inline]
    pub fn launched(&mut self, path: PathId, bytes: u32) {
        self.paths[path].in_flight += u64::from(bytes);
        self.context(path).in_flight += u64::from(bytes);
    }

    /// Stops counting bytes as in flight, and draws no conclusion.
    #[inline]
    pub fn forgotten(&mut self, path: PathId, bytes: u32) {
        self.paths[path].in_flight -= u64::from(bytes);
        self.context(path).in_flight -= u64::from(bytes);
    }

    pub fn lost(&mut self, now: Instant, path: PathId, loss: &Loss) {
        self.paths[path].packets_lost += 1;
        if loss.cause == LossCause::Timeout {
            self.unanswered_since.get_or_insert(now);
            // The timeout was a guess, and the path may only be long.
            if self.is_uncharted && !self.rtt.is_known() {
                return;
            }
        }
        self.context(path).signal(|algorithm| algorithm.on_loss(now, loss));
    }

    /// Starts reading an acknowledgment that came from `port`.
    pub fn begin_ack(&mut self, header: &Header, port: u16) {
        self.unanswered_since = None;
        self.marked = if header.bth.becn { self.named_path(port) } else { None };
    }

    #[inline]
    pub fn delivered(&mut self, path: PathId, bytes: u32) {
        self.forgotten(path, bytes);
        self.delivered += u64::from(bytes);
        let context = self.context(path);
        context.acked = context.acked.saturating_add(bytes);
    }

    /// The packet that ended a run on `path` was acknowledged after `rtt`.
    pub fn run_returned(&mut self, now: Instant, path: PathId, rtt: Nanos) {
        self.paths[path].measure(rtt);
        self.rtt.update(rtt);
        self.answered = self.answered.max(Instant::from_nanos(now.as_nanos().saturating_sub(rtt.0)));
        self.paths.on_return(now, path, (rtt, self.rtt.smoothed), self.marked == Some(path));
        // Of several runs in one acknowledgment, all but the last have also waited for it.
        let context = self.context(path);
        context.sample = Some(context.sample.map_or(rtt, |other| other.min(rtt)));
    }

    /// Tells each context what the acknowledgment showed it.
    pub fn end_ack(&mut self, now: Instant) {
        let count = self.contexts.len();
        let marked = self.marked.take().map(|path| path.index() % count);
        for (index, context) in self.contexts.iter_mut().enumerate() {
            let marked = marked == Some(index);
            if context.acked > 0 || marked {
                let bytes = std::mem::take(&mut context.acked);
                let rtt = context.sample.take().map(Into::into);
                let ack = Ack { bytes, in_flight: context.in_flight + u64::from(bytes), rtt, marked };
                context.signal(|algorithm| algorithm.on_ack(now, &ack));
            }
        }
    }

    /// The path that a mark from `port` is about. Cards send CNPs from port 0, which stands for the first.
    fn named_path(&mut self, port: u16) -> Option<PathId> {
        if self.contexts.is_empty() {
            return None;
        }
        let path = self.paths.with_port(port).unwrap_or_default();
        self.paths[path].marks += 1;
        Some(path)
    }

    pub fn on_cnp(&mut self, now: Instant, port: u16) {
        if let Some(path) = self.named_path(port) {
            self.context(path).signal(|algorithm| algorithm.on_cnp(now));
        }
    }

    pub fn on_slow_signal(&mut self, now: Instant, link: &Link, port: u16) {
        if let Some(path) = self.paths.with_port(port) {
            self.paths.slow_signal(now, path, &link.settings);
        }
    }

    /// The source port and the header of an RTT probe that is due.
    pub fn due_probe(&mut self, now: Instant, link: &Link) -> Option<(u16, RttEth)> {
        // Each retry doubts another path. Probing them all would multiply the load on a peer that is only slow.
        if self.unanswered_since.is_some() {
            return None;
        }
        let path = self.paths.due_probe(now, &link.settings, || self.rtt.rto(&link.settings.platform))?;
        Some((
            self.paths[path].port,
            RttEth { context: path.index() as u32, tx1: now.as_nanos() as u32, ..RttEth::default() },
        ))
    }

    pub fn on_probe(&mut self, now: Instant, mut probe: RttEth) {
        let port = self.paths.all().get(probe.context as usize).map(|path| path.port);
        let Some(id) = port.and_then(|port| self.paths.with_port(port)) else { return };
        probe.rx2 = now.as_nanos() as u32;
        let path = &mut self.paths[id];
        path.answered();
        path.measure(probe.whole_rtt().into());
        path.last_probe = Some((probe.network_rtt().into(), probe.host_delay().into()));
        self.context(id).signal(|algorithm| algorithm.on_probe(now, &probe));
    }
}

/// The full packets that make one burst.
pub(crate) fn burst_packets(platform: &crate::Platform, mtu: crate::Mtu) -> u32 {
    (platform.burst_bytes / (mtu.bytes() + Header::MAX_LEN as u32)).clamp(1, platform.burst_packets)
}
