//! `pthread_cancel`. Programs cancel a thread that waits for an event, and expect no other verb to be a
//! cancellation point, though ours make system calls with locks held.

use std::ffi::c_int;

use crate::errno::{Errno, Result, keeping_errno};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

// Cancellation unwinds the stack, which the libc crate's declaration rules out.
unsafe extern "C-unwind" {
    fn recv(fd: c_int, bytes: *mut u8, len: usize, flags: c_int) -> isize;
}

/// Runs `call` with cancellation put off.
#[inline]
pub fn deferred<T>(call: impl FnOnce() -> T) -> T {
    let mut old = 0;
    // SAFETY: `old` is a valid place for the old state.
    unsafe { pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old) };
    let outcome = call();
    // SAFETY: as above.
    unsafe { pthread_setcancelstate(old, &mut old) };
    outcome
}

/// Gives what `take` finds, waiting for `fd`, which is a `Readiness`, as a `read` of it would: not at all if the program made it
/// non-blocking, and only until a signal handler that does not ask for a restart.
///
/// The wait is a cancellation point, so the caller is `extern "C-unwind"` and holds nothing to drop.
pub fn wait_for<T>(fd: c_int, mut take: impl FnMut() -> Option<T>) -> Result<T> {
    loop {
        if let Some(found) = keeping_errno(|| deferred(&mut take)) {
            return Ok(found);
        }
        // SAFETY: it is given room for one byte.
        if unsafe { recv(fd, &mut 0, 1, libc::MSG_PEEK) } < 0 {
            return Err(Errno::last());
        }
    }
}
