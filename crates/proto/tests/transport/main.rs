//! The transport, tested in virtual time through its public interface.

mod model;
#[expect(dead_code, unused_imports)]
mod rig;
