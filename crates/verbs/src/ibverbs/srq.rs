//! Shared receive queues.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use veroce_device::SharedReceiveQueue;

use super::Context;
use super::cq::Cq;
use super::domain::Pd;
use super::object::{Entry, Identity, Users, object, require_context};
use super::post::post_receives;
use super::xrc::Xrcd;
use crate::abi::*;
use crate::calls::enter;
use crate::errno::{Errno, Result, or_errno, or_null};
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
    identity: Identity,
    _uses: Vec<Users>,
}
object!(Srq starts with ibv_srq, identity);

const CREATE: &str = "ibv_create_srq";
/// As on cards, and the program is told.
const LEAST_SGES: u32 = 1;

/// # Safety
/// `pd` is ours or null.
unsafe fn create(
    pd: *mut ibv_pd,
    init: ibv_srq_init_attr,
    xrc: Option<(&Xrcd, &Cq)>,
) -> Result<*mut ibv_srq> {
    enter(CREATE)?;
    // SAFETY: the caller's promise.
    let (domain, context) = unsafe { (Pd::named(CREATE, pd)?, Context::of((*pd).context)) };
    let (max_wr, max_sge) = (init.attr.max_wr, init.attr.max_sge.max(LEAST_SGES));
    if let Some((_, cq)) = xrc {
        // SAFETY: nothing writes that field.
        require_context(CREATE, "cq", unsafe { (*cq.c.get()).base.context }, domain.c.context)?;
    }
    let inner = match xrc {
        Some((xrcd, cq)) => domain.inner.xrc_receive_queue(max_wr, max_sge, xrcd.domain(), &cq.inner),
        None => domain.inner.shared_receive_queue(max_wr, max_sge),
    };
    let (inner, entry) = (inner.during(CREATE)?, context.directory.entry());
    inner.set_tag(entry.handle.into()).during(CREATE)?;
    let (context, srq_context, handle) = (domain.c.context, init.srq_context, entry.handle);
    let c = ibv_srq { context, srq_context, pd, handle, ..Default::default() }.into();
    let uses = xrc.into_iter().flat_map(|(xrcd, cq)| [&xrcd.users, &cq.users]).chain([&domain.users]);
    let (users, identity, _uses) = (Users::default(), Identity { context, handle }, uses.cloned().collect());
    let srq = Srq { c, inner, users, entry, max_wr: max_wr.into(), max_sge, identity, _uses }.into_c();
    // SAFETY: it was made just now.
    unsafe { Srq::of(srq) }.entry.publish(srq);
    Ok(srq)
}

unsafe extern "C" fn ibv_create_srq(pd: *mut ibv_pd, init: *mut ibv_srq_init_attr) -> *mut ibv_srq {
    // SAFETY: the verbs contract.
    or_null(|| unsafe { create(pd, *init, None).inspect(|&srq| (*init).attr.max_sge = Srq::of(srq).max_sge) })
}

pub unsafe extern "C" fn create_srq_ex(
    context: *mut ibv_context,
    init: *mut ibv_srq_init_attr_ex,
) -> *mut ibv_srq {
    const FOR_XRC: u32 = IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ;
    // SAFETY: the verbs contract. An older program's structure ends where its `comp_mask` says.
    or_null(|| unsafe {
        let mask = (*init).comp_mask;
        let xrc = match if mask & IBV_SRQ_INIT_ATTR_TYPE == 0 { IBV_SRQT_BASIC } else { (*init).srq_type } {
            _ if mask & !(IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | FOR_XRC) != 0 => {
                return Err(Errno::UNSUPPORTED);
            }
            IBV_SRQT_BASIC => None,
            IBV_SRQT_XRC if mask & FOR_XRC != FOR_XRC => {
                return Err(invalid(
                    CREATE,
                    "an XRC SRQ needs an xrcd and a cq, and their bits in comp_mask",
                ));
            }
            IBV_SRQT_XRC => {
                Some((Xrcd::given(CREATE, (*init).xrcd, context)?, Cq::named(CREATE, (*init).cq)?))
            }
            IBV_SRQT_TM => return Err(Errno::UNSUPPORTED),
            other => return Err(invalid(CREATE, format_args!("{other} is not an srq_type"))),
        };
        let pd = if mask & IBV_SRQ_INIT_ATTR_PD == 0 { std::ptr::null_mut() } else { (*init).pd };
        if !pd.is_null() {
            let domain = Pd::named(CREATE, pd)?;
            domain.judge_context(CREATE, "pd", context)?;
        }
        create(pd, ibv_srq_init_attr { srq_context: (*init).srq_context, attr: (*init).attr }, xrc)
            .inspect(|&srq| (*init).attr.max_sge = Srq::of(srq).max_sge)
    })
}

pub unsafe extern "C" fn get_srq_num(srq: &Srq, out: *mut u32) -> c_int {
    // SAFETY: the verbs contract.
    or_errno(|| srq.inner.number().map(|number| unsafe { out.write(number) }).ok_or(Errno::UNSUPPORTED))
}

pub unsafe extern "C" fn ibv_destroy_srq(srq: *mut ibv_srq) -> c_int {
    or_errno(|| {
        enter("ibv_destroy_srq")?;
        // SAFETY: the verbs contract, and neither a QP nor an event uses it.
        unsafe {
            Srq::named("ibv_destroy_srq", srq)?.users.require_none()?;
            Srq::of(srq).entry.withdraw("ibv_destroy_srq");
            Srq::free(srq);
        }
        Ok(())
    })
}

unsafe extern "C" fn ibv_modify_srq(srq: *mut ibv_srq, attr: &ibv_srq_attr, mask: u32) -> c_int {
    const VERB: &str = "ibv_modify_srq";
    or_errno(|| {
        enter(VERB)?;
        // SAFETY: the verbs contract.
        let srq = unsafe { Srq::named(VERB, srq) }?;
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

unsafe extern "C" fn ibv_query_srq(srq: *mut ibv_srq, out: *mut ibv_srq_attr) -> c_int {
    or_errno(|| {
        enter("ibv_query_srq")?;
        // SAFETY: the verbs contract.
        let srq = unsafe { Srq::named("ibv_query_srq", srq) }?;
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
