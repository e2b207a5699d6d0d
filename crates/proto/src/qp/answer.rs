//! Carries out the requests that have a response, in their turn: Reads, atomics, Atomic Writes and Flushes.

use veroce_wire::{Feth, Header, Kind, Opcode, Reth};

use super::access::Refusal;
use super::request::read_response_opcode;
use super::{Cx, access};
use crate::{Access, Atomic, Failure, Fault, Flushed, Host, Mtu, Place, Violation};

/// What a response says.
#[derive(Clone, Copy, Debug)]
pub(super) enum Answer {
    /// These bytes, as they are when each packet leaves. The number is that of the request's XRC SRQ.
    Read(Reth, u32),
    /// An atomic's original value.
    Atomic(u64),
    /// That an Atomic Write or a Flush is done: an empty Read Response.
    Done,
}

impl Answer {
    /// Checks a request and carries it out, when `unanswered` others have not had their whole response sent.
    /// `store` places an Atomic Write.
    #[inline]
    pub fn execute<H: Host>(
        cx: &mut Cx<'_, H>,
        (header, payload): (&Header, &[u8]),
        unanswered: usize,
        store: impl FnOnce(&mut Cx<'_, H>, Place),
    ) -> Result<Self, Refusal> {
        let (kind, operands) = (header.bth.opcode.kind(), &header.atomic);
        let answer = match kind {
            Kind::ReadRequest => {
                access::remote(cx, header.reth, Access::REMOTE_READ)?;
                check_read_depth(cx, unanswered)?;
                return Ok(Self::Read(header.reth, header.xrc_srq));
            }
            Kind::Flush => {
                check_read_depth(cx, unanswered)?;
                if flush(cx, header)? == Flushed::Later {
                    return Err(Refusal::Flushing);
                }
                Self::Done
            }
            Kind::AtomicWrite if header.reth.len != 8 || payload.len() != 8 => {
                return Err(Failure::InvalidRequest("an Atomic Write must have 8 bytes").into());
            }
            Kind::AtomicWrite => {
                let place = word(cx, header.reth.address, header.reth.rkey, Access::REMOTE_WRITE)?;
                check_read_depth(cx, unanswered)?;
                store(cx, place);
                Self::Done
            }
            _ => {
                let place = word(cx, operands.address, operands.rkey, Access::REMOTE_ATOMIC)?;
                check_read_depth(cx, unanswered)?;
                let atomic = match kind {
                    Kind::CompareSwap => {
                        Atomic::CompareSwap { compare: operands.compare, swap: operands.swap_or_add }
                    }
                    _ => Atomic::FetchAdd(operands.swap_or_add),
                };
                Self::Atomic(cx.host.atomic(place, atomic))
            }
        };
        cx.host.check_copied().map(|()| answer).map_err(|violation| Failure::RemoteAccess(violation).into())
    }

    /// The bytes of payload in its whole response.
    #[inline]
    pub fn payload_len(&self) -> u32 {
        if let Self::Read(reth, _) = self { reth.len } else { 0 }
    }

    #[inline]
    pub fn packets(&self, mtu: Mtu) -> u32 {
        mtu.packets(self.payload_len())
    }

    /// Makes `header` that of response packet `index`, and finds the packet's payload if it has any.
    #[inline]
    pub fn packet(
        &self,
        cx: &mut Cx<'_, impl Host>,
        index: u32,
        header: &mut Header,
    ) -> Result<Option<Place>, Failure> {
        let mtu = cx.link.mtu;
        header.bth.opcode = cx.link.opcode(match *self {
            Self::Atomic(original) => {
                header.original = original;
                Opcode::ATOMIC_ACK
            }
            _ => read_response_opcode(index, self.packets(mtu)),
        });
        self.payload(cx, index, 1)
    }

    /// Finds the payload of so many of its packets from `index` on, if they have any.
    #[inline]
    pub fn payload(
        &self,
        cx: &mut Cx<'_, impl Host>,
        index: u32,
        packets: u32,
    ) -> Result<Option<Place>, Failure> {
        let Self::Read(read, xrc_srq) = *self else { return Ok(None) };
        let mtu = cx.link.mtu;
        access::select_xrc_srq(cx, xrc_srq)?;
        let address = read.address.wrapping_add(u64::from(index * mtu.bytes()));
        let len = (packets - 1) * mtu.bytes() + mtu.payload(read.len, index + packets - 1);
        let part = Reth { address, rkey: read.rkey, len };
        Ok(Some(access::remote(cx, part, Access::REMOTE_READ)?).filter(|place| place.len > 0))
    }
}

/// Finds the eight aligned bytes of an atomic or an Atomic Write.
fn word(cx: &mut Cx<'_, impl Host>, address: u64, rkey: u32, rights: Access) -> Result<Place, Failure> {
    let misaligned = Failure::InvalidRequest("an atomic's address must be a multiple of 8");
    if !address.is_multiple_of(8) {
        return Err(misaligned);
    }
    let place = access::remote(cx, Reth { address, rkey, len: 8 }, rights)?;
    // A region registered at another address than its own can be aligned in one and not in the other.
    if place.address.is_multiple_of(8) { Ok(place) } else { Err(misaligned) }
}

fn flush(cx: &mut Cx<'_, impl Host>, header: &Header) -> Result<Flushed, Failure> {
    let (Feth { selectivity, placement }, Reth { address, rkey, len }) = (header.feth, header.reth);
    let mut rights = Access::empty();
    rights.set(Access::FLUSH_GLOBAL, placement & Feth::GLOBAL != 0);
    rights.set(Access::FLUSH_PERSISTENT, placement & Feth::PERSISTENT != 0);
    if selectivity > Feth::REGION || placement == 0 || placement & !(Feth::GLOBAL | Feth::PERSISTENT) != 0 {
        return Err(Failure::InvalidRequest("its Flush has an unknown selectivity level or placement type"));
    }
    let outcome = match selectivity {
        _ if !cx.link.access.contains(rights) => Err(Fault::QpRights(rights)),
        // As with any access of no bytes, it needs no key.
        Feth::RANGE if len == 0 => Ok(Flushed::Now),
        _ => cx.host.flush(rkey, (selectivity == Feth::RANGE).then_some((address, len)), rights),
    };
    outcome.map_err(|fault| Failure::RemoteAccess(Violation::new(rkey, address, len.into(), fault)))
}

/// The requester cannot have completed the `unanswered`, so one that keeps to its limit is never refused.
#[inline]
fn check_read_depth(cx: &Cx<'_, impl Host>, unanswered: usize) -> Result<(), Failure> {
    if unanswered < cx.link.max_peer_reads {
        return Ok(());
    }
    Err(Failure::InvalidRequest(
        "the peer has more Reads and atomics in flight than this QP's max_dest_rd_atomic",
    ))
}
