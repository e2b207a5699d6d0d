//! Sealers in virtual time, on a wire that the tests can read and rewrite.

mod attacks;
mod key_files;
mod presence;
mod sessions;
mod wire;
