//! Counts registered memory as Linux counts pinned pages, for a profile that limits it. We pin nothing.

use std::sync::Mutex;

use veroce_device::Settings;
use veroce_device::testing::LockedMemory;
use veroce_proto::units::format_size;

use super::lock;
use crate::capabilities;
use crate::errno::{Errno, Result};
use crate::explain::invalid;

const CAP_IPC_LOCK: u64 = 1 << 14;

/// The bytes that count, and the process that they count for: a forked child starts with none.
static TOTAL: Mutex<(u64, u32)> = Mutex::new((0, 0));

/// A region's share of the limit, until it is dropped.
#[derive(Default)]
pub struct Locked {
    bytes: u64,
    process: u32,
}

impl Locked {
    /// A page counts once for each region that touches it.
    pub fn take(verb: &str, settings: &Settings, address: usize, len: usize) -> Result<Self> {
        let (most, help) = match settings.profile.locked_memory {
            _ if len == 0 => return Ok(Self::default()),
            LockedMemory::Unlimited => return Ok(Self::default()),
            LockedMemory::Bytes(most) => (most, "register less, or raise the profile's locked_memory"),
            LockedMemory::Ulimit => (
                ulimit(),
                "raise `ulimit -l` as a card would need, or add locked_memory=unlimited to the profile",
            ),
        };
        let page = page_size();
        let span = (address as u64 % page).saturating_add(len as u64);
        let (bytes, process) = (span.div_ceil(page).saturating_mul(page), std::process::id());
        let mut total = lock(&TOTAL);
        let wanted = bytes.saturating_add(if total.1 == process { total.0 } else { 0 });
        if wanted > most
            && !(settings.profile.locked_memory == LockedMemory::Ulimit && capabilities::has(CAP_IPC_LOCK))
        {
            let (wanted, most) = (format_size(wanted), format_size(most));
            invalid(
                verb,
                format_args!("{wanted} of memory would be locked, and the most is {most}\nhelp: {help}"),
            );
            return Err(Errno::NO_MEMORY);
        }
        *total = (wanted, process);
        Ok(Self { bytes, process })
    }
}

impl Drop for Locked {
    fn drop(&mut self) {
        if self.bytes > 0 && self.process == std::process::id() {
            let mut total = lock(&TOTAL);
            total.0 = total.0.saturating_sub(self.bytes);
        }
    }
}

pub fn page_size() -> u64 {
    // SAFETY: it has no precondition.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

fn ulimit() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: it is given a place for the limit.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    limit.rlim_cur
}
