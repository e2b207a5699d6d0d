//! A `Peer`: what the QPs to one destination share. It has the paths, the round-trip estimator and the congestion
//! contexts, hears every signal, and grants every burst.
//!
//! A *run* is packets that go out in a row on one path, from one QP or several. Its last one asks for an
//! acknowledgment, which gives that path a round-trip sample. A *burst* is the part of a run that one QP hands to
//! the wire at once.

mod burst;
mod context;
mod detour;
mod paths;
mod reps;
mod rtt;
mod status;

use burst::Run;
pub(crate) use burst::{Burst, Load, Position, Turn, burst_packets, cost};
use context::Context;
pub(crate) use context::Packets;
pub use paths::PathState;
pub(crate) use paths::{PathId, Paths};
use rtt::Rtt;
pub use status::{CongestionStatus, PathStatus};
use veroce_wire::{Header, RttEth, Service};

use crate::congestion::{Environment, HopReport, Loss, LossCause, for_unreliable};
use crate::qp::Link;
use crate::time::Nanos;
use crate::{Instant, PathMode, Platform};

/// It holds no paths or contexts until a QP first sends.
#[derive(Debug, Default)]
pub(crate) struct Peer {
    pub paths: Paths,
    /// Of the shortest path: each sample has its path's detour taken off.
    pub rtt: Rtt,
    /// What the scheduler says of the QP that it is serving.
    pub turn: Turn,
    /// A burst was refused: when to ask again, unless an acknowledgment comes first.
    pub held_until: Option<Instant>,
    /// When the latest packet known to have arrived was sent.
    pub answered: Instant,
    /// When a packet was last known to have arrived.
    pub heard: Instant,
    /// When a response to a Read or an atomic last came.
    pub responded: Instant,
    /// Until then silence is our own link's doing, and no QP gives up.
    pub excused_until: Instant,
    contexts: Vec<Context>,
    run: Option<Run>,
    /// The path that the acknowledgment being read names with BECN.
    marked: Option<PathId>,
    /// When a packet last went beyond the window to ask whether the peer lives.
    asked: Instant,
    next_probes: Instant,
    /// What a full packet takes at the pace, or zero with none. A slow link answers no more often than that.
    packet_time: Nanos,
    /// The same for a packet of the length that it last sent, which for Read requests is far less.
    usual_packet_time: Nanos,
    /// When a packet last left with none in flight, unless the one before it had no answer.
    flight_began: Instant,
}

impl Peer {
    #[cold]
    fn build(&mut self, link: &Link) {
        let (settings, paths) = (&link.settings, link.path_count());
        self.paths = Paths::new((0..paths).map(|index| link.port(index)));
        let contexts = if settings.path_mode == PathMode::PerPath { paths } else { 1 };
        let environment =
            Environment { platform: settings.platform, mtu: link.mtu, contexts: contexts as u32 };
        let algorithm = || match link.service {
            Service::Rc => link.cc().build(&environment),
            _ => for_unreliable(link.cc(), &environment),
        };
        self.contexts = (0..contexts).map(|_| Context::new(algorithm(), &settings.platform)).collect();
    }

    #[inline]
    fn context(&mut self, path: PathId) -> &mut Context {
        let index = if self.contexts.len() == 1 { 0 } else { path.index() };
        &mut self.contexts[index]
    }

    #[inline]
    pub fn is_mid_run(&self) -> bool {
        self.run.is_some()
    }

    /// The bytes of a whole run, which is also a QP's quantum in the scheduler.
    #[inline]
    pub fn run_bytes(&self, link: &Link) -> u64 {
        self.contexts.first().map_or(0, |context| context.run_bytes(link))
    }

    /// The silence after which the tail of a flight is probed for.
    #[inline]
    pub fn tail_probe(&self, platform: &Platform) -> Nanos {
        self.rtt.tail_probe(platform).max(self.packet_time * 2) + self.paths.longest_detour * 2
    }

    #[inline]
    pub fn rto(&self, platform: &Platform) -> Nanos {
        self.rtt.rto(platform).max(self.packet_time * 4) + self.paths.longest_detour * 2
    }

    /// Whether a QP may probe for a lost tail. While nothing at all is answered, one probe at a time asks as
    /// well as a thousand would (RFC 8985 allows one for each connection).
    pub fn may_probe_tail(&mut self, now: Instant, platform: &Platform) -> bool {
        let may = self.heard >= self.asked || now >= self.asked + platform.min_tail_probe;
        if may {
            self.asked = now;
        }
        may
    }

    /// When a QP that has timed out may send its probes. They may have a share of the pace, or those of many QPs
    /// would cause the very loss that they ask about. The wait is bounded, so that no QP gives up much too late.
    /// The bound is longer if the QP's last try, which was `tried` then, was lost while others were answered.
    pub fn reserve_probes(&mut self, now: Instant, link: &Link, tried: Option<Instant>) -> Instant {
        const PACKETS: u64 = 2;
        const SHARE: u64 = 4;
        let patience = link.settings.platform.min_patience;
        let most = if tried.is_some_and(|tried| self.answered > tried) { patience * 2 } else { patience / 2 };
        let slot = self.next_probes.clamp(now, now + most);
        let after = slot + self.usual_packet_time * (SHARE * PACKETS);
        self.next_probes = after.max(self.next_probes);
        slot
    }

    /// Grants a burst, if the window and the pace allow one. If not, `held_until` says when they may.
    #[inline]
    pub fn open(&mut self, now: Instant, link: &Link, load: Load) -> Option<Burst> {
        if self.contexts.is_empty() {
            self.build(link);
        }
        // A short message may run a little ahead of the pace, which bulk then pays for.
        let by = if self.turn.is_short { now + link.settings.platform.pacing_slack } else { now };
        let run = match self.run {
            Some(run) => Some(run).filter(|run| self.context(run.path).next_send <= by),
            None => self.start_run(now, by, link, load),
        };
        let run = run.or_else(|| self.refuse(now, link, load))?;
        Some(Burst::new(run, self.port(link, run.path), link, self.turn))
    }

    #[inline]
    fn start_run(&mut self, now: Instant, by: Instant, link: &Link, load: Load) -> Option<Run> {
        let (contexts, is_short) = (&self.contexts, self.turn.is_short);
        let room = |context: &Context| context.room(link, load, is_short).filter(|_| context.next_send <= by);
        let (path, bytes) = match &contexts[..] {
            [only] => room(only)
                .and_then(|bytes| Some((self.paths.choose(now, &link.settings, |_| true)?, bytes)))?,
            each => {
                let path =
                    self.paths.choose(now, &link.settings, |path| room(&each[path.index()]).is_some())?;
                (path, room(&each[path.index()])?)
            }
        };
        let bytes = self.paths[path].run_bytes(bytes);
        // Short packets fill a batch, however little the pace would let full packets have.
        let spare_packets = self.context(path).spare_packets(bytes).min(link.settings.platform.burst_packets);
        Some(Run { path, bytes, packets: link.settings.platform.ack_every, spare_packets })
    }

    /// Notes what holds the QPs back, and for how long.
    ///
    /// A window may be full of packets to QPs that are gone. So once it has been silent for a timeout, those in
    /// line that have not tried each get one packet, whose answer shows that the silent ones have been overtaken.
    fn refuse(&mut self, now: Instant, link: &Link, load: Load) -> Option<Run> {
        let platform = &link.settings.platform;
        let mut until = (self.heard.max(self.flight_began) + self.rto(platform))
            .max(self.asked + platform.min_tail_probe);
        let (is_mid_run, is_short) = (self.run.is_some(), self.turn.is_short);
        let mut paced_until = None;
        for context in &mut self.contexts {
            if !is_mid_run && context.room(link, load, is_short).is_none() {
                context.was_window_full = true;
            } else if context.next_send > now {
                context.was_paced = true;
                paced_until = Instant::earliest([paced_until, Some(context.next_send)]);
            }
        }
        if let Some(paced_until) = paced_until {
            until = paced_until;
        } else if load != Load::First {
            until = Instant::NEVER;
        } else if until <= now {
            self.asked = now;
            return Some(Run { path: self.paths.another(now), bytes: 0, packets: 1, spare_packets: 0 });
        }
        self.held_until = Some(until);
        None
    }

    /// Grants one packet whatever the window and the pace say, on a path that is not the one in favour.
    pub fn open_for_probe(&mut self, now: Instant, link: &Link) -> Burst {
        if self.contexts.is_empty() {
            self.build(link);
        }
        let path = self.paths.another(now);
        Burst::probe(path, self.port(link, path), link)
    }

    /// Grants a burst of go-back-N's responses. Their requester keeps them within its window.
    pub fn open_for_responses(&mut self, now: Instant, link: &Link) -> Option<Burst> {
        match self.contexts.first() {
            Some(context) if !context.paces_responses() => {
                Some(Burst::unpaced(self.port(link, PathId::default()), link))
            }
            _ => self.open(now, link, Load::Unacknowledged),
        }
    }

    /// A QP with one path keeps its own source port, as a card's does.
    #[inline]
    fn port(&self, link: &Link, path: PathId) -> u16 {
        if self.paths.all().len() == 1 { link.envelope.source_port } else { self.paths[path].port }
    }

    /// The source port for a packet that must get through.
    pub fn another_port(&mut self, now: Instant, link: &Link) -> u16 {
        self.open_for_probe(now, link).port
    }

    /// Accounts for a burst, and says whether it had any packets.
    #[inline]
    pub fn close(&mut self, now: Instant, link: &Link, burst: &Burst) -> bool {
        if !burst.is_probe {
            self.run = burst.rest_of_run();
        }
        if burst.packets == 0 {
            return false;
        }
        self.turn.bytes += u64::from(burst.charge());
        self.turn.leaves_room = burst.has_room();
        self.paths.sent(burst.path(), burst.packets, burst.bytes, &link.settings);
        let count = self.contexts.len() as u64;
        self.packet_time = self.context(burst.path()).on_sent(now, burst, link) / count;
        let (usual, full) = (burst.bytes / burst.packets, cost(link.mtu.bytes()));
        self.usual_packet_time = self.packet_time * u64::from(usual) / u64::from(full);
        true
    }

    /// Counts packets as in flight until they are `delivered` or `forgotten`.
    #[inline]
    pub fn launched(&mut self, now: Instant, path: PathId, packets: Packets) {
        if self.heard >= self.flight_began && self.contexts.iter().all(Context::is_empty) {
            self.flight_began = now;
        }
        self.context(path).add(packets);
    }

    /// Stops counting a packet as in flight, and draws no conclusion.
    #[inline]
    pub fn forgotten(&mut self, path: PathId, cost: u32) {
        self.context(path).remove(Packets::of(1, cost));
    }

    /// Packets in flight have arrived, the last of which was `sent` then.
    #[inline]
    pub fn delivered(&mut self, path: PathId, packets: Packets, sent: Instant) {
        self.context(path).deliver(packets, sent);
    }

    /// Any packet that was `sent` then has arrived, whether or not it counted as in flight.
    #[inline]
    pub fn on_answer(&mut self, now: Instant, sent: Instant) {
        (self.heard, self.answered) = (now, self.answered.max(sent));
    }

    pub fn lost(&mut self, now: Instant, path: PathId, loss: &Loss) {
        if !self.contexts.is_empty() {
            self.paths[path].packets_lost += 1;
            if loss.cause == LossCause::Timeout {
                self.paths.on_timeout(now);
            }
            self.context(path).signal(|algorithm| algorithm.on_loss(now, loss));
        }
    }

    /// Starts reading an acknowledgment that came from `port`.
    #[inline]
    pub fn begin_ack(&mut self, header: &Header, port: u16) {
        if header.bth.becn {
            self.marked = self.named_path(port);
        }
    }

    /// A packet on `path` that asked for an acknowledgment has had it after `rtt`.
    #[inline]
    pub fn timed(&mut self, path: PathId, rtt: Nanos) {
        let detour = self.paths.measure(path, rtt, self.rtt.least);
        self.rtt.sample(rtt - detour);
        self.context(path).sample(rtt, detour);
    }

    /// The packet that ended a run on `path` has arrived, after `rtt` if that is known, or was lost.
    #[inline]
    pub fn run_ended(&mut self, now: Instant, link: &Link, path: PathId, rtt: Option<Nanos>) {
        self.paths.on_return(now, path, (rtt, &self.rtt), self.marked == Some(path), &link.settings);
    }

    /// The packet that ended a run on `path` has arrived. `late` is when it was sent, if it had been seen missing.
    #[inline]
    pub fn run_arrived(&mut self, link: &Link, path: PathId, late: Option<Instant>) {
        let overtaken =
            late.filter(|_| paths::has_tokens(&link.settings)).map(|sent| self.answered.since(sent));
        self.paths[path].fit_runs(overtaken.unwrap_or_default());
    }

    /// Tells each context what the acknowledgment showed it.
    #[inline]
    pub fn end_ack(&mut self, now: Instant) {
        self.rtt.end_ack();
        let count = self.contexts.len();
        let marked = self.marked.take().map(|path| path.index() % count);
        let mut wants_survey = false;
        for (index, context) in self.contexts.iter_mut().enumerate() {
            wants_survey |= context.end_ack(now, marked == Some(index));
        }
        if wants_survey && count == 1 {
            self.paths.begin_survey();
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

    pub fn on_telemetry(&mut self, now: Instant, port: u16, hops: &[HopReport]) {
        let path = if self.contexts.len() > 1 { self.paths.with_port(port) } else { None };
        if !self.contexts.is_empty() {
            self.context(path.unwrap_or_default()).signal(|algorithm| algorithm.on_telemetry(now, hops));
        }
    }

    pub fn on_slow_signal(&mut self, now: Instant, link: &Link, port: u16) {
        if let Some(path) = self.paths.with_port(port) {
            self.paths.slow_signal(now, path, self.rtt.smoothed, &link.settings);
        }
    }

    /// The source port and the header of an RTT probe that is due.
    #[inline]
    pub fn due_probe(&mut self, now: Instant, link: &Link) -> Option<(u16, RttEth)> {
        // Each retry doubts another path. Probing them all would multiply the load on a peer that is only slow.
        if self.heard < self.asked {
            return None;
        }
        let path = self.paths.due_probe(now, &link.settings, || self.rtt.rto(&link.settings.platform))?;
        Some((self.port(link, path), self.probe(now, path, path.index() as u32)))
    }

    /// The same for the next probe of a survey.
    #[inline]
    pub fn survey_probe(&mut self, now: Instant) -> Option<(u16, RttEth)> {
        let (path, name) = self.paths.next_in_survey()?;
        Some((self.paths[path].port, self.probe(now, path, name)))
    }

    fn probe(&mut self, now: Instant, path: PathId, context: u32) -> RttEth {
        self.context(path).signal(|algorithm| algorithm.on_probe_sent(now));
        RttEth { context, tx1: now.as_nanos() as u32, ..RttEth::default() }
    }

    /// An RTT probe came back at `arrived`. Returns whether it can be one of ours.
    pub fn on_probe(&mut self, now: Instant, arrived: Instant, link: &Link, mut probe: RttEth) -> bool {
        probe.rx2 = arrived.as_nanos() as u32;
        let Some(path) = self.paths.on_probe(&probe, self.rtt.least, &link.settings.platform) else {
            return false;
        };
        self.context(path).signal(|algorithm| algorithm.on_probe(now, &probe));
        true
    }
}
