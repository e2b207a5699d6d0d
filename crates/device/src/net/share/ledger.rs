//! Who has which slot and which service: locks on an empty file, which the kernel drops when a process dies.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::{Arc, Mutex, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::net::{Descriptor, NetError};

/// The byte that is locked while the vault is read or added to. Bytes 1 to 255 stand for the slots.
const VAULT: i64 = 0;
/// Each service has this many bytes. Its owner locks the first, and as many in all as its slot's number.
const STRIDE: i64 = 256;

pub(super) struct Ledger {
    file: Descriptor,
    /// A file's own locks never conflict with it, so it must remember them.
    services: Mutex<HashSet<i64>>,
}

/// The sole right to a CM service on one device, until it is dropped or the process ends.
pub(crate) struct ServiceClaim {
    ledger: Arc<Ledger>,
    start: i64,
}

pub(super) struct VaultLock<'a>(&'a Ledger);

impl Ledger {
    /// Opens the group's file anew, since locks belong to an opening.
    pub fn open(shared: BorrowedFd<'_>) -> io::Result<Self> {
        let path = format!("/proc/thread-self/fd/{}", shared.as_raw_fd());
        let file = Descriptor::new(File::options().read(true).write(true).open(path)?);
        Ok(Self { file, services: Mutex::default() })
    }

    pub fn try_lock_vault(&self) -> io::Result<Option<VaultLock<'_>>> {
        Ok(self.set(libc::F_WRLCK, VAULT, 1)?.then(|| VaultLock(self)))
    }

    pub fn try_take_slot(&self, slot: u8) -> io::Result<bool> {
        self.set(libc::F_WRLCK, slot.into(), 1)
    }

    pub fn free_slot(&self, slot: u8) {
        _ = self.set(libc::F_UNLCK, slot.into(), 1);
    }

    /// Whether another process has the slot.
    pub fn is_taken(&self, slot: u8) -> bool {
        slot != 0 && self.holder(slot.into()).is_some()
    }

    pub fn claim(self: &Arc<Self>, service_id: u64, slot: u8) -> Result<ServiceClaim, NetError> {
        let start = service_start(service_id);
        let mut ours = self.services.lock().unwrap_or_else(PoisonError::into_inner);
        if ours.contains(&start)
            || !self.set(libc::F_WRLCK, start, slot.into()).map_err(NetError::cannot("claim a port"))?
        {
            return Err(NetError::ServiceInUse { service_id });
        }
        ours.insert(start);
        Ok(ServiceClaim { ledger: Arc::clone(self), start })
    }

    pub fn has_claimed(&self, service_id: u64) -> bool {
        self.services.lock().unwrap_or_else(PoisonError::into_inner).contains(&service_start(service_id))
    }

    /// The slot of the other process that has claimed a service, if one has.
    pub fn claimant(&self, service_id: u64) -> Option<u8> {
        self.holder(service_start(service_id)).map(|len| len as u8)
    }

    /// The length of another process's lock on this byte.
    fn holder(&self, byte: i64) -> Option<i64> {
        let mut lock = lock(libc::F_WRLCK, byte, 1);
        fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut lock)).ok()?;
        (lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock.l_len)
    }

    fn set(&self, kind: libc::c_int, start: i64, len: i64) -> io::Result<bool> {
        match fcntl(&self.file, FcntlArg::F_OFD_SETLK(&lock(kind, start, len))) {
            Ok(_) => Ok(true),
            Err(Errno::EAGAIN | Errno::EACCES) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

impl Drop for ServiceClaim {
    fn drop(&mut self) {
        let mut ours = self.ledger.services.lock().unwrap_or_else(PoisonError::into_inner);
        _ = self.ledger.set(libc::F_UNLCK, self.start, STRIDE);
        ours.remove(&self.start);
    }
}

impl Drop for VaultLock<'_> {
    fn drop(&mut self) {
        _ = self.0.set(libc::F_UNLCK, VAULT, 1);
    }
}

/// A file has room for 2^54 services. Those of the IP connection manager all fit; others are folded.
fn service_start(service_id: u64) -> i64 {
    const BITS: u32 = 54;
    let folded = (service_id ^ (service_id >> BITS) << 32) & ((1 << BITS) - 1);
    (folded as i64 + 2) * STRIDE
}

fn lock(kind: libc::c_int, l_start: i64, l_len: i64) -> libc::flock {
    libc::flock { l_type: kind as _, l_whence: libc::SEEK_SET as _, l_start, l_len, l_pid: 0 }
}
