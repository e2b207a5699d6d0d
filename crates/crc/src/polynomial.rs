//! Arithmetic modulo the CRC's polynomial, for making constants.
//!
//! Polynomials are bit-reversed, as in the CRC's register: the top bit is x^0.

/// The CRC's polynomial without its x^32.
pub(crate) const POLYNOMIAL: u32 = 0xEDB8_8320;
/// x^0.
pub const ONE: u32 = 1 << 31;

/// The product of two polynomials.
pub const fn multiply(mut a: u32, b: u32) -> u32 {
    let (mut product, mut bit) = (0, 0);
    while bit < 32 {
        product ^= a & (b >> (31 - bit) & 1).wrapping_neg();
        a = a >> 1 ^ POLYNOMIAL & (a & 1).wrapping_neg();
        bit += 1;
    }
    product
}

/// x^`exponent`. Feeding a register so many zero bits multiplies it by that, and the negative power undoes it.
pub const fn x_to_the(exponent: i32) -> u32 {
    let mut base = if exponent < 0 { POLYNOMIAL << 1 | 1 } else { ONE >> 1 };
    let (mut power, mut rest) = (ONE, exponent.unsigned_abs());
    while rest > 0 {
        if rest & 1 == 1 {
            power = multiply(power, base);
        }
        (base, rest) = (multiply(base, base), rest >> 1);
    }
    power
}

/// The first `N` powers of `base`, from the 0th.
pub const fn powers<const N: usize>(base: u32) -> [u32; N] {
    let (mut table, mut n) = ([ONE; N], 1);
    while n < N {
        table[n] = multiply(table[n - 1], base);
        n += 1;
    }
    table
}
