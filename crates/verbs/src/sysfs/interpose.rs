//! libc's functions that take a path. Each passes its call on, unless the path is one of ours.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::fs::File;
use std::os::fd::{FromRawFd, IntoRawFd};
use std::os::unix::fs::FileExt;

use super::{Node, lookup};
use crate::cancellation::deferred;
use crate::errno::{Errno, Result, or_null};

/// Calls the definition of a function that ours hides.
macro_rules! next {
    ($name:ident($($argument:ident: $type:ty),*) -> $output:ty) => {{
        use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
        static NEXT: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(std::ptr::null_mut());
        if NEXT.load(Relaxed).is_null() {
            NEXT.store(libc::dlsym(libc::RTLD_NEXT, concat!(stringify!($name), "\0").as_ptr().cast()), Relaxed);
        }
        // Some are cancellation points, and so unwind.
        type Next = Option<unsafe extern "C-unwind" fn($($type),*) -> $output>;
        let next = std::mem::transmute::<*mut std::ffi::c_void, Next>(NEXT.load(Relaxed));
        next.expect(concat!("libc has ", stringify!($name)))($($argument),*)
    }};
}
pub(super) use next;

impl Node {
    /// A real file of the same kind and permissions.
    pub(super) fn stand_in(&self) -> &'static CStr {
        match self {
            Self::Directory(_) => c"/",
            Self::File(_) => c"/proc/version",
            Self::CharacterDevice => c"/dev/null",
        }
    }
}

/// Functions that ask about a file, and are answered about its stand-in.
macro_rules! questions {
    ($($name:ident($($argument:ident: $type:ty),*) about $path:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the caller keeps libc's contract, and a stand-in is a valid path.
            unsafe {
                let $path = lookup($path).map_or($path, |node| node.stand_in().as_ptr());
                next!($name($($argument: $type),*) -> c_int)
            }
        }
    )*};
}

questions! {
    access(path: *const c_char, mode: c_int) about path;
    stat(path: *const c_char, found: *mut c_void) about path;
    stat64(path: *const c_char, found: *mut c_void) about path;
    lstat(path: *const c_char, found: *mut c_void) about path;
    lstat64(path: *const c_char, found: *mut c_void) about path;
    statx(at: c_int, path: *const c_char, flags: c_int, mask: c_uint, found: *mut c_void) about path;
}

/// `stat`, as programs built before glibc 2.33 call it. A later glibc hides its own from `dlsym`.
macro_rules! old_stats {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(_version: c_int, path: *const c_char, found: *mut libc::stat) -> c_int {
            // SAFETY: the caller keeps libc's contract, and a 64-bit target has one `struct stat`.
            unsafe {
                let path = lookup(path).map_or(path, |node| node.stand_in().as_ptr());
                libc::fstatat(libc::AT_FDCWD, path, found, 0)
            }
        }
    )*};
}
old_stats!(__xstat __xstat64);

macro_rules! opens {
    ($($open:ident $fopen:ident;)*) => {$(
        // `open` is variadic, but our targets pass its `mode` as they would any argument.
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int {
            // SAFETY: the caller keeps libc's contract.
            unsafe {
                if let Some(opened) = open_ours(path, flags & libc::O_ACCMODE == libc::O_RDONLY) {
                    return opened.map_err(Errno::set).unwrap_or(-1);
                }
                next!($open(path: *const c_char, flags: c_int, mode: c_uint) -> c_int)
            }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE {
            // SAFETY: the caller keeps libc's contract.
            unsafe {
                if let Some(opened) = open_ours(path, *mode as u8 == b'r') {
                    return or_null(|| Ok(libc::fdopen(opened?, mode)));
                }
                next!($fopen(path: *const c_char, mode: *const c_char) -> *mut libc::FILE)
            }
        }
    )*};
}
opens! {
    open fopen;
    open64 fopen64;
}

/// A descriptor that reads as our file at `path`, if there is one.
unsafe fn open_ours(path: *const c_char, read_only: bool) -> Option<Result<c_int>> {
    // SAFETY: the caller passes null or a C string.
    let Node::File(text) = (unsafe { lookup(path) })? else { return None };
    Some(if read_only { deferred(|| file_holding(&text)) } else { Err(Errno(libc::EACCES)) })
}

fn file_holding(text: &str) -> Result<c_int> {
    // SAFETY: the name is a C string, and a new descriptor has no other owner.
    let file = match unsafe { libc::memfd_create(c"veroce-sysfs".as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => return Err(Errno::last()),
        // SAFETY: as above.
        fd => unsafe { File::from_raw_fd(fd) },
    };
    file.write_all_at(text.as_bytes(), 0)?;
    Ok(file.into_raw_fd())
}
