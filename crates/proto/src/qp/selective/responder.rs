//! The veRoCE responder: it places requests as they arrive, and finishes them in order.
//!
//! Each packet goes through the same steps: window, numbering, length, resources and keys, placement, mark.
//! It is marked only once nothing can refuse it. The packet that ends a message then waits for its turn.

use std::collections::VecDeque;

use veroce_wire::{Header, Kind, Msn, Nak, Opcode, Psn, Reth, Syndrome};

use super::placement::Placement;
use super::responses::Responses;
use super::sender::Sender;
use super::window::Window;
use crate::peer::Peer;
use crate::qp::access::{self, Places, Refusal};
use crate::qp::answer::Answer;
use crate::qp::echo::Echo;
use crate::qp::receive_queue::ReceiveQueue;
use crate::qp::retry::AckDue;
use crate::qp::{Cx, Heard, Link, earliest, paging};
use crate::{
    Access, Failure, Host, Incoming, IncomingTrain, Instant, MAX_MESSAGE, MAX_READS, Ordering, Pool,
};

/// A requester may have had a whole set of responses whose acknowledgment was lost, and asked for as many again.
const MAX_RESPONSES: usize = 2 * MAX_READS as usize;

/// The last packet of a message, which arrived beyond a hole.
#[derive(Debug)]
struct Held {
    header: Header,
    payload_len: u32,
    /// The payload, if it is not placed yet.
    unplaced: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Responder {
    pub requests: Window,
    placement: Placement,
    /// In order of PSN.
    held: VecDeque<Held>,
    /// The earliest packet refused, which is NAKed only when it is aPSN + 1, and the XRC SRQ that it names.
    refused: Option<(Psn, Refusal, u32)>,
    owes_rnr: bool,
    /// Packet aPSN + 1 has failed for good, so nothing more is taken.
    is_failing: bool,
    /// Packet aPSN + 1, from when the host leaves that Flush for later until the QP takes it over.
    pub flush: Option<Box<Header>>,
    responses: Responses,
    pub sender: Sender,
}

impl Responder {
    /// Both spaces start at the requester's first PSN.
    pub fn new(first: Psn, messages: u32) -> Self {
        Self {
            requests: Window::new(first, Msn::new(messages), [Opcode::ACK, Opcode::SACK]),
            placement: Placement::default(),
            held: VecDeque::new(),
            refused: None,
            owes_rnr: false,
            is_failing: false,
            flush: None,
            responses: Responses::new(first, Msn::new(messages) + 1),
            sender: Sender::new(first),
        }
    }

    #[inline]
    pub fn on_request(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        (receives, echo): (&mut ReceiveQueue, &mut Echo),
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        if self.is_failing {
            return Heard::refused(&mut cx.counters.dropped_state);
        }
        if let Some(heard) = self.requests.turn_away(cx, echo, packet) {
            return Ok(heard);
        }
        if !self.is_well_numbered(cx.link, receives, packet.header, packet.payload) {
            return Heard::refused(&mut cx.counters.dropped_malformed);
        }
        self.take(cx, (receives, echo), packet)
    }

    #[inline]
    fn take(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        (receives, echo): (&mut ReceiveQueue, &mut Echo),
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        let (header, payload) = (packet.header, packet.payload);
        let psn = header.bth.psn;
        self.sender.revive(cx.now);
        self.requests.hear(cx, echo, packet);
        if let Err(refusal) = self.accept(cx, receives, header, payload) {
            if matches!(refusal, Refusal::Paging) {
                return Ok(Heard::Paging);
            }
            cx.counters.dropped_no_resource += u64::from(!matches!(refusal, Refusal::Fatal(_)));
            if self.refused.is_none_or(|(earliest, ..)| !psn.is_after(earliest)) {
                self.refused = Some((psn, refusal, header.xrc_srq));
            }
            if header.bth.ack_request && self.requests.ack != AckDue::No {
                self.requests.ack = AckDue::Now;
            }
            if psn == self.requests.next() {
                self.refuse_in_turn(cx, receives)?;
            }
            return Ok(Heard::Taken);
        }
        self.refused.take_if(|(refused, ..)| *refused == psn);
        self.requests.mark(cx, echo, packet);
        if psn != self.requests.next() {
            return Ok(Heard::Taken);
        }
        self.owes_rnr = false;
        let (mut outcome, mut xrc_srq) = (Ok(()), header.xrc_srq);
        if header.bth.opcode.position().ends() {
            outcome = self.finish(cx, receives, (header, payload), payload.len() as u32);
        } else {
            self.requests.next_po += 1;
        }
        while outcome.is_ok() && self.requests.step() {
            xrc_srq = self.held.front().map_or(xrc_srq, |held| held.header.xrc_srq);
            outcome = self.finish_held(cx, receives);
        }
        self.placement.forget_before(self.requests.next());
        if let Err(refusal) = outcome {
            self.requests.unmark_next();
            if matches!(refusal, Refusal::Flushing) {
                // It is counted when it is taken again.
                cx.counters.packets_received -= 1;
                return Ok(Heard::Flushing);
            }
            (self.refused, self.is_failing) = (Some((self.requests.next(), refusal, xrc_srq)), true);
        }
        self.refuse_in_turn(cx, receives).map(|()| Heard::Taken)
    }

    /// Places a train of a Send or a Write, if it is the next and nothing about it is amiss.
    pub fn on_train(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
        incoming: &IncomingTrain<'_>,
    ) -> Option<()> {
        let (train, first, len) = (&incoming.train, incoming.train.first, incoming.train.payload_len());
        let is_in_order = self.requests.expects(train)
            && self.refused.is_none()
            && !self.is_failing
            && self.is_well_numbered(cx.link, receives, first, incoming.payload(0))
            && first.po + train.packets <= MAX_MESSAGE / train.mtu.bytes();
        is_in_order.then_some(())?;
        receives.select(cx, first.xrc_srq).ok()?;
        let mut places = Places::new();
        if first.bth.opcode.kind() == Kind::Send {
            let ahead = first.rq_msn.distance_from(receives.msn) as usize;
            receives
                .locate(cx.host, ahead, (offset(cx.link, first).into(), len as usize), &mut places)
                .ok()?;
        } else {
            let reth = Reth { len, ..first.reth };
            (!paging::remote_awaits(cx, reth, Access::REMOTE_WRITE)).then_some(())?;
            places.push(access::write(cx, first, reth).ok()?);
        }
        access::store_train(cx, incoming, &places)?;
        self.sender.revive(cx.now);
        self.requests.pass_train(cx, train);
        self.requests.next_po += train.packets;
        self.owes_rnr = false;
        Some(())
    }

    /// Each message takes at least one PSN and at most one receive request, which bounds a packet's numbers.
    #[inline]
    fn is_well_numbered(
        &self,
        link: &Link,
        receives: &ReceiveQueue,
        header: &Header,
        payload: &[u8],
    ) -> bool {
        let opcode = header.bth.opcode;
        let packets_ahead = header.bth.psn.distance_from(self.requests.next());
        let messages_ahead = header.msn.distance_from(self.requests.msn + 1);
        let po = if opcode.position().starts() { 0 } else { header.po };
        let fits = match messages_ahead {
            0 => po == self.requests.next_po + packets_ahead,
            _ => messages_ahead.saturating_add(po) <= packets_ahead,
        };
        fits && po < MAX_MESSAGE / link.mtu.bytes()
            && (po > 0 || opcode.position().starts())
            && (opcode.kind() != Kind::Write || header.reth.len as usize == payload.len())
            && (!takes_receive(opcode)
                || header.rq_msn.distance_from(receives.msn_of(header.xrc_srq)) <= messages_ahead)
    }

    /// Checks a packet, places what need not wait, and holds what must.
    #[inline]
    fn accept(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let opcode = header.bth.opcode;
        let (psn, next) = (header.bth.psn, self.requests.next());
        let ends = opcode.position().ends();
        receives.select(cx, header.xrc_srq)?;
        let ahead = header.rq_msn.distance_from(receives.msn) as usize;
        access::check_payload_len(cx, header, payload.len())?;
        let mut places = Places::new();
        match opcode.kind() {
            Kind::Send => receives.locate(
                cx.host,
                ahead,
                (offset(cx.link, header).into(), payload.len()),
                &mut places,
            )?,
            Kind::Write => {
                places.push(access::write(cx, header, header.reth)?);
                if opcode.has_immediate() {
                    receives.claim(cx.host, ahead)?;
                }
            }
            _ if self.responses.len() >= MAX_RESPONSES => return Err(Refusal::Busy),
            // Their keys are checked in their turn, after any invalidation before them.
            _ => {}
        }
        let is_last_of_write = ends && opcode.kind() == Kind::Write;
        let waits = psn != next
            && (is_last_of_write && cx.link.settings.ordering == Ordering::Strict
                || opcode.kind() == Kind::AtomicWrite);
        if ends && psn != next {
            let unplaced = cx.host.pool().copy(if waits { payload } else { &[] }).ok_or(Refusal::Busy)?;
            let position = self.held.partition_point(|held| psn.is_after(held.header.bth.psn));
            self.held.insert(position, Held { header: *header, payload_len: payload.len() as u32, unplaced });
        }
        if !waits {
            for (place, bytes) in access::pieces(&places, payload) {
                self.placement.store(cx, (psn, next), place, bytes, is_last_of_write);
            }
            if let Err(violation) = cx.host.check_copied() {
                self.held.retain(|held| held.header.bth.psn != psn);
                let failure =
                    if opcode.kind() == Kind::Send { Failure::ReceiveMemory } else { Failure::RemoteAccess };
                return Err(failure(violation).into());
            }
        }
        Ok(())
    }

    /// Passes packet aPSN + 1, which arrived earlier.
    fn finish_held(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
    ) -> Result<(), Refusal> {
        let psn = self.requests.next();
        let is_due = self.held.front().is_some_and(|held| held.header.bth.psn == psn);
        let Some(held) = is_due.then(|| self.held.pop_front()).flatten() else {
            self.requests.next_po += 1;
            return Ok(());
        };
        let (header, unplaced) = (&held.header, &held.unplaced[..]);
        let outcome = receives.select(cx, header.xrc_srq).map_err(Refusal::from).and_then(|()| {
            if header.bth.opcode.kind() == Kind::Write && !unplaced.is_empty() {
                // The region may have gone while the packet waited.
                let place = access::write(cx, header, header.reth)?;
                self.placement.store(cx, (psn, psn), place, unplaced, true);
                cx.host.check_copied().map_err(Failure::RemoteAccess)?;
            }
            self.finish(cx, receives, (header, unplaced), held.payload_len)
        });
        cx.host.pool().give_back(held.unplaced);
        outcome
    }

    /// Ends the message whose last packet is aPSN + 1. Only an Atomic Write needs its `payload` here.
    #[inline]
    fn finish(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
        (header, payload): (&Header, &[u8]),
        payload_len: u32,
    ) -> Result<(), Refusal> {
        let opcode = header.bth.opcode;
        let is_in_order = header.msn == self.requests.msn + 1
            && offset(cx.link, header) / cx.link.mtu.bytes() == self.requests.next_po
            && (!takes_receive(opcode) || header.rq_msn == receives.msn);
        if !is_in_order {
            return Err(Failure::InvalidRequest("its MSN, RQMSN or packet offset is out of order").into());
        }
        if takes_receive(opcode) {
            receives.complete(cx, header, offset(cx.link, header) + payload_len, None)?;
        } else if opcode.kind().has_response() {
            let (psn, placement) = (header.bth.psn, &mut self.placement);
            let answer = Answer::execute(cx, (header, payload), self.responses.unanswered(), |cx, place| {
                placement.store(cx, (psn, psn), place, payload, true)
            })
            .inspect_err(|refusal| {
                self.flush = matches!(refusal, Refusal::Flushing).then(|| Box::new(*header))
            })?;
            self.responses.push(cx.link.mtu, header, answer);
        }
        self.requests.msn += 1;
        self.requests.next_po = 0;
        Ok(())
    }

    /// Acts on a refusal once its packet is aPSN + 1. An error also waits for the responses to earlier requests.
    #[inline]
    fn refuse_in_turn(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
    ) -> Result<(), Failure> {
        let Some((_, refusal, xrc_srq)) = self.refused.filter(|(psn, ..)| *psn == self.requests.next())
        else {
            return Ok(());
        };
        // It is the refused packet's queue that may be empty, or whose oldest request bears the failure.
        let has_queue = receives.select(cx, xrc_srq).is_ok();
        match refusal {
            Refusal::Fatal(failure) if self.responses.len() == 0 => return Err(failure),
            Refusal::Fatal(_) => self.is_failing = true,
            Refusal::NotReady => {
                self.owes_rnr = has_queue && receives.claim(cx.host, 0).is_err();
                self.refused = None;
            }
            Refusal::Busy | Refusal::Flushing | Refusal::Paging => {}
        }
        Ok(())
    }

    #[inline]
    pub fn on_ack(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        let before = self.sender.scoreboard.unacked();
        let is_in_line = self.packets_ready() > 0 && self.sender.scoreboard.in_flight() == 0
            || self.sender.retry.awaits_turn();
        if self.sender.on_ack(cx, packet) == Heard::Refused {
            return Ok(Heard::Refused);
        }
        self.sender.revive(cx.now);
        self.responses.retire(self.sender.scoreboard.unacked());
        // The requester is asking after responses that only wait for their turn, and must not take us for dead.
        if is_in_line && self.sender.scoreboard.unacked() == before {
            self.requests.ack = AckDue::Now;
        }
        self.refuse_in_turn(cx, receives).map(|()| Heard::Taken)
    }

    #[inline]
    pub fn packets_ready(&self) -> u32 {
        self.sender.packets_ready(|| {
            self.responses.next_psn().distance_from(self.sender.scoreboard.unacked())
                - self.sender.scoreboard.len()
        })
    }

    #[inline]
    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<Option<u16>, Failure> {
        let port = self.sender.transmit(cx, &mut self.responses)?;
        if self.responses.acknowledged.take().is_some_and(|psn| psn + 1 == self.requests.next())
            && !self.requests.has_hole()
        {
            self.requests.ack = AckDue::No;
        }
        Ok(port)
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.owes_rnr || self.requests.owes_ack()
    }

    pub fn acknowledge(&mut self, cx: &mut Cx<'_, impl Host>, echo: &mut Echo, open_port: Option<u16>) {
        if std::mem::take(&mut self.owes_rnr) {
            cx.counters.rnr_naks_sent += 1;
            self.requests.send_nak(cx, Syndrome::Rnr(cx.link.rnr_timer));
        }
        self.requests.acknowledge(cx, echo, open_port);
    }

    pub fn last_ack(&self, cx: &Cx<'_, impl Host>, nak: Option<Nak>) -> Option<Header> {
        let mut header = self.requests.header(cx, nak.map_or(Syndrome::ACK, Syndrome::Nak));
        header.bth.psn = self.responses.rejected.unwrap_or(header.bth.psn);
        (nak.is_some() || self.requests.has_received).then_some(header)
    }

    pub fn tidy(&mut self) {
        self.requests.tidy();
        self.placement.tidy();
        self.held.shrink_to_fit();
        self.responses.tidy();
        self.sender.scoreboard.tidy();
    }

    pub fn release(&mut self, pool: &mut Pool) {
        self.held.drain(..).for_each(|held| pool.give_back(held.unplaced));
    }

    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer) -> Option<Instant> {
        earliest([self.requests.ack.deadline(), self.sender.deadline(link, peer)])
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>) {
        self.requests.ack.on_timer(cx.now);
        // The requester may have all that it needs, and be gone. If not, its own timer reports the failure.
        if self.sender.on_timer(cx).is_err() {
            self.sender.stop(cx);
        }
    }
}

#[inline]
fn takes_receive(opcode: Opcode) -> bool {
    opcode.kind() == Kind::Send || opcode.has_immediate()
}

/// Where in its message a packet's payload starts.
#[inline]
fn offset(link: &Link, header: &Header) -> u32 {
    if header.bth.opcode.position().starts() { 0 } else { header.po * link.mtu.bytes() }
}
