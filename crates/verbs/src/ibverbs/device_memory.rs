//! Device memory: a buffer that the library owns, which peers reach by offset and the program by copying.

use std::alloc::{self, Layout};
use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use veroce_device::Error;

use super::Context;
use super::domain::Pd;
use super::memory::register;
use super::object::{Users, new_handle, object};
use crate::abi::*;
use crate::errno::{Errno, Result, or_errno, or_null};
use crate::explain::{During, invalid};

/// The most in all the buffers of one context.
pub const MAX_BYTES: usize = 1 << 20;
/// Copies are in whole words, as on the cards that programs are written for.
const WORD: usize = 4;
/// Enough for atomics.
const MIN_LOG_ALIGNMENT: u32 = 3;

#[repr(C)]
pub struct Dm {
    c: ibv_dm,
    start: *mut u8,
    layout: Layout,
    users: Users,
    _share: Share,
}
object!(Dm starts with ibv_dm);

/// Bytes that count toward a context's total until this is dropped.
struct Share {
    total: Arc<AtomicUsize>,
    len: usize,
}

impl Share {
    fn take(total: &Arc<AtomicUsize>, len: usize) -> Result<Self> {
        let add = |used: usize| used.checked_add(len).filter(|sum| *sum <= MAX_BYTES);
        let full = |_| Error::Exhausted { what: "bytes of device memory", most: MAX_BYTES as u32 };
        total.fetch_update(Relaxed, Relaxed, add).map_err(full).during("ibv_alloc_dm")?;
        Ok(Self { total: Arc::clone(total), len })
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.total.fetch_sub(self.len, Relaxed);
    }
}

impl Dm {
    fn part(&self, verb: &str, offset: usize, len: usize) -> Result<*mut u8> {
        let size = self.layout.size();
        match offset.checked_add(len) {
            Some(end) if end <= size => Ok(self.start.wrapping_add(offset)),
            _ => Err(invalid(verb, format_args!("{len} bytes at offset {offset} are not within its {size}"))),
        }
    }

    fn words(&self, verb: &str, offset: usize, len: usize) -> Result<*mut u8> {
        if !(offset | len).is_multiple_of(WORD) {
            return Err(invalid(verb, format_args!("the offset and the length must be multiples of {WORD}")));
        }
        self.part(verb, offset, len)
    }
}

impl Drop for Dm {
    fn drop(&mut self) {
        // SAFETY: `alloc_dm` allocated it so.
        unsafe { alloc::dealloc(self.start, self.layout) }
    }
}

pub unsafe extern "C" fn alloc_dm(context: *mut ibv_context, attr: &ibv_alloc_dm_attr) -> *mut ibv_dm {
    or_null(|| {
        if attr.length > MAX_BYTES {
            let reason = format!("{} bytes were asked for, and the most is {MAX_BYTES}", attr.length);
            return Err(crate::explain::invalid("ibv_alloc_dm", reason));
        }
        if attr.comp_mask != 0 || attr.length == 0 || attr.log_align_req > MAX_BYTES.ilog2() {
            return Err(Errno::INVALID);
        }
        let alignment = 1 << attr.log_align_req.max(MIN_LOG_ALIGNMENT);
        let layout = Layout::from_size_align(attr.length, alignment).map_err(|_| Errno::INVALID)?;
        // SAFETY: the verbs contract.
        let _share = Share::take(&unsafe { Context::of(context) }.device_memory, attr.length)?;
        // SAFETY: its size is not zero.
        let start = Some(unsafe { alloc::alloc_zeroed(layout) }).filter(|start| !start.is_null());
        let c = ibv_dm {
            context,
            memcpy_to_dm: memcpy_to_dm as Function,
            memcpy_from_dm: memcpy_from_dm as Function,
            comp_mask: 0,
            handle: new_handle(),
        };
        Ok(Dm { c, start: start.ok_or(Errno::NO_MEMORY)?, layout, users: Users::default(), _share }.into_c())
    })
}

pub unsafe extern "C" fn free_dm(dm: *mut ibv_dm) -> c_int {
    // SAFETY: the verbs contract, and no region lies in it.
    or_errno(|| unsafe { Dm::of(dm).users.require_none().map(|()| Dm::free(dm)) })
}

unsafe extern "C" fn memcpy_to_dm(dm: &Dm, offset: usize, from: *const u8, len: usize) -> c_int {
    // SAFETY: the verbs contract, and `words` checks our side.
    or_errno(|| dm.words("ibv_memcpy_to_dm", offset, len).map(|to| unsafe { to.copy_from(from, len) }))
}

unsafe extern "C" fn memcpy_from_dm(to: *mut u8, dm: &Dm, offset: usize, len: usize) -> c_int {
    // SAFETY: the verbs contract, and `words` checks our side.
    or_errno(|| dm.words("ibv_memcpy_from_dm", offset, len).map(|from| unsafe { to.copy_from(from, len) }))
}

pub unsafe extern "C" fn reg_dm_mr(
    pd: *mut ibv_pd,
    dm: &Dm,
    offset: usize,
    len: usize,
    flags: u32,
) -> *mut ibv_mr {
    const VERB: &str = "ibv_reg_dm_mr";
    or_null(|| {
        if flags & IBV_ACCESS_ZERO_BASED == 0 {
            return Err(invalid(VERB, "device memory needs IBV_ACCESS_ZERO_BASED"));
        }
        // SAFETY: the verbs contract.
        unsafe { Pd::named(VERB, pd) }?.judge_context(VERB, "dm", dm.c.context)?;
        let start = dm.part(VERB, offset, len)?;
        // SAFETY: the verbs contract, and the buffer is not freed while it has a user.
        unsafe { register(pd, start.cast(), len, 0, flags, Some(dm.users.clone())) }
    })
}
