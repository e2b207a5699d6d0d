//! Unix sockets with abstract names, which belong to a network namespace and vanish with their holders.

#![allow(unsafe_code)]

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, UnixAddr, bind, connect, recv, recvmsg, sendmsg,
};
use nix::unistd::geteuid;

use crate::net::Descriptor;
use crate::net::socket::{self, checked};

/// The most descriptors in one message, by the kernel's rule.
pub(super) const MAX_DESCRIPTORS: usize = 253;

/// The names of one user's sockets for one interface. The 1 is the version of all that they say.
#[derive(Clone)]
pub(super) struct Names(String);

impl Names {
    pub fn new(link: u32) -> Self {
        Self(format!("veroce/1/{}/link{link}", geteuid()))
    }

    pub fn text(&self, leaf: &str) -> String {
        format!("{}/{leaf}", self.0)
    }

    pub fn address(&self, leaf: &str) -> io::Result<UnixAddr> {
        Ok(UnixAddr::new_abstract(self.text(leaf).as_bytes())?)
    }
}

pub(super) fn send_descriptors(socket: &Descriptor, bytes: &[u8], descriptors: &[RawFd]) -> io::Result<()> {
    let rights = [ControlMessage::ScmRights(descriptors)];
    let send =
        || sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], &rights, MsgFlags::MSG_NOSIGNAL, None);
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

/// A socket connected to itself. Descriptors sent to it stay open for as long as it does, and peeking at
/// their message gives a copy of them.
pub(super) fn open_store(names: &Names, kind: &str) -> io::Result<Descriptor> {
    let store = socket::open(libc::AF_UNIX, libc::SOCK_DGRAM, 0)?;
    let name = names.address(&format!("{kind}/{:016x}", getrandom::u64().map_err(|_| Errno::EIO)?))?;
    bind(store.as_raw_fd(), &name)?;
    connect(store.as_raw_fd(), &name)?;
    // From now on nobody else can send to it. Discard whatever slipped in.
    while recv(store.as_raw_fd(), &mut [0], MsgFlags::empty()).is_ok() {}
    socket::set(&store, libc::SOL_SOCKET, libc::SO_SNDBUF, socket::SEND_BUFFER)?;
    Ok(store)
}

/// Reads a message, and returns its length and its descriptors.
pub(super) fn receive_descriptors(
    socket: &Descriptor,
    bytes: &mut [u8],
    flags: MsgFlags,
) -> io::Result<(usize, Vec<Descriptor>)> {
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let mut parts = [IoSliceMut::new(bytes)];
    let flags = flags | MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
    let mut descriptors = Vec::new();
    // There is room for any message, so one is cut short only when descriptors run out.
    for control in message.cmsgs().map_err(|_| io::Error::from_raw_os_error(libc::EMFILE))? {
        if let ControlMessageOwned::ScmRights(numbers) = control {
            descriptors.extend(numbers.into_iter().map(own));
        }
    }
    Ok((message.bytes, descriptors))
}

/// Copies a descriptor of another process, which works where we would be allowed to debug it.
pub(super) fn copy_from(pid: libc::pid_t, number: RawFd) -> io::Result<Descriptor> {
    // SAFETY: no pointers are involved.
    let process = own(checked(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })? as RawFd);
    // SAFETY: as above.
    Ok(
        own(checked(unsafe { libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0) })?
            as RawFd),
    )
}

fn own(new: RawFd) -> Descriptor {
    // SAFETY: each caller has just had this descriptor from the kernel.
    Descriptor::new(unsafe { OwnedFd::from_raw_fd(new) })
}
