//! The safe API on real sockets, over loopback.

mod lifetimes;
mod protection;
mod rig;
mod transfers;
