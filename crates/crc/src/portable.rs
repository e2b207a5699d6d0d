//! For a CPU with no carry-less multiply. `crc32fast` uses AArch64's CRC32 instructions if it can, and else tables.

use crate::{Variant, polynomial};

pub const VARIANT: Variant = Variant { is_supported: || true, update, copy, multiply: polynomial::multiply };

#[inline(never)]
pub fn update(register: u32, bytes: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(!register);
    hasher.update(bytes);
    !hasher.finalize()
}

#[inline(never)]
pub unsafe fn copy(register: u32, from: *const u8, to: &mut [u8]) -> u32 {
    // SAFETY: as for `crate::copy`.
    unsafe { from.copy_to_nonoverlapping(to.as_mut_ptr(), to.len()) };
    update(register, to)
}
