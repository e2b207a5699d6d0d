//! The go-back-N requester. It goes back to the very packet that was lost, also within a Read, and times
//! out on the measured round trip, as good cards do.

use std::collections::VecDeque;

use veroce_wire::{Kind, Nak, Psn, Syndrome, assumed::RECEIVE_WINDOW};

use crate::congestion::{Loss, LossCause};
use crate::peer::{Load, Packets, PathId, Peer, cost};
use crate::qp::access::{self, Places};
use crate::qp::echo::Echo;
use crate::qp::host_wait::WAITING_ACK_LAG;
use crate::qp::retry::Retry;
use crate::qp::send_queue::SendQueue;
use crate::qp::{Cx, Heard, Link, SHORT_PACKETS};
use crate::{Failure, Host, Incoming, Instant, Operation};

/// Nothing acknowledges a response, so the requester keeps responses within its window by asking for a long
/// Read in parts of this size. The parts start at multiples of it, so that a retry is the tail of an earlier request.
const READ_PART: u32 = 128 << 10;
/// The packets that go again from the second timeout in a row on. They ask as well as a window of them would.
const SILENT_FLIGHT: u32 = 4;

/// One PSN in flight: a request packet, or a response packet that was asked for.
#[derive(Debug)]
struct Flight {
    sent: Instant,
    cost: u16,
    /// It takes room in the peer's window.
    is_counted: bool,
    /// Its acknowledgment measures the round trip.
    is_timed: bool,
    is_resent: bool,
    /// It is the last PSN of a Read Request or an atomic.
    ends_fetch: bool,
}

#[derive(Debug)]
pub(super) struct Requester {
    /// The oldest PSN that is not acknowledged. `flight` runs from it to the next PSN to send.
    unacked: Psn,
    flight: VecDeque<Flight>,
    /// One past the highest PSN ever sent.
    high: Psn,
    /// The position in the send queue of the request that has the next PSN to send, or of one before it.
    cursor: usize,
    fetches: u32,
    /// It has gone back to `unacked`, so what still arrives out of sequence is from before that.
    has_gone_back: bool,
    /// The responder has thrown away what it is sending again, so it is the new copies that are answered.
    was_refused: bool,
    /// It has timed out while the peer answered what other QPs sent later, so one packet at a time is enough to ask.
    is_left_out: bool,
    retry: Retry,
}

impl Requester {
    pub fn new(first: Psn) -> Self {
        Self {
            unacked: first,
            flight: VecDeque::new(),
            high: first,
            cursor: 0,
            fetches: 0,
            has_gone_back: false,
            was_refused: false,
            is_left_out: false,
            retry: Retry::default(),
        }
    }

    pub fn tidy(&mut self) {
        self.flight.shrink_to_fit();
    }

    fn next(&self) -> Psn {
        self.unacked + self.flight.len() as u32
    }

    /// While it only asks whether its peer lives: with how many packets. They take no room in the shared window.
    #[inline]
    fn asking(&self) -> Option<u32> {
        if self.is_left_out { Some(1) } else { (self.retry.tries > 1).then_some(SILENT_FLIGHT) }
    }

    /// Whether a packet can go, apart from the congestion window.
    #[inline]
    fn has_next(&mut self, link: &Link, sends: &SendQueue) -> bool {
        let next = self.next();
        while sends
            .get(self.cursor)
            .is_some_and(|request| next.distance_from(request.first_psn) >= request.psns)
        {
            self.cursor += 1;
        }
        let is_ready = match sends.get(self.cursor) {
            Some(request) => !request.operation.fetches() || self.fetches < link.max_reads,
            None => sends.can_start(link),
        };
        is_ready
            && self.flight.len() < self.asking().unwrap_or(RECEIVE_WINDOW) as usize
            && self.retry.rnr_until.is_none()
    }

    /// Whether its next packet goes whatever the window and the pace say.
    #[inline]
    pub fn has_probe(&mut self, link: &Link, sends: &SendQueue) -> bool {
        self.is_left_out && self.has_next(link, sends)
    }

    /// The packets that are ready, counted only until there are more than a short message has.
    #[inline]
    pub fn packets_ready(&mut self, link: &Link, sends: &SendQueue) -> u32 {
        if !self.has_next(link, sends) {
            return 0;
        }
        let last = sends.get(sends.started().wrapping_sub(1));
        let started = last.map_or(0, |last| last.end_psn().distance_from(self.next()));
        self.asking().unwrap_or_else(|| started + sends.packets_ready(link, SHORT_PACKETS + 1))
    }

    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>, sends: &mut SendQueue) -> Result<bool, Failure> {
        if !self.has_next(cx.link, sends) {
            return Ok(false);
        }
        let load = if self.flight.is_empty() { Load::First } else { Load::Acknowledged };
        let probe = self.is_left_out.then(|| cx.peer.open_for_probe(cx.now, cx.link));
        let Some(mut burst) = probe.or_else(|| cx.peer.open(cx.now, cx.link, load)) else { return Ok(false) };
        if self.unacked == self.high {
            self.retry.restart(cx.now);
        } else if self.flight.is_empty() {
            self.retry.resume(cx.now);
        }
        let (mtu, is_counted) = (cx.link.mtu, self.asking().is_none());
        while burst.has_room()
            && self.has_next(cx.link, sends)
            && (self.cursor < sends.started() || sends.start(cx)?)
        {
            let (psn, position) = (self.next(), self.cursor);
            let Some(request) = sends.get(position) else { break };
            if request.operation.fetches() && self.fetches >= cx.link.max_reads {
                break;
            }
            let index = psn.distance_from(request.first_psn);
            let mut header = request.header(cx, index);
            let is_fetch = request.operation.fetches();
            if matches!(request.operation, Operation::Read(_)) {
                header.reth.len = header.reth.len.min(READ_PART - index * mtu.bytes() % READ_PART);
            }
            let psns =
                if header.bth.opcode.kind() == Kind::ReadRequest { mtu.packets(header.reth.len) } else { 1 };
            header.bth.retransmission = psn != self.high;
            let mut total = 0;
            for part in index..index + psns {
                let cost = cost(mtu.payload(request.len, part));
                self.flight.push_back(Flight {
                    sent: cx.now,
                    cost: cost as u16,
                    is_counted,
                    is_timed: false,
                    is_resent: false,
                    ends_fetch: false,
                });
                if is_counted {
                    cx.peer.launched(cx.now, burst.path(), Packets::of(1, cost));
                }
                total += cost;
            }
            self.fetches += u32::from(is_fetch);
            if self.next().is_after(self.high) {
                self.high = self.next();
            }
            // The responder hears nothing of what a Read brings back, so it is the requester that paces it.
            header.bth.ack_request = burst.add(total, !is_fetch && self.has_next(cx.link, sends)).asks;
            let first = self.flight.len() - psns as usize;
            self.flight[first].is_timed =
                header.bth.ack_request && (!header.bth.retransmission || self.was_refused);
            self.flight[first].is_resent = header.bth.retransmission;
            self.flight[first + psns as usize - 1].ends_fetch = is_fetch;
            let mut places = Places::new();
            match request.payload(cx, index, &mut places) {
                Ok(payload) => cx.send_data(burst.port, &header, payload),
                Err(failure) => return Err(sends.doom(position, failure)),
            }
            cx.host
                .check_copied()
                .map_err(|violation| sends.doom(position, Failure::SendMemory(violation)))?;
        }
        Ok(cx.peer.close(cx.now, cx.link, &burst))
    }

    /// Takes an acknowledgment or a response.
    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        (sends, echo): (&mut SendQueue, &mut Echo),
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        let header = packet.header;
        let psn = header.bth.psn;
        let is_old = self.unacked.is_after(psn);
        if psn.distance_from(self.unacked) >= self.high.distance_from(self.unacked) && !is_old {
            return Heard::refused(&mut cx.counters.dropped_sequence);
        }
        let is_response = header.bth.opcode.kind().is_response();
        let syndrome = if is_response { Syndrome::ACK } else { header.aeth.syndrome };
        if let Syndrome::Reserved(_) = syndrome {
            return Heard::refused(&mut cx.counters.dropped_malformed);
        }
        if is_response {
            echo.on_data(cx, packet, false);
        }
        cx.counters.becns_received += u64::from(header.bth.becn);
        cx.peer.begin_ack(header, packet.envelope.source_port);
        let outcome = if is_old {
            // Going back makes several duplicates, whether the first answer was late or lost. Those that a slow
            // Flush draws say nothing of the path.
            if psn + WAITING_ACK_LAG != self.unacked || !sends.is_flush_at(self.unacked) {
                cx.peer.rtt.on_duplicate(&cx.link.settings.platform, false);
            }
            self.retry.postpone(cx.now);
            cx.counters.dropped_duplicate += 1;
            Ok(())
        } else {
            self.take(cx, sends, packet, syndrome)
        };
        cx.peer.end_ack(cx.now);
        outcome.map(|()| Heard::Taken)
    }

    #[inline]
    fn take(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        packet: &Incoming<'_>,
        syndrome: Syndrome,
    ) -> Result<(), Failure> {
        let (psn, is_response) = (packet.header.bth.psn, packet.header.bth.opcode.kind().is_response());
        let is_ack = !is_response && matches!(syndrome, Syndrome::Ack(_));
        if !self.acknowledge(cx, sends, psn + u32::from(is_ack))? {
            // It speaks of a request after one whose response has not come, so that response is lost.
            cx.counters.dropped_sequence += u64::from(is_response);
            self.recover(cx);
            return Ok(());
        }
        match syndrome {
            _ if is_response => return self.place(cx, sends, packet),
            Syndrome::Rnr(timer) => {
                self.retry.on_rnr(cx, timer)?;
                self.go_back(cx.peer);
            }
            Syndrome::Nak(Nak::Sequence) => {
                cx.counters.drop_naks_received += 1;
                self.recover(cx);
            }
            Syndrome::Nak(nak) => return Err(Failure::Refused(nak)),
            _ => {}
        }
        Ok(())
    }

    /// Moves `unacked` up to `end`, but not past a response that is awaited. Returns whether it got there.
    #[inline]
    fn acknowledge(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        end: Psn,
    ) -> Result<bool, Failure> {
        while self.unacked != end {
            let Some(request) = sends.get(0).filter(|request| request.awaited == 0) else { return Ok(false) };
            let count = end.distance_from(self.unacked).min(request.end_psn().distance_from(self.unacked));
            self.advance(cx, sends, count)?;
        }
        Ok(true)
    }

    #[inline]
    fn advance(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        count: u32,
    ) -> Result<(), Failure> {
        for flight in self.flight.drain(..self.flight.len().min(count as usize)) {
            cx.peer.on_answer(cx.now, flight.sent);
            self.fetches -= u32::from(flight.ends_fetch);
            if flight.is_counted {
                cx.peer.delivered(PathId::default(), Packets::of(1, flight.cost.into()), flight.sent);
                // The first copy may only have been late, so a second shows no new least round trip.
                let rtt = cx.now.since(flight.sent);
                if flight.is_timed
                    && (!flight.is_resent || cx.peer.rtt.is_known() && rtt >= cx.peer.rtt.least)
                {
                    cx.peer.timed(PathId::default(), rtt);
                }
            }
        }
        self.unacked += count;
        (self.has_gone_back, self.is_left_out) = (false, false);
        self.retry.advance(cx.now);
        self.cursor = self.cursor.saturating_sub(sends.retire(cx, self.unacked)?.0);
        Ok(())
    }

    /// Places the response packet whose PSN is `unacked`.
    #[inline]
    fn place(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        packet: &Incoming<'_>,
    ) -> Result<(), Failure> {
        let Some(request) = sends.get(0) else { return Ok(()) };
        let index = self.unacked.distance_from(request.first_psn);
        let (mut original, mut places) = ([0; 8], Places::new());
        let Some(bytes) =
            request.response_bytes(cx.link.mtu, index, (packet.header, packet.payload), &mut original)
        else {
            cx.counters.dropped_malformed += 1;
            return Ok(());
        };
        request.locate_response(cx, index, bytes.len(), &mut places)?;
        access::pieces(&places, bytes).for_each(|(place, bytes)| cx.host.store(place, bytes));
        cx.host.check_copied().map_err(Failure::SendMemory)?;
        cx.count_accepted(packet.payload);
        sends.responses_arrived(0, 1);
        self.advance(cx, sends, 1)
    }

    /// The packet at `unacked` is lost.
    fn recover(&mut self, cx: &mut Cx<'_, impl Host>) {
        if !std::mem::replace(&mut self.has_gone_back, true) {
            self.report_loss(cx, LossCause::Hole);
            self.go_back(cx.peer);
            self.was_refused = true;
        }
    }

    fn report_loss(&self, cx: &mut Cx<'_, impl Host>, cause: LossCause) {
        if let Some(flight) = self.flight.front() {
            let (bytes, sent) = (flight.cost.into(), flight.sent);
            let discarded = self.flight.iter().skip(1).map(|flight| u64::from(flight.cost)).sum();
            cx.peer.lost(cx.now, PathId::default(), &Loss { bytes, discarded, sent, cause });
        }
    }

    /// Gives back the room that its flight takes in the peer's window, and goes on waiting for it.
    pub fn forget_flight(&mut self, peer: &mut Peer) {
        for flight in self.flight.iter_mut().filter(|flight| flight.is_counted) {
            flight.is_counted = false;
            peer.forgotten(PathId::default(), flight.cost.into());
        }
    }

    fn go_back(&mut self, peer: &mut Peer) {
        self.forget_flight(peer);
        self.flight.clear();
        (self.cursor, self.fetches, self.was_refused) = (0, 0, false);
    }

    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer) -> Option<Instant> {
        let timeout = || self.retry.deadline(link, peer, peer.rto(&link.settings.platform));
        self.retry.rnr_until.or_else(|| (!self.flight.is_empty()).then(timeout))
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<(), Failure> {
        if self.retry.rnr_ends(cx.now) || self.deadline(cx.link, cx.peer).is_none_or(|due| due > cx.now) {
            return Ok(());
        }
        self.is_left_out = self.retry.is_overtaken(cx.peer);
        if self.is_left_out {
            self.forget_flight(cx.peer);
            if !self.retry.has_turn(cx) {
                return Ok(());
            }
        }
        cx.counters.timeouts += 1;
        self.retry.expire(cx)?;
        self.retry.warn(cx);
        cx.peer.rtt.on_timeout();
        // If others are being answered, the silence is this QP's alone, and no sign of the network's state.
        if !self.is_left_out {
            self.report_loss(cx, LossCause::Timeout);
        }
        self.go_back(cx.peer);
        Ok(())
    }
}
