//! QP 1, which carries management datagrams to and from the connection manager.

use std::any::Any;
use std::net::IpAddr;

use veroce_proto::{Instant, Settings};
use veroce_wire::{Deth, Ecn, Envelope, Header, Opcode, Packet, Protocol, Psn, Qpn, TrafficClass};

use super::Engine;
use crate::net::Network;

/// The Q_Key of QP 1.
const QKEY: u32 = 0x8001_0000;

/// What listens on QP 1. It runs under the engine's lock.
pub(crate) trait Management: Any + Send {
    fn receive(&mut self, now: Instant, envelope: &Envelope, mad: &[u8], port: &mut ManagementPort<'_>);
    fn on_timer(&mut self, now: Instant, port: &mut ManagementPort<'_>);
    fn deadline(&self) -> Option<Instant>;
}

/// QP 1's way to the wire.
pub(crate) struct ManagementPort<'a> {
    pub now: Instant,
    /// For `slot` and `claim_service`.
    pub network: &'a mut Network,
    pub settings: &'a Settings,
    psn: &'a mut Psn,
}

impl ManagementPort<'_> {
    /// Sends a MAD. Each leaves from another port, so that a retry does not meet the same dead path.
    pub fn send(&mut self, source: IpAddr, destination: IpAddr, mad: &[u8]) {
        let platform = &self.settings.platform;
        let protocol =
            if self.settings.protocol == Protocol::RoceV1 { Protocol::RoceV1 } else { Protocol::RoceV2 };
        let source_port = platform.first_port + (self.psn.get() % u32::from(platform.ports.min(8))) as u16;
        let envelope = Envelope {
            protocol,
            source,
            destination,
            source_port,
            traffic_class: TrafficClass::new(self.settings.dscp, Ecn::NotEct),
        };
        let opcode = Opcode::SEND_ONLY.in_service(veroce_wire::Service::Ud).unwrap_or_default();
        let header = Header {
            deth: Deth { qkey: QKEY, source_qp: Qpn::MANAGEMENT },
            ..Header::new(opcode, Qpn::MANAGEMENT, *self.psn)
        };
        *self.psn += 1;
        let packet = header.to_packet(protocol, mad);
        self.network.set_sender(Qpn::MANAGEMENT);
        self.network.push(self.now, &envelope, Qpn::MANAGEMENT, packet.len()).copy_from_slice(&packet);
        // A batch is steered whole by its first packet, and each MAD may be for another process.
        self.network.flush(self.now);
    }
}

#[derive(Default)]
pub(crate) struct ManagementQp {
    listener: Option<Box<dyn Management>>,
    psn: Psn,
}

impl ManagementQp {
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.listener.as_ref()?.deadline()
    }
}

impl Engine {
    /// Runs `work` on the listener, which `make` makes if there is none of its type.
    pub(crate) fn manage<M: Management, R>(
        &mut self,
        make: impl FnOnce() -> M,
        work: impl FnOnce(&mut M, &mut ManagementPort<'_>) -> R,
    ) -> R {
        let now = self.clock.now();
        let listener =
            self.management.listener.take().and_then(|listener| (listener as Box<dyn Any>).downcast().ok());
        let mut listener: Box<M> = listener.unwrap_or_else(|| Box::new(make()));
        let outcome = work(&mut listener, &mut self.management_port(now));
        self.management.listener = Some(listener);
        outcome
    }

    fn management_port(&mut self, now: Instant) -> ManagementPort<'_> {
        ManagementPort {
            now,
            network: &mut self.resources.network,
            settings: &self.settings,
            psn: &mut self.management.psn,
        }
    }

    fn with_listener(
        &mut self,
        now: Instant,
        work: impl FnOnce(&mut dyn Management, &mut ManagementPort<'_>),
    ) {
        if let Some(mut listener) = self.management.listener.take() {
            work(listener.as_mut(), &mut self.management_port(now));
            self.management.listener = Some(listener);
        }
    }

    pub(super) fn receive_management(&mut self, now: Instant, envelope: &Envelope, packet: &Packet<'_>) {
        if packet.header.deth.qkey != QKEY {
            self.counters.dropped_malformed += 1;
            return;
        }
        self.with_listener(now, |listener, port| listener.receive(now, envelope, packet.payload, port));
    }

    #[inline]
    pub(super) fn run_management_timer(&mut self, now: Instant) {
        if self.management.deadline().is_some_and(|due| due <= now) {
            self.with_listener(now, |listener, port| listener.on_timer(now, port));
        }
    }
}
