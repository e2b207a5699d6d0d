//! Nothing waits under a shard's lock. This program has its own `msync`, `write`, sleeps and more, so that a test
//! can stop the device inside one and see that the lock is free. Each test has an address, and so a device, of its own.

#![allow(unsafe_code, reason = "it stands in for functions of libc, and looks at page tables")]

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use rig::*;
use veroce_device::*;

#[allow(dead_code, reason = "these tests use a part of the API tests' rig")]
#[path = "api/rig.rs"]
mod rig;

const SHARED_MEMORY: &str = "auto";

/// The calls that are to be stopped, by a part of their description, and whether a thread is stopped in each.
static TRAPS: Mutex<Vec<(&str, bool)>> = Mutex::new(Vec::new());
static TRAPS_CHANGED: Condvar = Condvar::new();

/// The netlink socket that is to announce a change.
static ANNOUNCER: AtomicI32 = AtomicI32::new(-1);

thread_local! {
    static IS_CLOSING: Cell<bool> = const { Cell::new(false) };
    /// The calls of this thread's that many others make too can be stopped.
    static IS_WATCHED: Cell<bool> = const { Cell::new(false) };
    /// The first netlink socket that this thread bound, and the one with which it last joined a multicast group.
    static NETLINK: Cell<Option<c_int>> = const { Cell::new(None) };
    static MEMBER: Cell<Option<c_int>> = const { Cell::new(None) };
}

/// Stops calls until it is dropped.
struct Trap(&'static str);

impl Trap {
    fn set(call: &'static str) -> Self {
        TRAPS.lock().unwrap().push((call, false));
        Self(call)
    }

    /// Waits until a thread is stopped, and then has `probe` run to its end before that goes on.
    fn while_sprung(self, probe: impl FnOnce() + Send) {
        let is_empty = |traps: &mut Vec<_>| !traps.contains(&(self.0, true));
        let is_late = TRAPS_CHANGED.wait_timeout_while(TRAPS.lock().unwrap(), PATIENCE, is_empty).unwrap().1;
        assert!(!is_late.timed_out(), "nothing called `{}`", self.0);
        let (sender, ended) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(move || {
                probe();
                sender.send(())
            });
            let (outcome, call) = (ended.recv_timeout(PATIENCE), self.0);
            drop(self);
            assert_eq!(outcome, Ok(()), "during `{call}`");
        });
    }
}

impl Drop for Trap {
    fn drop(&mut self) {
        TRAPS.lock().unwrap().retain(|(call, _)| *call != self.0);
        TRAPS_CHANGED.notify_all();
    }
}

fn pass(description: &str) {
    let mut traps = TRAPS.lock().unwrap();
    while let Some((_, is_sprung)) = traps.iter_mut().find(|(call, _)| description.contains(call)) {
        if !std::mem::replace(is_sprung, true) {
            TRAPS_CHANGED.notify_all();
        }
        traps = TRAPS_CHANGED.wait(traps).unwrap();
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn msync(start: *mut c_void, len: usize, flags: c_int) -> c_int {
    if flags == libc::MS_SYNC {
        pass("msync");
    }
    // SAFETY: the arguments are the caller's.
    unsafe { libc::syscall(libc::SYS_msync, start, len, flags) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn write(fd: c_int, start: *const c_void, len: usize) -> isize {
    // SAFETY: the arguments are the caller's.
    unsafe {
        let bytes =
            if fd == libc::STDERR_FILENO { std::slice::from_raw_parts(start.cast(), len) } else { &[] };
        if bytes.starts_with(b"veroce: ") {
            pass(&String::from_utf8_lossy(bytes));
            return len as isize;
        }
        libc::syscall(libc::SYS_write, fd, start, len) as isize
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn clock_nanosleep(
    clock: libc::clockid_t,
    flags: c_int,
    time: *const libc::timespec,
    left: *mut libc::timespec,
) -> c_int {
    if IS_CLOSING.get() {
        pass("the sleep of a closing device");
    }
    // SAFETY: the arguments are the caller's.
    let outcome = unsafe { libc::syscall(libc::SYS_clock_nanosleep, clock, flags, time, left) };
    if outcome == 0 { 0 } else { nix::errno::Errno::last_raw() }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn nanosleep(time: *const libc::timespec, left: *mut libc::timespec) -> c_int {
    // SAFETY: the arguments are the caller's.
    if unsafe { clock_nanosleep(libc::CLOCK_MONOTONIC, 0, time, left) } == 0 { 0 } else { -1 }
}

/// Defines a function that first runs `$before`, which may return, and then the system's own.
macro_rules! interpose {
    ($name:ident($($argument:ident: $kind:ty),*) -> $result:ty $before:block) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $kind),*) -> $result {
            $before
            let name = CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()).unwrap();
            // SAFETY: the next function of this name has this type, and the arguments are the caller's.
            unsafe {
                let next = libc::dlsym(libc::RTLD_NEXT, name.as_ptr());
                std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($kind),*) -> $result>(next)($($argument),*)
            }
        }
    };
}

interpose!(_Unwind_Backtrace(visit: *mut c_void, state: *mut c_void) -> c_int {
    if IS_WATCHED.get() {
        pass("a backtrace");
    }
});

interpose!(getifaddrs(list: *mut c_void) -> c_int {
    if IS_WATCHED.get() {
        pass("getifaddrs");
    }
});

interpose!(bind(fd: c_int, address: &libc::sa_family_t, len: u32) -> c_int {
    NETLINK.set(NETLINK.get().or((c_int::from(*address) == libc::AF_NETLINK).then_some(fd)));
});

interpose!(recv(fd: c_int, start: *mut c_void, len: usize, flags: c_int) -> isize {
    if ANNOUNCER.compare_exchange(fd, -1, Relaxed, Relaxed).is_ok() {
        IS_WATCHED.set(true);
        return 1;
    }
});

interpose!(setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, len: u32) -> c_int {
    if level == libc::SOL_IP && [libc::IP_ADD_MEMBERSHIP, libc::MCAST_JOIN_GROUP].contains(&name) {
        MEMBER.set(Some(fd));
        pass("joining a group");
    }
});

interpose!(close(fd: c_int) -> c_int {
    if MEMBER.get() == Some(fd) {
        MEMBER.set(None);
        pass("leaving a group");
    }
});

interpose!(send(fd: c_int, start: *const u8, len: usize, flags: c_int) -> isize {
    // SAFETY: the descriptor is the caller's, and is not closed here.
    let socket = std::mem::ManuallyDrop::new(unsafe { <std::net::UdpSocket as std::os::fd::FromRawFd>::from_raw_fd(fd) });
    socket.peer_addr().into_iter().for_each(|peer| pass(&format!("a probe of {peer}")));
});

/// Two connected ends, in one shard.
fn ends(host: u8, changes: &[(&str, &str)]) -> (End, End) {
    let address = format!("127.0.10.{host}");
    let (a, b) = pair(&open(&[&[("device", &*address), ("quiet", "false")], changes].concat()), 8);
    assert_eq!(a.qp.qpn().slot(), b.qp.qpn().slot());
    (a, b)
}

fn post(from: &End, operation: Operation, sges: &[Sge]) {
    from.qp.post_send(&SendRequest::new(0, operation, sges)).unwrap();
}

#[test]
fn a_persistent_flush_holds_up_only_what_is_behind_it_on_its_qp() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(8).unwrap();
    let map = memmap2::MmapRaw::map_raw(file.as_file()).unwrap();
    for (host, change) in
        (1..).zip([("shared-memory", "auto"), ("protocol", "veroce"), ("protocol", "rocev2")])
    {
        let (a, b) = ends(host, &[change]);
        let mut rights = QpAttributes::to(QpState::ReadyToSend);
        rights.access = Some(Access::REMOTE | Access::FLUSH);
        b.qp.modify(&rights).unwrap();
        // SAFETY: the mapping outlives the region.
        let durable = unsafe { b.qp.domain().register(map.as_mut_ptr(), 8, 0, Access::FULL | Access::FLUSH) };
        let durable = durable.unwrap();
        let at = Remote { address: 0, rkey: durable.key() };
        a.memory.fill(.., 1).unwrap();
        let trap = Trap::set("msync");
        thread::scope(|scope| {
            scope.spawn(|| {
                post(&a, Operation::Flush { at, len: None, placement: Access::FLUSH }, &[]);
                post(&a, Operation::AtomicWrite(b.memory.remote(0)), &[a.memory.sge(..)]);
            });
            trap.while_sprung(|| {
                assert_eq!(b.run(Operation::Write(a.memory.remote(0)), &[]), Status::Success);
                assert_eq!((a.cq.poll(1, drop).unwrap(), b.memory.to_vec(..).unwrap()), (0, vec![0; 8]));
            });
        });
        assert_eq!([a.next().status, a.next().status], [Status::Success; 2]);
        assert_eq!(b.memory.to_vec(..).unwrap(), [1; 8]);
    }
}

#[test]
fn an_explanation_is_written_under_no_lock_and_before_the_program_hears_of_the_failure() {
    let (a, _b) = ends(4, &[]);
    let trap = Trap::set("with key 0x00000007");
    thread::scope(|scope| {
        scope.spawn(|| post(&a, Operation::Send, &[Sge { lkey: 7, ..a.memory.sge(..) }]));
        let (sender, heard) = mpsc::channel();
        let a = &a;
        trap.while_sprung(move || {
            assert_eq!(a.qp.state(), QpState::Error);
            scope.spawn(move || {
                let status = a.next().status;
                let is_written = TRAPS.lock().unwrap().iter().all(|(call, _)| !call.contains("0x00000007"));
                _ = sender.send(());
                assert_eq!((status, is_written), (Status::LocalProtection, true));
            });
            assert!(heard.recv_timeout(Duration::from_millis(50)).is_err());
        });
    });
}

#[test]
fn a_rule_says_under_no_lock_that_it_fires() {
    let (a, _b) = ends(5, &[]);
    a.qp.domain().device().set(Some(a.qp.qpn()), "fail", "qp-error:nth=1").unwrap();
    let trap = Trap::set("fires on request 1");
    thread::scope(|scope| {
        scope.spawn(|| post(&a, Operation::Send, &[]));
        trap.while_sprung(|| assert_eq!(a.qp.state(), QpState::Error));
    });
}

#[test]
fn misuse_is_reported_under_no_lock() {
    let (a, b) = ends(6, &[("check", "no-receive")]);
    let trap = Trap::set("check no-receive");
    thread::scope(|scope| {
        scope.spawn(|| post(&a, Operation::Send, &[]));
        trap.while_sprung(|| assert_eq!(b.qp.state(), QpState::ReadyToSend));
    });
}

#[test]
fn a_device_that_lingers_as_it_closes_holds_no_lock() {
    let (a, b) = ends(7, &[("impair", "delay=400ms")]);
    let address = a.qp.domain().device().address();
    let trap = Trap::set("the sleep of a closing device");
    thread::scope(|scope| {
        scope.spawn(|| {
            post(&a, Operation::Write(b.memory.remote(0)), &[]);
            IS_CLOSING.set(true);
            drop((a, b));
        });
        trap.while_sprung(|| {
            let is_ours = |it: &control::Endpoint| it.report().is_ok_and(|it| it.addresses == [address]);
            assert!(control::Endpoint::own().unwrap().iter().any(is_ours));
        });
    });
}

#[test]
fn a_backtrace_is_taken_under_no_lock() {
    let (a, b) = ends(9, &[("check", "no-receive")]);
    let trap = Trap::set("a backtrace");
    thread::scope(|scope| {
        scope.spawn(|| {
            IS_WATCHED.set(true);
            post(&a, Operation::Write(b.memory.remote(0)), &[]);
        });
        trap.while_sprung(|| assert_eq!(b.qp.state(), QpState::ReadyToSend));
    });
}

#[test]
fn a_changed_interface_is_asked_after_under_no_lock() {
    let (a, b) = ends(10, &[]);
    let write = || assert_eq!(a.run(Operation::Write(b.memory.remote(0)), &[]), Status::Success);
    let trap = Trap::set("getifaddrs");
    ANNOUNCER.store(NETLINK.get().unwrap(), Relaxed);
    thread::scope(|scope| {
        // An idle device does no chores.
        scope.spawn(|| {
            while ANNOUNCER.load(Relaxed) >= 0 {
                assert_eq!(b.run(Operation::Write(a.memory.remote(0)), &[]), Status::Success);
            }
        });
        trap.while_sprung(write);
    });
}

#[test]
fn a_multicast_group_is_joined_and_left_under_no_lock() {
    let (a, b) = ends(11, &[]);
    let member = a.qp.domain().queue_pair(&QpSpec::new(Service::Ud), &a.cq, &a.cq).unwrap();
    let group = [239, 0, 10, 11].into();
    for call in ["joining a group", "leaving a group"] {
        let trap = Trap::set(call);
        thread::scope(|scope| {
            scope.spawn(|| member.attach(group).and_then(|()| member.detach(group)).unwrap());
            trap.while_sprung(|| {
                assert_eq!(a.run(Operation::Write(b.memory.remote(0)), &[]), Status::Success)
            });
        });
    }
}

#[test]
fn a_silent_peer_is_probed_under_no_lock() {
    let (a, b) = ends(12, &[]);
    let (domain, qp) =
        (a.qp.domain(), a.qp.domain().queue_pair(&QpSpec::new(Service::Rc), &b.cq, &b.cq).unwrap());
    let route = Route::new(domain.device().address(), [127, 0, 10, 200].into());
    let mut peering = Peering::new(route, qp.qpn(), domain.device().active_mtu());
    peering.timeout = 1;
    qp.connect_with(&peering, Protocol::Veroce).unwrap();
    let trap = Trap::set("a probe of 127.0.10.200:");
    qp.post_send(&SendRequest::new(0, Operation::Send, &[])).unwrap();
    trap.while_sprung(|| assert_eq!(a.run(Operation::Write(b.memory.remote(0)), &[]), Status::Success));
}

#[test]
fn a_new_region_has_its_pages_unless_it_is_on_demand_or_huge() {
    const LEN: usize = 1 << 20;
    let domain = open(&[("device", "127.0.10.8"), ("quiet", "false")]).protection_domain().unwrap();
    let has_pages = |len, access| {
        let region = domain.allocate(len, Access::FULL | access).unwrap();
        let mut pages = [2; LEN / 4096];
        // SAFETY: there is a byte for each page of the least size.
        assert_eq!(unsafe { libc::mincore(region.remote(0).address as _, LEN, pages.as_mut_ptr()) }, 0);
        !pages.contains(&0)
    };
    assert!(!has_pages(LEN, Access::ON_DEMAND) && !has_pages(300 * LEN, Access::empty()));
    assert!(has_pages(LEN, Access::empty()));
}
