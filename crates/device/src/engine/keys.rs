//! The key table: which memory each lkey and rkey opens, to whom, and for what.
//!
//! Each shard has a copy, so that checking a key takes no lock but the shard's own.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::FxHashMap;
use veroce_proto::{Access, Bind, Fault, MAX_MESSAGE, Place};
use veroce_wire::Qpn;

use super::windows::{Binding, Window, WindowState, rebind};
use crate::memory::{Buffer, Pages};
use crate::{Error, WindowType, after_unlock};

/// A window's key changes in its low byte as it is bound. The rest names the entry.
const TAG_BITS: u32 = 8;

/// A protection domain's number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct DomainId(pub u64);

/// What a key opens.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Grant {
    pub domain: DomainId,
    pub access: Access,
    /// The address of the first byte, as requests name it.
    pub iova: u64,
    pub len: u64,
    /// The address of the first byte in this process.
    pub host: u64,
}

impl Grant {
    #[inline]
    fn host_address(&self, address: u64, len: u64) -> Result<u64, Fault> {
        let offset =
            address.checked_sub(self.iova).filter(|offset| *offset <= self.len && len <= self.len - offset);
        offset.map(|offset| self.host + offset).ok_or(Fault::Bounds { start: self.iova, len: self.len })
    }
}

/// What the copies of a region's entry have in common.
#[derive(Debug, Default)]
pub(crate) struct Region {
    pub(super) windows: AtomicU32,
    /// A bit for each shard that has ever accessed it, if it owns its memory.
    users: Mutex<u32>,
    buffer: Option<Buffer>,
    /// If it is sparse: its pages were not brought in when it was registered.
    pub pages: Option<Arc<Pages>>,
}

impl Region {
    /// `buffer` is its memory, if it owns that.
    pub fn new(grant: &Grant, buffer: Option<Buffer>) -> Arc<Self> {
        let is_sparse =
            buffer.as_ref().map_or(grant.access.contains(Access::ON_DEMAND), |it| !it.is_populated());
        let pages =
            (is_sparse && grant.len > 0).then(|| Arc::new(Pages::new(grant.host..grant.host + grant.len)));
        Arc::new(Self { buffer, pages, ..Self::default() })
    }

    /// No further shard accesses the memory while this is held.
    pub fn users(&self) -> MutexGuard<'_, u32> {
        self.users.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn add_user(&self, shard: usize) {
        if self.buffer.is_some() {
            *self.users() |= 1 << shard;
        }
    }
}

#[derive(Clone, Debug)]
enum Holder {
    Region {
        region: Arc<Region>,
        /// This shard is among its users.
        is_user: Cell<bool>,
    },
    Window(Arc<Window>),
    /// A null region: room for the longest message in zeros, and then as much again that nothing reads.
    Null(Arc<Buffer>),
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    /// A window's first.
    key: u32,
    /// Of a window's, only the domain counts.
    grant: Grant,
    holder: Holder,
}

impl Entry {
    pub fn region(grant: Grant, region: Arc<Region>) -> Self {
        Self { key: 0, grant, holder: Holder::Region { region, is_user: Cell::new(false) } }
    }

    pub fn null_region(domain: DomainId) -> Result<Self, Error> {
        let grant = Grant { domain, access: Access::LOCAL_WRITE, iova: 0, len: 0, host: 0 };
        let buffer = Buffer::reserve((MAX_MESSAGE as usize).saturating_mul(2))?;
        Ok(Self { key: 0, grant, holder: Holder::Null(Arc::new(buffer)) })
    }

    pub fn window(domain: DomainId, kind: WindowType) -> Self {
        let grant = Grant { domain, access: Access::empty(), iova: 0, len: 0, host: 0 };
        Self { key: 0, grant, holder: Holder::Window(Arc::new(Window::new(kind))) }
    }

    fn is_sparse(&self) -> bool {
        matches!(&self.holder, Holder::Region { region, .. } if region.pages.is_some())
    }

    fn as_window(&self) -> Option<&Window> {
        if let Holder::Window(window) = &self.holder { Some(window) } else { None }
    }

    /// A window's state, if this is its present key.
    fn state_by<'a>(&self, window: &'a Window, key: u32) -> Result<MutexGuard<'a, WindowState>, Fault> {
        Some(window.lock()).filter(|state| state.key.unwrap_or(self.key) == key).ok_or(Fault::UnknownKey)
    }
}

/// Who is asking.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct User {
    pub qpn: Qpn,
    pub domain: DomainId,
}

#[derive(Debug, Default)]
pub(crate) struct KeyTable {
    entries: FxHashMap<u32, Entry>,
    windows: usize,
    sparse_regions: usize,
    shard: usize,
    /// The binding that the last access through a window went by. Whoever changes it waits until this lets go.
    accessed: RefCell<Option<Arc<Binding>>>,
}

impl KeyTable {
    pub fn regions(&self) -> usize {
        self.entries.len() - self.windows
    }

    pub fn windows(&self) -> usize {
        self.windows
    }

    #[inline]
    pub fn has_sparse_regions(&self) -> bool {
        self.sparse_regions > 0
    }

    /// Looks at the pages of the region that a key leads to, if that is sparse. It checks nothing.
    pub fn with_pages<R>(&self, key: u32, look: impl FnOnce(&Arc<Pages>) -> R) -> Option<R> {
        match &self.entry(key).ok()?.holder {
            Holder::Region { region, .. } => region.pages.as_ref().map(look),
            Holder::Window(window) => window.lock().bound.as_ref()?.region.pages.as_ref().map(look),
            Holder::Null(_) => None,
        }
    }

    /// The table for another shard, with the keys that are wanted.
    pub fn copy_for(&self, shard: usize, is_wanted: impl Fn(u32) -> bool) -> Self {
        let mut copy = Self { shard, ..Self::default() };
        self.entries.values().filter(|it| is_wanted(it.key)).for_each(|entry| copy.insert(entry.key, entry));
        copy
    }

    pub fn is_free(&self, key: u32) -> bool {
        key >> TAG_BITS != 0 && !self.entries.contains_key(&(key >> TAG_BITS))
    }

    /// Adds an entry under a free key, or replaces that of a foreign region with no windows.
    pub fn insert(&mut self, key: u32, entry: &Entry) {
        let entry = Entry { key, ..entry.clone() };
        match &entry.holder {
            Holder::Region { is_user, .. } => is_user.set(false),
            Holder::Window(_) => self.windows += 1,
            Holder::Null(_) => {}
        }
        self.sparse_regions += usize::from(entry.is_sparse());
        let former = self.entries.insert(key >> TAG_BITS, entry);
        self.sparse_regions -= usize::from(former.is_some_and(|it| it.is_sparse()));
    }

    pub fn has_windows(&self, key: u32) -> bool {
        let holder = self.entries.get(&(key >> TAG_BITS)).map(|entry| &entry.holder);
        matches!(holder, Some(Holder::Region { region, .. }) if region.windows.load(Relaxed) > 0)
    }

    /// Closes a region to every peer, through its windows too.
    pub fn revoke(&mut self, key: u32) {
        if self.has_windows(key) {
            self.unbind_where(|binding, _| binding.lkey == key);
        }
        if let Some(entry) = self.entries.get_mut(&(key >> TAG_BITS)) {
            entry.grant.access &= Access::LOCAL_WRITE;
        }
    }

    pub fn remove(&mut self, key: u32) {
        self.revoke(key);
        let entry = self.entries.remove(&(key >> TAG_BITS));
        self.sparse_regions -= usize::from(entry.as_ref().is_some_and(Entry::is_sparse));
        match entry.map(|entry| entry.holder) {
            Some(Holder::Window(window)) => {
                self.end_access();
                rebind(window.lock(), None);
                self.windows -= 1;
            }
            Some(Holder::Region { region, .. }) if region.buffer.is_none() => {}
            // This may be the last hold on its memory, and unmapping takes long.
            Some(holder) => after_unlock::schedule(None, move || drop(holder)),
            None => {}
        }
    }

    /// Closes the type 2 windows that a QP bound, as it goes.
    pub fn forget_qp(&mut self, qpn: Qpn) {
        if self.windows > 0 {
            self.unbind_where(|binding, kind| kind == WindowType::Two && binding.qp == qpn);
        }
    }

    fn unbind_where(&self, matches: impl Fn(&Binding, WindowType) -> bool) {
        self.end_access();
        for window in self.entries.values().filter_map(Entry::as_window) {
            let state = window.lock();
            if state.bound.as_ref().is_some_and(|binding| matches(binding, window.kind)) {
                rebind(state, None);
            }
        }
    }

    /// No copy is in progress on this shard. It must be said before the shard's lock is let go or another is waited for.
    #[inline]
    pub fn end_access(&self) {
        if self.accessed.borrow().is_some() {
            self.accessed.take();
        }
    }

    #[inline]
    fn entry(&self, key: u32) -> Result<&Entry, Fault> {
        self.entries.get(&(key >> TAG_BITS)).ok_or(Fault::UnknownKey)
    }

    #[inline]
    pub fn locate(
        &self,
        user: &User,
        key: u32,
        address: u64,
        len: u32,
        access: Access,
    ) -> Result<Place, Fault> {
        let (grant, holder) = self.permit(user, key, access)?;
        let address = match holder {
            Holder::Null(buffer) if len <= MAX_MESSAGE => {
                buffer.address() as u64 + if access.is_empty() { 0 } else { MAX_MESSAGE.into() }
            }
            _ => grant.host_address(address, len.into())?,
        };
        Ok(Place { address, len })
    }

    /// Where a Flush's range is in this process, or with none all that its key opens.
    pub fn locate_flush(
        &self,
        user: &User,
        rkey: u32,
        range: Option<(u64, u32)>,
        placement: Access,
    ) -> Result<Range<u64>, Fault> {
        let (grant, _) = self.permit(user, rkey, placement)?;
        let (address, len) = range.map_or((grant.iova, grant.len), |(address, len)| (address, len.into()));
        grant.host_address(address, len).map(|start| start..start + len)
    }

    /// Checks everything but the bounds.
    #[inline]
    fn permit(&self, user: &User, key: u32, access: Access) -> Result<(Grant, &Holder), Fault> {
        let entry @ Entry { holder, .. } = self.entry(key)?;
        let grant = match holder {
            Holder::Window(window) => {
                self.enter_window(user, entry.state_by(window, key)?, window.kind, access)?
            }
            _ if entry.key != key => return Err(Fault::UnknownKey),
            Holder::Region { region, is_user } if !is_user.get() => {
                region.add_user(self.shard);
                is_user.set(true);
                entry.grant
            }
            _ => entry.grant,
        };
        if grant.domain != user.domain {
            return Err(Fault::Domain);
        }
        if !grant.access.contains(access) {
            return Err(Fault::Rights(access));
        }
        Ok((grant, holder))
    }

    #[inline(never)]
    fn enter_window(
        &self,
        user: &User,
        state: MutexGuard<'_, WindowState>,
        kind: WindowType,
        access: Access,
    ) -> Result<Grant, Fault> {
        let is_rkey = access.intersects(Access::REMOTE | Access::FLUSH);
        let binding = state.bound.clone().filter(|_| is_rkey).ok_or(Fault::UnknownKey)?;
        drop(state);
        if kind == WindowType::Two && binding.qp != user.qpn {
            return Err(Fault::Domain);
        }
        binding.region.add_user(self.shard);
        Ok(self.accessed.borrow_mut().insert(binding).grant)
    }

    pub fn bind(&mut self, user: &User, bind: &Bind) -> Result<(), Fault> {
        self.end_access();
        let entry = self.entry(bind.window)?;
        let window = entry.as_window().ok_or(Fault::Window("the key is a region's"))?;
        let mut state = window.lock();
        let opens = bind.len > 0;
        match window.kind {
            _ if entry.grant.domain != user.domain => return Err(Fault::Domain),
            WindowType::Two if state.bound.is_some() => {
                return Err(Fault::Window("a type 2 window must be invalidated before it is bound again"));
            }
            WindowType::Two if !opens => return Err(Fault::Window("a type 2 window cannot be empty")),
            WindowType::One if bind.access.contains(Access::ZERO_BASED) => {
                return Err(Fault::Window("a type 1 window cannot be zero-based"));
            }
            _ => {}
        }
        let binding = opens.then(|| self.part_of_region(user, bind)).transpose()?;
        let tag_mask = (1 << TAG_BITS) - 1;
        state.key = Some(bind.window & !tag_mask | bind.rkey & tag_mask);
        rebind(state, binding);
        Ok(())
    }

    fn part_of_region(&self, user: &User, bind: &Bind) -> Result<Binding, Fault> {
        let (grant, region) = match self.entry(bind.lkey)? {
            Entry { key, grant, holder: Holder::Region { region, .. } } if *key == bind.lkey => {
                (grant, region)
            }
            _ => return Err(Fault::UnknownKey),
        };
        let mut needed = Access::BIND_WINDOW;
        needed.set(Access::LOCAL_WRITE, bind.access.intersects(Access::REMOTE_WRITE | Access::REMOTE_ATOMIC));
        if grant.domain != user.domain {
            return Err(Fault::Domain);
        }
        if !grant.access.contains(needed) {
            return Err(Fault::Rights(needed - grant.access));
        }
        let iova = if bind.access.contains(Access::ZERO_BASED) { 0 } else { bind.address };
        let host = grant.host_address(bind.address, bind.len)?;
        let grant =
            Grant { domain: grant.domain, access: bind.access & Access::REMOTE, iova, len: bind.len, host };
        Ok(Binding { lkey: bind.lkey, region: Arc::clone(region), qp: user.qpn, grant })
    }

    /// Only the QP that bound a window, or its peer, may invalidate it.
    pub fn invalidate(&mut self, user: &User, rkey: u32) -> Result<(), Fault> {
        self.end_access();
        let entry = self.entry(rkey)?;
        let state = match entry.as_window() {
            Some(window) => Some((window.kind, entry.state_by(window, rkey)?)),
            None if entry.key == rkey => None,
            None => return Err(Fault::UnknownKey),
        };
        match state {
            _ if entry.grant.domain != user.domain => return Err(Fault::Domain),
            Some((WindowType::Two, state)) if state.bound.as_ref().is_some_and(|it| it.qp != user.qpn) => {
                return Err(Fault::Domain);
            }
            Some((WindowType::Two, state)) => rebind(state, None),
            _ => return Err(Fault::Window("only a type 2 window can be invalidated")),
        }
        Ok(())
    }
}
