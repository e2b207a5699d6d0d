//! The datapath that needs no privilege: UDP sockets, in batches.

mod allowance;
mod egress;
mod paths;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::time::Duration;

use veroce_proto::{Instant, Settings};
use veroce_wire::{Envelope, Protocol, TrafficClass};

pub(super) use self::egress::Egress;
use self::paths::Paths;
use super::datapath::Datapath;
use super::inbox::{BUFFER_LEN, Entry, Timestamp};
use super::message::ReceiveHeaders;
use super::share::{Group, Listener};
use super::{Descriptor, Diagnosis, Inbox, Interface, NetError, bpf, socket};

pub(super) struct Udp {
    listeners: Vec<Listener>,
    link: u32,
    paths: Paths,
    burst: ReceiveHeaders,
    pub receive_buffer: libc::c_int,
    has_segmentation: bool,
    is_local_only: bool,
    /// A slot's sockets come with the drops of their earlier owners, and those that close take ours away.
    inherited_overruns: u64,
}

impl Udp {
    pub fn new(interface: &Interface, settings: &Settings) -> Self {
        // A kernel from before batches would ignore the control message, and send one long datagram.
        let has_segmentation = socket::open(libc::AF_INET, libc::SOCK_DGRAM, 0)
            .is_ok_and(|probe| socket::has_option(&probe, libc::SOL_UDP, libc::UDP_SEGMENT));
        let paths = Paths::new(interface.index());
        Self {
            listeners: Vec::new(),
            link: interface.index(),
            paths,
            burst: ReceiveHeaders::new(),
            receive_buffer: settings.receive_buffer.try_into().unwrap_or(libc::c_int::MAX),
            has_segmentation,
            is_local_only: false,
            inherited_overruns: 0,
        }
    }

    /// For use beside a packet socket, which has already seen whatever comes from another host.
    pub fn for_local_peers(interface: &Interface, settings: &Settings) -> Self {
        Self { is_local_only: true, ..Self::new(interface, settings) }
    }

    fn configure(&self, Listener { socket, address, .. }: &Listener) {
        if self.is_local_only {
            let is_loopback =
                [bpf::load_fact(libc::SKF_AD_HATYPE), bpf::if_equal(libc::ARPHRD_LOOPBACK.into(), 0, 1)];
            _ = socket::attach(
                socket,
                libc::SO_ATTACH_FILTER,
                &[is_loopback, [bpf::ACCEPT, bpf::DROP]].concat(),
            );
        } else {
            // The slot's last owner may have left that filter.
            _ = socket::set(socket, libc::SOL_SOCKET, libc::SO_DETACH_FILTER, 0);
        }
        prepare_to_receive(socket, *address, self.receive_buffer);
    }
}

impl Datapath for Udp {
    fn listen(&mut self, interface: &Interface, group: &mut Group) -> Result<(), NetError> {
        let is_gone = |listener: &mut Listener| !interface.addresses().contains(&listener.address);
        let gone: Vec<_> = self.listeners.extract_if(.., is_gone).collect();
        self.inherited_overruns = self.inherited_overruns.wrapping_sub(drops(&gone));
        self.paths.keep(interface.addresses());
        let listeners = group.listen(interface.addresses())?;
        listeners.iter().for_each(|listener| self.configure(listener));
        self.inherited_overruns = self.inherited_overruns.wrapping_add(drops(&listeners));
        self.listeners.extend(listeners);
        Ok(())
    }

    fn socket(&self, index: usize) -> Option<BorrowedFd<'_>> {
        self.listeners.get(index).map(|listener| listener.socket.as_fd())
    }

    fn receive(&mut self, socket: usize, count: usize, inbox: &mut Inbox) -> usize {
        let Some(listener) = self.listeners.get(socket) else { return 0 };
        let first = inbox.entries.len();
        let count =
            read(&mut self.burst, &listener.socket, (listener.protocol, listener.address), count, inbox);
        if listener.is_a_guests() {
            for index in (first..inbox.entries.len()).rev() {
                if listener.answer_probe(&inbox.view(&inbox.entries[index]), self.link) {
                    inbox.entries.remove(index);
                }
            }
        }
        count
    }

    fn overruns(&self) -> u64 {
        drops(&self.listeners).wrapping_sub(self.inherited_overruns)
    }

    fn prepare(&mut self, now: Instant, envelope: &mut Envelope) -> io::Result<()> {
        if envelope.protocol == Protocol::RoceV1 {
            return Err(io::Error::from_raw_os_error(libc::EPROTONOSUPPORT));
        }
        self.paths.select(now, envelope)
    }

    fn takes_batches(&self) -> bool {
        self.has_segmentation
    }

    fn send(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        self.paths.send(now, envelope, envelope.protocol.udp_port().unwrap_or(0), packets, segment_len)
    }

    fn send_to_port(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        port: u16,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        self.paths.send(now, envelope, port, packets, segment_len)
    }

    fn diagnose(&mut self, now: Instant, envelope: &Envelope) -> Option<Diagnosis> {
        self.paths.complaint(now, envelope)
    }
}

/// Every option is one that a sandbox may lack. Without the traffic class, no ECN mark is seen.
pub(super) fn prepare_to_receive(socket: &Descriptor, address: IpAddr, buffer: libc::c_int) {
    _ = socket::set(socket, libc::SOL_SOCKET, libc::SO_RCVBUF, buffer);
    // Without GRO, packets merely come one by one.
    _ = socket::set(socket, libc::SOL_UDP, libc::UDP_GRO, 1);
    // Without timestamps, a probe's wait in the socket counts as the network's.
    _ = socket::set(socket, libc::SOL_SOCKET, libc::SO_TIMESTAMPNS, 1);
    if address.is_ipv4() {
        _ = socket::set(socket, libc::SOL_IP, libc::IP_RECVTOS, 1);
        return;
    }
    // Cards and Soft-RoCE send no UDP checksum, even over IPv6.
    _ = socket::set(socket, libc::SOL_UDP, libc::UDP_NO_CHECK6_RX, 1);
    _ = socket::set(socket, libc::SOL_IPV6, libc::IPV6_RECVTCLASS, 1);
}

/// Moves up to `count` datagrams to the inbox, from a socket that is bound to `destination`.
#[inline]
pub(super) fn read(
    burst: &mut ReceiveHeaders,
    socket: &Descriptor,
    (protocol, destination): (Protocol, IpAddr),
    count: usize,
    inbox: &mut Inbox,
) -> usize {
    let (first, buffers) = inbox.spare(count);
    let burst = burst.receive(socket.as_raw_fd(), buffers, 0);
    inbox.occupy(burst.len());
    for (received, start) in burst.iter().zip((first..).step_by(BUFFER_LEN)) {
        let Some((source, source_port)) = received.from().as_ref().and_then(socket::ip_and_port) else {
            continue;
        };
        let (mut class, mut segment_len, mut arrived) = (0, received.len, None);
        for (level, kind, value) in received.control.iter() {
            let word = value.first_chunk().map_or(0, |word| u32::from_ne_bytes(*word));
            match (level, kind, value) {
                (libc::SOL_IP, libc::IP_TOS, [tos]) => class = *tos,
                (libc::SOL_IPV6, libc::IPV6_TCLASS, _) => class = word as u8,
                (libc::SOL_UDP, libc::UDP_GRO, _) => segment_len = word as usize,
                (libc::SOL_SOCKET, libc::SCM_TIMESTAMPNS, _) => arrived = timestamp(value),
                _ => {}
            }
        }
        let traffic_class = TrafficClass(class);
        let envelope = Envelope { protocol, source, destination, source_port, traffic_class };
        inbox
            .entries
            .push(Entry { arrived, ..Entry::new(envelope, start..start + received.len, segment_len) });
    }
    burst.len()
}

/// Reads a `timespec` of two 64-bit words.
#[inline]
fn timestamp(value: &[u8]) -> Option<Timestamp> {
    let ([seconds, nanos], []) = value.as_chunks() else { return None };
    let nanos = u32::try_from(u64::from_ne_bytes(*nanos)).ok()?;
    Some(Timestamp(Duration::new(u64::from_ne_bytes(*seconds), nanos)))
}

fn drops(listeners: &[Listener]) -> u64 {
    listeners.iter().map(|listener| u64::from(socket::occupancy(&listener.socket).drops)).sum()
}
