//! Protection domains, and the parent and thread domains that can wrap them.

use std::ffi::c_int;

use veroce_device::ProtectionDomain;

use super::Context;
use super::allocator::{Allocation, Allocator, Resource};
use super::object::{Identity, ONE_CONTEXT, Users, new_handle, object};
use crate::abi::*;
use crate::calls::enter;
use crate::errno::{Errno, Result, or_errno, or_null};
use crate::explain::{During, invalid};
use crate::export::export;

export!("IBVERBS_1.1": ibv_alloc_pd, ibv_dealloc_pd);

#[repr(C)]
pub struct Pd {
    pub c: ibv_pd,
    pub inner: ProtectionDomain,
    pub users: Users,
    identity: Identity,
    allocator: Option<Allocator>,
    wraps: Vec<Users>,
}
object!(Pd starts with ibv_pd, identity);

impl Pd {
    /// For a call that joins the domain to `context`, or to an object of it. Linux looks each handle up in one
    /// context, where it finds nothing or the wrong object.
    pub fn judge_context(&self, verb: &'static str, what: &str, context: *mut ibv_context) -> Result<()> {
        if context == self.c.context {
            return Ok(());
        }
        let what = format_args!("a {what} of another context, or takes it for another object");
        crate::check::linux_refuses(self.inner.device().settings(), verb, Errno::INVALID, what, ONE_CONTEXT)
    }

    pub fn is_parent(&self) -> bool {
        !self.wraps.is_empty()
    }

    /// A buffer from its custom allocator, if it has one and that gives one.
    pub fn allocate<T>(&self, verb: &str, resource: Resource) -> Result<Option<Allocation<T>>> {
        let domain = (std::ptr::from_ref(&self.c).cast_mut(), &self.users);
        // SAFETY: the allocator and the users are this domain's.
        self.allocator.map_or(Ok(None), |allocator| unsafe { allocator.allocate(verb, domain, resource) })
    }
}

/// A promise that one thread uses the objects made under it. We have no use for the promise.
#[repr(C)]
pub struct Td {
    c: ibv_td,
    users: Users,
}
object!(Td starts with ibv_td);

fn make(
    context: *mut ibv_context,
    inner: ProtectionDomain,
    allocator: Option<Allocator>,
    wraps: Vec<Users>,
) -> *mut ibv_pd {
    let (handle, users) = (new_handle(), Users::default());
    Pd {
        c: ibv_pd { context, handle },
        inner,
        users,
        identity: Identity { context, handle },
        allocator,
        wraps,
    }
    .into_c()
}

pub unsafe extern "C" fn ibv_alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    // SAFETY: the verbs contract.
    let device = &unsafe { Context::of(context) }.device;
    or_null(|| {
        enter("ibv_alloc_pd")?;
        Ok(make(context, device.protection_domain().during("ibv_alloc_pd")?, None, Vec::new()))
    })
}

unsafe extern "C" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> c_int {
    // SAFETY: the verbs contract, and no other object uses it.
    or_errno(|| unsafe {
        enter("ibv_dealloc_pd")?;
        Pd::named("ibv_dealloc_pd", pd)?.users.require_none().map(|()| Pd::free(pd))
    })
}

pub unsafe extern "C" fn alloc_parent_domain(
    context: *mut ibv_context,
    attr: *const ibv_parent_domain_init_attr,
) -> *mut ibv_pd {
    const VERB: &str = "ibv_alloc_parent_domain";
    // SAFETY: the verbs contract. An older program's structure ends where its `comp_mask` says.
    or_null(|| unsafe {
        let has = |field: u32| (*attr).comp_mask & field != 0;
        if has(!(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT)) {
            return Err(Errno::UNSUPPORTED);
        }
        let (pd, td) = (Pd::named(VERB, (*attr).pd)?, (*attr).td.cast::<Td>().as_ref());
        pd.judge_context(VERB, "pd", context)?;
        td.map_or(Ok(()), |td| pd.judge_context(VERB, "td", td.c.context))?;
        let mut allocator = None;
        if has(IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS) {
            let (allocate, free) = (*attr)
                .alloc
                .zip((*attr).free)
                .ok_or_else(|| invalid(VERB, "an allocator needs both alloc and free"))?;
            let context = if has(IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT) {
                (*attr).pd_context
            } else {
                std::ptr::null_mut()
            };
            allocator = Some(Allocator { allocate, free, context });
        }
        let wraps = td.map(|td| &td.users).into_iter().chain([&pd.users]).cloned().collect();
        Ok(make(context, pd.inner.clone(), allocator, wraps))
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
