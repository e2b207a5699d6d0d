//! Says why something failed, since verbs returns only a number: as a `tracing` event, and on standard error.

use std::os::fd::AsFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::fstat;

use crate::{after_unlock, process};

/// The reports that threads have put off until they hold no lock.
static UNWRITTEN: AtomicU32 = AtomicU32::new(0);

/// Reports `text`, whose later lines start with `help:`. It never waits for standard error.
#[cold]
pub fn report(text: &str, is_quiet: bool) {
    trace_error(text);
    if !is_quiet {
        print(&format!("error: {text}"));
    }
}

/// The same for a thread that holds a shard's lock. Both happen once it has let go.
#[cold]
pub(crate) fn report_under_lock(text: &str, is_quiet: bool) {
    let text = text.to_owned();
    report_later(move || text, is_quiet);
}

/// The same, with a text that is slow to make.
#[cold]
pub(crate) fn report_later(text: impl FnOnce() -> String + 'static, is_quiet: bool) {
    print_later(text, "error", is_quiet, trace_error);
}

/// A [`note`] for a thread that holds a lock.
#[cold]
pub(crate) fn note_under_lock(text: String, is_quiet: bool) {
    print_later(move || text, "note", is_quiet, trace_note);
}

fn print_later(text: impl FnOnce() -> String + 'static, kind: &'static str, is_quiet: bool, trace: fn(&str)) {
    UNWRITTEN.fetch_add(1, Relaxed);
    after_unlock::schedule(None, move || {
        let text = text();
        if !is_quiet {
            print(&format!("{kind}: {text}"));
        }
        _ = UNWRITTEN.fetch_update(Release, Relaxed, |count| count.checked_sub(1));
        // A subscriber may block, and nobody waits for that.
        trace(&text);
    });
}

/// Gives other threads time to write what they have put off. It is for a thread that holds no lock, and is about to
/// exit or to tell the program of a failure, on which that may abort. A signal handler may call it.
#[cold]
pub(crate) fn await_unwritten() {
    const PAUSE: Duration = Duration::from_millis(1);
    const PAUSES: u32 = 10_000;
    // It may have interrupted its own report.
    if UNWRITTEN.load(Acquire) == 0 || after_unlock::is_busy() {
        return;
    }
    for _ in 0..PAUSES {
        std::thread::sleep(PAUSE);
        if UNWRITTEN.load(Acquire) == 0 {
            return;
        }
    }
    forget_unwritten();
}

/// Nobody is to wait for them any more: they are stuck, or a parent process's.
pub(crate) fn forget_unwritten() {
    UNWRITTEN.store(0, Relaxed);
}

fn trace_note(text: &str) {
    tracing::info!(target: "veroce", "{text}");
}

fn trace_error(text: &str) {
    let (cause, help) = text.split_once("\nhelp: ").map_or((text, None), |(cause, help)| (cause, Some(help)));
    tracing::error!(target: "veroce", help, "{cause}");
}

/// Reports something that is no failure.
#[cold]
pub fn note(text: &str, is_quiet: bool) {
    trace_note(text);
    if !is_quiet {
        print(&format!("note: {text}"));
    }
}

/// Whether standard error is a file that `ulimit -f` keeps from growing by `len`. A write would then raise SIGXFSZ.
fn passes_file_limit(len: usize) -> bool {
    let (Ok(file), Ok((limit, _))) = (fstat(std::io::stderr()), getrlimit(Resource::RLIMIT_FSIZE)) else {
        return false;
    };
    file.st_mode & libc::S_IFMT == libc::S_IFREG && file.st_size as u64 + len as u64 > limit
}

fn print(text: &str) {
    let lines: String = text.lines().map(|line| format!("veroce: {line}\n")).collect();
    if passes_file_limit(lines.len()) {
        return;
    }
    // Not through `std`, whose lock another thread may hold while it waits.
    let write = move || _ = nix::unistd::write(std::io::stderr(), lines.as_bytes());
    let standard_error = std::io::stderr();
    let mut interest = [PollFd::new(standard_error.as_fd(), PollFlags::POLLOUT)];
    _ = poll(&mut interest, PollTimeout::ZERO);
    match interest[0].revents() {
        Some(PollFlags::POLLOUT) => write(),
        // It is full. Callers report each kind of failure once, so the threads are few.
        Some(events) if events.is_empty() => _ = process::spawn("veroce-stderr", write),
        // Its reader has gone, and a write would raise SIGPIPE.
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Sender, channel};

    use tracing::span::{Attributes, Id, Record};
    use tracing::{Event, Metadata, Subscriber};

    struct Listener(Sender<String>);

    impl Subscriber for Listener {
        fn event(&self, event: &Event<'_>) {
            event.record(&mut |field: &tracing::field::Field, value: &dyn std::fmt::Debug| {
                self.0.send(format!("{} {field} {value:?}", event.metadata().target())).unwrap();
            });
        }
        fn enabled(&self, _: &Metadata<'_>) -> bool {
            true
        }
        fn new_span(&self, _: &Attributes<'_>) -> Id {
            Id::from_u64(1)
        }
        fn record(&self, _: &Id, _: &Record<'_>) {}
        fn record_follows_from(&self, _: &Id, _: &Id) {}
        fn enter(&self, _: &Id) {}
        fn exit(&self, _: &Id) {}
    }

    #[test]
    fn a_report_is_an_event_even_when_quiet() {
        let (sender, fields) = channel();
        tracing::subscriber::with_default(Listener(sender), || {
            super::report("it broke\nhelp: mend it", true)
        });
        assert!(fields.try_iter().eq(["veroce message it broke", "veroce help \"mend it\""]));
    }
}
