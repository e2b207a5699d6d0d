//! The sending end of one veRoCE PSN space: what is in flight, and what of it is lost.
//!
//! A packet is lost only if a SACK has shown its hole and a packet sent after it has arrived. If that one
//! took the same path, the loss is certain at once, unless the network has been seen to reorder within a
//! path. If it took another, the hole gets time. A lost SACK therefore costs no retransmission, and a lost
//! retransmission is found like any other loss.

use std::collections::VecDeque;

use veroce_wire::{Msn, Psn, SackEth};

use crate::congestion::{Congestion, Loss, LossCause, PathId};
use crate::time::Nanos;
use crate::{Instant, PathMode, Settings};

/// This many consecutive packets lost are taken for an overflow, not for noise.
const RUN_OF_LOSSES: usize = 4;
/// After this many losses with no needless retransmission, the allowance for reordering halves.
const LOSSES_TO_RELAX: u32 = 64;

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
    /// Its place among all of this QP's transmissions.
    order: u64,
    pub msn: Msn,
    pub cost: u16,
    path: PathId,
    fate: Fate,
    is_resent: bool,
    ends_run: bool,
}

impl Sent {
    fn is_in_flight(&self) -> bool {
        matches!(self.fate, Fate::InFlight | Fate::Missing)
    }

    fn awaits_resend(&self) -> bool {
        matches!(self.fate, Fate::Lost | Fate::Abandoned)
    }
}

/// What both of a QP's spaces know of the order in which its packets arrive.
#[derive(Debug, Default)]
pub(super) struct Arrivals {
    sent: u64,
    /// The latest transmission known to have arrived.
    delivered: u64,
    /// How long a packet may trail a later one on its own path.
    allowance: Nanos,
    losses: u32,
    last_widened: Instant,
}

impl Arrivals {
    /// A packet that was taken for lost had only been late.
    fn widen(&mut self, now: Instant, congestion: &Congestion, settings: &Settings) {
        let rtt = congestion.rtt.smoothed;
        self.losses = 0;
        if now.since(self.last_widened) >= rtt {
            self.allowance =
                (self.allowance * 2).max(rtt / 2).min(congestion.rtt.rto(&settings.platform) / 2);
            self.last_widened = now;
        }
    }
}

/// What a scoreboard needs from the QP around it.
pub(super) struct Network<'a> {
    pub now: Instant,
    pub settings: &'a Settings,
    pub congestion: &'a mut Congestion,
    pub arrivals: &'a mut Arrivals,
}

impl Network<'_> {
    /// No packet is answered sooner. A QP that began behind a long queue has never seen its true least round trip.
    fn soonest_answer(&self) -> Nanos {
        let least = self.congestion.rtt.least;
        self.settings.platform.base_rtt.map_or(least, |longest| least.min(Nanos::from(longest) / 4))
    }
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
    /// The transmissions before the latest probe. It may be what draws their acknowledgment, so they time nothing.
    untimed: u64,
}

impl Scoreboard {
    pub fn new(first: Psn) -> Self {
        Self { unacked: first, rxt_psn: first - 1, ..Self::default() }
    }

    pub fn tidy(&mut self) {
        self.sent.shrink_to_fit();
        self.missing.shrink_to_fit();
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

    #[inline]
    pub fn has_lost(&self) -> bool {
        self.lost > 0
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
    pub fn has_in_flight(&self) -> bool {
        self.in_flight > 0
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
    pub fn take_for_probe(&mut self, net: &mut Network<'_>, psn: Psn) -> Option<Sent> {
        let index = self.index(psn)?;
        let sent = self.sent[index];
        if sent.is_in_flight() {
            net.congestion.forgotten(sent.path, sent.cost.into());
            net.congestion.paths.doubt(net.now, sent.path);
            self.in_flight -= 1;
        }
        (self.probed, self.untimed) = ([Some(psn), self.probed[0]], net.arrivals.sent);
        Some(self.recall(index))
    }

    fn recall(&mut self, index: usize) -> Sent {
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

    /// Records a transmission: of the next new PSN, or of one that was taken.
    #[inline]
    pub fn launch(
        &mut self,
        net: &mut Network<'_>,
        psn: Psn,
        (msn, cost): (Msn, u32),
        path: PathId,
        ends_run: bool,
    ) {
        net.arrivals.sent += 1;
        net.congestion.launched(path, cost);
        self.in_flight += 1;
        let (time, order, index) = (net.now, net.arrivals.sent, self.index(psn));
        let sent = Sent {
            time,
            order,
            msn,
            cost: cost as u16,
            path,
            fate: Fate::InFlight,
            is_resent: index.is_some(),
            ends_run,
        };
        match index {
            Some(index) => self.sent[index] = sent,
            None => self.sent.push_back(sent),
        }
    }

    /// Takes everything before `end` as arrived. Returns whether aPSN moved.
    #[inline]
    pub fn acknowledge(&mut self, net: &mut Network<'_>, end: Psn) -> bool {
        let count = end.distance_from(self.unacked) as usize;
        if count == 0 || count > self.sent.len() {
            return false;
        }
        for index in 0..count {
            self.deliver(net, index);
        }
        self.sent.drain(..count);
        self.unacked = end;
        if !self.rxt_psn.is_after(end - 1) {
            self.rxt_psn = end - 1;
        }
        true
    }

    /// Reads a SACK's bitmap. Returns whether it showed a new arrival.
    pub fn acknowledge_selectively(&mut self, net: &mut Network<'_>, sack: &SackEth) -> bool {
        let mut is_news = false;
        for bit in 0..sack.valid().count_ones() {
            let psn = sack.start + bit;
            let Some(index) = self.index(psn) else { continue };
            if sack.bitmap >> bit & 1 == 1 {
                // A receiver that has aPSN + 1 and does not pass it is stuck, and must not keep us waiting.
                is_news |= self.deliver(net, index) && index > 0;
            } else if self.sent[index].fate == Fate::InFlight {
                self.sent[index].fate = Fate::Missing;
                self.missing.push(psn);
            }
        }
        is_news
    }

    /// The receiver had `psn` twice. `was_late` says that we knew of the first already.
    pub fn on_duplicate(&mut self, net: &mut Network<'_>, psn: Psn, was_late: bool) {
        let recent = net.congestion.rtt.rto(&net.settings.platform);
        let has_resent = self.last_resend.is_some_and(|time| net.now.since(time) <= recent);
        if has_resent && !self.probed.contains(&Some(psn)) {
            net.arrivals.widen(net.now, net.congestion, net.settings);
        } else {
            // On a slow link, many more probes may have left since the one that this answers.
            net.congestion.rtt.on_duplicate(&net.settings.platform, was_late);
        }
    }

    #[inline]
    fn deliver(&mut self, net: &mut Network<'_>, index: usize) -> bool {
        let sent = self.sent[index];
        match std::mem::replace(&mut self.sent[index].fate, Fate::Delivered) {
            Fate::Delivered => return false,
            Fate::Abandoned => self.lost -= 1,
            Fate::Lost => {
                self.lost -= 1;
                net.arrivals.widen(net.now, net.congestion, net.settings);
            }
            Fate::InFlight | Fate::Missing => {
                self.in_flight -= 1;
                net.congestion.delivered(sent.path, sent.cost.into());
            }
        }
        let rtt = net.now.since(sent.time);
        // An answer that comes too soon after a retransmission is the original's, and says nothing of this path.
        if sent.is_resent && rtt < net.soonest_answer() {
            // Or the path has become quicker. A probe's holes have waited a timeout either way, and must not each
            // wait another.
            if self.probed.contains(&Some(self.unacked + index as u32)) {
                net.arrivals.delivered = net.arrivals.delivered.max(sent.order);
            }
            return true;
        }
        let path = &mut net.congestion.paths[sent.path];
        path.delivered_order = path.delivered_order.max(sent.order);
        path.answered();
        net.arrivals.delivered = net.arrivals.delivered.max(sent.order);
        if sent.ends_run && !sent.is_resent && sent.order > self.untimed {
            net.congestion.run_returned(net.now, sent.path, rtt);
        }
        true
    }

    /// Declares lost the missing packets whose time is up.
    #[inline]
    pub fn find_losses(&mut self, net: &mut Network<'_>) {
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
            let is_overtaken = net.congestion.paths[sent.path].delivered_order > sent.order;
            let Some(deadline) = deadline(net, &sent, is_overtaken) else { return true };
            if deadline > net.now {
                self.missing_deadline =
                    Some(self.missing_deadline.map_or(deadline, |other| other.min(deadline)));
                return true;
            }
            let neighbours = self.sent.range(index.saturating_sub(RUN_OF_LOSSES - 1)..index);
            let is_run = neighbours.filter(|other| other.fate == Fate::Lost).count() == RUN_OF_LOSSES - 1;
            self.lose(net, index, Some(if is_run { LossCause::Run } else { LossCause::Hole }));
            if sent.ends_run && !is_overtaken {
                net.congestion.paths.doubt(net.now, sent.path);
            }
            net.arrivals.losses += 1;
            if net.arrivals.losses == LOSSES_TO_RELAX {
                (net.arrivals.losses, net.arrivals.allowance) = (0, net.arrivals.allowance / 2);
            }
            false
        });
        self.missing = missing;
    }

    /// A switch trimmed `psn`.
    pub fn on_trimmed(&mut self, net: &mut Network<'_>, psn: Psn) {
        // A NAK that comes too soon after a retransmission is about the copy before it.
        let is_stale = |sent: &Sent| sent.is_resent && net.now.since(sent.time) < net.soonest_answer() / 2;
        if let Some(index) =
            self.index(psn).filter(|index| self.sent[*index].is_in_flight() && !is_stale(&self.sent[*index]))
        {
            self.lose(net, index, Some(LossCause::Trimmed));
        }
    }

    /// Tells congestion control that nothing has come back.
    pub fn report_timeout(&self, net: &mut Network<'_>) {
        if let Some(sent) = self.sent.front() {
            net.congestion.lost(
                net.now,
                sent.path,
                &Loss { bytes: sent.cost.into(), discarded: 0, sent: sent.time, cause: LossCause::Timeout },
            );
        }
    }

    /// Takes everything in flight as lost, though not to congestion.
    pub fn abandon_flight(&mut self, net: &mut Network<'_>) {
        for index in 0..self.sent.len() {
            if self.sent[index].is_in_flight() {
                self.lose(net, index, None);
            }
        }
        self.missing.clear();
        self.missing_deadline = None;
    }

    fn lose(&mut self, net: &mut Network<'_>, index: usize, cause: Option<LossCause>) {
        let sent = &mut self.sent[index];
        sent.fate = if cause.is_some() { Fate::Lost } else { Fate::Abandoned };
        self.lost += 1;
        self.in_flight -= 1;
        net.congestion.forgotten(sent.path, sent.cost.into());
        if let Some(cause) = cause {
            net.congestion.lost(
                net.now,
                sent.path,
                &Loss { bytes: sent.cost.into(), discarded: 0, sent: sent.time, cause },
            );
        }
        let before = self.unacked + index as u32 - 1;
        if self.rxt_psn.is_after(before) {
            self.rxt_psn = before;
        }
    }
}

/// When a missing packet counts as lost, if anything sent after it has arrived.
fn deadline(net: &Network<'_>, sent: &Sent, is_overtaken: bool) -> Option<Instant> {
    let (rtt, allowance) = (&net.congestion.rtt, net.arrivals.allowance);
    let path_rtt = net.congestion.paths[sent.path].rtt.max(rtt.smoothed);
    // Where switches spray, a source port is no path, and keeps no order.
    if is_overtaken && net.settings.path_mode != PathMode::Connection {
        return Some(if allowance == Nanos(0) { sent.time } else { sent.time + path_rtt + allowance });
    }
    let floor = Nanos::from(net.settings.platform.min_tail_probe) / 2;
    (net.arrivals.delivered > sent.order)
        .then(|| sent.time + (path_rtt * 3 / 2 + rtt.variation * 4).max(floor) + allowance)
}
