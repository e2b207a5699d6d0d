//! Posts lists of work requests, with no allocation and one hold of the device's lock for a list of sends.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr;

use veroce_device::{Error, SendBatch, limits};
use veroce_proto::{Access, Bind, Data, Destination, Operation, PostError, QpSpec, Remote, SendRequest, Sge};
use veroce_wire::{Qpn, Service};

use super::Qp;
use super::address::Ah;
use super::memory::Mw;
use crate::abi::*;
use crate::calls::enter;
use crate::errno::{Errno, Result, or_errno};
use crate::explain::{During, invalid};

const VERB: &str = "ibv_post_send";
/// Verbs has no fields for a Flush in a work request. `ibv_wr_flush` stages one with this opcode, and with an atomic's
/// fields: its length for the first operand, and its placement type and selectivity level in the second's low bytes.
pub const STAGED_FLUSH: u32 = u32::MAX;

/// # Safety
/// `first` starts `count` entries, if that is positive.
#[inline]
unsafe fn sges<'a>(verb: &str, first: *const ibv_sge, count: c_int) -> Result<&'a [Sge]> {
    const _: () = assert!(size_of::<Sge>() == size_of::<ibv_sge>());
    if count < 0 || count > 0 && first.is_null() {
        return Err(invalid(verb, "num_sge is negative, or sg_list is null"));
    }
    // SAFETY: the caller's promise, and the two types are laid out alike.
    Ok(unsafe { array(first.cast(), count as usize) })
}

/// # Safety
/// The window is ours, and so is the region unless it is null.
unsafe fn bind_of(mw: *mut ibv_mw, rkey: u32, info: &ibv_mw_bind_info) -> Operation {
    // SAFETY: the caller's promise.
    let (window, lkey) = unsafe { (Mw::of(mw).inner.key(), info.mr.as_ref().map_or(0, |mr| mr.lkey)) };
    let access = Access::from_bits_truncate(info.mw_access_flags);
    Operation::Bind(Bind { window, rkey, lkey, address: info.addr, len: info.length, access })
}

#[cold]
fn flush_of(
    AtomicTarget { remote_addr: address, compare_add: len, swap, rkey }: AtomicTarget,
) -> Result<Operation> {
    const VERB: &str = "ibv_wr_flush";
    let [kind, level, ..] = swap.to_le_bytes();
    let mut placement = Access::empty();
    placement.set(Access::FLUSH_GLOBAL, kind & IBV_FLUSH_GLOBAL != 0);
    placement.set(Access::FLUSH_PERSISTENT, kind & IBV_FLUSH_PERSISTENT != 0);
    let len = match level {
        _ if kind & !(IBV_FLUSH_GLOBAL | IBV_FLUSH_PERSISTENT) != 0 => {
            return Err(invalid(VERB, "the type must be IBV_FLUSH_GLOBAL, IBV_FLUSH_PERSISTENT or both"));
        }
        IBV_FLUSH_RANGE => {
            Some(len.try_into().map_err(|_| invalid(VERB, "a range must be under 4 GiB; use IBV_FLUSH_MR"))?)
        }
        IBV_FLUSH_MR => None,
        _ => return Err(invalid(VERB, "the level must be IBV_FLUSH_RANGE or IBV_FLUSH_MR")),
    };
    Ok(Operation::Flush { at: Remote { address, rkey }, len, placement })
}

/// # Safety
/// The request keeps the verbs contract, under which its opcode says which of its fields are set.
#[inline]
unsafe fn operation_of(wr: *const ibv_send_wr) -> Result<Operation> {
    // SAFETY: the caller's promise.
    unsafe {
        let remote = || Remote { address: (*wr).wr.rdma.remote_addr, rkey: (*wr).wr.rdma.rkey };
        let word = || Remote { address: (*wr).wr.atomic.remote_addr, rkey: (*wr).wr.atomic.rkey };
        let immediate = || u32::from_be((*wr).imm_data);
        Ok(match (*wr).opcode {
            IBV_WR_RDMA_WRITE => Operation::Write(remote()),
            IBV_WR_RDMA_WRITE_WITH_IMM => Operation::WriteWithImmediate(remote(), immediate()),
            IBV_WR_SEND => Operation::Send,
            IBV_WR_SEND_WITH_IMM => Operation::SendWithImmediate(immediate()),
            IBV_WR_SEND_WITH_INV => Operation::SendWithInvalidate((*wr).imm_data),
            IBV_WR_RDMA_READ => Operation::Read(remote()),
            IBV_WR_ATOMIC_CMP_AND_SWP => Operation::CompareSwap {
                at: word(),
                compare: (*wr).wr.atomic.compare_add,
                swap: (*wr).wr.atomic.swap,
            },
            IBV_WR_ATOMIC_FETCH_AND_ADD => Operation::FetchAdd(word(), (*wr).wr.atomic.compare_add),
            IBV_WR_ATOMIC_WRITE => Operation::AtomicWrite(remote()),
            STAGED_FLUSH => flush_of((*wr).wr.atomic)?,
            IBV_WR_LOCAL_INV => Operation::Invalidate((*wr).imm_data),
            IBV_WR_BIND_MW if (*wr).bind_mw.as_ref().is_some_and(|mw| mw.kind == IBV_MW_TYPE_2) => {
                bind_of((*wr).bind_mw, (*wr).bind_rkey, &(*wr).bind_info)
            }
            IBV_WR_BIND_MW => {
                return Err(invalid(VERB, "it binds windows of type 2; type 1 takes ibv_bind_mw"));
            }
            other => return Err(refusal_of(other)),
        })
    }
}

/// Verbs has opcodes up to Atomic Write's, and we leave some out.
#[cold]
fn refusal_of(opcode: u32) -> Errno {
    if opcode <= IBV_WR_ATOMIC_WRITE {
        return Errno::UNSUPPORTED;
    }
    invalid(VERB, format_args!("{opcode} is not an opcode"))
}

#[inline]
fn request<'a>(id: u64, operation: Operation, flags: u32) -> SendRequest<'a> {
    let mut request = SendRequest::new(id, operation, &[]);
    request.signaled = flags & IBV_SEND_SIGNALED != 0;
    request.fence = flags & IBV_SEND_FENCE != 0;
    request.solicited = flags & IBV_SEND_SOLICITED != 0;
    request
}

pub type InlineBuffer = [MaybeUninit<u8>; limits::MAX_INLINE as usize];

/// Inline data as one slice, which is copied to `joined` only if it is in several pieces.
///
/// # Safety
/// The pieces are readable memory.
#[inline]
unsafe fn inline_bytes<'a>(spec: &QpSpec, pieces: &[Sge], joined: &'a mut InlineBuffer) -> Result<&'a [u8]> {
    let start = |piece: &Sge| ptr::with_exposed_provenance::<u8>(piece.address as usize);
    let total: usize = pieces.iter().map(|piece| piece.len as usize).sum();
    if total > joined.len().min(spec.inline as usize) {
        return Err(PostError::TooMuchInline(total, spec.inline)).during(VERB);
    }
    // SAFETY: the caller's promise, and `joined` has room for the total, all of which is then written.
    unsafe {
        if let [piece] = pieces {
            return Ok(array(start(piece), total));
        }
        let mut end = joined.as_mut_ptr().cast::<u8>();
        for piece in pieces {
            end.copy_from_nonoverlapping(start(piece), piece.len as usize);
            end = end.add(piece.len as usize);
        }
        Ok(array(joined.as_ptr().cast(), total))
    }
}

/// Translates one request, and gives it to `take`.
///
/// # Safety
/// The request keeps the verbs contract, and the caller holds the device's lock.
#[inline]
pub unsafe fn translate(
    qp: &Qp,
    wr: *const ibv_send_wr,
    take: impl FnOnce(&SendRequest<'_>) -> std::result::Result<(), Error>,
) -> Result<()> {
    let (spec, mut on_stack) = (qp.inner.spec(), [const { MaybeUninit::uninit() }; _]);
    let destination;
    // SAFETY: the caller's promise.
    let request = unsafe {
        let mut request = request((*wr).wr_id, operation_of(wr)?, (*wr).send_flags);
        let pieces = || sges(VERB, (*wr).sg_list, (*wr).num_sge);
        request.data = match (*wr).opcode {
            IBV_WR_LOCAL_INV | IBV_WR_BIND_MW => Data::Gather(&[]),
            // These have no data to send, and cards ignore their inline flag.
            IBV_WR_RDMA_READ | IBV_WR_ATOMIC_CMP_AND_SWP | IBV_WR_ATOMIC_FETCH_AND_ADD => {
                Data::Gather(pieces()?)
            }
            _ if (*wr).send_flags & IBV_SEND_INLINE == 0 => Data::Gather(pieces()?),
            _ => {
                let joined = qp.inline_buffer.as_ref().map_or(&mut on_stack, |buffer| &mut *buffer.as_ptr());
                Data::Inline(inline_bytes(spec, pieces()?, joined)?)
            }
        };
        if spec.service == Service::Xrc && !matches!((*wr).opcode, IBV_WR_LOCAL_INV | IBV_WR_BIND_MW) {
            request.xrc_srq = (*wr).remote_srqn;
        }
        // The device refuses any other request on a UD QP, whose union then holds no pointer.
        if spec.service == Service::Ud && matches!((*wr).opcode, IBV_WR_SEND | IBV_WR_SEND_WITH_IMM) {
            let DatagramTarget { ah, remote_qpn, remote_qkey: qkey } = (*wr).wr.ud;
            if !ah.is_null() {
                destination = Destination { route: Ah::of(ah).route, qpn: Qpn::new(remote_qpn), qkey };
                request.destination = Some(&destination);
            }
        }
        request
    };
    take(&request).during(VERB)
}

/// Posts one request.
///
/// # Safety
/// The request keeps the verbs contract, and the batch is this QP's.
#[inline]
pub unsafe fn post_one(qp: &Qp, batch: &mut SendBatch<'_>, wr: *const ibv_send_wr) -> Result<()> {
    // SAFETY: the caller's promise, and a batch holds the lock.
    unsafe {
        translate(qp, wr, |request| batch.post(request))?;
        if (*wr).opcode == IBV_WR_BIND_MW {
            retag((*wr).bind_mw, (*wr).bind_rkey);
        }
    }
    Ok(())
}

/// Shows in a window's header the key that a bind, now posted, gives it.
///
/// # Safety
/// The window is ours.
unsafe fn retag(mw: *mut ibv_mw, rkey: u32) {
    const TAG: u32 = 0xff;
    // SAFETY: the caller's promise.
    unsafe { (*mw).rkey = Mw::of(mw).inner.key() & !TAG | rkey & TAG };
}

/// Runs `post` with a cursor on the list, and on failure tells the program where the cursor stopped.
///
/// # Safety
/// `bad` is null or writable.
#[inline]
unsafe fn up_to_the_bad<T>(
    mut cursor: *mut T,
    bad: *mut *mut T,
    post: impl FnOnce(&mut *mut T) -> Result<()>,
) -> c_int {
    let errno = or_errno(|| post(&mut cursor));
    if errno != 0 && !bad.is_null() {
        // SAFETY: the caller's promise.
        unsafe { bad.write(cursor) };
    }
    errno
}

pub unsafe extern "C" fn post_send(qp: &Qp, first: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
    // SAFETY: the verbs contract.
    unsafe {
        up_to_the_bad(first, bad, |wr| {
            enter(VERB)?;
            let mut batch = qp.inner.batch().during(VERB)?;
            while !wr.is_null() {
                post_one(qp, &mut batch, *wr)?;
                *wr = (**wr).next;
            }
            Ok(())
        })
    }
}

/// # Safety
/// The list keeps the verbs contract.
#[inline]
pub unsafe fn post_receives(
    verb: &'static str,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
    post: impl Fn(u64, &[Sge]) -> std::result::Result<(), Error>,
) -> c_int {
    // SAFETY: the caller's promise.
    unsafe {
        up_to_the_bad(first, bad, |cursor| {
            enter(verb)?;
            while let Some(wr) = cursor.as_ref() {
                post(wr.wr_id, sges(verb, wr.sg_list, wr.num_sge)?).during(verb)?;
                *cursor = wr.next;
            }
            Ok(())
        })
    }
}

pub unsafe extern "C" fn post_recv(qp: &Qp, first: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { post_receives("ibv_post_recv", first, bad, |id, sges| qp.inner.post_receive(id, sges)) }
}

/// Binds a window of type 1, whose next key is ours to choose.
pub unsafe extern "C" fn bind_mw(qp: &Qp, mw: *mut ibv_mw, bind: &ibv_mw_bind) -> c_int {
    // SAFETY: the verbs contract.
    or_errno(|| unsafe {
        enter("ibv_bind_mw")?;
        let rkey = (*mw).rkey.wrapping_add(1);
        let operation = bind_of(mw, rkey, &bind.bind_info);
        qp.inner.post_send(&request(bind.wr_id, operation, bind.send_flags)).during("ibv_bind_mw")?;
        retag(mw, rkey);
        Ok(())
    })
}
