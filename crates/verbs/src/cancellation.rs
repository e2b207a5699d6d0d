//! `pthread_cancel`. Programs cancel a thread that waits for an event, and expect no other verb to be a
//! cancellation point, though ours make system calls with locks held.

use std::ffi::c_int;

use crate::errno::{Errno, Result};

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    fn pthread_setcancelstate(state: c_int, old: *mut c_int) -> c_int;
}

// Cancellation unwinds the stack, which the libc crate's declaration rules out.
unsafe extern "C-unwind" {
    fn poll(descriptors: *mut libc::pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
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

/// Gives what `take` finds, waiting for `fd` as a `read` of it would: not at all if the program made it
/// non-blocking, and only until a signal handler that does not ask for a restart.
///
/// The wait is a cancellation point, so the caller is `extern "C-unwind"` and holds nothing to drop.
pub fn wait_for<T>(fd: c_int, mut take: impl FnMut() -> Option<T>) -> Result<T> {
    loop {
        if let Some(found) = deferred(&mut take) {
            return Ok(found);
        }
        // SAFETY: F_GETFL takes no argument.
        match unsafe { libc::fcntl(fd, libc::F_GETFL) } {
            -1 => return Err(Errno::last()),
            flags if flags & libc::O_NONBLOCK != 0 => return Err(Errno(libc::EAGAIN)),
            _ => {}
        }
        // SAFETY: it is given one valid entry.
        if unsafe { poll(&mut libc::pollfd { fd, events: libc::POLLIN, revents: 0 }, 1, -1) } < 0 {
            let errno = Errno::last();
            if errno != Errno(libc::EINTR) || !every_handler_restarts() {
                return Err(errno);
            }
        }
    }
}

/// `poll` never restarts, and does not say which signal came. Those that report a fault cannot have.
fn every_handler_restarts() -> bool {
    let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];
    (1..=libc::SIGRTMAX()).filter(|signal| !faults.contains(signal)).all(|signal| {
        // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills it.
        let action = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            action
        };
        [libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction)
            || action.sa_flags & libc::SA_RESTART != 0
    })
}
