//! Everything below the transport: interfaces, datapaths, batches, faults on demand, captures and port sharing.

mod backlog;
mod batch;
mod bpf;
mod counters;
mod datapath;
mod descriptor;
mod diagnosis;
mod error;
mod findings;
mod fork_mark;
mod frame;
mod impair;
mod inbox;
mod input;
mod inquirer;
mod inquiry;
mod interface;
mod message;
mod multicast;
mod netlink;
mod output;
mod packet;
mod pcap;
mod ports;
mod sealing;
mod share;
mod shm;
mod socket;
#[cfg(test)]
mod tests;
mod udp;

use std::net::IpAddr;
use std::os::fd::RawFd;

use veroce_proto::{Impairment, Instant, Settings};
use veroce_wire::icrc::PayloadCrc;
use veroce_wire::{Envelope, Protocol, Qpn};

use self::batch::Batch;
pub use self::counters::NetCounters;
use self::datapath::Datapath;
pub(crate) use self::descriptor::{Descriptor, FileId, forget_descriptors, open_event_fd};
use self::diagnosis::Probes;
pub(crate) use self::diagnosis::{Diagnosis, NAT_HELP};
pub use self::error::NetError;
pub(crate) use self::findings::Finding;
use self::impair::Impairer;
pub(crate) use self::inbox::{Datagram, Inbox, Timestamp};
use self::input::Input;
use self::inquirer::Inquirer;
pub(crate) use self::inquirer::{News, Target};
pub(crate) use self::inquiry::Subject;
pub use self::interface::Interface;
use self::interface::Watch;
pub(crate) use self::multicast::Membership;
use self::multicast::Memberships;
use self::output::Output;
use self::pcap::{Direction, Recorder};
use self::ports::UdpPorts;
pub(crate) use self::ports::port_is_bound;
use self::sealing::Sealing;
use self::share::Group;
pub(crate) use self::share::{PortClaim, Sharing, Tenant, open_loop};
use self::shm::Rings;
pub(crate) use self::shm::{Corrupt, Inbound, Record, RingId, Station};

/// What the kernel has said of the host.
pub(crate) struct HostState {
    interface: Interface,
    /// They take long to read, and so are empty until listening on an address has failed.
    ports: UdpPorts,
}

/// One process's use of one interface.
pub(crate) struct Network {
    interface: Interface,
    batch: Batch,
    /// The QP with faults of its own whose packets the batch holds, and the same for the packets that follow.
    batch_sender: Option<Qpn>,
    sender: Option<Qpn>,
    impairer: Impairer,
    output: Output,
    input: Input,
    memberships: Memberships,
    watch: Watch,
    probes: Probes,
    pub inquirer: Inquirer,
    pub rings: Rings,

    /// Last, so that our sockets are closed before the slot is free.
    pub group: Group,
}

impl Network {
    pub fn open(interface: &Interface, settings: &Settings, tenant: Tenant) -> Result<Self, NetError> {
        let key_file = Sealing::key_file(settings)?;
        let watch = Watch::open().map_err(NetError::cannot("watch the network interfaces"))?;
        let recorder = settings.pcap.as_deref().map(|path| Recorder::open(path, interface)).transpose()?;
        let (mut group, datapath) = join_and_listen(interface, settings, tenant)?;
        group.has_key = key_file.is_some();
        let mut input = Input::default();
        let memberships = Memberships::new().map_err(NetError::cannot("wait for multicast"))?;
        input.watch(&group, &memberships, &*datapath);
        let sealing = Sealing::new(key_file, group.slot(), settings.quiet)?;
        let mut output = Output::new(datapath, recorder, sealing, group.slot());
        output.guests = group.guest_routes(interface.addresses());
        let mut network = Self {
            interface: interface.clone(),
            batch: Batch::new(),
            batch_sender: None,
            sender: None,
            impairer: Impairer::new(settings.impair, settings.trimmed_dscp),

            output,
            input,
            memberships,
            watch,
            probes: Probes::new(settings.key_file.is_some()),
            inquirer: Inquirer::new(interface.index(), group.slot()),
            rings: Rings::new(interface, group.slot()).map_err(NetError::cannot("wait for local peers"))?,
            group,
        };
        network.issue_credentials();
        Ok(network)
    }

    /// The top byte of this process's QP numbers and communication ids. Never 0.
    pub fn slot(&self) -> u8 {
        self.group.slot()
    }

    /// The payload that can wait in the receive buffer without loss.
    pub fn receive_capacity(&self) -> usize {
        // A lone packet is charged at up to twice its size, and the kernel gives memory back late.
        self.input.buffer_size * 2 / 5
    }

    /// Room for one packet, from BTH to ICRC. The caller fills all but the ICRC.
    #[inline]
    pub fn push(&mut self, now: Instant, envelope: &Envelope, dest_qp: Qpn, len: usize) -> &mut [u8] {
        if self.sender != self.batch_sender || !self.batch.accepts(envelope, dest_qp, len) {
            self.send_batch(now);
            self.batch_sender = self.sender;
        }
        self.batch.push(envelope, dest_qp, len)
    }

    /// Whether the CRC of the next packet's payload would be used. A sealed packet has no ICRC, and one that meets
    /// faults is batched again.
    #[inline]
    pub fn wants_payload_crc(&self, payload_len: usize) -> bool {
        PayloadCrc::suits(payload_len) && !self.is_sealed() && self.impairer.of(self.sender).is_none()
    }

    /// Gives it for the packet that was pushed last.
    #[inline]
    pub fn set_payload_crc(&mut self, crc: PayloadCrc) {
        self.batch.set_payload_crc(crc);
    }

    /// Sends the open batch, and whatever else is due.
    #[inline]
    pub fn flush(&mut self, now: Instant) {
        self.rings.flush();
        self.send_batch(now);
        if self.impairer.deadline().is_some_and(|due| due <= now) {
            self.impairer.release(now, &mut self.output);
        }
        self.run_sealing_timer(now);
        self.output.run_guest_timer(now);
        if self.is_backlogged() {
            self.output.send_backlog(now);
        }
    }

    /// Whether packets wait for a socket or a neighbour, so that no more should be made until a flush has sent them.
    #[inline]
    pub fn is_backlogged(&self) -> bool {
        !self.output.backlog.is_empty()
    }

    /// Starts to find out whether the peer in a slot has a port of its own, so that the CM's answer to it can go there.
    pub fn expect_peer(&mut self, now: Instant, envelope: &Envelope, slot: u8) {
        self.output.guests.route_to_slot(now, envelope, slot);
    }

    /// For a process that is about to end: another thread may have recorded packets that it has yet to write.
    pub fn finish_capture(&self) {
        self.output.recorder.iter().for_each(Recorder::write_soon);
    }

    /// Takes back the packet that was pushed last, which has this length.
    pub fn retract(&mut self, len: usize) {
        self.batch.retract(len);
    }

    /// Forgets the open batch.
    pub fn discard(&mut self) {
        self.batch.clear();
    }

    /// When [`flush`](Self::flush) next has something to do. Pushing, flushing and receiving may change it.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        Instant::earliest([
            self.impairer.deadline(),
            self.output.sealing.deadline(),
            self.output.guests.deadline(),
            self.is_backlogged().then_some(Instant::ZERO),
        ])
    }

    /// When the last packet leaves that an impairment holds back to some time before `limit`.
    pub fn last_delayed(&self, limit: Instant) -> Option<Instant> {
        self.impairer.last_due(limit)
    }

    /// Refills the inbox without blocking, and says whether anything came.
    ///
    /// Unless `thorough`, most calls read only the socket that last had traffic.
    #[inline]
    pub fn receive(&mut self, now: Instant, inbox: &mut Inbox, thorough: bool) -> bool {
        inbox.clear();
        let chores = self.input.read(&mut *self.output.datapath, inbox, thorough);
        if inbox.entries.is_empty() && !chores.group && !chores.multicast {
            return false;
        }
        self.group.sort(now, inbox);
        if chores.group {
            self.group.collect(now, inbox);
        }
        if chores.multicast {
            self.memberships.receive(inbox);
        }
        if self.is_sealed() {
            self.open_sealed(now, inbox);
        }
        for entry in &inbox.entries {
            let datagram = inbox.view(entry);
            self.output.counters.batches_received += 1;
            self.output.counters.packets_received +=
                datagram.bytes.len().div_ceil(datagram.segment_len) as u64;
            if let Some(recorder) = &mut self.output.recorder {
                recorder.record(Direction::Received, &datagram, entry.link);
            }
        }
        if !self.is_sealed() {
            self.refuse_sealed(now, inbox);
        }
        true
    }

    /// What to wait on. The list changes in [`follow`](Self::follow).
    ///
    /// The last is read by `housekeep`, the one before it by the rings, and the others by a thorough [`receive`](Self::receive).
    pub fn descriptors(&self) -> Vec<RawFd> {
        self.input.descriptors().chain([self.rings.descriptor(), self.watch.descriptor()]).collect()
    }

    /// Costs one system call. If the interface or our sockets may have to change, it gives the question to put to the
    /// kernel, which may keep it waiting, and the answer is for [`follow`](Self::follow).
    pub fn housekeep(&mut self, now: Instant) -> Option<impl FnOnce() -> HostState + use<>> {
        self.follow_key_file(now);
        self.rings.trim();
        let is_retry = self.group.must_listen(now);
        let known = (self.watch.take_change() || is_retry).then(|| self.interface.clone())?;
        Some(move || HostState {
            interface: known.refreshed().unwrap_or(known),
            ports: if is_retry { UdpPorts::read() } else { UdpPorts::default() },
        })
    }

    /// Returns the interface with the addresses that work.
    pub fn follow(&mut self, now: Instant, HostState { interface: found, ports }: HostState) -> Interface {
        self.group.udp_ports = ports;
        _ = self.output.datapath.listen(&found, &mut self.group);
        // This sets the time of any next try, for which an idle device must wake.
        self.group.must_listen(now);
        // Every listed GID must work, so a new address waits until we receive on it.
        let works = |address: &IpAddr| {
            self.group.receives_on(*address) || self.interface.addresses().contains(address)
        };
        let usable: Vec<_> = found.addresses().iter().copied().filter(works).collect();
        self.interface = found;
        self.interface.set_addresses(&usable);
        self.output.guests.set_addresses(&usable);
        self.issue_credentials();
        if self.rings.is_in_use() {
            self.rings.listen(&usable);
        }
        self.input.watch(&self.group, &self.memberships, &*self.output.datapath);
        self.interface.clone()
    }

    /// Starts to receive what is sent to a multicast group.
    pub fn join(&mut self, membership: Membership) -> Result<(), NetError> {
        self.memberships.add(membership)
    }

    pub fn leave(&mut self, group: IpAddr) {
        self.memberships.leave(group);
    }

    /// Sets the faults of one QP, or of the whole process, which replaces those of its QPs.
    pub fn set_impairment(&mut self, qp: Option<Qpn>, impairment: Impairment) {
        self.impairer.set(qp, impairment);
    }

    /// Drops what was set for a QP that is gone.
    pub fn forget(&mut self, qp: Qpn) {
        self.impairer.forget(qp);
    }

    /// Says whose packets follow.
    #[inline]
    pub fn set_sender(&mut self, local_qp: Qpn) {
        self.sender = self.impairer.singled_out(local_qp);
    }

    /// The packets that the sockets have carried, both ways.
    #[inline]
    pub fn socket_packets(&self) -> u64 {
        self.output.counters.packets_sent + self.output.counters.packets_received
    }

    /// Costs a system call for each socket.
    pub fn counters(&self) -> NetCounters {
        NetCounters {
            receive_overruns: self.output.datapath.overruns(),
            passed_on: self.group.passed_on,
            dropped_challenges: self.group.dropped_challenges,
            capture_failures: self.output.recorder.as_ref().map_or(0, Recorder::failures),
            shared_memory_sent: self.rings.counters.sent,
            shared_memory_received: self.rings.counters.received,
            shared_memory_overruns: self.rings.counters.overruns,
            shared_memory_corrupt: self.rings.counters.corrupt,
            ..self.output.sealing.counters(self.output.counters)
        }
    }

    /// Starts to find out why a peer is silent.
    pub fn probe(&mut self, now: Instant, envelope: &Envelope) {
        if envelope.protocol != Protocol::RoceV1 {
            self.probes.start(now, envelope, self.interface.index());
        }
    }

    /// Why a peer is silent, by ordinary traffic and any [`probe`](Self::probe).
    pub fn diagnose(&mut self, now: Instant, envelope: &Envelope, packet_len: usize) -> Option<Diagnosis> {
        if let Some(mismatch) = self.diagnose_keys(now, envelope) {
            return Some(Diagnosis::Keys(mismatch));
        }
        let refusal = self.output.last_error.filter(|(destination, _)| *destination == envelope.destination);
        if refusal.is_some_and(|(_, errno)| errno == libc::EMFILE) {
            return Some(Diagnosis::NoDescriptor);
        }
        let refusal =
            refusal.and_then(|(_, errno)| Diagnosis::from_icmp(errno, envelope.protocol.udp_port()?));
        let heard = self.output.datapath.diagnose(now, envelope).or(refusal);
        if envelope.protocol == Protocol::RoceV1 {
            return heard;
        }
        self.probes.diagnose(envelope, packet_len + self.overhead(), heard)
    }

    /// Checks that no router lies between, which RoCEv1 needs. It also starts to resolve the neighbour.
    pub fn check_segment(
        &mut self,
        now: Instant,
        source: IpAddr,
        destination: IpAddr,
    ) -> Result<(), NetError> {
        let envelope = Envelope { protocol: Protocol::RoceV1, source, destination, ..self.batch.envelope };
        match self.output.datapath.diagnose(now, &envelope) {
            Some(Diagnosis::NotRoutable) => Err(NetError::NotRoutable { peer: destination }),
            _ => Ok(()),
        }
    }

    #[inline]
    fn send_batch(&mut self, now: Instant) {
        if self.batch.is_empty() {
            return;
        }
        // With no carrier, a packet could only make the kernel ask for its neighbour in vain, and then wait.
        if !self.interface.is_up() && self.batch.envelope.source != self.batch.envelope.destination {
            self.output.counters.send_failures += self.batch.packets().len() as u64;
            self.batch.clear();
        } else if self.impairer.of(self.batch_sender).is_none() {
            self.output.send(now, &mut self.batch);
        } else {
            self.impairer.inflict(now, self.batch_sender, &mut self.batch, &mut self.output);
        }
    }
}

fn join_and_listen(
    interface: &Interface,
    settings: &Settings,
    tenant: Tenant,
) -> Result<(Group, Box<dyn Datapath>), NetError> {
    let listen = |mut group: Group| {
        let mut datapath = open_datapath(interface, settings, group.slot())?;
        datapath.listen(interface, &mut group).map(|()| (group, datapath))
    };
    // Only by trying does a process learn that another user has the ports.
    let first = listen(Group::join(interface, tenant)?)?;
    let Some(as_guest) = first.0.rejoin_as_guest(interface, tenant)? else { return Ok(first) };
    drop(first);
    listen(as_guest)
}

fn open_datapath(
    interface: &Interface,
    settings: &Settings,
    slot: u8,
) -> Result<Box<dyn Datapath>, NetError> {
    if settings.datapath == veroce_proto::Datapath::Packet || settings.protocol == Protocol::RoceV1 {
        Ok(Box::new(packet::Packet::open(interface, settings, slot)?))
    } else if settings.vlan.is_some() || settings.priority.is_some() {
        Err(NetError::TagNeedsPackets)
    } else {
        Ok(Box::new(udp::Udp::new(interface, settings)))
    }
}

fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}
