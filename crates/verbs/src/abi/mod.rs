//! The structures and constants of `<infiniband/verbs.h>`, under their C names.

#![allow(non_camel_case_types)]

mod attributes;
mod constants;
pub mod declare;
mod objects;
mod work;

pub use attributes::*;
pub use constants::*;
pub use objects::*;
pub use work::*;

/// `text` as a C string in an array, cut to fit.
pub fn c_string<const N: usize>(text: &str) -> [std::ffi::c_char; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).filter(|_| at < N - 1).map_or(0, |&byte| byte as _))
}

/// Fills a structure that has grown between releases, of which the program knows `size` bytes: with the
/// first `known` bytes of `value`, and zeros after them.
///
/// # Safety
/// `out` has room for `size` bytes, and `known` is at most the size of `T`.
pub unsafe fn write_sized<T>(value: &T, known: usize, out: *mut T, size: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        out.cast::<u8>().write_bytes(0, size);
        out.cast::<u8>().copy_from(std::ptr::from_ref(value).cast(), size.min(known));
    }
}

/// A C array, which may be null if it is empty.
///
/// # Safety
/// `first` starts `count` values, which nothing changes for `'a`.
#[inline]
pub unsafe fn array<'a, T>(first: *const T, count: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    if count == 0 { &[] } else { unsafe { std::slice::from_raw_parts(first, count) } }
}
