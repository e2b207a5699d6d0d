//! Sends that find no receive request.
//!
//! A receiver that keeps many posted is streaming, and counts on RNR NAKs to hold back a sender that outruns it, as
//! perftest and UCX do. That is misuse only if the sender gives up.

use veroce_proto::{Incoming, Qp, QpId, Sge};
use veroce_wire::{Kind, Service};

use super::sends::Posted;
use super::{Checker, Engine, Watch};
use crate::engine::ReceiveQueue;
use crate::engine::xrc::XrcSrq;
use crate::testing::{Check, report_under_lock};

/// A queue that has held this many receive requests at once is a stream's.
pub(super) const STREAM: usize = 64;
const HELP: &str =
    "post each receive request before the peer can know that it may send: before connecting or replying";

/// The most receive requests that a queue has held.
#[derive(Default)]
pub(super) struct Stock(usize);

impl Checker {
    pub fn on_post_receive(&mut self, engine: &Engine, queue: ReceiveQueue, sges: &[Sge]) {
        let held = match queue {
            ReceiveQueue::Own(key) => engine.endpoint.qp(key).receives().size_hint().0,
            ReceiveQueue::Shared(key) => engine.resources.srqs[key].requests.len(),
        };
        let Stock(most) = self.stocks.entry(queue).or_default();
        *most = (held + 1).max(*most);
        sges.iter().for_each(|sge| _ = self.receive_keys.insert(sge.lkey));
    }

    pub fn on_destroy_srq(&mut self, key: usize) {
        self.stocks.remove(&ReceiveQueue::Shared(key));
    }

    /// A QP had no resources for a packet.
    pub fn on_refusal(&mut self, engine: &Engine, key: QpId, packet: &Incoming<'_>) {
        let (qp, Some(watch)) = (engine.endpoint.qp(key), self.qps.get(&key)) else { return };
        let attached = &engine.endpoint.attached(key).attached;
        let srq = attached.xrc_domain.map(|_| XrcSrq::key_of(packet.header.xrc_srq)).or(attached.srq);
        let queue = srq.map_or(ReceiveQueue::Own(key), ReceiveQueue::Shared);
        let opcode = packet.header.bth.opcode;
        let what = match opcode.kind() {
            _ if self.stocks.get(&queue).is_some_and(|Stock(most)| *most >= STREAM) => return,
            Kind::Send => "Send",
            _ if opcode.has_immediate() => "Write with Immediate",
            _ => return,
        };
        let is_lost = matches!(qp.spec().service, Service::Uc | Service::Ud);
        let fate = if is_lost { "was dropped" } else { "drew an RNR NAK" };
        let text = format_args!(
            "QP {}: a {what} from {} found no receive posted, and {fate}",
            qp.qpn(),
            packet.envelope.source
        );
        report_under_lock(Check::NoReceive, text, watch.connection(), HELP);
    }
}

pub(super) fn blame_sender(qp: &Qp, watch: &Watch) {
    let posted = watch.sends.oldest_incomplete(qp).or(watch.sends.posted.back());
    let text = format_args!(
        "QP {}: a Send to {} found no receive posted there",
        qp.qpn(),
        qp.envelope().destination
    );
    report_under_lock(Check::NoReceive, text, posted.map_or(watch.connection(), Posted::origin), HELP);
}
