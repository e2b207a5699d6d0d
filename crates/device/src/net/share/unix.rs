//! Unix sockets with abstract names, which belong to a network namespace and vanish with their holders.

#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{
    Backlog, ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, bind, connect, getsockopt, listen,
    recv, recvmsg, sendmsg, sockopt,
};

use crate::net::{Descriptor, socket};

/// The most descriptors in one message, by the kernel's rule.
pub(super) const MAX_DESCRIPTORS: usize = 253;

/// The names of the sockets for one interface. The number after `veroce/` is the version of all that they say.
#[derive(Clone, Copy)]
pub(super) struct Names {
    pub link: u32,
}

impl Names {
    /// Where a user's stand-in takes connections.
    pub fn group(self, uid: u32) -> io::Result<UnixAddr> {
        address(&format!("veroce/2/link{}/user{uid}", self.link))
    }

    /// Whoever listens at this name has the slot, whatever their user.
    pub fn slot(self, slot: u8) -> io::Result<UnixAddr> {
        address(&format!("veroce/2/link{}/slot{slot}", self.link))
    }

    /// Whoever has the slot listens here too if it is a later shard of a device, and not another process.
    pub fn shard_mark(self, slot: u8) -> io::Result<UnixAddr> {
        address(&format!("veroce/2/link{}/shard{slot}", self.link))
    }

    /// Whether the process at the other end of `connection`, or another of its user's, has the slot.
    ///
    /// Only the kernel's answer to a connection shows that. A socket that is handed over could have its name from
    /// another network namespace, or from a time when the slot was free.
    pub fn has_slot(self, connection: &Descriptor, slot: u8) -> io::Result<bool> {
        let holder = getsockopt(&connect_to(&self.slot(slot)?)?, sockopt::PeerCredentials)?;
        let asker = getsockopt(connection, sockopt::PeerCredentials)?;
        // It may have become another user since. A process id that we cannot see is 0.
        Ok(holder.uid() == asker.uid() || holder.pid() == asker.pid() && asker.pid() != 0)
    }

    /// Whether a user's programs of version 1, which cannot share with us, are on the interface.
    pub fn has_version_1(self, uid: u32) -> bool {
        let name = address(&format!("veroce/1/{uid}/link{}/door", self.link));
        name.and_then(|name| connect_to(&name))
            .err()
            .is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

fn address(name: &str) -> io::Result<UnixAddr> {
    Ok(UnixAddr::new_abstract(name.as_bytes())?)
}

/// `None` if another socket has the name.
pub(in crate::net) fn listen_at(name: &UnixAddr) -> io::Result<Option<Descriptor>> {
    let socket = socket::open(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0)?;
    match bind(socket.as_raw_fd(), name) {
        Err(Errno::EADDRINUSE) => Ok(None),
        outcome => Ok(outcome.and_then(|()| listen(&socket, Backlog::MAXCONN)).map(|()| Some(socket))?),
    }
}

pub(in crate::net) fn connect_to(name: &UnixAddr) -> io::Result<Descriptor> {
    let socket = socket::open(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0)?;
    connect(socket.as_raw_fd(), name)?;
    Ok(socket)
}

/// Whether two descriptors are of one socket or file.
pub(super) fn are_same(one: &Descriptor, other: &Descriptor) -> bool {
    let identity = |descriptor| nix::sys::stat::fstat(descriptor).map(|it| (it.st_dev, it.st_ino)).ok();
    identity(one).is_some_and(|one| identity(other) == Some(one))
}

/// The other end's user, when it connected or began to listen.
pub(in crate::net) fn peer_uid(socket: &Descriptor) -> io::Result<u32> {
    Ok(getsockopt(socket, sockopt::PeerCredentials)?.uid())
}

pub(in crate::net) fn send(socket: &Descriptor, parts: &[&[u8]], descriptors: &[RawFd]) -> io::Result<()> {
    let rights = [ControlMessage::ScmRights(descriptors)];
    let rights = if descriptors.is_empty() { &[][..] } else { &rights };
    let parts: arrayvec::ArrayVec<_, 2> = parts.iter().map(|part| IoSlice::new(part)).collect();
    let send = || sendmsg::<()>(socket.as_raw_fd(), &parts, rights, MsgFlags::MSG_NOSIGNAL, None);
    let mut outcome = send();
    // All of a user's descriptors in flight count against the sender's soft limit, which is often only 1,024.
    if outcome == Err(Errno::ETOOMANYREFS) {
        let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
        setrlimit(Resource::RLIMIT_NOFILE, hard, hard)?;
        outcome = send();
        setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?;
    }
    Ok(outcome.map(drop)?)
}

/// A datagram socket connected to itself, so that nobody else can send to it. Descriptors sent to it stay open
/// for as long as it does, and peeking at their message gives a copy of them.
pub(crate) fn open_loop(kind: &str) -> io::Result<Descriptor> {
    let socket = socket::open(libc::AF_UNIX, libc::SOCK_DGRAM, 0)?;
    let name = address(&format!("veroce/2/{kind}/{:016x}", getrandom::u64().map_err(|_| Errno::EIO)?))?;
    bind(socket.as_raw_fd(), &name)?;
    connect(socket.as_raw_fd(), &name)?;
    // Discard whatever slipped in.
    while recv(socket.as_raw_fd(), &mut [0], MsgFlags::empty()).is_ok() {}
    Ok(socket)
}

/// Reads a message, and returns its length and its descriptors.
pub(in crate::net) fn receive(
    socket: &Descriptor,
    bytes: &mut [u8],
    flags: MsgFlags,
) -> io::Result<(usize, Vec<Descriptor>)> {
    // Of words, since the kernel writes aligned headers into it.
    let mut words = [0u64; 2 + MAX_DESCRIPTORS.div_ceil(2)];
    // SAFETY: any bytes are valid words, and any words valid bytes.
    let (_, control, _) = unsafe { words.align_to_mut::<u8>() };
    let mut parts = [IoSliceMut::new(bytes)];
    let flags = flags | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(control), flags)?;
    let mut descriptors = Vec::new();
    // There is room for any message, so one is cut short only when descriptors run out.
    for control in message.cmsgs().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))? {
        if let ControlMessageOwned::ScmRights(numbers) = control {
            // SAFETY: the kernel has just given us these descriptors.
            descriptors
                .extend(numbers.into_iter().map(|new| Descriptor::new(unsafe { OwnedFd::from_raw_fd(new) })));
        }
    }
    Ok((message.bytes, descriptors))
}
