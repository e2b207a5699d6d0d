//! What a process and a stand-in say to each other.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::socket::MsgFlags;
use veroce_seal::Credential;
use veroce_wire::{Envelope, Protocol, TrafficClass};

use super::unix;
use crate::net::{Datagram, Descriptor, gid, socket};

/// A kind, two addresses, two ports, the segment length and the traffic class.
pub(super) const LABEL_LEN: usize = 1 + 16 + 16 + 2 + 2 + 2 + 1;
/// What may wait for a reader that is slow or stopped. Past that, packets are lost, as in a full socket.
const MAX_WAITING_BYTES: usize = 4 << 20;
/// More than the shortest packets that fill that.
const MAX_WAITING: usize = MAX_WAITING_BYTES / LABEL_LEN + 1024;

#[derive(Clone, Debug)]
pub(super) enum Message<'a> {
    /// Asks for the group's handle, which only its user's processes get.
    Join,
    /// Carries the group's handle.
    Handle,
    /// From a member it carries the group's handle and its farewells, and from a guest nothing.
    Attach {
        slot: u8,
    },
    /// The addresses on which the sender wants its packets.
    Addresses(Vec<IpAddr>),
    /// Asks the stand-in to make the sender's sockets, which it cannot since it became another user.
    Provide(Vec<IpAddr>),
    /// Answers `Addresses`, and carries the group's port table.
    Ready,
    /// Packets for whoever they belong to.
    Packets(Datagram<'a>),
    /// Asks whether the process runs.
    Ping,
    Pong,
    /// An [`Inquiry`](crate::net::inquiry::Inquiry) in which a peer says what is wrong between us.
    Finding(Datagram<'a>),
    /// Replaces what the stand-in answers challenges about the sender with. Only a member sends it.
    Credentials(Vec<Credential>),
    /// This many more questions about the receiver were over the limit. Only one that has sent credentials gets it.
    Refused(u32),
}

impl<'a> Message<'a> {
    fn encode(&self) -> (Vec<u8>, &'a [u8]) {
        let list = |kind: u8, addresses: &[IpAddr]| {
            std::iter::once(kind).chain(addresses.iter().flat_map(|&address| gid(address))).collect()
        };
        let label = |kind: u8, Datagram { envelope, segment_len, .. }: &Datagram<'_>| {
            let words =
                [envelope.source_port, envelope.protocol.udp_port().unwrap_or(0), *segment_len as u16];
            let (source, destination) = (gid(envelope.source), gid(envelope.destination));
            let words = words.map(u16::to_be_bytes);
            [&[kind][..], &source, &destination, words.as_flattened(), &[envelope.traffic_class.0]].concat()
        };
        match self {
            Self::Join => (vec![1], &[]),
            Self::Handle => (vec![2], &[]),
            Self::Attach { slot } => (vec![3, *slot], &[]),
            Self::Addresses(addresses) => (list(4, addresses), &[]),
            Self::Provide(addresses) => (list(5, addresses), &[]),
            Self::Ready => (vec![6], &[]),
            Self::Packets(datagram) => (label(7, datagram), datagram.bytes),
            Self::Ping => (vec![8], &[]),
            Self::Pong => (vec![9], &[]),
            Self::Finding(datagram) => (label(10, datagram), datagram.bytes),
            Self::Credentials(all) => {
                (std::iter::once(11).chain(all.iter().flat_map(Credential::to_bytes)).collect(), &[])
            }
            Self::Refused(count) => ([&[12][..], &count.to_be_bytes()].concat(), &[]),
        }
    }

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let address = |octets: &[u8; 16]| Ipv6Addr::from(*octets).to_canonical();
        let (&kind, rest) = bytes.split_first()?;
        let list = || rest.as_chunks().0.iter().map(address).collect();
        let datagram = || {
            let (label, bytes) = bytes.split_first_chunk::<LABEL_LEN>()?;
            let word = |at: usize| u16::from_be_bytes([label[at], label[at + 1]]);
            let envelope = Envelope {
                protocol: Protocol::from_udp_port(word(35))?,
                source: address(label[1..].first_chunk()?),
                destination: address(label[17..].first_chunk()?),
                source_port: word(33),
                traffic_class: TrafficClass(label[39]),
            };
            Some(Datagram {
                envelope,
                bytes,
                segment_len: word(37).max(1).into(),
                ipv4_id: None,
                arrived: None,
            })
        };
        Some(match kind {
            1 => Self::Join,
            2 => Self::Handle,
            3 => Self::Attach { slot: *rest.first()? },
            4 => Self::Addresses(list()),
            5 => Self::Provide(list()),
            6 => Self::Ready,
            7 => Self::Packets(datagram()?),
            8 => Self::Ping,
            9 => Self::Pong,
            10 => Self::Finding(datagram()?),
            11 => Self::Credentials(rest.chunks(Credential::LEN).filter_map(Credential::parse).collect()),
            12 => Self::Refused(u32::from_be_bytes(*rest.first_chunk()?)),
            _ => return None,
        })
    }
}

/// One end of a connection. It never blocks, and keeps what the other end has no room for.
pub(super) struct Connection {
    pub socket: Descriptor,
    waiting: VecDeque<Vec<u8>>,
    waiting_bytes: usize,
}

impl Connection {
    pub fn new(socket: Descriptor) -> Self {
        _ = socket::set(&socket, libc::SOL_SOCKET, libc::SO_SNDBUF, socket::SEND_BUFFER);
        Self { socket, waiting: VecDeque::new(), waiting_bytes: 0 }
    }

    /// Any failure but a full queue shows when the connection is next read.
    pub fn send(&mut self, message: &Message<'_>) {
        let (head, tail) = message.encode();
        let must_wait = self.has_waiting() || self.is_refused(&[&head, tail]);
        // The other messages are few and must not be lost, unless the other end provokes them and never reads.
        let has_room = self.waiting_bytes < MAX_WAITING_BYTES || tail.is_empty();
        if must_wait && has_room && self.waiting.len() < MAX_WAITING {
            self.waiting_bytes += head.len() + tail.len();
            self.waiting.push_back([&head, tail].concat());
        }
    }

    /// Only for the start of a conversation, when there is room.
    pub fn send_with(&self, message: &Message<'_>, descriptors: &[RawFd]) -> io::Result<()> {
        unix::send(&self.socket, &[&message.encode().0], descriptors)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn flush(&mut self) {
        while let Some(next) = self.waiting.front().filter(|next| !self.is_refused(&[next])) {
            self.waiting_bytes -= next.len();
            self.waiting.pop_front();
        }
    }

    /// The next message, if one waits. An error means that the connection is over.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<(Message<'a>, Vec<Descriptor>)>> {
        match unix::receive(&self.socket, buffer, MsgFlags::empty()) {
            Ok((len, descriptors)) => {
                Ok(Some((Message::parse(&buffer[..len]).ok_or(io::ErrorKind::UnexpectedEof)?, descriptors)))
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Waits for the next message that carries a descriptor, and drops any packets before it.
    pub fn await_descriptor(&self, patience: Duration) -> io::Result<Option<Descriptor>> {
        let deadline = std::time::Instant::now() + patience;
        loop {
            let left = deadline.saturating_duration_since(std::time::Instant::now());
            match self.receive(&mut [0; LABEL_LEN])? {
                Some((_, mut descriptors)) if !descriptors.is_empty() => return Ok(descriptors.pop()),
                _ if left.is_zero() => return Ok(None),
                Some((Message::Ping, _)) => self.send_with(&Message::Pong, &[])?,
                Some(_) => {}
                None => {
                    _ = socket::poll(&mut [socket::interest(self.socket.as_raw_fd(), libc::POLLIN)], left)
                }
            }
        }
    }

    fn is_refused(&self, parts: &[&[u8]]) -> bool {
        unix::send(&self.socket, parts, &[]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_are_refused_or_read_back_as_they_are_written() {
        let (mut random, mut understood) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut bytes: Vec<u8> = (0..random.usize(..80)).map(|_| random.u8(..13)).collect();
            if let Some(port) = bytes.get_mut(35..37) {
                port.copy_from_slice(&veroce_wire::ROCEV2_PORT.to_be_bytes());
            }
            let Some(message) = Message::parse(&bytes) else { continue };
            let (head, tail) = message.encode();
            assert_eq!(
                format!("{:?}", Message::parse(&[&head, tail].concat())),
                format!("{:?}", Some(message))
            );
            understood += 1;
        }
        assert!(understood > 10_000);
    }
}
