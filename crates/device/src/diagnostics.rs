//! Says why something failed, since verbs returns only a number: as a `tracing` event, and on standard error.

use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::{after_unlock, process};

/// Reports `text`, whose later lines start with `help:`. It never waits for standard error.
#[cold]
pub fn report(text: &str, is_quiet: bool) {
    trace_error(text);
    if !is_quiet {
        print(&format!("error: {text}"));
    }
}

/// The same under a shard's lock. A subscriber may block, so it gets its event afterwards. Standard error's line goes at
/// once, or a program that learnt of the failure could exit before it.
#[cold]
pub(crate) fn report_under_lock(text: &str, is_quiet: bool) {
    if !is_quiet {
        print(&format!("error: {text}"));
    }
    let text = text.to_owned();
    after_unlock::schedule(None, move || trace_error(&text));
}

fn trace_error(text: &str) {
    let (cause, help) = text.split_once("\nhelp: ").map_or((text, None), |(cause, help)| (cause, Some(help)));
    tracing::error!(target: "veroce", help, "{cause}");
}

/// Reports something that is no failure.
#[cold]
pub fn note(text: &str, is_quiet: bool) {
    tracing::info!(target: "veroce", "{text}");
    if !is_quiet {
        print(&format!("note: {text}"));
    }
}

fn print(text: &str) {
    let lines: String = text.lines().map(|line| format!("veroce: {line}\n")).collect();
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
