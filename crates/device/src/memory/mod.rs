//! Raw access to registered memory.
//!
//! No reference to it is ever made, since a program may change it at any time. Every access is made under the
//! engine's lock, through an address that the key table has just vouched for or a buffer that is still owned.
//! The program may also have unmapped it, so every access is [`guarded`].
//!
//! # Safety
//! The functions that take an address cannot check it. Their caller holds the engine's lock, and the bytes are within
//! a region that is in the key table, or that the caller owns, and that allows the access.

#![allow(unsafe_code)]

mod guard;
mod pages;
pub(crate) mod persistence;

use std::hint::black_box;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize, Ordering};

use nix::sys::mman::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use veroce_proto::{Atomic, Place};

pub(crate) use self::guard::Unmapped;
pub use self::guard::exchange_fault_action;
use self::guard::guarded;
pub(crate) use self::pages::Pages;
use crate::Error;

/// Where a program's memory can be. A fault beyond it does not say its address, so the guard would not know it as ours.
const ADDRESS_SPACE: Range<u64> = 4096..1 << if cfg!(target_arch = "aarch64") { 48 } else { 47 };

/// The most that a process's buffers bring in before it is used. Beyond that a program may count on its being sparse.
const MAX_POPULATED: usize = 256 << 20;
static POPULATED: AtomicUsize = AtomicUsize::new(0);
/// No machine has smaller pages.
const MIN_PAGE: usize = 4096;

/// Zeroed, page-aligned memory that a region owns.
#[derive(Debug)]
pub(crate) struct Buffer {
    address: usize,
    len: NonZeroUsize,
    /// What it counts for in [`POPULATED`].
    populated: usize,
}

impl Buffer {
    pub fn new(len: usize) -> Result<Self, Error> {
        Self::map(len, MapFlags::MAP_PRIVATE)
    }

    /// The same with its pages brought in, as pinning would, unless too many have been.
    pub fn populated(len: usize) -> Result<Self, Error> {
        let add = |total: usize| total.checked_add(len).filter(|total| *total <= MAX_POPULATED);
        if POPULATED.fetch_update(Ordering::Relaxed, Ordering::Relaxed, add).is_err() {
            return Self::new(len);
        }
        let mut buffer = Self::map(len, MapFlags::MAP_PRIVATE | MapFlags::MAP_POPULATE)
            .inspect_err(|_| _ = POPULATED.fetch_sub(len, Ordering::Relaxed))?;
        buffer.populated = len;
        Ok(buffer)
    }

    /// The same for addresses of which few will be touched, so that they need no memory behind them.
    pub fn reserve(len: usize) -> Result<Self, Error> {
        Self::map(len, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE)
    }

    fn map(len: usize, flags: MapFlags) -> Result<Self, Error> {
        let len = NonZeroUsize::new(len).unwrap_or(NonZeroUsize::MIN);
        // SAFETY: a new anonymous mapping touches no memory that exists.
        let start = unsafe { mmap_anonymous(None, len, ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, flags) };
        let start = start.map_err(|errno| Error::System("allocate a memory region", errno.into()))?;
        Ok(Self { address: start.as_ptr().expose_provenance(), len, populated: 0 })
    }

    pub fn address(&self) -> usize {
        self.address
    }

    pub fn is_populated(&self) -> bool {
        self.populated == self.len.get()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        POPULATED.fetch_sub(self.populated, Ordering::Relaxed);
        if let Some(start) = NonNull::new(pointer(self.address as u64).cast()) {
            // SAFETY: this is the mapping that `map` made, and the key table no longer leads to it.
            _ = unsafe { munmap(start, self.len.get()) };
        }
    }
}

fn pointer(address: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Copies registered memory at `address` to `out`.
#[inline]
pub(crate) unsafe fn load(address: u64, out: &mut [u8]) -> Result<(), Unmapped> {
    let (to, len) = (out.as_mut_ptr(), out.len());
    // SAFETY: the caller promises that the range is registered, and `out` is never registered memory of ours.
    unsafe {
        guarded(address..address + len as u64, move || ptr::copy_nonoverlapping(pointer(address), to, len))
    }
}

/// The same as [`load`], and takes a CRC's register over the bytes in the same pass.
#[inline]
pub(crate) unsafe fn load_with_crc(address: u64, out: &mut [u8], mut register: u32) -> Result<u32, Unmapped> {
    let bytes = address..address + out.len() as u64;
    // SAFETY: as for `load`.
    unsafe { guarded(bytes, || register = veroce_crc::copy(register, pointer(address), out)) }?;
    Ok(register)
}

/// Copies `bytes` to registered memory at `address`.
#[inline]
pub(crate) unsafe fn store(address: u64, bytes: &[u8]) -> Result<(), Unmapped> {
    // SAFETY: the caller promises that the range is registered for writing, and `bytes` is never registered memory of ours.
    unsafe { guarded(address..address + bytes.len() as u64, move || copy_to(address, bytes)) }
}

#[inline]
unsafe fn copy_to(address: u64, bytes: &[u8]) {
    // SAFETY: as for `store`.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), pointer(address), bytes.len()) }
}

pub(crate) unsafe fn fill(address: u64, len: usize, byte: u8) -> Result<(), Unmapped> {
    // SAFETY: as for `store`.
    unsafe { guarded(address..address + len as u64, move || pointer(address).write_bytes(byte, len)) }
}

/// Stores so that a program that sees the last byte sees everything before it. A flag that is a whole aligned
/// word lands in one piece.
#[inline]
pub(crate) unsafe fn store_last(address: u64, bytes: &[u8]) -> Result<(), Unmapped> {
    let end = address + bytes.len() as u64;
    // SAFETY: as for `store`, and the word is aligned.
    unsafe {
        guarded(address..end, move || {
            if let Some((body, last)) = bytes.split_last_chunk().filter(|_| end.is_multiple_of(8)) {
                copy_to(address, body);
                AtomicU64::from_ptr(pointer(end - 8).cast())
                    .store(u64::from_ne_bytes(*last), Ordering::Release);
            } else if let Some((last, body)) = bytes.split_last() {
                copy_to(address, body);
                AtomicU8::from_ptr(pointer(end - 1)).store(*last, Ordering::Release);
            }
        })
    }
}

/// Runs an atomic on an aligned word, which is atomic also against the program's own atomics.
pub(crate) unsafe fn atomic(place: Place, atomic: Atomic) -> Result<u64, Unmapped> {
    let mut held = 0;
    // SAFETY: the caller promises that the word is registered for atomics, and aligned.
    unsafe {
        guarded(place.address..place.address + 8, || {
            let word = AtomicU64::from_ptr(pointer(place.address).cast());
            held = match atomic {
                Atomic::FetchAdd(add) => word.fetch_add(add, Ordering::SeqCst),
                Atomic::CompareSwap { compare, swap } => word
                    .compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst)
                    .unwrap_or_else(|held| held),
            };
        })
    }?;
    Ok(held)
}

/// The start of the page that holds `address`.
fn page_of(address: u64) -> *mut libc::c_void {
    let page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .map_or(4096, |page| page as u64);
    pointer(address - address % page).cast()
}

/// Takes now the faults that reading these bytes would.
#[inline]
pub(crate) fn fault_in(bytes: &[u8]) {
    bytes.iter().step_by(MIN_PAGE).chain(bytes.last()).for_each(|byte| _ = black_box(*byte));
}

/// The same for writing them.
#[inline]
pub(crate) fn fault_in_to_write(bytes: &mut [u8]) {
    /// From this length on, a system call costs less than a fault for each page of a new buffer.
    const MANY_PAGES: usize = 64 << 10;
    if bytes.len() >= MANY_PAGES {
        _ = check_mapped(bytes.as_ptr().addr(), bytes.len(), true);
        return;
    }
    for at in (0..bytes.len()).step_by(MIN_PAGE).chain(bytes.len().checked_sub(1)) {
        bytes[at] = black_box(bytes[at]);
    }
}

/// Prepares for access to memory that need not be mapped yet, and returns the part of it that can ever be.
pub(crate) fn on_demand(bytes: Range<u64>) -> Range<u64> {
    guard::install();
    let start = bytes.start.max(ADDRESS_SPACE.start).min(bytes.end);
    start..bytes.end.min(ADDRESS_SPACE.end).max(start)
}

/// Checks that a program's memory is mapped with these rights, and brings it in, as pinning would.
pub(crate) fn check_mapped(address: usize, len: usize, writable: bool) -> Result<(), Error> {
    let unmapped = Error::Unmapped { address, len, writable };
    let Some(end) = address.checked_add(len) else { return Err(unmapped) };
    let start = page_of(address as u64);
    let span = end - start.addr();
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    // SAFETY: populating and syncing change no byte, and fail on memory that is not mapped.
    let is_mapped = unsafe {
        // Before Linux 5.14 there is no populating, and so no check of the rights.
        let can_populate = || libc::madvise(start, 0, advice) == 0;
        len == 0
            || libc::madvise(start, span, advice) == 0
            || !can_populate() && libc::msync(start, span, libc::MS_ASYNC) == 0
    };
    guard::install();
    if is_mapped { Ok(()) } else { Err(unmapped) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_with_a_crc_survives_a_fault_at_any_point() {
        // A multiple of every page size.
        const HALF: usize = 64 << 10;
        let buffer = Buffer::new(2 * HALF).unwrap();
        check_mapped(buffer.address(), 2 * HALF, true).unwrap();
        let (edge, mut out) = ((buffer.address() + HALF) as u64, [0; 1028]);
        // SAFETY: the buffer is ours, and nothing refers to it.
        unsafe {
            fill(edge - 2048, 2048, 0x5A).unwrap();
            assert_eq!(libc::mprotect(pointer(edge).cast(), HALF, libc::PROT_NONE), 0);
            for mapped in 0..out.len() as u64 {
                assert_eq!(load_with_crc(edge - mapped, &mut out, !0), Err(Unmapped));
            }
            assert_eq!(load_with_crc(edge - 1028, &mut out, !0), Ok(!crc32fast::hash(&[0x5A; 1028])));
        }
        assert_eq!(out, [0x5A; 1028]);
    }
}
