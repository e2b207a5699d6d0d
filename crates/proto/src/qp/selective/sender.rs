//! Sends one veRoCE PSN space's messages, and resends what its scoreboard and its timers call for.

use veroce_wire::assumed::RECEIVE_WINDOW;
use veroce_wire::{Header, Layout, Msn, Nak, Protocol, Psn, Syndrome};

use super::scoreboard::Scoreboard;
use crate::peer::{Burst, Load, Peer, cost};
use crate::qp::retry::Retry;
use crate::qp::{Cx, Heard, Link, earliest};
use crate::{Failure, Host, Incoming, Instant, Place, Violation};

/// The packets in flight once a receiver is ready again. It may have only a few receive requests.
const FIRST_TRICKLE: u32 = 4;
/// Each time that a packet is resent beyond so many, it gets one more copy. At 30% loss that adds 1% to what is sent.
const SINGLE_RESENDS: u8 = 3;
/// With so many copies, 30% loss takes a packet less than one time in a hundred.
const MOST_COPIES: u8 = 3;
/// The most requests in a flight that is sparse. Cards allow a QP this many Reads.
const SPARSE_FLIGHT: u32 = 16;

/// How one transmission of a packet differs from another.
#[derive(Clone, Copy, Debug)]
pub(super) struct Stamp {
    pub port: u16,
    pub ack_request: bool,
    pub retransmission: bool,
}

impl Stamp {
    #[inline]
    pub fn apply(self, header: &mut Header) -> &Header {
        (header.bth.ack_request, header.bth.retransmission) = (self.ack_request, self.retransmission);
        header
    }
}

/// A train that is ready to be sent.
pub(super) struct NewTrain {
    pub first: Header,
    pub packets: u32,
    pub payload: Place,
}

/// The requests or the responses that a space carries.
pub(super) trait Messages {
    /// Whether there is a packet that has not been sent before.
    fn has_next(&self, link: &Link) -> bool;

    /// Whether nothing waits for what has been taken to be acknowledged.
    fn is_patient(&self) -> bool {
        false
    }

    /// Takes that packet, and returns its message and its payload's length.
    fn take_next(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<Option<(Msn, u32)>, Failure>;

    /// Sends a packet that was taken, now or earlier.
    fn send(&mut self, cx: &mut Cx<'_, impl Host>, msn: Msn, psn: Psn, stamp: Stamp) -> Result<(), Failure>;

    /// How many of the next packets are in the middle of their message.
    fn middle_packets(&self) -> u32;

    /// Takes up to `most` of those as a train: as many as have their payload in one piece that passes its checks.
    fn take_train(&mut self, cx: &mut Cx<'_, impl Host>, psn: Psn, most: u32) -> Option<NewTrain>;

    /// What follows if the memory of the train that was taken last proves to be gone.
    fn on_gone(&mut self, violation: Violation) -> Failure;
}

/// What waits until aPSN + 1 is acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Hold {
    #[default]
    Nothing,
    /// After a timeout: the resending of the holes after it.
    Resends,
    /// After an RNR NAK or an error NAK, and when a responder has given up: everything.
    Everything,
}

#[derive(Debug, Default)]
pub(super) struct Sender {
    pub scoreboard: Scoreboard,
    pub retry: Retry,
    hold: Hold,
    /// Whether to send again, whatever the window says, aPSN + 1 and the last packet not seen to arrive.
    probes: [bool; 2],
    is_stopped: bool,
    /// It has timed out while the peer answered what other QPs sent later, so its flight is in no queue.
    is_left_out: bool,
    /// After an RNR NAK, the most packets in flight. It grows with each one that is acknowledged.
    trickle: Option<u32>,
}

impl Sender {
    pub fn new(first: Psn) -> Self {
        Self { scoreboard: Scoreboard::new(first), ..Self::default() }
    }

    #[inline]
    fn may_resend(&self) -> bool {
        self.scoreboard.lost() > 0
            && self.trickles(0)
            && match self.hold {
                Hold::Nothing => true,
                Hold::Resends => self.scoreboard.is_first_lost(),
                Hold::Everything => false,
            }
    }

    #[inline]
    fn may_extend(&self) -> bool {
        // A QP that has timed out leaves the window to those that are being answered.
        self.scoreboard.len() < RECEIVE_WINDOW
            && self.hold != Hold::Everything
            && self.retry.tries <= 1
            && !self.is_left_out
            && self.trickles(0)
    }

    #[inline]
    pub fn has_probe(&self) -> bool {
        self.probes != [false; 2]
    }

    /// The packets that are ready, given how many `new` ones there are.
    #[inline]
    pub fn packets_ready(&self, new: impl FnOnce() -> u32) -> u32 {
        let lost = if self.may_resend() { self.scoreboard.lost() } else { 0 };
        lost + if self.may_extend() { new() } else { 0 }
    }

    /// Whether a packet may follow those in flight and `more`.
    #[inline]
    fn trickles(&self, more: u32) -> bool {
        self.trickle.is_none_or(|most| self.scoreboard.in_flight() + more < most)
    }

    /// Sends a burst, and returns its port.
    #[inline]
    pub fn transmit(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        messages: &mut impl Messages,
    ) -> Result<Option<u16>, Failure> {
        while let Some(which) = self.probes.iter().position(|due| *due) {
            self.probes[which] = false;
            let psn =
                if which == 0 { Some(self.scoreboard.unacked()) } else { self.scoreboard.last_undelivered() };
            if let Some((psn, sent)) =
                psn.and_then(|psn| Some((psn, self.scoreboard.take_for_probe(cx, psn)?)))
            {
                let mut burst = cx.peer.open_for_probe(cx.now, cx.link);
                self.send(cx, messages, &mut burst, (psn, sent.msn, sent.cost.into()), true)?;
                // Heavy loss takes every other probe or its answer, and a QP has few tries unless others are answered.
                let is_pressing = sent.resends > 0 && !self.is_left_out;
                let copies = u8::from(is_pressing || self.is_lone_request(sent.cost.into()));
                self.copy(cx, messages, &mut burst, (psn, sent.msn, sent.cost.into()), copies)?;
                return Ok(cx.peer.close(cx.now, cx.link, &burst).then_some(burst.port));
            }
        }
        if !(self.may_resend() || self.may_extend() && messages.has_next(cx.link)) {
            return Ok(None);
        }
        let load = if self.scoreboard.in_flight() == 0 { Load::First } else { Load::Acknowledged };
        let Some(mut burst) = cx.peer.open(cx.now, cx.link, load) else { return Ok(None) };
        if self.scoreboard.len() == 0 {
            self.retry.restart(cx.now);
        } else if self.scoreboard.in_flight() == 0 {
            self.retry.resume(cx.now);
        }
        while burst.has_room() {
            if let Some((psn, sent)) = self.may_resend().then(|| self.scoreboard.take_lost(cx.now)).flatten()
            {
                self.send(cx, messages, &mut burst, (psn, sent.msn, sent.cost.into()), true)?;
                // The few packets that are lost again and again hold up everything behind them. Once nothing else
                // can be sent, their copies take only time in which the link would be idle.
                let has_work = self.may_extend() && messages.has_next(cx.link) || cx.peer.turn.is_followed;
                let copies = match has_work {
                    true => sent.resends.saturating_sub(SINGLE_RESENDS - 1),
                    false => sent.resends.saturating_mul(2),
                };
                let copies = copies.clamp(self.is_lone_request(sent.cost.into()).into(), MOST_COPIES);
                self.copy(cx, messages, &mut burst, (psn, sent.msn, sent.cost.into()), copies)?;
            } else if messages.middle_packets() > 1 && self.send_train(cx, messages, &mut burst)? {
                continue;
            } else if let Some((msn, len)) = if self.may_extend() { messages.take_next(cx)? } else { None } {
                let psn = self.scoreboard.unacked() + self.scoreboard.len();
                self.send(cx, messages, &mut burst, (psn, msn, cost(len)), false)?;
                // Where other QPs have work, the wait for a lost one leaves nothing idle.
                if self.scoreboard.has_lost_lately()
                    && self.is_lone_request(cost(len))
                    && !cx.peer.turn.is_followed
                {
                    self.copy(cx, messages, &mut burst, (psn, msn, cost(len)), 1)?;
                }
            } else {
                break;
            }
        }
        Ok(cx.peer.close(cx.now, cx.link, &burst).then_some(burst.port))
    }

    #[inline]
    fn send(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        messages: &mut impl Messages,
        burst: &mut Burst,
        (psn, msn, cost): (Psn, Msn, u32),
        retransmission: bool,
    ) -> Result<(), Failure> {
        let has_room = self.scoreboard.len() + 1 < RECEIVE_WINDOW;
        let is_wanted = self.may_resend() || has_room && messages.has_next(cx.link);
        let has_more = is_wanted && self.trickles(1);
        // An acknowledgment that nobody waits for would only slow the reply that carries it.
        burst.lingers = !is_wanted && !retransmission && cx.peer.rtt.is_known() && messages.is_patient();
        let position = burst.add(cost, has_more || burst.lingers);
        // The probes of a QP that nothing answers must not hold the window that it shares.
        let path = Some(burst.path()).filter(|_| !(self.is_left_out && position.is_probe));
        self.scoreboard.launch(cx, (psn, msn, cost), path, position);
        messages.send(cx, msn, psn, Stamp { port: burst.port, ack_request: position.asks, retransmission })
    }

    /// Whether a packet has no payload, and too few others about it to show its loss soon. A copy of it costs next to
    /// nothing, and a Read request may stand for megabytes.
    fn is_lone_request(&self, packet_cost: u32) -> bool {
        packet_cost == cost(0) && self.scoreboard.len() <= SPARSE_FLIGHT
    }

    /// Sends `copies` of the packet that has just left, if the path is long.
    fn copy(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        messages: &mut impl Messages,
        burst: &mut Burst,
        (psn, msn, cost): (Psn, Msn, u32),
        copies: u8,
    ) -> Result<(), Failure> {
        if cx.peer.rtt.least <= cx.link.settings.platform.min_rto.into() {
            return Ok(());
        }
        (0..copies).try_for_each(|_| {
            self.scoreboard.on_doubled(cx.now);
            burst.add_copy(cost);
            messages.send(cx, msn, psn, Stamp { port: burst.port, ack_request: false, retransmission: true })
        })
    }

    /// Sends the next packets as a train, and says whether they could go so.
    fn send_train(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        messages: &mut impl Messages,
        burst: &mut Burst,
    ) -> Result<bool, Failure> {
        if !self.may_extend() || self.trickle.is_some() {
            return Ok(false);
        }
        let (cost, psn) = (cost(cx.link.mtu.bytes()), self.scoreboard.unacked() + self.scoreboard.len());
        // The packet that fills the receiver's window has to ask for an acknowledgment.
        let most = burst.room_for(cost).min(RECEIVE_WINDOW - 1 - self.scoreboard.len());
        let train = (most > 1).then(|| messages.take_train(cx, psn, most)).flatten();
        let Some(NewTrain { mut first, packets, payload }) = train else { return Ok(false) };
        burst.lingers = false;
        let last = burst.add_train(cost, packets);
        self.scoreboard.launch_train(cx, (packets, first.msn, cost), burst.path(), last);
        first.bth.ack_request = last.asks;
        cx.send_train(burst.port, &first, packets, payload);
        cx.host.check_copied().map(|()| true).map_err(|violation| messages.on_gone(violation))
    }

    /// Takes everything before `end` as arrived.
    #[inline]
    pub fn acknowledge(&mut self, cx: &mut Cx<'_, impl Host>, end: Psn) {
        let count = end.distance_from(self.scoreboard.unacked());
        if self.scoreboard.acknowledge(cx, end) {
            self.trickle = self.trickle.map(|most| most + count).filter(|most| *most < RECEIVE_WINDOW);
            self.retry.advance(cx.now);
            (self.probes, self.is_left_out) = ([false; 2], false);
            if !self.is_stopped {
                self.hold = Hold::Nothing;
            }
        }
    }

    /// Reads an ACK, a SACK or a Packet Drop NAK. Of another NAK, it reads only that all before it has arrived.
    #[inline]
    pub fn on_ack(&mut self, cx: &mut Cx<'_, impl Host>, packet: &Incoming<'_>) -> Heard {
        let header = packet.header;
        let (psn, unacked) = (header.bth.psn, self.scoreboard.unacked());
        if !(unacked + self.scoreboard.len()).is_after(psn) {
            cx.counters.dropped_sequence += 1;
            return Heard::Refused;
        }
        if let Syndrome::Reserved(_) = header.aeth.syndrome {
            cx.counters.dropped_malformed += 1;
            return Heard::Refused;
        }
        self.is_left_out = false;
        cx.counters.becns_received += u64::from(header.bth.becn);
        cx.peer.begin_ack(header, packet.envelope.source_port);
        match header.aeth.syndrome {
            Syndrome::Ack(_) => self.acknowledge(cx, psn + 1),
            Syndrome::Nak(Nak::Sequence) => {
                cx.counters.drop_naks_received += 1;
                self.retry.restart(cx.now);
                self.scoreboard.on_trimmed(cx, psn);
                return Heard::Taken;
            }
            _ => self.acknowledge(cx, psn),
        }
        if header.bth.opcode.layout(Protocol::Veroce).contains(Layout::SACKETH) {
            if self.scoreboard.acknowledge_selectively(cx, &header.sack) {
                self.retry.restart(cx.now);
            } else if header.sack.len == 1 && header.sack.bitmap & 1 == 1 {
                let is_old = unacked.is_after(header.sack.start);
                self.scoreboard.on_duplicate(cx, header.sack.start, is_old);
                if is_old {
                    self.retry.postpone(cx.now);
                }
            }
        }
        self.scoreboard.find_losses(cx);
        Heard::Taken
    }

    /// aPSN + 1 found no receive request. What follows it may have found none either, and none of that is congestion.
    pub fn on_rnr(&mut self, cx: &mut Cx<'_, impl Host>, timer: u8) -> Result<(), Failure> {
        self.retry.on_rnr(cx, timer)?;
        self.trickle = Some(FIRST_TRICKLE);
        self.suspend(cx);
        Ok(())
    }

    fn suspend(&mut self, cx: &mut Cx<'_, impl Host>) {
        self.scoreboard.abandon_flight(cx);
        (self.hold, self.probes) = (Hold::Everything, [false; 2]);
    }

    /// Sends nothing more, and runs no timer, until `revive`.
    pub fn stop(&mut self, cx: &mut Cx<'_, impl Host>) {
        self.suspend(cx);
        self.is_stopped = true;
    }

    #[inline]
    pub fn revive(&mut self, now: Instant) {
        if std::mem::take(&mut self.is_stopped) {
            self.hold = Hold::Nothing;
            self.retry.restart(now);
        }
    }

    /// Whether it waits for an answer that only a timer can make up for.
    #[inline]
    pub fn is_waiting(&self) -> bool {
        self.scoreboard.len() > 0 && !self.is_stopped
    }

    #[inline]
    fn timeout(&self, link: &Link, peer: &Peer) -> Option<Instant> {
        // With only losses left, it is the window or the pace that it waits for.
        if !self.is_waiting() || self.may_resend() && self.scoreboard.in_flight() == 0 {
            return None;
        }
        let platform = &link.settings.platform;
        let wait = if self.retry.tries == 0 { peer.tail_probe(platform) } else { peer.rto(platform) };
        Some(self.retry.deadline(link, peer, wait))
    }

    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer) -> Option<Instant> {
        self.retry
            .rnr_until
            .or_else(|| earliest([self.scoreboard.missing_deadline, self.timeout(link, peer)]))
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<(), Failure> {
        if self.retry.rnr_ends(cx.now) {
            self.probes[0] = true;
        }
        if self.retry.rnr_until.is_some() {
            return Ok(());
        }
        if self.scoreboard.missing_deadline.is_some_and(|due| due <= cx.now) {
            self.scoreboard.find_losses(cx);
        }
        if self.timeout(cx.link, cx.peer).is_none_or(|due| due > cx.now) {
            return Ok(());
        }
        if self.retry.is_overtaken(cx.peer) {
            self.is_left_out = true;
            self.scoreboard.leave_window(cx);
        }
        if !self.retry.has_turn(cx) {
            return Ok(());
        }
        self.retry.expire(cx)?;
        cx.peer.rtt.on_timeout();
        // The last packet's arrival draws SACKs that show every hole before it.
        let last = self.scoreboard.last_undelivered().filter(|psn| *psn != self.scoreboard.unacked());
        let last = last.is_some() && self.hold != Hold::Everything;
        if self.retry.tries == 1 {
            if self.is_left_out || cx.peer.may_probe_tail(cx.now, &cx.link.settings.platform) {
                cx.counters.tail_probes += 1;
                self.probes = [!last, last];
            }
        } else {
            cx.counters.timeouts += 1;
            if !self.is_left_out {
                self.scoreboard.report_timeout(cx);
            }
            self.probes = [true, last];
            if self.hold == Hold::Nothing {
                self.hold = Hold::Resends;
            }
        }
        Ok(())
    }
}
