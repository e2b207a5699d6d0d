//! NEON's vectors of 128 bits, with PMULL.

use std::arch::aarch64::*;
use std::arch::asm;

use crate::Variant;
use crate::fold::{Lane, Vector, variant};

/// Rust counts PMULL as part of `aes`.
pub const PMULL: Variant = variant!(uint64x2_t, is_aarch64_feature_detected, "neon", "aes");

impl Vector for uint64x2_t {
    type Lane = Self;

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn widen(first: Self) -> Self {
        first
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn repeat(lane: Self) -> Self {
        lane
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn sum_lanes(self) -> Self {
        self
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn and(self, other: Self) -> Self {
        vandq_u64(self, other)
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn xor(self, other: Self) -> Self {
        veorq_u64(self, other)
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn multiply_add(self, factors: Self, sum: Self) -> Self {
        let low = vmull_p64(vgetq_lane_u64(self, 0), vgetq_lane_u64(factors, 0));
        let high = vmull_high_p64(vreinterpretq_p64_u64(self), vreinterpretq_p64_u64(factors));
        veorq_u64(veorq_u64(vreinterpretq_u64_p128(low), sum), vreinterpretq_u64_p128(high))
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn opaque(mut self) -> Self {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0:v} */", inout(vreg) self, options(pure, nomem, nostack, preserves_flags)) };
        self
    }
}

impl Lane for uint64x2_t {
    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn new(low: u64, high: u64) -> Self {
        vcombine_u64(vcreate_u64(low), vcreate_u64(high))
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn high(self) -> u64 {
        vgetq_lane_u64(self, 1)
    }

    #[inline]
    #[target_feature(enable = "neon,aes")]
    unsafe fn multiply_low(self, factor: u64) -> Self {
        vreinterpretq_u64_p128(vmull_p64(vgetq_lane_u64(self, 0), factor))
    }
}
