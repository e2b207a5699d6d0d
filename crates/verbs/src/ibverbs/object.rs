//! The life of an object that a program holds: its C header, its users, and the events that point to it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::errno::{Errno, Result};

/// Gives a `#[repr(C)]` structure, whose first field `c` starts with the C structure, its ways to and
/// from the program's pointer. `c` is an `UnsafeCell` if the program or we write to it later.
macro_rules! object {
    ($object:ident starts with $header:ty) => {
        const _: () = assert!(std::mem::offset_of!($object, c) == 0);

        impl $object {
            /// # Safety
            /// `pointer` came from `into_c`, and has not been given to `free`.
            #[inline]
            pub unsafe fn of<'a>(pointer: *mut $header) -> &'a Self {
                // SAFETY: the caller's promise.
                unsafe { &*pointer.cast() }
            }

            fn into_c(self) -> *mut $header {
                Box::into_raw(Box::new(self)).cast()
            }

            /// # Safety
            /// As for `of`, and nothing uses the object any more.
            unsafe fn free(pointer: *mut $header) {
                // SAFETY: the caller's promise.
                drop(unsafe { Box::from_raw(pointer.cast::<Self>()) });
            }
        }
    };
}
pub(super) use object;

/// Counts the objects that depend on one, each of which keeps a clone.
#[derive(Clone, Default)]
pub struct Users(Arc<()>);

impl Users {
    pub fn require_none(&self) -> Result<()> {
        if Arc::strong_count(&self.0) == 1 { Ok(()) } else { Err(Errno::BUSY) }
    }
}

/// A number for an object's `handle` field. It starts at 1, since an event's tag of 0 means the port.
pub fn new_handle() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// The events that a program has taken and not yet acknowledged. Each holds a pointer to the object, so
/// destroying the object waits for them, as it does in rdma-core.
#[derive(Default)]
pub struct Unacknowledged {
    count: Mutex<u32>,
    fell: Condvar,
    is_awaited: AtomicBool,
}

impl Unacknowledged {
    pub fn acknowledge(&self, events: u32) {
        let mut count = lock(&self.count);
        *count = count.saturating_sub(events);
        // A notification is a system call.
        if self.is_awaited.load(Relaxed) {
            self.fell.notify_all();
        }
    }
}

/// The objects of one context that events can name, by their handles. The device knows those as tags.
#[derive(Clone, Default)]
pub struct Directory(Arc<Mutex<HashMap<u64, Published>>>);

type Published = (usize, Arc<Unacknowledged>);

/// An object's place in a [`Directory`].
pub struct Entry {
    directory: Directory,
    pub handle: u32,
    pub unacknowledged: Arc<Unacknowledged>,
}

impl Directory {
    pub fn entry(&self) -> Entry {
        Entry { directory: self.clone(), handle: new_handle(), unacknowledged: Arc::default() }
    }

    /// The address of the object with this tag, which then lives until the event is acknowledged.
    pub fn claim(&self, tag: u64) -> Option<usize> {
        lock(&self.0).get(&tag).map(|(address, unacknowledged)| {
            *lock(&unacknowledged.count) += 1;
            *address
        })
    }
}

impl Entry {
    pub fn publish<T>(&self, object: *mut T) {
        let entry = (object.expose_provenance(), Arc::clone(&self.unacknowledged));
        lock(&self.directory.0).insert(self.handle.into(), entry);
    }

    /// Returns once no event points to the object.
    pub fn withdraw(&self) {
        lock(&self.directory.0).remove(&self.handle.into());
        let events = &self.unacknowledged;
        events.is_awaited.store(true, Relaxed);
        drop(events.fell.wait_while(lock(&events.count), |count| *count > 0));
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
