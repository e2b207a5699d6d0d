//! The sockets on ports 4791 and 4794, kept open for as long as any member lives.
//!
//! On each address, slot N's sockets are the Nth to be bound, and so have index N in the kernel's group.
//! A socket is stored before it is bound: whenever a process dies, no bound socket closes and no index moves.

use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use nix::unistd::geteuid;
use veroce_wire::{Protocol, ROCEV2_PORT, VEROCE_PORT};

use super::ledger::VaultLock;
use super::steering::{COMMON, FILTER};
use super::{RETRY_PAUSE, local};
use crate::net::{Descriptor, NetError, ports, socket};

const PORTS: [(Protocol, u16); 2] = [(Protocol::Veroce, VEROCE_PORT), (Protocol::RoceV2, ROCEV2_PORT)];
/// A message is a slot and some addresses, and carries a socket for each address and port.
const MAX_ADDRESSES: usize = local::MAX_DESCRIPTORS / PORTS.len();
const SO_PEEK_OFF: libc::c_int = 42;
/// How long the last process of an earlier group may take to let go of the ports.
const HANDOVER: Duration = Duration::from_secs(2);

/// A socket that receives one protocol on one address.
pub(in crate::net) struct Listener {
    pub socket: Descriptor,
    pub protocol: Protocol,
    pub address: IpAddr,
    /// Every member reads this one.
    pub is_common: bool,
    port: u16,
}

/// One message of the store.
struct Deposit {
    slot: u8,
    addresses: Vec<IpAddr>,
    offset: usize,
}

/// The store, while it is locked: its members share one reading position.
pub(super) struct Vault<'a> {
    store: &'a Descriptor,
    link: u32,
    deposits: Vec<Deposit>,
    end: usize,
    _lock: VaultLock<'a>,
}

impl<'a> Vault<'a> {
    pub fn open(store: &'a Descriptor, lock: VaultLock<'a>, link: u32) -> io::Result<Self> {
        let mut vault = Self { store, link, deposits: Vec::new(), end: 0, _lock: lock };
        let mut message = [0; 1 + 16 * MAX_ADDRESSES];
        socket::set(store, libc::SOL_SOCKET, SO_PEEK_OFF, 0)?;
        loop {
            match recv(store.as_raw_fd(), &mut message, MsgFlags::MSG_PEEK) {
                Ok(len) => vault.note(&message[..len]),
                Err(Errno::EAGAIN) => return Ok(vault),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// A slot's sockets on these addresses, made along with those of any lower slot that has none.
    pub fn listeners(&mut self, slot: u8, addresses: &[IpAddr]) -> Result<Vec<Listener>, NetError> {
        for next in COMMON..=slot {
            let has =
                |address| self.deposits.iter().any(|it| it.slot == next && it.addresses.contains(address));
            let missing: Vec<_> = addresses.iter().filter(|address| !has(*address)).copied().collect();
            for addresses in missing.chunks(MAX_ADDRESSES) {
                if let Some(previous) = next.checked_sub(1) {
                    self.withdraw(previous, addresses)?;
                }
                self.deposit(next, addresses).map_err(NetError::cannot("open a UDP socket"))?;
            }
        }
        self.withdraw(slot, addresses)
    }

    fn note(&mut self, message: &[u8]) {
        let Some((&slot, addresses)) = message.split_first() else { return };
        let addresses = addresses.as_chunks().0.iter().map(|&it| Ipv6Addr::from(it).to_canonical()).collect();
        self.deposits.push(Deposit { slot, addresses, offset: self.end });
        self.end += message.len();
    }

    fn deposit(&mut self, slot: u8, addresses: &[IpAddr]) -> io::Result<()> {
        let (mut message, mut sockets) = (vec![slot], Vec::new());
        for &address in addresses {
            message.extend(crate::net::gid(address));
            for _ in PORTS {
                let socket = socket::open_udp(address)?;
                socket::set(&socket, libc::SOL_SOCKET, libc::SO_REUSEPORT, 1)?;
                sockets.push(socket);
            }
        }
        let numbers: Vec<_> = sockets.iter().map(AsRawFd::as_raw_fd).collect();
        local::send_descriptors(self.store, &message, &numbers)?;
        self.note(&message);
        Ok(())
    }

    /// Copies a slot's sockets out, and binds any that their maker did not live to bind.
    fn withdraw(&self, slot: u8, addresses: &[IpAddr]) -> Result<Vec<Listener>, NetError> {
        let mut listeners = Vec::new();
        for deposit in self.deposits.iter().filter(|it| it.slot == slot) {
            let (_, sockets) = socket::set(self.store, libc::SOL_SOCKET, SO_PEEK_OFF, deposit.offset as _)
                .and_then(|()| local::receive_descriptors(self.store, &mut [0], MsgFlags::MSG_PEEK))
                .map_err(NetError::cannot("share a UDP socket"))?;
            let places = deposit.addresses.iter().flat_map(|&address| PORTS.map(|port| (address, port)));
            for (socket, (address, (protocol, port))) in sockets.into_iter().zip(places) {
                if addresses.contains(&address) {
                    let listener = Listener { socket, protocol, address, is_common: slot == COMMON, port };
                    listener.bind(self.link)?;
                    listeners.push(listener);
                }
            }
        }
        Ok(listeners)
    }
}

impl Listener {
    fn bind(&self, link: u32) -> Result<(), NetError> {
        let failed = NetError::cannot("bind a UDP socket");
        if socket::local_port(&self.socket).map_err(&failed)? == 0 {
            if self.is_common {
                self.wait_for_port(link)?;
            }
            socket::bind(&self.socket, self.address, self.port, link).map_err(&failed)?;
        }
        if self.is_common {
            socket::attach(&self.socket, libc::SO_ATTACH_REUSEPORT_CBPF, &FILTER).map_err(&failed)?;
        }
        Ok(())
    }

    /// Makes sure that the port is free, since a shared socket would silently join a group that is not ours.
    fn wait_for_port(&self, link: u32) -> Result<(), NetError> {
        let (address, deadline) = (SocketAddr::new(self.address, self.port), Instant::now() + HANDOVER);
        loop {
            match socket::open_udp(self.address)
                .and_then(|it| socket::bind(&it, self.address, self.port, link))
            {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
                outcome => return outcome.map_err(NetError::cannot("bind a UDP socket")),
            }
            match ports::holder(address) {
                // The kernel's own sockets, such as Soft-RoCE's, are on the wildcard address.
                Some(holder) if holder.is_wildcard => return Err(NetError::PortInUse { address }),
                Some(ports::Holder { uid, .. }) if uid != geteuid().as_raw() => {
                    return Err(NetError::OtherUser { address, uid });
                }
                _ if Instant::now() > deadline => return Err(NetError::PortInUse { address }),
                _ => std::thread::sleep(RETRY_PAUSE),
            }
        }
    }
}
