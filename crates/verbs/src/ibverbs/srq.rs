//! Shared receive queues.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use veroce_device::SharedReceiveQueue;

use super::Context;
use super::domain::Pd;
use super::object::{Entry, Users, object};
use super::post::post_receives;
use crate::abi::*;
use crate::errno::{or_errno, or_null};
use crate::explain::{During, invalid};
use crate::export::export;

export!("IBVERBS_1.1": ibv_create_srq, ibv_destroy_srq, ibv_modify_srq, ibv_query_srq);

#[repr(C)]
pub struct Srq {
    c: UnsafeCell<ibv_srq>,
    pub inner: SharedReceiveQueue,
    pub users: Users,
    pub entry: Entry,
    max_wr: AtomicU32,
    max_sge: u32,
    _domain: Users,
}
object!(Srq starts with ibv_srq);

pub unsafe extern "C" fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    const VERB: &str = "ibv_create_srq";
    or_null(|| {
        // SAFETY: the verbs contract.
        let (domain, context, init) = unsafe { (Pd::of(pd), Context::of((*pd).context), *init) };
        let ibv_srq_attr { max_wr, max_sge, .. } = init.attr;
        let (inner, entry) =
            (domain.inner.shared_receive_queue(max_wr, max_sge).during(VERB)?, context.directory.entry());
        inner.set_tag(entry.handle.into()).during(VERB)?;
        let (context, srq_context, handle) = (domain.c.context, init.srq_context, entry.handle);
        let c = ibv_srq { context, srq_context, pd, handle, ..Default::default() }.into();
        let (users, _domain) = (Users::default(), domain.users.clone());
        let srq = Srq { c, inner, users, entry, max_wr: max_wr.into(), max_sge, _domain }.into_c();
        // SAFETY: it was made just now.
        unsafe { Srq::of(srq) }.entry.publish(srq);
        Ok(srq)
    })
}

pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    or_errno(|| {
        // SAFETY: the verbs contract, and neither a QP nor an event uses it.
        unsafe {
            Srq::of(srq).users.require_none()?;
            Srq::of(srq).entry.withdraw();
            Srq::free(srq);
        }
        Ok(())
    })
}

extern "C" fn ibv_modify_srq(srq: &Srq, attr: &ibv_srq_attr, mask: u32) -> c_int {
    const VERB: &str = "ibv_modify_srq";
    or_errno(|| {
        let depth = (mask & IBV_SRQ_MAX_WR != 0).then_some(attr.max_wr);
        let limit = (mask & IBV_SRQ_LIMIT != 0).then_some(attr.srq_limit);
        // Checked first, so that a refusal changes nothing.
        if limit > depth.or(Some(srq.max_wr.load(Relaxed))) || mask & !(IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT) != 0 {
            return Err(invalid(
                VERB,
                "it takes IBV_SRQ_MAX_WR and IBV_SRQ_LIMIT, with a limit of at most max_wr",
            ));
        }
        if let Some(depth) = depth {
            srq.inner.resize(depth).during(VERB)?;
            srq.max_wr.store(depth, Relaxed);
        }
        limit.map_or(Ok(()), |limit| srq.inner.set_limit(limit)).during(VERB)
    })
}

unsafe extern "C" fn ibv_query_srq(srq: &Srq, out: *mut ibv_srq_attr) -> c_int {
    or_errno(|| {
        let srq_limit = srq.inner.limit().during("ibv_query_srq")?;
        // SAFETY: the verbs contract.
        unsafe {
            out.write(ibv_srq_attr { max_wr: srq.max_wr.load(Relaxed), max_sge: srq.max_sge, srq_limit })
        };
        Ok(())
    })
}

pub unsafe extern "C" fn post_srq_recv(
    srq: &Srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { post_receives("ibv_post_srq_recv", first, bad, |id, sges| srq.inner.post(id, sges)) }
}
