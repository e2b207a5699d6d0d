//! Why a peer is silent, as far as this host can find out.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fmt, io};

use nix::sys::socket::{MsgFlags, connect, send};
use veroce_proto::Instant;
use veroce_wire::{Envelope, Header, Opcode, Protocol, Psn, Qpn, ROCEV2_PORT, VEROCE_PORT};

use super::udp::Egress;
use super::{Descriptor, socket};
use crate::after_unlock;
use crate::limits::DESCRIPTORS_HELP;

pub(crate) const NAT_HELP: &str = "the ICRC covers addresses and ports, so RoCE cannot cross NAT; use addresses that reach each other directly";

/// Why a peer is silent. It reads as the end of "gave up on 10.0.0.7: ...".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Diagnosis {
    NoListener {
        port: u16,
    },
    /// veRoCE's port is closed, and RoCEv2's is not.
    OtherProtocol,
    MtuTooBig {
        path_mtu: u32,
    },
    Unreachable,
    Forbidden,
    /// The peer is behind a router, and the protocol is RoCEv1.
    NotRoutable,
    /// Packets of a path MTU over `passes` are lost, and no router says so.
    DropsLarge {
        passes: u32,
    },
    /// NAT changes one of the two addresses.
    Translated {
        address: IpAddr,
        seen_as: IpAddr,
    },
    /// The stand-in there knows of no such process.
    Ended,
    /// The process runs, and inquiries of full size reach it.
    Running,
    /// The peer's GID is a loopback address, and nothing was ever heard from it.
    PeerIsLoopback,
    /// Our GID is a loopback address, and the peer is on another host.
    SourceIsLoopback,
    Keys(veroce_seal::Mismatch),
    /// We could open no socket to send from.
    NoDescriptor,
}

impl Diagnosis {
    pub fn help(&self) -> &'static str {
        match self {
            Self::NoListener { port: VEROCE_PORT } => {
                "check that the peer's program is still running; if the peer is a RoCEv2 card, run with --protocol rocev2"
            }
            Self::NoListener { .. } => "check that the peer's program is still running, and on that address",
            Self::OtherProtocol => "the peer speaks only RoCEv2: run with --protocol rocev2",
            Self::MtuTooBig { .. } => {
                "give the QP a smaller path MTU, or set the same MTU on every link; `veroce doctor HOST` measures it"
            }
            Self::Unreachable => {
                "check the address, the link, and the route to it from this device's address"
            }
            Self::Keys(mismatch) => mismatch.help(),
            Self::NoDescriptor => DESCRIPTORS_HELP,
            Self::Forbidden => "allow UDP ports 4791 and 4794 in the firewalls on the way",
            Self::NotRoutable => "put both hosts on one segment, or run with --protocol rocev2",
            Self::DropsLarge { .. } => {
                "give both ends that path MTU (`--mtu`), or set the same MTU on every link, tunnels included"
            }
            Self::Translated { .. } => NAT_HELP,
            Self::Ended => {
                "check that the peer's program is still running, and that this QP has its QP's number"
            }
            Self::Running => {
                "check that its QP exists and is ready, that both QPs have each other's address, number and PSN, \
                 that both use one --protocol, and that no firewall drops UDP port 4794"
            }
            Self::PeerIsLoopback | Self::SourceIsLoopback => {
                "between hosts, both programs need the device of a real interface: pick it with --device, and its GID with `ibv_devinfo -v`"
            }
        }
    }

    /// What an error that the network reported about a packet to `port` means.
    pub(super) fn from_icmp(errno: i32, port: u16) -> Option<Self> {
        match errno {
            libc::ECONNREFUSED => Some(Self::NoListener { port }),
            libc::EHOSTUNREACH | libc::ENETUNREACH | libc::EHOSTDOWN | libc::ENETDOWN => {
                Some(Self::Unreachable)
            }
            // This is what a loopback address gets for a packet to another host.
            libc::EINVAL => Some(Self::Unreachable),
            libc::EACCES | libc::EPERM => Some(Self::Forbidden),
            _ => None,
        }
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoListener { port } => write!(f, "nothing listens on UDP port {port} there"),
            Self::OtherProtocol => {
                write!(f, "nothing listens on UDP port {VEROCE_PORT} there, though {ROCEV2_PORT} seems open")
            }
            Self::MtuTooBig { path_mtu } => {
                write!(f, "its packets are too big for the path's MTU of {path_mtu}")
            }
            Self::Unreachable => f.write_str("the host is unreachable"),
            Self::Keys(mismatch) => mismatch.fmt(f),
            Self::NoDescriptor => {
                f.write_str("this process has no descriptor left for a socket to send from")
            }
            Self::Forbidden => f.write_str("a firewall refuses the packets"),
            Self::NotRoutable => f.write_str("it is behind a router, and RoCEv1 does not route"),
            Self::DropsLarge { passes } => {
                write!(f, "the path silently drops large packets, and carries a path MTU of only {passes}")
            }
            Self::Translated { address, seen_as } => {
                write!(f, "NAT on the way changes {address} to {seen_as}")
            }
            Self::Ended => f.write_str("it does not answer, and no running program there has such a QP"),
            Self::Running => f.write_str("it does not answer, though its program runs and the path is sound"),
            Self::PeerIsLoopback => {
                f.write_str("that is a loopback address, which means this host and no other")
            }
            Self::SourceIsLoopback => {
                f.write_str("our own GID is a loopback address, which reaches no other host")
            }
        }
    }
}

/// A packet from a connected socket, which hears what the network says about it.
struct Probe {
    about: (IpAddr, IpAddr, Protocol),
    sent: Instant,
    /// What was known as it was sent, which is once the shard's lock has been let go.
    first: Arc<OnceLock<Outcome>>,
    latest: Option<Outcome>,
    /// Only the latest probes keep theirs.
    socket: Option<Arc<OnceLock<Descriptor>>>,
}

#[derive(Clone, Copy, Default)]
struct Outcome {
    errno: Option<i32>,
    /// The route's MTU, as routers have corrected it.
    path_mtu: Option<u32>,
}

impl Outcome {
    /// Reading an error clears it.
    fn read(socket: &Descriptor, is_ipv4: bool) -> Self {
        let get = |(level, name)| socket::get(socket, level, name).ok().map(|[value]| value);
        let errno = get((libc::SOL_SOCKET, libc::SO_ERROR)).filter(|errno| *errno != 0);
        let mtu = if is_ipv4 { (libc::SOL_IP, libc::IP_MTU) } else { (libc::SOL_IPV6, libc::IPV6_MTU) };
        Self { errno: errno.map(|errno| errno as i32), path_mtu: get(mtu) }
    }
}

/// The latest probes, the newest first.
pub(super) struct Probes {
    latest: VecDeque<Probe>,
    /// With a key they send nothing, and so learn only the route and its MTU.
    is_silent: bool,
}

impl Probes {
    const MOST: usize = 1024;
    const MOST_SOCKETS: usize = 8;
    const LIFE: Duration = Duration::from_secs(60);

    pub fn new(is_silent: bool) -> Self {
        Self { latest: VecDeque::new(), is_silent }
    }

    /// Probes the destination, unless that has been done lately.
    pub fn start(&mut self, now: Instant, envelope: &Envelope, link: u32) {
        self.latest.retain(|probe| now < probe.sent + Self::LIFE);
        // RoCEv2's goes first: if the host has only one ICMP message to spare, a silent port is no clue.
        for protocol in [Protocol::RoceV2, envelope.protocol] {
            if self.find(envelope, protocol).is_none() {
                self.latest.truncate(Self::MOST - 1);
                self.latest.push_front(Probe::start(
                    now,
                    Envelope { protocol, ..*envelope },
                    link,
                    self.is_silent,
                ));
                self.latest.get_mut(Self::MOST_SOCKETS).into_iter().for_each(|probe| probe.socket = None);
            }
        }
    }

    /// Reads the answers so far. `heard` is what ordinary traffic has drawn.
    pub fn diagnose(
        &mut self,
        envelope: &Envelope,
        packet_len: usize,
        heard: Option<Diagnosis>,
    ) -> Option<Diagnosis> {
        let [rocev2, ours] = [Protocol::RoceV2, envelope.protocol]
            .map(|protocol| self.find(envelope, protocol).and_then(Probe::outcome).unwrap_or_default());
        let port = envelope.protocol.udp_port()?;
        if let Some(path_mtu) = ours.path_mtu
            && envelope.encoded_len() + packet_len > path_mtu as usize
        {
            return Some(Diagnosis::MtuTooBig { path_mtu });
        }
        match ours.errno.and_then(|errno| Diagnosis::from_icmp(errno, port)) {
            Some(Diagnosis::NoListener { port: VEROCE_PORT }) if rocev2.errno.is_none() => {
                Some(Diagnosis::OtherProtocol)
            }
            answer => answer.or(heard),
        }
    }

    fn find(&mut self, envelope: &Envelope, protocol: Protocol) -> Option<&mut Probe> {
        self.latest.iter_mut().find(|probe| probe.about == (envelope.source, envelope.destination, protocol))
    }
}

impl Probe {
    fn start(now: Instant, envelope: Envelope, link: u32, is_silent: bool) -> Self {
        let (first, kept) = (Arc::new(OnceLock::new()), Arc::new(OnceLock::new()));
        let about = (envelope.source, envelope.destination, envelope.protocol);
        let probe = Self {
            about,
            sent: now,
            first: Arc::clone(&first),
            latest: None,
            socket: Some(Arc::clone(&kept)),
        };
        after_unlock::schedule(None, move || {
            _ = first.set(match Self::send(&envelope, link, is_silent) {
                Ok(socket) => Outcome::read(kept.get_or_init(|| socket), envelope.is_ipv4()),
                Err(error) => Outcome { errno: error.raw_os_error(), path_mtu: None },
            });
        });
        probe
    }

    fn outcome(&mut self) -> Option<Outcome> {
        let known = self.latest.or(self.first.get().copied())?;
        let socket = self.socket.as_ref().and_then(|socket| socket.get());
        let fresh = socket.map_or(known, |socket| Outcome::read(socket, self.about.1.is_ipv4()));
        Some(*self.latest.insert(Outcome { errno: known.errno.or(fresh.errno), ..fresh }))
    }

    /// Sends an empty Send to QP 0, which RoCE does not have, so that any peer drops it.
    fn send(envelope: &Envelope, link: u32, is_silent: bool) -> io::Result<Descriptor> {
        let socket = socket::open_udp(envelope.source)?;
        Egress::new(link).bind(Instant::ZERO, &socket, envelope.source, envelope.destination);
        socket::bind(&socket, envelope.source, 0, link)?;
        let port = envelope.protocol.udp_port().unwrap_or(ROCEV2_PORT);
        connect(socket.as_raw_fd(), &socket::endpoint(envelope.destination, port, link))?;
        if is_silent {
            return Ok(socket);
        }
        let header = Header::new(Opcode::SEND_ONLY, Qpn::new(0), Psn::new(0));
        let mut packet = vec![0; header.packet_len(envelope.protocol, 0)];
        header.encode(envelope.protocol, 0, &mut packet);
        let source_port = socket::local_port(&socket)?;
        veroce_wire::icrc::seal(&Envelope { source_port, ..*envelope }, 0, &mut packet);
        send(socket.as_raw_fd(), &packet, MsgFlags::empty())?;
        Ok(socket)
    }
}
