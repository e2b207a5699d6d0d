//! Completion channels and asynchronous events.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr::with_exposed_provenance_mut;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use veroce_device::{CompletionChannel, Device, EventKind};

use super::cq::Cq;
use super::object::{Directory, Entry, Users, object};
use super::port::PORT;
use super::srq::Srq;
use super::{Context, Qp};
use crate::abi::*;
use crate::calls::{enter, wait_in};
use crate::errno::{or_errno, or_minus_one, or_null};
use crate::explain::During;
use crate::export::export;

export!("IBVERBS_1.0": ibv_create_comp_channel, ibv_destroy_comp_channel);
export!("IBVERBS_1.1": ibv_get_cq_event, ibv_ack_cq_events, ibv_get_async_event, ibv_ack_async_event);

#[repr(C)]
pub struct Channel {
    c: UnsafeCell<ibv_comp_channel>,
    pub inner: CompletionChannel,
    pub users: Users,
    device: Device,
    directory: Directory,
}
object!(Channel starts with ibv_comp_channel);

impl Channel {
    /// The header's count of the queues that use it.
    pub fn refcnt(&self) -> &AtomicI32 {
        // SAFETY: the field is aligned, and we write it in no other way.
        unsafe { AtomicI32::from_ptr(&raw mut (*self.c.get()).refcnt) }
    }
}

pub unsafe extern "C" fn ibv_create_comp_channel(context: *mut ibv_context) -> *mut ibv_comp_channel {
    or_null(|| {
        enter("ibv_create_comp_channel")?;
        let inner = CompletionChannel::new().during("ibv_create_comp_channel")?;
        let c = ibv_comp_channel { context, fd: inner.as_fd().as_raw_fd(), refcnt: 0 };
        // SAFETY: the verbs contract.
        let Context { device, directory, .. } = unsafe { Context::of(context) };
        Ok(Channel {
            c: c.into(),
            inner,
            users: Users::default(),
            device: device.clone(),
            directory: directory.clone(),
        }
        .into_c())
    })
}

pub unsafe extern "C" fn ibv_destroy_comp_channel(channel: *mut ibv_comp_channel) -> c_int {
    // SAFETY: the verbs contract, and no queue uses it.
    or_errno(|| unsafe {
        enter("ibv_destroy_comp_channel")?;
        Channel::of(channel).users.require_none().map(|()| Channel::free(channel))
    })
}

unsafe extern "C-unwind" fn ibv_get_cq_event(
    channel: &Channel,
    cq: *mut *mut ibv_cq,
    cq_context: *mut *mut c_void,
) -> c_int {
    let found = wait_in("ibv_get_cq_event", channel.inner.as_fd().as_raw_fd(), || {
        std::iter::from_fn(|| channel.device.take_announcement(&channel.inner))
            .find_map(|tag| channel.directory.claim(tag))
    });
    or_minus_one(|| {
        let found: *mut ibv_cq = with_exposed_provenance_mut(found?);
        // SAFETY: the verbs contract, and a claimed queue lives.
        unsafe {
            cq.write(found);
            cq_context.write((*found).cq_context);
        }
        Ok(())
    })
}

/// Programs read the header's total to learn how many events they have yet to acknowledge.
///
/// # Safety
/// `total` is a field in the header of the entry's object.
unsafe fn acknowledge(entry: &Entry, total: *mut u32, events: u32) {
    // SAFETY: the caller's promise, and we write the field in no other way. The object lives until the next line.
    unsafe { AtomicU32::from_ptr(total) }.fetch_add(events, Relaxed);
    entry.unacknowledged.acknowledge(events);
}

unsafe extern "C" fn ibv_ack_cq_events(cq: *mut ibv_cq, events: u32) {
    // SAFETY: the verbs contract.
    unsafe { acknowledge(&Cq::of(cq).entry, &raw mut (*cq).comp_events_completed, events) }
}

unsafe extern "C-unwind" fn ibv_get_async_event(
    context: *mut ibv_context,
    out: *mut ibv_async_event,
) -> c_int {
    // SAFETY: the verbs contract.
    let Context { device, directory, .. } = unsafe { Context::of(context) };
    let found = wait_in("ibv_get_async_event", device.as_fd().as_raw_fd(), || {
        std::iter::from_fn(|| device.next_event(Duration::ZERO)).find_map(|event| {
            let element = match event.tag {
                0 if event.kind == EventKind::DeviceRemoved => 0,
                0 => PORT.into(),
                tag => directory.claim(tag)?,
            };
            Some(ibv_async_event { element, event_type: event.kind as u32 })
        })
    });
    // SAFETY: the verbs contract.
    or_minus_one(|| found.map(|event| unsafe { out.write(event) }))
}

unsafe extern "C" fn ibv_ack_async_event(event: &ibv_async_event) {
    let object = with_exposed_provenance_mut::<()>(event.element);
    let (cq, qp, srq): (*mut ibv_cq, *mut ibv_qp, *mut ibv_srq) =
        (object.cast(), object.cast(), object.cast());
    // SAFETY: the event's type says what kind of object it claimed.
    unsafe {
        let (entry, total) = match event.event_type {
            IBV_EVENT_CQ_ERR => (&Cq::of(cq).entry, &raw mut (*cq).async_events_completed),
            IBV_EVENT_QP_FATAL..=IBV_EVENT_SQ_DRAINED | IBV_EVENT_QP_LAST_WQE_REACHED => {
                (&Qp::of(qp).entry, &raw mut (*qp).events_completed)
            }
            IBV_EVENT_SRQ_LIMIT_REACHED => (&Srq::of(srq).entry, &raw mut (*srq).events_completed),
            _ => return,
        };
        acknowledge(entry, total, 1);
    }
}
