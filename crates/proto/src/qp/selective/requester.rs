//! The veRoCE requester: it sends in the request space, and places and acknowledges the response space.

use veroce_wire::{Header, Kind, Msn, Nak, Opcode, Psn, Syndrome};

use super::placement::Placement;
use super::sender::{Messages, NewTrain, Sender, Stamp};
use super::window::Window;
use crate::peer::Peer;
use crate::qp::access::{self, Places};
use crate::qp::echo::Echo;
use crate::qp::host_wait::{WAITING, WAITING_ACK_LAG};
use crate::qp::request::read_response_opcode;
use crate::qp::retry::{AckDue, Retry};
use crate::qp::send_queue::SendQueue;
use crate::qp::{Cx, Heard, Link, SHORT_PACKETS, earliest};
use crate::time::Nanos;
use crate::{Failure, Host, Incoming, IncomingTrain, Instant, Operation, Violation};

/// How many of its own timeouts a requester lets the responder have before it prompts it.
const PROMPT_AFTER: u64 = 4;

#[derive(Debug)]
pub(super) struct Requester {
    pub sender: Sender,
    /// The packets of the latest request to start that have not been sent.
    unsent: u32,
    pub responses: Window,
    placement: Placement,
    /// Runs while every request has arrived and a response is still awaited, so that a dead responder ends in an error.
    response_timer: Retry,
}

struct Requests<'a> {
    sends: &'a mut SendQueue,
    unsent: &'a mut u32,
}

impl Messages for Requests<'_> {
    #[inline]
    fn has_next(&self, link: &Link) -> bool {
        *self.unsent > 0 || self.sends.can_start(link)
    }

    #[inline]
    fn is_patient(&self) -> bool {
        *self.unsent == 0 && self.sends.is_patient()
    }

    #[inline]
    fn take_next(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<Option<(Msn, u32)>, Failure> {
        let starts = *self.unsent == 0;
        if starts && !self.sends.start(cx)? {
            return Ok(None);
        }
        let Some(request) = self.sends.get(self.sends.started().wrapping_sub(1)) else { return Ok(None) };
        *self.unsent = if starts { request.psns } else { *self.unsent } - 1;
        Ok(Some((request.msn, request.payload_len(cx.link.mtu, request.psns - 1 - *self.unsent))))
    }

    #[inline]
    fn send(&mut self, cx: &mut Cx<'_, impl Host>, msn: Msn, psn: Psn, stamp: Stamp) -> Result<(), Failure> {
        let Some(position) = self.sends.position_of(msn) else { return Ok(()) };
        let Some(request) = self.sends.get(position) else { return Ok(()) };
        let index = psn.distance_from(request.first_psn);
        let mut places = Places::new();
        match request.payload(cx, index, &mut places) {
            Ok(payload) => cx.send_data(stamp.port, stamp.apply(&mut request.header(cx, index)), payload),
            Err(failure) => return Err(self.sends.doom(position, failure)),
        }
        cx.host.check_copied().map_err(|violation| self.sends.doom(position, Failure::SendMemory(violation)))
    }

    #[inline]
    fn middle_packets(&self) -> u32 {
        self.unsent.saturating_sub(1)
    }

    #[inline]
    fn take_train(&mut self, cx: &mut Cx<'_, impl Host>, _psn: Psn, most: u32) -> Option<NewTrain> {
        let request = self.sends.get(self.sends.started().checked_sub(1)?)?;
        let index = request.psns - *self.unsent;
        let (packets, payload) = request.train_payload(cx, index, most.min(self.middle_packets()))?;
        *self.unsent -= packets;
        Some(NewTrain { first: request.header(cx, index), packets, payload })
    }

    fn on_gone(&mut self, violation: Violation) -> Failure {
        self.sends.doom(self.sends.started() - 1, Failure::SendMemory(violation))
    }
}

impl Requester {
    /// The response space starts at the requester's own first PSN.
    pub fn new(first: Psn, messages: u32) -> Self {
        let mut responses = Window::new(first, Msn::new(messages), [Opcode::ACK_RSP, Opcode::SACK_RSP]);
        responses.next_po = Header::UNKNOWN_PO;
        Self {
            sender: Sender::new(first),
            unsent: 0,
            responses,
            placement: Placement::default(),
            response_timer: Retry::default(),
        }
    }

    /// The packets that are ready, counted only until there are more than a short message has.
    #[inline]
    pub fn packets_ready(&self, link: &Link, sends: &SendQueue) -> u32 {
        self.sender.packets_ready(|| match self.unsent {
            0..=SHORT_PACKETS => self.unsent + sends.packets_ready(link, SHORT_PACKETS + 1),
            many => many,
        })
    }

    #[inline]
    pub fn transmit(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
    ) -> Result<Option<u16>, Failure> {
        self.sender.transmit(cx, &mut Requests { sends, unsent: &mut self.unsent })
    }

    #[inline]
    pub fn on_ack(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        let header = packet.header;
        let (psn, before) = (header.bth.psn, self.sender.scoreboard.unacked());
        if self.sender.on_ack(cx, packet) == Heard::Refused {
            return Ok(Heard::Refused);
        }
        let is_plain = header.bth.opcode == cx.link.opcode(Opcode::ACK)
            && matches!(header.aeth.syndrome, Syndrome::Ack(_));
        if psn + WAITING_ACK_LAG == before && header.aeth.syndrome == WAITING {
            self.sender.retry.postpone(cx.now);
        }
        // A responder that is busy with other QPs answers a prompt with a plain ACK.
        if self.sender.scoreboard.unacked() != before || self.response_timer.tries > 0 && is_plain {
            self.response_timer.restart(cx.now);
        }
        self.retire(cx, sends)?;
        let Some(position) =
            (header.aeth.syndrome != Syndrome::ACK).then(|| sends.position_holding(psn)).flatten()
        else {
            return Ok(Heard::Taken);
        };
        let failure = match header.aeth.syndrome {
            Syndrome::Rnr(timer) if psn == self.sender.scoreboard.unacked() => {
                self.sender.on_rnr(cx, timer).err()
            }
            Syndrome::Nak(nak) if nak != Nak::Sequence => Some(Failure::Refused(nak)),
            _ => None,
        };
        if let Some(failure) = failure {
            // Earlier Reads may still have responses on the way.
            sends.doom(position, failure);
            self.sender.stop(cx);
            self.response_timer.restart(cx.now);
        }
        self.retire(cx, sends).map(|()| Heard::Taken)
    }

    #[inline]
    fn retire(&mut self, cx: &mut Cx<'_, impl Host>, sends: &mut SendQueue) -> Result<(), Failure> {
        self.responses.msn += sends.retire(cx, self.sender.scoreboard.unacked())?.1;
        Ok(())
    }

    #[inline]
    pub fn on_response(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        (sends, echo): (&mut SendQueue, &mut Echo),
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        if let Some(heard) = self.responses.turn_away(cx, echo, packet) {
            return Ok(heard);
        }
        let header = packet.header;
        let (psn, opcode, mtu) = (header.bth.psn, header.bth.opcode, cx.link.mtu);
        let index = if opcode.position().starts() { 0 } else { header.po };
        let (mut original, mut places) = ([0; 8], Places::new());
        let found = sends.position_of(header.aeth.msn).and_then(|position| {
            let request = sends.get(position).filter(|request| request.awaited > 0)?;
            let bytes = request.response_bytes(mtu, index, (header, packet.payload), &mut original)?;
            let is_atomic = opcode.kind() == Kind::AtomicAck;
            (is_atomic || opcode == cx.link.opcode(read_response_opcode(index, mtu.packets(request.len))))
                .then_some((position, request, bytes))
        });
        let Some((position, request, bytes)) = found else {
            return Heard::refused(&mut cx.counters.dropped_malformed);
        };
        self.responses.hear(cx, echo, packet);
        // Reads and atomics run in order, so a response acknowledges its request and all before it.
        self.sender.acknowledge(cx, request.end_psn());
        let next = self.responses.next();
        let placed = request.locate_response(cx, index, bytes.len(), &mut places).and_then(|()| {
            access::pieces(&places, bytes)
                .for_each(|(place, bytes)| self.placement.store(cx, (psn, next), place, bytes, false));
            cx.host.check_copied().map_err(Failure::SendMemory)
        });
        if let Err(failure) = placed {
            // The requests before it have been done, and complete first.
            sends.doom(position, failure);
            return self.retire(cx, sends).map(|()| Heard::Taken);
        }
        self.responses.mark(cx, echo, packet);
        if psn == next {
            while self.responses.step() {}
            self.placement.forget_before(self.responses.next());
        }
        sends.responses_arrived(position, 1);
        cx.peer.responded = cx.now;
        self.response_timer.restart(cx.now);
        self.retire(cx, sends).map(|()| Heard::Taken)
    }

    /// Places a train of Read Responses, if they are the next and nothing about them is amiss.
    pub fn on_train(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        sends: &mut SendQueue,
        incoming: &IncomingTrain<'_>,
    ) -> Option<()> {
        let (train, first) = (&incoming.train, incoming.train.first);
        let position = sends.position_of(first.aeth.msn).filter(|_| self.responses.expects(train))?;
        let request =
            sends.get(position).filter(|request| matches!(request.operation, Operation::Read(_)))?;
        // Only a response that has begun is known to have acknowledged its request.
        let is_next = first.po > 0 && first.po == train.mtu.packets(request.len) - request.awaited;
        let mut places = Places::new();
        (is_next && train.packets < request.awaited).then_some(())?;
        request.locate_response(cx, first.po, train.payload_len() as usize, &mut places).ok()?;
        access::store_train(cx, incoming, &places)?;
        self.responses.pass_train(cx, train);
        sends.responses_arrived(position, train.packets);
        cx.peer.responded = cx.now;
        self.response_timer.restart(cx.now);
        Some(())
    }

    pub fn tidy(&mut self) {
        self.responses.tidy();
        self.placement.tidy();
        self.sender.scoreboard.tidy();
    }

    fn prompt_deadline(&self, link: &Link, peer: &Peer, sends: &SendQueue) -> Option<Instant> {
        let platform = &link.settings.platform;
        // While other QPs get responses, ours are most likely in line behind them, and prompts would only add load.
        let is_busy = peer.responded > self.response_timer.silent_since;
        let parts = if self.response_timer.tries == 0 { 2 } else { u64::from(link.retry_count) + 1 };
        let least = if is_busy { Nanos::from(platform.min_patience) / parts } else { Nanos(0) };
        let wait = || (peer.rto(platform) * PROMPT_AFTER).max(least);
        (sends.is_fetching() && !self.sender.is_waiting())
            .then(|| self.response_timer.deadline(link, peer, wait()))
    }

    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer, sends: &SendQueue) -> Option<Instant> {
        earliest([
            self.sender.deadline(link, peer),
            self.responses.ack.deadline(),
            self.prompt_deadline(link, peer, sends),
        ])
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>, sends: &SendQueue) -> Result<(), Failure> {
        self.responses.ack.on_timer(cx.now);
        self.sender.on_timer(cx)?;
        if self.sender.retry.tries > 0 {
            self.sender.retry.warn(cx);
        }
        if self.prompt_deadline(cx.link, cx.peer, sends).is_some_and(|due| due <= cx.now) {
            cx.counters.prompts_sent += 1;
            self.response_timer.expire(cx)?;
            self.response_timer.warn(cx);
            // Any packet wakes a responder that has given up.
            self.responses.ack = AckDue::Now;
            self.responses.answer_from(cx.peer.another_port(cx.now, cx.link));
        }
        Ok(())
    }
}
