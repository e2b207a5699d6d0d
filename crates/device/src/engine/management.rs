//! QP 1, which carries management datagrams to and from the connection manager.

use veroce_proto::cm::Transmit;
use veroce_proto::{Instant, Mtu};
use veroce_wire::cm::{CommId, Message, QKEY};
use veroce_wire::{Deth, Ecn, Envelope, Header, Opcode, Packet, Qpn, Service, TrafficClass};

use super::Engine;
use crate::cm::Agent;
use crate::net::Network;

/// The paths that messages take in turn, so that a retry does not meet the same dead one.
const PATHS: u16 = 8;
const FAREWELLS_HELP: &str =
    "a connection takes one, or one for each key: raise `ulimit -f` if it is set, or keep fewer keys";

impl Engine {
    /// Runs `work` on the connection manager, then sends and reports whatever it has ready.
    pub(crate) fn manage<R>(&mut self, work: impl FnOnce(&mut Agent, Instant, &Network) -> R) -> R {
        let now = self.clock.now();
        self.agent.cm.set_link_mtu(Mtu::for_link(self.resources.network.clear_mtu()));
        let outcome = work(&mut self.agent, now, &self.resources.network);
        // Before the peer hears anything, in case we die as soon as it has.
        while let Some((id, farewell)) = self.agent.cm.poll_farewell() {
            self.resources.network.set_farewell(id, farewell);
        }
        while let Some(transmit) = self.agent.cm.poll_transmit() {
            self.send_management(now, &transmit);
        }
        if let Some(room) = self.resources.network.group.take_farewell_overflow() {
            let text = format!(
                "only {room} farewells fit in their file, so not every peer will hear of it if this process dies"
            );
            self.explain(self.settings.quiet, &text, FAREWELLS_HELP);
        }
        while let Some((id, route, peer)) = self.agent.cm.poll_silent() {
            self.on_silent_handshake(id, route, peer);
        }
        self.agent.report_events();
        outcome
    }

    fn send_management(&mut self, now: Instant, transmit: &Transmit) {
        if self.resources.faults.is_cut_off {
            return;
        }
        let Transmit { protocol, source, destination, .. } = *transmit;
        let (platform, psn) = (&self.settings.platform, self.management_psn);
        self.management_psn += 1;
        let source_port = platform.first_port + psn.get() as u16 % platform.ports.min(PATHS);
        let traffic_class = TrafficClass::new(self.settings.dscp, Ecn::NotEct);
        let envelope = Envelope { protocol, source, destination, source_port, traffic_class };
        let header = Header {
            deth: Deth { qkey: QKEY, source_qp: Qpn::MANAGEMENT },
            ..Header::new(datagram_opcode(), Qpn::MANAGEMENT, psn)
        };
        let packet = header.to_packet(protocol, &transmit.mad.encode());
        let network = &mut self.resources.network;
        // A request that the program is slow to accept has no QP yet that would have asked. One with no id was not admitted.
        if let Message::Mra(mra) = &transmit.mad.message
            && mra.local_id != CommId::default()
        {
            network.expect_peer(now, &envelope, mra.remote_id.slot());
        }
        if let Message::Req(request) = &transmit.mad.message {
            network.address_farewell(now, request.local_id, request.service_id);
        }
        network.set_sender(Qpn::MANAGEMENT);
        network.push(now, &envelope, Qpn::MANAGEMENT, packet.len()).copy_from_slice(&packet);
        // A batch is steered whole by its first packet, and each message may be for another process.
        network.flush(now);
    }

    pub(super) fn receive_management(&mut self, envelope: &Envelope, packet: &Packet<'_>) {
        self.empty_rings();
        self.before_management(packet.payload);
        if packet.header.bth.opcode == datagram_opcode() && packet.header.deth.qkey == QKEY {
            if !self.resources.faults.is_cut_off && self.agent.prepare_for(packet.payload) {
                let faults = self.resources.faults.for_connections();
                self.manage(|agent, now, _| {
                    agent.cm.receive(now, envelope, packet.payload);
                    faults.inspect(|faults| agent.screen_requests(now, || faults.judge(false)));
                });
            }
        } else {
            self.counters.dropped_malformed += 1;
        }
    }

    /// Takes the sealed farewells that have come.
    #[cold]
    pub(super) fn receive_farewells(&mut self) {
        while let Some((envelope, mad)) = self.resources.network.poll_farewell() {
            self.empty_rings();
            self.before_management(&mad);
            if !self.resources.faults.is_cut_off
                && !self.manage(|agent, now, _| agent.cm.receive_farewell(now, &envelope, &mad))
            {
                self.resources.network.on_stale_farewell();
            }
        }
    }

    #[inline]
    pub(super) fn run_management_timer(&mut self, now: Instant) {
        if self.agent.cm.deadline().is_some_and(|due| due <= now) {
            self.manage(|agent, now, _| agent.cm.on_timer(now));
        }
    }

    pub(crate) fn is_disconnecting(&self) -> bool {
        self.agent.cm.is_disconnecting()
    }
}

fn datagram_opcode() -> Opcode {
    Opcode::SEND_ONLY.in_service(Service::Ud).unwrap_or_default()
}
