//! The reliable connection of RoCEv1 and RoCEv2: one PSN space each way, and go-back-N.

mod requester;
mod responder;

use requester::Requester;
use responder::Responder;
use veroce_wire::{Header, Kind, Nak, Psn};

use super::{Cx, Link, Queues, earliest};
use crate::congestion::{Congestion, Echo};
use crate::{Failure, Host, Incoming, Instant};

#[derive(Debug)]
pub(super) struct GoBackN {
    requester: Requester,
    responder: Responder,
    pub congestion: Congestion,
    echo: Echo,
    /// Requests and responses take turns, a run at a time.
    responds_next: bool,
}

impl GoBackN {
    pub fn new(expected: Psn) -> Self {
        Self {
            requester: Requester::new(Psn::default()),
            responder: Responder::new(expected),
            congestion: Congestion::default(),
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
    ) -> Result<(), Failure> {
        match packet.header.bth.opcode.kind() {
            Kind::Cnp => {
                cx.counters.cnps_received += 1;
                self.congestion.on_cnp(cx.now, packet.envelope.source_port);
                Ok(())
            }
            kind if kind.is_request() => {
                self.echo.on_data(cx, packet, true);
                self.responder.receive(cx, &mut queues.receives, packet)
            }
            kind => {
                if kind.is_response() {
                    self.echo.on_data(cx, packet, false);
                }
                self.congestion.begin_ack(packet.header, packet.envelope.source_port);
                let outcome = self.requester.receive(cx, &mut queues.sends, &mut self.congestion, packet);
                self.congestion.end_ack(cx.now);
                outcome
            }
        }
    }

    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>, queues: &mut Queues) -> Result<bool, Failure> {
        for responds in [self.responds_next, !self.responds_next] {
            let sent = if responds {
                self.responder.transmit(cx, &mut self.congestion)?
            } else {
                self.requester.transmit(cx, &mut queues.sends, &mut self.congestion)?
            };
            if sent {
                self.responds_next = responds == self.congestion.is_mid_run();
                return Ok(true);
            }
        }
        Ok(false)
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
    pub fn deadline(&self, link: &Link) -> Option<Instant> {
        earliest([
            self.requester.deadline(link, &self.congestion),
            self.responder.ack.deadline(),
            self.congestion.deadline(),
        ])
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<(), Failure> {
        self.congestion.on_timer(cx.now);
        self.responder.ack.on_timer(cx.now);
        self.requester.on_timer(cx, &mut self.congestion)
    }
}
