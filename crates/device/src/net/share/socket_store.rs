//! The sockets on ports 4791 and 4794, kept open for as long as the group lasts.
//!
//! On each address, slot N's sockets are the Nth to be bound, and so have index N in the kernel's group.
//! A socket is stored before it is bound: whenever a process dies, no bound socket closes and no index moves.
//!
//! A sandbox may lack what steering needs. There only the common sockets exist, and the stand-in relays everything.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use nix::unistd::geteuid;
use veroce_wire::{Protocol, ROCEV2_PORT, VEROCE_PORT};

use super::slot_table::StoreLock;
use super::steering::{self, COMMON};
use super::unix;
use crate::net::{Descriptor, socket};

const PORTS: [(Protocol, u16); 2] = [(Protocol::Veroce, VEROCE_PORT), (Protocol::RoceV2, ROCEV2_PORT)];
/// A message is a slot and some addresses, and carries a socket for each address and port.
const MAX_ADDRESSES: usize = unix::MAX_DESCRIPTORS / PORTS.len();
const SO_PEEK_OFF: libc::c_int = 42;

/// A socket that receives one protocol on one address.
pub(in crate::net) struct Listener {
    pub socket: Descriptor,
    pub protocol: Protocol,
    pub address: IpAddr,
    pub(super) port: u16,
}

pub(super) struct Store {
    pub socket: Descriptor,
    /// As the group's founder found it.
    pub can_steer: bool,
}

/// One message of the store.
struct Record {
    slot: u8,
    addresses: Vec<IpAddr>,
    offset: usize,
    /// Copies of its sockets, where the store cannot be read at an offset.
    sockets: Vec<Descriptor>,
}

/// The store, while it is locked: its users share one reading position.
pub(super) struct SocketStore<'a> {
    store: &'a Descriptor,
    link: u32,
    /// The kernel lets only one user's sockets share a port.
    owner: u32,
    records: Vec<Record>,
    end: usize,
    can_steer: bool,
    _lock: StoreLock<'a>,
}

impl<'a> SocketStore<'a> {
    pub fn open(
        Store { socket: store, can_steer }: &'a Store,
        lock: StoreLock<'a>,
        link: u32,
        owner: u32,
    ) -> io::Result<Self> {
        let mut opened =
            Self { store, link, owner, records: Vec::new(), end: 0, can_steer: *can_steer, _lock: lock };
        if !opened.can_steer {
            return opened.rotate().map(|()| opened);
        }
        let mut message = [0; 1 + 16 * MAX_ADDRESSES];
        socket::set(store, libc::SOL_SOCKET, SO_PEEK_OFF, 0)?;
        loop {
            match recv(store.as_raw_fd(), &mut message, MsgFlags::MSG_PEEK) {
                Ok(len) => opened.note(&message[..len], Vec::new()),
                Err(Errno::EAGAIN) => return Ok(opened),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Reads every message by moving it from the front to the back. One that is there twice, because a process died
    /// in the middle, does no harm.
    fn rotate(&mut self) -> io::Result<()> {
        let (mut message, mut seen) = ([0; 1 + 16 * MAX_ADDRESSES], Vec::new());
        loop {
            let (len, sockets) = match unix::receive(self.store, &mut message, MsgFlags::MSG_PEEK) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
                received => received?,
            };
            let message = &message[..len];
            if seen.first().is_some_and(|first| first == message) {
                return Ok(());
            }
            if !seen.iter().any(|other| other == message) {
                unix::send(
                    self.store,
                    &[message],
                    &sockets.iter().map(AsRawFd::as_raw_fd).collect::<Vec<_>>(),
                )?;
                seen.push(message.to_vec());
                self.note(message, sockets);
            }
            recv(self.store.as_raw_fd(), &mut [0], MsgFlags::empty())?;
        }
    }

    /// Makes the group the holder of both ports on an address, or gives the one that somebody else has.
    pub fn acquire(&mut self, address: IpAddr) -> io::Result<Result<(), SocketAddr>> {
        let mut common = self.copies(COMMON, &[address])?;
        // A shared socket would silently join a port's group that is not ours, so an unshared one tries first.
        for (_, port) in PORTS {
            let is_ours = common.iter().any(|it| it.port == port && it.is_bound());
            match (!is_ours).then(|| socket::bind(&socket::open_udp(address)?, address, port, self.link)) {
                Some(Err(error)) if error.kind() == io::ErrorKind::AddrInUse => {
                    return Ok(Err((address, port).into()));
                }
                outcome => outcome.unwrap_or(Ok(()))?,
            }
        }
        if common.is_empty() {
            self.add(COMMON, &[address])?;
            common = self.copies(COMMON, &[address])?;
        }
        for listener in common.iter().filter(|it| !it.is_bound()) {
            match socket::bind(&listener.socket, address, listener.port, self.link) {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    return Ok(Err((address, listener.port).into()));
                }
                outcome => outcome?,
            }
            if self.can_steer {
                steering::attach(&listener.socket, &[])?;
            }
        }
        Ok(Ok(()))
    }

    /// The common sockets of those of these addresses that the group has acquired.
    pub fn common(&self, addresses: &[IpAddr]) -> io::Result<Vec<Listener>> {
        Ok(self.copies(COMMON, addresses)?.into_iter().filter(Listener::is_bound).collect())
    }

    /// A slot's sockets on addresses that the group has acquired, made along with those of any lower slot that has none.
    pub fn listeners(&mut self, slot: u8, addresses: &[IpAddr]) -> io::Result<Vec<Listener>> {
        // A guest whose group has come to hold the ports keeps its slot, and is relayed by its own stand-in.
        if slot > super::MAX_PROCESSES {
            return Ok(Vec::new());
        }
        let can_steer = self.can_steer;
        for next in (1..=slot).filter(|_| can_steer) {
            let has =
                |address| self.records.iter().any(|it| it.slot == next && it.addresses.contains(address));
            let missing: Vec<_> = addresses.iter().filter(|address| !has(*address)).copied().collect();
            for addresses in missing.chunks(MAX_ADDRESSES) {
                self.bound_copies(next - 1, addresses)?;
                self.add(next, addresses)?;
            }
        }
        self.bound_copies(slot, addresses)
    }

    fn note(&mut self, message: &[u8], sockets: Vec<Descriptor>) {
        let Some((&slot, addresses)) = message.split_first() else { return };
        let addresses = addresses.as_chunks().0.iter().map(|&it| Ipv6Addr::from(it).to_canonical()).collect();
        self.records.push(Record { slot, addresses, offset: self.end, sockets });
        self.end += message.len();
    }

    /// Fails with `PermissionDenied` in a process that has become another user.
    fn add(&mut self, slot: u8, addresses: &[IpAddr]) -> io::Result<()> {
        if geteuid().as_raw() != self.owner {
            return Err(Errno::EPERM.into());
        }
        let (mut message, mut sockets) = (vec![slot], Vec::new());
        for &address in addresses {
            message.extend(crate::net::gid(address));
            for _ in PORTS {
                let socket = socket::open_udp(address)?;
                if self.can_steer {
                    socket::set(&socket, libc::SOL_SOCKET, libc::SO_REUSEPORT, 1)?;
                }
                sockets.push(socket);
            }
        }
        let numbers: Vec<_> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
        unix::send(self.store, &[&message], &numbers)?;
        self.note(&message, if self.can_steer { Vec::new() } else { sockets });
        Ok(())
    }

    /// Copies a slot's sockets out, and binds any that their maker has not.
    fn bound_copies(&self, slot: u8, addresses: &[IpAddr]) -> io::Result<Vec<Listener>> {
        let listeners = self.copies(slot, addresses)?;
        for Listener { socket, address, port, .. } in listeners.iter().filter(|it| !it.is_bound()) {
            socket::bind(socket, *address, *port, self.link)?;
        }
        Ok(listeners)
    }

    fn copies(&self, slot: u8, addresses: &[IpAddr]) -> io::Result<Vec<Listener>> {
        let mut listeners = Vec::new();
        let is_wanted =
            |it: &&Record| it.slot == slot && it.addresses.iter().any(|address| addresses.contains(address));
        for record in self.records.iter().filter(is_wanted) {
            let sockets = if self.can_steer {
                socket::set(self.store, libc::SOL_SOCKET, SO_PEEK_OFF, record.offset as _)?;
                unix::receive(self.store, &mut [0], MsgFlags::MSG_PEEK)?.1
            } else {
                record
                    .sockets
                    .iter()
                    .map(|it| it.as_fd().try_clone_to_owned().map(Descriptor::new))
                    .collect::<io::Result<_>>()?
            };
            let places = record.addresses.iter().flat_map(|&address| PORTS.map(|port| (address, port)));
            let all = sockets.into_iter().zip(places);
            let all =
                all.map(|(socket, (address, (protocol, port)))| Listener { socket, protocol, address, port });
            listeners.extend(all.filter(|it| addresses.contains(&it.address)));
        }
        Ok(listeners)
    }
}

impl Store {
    pub fn can_steer_here() -> io::Result<bool> {
        let (unix, udp) = (
            socket::open(libc::AF_UNIX, libc::SOCK_DGRAM, 0)?,
            socket::open(libc::AF_INET, libc::SOCK_DGRAM, 0)?,
        );
        Ok(socket::has_option(&unix, libc::SOL_SOCKET, SO_PEEK_OFF)
            && socket::set(&udp, libc::SOL_SOCKET, libc::SO_REUSEPORT, 1).is_ok()
            && steering::attach(&udp, &[]).is_ok())
    }
}

impl Listener {
    fn is_bound(&self) -> bool {
        socket::local_port(&self.socket).is_ok_and(|port| port != 0)
    }
}
