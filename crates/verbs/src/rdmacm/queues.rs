//! An id's QP and shared receive queue, and the completion queues that it makes when given none.

use std::ffi::c_int;
use std::{mem, ptr};

use super::abi::*;
use super::adapter::created;
use super::id::Id;
use crate::abi::*;
use crate::errno::{Errno, Result, or_minus_one};
use crate::explain::invalid;
use crate::ibverbs::{
    create_qp_ex, ibv_create_comp_channel, ibv_create_cq, ibv_create_srq, ibv_destroy_comp_channel,
    ibv_destroy_cq, ibv_destroy_qp, ibv_destroy_srq,
};

impl Id {
    /// `pd`, or the id's own if that is null.
    unsafe fn domain(&self, pd: *mut ibv_pd) -> Result<*mut ibv_pd> {
        let fields = self.fields();
        let pd = if pd.is_null() { fields.pd } else { pd };
        // SAFETY: the caller passes on the verbs contract.
        unsafe { pd.as_ref() }.filter(|pd| pd.context == fields.verbs).map(|_| pd).ok_or(Errno::INVALID)
    }

    /// A completion queue with its channel. The headers' inline functions expect the id as its context.
    unsafe fn create_cq(&self, entries: u32) -> Result<(*mut ibv_comp_channel, *mut ibv_cq)> {
        let context = self.fields().verbs;
        // SAFETY: the caller has checked that the id has a device.
        unsafe {
            let channel = created(ibv_create_comp_channel(context))?;
            let cq = created(ibv_create_cq(context, entries.max(1) as _, self.as_ptr().cast(), channel, 0));
            cq.map(|cq| (channel, cq)).inspect_err(|_| _ = ibv_destroy_comp_channel(channel))
        }
    }

    unsafe fn create_qp(&self, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
        let fields = self.fields();
        if !fields.qp.is_null() {
            return Err(invalid("rdma_create_qp", "the id has a QP already"));
        }
        let given = if attr.comp_mask & IBV_QP_INIT_ATTR_PD == 0 { ptr::null_mut() } else { attr.pd };
        // SAFETY: the caller passes on the verbs contract.
        unsafe {
            attr.pd = self.domain(given)?;
            attr.comp_mask |= IBV_QP_INIT_ATTR_PD;
            self.create_queues(attr).inspect_err(|_| self.destroy_qp())
        }
    }

    unsafe fn create_queues(&self, attr: &mut ibv_qp_init_attr_ex) -> Result<()> {
        // SAFETY: the caller passes on the verbs contract, and has checked that the id has a device.
        unsafe {
            if attr.send_cq.is_null() {
                let made = self.create_cq(attr.cap.max_send_wr)?;
                self.set_fields(|c| (c.send_cq_channel, c.send_cq) = made);
                attr.send_cq = made.1;
            }
            if attr.recv_cq.is_null() {
                let made = self.create_cq(attr.cap.max_recv_wr)?;
                self.set_fields(|c| (c.recv_cq_channel, c.recv_cq) = made);
                attr.recv_cq = made.1;
            }
            if attr.srq.is_null() {
                attr.srq = self.fields().srq;
            }
            let qp = created(create_qp_ex(self.fields().verbs, attr))?;
            self.set_fields(|c| (c.qp, c.pd) = (qp, attr.pd));
        }
        let state = self.state();
        if self.is_datagram() {
            self.ready_qp(&state, None)
        } else {
            self.move_qp(&state, None, &[IBV_QPS_INIT])
        }
    }

    pub unsafe fn create_basic_qp(&self, pd: *mut ibv_pd, attr: &mut ibv_qp_init_attr) -> Result<()> {
        let ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all } = *attr;
        let mut extended = ibv_qp_init_attr_ex {
            qp_context,
            send_cq,
            recv_cq,
            srq,
            cap,
            qp_type,
            sq_sig_all,
            comp_mask: IBV_QP_INIT_ATTR_PD,
            pd,
            ..ibv_qp_init_attr_ex::default()
        };
        // SAFETY: the caller passes on the verbs contract.
        unsafe { self.create_qp(&mut extended) }?;
        attr.cap = extended.cap;
        Ok(())
    }

    pub unsafe fn destroy_qp(&self) {
        // The state is locked so that an event thread does not move a QP that is going away.
        let state = self.state();
        let (qp, cqs, channels) = self.set_fields(|c| {
            let cqs = [mem::take(&mut c.send_cq), mem::take(&mut c.recv_cq)];
            (
                mem::take(&mut c.qp),
                cqs,
                [mem::take(&mut c.send_cq_channel), mem::take(&mut c.recv_cq_channel)],
            )
        });
        drop(state);
        // SAFETY: the id owned these, and no longer names them.
        unsafe {
            if !qp.is_null() {
                ibv_destroy_qp(qp);
            }
            for cq in cqs.into_iter().filter(|cq| !cq.is_null()) {
                ibv_destroy_cq(cq);
            }
            for channel in channels.into_iter().filter(|channel| !channel.is_null()) {
                ibv_destroy_comp_channel(channel);
            }
        }
    }
}

pub unsafe extern "C" fn rdma_create_qp(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_qp_init_attr,
) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe { Id::of(id)?.create_basic_qp(pd, attr.as_mut().ok_or(Errno::INVALID)?) })
}

pub unsafe extern "C" fn rdma_create_qp_ex(id: *mut rdma_cm_id, attr: *mut ibv_qp_init_attr_ex) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe { Id::of(id)?.create_qp(attr.as_mut().ok_or(Errno::INVALID)?) })
}

pub unsafe extern "C" fn rdma_destroy_qp(id: *mut rdma_cm_id) {
    // SAFETY: the verbs contract.
    let _ = unsafe { Id::of(id).map(|id| id.destroy_qp()) };
}

pub unsafe extern "C" fn rdma_create_srq(
    id: *mut rdma_cm_id,
    pd: *mut ibv_pd,
    attr: *mut ibv_srq_init_attr,
) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe {
        let id = Id::of(id)?;
        let srq = created(ibv_create_srq(id.domain(pd)?, attr))?;
        id.set_fields(|c| c.srq = srq);
        Ok(())
    })
}

pub unsafe extern "C" fn rdma_create_srq_ex(id: *mut rdma_cm_id, attr: *mut ibv_srq_init_attr_ex) -> c_int {
    // SAFETY: the verbs contract.
    match unsafe { attr.as_ref() } {
        Some(extended) if extended.comp_mask & IBV_SRQ_INIT_ATTR_TYPE != 0 => {
            if extended.srq_type != IBV_SRQT_BASIC {
                return or_minus_one(|| Err(Errno::UNSUPPORTED));
            }
            let pd =
                if extended.comp_mask & IBV_SRQ_INIT_ATTR_PD == 0 { ptr::null_mut() } else { extended.pd };
            // SAFETY: the extended attributes start with the basic ones.
            unsafe { rdma_create_srq(id, pd, attr.cast()) }
        }
        _ => or_minus_one(|| Err(Errno::INVALID)),
    }
}

pub unsafe extern "C" fn rdma_destroy_srq(id: *mut rdma_cm_id) {
    // SAFETY: the verbs contract; the id owned the queue, and no longer names it.
    unsafe {
        let srq = Id::of(id).map_or(ptr::null_mut(), |id| id.set_fields(|c| mem::take(&mut c.srq)));
        if !srq.is_null() {
            ibv_destroy_srq(srq);
        }
    }
}
