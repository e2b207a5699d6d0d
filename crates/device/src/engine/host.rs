//! The device as the endpoint sees it: memory, queues and the network.
//!
//! A [`Place`] that the endpoint passes here is one that `locate` gave it during the same call, or a part of one. The
//! lock is held throughout, so its key is still in the table. Nothing else in the device may pass one.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{Ordering::SeqCst, fence};

use slab::Slab;
use veroce_proto::{
    Access, Atomic, Bind, Completion, Driver, Event, Fault, Flushed, Host, Instant, Memory, Outgoing,
    Payload, Place, Pool, QpId, ReceiveRequest, Train, Violation,
};
use veroce_wire::icrc::{self, PayloadCrc};
use veroce_wire::{Envelope, Protocol, Qpn, Template};

use super::faults::Faults;
use super::flushes::Flushes;
use super::keys::{DomainId, KeyTable, User};
use super::pager::{Job, Pager};
use super::qps::QpEntry;
use super::queues::{Cqs, Srq};
use super::xrc::XrcSrq;
use crate::memory::{self, Unmapped};
use crate::net::{Network, RingId};

/// What all QPs share.
pub(crate) struct Resources {
    pub network: Network,
    pub keys: KeyTable,
    pub cqs: Cqs,
    pub srqs: Slab<Srq>,
    pub pool: Pool,
    /// What QPs have reported, for the engine to act on once the endpoint has returned.
    pub events: Vec<(QpId, Event)>,
    /// The QPs that have met a full completion queue.
    pub overruns: Vec<QpId>,
    /// The packets sent so far, of every kind.
    pub sent: u64,
    /// Whether `--check`, `--fail` or a profile must see requests, packets and completions.
    pub is_intercepted: bool,
    pub faults: Faults,
    pub flushes: Flushes,
    pub pager: Pager,
    /// The QP that the endpoint has selected, and its time.
    qp: QpId,
    attached: Attachments,
    now: Instant,
    /// The key that was last checked, and what a copy through it found gone.
    key: u32,
    gone: Option<Place>,
}

impl Resources {
    pub fn new(network: Network) -> Self {
        Self {
            network,
            keys: KeyTable::default(),
            cqs: Cqs::default(),
            srqs: Slab::new(),
            pool: Pool::default(),
            events: Vec::new(),
            overruns: Vec::new(),
            sent: 0,
            is_intercepted: false,
            faults: Faults::default(),
            flushes: Flushes::default(),
            pager: Pager::default(),
            qp: QpId::default(),
            attached: Attachments::default(),
            now: Instant::ZERO,
            key: 0,
            gone: None,
        }
    }

    /// Adds a packet of `len` bytes to the batch. `write_headers` returns their length.
    #[inline]
    fn push_packet(
        &mut self,
        (envelope, dest_qp, len): (&Envelope, Qpn, usize),
        payload: Payload<'_>,
        write_headers: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), Place> {
        self.network.set_sender(self.attached.user.qpn);
        let wants_crc = self.network.wants_payload_crc(payload.len());
        let packet = self.network.push(self.now, envelope, dest_qp, len);
        let at = write_headers(packet);
        let room = &mut packet[at..][..payload.len()];
        match payload {
            Payload::Places(places) if wants_crc => {
                gather_with_crc(places, room).map(|crc| self.network.set_payload_crc(crc))
            }
            _ => gather(payload, room),
        }
        .inspect_err(|_| self.network.retract(len))
    }

    #[inline]
    fn note<T: Default>(&mut self, place: Place, outcome: Result<T, Unmapped>) -> T {
        outcome.unwrap_or_else(|Unmapped| {
            self.gone = Some(place);
            T::default()
        })
    }
}

/// What one QP is attached to.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Attachments {
    pub user: User,
    /// The domain of its receive buffers: its shared receive queue's, or else its own.
    pub receive_domain: DomainId,
    pub send_cq: usize,
    pub receive_cq: usize,
    pub srq: Option<usize>,
    /// On an XRC target: the domain whose shared receive queues it reaches. Each request chooses the other fields.
    pub xrc_domain: Option<DomainId>,
    /// Where its packets go, if not to the wire.
    pub ring: Option<RingId>,
}

impl Driver<QpEntry> for Resources {
    #[inline]
    fn select(&mut self, now: Instant, id: QpId, entry: &QpEntry) {
        (self.now, self.qp, self.attached) = (now, id, entry.attached);
    }
}

impl Memory for Resources {
    #[inline]
    fn locate(&mut self, key: u32, address: u64, len: u32, access: Access) -> Result<Place, Fault> {
        self.key = key;
        self.keys.locate(&self.attached.user, key, address, len, access)
    }

    #[inline]
    fn locate_receive(&mut self, key: u32, address: u64, len: u32) -> Result<Place, Fault> {
        let user = User { domain: self.attached.receive_domain, ..self.attached.user };
        self.key = key;
        self.keys.locate(&user, key, address, len, Access::LOCAL_WRITE)
    }

    #[inline]
    fn pages_on_demand(&self) -> bool {
        self.keys.has_sparse_regions()
    }

    fn awaits_pages(&mut self, key: u32, place: Place, writes: bool) -> bool {
        let bytes = place.address..place.address + u64::from(place.len);
        let absent =
            self.keys.with_pages(key, |pages| (!pages.are_in(&bytes, writes)).then(|| Arc::clone(pages)));
        absent
            .flatten()
            .is_some_and(|pages| self.pager.ask(self.attached.user.qpn, Job { pages, bytes, writes }))
    }

    #[inline]
    fn store(&mut self, place: Place, bytes: &[u8]) {
        // SAFETY: the place was located for this access, as the module says.
        self.note(place, unsafe { memory::store(place.address, &bytes[..place.len as usize]) });
    }

    #[inline]
    fn store_last(&mut self, place: Place, bytes: &[u8]) {
        // SAFETY: the place was located for this access, as the module says.
        self.note(place, unsafe { memory::store_last(place.address, &bytes[..place.len as usize]) });
    }

    fn atomic(&mut self, place: Place, atomic: Atomic) -> u64 {
        // SAFETY: the place was located for this access, as the module says.
        self.note(place, unsafe { memory::atomic(place, atomic) })
    }

    #[inline]
    fn check_copied(&mut self) -> Result<(), Violation> {
        let Some(Place { address, len }) = self.gone.take() else { return Ok(()) };
        Err(Violation::new(self.key, address, len.into(), Fault::Unmapped))
    }

    fn flush(&mut self, rkey: u32, range: Option<(u64, u32)>, placement: Access) -> Result<Flushed, Fault> {
        let bytes = self.keys.locate_flush(&self.attached.user, rkey, range, placement)?;
        fence(SeqCst);
        if placement.contains(Access::FLUSH_PERSISTENT) {
            self.flushes.persist(self.qp, bytes)
        } else {
            Ok(Flushed::Now)
        }
    }

    fn bind(&mut self, bind: &Bind) -> Result<(), Fault> {
        self.keys.bind(&self.attached.user, bind)
    }

    fn invalidate(&mut self, rkey: u32) -> Result<(), Fault> {
        self.keys.invalidate(&self.attached.user, rkey)
    }
}

impl Host for Resources {
    /// The datapath lends the room. The payload is copied there, so the ICRC holds whatever the program does to its
    /// memory meanwhile.
    #[inline]
    fn send(&mut self, Outgoing { envelope, header, payload, .. }: Outgoing<'_>) {
        let payload_len = payload.len();
        self.sent += 1;
        if self.faults.is_cut_off {
            return;
        }
        let outcome = if let Some(ring) = self.attached.ring {
            self.network.rings.push(ring, payload_len, |headers, room| {
                header.encode(envelope.protocol, payload_len, headers);
                gather(payload, room)
            })
        } else {
            let (protocol, dest_qp) = (envelope.protocol, header.bth.dest_qp);
            let len = header.packet_len(protocol, payload_len);
            self.push_packet((&envelope, dest_qp, len), payload, |packet| {
                if !payload_len.is_multiple_of(4) {
                    packet[len - icrc::LEN - 4..][..4].fill(0);
                }
                header.encode(protocol, payload_len, packet)
            })
        };
        if let Err(place) = outcome {
            self.gone = Some(place);
        }
    }

    #[inline]
    fn send_train(&mut self, train: &Train<'_>, payload: Place) {
        self.sent += u64::from(train.packets);
        if self.faults.is_cut_off {
            return;
        }
        let outcome = if let Some(ring) = self.attached.ring {
            self.network.rings.push_train(ring, train, |Range { start, end }, headers, room| {
                train.part(start, end - start).encode(Protocol::Veroce, room.len(), headers);
                gather(Payload::Places(&[train.place(payload, start, end - start)]), room)
            })
        } else {
            let (template, bth) = (Template::new(train.first, train.mtu.bytes()), &train.first.bth);
            let len = template.header_len() + train.mtu.bytes() as usize + icrc::LEN;
            (0..train.packets).try_for_each(|index| {
                let payload = Payload::Places(&[train.place(payload, index, 1)]);
                self.push_packet((train.envelope, bth.dest_qp, len), payload, |packet| {
                    let headers = packet.first_chunk_mut().expect("the least MTU is longer than any headers");
                    template.write(index, bth.ack_request && index + 1 == train.packets, headers);
                    template.header_len()
                })
            })
        };
        if let Err(place) = outcome {
            self.gone = Some(place);
        }
    }

    #[inline]
    fn complete(&mut self, completion: Completion) {
        let cq =
            if completion.completed.is_receive() { self.attached.receive_cq } else { self.attached.send_cq };
        if self.is_intercepted && self.holds_back((self.now, self.qp), cq, completion) {
            return;
        }
        if !self.cqs.push(cq, completion) && self.overruns.last() != Some(&self.qp) {
            self.overruns.push(self.qp);
        }
    }

    fn notify(&mut self, event: Event) {
        self.events.push((self.qp, event));
    }

    #[inline]
    fn take_shared_receive(&mut self) -> Option<ReceiveRequest> {
        self.srqs[self.attached.srq?].take()
    }

    #[inline]
    fn select_xrc_srq(&mut self, number: u32) -> bool {
        let (key, attached) = (XrcSrq::key_of(number), &mut self.attached);
        let is_named = |xrc: &XrcSrq| xrc.number == number && Some(xrc.xrc_domain) == attached.xrc_domain;
        let Some(xrc) = self.srqs.get(key).and_then(|srq| srq.xrc).filter(is_named) else { return false };
        (attached.srq, attached.receive_cq) = (Some(key), xrc.cq);
        (attached.user.domain, attached.receive_domain) = (xrc.domain, xrc.domain);
        true
    }

    #[inline]
    fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }
}

/// Fills `room` with a payload of its length. The error is the piece that is no longer mapped.
#[inline]
fn gather(payload: Payload<'_>, mut room: &mut [u8]) -> Result<(), Place> {
    match payload {
        Payload::Bytes(bytes) => room.copy_from_slice(bytes),
        Payload::Places(places) => {
            for place in places {
                let (piece, rest) = room.split_at_mut(place.len as usize);
                // SAFETY: the place was located for this packet, and the piece is as long.
                unsafe { memory::load(place.address, piece) }.map_err(|Unmapped| *place)?;
                room = rest;
            }
        }
    }
    Ok(())
}

/// The same as [`gather`], with the CRC in the same pass.
#[inline]
fn gather_with_crc(places: &[Place], mut room: &mut [u8]) -> Result<PayloadCrc, Place> {
    let (len, mut register) = (room.len(), 0);
    for place in places {
        let (piece, rest) = room.split_at_mut(place.len as usize);
        // SAFETY: the place was located for this packet, and the piece is as long.
        register =
            unsafe { memory::load_with_crc(place.address, piece, register) }.map_err(|Unmapped| *place)?;
        room = rest;
    }
    Ok(PayloadCrc::new(len, register))
}
