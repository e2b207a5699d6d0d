//! The three ways in which a C function reports failure: an errno, -1, or a null pointer.
//!
//! Each also keeps `pthread_cancel` out of the call that it wraps, and leaves `errno` alone if that succeeds.

use std::ffi::c_int;
use std::ptr;

use crate::cancellation::deferred;

/// An error number, such as `libc::EINVAL`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub c_int);

pub type Result<T> = std::result::Result<T, Errno>;

impl Errno {
    pub const INVALID: Self = Self(libc::EINVAL);
    pub const BUSY: Self = Self(libc::EBUSY);
    pub const NO_MEMORY: Self = Self(libc::ENOMEM);
    pub const UNSUPPORTED: Self = Self(libc::EOPNOTSUPP);

    /// Stores this in the thread's `errno`, and returns the number.
    pub fn set(self) -> c_int {
        // SAFETY: libc gives every thread a valid errno.
        unsafe { *libc::__errno_location() = self.0 };
        self.0
    }

    pub fn last() -> Self {
        std::io::Error::last_os_error().into()
    }
}

impl From<std::io::Error> for Errno {
    fn from(error: std::io::Error) -> Self {
        Self(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

/// Hides the system calls that fail in the course of our work, as a read of an empty socket does. A card's verbs make
/// none, so programs clean up with them before they print `errno`.
#[inline]
pub fn keeping_errno<T>(call: impl FnOnce() -> T) -> T {
    // SAFETY: libc gives every thread a valid errno, which stays in one place.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        let outcome = call();
        *errno = before;
        outcome
    }
}

/// 0, or the error number.
#[inline]
pub fn or_errno(call: impl FnOnce() -> Result<()>) -> c_int {
    keeping_errno(|| deferred(call)).map_or_else(Errno::set, |()| 0)
}

/// 0, or -1 with `errno` set.
pub fn or_minus_one(call: impl FnOnce() -> Result<()>) -> c_int {
    if or_errno(call) == 0 { 0 } else { -1 }
}

/// The pointer, or null with `errno` set.
pub fn or_null<T>(call: impl FnOnce() -> Result<*mut T>) -> *mut T {
    keeping_errno(|| deferred(call)).unwrap_or_else(|errno| {
        errno.set();
        ptr::null_mut()
    })
}

/// Stands in for any function that we leave out and that returns an error number.
pub extern "C" fn unsupported_errno() -> c_int {
    or_errno(|| Err(Errno::UNSUPPORTED))
}

/// The same, for one that returns -1, as an `int` or an `ssize_t`.
pub extern "C" fn unsupported_minus_one() -> isize {
    or_minus_one(|| Err(Errno::UNSUPPORTED)) as isize
}

/// The same, for one that returns a pointer, or nothing.
pub extern "C" fn unsupported_null() -> *mut () {
    or_null(|| Err(Errno::UNSUPPORTED))
}
