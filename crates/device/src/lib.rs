//! A software RDMA device with a safe verbs API, over ordinary Ethernet.
//!
//! The objects are those of verbs: a [`Device`] has [`ProtectionDomain`]s and [`CompletionQueue`]s, and a domain
//! has [`MemoryRegion`]s and [`QueuePair`]s. All can be shared between threads. Peers are served whether or not the
//! program makes calls.
//!
//! ```
//! use std::time::Duration;
//! use veroce_device::{Access, Device, Operation, QpSpec, SendRequest, Service, Settings, Status};
//!
//! let mut settings = Settings::default();
//! settings.set("device", "lo")?;
//! settings.set("impair", "loss=10%,seed=7")?;
//! let device = Device::open(&settings)?;
//! let domain = device.protection_domain()?;
//! let cq = device.completion_queue(16)?;
//!
//! // Two QPs, which would usually be on two hosts and send each other their endpoints.
//! let a = domain.queue_pair(&QpSpec::new(Service::Rc), &cq, &cq)?;
//! let b = domain.queue_pair(&QpSpec::new(Service::Rc), &cq, &cq)?;
//! let (at_a, at_b) = (a.endpoint(device.address())?, b.endpoint(device.address())?);
//! a.connect(&at_a, &at_b)?;
//! b.connect(&at_b, &at_a)?;
//!
//! let source = domain.allocate(1 << 20, Access::empty())?;
//! let target = domain.allocate(1 << 20, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
//! source.fill(.., 0xAB)?;
//! a.post_send(&SendRequest::new(1, Operation::Write(target.remote(0)), &[source.sge(..)]))?;
//! assert_eq!(cq.wait(Duration::from_secs(10))?.status, Status::Success);
//! assert_eq!(target.to_vec(..)?, source.to_vec(..)?);
//! # Ok::<(), veroce_device::Error>(())
//! ```

mod after_unlock;
mod api;
mod closing;
pub mod cm;
pub mod control;
#[doc(hidden)]
pub mod diagnostics;
mod engine;
mod error;
pub mod key_file;
pub mod limits;
mod mailbox;
mod memory;
mod moderation;
mod net;
mod process;
mod profile_file;
mod progress;
mod readiness;
pub mod settings;
mod shards;
mod shared;
#[doc(hidden)]
pub mod testing;

pub use api::*;
pub use engine::DeviceCounters;
pub use error::Error;
#[doc(hidden)]
pub use memory::exchange_fault_action;
pub use net::{Interface, NetCounters, NetError};
#[doc(hidden)]
pub use process::{before_abrupt_exit, on_interface_change};
#[doc(hidden)]
pub use readiness::Readiness;
pub use veroce_proto::congestion::{CongestionStatus, PathState, PathStatus};
pub use veroce_proto::{
    Access, AttributeSet, Bind, Completed, Completion, Counters, Data, DatagramSource, Destination,
    Impairment, Instant, ModifyError, Mtu, Operation, Peering, PostError, QpAttributes, QpSpec, QpState,
    Remote, Route, SendRequest, SettingError, Settings, Sge, SharedMemory, Status,
};
pub use veroce_wire::{Protocol, Psn, Qpn, Service};
