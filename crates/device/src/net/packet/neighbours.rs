//! Where the frames for an address go. The kernel does the routing, ARP and neighbour discovery.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use veroce_proto::Instant;
use veroce_wire::{Envelope, Protocol};

use crate::net::message::{self, Control};
use crate::net::netlink::Netlink;
use crate::net::{Diagnosis, socket};

const MAX_ENTRIES: usize = 4096;
const KNOWN_FOR: Duration = Duration::from_secs(2);
const UNKNOWN_FOR: Duration = Duration::from_millis(10);
/// A first packet waits this long for its neighbour to answer, since a datagram is never sent again.
const FIRST_WAIT: Duration = Duration::from_millis(10);
/// Strangers' addresses must not keep us waiting, so waits for those that never answer are this far apart.
const VAIN_WAIT_EVERY: Duration = Duration::from_secs(1);
const DISCARD_PORT: u16 = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum NextHop {
    /// The address is this host's.
    Local,
    Neighbour {
        mac: Option<[u8; 6]>,
        is_router: bool,
    },
    /// The neighbour has only just been asked for, and packets should wait for it.
    Resolving,
    NoRoute,
}

impl NextHop {
    /// Why no frame can go there.
    pub fn fault(self, protocol: Protocol) -> Option<Diagnosis> {
        match self {
            Self::Neighbour { is_router: true, .. } if protocol == Protocol::RoceV1 => {
                Some(Diagnosis::NotRoutable)
            }
            Self::Neighbour { mac: None, .. } | Self::NoRoute => Some(Diagnosis::Unreachable),
            _ => None,
        }
    }
}

pub(super) struct Neighbours {
    netlink: Netlink,
    link: u32,
    /// By source and destination, with the time until which each holds, or for which it may be resolving.
    known: HashMap<(IpAddr, IpAddr), (NextHop, Instant)>,
    may_wait_from: Instant,
}

impl Neighbours {
    pub fn open(link: u32) -> io::Result<Self> {
        Ok(Self { netlink: Netlink::open()?, link, known: HashMap::new(), may_wait_from: Instant::ZERO })
    }

    pub fn clear(&mut self) {
        self.known.clear();
    }

    #[inline]
    pub fn resolve(&mut self, now: Instant, envelope: &Envelope) -> NextHop {
        let route = (envelope.source, envelope.destination);
        let (was_resolving, patience) = match self.known.get(&route) {
            Some(&(NextHop::Resolving, until)) => (true, Some(until)),
            Some(&(hop, until)) if now < until => return hop,
            Some(_) => (false, None),
            None => (false, (now >= self.may_wait_from).then(|| now + FIRST_WAIT)),
        };
        let hop = self.look_up(route, was_resolving && patience > Some(now));
        let may_come = matches!(hop, NextHop::Neighbour { mac: None, .. })
            && hop.fault(envelope.protocol) == Some(Diagnosis::Unreachable);
        let entry = match patience.filter(|_| may_come) {
            Some(until) if now < until => (NextHop::Resolving, until),
            vain => {
                self.may_wait_from = vain.map_or(self.may_wait_from, |_| now + VAIN_WAIT_EVERY);
                (hop, now + if hop.fault(Protocol::RoceV2).is_some() { UNKNOWN_FOR } else { KNOWN_FOR })
            }
        };
        if self.known.len() == MAX_ENTRIES {
            self.clear();
        }
        self.known.insert(route, entry);
        entry.0
    }

    #[cold]
    fn look_up(&self, (source, destination): (IpAddr, IpAddr), has_asked: bool) -> NextHop {
        let route = |link| self.netlink.route(source, destination, link);
        let Some(route) =
            route(0).filter(|it| it.is_local || it.link == self.link).or_else(|| route(self.link))
        else {
            return NextHop::NoRoute;
        };
        if route.is_local {
            return NextHop::Local;
        }
        let address = route.gateway.unwrap_or(destination);
        let mut neighbour = self.netlink.neighbour(address, self.link);
        if !has_asked && neighbour.as_ref().is_none_or(|it| it.is_stale) {
            _ = self.provoke(address);
            // On a virtual link the answer is in by now.
            neighbour = neighbour.or_else(|| self.netlink.neighbour(address, self.link));
        }
        NextHop::Neighbour { mac: neighbour.map(|it| it.mac), is_router: route.gateway.is_some() }
    }

    /// Asking the kernel to resolve an address needs `CAP_NET_ADMIN`. Sending it an empty datagram does not.
    fn provoke(&self, neighbour: IpAddr) -> io::Result<()> {
        use std::os::fd::AsRawFd;
        let socket = socket::open_udp(neighbour)?;
        socket::set(&socket, libc::SOL_SOCKET, libc::SO_BINDTOIFINDEX, self.link as libc::c_int)?;
        message::send(
            socket.as_raw_fd(),
            &socket::endpoint(neighbour, DISCARD_PORT, self.link),
            &[],
            &Control::new(),
        )
    }
}
