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
