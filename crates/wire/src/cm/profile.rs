//! How a REQ offers veRoCE and a REP accepts it.

use crate::assumed::{VENDOR_ACCEPT, VENDOR_OFFER};

/// The profile that has every operation, which is the one that we implement besides plain RoCEv2.
const FULL_PROFILE: u32 = 3;

/// The 24-bit Vendor ID of a REQ or a REP: a 20-bit vendor value over a 4-bit profile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct VendorId(pub u32);

impl VendorId {
    /// Says nothing, and so means RoCEv2.
    pub const NONE: Self = Self(0);
    /// In a REQ, offers veRoCE.
    pub const OFFER: Self = Self(VENDOR_OFFER << 4 | FULL_PROFILE);
    /// In a REP, accepts veRoCE. An echo of the offer, which is what Linux sends, does not.
    pub const ACCEPT: Self = Self(VENDOR_ACCEPT << 4 | FULL_PROFILE);

    /// The veRoCE profile that is offered or accepted, if the vendor value is ours.
    pub const fn profile(self) -> Option<u8> {
        match self.0 >> 4 {
            VENDOR_OFFER | VENDOR_ACCEPT => Some(self.0 as u8 & 0xF),
            _ => None,
        }
    }
}
