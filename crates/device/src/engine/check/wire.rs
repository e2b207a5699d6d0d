//! What a peer's packets show of its QP's attributes, where those disagree with ours.

use std::fmt::Arguments;

use veroce_proto::{Failure, Incoming, Qp, QpId, QpState};
use veroce_wire::{Kind, Msn, Protocol, Psn, Service, Syndrome};

use super::receives::{STREAM, blame_sender};
use super::{Checker, Engine, Watch};
use crate::testing::{Check, report_under_lock};

/// A QP that has accepted more packets than this may have seen its MSNs wrap.
const EARLY_PACKETS: u64 = 1 << 20;
/// PSNs can be compared only within half their range.
const PSN_HALF_RANGE: u64 = 1 << 23;

impl Checker {
    /// A QP is about to be given a packet.
    pub fn on_packet(&mut self, engine: &Engine, key: QpId, packet: &Incoming<'_>) {
        let (qp, kind) = (engine.endpoint.qp(key), packet.header.bth.opcode.kind());
        if kind.is_request() || kind.is_response() {
            self.before_answer(engine, key);
        }
        let is_from_peer = qp.spec().service != Service::Ud
            && !matches!(qp.state(), QpState::Reset | QpState::Init | QpState::Error)
            && (packet.envelope.source, packet.envelope.protocol)
                == (qp.envelope().destination, qp.envelope().protocol)
            && packet.header.bth.opcode.service() == Some(qp.spec().service)
            && !packet.trimmed;
        let Some(watch) = self.qps.get(&key).filter(|_| is_from_peer) else { return };
        if kind != Kind::Ack {
            compare_mtu(qp, watch, packet);
            if kind.is_request() && qp.spec().service != Service::Uc {
                compare_receive_psn(qp, watch, packet);
            }
        } else if !matches!(packet.header.aeth.syndrome, Syndrome::Rnr(_)) {
            compare_send_psn(qp, watch, packet);
        } else if self.messages < STREAM as u64 {
            // So few messages cannot have used up a stream's receive requests.
            blame_sender(qp, watch);
        }
    }
}

fn disagree(qp: &Qp, watch: &Watch, text: Arguments<'_>, help: &str) {
    let peer = qp.envelope().destination;
    report_under_lock(
        Check::Attributes,
        format_args!("QP {}: its peer at {peer} {text}", qp.qpn()),
        watch.connection(),
        help,
    );
}

/// Every packet of a message but its last carries one MTU.
fn compare_mtu(qp: &Qp, watch: &Watch, packet: &Incoming<'_>) {
    let (len, ends) = (packet.payload.len() as u32, packet.header.bth.opcode.position().ends());
    let Some(ours) = qp.path_mtu().map(|mtu| mtu.bytes()) else { return };
    if len > ours || len < ours && !ends {
        let about = if ends { "at least " } else { "" };
        let text = format_args!("has a path MTU of {about}{len}, and its own path_mtu is {ours}");
        disagree(
            qp,
            watch,
            text,
            "give both QPs the same path_mtu: the smaller of the two ports' active MTUs",
        );
    }
}

const PSN_HELP: &str = "each QP's rq_psn must be the other's sq_psn";

fn compare_receive_psn(qp: &Qp, watch: &Watch, packet: &Incoming<'_>) {
    let (header, accepted) = (packet.header, qp.counters().packets_received - watch.totals_before.0);
    let psn = header.bth.psn;
    let is_veroce = packet.envelope.protocol == Protocol::Veroce;
    let is_telling =
        if is_veroce { header.msn == Msn::new(1) && accepted < EARLY_PACKETS } else { accepted == 0 };
    let Some(ours) = is_telling.then(|| qp.attributes().receive_psn).flatten() else { return };
    // In RoCEv2 a later PSN may only mean that the first packet was lost. The sender can tell, from our NAK.
    let first = if is_veroce && !header.bth.opcode.position().starts() { psn - header.po } else { psn };
    if first != ours && (is_veroce || ours.is_after(first)) {
        let text = format_args!("sends from PSN {:#x}, and its own rq_psn is {:#x}", first.get(), ours.get());
        disagree(qp, watch, text, PSN_HELP);
    }
}

/// An acknowledgment names a PSN that has been sent, or the one before or after those.
fn compare_send_psn(qp: &Qp, watch: &Watch, packet: &Incoming<'_>) {
    let is_early = qp.counters().requests_completed == watch.totals_before.1;
    let is_telling = is_early && (1..PSN_HALF_RANGE).contains(&watch.sends.psns);
    let Some(ours) = is_telling.then(|| qp.attributes().send_psn).flatten() else { return };
    let is_nak = matches!(packet.header.aeth.syndrome, Syndrome::Nak(_));
    let expected: Psn = packet.header.bth.psn + u32::from(!is_nak);
    if u64::from(expected.distance_from(ours)) > watch.sends.psns {
        let text = format_args!("expects PSN {:#x}, and its own sq_psn is {:#x}", expected.get(), ours.get());
        disagree(qp, watch, text, PSN_HELP);
    }
}

pub(super) fn on_failure(qp: &Qp, watch: &Watch, failure: Failure) {
    if matches!(failure, Failure::InvalidRequest(reason) if reason.contains("max_dest_rd_atomic")) {
        let ours = qp.attributes().max_peer_reads.unwrap_or_default();
        let text =
            format_args!("has more Reads and atomics in flight than its own max_dest_rd_atomic of {ours}");
        disagree(qp, watch, text, "each QP's max_rd_atomic must be at most the other's max_dest_rd_atomic");
    }
}
