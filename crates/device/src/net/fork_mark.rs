//! Tells whether this process is a copy of the one that made the mark, even after a fork that ran no handlers.
//!
//! The mark is a byte in a page that the kernel wipes in a child (`MADV_WIPEONFORK`), so asking takes no system call.

#![allow(unsafe_code)]

use memmap2::MmapMut;

pub(super) enum ForkMark {
    Page(MmapMut),
    /// For a sandbox that cannot wipe pages.
    ProcessId(u32),
}

impl ForkMark {
    pub fn new() -> Self {
        Self::page().map_or_else(|| Self::ProcessId(std::process::id()), Self::Page)
    }

    fn page() -> Option<MmapMut> {
        const NO_SUCH_ADVICE: libc::c_int = -1;
        let mut page = MmapMut::map_anon(1).ok()?;
        page[0] = 1;
        // SAFETY: the page is ours, and neither advice changes it in this process.
        let mut takes = |advice| unsafe { libc::madvise(page.as_mut_ptr().cast(), 1, advice) } == 0;
        // Some emulators accept any advice, and follow none.
        (!takes(NO_SUCH_ADVICE) && takes(libc::MADV_WIPEONFORK)).then_some(page)
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        match self {
            // SAFETY: the byte is mapped. The load is volatile, since a fork changes it unseen by the compiler.
            Self::Page(page) => (unsafe { page.as_ptr().read_volatile() }) == 0,
            Self::ProcessId(id) => *id != std::process::id(),
        }
    }
}

#[cfg(test)]
mod tests {
    use nix::sys::wait::{WaitStatus, waitpid};
    use nix::unistd::{ForkResult, fork};

    use super::*;

    #[test]
    fn a_child_knows_that_it_is_one_and_its_parent_is_unchanged() {
        let marks = [ForkMark::new(), ForkMark::ProcessId(std::process::id())];
        // SAFETY: the child only reads the marks and exits.
        match unsafe { fork() }.unwrap() {
            // SAFETY: as above.
            ForkResult::Child => unsafe {
                libc::_exit(marks.iter().filter(|it| it.is_inherited()).count() as i32)
            },
            ForkResult::Parent { child } => {
                assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 2)))
            }
        }
        assert!(!marks.iter().any(ForkMark::is_inherited));
    }
}
