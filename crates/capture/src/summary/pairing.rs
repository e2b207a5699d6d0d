//! Sorts packets into flows, and joins each flow to the one in the other direction.
//!
//! A packet does not name the QP that sent it. The CM's exchange names both ends; without it, an
//! acknowledgment belongs to the flow whose PSNs it falls among.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;

use veroce_wire::cm::{CommId, Mad, Message, VendorId};
use veroce_wire::{Envelope, Protocol, Psn, Qpn};

use super::SpaceId;
use super::flow::{Flow, FlowKey};

/// The most flows that are followed, which bounds memory.
pub const MAX_FLOWS: usize = 1 << 16;
/// The most flows that one acknowledgment is tried against.
const CANDIDATES: usize = 16;

/// Sorts a space by its hosts, then by its first PSN; the last part is its flow.
type Unpaired = (IpAddr, IpAddr, SpaceId, u32, usize);

#[derive(Default)]
pub struct Flows {
    pub all: Vec<Flow>,
    by_key: HashMap<FlowKey, usize>,
    latest: usize,
    unpaired: BTreeSet<Unpaired>,
    /// The QP of each REQ that awaits its REP.
    requests: HashMap<(IpAddr, CommId), Qpn>,
}

impl Flows {
    pub fn find(&mut self, key: FlowKey) -> Option<usize> {
        if self.all.get(self.latest).is_none_or(|flow| flow.key != key) {
            self.latest = self.by_key.get(&key).copied().or_else(|| self.open(key))?;
        }
        Some(self.latest)
    }

    fn open(&mut self, key: FlowKey) -> Option<usize> {
        (self.all.len() < MAX_FLOWS).then(|| {
            self.latest = self.all.len();
            self.by_key.insert(key, self.latest);
            self.all.push(Flow::new(key));
            self.latest
        })
    }

    /// Lets acknowledgments find a space that has just seen its first packet.
    pub fn offer(&mut self, flow: usize, space: SpaceId) {
        let Flow { key, spaces, opposite, .. } = &self.all[flow];
        if let (Some(offered), None) = (&spaces[space as usize], opposite) {
            self.unpaired.insert((key.source, key.destination, space, offered.first_psn().get(), flow));
        }
    }

    /// The flow opposite to one that acknowledges `psn` in `space`.
    pub fn opposite(&mut self, flow: usize, space: SpaceId, psn: Psn) -> Option<usize> {
        let Flow { key, source_port, opposite, .. } = self.all[flow];
        if opposite.is_some() {
            return opposite;
        }
        let at = |first: u32, flow| (key.destination, key.source, space, first, flow);
        // The nearest first PSN behind this one is the likeliest, and it may lie behind the wrap.
        let behind = self.unpaired.range(at(0, 0)..=at((psn + 1).get(), usize::MAX)).rev();
        let wrapped = self.unpaired.range(at(0, 0)..=at(u32::MAX, usize::MAX)).rev();
        let nearest: Vec<_> = behind.take(CANDIDATES).chain(wrapped.take(CANDIDATES)).copied().collect();
        let mut best = None;
        for entry @ (.., first, index) in nearest {
            let other = &self.all[index];
            if other.opposite.is_some() {
                self.unpaired.remove(&entry);
            } else if index != flow
                && other.key.protocol == key.protocol
                && other.spaces[space as usize].as_ref().is_some_and(|space| space.spans(psn))
            {
                // RoCEv2 hashes both QP numbers into one source port for both directions.
                let rank =
                    (other.source_port != source_port, (psn + 1).distance_from(Psn::new(first)), index);
                best = Some(best.map_or(rank, |best| rank.min(best)));
            }
        }
        let (.., other) = best?;
        self.join(flow, other);
        Some(other)
    }

    fn join(&mut self, one: usize, other: usize) {
        self.all[one].opposite = Some(other);
        self.all[other].opposite = Some(one);
    }

    /// A REP starts a new connection, even between QP numbers that had one.
    pub fn connect(&mut self, envelope: &Envelope, mad: &Mad) {
        match &mad.message {
            Message::Req(req) if self.requests.len() < MAX_FLOWS => {
                self.requests.insert((envelope.source, req.local_id), req.local_qpn);
            }
            Message::Rej(rej) => drop(self.requests.remove(&(envelope.destination, rej.remote_id))),
            Message::Rep(rep) => {
                let Some(client) = self.requests.remove(&(envelope.destination, rep.remote_id)) else {
                    return;
                };
                let protocol =
                    if rep.vendor_id == VendorId::ACCEPT { Protocol::Veroce } else { envelope.protocol };
                let to_client = FlowKey { protocol, ..FlowKey::new(envelope, client) };
                if let (Some(one), Some(other)) =
                    (self.open(to_client.reversed(rep.local_qpn)), self.open(to_client))
                {
                    self.join(one, other);
                }
            }
            _ => {}
        }
    }
}
