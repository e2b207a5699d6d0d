//! `_exit`, with which forked workers end. A card has acknowledged a message before its program sees it, whereas our
//! acknowledgment may still be waiting for a reply to ride with.

use std::ffi::c_int;

#[unsafe(no_mangle)]
extern "C" fn _exit(status: c_int) -> ! {
    veroce_device::before_abrupt_exit();
    loop {
        // SAFETY: it takes no pointer, and does not return.
        unsafe { libc::syscall(libc::SYS_exit_group, status) };
    }
}

#[unsafe(no_mangle)]
#[allow(non_snake_case)]
extern "C" fn _Exit(status: c_int) -> ! {
    _exit(status)
}
