//! Sends one veRoCE PSN space's messages, and resends what its scoreboard and its timers call for.

use veroce_wire::assumed::RECEIVE_WINDOW;
use veroce_wire::{Header, Layout, Msn, Nak, Protocol, Psn, Syndrome};

use super::scoreboard::{Network, Scoreboard};
use crate::congestion::{Burst, Congestion, Load, cost};
use crate::qp::retry::Retry;
use crate::qp::{Cx, Link, earliest};
use crate::{Failure, Host, Instant};

/// The packets in flight once a receiver is ready again. It may have only a few receive requests.
const FIRST_TRICKLE: u32 = 4;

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
    /// After an RNR NAK, the most packets in flight. It grows with each one that is acknowledged.
    trickle: Option<u32>,
}

impl Sender {
    pub fn new(first: Psn) -> Self {
        Self { scoreboard: Scoreboard::new(first), ..Self::default() }
    }

    #[inline]
    fn may_resend(&self) -> bool {
        self.scoreboard.has_lost()
            && self.trickles(0)
            && match self.hold {
                Hold::Nothing => true,
                Hold::Resends => self.scoreboard.is_first_lost(),
                Hold::Everything => false,
            }
    }

    #[inline]
    fn may_extend(&self) -> bool {
        self.scoreboard.len() < RECEIVE_WINDOW && self.hold != Hold::Everything && self.trickles(0)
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
        net: &mut Network<'_>,
        messages: &mut impl Messages,
    ) -> Result<Option<u16>, Failure> {
        if let Some(which) = self.probes.iter().position(|due| *due) {
            self.probes[which] = false;
            let psn =
                if which == 0 { Some(self.scoreboard.unacked()) } else { self.scoreboard.last_undelivered() };
            if let Some((psn, sent)) =
                psn.and_then(|psn| Some((psn, self.scoreboard.take_for_probe(net, psn)?)))
            {
                let mut burst = net.congestion.open_for_probe(cx.now);
                self.send(cx, net, messages, &mut burst, (psn, sent.msn, sent.cost.into()), true)?;
                let port = burst.port;
                return Ok(net.congestion.close(cx.now, cx.link, burst).then_some(port));
            }
        }
        if !(self.may_resend() || self.may_extend() && messages.has_next(cx.link)) {
            return Ok(None);
        }
        let load = if self.may_resend() { Load::Resent } else { Load::New };
        let Some(mut burst) = net.congestion.open(cx.now, cx.link, load) else { return Ok(None) };
        if self.scoreboard.len() == 0 {
            self.retry.restart(cx.now);
        } else if !self.scoreboard.has_in_flight() {
            self.retry.resume(cx.now);
        }
        while burst.has_room() {
            if let Some((psn, sent)) = self.may_resend().then(|| self.scoreboard.take_lost(cx.now)).flatten()
            {
                self.send(cx, net, messages, &mut burst, (psn, sent.msn, sent.cost.into()), true)?;
            } else if let Some((msn, len)) = if self.may_extend() { messages.take_next(cx)? } else { None } {
                let psn = self.scoreboard.unacked() + self.scoreboard.len();
                self.send(cx, net, messages, &mut burst, (psn, msn, cost(len)), false)?;
            } else {
                break;
            }
        }
        let port = burst.port;
        Ok(net.congestion.close(cx.now, cx.link, burst).then_some(port))
    }

    #[inline]
    fn send(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        net: &mut Network<'_>,
        messages: &mut impl Messages,
        burst: &mut Burst,
        (psn, msn, cost): (Psn, Msn, u32),
        retransmission: bool,
    ) -> Result<(), Failure> {
        let has_room = self.scoreboard.len() + 1 < RECEIVE_WINDOW;
        let is_wanted = self.may_resend() || has_room && messages.has_next(cx.link);
        let has_more = is_wanted && self.trickles(1);
        // An acknowledgment that nobody waits for would only slow the reply that carries it.
        burst.lingers =
            !is_wanted && !retransmission && net.congestion.rtt.is_known() && messages.is_patient();
        let ack_request = burst.add(cost, has_more || burst.lingers);
        self.scoreboard.launch(net, psn, (msn, cost), burst.path(), ack_request);
        messages.send(cx, msn, psn, Stamp { port: burst.port, ack_request, retransmission })
    }

    /// Takes everything before `end` as arrived.
    #[inline]
    pub fn acknowledge(&mut self, net: &mut Network<'_>, end: Psn) {
        let count = end.distance_from(self.scoreboard.unacked());
        if self.scoreboard.acknowledge(net, end) {
            self.trickle = self.trickle.map(|most| most + count).filter(|most| *most < RECEIVE_WINDOW);
            self.retry.advance(net.now);
            self.probes = [false; 2];
            if !self.is_stopped {
                self.hold = Hold::Nothing;
            }
        }
    }

    /// Reads an ACK, a SACK or a Packet Drop NAK. Of another NAK, it reads only that all before it has arrived.
    #[inline]
    pub fn on_ack(&mut self, cx: &mut Cx<'_, impl Host>, net: &mut Network<'_>, header: &Header) {
        let (psn, unacked) = (header.bth.psn, self.scoreboard.unacked());
        cx.counters.becns_received += u64::from(header.bth.becn);
        match header.aeth.syndrome {
            Syndrome::Ack(_) => self.acknowledge(net, psn + 1),
            Syndrome::Rnr(_)
            | Syndrome::Nak(Nak::InvalidRequest | Nak::RemoteAccess | Nak::RemoteOperation) => {
                self.acknowledge(net, psn);
            }
            Syndrome::Nak(Nak::Sequence) => {
                cx.counters.drop_naks_received += 1;
                self.retry.restart(cx.now);
                return self.scoreboard.on_trimmed(net, psn);
            }
            Syndrome::Reserved(_) => return cx.counters.dropped_malformed += 1,
        }
        if header.bth.opcode.layout(Protocol::Veroce).contains(Layout::SACKETH) {
            if self.scoreboard.acknowledge_selectively(net, &header.sack) {
                self.retry.restart(cx.now);
            } else if header.sack.len == 1 && header.sack.bitmap & 1 == 1 {
                self.scoreboard.on_duplicate(net, header.sack.start, unacked.is_after(header.sack.start));
            }
        }
        self.scoreboard.find_losses(net);
    }

    /// aPSN + 1 found no receive request. What follows it may have found none either, and none of that is congestion.
    pub fn on_rnr(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        net: &mut Network<'_>,
        timer: u8,
    ) -> Result<(), Failure> {
        self.retry.on_rnr(cx, timer)?;
        self.trickle = Some(FIRST_TRICKLE);
        self.suspend(net);
        Ok(())
    }

    fn suspend(&mut self, net: &mut Network<'_>) {
        self.scoreboard.abandon_flight(net);
        (self.hold, self.probes) = (Hold::Everything, [false; 2]);
    }

    /// Sends nothing more, and runs no timer, until `revive`.
    pub fn stop(&mut self, net: &mut Network<'_>) {
        self.suspend(net);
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
    fn timeout(&self, link: &Link, congestion: &Congestion) -> Option<Instant> {
        // With only losses left, it is the window or the pace that it waits for.
        if !self.is_waiting() || self.may_resend() && !self.scoreboard.has_in_flight() {
            return None;
        }
        let (rtt, platform) = (&congestion.rtt, &link.settings.platform);
        let wait = if self.retry.tries == 0 { rtt.tail_probe(platform) } else { rtt.rto(platform) };
        Some(self.retry.deadline(link, wait))
    }

    #[inline]
    pub fn deadline(&self, link: &Link, congestion: &Congestion) -> Option<Instant> {
        self.retry
            .rnr_until
            .or_else(|| earliest([self.scoreboard.missing_deadline, self.timeout(link, congestion)]))
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>, net: &mut Network<'_>) -> Result<(), Failure> {
        if self.retry.rnr_ends(cx.now) {
            self.probes[0] = true;
        }
        if self.retry.rnr_until.is_some() {
            return Ok(());
        }
        if self.scoreboard.missing_deadline.is_some_and(|due| due <= cx.now) {
            self.scoreboard.find_losses(net);
        }
        if self.timeout(cx.link, net.congestion).is_none_or(|due| due > cx.now) {
            return Ok(());
        }
        self.retry.expire(cx.now, cx.link)?;
        net.congestion.rtt.on_timeout();
        // The last packet's arrival draws SACKs that show every hole before it.
        let last = self.scoreboard.last_undelivered().filter(|psn| *psn != self.scoreboard.unacked());
        let last = last.is_some() && self.hold != Hold::Everything;
        if self.retry.tries == 1 {
            cx.counters.tail_probes += 1;
            self.probes = [!last, last];
        } else {
            cx.counters.timeouts += 1;
            self.scoreboard.report_timeout(net);
            self.probes = [true, last];
            if self.hold == Hold::Nothing {
                self.hold = Hold::Resends;
            }
        }
        Ok(())
    }
}
