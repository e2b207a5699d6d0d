//! The one descriptor that makes a process a member: it holds the door, the vault and the ledger's file.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::socket::MsgFlags;

use super::local::{self, Names};
use crate::net::Descriptor;

pub(super) const NAME: &str = "keyring";

pub(super) struct Keyring(Descriptor);

pub(super) struct Keys {
    pub door: Descriptor,
    pub vault: Descriptor,
    pub ledger: Descriptor,
}

impl Keyring {
    /// The keyring of a new group.
    pub fn found(names: &Names, door: &Descriptor) -> io::Result<Self> {
        let (keyring, vault) = (local::open_store(names, NAME)?, local::open_store(names, "vault")?);
        let ledger = Descriptor::new(memfd_create(c"veroce-ledger", MFdFlags::MFD_CLOEXEC)?);
        local::send_descriptors(&keyring, &[0], &[door, &vault, &ledger].map(AsRawFd::as_raw_fd))?;
        Ok(Self(keyring))
    }

    pub fn keys(&self) -> io::Result<Keys> {
        let (_, descriptors) = local::receive_descriptors(&self.0, &mut [0], MsgFlags::MSG_PEEK)?;
        let [door, vault, ledger] = descriptors.try_into().map_err(|_| io::ErrorKind::InvalidData)?;
        Ok(Keys { door, vault, ledger })
    }
}

impl From<Descriptor> for Keyring {
    fn from(socket: Descriptor) -> Self {
        Self(socket)
    }
}

impl AsRawFd for Keyring {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}
