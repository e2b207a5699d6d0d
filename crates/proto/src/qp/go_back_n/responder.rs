//! The go-back-N responder. It takes packets only in sequence, and answers in the order of the requests.

use std::collections::VecDeque;

use veroce_wire::{Aeth, Header, Kind, Msn, Nak, Opcode, Psn, Syndrome};

use crate::peer::cost;
use crate::qp::access::{self, Refusal};
use crate::qp::answer::Answer;
use crate::qp::assembler::{Assembler, OUT_OF_ORDER};
use crate::qp::echo::Echo;
use crate::qp::receive_queue::ReceiveQueue;
use crate::qp::retry::AckDue;
use crate::qp::{Cx, Heard};
use crate::{Access, Failure, Host, Incoming, MAX_READS, Payload};

#[derive(Debug)]
struct Response {
    first_psn: Psn,
    packets: u32,
    sent: u32,
    msn: Msn,
    answer: Answer,
    is_repeat: bool,
}

#[derive(Debug)]
pub(super) struct Responder {
    expected: Psn,
    /// The last complete message.
    msn: Msn,
    has_received: bool,
    assembler: Assembler,
    responses: VecDeque<Response>,
    /// The answers to the latest atomics, Atomic Writes and Flushes, to replay for duplicates.
    replays: VecDeque<(Psn, Answer)>,
    pub ack: AckDue,
    /// The NAK that is owed for `expected`.
    nak: Option<Syndrome>,
    /// `expected` has drawn its one NAK.
    has_refused: bool,
    /// What the QP fails with, once the responses to earlier requests are out.
    failure: Option<Failure>,
    /// The PSN of a response that could not be made, which the QP's last NAK then carries.
    rejected_psn: Option<Psn>,
}

impl Responder {
    pub fn new(expected: Psn) -> Self {
        Self {
            expected,
            msn: Msn::new(0),
            has_received: false,
            assembler: Assembler::Idle,
            responses: VecDeque::new(),
            replays: VecDeque::new(),
            ack: AckDue::No,
            nak: None,
            has_refused: false,
            failure: None,
            rejected_psn: None,
        }
    }

    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        let header = packet.header;
        if header.bth.psn.is_after(self.expected) {
            cx.counters.dropped_sequence += 1;
            if !std::mem::replace(&mut self.has_refused, true) {
                self.nak = Some(Syndrome::Nak(Nak::Sequence));
            }
        } else if header.bth.psn != self.expected {
            cx.counters.dropped_duplicate += 1;
            self.repeat(cx, header);
        } else if self.failure.is_none() {
            match self.execute(cx, receives, packet) {
                Ok(psns) => {
                    cx.count_accepted(packet.payload);
                    self.expected += psns;
                    (self.nak, self.has_refused, self.has_received) = (None, false, true);
                }
                Err(Refusal::NotReady) => {
                    cx.counters.dropped_no_resource += 1;
                    (self.nak, self.has_refused) = (Some(Syndrome::Rnr(cx.link.rnr_timer)), true);
                }
                Err(Refusal::Flushing) => {
                    self.nak = None;
                    return Ok(Heard::Flushing);
                }
                Err(Refusal::Paging) => {
                    self.nak = None;
                    return Ok(Heard::Paging);
                }
                Err(Refusal::Busy) => cx.counters.dropped_no_resource += 1,
                Err(Refusal::Fatal(failure)) if self.responses.is_empty() => return Err(failure),
                Err(Refusal::Fatal(failure)) => {
                    (self.failure, self.nak, self.has_refused) = (Some(failure), None, true)
                }
            }
        }
        Ok(Heard::Taken)
    }

    /// Executes the expected packet, and returns the PSNs that it takes.
    #[inline]
    fn execute(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
        packet: &Incoming<'_>,
    ) -> Result<u32, Refusal> {
        let header = packet.header;
        let opcode = header.bth.opcode;
        if !receives.is_at(header.xrc_srq) && self.assembler != Assembler::Idle {
            return Err(Failure::InvalidRequest("the packets of one message name different XRC SRQs").into());
        }
        receives.select(cx, header.xrc_srq)?;
        let answer = match opcode.kind() {
            Kind::Send | Kind::Write => {
                self.assembler.accept(cx, receives, header, packet.payload)?;
                self.msn += u32::from(opcode.position().ends());
                self.ack.owe(cx, header.bth.ack_request);
                return Ok(1);
            }
            _ if self.assembler != Assembler::Idle => return Err(OUT_OF_ORDER.into()),
            _ if self.responses.len() >= MAX_READS.into() => return Err(Refusal::Busy),
            _ => Answer::execute(cx, (header, packet.payload), self.unanswered(), |cx, place| {
                cx.host.store_last(place, packet.payload)
            })?,
        };
        if opcode.kind() != Kind::ReadRequest {
            if self.replays.len() == MAX_READS.into() {
                self.replays.pop_front();
            }
            self.replays.push_back((header.bth.psn, answer));
        }
        self.msn += 1;
        // The response acknowledges everything before it.
        self.ack = AckDue::No;
        Ok(self.respond(cx, header.bth.psn, answer, false))
    }

    /// The requests whose first response is not yet out. A repeat's may have reached the requester after all.
    fn unanswered(&self) -> usize {
        self.responses.iter().filter(|response| !response.is_repeat).count()
    }

    fn respond(&mut self, cx: &Cx<'_, impl Host>, first_psn: Psn, answer: Answer, is_repeat: bool) -> u32 {
        let packets = answer.packets(cx.link.mtu);
        self.responses.push_back(Response { first_psn, packets, sent: 0, msn: self.msn, answer, is_repeat });
        packets
    }

    /// A duplicate is acknowledged but not executed again, except that a Read is read again.
    fn repeat(&mut self, cx: &mut Cx<'_, impl Host>, header: &Header) {
        let psn = header.bth.psn;
        let answer = match header.bth.opcode.kind() {
            Kind::Send | Kind::Write => return self.ack.owe(cx, header.bth.ack_request),
            Kind::ReadRequest => {
                let was_asked = cx.link.mtu.packets(header.reth.len) <= self.expected.distance_from(psn);
                let is_allowed = was_asked
                    && access::select_xrc_srq(cx, header.xrc_srq).is_ok()
                    && access::remote(cx, header.reth, Access::REMOTE_READ).is_ok();
                is_allowed.then_some(Answer::Read(header.reth, header.xrc_srq))
            }
            _ => self.replays.iter().rfind(|(saved, _)| *saved == psn).map(|(_, answer)| *answer),
        };
        let is_coming = |response: &Response| response.first_psn + response.sent == psn;
        if let Some(answer) = answer.filter(|_| !self.responses.iter().any(is_coming)) {
            // The requester has gone back, and will ask again for everything after this.
            self.responses.retain(|response| !(response.first_psn + response.packets).is_after(psn));
            if self.responses.len() < MAX_READS.into() {
                self.respond(cx, psn, answer, true);
            }
        }
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }

    /// Whether `transmit` has a response to send, or a failure to report.
    #[inline]
    pub fn has_next(&self) -> bool {
        !self.responses.is_empty() || self.failure.is_some()
    }

    /// Sends a burst of responses.
    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<bool, Failure> {
        if self.responses.is_empty() {
            return self.failure.map_or(Ok(false), Err);
        }
        let Some(mut burst) = cx.peer.open_for_responses(cx.now, cx.link) else {
            return Ok(false);
        };
        while burst.has_room()
            && let Some(response) = self.responses.front_mut()
        {
            let mut header = cx.header(Opcode::ATOMIC_ACK, response.first_psn + response.sent);
            header.aeth.msn = response.msn;
            header.bth.retransmission = response.is_repeat;
            let place = match response.answer.packet(cx, response.sent, &mut header) {
                Ok(place) => place,
                // The requester may have had all this before its region went.
                Err(_) if response.is_repeat => {
                    self.responses.pop_front();
                    continue;
                }
                Err(failure) => {
                    self.rejected_psn = Some(header.bth.psn);
                    return Err(failure);
                }
            };
            response.sent += 1;
            if response.sent == response.packets {
                self.responses.pop_front();
            }
            burst.add(cost(place.map_or(0, |place| place.len)), !self.responses.is_empty());
            cx.send_data(burst.port, &header, Payload::Places(place.as_slice()));
            if let (Err(violation), false) = (cx.host.check_copied(), header.bth.retransmission) {
                self.rejected_psn = Some(header.bth.psn);
                return Err(Failure::RemoteAccess(violation));
            }
        }
        Ok(cx.peer.close(cx.now, cx.link, &burst))
    }

    /// An acknowledgment that overtook a response would tell the requester that the response was lost.
    #[inline]
    pub fn owes_ack(&self) -> bool {
        (self.ack == AckDue::Now || self.nak.is_some()) && self.responses.is_empty()
    }

    pub fn acknowledge(&mut self, cx: &mut Cx<'_, impl Host>, echo: &mut Echo) {
        if !self.owes_ack() {
            return;
        }
        let syndrome = self.nak.take().unwrap_or(Syndrome::ACK);
        let mut header = self.header(cx, syndrome);
        echo.mark(&mut header);
        cx.counters.acks_sent += 1;
        cx.counters.rnr_naks_sent += u64::from(matches!(syndrome, Syndrome::Rnr(_)));
        cx.counters.drop_naks_sent += u64::from(matches!(syndrome, Syndrome::Nak(_)));
        self.ack = AckDue::No;
        cx.send(cx.link.envelope.source_port, &header, Payload::NONE);
    }

    pub fn tidy(&mut self) {
        self.responses.shrink_to_fit();
    }

    pub fn last_ack(&self, cx: &Cx<'_, impl Host>, nak: Option<Nak>) -> Option<Header> {
        (nak.is_some() || self.has_received)
            .then(|| self.header(cx, nak.map_or(Syndrome::ACK, Syndrome::Nak)))
    }

    pub fn header(&self, cx: &Cx<'_, impl Host>, syndrome: Syndrome) -> Header {
        let psn = if syndrome == Syndrome::ACK {
            self.expected - 1
        } else {
            self.rejected_psn.unwrap_or(self.expected)
        };
        Header { aeth: Aeth { syndrome, msn: self.msn }, ..cx.header(Opcode::ACK, psn) }
    }
}
