//! The progress thread, which serves peers while the program makes no calls.
//!
//! While the program polls, it naps off the sockets, so that packets wake nobody. When the polls stop it takes
//! over, and when there is nothing to do it sleeps with no timer. A program that takes events in quick succession
//! gets a lease on the sockets, and then it only waits for that to end.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::Duration;

use veroce_proto::Instant;

use crate::engine::Clock;
use crate::moderation::Moderation;
use crate::shared::{Shared, Watch};
use crate::{Error, closing, process};

/// Naps start short, and double for as long as the program keeps polling.
const MIN_NAP: Duration = Duration::from_micros(50);
const MAX_NAP: Duration = Duration::from_micros(800);
/// How long to spin for the next packet of a stream. Waking costs its sender about as much as a small batch does.
const SPIN: Duration = Duration::from_micros(40);
/// After traffic, sleeps are this short for a while. A post's timers fall later, and so need not wake the thread.
const TICK: Duration = Duration::from_millis(1);
const TICKS: u32 = 8;
/// The longest that chores wait while the thread is busy or napping.
const CHORES: Duration = Duration::from_millis(10);

/// Keeps the engine running for as long as any handle to it lives.
pub(crate) struct Running {
    pub shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

impl Running {
    pub fn start(shared: Arc<Shared>) -> Result<Self, Error> {
        let theirs = Arc::clone(&shared);
        let thread = process::spawn("veroce-progress", move || _ = Progress::new(&theirs).run());
        Ok(Self {
            shared,
            thread: Some(thread.map_err(|error| Error::System("start the progress thread", error))?),
        })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let Some(mut engine) = closing::say_farewell(|| self.shared.lock().ok()) else {
            // After a fork the thread is not here, and the engine may be in any state.
            return std::mem::forget((self.thread.take(), Arc::clone(&self.shared)));
        };
        engine.state().watch = Watch::Ended;
        drop(engine);
        _ = self.shared.bell.write(1);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Progress<'a> {
    shared: &'a Shared,
    /// The bell, then the network's descriptors.
    descriptors: Vec<libc::pollfd>,
    nap: Duration,
    moderation: Moderation,
    ticks_left: u32,
    spin_until: Instant,
    next_chores: Instant,
}

pub(crate) fn interest(fd: RawFd) -> libc::pollfd {
    libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
}

impl<'a> Progress<'a> {
    fn new(shared: &'a Shared) -> Self {
        let descriptors = vec![interest(shared.bell.as_raw_fd())];
        Self {
            shared,
            descriptors,
            nap: MIN_NAP,
            moderation: Moderation::default(),
            ticks_left: 0,
            spin_until: Instant::ZERO,
            next_chores: Instant::ZERO,
        }
    }

    fn run(&mut self) -> Result<(), Error> {
        process::prefer_prompt_wakes();
        let mut has_slept = true;
        loop {
            let mut engine = self.shared.lock_politely()?;
            if engine.state().watch == Watch::Ended {
                return Ok(());
            }
            engine.state().watch = Watch::Awake;
            let now = engine.clock.now();
            if now >= self.next_chores || self.has_chores() || engine.resources.network.group.must_listen(now)
            {
                if !self.shared.check_descriptors() {
                    return Err(Error::Forked);
                }
                let question = engine.housekeep();
                if question.is_some() || self.descriptors.len() == 1 {
                    if let Some(ask) = question {
                        drop(engine);
                        let host = ask();
                        engine = self.shared.lock()?;
                        if engine.state().watch == Watch::Ended {
                            return Ok(());
                        }
                        engine.follow_interface(host);
                    }
                    self.descriptors.truncate(1);
                    self.descriptors.extend(engine.resources.network.descriptors().into_iter().map(interest));
                }
                self.next_chores = now + CHORES;
            }
            if self.shared.is_polled.swap(false, Relaxed) {
                engine.state().watch = Watch::Napping;
                drop(engine);
                self.nap_while_polled();
                continue;
            }
            self.nap = MIN_NAP;
            let completions = engine.resources.cqs.total;
            let (arrivals, has_sent) = engine.progress(std::mem::take(&mut has_slept));
            let now = engine.clock.now();
            let is_needed = engine.resources.cqs.total != completions;
            let gathering = self.moderation.nap_after(arrivals, has_sent || is_needed);
            if arrivals.packets > 0 || has_sent {
                self.ticks_left = TICKS;
                // After a lone message, or a completion, the program may need this core.
                let is_stream = arrivals.packets > 2 || arrivals.has_fetches;
                self.spin_until =
                    if is_stream && !is_needed { now + SPIN } else { self.spin_until.min(now + SPIN) };
            }
            let term = engine.lease.deadline().filter(|_| engine.lease.is_held());
            let is_off_sockets = term.is_some() || gathering.is_some();
            if engine.has_deferred() || now < self.spin_until && !is_off_sockets || engine.is_deaf_to_rings()
            {
                continue;
            }
            self.ticks_left = self.ticks_left.saturating_sub(1);
            let pause = gathering.or((self.ticks_left > 0).then_some(TICK));
            let until =
                term.or_else(|| Instant::earliest([engine.deadline(), pause.map(|pause| now + pause)]));
            engine.state().watch = Watch::Until(until.unwrap_or(Instant::NEVER));
            let clock = engine.clock;
            drop(engine);
            if term.is_some() {
                self.wait_out_lease(clock);
            } else {
                let count = if is_off_sockets { 1 } else { self.descriptors.len() };
                self.wait(count, until.map(|until| until - now));
            }
            has_slept = true;
        }
    }

    /// Returns when the polls stop, when the bell rings, or when it is time for the chores.
    fn nap_while_polled(&mut self) {
        let mut napped = Duration::ZERO;
        while !self.wait(1, Some(self.nap)) {
            napped += self.nap;
            self.nap = (self.nap * 2).min(MAX_NAP);
            if napped >= CHORES || !self.shared.is_polled.swap(false, Relaxed) {
                return;
            }
        }
    }

    /// Returns when the lease is no longer renewed, when the bell rings, or when it is time for the chores.
    fn wait_out_lease(&mut self, clock: Clock) {
        loop {
            let (now, end) = (clock.now(), self.shared.lease_end());
            if now >= end.min(self.next_chores) || self.wait(1, Some(end - now)) {
                return;
            }
        }
    }

    /// Sleeps on the first `count` descriptors, and says whether the bell rang.
    fn wait(&mut self, count: usize, timeout: Option<Duration>) -> bool {
        process::wait_for(&mut self.descriptors[..count], timeout);
        let has_rung = self.descriptors[0].revents != 0;
        // A number that the program has closed, or has given to a file of its own, seems to ring.
        let is_doubtful = self.descriptors[0].revents != libc::POLLIN || timeout.is_none_or(|it| it > CHORES);
        if has_rung && (!is_doubtful || self.shared.check_descriptors()) {
            _ = self.shared.bell.read();
        }
        has_rung
    }

    /// The network's last descriptor announces changes to the interface.
    fn has_chores(&mut self) -> bool {
        self.descriptors[1..].last_mut().is_some_and(|last| std::mem::take(&mut last.revents) != 0)
    }
}
