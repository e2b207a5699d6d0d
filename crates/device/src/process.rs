//! The device's life in its process: one set of shards for each interface, forks, exit, and our own threads.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, Once, OnceLock, PoisonError, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::sys::signal::{SigSet, SigmaskHow};
use nix::sys::time::TimeSpec;
use veroce_proto::Settings;
use veroce_wire::Protocol;

use crate::shards::Shards;
use crate::shared::{Guard, Shared};
use crate::testing::plan::{self, Plan};
use crate::{Error, Interface, closing, diagnostics, net};

/// Engines, each under a description of all that its network was opened with, and with its first shard.
type Engines = Vec<(String, Weak<Shards>, Weak<Shared>)>;

static ENGINES: Mutex<Engines> = Mutex::new(Vec::new());
static INTERFACE_WATCHER: OnceLock<fn()> = OnceLock::new();
static GENERATION: AtomicU32 = AtomicU32::new(0);
/// The process that the engines belong to.
static OWNER: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// Held across a fork, so that the child does not inherit the list, or the rules of `--fail`, half changed.
    static FORKING: RefCell<Option<(MutexGuard<'static, Engines>, MutexGuard<'static, Plan>)>> = const { RefCell::new(None) };
}

/// Changes at each fork, and when the program closes our descriptors. What an earlier generation opened is dead.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// The program has closed the descriptors of this generation.
#[cold]
pub(crate) fn end_generation(generation: u32) {
    if GENERATION.compare_exchange(generation, generation + 1, Relaxed, Relaxed).is_ok() {
        net::forget_descriptors();
    }
}

/// Forgets the engines that have ended, or whose descriptors the program has closed.
fn prune(engines: &mut Engines) {
    engines.retain(|(_, all, first)| {
        all.strong_count() > 0 && first.upgrade().is_some_and(|it| it.check_descriptors())
    });
}

fn engines() -> MutexGuard<'static, Engines> {
    ENGINES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The shards for this interface, of which the first is started if this process has none.
pub(crate) fn engine(interface: &Interface, settings: &Settings) -> Result<Arc<Shards>, Error> {
    static HOOKS: Once = Once::new();
    // SAFETY: the handlers are plain functions that live as long as this code is loaded.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(Some(before_fork), Some(after_fork), Some(after_fork_in_child));
        libc::atexit(at_exit);
    });
    let namespace = network_namespace();
    let Settings { datapath, vlan, priority, pcap, receive_buffer, key_file, .. } = settings;
    let key_file = key_file.as_ref().map(|path| std::path::absolute(path).unwrap_or_else(|_| path.clone()));
    let place =
        (namespace, interface.index(), interface.addresses().first(), settings.protocol == Protocol::RoceV1);
    let name = format!("{place:?} {:?}", (datapath, vlan, priority, pcap, receive_buffer, key_file));
    let mut engines = engines();
    prune(&mut engines);
    if let Some(running) =
        engines.iter().filter(|(other, ..)| *other == name).find_map(|(_, engine, _)| engine.upgrade())
    {
        return Ok(running);
    }
    let running = Arc::new(Shards::open(interface, settings)?);
    OWNER.store(std::process::id(), Relaxed);
    engines.push((name, Arc::downgrade(&running), running.first().downgrade()));
    Ok(running)
}

/// What tells the calling thread's network namespace from others.
pub(crate) fn network_namespace() -> Option<u64> {
    std::fs::metadata("/proc/thread-self/ns/net").map(|file| file.ino()).ok()
}

extern "C" fn before_fork() {
    let mut engines = engines();
    prune(&mut engines);
    _ = FORKING.try_with(|held| held.replace(Some((engines, plan::lock()))));
}

extern "C" fn after_fork() {
    _ = FORKING.try_with(RefCell::take);
}

extern "C" fn after_fork_in_child() {
    GENERATION.fetch_add(1, Relaxed);
    diagnostics::forget_unwritten();
    if let Ok(Some((mut engines, mut plan))) = FORKING.try_with(RefCell::take) {
        engines.clear();
        plan.restart();
    }
}

/// A program may exit with its QPs open and an acknowledgment still owed.
extern "C" fn at_exit() {
    visit_at_exit(|shard| closing::say_farewell(|| lock_at_exit(shard)));
}

/// Sends the acknowledgments that were waiting for a reply, for a process that is about to end with no exit handlers.
#[doc(hidden)]
pub fn before_abrupt_exit() {
    // The child of a `vfork` shares our memory, and none of our threads or descriptors.
    if OWNER.load(Relaxed) == std::process::id() {
        visit_at_exit(|shard| {
            let mut engine = lock_at_exit(shard)?;
            let now = engine.clock.now();
            engine.flush_posts(now);
            engine.pay_acks(now);
            Some(engine)
        });
    }
}

/// The exit may come from a signal handler that interrupted a call of ours, so no lock is waited on for long.
fn lock_at_exit(shard: &Shared) -> Option<Guard<'_>> {
    const TRIES: u32 = 200;
    let pause = || std::thread::sleep(Duration::from_micros(100));
    (0..TRIES).find_map(|_| shard.try_lock().ok_or_else(pause).ok())
}

fn visit_at_exit(visit: fn(&Shared) -> Option<Guard<'_>>) {
    let Ok(engines) = ENGINES.try_lock() else { return };
    for running in engines.iter().filter_map(|(_, engine, _)| engine.upgrade()) {
        // The first goes last, since its CM disconnects.
        for shard in running.iter().skip(1).chain([running.first()]).filter(|it| it.check_descriptors()) {
            if let Some(engine) = visit(shard) {
                engine.resources.network.finish_capture();
            }
        }
        std::mem::forget(running);
    }
    drop(engines);
    diagnostics::await_unwritten();
}

/// Has `update` called, on a thread of its own, after any of the host's interfaces has changed. Only the first call counts.
#[doc(hidden)]
pub fn on_interface_change(update: fn()) {
    INTERFACE_WATCHER.get_or_init(|| update);
}

/// A burst of changes makes one call, or two.
pub(crate) fn announce_interface_change() {
    /// Counts the changes since the thread started, and is 0 while there is none.
    static PENDING: AtomicU32 = AtomicU32::new(0);
    let Some(&update) = INTERFACE_WATCHER.get().filter(|_| PENDING.fetch_add(1, Relaxed) == 0) else {
        return;
    };
    let work = move || loop {
        let seen = PENDING.load(Relaxed);
        update();
        if PENDING.compare_exchange(seen, 0, Relaxed, Relaxed).is_ok() {
            break;
        }
    };
    if spawn("veroce-hotplug", work).is_err() {
        PENDING.store(0, Relaxed);
    }
}

/// Starts a thread that takes none of the program's signals.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = std::thread::Builder::new().name(name.to_owned()).spawn(work);
    mask.thread_set_mask()?;
    thread
}

/// Asks that this thread's timers be exact, and that it get a core soon after it wakes. Neither needs privilege.
pub(crate) fn prefer_prompt_wakes() {
    /// The shortest time slice that Linux grants. From 6.12 on, a short slice preempts longer ones.
    const SLICE_NANOS: u64 = 100_000;
    const TIMER_SLACK_NANOS: u64 = 2_000;
    _ = nix::sys::prctl::set_timerslack(TIMER_SLACK_NANOS);
    // SAFETY: zero is a valid `sched_attr`, and both calls are given its address and its size.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        let size = size_of::<libc::sched_attr>();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = SLICE_NANOS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}

/// Sleeps until a descriptor is ready, or for `timeout`.
pub(crate) fn wait_for(descriptors: &mut [libc::pollfd], timeout: Option<Duration>) {
    let timeout = timeout.map(TimeSpec::from);
    let timeout = timeout.as_ref().map_or(std::ptr::null(), |timeout| timeout.as_ref());
    // SAFETY: the pointers are to the slice and the timeout above. A descriptor that is closed only reports so.
    unsafe {
        libc::ppoll(descriptors.as_mut_ptr(), descriptors.len() as libc::nfds_t, timeout, std::ptr::null())
    };
}
