//! Lists our directories: `opendir` opens a stand-in, whose entries `readdir` then replaces with ours.

use std::collections::btree_set;
use std::ffi::{c_char, c_int};
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use libc::{DIR, dirent64};

use super::interpose::next;
use super::{Node, lookup};
use crate::abi::c_string;

struct Listing {
    stream: usize,
    names: btree_set::IntoIter<String>,
    /// What `readdir` last returned, which must not move until its next call.
    entry: Box<dirent64>,
}

static OPEN: Mutex<Vec<Listing>> = Mutex::new(Vec::new());
/// Keeps the program's other directories clear of the lock.
static ANY_OPEN: AtomicBool = AtomicBool::new(false);

fn with_open<T>(call: impl FnOnce(&mut Vec<Listing>) -> T) -> T {
    let mut open = OPEN.lock().unwrap_or_else(PoisonError::into_inner);
    let outcome = call(&mut open);
    ANY_OPEN.store(!open.is_empty(), Relaxed);
    outcome
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn opendir(path: *const c_char) -> *mut DIR {
    // SAFETY: the caller keeps libc's contract, a stand-in is a valid path, and zeros are a `dirent64`.
    unsafe {
        let node = lookup(path);
        let path = node.as_ref().map_or(path, |node| node.stand_in().as_ptr());
        let stream = next!(opendir(path: *const c_char) -> *mut DIR);
        if let (Some(Node::Directory(names)), false) = (node, stream.is_null()) {
            let entry = Box::new(std::mem::zeroed());
            with_open(|open| open.push(Listing { stream: stream.addr(), names: names.into_iter(), entry }));
        }
        stream
    }
}

/// The next entry, or null at the end, if the stream is one of ours.
fn read_ours(stream: *mut DIR) -> Option<*mut dirent64> {
    ANY_OPEN.load(Relaxed).then_some(())?;
    with_open(|open| {
        let listing = open.iter_mut().find(|listing| listing.stream == stream.addr())?;
        let Some(name) = listing.names.next() else { return Some(ptr::null_mut()) };
        *listing.entry = dirent64 {
            d_ino: 1,
            d_off: 0,
            d_reclen: size_of::<dirent64>() as u16,
            d_type: libc::DT_UNKNOWN,
            d_name: c_string(&name),
        };
        Some(&raw mut *listing.entry)
    })
}

macro_rules! readers {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name(stream: *mut DIR) -> *mut dirent64 {
            // SAFETY: the caller keeps libc's contract, and a 64-bit target has one `struct dirent`.
            read_ours(stream).unwrap_or_else(|| unsafe { next!($name(stream: *mut DIR) -> *mut dirent64) })
        }
    )*};
}
readers!(readdir readdir64);

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn closedir(stream: *mut DIR) -> c_int {
    if ANY_OPEN.load(Relaxed) {
        with_open(|open| open.retain(|listing| listing.stream != stream.addr()));
    }
    // SAFETY: the caller keeps libc's contract.
    unsafe { next!(closedir(stream: *mut DIR) -> c_int) }
}
