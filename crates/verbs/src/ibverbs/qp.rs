//! Creates and destroys queue pairs, and attaches them to multicast groups.

use std::cell::UnsafeCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};

use veroce_device::QueuePair;
use veroce_proto::{QpAttributes, QpSpec, QpState, Route};
use veroce_wire::{Qpn, Service};

use super::Context;
use super::allocator::{Allocation, Resource};
use super::cq::Cq;
use super::domain::Pd;
use super::object::{Entry, Identity, Users, lock, object};
use super::post::InlineBuffer;
use super::qp_ex::{self, Staged};
use super::srq::Srq;
use super::xrc::Xrcd;
use crate::abi::*;
use crate::calls::enter;
use crate::errno::{Errno, Result, or_errno, or_null};
use crate::explain::{During, invalid};
use crate::export::export;

export!("IBVERBS_1.1": ibv_create_qp, ibv_destroy_qp, ibv_attach_mcast, ibv_detach_mcast);

const VERB: &str = "ibv_create_qp";

#[repr(C)]
pub struct Qp {
    pub c: UnsafeCell<ibv_qp_ex>,
    /// The entry that the header has had at its end since rdma-core 45.
    wr_flush: Function,
    pub inner: QueuePair,
    pub entry: Entry,
    /// The requests since `ibv_wr_start`. The header's mutex guards them.
    pub staged: UnsafeCell<Staged>,
    /// The multicast groups that the program has attached it to. Linux knows each by its GID and its LID, even on RoCE.
    groups: Mutex<BTreeSet<([u8; 16], u16)>>,
    /// The last address vector that the program gave, which says more than the route that it stands for.
    pub vector: Mutex<Option<(Route, ibv_ah_attr)>>,
    /// From a custom allocator: where inline data in several pieces is joined. The device's lock guards it.
    pub inline_buffer: Option<Allocation<InlineBuffer>>,
    /// Its context's.
    siblings: LiveQps,
    identity: Identity,
    _uses: Vec<Users>,
}
object!(Qp starts with ibv_qp, identity);

/// The addresses of a context's QPs.
#[derive(Clone, Default)]
pub struct LiveQps(Arc<Mutex<BTreeSet<usize>>>);

impl LiveQps {
    /// The kernel destroys the QPs of a context that closes, so no peer reaches the program's memory after that.
    pub fn stop_all(&self) {
        let mut handles = BTreeMap::<u32, usize>::new();
        for &address in lock(&self.0).iter() {
            // SAFETY: a QP leaves the set before it is freed.
            let qp = unsafe { Qp::of(std::ptr::with_exposed_provenance_mut(address)) };
            qp.stop(*handles.entry(qp.inner.qpn().get()).and_modify(|count| *count += 1).or_insert(1));
        }
    }
}

impl Qp {
    /// Resets it, unless it is an XRC target with more handles than are `closing`. As on cards, this takes its completions
    /// out of its queues. In a forked child it does nothing.
    fn stop(&self, closing: usize) {
        if !self.inner.spec().is_xrc_target() || self.inner.handles() == closing {
            _ = self.inner.modify(&QpAttributes::to(QpState::Reset));
        }
    }

    /// Brings the header's `state` up to date, which rdma-core does only in a call whose mask has the state.
    pub fn refresh_state(&self, mask: u32) {
        if mask & IBV_QP_STATE != 0 {
            // SAFETY: as in rdma-core, a program that reads the field does not modify the QP meanwhile.
            unsafe { (*self.c.get()).qp_base.state = self.inner.state() as u32 };
        }
    }
}

impl From<&QpSpec> for ibv_qp_cap {
    fn from(spec: &QpSpec) -> Self {
        Self {
            max_send_wr: spec.send_depth,
            max_recv_wr: spec.receive_depth,
            max_send_sge: spec.send_sges,
            max_recv_sge: spec.receive_sges,
            max_inline_data: spec.inline,
        }
    }
}

fn spec_of(init: &ibv_qp_init_attr) -> Result<QpSpec> {
    let mut spec = QpSpec::new(match init.qp_type {
        IBV_QPT_RC => Service::Rc,
        IBV_QPT_UC => Service::Uc,
        IBV_QPT_UD => Service::Ud,
        IBV_QPT_XRC_SEND => Service::Xrc,
        IBV_QPT_RAW_PACKET | IBV_QPT_DRIVER => return Err(Errno::UNSUPPORTED),
        other => return Err(invalid(VERB, format_args!("{other} is not a qp_type"))),
    });
    (spec.send_depth, spec.receive_depth) = (init.cap.max_send_wr, init.cap.max_recv_wr);
    spec.send_sges = init.cap.max_send_sge;
    // mlx5 has room for one entry in each receive request, even if none was asked for. It does not round up the sends'.
    spec.receive_sges = init.cap.max_recv_sge.max(spec.receive_depth.min(1));
    // Cards round this up, and programs lean on that: rdma_xclient asks for none, and sends 16 bytes.
    const LEAST_INLINE: u32 = 32;
    (spec.inline, spec.signal_all) = (init.cap.max_inline_data.max(LEAST_INLINE), init.sq_sig_all != 0);
    spec.exact_atomics = true;
    if spec.service == Service::Xrc {
        (spec.receive_depth, spec.receive_sges) = (0, 0);
    }
    Ok(spec)
}

/// Makes a QP, with the `ibv_wr_*` functions if `operations` says which it needs, and tells `init` its sizes.
///
/// # Safety
/// The objects are ours or null.
unsafe fn create(
    pd: *mut ibv_pd,
    init: *mut ibv_qp_init_attr,
    operations: Option<u64>,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    let mut given = unsafe { *init };
    if given.qp_type == IBV_QPT_XRC_RECV {
        return Err(invalid(
            VERB,
            "an XRC_RECV QP needs ibv_create_qp_ex, with an xrcd and its bit in comp_mask",
        ));
    }
    let mut spec = spec_of(&given)?;
    let mut c = operations.map_or(Ok(ibv_qp_ex::default()), |wanted| qp_ex::header(spec.service, wanted))?;
    if spec.service == Service::Xrc {
        (given.recv_cq, given.srq) = (given.send_cq, std::ptr::null_mut());
    }
    if pd.is_null() || given.send_cq.is_null() || given.recv_cq.is_null() {
        return Err(invalid(VERB, "a QP needs a protection domain, a send_cq and a recv_cq"));
    }
    // SAFETY: the caller's promise.
    let (domain, send_cq, receive_cq, srq) = unsafe {
        let srq = (!given.srq.is_null()).then(|| Srq::named(VERB, given.srq)).transpose()?;
        (Pd::named(VERB, pd)?, Cq::named(VERB, given.send_cq)?, Cq::named(VERB, given.recv_cq)?, srq)
    };
    // SAFETY: the caller's promise.
    unsafe {
        domain.judge_context(VERB, "send_cq", (*given.send_cq).context)?;
        domain.judge_context(VERB, "recv_cq", (*given.recv_cq).context)?;
        if !given.srq.is_null() {
            domain.judge_context(VERB, "srq", (*given.srq).context)?;
        }
    }
    spec.inline = spec.inline.min(domain.inner.device().limits().inline).max(given.cap.max_inline_data);
    let inner = match srq {
        Some(srq) => domain.inner.queue_pair_sharing(&spec, &send_cq.inner, &receive_cq.inner, &srq.inner),
        None => domain.inner.queue_pair(&spec, &send_cq.inner, &receive_cq.inner),
    };
    let inner = inner.during(VERB)?;
    crate::explain::forget_held_back();
    c.qp_base = ibv_qp {
        context: domain.c.context,
        qp_context: given.qp_context,
        pd,
        send_cq: given.send_cq,
        recv_cq: given.recv_cq,
        srq: given.srq,
        qp_type: given.qp_type,
        ..Default::default()
    };
    let uses =
        [&domain.users, &send_cq.users, &receive_cq.users].into_iter().chain(srq.map(|srq| &srq.users));
    let (cap, inline_buffer) = (inner.spec().into(), domain.allocate(VERB, Resource::Qp)?);
    // SAFETY: the caller's promise, and a domain's context is open.
    unsafe { give_out(c, inner, inline_buffer, uses.cloned().collect()).inspect(|_| (*init).cap = cap) }
}

/// Makes the program's handle on a QP, whose header is `c` with its handle, number and state filled in.
///
/// # Safety
/// The header's context is ours.
unsafe fn give_out(
    mut c: ibv_qp_ex,
    inner: QueuePair,
    inline_buffer: Option<Allocation<InlineBuffer>>,
    _uses: Vec<Users>,
) -> Result<*mut ibv_qp> {
    let context = c.qp_base.context;
    // SAFETY: the caller's promise.
    let Context { directory, qps, .. } = unsafe { Context::of(context) };
    let entry = directory.entry();
    inner.set_tag(entry.handle.into()).during(VERB)?;
    (c.qp_base.handle, c.qp_base.qp_num, c.qp_base.state) =
        (entry.handle, inner.qpn().get(), inner.state() as u32);
    let qp = Qp {
        c: c.into(),
        wr_flush: qp_ex::flush as Function,
        inner,
        identity: Identity { context, handle: entry.handle },
        entry,
        staged: UnsafeCell::default(),
        groups: Mutex::default(),
        vector: Mutex::default(),
        siblings: qps.clone(),
        inline_buffer,
        _uses,
    }
    .into_c();
    // SAFETY: it was made just now.
    unsafe { Qp::of(qp) }.entry.publish(qp);
    lock(&qps.0).insert(qp.expose_provenance());
    Ok(qp)
}

/// Makes an XRC target, or opens the one that has `number`.
///
/// # Safety
/// The context is ours, and so is `xrcd` unless it is null.
unsafe fn xrc_target(
    verb: &str,
    (context, xrcd): (*mut ibv_context, *mut ibv_xrcd),
    number: Option<Qpn>,
    qp_context: *mut c_void,
) -> Result<*mut ibv_qp> {
    // SAFETY: the caller's promise.
    let (device, xrcd) = unsafe { (&Context::of(context).device, Xrcd::given(verb, xrcd, context)?) };
    let inner = match number {
        Some(number) => device.open_xrc_target(xrcd.domain(), number),
        None => device.xrc_target(xrcd.domain()),
    };
    let qp_base = ibv_qp { context, qp_context, qp_type: IBV_QPT_XRC_RECV, ..Default::default() };
    // SAFETY: the caller's promise.
    unsafe {
        give_out(
            ibv_qp_ex { qp_base, ..Default::default() },
            inner.during(verb)?,
            None,
            vec![xrcd.users.clone()],
        )
    }
}

pub unsafe extern "C" fn open_qp(context: *mut ibv_context, attr: &ibv_qp_open_attr) -> *mut ibv_qp {
    const VERB: &str = "ibv_open_qp";
    const NEEDED: u32 = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE;
    or_null(|| {
        let mask = attr.comp_mask;
        if mask & !(NEEDED | IBV_QP_OPEN_ATTR_CONTEXT) != 0 {
            return Err(Errno::UNSUPPORTED);
        }
        if mask & !IBV_QP_OPEN_ATTR_CONTEXT != NEEDED
            || attr.qp_type != IBV_QPT_XRC_RECV
            || attr.qp_num >> 24 != 0
        {
            return Err(invalid(
                VERB,
                "it needs a QP number, an xrcd and the type IBV_QPT_XRC_RECV, with their bits in comp_mask",
            ));
        }
        let qp_context = if mask == NEEDED { std::ptr::null_mut() } else { attr.qp_context };
        // SAFETY: the verbs contract.
        unsafe { xrc_target(VERB, (context, attr.xrcd), Some(Qpn::new(attr.qp_num)), qp_context) }
    })
}

pub unsafe extern "C" fn ibv_create_qp(pd: *mut ibv_pd, init: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    // SAFETY: the verbs contract.
    or_null(|| unsafe {
        enter(VERB)?;
        create(pd, init, None)
    })
}

pub unsafe extern "C" fn create_qp_ex(
    context: *mut ibv_context,
    init: *mut ibv_qp_init_attr_ex,
) -> *mut ibv_qp {
    const KNOWN: u32 = IBV_QP_INIT_ATTR_PD
        | IBV_QP_INIT_ATTR_XRCD
        | IBV_QP_INIT_ATTR_CREATE_FLAGS
        | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
    // SAFETY: the verbs contract. An older program's structure ends where its `comp_mask` says.
    or_null(|| unsafe {
        enter(VERB)?;
        let has = |field: u32| (*init).comp_mask & field != 0;
        if has(!KNOWN) || has(IBV_QP_INIT_ATTR_CREATE_FLAGS) && (*init).create_flags != 0 {
            return Err(Errno::UNSUPPORTED);
        }
        if (*init).qp_type == IBV_QPT_XRC_RECV && has(IBV_QP_INIT_ATTR_XRCD) {
            let target = xrc_target(VERB, (context, (*init).xrcd), None, (*init).qp_context);
            return target.inspect(|_| (*init).cap = ibv_qp_cap::default());
        }
        let pd = if has(IBV_QP_INIT_ATTR_PD) { (*init).pd } else { std::ptr::null_mut() };
        if !pd.is_null() {
            Pd::named(VERB, pd)?.judge_context(VERB, "pd", context)?;
        }
        create(pd, init.cast(), has(IBV_QP_INIT_ATTR_SEND_OPS_FLAGS).then(|| (*init).send_ops_flags))
    })
}

pub unsafe extern "C" fn ibv_destroy_qp(qp: *mut ibv_qp) -> c_int {
    or_errno(|| {
        enter("ibv_destroy_qp")?;
        // SAFETY: the verbs contract, and no event uses it.
        unsafe {
            if !lock(&Qp::named("ibv_destroy_qp", qp)?.groups).is_empty() {
                invalid("ibv_destroy_qp", "the QP is attached to a multicast group\nhelp: detach it first");
                return Err(Errno::BUSY);
            }
            lock(&Qp::of(qp).siblings.0).remove(&qp.addr());
            // The kernel has destroyed the QP before rdma-core waits for its events to be acknowledged.
            Qp::of(qp).stop(1);
            Qp::of(qp).entry.withdraw("ibv_destroy_qp");
            Qp::free(qp);
        }
        Ok(())
    })
}

unsafe extern "C" fn ibv_attach_mcast(qp: *mut ibv_qp, gid: &[u8; 16], lid: u16) -> c_int {
    const VERB: &str = "ibv_attach_mcast";
    or_errno(|| {
        enter(VERB)?;
        // SAFETY: the verbs contract.
        let qp = unsafe { Qp::named(VERB, qp) }?;
        let mut groups = lock(&qp.groups);
        qp.inner.attach((*gid).into()).during(VERB).map(|()| _ = groups.insert((*gid, lid)))
    })
}

unsafe extern "C" fn ibv_detach_mcast(qp: *mut ibv_qp, gid: &[u8; 16], lid: u16) -> c_int {
    const VERB: &str = "ibv_detach_mcast";
    or_errno(|| {
        enter(VERB)?;
        // SAFETY: the verbs contract.
        let qp = unsafe { Qp::named(VERB, qp) }?;
        let mut groups = lock(&qp.groups);
        let was_attached = groups.remove(&(*gid, lid));
        match groups.range((*gid, 0)..=(*gid, u16::MAX)).next() {
            // librdmacm may have attached it.
            None => qp.inner.detach((*gid).into()).during(VERB),
            Some(_) if was_attached => Ok(()),
            Some((_, other)) => Err(invalid(VERB, format_args!("the QP was attached with lid {other:#x}"))),
        }
    })
}
