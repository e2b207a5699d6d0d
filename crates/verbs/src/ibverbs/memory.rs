//! Memory regions and memory windows.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};

use veroce_device::{Error, ForeignRegion, MemoryWindow, WindowType};
use veroce_proto::Access;

use super::domain::Pd;
use super::object::{Users, new_handle, object};
use crate::abi::*;
use crate::errno::{Errno, Result, or_errno, or_null};
use crate::explain::{During, invalid};
use crate::export::export;

export!("IBVERBS_1.1": ibv_reg_mr, ibv_rereg_mr, ibv_dereg_mr);
export!("IBVERBS_1.7": ibv_reg_mr_iova);
export!("IBVERBS_1.8": ibv_reg_mr_iova2 = ibv_reg_mr_iova);

#[repr(C)]
pub struct Mr {
    c: UnsafeCell<ibv_mr>,
    inner: ForeignRegion,
    iova: u64,
    access: Access,
    domain: Users,
    /// The device memory that it lies in, if any.
    backing: Option<Users>,
}
object!(Mr starts with ibv_mr);

#[repr(C)]
pub struct Mw {
    pub c: UnsafeCell<ibv_mw>,
    pub inner: MemoryWindow,
    _domain: Users,
}
object!(Mw starts with ibv_mw);

fn access_of(verb: &str, flags: u32) -> Result<Access> {
    if flags & IBV_ACCESS_ON_DEMAND != 0 {
        return Err(Errno::UNSUPPORTED);
    }
    // These are hints. Relaxed ordering is among them: we keep the order anyway.
    let flags = flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB);
    Access::from_bits(flags).ok_or_else(|| invalid(verb, format_args!("unknown access flags in {flags:#x}")))
}

/// # Safety
/// `pd` is a domain of ours, and the memory stays mapped while it is registered.
pub unsafe fn register(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
    backing: Option<Users>,
) -> Result<*mut ibv_mr> {
    const VERB: &str = "ibv_reg_mr";
    let access = access_of(VERB, flags)?;
    // SAFETY: the caller's promise.
    let (domain, inner) =
        unsafe { (Pd::of(pd), Pd::of(pd).inner.register(addr.cast(), length, iova, access)) };
    let inner = inner.during(VERB)?;
    let (context, key) = (domain.c.context, inner.key());
    // The address of device memory is ours to know.
    let addr = if backing.is_some() { std::ptr::null_mut() } else { addr };
    let c = ibv_mr { context, pd, addr, length, handle: new_handle(), lkey: key, rkey: key };
    Ok(Mr { c: c.into(), inner, iova, access, domain: domain.users.clone(), backing }.into_c())
}

unsafe extern "C" fn ibv_reg_mr_iova(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    flags: u32,
) -> *mut ibv_mr {
    // SAFETY: the verbs contract.
    or_null(|| unsafe { register(pd, addr, length, iova, flags, None) })
}

unsafe extern "C" fn ibv_reg_mr(
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    flags: u32,
) -> *mut ibv_mr {
    // SAFETY: the verbs contract.
    unsafe { ibv_reg_mr_iova(pd, addr, length, addr.addr() as u64, flags) }
}

/// A failure leaves the region as it was, which is what `IBV_REREG_MR_ERR_INPUT` promises.
unsafe extern "C" fn ibv_rereg_mr(
    mr: &mut Mr,
    changes: u32,
    pd: *mut ibv_pd,
    addr: *mut c_void,
    length: usize,
    flags: u32,
) -> c_int {
    const VERB: &str = "ibv_rereg_mr";
    const ALL: u32 = IBV_REREG_MR_CHANGE_TRANSLATION | IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS;
    let errno = or_errno(|| {
        let (mut c, mut iova, mut access) = (*mr.c.get_mut(), mr.iova, mr.access);
        if changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            (c.addr, c.length, iova) = (addr, length, addr.addr() as u64);
        }
        if changes & IBV_REREG_MR_CHANGE_PD != 0 {
            c.pd = pd;
        }
        if changes & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            access = access_of(VERB, flags)?;
        }
        if changes & !ALL != 0 || c.pd.is_null() || mr.backing.is_some() {
            return Err(invalid(
                VERB,
                "it takes the IBV_REREG_MR_CHANGE flags, a PD and a region of host memory",
            ));
        }
        // SAFETY: the verbs contract.
        unsafe {
            mr.inner.reregister(&Pd::of(c.pd).inner, c.addr.cast(), c.length, iova, access).during(VERB)?;
            mr.domain = Pd::of(c.pd).users.clone();
        }
        (*mr.c.get_mut(), mr.iova, mr.access) = (c, iova, access);
        Ok(())
    });
    if errno == 0 { 0 } else { IBV_REREG_MR_ERR_INPUT }
}

unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    or_errno(|| {
        // SAFETY: the verbs contract.
        unsafe {
            if Mr::of(mr).inner.has_windows() {
                return Err(Error::WindowsBound).during("ibv_dereg_mr");
            }
            Mr::free(mr);
        }
        Ok(())
    })
}

pub unsafe extern "C" fn alloc_mw(pd: *mut ibv_pd, kind: u32) -> *mut ibv_mw {
    const VERB: &str = "ibv_alloc_mw";
    or_null(|| {
        let window_type = match kind {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(invalid(VERB, "the type must be IBV_MW_TYPE_1 or IBV_MW_TYPE_2")),
        };
        // SAFETY: the verbs contract.
        let domain = unsafe { Pd::of(pd) };
        let inner = domain.inner.window(window_type).during(VERB)?;
        let c = ibv_mw { context: domain.c.context, pd, rkey: inner.key(), handle: new_handle(), kind };
        Ok(Mw { c: c.into(), inner, _domain: domain.users.clone() }.into_c())
    })
}

pub unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    or_errno(|| {
        // SAFETY: the verbs contract.
        unsafe { Mw::free(mw) };
        Ok(())
    })
}
