//! Memory regions and memory windows.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};

use veroce_device::{Error, ForeignRegion, MemoryWindow, WindowType};
use veroce_proto::{Access, Sge};

use super::domain::Pd;
use super::locked::{Locked, page_size};
use super::object::{Identity, Users, new_handle, object};
use crate::abi::*;
use crate::calls::enter;
use crate::check::{judges_portability, linux_refuses};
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
    identity: Identity,
    /// The device memory that it lies in, if any.
    backing: Option<Users>,
    is_null: bool,
    locked: Locked,
}
object!(Mr starts with ibv_mr, identity);

#[repr(C)]
pub struct Mw {
    pub c: UnsafeCell<ibv_mw>,
    pub inner: MemoryWindow,
    identity: Identity,
    _domain: Users,
}
object!(Mw starts with ibv_mw, identity);

fn access_of(verb: &str, flags: u32) -> Result<Access> {
    // These are hints. Relaxed ordering is among them: we keep the order anyway.
    let flags = flags & !(IBV_ACCESS_OPTIONAL_RANGE | IBV_ACCESS_HUGETLB);
    Access::from_bits(flags).ok_or_else(|| invalid(verb, format_args!("unknown access flags in {flags:#x}")))
}

/// The rules of Linux's `ib_uverbs_reg_mr` and `ib_umem_get`, for host memory.
///
/// # Safety
/// As for [`register`].
unsafe fn judge_portability(
    pd: &Pd,
    addr: *mut c_void,
    length: usize,
    iova: u64,
    access: Access,
) -> Result<()> {
    let refuse =
        |errno, what, help| linux_refuses(pd.inner.device().settings(), "ibv_reg_mr", errno, what, help);
    let offset = addr.addr() as u64 % page_size();
    if iova % page_size() != offset {
        let what = "an iova at another offset in its page than the address";
        refuse(Errno::INVALID, what, "give both the same offset, or align both to a page")?;
    }
    if access.contains(Access::ON_DEMAND) {
        return Ok(());
    }
    if length == 0 && offset == 0 {
        refuse(Errno::INVALID, "a region of no pages", "register nothing, and post with num_sge 0")?;
    }
    if access.contains(Access::BIND_WINDOW) && !access.contains(Access::LOCAL_WRITE) {
        // SAFETY: the caller's promise. Nothing learns this region's key, which gives peers no right.
        let as_writable = unsafe { pd.inner.register(addr.cast(), length, iova, Access::LOCAL_WRITE) };
        if matches!(as_writable, Err(Error::Unmapped { .. })) {
            let what = "IBV_ACCESS_MW_BIND on read-only memory";
            refuse(Errno(libc::EFAULT), what, "leave the flag out, or map the memory writable")?;
        }
    }
    Ok(())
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
    enter(VERB)?;
    let access = access_of(VERB, flags)?;
    // SAFETY: the caller's promise.
    let (domain, inner) = unsafe {
        let domain = Pd::named(VERB, pd)?;
        (domain, domain.inner.register(addr.cast(), length, iova, access).during(VERB)?)
    };
    if backing.is_none() && judges_portability(domain.inner.device().settings()) {
        // SAFETY: the caller's promise.
        unsafe { judge_portability(domain, addr, length, iova, access) }?;
    }
    let pinned = if backing.is_some() || access.contains(Access::ON_DEMAND) { 0 } else { length };
    let locked = Locked::take(VERB, domain.inner.device().settings(), addr.addr(), pinned)?;
    let (context, handle, key) = (domain.c.context, new_handle(), inner.key());
    // The address of device memory is ours to know.
    let addr = if backing.is_some() { std::ptr::null_mut() } else { addr };
    let c = ibv_mr { context, pd, addr, length, handle, lkey: key, rkey: key }.into();
    let (domain, identity) = (domain.users.clone(), Identity { context, handle });
    Ok(Mr { c, inner, iova, access, domain, identity, backing, is_null: false, locked }.into_c())
}

pub unsafe extern "C" fn alloc_null_mr(pd: *mut ibv_pd) -> *mut ibv_mr {
    const VERB: &str = "ibv_alloc_null_mr";
    or_null(|| {
        // SAFETY: the verbs contract.
        let domain = unsafe { Pd::named(VERB, pd) }?;
        let (inner, context, handle) =
            (domain.inner.null_region().during(VERB)?, domain.c.context, new_handle());
        let c = ibv_mr { context, pd, length: usize::MAX, handle, lkey: inner.key(), ..Default::default() }
            .into();
        let (access, domain, identity) =
            (Access::LOCAL_WRITE, domain.users.clone(), Identity { context, handle });
        Ok(Mr {
            c,
            inner,
            iova: 0,
            access,
            domain,
            identity,
            backing: None,
            is_null: true,
            locked: Locked::default(),
        }
        .into_c())
    })
}

/// The pages are brought in before it returns, whatever the flags. Only `IBV_ADVISE_MR_FLAG_FLUSH` reports those that cannot be.
pub unsafe extern "C" fn advise_mr(
    pd: *mut ibv_pd,
    advice: u32,
    flags: u32,
    first: *const ibv_sge,
    count: u32,
) -> c_int {
    const VERB: &str = "ibv_advise_mr";
    or_errno(|| {
        let (access, populate) = match advice {
            IBV_ADVISE_MR_ADVICE_PREFETCH => (Access::empty(), true),
            IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE => (Access::LOCAL_WRITE, true),
            // The device uses the program's own page tables, so it has every page that is present.
            IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT => (Access::empty(), false),
            _ => return Err(Errno::UNSUPPORTED),
        };
        if flags & !IBV_ADVISE_MR_FLAG_FLUSH != 0 || first.is_null() || count == 0 {
            return Err(invalid(
                VERB,
                "it takes one or more entries, and no flag but IBV_ADVISE_MR_FLAG_FLUSH",
            ));
        }
        // SAFETY: the verbs contract.
        let (domain, entries) = unsafe { (Pd::named(VERB, pd)?, array(first, count as usize)) };
        entries.iter().try_for_each(|&ibv_sge { addr: address, length: len, lkey }| {
            match domain.inner.prefetch(Sge { address, len, lkey }, access, populate) {
                Err(Error::Unmapped { .. }) if flags == 0 => Ok(()),
                outcome => outcome.during(VERB),
            }
        })
    })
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
        enter(VERB)?;
        let (mut c, mut iova, mut access) = (*mr.c.get_mut(), mr.iova, mr.access);
        mr.identity.check(VERB, "ibv_mr", c.context, c.handle)?;
        if changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0 {
            (c.addr, c.length, iova) = (addr, length, addr.addr() as u64);
        }
        if changes & IBV_REREG_MR_CHANGE_PD != 0 {
            c.pd = pd;
        }
        if changes & IBV_REREG_MR_CHANGE_ACCESS != 0 {
            access = access_of(VERB, flags)?;
        }
        if changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0 && (addr.is_null() || length == 0) {
            return Err(invalid(VERB, "IBV_REREG_MR_CHANGE_TRANSLATION needs an address and a length"));
        }
        if changes & IBV_REREG_MR_CHANGE_ACCESS == 0 && flags != 0 {
            return Err(invalid(VERB, "access must be 0 without IBV_REREG_MR_CHANGE_ACCESS"));
        }
        if changes == 0 || changes & !ALL != 0 || c.pd.is_null() || mr.backing.is_some() || mr.is_null {
            return Err(invalid(
                VERB,
                "it takes the IBV_REREG_MR_CHANGE flags, a PD and a region of host memory",
            ));
        }
        // SAFETY: the verbs contract.
        unsafe {
            Pd::named(VERB, c.pd)?.judge_context(VERB, "pd", c.context)?;
            let domain = &Pd::of(c.pd).inner;
            // As in Linux, the new pages are counted before the old ones are let go.
            let pinned = if access.contains(Access::ON_DEMAND) { 0 } else { c.length };
            let relock = || Locked::take(VERB, domain.device().settings(), c.addr.addr(), pinned);
            let locked = (changes & IBV_REREG_MR_CHANGE_TRANSLATION != 0).then(relock).transpose()?;
            mr.inner.reregister(domain, c.addr.cast(), c.length, iova, access).during(VERB)?;
            locked.into_iter().for_each(|locked| mr.locked = locked);
            mr.domain = Pd::of(c.pd).users.clone();
        }
        (*mr.c.get_mut(), mr.iova, mr.access) = (c, iova, access);
        Ok(())
    });
    if errno == 0 { 0 } else { IBV_REREG_MR_ERR_INPUT }
}

unsafe extern "C" fn ibv_dereg_mr(mr: *mut ibv_mr) -> c_int {
    or_errno(|| {
        enter("ibv_dereg_mr")?;
        // SAFETY: the verbs contract.
        unsafe {
            if Mr::named("ibv_dereg_mr", mr)?.inner.has_windows() {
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
        enter(VERB)?;
        let window_type = match kind {
            IBV_MW_TYPE_1 => WindowType::One,
            IBV_MW_TYPE_2 => WindowType::Two,
            _ => return Err(invalid(VERB, "the type must be IBV_MW_TYPE_1 or IBV_MW_TYPE_2")),
        };
        // SAFETY: the verbs contract.
        let domain = unsafe { Pd::named(VERB, pd) }?;
        let inner = domain.inner.window(window_type).during(VERB)?;
        let c = ibv_mw { context: domain.c.context, pd, rkey: inner.key(), handle: new_handle(), kind };
        let identity = Identity { context: c.context, handle: c.handle };
        Ok(Mw { c: c.into(), inner, identity, _domain: domain.users.clone() }.into_c())
    })
}

pub unsafe extern "C" fn dealloc_mw(mw: *mut ibv_mw) -> c_int {
    // SAFETY: the verbs contract.
    or_errno(|| unsafe {
        enter("ibv_dealloc_mw")?;
        Mw::named("ibv_dealloc_mw", mw).map(drop).map(|()| Mw::free(mw))
    })
}
