//! An open device: its function tables, its limits and its clock.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use veroce_device::{Device, limits};

use super::device_list::Known;
use super::object::{Directory, Users};
use super::{address, cq, cq_ex, device_memory, domain, memory, port, post, qp, srq, xrc};
use crate::abi::*;
use crate::calls::enter;
use crate::errno::{Errno, or_errno, or_minus_one, or_null};
use crate::explain::During;
use crate::export::export;

export!("IBVERBS_1.1": ibv_open_device, ibv_close_device, ibv_query_device);
export!("IBVERBS_1.1": ibv_fork_init = succeed, ibv_dontfork_range = succeed, ibv_dofork_range = succeed);
export!("IBVERBS_1.13": ibv_is_fork_initialized);

/// We have no IEEE number, and programs take 0 for a fault. Soft-RoCE uses this too.
pub const NO_VENDOR: u32 = 0xff_ffff;
/// No page is pinned, so every operation of each service works on demand.
const UD_ON_DEMAND: u32 = IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_RECV | IBV_ODP_SUPPORT_SRQ_RECV;
const UC_ON_DEMAND: u32 = UD_ON_DEMAND | IBV_ODP_SUPPORT_WRITE;
const RC_ON_DEMAND: u32 = UC_ON_DEMAND
    | IBV_ODP_SUPPORT_READ
    | IBV_ODP_SUPPORT_ATOMIC
    | IBV_ODP_SUPPORT_FLUSH
    | IBV_ODP_SUPPORT_ATOMIC_WRITE;
const CLOCK_KILOHERTZ: u64 = 1_000_000;

#[repr(C)]
pub struct Context {
    c: UnsafeCell<verbs_context>,
    pub device: Device,
    pub directory: Directory,
    pub address_handles: Users,
    /// The bytes that are allocated.
    pub device_memory: Arc<AtomicUsize>,
    pub qps: qp::LiveQps,
    guid: [u8; 8],
}

impl Context {
    /// # Safety
    /// `pointer` came from `ibv_open_device`, and has not been closed.
    #[inline]
    pub unsafe fn of<'a>(pointer: *mut ibv_context) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*Self::around(pointer) }
    }

    fn around(pointer: *mut ibv_context) -> *mut Self {
        pointer.wrapping_byte_sub(offset_of!(verbs_context, context)).cast()
    }
}

pub unsafe extern "C" fn ibv_open_device(listed: *mut ibv_device) -> *mut ibv_context {
    or_null(|| {
        enter("ibv_open_device")?;
        // SAFETY: every `ibv_device` that we give out starts a `Known`.
        let known = unsafe { &*listed.cast::<Known>() };
        let now = known.now()?;
        let device = Device::open_on(&now.interface, &now.settings).during("ibv_open_device")?;
        crate::exit::take_leave_at_exit();
        let ops = ibv_context_ops {
            query_device: ibv_query_device as Function,
            query_port: port::ibv_query_port as Function,
            alloc_mw: memory::alloc_mw as Function,
            bind_mw: post::bind_mw as Function,
            dealloc_mw: memory::dealloc_mw as Function,
            poll_cq: cq::poll_cq as Function,
            req_notify_cq: cq::req_notify_cq as Function,
            post_srq_recv: srq::post_srq_recv as Function,
            post_send: post::post_send as Function,
            post_recv: post::post_recv as Function,
            ..Default::default()
        };
        let async_fd = device.as_fd().as_raw_fd();
        let c = verbs_context {
            query_port: port::query_port as Function,
            advise_mr: memory::advise_mr as Function,
            alloc_null_mr: memory::alloc_null_mr as Function,
            modify_cq: cq::modify_cq as Function,
            reg_dm_mr: device_memory::reg_dm_mr as Function,
            alloc_dm: device_memory::alloc_dm as Function,
            free_dm: device_memory::free_dm as Function,
            alloc_parent_domain: domain::alloc_parent_domain as Function,
            dealloc_td: domain::dealloc_td as Function,
            alloc_td: domain::alloc_td as Function,
            query_rt_values: query_rt_values as Function,
            create_cq_ex: cq_ex::create_cq_ex as Function,
            query_device_ex: query_device_ex as Function,
            create_qp_ex: qp::create_qp_ex as Function,
            open_qp: qp::open_qp as Function,
            get_srq_num: srq::get_srq_num as Function,
            create_srq_ex: srq::create_srq_ex as Function,
            open_xrcd: xrc::open_xrcd as Function,
            close_xrcd: xrc::close_xrcd as Function,
            sz: size_of::<verbs_context>(),
            context: ibv_context {
                device: listed,
                ops,
                // There is no kernel to command, but programs `dup` this before they ask to import it.
                cmd_fd: async_fd,
                async_fd,
                num_comp_vectors: cq::vectors() as c_int,
                // This value says that a `verbs_context` surrounds it.
                abi_compat: usize::MAX,
                ..Default::default()
            },
            ..Default::default()
        };
        let context = Context {
            c: c.into(),
            device,
            directory: Directory::default(),
            address_handles: Users::default(),
            device_memory: Arc::default(),
            qps: qp::LiveQps::default(),
            guid: known.guid,
        };
        Ok(Box::into_raw(Box::new(context)).wrapping_byte_add(offset_of!(verbs_context, context)).cast())
    })
}

unsafe extern "C" fn ibv_close_device(context: *mut ibv_context) -> c_int {
    or_minus_one(|| {
        // SAFETY: the verbs contract.
        let context = unsafe { Box::from_raw(Context::around(context)) };
        // A thread that is waiting in `ibv_get_async_event` goes on waiting, as it does in the kernel.
        context.device.end_events();
        context.qps.stop_all();
        crate::exit::take_leave();
        drop(context);
        Ok(())
    })
}

fn attributes(context: &Context) -> ibv_device_attr {
    let (guid, most) = (u64::from_ne_bytes(context.guid), context.device.limits());
    ibv_device_attr {
        fw_ver: c_string(env!("CARGO_PKG_VERSION")),
        node_guid: guid,
        sys_image_guid: guid,
        max_mr_size: isize::MAX as u64,
        page_size_cap: !0xfff,
        vendor_id: NO_VENDOR,
        max_qp: most.qps,
        max_qp_wr: most.queue_depth,
        device_cap_flags: IBV_DEVICE_CURR_QP_STATE_MOD
            | IBV_DEVICE_PORT_ACTIVE_EVENT
            | IBV_DEVICE_SYS_IMAGE_GUID
            | IBV_DEVICE_RC_RNR_NAK_GEN
            | IBV_DEVICE_SRQ_RESIZE
            | IBV_DEVICE_MEM_WINDOW
            | IBV_DEVICE_XRC
            // Programs read this as Send with Invalidate. Its fast registration is for the kernel alone.
            | IBV_DEVICE_MEM_MGT_EXTENSIONS
            | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        max_sge: most.sges,
        max_sge_rd: most.sges,
        max_cq: most.cqs,
        max_cqe: most.cq_depth,
        max_mr: most.regions,
        max_pd: most.domains,
        max_qp_rd_atom: most.reads,
        max_res_rd_atom: most.qps * most.reads,
        max_qp_init_rd_atom: most.reads,
        atomic_cap: IBV_ATOMIC_GLOB,
        max_mw: limits::MAX_REGIONS,
        max_mcast_grp: limits::MAX_GROUPS,
        max_mcast_qp_attach: most.qps,
        max_total_mcast_qp_attach: limits::MAX_GROUPS * most.qps,
        max_ah: address::MAX_ADDRESS_HANDLES,
        max_srq: most.srqs,
        max_srq_wr: most.srq_depth,
        max_srq_sge: most.srq_sges,
        max_pkeys: 1,
        // 4.096 us x 2^15 = 134 ms, since a process can be off the CPU.
        local_ca_ack_delay: 15,
        phys_port_cnt: 1,
        ..Default::default()
    }
}

unsafe extern "C" fn ibv_query_device(context: *mut ibv_context, out: *mut ibv_device_attr) -> c_int {
    // SAFETY: the verbs contract.
    or_errno(|| unsafe {
        enter("ibv_query_device")?;
        Context::of(context).require_life().map(|()| out.write(attributes(Context::of(context))))
    })
}

unsafe extern "C" fn query_device_ex(
    context: *mut ibv_context,
    _input: *const c_void,
    out: *mut ibv_device_attr_ex,
    size: usize,
) -> c_int {
    let mut orig_attr = ibv_device_attr::default();
    // SAFETY: the verbs contract.
    let errno = unsafe { ibv_query_device(context, &mut orig_attr) };
    if errno != 0 {
        return errno;
    }
    let extended = ibv_device_attr_ex {
        orig_attr,
        completion_timestamp_mask: u64::MAX,
        hca_core_clock: CLOCK_KILOHERTZ,
        device_cap_flags_ex: u64::from(orig_attr.device_cap_flags)
            | IB_UVERBS_DEVICE_FLUSH_GLOBAL
            | IB_UVERBS_DEVICE_FLUSH_PERSISTENT
            | IB_UVERBS_DEVICE_ATOMIC_WRITE,
        odp_general_caps: (IBV_ODP_SUPPORT | IBV_ODP_SUPPORT_IMPLICIT).into(),
        odp_transport_caps: [RC_ON_DEMAND, UC_ON_DEMAND, UD_ON_DEMAND],
        xrc_odp_caps: RC_ON_DEMAND & !IBV_ODP_SUPPORT_RECV,
        max_cq_count: u16::MAX,
        max_cq_period: u16::MAX,
        max_dm_size: device_memory::MAX_BYTES as u64,
        phys_port_cnt_ex: 1,
        ..Default::default()
    };
    // SAFETY: the program's structure has `size` bytes. Ours may end in padding where a newer one has a field.
    unsafe { write_sized(&extended, offset_of!(ibv_device_attr_ex, phys_port_cnt_ex) + 4, out, size) };
    0
}

extern "C" fn query_rt_values(context: *mut ibv_context, values: &mut ibv_values_ex) -> c_int {
    or_errno(|| {
        if values.comp_mask & !IBV_VALUES_MASK_RAW_CLOCK != 0 {
            return Err(Errno::INVALID);
        }
        // SAFETY: the verbs contract.
        let now = std::time::Duration::from_nanos(unsafe { Context::of(context) }.device.now().as_nanos());
        values.raw_clock = libc::timespec { tv_sec: now.as_secs() as _, tv_nsec: now.subsec_nanos().into() };
        Ok(())
    })
}

/// No page is pinned, so `fork` needs no preparation.
extern "C" fn succeed() -> c_int {
    0
}

extern "C" fn ibv_is_fork_initialized() -> c_int {
    IBV_FORK_UNNEEDED
}
