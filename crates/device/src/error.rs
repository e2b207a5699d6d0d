//! Why a call on the device failed.

use std::io;

use veroce_proto::{Access, Fault, ModifyError, PostError, SettingError, Violation};

use crate::cm::ConnectError;
use crate::settings::LoadError;
use crate::{NetError, limits};

/// Why a call on the device failed. What goes wrong later, on the wire, is a completion's `Status`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The network cannot be used.
    #[error(transparent)]
    Net(#[from] NetError),
    /// The settings cannot be read.
    #[error(transparent)]
    Settings(#[from] LoadError),
    /// A setting cannot be made.
    #[error(transparent)]
    Setting(#[from] SettingError),
    /// A request was not accepted.
    #[error(transparent)]
    Post(#[from] PostError),
    /// A QP's attributes cannot be changed so.
    #[error(transparent)]
    Modify(#[from] ModifyError),
    /// A connection was not made.
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// A size is over the device's limit.
    #[error("{asked} {what} were asked for, and the most is {most}")]
    Limit {
        /// What was counted.
        what: &'static str,
        /// How many were asked for.
        asked: usize,
        /// The limit.
        most: u32,
    },
    /// The device has as many objects of this kind as it can.
    #[error("all {most} {what} are in use; destroy some first")]
    Exhausted {
        /// The kind.
        what: &'static str,
        /// The limit.
        most: u32,
    },
    /// An argument is wrong.
    #[error("{0}")]
    Invalid(String),
    /// The memory to register is not mapped, or not with the rights asked for.
    #[error("{len} bytes at {address:#x} are not all mapped {}", if *.writable { "writable" } else { "readable" })]
    Unmapped {
        /// Where it starts.
        address: usize,
        /// Its bytes.
        len: usize,
        /// Whether it had to be writable.
        writable: bool,
    },
    /// The memory to prefetch is not within an on-demand region that has the rights.
    #[doc(hidden)]
    #[error("cannot prefetch {0}")]
    Prefetch(Violation),
    /// The region has windows bound to it.
    #[error("the region has memory windows bound to it; invalidate or free them first")]
    WindowsBound,
    /// Completions were lost.
    #[error(
        "the completion queue overran its {0} entries; create it at least as deep as the queues that feed it"
    )]
    Overrun(u32),
    /// Nothing completed in time.
    #[error("nothing completed within {0:?}")]
    Timeout(std::time::Duration),
    /// The object belongs to the process that this one was forked from, or the program has closed the device's descriptors.
    #[error(
        "this object belongs to the parent process; open the device again after fork, or after closing its descriptors"
    )]
    Forked,
    /// The system refused a resource.
    #[error("cannot {}: {}{}", .0, .1, limits::remedy(.1).map(|it| format!("\nhelp: {it}")).unwrap_or_default())]
    System(&'static str, io::Error),
}

impl Error {
    /// The `errno` value that verbs gives for it.
    pub fn errno(&self) -> i32 {
        match self {
            Self::Net(error) => error.errno(),
            Self::Connect(error) => error.errno(),
            Self::Post(PostError::Full(_)) | Self::Exhausted { .. } => libc::ENOMEM,
            Self::Unmapped { .. } => libc::EFAULT,
            Self::Prefetch(violation) => match violation.fault {
                Fault::UnknownKey => libc::ENOENT,
                Fault::Rights(Access::ON_DEMAND) => libc::EINVAL,
                Fault::Rights(_) | Fault::Domain => libc::EPERM,
                _ => libc::EFAULT,
            },
            Self::WindowsBound => libc::EBUSY,
            Self::Overrun(_) => libc::EOVERFLOW,
            Self::Timeout(_) => libc::ETIMEDOUT,
            Self::Forked => libc::EACCES,
            Self::System(_, error) => error.raw_os_error().unwrap_or(libc::EIO),
            _ => libc::EINVAL,
        }
    }

    pub(crate) fn invalid(text: impl Into<String>) -> Self {
        Self::Invalid(text.into())
    }
}
