//! Vectors of 512, 256 and 128 bits, with VPCLMULQDQ or PCLMULQDQ.

use std::arch::asm;
use std::arch::x86_64::*;

use crate::Variant;
use crate::fold::{Lane, Vector, variant};

pub const AVX512: Variant = variant!(__m512i, is_x86_feature_detected, "avx512f", "vpclmulqdq", "pclmulqdq");
pub const AVX2: Variant = variant!(__m256i, is_x86_feature_detected, "avx2", "vpclmulqdq", "pclmulqdq");
pub const SSE: Variant = variant!(__m128i, is_x86_feature_detected, "pclmulqdq");

/// The truth table of `a ^ b ^ c`.
const XOR3: i32 = 0x96;

impl Vector for __m512i {
    type Lane = __m128i;

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn widen(first: __m128i) -> Self {
        _mm512_zextsi128_si512(first)
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn repeat(lane: __m128i) -> Self {
        _mm512_broadcast_i32x4(lane)
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn sum_lanes(self) -> __m128i {
        let half = _mm256_xor_si256(_mm512_castsi512_si256(self), _mm512_extracti64x4_epi64(self, 1));
        _mm_xor_si128(_mm256_castsi256_si128(half), _mm256_extracti128_si256(half, 1))
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn and(self, other: Self) -> Self {
        _mm512_and_si512(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn xor(self, other: Self) -> Self {
        _mm512_xor_si512(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn multiply_add(self, factors: Self, sum: Self) -> Self {
        let low = _mm512_clmulepi64_epi128(self, factors, 0x00);
        let high = _mm512_clmulepi64_epi128(self, factors, 0x11);
        _mm512_ternarylogic_epi64(low, high, sum, XOR3)
    }

    #[inline]
    #[target_feature(enable = "avx512f,vpclmulqdq")]
    unsafe fn opaque(mut self) -> Self {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0} */", inout(zmm_reg) self, options(pure, nomem, nostack, preserves_flags)) };
        self
    }
}

impl Vector for __m256i {
    type Lane = __m128i;

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn widen(first: __m128i) -> Self {
        _mm256_zextsi128_si256(first)
    }

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn repeat(lane: __m128i) -> Self {
        _mm256_broadcastsi128_si256(lane)
    }

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn sum_lanes(self) -> __m128i {
        _mm_xor_si128(_mm256_castsi256_si128(self), _mm256_extracti128_si256(self, 1))
    }

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn and(self, other: Self) -> Self {
        _mm256_and_si256(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn xor(self, other: Self) -> Self {
        _mm256_xor_si256(self, other)
    }

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn multiply_add(self, factors: Self, sum: Self) -> Self {
        let low = _mm256_clmulepi64_epi128(self, factors, 0x00);
        let high = _mm256_clmulepi64_epi128(self, factors, 0x11);
        _mm256_xor_si256(_mm256_xor_si256(low, sum), high)
    }

    #[inline]
    #[target_feature(enable = "avx2,vpclmulqdq")]
    unsafe fn opaque(mut self) -> Self {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0} */", inout(ymm_reg) self, options(pure, nomem, nostack, preserves_flags)) };
        self
    }
}

impl Vector for __m128i {
    type Lane = Self;

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn widen(first: Self) -> Self {
        first
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn repeat(lane: Self) -> Self {
        lane
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn sum_lanes(self) -> Self {
        self
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn and(self, other: Self) -> Self {
        _mm_and_si128(self, other)
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn xor(self, other: Self) -> Self {
        _mm_xor_si128(self, other)
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn multiply_add(self, factors: Self, sum: Self) -> Self {
        let low = _mm_clmulepi64_si128(self, factors, 0x00);
        let high = _mm_clmulepi64_si128(self, factors, 0x11);
        _mm_xor_si128(_mm_xor_si128(low, sum), high)
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn opaque(mut self) -> Self {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0} */", inout(xmm_reg) self, options(pure, nomem, nostack, preserves_flags)) };
        self
    }
}

impl Lane for __m128i {
    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn new(low: u64, high: u64) -> Self {
        _mm_set_epi64x(high as i64, low as i64)
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn high(self) -> u64 {
        _mm_cvtsi128_si64(_mm_unpackhi_epi64(self, self)) as u64
    }

    #[inline]
    #[target_feature(enable = "pclmulqdq")]
    unsafe fn multiply_low(self, factor: u64) -> Self {
        _mm_clmulepi64_si128(self, _mm_cvtsi64_si128(factor as i64), 0x00)
    }
}
