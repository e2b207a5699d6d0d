//! The files that the kernel would show for our devices, under /sys and /dev/infiniband.
//!
//! UCX, NCCL, Mooncake and scripts look there beside calling verbs. The [`files`] are kept as a real [`tree`] in a
//! temporary directory, and `interpose` redirects libc's calls into it, so descriptors and working directories
//! need no imitation. The tree is brought up to date whenever a call is redirected.

// A test binary must keep libc's own functions.
#![cfg_attr(test, allow(dead_code))]

mod counters;
mod files;
#[cfg(not(test))]
mod interpose;
mod tree;

use std::cell::Cell;
use std::ffi::{OsStr, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::{env, fs};

pub use self::counters::save_counters;
use self::files::{Files, Node};
use crate::cancellation::deferred;
use crate::errno::keeping_errno;
use crate::ibverbs::list_devices;

pub const CLASS: &str = "/sys/class/infiniband";

/// What a call does with its path.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Look,
    /// It reads the contents, so a counter must be current.
    Open,
}

/// Where a path leads instead.
struct Redirect {
    path: PathBuf,
    /// It is a file of the tree, which nobody may write.
    is_read_only: bool,
}

thread_local! {
    /// Our own file operations come back through `interpose`, and must pass.
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

/// Runs our own file operations, unless this call is one of them. Leaves `errno` as it was.
fn unredirected<T>(work: impl FnOnce() -> Option<T>) -> Option<T> {
    if IS_INSIDE.replace(true) {
        return None;
    }
    let outcome = keeping_errno(|| deferred(work));
    IS_INSIDE.set(false);
    outcome
}

/// Reads any file. A line of ours needs no tree.
pub fn read(path: &Path) -> std::io::Result<Vec<u8>> {
    let bytes = path.as_os_str().as_bytes();
    let line = || {
        let files = files::of(&list_devices().ok()?);
        let Node::File(line) = files.get(&resolve(&files, path)?)? else { return None };
        Some(format!("{line}\n").into_bytes())
    };
    let real =
        || redirect(libc::AT_FDCWD, bytes, Purpose::Open).map_or_else(|| path.to_owned(), |to| to.path);
    may_be_ours(bytes, Purpose::Look)
        .then(|| unredirected(line))
        .flatten()
        .map_or_else(|| fs::read(real()), Ok)
}

/// Whether a path may be ours. Every `open` and `stat` of the program asks, so this makes no system call.
#[inline]
fn may_be_ours(path: &[u8], purpose: Purpose) -> bool {
    let mut parts = path.split(|&byte| byte == b'/');
    // From a directory of the tree a relative path needs no help, but its file may be out of date.
    let is_live = |name| purpose == Purpose::Open && !path.starts_with(b"/") && files::is_live(name);
    parts.clone().any(files::is_entrance) || parts.next_back().is_some_and(is_live)
}

/// Where `path`, from the directory `at`, leads if it passes through our files.
#[inline]
fn redirect(at: c_int, path: &[u8], purpose: Purpose) -> Option<Redirect> {
    may_be_ours(path, purpose).then(|| unredirected(|| follow(at, path)))?
}

#[cold]
fn follow(at: c_int, text: &[u8]) -> Option<Redirect> {
    let path = Path::new(OsStr::from_bytes(text));
    let start = match at {
        _ if path.is_absolute() => PathBuf::new(),
        libc::AT_FDCWD => env::current_dir().ok()?,
        _ => fs::read_link(format!("/proc/thread-self/fd/{at}")).ok()?,
    };
    let path = tree::shown_path(&start).unwrap_or(start).join(path);
    // The trees themselves are in /dev/shm.
    if !path.starts_with("/sys") && !path.starts_with("/dev") || path.starts_with("/dev/shm") {
        return None;
    }
    let devices = list_devices().ok()?;
    let files = files::of(&devices);
    // A final `/` or `/.` makes the kernel follow a link, and is lost in `components`.
    let is_directory = text.ends_with(b"/") || text.ends_with(b"/.");
    let end = resolve(&files, &path)?;
    let real = match files.get(&end) {
        Some(Node::CharacterDevice) => {
            return Some(Redirect { path: "/dev/null".into(), is_read_only: false });
        }
        _ if !files::is_ours(&end) => return Some(Redirect { path: end, is_read_only: false }),
        node => {
            let real = tree::update(&devices, &files)?.join(end.strip_prefix("/").ok()?);
            // Even for a look, or `cp` would find the file replaced between its `stat` and its `open`.
            if let Some(Node::Counter { netdev, counter }) = node {
                _ = tree::write(&real, &format!("{}\n", counters::read(netdev, counter)));
            }
            real
        }
    };
    Some(Redirect { path: if is_directory { real.join("") } else { real }, is_read_only: true })
}

/// Takes `..` and our links out of an absolute path, but for a link at its end. `None` if it meets nothing of ours.
fn resolve(files: &Files, path: &Path) -> Option<PathBuf> {
    let (mut at, mut has_met_ours) = (PathBuf::new(), false);
    for part in path.components() {
        if let Some(Node::Link(target)) = files.get(&at) {
            at.clone_from(target);
        }
        match part {
            Component::ParentDir => _ = at.pop(),
            part => at.push(part),
        }
        if let Some(Node::Alias(target)) = files.get(&at) {
            at.clone_from(target);
        }
        has_met_ours |= files::is_ours(&at);
    }
    has_met_ours.then_some(at)
}
