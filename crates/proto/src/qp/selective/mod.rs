//! The reliable connection of veRoCE: two PSN spaces each way, many paths, and selective retransmission.

mod placement;
mod requester;
mod responder;
mod responses;
mod scoreboard;
mod sender;
mod window;

use requester::Requester;
use responder::Responder;
use scoreboard::{Arrivals, Network};
use veroce_wire::{Header, Kind, Nak, Opcode, Psn, Syndrome};

use super::{Cx, Link, Queues, earliest};
use crate::congestion::{Congestion, Echo};
use crate::{Failure, Host, Incoming, Instant, Payload, Pool};

#[derive(Debug)]
pub(super) struct Selective {
    requester: Requester,
    responder: Responder,
    pub congestion: Congestion,
    arrivals: Arrivals,
    echo: Echo,
    /// Requests and responses take turns, a run at a time.
    responds_next: bool,
    /// When and from which port the latest burst left.
    last_burst: Option<(Instant, u16)>,
}

/// The parts that both roles share, borrowed apart from the roles.
macro_rules! network {
    ($self:ident, $cx:ident) => {
        &mut Network {
            now: $cx.now,
            settings: &$cx.link.settings,
            congestion: &mut $self.congestion,
            arrivals: &mut $self.arrivals,
        }
    };
}

impl Selective {
    /// `messages` is how many the MSNs take as already sent.
    pub fn new(expected: Psn, messages: u32) -> Self {
        Self {
            requester: Requester::new(Psn::default(), messages),
            responder: Responder::new(expected, messages),
            congestion: Congestion::default(),
            arrivals: Arrivals::default(),
            echo: Echo::default(),
            responds_next: false,
            last_burst: None,
        }
    }

    pub fn begin_sending(&mut self, first: Psn, messages: u32) {
        self.requester = Requester::new(first, messages);
    }

    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        queues: &mut Queues,
        packet: &Incoming<'_>,
    ) -> Result<(), Failure> {
        let (header, port) = (packet.header, packet.envelope.source_port);
        match header.bth.opcode.kind() {
            kind if kind.is_request() => {
                return self.responder.on_request(cx, (&mut queues.receives, &mut self.echo), packet);
            }
            Kind::Cnp => {
                cx.counters.cnps_received += 1;
                self.congestion.on_cnp(cx.now, port);
            }
            Kind::SlowPacket => {
                cx.counters.slow_signals_received += 1;
                self.congestion.on_slow_signal(cx.now, cx.link, port);
            }
            Kind::RttRequest => self.echo.on_probe(cx.now, port, header.rtt),
            Kind::RttResponse => self.congestion.on_probe(cx.now, header.rtt),
            kind => {
                self.congestion.begin_ack(header, port);
                let outcome = match kind {
                    Kind::Ack => self.requester.on_ack(cx, network!(self, cx), &mut queues.sends, header),
                    Kind::ResponseAck => {
                        self.responder.on_ack(cx, network!(self, cx), &mut queues.receives, header)
                    }
                    _ => self.requester.on_response(
                        cx,
                        network!(self, cx),
                        (&mut queues.sends, &mut self.echo),
                        packet,
                    ),
                };
                self.congestion.end_ack(cx.now);
                return outcome;
            }
        }
        Ok(())
    }

    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>, queues: &mut Queues) -> Result<bool, Failure> {
        for responds in [self.responds_next, !self.responds_next] {
            let port = if responds {
                self.responder.transmit(cx, network!(self, cx))?
            } else {
                self.requester.transmit(cx, network!(self, cx), &mut queues.sends)?
            };
            let Some(port) = port else { continue };
            self.responds_next = responds == self.congestion.is_mid_run();
            // Probes go between runs, and only while there is traffic to gain from them.
            while !self.congestion.is_mid_run()
                && let Some((from, rtt)) = self.congestion.due_probe(cx.now, cx.link)
            {
                cx.send(
                    from,
                    &Header { rtt, ..cx.header(Opcode::RTT_REQUEST, Psn::default()) },
                    Payload::NONE,
                );
            }
            self.last_burst = Some((cx.now, port));
            return Ok(true);
        }
        Ok(false)
    }

    #[inline]
    pub fn has_control(&self) -> bool {
        self.responder.owes_ack() || self.requester.responses.owes_ack() || self.echo.is_owed()
    }

    pub fn transmit_control(&mut self, cx: &mut Cx<'_, impl Host>) {
        let open_port = self.last_burst.filter(|(time, _)| *time == cx.now).map(|(_, port)| port);
        self.responder.acknowledge(cx, &mut self.echo, open_port);
        self.requester.responses.acknowledge(cx, &mut self.echo, open_port);
        self.echo.transmit(cx);
    }

    /// The last word in each space: what has been taken, or why no more is.
    pub fn last_ack(&self, cx: &Cx<'_, impl Host>, nak: Option<Nak>) -> [Option<Header>; 2] {
        let responses = &self.requester.responses;
        [
            self.responder.last_ack(cx, nak),
            responses.has_received.then(|| responses.header(cx, Syndrome::ACK)),
        ]
    }

    pub fn tidy(&mut self) {
        self.requester.tidy();
        self.responder.tidy();
        self.echo.tidy();
    }

    pub fn release(&mut self, pool: &mut Pool) {
        self.responder.release(pool);
    }

    #[inline]
    pub fn deadline(&self, link: &Link, queues: &Queues) -> Option<Instant> {
        let congestion = &self.congestion;
        earliest([
            self.requester.deadline(link, congestion, &queues.sends),
            self.responder.deadline(link, congestion),
            congestion.deadline(),
        ])
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>, queues: &Queues) -> Result<(), Failure> {
        self.congestion.on_timer(cx.now);
        self.responder.on_timer(cx, network!(self, cx));
        self.requester.on_timer(cx, network!(self, cx), &queues.sends)
    }
}
