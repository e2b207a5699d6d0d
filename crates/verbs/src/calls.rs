//! The start of every verb that `--fail` can name or `--check` can blame.

use std::ffi::c_int;
use std::sync::Once;

use veroce_device::testing;

use crate::cancellation::{deferred, wait_for};
use crate::errno::{Errno, Result, keeping_errno};

/// Fails if a rule says that this call does.
#[inline]
pub fn enter(verb: &'static str) -> Result<()> {
    if testing::watches_calls() { enter_watched(verb) } else { Ok(()) }
}

/// [`wait_for`], as a verb.
pub fn wait_in<T>(verb: &'static str, fd: c_int, take: impl FnMut() -> Option<T>) -> Result<T> {
    if testing::watches_calls() {
        keeping_errno(|| deferred(|| enter_watched(verb)))?;
    }
    wait_for(fd, take)
}

#[inline(never)]
fn enter_watched(verb: &'static str) -> Result<()> {
    static START: Once = Once::new();
    START.call_once(|| {
        // Settings that cannot be read are reported when the devices are listed.
        testing::start(&veroce_device::settings::load(None).unwrap_or_default());
        extern "C" fn note_unused_rules() {
            testing::note_unused_rules();
        }
        // SAFETY: the library is never unloaded.
        unsafe { libc::atexit(note_unused_rules) };
    });
    testing::enter(verb).map_or(Ok(()), |errno| Err(Errno(errno)))
}
