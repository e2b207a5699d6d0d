//! Descriptors that a forked child lets go of, and that keep out of the standard streams' places.
//!
//! A child has no progress thread. If it kept its parent's sockets and locks, it would hold the ports
//! and the parent's slot after the parent had gone, and answer nobody.

#![allow(unsafe_code)]

use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::epoll::{Epoll, EpollCreateFlags};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::socket::{SockFlag, accept4};

/// One bit for each descriptor up to the kernel's default limit. A fork handler may take no lock.
static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; _];

/// An owned descriptor that, in a forked child, refers to something inert instead.
#[derive(Debug)]
pub(crate) struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    pub fn new(fd: impl Into<OwnedFd>) -> Self {
        static HANDLER: Once = Once::new();
        // SAFETY: the handler makes only async-signal-safe calls.
        HANDLER.call_once(|| _ = unsafe { libc::pthread_atfork(None, None, Some(let_go)) });
        let descriptor = Self(ManuallyDrop::new(above_streams(fd.into())));
        if let Some((word, bit)) = descriptor.mark() {
            word.fetch_or(bit, Relaxed);
        }
        descriptor
    }

    /// One that only keeps a place, to be dropped just before a socket is opened that we cannot do without.
    pub fn spare() -> Option<Self> {
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC).ok().map(Self::new)
    }

    /// Takes a connection from a listening socket.
    pub fn accept(&self, is_blocking: bool) -> io::Result<Self> {
        let blocking = if is_blocking { SockFlag::empty() } else { SockFlag::SOCK_NONBLOCK };
        let new = accept4(self.as_raw_fd(), SockFlag::SOCK_CLOEXEC | blocking)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self::new(unsafe { OwnedFd::from_raw_fd(new) }))
    }

    /// The same descriptor, which a forked child keeps.
    pub fn into_inherited(self) -> OwnedFd {
        let this = ManuallyDrop::new(self);
        this.unmark();
        // SAFETY: `this` is never dropped, so the descriptor has one owner.
        unsafe { OwnedFd::from_raw_fd(this.as_raw_fd()) }
    }

    fn unmark(&self) {
        if let Some((word, bit)) = self.mark() {
            word.fetch_and(!bit, Relaxed);
        }
    }

    fn mark(&self) -> Option<(&'static AtomicU64, u64)> {
        let number = self.as_raw_fd() as usize;
        Some((MARKED.get(number / 64)?, 1 << (number % 64)))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        self.unmark();
        // SAFETY: we own it. The program may have closed it all the same, on which `OwnedFd` would abort a debug build.
        unsafe { libc::close(self.as_raw_fd()) };
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

/// What a descriptor's number refers to, by which to tell whether the program has closed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId(libc::dev_t, libc::ino_t);

impl FileId {
    pub fn of(descriptor: impl AsFd) -> Option<Self> {
        nix::sys::stat::fstat(descriptor).ok().map(|file| Self(file.st_dev, file.st_ino))
    }
}

/// A program that has closed a standard stream may still write to it, and may put another file there.
fn above_streams(fd: OwnedFd) -> OwnedFd {
    const FIRST_FREE: RawFd = libc::STDERR_FILENO + 1;
    if fd.as_raw_fd() >= FIRST_FREE {
        return fd;
    }
    // SAFETY: the copy is new, so nothing else owns it.
    fcntl(&fd, FcntlArg::F_DUPFD_CLOEXEC(FIRST_FREE)).map_or(fd, |copy| unsafe { OwnedFd::from_raw_fd(copy) })
}

pub(super) fn open_epoll() -> io::Result<Epoll> {
    Ok(Epoll(above_streams(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?.0)))
}

/// It never blocks.
pub(crate) fn open_event_fd() -> io::Result<EventFd> {
    let new = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    // SAFETY: it is an eventfd, or a copy of one.
    Ok(unsafe { EventFd::from_owned_fd(above_streams(new.into())) })
}

/// The program has closed them all, so the numbers are its own.
pub(crate) fn forget_descriptors() {
    MARKED.iter().filter(|word| word.load(Relaxed) != 0).for_each(|word| word.store(0, Relaxed));
}

/// Replaces each descriptor, since closing it would let its owner close the number's next user.
///
/// The marks go too: a daemon closes these numbers, opens files of its own there, and forks again.
extern "C" fn let_go() {
    let mut inert = None;
    for (index, word) in MARKED.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
        let bits = word.swap(0, Relaxed);
        for number in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| (index * 64 + bit) as RawFd) {
            // SAFETY: no pointers are involved, and the marked numbers are owned by `Descriptor`s.
            unsafe {
                // The first is closed beforehand, since there may be no other place.
                let source = inert.unwrap_or_else(|| {
                    libc::close(number);
                    libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK)
                });
                if source != number {
                    libc::dup3(source, number, libc::O_CLOEXEC);
                    if inert.is_none() {
                        libc::close(source);
                    }
                }
            }
            inert.get_or_insert(number);
        }
    }
}
