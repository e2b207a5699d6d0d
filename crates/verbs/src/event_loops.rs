//! `epoll_wait` and `epoll_pwait`, so that a busy event loop receives its own packets. Otherwise each message would wake
//! the progress thread, and that would wake the loop. The call itself is passed on as it came.

use std::ffi::c_int;

use libc::{epoll_event, sigset_t};
use veroce_device::Device;

use crate::cancellation;
use crate::errno::keeping_errno;
use crate::export::next;

/// It makes no system call for a thread that takes no completion events.
fn before_waiting(epoll: c_int, timeout: c_int) {
    keeping_errno(|| cancellation::deferred(|| Device::before_event_loop_waits(epoll, timeout != 0)));
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_wait(
    epoll: c_int,
    events: *mut epoll_event,
    most: c_int,
    timeout: c_int,
) -> c_int {
    before_waiting(epoll, timeout);
    // SAFETY: the caller keeps libc's contract.
    unsafe { next!(epoll_wait(epoll: c_int, events: *mut epoll_event, most: c_int, timeout: c_int) -> c_int) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_pwait(
    epoll: c_int,
    events: *mut epoll_event,
    most: c_int,
    timeout: c_int,
    mask: *const sigset_t,
) -> c_int {
    before_waiting(epoll, timeout);
    // SAFETY: the caller keeps libc's contract.
    unsafe {
        next!(epoll_pwait(epoll: c_int, events: *mut epoll_event, most: c_int, timeout: c_int, mask: *const sigset_t) -> c_int)
    }
}
