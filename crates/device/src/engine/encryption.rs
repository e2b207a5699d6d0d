//! The engine's part in encryption: saying that keys disagree.

use std::net::IpAddr;

use veroce_proto::Instant;
use veroce_seal::{ClearPacket, Mismatch};
use veroce_wire::{Qpn, Service};

use super::Engine;
use crate::diagnostics;

/// Strangers can cause messages, so there is a limit to them.
const MAX_EXPLANATIONS: usize = 32;

impl Engine {
    #[cold]
    pub(super) fn explain_keys(&mut self, now: Instant) {
        while let Some(packet) = self.resources.network.poll_clear_packet() {
            if let Some(slot) = self.sender_with_no_key(&packet) {
                self.resources.network.demand_key(now, &packet.envelope, slot);
            }
        }
        while let Some((peer, mismatch)) = self.resources.network.poll_mismatch() {
            // Once for each peer, so that a stray packet uses up neither a true peer's message nor a failing QP's.
            let help = mismatch.help();
            if self.explained.len() < MAX_EXPLANATIONS && self.explained.insert(subject(peer, mismatch)) {
                diagnostics::report_under_lock(
                    &format!("cannot work with {peer}: {mismatch}\nhelp: {help}"),
                    self.settings.quiet,
                );
            }
        }
    }

    pub(super) fn has_explained_keys(&self, peer: IpAddr, mismatch: Mismatch) -> bool {
        self.explained.contains(&subject(peer, mismatch))
    }

    /// The slot that a clear packet came from, if it looks like a peer's. Anything else is only counted.
    fn sender_with_no_key(&self, packet: &ClearPacket) -> Option<u8> {
        if packet.dest_qp == Qpn::MANAGEMENT {
            return packet.source_slot;
        }
        let qp = self.endpoint.qp(self.numbers.find(packet.dest_qp)?);
        if qp.spec().service == Service::Ud {
            return packet.source_slot;
        }
        // A peer that has been heard has the key.
        let counters = qp.counters();
        let is_unheard = counters.packets_received + counters.requests_completed == 0;
        let is_peer = qp.envelope().destination == packet.envelope.source;
        qp.attributes().peer.filter(|_| is_peer && is_unheard).map(Qpn::slot)
    }
}

fn subject(peer: IpAddr, mismatch: Mismatch) -> String {
    format!("{peer} {}", mismatch.help())
}
