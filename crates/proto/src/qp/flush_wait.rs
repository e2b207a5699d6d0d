//! Holds a QP's requests back while its host carries out a Flush, which may take as long as a disk does.
//!
//! The transport has not taken the Flush, and sees nothing after it. When the host is done, it is given them all in
//! order, as if they had waited in a socket.

use std::collections::VecDeque;

use veroce_wire::assumed::RECEIVE_WINDOW;
use veroce_wire::{Envelope, Header};

use super::{Cx, Qp};
use crate::peer::Peer;
use crate::{Host, Incoming, Instant, Payload, Pool};

/// A copy of a Flush that is in progress draws an ACK of the PSN this far before its own, so that the requester waits
/// on. To others that is a stale ACK. One less would be the last word of a QP that has failed, which is repeated for ever.
pub(super) const FLUSHING_ACK_LAG: u32 = 2;

#[derive(Debug)]
struct Request {
    envelope: Envelope,
    header: Header,
    /// From the pool, unless it is the Flush's.
    payload: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct FlushWait {
    flush: Request,
    /// In order of PSN.
    later: VecDeque<Request>,
}

impl FlushWait {
    pub fn release(self, pool: &mut Pool) {
        self.later.into_iter().for_each(|request| pool.give_back(request.payload));
    }
}

impl Qp {
    /// This packet has led the transport to a Flush that the host has left for later.
    #[cold]
    pub(super) fn wait_for_flush(&mut self, packet: &Incoming<'_>) {
        let mut header = self.transport.take_flush(packet);
        // It is no sign of a slow path that the transport will get it after later packets.
        header.bth.retransmission = true;
        let flush = Request { envelope: *packet.envelope, header, payload: Vec::new() };
        self.flush_wait = Some(Box::new(FlushWait { flush, later: VecDeque::new() }));
    }

    /// Keeps or drops a packet that is the awaited Flush or a later request, and says whether it is.
    #[cold]
    pub(super) fn holds_back(
        &mut self,
        now: Instant,
        packet: &Incoming<'_>,
        peer: &mut Peer,
        host: &mut impl Host,
    ) -> bool {
        let Some(wait) = &mut self.flush_wait else { return false };
        let (header, first) = (packet.header, wait.flush.header.bth.psn);
        let distance = |header: &Header| header.bth.psn.distance_from(first);
        if !header.bth.opcode.kind().is_request() || distance(header) >= RECEIVE_WINDOW {
            return false;
        }
        match wait.later.binary_search_by_key(&distance(header), |held| distance(&held.header)) {
            _ if packet.trimmed => self.counters.dropped_trimmed += 1,
            _ if header.bth.psn == first => {
                self.counters.dropped_duplicate += 1;
                let cx = cx!(self, now, peer, host);
                if let Some(mut ack) = self.transport.plain_ack(cx) {
                    ack.bth.psn = first - FLUSHING_ACK_LAG;
                    cx.counters.acks_sent += 1;
                    cx.send(packet.envelope.source_port, &ack, Payload::NONE);
                }
            }
            Err(position) => match host.pool().copy(packet.payload) {
                Some(payload) => wait
                    .later
                    .insert(position, Request { envelope: *packet.envelope, header: *header, payload }),
                None => self.counters.dropped_no_resource += 1,
            },
            Ok(_) => self.counters.dropped_duplicate += 1,
        }
        true
    }

    /// Takes the Flush again, and then the requests behind it, up to the next Flush that must be waited for.
    pub(crate) fn on_flushed(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        let Some(FlushWait { flush, mut later }) = self.flush_wait.take().map(|wait| *wait) else { return };
        self.take(now, &Incoming::new(&flush.envelope, &flush.header, &[]), peer, host);
        while self.flush_wait.is_none()
            && let Some(Request { envelope, header, payload }) = later.pop_front()
        {
            self.take(now, &Incoming::new(&envelope, &header, &payload), peer, host);
            host.pool().give_back(payload);
        }
        if let Some(wait) = &mut self.flush_wait {
            // The transport may have had some already, and come to this Flush by way of them.
            let psn = wait.flush.header.bth.psn;
            let passed = later.partition_point(|held| !held.header.bth.psn.is_after(psn));
            later.drain(..passed).for_each(|request| host.pool().give_back(request.payload));
            wait.later = later;
        }
    }
}
