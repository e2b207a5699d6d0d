//! Buffers that the library allocates, and registration by attributes. Both came after rdma-core 44.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::domain::Pd;
use super::memory::register;
use super::object::Users;
use crate::abi::{ibv_mr, ibv_pd};
use crate::cancellation::deferred;
use crate::errno::{Errno, Result, or_null};
use crate::explain::invalid;
use crate::export::export;

export!("IBVERBS_1.15": ibv_reg_mr_ex);
export!("IBVERBS_1.17": ibv_alloc_buf, ibv_free_buf, ibv_reg_buf_mr);

const HAS_IOVA: u64 = 1 << 0;
const HAS_ADDRESS: u64 = 1 << 1;
const HAS_BUFFER: u64 = 1 << 5;

/// `struct ibv_mr_init_attr`. An older program's ends before `buffer`, so fields are read one by one.
#[repr(C)]
struct Registration {
    length: usize,
    access: u32,
    comp_mask: u64,
    iova: u64,
    address: *mut c_void,
    _fd: c_int,
    _fd_offset: u64,
    _dma_handle: *mut c_void,
    buffer: *const Buffer,
}

/// What `struct ibv_buf` is to us. Programs do not look inside.
struct Buffer {
    address: *mut c_void,
    len: usize,
    pd: *mut ibv_pd,
    _domain: Users,
}

impl Buffer {
    fn check(&self, pd: *mut ibv_pd, address: *mut c_void, len: usize) -> Result<()> {
        let end = address.addr().checked_sub(self.address.addr()).and_then(|offset| offset.checked_add(len));
        if pd == self.pd && end.is_some_and(|end| end <= self.len) {
            return Ok(());
        }
        Err(invalid("ibv_reg_buf_mr", "the range must lie in the buffer, and the PD must be the buffer's"))
    }
}

unsafe extern "C" fn ibv_alloc_buf(pd: *mut ibv_pd, len: usize, handle: *mut *mut Buffer) -> *mut c_void {
    or_null(|| {
        let (rights, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping touches no memory that exists.
        let address = unsafe { libc::mmap(ptr::null_mut(), len, rights, kind, -1, 0) };
        if address == libc::MAP_FAILED {
            return Err(Errno::last());
        }
        // SAFETY: the verbs contract.
        unsafe {
            let buffer = Buffer { address, len, pd, _domain: Pd::of(pd).users.clone() };
            handle.write(Box::into_raw(Box::new(buffer)));
        }
        Ok(address)
    })
}

unsafe extern "C" fn ibv_free_buf(buffer: Option<Box<Buffer>>) {
    if let Some(buffer) = buffer {
        // SAFETY: this is the mapping that `ibv_alloc_buf` made, and the program has done with it.
        deferred(|| unsafe { libc::munmap(buffer.address, buffer.len) });
    }
}

unsafe extern "C" fn ibv_reg_buf_mr(
    pd: *mut ibv_pd,
    buffer: &Buffer,
    address: *mut c_void,
    len: usize,
    access: u32,
) -> *mut ibv_mr {
    or_null(|| {
        buffer.check(pd, address, len)?;
        // SAFETY: the verbs contract.
        unsafe { register(pd, address, len, address.addr() as u64, access, None) }
    })
}

unsafe extern "C" fn ibv_reg_mr_ex(pd: *mut ibv_pd, wanted: *const Registration) -> *mut ibv_mr {
    // SAFETY: the verbs contract, under which the mask says which fields are there.
    or_null(|| unsafe {
        let mask = (*wanted).comp_mask;
        if mask & !(HAS_IOVA | HAS_ADDRESS | HAS_BUFFER) != 0 {
            return Err(Errno::UNSUPPORTED);
        }
        if mask & HAS_ADDRESS == 0 {
            return Err(invalid("ibv_reg_mr_ex", "comp_mask lacks IBV_REG_MR_MASK_ADDR"));
        }
        let (address, len) = ((*wanted).address, (*wanted).length);
        if mask & HAS_BUFFER != 0 {
            (*wanted).buffer.as_ref().ok_or(Errno::INVALID)?.check(pd, address, len)?;
        }
        let iova = if mask & HAS_IOVA == 0 { address.addr() as u64 } else { (*wanted).iova };
        register(pd, address, len, iova, (*wanted).access, None)
    })
}
