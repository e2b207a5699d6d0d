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
use veroce_wire::{Header, Kind, Nak, Opcode, Psn, RttEth, Syndrome};

use super::{Cx, Demand, Heard, Link, Queues, earliest};
use crate::peer::Peer;
use crate::qp::echo::Echo;
use crate::{Failure, Host, Incoming, IncomingTrain, Instant, Payload, Pool, Train};

#[derive(Debug)]
pub(super) struct Selective {
    requester: Requester,
    responder: Responder,
    echo: Echo,
    /// Requests and responses take turns, a run at a time.
    responds_next: bool,
    /// When and from which port the latest burst left.
    last_burst: Option<(Instant, u16)>,
}

impl Selective {
    /// `messages` is how many the MSNs take as already sent.
    pub fn new(expected: Psn, messages: u32) -> Self {
        Self {
            requester: Requester::new(Psn::default(), messages),
            responder: Responder::new(expected, messages),
            echo: Echo::default(),
            responds_next: false,
            last_burst: None,
        }
    }

    pub fn expected(&self) -> Psn {
        self.responder.requests.next()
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
    ) -> Result<Heard, Failure> {
        let (header, port) = (packet.header, packet.envelope.source_port);
        let arrived = || cx.now.minus(packet.waited.into());
        match header.bth.opcode.kind() {
            kind if kind.is_request() => {
                return self.responder.on_request(cx, (&mut queues.receives, &mut self.echo), packet);
            }
            Kind::Cnp => {
                cx.counters.cnps_received += 1;
                cx.peer.on_cnp(cx.now, port);
            }
            Kind::SlowPacket => {
                cx.counters.slow_signals_received += 1;
                cx.peer.on_slow_signal(cx.now, cx.link, port);
            }
            Kind::RttRequest => self.echo.on_probe(arrived(), port, header.rtt),
            Kind::RttResponse => {
                if !cx.peer.on_probe(cx.now, arrived(), cx.link, header.rtt) {
                    return Heard::refused(&mut cx.counters.dropped_malformed);
                }
            }
            kind => {
                let outcome = match kind {
                    Kind::Ack => self.requester.on_ack(cx, &mut queues.sends, packet),
                    Kind::ResponseAck => self.responder.on_ack(cx, &mut queues.receives, packet),
                    _ => self.requester.on_response(cx, (&mut queues.sends, &mut self.echo), packet),
                };
                cx.peer.end_ack(cx.now);
                return outcome;
            }
        }
        Ok(Heard::Taken)
    }

    pub fn take_flush(&mut self) -> Option<Header> {
        self.responder.flush.take().map(|header| *header)
    }

    pub fn plain_ack(&self, cx: &Cx<'_, impl Host>) -> Header {
        self.responder.requests.header(cx, Syndrome::ACK)
    }

    #[inline]
    pub fn expects(&self, train: &Train<'_>) -> bool {
        let is_request = train.first.bth.opcode.kind().is_request();
        if is_request { &self.responder.requests } else { &self.requester.responses }.expects(train)
    }

    /// Returns whether it took the train.
    #[inline]
    pub fn receive_train(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        queues: &mut Queues,
        train: &IncomingTrain<'_>,
    ) -> bool {
        let taken = match train.train.first.bth.opcode.kind() {
            Kind::Send | Kind::Write => self.responder.on_train(cx, &mut queues.receives, train),
            _ => self.requester.on_train(cx, &mut queues.sends, train),
        };
        taken.is_some()
    }

    #[inline]
    pub fn demand(&self, link: &Link, queues: &Queues) -> Option<Demand> {
        let (requester, responder) = (&self.requester, &self.responder);
        if requester.sender.has_probe() || responder.sender.has_probe() {
            return Some(Demand::Unwindowed);
        }
        Demand::for_packets(requester.packets_ready(link, &queues.sends) + responder.packets_ready())
    }

    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>, queues: &mut Queues) -> Result<bool, Failure> {
        // Each is a burst of its own, so that the time that it carries is fresh.
        if let Some(probe) = cx.peer.survey_probe(cx.now) {
            send_probe(cx, probe);
            return Ok(true);
        }
        for responds in [self.responds_next, !self.responds_next] {
            let port = if responds {
                self.responder.transmit(cx)?
            } else {
                self.requester.transmit(cx, &mut queues.sends)?
            };
            let Some(port) = port else { continue };
            self.responds_next = responds == cx.peer.is_mid_run();
            // Probes go between runs, and only while there is traffic to gain from them.
            while !cx.peer.is_mid_run()
                && let Some(probe) = cx.peer.due_probe(cx.now, cx.link)
            {
                send_probe(cx, probe);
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

    pub fn forget_flight(&mut self, peer: &mut Peer) {
        self.requester.sender.scoreboard.forget_flight(peer);
        self.responder.sender.scoreboard.forget_flight(peer);
    }

    pub fn release(&mut self, pool: &mut Pool) {
        self.responder.release(pool);
    }

    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer, queues: &Queues) -> Option<Instant> {
        earliest([self.requester.deadline(link, peer, &queues.sends), self.responder.deadline(link, peer)])
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>, queues: &Queues) -> Result<(), Failure> {
        self.responder.on_timer(cx);
        self.requester.on_timer(cx, &queues.sends)
    }
}

fn send_probe(cx: &mut Cx<'_, impl Host>, (port, rtt): (u16, RttEth)) {
    cx.send(port, &Header { rtt, ..cx.header(Opcode::RTT_REQUEST, Psn::default()) }, Payload::NONE);
}
