//! The veRoCE requester: it sends in the request space, and places and acknowledges the response space.

use veroce_wire::{Header, Msn, Nak, Opcode, Psn, Syndrome};

use super::placement::Placement;
use super::scoreboard::Network;
use super::sender::{Messages, Sender, Stamp};
use super::window::Window;
use crate::congestion::{Congestion, Echo};
use crate::qp::access::{self, Places};
use crate::qp::request::read_response_opcode;
use crate::qp::retry::{AckDue, Retry};
use crate::qp::send_queue::SendQueue;
use crate::qp::{Cx, Link, earliest};
use crate::time::Nanos;
use crate::{Failure, Host, Incoming, Instant, Operation};

/// How many of its own timeouts a requester lets the responder have before it prompts it.
const PROMPT_AFTER: u64 = 4;

#[derive(Debug)]
pub(super) struct Requester {
    sender: Sender,
    /// The packets of the latest request to start that have not been sent.
    unsent: u32,
    pub responses: Window,
    placement: Placement,
    /// Runs while every request has arrived and a response is still awaited, so that a dead responder ends in an error.
    response_timer: Retry,
    /// The responder has answered a prompt with no response, so it lives and is busy with other QPs.
    is_queued: bool,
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
        Ok(())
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
            is_queued: false,
        }
    }

    #[inline]
    pub fn transmit(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        net: &mut Network<'_>,
        sends: &mut SendQueue,
    ) -> Result<Option<u16>, Failure> {
        self.sender.transmit(cx, net, &mut Requests { sends, unsent: &mut self.unsent })
    }

    #[inline]
    pub fn on_ack(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        net: &mut Network<'_>,
        sends: &mut SendQueue,
        header: &Header,
    ) -> Result<(), Failure> {
        let (psn, before) = (header.bth.psn, self.sender.scoreboard.unacked());
        let was_sent = (before + self.sender.scoreboard.len()).is_after(psn);
        if !was_sent {
            cx.counters.dropped_sequence += 1;
            return Ok(());
        }
        self.sender.on_ack(cx, net, header);
        if self.sender.scoreboard.unacked() != before {
            self.response_timer.restart(cx.now);
        } else if self.response_timer.tries > 0
            && header.bth.opcode == Opcode::ACK
            && header.aeth.syndrome == Syndrome::ACK
        {
            self.response_timer.restart(cx.now);
            self.is_queued = true;
        }
        self.retire(cx, sends)?;
        let Some(position) =
            (header.aeth.syndrome != Syndrome::ACK).then(|| sends.position_holding(psn)).flatten()
        else {
            return Ok(());
        };
        let failure = match header.aeth.syndrome {
            Syndrome::Rnr(timer) if psn == self.sender.scoreboard.unacked() => {
                self.sender.on_rnr(cx, net, timer).err()
            }
            Syndrome::Nak(nak) if nak != Nak::Sequence => Some(Failure::Refused(nak)),
            _ => None,
        };
        if let Some(failure) = failure {
            // Earlier Reads may still have responses on the way.
            sends.doom(position, failure);
            self.sender.stop(net);
            self.response_timer.restart(cx.now);
        }
        self.retire(cx, sends)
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
        net: &mut Network<'_>,
        (sends, echo): (&mut SendQueue, &mut Echo),
        packet: &Incoming<'_>,
    ) -> Result<(), Failure> {
        if !self.responses.admit(cx, echo, packet) {
            return Ok(());
        }
        let header = packet.header;
        let (psn, opcode, mtu) = (header.bth.psn, header.bth.opcode, cx.link.mtu);
        let index = if opcode.position().starts() { 0 } else { header.po };
        let (mut original, mut places) = ([0; 8], Places::new());
        let found = sends.position_of(header.aeth.msn).and_then(|position| {
            let request = sends.get(position).filter(|request| request.awaited > 0)?;
            let bytes = request.response_bytes(mtu, index, (header, packet.payload), &mut original)?;
            let is_read = matches!(request.operation, Operation::Read(_));
            (!is_read || opcode == read_response_opcode(index, mtu.packets(request.len)))
                .then_some((position, request, bytes))
        });
        let Some((position, request, bytes)) = found else {
            cx.counters.dropped_malformed += 1;
            return Ok(());
        };
        self.responses.hear(cx, echo, packet);
        // Reads and atomics run in order, so a response acknowledges its request and all before it.
        self.sender.acknowledge(net, request.end_psn());
        if let Err(failure) = request.locate_response(cx, index, bytes.len(), &mut places) {
            return Err(sends.doom(position, failure));
        }
        let next = self.responses.next();
        access::pieces(&places, bytes)
            .for_each(|(place, bytes)| self.placement.store(cx, (psn, next), place, bytes, false));
        self.responses.mark(cx, echo, packet);
        if psn == next {
            while self.responses.step() {}
            self.placement.forget_before(self.responses.next());
        }
        sends.response_arrived(position);
        self.is_queued = false;
        self.response_timer.restart(cx.now);
        self.retire(cx, sends)
    }

    pub fn tidy(&mut self) {
        self.responses.tidy();
        self.placement.tidy();
        self.sender.scoreboard.tidy();
    }

    fn prompt_deadline(&self, link: &Link, congestion: &Congestion, sends: &SendQueue) -> Option<Instant> {
        let platform = &link.settings.platform;
        let is_told = self.is_queued && self.response_timer.tries == 0;
        let least = if is_told { Nanos::from(platform.min_patience) / 2 } else { Nanos(0) };
        let wait = || (congestion.rtt.rto(platform) * PROMPT_AFTER).max(least);
        (sends.is_fetching() && !self.sender.is_waiting()).then(|| self.response_timer.deadline(link, wait()))
    }

    #[inline]
    pub fn deadline(&self, link: &Link, congestion: &Congestion, sends: &SendQueue) -> Option<Instant> {
        earliest([
            self.sender.deadline(link, congestion),
            self.responses.ack.deadline(),
            self.prompt_deadline(link, congestion, sends),
        ])
    }

    pub fn on_timer(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        net: &mut Network<'_>,
        sends: &SendQueue,
    ) -> Result<(), Failure> {
        self.responses.ack.on_timer(cx.now);
        self.sender.on_timer(cx, net)?;
        if self.sender.retry.tries > 0 {
            self.sender.retry.warn(cx);
        }
        if self.prompt_deadline(cx.link, net.congestion, sends).is_some_and(|due| due <= cx.now) {
            cx.counters.prompts_sent += 1;
            self.response_timer.expire(cx.now, cx.link)?;
            self.response_timer.warn(cx);
            // Any packet wakes a responder that has given up.
            self.responses.ack = AckDue::Now;
            let path = net.congestion.paths.another(cx.now);
            self.responses.answer_from(net.congestion.paths[path].port);
        }
        Ok(())
    }
}
