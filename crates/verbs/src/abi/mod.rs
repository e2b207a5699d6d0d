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
