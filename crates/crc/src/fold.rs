//! The CRC by carry-less multiplication, for vectors of any width.
//!
//! A 64-bit word with `n` bytes after it adds `word * x^(8n + 32)` to the register. So one multiplication by a constant
//! from a table takes a word to its share of the result, 96 bits wide. The shares do not depend on each other, and
//! their sum is reduced once. A long input is first folded onto a few vectors, to keep the table small.
//!
//! # Safety
//! Every function here needs the instructions of its vector type, and is inlined into one that enables them.

use crate::polynomial::{self, POLYNOMIAL, x_to_the};
use crate::portable;

/// The vectors that are folded side by side, to hide the multiplier's latency.
const STREAMS: usize = 4;
const WIDEST: usize = 64;
const WORD: usize = 8;

/// One or more lanes of two words.
pub trait Vector: Copy {
    type Lane: Lane;

    unsafe fn widen(first: Self::Lane) -> Self;
    unsafe fn repeat(lane: Self::Lane) -> Self;
    unsafe fn sum_lanes(self) -> Self::Lane;
    unsafe fn and(self, other: Self) -> Self;
    unsafe fn xor(self, other: Self) -> Self;
    /// In each lane, `sum` plus the products of both words with their factors.
    unsafe fn multiply_add(self, factors: Self, sum: Self) -> Self;
    /// The same value, which the compiler can no longer get by reading its source again.
    unsafe fn opaque(self) -> Self;
}

/// A vector of 128 bits.
pub trait Lane: Vector<Lane = Self> {
    unsafe fn new(low: u64, high: u64) -> Self;
    unsafe fn high(self) -> u64;
    /// The product of the low word and `factor`.
    unsafe fn multiply_low(self, factor: u64) -> Self;
}

/// Defines a [`Variant`](crate::Variant) from a vector type and the target features that it needs.
macro_rules! variant {
    ($vector:ty, $detected:ident, $($feature:tt),+) => {{
        $(#[target_feature(enable = $feature)])+
        unsafe fn update(register: u32, bytes: &[u8]) -> u32 {
            // SAFETY: the features are enabled.
            unsafe { $crate::fold::update::<$vector>(register, bytes) }
        }
        $(#[target_feature(enable = $feature)])+
        unsafe fn copy(register: u32, from: *const u8, to: &mut [u8]) -> u32 {
            // SAFETY: the features are enabled, and the rest is as for `crate::copy`.
            unsafe { $crate::fold::copy::<$vector>(register, from, to) }
        }
        $(#[target_feature(enable = $feature)])+
        unsafe fn multiply(a: u32, b: u32) -> u32 {
            // SAFETY: the features are enabled.
            unsafe { $crate::fold::multiply::<<$vector as $crate::fold::Vector>::Lane>(a, b) }
        }
        $crate::Variant { is_supported: || $(std::arch::$detected!($feature))&&+, update, copy, multiply }
    }};
}
pub(crate) use variant;

#[inline(always)]
pub unsafe fn update<V: Vector>(register: u32, bytes: &[u8]) -> u32 {
    let (from, nowhere, len) = (bytes.as_ptr(), std::ptr::null_mut(), bytes.len());
    // SAFETY: each way gets at least one of its vectors.
    unsafe {
        if len >= size_of::<V>() {
            whole_vectors::<V, false>(register, from, nowhere, len)
        } else if len >= size_of::<V::Lane>() {
            whole_vectors::<V::Lane, false>(register, from, nowhere, len)
        } else if let (Some(first), Some(last)) = (bytes.first_chunk(), bytes.last_chunk()) {
            let rest = u64::from_le_bytes(*last).unbounded_shr(8 * (2 * WORD - len) as u32);
            let lane = V::Lane::new(u64::from_le_bytes(*first) ^ u64::from(register), rest);
            reduce(lane.multiply_add(factors(len), V::Lane::new(0, 0)))
        } else {
            portable::update(register, bytes)
        }
    }
}

#[inline(always)]
pub unsafe fn copy<V: Vector>(register: u32, from: *const u8, to: &mut [u8]) -> u32 {
    // SAFETY: each way gets at least one of its vectors.
    unsafe {
        if to.len() >= size_of::<V>() {
            whole_vectors::<V, true>(register, from, to.as_mut_ptr(), to.len())
        } else {
            portable::copy(register, from, to)
        }
    }
}

#[inline(always)]
pub unsafe fn multiply<L: Lane>(a: u32, b: u32) -> u32 {
    // SAFETY: as the module says. The shifts put the product's x^0 at bit 95.
    unsafe { reduce(L::new(u64::from(a) << 32, 0).multiply_low(u64::from(b) << 1)) }
}

/// The register after `len` bytes, which are at least one vector. If `COPIES`, they are also written to `to`.
#[inline(always)]
unsafe fn whole_vectors<V: Vector, const COPIES: bool>(
    register: u32,
    from: *const u8,
    to: *mut u8,
    len: usize,
) -> u32 {
    let (width, stride) = (size_of::<V>(), STREAMS * size_of::<V>());
    // SAFETY: each vector that is taken ends within `len`, and less than two strides are left for `factors`.
    unsafe {
        let mut sum = V::widen(V::Lane::new(0, 0));
        // The last vector overlaps the one before it. It goes first, so that the copy keeps the bytes that were counted.
        if !len.is_multiple_of(width) {
            let last = take::<V, COPIES>(from, to, len - width);
            sum = last.and(keep_last(len % width)).multiply_add(factors(width), sum);
        }
        let first = take::<V, COPIES>(from, to, 0).xor(V::widen(V::Lane::new(register.into(), 0)));
        let mut at = width;
        if len < stride {
            sum = first.multiply_add(factors(len), sum);
        } else {
            let mut streams = [first; STREAMS];
            for stream in &mut streams[1..] {
                *stream = take::<V, COPIES>(from, to, at);
                at += width;
            }
            // A product's 96 bits end a lane four bytes early, and a share has x^32 in it: a word in all.
            let onward = V::repeat(factors(stride + WORD));
            while len - at >= stride {
                for stream in &mut streams {
                    *stream = stream.multiply_add(onward, take::<V, COPIES>(from, to, at));
                    at += width;
                }
            }
            for (index, stream) in streams.into_iter().enumerate() {
                sum = stream.multiply_add(factors(len - at + stride - index * width), sum);
            }
        }
        while len - at >= width {
            sum = take::<V, COPIES>(from, to, at).multiply_add(factors(len - at), sum);
            at += width;
        }
        reduce(sum.sum_lanes())
    }
}

/// Reads the vector at an offset, once.
#[inline(always)]
unsafe fn take<V: Vector, const COPIES: bool>(from: *const u8, to: *mut u8, at: usize) -> V {
    // SAFETY: the caller keeps within both buffers.
    unsafe {
        let mut vector = from.add(at).cast::<V>().read_unaligned();
        if COPIES {
            vector = vector.opaque();
            to.add(at).cast::<V>().write_unaligned(vector);
        }
        vector
    }
}

/// A mask of a vector's last `count` bytes, which are at most all.
#[inline(always)]
unsafe fn keep_last<V: Vector>(count: usize) -> V {
    static EDGE: [[u8; WIDEST]; 2] = [[0; WIDEST], [0xFF; WIDEST]];
    // SAFETY: the vector starts at most its width before the middle.
    unsafe { EDGE.as_flattened().as_ptr().add(WIDEST + count - size_of::<V>()).cast::<V>().read_unaligned() }
}

/// The factors for the words of a vector that starts `distance` bytes before the end. That is less than two strides of
/// the widest vector, and more than all but one of its words.
#[inline(always)]
unsafe fn factors<V: Vector>(distance: usize) -> V {
    const COLUMNS: usize = 2 * STREAMS * WIDEST / WORD;
    /// A row has the distances that are whole words apart, the longest first.
    static TABLE: [[u64; COLUMNS]; WORD] = {
        let (mut table, mut distance) = ([[0; COLUMNS]; WORD], 0);
        // The word itself is 64 bits of the distance, a share has x^32 in it, and a reversed product gains an x.
        let mut factor = x_to_the(-64 + 32 - 1);
        while distance < WORD * COLUMNS {
            table[distance % WORD][COLUMNS - 1 - distance / WORD] = factor as u64;
            (factor, distance) = (polynomial::multiply(factor, polynomial::ONE >> 8), distance + 1);
        }
        table
    };
    debug_assert!((size_of::<V>() - WORD..WORD * COLUMNS).contains(&distance));
    // SAFETY: for such a distance, the vector is within its row.
    unsafe { TABLE[distance % WORD].as_ptr().add(COLUMNS - 1 - distance / WORD).cast::<V>().read_unaligned() }
}

/// The remainder of the low 96 bits, by Barrett's method.
#[inline(always)]
unsafe fn reduce<L: Lane>(sum: L) -> u32 {
    const DIVISOR: u64 = (POLYNOMIAL as u64) << 1 | 1;
    /// x^95 divided by the polynomial.
    const RECIPROCAL: u64 = {
        let (mut quotient, mut remainder, mut bit) = (0, 1_u64, 0);
        while bit < 64 {
            quotient |= (remainder & 1) << bit;
            remainder = (remainder ^ DIVISOR & (remainder & 1).wrapping_neg()) >> 1;
            bit += 1;
        }
        quotient
    };
    // SAFETY: as the module says.
    unsafe { sum.multiply_low(RECIPROCAL).multiply_low(DIVISOR).xor(sum).high() as u32 }
}
