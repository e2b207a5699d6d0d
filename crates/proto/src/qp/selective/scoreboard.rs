//! The sending end of one veRoCE PSN space: what is in flight, and what of it is lost.
//!
//! Loss is found by time, as in RACK (RFC 8985). A packet is lost only if a SACK that could have known of it has
//! shown its hole. If a later packet on the same path has arrived, the loss is certain at once, unless the network
//! has been seen to reorder within a path. If not, the hole gets its path's round trip and a reordering window. A
//! lost SACK therefore costs no retransmission, and a lost retransmission is found like any other loss.

use std::collections::VecDeque;
use std::ops::Range;

use veroce_wire::{Msn, Psn, SackEth};

use crate::congestion::{Loss, LossCause};
use crate::peer::{Packets, PathId, Peer, Position, cost};
use crate::qp::{Cx, Link};
use crate::time::Nanos;
use crate::{Host, Instant, PathMode};

/// This many consecutive packets lost are reported as a run. Noise of 5% makes one in 160,000 packets.
const RUN_OF_LOSSES: usize = 4;
/// After this many losses with no needless retransmission, the allowance for reordering halves. RACK resets its own
/// after 16 recoveries, each of a few packets.
const LOSSES_TO_RELAX: u32 = 64;
/// The transmissions for which a loss is remembered. Noise of a few percent strikes again within them.
const LATELY: u64 = 64;
/// The usual round trips that a path is given for its first answer.
const UNMEASURED_ROUNDS: u64 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fate {
    InFlight,
    /// In flight, but a SACK has shown its hole.
    Missing,
    Lost,
    /// To be sent again, though nothing says that the network lost it.
    Abandoned,
    Delivered,
}

/// The latest transmission of one PSN.
#[derive(Clone, Copy, Debug)]
pub(super) struct Sent {
    time: Instant,
    /// Its place among this space's transmissions.
    order: u64,
    pub msn: Msn,
    pub cost: u16,
    /// Its path, while it takes room in the peer's window.
    path: Option<PathId>,
    fate: Fate,
    pub resends: u8,
    position: Position,
}

impl Sent {
    fn is_in_flight(&self) -> bool {
        matches!(self.fate, Fate::InFlight | Fate::Missing)
    }

    fn is_resent(&self) -> bool {
        self.resends > 0
    }

    fn awaits_resend(&self) -> bool {
        matches!(self.fate, Fate::Lost | Fate::Abandoned)
    }

    /// Gives back its room in the window.
    fn forget(&mut self, peer: &mut Peer) -> Option<PathId> {
        self.path.take().inspect(|path| peer.forgotten(*path, self.cost.into()))
    }
}

/// What is known of the order in which packets arrive.
#[derive(Debug, Default)]
struct Reordering {
    /// For each path, the latest transmission known to have arrived.
    by_path: Vec<u64>,
    /// How long a packet may trail a later one on its own path.
    allowance: Nanos,
    losses: u32,
    last_widened: Instant,
}

impl Reordering {
    #[inline]
    fn arrived(&mut self, path: PathId, order: u64, paths: usize) {
        if path.index() >= self.by_path.len() {
            self.by_path.resize(paths, 0);
        }
        self.by_path[path.index()] = self.by_path[path.index()].max(order);
    }

    fn is_overtaken(&self, sent: &Sent) -> bool {
        sent.path.and_then(|path| self.by_path.get(path.index())).is_some_and(|order| *order > sent.order)
    }

    /// A packet that was taken for lost had only been late.
    fn widen(&mut self, cx: &Cx<'_, impl Host>) {
        let rtt = cx.peer.rtt.smoothed;
        self.losses = 0;
        if cx.now.since(self.last_widened) >= rtt {
            self.allowance =
                (self.allowance * 2).max(rtt / 4).min(cx.peer.rto(&cx.link.settings.platform) / 2);
            self.last_widened = cx.now;
        }
    }

    fn relax(&mut self) {
        self.losses += 1;
        if self.losses == LOSSES_TO_RELAX {
            (self.losses, self.allowance) = (0, self.allowance / 2);
        }
    }

    /// When a missing packet counts as lost.
    fn deadline(&self, link: &Link, peer: &Peer, sent: &Sent) -> Instant {
        let (rtt, path_rtt) = (&peer.rtt, expected_rtt(peer, sent));
        let platform = &link.settings.platform;
        // Where switches spray, a source port is no path, and keeps no order.
        if self.is_overtaken(sent) && link.settings.path_mode != PathMode::Connection {
            return if self.allowance == Nanos(0) {
                sent.time
            } else {
                sent.time + path_rtt + self.allowance
            };
        }
        // On an unknown network, a path that has never answered may be far longer than those that have.
        // That is not worth the wait for a packet that is late already, or has no payload.
        let is_unmeasured =
            platform.base_rtt.is_none() && sent.path.is_some_and(|path| peer.paths[path].rtt == Nanos(0));
        if is_unmeasured && !sent.is_resent() && u32::from(sent.cost) > cost(0) {
            return sent.time + (path_rtt * UNMEASURED_ROUNDS).max(platform.min_tail_probe.into());
        }
        // Another path's queue may differ from this one's, as their wires do not.
        let window = rtt.least / 8 + (rtt.smoothed - rtt.least) / 2 + rtt.variation * 4;
        sent.time + (path_rtt + window).max(Nanos::from(platform.min_tail_probe) / 2) + self.allowance
    }
}

fn expected_rtt(peer: &Peer, sent: &Sent) -> Nanos {
    match sent.path.map(|path| &peer.paths[path]) {
        Some(path) => path.rtt.max(peer.rtt.smoothed + path.detour),
        None => peer.rtt.smoothed + peer.paths.longest_detour,
    }
}

/// No packet is answered sooner.
fn soonest_answer(cx: &Cx<'_, impl Host>) -> Nanos {
    cx.peer.rtt.least.min(cx.link.settings.platform.soonest_answer.into())
}

#[derive(Debug, Default)]
pub(super) struct Scoreboard {
    /// aPSN + 1, which is the PSN of the first of `sent`.
    unacked: Psn,
    sent: VecDeque<Sent>,
    missing: Vec<Psn>,
    /// When the first of `missing` runs out of time.
    pub missing_deadline: Option<Instant>,
    lost: u32,
    in_flight: u32,
    /// RxtPSN: no packet at or before it waits to be resent. It falls back when one there proves lost again.
    rxt_psn: Psn,
    /// The latest retransmission of a hole, and the latest made only to probe.
    last_resend: Option<Instant>,
    probed: [Option<Psn>; 2],
    /// When a packet last went twice on purpose.
    last_doubled: Option<Instant>,
    transmissions: u64,
    /// Until there have been so many, a packet has been resent lately.
    lossy_until: u64,
    /// The transmissions before the latest probe. It may be what draws their acknowledgment, so they time nothing.
    untimed: u64,
    reordering: Reordering,
}

impl Scoreboard {
    pub fn new(first: Psn) -> Self {
        Self { unacked: first, rxt_psn: first - 1, ..Self::default() }
    }

    pub fn tidy(&mut self) {
        self.sent.shrink_to_fit();
        self.missing.shrink_to_fit();
        if self.sent.is_empty() {
            self.reordering.by_path = Vec::new();
        }
    }

    #[inline]
    pub fn unacked(&self) -> Psn {
        self.unacked
    }

    /// The PSNs that are not yet acknowledged cumulatively.
    #[inline]
    pub fn len(&self) -> u32 {
        self.sent.len() as u32
    }

    /// The packets that wait to be resent.
    #[inline]
    pub fn lost(&self) -> u32 {
        self.lost
    }

    #[inline]
    pub fn has_lost_lately(&self) -> bool {
        self.transmissions < self.lossy_until
    }

    /// Whether aPSN + 1 itself waits to be resent.
    pub fn is_first_lost(&self) -> bool {
        self.sent.front().is_some_and(Sent::awaits_resend)
    }

    #[inline]
    pub fn in_flight(&self) -> u32 {
        self.in_flight
    }

    #[inline]
    fn index(&self, psn: Psn) -> Option<usize> {
        Some(psn.distance_from(self.unacked) as usize).filter(|index| *index < self.sent.len())
    }

    /// Takes the first lost packet above RxtPSN, for `launch` to send again.
    #[inline]
    pub fn take_lost(&mut self, now: Instant) -> Option<(Psn, Sent)> {
        if self.lost == 0 {
            return None;
        }
        let from = self.index(self.rxt_psn + 1).unwrap_or(0);
        let index = from + self.sent.range(from..).position(Sent::awaits_resend)?;
        self.rxt_psn = self.unacked + index as u32;
        self.last_resend = Some(now);
        Some((self.rxt_psn, self.recall(index)))
    }

    /// Takes a packet whatever its fate, for `launch` to send again as a probe.
    pub fn take_for_probe(&mut self, cx: &mut Cx<'_, impl Host>, psn: Psn) -> Option<Sent> {
        let index = self.index(psn)?;
        self.in_flight -= u32::from(self.sent[index].is_in_flight());
        if let Some(path) = self.sent[index].forget(cx.peer) {
            cx.peer.paths.doubt(cx.now, path);
        }
        (self.probed, self.untimed) = ([Some(psn), self.probed[0]], self.transmissions);
        Some(self.recall(index))
    }

    fn recall(&mut self, index: usize) -> Sent {
        self.lossy_until = self.transmissions + LATELY;
        let sent = &mut self.sent[index];
        self.lost -= u32::from(sent.awaits_resend());
        sent.fate = Fate::Delivered;
        *sent
    }

    /// The highest PSN that has not been seen to arrive.
    pub fn last_undelivered(&self) -> Option<Psn> {
        self.sent
            .iter()
            .rposition(|sent| sent.fate != Fate::Delivered)
            .map(|index| self.unacked + index as u32)
    }

    /// Records a transmission: of the next new PSN, or of one that was taken. With no `path` it takes no room in
    /// the window.
    #[inline]
    pub fn launch(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        (psn, msn, cost): (Psn, Msn, u32),
        path: Option<PathId>,
        position: Position,
    ) {
        self.transmissions += 1;
        path.into_iter().for_each(|path| cx.peer.launched(cx.now, path, Packets::of(1, cost)));
        self.in_flight += 1;
        let (time, order, index) = (cx.now, self.transmissions, self.index(psn));
        let (cost, resends) =
            (cost as u16, index.map_or(0, |index| self.sent[index].resends.saturating_add(1)));
        let sent = Sent { time, order, msn, cost, path, fate: Fate::InFlight, resends, position };
        match index {
            Some(index) => self.sent[index] = sent,
            None => self.sent.push_back(sent),
        }
    }

    /// Records the first transmission of the next PSNs, which are a train. `last` is what its last packet is.
    #[inline]
    pub fn launch_train(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        (packets, msn, cost): (u32, Msn, u32),
        path: PathId,
        last: Position,
    ) {
        cx.peer.launched(cx.now, path, Packets::of(packets, cost));
        self.in_flight += packets;
        let (time, cost, path, fate) = (cx.now, cost as u16, Some(path), Fate::InFlight);
        let orders = self.transmissions + 1..self.transmissions + u64::from(packets);
        self.transmissions = orders.end;
        let sent = |order, position| Sent { time, order, msn, cost, path, fate, resends: 0, position };
        self.sent.extend(orders.map(|order| sent(order, Position::default())));
        self.sent.push_back(sent(self.transmissions, last));
    }

    /// Takes everything before `end` as arrived. Returns whether aPSN moved.
    #[inline]
    pub fn acknowledge(&mut self, cx: &mut Cx<'_, impl Host>, end: Psn) -> bool {
        let count = end.distance_from(self.unacked) as usize;
        if count == 0 || count > self.sent.len() {
            return false;
        }
        let mut index = 0;
        while index < count {
            index += self.deliver_uneventful(cx, index..count);
            if index < count {
                self.deliver(cx, index);
                index += 1;
            }
        }
        self.sent.drain(..count);
        self.unacked = end;
        if !self.rxt_psn.is_after(end - 1) {
            self.rxt_psn = end - 1;
        }
        true
    }

    /// Reads a SACK's bitmap. Returns whether it showed a new arrival.
    pub fn acknowledge_selectively(&mut self, cx: &mut Cx<'_, impl Host>, sack: &SackEth) -> bool {
        let mut is_news = false;
        for psn in set_bits(sack.start, sack.bitmap & sack.valid()) {
            // A receiver that has aPSN + 1 and does not pass it is stuck, and must not keep us waiting.
            is_news |= self.index(psn).is_some_and(|index| self.deliver(cx, index) && index > 0);
        }
        for psn in set_bits(sack.start, !sack.bitmap & sack.valid()) {
            let Some(sent) = self.index(psn).map(|index| &mut self.sent[index]) else { continue };
            // A hole says nothing of a retransmission that may not have got there yet. Once a round trip has
            // passed it does, and RxtPSN falls back for another pass though nothing later has arrived.
            let could_know = |sent: &Sent| {
                self.reordering.is_overtaken(sent) || cx.now.since(sent.time) >= expected_rtt(cx.peer, sent)
            };
            if sent.fate == Fate::InFlight && (!sent.is_resent() || could_know(sent)) {
                sent.fate = Fate::Missing;
                self.missing.push(psn);
            }
        }
        is_news
    }

    pub fn on_doubled(&mut self, now: Instant) {
        self.last_doubled = Some(now);
    }

    /// The receiver had `psn` twice. `was_late` says that we knew of the first already.
    pub fn on_duplicate(&mut self, cx: &mut Cx<'_, impl Host>, psn: Psn, was_late: bool) {
        let platform = &cx.link.settings.platform;
        let is_recent =
            |time: Option<Instant>| time.is_some_and(|time| cx.now.since(time) <= cx.peer.rto(platform));
        if is_recent(self.last_doubled) {
            return;
        }
        if is_recent(self.last_resend) && !self.probed.contains(&Some(psn)) {
            self.reordering.widen(cx);
        } else {
            // On a slow link, many more probes may have left since the one that this answers.
            cx.peer.rtt.on_duplicate(platform, was_late);
        }
    }

    /// Does what `deliver` would for those at the start of `range` that went once, on one path, and time nothing.
    /// Returns how many they are. The caller removes them.
    #[inline]
    fn deliver_uneventful(&mut self, cx: &mut Cx<'_, impl Host>, range: Range<usize>) -> usize {
        let Some(path) = self.sent[range.start].path else { return 0 };
        let is_uneventful = |sent: &&Sent| {
            sent.fate == Fate::InFlight && !sent.is_resent() && !sent.position.asks && sent.path == Some(path)
        };
        let (mut packets, mut last) = (Packets::default(), None);
        for sent in self.sent.range(range).take_while(is_uneventful) {
            packets = Packets { count: packets.count + 1, bytes: packets.bytes + u64::from(sent.cost) };
            last = Some(sent);
        }
        let Some(last) = last else { return 0 };
        self.in_flight -= packets.count;
        cx.peer.delivered(path, packets, last.time);
        cx.peer.on_answer(cx.now, last.time);
        self.reordering.arrived(path, last.order, cx.peer.paths.all().len());
        cx.peer.paths[path].answered();
        packets.count as usize
    }

    #[inline]
    fn deliver(&mut self, cx: &mut Cx<'_, impl Host>, index: usize) -> bool {
        let sent = self.sent[index];
        (self.sent[index].fate, self.sent[index].path) = (Fate::Delivered, None);
        match sent.fate {
            Fate::Delivered => return false,
            Fate::Abandoned => self.lost -= 1,
            Fate::Lost => {
                self.lost -= 1;
                self.reordering.widen(cx);
            }
            Fate::InFlight | Fate::Missing => self.in_flight -= 1,
        }
        sent.path
            .into_iter()
            .for_each(|path| cx.peer.delivered(path, Packets::of(1, sent.cost.into()), sent.time));
        let rtt = cx.now.since(sent.time);
        // An answer that comes too soon after a retransmission is the original's, and says nothing of this path.
        let is_originals = sent.is_resent() && rtt < soonest_answer(cx);
        cx.peer.on_answer(cx.now, if is_originals { Instant::ZERO } else { sent.time });
        let Some(path) = sent.path.filter(|_| !is_originals) else { return true };
        self.reordering.arrived(path, sent.order, cx.peer.paths.all().len());
        cx.peer.paths[path].answered();
        // A retransmission is acknowledged at once, as if it had asked.
        if sent.position.asks || sent.is_resent() {
            // Either copy may have been answered, so it cannot be trusted to show a new least round trip. A first
            // sample that a probe has made too long is better than none.
            let known = Some(cx.peer.rtt.least).filter(|_| cx.peer.rtt.is_known());
            let is_sound = match known {
                Some(least) => sent.order > self.untimed && (!sent.is_resent() || rtt >= least),
                None => !sent.is_resent(),
            };
            let rtt = Some(rtt).filter(|_| is_sound && !sent.position.is_probe);
            rtt.into_iter().for_each(|rtt| cx.peer.timed(path, rtt));
            // A run whose own answer never came may be on a path that is dead on the way back.
            if sent.position.ends_run && sent.order > self.untimed {
                let is_late = sent.fate == Fate::Missing && !sent.is_resent();
                cx.peer.run_arrived(cx.link, path, is_late.then_some(sent.time));
                cx.peer.run_ended(cx.now, cx.link, path, rtt);
            }
        }
        true
    }

    /// Declares lost the missing packets whose time is up.
    #[inline]
    pub fn find_losses(&mut self, cx: &mut Cx<'_, impl Host>) {
        self.missing_deadline = None;
        if self.missing.is_empty() {
            return;
        }
        let mut missing = std::mem::take(&mut self.missing);
        missing.retain(|psn| {
            let Some(index) = self.index(*psn).filter(|index| self.sent[*index].fate == Fate::Missing) else {
                return false;
            };
            let sent = self.sent[index];
            let deadline = self.reordering.deadline(cx.link, cx.peer, &sent);
            if deadline > cx.now {
                self.missing_deadline = Instant::earliest([self.missing_deadline, Some(deadline)]);
                return true;
            }
            let neighbours = self.sent.range(index.saturating_sub(RUN_OF_LOSSES - 1)..index);
            let is_run = neighbours.filter(|other| other.fate == Fate::Lost).count() == RUN_OF_LOSSES - 1;
            if let Some(path) = sent.path.filter(|_| !self.reordering.is_overtaken(&sent)) {
                cx.peer.paths.on_silent_loss(cx.now, path);
            }
            self.lose(cx, index, Some(if is_run { LossCause::Run } else { LossCause::Hole }));
            self.reordering.relax();
            false
        });
        self.missing = missing;
    }

    /// A switch trimmed `psn`.
    pub fn on_trimmed(&mut self, cx: &mut Cx<'_, impl Host>, psn: Psn) {
        // A NAK that comes too soon after a retransmission is about the copy before it.
        let is_stale = |sent: &Sent| sent.is_resent() && cx.now.since(sent.time) < soonest_answer(cx) / 2;
        if let Some(index) =
            self.index(psn).filter(|index| self.sent[*index].is_in_flight() && !is_stale(&self.sent[*index]))
        {
            cx.peer.on_answer(cx.now, Instant::ZERO);
            self.lose(cx, index, Some(LossCause::Trimmed));
        }
    }

    /// Tells congestion control that nothing has come back.
    pub fn report_timeout(&self, cx: &mut Cx<'_, impl Host>) {
        if let Some(sent) = self.sent.front() {
            let loss =
                Loss { bytes: sent.cost.into(), discarded: 0, sent: sent.time, cause: LossCause::Timeout };
            cx.peer.lost(cx.now, sent.path.unwrap_or_default(), &loss);
        }
    }

    /// Gives back the room that its flight takes in the peer's window, and goes on waiting for it.
    pub fn forget_flight(&mut self, peer: &mut Peer) {
        self.sent.iter_mut().for_each(|sent| _ = sent.forget(peer));
    }

    /// The same, once the peer has answered what other QPs sent later. So this flight, or its answer, is lost.
    pub fn leave_window(&mut self, cx: &mut Cx<'_, impl Host>) {
        // The answer may have been for one of our own, and then the rest only lack theirs.
        let is_lost = self.sent.iter().all(|sent| sent.time < cx.peer.answered);
        for sent in &mut self.sent {
            if let Some(path) = sent.forget(cx.peer).filter(|_| is_lost) {
                let loss =
                    Loss { bytes: sent.cost.into(), discarded: 0, sent: sent.time, cause: LossCause::Hole };
                cx.peer.lost(cx.now, path, &loss);
            }
        }
    }

    /// Takes everything in flight as lost, though not to congestion.
    pub fn abandon_flight(&mut self, cx: &mut Cx<'_, impl Host>) {
        for index in 0..self.sent.len() {
            if self.sent[index].is_in_flight() {
                self.lose(cx, index, None);
            }
        }
        self.missing.clear();
        self.missing_deadline = None;
    }

    fn lose(&mut self, cx: &mut Cx<'_, impl Host>, index: usize, cause: Option<LossCause>) {
        let sent = &mut self.sent[index];
        sent.fate = if cause.is_some() { Fate::Lost } else { Fate::Abandoned };
        self.lost += 1;
        self.in_flight -= 1;
        if let Some((path, cause)) = sent.forget(cx.peer).zip(cause) {
            cx.peer.lost(
                cx.now,
                path,
                &Loss { bytes: sent.cost.into(), discarded: 0, sent: sent.time, cause },
            );
            // Noise must not move a link's runs to other links.
            if sent.position.ends_run && cause == LossCause::Hole {
                cx.peer.run_ended(cx.now, cx.link, path, None);
            }
        }
        let before = self.unacked + index as u32 - 1;
        if self.rxt_psn.is_after(before) {
            self.rxt_psn = before;
        }
    }
}

/// The PSNs whose bits are set, counting from `start`.
fn set_bits(start: Psn, mut bits: u128) -> impl Iterator<Item = Psn> {
    std::iter::from_fn(move || {
        let bit = (bits != 0).then(|| bits.trailing_zeros())?;
        bits &= bits - 1;
        Some(start + bit)
    })
}
