//! CQs that their queues can overflow.
//!
//! A queue counts at its full depth, since a QP that fails completes even its unsignalled requests. But programs such
//! as UCX share one CQ among many send queues and ration the completions themselves. So of the send queues that do
//! not signal every request, only the deepest counts, or else the signalled requests that are really outstanding.

use std::collections::BTreeMap;

use veroce_proto::QpId;

use super::{Checker, Engine};
use crate::testing::{Check, Site, report_under_lock};

const HELP: &str = "make the CQ at least as deep as all the send and receive queues that complete on it";

/// What can complete on one CQ.
#[derive(Default)]
pub(super) struct Load {
    /// The depth that the program asked for, and the one that it was given.
    asked: Option<(u32, u32)>,
    /// The depths of the queues that count in full.
    full: u64,
    /// The depths of the other send queues, each with how many have it.
    selective: BTreeMap<u32, u32>,
    /// Their signalled requests whose completions have not been polled.
    awaited: u64,
    /// The SRQs, each with how many QPs lead from it to this CQ.
    shared: BTreeMap<usize, u32>,
}

impl Load {
    fn receives(&self, engine: &Engine) -> u64 {
        let srqs = self.shared.keys().filter_map(|&key| engine.resources.srqs.get(key));
        self.full + srqs.map(|srq| u64::from(srq.depth)).sum::<u64>()
    }
}

fn tally<K: Ord + Copy>(counts: &mut BTreeMap<K, u32>, key: K, is_added: bool) {
    let count = counts.entry(key).or_default();
    *count = if is_added { *count + 1 } else { count.saturating_sub(1) };
    if *count == 0 {
        counts.remove(&key);
    }
}

impl Checker {
    pub fn on_create_cq(&mut self, engine: &Engine, cq: usize, asked: u32) {
        let asked = Some((asked, engine.resources.cqs.all[cq].depth));
        self.loads.insert(cq, Load { asked, ..Load::default() });
    }

    pub(super) fn attach_to_cqs(&mut self, engine: &Engine, key: QpId, is_added: bool) {
        let (spec, attached) = (engine.endpoint.qp(key).spec(), &engine.endpoint.attached(key).attached);
        // Programs give a depth of 1 to a queue that they do not use.
        let [send, receive] =
            [spec.send_depth, spec.receive_depth].map(|depth| if depth > 1 { depth } else { 0 });
        let signed = |depth: u32| if is_added { i64::from(depth) } else { -i64::from(depth) };
        let load = self.loads.entry(attached.send_cq).or_default();
        if spec.signal_all {
            load.full = load.full.saturating_add_signed(signed(send));
        } else {
            tally(&mut load.selective, send, is_added);
        }
        let load = self.loads.entry(attached.receive_cq).or_default();
        load.full = load.full.saturating_add_signed(signed(receive));
        attached.srq.into_iter().for_each(|srq| tally(&mut load.shared, srq, is_added));
    }

    /// Judges a QP's CQs, once. That waits until it is connected or ends, since a program may resize them after making it.
    pub(super) fn judge_cqs(&mut self, engine: &Engine, key: QpId) {
        let Some(watch) = self.qps.get_mut(&key).filter(|watch| !watch.is_judged) else { return };
        let attached = &engine.endpoint.attached(key).attached;
        for cq in [attached.send_cq, attached.receive_cq] {
            let (Some(load), Some(queue)) = (self.loads.get(&cq), engine.resources.cqs.all.get(cq)) else {
                continue;
            };
            let asked =
                load.asked.filter(|(_, given)| *given == queue.depth).map_or(queue.depth, |(asked, _)| asked);
            // libfabric and others find the device's limits with QPs that they never use, on a CQ of one entry.
            if asked == 1 && watch.connected.is_none() {
                return;
            }
            // Cards round up to one short of a power of two, which for a small CQ is less than we give.
            let depth = queue.depth.min((asked + 1).next_power_of_two() - 1);
            let need = load.receives(engine)
                + u64::from(load.selective.last_key_value().map_or(0, |(depth, _)| *depth));
            if need > depth.into() {
                let qpn = engine.endpoint.qp(key).qpn();
                let text = format_args!(
                    "QP {qpn}: its CQ of {asked} entries can overflow, since its queues hold {need} requests"
                );
                report_under_lock(Check::CqSize, text, ("the QP was made by", &watch.made), HELP);
                break;
            }
        }
        watch.is_judged = true;
    }

    /// A signalled request has been posted to a QP that does not signal all.
    pub(super) fn await_completion(&mut self, engine: &Engine, key: QpId) {
        let cq = engine.endpoint.attached(key).attached.send_cq;
        let (Some(load), Some(queue)) = (self.loads.get_mut(&cq), engine.resources.cqs.all.get(cq)) else {
            return;
        };
        load.awaited += 1;
        if load.awaited == u64::from(queue.depth) + 1 {
            let text = format_args!(
                "QP {}: its CQ of {} entries can overflow, since {} signalled requests have not been polled",
                engine.endpoint.qp(key).qpn(),
                queue.depth,
                load.awaited
            );
            report_under_lock(Check::CqSize, text, ("the last was posted by", &Site::under_lock()), HELP);
        }
    }

    pub(super) fn stop_awaiting(&mut self, engine: &Engine, key: QpId, requests: u64) {
        let load = self.loads.get_mut(&engine.endpoint.attached(key).attached.send_cq);
        if let Some(load) = load.filter(|_| !engine.endpoint.qp(key).spec().signal_all) {
            load.awaited = load.awaited.saturating_sub(requests);
        }
    }

    pub fn on_overrun(&mut self, engine: &Engine, key: QpId) {
        if let Some(watch) = self.qps.get(&key) {
            let text = format_args!("QP {}: its CQ has overflowed", engine.endpoint.qp(key).qpn());
            report_under_lock(Check::CqSize, text, ("the QP was made by", &watch.made), HELP);
        }
    }
}
