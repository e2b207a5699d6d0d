//! Where in the program a verb was called.

#![allow(unsafe_code)]

use std::backtrace::Backtrace;
use std::ffi::CStr;
use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use crate::after_unlock;
use crate::settings::printable;

const MOST_FRAMES: usize = 24;

/// A call, and the stack that made it. Taking one costs microseconds; names are looked up only for a report.
#[derive(Clone, Debug)]
pub struct Site {
    /// The verb.
    pub call: &'static str,
    stack: Arc<OnceLock<Backtrace>>,
}

impl Site {
    /// The verb that this thread is in.
    pub fn here() -> Self {
        Self { call: super::CALL.get(), stack: Arc::new(Backtrace::force_capture().into()) }
    }

    /// The same for a thread that holds a shard's lock. Taking a stack waits while any thread names frames, so it
    /// is taken as the lock is let go, still within the verb.
    pub(crate) fn under_lock() -> Self {
        let site = Self { call: super::CALL.get(), stack: Arc::default() };
        let stack = Arc::clone(&site.stack);
        after_unlock::schedule(None, move || _ = stack.set(Backtrace::force_capture()));
        site
    }

    /// Another thread may have yet to take it, and may itself be waiting for one of ours.
    fn await_stack(&self) -> Option<&Backtrace> {
        const PAUSES: u32 = 2000;
        let pause = || std::thread::sleep(Duration::from_millis(1));
        (0..PAUSES).find_map(|_| self.stack.get().ok_or_else(pause).ok())
    }

    /// A line for each of the program's frames: its function, and its source line or else its place in its file.
    pub(super) fn frames(&self) -> String {
        let ours = object_at(Self::here as *const () as usize).map(|(_, base)| base);
        let mut frames: Vec<(usize, &str, Option<&str>)> = Vec::new();
        // The standard library shows frames only as text: `7: 0xADDRESS - NAME`, and perhaps `at FILE:LINE`.
        let text = self.await_stack().map(|stack| format!("{stack:#}")).unwrap_or_default();
        for line in text.lines().map(str::trim) {
            let frame = line.split_once("0x").and_then(|(_, rest)| rest.split_once(" - "));
            match (line.strip_prefix("at "), frames.last_mut(), frame) {
                (Some(source), Some(last), _) => last.2 = Some(source),
                (_, _, Some((address, name))) => {
                    frames.extend(usize::from_str_radix(address, 16).map(|address| (address, name, None)))
                }
                _ => {}
            }
        }
        let placed = frames.into_iter().filter_map(|frame| Some((object_at(frame.0)?, frame)));
        let programs = placed.skip_while(|((_, base), _)| Some(*base) == ours).take(MOST_FRAMES);
        let mut lines = String::new();
        for (number, ((file, base), (address, name, source))) in programs.enumerate() {
            let place = source.map_or_else(|| format!("{file}+{:#x}", address - base), str::to_owned);
            _ = write!(lines, "\n    #{number} {} ({})", printable(name), printable(&place));
            if name == "main" {
                break;
            }
        }
        lines
    }
}

/// The file that has the code at this address, and where it is loaded.
fn object_at(address: usize) -> Option<(String, usize)> {
    // SAFETY: zeros are a `Dl_info`, and `dladdr` only compares the address. It gives a C string, or null.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_known = libc::dladdr(std::ptr::without_provenance(address), &mut found) != 0;
        (is_known && !found.dli_fname.is_null())
            .then(|| (CStr::from_ptr(found.dli_fname).to_string_lossy().into_owned(), found.dli_fbase.addr()))
    }
}
