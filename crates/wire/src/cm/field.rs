//! Big-endian bit fields, and the macro that turns one table of them into a struct and its codec.

use std::net::Ipv6Addr;

use super::{CommId, RejectReason, ServiceId, SidrStatus, Subject, Timeout, VendorId};
use crate::{Psn, Qpn};

/// A value that takes `width` bits, starting `at` bits after the most significant bit of the first byte.
pub(super) trait Field: Sized {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self;
    fn write(&self, bytes: &mut [u8], at: usize, width: usize);
}

pub(super) fn read<T: Field>(bytes: &[u8], at: usize, width: usize) -> T {
    T::read(bytes, at, width)
}

impl Field for u64 {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        let end = (at + width).div_ceil(8);
        let covering = bytes[at / 8..end].iter().fold(0, |value, &byte| value << 8 | u128::from(byte));
        (covering >> (end * 8 - at - width) & ((1 << width) - 1)) as u64
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        let end = (at + width).div_ceil(8);
        let covering = (u128::from(*self) & ((1 << width) - 1)) << (end * 8 - at - width);
        for (byte, bits) in bytes[at / 8..end].iter_mut().rev().zip(covering.to_le_bytes()) {
            *byte |= bits;
        }
    }
}

impl<const N: usize> Field for [u8; N] {
    fn read(bytes: &[u8], at: usize, _: usize) -> Self {
        let mut array = [0; N];
        array.copy_from_slice(&bytes[at / 8..][..N]);
        array
    }

    fn write(&self, bytes: &mut [u8], at: usize, _: usize) {
        bytes[at / 8..][..N].copy_from_slice(self);
    }
}

/// Three bytes spread evenly over `width` bits: a REQ has them together, and a REP at the ends of three words.
impl Field for VendorId {
    fn read(bytes: &[u8], at: usize, width: usize) -> Self {
        let byte = |n: usize| bytes[(at + n * (width - 8) / 2) / 8];
        Self(u32::from_be_bytes([0, byte(0), byte(1), byte(2)]))
    }

    fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
        for (n, byte) in self.0.to_be_bytes()[1..].iter().enumerate() {
            bytes[(at + n * (width - 8) / 2) / 8] = *byte;
        }
    }
}

macro_rules! carried_as {
    ($($type:ty: $carrier:ty = $from:expr, $to:expr;)*) => {$(
        impl Field for $type {
            fn read(bytes: &[u8], at: usize, width: usize) -> Self {
                let from: fn($carrier) -> Self = $from;
                from(read(bytes, at, width))
            }

            fn write(&self, bytes: &mut [u8], at: usize, width: usize) {
                let to: fn(Self) -> $carrier = $to;
                to(*self).write(bytes, at, width);
            }
        }
    )*};
}

carried_as! {
    bool: u64 = |bit| bit != 0, u64::from;
    u8: u64 = |bits| bits as u8, u64::from;
    u16: u64 = |bits| bits as u16, u64::from;
    u32: u64 = |bits| bits as u32, u64::from;
    Ipv6Addr: [u8; 16] = Ipv6Addr::from, |gid| gid.octets();
    Psn: u32 = Psn::new, Psn::get;
    Qpn: u32 = Qpn::new, Qpn::get;
    CommId: u32 = CommId, |id| id.0;
    ServiceId: u64 = ServiceId, |id| id.0;
    Timeout: u8 = Timeout, |timeout| timeout.0;
    Subject: u8 = Subject, |subject| subject.0;
    RejectReason: u16 = RejectReason, |reason| reason.0;
    SidrStatus: u8 = SidrStatus, |status| status.0;
}

/// Declares a message. A field stands at `(byte, bit, width in bits)`; private data fills the rest.
macro_rules! message {
    (
        $(#[$doc:meta])*
        $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty = ($byte:literal, $bit:literal, $width:expr),)*
        }
        private_data = $private:literal
    ) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)*
            /// Bytes for the program at the other end.
            pub private_data: [u8; $private],
        }

        impl $name {
            /// The bytes of private data.
            pub const PRIVATE_LEN: usize = $private;
            const PRIVATE_AT: usize = (MAD_LEN - HEADER_LEN - $private) * 8;

            pub(super) fn read(body: &[u8]) -> Self {
                Self {
                    $($field: Field::read(body, $byte * 8 + $bit, $width),)*
                    private_data: Field::read(body, Self::PRIVATE_AT, $private * 8),
                }
            }

            pub(super) fn write(&self, body: &mut [u8]) {
                $(self.$field.write(body, $byte * 8 + $bit, $width);)*
                self.private_data.write(body, Self::PRIVATE_AT, $private * 8);
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::read(&[0; MAD_LEN - HEADER_LEN])
            }
        }
    };
}
pub(super) use message;
