//! XRC domains. A file names one within this process: sharing it with another would need the kernel to own its QPs.

use std::ffi::c_int;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};

use veroce_device::{Device, XrcDomain};

use super::Context;
use super::object::{Users, lock, object, require_context};
use crate::abi::*;
use crate::errno::{Errno, Result, or_errno, or_null};
use crate::explain::{During, invalid};

const VERB: &str = "ibv_open_xrcd";

/// A domain, and the file that names it. That is kept open, so that no other gets its inode.
struct Named {
    domain: XrcDomain,
    _file: Option<File>,
}

/// A file's device and inode.
type Inode = (u64, u64);

static BY_INODE: Mutex<Vec<(Inode, Weak<Named>)>> = Mutex::new(Vec::new());

#[repr(C)]
pub struct Xrcd {
    c: ibv_xrcd,
    named: Arc<Named>,
    pub users: Users,
}
object!(Xrcd starts with ibv_xrcd);

impl Xrcd {
    /// The domain in a structure of attributes, which must have one of this context.
    ///
    /// # Safety
    /// `xrcd` is ours or null.
    pub unsafe fn given<'a>(verb: &str, xrcd: *mut ibv_xrcd, context: *mut ibv_context) -> Result<&'a Self> {
        // SAFETY: the caller's promise.
        let xrcd = unsafe { xrcd.cast::<Self>().as_ref() };
        let xrcd = xrcd.ok_or_else(|| invalid(verb, "it needs an xrcd, and its bit in comp_mask"))?;
        require_context(verb, "xrcd", xrcd.c.context, context).map(|()| xrcd)
    }

    pub fn domain(&self) -> &XrcDomain {
        &self.named.domain
    }
}

fn open(device: &Device, fd: c_int, flags: c_int) -> Result<Arc<Named>> {
    let create = |_file| Ok(Arc::new(Named { domain: device.xrc_domain().during(VERB)?, _file }));
    let file = match fd {
        -1 => return create(None),
        ..0 => return Err(Errno(libc::EBADF)),
        // SAFETY: it is only duplicated, which fails if it is not open.
        _ => File::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?),
    };
    let inode = file.metadata().map(|it| (it.dev(), it.ino()))?;
    let mut all = lock(&BY_INODE);
    all.retain(|(_, named)| named.strong_count() > 0);
    let mut of_this_file =
        all.iter().filter(|(other, _)| *other == inode).filter_map(|(_, named)| named.upgrade());
    match of_this_file.find(|named| named.domain.is_on(device)) {
        Some(_) if flags & libc::O_EXCL != 0 => {
            Err(invalid(VERB, "oflags has O_EXCL, and the file has a domain already"))
        }
        Some(named) => Ok(named),
        None if flags & libc::O_CREAT == 0 => {
            let help = "add O_CREAT to oflags; veroce shares XRC domains only within a process";
            invalid(VERB, format_args!("this process has no domain for that file\nhelp: {help}"));
            // As Linux has it.
            Err(Errno(libc::EAGAIN))
        }
        None => create(Some(file)).inspect(|named| all.push((inode, Arc::downgrade(named)))),
    }
}

pub unsafe extern "C" fn open_xrcd(context: *mut ibv_context, attr: &ibv_xrcd_init_attr) -> *mut ibv_xrcd {
    or_null(|| {
        const NEEDED: u32 = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS;
        if attr.comp_mask & !NEEDED != 0 {
            return Err(Errno::UNSUPPORTED);
        }
        if attr.comp_mask != NEEDED {
            return Err(invalid(VERB, "comp_mask must be IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS"));
        }
        // SAFETY: the verbs contract.
        let named = open(&unsafe { Context::of(context) }.device, attr.fd, attr.oflags)?;
        Ok(Xrcd { c: ibv_xrcd { context }, named, users: Users::default() }.into_c())
    })
}

pub unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: the verbs contract, and no other object uses it.
    or_errno(|| unsafe { Xrcd::of(xrcd).users.require_none().map(|()| Xrcd::free(xrcd)) })
}
