//! libc's functions that take or give a path. Each passes its call on, with the path redirected if it is ours.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_long, c_uint, c_void};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::ptr;

use libc::{AT_FDCWD, DIR, FILE, glob_t};

use super::{Purpose, may_be_ours, redirect, tree};
use crate::errno::Errno;
use crate::export::next;

/// Calls `call` with `path` or with where it leads instead, or gives `None` if that is a file of ours and the
/// call `writes`.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
unsafe fn with_path<T>(
    (at, path): (c_int, *const c_char),
    (purpose, writes): (Purpose, bool),
    call: impl FnOnce(*const c_char) -> T,
) -> Option<T> {
    // SAFETY: the caller's promise.
    let text = if path.is_null() { b"" } else { unsafe { CStr::from_ptr(path) }.to_bytes() };
    match redirect(at, text, purpose) {
        None => Some(call(path)),
        Some(to) if to.is_read_only && writes => {
            Errno(libc::EACCES).set();
            None
        }
        Some(to) => {
            let real = CString::new(to.path.into_os_string().into_vec()).unwrap_or_default();
            Some(crate::cancellation::deferred(|| call(real.as_ptr())))
        }
    }
}

/// `[names](arguments) -> type, (directory, path), (purpose, whether it writes), what it gives if refused`.
macro_rules! redirected {
    ($([$($name:ident),+] $arguments:tt -> $output:ty, $place:tt, $how:expr, $refusal:expr;)*) => {
        $($(redirected!(@one $name $arguments -> $output, $place, $how, $refusal);)+)*
    };
    (@one $name:ident($($argument:ident: $type:ty),*) -> $output:ty, ($at:expr, $path:ident), $how:expr, $refusal:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name($($argument: $type),*) -> $output {
            // SAFETY: the caller keeps libc's contract, and a redirected path is a C string too.
            unsafe {
                with_path(($at, $path), $how, |$path| next!($name($($argument: $type),*) -> $output))
                    .unwrap_or($refusal)
            }
        }
    };
}

type Text = *const c_char;
type Any = *mut c_void;
const LOOK: (Purpose, bool) = (Purpose::Look, false);

fn opening(flags: c_int) -> (Purpose, bool) {
    (Purpose::Open, flags & libc::O_ACCMODE != libc::O_RDONLY)
}

unsafe fn streaming(mode: Text) -> (Purpose, bool) {
    // SAFETY: the caller passes a C string.
    let mode = unsafe { CStr::from_ptr(mode) }.to_bytes();
    (Purpose::Open, !mode.starts_with(b"r") || mode.contains(&b'+'))
}

// `open` is variadic, but our targets pass its `mode` as they would any argument. The names that start with
// two underscores are what `_FORTIFY_SOURCE` calls.
redirected! {
    [open, open64](path: Text, flags: c_int, mode: c_uint) -> c_int, (AT_FDCWD, path), opening(flags), -1;
    [__open_2, __open64_2](path: Text, flags: c_int) -> c_int, (AT_FDCWD, path), opening(flags), -1;
    [openat, openat64](at: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int, (at, path), opening(flags), -1;
    [__openat_2, __openat64_2](at: c_int, path: Text, flags: c_int) -> c_int, (at, path), opening(flags), -1;
    [fopen, fopen64](path: Text, mode: Text) -> *mut FILE, (AT_FDCWD, path), streaming(mode), ptr::null_mut();
    [freopen, freopen64](path: Text, mode: Text, stream: Any) -> Any, (AT_FDCWD, path), streaming(mode), ptr::null_mut();
    [opendir](path: Text) -> *mut DIR, (AT_FDCWD, path), LOOK, ptr::null_mut();
    [chdir](path: Text) -> c_int, (AT_FDCWD, path), LOOK, -1;
    [access, eaccess, euidaccess](path: Text, mode: c_int) -> c_int, (AT_FDCWD, path), LOOK, -1;
    [faccessat](at: c_int, path: Text, mode: c_int, flags: c_int) -> c_int, (at, path), LOOK, -1;
    [stat, stat64, lstat, lstat64](path: Text, found: Any) -> c_int, (AT_FDCWD, path), LOOK, -1;
    [statfs, statfs64, statvfs, statvfs64](path: Text, found: Any) -> c_int, (AT_FDCWD, path), LOOK, -1;
    [fstatat, fstatat64](at: c_int, path: Text, found: Any, flags: c_int) -> c_int, (at, path), LOOK, -1;
    [statx](at: c_int, path: Text, flags: c_int, mask: c_uint, found: Any) -> c_int, (at, path), LOOK, -1;
    [readlink](path: Text, out: Any, len: usize) -> isize, (AT_FDCWD, path), LOOK, -1;
    [__readlink_chk](path: Text, out: Any, len: usize, room: usize) -> isize, (AT_FDCWD, path), LOOK, -1;
    [readlinkat](at: c_int, path: Text, out: Any, len: usize) -> isize, (at, path), LOOK, -1;
    [__readlinkat_chk](at: c_int, path: Text, out: Any, len: usize, room: usize) -> isize, (at, path), LOOK, -1;
    [getxattr, lgetxattr](path: Text, name: Text, out: Any, len: usize) -> isize, (AT_FDCWD, path), LOOK, -1;
    [listxattr, llistxattr](path: Text, out: Any, len: usize) -> isize, (AT_FDCWD, path), LOOK, -1;
    [scandir, scandir64](path: Text, out: Any, filter: Any, order: Any) -> c_int, (AT_FDCWD, path), LOOK, -1;
    [scandirat, scandirat64](at: c_int, path: Text, out: Any, filter: Any, order: Any) -> c_int, (at, path), LOOK, -1;
    [pathconf](path: Text, name: c_int) -> c_long, (AT_FDCWD, path), LOOK, -1;
    [inotify_add_watch](watcher: c_int, path: Text, mask: u32) -> c_int, (AT_FDCWD, path), LOOK, -1;
    [ftw, ftw64](path: Text, visit: Any, most: c_int) -> c_int, (AT_FDCWD, path), LOOK, -1;
    [nftw, nftw64](path: Text, visit: Any, most: c_int, flags: c_int) -> c_int, (AT_FDCWD, path), LOOK, -1;
}

/// The `stat` family, as programs built before glibc 2.33 call it. A later glibc hides its own from `dlsym`.
macro_rules! old_stats {
    ($([$($name:ident),+] $arguments:tt => $call:tt;)*) => { $($(old_stats!(@one $name $arguments $call);)+)* };
    (@one $name:ident($($argument:ident: $type:ty),*) ($at:expr, $path:ident, $found:ident, $flags:expr)) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(_version: c_int, $($argument: $type),*) -> c_int {
            // SAFETY: the caller keeps libc's contract, and a 64-bit target has one `struct stat`.
            unsafe {
                let call = |path: Text| libc::syscall(libc::SYS_newfstatat, $at, path, $found, $flags) as c_int;
                with_path(($at, $path), LOOK, call).unwrap_or(-1)
            }
        }
    };
}
old_stats! {
    [__xstat, __xstat64](path: Text, found: Any) => (AT_FDCWD, path, found, 0);
    [__lxstat, __lxstat64](path: Text, found: Any) => (AT_FDCWD, path, found, libc::AT_SYMLINK_NOFOLLOW);
    [__fxstatat, __fxstatat64](at: c_int, path: Text, found: Any, flags: c_int) => (at, path, found, flags);
}

/// Turns a real path in the tree into the shorter one that it stands for, in place.
///
/// # Safety
/// `real` is null or a C string that may be written.
unsafe fn show(real: *mut c_char) -> *mut c_char {
    if !real.is_null() {
        // SAFETY: the caller's promise.
        let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(real) }.to_bytes()));
        if let Some(shown) = tree::shown_path(path).map(|shown| shown.into_os_string().into_vec()) {
            // SAFETY: as above, and the shown path is the end of the real one.
            unsafe {
                real.copy_from(shown.as_ptr().cast(), shown.len());
                real.add(shown.len()).write(0);
            }
        }
    }
    real
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn realpath(path: Text, out: *mut c_char) -> *mut c_char {
    // SAFETY: the caller keeps libc's contract.
    unsafe {
        // Before glibc 2.36, `dlsym` finds a version of `realpath` that refuses a null `out`.
        if out.is_null() {
            return canonicalize_file_name(path);
        }
        let call = |path: Text| next!(realpath(path: Text, out: *mut c_char) -> *mut c_char);
        show(with_path((AT_FDCWD, path), LOOK, call).unwrap_or_default())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn canonicalize_file_name(path: Text) -> *mut c_char {
    // SAFETY: the caller keeps libc's contract.
    unsafe {
        let call = |path: Text| next!(canonicalize_file_name(path: Text) -> *mut c_char);
        show(with_path((AT_FDCWD, path), LOOK, call).unwrap_or_default())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __realpath_chk(path: Text, out: *mut c_char, room: usize) -> *mut c_char {
    // SAFETY: the caller keeps libc's contract.
    unsafe {
        let call =
            |path: Text| next!(__realpath_chk(path: Text, out: *mut c_char, room: usize) -> *mut c_char);
        show(with_path((AT_FDCWD, path), LOOK, call).unwrap_or_default())
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn getcwd(out: *mut c_char, room: usize) -> *mut c_char {
    // SAFETY: the caller keeps libc's contract.
    unsafe { show(next!(getcwd(out: *mut c_char, room: usize) -> *mut c_char)) }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn get_current_dir_name() -> *mut c_char {
    // SAFETY: it has no precondition, and gives a string of the caller's own.
    unsafe { show(next!(get_current_dir_name() -> *mut c_char)) }
}

/// `fts_open` takes a list of paths, which it copies.
macro_rules! walks {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(roots: *const Text, options: c_int, order: Any) -> Any {
            // SAFETY: the caller keeps libc's contract, so the list ends in a null pointer.
            crate::cancellation::deferred(|| unsafe {
                let given = (0..).map(|index| *roots.add(index)).take_while(|root| !root.is_null());
                let copy = |root| with_path((AT_FDCWD, root), LOOK, |real| CStr::from_ptr(real).to_owned());
                let real: Vec<_> = given.filter_map(copy).collect();
                let list: Vec<_> = real.iter().map(|root| root.as_ptr()).chain([ptr::null()]).collect();
                let roots = list.as_ptr();
                next!($name(roots: *const Text, options: c_int, order: Any) -> Any)
            })
        }
    )*};
}
walks!(fts_open fts64_open);

/// The end of `glob_t`, which the libc crate keeps private: the functions that `GLOB_ALTDIRFUNC` makes it use.
#[repr(C)]
struct GlobFunctions {
    closedir: *const (),
    readdir: *const (),
    opendir: *const (),
    lstat: *const (),
    stat: *const (),
}

/// `glob` reads directories through glibc's inner functions, unless it is given others.
macro_rules! globs {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(pattern: Text, mut flags: c_int, on_error: Any, found: *mut glob_t) -> c_int {
            // SAFETY: the caller keeps libc's contract, and without the flag those fields are not its own.
            unsafe {
                let text = if pattern.is_null() { b"" } else { CStr::from_ptr(pattern).to_bytes() };
                if may_be_ours(text, Purpose::Look) && flags & libc::GLOB_ALTDIRFUNC == 0 && !found.is_null() {
                    flags |= libc::GLOB_ALTDIRFUNC;
                    found.add(1).cast::<GlobFunctions>().sub(1).write(GlobFunctions {
                        closedir: libc::closedir as _,
                        readdir: libc::readdir as _,
                        opendir: opendir as _,
                        lstat: lstat as _,
                        stat: stat as _,
                    });
                }
                next!($name(pattern: Text, flags: c_int, on_error: Any, found: *mut glob_t) -> c_int)
            }
        }
    )*};
}
globs!(glob glob64);
