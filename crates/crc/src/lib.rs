//! zlib's CRC-32 for inputs the size of a packet, alone or during a copy.
//!
//! The functions work on the bare register: the caller inverts it before and after. So the result is linear, and the
//! registers of a packet's parts can be combined with [`multiply`].

#![allow(unsafe_code)]

#[cfg(all(target_arch = "aarch64", target_endian = "little"))]
mod aarch64;
#[cfg(any(target_arch = "x86_64", all(target_arch = "aarch64", target_endian = "little")))]
mod fold;
pub mod polynomial;
mod portable;
#[cfg(test)]
mod tests;
#[cfg(target_arch = "x86_64")]
mod x86_64;

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// The register after `bytes`.
#[inline]
pub fn update(register: u32, bytes: &[u8]) -> u32 {
    // SAFETY: the CPU supports the chosen variant.
    unsafe { (chosen().update)(register, bytes) }
}

/// Fills `to` from `from`, and gives the register after those bytes. It is right for the copy even if the source
/// changes meanwhile. The call owns nothing and takes no lock, so a handler of faults may abandon it.
///
/// # Safety
/// `from` can be read for the length of `to`, and does not overlap it.
#[inline]
pub unsafe fn copy(register: u32, from: *const u8, to: &mut [u8]) -> u32 {
    // SAFETY: the caller's promise, and the CPU supports the chosen variant.
    unsafe { (chosen().copy)(register, from, to) }
}

/// The same as [`polynomial::multiply`], but fast.
#[inline]
pub fn multiply(a: u32, b: u32) -> u32 {
    // SAFETY: the CPU supports the chosen variant.
    unsafe { (chosen().multiply)(a, b) }
}

/// The three functions for one instruction set, which the CPU must support.
struct Variant {
    is_supported: fn() -> bool,
    update: unsafe fn(u32, &[u8]) -> u32,
    copy: unsafe fn(u32, *const u8, &mut [u8]) -> u32,
    multiply: unsafe fn(u32, u32) -> u32,
}

/// The fastest first.
static VARIANTS: &[Variant] = &[
    #[cfg(target_arch = "x86_64")]
    x86_64::AVX512,
    #[cfg(target_arch = "x86_64")]
    x86_64::AVX2,
    #[cfg(target_arch = "x86_64")]
    x86_64::SSE,
    #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
    aarch64::PMULL,
    portable::VARIANT,
];

#[inline]
fn chosen() -> &'static Variant {
    // Not a `OnceLock`, which a child would wait on for ever if it were forked during the choice.
    static INDEX: AtomicUsize = AtomicUsize::new(usize::MAX);
    #[cold]
    fn choose() -> &'static Variant {
        let index = VARIANTS.iter().position(|variant| (variant.is_supported)());
        let index = index.unwrap_or(VARIANTS.len() - 1);
        INDEX.store(index, Relaxed);
        &VARIANTS[index]
    }
    VARIANTS.get(INDEX.load(Relaxed)).unwrap_or_else(choose)
}
