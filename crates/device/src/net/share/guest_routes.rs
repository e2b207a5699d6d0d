//! The sender's half of [`guest_ports`]: which packets go to a guest's own port, and not to 4791 or 4794.
//!
//! A QP number in the guests' range may also be a card's, or be behind a firewall. So the port is tried first: on
//! this host by asking the kernel, and on another by a probe, for whose answer the packets wait.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, connect, recv, send};
use veroce_proto::Instant;
use veroce_wire::{Envelope, Protocol};

use super::guest_ports::{self, PROBE_LEN, SLOTS};
use super::port_table::PortTable;
use super::steering::{Addressee, is_for_common_slot};
use crate::net::batch::dest_qp;
use crate::net::{Descriptor, socket};

/// How long packets wait for a probe's answer. A QP usually has 0.5 s.
const PATIENCE: Duration = Duration::from_millis(200);
/// The least and the most between two looks for the answer.
const LOOK: std::ops::RangeInclusive<Duration> = Duration::from_micros(100)..=Duration::from_millis(10);
/// A port that did not answer is tried again after this at first, and at last after that.
const RETRY: std::ops::RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(64);
/// Past this, packets that would wait are lost, as in a full socket.
const MAX_HELD_BYTES: usize = 8 << 20;
/// Each probe has a socket. Further ones wait their turn.
const MAX_SOCKETS: usize = 8;
const MAX_PEERS: usize = 1 << 16;

/// A process, by its address and its slot.
type Peer = (IpAddr, u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::net) enum Route {
    /// To the protocol's own port.
    Standard,
    Port(u16),
    /// Give the packets to [`GuestRoutes::hold`].
    Pending,
}

#[derive(Clone, Copy)]
enum Reach {
    /// For good: when its process ends, what is still sent to it must not turn to the first user.
    Direct,
    /// Its first probe is under way.
    Pending,
    Standard {
        retry_at: Instant,
        pause: Duration,
    },
}

struct Probe {
    peer: Peer,
    source: IpAddr,
    token: [u8; 8],
    /// Connected, so that it hears of a closed port. With when the first probe left.
    socket: Option<(Descriptor, Instant)>,
    next_look: Instant,
}

/// A batch that has waited for a probe.
pub(in crate::net) struct Held {
    pub envelope: Envelope,
    pub packets: Vec<u8>,
    pub segment_len: usize,
    peer: Peer,
}

#[derive(Default)]
pub(in crate::net) struct GuestRoutes {
    link: u32,
    /// The interface's, whose listeners `ports` knows.
    addresses: Vec<IpAddr>,
    ports: Option<Arc<PortTable>>,
    peers: HashMap<Peer, Reach, rustc_hash::FxBuildHasher>,
    probes: Vec<Probe>,
    held: Vec<Held>,
    held_bytes: usize,
    deadline: Option<Instant>,
}

impl super::Group {
    pub(in crate::net) fn guest_routes(&self, addresses: &[IpAddr]) -> GuestRoutes {
        let (link, ports) = (self.attachment.names.link, Some(Arc::clone(&self.ports)));
        GuestRoutes { link, addresses: addresses.to_vec(), ports, ..GuestRoutes::default() }
    }
}

impl GuestRoutes {
    pub fn set_addresses(&mut self, addresses: &[IpAddr]) {
        self.addresses = addresses.to_vec();
    }

    /// Where a batch goes, by its first packet.
    #[inline]
    pub fn route(&mut self, now: Instant, envelope: &Envelope, packets: &[u8]) -> Route {
        match dest_qp(packets).slot() {
            0 => self.route_to_no_slot(envelope, packets),
            slot if SLOTS.contains(&slot) => self.route_to_slot(now, envelope, slot),
            _ => Route::Standard,
        }
    }

    /// Finds the route to a process, or starts to.
    pub fn route_to_slot(&mut self, now: Instant, envelope: &Envelope, slot: u8) -> Route {
        if envelope.protocol == Protocol::RoceV1 || !SLOTS.contains(&slot) {
            return Route::Standard;
        }
        let peer = (envelope.destination, slot);
        match self.peers.get_mut(&peer) {
            Some(Reach::Direct) => Route::Port(guest_ports::port(slot, envelope.protocol)),
            Some(Reach::Pending) => Route::Pending,
            Some(Reach::Standard { retry_at, .. }) => {
                if *retry_at <= now {
                    *retry_at = Instant::NEVER;
                    self.start_probe(now, envelope.source, peer);
                }
                Route::Standard
            }
            None => self.route_to_new_peer(now, envelope, peer),
        }
    }

    #[cold]
    fn route_to_new_peer(&mut self, now: Instant, envelope: &Envelope, peer: Peer) -> Route {
        if self.peers.len() == MAX_PEERS {
            self.peers.retain(|_, reach| matches!(reach, Reach::Pending));
        }
        match self.is_bound_here(peer) {
            Some(false) => Route::Standard,
            Some(true) => {
                self.peers.insert(peer, Reach::Direct);
                Route::Port(guest_ports::port(peer.1, envelope.protocol))
            }
            None => {
                self.peers.insert(peer, Reach::Pending);
                self.start_probe(now, envelope.source, peer);
                Route::Pending
            }
        }
    }

    /// The CM's messages start no probe, since half of Linux's communication ids look like a guest's.
    fn route_to_no_slot(&self, envelope: &Envelope, packets: &[u8]) -> Route {
        let Envelope { protocol, destination, .. } = *envelope;
        let is_ours = || self.addresses.contains(&destination);
        let slot = match Addressee::of(protocol, packets) {
            Addressee::Slot(slot) => Some(slot),
            Addressee::Service(service) if is_ours() => {
                self.ports.as_ref().and_then(|ports| ports.listener(service, destination))
            }
            _ => None,
        };
        let Some(slot) = slot.filter(|slot| protocol != Protocol::RoceV1 && SLOTS.contains(slot)) else {
            return Route::Standard;
        };
        let direct = Route::Port(guest_ports::port(slot, protocol));
        match (self.is_bound_here((destination, slot)), self.peers.get(&(destination, slot))) {
            (Some(true), _) => direct,
            // If the process has died, only a stand-in can answer these.
            (None, _) if is_for_common_slot(packets) => Route::Standard,
            (None, Some(Reach::Direct)) => direct,
            (None, Some(Reach::Pending)) => Route::Pending,
            _ => Route::Standard,
        }
    }

    /// Whether somebody has the peer's port, if its address is this host's.
    fn is_bound_here(&self, (address, slot): Peer) -> Option<bool> {
        let family = if address.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
        let socket = socket::open(family, libc::SOCK_DGRAM, 0).ok()?;
        // So that two who look at once do not find each other.
        _ = socket::set(&socket, libc::SOL_SOCKET, libc::SO_REUSEADDR, 1);
        match socket::bind(&socket, address, guest_ports::port(slot, Protocol::Veroce), self.link) {
            Err(error) => (error.kind() == io::ErrorKind::AddrInUse).then_some(true),
            // With `ip_nonlocal_bind`, any address can be bound.
            Ok(()) => (address.is_loopback() || self.addresses.contains(&address)).then_some(false),
        }
    }

    fn start_probe(&mut self, now: Instant, source: IpAddr, peer: Peer) {
        let token = getrandom::u64().unwrap_or(now.as_nanos()).to_ne_bytes();
        self.probes.push(Probe { peer, source, token, socket: None, next_look: now });
        self.deadline = Some(now);
    }

    /// Keeps a batch whose route is pending.
    pub fn hold(&mut self, envelope: &Envelope, packets: &[u8], segment_len: usize) -> io::Result<()> {
        let slot = match Addressee::of(envelope.protocol, packets) {
            Addressee::Slot(slot) if self.held_bytes < MAX_HELD_BYTES => slot,
            _ => return Err(Errno::ENOBUFS.into()),
        };
        self.held_bytes += packets.len();
        let peer = (envelope.destination, slot);
        self.held.push(Held { envelope: *envelope, packets: packets.to_vec(), segment_len, peer });
        Ok(())
    }

    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    /// Sends probes and looks for their answers. Gives the batches whose routes are now known, in their order.
    pub fn on_timer(&mut self, now: Instant) -> Vec<Held> {
        let mut index = 0;
        while let Some(probe) = self.probes.get_mut(index).filter(|_| index < MAX_SOCKETS) {
            let Some(is_answered) = probe.advance(now, self.link) else {
                index += 1;
                continue;
            };
            let peer = self.probes.remove(index).peer;
            let pause = match self.peers.get(&peer) {
                Some(Reach::Standard { pause, .. }) => (*pause * 2).min(*RETRY.end()),
                _ => *RETRY.start(),
            };
            let standard = Reach::Standard { retry_at: now + pause, pause };
            self.peers.insert(peer, if is_answered { Reach::Direct } else { standard });
        }
        self.deadline = self.probes.iter().take(MAX_SOCKETS).map(|probe| probe.next_look).min();
        let is_settled = |it: &mut Held| !matches!(self.peers.get(&it.peer), Some(Reach::Pending));
        let settled: Vec<_> = self.held.extract_if(.., is_settled).collect();
        self.held_bytes -= settled.iter().map(|it| it.packets.len()).sum::<usize>();
        settled
    }
}

impl Probe {
    /// Whether the port has answered, once that is decided.
    fn advance(&mut self, now: Instant, link: u32) -> Option<bool> {
        if now < self.next_look {
            return None;
        }
        if self.socket.is_none() {
            self.socket = self.open(link).ok().map(|socket| (socket, now));
        }
        let Some((socket, started)) = &self.socket else { return Some(false) };
        let (mut answer, waited) = ([0; PROBE_LEN], now - *started);
        match recv(socket.as_raw_fd(), &mut answer, MsgFlags::empty()) {
            Ok(_) if answer[..] == guest_ports::answer(&self.token) => return Some(true),
            Ok(_) | Err(Errno::EAGAIN) if waited < PATIENCE => {}
            _ => return Some(false),
        }
        self.next_look = now + waited.clamp(*LOOK.start(), *LOOK.end());
        // The first few looks come sooner than a repeat is worth.
        let must_send = waited.is_zero() || waited >= *LOOK.end() / 4;
        let sent =
            must_send.then(|| send(socket.as_raw_fd(), &guest_ports::probe(self.token), MsgFlags::empty()));
        (sent == Some(Err(Errno::ECONNREFUSED))).then_some(false)
    }

    fn open(&self, link: u32) -> io::Result<Descriptor> {
        let (socket, (address, slot)) = (socket::open_udp(self.source)?, self.peer);
        socket::bind(&socket, self.source, 0, link)?;
        connect(
            socket.as_raw_fd(),
            &socket::endpoint(address, guest_ports::port(slot, Protocol::Veroce), link),
        )?;
        Ok(socket)
    }
}
