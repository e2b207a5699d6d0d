//! Puts a [`Sealer`] between the transport and the datapath. With a key, every batch passes through it both ways.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;

use veroce_proto::cm::Transmit;
use veroce_proto::{Instant, Settings};
use veroce_seal::{ClearPacket, Limits, Mismatch, Packets, Sealer};
use veroce_wire::cm::{CommId, Mad, Recipient, ServiceId};
use veroce_wire::icrc::{self, Icrc};
use veroce_wire::sealed::{Header, OVERHEAD};
use veroce_wire::{Envelope, Protocol, TrafficClass};

use super::batch::{Batch, MAX_BYTES, MAX_PACKETS};
use super::fork_mark::ForkMark;
use super::inbox::Entry;
use super::inquiry::{management_packet, management_payload};
use super::output::Output;
use super::pcap::Direction;
use super::share::Farewell;
use super::{Datagram, Inbox, NetCounters, NetError, Network, Subject, Target};
use crate::key_file::{KeyFile, KeyWatch};

pub(super) struct Sealing {
    /// With no key, it only tells those who send sealed packets so.
    sealer: Sealer,
    watch: Option<KeyWatch>,
    /// A copy of this process would repeat its nonces. A fork that runs no handlers leaves only this to tell by.
    fork_mark: ForkMark,
    sealed: Vec<u8>,
    /// Kept, to be sealed again when the keys change.
    farewells: HashMap<CommId, Transmit>,
    /// For each request that has had no answer, its service and the slot that it went to. Its farewell names neither.
    requests: HashMap<CommId, (ServiceId, Option<u8>)>,
    /// There may be something for [`Network::poll_farewell`], [`Network::poll_mismatch`] or [`Network::poll_clear_packet`].
    has_news: bool,
}

impl Sealing {
    pub fn new(file: Option<KeyFile>, slot: u8, is_quiet: bool) -> Result<Self, NetError> {
        let keys = file.as_ref().map(KeyFile::keys).unwrap_or_default();
        let sealer = Sealer::new(keys, slot, Limits::default())
            .map_err(|error| NetError::cannot("get random numbers")(io::Error::other(error.to_string())))?;
        let watch = file
            .map(|file| KeyWatch::start(file, is_quiet))
            .transpose()
            .map_err(NetError::cannot("start a thread"))?;
        Ok(Self {
            sealer,
            watch,
            fork_mark: ForkMark::new(),
            sealed: Vec::new(),
            farewells: HashMap::new(),
            requests: HashMap::new(),
            has_news: false,
        })
    }

    /// The key file that the settings name, if they can be sealed.
    pub fn key_file(settings: &Settings) -> Result<Option<KeyFile>, NetError> {
        if settings.key_file.is_some() && settings.protocol == Protocol::RoceV1 {
            return Err(NetError::CannotSeal { what: "RoCEv1", instead: "use --protocol rocev2 or veroce" });
        }
        Ok(KeyFile::of(settings)?)
    }

    #[inline]
    fn is_inherited(&self) -> bool {
        self.fork_mark.is_inherited()
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.watch.is_some()
    }

    /// The sealer, if there is a key.
    pub fn keyed(&mut self) -> Option<&mut Sealer> {
        self.is_on().then_some(&mut self.sealer)
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.sealer.deadline()
    }

    /// `others` with our own counters filled in.
    pub fn counters(&self, others: NetCounters) -> NetCounters {
        let ours = self.sealer.counters();
        NetCounters {
            dropped_clear: ours.dropped_clear,
            dropped_forged: ours.dropped_forged,
            dropped_replayed: ours.dropped_replayed,
            dropped_no_session: ours.dropped_no_session,
            dropped_wrong_key: ours.dropped_wrong_key,
            dropped_no_key: ours.dropped_no_key,
            dropped_handshakes: ours.dropped_handshakes,
            dropped_unsent: ours.dropped_unsent,
            handshakes_answered: ours.handshakes_answered,
            handshakes_repeated: ours.handshakes_repeated,
            key_notices: ours.key_notices,
            sessions_established: ours.sessions_established,
            ..others
        }
    }
}

impl Output {
    /// Seals and sends a batch, whose envelope the datapath has been prepared for.
    pub(super) fn send_sealed(&mut self, now: Instant, batch: &mut Batch) -> io::Result<()> {
        if self.sealing.is_inherited() {
            return Err(io::Error::from_raw_os_error(libc::EACCES));
        }
        let Batch { envelope, segment_len, .. } = *batch;
        let mut sealed = std::mem::take(&mut self.sealing.sealed);
        self.sealing.sealer.seal(now, Packets { envelope, bytes: batch.bytes(), segment_len }, &mut sealed);
        // A faulty link damages what is on the wire: here, the same place in the ciphertext.
        for bit in batch.damage() {
            if let Some(byte) = sealed.get_mut(bit / 8 + bit / 8 / segment_len * OVERHEAD + Header::LEN) {
                *byte ^= 1 << (bit % 8);
            }
        }
        if self.recorder.is_some() {
            batch.write_icrcs(1);
            self.record(batch, batch.bytes());
        }
        let outcome = self.put_sealed(now, &envelope, &sealed, segment_len + OVERHEAD);
        self.sealing.sealed = sealed;
        self.send_sealers_own(now);
        outcome
    }

    /// Sends handshakes, notices, and the packets that waited for a handshake.
    fn send_sealers_own(&mut self, now: Instant) {
        while let Some(mut it) = self.sealing.sealer.poll_transmit() {
            if self.sealing.is_inherited() {
                continue;
            }
            let prepared = self.datapath.prepare(now, &mut it.envelope);
            if let Err(error) =
                prepared.and_then(|()| self.put_sealed(now, &it.envelope, &it.bytes, it.segment_len))
            {
                self.counters.send_failures += it.bytes.len().div_ceil(it.segment_len) as u64;
                self.last_error = error.raw_os_error().map(|errno| (it.envelope.destination, errno));
            }
        }
    }

    /// Sealing may have made the packets too many bytes for one batch.
    fn put_sealed(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        bytes: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        let at_once = if self.batching { (MAX_BYTES / segment_len).clamp(1, MAX_PACKETS) } else { 1 };
        for part in bytes.chunks(at_once * segment_len) {
            match self.deliver(now, envelope, part, segment_len) {
                Err(error) if part.len() > segment_len && Self::refuses_batches(&error) => {
                    part.chunks(segment_len)
                        .try_for_each(|packet| self.put_sealed(now, envelope, packet, segment_len))?;
                    self.batching = false;
                }
                outcome => {
                    outcome?;
                    self.counters.batches_sent += 1;
                    self.counters.packets_sent += part.len().div_ceil(segment_len) as u64;
                }
            }
        }
        Ok(())
    }
}

impl Network {
    /// Whether there is a key. Every packet in the inbox has then been verified, and its ICRC means nothing.
    #[inline]
    pub fn is_sealed(&self) -> bool {
        self.output.sealing.is_on()
    }

    /// Leaves in the inbox only the packets that are authentic, decrypted.
    pub(super) fn open_sealed(&mut self, now: Instant, inbox: &mut Inbox) {
        let Output { sealing, recorder, counters, .. } = &mut self.output;
        let Inbox { entries, bytes, .. } = inbox;
        // A copy of the replay window would accept each packet once more.
        if sealing.is_inherited() {
            return entries.clear();
        }
        entries.retain_mut(|entry| {
            let (batch, arrived) = (&mut bytes[entry.range.clone()], packets_in(entry));
            let len = sealing.sealer.open(now, &entry.envelope, batch, entry.segment_len);
            entry.range.end = entry.range.start + len;
            entry.segment_len = entry.segment_len.saturating_sub(OVERHEAD).max(1);
            let refused = arrived - packets_in(entry);
            sealing.has_news |= refused > 0;
            counters.packets_received += refused as u64;
            counters.batches_received += u64::from(len == 0);
            if recorder.is_some() {
                // So that the capture reads like one of clear packets.
                for (index, packet) in (0..).zip(batch[..len].chunks_mut(entry.segment_len)) {
                    let id = entry.ipv4_id.unwrap_or(0).wrapping_add(index);
                    Icrc::new(&entry.envelope, packet.len()).seal(id, packet);
                }
            }
            len > 0
        });
        // Before the requests leave that waited for this.
        if sealing.sealer.take_listener_news() {
            for (id, (service, _)) in sealing.requests.clone() {
                self.address_farewell(now, id, service);
            }
        }
        self.output.send_sealers_own(now);
    }

    /// With no key: takes sealed packets out of the inbox, and tells their senders.
    #[inline]
    pub(super) fn refuse_sealed(&mut self, now: Instant, inbox: &mut Inbox) {
        let Inbox { entries, bytes, .. } = inbox;
        let sealing = &mut self.output.sealing;
        entries.retain(|entry| {
            let batch = &mut bytes[entry.range.clone()];
            if Header::parse(entry.envelope.protocol, batch).is_none() {
                return true;
            }
            sealing.sealer.open(now, &entry.envelope, batch, entry.segment_len);
            sealing.has_news = true;
            false
        });
        if sealing.has_news {
            self.output.send_sealers_own(now);
        }
    }

    #[inline]
    pub(super) fn run_sealing_timer(&mut self, now: Instant) {
        let sealing = &mut self.output.sealing;
        if sealing.deadline().is_some_and(|due| due <= now) {
            sealing.sealer.on_timer(now);
            // UC and UD QPs wait for no answer, so nobody else may ask.
            while let Some(([source, destination], slot)) = sealing.sealer.poll_overdue() {
                self.inquirer.survey(now, Target { source, destination, subject: Subject::Slot(slot) });
            }
            self.output.send_sealers_own(now);
        }
    }

    pub(super) fn follow_key_file(&mut self, now: Instant) {
        let sealing = &mut self.output.sealing;
        if let Some((keys, age)) = sealing.watch.as_ref().and_then(KeyWatch::take_change) {
            sealing.sealer.set_keys(now, keys, age);
            for (id, farewell) in std::mem::take(&mut sealing.farewells) {
                self.set_farewell(id, Some(farewell));
            }
            self.issue_credentials();
            self.output.send_sealers_own(now);
        }
    }

    /// Lets the stand-in answer for this process, with its keys and addresses as they are now.
    pub(super) fn issue_credentials(&mut self) {
        let (sealer, addresses) = (&self.output.sealing.sealer, self.interface.addresses());
        self.group
            .set_credentials(addresses.iter().flat_map(|&address| sealer.credentials(address)).collect());
    }

    /// Sets what the stand-in sends for a connection if this process dies.
    pub fn set_farewell(&mut self, id: CommId, farewell: Option<Transmit>) {
        let sealing = &mut self.output.sealing;
        let Some(farewell) = farewell else {
            sealing.farewells.remove(&id);
            sealing.requests.remove(&id);
            return self.group.set_farewells(id, &[]);
        };
        let Transmit { source, destination, .. } = farewell;
        let (mad, with) =
            (farewell.mad.encode(), |is_sealed, bytes| Farewell { source, destination, is_sealed, bytes });
        if !sealing.is_on() {
            return self.group.set_farewells(id, &[with(false, mad.to_vec())]);
        }
        sealing.farewells.insert(id, farewell);
        let slot = if let Some(Recipient::Connection(peer)) = Mad::peek_recipient(&mad) {
            sealing.requests.remove(&id);
            Some(peer.slot())
        } else {
            sealing.requests.get(&id).and_then(|&(_, slot)| slot)
        };
        let Some(slot) = slot else { return };
        let (protocol, traffic_class) = (Protocol::RoceV2, TrafficClass(0));
        let envelope = Envelope { protocol, source, destination, source_port: 0, traffic_class };
        let sealed = sealing.sealer.seal_farewell(&envelope, slot, &management_packet(&envelope, &mad));
        self.group.set_farewells(id, &sealed.into_iter().map(|it| with(true, it)).collect::<Vec<_>>());
    }

    /// Seals the farewell of a request that is about to leave for the process that listens, once that is known.
    pub fn address_farewell(&mut self, now: Instant, id: CommId, service: ServiceId) {
        let Sealing { sealer, farewells, requests, .. } = &mut self.output.sealing;
        let Some(farewell) = farewells.get(&id) else { return };
        let (_, known) = requests.entry(id).or_insert((service, None));
        let slot = sealer.listener(now, [farewell.source, farewell.destination], service.0);
        if slot.is_some() && std::mem::replace(known, slot) != slot {
            let farewell = farewell.clone();
            self.set_farewell(id, Some(farewell));
        }
    }

    /// A peer is silent: says if its keys are why, and makes a new session in case it has lost the old one.
    pub(super) fn diagnose_keys(&mut self, now: Instant, envelope: &Envelope) -> Option<Mismatch> {
        self.output.sealing.sealer.on_silence(now, envelope.source, envelope.destination);
        self.output.send_sealers_own(now);
        self.mismatch(now, envelope.destination)
    }

    /// What lately seemed wrong between a peer's keys and ours.
    pub fn mismatch(&self, now: Instant, peer: IpAddr) -> Option<Mismatch> {
        self.output.sealing.sealer.mismatch(now, peer)
    }

    /// Whether the three polls below may have something, since this was last asked.
    #[inline]
    pub fn take_key_news(&mut self) -> bool {
        std::mem::take(&mut self.output.sealing.has_news)
    }

    /// A dead process's CM message, which is authentic and may be a recording.
    pub fn poll_farewell(&mut self) -> Option<(Envelope, Vec<u8>)> {
        let (envelope, mut packet) = self.output.sealing.sealer.poll_farewell()?;
        if let Some(recorder) = &mut self.output.recorder {
            icrc::seal(&envelope, 0, &mut packet);
            let (bytes, segment_len) = (&packet[..], packet.len());
            let datagram = Datagram { envelope, bytes, segment_len, ipv4_id: None, arrived: None };
            recorder.record(Direction::Received, &datagram, None);
        }
        Some((envelope, management_payload(&packet).unwrap_or_default().to_vec()))
    }

    /// Counts a farewell that ended no connection.
    pub fn on_stale_farewell(&mut self) {
        self.output.sealing.sealer.on_stale_farewell();
    }

    pub fn poll_mismatch(&mut self) -> Option<(IpAddr, Mismatch)> {
        self.output.sealing.sealer.poll_mismatch()
    }

    pub fn poll_clear_packet(&mut self) -> Option<ClearPacket> {
        self.output.sealing.sealer.poll_clear_packet()
    }

    /// Tells the process that sent a clear packet in this envelope that it needs a key.
    pub fn demand_key(&mut self, now: Instant, envelope: &Envelope, slot: u8) {
        self.output.sealing.sealer.demand_key(now, envelope, slot);
        self.output.send_sealers_own(now);
    }

    /// Whether packets are waiting for a handshake, or for the probe of a guest's port.
    pub fn awaits_handshake(&self) -> bool {
        self.output.sealing.sealer.is_holding() || self.output.guests.is_holding()
    }

    pub fn abandon_handshakes(&mut self) {
        self.output.sealing.sealer.abandon_handshakes();
    }

    /// The longest IP packet that the interface carries, less what sealing adds to it.
    pub fn clear_mtu(&self) -> u32 {
        self.interface.mtu().saturating_sub(self.overhead() as u32)
    }

    /// What sealing adds to each packet.
    pub fn overhead(&self) -> usize {
        if self.is_sealed() { OVERHEAD } else { 0 }
    }

    /// What sealing adds to a whole batch, at most.
    pub fn batch_overhead(&self) -> u32 {
        (self.overhead() * MAX_PACKETS) as u32
    }
}

fn packets_in(entry: &Entry) -> usize {
    entry.range.len().div_ceil(entry.segment_len)
}
