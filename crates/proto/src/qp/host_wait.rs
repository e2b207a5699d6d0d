//! Holds a QP's requests back while its host carries out a Flush or brings pages in, which may take as long as a disk does.
//!
//! The transport has not taken the request that waits, and sees nothing after it. When the host is done, it is given
//! them all in order, as if they had waited in a socket.

use std::collections::VecDeque;

use veroce_wire::assumed::RECEIVE_WINDOW;
use veroce_wire::{Envelope, Header, Protocol, Syndrome};

use super::{Cx, Heard, Qp, paging};
use crate::peer::Peer;
use crate::{Host, Incoming, Instant, Payload, Pool};

/// A copy of the request that waits draws an ACK of the PSN this far before its own, so that the requester waits
/// on. To others that is a stale ACK. One less would be the last word of a QP that has failed, which is repeated for ever.
pub(super) const WAITING_ACK_LAG: u32 = 2;
/// In veRoCE any request may wait, so that ACK also gives no credits. A peer that is merely out of step never does.
pub(super) const WAITING: Syndrome = Syndrome::Ack(0);

#[derive(Debug)]
struct Request {
    envelope: Envelope,
    header: Header,
    /// From the pool, unless it is the first's.
    payload: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct HostWait {
    first: Request,
    /// The first waits for its Flush, and not for pages.
    is_flushing: bool,
    /// In order of PSN, or on UC and UD of arrival.
    later: VecDeque<Request>,
}

impl HostWait {
    pub fn release(self, pool: &mut Pool) {
        self.later.into_iter().for_each(|request| pool.give_back(request.payload));
    }
}

impl Qp {
    /// This packet needs pages that are not in, or has led the transport to a Flush that the host has left for later.
    #[cold]
    pub(super) fn wait_for_host(&mut self, packet: &Incoming<'_>, heard: Heard, pool: &mut Pool) {
        let is_flushing = heard == Heard::Flushing;
        let (mut header, payload) = match is_flushing {
            true => (self.transport.take_flush(packet), Vec::new()),
            false => (*packet.header, packet.payload.to_vec()),
        };
        // It is no sign of a slow path that the transport will get it after later packets.
        header.bth.retransmission = true;
        // One that fills a hole goes before those that were waiting.
        let later = self.host_wait.take().map_or_else(VecDeque::new, |wait| {
            let HostWait { first, mut later, .. } = *wait;
            if let Some(payload) = pool.copy(&first.payload) {
                later.push_front(Request { payload, ..first });
            }
            later
        });
        let first = Request { envelope: *packet.envelope, header, payload };
        self.host_wait = Some(Box::new(HostWait { first, is_flushing, later }));
        self.drop_passed(pool);
    }

    /// The transport may have had some of those that wait already, and come to a Flush by way of them.
    fn drop_passed(&mut self, pool: &mut Pool) {
        if let Some(wait) = self.host_wait.as_mut().filter(|wait| wait.is_flushing) {
            let psn = wait.first.header.bth.psn;
            let passed = wait.later.partition_point(|held| !held.header.bth.psn.is_after(psn));
            wait.later.drain(..passed).for_each(|request| pool.give_back(request.payload));
        }
    }

    /// Keeps or drops a packet that is the request that waits or a later one, and says whether it is.
    #[cold]
    pub(super) fn holds_back(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        peer: &mut Peer,
        host: &mut impl Host,
    ) -> bool {
        let Some(wait) = &mut self.host_wait else { return false };
        let (header, first) = (packet.header, wait.first.header.bth.psn);
        let is_reliable = self.transport.is_reliable();
        let distance = |header: &Header| header.bth.psn.distance_from(first);
        if !header.bth.opcode.kind().is_request() || is_reliable && distance(header) >= RECEIVE_WINDOW {
            return false;
        }
        let found = match is_reliable {
            true => wait.later.binary_search_by_key(&distance(header), |held| distance(&held.header)),
            false => Err(wait.later.len()),
        };
        match found {
            _ if packet.trimmed => self.counters.dropped_trimmed += 1,
            _ if is_reliable && header.bth.psn == first => {
                self.counters.dropped_duplicate += 1;
                let cx = cx!(self, now, peer, host);
                if let Some(mut ack) = self.transport.plain_ack(cx) {
                    // One that waits beyond a hole must not have the hole acknowledged.
                    if ack.bth.psn + 1 == first {
                        ack.bth.psn = first - WAITING_ACK_LAG;
                        if packet.envelope.protocol == Protocol::Veroce {
                            ack.aeth.syndrome = WAITING;
                        }
                    }
                    cx.counters.acks_sent += 1;
                    cx.send(packet.envelope.source_port, &ack, Payload::NONE);
                }
            }
            Err(position) if position >= RECEIVE_WINDOW as usize => self.counters.dropped_no_resource += 1,
            Err(position) => match host.pool().copy(packet.payload) {
                Some(payload) => {
                    let request = Request { envelope: *packet.envelope, header: *header, payload };
                    wait.later.insert(position, request);
                    // Its pages come in meanwhile, so that a stream does not stop at each.
                    paging::request_awaits(cx!(self, now, peer, host), packet);
                }
                None => self.counters.dropped_no_resource += 1,
            },
            Ok(_) => self.counters.dropped_duplicate += 1,
        }
        true
    }

    /// Goes on with whatever was waiting for pages.
    pub(crate) fn on_paged_in(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        self.queues.sends.awaits_pages = false;
        if self.host_wait.as_ref().is_some_and(|wait| !wait.is_flushing) {
            self.take_held(now, peer, host);
        }
    }

    /// Takes the request that waited again, and then those behind it, up to the next that must wait.
    pub(crate) fn take_held(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        let Some(HostWait { first, mut later, .. }) = self.host_wait.take().map(|wait| *wait) else { return };
        self.take(now, &Incoming::new(&first.envelope, &first.header, &first.payload), peer, host);
        while self.host_wait.is_none()
            && let Some(Request { envelope, header, payload }) = later.pop_front()
        {
            self.take(now, &Incoming::new(&envelope, &header, &payload), peer, host);
            host.pool().give_back(payload);
        }
        if let Some(wait) = &mut self.host_wait {
            wait.later = later;
            self.drop_passed(host.pool());
        }
    }
}
