//! Which QPs use shared memory, and the way from its rings to them.
//!
//! An RC QP takes a ring as it becomes ready to receive, or never. It leaves for the wire when its settings ask for
//! that, when the ring closes, or when its peer's packets come by the wire. Packets keep their numbers and their sizes,
//! so to the transport a move is only a change of path.

use std::sync::Arc;
use std::time::Duration;

use veroce_proto::{Incoming, IncomingTrain, Instant, QpId, QpState, Settings, Train};
use veroce_wire::{Envelope, Header, Kind, Layout, Protocol};

use super::{Arrivals, Engine};
use crate::net::{Corrupt, Inbound, Record, RingId, Station};

/// What one pass takes from one ring, so that acknowledgments flow and other rings have their turn.
const PASS_BYTES: usize = 128 << 10;
/// What a packet counts for in a pass, beyond its payload.
const PACKET_BYTES: usize = 512;
/// The passes that empty the fullest ring.
const PASSES_PER_RING: usize = 192;
/// Sockets that have carried nothing for this long are quiet, and a poll of the rings need not pay for reading them.
const QUIET_AFTER: Duration = Duration::from_millis(20);
const QUIET_READ_INTERVAL: Duration = Duration::from_micros(100);

/// When a process that has rings reads its sockets.
#[derive(Debug, Default)]
pub(super) struct SocketWatch {
    /// The packets that the sockets had carried when they were last read.
    packets: u64,
    busy_until: Instant,
    next_read: Instant,
}

impl Engine {
    /// Lets local peers find a new QP, if its settings allow.
    pub(super) fn offer_rings(&mut self, settings: &Settings) {
        if settings.shares_memory() {
            self.resources.network.rings.listen(self.interface.addresses());
        }
    }

    /// Follows a change of a QP's state.
    pub(super) fn choose_datapath(&mut self, key: QpId, was: QpState) {
        let qp = self.endpoint.qp(key);
        let (Envelope { protocol, source, destination, .. }, peer) = (*qp.envelope(), qp.attributes().peer);
        match (was, qp.state(), peer) {
            (_, QpState::Reset, _) => {
                self.endpoint.attached_mut(key).1.peer_slot = None;
                self.move_to_wire(key);
            }
            // Only RC speaks veRoCE. Nothing holds back a UC or UD sender, and a socket holds more than a ring.
            (QpState::Init, QpState::ReadyToReceive, Some(peer)) if protocol == Protocol::Veroce => {
                let (settings, reader) =
                    (Arc::clone(qp.settings()), Station { address: destination, slot: peer.slot() });
                self.endpoint.attached_mut(key).1.peer_slot = Some(reader.slot);
                if settings.shares_memory() {
                    // The slot may have a new owner, whose predecessor's ring we still hold.
                    self.service_rings(self.clock.now());
                    self.endpoint.attached_mut(key).1.attached.ring =
                        self.resources.network.rings.join(source, reader);
                    self.give_settings(key, settings);
                    self.follow_rings();
                }
            }
            _ => {}
        }
    }

    /// A QP's settings as the user gave them, which it runs by while it is on the wire.
    pub(super) fn given_settings(&self, key: QpId) -> &Arc<Settings> {
        self.endpoint.attached(key).wire_settings.as_ref().unwrap_or(self.endpoint.qp(key).settings())
    }

    /// Has a QP run by these settings, adapted to its ring if they and the ring let it stay there.
    pub(super) fn give_settings(&mut self, key: QpId, given: Arc<Settings>) {
        let (rings, entry) = (&mut self.resources.network.rings, self.endpoint.attached_mut(key).1);
        let window =
            entry.attached.ring.and_then(|ring| rings.window(ring)).filter(|_| given.shares_memory());
        let Some(window) = window else {
            entry.wire_settings = None;
            entry.attached.ring.take().into_iter().for_each(|ring| rings.leave(ring));
            return self.endpoint.configure(key, given);
        };
        // QPs come in thousands with the same settings, and then share the adapted ones too.
        self.adapted.take_if(|(from, bytes, _)| !Arc::ptr_eq(from, &given) || *bytes != window);
        let adapt = || (Arc::clone(&given), window, Arc::new(given.for_shared_memory(window)));
        let adapted = Arc::clone(&self.adapted.get_or_insert_with(adapt).2);
        entry.wire_settings = Some(given);
        self.endpoint.configure(key, adapted);
    }

    #[cold]
    pub(super) fn move_to_wire(&mut self, key: QpId) {
        if let Some(ring) = self.endpoint.attached_mut(key).1.attached.ring.take() {
            self.give_settings(key, Arc::clone(self.given_settings(key)));
            self.leave_ring(ring);
        }
    }

    pub(super) fn leave_ring(&mut self, ring: RingId) {
        self.resources.network.rings.leave(ring);
        self.follow_rings();
    }

    fn service_rings(&mut self, now: Instant) {
        self.resources.network.rings.service(now);
        self.follow_rings();
    }

    /// Tells QPs of their rings' new windows, and moves those whose rings have closed.
    pub(super) fn follow_rings(&mut self) {
        loop {
            let changed = self.resources.network.rings.take_changed();
            if changed.is_empty() {
                return;
            }
            let is_affected = |key: &QpId| {
                self.endpoint.attached(*key).attached.ring.is_some_and(|it| changed.contains(&it))
            };
            let keys: Vec<QpId> = self.endpoint.qps().map(|(key, _)| key).filter(is_affected).collect();
            keys.into_iter().for_each(|key| self.give_settings(key, Arc::clone(self.given_settings(key))));
        }
    }

    /// Reads the rings once. Returns whether the sockets are to be read too, and if so whether thoroughly.
    #[inline]
    pub(super) fn receive_from_rings(
        &mut self,
        now: Instant,
        thorough: bool,
        arrivals: &mut Arrivals,
    ) -> Option<bool> {
        let rings = &self.resources.network.rings;
        if !rings.is_in_use() {
            return Some(thorough);
        }
        if thorough || rings.is_service_due(now) {
            self.service_rings(now);
        }
        let network = &self.resources.network;
        if network.rings.inbound.is_empty() {
            return Some(thorough);
        }
        let (watch, packets) = (&mut self.socket_watch, network.socket_packets());
        if std::mem::replace(&mut watch.packets, packets) != packets {
            watch.busy_until = now + QUIET_AFTER;
        }
        let is_due = thorough || now >= watch.next_read;
        if is_due {
            watch.next_read = now + QUIET_READ_INTERVAL;
        }
        let sockets = if now < watch.busy_until { Some(thorough) } else { is_due.then_some(true) };
        self.read_rings(now, arrivals);
        sockets
    }

    /// Reads all that has been published. What a peer sent before a message of the CM's must arrive before it.
    pub(super) fn empty_rings(&mut self) {
        if self.resources.network.rings.is_in_use() {
            let now = self.clock.now();
            self.service_rings(now);
            _ = (0..PASSES_PER_RING).all(|_| self.read_rings(now, &mut Arrivals::default()));
        }
    }

    /// Returns whether any ring may have more.
    #[inline]
    fn read_rings(&mut self, now: Instant, arrivals: &mut Arrivals) -> bool {
        let rings = &mut self.resources.network.rings;
        if rings.inbound.iter().all(|(_, ring)| ring.reader.is_empty()) {
            return false;
        }
        let mut inbound = std::mem::take(&mut rings.inbound);
        let (mut has_more, mut ended) = (false, Vec::new());
        self.guarded(|engine| {
            for (key, ring) in inbound.iter_mut().filter(|(_, ring)| !ring.reader.is_empty()) {
                let outcome = engine.read_ring(now, ring, arrivals);
                has_more |= outcome == Ok(true);
                if outcome.is_err() || ring.is_orphaned() {
                    ended.push((key, outcome.is_err()));
                }
            }
        });
        self.resources.network.rings.inbound = inbound;
        for (key, is_corrupt) in ended {
            let rings = &mut self.resources.network.rings;
            rings.counters.corrupt += u64::from(is_corrupt);
            if is_corrupt { rings.remove(key) } else { rings.remove_if_finished(key) }
        }
        has_more
    }

    #[inline]
    fn read_ring(
        &mut self,
        now: Instant,
        ring: &mut Inbound,
        arrivals: &mut Arrivals,
    ) -> Result<bool, Corrupt> {
        let envelope = Envelope {
            protocol: Protocol::Veroce,
            source: ring.writer.address,
            destination: ring.destination,
            source_port: 0,
            traffic_class: Default::default(),
        };
        ring.reader.refresh()?;
        let mut bytes = 0;
        while bytes < PASS_BYTES {
            let Some(Record { headers, payload, mtu }) = ring.reader.pop()? else { return Ok(false) };
            let header = Header::parse(envelope.protocol, &headers).map_err(|_| Corrupt)?;
            if !payload.is_empty() && !header.bth.opcode.layout(envelope.protocol).contains(Layout::PAYLOAD) {
                return Err(Corrupt);
            }
            bytes += PACKET_BYTES + payload.len();
            let Some(mtu) = mtu else {
                let packet = Incoming::new(&envelope, &header, payload);
                arrivals.count(self.receive_record(now, ring.writer.slot, &packet));
                continue;
            };
            if !Train::can_hold(&header) {
                return Err(Corrupt);
            }
            let train = Train {
                envelope: &envelope,
                first: &header,
                mtu,
                packets: payload.len() as u32 / mtu.bytes(),
            };
            let train = IncomingTrain { train, bytes: payload, stride: mtu.bytes() as usize };
            self.receive_train_record(now, ring.writer.slot, &train, arrivals);
        }
        Ok(true)
    }

    fn receive_train_record(
        &mut self,
        now: Instant,
        writer: u8,
        incoming: &IncomingTrain<'_>,
        arrivals: &mut Arrivals,
    ) {
        let train = &incoming.train;
        if self.reached_by_ring(writer, train.first).is_some_and(|key| self.deliver_train(now, key, incoming))
        {
            self.resources.network.rings.counters.received += u64::from(train.packets);
            return arrivals.count_train(train);
        }
        for index in 0..train.packets {
            let header = train.header(index);
            let packet = Incoming::new(train.envelope, &header, incoming.payload(index));
            arrivals.count(self.receive_record(now, writer, &packet));
        }
    }

    /// A ring reaches no QP that is connected to another process than its writer.
    #[inline]
    fn reached_by_ring(&self, writer: u8, header: &Header) -> Option<QpId> {
        let is_its_peer =
            |key: &QpId| self.endpoint.attached(*key).peer_slot.is_none_or(|slot| slot == writer);
        self.numbers.find(header.bth.dest_qp).filter(is_its_peer)
    }

    /// Returns what the packet was.
    #[inline]
    fn receive_record(&mut self, now: Instant, writer: u8, packet: &Incoming<'_>) -> Option<Kind> {
        self.resources.network.rings.counters.received += 1;
        let Some(key) = self.reached_by_ring(writer, packet.header) else {
            self.counters.dropped_no_qp += 1;
            return None;
        };
        let kind = packet.header.bth.opcode.kind();
        self.deliver(now, key, packet).then(|| self.on_taken(key, kind))
    }
}
