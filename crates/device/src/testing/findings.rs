//! Reports of misuse, and how the processes of one `veroce run --check` tell the first of them that there was any.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use super::{Check, Site, checks};
use crate::{after_unlock, diagnostics};

/// Holds a [`Run`].
pub const RUN_VARIABLE: &str = "VEROCE_CHECK_RUN";

/// The kinds that have been described, each with its verb and its remedy.
static DESCRIBED: Mutex<BTreeSet<(Check, &str, String)>> = Mutex::new(BTreeSet::new());
static COUNT: AtomicU64 = AtomicU64::new(0);
/// The process that the count is of. A child inherits its parent's.
static COUNTED: AtomicU32 = AtomicU32::new(0);

/// One `veroce run --check`.
pub struct Run {
    /// The process that it became.
    pub first_process: u32,
    /// Any process that finds misuse makes this file. The first process removes it as it exits.
    pub marker: PathBuf,
}

impl Run {
    /// The run that this process is part of.
    pub fn current() -> Option<Self> {
        let value = std::env::var(RUN_VARIABLE).ok()?;
        let (process, marker) = value.split_once(':')?;
        Some(Self { first_process: process.parse().ok()?, marker: marker.into() })
    }

    /// The value of [`RUN_VARIABLE`] for a run that this process is about to become.
    pub fn variable_for_this_process() -> std::io::Result<String> {
        let name = format!("veroce-check-{:016x}", getrandom::u64().map_err(|_| std::io::ErrorKind::Other)?);
        let marker = std::path::absolute(std::env::temp_dir().join(name))?;
        Ok(format!("{}:{}", std::process::id(), marker.display()))
    }
}

/// How many cases of misuse this process has had, for one that is about to exit. It gives another thread time to
/// finish a report. A signal handler may ask.
pub fn findings() -> u64 {
    if COUNTED.load(Relaxed) != std::process::id() {
        return 0;
    }
    diagnostics::await_unwritten();
    COUNT.load(Relaxed)
}

/// Counts a case of misuse, and describes it if it is the first of its kind in this verb. `role` leads up to the
/// verb's name, as in "the request was posted by".
#[cold]
pub fn report(check: Check, text: impl Display, origin: (&str, &Site), help: &str) {
    report_under_lock(check, text, origin, help);
    after_unlock::run();
}

/// The same for a thread that holds a shard's lock. Naming the frames reads files, and so waits until it has let go.
#[cold]
pub(crate) fn report_under_lock(check: Check, text: impl Display, (role, site): (&str, &Site), help: &str) {
    if !checks().has(check) {
        return;
    }
    let mut described = DESCRIBED.lock().unwrap_or_else(PoisonError::into_inner);
    let is_first = COUNTED.load(Relaxed) != std::process::id();
    if is_first {
        COUNT.store(0, Relaxed);
        described.clear();
    }
    if described.insert((check, site.call, help.to_owned())) {
        let (start, site, help) =
            (format!("check {check}: {text}\n  {role} {}", site.call), site.clone(), help.to_owned());
        let describe = move || {
            _ = Run::current().filter(|_| is_first).map(|run| File::create_new(run.marker));
            format!("{start}:{}\nhelp: {help}", site.frames())
        };
        diagnostics::report_later(describe, false);
    }
    COUNT.fetch_add(1, Relaxed);
    COUNTED.store(std::process::id(), Relaxed);
}

/// Notes what is left at exit, which is not counted as misuse.
pub fn report_leak(text: &str, oldest: &Site) {
    let (call, frames) = (oldest.call, oldest.frames());
    diagnostics::note(
        &format!("check {}: {text}\n  the oldest was made by {call}:{frames}", Check::Leak),
        false,
    );
}
