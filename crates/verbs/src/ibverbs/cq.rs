//! Completion queues.

use std::cell::{Cell, UnsafeCell};
use std::ffi::{c_int, c_long, c_void};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use veroce_device::{CompletionQueue, Device, Notify};
use veroce_proto::Completion;

use super::Context;
use super::address::SL_OVER_IPV4;
use super::allocator::{Allocation, Resource};
use super::domain::Pd;
use super::events::Channel;
use super::object::{Entry, Identity, Users, object, require_context};
use crate::abi::*;
use crate::calls::enter;
use crate::errno::{Errno, Result, or_errno, or_null};
use crate::explain::{During, invalid};
use crate::export::export;

export!("IBVERBS_1.1": ibv_create_cq, ibv_destroy_cq, ibv_resize_cq);

#[repr(C)]
pub struct Cq {
    pub c: UnsafeCell<ibv_cq_ex>,
    pub inner: CompletionQueue,
    pub device: Device,
    pub users: Users,
    pub entry: Entry,
    /// The completion that an extended poll is at, and its time. The header's mutex guards it.
    pub current: Allocation<(ibv_wc, u64)>,
    /// How far the time of day has been set since the device's clock started from it, in nanoseconds.
    pub clock_step: Cell<i64>,
    identity: Identity,
    _uses: Vec<Users>,
}
object!(Cq starts with ibv_cq, identity);

impl From<&Completion> for ibv_wc {
    #[inline]
    fn from(completion: &Completion) -> Self {
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let Completion { immediate, invalidated, source, .. } = *completion;
        Self {
            wr_id: completion.id,
            status: completion.status as u32,
            opcode: completion.completed as u32,
            byte_len: completion.len,
            imm_data: immediate.map(u32::to_be).or(invalidated).unwrap_or(0),
            qp_num: completion.qpn.get(),
            src_qp: source.map_or(0, |source| source.qpn.get()),
            wc_flags: flag(source.is_some(), IBV_WC_GRH)
                | flag(immediate.is_some(), IBV_WC_WITH_IMM)
                | flag(invalidated.is_some(), IBV_WC_WITH_INV),
            sl: if source.is_some_and(|source| source.is_ipv4) { SL_OVER_IPV4 } else { 0 },
            ..Self::default()
        }
    }
}

/// One completion vector for each processor, as drivers ask for. All of them are alike.
pub fn vectors() -> u32 {
    // SAFETY: it has no precondition.
    static COUNT: LazyLock<c_long> = LazyLock::new(|| unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) });
    (*COUNT).max(1) as u32
}

/// Makes a queue whose header is `c`, with its context, channel and depth filled in.
///
/// # Safety
/// The context is one of ours, and so is the channel unless it is null.
pub unsafe fn create(mut c: ibv_cq_ex, vector: u32, parent: Option<&Pd>) -> Result<*mut ibv_cq> {
    const VERB: &str = "ibv_create_cq";
    enter(VERB)?;
    // SAFETY: the caller's promise.
    let (context, channel) =
        unsafe { (Context::of(c.base.context), c.base.channel.cast::<Channel>().as_ref()) };
    if vector >= vectors() {
        let reason = format!("comp_vector is {vector}, and must be below num_comp_vectors, {}", vectors());
        return Err(invalid(VERB, reason));
    }
    if channel.is_some() {
        // SAFETY: the caller's promise.
        let its = unsafe { (*c.base.channel).context };
        // The kernel knows a channel by its descriptor.
        require_context(VERB, "completion channel", its, c.base.context).map_err(|_| Errno(libc::EBADF))?;
    }
    if let Some(parent) = parent {
        parent.judge_context(VERB, "parent_domain", c.base.context)?;
        if !parent.is_parent() {
            return Err(invalid(VERB, "parent_domain must come from ibv_alloc_parent_domain"));
        }
    }
    // Cards round the size up, and programs lean on that: perftest asks for one entry, and may leave one unpolled.
    const LEAST_ENTRIES: c_int = 15;
    let asked = c.base.cqe;
    if asked > 0 {
        c.base.cqe = asked.max(LEAST_ENTRIES.min(context.device.limits().cq_depth as c_int));
    }
    let (device, depth, entry) = (context.device.clone(), c.base.cqe as u32, context.directory.entry());
    let inner = match channel {
        Some(channel) => device.completion_queue_on(depth, &channel.inner),
        None => device.completion_queue(depth),
    };
    let inner = inner.and_then(|inner| inner.set_tag(entry.handle.into()).map(|()| inner)).during(VERB)?;
    inner.note_asked_depth(asked as u32);
    c.base.handle = entry.handle;
    let current = parent.map_or(Ok(None), |parent| parent.allocate(VERB, Resource::Cq))?;
    let uses = channel.map(|channel| &channel.users).into_iter().chain(parent.map(|parent| &parent.users));
    let cq = Cq {
        identity: Identity { context: c.base.context, handle: entry.handle },
        c: c.into(),
        inner,
        device,
        users: Users::default(),
        entry,
        current: current.unwrap_or_else(Allocation::on_heap),
        clock_step: Cell::new(0),
        _uses: uses.cloned().collect(),
    }
    .into_c();
    // SAFETY: it was made just now.
    unsafe { Cq::of(cq) }.entry.publish(cq);
    channel.inspect(|channel| _ = channel.refcnt().fetch_add(1, Relaxed));
    Ok(cq)
}

pub unsafe extern "C" fn ibv_create_cq(
    context: *mut ibv_context,
    cqe: c_int,
    cq_context: *mut c_void,
    channel: *mut ibv_comp_channel,
    vector: c_int,
) -> *mut ibv_cq {
    let base = ibv_cq { context, channel, cq_context, cqe, ..Default::default() };
    // SAFETY: the verbs contract.
    or_null(|| unsafe { create(ibv_cq_ex { base, ..Default::default() }, vector as u32, None) })
}

pub unsafe extern "C" fn ibv_destroy_cq(cq: *mut ibv_cq) -> c_int {
    or_errno(|| {
        enter("ibv_destroy_cq")?;
        // SAFETY: the verbs contract, and neither a QP nor an event uses it.
        unsafe {
            Cq::named("ibv_destroy_cq", cq)?.users.require_none()?;
            Cq::of(cq).entry.withdraw("ibv_destroy_cq");
            let channel = (*cq).channel.cast::<Channel>().as_ref();
            channel.inspect(|channel| _ = channel.refcnt().fetch_sub(1, Relaxed));
            Cq::free(cq);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn modify_cq(cq: *mut ibv_cq, attr: &ibv_modify_cq_attr) -> c_int {
    const VERB: &str = "ibv_modify_cq";
    or_errno(|| {
        // SAFETY: the verbs contract.
        let cq = unsafe { Cq::named(VERB, cq) }?;
        match attr.attr_mask {
            IBV_CQ_ATTR_MODERATE => {
                cq.inner.moderate(attr.cq_count, Duration::from_micros(attr.cq_period.into())).during(VERB)
            }
            _ => Err(invalid(VERB, "attr_mask must be IBV_CQ_ATTR_MODERATE")),
        }
    })
}

unsafe extern "C" fn ibv_resize_cq(cq: *mut ibv_cq, cqe: c_int) -> c_int {
    or_errno(|| {
        enter("ibv_resize_cq")?;
        // SAFETY: the verbs contract.
        let cq = unsafe { Cq::named("ibv_resize_cq", cq) }?;
        cq.inner.resize(cqe as u32).during("ibv_resize_cq")?;
        // SAFETY: only this call writes the field.
        unsafe { (*cq.c.get()).base.cqe = cqe };
        Ok(())
    })
}

/// Gives the number of completions, or an error number negated.
pub unsafe extern "C" fn poll_cq(cq: &Cq, room: c_int, out: *mut ibv_wc) -> c_int {
    let mut count = 0;
    let errno = or_errno(|| {
        enter("ibv_poll_cq")?;
        let polled = cq.inner.poll(room.max(0) as usize, |completion| {
            // SAFETY: `out` has `room` entries, and no more completions than that come.
            unsafe { out.add(count).write((&completion).into()) };
            count += 1;
        });
        polled.map(drop).during("ibv_poll_cq")
    });
    if errno == 0 { count as c_int } else { -errno }
}

pub unsafe extern "C" fn req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    let notify = if solicited_only == 0 { Notify::Any } else { Notify::Solicited };
    const VERB: &str = "ibv_req_notify_cq";
    or_errno(|| {
        enter(VERB)?;
        // SAFETY: the verbs contract.
        unsafe { Cq::named(VERB, cq) }?.inner.arm(notify).during(VERB)
    })
}
