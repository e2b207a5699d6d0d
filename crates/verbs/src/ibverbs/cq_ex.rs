//! Extended completion queues, which a program reads one field at a time, timestamps among them.

use std::ffi::c_int;
use std::time::{SystemTime, UNIX_EPOCH};

use super::cq::{Cq, create};
use crate::abi::*;
use crate::errno::{Errno, or_errno, or_null};
use crate::explain::During;

const FIELDS: u64 = IBV_WC_STANDARD_FLAGS
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP
    | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;

macro_rules! reader {
    ($field:ident) => {{
        extern "C" fn read(cq: &Cq) -> u32 {
            cq.current.get().0.$field.into()
        }
        read as Function
    }};
}

pub unsafe extern "C" fn create_cq_ex(
    context: *mut ibv_context,
    attr: *const ibv_cq_init_attr_ex,
) -> *mut ibv_cq {
    or_null(|| {
        // SAFETY: the verbs contract. An older program's structure ends where its `comp_mask` says.
        let (base, vector, wc_flags, mask, flags) = unsafe {
            let (cq_context, channel, mask) = ((*attr).cq_context, (*attr).channel, (*attr).comp_mask);
            let base =
                ibv_cq { context, channel, cq_context, cqe: (*attr).cqe as c_int, ..Default::default() };
            let flags = if mask & IBV_CQ_INIT_ATTR_MASK_FLAGS != 0 { (*attr).flags } else { 0 };
            (base, (*attr).comp_vector, (*attr).wc_flags, mask, flags)
        };
        if wc_flags & !FIELDS != 0
            || mask & !(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) != 0
            || flags & !IBV_CREATE_CQ_ATTR_SINGLE_THREADED != 0
        {
            return Err(Errno::UNSUPPORTED);
        }
        let c = ibv_cq_ex {
            base,
            start_poll: start_poll as Function,
            next_poll: next_poll as Function,
            end_poll: end_poll as Function,
            read_opcode: reader!(opcode),
            read_vendor_err: reader!(vendor_err),
            read_byte_len: reader!(byte_len),
            read_imm_data: reader!(imm_data),
            read_qp_num: reader!(qp_num),
            read_src_qp: reader!(src_qp),
            read_wc_flags: reader!(wc_flags),
            read_slid: reader!(slid),
            read_sl: reader!(sl),
            read_dlid_path_bits: reader!(dlid_path_bits),
            read_completion_ts: read_completion_ts as Function,
            read_completion_wallclock_ns: read_completion_wallclock_ns as Function,
            ..Default::default()
        };
        // SAFETY: the verbs contract.
        unsafe { create(c, vector) }
    })
}

/// On success the queue is this thread's until `end_poll`.
extern "C" fn start_poll(cq: &Cq, comp_mask: Option<&u32>) -> c_int {
    if comp_mask.is_some_and(|mask| *mask != 0) {
        return Errno::INVALID.set();
    }
    // SAFETY: zeros are an unlocked mutex.
    unsafe { libc::pthread_mutex_lock(&raw mut (*cq.c.get()).base.mutex) };
    let errno = next_poll(cq);
    if errno != 0 {
        end_poll(cq);
    }
    errno
}

extern "C" fn next_poll(cq: &Cq) -> c_int {
    or_errno(|| {
        let polled = cq.inner.poll(1, |completion| {
            cq.current.set(((&completion).into(), completion.time.as_nanos()));
            // SAFETY: this thread holds the mutex.
            unsafe {
                ((*cq.c.get()).wr_id, (*cq.c.get()).status) = (completion.id, completion.status as u32)
            };
        });
        if polled.during("ibv_start_poll")? == 0 { Err(Errno(libc::ENOENT)) } else { Ok(()) }
    })
}

extern "C" fn end_poll(cq: &Cq) {
    // SAFETY: `start_poll` locked it on this thread.
    unsafe { libc::pthread_mutex_unlock(&raw mut (*cq.c.get()).base.mutex) };
}

extern "C" fn read_completion_ts(cq: &Cq) -> u64 {
    cq.current.get().1
}

extern "C" fn read_completion_wallclock_ns(cq: &Cq) -> u64 {
    let age = cq.device.now().as_nanos().saturating_sub(read_completion_ts(cq));
    (SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64).saturating_sub(age)
}
