//! The sockets that packets leave from: one for each source address and port, opened on first use.
//!
//! None is connected, since only an unconnected socket has IPv4 IDs that the ICRC can predict.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::time::Duration;

use veroce_proto::Instant;
use veroce_wire::{Envelope, TrafficClass};

use super::allowance::Allowance;
use super::egress::Egress;
use crate::net::backlog::Stall;
use crate::net::inbox::BUFFER_LEN;
use crate::net::message::{self, Control, ReceiveHeaders};
use crate::net::{Descriptor, Diagnosis, bpf, socket};

/// The source ports that every QP, process and user shares.
const SHARED_PORTS: Range<u16> = 0xFA00..0xFB00;
/// RoCE's source ports start here. A peer must not make us bind a lower one, which a service may need.
const FIRST_ROCE_PORT: u16 = 0xC000;
/// The ports outside the shared range that we hold at once, in order to answer from them.
const BORROWED_PORTS: usize = 16;
/// A borrowed port that has been idle this long may make room for another.
const BORROWED_IDLE: Duration = Duration::from_secs(1);

/// After a port could not be opened, the open ones serve for this long before another is tried.
const REOPEN: Duration = Duration::from_secs(1);

const COMPLAINTS: usize = 32;
const COMPLAINT_LIFE: Duration = Duration::from_secs(60);

struct Path {
    socket: Descriptor,
    /// What the socket sends with unless a control message says otherwise.
    class: TrafficClass,
    _allowance: Allowance,
}

struct Borrowed {
    port: u16,
    /// `None` if the port is taken, which is worth remembering too.
    path: Option<Path>,
    used: Instant,
}

/// The paths from one address.
struct Source {
    address: IpAddr,
    shared: Vec<Option<Path>>,
    /// The shared ports that are open, and until when no other is tried since one could not be.
    open: Vec<u16>,
    is_full_until: Instant,
    borrowed: Vec<Borrowed>,
}

/// What an ICMP message said about a destination.
struct Complaint {
    about: (IpAddr, u16),
    diagnosis: Diagnosis,
    heard: Instant,
}

pub(super) struct Paths {
    link: u32,
    sources: Vec<Source>,
    complaints: VecDeque<Complaint>,
    egress: Egress,
    /// Until the first packet, since the program may take every other descriptor.
    spare: Option<Descriptor>,
}

impl Paths {
    pub fn new(link: u32) -> Self {
        Self {
            link,
            sources: Vec::new(),
            complaints: VecDeque::new(),
            egress: Egress::new(link),
            spare: Descriptor::spare(),
        }
    }

    /// Closes the sockets of every other address.
    pub fn keep(&mut self, addresses: &[IpAddr]) {
        self.sources.retain(|source| addresses.contains(&source.address));
        self.egress.forget();
    }

    /// Opens the envelope's source port, or failing that puts one of ours in its place.
    #[inline]
    pub fn select(&mut self, now: Instant, envelope: &mut Envelope) -> io::Result<()> {
        let index = self.sources.iter().position(|it| it.address == envelope.source).unwrap_or_else(|| {
            self.spare = None;
            let shared = SHARED_PORTS.map(|_| None).collect();
            self.sources.push(Source {
                address: envelope.source,
                shared,
                open: Vec::new(),
                is_full_until: Instant::ZERO,
                borrowed: Vec::new(),
            });
            self.sources.len() - 1
        });
        envelope.source_port = self.sources[index].select(now, envelope, self.link)?;
        Ok(())
    }

    #[inline]
    pub fn send(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        port: u16,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        let source = self.sources.iter().find(|it| it.address == envelope.source);
        let path = source.and_then(|it| it.path(envelope.source_port)).ok_or(io::ErrorKind::NotConnected)?;
        let to = socket::endpoint(envelope.destination, port, self.link);
        let mut control = Control::new();
        if packets.len() > segment_len {
            control.push(libc::SOL_UDP, libc::UDP_SEGMENT, &(segment_len as u16).to_ne_bytes());
        }
        if envelope.traffic_class != path.class {
            let (level, name) = class_option(envelope.source);
            control.push(level, name, &libc::c_int::from(envelope.traffic_class.0).to_ne_bytes());
        }
        self.egress.steer(now, envelope.source, envelope.destination, &mut control);
        let send = || message::send(path.socket.as_raw_fd(), &to, packets, &control);
        let outcome = send().or_else(|error| {
            // The error may be an ICMP message about an earlier packet, to any destination.
            let is_local = matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::EAGAIN));
            if !is_local && path.hear(now, &mut self.complaints) { send() } else { Err(error) }
        });
        outcome.map_err(|error| Stall::if_full(error, path.socket.as_raw_fd(), 0))
    }

    /// What ICMP lately said about this destination.
    pub fn complaint(&mut self, now: Instant, envelope: &Envelope) -> Option<Diagnosis> {
        for source in &self.sources {
            for path in source.shared.iter().chain(source.borrowed.iter().map(|it| &it.path)).flatten() {
                path.hear(now, &mut self.complaints);
            }
        }
        let about = (envelope.destination, envelope.protocol.udp_port()?);
        let complaint =
            self.complaints.iter().find(|it| it.about == about && now < it.heard + COMPLAINT_LIFE)?;
        Some(complaint.diagnosis)
    }
}

impl Source {
    #[inline]
    fn path(&self, port: u16) -> Option<&Path> {
        match self.shared.get(usize::from(port.wrapping_sub(SHARED_PORTS.start))) {
            Some(path) => path.as_ref(),
            None => self.borrowed.iter().find(|it| it.port == port)?.path.as_ref(),
        }
    }

    #[inline]
    fn select(&mut self, now: Instant, envelope: &Envelope, link: u32) -> io::Result<u16> {
        /// Substitutes come from the start of the range, which is likely to be open already.
        const SUBSTITUTES: u16 = 32;
        let wanted = envelope.source_port;
        if SHARED_PORTS.contains(&wanted) {
            if self.open_shared(now, wanted, envelope, link) {
                return Ok(wanted);
            }
        } else if wanted >= FIRST_ROCE_PORT && self.borrow(now, envelope, link) {
            return Ok(wanted);
        }
        // Another program may hold a port, or we may have all the descriptors that we allow ourselves.
        let substitute = SHARED_PORTS.start + (wanted % SUBSTITUTES + 1) % SUBSTITUTES;
        if self.open_shared(now, substitute, envelope, link) {
            return Ok(substitute);
        }
        if self.open.is_empty() {
            self.open_first(envelope, link)?;
        }
        Ok(self.open[usize::from(wanted) % self.open.len()])
    }

    #[inline]
    fn open_shared(&mut self, now: Instant, port: u16, envelope: &Envelope, link: u32) -> bool {
        let place = &mut self.shared[usize::from(port - SHARED_PORTS.start)];
        if place.is_none() && now >= self.is_full_until {
            *place =
                Allowance::spare().and_then(|allowance| Path::open(envelope, port, link, allowance).ok());
            self.open.extend(place.as_ref().map(|_| port));
            self.is_full_until = if place.is_some() { now } else { now + REOPEN };
        }
        place.is_some()
    }

    /// Opens any one port.
    #[cold]
    fn open_first(&mut self, envelope: &Envelope, link: u32) -> io::Result<()> {
        for (place, port) in self.shared.iter_mut().zip(SHARED_PORTS) {
            match Path::open(envelope, port, link, Allowance::needed()) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => continue,
                path => *place = Some(path?),
            }
            self.open.push(port);
            return Ok(());
        }
        Err(io::ErrorKind::AddrInUse.into())
    }

    fn borrow(&mut self, now: Instant, envelope: &Envelope, link: u32) -> bool {
        let port = envelope.source_port;
        if let Some(held) = self.borrowed.iter_mut().find(|it| it.port == port) {
            held.used = now;
            return held.path.is_some();
        }
        if self.borrowed.len() == BORROWED_PORTS {
            let Some(idle) = self.borrowed.iter().position(|it| it.used + BORROWED_IDLE < now) else {
                return false;
            };
            self.borrowed.swap_remove(idle);
        }
        self.borrowed.push(Borrowed {
            port,
            path: Allowance::spare().and_then(|it| Path::open(envelope, port, link, it).ok()),
            used: now,
        });
        self.path(port).is_some()
    }
}

impl Path {
    #[cold]
    fn open(envelope: &Envelope, port: u16, link: u32, allowance: Allowance) -> io::Result<Self> {
        let socket = socket::open_udp(envelope.source)?;
        let (level, name) = class_option(envelope.source);
        let errors = if envelope.source.is_ipv4() { libc::IP_RECVERR } else { libc::IPV6_RECVERR };
        // We can do without each option, and a sandbox may lack any.
        for (level, name, value) in [
            // A borrowed port is never shared, or we could take the packets of the program that has it.
            (libc::SOL_SOCKET, libc::SO_REUSEADDR, SHARED_PORTS.contains(&port).into()),
            (libc::SOL_SOCKET, libc::SO_SNDBUF, socket::SEND_BUFFER),
            (level, name, envelope.traffic_class.0.into()),
            (level, errors, 1),
        ] {
            _ = socket::set(&socket, level, name, value);
        }
        _ = socket::attach(&socket, libc::SO_ATTACH_FILTER, &[bpf::DROP]);
        // For IPv4, multicast leaves by the interface of the bound address.
        if envelope.source.is_ipv6() {
            _ = socket::set(&socket, level, libc::IPV6_MULTICAST_IF, link as libc::c_int);
        }
        socket::bind(&socket, envelope.source, port, link)?;
        Ok(Self { socket, class: envelope.traffic_class, _allowance: allowance })
    }

    /// Empties the socket's error queue, and says whether it held anything.
    ///
    /// Hosts ration ICMP, so the answers to the first packets may be the only ones.
    #[cold]
    fn hear(&self, now: Instant, complaints: &mut VecDeque<Complaint>) -> bool {
        let (mut burst, mut buffer, mut any) = (ReceiveHeaders::new(), vec![0; BUFFER_LEN], false);
        while let [error] = burst.receive(self.socket.as_raw_fd(), &mut buffer, libc::MSG_ERRQUEUE) {
            any = true;
            // A `sock_extended_err` starts with the error's number.
            let is_report = |level, kind| {
                matches!(
                    (level, kind),
                    (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR)
                )
            };
            let report = error.control.iter().find(|&(level, kind, _)| is_report(level, kind));
            let errno = report.and_then(|(_, _, value)| value.first_chunk().copied()).map(i32::from_ne_bytes);
            if let Some(about) = error.from().as_ref().and_then(socket::ip_and_port)
                && let Some(diagnosis) = errno.and_then(|errno| Diagnosis::from_icmp(errno, about.1))
            {
                complaints.retain(|it| it.about != about);
                complaints.truncate(COMPLAINTS - 1);
                complaints.push_front(Complaint { about, diagnosis, heard: now });
            }
        }
        any
    }
}

fn class_option(address: IpAddr) -> (libc::c_int, libc::c_int) {
    if address.is_ipv4() { (libc::SOL_IP, libc::IP_TOS) } else { (libc::SOL_IPV6, libc::IPV6_TCLASS) }
}
