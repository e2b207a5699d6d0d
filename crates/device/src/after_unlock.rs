//! Work that may block, put off by a thread that holds a shard's lock until it lets go: reports, backtraces, pcap writes,
//! waits for a full socket, probes, leaving a multicast group, freeing a region and starting a stand-in.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// Of two jobs with the same key, only the later is done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Key {
    /// The address of a capture's sink.
    Capture(usize),
    Wait,
}

type Job = (Option<Key>, Box<dyn FnOnce()>);

/// The threads that have jobs. Each unlock reads it, which is cheaper than a shared library's thread-local storage.
static THREADS: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// It has no destructor, which would run before the exit handlers that need it. Each run leaves it with no memory.
    static JOBS: ManuallyDrop<RefCell<Vec<Job>>> = const { ManuallyDrop::new(RefCell::new(Vec::new())) };
    /// An exit from a signal handler must not wait for the job that it interrupted.
    static IS_RUNNING: Cell<bool> = const { Cell::new(false) };
}

#[cold]
pub(crate) fn schedule(key: Option<Key>, job: impl FnOnce() + 'static) {
    JOBS.with(|jobs| {
        // Only an exit from a signal handler finds it in use.
        let Ok(mut jobs) = jobs.try_borrow_mut() else { return };
        THREADS.fetch_add(jobs.is_empty().into(), Relaxed);
        jobs.retain(|(other, _)| key.is_none() || *other != key);
        jobs.push((key, Box::new(job)));
    });
}

/// Whether the calling thread has any.
#[inline]
pub(crate) fn has_jobs() -> bool {
    THREADS.load(Relaxed) > 0 && JOBS.with(|jobs| jobs.try_borrow().is_ok_and(|it| !it.is_empty()))
}

/// Whether the calling thread has any, or is inside one.
pub(crate) fn is_busy() -> bool {
    has_jobs() || IS_RUNNING.get()
}

/// The calling thread has let go of its last shard.
#[inline]
pub(crate) fn run() {
    if has_jobs() {
        run_each();
    }
}

#[cold]
fn run_each() {
    if !IS_RUNNING.replace(true) {
        while has_jobs() {
            let jobs = JOBS.with(|jobs| jobs.take());
            THREADS.fetch_sub(1, Relaxed);
            jobs.into_iter().for_each(|(_, job)| job());
        }
        IS_RUNNING.set(false);
    }
}
