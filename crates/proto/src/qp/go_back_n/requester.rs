//! The go-back-N requester. It goes back to the very packet that was lost, also within a Read, and times
//! out on the measured round trip, as good cards do.

use std::collections::VecDeque;

use veroce_wire::{Kind, Nak, Psn, Syndrome, assumed::RECEIVE_WINDOW};

use crate::congestion::{Congestion, Load, Loss, LossCause, PathId, cost};
use crate::qp::access::{self, Places};
use crate::qp::retry::Retry;
use crate::qp::send_queue::SendQueue;
use crate::qp::{Cx, Link};
use crate::{Failure, Host, Incoming, Instant, Operation};

/// Nothing acknowledges a response, so the requester keeps responses within its window by asking for a long
/// Read in parts of this size. The parts start at multiples of it, so that a retry is the tail of an earlier request.
const READ_PART: u32 = 128 << 10;
/// The packets that go again from the second timeout in a row on. They ask as well as a window of them would.
const SILENT_FLIGHT: usize = 4;

/// One PSN in flight: a request packet, or a response packet that was asked for.
#[derive(Debug)]
struct Flight {
    sent: Instant,
    cost: u16,
    /// Its acknowledgment measures the round trip.
    is_timed: bool,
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
            retry: Retry::default(),
        }
    }

    pub fn tidy(&mut self) {
        self.flight.shrink_to_fit();
    }

    fn next(&self) -> Psn {
        self.unacked + self.flight.len() as u32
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
        let most = if self.retry.tries > 1 { SILENT_FLIGHT } else { RECEIVE_WINDOW as usize };
        is_ready && self.flight.len() < most && self.retry.rnr_until.is_none()
    }

    pub fn transmit(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        congestion: &mut Congestion,
    ) -> Result<bool, Failure> {
        if !self.has_next(cx.link, sends) {
            return Ok(false);
        }
        let load = if self.next() == self.high { Load::New } else { Load::Resent };
        let Some(mut burst) = congestion.open(cx.now, cx.link, load) else { return Ok(false) };
        if self.unacked == self.high {
            self.retry.restart(cx.now);
        } else if self.flight.is_empty() {
            self.retry.resume(cx.now);
        }
        let mtu = cx.link.mtu;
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
                    is_timed: false,
                    ends_fetch: false,
                });
                total += cost;
            }
            congestion.launched(burst.path(), total);
            self.fetches += u32::from(is_fetch);
            if self.next().is_after(self.high) {
                self.high = self.next();
            }
            // The responder paces what a Read brings back, so the request counts as the one packet that it is.
            header.bth.ack_request =
                burst.add(cost(request.payload_len(mtu, index)), !is_fetch && self.has_next(cx.link, sends));
            let first = self.flight.len() - psns as usize;
            self.flight[first].is_timed = header.bth.ack_request && !header.bth.retransmission;
            self.flight[first + psns as usize - 1].ends_fetch = is_fetch;
            let mut places = Places::new();
            match request.payload(cx, index, &mut places) {
                Ok(payload) => cx.send_data(burst.port, &header, payload),
                Err(failure) => return Err(sends.doom(position, failure)),
            }
        }
        Ok(congestion.close(cx.now, cx.link, burst))
    }

    /// Takes an acknowledgment or a response.
    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        congestion: &mut Congestion,
        packet: &Incoming<'_>,
    ) -> Result<(), Failure> {
        let header = packet.header;
        let psn = header.bth.psn;
        cx.counters.becns_received += u64::from(header.bth.becn);
        if psn.distance_from(self.unacked) >= self.high.distance_from(self.unacked) {
            let is_old = self.unacked.is_after(psn);
            if is_old {
                // Going back makes several duplicates, whether the first answer was late or lost.
                congestion.rtt.on_duplicate(&cx.link.settings.platform, false);
            }
            *if is_old { &mut cx.counters.dropped_duplicate } else { &mut cx.counters.dropped_sequence } += 1;
            return Ok(());
        }
        let is_response = header.bth.opcode.kind().is_response();
        let syndrome = if is_response { Syndrome::ACK } else { header.aeth.syndrome };
        if let Syndrome::Reserved(_) = syndrome {
            cx.counters.dropped_malformed += 1;
            return Ok(());
        }
        let is_ack = !is_response && matches!(syndrome, Syndrome::Ack(_));
        if !self.acknowledge(cx, sends, congestion, psn + u32::from(is_ack))? {
            // It speaks of a request after one whose response has not come, so that response is lost.
            cx.counters.dropped_sequence += u64::from(is_response);
            self.recover(cx, congestion);
            return Ok(());
        }
        match syndrome {
            _ if is_response => return self.place(cx, sends, congestion, packet),
            Syndrome::Rnr(timer) => {
                self.retry.on_rnr(cx, timer)?;
                self.go_back(congestion);
            }
            Syndrome::Nak(Nak::Sequence) => {
                cx.counters.drop_naks_received += 1;
                self.recover(cx, congestion);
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
        congestion: &mut Congestion,
        end: Psn,
    ) -> Result<bool, Failure> {
        while self.unacked != end {
            let Some(request) = sends.get(0).filter(|request| request.awaited == 0) else { return Ok(false) };
            let count = end.distance_from(self.unacked).min(request.end_psn().distance_from(self.unacked));
            self.advance(cx, sends, congestion, count)?;
        }
        Ok(true)
    }

    #[inline]
    fn advance(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        congestion: &mut Congestion,
        count: u32,
    ) -> Result<(), Failure> {
        for flight in self.flight.drain(..self.flight.len().min(count as usize)) {
            congestion.delivered(PathId::default(), flight.cost.into());
            self.fetches -= u32::from(flight.ends_fetch);
            if flight.is_timed {
                congestion.run_returned(cx.now, PathId::default(), cx.now.since(flight.sent));
            }
        }
        self.unacked += count;
        self.has_gone_back = false;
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
        congestion: &mut Congestion,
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
        cx.count_accepted(packet.payload);
        sends.response_arrived(0);
        self.advance(cx, sends, congestion, 1)
    }

    /// The packet at `unacked` is lost.
    fn recover(&mut self, cx: &mut Cx<'_, impl Host>, congestion: &mut Congestion) {
        if !std::mem::replace(&mut self.has_gone_back, true) {
            self.report_loss(cx.now, congestion, LossCause::Hole);
            self.go_back(congestion);
        }
    }

    fn report_loss(&self, now: Instant, congestion: &mut Congestion, cause: LossCause) {
        if let Some(flight) = self.flight.front() {
            let (bytes, sent) = (flight.cost.into(), flight.sent);
            let discarded = self.flight.iter().skip(1).map(|flight| u64::from(flight.cost)).sum();
            congestion.lost(now, PathId::default(), &Loss { bytes, discarded, sent, cause });
        }
    }

    fn go_back(&mut self, congestion: &mut Congestion) {
        self.flight.drain(..).for_each(|flight| congestion.forgotten(PathId::default(), flight.cost.into()));
        (self.cursor, self.fetches) = (0, 0);
    }

    #[inline]
    pub fn deadline(&self, link: &Link, congestion: &Congestion) -> Option<Instant> {
        let timeout = || self.retry.deadline(link, congestion.rtt.rto(&link.settings.platform));
        self.retry.rnr_until.or_else(|| (!self.flight.is_empty()).then(timeout))
    }

    pub fn on_timer(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        congestion: &mut Congestion,
    ) -> Result<(), Failure> {
        if self.retry.rnr_ends(cx.now) || self.deadline(cx.link, congestion).is_none_or(|due| due > cx.now) {
            return Ok(());
        }
        cx.counters.timeouts += 1;
        self.retry.expire(cx.now, cx.link)?;
        self.retry.warn(cx);
        congestion.rtt.on_timeout();
        self.report_loss(cx.now, congestion, LossCause::Timeout);
        self.go_back(congestion);
        Ok(())
    }
}
