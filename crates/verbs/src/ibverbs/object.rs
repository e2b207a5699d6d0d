//! The life of an object that a program holds: its C header, its users, and the events that point to it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use crate::abi::ibv_context;
use crate::errno::{Errno, Result};
use crate::explain::invalid;

/// Gives a `#[repr(C)]` structure, whose first field `c` starts with the C structure, its ways to and
/// from the program's pointer. `c` is an `UnsafeCell` if the program or we write to it later.
///
/// With `identity`, which is then a field of it, it can also be found in the way that the kernel would find it.
macro_rules! object {
    ($object:ident starts with $header:ty, identity) => {
        object!($object starts with $header);

        impl $object {
            /// Fails for null, and with ENOENT if the header no longer has its context and handle.
            ///
            /// # Safety
            /// `pointer` is null, or as for `of`.
            pub unsafe fn named<'a>(verb: &str, pointer: *mut $header) -> $crate::errno::Result<&'a Self> {
                if pointer.is_null() {
                    return Err($crate::explain::invalid(verb, concat!("the ", stringify!($header), " is null")));
                }
                // SAFETY: the caller's promise.
                let (object, context, handle) = unsafe { (Self::of(pointer), (*pointer).context, (*pointer).handle) };
                object.identity.check(verb, stringify!($header), context, handle).map(|()| object)
            }
        }
    };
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
                $crate::check::on_create(Box::into_raw(Box::new(self)).cast(), stringify!($header))
            }

            /// # Safety
            /// As for `of`, and nothing uses the object any more.
            unsafe fn free(pointer: *mut $header) {
                // SAFETY: the caller's promise.
                unsafe {
                    match $crate::check::on_free(pointer) {
                        true => pointer.cast::<Self>().drop_in_place(),
                        false => drop(Box::from_raw(pointer.cast::<Self>())),
                    }
                }
            }
        }
    };
}
pub(super) use object;

/// The context and the handle that an object was made with. They are all that the kernel would be told of it.
#[derive(Clone, Copy)]
pub struct Identity {
    pub context: *mut ibv_context,
    pub handle: u32,
}

impl Identity {
    pub fn check(&self, verb: &str, header: &str, context: *mut ibv_context, handle: u32) -> Result<()> {
        if (context, handle) == (self.context, self.handle) {
            return Ok(());
        }
        let help = "leave those fields alone, and look for a stray write or a use after free";
        invalid(verb, format_args!("the {header} no longer has its context and handle\nhelp: {help}"));
        Err(Errno(libc::ENOENT))
    }
}

/// Handles belong to their context, so the kernel finds no object of another, even of the same device.
pub fn require_context(
    verb: &str,
    what: &str,
    its: *mut ibv_context,
    wanted: *mut ibv_context,
) -> Result<()> {
    if its == wanted {
        return Ok(());
    }
    Err(invalid(verb, format_args!("the {what} belongs to another context\nhelp: {ONE_CONTEXT}")))
}

pub const ONE_CONTEXT: &str = "make all of them from one ibv_context; with librdmacm, that is id->verbs";

/// Counts the objects that depend on one, each of which keeps a clone.
#[derive(Clone, Default)]
pub struct Users(Arc<()>);

impl Users {
    pub fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }

    pub fn require_none(&self) -> Result<()> {
        if self.count() == 0 { Ok(()) } else { Err(Errno::BUSY) }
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
    /// rdma-core compares totals, so an event may be acknowledged before it is taken.
    count: Mutex<i64>,
    fell: Condvar,
    is_awaited: AtomicBool,
}

impl Unacknowledged {
    pub fn acknowledge(&self, events: u32) {
        let mut count = lock(&self.count);
        *count = count.saturating_sub(events.into());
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
    pub fn withdraw(&self, verb: &'static str) {
        let address = lock(&self.directory.0).remove(&self.handle.into()).map_or(0, |(address, _)| address);
        let events = &self.unacknowledged;
        events.is_awaited.store(true, Relaxed);
        if !crate::check::wait_for_acknowledgments(address, (&events.fell, lock(&events.count)), |count| {
            (*count).try_into().unwrap_or(0)
        }) {
            // The program may yet acknowledge them.
            std::mem::forget(Arc::clone(events));
        }
        if *lock(&events.count) < 0 {
            let text = "more events were acknowledged than taken, so libibverbs would wait here for ever";
            crate::check::report_unportable(verb, text, "acknowledge each event once");
        }
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
