//! The objects that a program holds. Each keeps alive what it was made from, so they can be dropped in any order.

mod completion;
mod device;
mod domain;
mod endpoint;
mod event;
mod event_wait;
mod home;
mod queue_pair;
mod region;
mod shared_receive;
mod window;
mod xrc;

pub use completion::{CompletionChannel, CompletionQueue, Notify};
pub use device::Device;
pub use domain::ProtectionDomain;
pub use endpoint::Endpoint;
pub use event::{Event, EventKind};
pub use queue_pair::{QueuePair, SendBatch};
pub use region::{ForeignRegion, MemoryRegion};
pub use shared_receive::SharedReceiveQueue;
pub use window::{MemoryWindow, WindowType};
pub use xrc::XrcDomain;
