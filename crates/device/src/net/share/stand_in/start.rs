//! Starts a stand-in from any program that links this crate, with nothing to install.
//!
//! The new process loads the object that holds this code, with a variable set that makes a constructor run the
//! stand-in before any `main`. That object is the program itself, or else a library, which the dynamic loader
//! preloads into libgcc for want of any program that every system has. It is a fresh image, since a mere fork would keep the program's memory alive.

#![allow(unsafe_code)]

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, SigmaskHow};

use super::super::group_handle::GroupHandle;
use super::super::lock_file::LockFile;
use super::super::slot_table::SlotTable;
use super::StandIn;
use crate::net::Descriptor;

/// What `ps` shows.
const NAME: &CStr = c"veroce-stand-in";
/// Holds the interface's index and the group's user.
const VARIABLE: &CStr = c"VEROCE_BE_STAND_IN";
const STACK_LEN: usize = 64 << 10;

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = before_main;
/// Without the constructor, the new process would be a second run of the program.
static HAS_CONSTRUCTOR: AtomicBool = AtomicBool::new(false);

unsafe extern "C" {
    /// `clone`, under the name that ThreadSanitizer does not take for a fork.
    fn __clone(
        run: extern "C" fn(*mut c_void) -> c_int,
        stack: *mut c_void,
        flags: c_int,
        argument: *mut c_void,
        ...
    ) -> c_int;
    /// Only its address is used, to find libgcc.
    fn _Unwind_Backtrace();
}

extern "C" fn before_main() {
    HAS_CONSTRUCTOR.store(true, Relaxed);
    // SAFETY: nothing changes the environment before `main`, and a setuid program is not to trust it.
    let value = unsafe {
        let value = libc::getenv(VARIABLE.as_ptr());
        if value.is_null() || libc::getauxval(libc::AT_SECURE) != 0 {
            return;
        }
        CStr::from_ptr(value).to_string_lossy()
    };
    let place = value.split_once(' ').and_then(|(link, owner)| link.parse().ok().zip(owner.parse().ok()));
    let status = place.is_none_or(|(link, owner)| become_stand_in(link, owner).is_err());
    // SAFETY: it has no precondition.
    unsafe { libc::_exit(status.into()) }
}

/// Lets go of all that came from the program, and serves.
fn become_stand_in(link: u32, owner: u32) -> io::Result<()> {
    let inherited = std::fs::read_dir("/proc/self/fd")?.flatten();
    let inherited: Vec<RawFd> = inherited.filter_map(|it| it.file_name().to_str()?.parse().ok()).collect();
    // SAFETY: nothing in this process owns a descriptor yet, and `execute` has put ours at 0, 1 and 2.
    let [handle, slots] = unsafe {
        inherited.into_iter().filter(|&number| number > 1).for_each(|number| _ = libc::close(number));
        [0, 1].map(|number| Descriptor::new(OwnedFd::from_raw_fd(number)))
    };
    _ = prctl::set_name(NAME);
    _ = std::env::set_current_dir("/");
    _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    SigSet::empty().thread_set_mask()?;
    StandIn::new(GroupHandle(handle), SlotTable(LockFile(slots)), link, owner)?.run();
    Ok(())
}

/// Runs the stand-in as a thread of this process, which can do all but speak for this process.
pub(in crate::net::share) fn as_thread(
    handle: &GroupHandle,
    slots: SlotTable,
    link: u32,
    owner: u32,
) -> io::Result<()> {
    let handle = GroupHandle(Descriptor::new(copy(&handle.0)?));
    let stand_in = StandIn::new(handle, slots, link, owner)?;
    crate::process::spawn("veroce-stand-in", move || stand_in.run()).map(drop)
}

/// What the new processes need, made beforehand since they may not allocate.
struct Plan {
    program: *const c_char,
    arguments: *const *const c_char,
    environment: *const *const c_char,
    descriptors: [RawFd; 3],
    second_stack: *mut c_void,
}

/// Starts the stand-in as a process. Whether it came to run shows only in its keeping `slots` open.
pub(in crate::net::share) fn as_process(
    handle: &GroupHandle,
    slots: &SlotTable,
    link: u32,
    owner: u32,
) -> io::Result<()> {
    // An orphan would become the child of a container's first process, which could then find it with `wait`.
    if std::process::id() == 1 || !HAS_CONSTRUCTOR.load(Relaxed) {
        return Err(io::ErrorKind::Unsupported.into());
    }
    std::hint::black_box(&CONSTRUCTOR);
    let variable = |name: &[u8], value: &[u8]| CString::new([name, b"=", value].concat());
    let mut environment = vec![variable(VARIABLE.to_bytes(), format!("{link} {owner}").as_bytes())?];
    if let Some(path) = std::env::var_os("LD_LIBRARY_PATH") {
        environment.push(variable(b"LD_LIBRARY_PATH", path.as_bytes())?);
    }
    // SAFETY: it has no precondition.
    let auxiliary = |kind| ptr::with_exposed_provenance(unsafe { libc::getauxval(kind) } as usize);
    let (program, arguments) =
        match object_at(before_main as _).filter(|&ours| Some(ours) != object_at(auxiliary(libc::AT_PHDR))) {
            None => (c"/proc/self/exe", [NAME.as_ptr(), ptr::null(), ptr::null()]),
            Some(library) => {
                let found = object_at(auxiliary(libc::AT_BASE)).zip(object_at(_Unwind_Backtrace as _));
                let (loader, libgcc) = found.ok_or(io::ErrorKind::NotFound)?;
                // The library may have been deleted, or be closed to the user that we have become.
                std::fs::File::open(OsStr::from_bytes(library.to_bytes()))?;
                environment.push(variable(b"LD_PRELOAD", library.to_bytes())?);
                (loader, [NAME.as_ptr(), libgcc.as_ptr(), ptr::null()])
            }
        };
    let environment: Vec<_> = environment.iter().map(|it| it.as_ptr()).chain([ptr::null()]).collect();
    let (handle, slots) = (copy(&handle.0)?, copy(&slots.0.0)?);
    let mut stacks = vec![0u128; 2 * STACK_LEN / size_of::<u128>()];
    let top =
        |number: usize, stacks: &mut [u128]| stacks.as_mut_ptr().wrapping_byte_add(number * STACK_LEN).cast();
    let mut plan = Plan {
        program: program.as_ptr(),
        arguments: arguments.as_ptr(),
        environment: environment.as_ptr(),
        // Should the library not load, what the loader prints goes nowhere.
        descriptors: [&handle, &slots, &slots].map(AsRawFd::as_raw_fd),
        second_stack: top(2, &mut stacks),
    };

    // The program's handlers must not run in a child, and it must not adopt the orphan.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let is_subreaper = prctl::get_child_subreaper() == Ok(true) && prctl::set_child_subreaper(false).is_ok();
    // SAFETY: the children share our memory, and we sleep until they have done with `plan` and their stacks. With no
    // signal in the flags, the first one's end raises no SIGCHLD, and only a wait with `__WCLONE` finds it.
    let outcome = unsafe {
        let child = __clone(detach, top(1, &mut stacks), FLAGS, (&raw mut plan).cast());
        crate::net::socket::checked(child)
            .map(|child| _ = libc::syscall(libc::SYS_wait4, child, 0, libc::__WCLONE, 0))
    };
    if is_subreaper {
        prctl::set_child_subreaper(true)?;
    }
    mask.thread_set_mask()?;
    outcome
}

/// Untraced, so that neither gdb nor `strace -f` follows it and waits for it.
const FLAGS: c_int = libc::CLONE_VM | libc::CLONE_VFORK | libc::CLONE_UNTRACED;

/// The first child, which leaves the second an orphan in a session of its own.
extern "C" fn detach(plan: *mut c_void) -> c_int {
    // SAFETY: `plan` is `as_process`'s. Only bare system calls are made, since tools hook libc's.
    unsafe {
        libc::syscall(libc::SYS_setsid);
        __clone(execute, (*plan.cast::<Plan>()).second_stack, FLAGS | libc::SIGCHLD, plan);
        // Valgrind would report on this process if it exited, or called `kill`.
        let mut info: libc::siginfo_t = std::mem::zeroed();
        info.si_code = libc::SI_QUEUE;
        libc::syscall(libc::SYS_rt_sigqueueinfo, libc::syscall(libc::SYS_getpid), libc::SIGKILL, &info);
    }
    0
}

extern "C" fn execute(plan: *mut c_void) -> c_int {
    // SAFETY: as in `detach`.
    unsafe {
        let plan = &*plan.cast::<Plan>();
        for (number, descriptor) in plan.descriptors.into_iter().enumerate() {
            libc::syscall(libc::SYS_dup3, descriptor, number, 0);
        }
        libc::syscall(libc::SYS_execve, plan.program, plan.arguments, plan.environment);
    }
    1
}

/// A copy above standard error, which the program may have closed.
fn copy(descriptor: &Descriptor) -> io::Result<OwnedFd> {
    let new = fcntl(descriptor, FcntlArg::F_DUPFD_CLOEXEC(3))?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(new) })
}

/// The file of the loaded object that has this address.
fn object_at(address: *const c_void) -> Option<&'static CStr> {
    // SAFETY: zeros are a `Dl_info`, and the objects that we ask about are never unloaded.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null())
            .then(|| CStr::from_ptr(found.dli_fname))
    }
}
