//! Every variant that this CPU supports, against the CRC's definition.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use crate::polynomial::{self, ONE, x_to_the};
use crate::{VARIANTS, Variant};

fn supported() -> impl Iterator<Item = (usize, &'static Variant)> {
    VARIANTS.iter().enumerate().filter(|(_, variant)| (variant.is_supported)())
}

fn bit_by_bit(register: u32, bytes: &[u8]) -> u32 {
    let bit = |register: u32, _| if register & 1 == 1 { register >> 1 ^ 0xEDB8_8320 } else { register >> 1 };
    bytes.iter().fold(register, |register, byte| (0..8).fold(register ^ u32::from(*byte), bit))
}

fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn the_published_check_value_comes_out() {
    assert_eq!(!bit_by_bit(!0, b"123456789"), 0xCBF4_3926);
    assert_eq!(!crate::update(!0, b"123456789"), 0xCBF4_3926);
}

#[test]
fn every_length_at_every_alignment_is_summed_and_copied() {
    for offset in 0..64 {
        // Past three strides, longer inputs only repeat the loop.
        let longest = if offset < 2 { 4400 } else { 800 };
        let source = noise(offset as u64, offset + longest);
        let start = fastrand::Rng::with_seed(offset as u64).u32(..);
        let mut expected = start;
        for len in 0..longest {
            let bytes = &source[offset..][..len];
            for (index, variant) in supported() {
                let (mut room, at) = (vec![0xA5; len + 128], (offset + len / 3) % 64);
                // SAFETY: the variant is supported, and the buffers are apart and of one length.
                let found = unsafe {
                    [
                        (variant.update)(start, bytes),
                        (variant.copy)(start, bytes.as_ptr(), &mut room[at..][..len]),
                    ]
                };
                assert_eq!(found, [expected; 2], "variant {index}, {len} bytes at {offset}");
                assert_eq!(&room[at..][..len], bytes);
                assert!(room[..at].iter().chain(&room[at + len..]).all(|byte| *byte == 0xA5));
            }
            expected = bit_by_bit(expected, &source[offset + len..][..1]);
        }
    }
}

#[test]
fn no_byte_outside_the_input_is_read() {
    // A multiple of every page size.
    const PAGE: usize = 64 << 10;
    // SAFETY: the mapping is new, and only its middle is used.
    let page = unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        let middle = libc::mmap(std::ptr::null_mut(), 3 * PAGE, libc::PROT_NONE, flags, -1, 0).byte_add(PAGE);
        assert_eq!(libc::mprotect(middle, PAGE, libc::PROT_READ | libc::PROT_WRITE), 0);
        std::slice::from_raw_parts_mut(middle.cast::<u8>(), PAGE)
    };
    page.copy_from_slice(&noise(1, PAGE));
    for bytes in (0..600).chain([PAGE]).flat_map(|len| [&page[..len], &page[PAGE - len..]]) {
        for (_, variant) in supported() {
            let mut room = vec![0; bytes.len()];
            // SAFETY: the variant is supported, and the buffers are apart and of one length.
            let found = unsafe { [(variant.update)(7, bytes), (variant.copy)(7, bytes.as_ptr(), &mut room)] };
            assert_eq!(found, [bit_by_bit(7, bytes); 2]);
        }
    }
}

#[test]
fn the_sum_is_the_copys_while_the_source_changes() {
    let (source, is_over) = ([const { AtomicU8::new(0) }; 330], AtomicBool::new(false));
    let wrong = std::thread::scope(|scope| {
        scope.spawn(|| {
            for value in (0..=255).cycle().take_while(|_| !is_over.load(Relaxed)) {
                source.iter().for_each(|byte| byte.store(value, Relaxed));
            }
        });
        let is_wrong = |(_, variant): &(usize, &Variant)| {
            let mut room = [0; 330];
            // SAFETY: the variant is supported, and the buffers are apart and of one length.
            let found = unsafe { (variant.copy)(0, source.as_ptr().cast(), &mut room) };
            found != crate::portable::update(0, &room)
        };
        let wrong = (0..50_000).flat_map(|_| supported()).filter(is_wrong).count();
        is_over.store(true, Relaxed);
        wrong
    });
    assert_eq!(wrong, 0);
}

#[test]
fn a_product_with_a_power_of_x_is_the_same_as_feeding_zeros() {
    let mut random = fastrand::Rng::with_seed(2);
    for zeros in 0..600 {
        let (register, factor) = (random.u32(..), x_to_the(8 * zeros));
        assert_eq!(polynomial::multiply(factor, x_to_the(-8 * zeros)), ONE);
        for (_, variant) in supported() {
            // SAFETY: the variant is supported.
            let product = unsafe { (variant.multiply)(register, factor) };
            assert_eq!(product, bit_by_bit(register, &vec![0; zeros as usize]));
        }
    }
}
