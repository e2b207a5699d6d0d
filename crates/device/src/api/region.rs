//! Memory regions: those that own their memory, and those over memory that the caller vouches for.

#![allow(unsafe_code)]

use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use smallvec::SmallVec;
use veroce_proto::{Access, Remote, Sge, Violation};

use crate::engine::{Entry, Grant, Region, User};
use crate::memory::{self, Buffer, Unmapped};
use crate::{Error, ProtectionDomain, limits};

/// The most bytes that a program copies to or from a region while shards wait.
const PIECE: usize = 64 << 10;

/// Registered memory, which the region owns.
///
/// A peer may change it at any time, so it is read and written by copying. Dropping the region closes it to
/// peers at once, and frees it only when no request names it any more.
#[derive(Debug)]
pub struct MemoryRegion {
    domain: ProtectionDomain,
    key: u32,
    grant: Grant,
    region: Arc<Region>,
}

/// A registration of memory that something else owns. Nothing touches the memory once this is dropped.
#[derive(Debug)]
pub struct ForeignRegion {
    domain: ProtectionDomain,
    key: u32,
}

impl ProtectionDomain {
    /// Makes a region of `len` zero bytes, aligned to a page.
    ///
    /// Its pages are brought in at once, unless it has `ON_DEMAND` or the process would then have over 256 MiB of such.
    pub fn allocate(&self, len: usize, access: Access) -> Result<MemoryRegion, Error> {
        let buffer =
            if access.contains(Access::ON_DEMAND) { Buffer::new(len) } else { Buffer::populated(len) }?;
        let grant = self.grant(buffer.address(), len, buffer.address() as u64, access)?;
        let region = Region::new(&grant, Some(buffer));
        let key = self.add_region(&Entry::region(grant, Arc::clone(&region)))?;
        Ok(MemoryRegion { domain: self.clone(), key, grant, region })
    }

    /// Registers `len` bytes at `start`, which requests will know as `iova`.
    ///
    /// # Safety
    /// The memory must stay mapped until the region is dropped, and the caller must allow for the device's
    /// reading it, and writing it if `access` has `LOCAL_WRITE`, at any time until then. With `ON_DEMAND` it
    /// need not be mapped, and that holds for whatever is mapped there at the time.
    pub unsafe fn register(
        &self,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<ForeignRegion, Error> {
        let grant = self.foreign_grant(start, len, iova, access)?;
        let key = self.add_region(&Entry::region(grant, Region::new(&grant, None)))?;
        Ok(ForeignRegion { domain: self.clone(), key })
    }

    /// Makes a region with no memory and only an lkey: at any address it reads as zeros, and discards what is written.
    pub fn null_region(&self) -> Result<ForeignRegion, Error> {
        let key = self.add_region(&Entry::null_region(self.id())?)?;
        Ok(ForeignRegion { domain: self.clone(), key })
    }

    /// Checks that `sge` is within an on-demand region that has `access`, and brings in its pages if `populate`.
    #[doc(hidden)]
    pub fn prefetch(&self, sge: Sge, access: Access, populate: bool) -> Result<(), Error> {
        let (user, engine) = (User { domain: self.id(), ..User::default() }, self.device().lock()?);
        let locate = |access| engine.resources.keys.locate(&user, sge.lkey, sge.address, sge.len, access);
        let found = locate(Access::ON_DEMAND).and_then(|_| locate(access));
        let pages = engine.resources.keys.with_pages(sge.lkey, Arc::clone);
        drop(engine);
        let place = found
            .map_err(|fault| Error::Prefetch(Violation::new(sge.lkey, sge.address, sge.len.into(), fault)))?;
        let bytes = place.address..place.address + if populate { place.len.into() } else { 0 };
        pages.map_or(Ok(()), |pages| pages.bring_in(&bytes, access.contains(Access::LOCAL_WRITE)))
    }

    fn add_region(&self, entry: &Entry) -> Result<u32, Error> {
        let mut engine = self.device().lock_alive()?;
        limits::make_room("memory regions", engine.resources.keys.regions(), self.device().limits().regions)?;
        engine.add_key(entry)
    }

    fn foreign_grant(&self, start: *mut u8, len: usize, iova: u64, access: Access) -> Result<Grant, Error> {
        let grant = self.grant(start.expose_provenance(), len, iova, access)?;
        if !access.contains(Access::ON_DEMAND) {
            return memory::check_mapped(start.addr(), len, access.contains(Access::LOCAL_WRITE))
                .map(|()| grant);
        }
        let usable = memory::on_demand(grant.host..grant.host + grant.len);
        let iova = grant.iova + (usable.start - grant.host);
        Ok(Grant { iova, host: usable.start, len: usable.end - usable.start, ..grant })
    }

    fn grant(&self, host: usize, len: usize, iova: u64, access: Access) -> Result<Grant, Error> {
        if access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC)
            && !access.contains(Access::LOCAL_WRITE)
        {
            return Err(Error::invalid("REMOTE_WRITE and REMOTE_ATOMIC access need LOCAL_WRITE too"));
        }
        let iova = if access.contains(Access::ZERO_BASED) { 0 } else { iova };
        if iova.checked_add(len as u64).is_none() {
            return Err(Error::invalid("the region's addresses wrap past 2^64"));
        }
        let writable = access.contains(Access::LOCAL_WRITE);
        let end = host.checked_add(len).ok_or(Error::Unmapped { address: host, len, writable })?;
        if access.contains(Access::FLUSH_PERSISTENT) {
            memory::persistence::check_file_backed(host as u64..end as u64)?;
        }
        Ok(Grant { domain: self.id(), access, iova, len: len as u64, host: host as u64 })
    }
}

impl MemoryRegion {
    /// Its bytes.
    pub fn len(&self) -> usize {
        self.grant.len as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.grant.len == 0
    }

    /// Its lkey, which is also its rkey.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Part of it, for a local request. A range that is not within it fails the request.
    #[inline]
    pub fn sge(&self, range: impl RangeBounds<usize>) -> Sge {
        let (start, len) = self.resolve(range);
        // A length that does not fit is too long for any message, and is refused as that.
        Sge { address: self.remote(start).address, len: len.try_into().unwrap_or(u32::MAX), lkey: self.key }
    }

    /// What a peer needs to reach it from `offset` on.
    #[inline]
    pub fn remote(&self, offset: usize) -> Remote {
        Remote { address: self.grant.iova, rkey: self.key }.offset(offset as u64)
    }

    /// Copies from it, at `offset`.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> Result<(), Error> {
        memory::fault_in_to_write(out);
        self.touch(offset, out.len(), false, |address, piece| {
            // SAFETY: `touch` holds the locks, and has checked that the bytes are within our own buffer.
            unsafe { memory::load(address, &mut out[piece]) }
        })
    }

    /// Copies to it, at `offset`.
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        memory::fault_in(bytes);
        self.touch(offset, bytes.len(), true, |address, piece| {
            // SAFETY: `touch` holds the locks, and has checked that the bytes are within our own buffer.
            unsafe { memory::store(address, &bytes[piece]) }
        })
    }

    /// Sets part of it to one value.
    pub fn fill(&self, range: impl RangeBounds<usize>, byte: u8) -> Result<(), Error> {
        let (start, len) = self.resolve(range);
        // SAFETY: `touch` holds the locks, and has checked that the bytes are within our own buffer.
        self.touch(start, len, true, |address, piece| unsafe { memory::fill(address, piece.len(), byte) })
    }

    /// A copy of part of it.
    pub fn to_vec(&self, range: impl RangeBounds<usize>) -> Result<Vec<u8>, Error> {
        let (start, len) = self.resolve(range);
        self.check_range(start, len)?;
        let mut bytes = vec![0; len];
        self.read(start, &mut bytes).map(|()| bytes)
    }

    /// The start and the length of a range. One that runs backwards is too long for anything.
    #[inline]
    fn resolve(&self, range: impl RangeBounds<usize>) -> (usize, usize) {
        let start = match range.start_bound() {
            Bound::Included(start) => *start,
            Bound::Excluded(before) => before.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(last) => last.saturating_add(1),
            Bound::Excluded(end) => *end,
            Bound::Unbounded => self.len(),
        };
        (start, end.checked_sub(start).unwrap_or(usize::MAX))
    }

    #[inline]
    fn check_range(&self, offset: usize, len: usize) -> Result<(), Error> {
        if offset.checked_add(len).is_none_or(|end| end > self.len()) {
            return Err(Error::invalid(format!(
                "{len} bytes at offset {offset} are not within the region's {}",
                self.len()
            )));
        }
        if self.domain.device().shared().is_inherited() { Err(Error::Forked) } else { Ok(()) }
    }

    /// Gives `access` each piece: its address here, and its place among the `len` bytes.
    #[inline]
    fn touch(
        &self,
        offset: usize,
        len: usize,
        is_write: bool,
        mut access: impl FnMut(u64, Range<usize>) -> Result<(), Unmapped>,
    ) -> Result<(), Error> {
        self.check_range(offset, len)?;
        let address = self.grant.host as usize + offset;
        // Pages are brought in before any lock is taken. One that was in may have gone, but for less than a piece,
        // making sure would cost more than the faults could.
        let bytes = address as u64..(address + len) as u64;
        match &self.region.pages {
            Some(pages) if len >= PIECE || !pages.are_in(&bytes, is_write) => {
                _ = pages.bring_in(&bytes, is_write)
            }
            None if len >= PIECE => _ = memory::check_mapped(address, len, is_write),
            _ => {}
        }
        let writable = self.grant.access.contains(Access::LOCAL_WRITE);
        (0..len).step_by(PIECE).try_for_each(|at| {
            self.exclusively(|| access((address + at) as u64, at..len.min(at + PIECE)))?
                .map_err(|Unmapped| Error::Unmapped { address, len, writable })
        })
    }

    /// Keeps `work` apart from the device's own accesses, by the locks of only those shards that have made any.
    #[inline]
    fn exclusively<R>(&self, work: impl FnOnce() -> R) -> Result<R, Error> {
        let mut locked = 0;
        loop {
            let mut engines = SmallVec::<[_; 2]>::new();
            for shard in self.domain.device().shards().iter().filter(|shard| locked & 1 << shard.index != 0) {
                engines.push(shard.lock_politely()?);
            }
            let users = self.region.users();
            if *users == locked {
                return Ok(work());
            }
            locked = *users;
        }
    }
}

impl Drop for MemoryRegion {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.domain.device().lock() {
            engine.in_all_shards(|engine| engine.retire_region(self.key));
        }
    }
}

impl ForeignRegion {
    /// Its lkey, which is also its rkey.
    pub fn key(&self) -> u32 {
        self.key
    }

    /// Whether memory windows are bound to it. Dropping it would close them.
    pub fn has_windows(&self) -> bool {
        self.domain.device().lock().is_ok_and(|engine| engine.resources.keys.has_windows(self.key))
    }

    /// Changes its domain, its memory and its rights, and keeps its key. An error changes nothing.
    ///
    /// # Safety
    /// As for [`ProtectionDomain::register`].
    pub unsafe fn reregister(
        &mut self,
        domain: &ProtectionDomain,
        start: *mut u8,
        len: usize,
        iova: u64,
        access: Access,
    ) -> Result<(), Error> {
        self.domain.device().check_owns(domain.device(), "protection domain")?;
        let grant = domain.foreign_grant(start, len, iova, access)?;
        let mut engine = domain.device().lock()?;
        if engine.resources.keys.has_windows(self.key) {
            return Err(Error::WindowsBound);
        }
        engine.check(|checker, engine| checker.before_deregistering(engine, self.key));
        let entry = Entry::region(grant, Region::new(&grant, None));
        engine.in_all_shards(|engine| engine.resources.keys.insert(self.key, &entry));
        drop(engine);
        self.domain = domain.clone();
        Ok(())
    }
}

impl Drop for ForeignRegion {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.domain.device().lock() {
            engine.check(|checker, engine| checker.before_deregistering(engine, self.key));
            engine.remove_key(self.key);
        }
    }
}
