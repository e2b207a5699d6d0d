//! Protection domains, and the parent and thread domains that can wrap them.

use std::ffi::c_int;

use veroce_device::ProtectionDomain;

use super::Context;
use super::object::{Users, new_handle, object};
use crate::abi::*;
use crate::errno::{Errno, or_errno, or_null};
use crate::explain::During;
use crate::export::export;

export!("IBVERBS_1.1": ibv_alloc_pd, ibv_dealloc_pd);

#[repr(C)]
pub struct Pd {
    pub c: ibv_pd,
    pub inner: ProtectionDomain,
    pub users: Users,
    _wraps: Vec<Users>,
}
object!(Pd starts with ibv_pd);

/// A promise that one thread uses the objects made under it. We have no use for the promise.
#[repr(C)]
pub struct Td {
    c: ibv_td,
    users: Users,
}
object!(Td starts with ibv_td);

fn make(context: *mut ibv_context, inner: ProtectionDomain, wraps: Vec<Users>) -> *mut ibv_pd {
    Pd { c: ibv_pd { context, handle: new_handle() }, inner, users: Users::default(), _wraps: wraps }.into_c()
}

pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the verbs contract.
    let device = &unsafe { Context::of(context) }.device;
    or_null(|| Ok(make(context, device.protection_domain().during("ibv_alloc_pd")?, Vec::new())))
}

unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the verbs contract, and no other object uses it.
    or_errno(|| unsafe { Pd::of(pd).users.require_none().map(|()| Pd::free(pd)) })
}

pub extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: &ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    or_null(|| {
        // Custom allocators are for queues that a card reaches by DMA, and we have none.
        if attr.comp_mask & !IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT != 0 {
            return Err(Errno::UNSUPPORTED);
        }
        // SAFETY: the verbs contract.
        let (pd, td) = unsafe { (attr.pd.cast::<Pd>().as_ref(), attr.td.cast::<Td>().as_ref()) };
        let pd = pd.ok_or(Errno::INVALID)?;
        let wraps = td.map(|td| &td.users).into_iter().chain([&pd.users]).cloned().collect();
        Ok(make(context, pd.inner.clone(), wraps))
    })
}

pub extern "C" fn alloc_td(context: *mut ibv_context, comp_mask: &u32) -> *mut ibv_td {
    or_null(|| match comp_mask {
        0 => Ok(Td { c: ibv_td { context }, users: Users::default() }.into_c()),
        _ => Err(Errno::INVALID),
    })
}

pub unsafe extern "C" fn dealloc_td(td: *mut ibv_td) -> c_int {
    // SAFETY: the verbs contract, and no other object uses it.
    or_errno(|| unsafe { Td::of(td).users.require_none().map(|()| Td::free(td)) })
}
