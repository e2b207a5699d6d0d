//! One send request in the queue, and the packets that it becomes.

use smallvec::SmallVec;
use veroce_wire::{AtomicEth, Feth, Header, Kind, Msn, Opcode, Position, Protocol, Psn, Reth, RqMsn};

use super::Cx;
use super::access::{self, Places};
use crate::{Access, Completed, Failure, Host, Mtu, Operation, Payload, Place, Remote, Sge};

#[derive(Debug)]
pub(super) enum Local {
    Gather(SmallVec<[Sge; 2]>),
    Inline(Vec<u8>),
}

/// The numbers are given when the request starts.
#[derive(Debug)]
pub(super) struct Request {
    pub id: u64,
    pub operation: Operation,
    pub local: Local,
    pub len: u32,
    pub signaled: bool,
    pub fence: bool,
    pub solicited: bool,
    pub failure: Option<crate::Status>,
    pub xrc_srq: u32,
    pub first_psn: Psn,
    /// The PSNs that it takes in the request space.
    pub psns: u32,
    pub msn: Msn,
    pub rq_msn: RqMsn,
    /// The response packets that have yet to arrive.
    pub awaited: u32,
}

impl Operation {
    /// Whether it has a response.
    #[inline]
    pub(super) fn fetches(&self) -> bool {
        self.has_result() || matches!(self, Self::AtomicWrite(_) | Self::Flush { .. })
    }

    /// Whether its local memory is where its response goes.
    #[inline]
    #[doc(hidden)]
    pub fn has_result(&self) -> bool {
        matches!(self, Self::Read(_) | Self::CompareSwap { .. } | Self::FetchAdd(..))
    }

    #[inline]
    pub(super) fn has_local_memory(&self) -> bool {
        !self.is_local() && !matches!(self, Self::Flush { .. })
    }

    /// Whether it is done without the peer.
    #[inline]
    pub(super) fn is_local(&self) -> bool {
        matches!(self, Self::Bind(_) | Self::Invalidate(_))
    }

    #[inline]
    #[doc(hidden)]
    pub fn takes_receive(&self) -> bool {
        matches!(
            self,
            Self::Send
                | Self::SendWithImmediate(_)
                | Self::SendWithInvalidate(_)
                | Self::WriteWithImmediate(..)
        )
    }

    #[inline]
    pub(super) fn remote(&self) -> Option<Remote> {
        match *self {
            Self::Write(at) | Self::WriteWithImmediate(at, _) | Self::Read(at) => Some(at),
            Self::CompareSwap { at, .. } | Self::FetchAdd(at, _) => Some(at),
            Self::AtomicWrite(at) | Self::Flush { at, .. } => Some(at),
            _ => None,
        }
    }

    #[inline]
    #[doc(hidden)]
    pub fn completed(&self) -> Completed {
        match self {
            Self::Send | Self::SendWithImmediate(_) | Self::SendWithInvalidate(_) => Completed::Send,
            Self::Write(_) | Self::WriteWithImmediate(..) => Completed::Write,
            Self::Read(_) => Completed::Read,
            Self::CompareSwap { .. } => Completed::CompareSwap,
            Self::FetchAdd(..) => Completed::FetchAdd,
            Self::Bind(_) => Completed::Bind,
            Self::Invalidate(_) => Completed::Invalidate,
            Self::AtomicWrite(_) => Completed::AtomicWrite,
            Self::Flush { .. } => Completed::Flush,
        }
    }

    /// The RC opcode of one of its packets, and what its ImmDt or IETH holds.
    #[inline]
    fn opcode(&self, position: Position) -> (Opcode, u32) {
        use Opcode as O;
        let send = |last, only| [O::SEND_FIRST, O::SEND_MIDDLE, last, only][position as usize];
        let write = |last, only| [O::WRITE_FIRST, O::WRITE_MIDDLE, last, only][position as usize];
        match *self {
            Self::SendWithImmediate(value) => (send(O::SEND_LAST_IMM, O::SEND_ONLY_IMM), value),
            Self::SendWithInvalidate(key) => (send(O::SEND_LAST_INVALIDATE, O::SEND_ONLY_INVALIDATE), key),
            Self::Write(_) => (write(O::WRITE_LAST, O::WRITE_ONLY), 0),
            Self::WriteWithImmediate(_, value) => (write(O::WRITE_LAST_IMM, O::WRITE_ONLY_IMM), value),
            Self::Read(_) => (O::READ_REQUEST, 0),
            Self::CompareSwap { .. } => (O::COMPARE_SWAP, 0),
            Self::FetchAdd(..) => (O::FETCH_ADD, 0),
            Self::AtomicWrite(_) => (O::ATOMIC_WRITE, 0),
            Self::Flush { .. } => (O::FLUSH, 0),
            // The local operations make no packets.
            Self::Send | Self::Bind(_) | Self::Invalidate(_) => (send(O::SEND_LAST, O::SEND_ONLY), 0),
        }
    }
}

/// The opcode of packet `index` of a Read Response of `count`.
#[inline]
pub(super) fn read_response_opcode(index: u32, count: u32) -> Opcode {
    use Opcode as O;
    [O::READ_RESPONSE_FIRST, O::READ_RESPONSE_MIDDLE, O::READ_RESPONSE_LAST, O::READ_RESPONSE_ONLY]
        [Position::of(index, count) as usize]
}

impl Request {
    #[inline]
    pub fn end_psn(&self) -> Psn {
        self.first_psn + self.psns
    }

    pub fn sges(&self) -> &[Sge] {
        match &self.local {
            Local::Gather(sges) => sges,
            Local::Inline(_) => &[],
        }
    }

    /// The payload of its request packet `index`.
    #[inline]
    pub fn payload_len(&self, mtu: Mtu, index: u32) -> u32 {
        if self.operation.has_result() { 0 } else { mtu.payload(self.len, index) }
    }

    /// The headers of its packet `index`, for any protocol: the opcode's layout picks from them.
    #[inline]
    pub fn header(&self, cx: &Cx<'_, impl Host>, index: u32) -> Header {
        let link = cx.link;
        let position = if self.operation.fetches() { Position::Only } else { Position::of(index, self.psns) };
        let (opcode, immediate) = self.operation.opcode(position);
        let mut header = cx.header(opcode.in_service(link.service).unwrap_or(opcode), self.first_psn + index);
        header.bth.solicited = self.solicited && position.ends() && self.operation.takes_receive();
        (header.msn, header.rq_msn, header.po, header.immediate) = (self.msn, self.rq_msn, index, immediate);
        header.xrc_srq = self.xrc_srq;
        match self.operation {
            Operation::CompareSwap { at, compare, swap } => {
                header.atomic = AtomicEth { address: at.address, rkey: at.rkey, swap_or_add: swap, compare };
            }
            Operation::FetchAdd(at, add) => {
                header.atomic =
                    AtomicEth { address: at.address, rkey: at.rkey, swap_or_add: add, compare: 0 };
            }
            Operation::Write(at) | Operation::WriteWithImmediate(at, _) | Operation::Read(at) => {
                let offset = index * link.mtu.bytes();
                // A veRoCE Write packet describes itself alone, so that it can be placed on arrival.
                let is_own = link.envelope.protocol == Protocol::Veroce && opcode.kind() == Kind::Write;
                let len = if is_own { link.mtu.payload(self.len, index) } else { self.len - offset };
                header.reth = Reth { address: at.offset(offset.into()).address, rkey: at.rkey, len };
            }
            Operation::AtomicWrite(at) => {
                header.reth = Reth { address: at.address, rkey: at.rkey, len: self.len }
            }
            Operation::Flush { at, len, placement } => {
                let bit = |right, bit| if placement.contains(right) { bit } else { 0 };
                header.reth = Reth { address: at.address, rkey: at.rkey, len: len.unwrap_or(0) };
                header.feth = Feth {
                    selectivity: if len.is_some() { Feth::RANGE } else { Feth::REGION },
                    placement: bit(Access::FLUSH_GLOBAL, Feth::GLOBAL)
                        | bit(Access::FLUSH_PERSISTENT, Feth::PERSISTENT),
                };
            }
            _ => {}
        }
        header
    }

    /// The payload of its packet `index`. The memory is checked each time, since it may have been deregistered.
    #[inline]
    pub fn payload<'a>(
        &'a self,
        cx: &mut Cx<'_, impl Host>,
        index: u32,
        places: &'a mut Places,
    ) -> Result<Payload<'a>, Failure> {
        let (offset, len) = (index * cx.link.mtu.bytes(), self.payload_len(cx.link.mtu, index));
        match &self.local {
            Local::Inline(bytes) => Ok(Payload::Bytes(&bytes[offset as usize..][..len as usize])),
            Local::Gather(sges) => {
                access::locate(cx.host, sges, (offset, len), Access::empty(), places)
                    .map_err(Failure::SendMemory)?;
                Ok(Payload::Places(places))
            }
        }
    }

    /// How many of `most` full packets from `index` on lie in one piece of good memory, if several do, and that piece.
    #[inline]
    pub fn train_payload(&self, cx: &mut Cx<'_, impl Host>, index: u32, most: u32) -> Option<(u32, Place)> {
        let mtu = cx.link.mtu.bytes();
        let (mut offset, mut sges) = (index * mtu, self.sges().iter());
        let sge = sges.find(|sge| offset.checked_sub(sge.len).map(|rest| offset = rest).is_none())?;
        let packets = Some(most.min((sge.len - offset) / mtu)).filter(|packets| *packets > 1)?;
        let address = sge.address.wrapping_add(offset.into());
        Some((packets, cx.host.locate(sge.lkey, address, packets * mtu, Access::empty()).ok()?))
    }

    /// The bytes of response packet `index`, if `header` and `payload` can be that packet. `original` is
    /// room for an atomic's result.
    #[inline]
    pub fn response_bytes<'a>(
        &self,
        mtu: Mtu,
        index: u32,
        (header, payload): (&Header, &'a [u8]),
        original: &'a mut [u8; 8],
    ) -> Option<&'a [u8]> {
        match (self.operation, header.bth.opcode.kind()) {
            (Operation::Read(_), Kind::ReadResponse) if index < mtu.packets(self.len) => {
                Some(payload).filter(|payload| payload.len() == mtu.payload(self.len, index) as usize)
            }
            (Operation::CompareSwap { .. } | Operation::FetchAdd(..), Kind::AtomicAck) if index == 0 => {
                *original = header.original.to_ne_bytes();
                Some(original)
            }
            (Operation::AtomicWrite(_) | Operation::Flush { .. }, Kind::ReadResponse) if index == 0 => {
                Some(payload).filter(|payload| payload.is_empty())
            }
            _ => None,
        }
    }

    /// Finds where `len` bytes of response packet `index` go.
    #[inline]
    pub fn locate_response(
        &self,
        cx: &mut Cx<'_, impl Host>,
        index: u32,
        len: usize,
        places: &mut Places,
    ) -> Result<(), Failure> {
        let range = (index * cx.link.mtu.bytes(), len as u32);
        access::locate(cx.host, self.sges(), range, Access::LOCAL_WRITE, places).map_err(Failure::SendMemory)
    }
}
