//! Lets Ctrl-C end the input and not the program, so that a live capture still gets its summary.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

/// The recorder before us in the pipe has the same signal, and takes a moment to write what it holds.
const GRACE: Duration = Duration::from_millis(300);

/// A file that ends soon after SIGINT or SIGTERM.
pub struct Interruptible {
    file: File,
    signals: SigSet,
    pending: SignalFd,
    ends: Option<Instant>,
}

impl Interruptible {
    pub fn new(file: File) -> io::Result<Self> {
        let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]);
        signals.thread_block()?;
        Ok(Self {
            file,
            signals,
            pending: SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK)?,
            ends: None,
        })
    }
}

impl Read for Interruptible {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let timeout = match self.ends.map(|ends| ends.checked_duration_since(Instant::now())) {
                Some(None) => return Ok(0),
                Some(Some(left)) => left.try_into().unwrap_or(PollTimeout::ZERO),
                None => PollTimeout::NONE,
            };
            let mut both =
                [self.file.as_fd(), self.pending.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
            poll(&mut both, timeout)?;
            let [is_readable, is_signalled] = both.map(|fd| fd.any().unwrap_or(true));
            if is_signalled {
                self.pending.read_signal()?;
                // One interruption may bring several signals: `timeout` sends two.
                self.ends.get_or_insert_with(|| {
                    eprintln!("note: interrupted, so this is about the packets so far");
                    Instant::now() + GRACE
                });
            } else if is_readable {
                return self.file.read(buffer);
            }
        }
    }
}

impl Drop for Interruptible {
    fn drop(&mut self) {
        // The input has ended, which is all that a signal so far could ask for.
        while let Ok(Some(_)) = self.pending.read_signal() {}
        _ = self.signals.thread_unblock();
    }
}
