//! The sender's half of [`guest_ports`]: which packets go to a guest's own port, and not to 4791 or 4794.
//!
//! A QP number in the guests' range may also be a card's, or be behind a firewall. So the port is tried first: on
//! this host by asking the kernel, and on another by a probe, for whose answer the packets wait.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, connect, recv, send};
use veroce_proto::Instant;
use veroce_wire::sealed::{self, Kind};
use veroce_wire::{Envelope, Protocol};

use super::guest_ports::{self, PROBE_LEN, SLOTS};
use super::port_table::PortTable;
use super::steering::{Addressee, is_for_common_slot};
use crate::net::batch::dest_qp;
use crate::net::{Descriptor, socket};

/// How long packets wait for a probe's answer, its wait for a socket included. A QP usually has 0.5 s.
const PATIENCE: Duration = Duration::from_millis(200);
/// The least and the most between two looks for the answer.
const LOOK: std::ops::RangeInclusive<Duration> = Duration::from_micros(100)..=Duration::from_millis(10);
/// A port that did not answer is tried again after this at first, and at last after that.
const RETRY: std::ops::RangeInclusive<Duration> = Duration::from_millis(250)..=Duration::from_secs(64);
/// Past this, packets that would wait are lost, as in a full socket.
const MAX_HELD_BYTES: usize = 8 << 20;
/// Each probe has a socket. Further ones wait their turn.
const MAX_SOCKETS: usize = 8;
/// Past this, a peer's packets go to the standard port, and it is probed later.
const MAX_PROBES: usize = 1024;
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
    expires: Instant,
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
    /// Oldest first, so none expires before those that have the sockets.
    probes: VecDeque<Probe>,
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
            slot if !SLOTS.contains(&slot) => Route::Standard,
            slot if is_notice(envelope.protocol, packets) => self.route_notice(envelope, slot),
            slot => self.route_to_slot(now, envelope, slot),
        }
    }

    /// Anybody can draw a notice, to any address and slot. So it starts no probe, waits for none, and leaves no state.
    #[cold]
    fn route_notice(&self, envelope: &Envelope, slot: u8) -> Route {
        let peer = (envelope.destination, slot);
        if matches!(self.peers.get(&peer), Some(Reach::Direct)) || self.is_bound_here(peer) == Some(true) {
            return Route::Port(guest_ports::port(slot, envelope.protocol));
        }
        Route::Standard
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
                if *retry_at <= now && self.probes.len() < MAX_PROBES {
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
        if self.peers.len() >= MAX_PEERS {
            self.peers.retain(|_, reach| matches!(reach, Reach::Pending));
        }
        match self.is_bound_here(peer) {
            Some(false) => Route::Standard,
            Some(true) => {
                self.peers.insert(peer, Reach::Direct);
                Route::Port(guest_ports::port(peer.1, envelope.protocol))
            }
            None if self.probes.len() >= MAX_PROBES => {
                self.peers.insert(peer, Reach::Standard { retry_at: now, pause: *RETRY.start() });
                Route::Standard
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
        self.probes.push_back(Probe {
            peer,
            source,
            token,
            expires: Instant::NEVER,
            socket: None,
            next_look: now,
        });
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
        // A new probe makes this call due at once. If it is late, that is no fault of the peer's.
        for probe in self.probes.iter_mut().rev().take_while(|probe| probe.expires == Instant::NEVER) {
            probe.expires = now + PATIENCE;
        }
        let mut index = 0;
        while let Some(probe) = self.probes.get_mut(index).filter(|_| index < MAX_SOCKETS) {
            let Some(is_answered) = probe.advance(now, self.link) else {
                index += 1;
                continue;
            };
            let (peer, was_crowded_out) = (probe.peer, probe.was_crowded_out(now));
            self.probes.remove(index);
            let pause = match self.peers.get(&peer) {
                // So it comes before the silent ones next time.
                Some(Reach::Standard { pause, .. }) if was_crowded_out => *pause,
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

#[inline]
fn is_notice(protocol: Protocol, packet: &[u8]) -> bool {
    sealed::Header::parse(protocol, packet).is_some_and(|header| {
        matches!(header.kind, Kind::NoSession | Kind::WrongKey | Kind::NoKey | Kind::KeyNeeded)
    })
}

impl Probe {
    /// Whether it has expired after spending most of its time without a socket.
    fn was_crowded_out(&self, now: Instant) -> bool {
        now >= self.expires && self.socket.as_ref().is_none_or(|(_, started)| now - *started < PATIENCE / 2)
    }

    /// Whether the port has answered, once that is decided.
    fn advance(&mut self, now: Instant, link: u32) -> Option<bool> {
        if now < self.next_look {
            return None;
        }
        if self.socket.is_none() && now < self.expires {
            self.socket = self.open(link).ok().map(|socket| (socket, now));
        }
        let Some((socket, started)) = &self.socket else { return Some(false) };
        let (mut answer, waited) = ([0; PROBE_LEN], now - *started);
        match recv(socket.as_raw_fd(), &mut answer, MsgFlags::empty()) {
            Ok(_) if answer[..] == guest_ports::answer(&self.token) => return Some(true),
            Ok(_) | Err(Errno::EAGAIN) if now < self.expires => {}
            _ => return Some(false),
        }
        self.next_look = self.expires.min(now + waited.clamp(*LOOK.start(), *LOOK.end()));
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

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, UdpSocket};

    use veroce_wire::{Header, Opcode, Psn, Qpn, TrafficClass};

    use super::*;

    const START: Instant = Instant::ZERO;

    /// To an address of this test's own.
    fn envelope(test: u8) -> Envelope {
        let [.., high, low] = std::process::id().to_be_bytes();
        let address = Ipv4Addr::new(127, high & !1, low, test).into();
        let (protocol, traffic_class) = (Protocol::Veroce, TrafficClass(0));
        Envelope { protocol, source: address, destination: address, source_port: 0xFA00, traffic_class }
    }

    /// To an address that is not this host's. Nothing is sent there, since these tests run no timer.
    fn remote(host: usize) -> Envelope {
        let destination = std::net::Ipv6Addr::from_bits(0x2001_0db8 << 96 | host as u128).into();
        Envelope { destination, ..envelope(1) }
    }

    fn send_to(slot: u8) -> Vec<u8> {
        Header::new(Opcode::SEND_ONLY, Qpn::new(u32::from(slot) << 16 | 9), Psn::new(0))
            .to_packet(Protocol::Veroce, &[])
    }

    #[test]
    fn notices_start_no_probe_and_take_a_known_route() {
        let (mut routes, protocol, slot) = (GuestRoutes::default(), Protocol::Veroce, *SLOTS.start());
        let header = sealed::Header {
            kind: Kind::Data,
            source_port: 0,
            source_slot: 1,
            dest_slot: slot,
            protocol,
            session: 0,
            counter: 0,
        };
        routes.peers.insert((remote(2).destination, slot), Reach::Direct);
        for kind in [Kind::NoSession, Kind::WrongKey, Kind::NoKey, Kind::KeyNeeded] {
            let notice = sealed::Header { kind, ..header }.encode();
            assert_eq!(routes.route(START, &remote(1), &notice), Route::Standard);
            assert_eq!(routes.route(START, &remote(2), &notice), Route::Port(61762));
        }
        assert_eq!((routes.probes.len(), routes.peers.len()), (0, 1));
        assert_eq!(routes.route(START, &remote(1), &header.encode()), Route::Pending);
    }

    #[test]
    fn probes_and_peers_are_bounded() {
        let (mut routes, packet) = (GuestRoutes::default(), send_to(*SLOTS.end()));
        for host in (0..MAX_PROBES + 9).chain(0..MAX_PROBES + 9) {
            let expected = if host < MAX_PROBES { Route::Pending } else { Route::Standard };
            assert_eq!(routes.route(START, &remote(host), &packet), expected);
        }
        assert_eq!(routes.probes.len(), MAX_PROBES);
        routes.peers.extend((0..MAX_PEERS).map(|host| ((remote(host).destination, 200), Reach::Direct)));
        routes.route(START, &remote(MAX_PEERS), &packet);
        assert_eq!(routes.peers.len(), MAX_PROBES + 1);
    }

    #[test]
    fn silent_peers_hold_no_packet_past_the_patience_and_starve_no_other() {
        let (mut routes, envelope) = (GuestRoutes::default(), envelope(2));
        let slots: Vec<_> = SLOTS.take(3 * MAX_SOCKETS + 1).collect();
        let bind =
            |slot: &u8| UdpSocket::bind((envelope.destination, guest_ports::port(*slot, envelope.protocol)));
        let ports: Vec<_> = slots.iter().map(|slot| bind(slot).unwrap()).collect();
        // As if they were on another host.
        for &slot in &slots {
            routes.peers.insert((envelope.destination, slot), Reach::Pending);
            routes.start_probe(START, envelope.source, (envelope.destination, slot));
            routes.hold(&envelope, &send_to(slot), 64).unwrap();
        }
        let mut now = START;
        while routes.is_holding() {
            now = routes.deadline().unwrap();
            routes.on_timer(now);
        }
        assert_eq!((now - START, routes.deadline()), (PATIENCE, None));

        // Only the last in the queue answers.
        let (last, mut probe) = (ports.last().unwrap(), [0; PROBE_LEN]);
        last.set_nonblocking(true).unwrap();
        while slots
            .iter()
            .map(|&slot| routes.route_to_slot(now, &envelope, slot))
            .fold(true, |all, route| all & (route == Route::Standard))
        {
            routes.on_timer(now);
            if let Ok((_, from)) = last.recv_from(&mut probe) {
                last.send_to(&guest_ports::answer(&probe[8..]), from).unwrap();
            }
            now += *LOOK.end();
            assert!(now - START < Duration::from_secs(5));
        }
    }
}
