//! What a QP needs from whatever runs it: memory, a wire, and somewhere to report.

use std::time::Duration;

use veroce_wire::{Envelope, Header};

use crate::{Access, Bind, Completion, Failure, Fault, ReceiveRequest, Train, Violation};

/// Memory that has passed its checks, at the host's own address for it. It is good only during the call
/// into the QP that located it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Place {
    /// The same byte has the same address, whichever key led to it.
    pub address: u64,
    /// Its bytes.
    pub len: u32,
}

/// What an atomic does to its eight bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic {
    /// Stores `swap` if they hold `compare`.
    CompareSwap {
        /// The value expected.
        compare: u64,
        /// The new value.
        swap: u64,
    },
    /// Adds this, wrapping.
    FetchAdd(u64),
}

/// When a Flush that has passed its checks is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Flushed {
    /// It is done.
    Now,
    /// The QP takes no further request until [`Endpoint::on_flushed`](crate::Endpoint::on_flushed), in which it asks
    /// for the same Flush again and is to be given the outcome.
    Later,
}

/// The registered memory that one QP can reach.
pub trait Memory {
    /// Checks the key, the rights and the bounds. Any remote right in `access` makes `key` an rkey.
    fn locate(&mut self, key: u32, address: u64, len: u32, access: Access) -> Result<Place, Fault>;

    /// The same for a receive request's buffer, whose key is of the shared receive queue's domain if there is one.
    #[inline]
    fn locate_receive(&mut self, key: u32, address: u64, len: u32) -> Result<Place, Fault> {
        self.locate(key, address, len, Access::LOCAL_WRITE)
    }

    /// Whether it has any region whose pages come in only as they are used.
    #[inline]
    fn pages_on_demand(&self) -> bool {
        false
    }

    /// Whether a place that `key` has just led to has pages that are not in. If so, the host brings them in and then
    /// calls [`Endpoint::on_paged_in`](crate::Endpoint::on_paged_in).
    fn awaits_pages(&mut self, _key: u32, _place: Place, _writes: bool) -> bool {
        false
    }

    /// Fills `place` with `bytes`, which are as many.
    fn store(&mut self, place: Place, bytes: &[u8]);

    /// The same, but whoever sees the last byte sees everything stored before it.
    fn store_last(&mut self, place: Place, bytes: &[u8]) {
        self.store(place, bytes);
    }

    /// Runs an atomic on eight aligned bytes, and returns what they held.
    fn atomic(&mut self, place: Place, atomic: Atomic) -> u64;

    /// Reports, once, that a store, an atomic or the sending of a packet found its memory gone, and so was not done.
    #[inline]
    fn check_copied(&mut self) -> Result<(), Violation> {
        Ok(())
    }

    /// Checks the key, the rights and the bounds of a Flush, and carries it out. `range` is an address and a length,
    /// or else the whole region is meant.
    fn flush(&mut self, _rkey: u32, _range: Option<(u64, u32)>, placement: Access) -> Result<Flushed, Fault> {
        Err(Fault::Rights(placement))
    }

    /// Opens a memory window.
    fn bind(&mut self, _bind: &Bind) -> Result<(), Fault> {
        Err(Fault::UnknownKey)
    }

    /// Closes the memory window that has this key.
    fn invalidate(&mut self, _rkey: u32) -> Result<(), Fault> {
        Err(Fault::UnknownKey)
    }
}

/// Everything around one QP.
pub trait Host: Memory {
    /// Puts a packet on the wire.
    fn send(&mut self, packet: Outgoing<'_>);

    /// The same for a train, whose payload is in one piece.
    #[inline]
    fn send_train(&mut self, train: &Train<'_>, payload: Place) {
        train.for_each(payload, |packet| self.send(packet));
    }

    /// Reports the end of a request.
    fn complete(&mut self, completion: Completion);

    /// Reports what is no request's completion.
    fn notify(&mut self, event: Event);

    /// Takes the oldest request from the shared receive queue, for a QP that has one.
    fn take_shared_receive(&mut self) -> Option<ReceiveRequest> {
        None
    }

    /// On an XRC target: until the next such call, receive requests, their completions and the domain of keys are
    /// those of this shared receive queue. Returns whether the QP's XRC domain has it.
    fn select_xrc_srq(&mut self, _number: u32) -> bool {
        false
    }

    /// The buffers for packets that must wait their turn, which all of the host's QPs share.
    fn pool(&mut self) -> &mut Pool;
}

/// A packet to send.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Outgoing<'a> {
    /// Its network headers.
    pub envelope: Envelope,
    /// Its transport headers.
    pub header: &'a Header,
    /// Its payload.
    pub payload: Payload<'a>,
}

/// Where a packet's payload is.
#[derive(Clone, Copy, Debug)]
pub enum Payload<'a> {
    /// Here.
    Bytes(&'a [u8]),
    /// In registered memory, in pieces.
    Places(&'a [Place]),
}

impl Payload<'_> {
    /// No payload.
    pub const NONE: Self = Self::Bytes(&[]);

    /// Its bytes.
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Places(places) => places.iter().map(|place| place.len as usize).sum(),
        }
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// A packet that has passed its ICRC.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Incoming<'a> {
    /// Its network headers.
    pub envelope: &'a Envelope,
    /// Its transport headers.
    pub header: &'a Header,
    /// Its payload.
    pub payload: &'a [u8],
    /// Whether a switch cut off its payload, or a part of it. Only its BTH and MSNETH are then of use.
    pub trimmed: bool,
    /// How long it had been in the host when it was read. It matters only for RTT probes.
    pub waited: Duration,
}

impl<'a> Incoming<'a> {
    /// A whole packet that has only now arrived.
    #[inline]
    pub fn new(envelope: &'a Envelope, header: &'a Header, payload: &'a [u8]) -> Self {
        Self { envelope, header, payload, trimmed: false, waited: Duration::ZERO }
    }

    /// Says whether a switch has cut it.
    #[inline]
    pub fn trimmed(self, trimmed: bool) -> Self {
        Self { trimmed, ..self }
    }

    /// Says how long it had been in the host when it was read.
    #[inline]
    pub fn waited(self, waited: Duration) -> Self {
        Self { waited, ..self }
    }
}

/// Something that happened to a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The first packet arrived while the QP was only ready to receive.
    Established,
    /// The requests that had started when the QP began to drain are complete.
    Drained,
    /// The QP is in the error state, and will take no more from its shared receive queue.
    LastReceiveTaken,
    /// The peer has been silent for half the time that the QP will wait.
    PeerSilent,
    /// The QP dropped a datagram for this reason, and goes on.
    Dropped(Failure),
    /// The QP entered an error state. This comes before the completions that follow from it.
    Failed(Failure),
}

/// Buffers for the payload of held packets. They are kept for reuse, and their number is bounded.
#[derive(Debug, Default)]
pub struct Pool {
    spare: Vec<Vec<u8>>,
    lent: usize,
}

impl Pool {
    /// With the largest MTU, 128 MiB. A packet that finds none is dropped, and so sent again.
    const MAX_LENT: usize = 32_768;
    const MAX_SPARE: usize = 2048;

    pub(crate) fn copy(&mut self, bytes: &[u8]) -> Option<Vec<u8>> {
        if self.lent == Self::MAX_LENT {
            return None;
        }
        self.lent += 1;
        let mut buffer = self.spare.pop().unwrap_or_default();
        buffer.extend_from_slice(bytes);
        Some(buffer)
    }

    pub(crate) fn give_back(&mut self, mut buffer: Vec<u8>) {
        self.lent = self.lent.saturating_sub(1);
        if self.spare.len() < Self::MAX_SPARE {
            buffer.clear();
            self.spare.push(buffer);
        }
    }
}
