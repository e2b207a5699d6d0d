//! Membership of IP multicast groups: a socket for each, and one descriptor to wait on for them all.
//!
//! The kernel gives every member socket its own copy, so these packets need no steering between processes.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags, EpollTimeout};
use veroce_wire::{Protocol, ROCEV2_PORT};

use super::inbox::BURST;
use super::message::ReceiveHeaders;
use super::{Descriptor, Inbox, NetError, socket, udp};
use crate::after_unlock;

const JOINING: &str = "join the multicast group";

/// A socket that has joined a group. Joining and leaving wait for whoever is changing the host's network, so neither
/// happens under a shard's lock.
pub(crate) struct Membership {
    group: IpAddr,
    socket: Descriptor,
}

impl Membership {
    pub fn open(group: IpAddr, link: u32, receive_buffer: u64) -> Result<Self, NetError> {
        let open = || {
            let socket = socket::open_udp(group)?;
            socket::set(&socket, libc::SOL_SOCKET, libc::SO_REUSEADDR, 1)?;
            udp::prepare_to_receive(&socket, group, receive_buffer.try_into().unwrap_or(libc::c_int::MAX));
            socket::bind(&socket, group, ROCEV2_PORT, link)?;
            socket::join(&socket, group, link).map(|()| Self { group, socket })
        };
        open().map_err(NetError::cannot::<io::Error>(JOINING))
    }

    /// Leaves the group once the lock is let go.
    pub fn close(self) {
        after_unlock::schedule(None, move || drop(self));
    }
}

pub(super) struct Memberships {
    ready: Epoll,
    all: Vec<Membership>,
    burst: ReceiveHeaders,
}

impl Memberships {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            ready: crate::net::descriptor::open_epoll()?,
            all: Vec::new(),
            burst: ReceiveHeaders::new(),
        })
    }

    pub fn descriptor(&self) -> RawFd {
        self.ready.0.as_raw_fd()
    }

    pub fn add(&mut self, membership: Membership) -> Result<(), NetError> {
        let socket = &membership.socket;
        let outcome = self.ready.add(socket, EpollEvent::new(EpollFlags::EPOLLIN, socket.as_raw_fd() as u64));
        if outcome.is_ok() {
            self.all.push(membership)
        } else {
            membership.close()
        }
        outcome.map_err(NetError::cannot(JOINING))
    }

    pub fn leave(&mut self, group: IpAddr) {
        for membership in self.all.extract_if(.., |it| it.group == group) {
            _ = self.ready.delete(&membership.socket);
            membership.close();
        }
    }

    /// Reads one group that has packets. The kernel names such groups in turn.
    pub fn receive(&mut self, inbox: &mut Inbox) {
        let mut event = [EpollEvent::empty()];
        if self.ready.wait(&mut event, EpollTimeout::ZERO) == Ok(1)
            && let Some(Membership { group, socket }) =
                self.all.iter().find(|it| it.socket.as_raw_fd() as u64 == event[0].data())
        {
            udp::read(&mut self.burst, socket, (Protocol::RoceV2, *group), BURST, inbox);
        }
    }
}
