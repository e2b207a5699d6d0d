//! The device's limits. Each is enforced.

use veroce_proto::testing::Limits;
pub use veroce_proto::{MAX_MESSAGE, MAX_READS, MAX_SGES};

/// The most QPs in one process on one device.
pub const MAX_QPS: u32 = 32_768;
/// The most requests in a send queue, a receive queue or a shared receive queue.
pub const MAX_QUEUE_DEPTH: u32 = 65_536;
/// The most bytes inline.
pub const MAX_INLINE: u32 = 1024;
/// The most completion queues.
pub const MAX_CQS: u32 = 65_536;
/// The most completions in a queue.
pub const MAX_CQ_DEPTH: u32 = (1 << 22) - 1;
/// The most shared receive queues.
pub const MAX_SRQS: u32 = 32_768;
/// The most multicast groups that one process has QPs attached to. Each takes a socket.
pub const MAX_GROUPS: u32 = 256;
/// The most protection domains.
pub const MAX_DOMAINS: u32 = 65_536;
/// The most memory regions, and also the most memory windows.
pub const MAX_REGIONS: u32 = 1 << 20;

pub(crate) const DESCRIPTORS_HELP: &str = "raise the limit on open files with `ulimit -n`";
pub(crate) const THREADS_HELP: &str =
    "raise the limit on threads: `ulimit -u`, or the container's limit on processes";

/// The remedy, if the system has refused a descriptor or a thread because of a limit.
pub(crate) fn remedy(cause: &std::io::Error) -> Option<&'static str> {
    match cause.raw_os_error()? {
        libc::EMFILE | libc::ETOOMANYREFS => Some(DESCRIPTORS_HELP),
        libc::EAGAIN => Some(THREADS_HELP),
        _ => None,
    }
}

/// The device's limits, or the profile's where those are lower.
pub(crate) fn under(settings: &veroce_proto::Settings) -> Limits {
    settings.profile.limits.min(Limits {
        inline: MAX_INLINE,
        qps: MAX_QPS,
        queue_depth: MAX_QUEUE_DEPTH,
        sges: MAX_SGES,
        cqs: MAX_CQS,
        cq_depth: MAX_CQ_DEPTH,
        regions: MAX_REGIONS,
        domains: MAX_DOMAINS,
        reads: MAX_READS.into(),
        srqs: MAX_SRQS,
        srq_depth: MAX_QUEUE_DEPTH,
        srq_sges: MAX_SGES,
        message: MAX_MESSAGE,
    })
}

/// Refuses a request for more than `most` of `what`.
pub(crate) fn enforce(what: &'static str, asked: usize, most: u32) -> Result<(), crate::Error> {
    if asked > most as usize { Err(crate::Error::Limit { what, asked, most }) } else { Ok(()) }
}

/// Refuses one more of `what`, when there are `count`.
pub(crate) fn make_room(what: &'static str, count: usize, most: u32) -> Result<(), crate::Error> {
    if count >= most as usize { Err(crate::Error::Exhausted { what, most }) } else { Ok(()) }
}
