//! The responses that a veRoCE responder owes, kept until the requester has acknowledged them.

use std::collections::VecDeque;

use veroce_wire::{Header, Msn, Opcode, Psn};

use super::sender::{Messages, NewTrain, Stamp};
use crate::qp::answer::Answer;
use crate::qp::{Cx, Link};
use crate::{Failure, Host, Mtu, Payload, Violation};

#[derive(Debug)]
struct Response {
    request_psn: Psn,
    request_msn: Msn,
    first_psn: Psn,
    packets: u32,
    answer: Answer,
}

#[derive(Debug)]
pub(super) struct Responses {
    queue: VecDeque<Response>,
    /// The MSN, in the response space, of the first in the queue.
    first_msn: Msn,
    next_psn: Psn,
    /// The position and the index of the next packet that has not been sent.
    cursor: (usize, u32),
    /// The request that the latest new response packet acknowledged.
    pub acknowledged: Option<Psn>,
    /// The request whose response could not be made.
    pub rejected: Option<Psn>,
}

impl Responses {
    pub fn new(first_psn: Psn, first_msn: Msn) -> Self {
        Self {
            queue: VecDeque::new(),
            first_msn,
            next_psn: first_psn,
            cursor: (0, 0),
            acknowledged: None,
            rejected: None,
        }
    }

    pub fn len(&self) -> usize {
        self.queue.len()
    }

    /// How many have packets that have not been sent once.
    pub fn unanswered(&self) -> usize {
        self.queue.len() - self.cursor.0
    }

    /// The PSN after that of its last packet.
    #[inline]
    pub fn next_psn(&self) -> Psn {
        self.next_psn
    }

    pub fn tidy(&mut self) {
        self.queue.shrink_to_fit();
    }

    pub fn push(&mut self, mtu: Mtu, request: &Header, answer: Answer) {
        let packets = answer.packets(mtu);
        self.queue.push_back(Response {
            request_psn: request.bth.psn,
            request_msn: request.msn,
            first_psn: self.next_psn,
            packets,
            answer,
        });
        self.next_psn += packets;
    }

    /// Drops the responses that lie wholly before `unacked`.
    #[inline]
    pub fn retire(&mut self, unacked: Psn) {
        while self.cursor.0 > 0
            && self.queue.front().is_some_and(|first| unacked.distance_from(first.first_psn) >= first.packets)
        {
            self.queue.pop_front();
            self.first_msn += 1;
            self.cursor.0 -= 1;
        }
    }
}

impl Messages for Responses {
    #[inline]
    fn has_next(&self, _link: &Link) -> bool {
        self.cursor.0 < self.queue.len()
    }

    #[inline]
    fn take_next(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<Option<(Msn, u32)>, Failure> {
        let (position, index) = self.cursor;
        let Some(response) = self.queue.get(position) else { return Ok(None) };
        self.cursor = if index + 1 == response.packets { (position + 1, 0) } else { (position, index + 1) };
        self.acknowledged = Some(response.request_psn);
        let len = cx.link.mtu.payload(response.answer.payload_len(), index);
        Ok(Some((self.first_msn + position as u32, len)))
    }

    #[inline]
    fn send(&mut self, cx: &mut Cx<'_, impl Host>, msn: Msn, psn: Psn, stamp: Stamp) -> Result<(), Failure> {
        let Some(response) = self.queue.get(msn.distance_from(self.first_msn) as usize) else {
            return Ok(());
        };
        let index = psn.distance_from(response.first_psn);
        let mut header = cx.header(Opcode::ATOMIC_ACK, psn);
        stamp.apply(&mut header);
        (header.msn, header.aeth.msn, header.po) = (msn, response.request_msn, index);
        let place = match response.answer.packet(cx, index, &mut header) {
            Ok(place) => place,
            // The region is gone, but the requester may have the data. If so, the bare header draws its
            // acknowledgment; if not, it drops the header, and its own timer ends the Read.
            Err(_) if stamp.retransmission => None,
            Err(failure) => {
                self.rejected = Some(response.request_psn);
                return Err(failure);
            }
        };
        cx.send_data(stamp.port, &header, Payload::Places(place.as_slice()));
        if let (Err(violation), false) = (cx.host.check_copied(), stamp.retransmission) {
            self.rejected = Some(response.request_psn);
            return Err(Failure::RemoteAccess(violation));
        }
        Ok(())
    }

    #[inline]
    fn middle_packets(&self) -> u32 {
        let (position, index) = self.cursor;
        self.queue.get(position).filter(|_| index > 0).map_or(0, |response| response.packets - index - 1)
    }

    #[inline]
    fn take_train(&mut self, cx: &mut Cx<'_, impl Host>, psn: Psn, most: u32) -> Option<NewTrain> {
        let ((position, index), packets) = (self.cursor, most.min(self.middle_packets()));
        let response = self.queue.get(position)?;
        let mut first = cx.header(Opcode::READ_RESPONSE_MIDDLE, psn);
        (first.msn, first.aeth.msn, first.po) =
            (self.first_msn + position as u32, response.request_msn, index);
        let payload = response.answer.payload(cx, index, packets).ok()??;
        (self.cursor.1, self.acknowledged) = (index + packets, Some(response.request_psn));
        Some(NewTrain { first, packets, payload })
    }

    fn on_gone(&mut self, violation: Violation) -> Failure {
        self.rejected = self.queue.get(self.cursor.0).map(|response| response.request_psn);
        Failure::RemoteAccess(violation)
    }
}
