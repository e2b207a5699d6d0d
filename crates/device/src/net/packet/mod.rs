//! The datapath that writes whole Ethernet frames, and so can carry RoCEv1. It needs `CAP_NET_RAW`.
//!
//! It keeps a UDP datapath beside it: for peers on this host, which no frame reaches, and for CM requests,
//! which all of the address's processes take turns to read.

mod filter;
mod neighbours;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use veroce_proto::{Instant, Settings};
use veroce_wire::{Envelope, Protocol};

use self::neighbours::{Neighbours, NextHop};
use super::backlog::Stall;
use super::batch::{MAX_PACKETS, dest_qp, steering};
use super::datapath::Datapath;
use super::frame::{self, Ethernet};
use super::inbox::{BUFFER_LEN, Entry};
use super::message::{self, ReceiveHeaders, Received};
use super::share::{Group, is_for_common_slot};
use super::udp::Udp;
use super::{Descriptor, Diagnosis, Inbox, Interface, NetError, socket};

const LOOPBACK: u32 = 1;
/// A `virtio_net_hdr` precedes each frame, and says whether it is a whole batch.
const OFFLOAD_LEN: usize = 10;
const VLAN_ID: u16 = 0xFFF;

pub(super) struct Packet {
    /// On the interface, then on loopback for RoCEv1 within this host. If those are one, so are the sockets.
    taps: Vec<Descriptor>,
    udp: Udp,
    neighbours: Neighbours,
    /// Where the envelope last prepared goes.
    next_hop: NextHop,
    mac: [u8; 6],
    addresses: Vec<IpAddr>,
    vlan: Option<u16>,
    priority: Option<u8>,
    cnp_dscp: u8,
    burst: ReceiveHeaders,
}

impl Packet {
    pub fn open(interface: &Interface, settings: &Settings, slot: u8) -> Result<Self, NetError> {
        if interface.mac() == [0; 6] && !interface.is_loopback() {
            return Err(NetError::NotEthernet { netdev: interface.netdev().to_owned() });
        }
        let udp = Udp::for_local_peers(interface, settings);
        let links = [interface.index(), LOOPBACK];
        let taps = links[usize::from(interface.is_loopback())..].iter();
        let taps = taps.map(|&link| open_tap(link, slot, udp.receive_buffer)).collect::<io::Result<_>>();
        Ok(Self {
            taps: taps.map_err(|cause| match cause.raw_os_error() {
                Some(libc::EPERM) => NetError::NeedsRawSockets,
                _ => NetError::System { action: "open a packet socket", cause },
            })?,
            udp,
            neighbours: Neighbours::open(interface.index()).map_err(NetError::cannot("read the routes"))?,
            next_hop: NextHop::Local,
            mac: interface.mac(),
            addresses: Vec::new(),
            vlan: settings.vlan,
            priority: settings.priority,
            cnp_dscp: settings.cnp_dscp,
            burst: ReceiveHeaders::new(),
        })
    }

    /// Unless set, and always for CNPs, the priority is the DSCP's class, as switches map it by default.
    fn tag(&self, envelope: &Envelope) -> Option<u16> {
        let dscp = envelope.traffic_class.dscp();
        let priority = self.priority.filter(|_| dscp != self.cnp_dscp).unwrap_or(dscp >> 3);
        let is_tagged = self.vlan.is_some() || self.priority.is_some();
        is_tagged.then(|| u16::from(priority) << 13 | self.vlan.unwrap_or(0))
    }

    fn uses_udp(&self, envelope: &Envelope) -> bool {
        self.next_hop == NextHop::Local && envelope.protocol != Protocol::RoceV1
    }
}

impl Datapath for Packet {
    fn listen(&mut self, interface: &Interface, group: &mut Group) -> Result<(), NetError> {
        self.mac = interface.mac();
        self.neighbours.clear();
        group.has_tap = true;
        self.udp.listen(interface, group)?;
        self.addresses = interface.addresses().to_vec();
        Ok(())
    }

    fn socket(&self, index: usize) -> Option<BorrowedFd<'_>> {
        self.taps.get(index).map(AsFd::as_fd).or_else(|| self.udp.socket(index - self.taps.len()))
    }

    fn receive(&mut self, socket: usize, count: usize, inbox: &mut Inbox) -> usize {
        let Some(tap) = self.taps.get(socket) else {
            return self.udp.receive(socket - self.taps.len(), count, inbox);
        };
        let (first, buffers) = inbox.spare(count);
        let burst = self.burst.receive(tap.as_raw_fd(), buffers, 0);
        inbox.occupy(burst.len());
        for (received, start) in burst.iter().zip((first..).step_by(BUFFER_LEN)) {
            let entry = read(received, &inbox.bytes[start..start + received.len], start);
            inbox.entries.extend(entry.filter(|it| self.addresses.contains(&it.envelope.destination)));
        }
        burst.len()
    }

    fn overruns(&self) -> u64 {
        self.taps.iter().map(|tap| u64::from(socket::occupancy(tap).drops)).sum()
    }

    fn prepare(&mut self, now: Instant, envelope: &mut Envelope) -> io::Result<()> {
        self.next_hop = self.neighbours.resolve(now, envelope);
        match self.next_hop {
            _ if self.uses_udp(envelope) => self.udp.prepare(now, envelope),
            NextHop::Resolving => Ok(()),
            hop if hop.fault(envelope.protocol).is_some() => {
                Err(io::Error::from_raw_os_error(libc::EHOSTUNREACH))
            }
            _ => Ok(()),
        }
    }

    fn link(&self, envelope: &Envelope) -> Option<Ethernet> {
        match self.next_hop {
            NextHop::Neighbour { mac: Some(destination), .. } => {
                Some(Ethernet { source: self.mac, destination, tag: self.tag(envelope) })
            }
            _ => None,
        }
    }

    fn takes_batches(&self) -> bool {
        self.udp.takes_batches()
    }

    fn send(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        if self.uses_udp(envelope) {
            return self.udp.send(now, envelope, packets, segment_len);
        }
        self.send_rest(envelope, packets, segment_len, 0)
    }

    fn send_rest(
        &mut self,
        envelope: &Envelope,
        packets: &[u8],
        segment_len: usize,
        mut sent: usize,
    ) -> io::Result<()> {
        if self.next_hop == NextHop::Resolving {
            return Err(Stall::Neighbour.into());
        }
        let (tap, link) = match self.link(envelope) {
            Some(link) => (&self.taps[0], link),
            None => {
                (&self.taps[self.taps.len() - 1], Ethernet { source: [0; 6], destination: [0; 6], tag: None })
            }
        };
        let mut room = [[0; OFFLOAD_LEN + frame::MAX_HEADERS_LEN]; MAX_PACKETS];
        let mut frames = arrayvec::ArrayVec::<_, MAX_PACKETS>::new();
        for ((id, packet), room) in (0..).zip(packets.chunks(segment_len)).zip(&mut room) {
            let len = link.encode(envelope, packet.len(), id, &mut room[OFFLOAD_LEN..]).len();
            frames.push([io::IoSlice::new(&room[..OFFLOAD_LEN + len]), io::IoSlice::new(packet)]);
        }
        while sent < frames.len() {
            let outcome = message::send_each(tap.as_raw_fd(), &frames[sent..]);
            sent += outcome.map_err(|error| Stall::if_full(error, tap.as_raw_fd(), sent))?;
        }
        Ok(())
    }

    fn send_to_port(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        port: u16,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        if self.uses_udp(envelope) {
            return self.udp.send_to_port(now, envelope, port, packets, segment_len);
        }
        self.send(now, envelope, packets, segment_len)
    }

    fn diagnose(&mut self, now: Instant, envelope: &Envelope) -> Option<Diagnosis> {
        let hop = self.neighbours.resolve(now, envelope);
        hop.fault(envelope.protocol).or_else(|| self.udp.diagnose(now, envelope))
    }
}

fn open_tap(link: u32, slot: u8, receive_buffer: libc::c_int) -> io::Result<Descriptor> {
    // With no protocol it receives nothing until it is bound, by when the filter is in place.
    let tap = socket::open(libc::AF_PACKET, libc::SOCK_RAW, 0)?;
    socket::attach(&tap, libc::SO_ATTACH_FILTER, &filter::program(slot, link != LOOPBACK))?;
    socket::set(&tap, libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1)?;
    socket::set(&tap, libc::SOL_PACKET, libc::PACKET_AUXDATA, 1)?;
    // This only saves the filter some work.
    _ = socket::set(&tap, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, 1);
    socket::set(&tap, libc::SOL_SOCKET, libc::SO_RCVBUF, receive_buffer)?;
    socket::set(&tap, libc::SOL_SOCKET, libc::SO_SNDBUF, socket::SEND_BUFFER)?;
    // Only a socket for every protocol sees frames of a VLAN that the kernel has no interface for.
    let protocol = if link == LOOPBACK { veroce_wire::ROCEV1_ETHERTYPE } else { libc::ETH_P_ALL as u16 };
    socket::bind_link(&tap, link, protocol)?;
    Ok(tap)
}

/// Finds the packets in a frame that lies at `start` in the inbox.
fn read(received: &Received, bytes: &[u8], start: usize) -> Option<Entry> {
    let (offload, frame) = bytes.split_first_chunk::<OFFLOAD_LEN>()?;
    let frame::Parsed { link, envelope, ipv4_id, packets } = frame::parse(frame)?;
    let (tag, first) = (stripped_tag(received), &frame[packets.clone()]);
    let reaches_udp = envelope.protocol != Protocol::RoceV1 && tag.unwrap_or(0) & VLAN_ID == 0;
    if reaches_udp && is_for_common_slot(first) {
        return None;
    }
    let batched_len = usize::from(u16::from_ne_bytes([offload[4], offload[5]]));
    let is_batch = offload[1] != 0 && batched_len != 0;
    Some(Entry {
        arrived: None,
        envelope,
        range: start + OFFLOAD_LEN + packets.start..start + OFFLOAD_LEN + packets.end,
        segment_len: if is_batch { batched_len } else { packets.len().max(1) },
        // The packets of a batch may have had one ID or consecutive ones.
        ipv4_id: ipv4_id.filter(|_| !is_batch),
        link: Some(Ethernet { tag, ..link }),
        is_seen_by_all: steering(dest_qp(first)) == 0,
    })
}

/// The kernel takes the tag out of a frame, and reports it in a `tpacket_auxdata`.
fn stripped_tag(received: &Received) -> Option<u16> {
    let (.., data) =
        received.control.iter().find(|it| (it.0, it.1) == (libc::SOL_PACKET, libc::PACKET_AUXDATA))?;
    let is_tagged = u32::from_ne_bytes(*data.first_chunk()?) & libc::TP_STATUS_VLAN_VALID != 0;
    let tag = data.get(std::mem::offset_of!(libc::tpacket_auxdata, tp_vlan_tci)..)?.first_chunk()?;
    is_tagged.then(|| u16::from_ne_bytes(*tag))
}
