//! The reliable connection of RoCEv1 and RoCEv2: one PSN space each way, and go-back-N.

mod requester;
mod responder;

use requester::Requester;
use responder::Responder;
use veroce_wire::{Header, Kind, Nak, Psn, Syndrome};

use super::echo::Echo;
use super::{Cx, Demand, Heard, Link, Queues, earliest};
use crate::peer::Peer;
use crate::{Failure, Host, Incoming, Instant};

#[derive(Debug)]
pub(super) struct GoBackN {
    requester: Requester,
    responder: Responder,
    echo: Echo,
    /// Requests and responses take turns, a run at a time.
    responds_next: bool,
}

impl GoBackN {
    pub fn new(expected: Psn) -> Self {
        Self {
            requester: Requester::new(Psn::default()),
            responder: Responder::new(expected),
            echo: Echo::default(),
            responds_next: false,
        }
    }

    pub fn begin_sending(&mut self, first: Psn) {
        self.requester = Requester::new(first);
    }

    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        queues: &mut Queues,
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        match packet.header.bth.opcode.kind() {
            Kind::Cnp => {
                cx.counters.cnps_received += 1;
                cx.peer.on_cnp(cx.now, packet.envelope.source_port);
            }
            kind if kind.is_request() => {
                self.echo.on_data(cx, packet, true);
                return self.responder.receive(cx, &mut queues.receives, packet);
            }
            _ => return self.requester.receive(cx, (&mut queues.sends, &mut self.echo), packet),
        }
        Ok(Heard::Taken)
    }

    pub fn expected(&self) -> Psn {
        self.responder.expected()
    }

    pub fn plain_ack(&self, cx: &Cx<'_, impl Host>) -> Option<Header> {
        (!self.responder.has_next()).then(|| self.responder.header(cx, Syndrome::ACK))
    }

    #[inline]
    pub fn demand(&mut self, link: &Link, queues: &Queues) -> Option<Demand> {
        if self.responder.has_next() || self.requester.has_probe(link, &queues.sends) {
            return Some(Demand::Unwindowed);
        }
        Demand::for_packets(self.requester.packets_ready(link, &queues.sends))
    }

    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>, queues: &mut Queues) -> Result<bool, Failure> {
        for responds in [self.responds_next, !self.responds_next] {
            let sent = if responds {
                self.responder.transmit(cx)?
            } else {
                self.requester.transmit(cx, &mut queues.sends)?
            };
            if sent {
                self.responds_next = responds == cx.peer.is_mid_run();
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn forget_flight(&mut self, peer: &mut Peer) {
        self.requester.forget_flight(peer);
    }

    #[inline]
    pub fn has_control(&self) -> bool {
        self.echo.is_owed() || self.responder.owes_ack()
    }

    pub fn transmit_control(&mut self, cx: &mut Cx<'_, impl Host>) {
        self.responder.acknowledge(cx, &mut self.echo);
        self.echo.transmit(cx);
    }

    /// The last word of a responder: what it has taken, or why it takes no more.
    pub fn last_ack(&self, cx: &Cx<'_, impl Host>, nak: Option<Nak>) -> [Option<Header>; 2] {
        [self.responder.last_ack(cx, nak), None]
    }

    pub fn tidy(&mut self) {
        self.requester.tidy();
        self.responder.tidy();
    }

    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer) -> Option<Instant> {
        earliest([self.requester.deadline(link, peer), self.responder.ack.deadline()])
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<(), Failure> {
        self.responder.ack.on_timer(cx.now);
        self.requester.on_timer(cx)
    }
}
