//! The part of `--check` that is about a program's calls, objects and exit. The device checks queues and packets.

mod objects;
mod portability;
mod status;

pub use self::objects::{disown, on_create, on_free, wait_for_acknowledgments};
pub use self::portability::{judges_portability, linux_refuses, report_unportable};
pub use self::status::exit_status;
