//! Passes on packets that reached one process and are for another.

use std::collections::VecDeque;
use std::io::{self, IoSliceMut};
use std::net::Ipv6Addr;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, UnixCredentials, bind, recvmsg, sendto};
use nix::unistd::geteuid;
use veroce_proto::Instant;
use veroce_wire::{Envelope, Protocol, TrafficClass};

use super::local::Names;
use crate::net::inbox::{BUFFER_LEN, Entry};
use crate::net::{Datagram, Descriptor, Inbox, gid, socket};

/// Two addresses, two ports, the segment length and the traffic class.
const LABEL_LEN: usize = 16 + 16 + 2 + 2 + 2 + 1;
/// The kernel queues as few as ten letters for a process, so a burst of requests must wait with the sender.
const MAX_WAITING_BYTES: usize = 512 << 10;
const RETRY: Duration = Duration::from_millis(1);
/// By then the addressee is stopped, and the packet's sender will try again.
const GIVE_UP: Duration = Duration::from_millis(500);

struct Letter {
    to: u8,
    bytes: Vec<u8>,
    expires: Instant,
}

pub(super) struct Mailbox {
    socket: Descriptor,
    names: Names,
    waiting: VecDeque<Letter>,
    waiting_bytes: usize,
    pub retry_at: Option<Instant>,
}

impl Mailbox {
    pub fn open(names: &Names, slot: u8) -> io::Result<Self> {
        let socket = socket::open(libc::AF_UNIX, libc::SOCK_DGRAM, 0)?;
        socket::set(&socket, libc::SOL_SOCKET, libc::SO_PASSCRED, 1)?;
        socket::set(&socket, libc::SOL_SOCKET, libc::SO_SNDBUF, socket::SEND_BUFFER)?;
        bind(socket.as_raw_fd(), &names.address(&leaf(slot))?)?;
        Ok(Self { socket, names: names.clone(), waiting: VecDeque::new(), waiting_bytes: 0, retry_at: None })
    }

    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    pub fn send(&mut self, now: Instant, to: u8, datagram: &Datagram<'_>) {
        let bytes = [&label(datagram)[..], datagram.bytes].concat();
        let letter = Letter { to, bytes, expires: now + GIVE_UP };
        let must_wait = self.waiting.iter().any(|it| it.to == to) || self.is_refused(&letter);
        if must_wait && self.waiting_bytes < MAX_WAITING_BYTES {
            self.waiting_bytes += letter.bytes.len();
            self.waiting.push_back(letter);
            self.retry_at.get_or_insert(now + RETRY);
        }
    }

    /// Sends the letters that were refused, keeping each addressee's in order.
    #[cold]
    pub fn retry(&mut self, now: Instant) {
        let (mut waiting, mut is_full) = (std::mem::take(&mut self.waiting), [false; 256]);
        waiting.retain(|letter| {
            let is_full = &mut is_full[usize::from(letter.to)];
            *is_full = *is_full || self.is_refused(letter);
            *is_full && now < letter.expires
        });
        self.waiting_bytes = waiting.iter().map(|letter| letter.bytes.len()).sum();
        self.retry_at = (!waiting.is_empty()).then(|| now + RETRY);
        self.waiting = waiting;
    }

    /// Moves waiting letters from this user's processes to the inbox.
    pub fn receive(&self, inbox: &mut Inbox) {
        let mut control = nix::cmsg_space!(UnixCredentials);
        // Bounded by the inbox, since even a stranger's letter takes a buffer.
        while let (start, buffer @ [_, ..]) = inbox.spare(1) {
            let mut parts = [IoSliceMut::new(&mut buffer[..BUFFER_LEN])];
            let Ok(letter) =
                recvmsg::<()>(self.descriptor(), &mut parts, Some(&mut control), MsgFlags::empty())
            else {
                return;
            };
            let is_ours = letter.cmsgs().into_iter().flatten().any(
                |it| matches!(it, ControlMessageOwned::ScmCredentials(sender) if sender.uid() == geteuid().as_raw()),
            );
            let len = letter.bytes;
            let label = buffer[..len].first_chunk().and_then(read_label).filter(|_| is_ours);
            inbox.occupy(1);
            if let Some((envelope, segment_len)) = label {
                inbox.entries.push(Entry::new(envelope, start + LABEL_LEN..start + len, segment_len));
            }
        }
    }

    /// Tries to send. Only a full queue is a refusal: any other failure loses the packet, as a network may.
    fn is_refused(&self, letter: &Letter) -> bool {
        let send = |to| sendto(self.descriptor(), &letter.bytes, &to, MsgFlags::MSG_NOSIGNAL);
        self.names.address(&leaf(letter.to)).is_ok_and(|to| send(to) == Err(Errno::EAGAIN))
    }
}

fn leaf(slot: u8) -> String {
    format!("slot{slot}")
}

fn label(Datagram { envelope, segment_len, .. }: &Datagram<'_>) -> Vec<u8> {
    let words = [envelope.source_port, envelope.protocol.udp_port().unwrap_or(0), *segment_len as u16];
    let (source, destination) = (gid(envelope.source), gid(envelope.destination));
    [&source, &destination, words.map(u16::to_be_bytes).as_flattened(), &[envelope.traffic_class.0]].concat()
}

fn read_label(label: &[u8; LABEL_LEN]) -> Option<(Envelope, usize)> {
    let address = |at: usize| Some(Ipv6Addr::from(*label[at..].first_chunk::<16>()?).to_canonical());
    let word = |at: usize| u16::from_be_bytes([label[at], label[at + 1]]);
    let envelope = Envelope {
        protocol: Protocol::from_udp_port(word(34))?,
        source: address(0)?,
        destination: address(16)?,
        source_port: word(32),
        traffic_class: TrafficClass(label[38]),
    };
    Some((envelope, word(36).into()))
}
