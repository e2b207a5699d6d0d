//! What the UDP datapath and the packet datapath have in common.

use std::io;
use std::os::fd::BorrowedFd;

use veroce_proto::Instant;
use veroce_wire::Envelope;

use super::frame::Ethernet;
use super::share::Group;
use super::{Diagnosis, Inbox, Interface, NetError};

/// A way to put packets on an interface and to take them off it.
pub(super) trait Datapath: Send {
    /// Receives on the interface's addresses from now on, and on no others.
    fn listen(&mut self, interface: &Interface, group: &mut Group) -> Result<(), NetError>;

    /// The sockets to read from. Only `listen` changes the list, and the first is the likeliest to have traffic.
    fn socket(&self, index: usize) -> Option<BorrowedFd<'_>>;

    /// Moves up to `count` waiting datagrams from one socket to the inbox, and says how many it read.
    fn receive(&mut self, socket: usize, count: usize, inbox: &mut Inbox) -> usize;

    /// The datagrams that the kernel has dropped for want of room.
    fn overruns(&self) -> u64;

    /// The Ethernet header of the envelope last prepared, if the datapath writes it.
    fn link(&self, _envelope: &Envelope) -> Option<Ethernet> {
        None
    }

    /// Gets ready to send in this envelope, and changes its source port if that one cannot be had.
    fn prepare(&mut self, now: Instant, envelope: &mut Envelope) -> io::Result<()>;

    /// Whether [`send`](Self::send) takes several packets at once.
    fn takes_batches(&self) -> bool;

    /// Sends sealed packets, in the envelope last prepared, with IPv4 IDs from 0. It never waits: the error may be a
    /// [`Stall`](super::backlog::Stall).
    fn send(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()>;

    /// The same, to a guest's own UDP port where the datapath can.
    fn send_to_port(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        _port: u16,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        self.send(now, envelope, packets, segment_len)
    }

    /// Sends a batch of which the first `sent` packets have left. Only a datapath that can send a part is asked.
    fn send_rest(
        &mut self,
        _: &Envelope,
        _packets: &[u8],
        _segment_len: usize,
        _sent: usize,
    ) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// What the datapath has learnt about a destination that does not answer.
    fn diagnose(&mut self, now: Instant, envelope: &Envelope) -> Option<Diagnosis>;
}
