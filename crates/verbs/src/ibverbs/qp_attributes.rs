//! Modifies and queries a QP: between `ibv_qp_attr` with its mask, and the device's optional attributes.

use std::ffi::c_int;

use veroce_device::Device;
use veroce_proto::{Access, Mtu, Ordering, QpAttributes, QpState};
use veroce_wire::{Psn, Qpn, Service};

use super::Qp;
use super::address::{HOP_LIMIT, route_of, vector_of};
use super::object::lock;
use crate::abi::*;
use crate::calls::enter;
use crate::capabilities;
use crate::check::{judges_portability, linux_refuses};
use crate::errno::{Errno, Result, or_errno};
use crate::explain::{During, invalid};
use crate::export::export;

export!("IBVERBS_1.1": ibv_modify_qp, ibv_query_qp);
export!("IBVERBS_1.14": ibv_query_qp_data_in_order);

const VERB: &str = "ibv_modify_qp";
/// `path_mig_state` when there is no alternate path.
const MIGRATED: u32 = 0;
/// A card keeps the bits that its QP has room for. libfabric and NCCL give retry counts above 7.
const RETRY_BITS: u8 = 0x7;
const TIMER_BITS: u8 = 0x1f;

fn state_of(number: u32) -> Result<QpState> {
    use QpState::*;
    let states = [Reset, Init, ReadyToReceive, ReadyToSend, Draining, SendError, Error];
    let state = states.into_iter().find(|&state| state as u32 == number);
    state.ok_or_else(|| invalid(VERB, format_args!("{number} is not a QP state")))
}

fn mtu_of(code: u32) -> Result<Mtu> {
    let mtu = code.try_into().ok().and_then(Mtu::from_code);
    mtu.ok_or_else(|| {
        invalid(VERB, format_args!("path_mtu is {code}, and must be one of the IBV_MTU values"))
    })
}

fn changes_of(device: &Device, attr: &ibv_qp_attr, mask: u32) -> Result<QpAttributes> {
    let has = |bits: u32| mask & bits != 0;
    let beyond_the_last = !(2 * IBV_QP_DEST_QPN - 1);
    if has(beyond_the_last) || has(IBV_QP_PATH_MIG_STATE) && attr.path_mig_state != MIGRATED {
        return Err(Errno::UNSUPPORTED);
    }
    if has(IBV_QP_ALT_PATH | IBV_QP_CAP) {
        return Err(invalid(VERB, "Linux takes neither IBV_QP_ALT_PATH nor IBV_QP_CAP for a RoCE QP"));
    }
    let mut to = QpAttributes::default();
    to.state = has(IBV_QP_STATE).then(|| state_of(attr.qp_state)).transpose()?;
    to.notify_drained = has(IBV_QP_EN_SQD_ASYNC_NOTIFY).then_some(attr.en_sqd_async_notify != 0);
    to.access = has(IBV_QP_ACCESS_FLAGS).then(|| Access::from_bits_truncate(attr.qp_access_flags));
    to.pkey_index = has(IBV_QP_PKEY_INDEX).then_some(attr.pkey_index);
    to.port = has(IBV_QP_PORT).then_some(attr.port_num);
    to.qkey = has(IBV_QP_QKEY).then_some(attr.qkey);
    to.route = has(IBV_QP_AV).then(|| route_of(VERB, device, &attr.ah_attr)).transpose()?;
    to.mtu = has(IBV_QP_PATH_MTU).then(|| mtu_of(attr.path_mtu)).transpose()?;
    to.timeout = has(IBV_QP_TIMEOUT).then_some(attr.timeout);
    to.retry_count = has(IBV_QP_RETRY_CNT).then_some(attr.retry_cnt & RETRY_BITS);
    to.rnr_retry = has(IBV_QP_RNR_RETRY).then_some(attr.rnr_retry & RETRY_BITS);
    to.receive_psn = has(IBV_QP_RQ_PSN).then(|| Psn::new(attr.rq_psn));
    to.max_reads = has(IBV_QP_MAX_QP_RD_ATOMIC).then_some(attr.max_rd_atomic);
    to.rnr_timer = has(IBV_QP_MIN_RNR_TIMER).then_some(attr.min_rnr_timer & TIMER_BITS);
    to.send_psn = has(IBV_QP_SQ_PSN).then(|| Psn::new(attr.sq_psn));
    to.max_peer_reads = has(IBV_QP_MAX_DEST_RD_ATOMIC).then_some(attr.max_dest_rd_atomic);
    to.peer = has(IBV_QP_DEST_QPN).then(|| Qpn::new(attr.dest_qp_num));
    Ok(to)
}

impl ibv_qp_attr {
    /// The attributes that are set, with zeros for the others.
    pub fn from_attributes(device: &Device, from: &QpAttributes) -> Self {
        let state = from.state.unwrap_or_default() as u32;
        Self {
            qp_state: state,
            cur_qp_state: state,
            path_mtu: from.mtu.map_or(0, |mtu| mtu.code().into()),
            qkey: from.qkey.unwrap_or(0),
            rq_psn: from.receive_psn.map_or(0, Psn::get),
            sq_psn: from.send_psn.map_or(0, Psn::get),
            dest_qp_num: from.peer.map_or(0, Qpn::get),
            qp_access_flags: from.access.unwrap_or_default().bits(),
            ah_attr: from.route.and_then(|route| vector_of(device, &route)).unwrap_or_default(),
            pkey_index: from.pkey_index.unwrap_or(0),
            en_sqd_async_notify: from.notify_drained.unwrap_or(false).into(),
            max_rd_atomic: from.max_reads.unwrap_or(0),
            max_dest_rd_atomic: from.max_peer_reads.unwrap_or(0),
            min_rnr_timer: from.rnr_timer.unwrap_or(0),
            port_num: from.port.unwrap_or(0),
            timeout: from.timeout.unwrap_or(0),
            retry_cnt: from.retry_count.unwrap_or(0),
            rnr_retry: from.rnr_retry.unwrap_or(0),
            ..Self::default()
        }
    }
}

/// The two attributes that the device has no use for, which Linux's `qp_state_table` allows only in some changes.
fn check_state_bits(qp: &Qp, changes: &QpAttributes, mask: u32) -> Result<()> {
    if mask & (IBV_QP_CUR_STATE | IBV_QP_PATH_MIG_STATE) == 0 {
        return Ok(());
    }
    let from = qp.inner.state();
    let to = changes.state.unwrap_or(from);
    let takes_migration = qp.inner.spec().service != Service::Ud
        && (to == QpState::ReadyToSend && from != QpState::SendError || [from, to] == [QpState::Draining; 2]);
    let refused = match mask {
        _ if mask & IBV_QP_CUR_STATE != 0 && to != QpState::ReadyToSend => "IBV_QP_CUR_STATE",
        _ if mask & IBV_QP_PATH_MIG_STATE != 0 && !takes_migration => "IBV_QP_PATH_MIG_STATE",
        _ => return Ok(()),
    };
    Err(invalid(VERB, format_args!("going from {from} to {to} does not take {refused}")))
}

fn judge_portability(qp: &Qp, changes: &QpAttributes) -> Result<()> {
    const PRIVILEGED_QKEY: u32 = 1 << 31;
    const CAP_NET_RAW: u64 = 1 << 13;
    let settings = qp.inner.domain().device().settings();
    if !judges_portability(settings) {
        return Ok(());
    }
    if changes.state == Some(QpState::Error) && qp.inner.state() == QpState::Reset {
        let help = "leave it in RESET, where it has nothing to flush";
        linux_refuses(settings, VERB, Errno::INVALID, "to move a QP from RESET to ERR", help)?;
    }
    if changes.qkey.is_some_and(|qkey| qkey & PRIVILEGED_QKEY != 0) && !capabilities::has(CAP_NET_RAW) {
        let what = "a qkey with its highest bit set, unless the program has CAP_NET_RAW";
        linux_refuses(settings, VERB, Errno(libc::EPERM), what, "choose a qkey below 0x80000000")?;
    }
    Ok(())
}

pub unsafe extern "C" fn ibv_modify_qp(qp: *mut ibv_qp, attr: *mut ibv_qp_attr, mask: c_int) -> c_int {
    or_errno(|| {
        enter(VERB)?;
        // SAFETY: the verbs contract.
        let (qp, attr, mask) = unsafe { (Qp::named(VERB, qp)?, &*attr, mask as u32) };
        let changes = changes_of(qp.inner.domain().device(), attr, mask)?;
        check_state_bits(qp, &changes, mask)?;
        if mask & IBV_QP_CUR_STATE != 0 && state_of(attr.cur_qp_state)? != qp.inner.state() {
            return Err(invalid(
                VERB,
                format_args!("cur_qp_state is wrong: the QP is in {}", qp.inner.state()),
            ));
        }
        if matches!(changes.state, Some(QpState::ReadyToSend | QpState::Draining)) && qp.inner.is_draining() {
            let help = "wait for IBV_EVENT_SQ_DRAINED, or until ibv_query_qp gives no sq_draining";
            return Err(invalid(VERB, format_args!("the send queue is still draining\nhelp: {help}")));
        }
        judge_portability(qp, &changes)?;
        qp.inner.modify(&changes).during(VERB)?;
        if let Some(route) = changes.route {
            // Linux keeps no LID for RoCE, and takes the hop limit from the routing table.
            let grh = ibv_global_route { hop_limit: HOP_LIMIT, ..attr.ah_attr.grh };
            let vector = ibv_ah_attr { grh, dlid: 0, src_path_bits: 0, is_global: 1, ..attr.ah_attr };
            *lock(&qp.vector) = Some((route, vector));
        }
        qp.refresh_state(mask);
        Ok(())
    })
}

unsafe extern "C" fn ibv_query_qp(
    qp: *mut ibv_qp,
    attr: *mut ibv_qp_attr,
    mask: c_int,
    init: *mut ibv_qp_init_attr,
) -> c_int {
    or_errno(|| {
        enter("ibv_query_qp")?;
        // SAFETY: the verbs contract.
        let qp = unsafe { Qp::named("ibv_query_qp", qp) }?;
        let (cap, sq_draining) = (qp.inner.spec().into(), qp.inner.is_draining().into());
        let attributes = qp.inner.current_attributes();
        let found = ibv_qp_attr::from_attributes(qp.inner.domain().device(), &attributes);
        let given = lock(&qp.vector).filter(|(route, _)| Some(*route) == attributes.route);
        let ah_attr = given.map_or(found.ah_attr, |(_, vector)| vector);
        qp.refresh_state(mask as u32);
        // SAFETY: the verbs contract.
        unsafe {
            attr.write(ibv_qp_attr { cap, sq_draining, ah_attr, ..found });
            let ibv_qp { qp_context, send_cq, recv_cq, srq, qp_type, .. } = (*qp.c.get()).qp_base;
            let sq_sig_all = qp.inner.spec().signal_all.into();
            init.write(ibv_qp_init_attr { qp_context, send_cq, recv_cq, srq, cap, qp_type, sq_sig_all });
        }
        Ok(())
    })
}

/// Whether a program may poll the last byte of a message in place of its completion.
extern "C" fn ibv_query_qp_data_in_order(qp: &Qp, opcode: u32, flags: u32) -> c_int {
    // These came after rdma-core 44.
    const RETURN_CAPS: u32 = 1;
    const DEVICE_ONLY: u32 = 2;
    const WHOLE_MESSAGE: c_int = 1;
    const ALIGNED_128_BYTES: c_int = 2;
    let is_strict = qp.inner.domain().device().settings().ordering == Ordering::Strict;
    match flags & !DEVICE_ONLY {
        _ if !is_strict || opcode != IBV_WR_RDMA_WRITE => 0,
        0 => 1,
        RETURN_CAPS => WHOLE_MESSAGE | ALIGNED_128_BYTES,
        _ => 0,
    }
}
