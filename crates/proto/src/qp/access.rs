//! The checks and the memory operations that every transport shares.

use arrayvec::ArrayVec;
use veroce_wire::{Header, Reth};

use super::Cx;
use crate::{
    Access, Failure, Fault, Host, IncomingTrain, MAX_MESSAGE, MAX_SGES, Memory, Place, Sge, Violation,
};

/// The pieces of memory that one packet's payload covers.
pub(super) type Places = ArrayVec<Place, { MAX_SGES as usize }>;

pub(super) fn total_len(sges: &[Sge]) -> u64 {
    sges.iter().map(|sge| u64::from(sge.len)).sum()
}

/// Finds `len` bytes at `offset` in a scatter-gather list that is long enough to hold them.
#[inline]
pub(super) fn locate(
    memory: &mut impl Memory,
    sges: &[Sge],
    range: (u32, u32),
    access: Access,
    places: &mut Places,
) -> Result<(), Violation> {
    locate_by(|key, address, len| memory.locate(key, address, len, access), sges, range, places)
}

/// The same, with `find` for each piece's key, address and length.
#[inline]
pub(super) fn locate_by(
    mut find: impl FnMut(u32, u64, u32) -> Result<Place, Fault>,
    sges: &[Sge],
    (mut offset, mut len): (u32, u32),
    places: &mut Places,
) -> Result<(), Violation> {
    for sge in sges {
        let part = sge.len.saturating_sub(offset).min(len);
        if part > 0 {
            let address = sge.address.wrapping_add(offset.into());
            places.push(find(sge.lkey, address, part).map_err(|fault| Violation {
                key: sge.lkey,
                address,
                len: part.into(),
                fault,
            })?);
        }
        offset = offset.saturating_sub(sge.len);
        len -= part;
    }
    Ok(())
}

/// Each place, with the part of `bytes` that goes there.
#[inline]
pub(super) fn pieces<'a>(
    places: &'a [Place],
    mut bytes: &'a [u8],
) -> impl Iterator<Item = (Place, &'a [u8])> {
    places.iter().map(move |place| {
        let (piece, rest) = bytes.split_at(place.len as usize);
        bytes = rest;
        (*place, piece)
    })
}

/// Stores a train, if its memory is in one piece and is still there.
#[inline]
pub(super) fn store_train(
    cx: &mut Cx<'_, impl Host>,
    train: &IncomingTrain<'_>,
    places: &[Place],
) -> Option<()> {
    let &[place] = places else { return None };
    train.store(cx.host, place);
    cx.host.check_copied().ok()
}

/// Checks what the peer asks for. An access of no bytes needs no key.
#[inline]
pub(super) fn remote(cx: &mut Cx<'_, impl Host>, reth: Reth, access: Access) -> Result<Place, Failure> {
    let found = match reth.len {
        _ if !cx.link.access.contains(access) => Err(Fault::QpRights(access)),
        0 => Ok(Place::default()),
        1..=MAX_MESSAGE => cx.host.locate(reth.rkey, reth.address, reth.len, access),
        _ => return Err(Failure::InvalidRequest("it is longer than 2 GiB")),
    };
    found.map_err(|fault| {
        Failure::RemoteAccess(Violation {
            key: reth.rkey,
            address: reth.address,
            len: reth.len.into(),
            fault,
        })
    })
}

/// The same for a part of a Write, of which `header` is a packet.
#[inline]
pub(super) fn write(cx: &mut Cx<'_, impl Host>, header: &Header, reth: Reth) -> Result<Place, Failure> {
    remote(cx, reth, Access::REMOTE_WRITE).map_err(|failure| match failure {
        Failure::RemoteAccess(violation) if header.bth.opcode.has_immediate() => {
            Failure::ImmediateAccess(violation)
        }
        other => other,
    })
}

/// On XRC, turns the host to the shared receive queue that a request names, whose domain its keys must be in.
#[inline]
pub(super) fn select_xrc_srq(cx: &mut Cx<'_, impl Host>, number: u32) -> Result<(), Failure> {
    if !cx.link.is_xrc || cx.host.select_xrc_srq(number) {
        Ok(())
    } else {
        Err(Failure::UnknownXrcSrq(number))
    }
}

/// Every packet of a message but its last carries exactly one MTU.
#[inline]
pub(super) fn check_payload_len(cx: &Cx<'_, impl Host>, header: &Header, len: usize) -> Result<(), Failure> {
    let mtu = cx.link.mtu.bytes() as usize;
    if len == mtu || len < mtu && header.bth.opcode.position().ends() {
        return Ok(());
    }
    Err(Failure::InvalidRequest("its packets do not match this QP's path MTU"))
}

/// Why a responder does not take a packet.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    /// There is no receive request for it.
    NotReady,
    /// The responder has no room for it now. It says nothing, and the packet comes again.
    Busy,
    /// It is a Flush that the host has yet to finish.
    Flushing,
    /// It needs pages that the host is bringing in.
    Paging,
    /// It can never be taken.
    Fatal(Failure),
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Fatal(failure)
    }
}
