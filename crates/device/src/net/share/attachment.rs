//! A member's connection to its own user's stand-in: finding or founding the group, and replacing a stand-in that dies.

use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::{Duration, Instant};

use super::connection::{Connection, Message};
use super::group_handle::GroupHandle;
use super::slot_table::SlotTable;
use super::unix::{self, Names};
use super::{JOIN_TIMEOUT, RETRY_PAUSE, stand_in};
use crate::after_unlock;
use crate::net::{Descriptor, NetError};

/// How long a stand-in may be silent before we look whether there is one.
pub(super) const START_TIME: Duration = Duration::from_millis(50);
/// After this many stand-in processes that never answered, a thread takes their place.
const MAX_FAILED_STARTS: u8 = 2;

pub(super) struct Attachment {
    pub names: Names,
    /// The group's user, which we were when we joined.
    pub owner: u32,
    pub handle: GroupHandle,
    pub connection: Option<Connection>,
    failed_starts: u8,
}

impl Attachment {
    /// Finds this user's group, or founds it.
    pub fn enter(names: Names, netdev: &str) -> Result<Self, NetError> {
        let (owner, deadline) = (nix::unistd::geteuid().as_raw(), Instant::now() + JOIN_TIMEOUT);
        let failed = NetError::cannot::<io::Error>("join the processes that share this interface");
        let name = names.group(owner).map_err(&failed)?;
        let entered = |handle, connection| Ok(Self { names, owner, handle, connection, failed_starts: 0 });
        while Instant::now() < deadline {
            // Only one process can bind the name, which elects it.
            if let Some(listener) = unix::listen_at(&name).map_err(&failed)? {
                return entered(GroupHandle::found(&listener).map_err(&failed)?, None);
            }
            // Each step may fail because the group is just starting or just ending.
            if let Ok(connection) = unix::connect_to(&name).map(Connection::new) {
                let uid = unix::peer_uid(&connection.socket).map_err(&failed)?;
                if uid != owner {
                    return Err(NetError::Impostor { netdev: netdev.to_owned(), uid });
                }
                let patience = deadline.saturating_duration_since(Instant::now());
                match connection
                    .send_with(&Message::Join, &[])
                    .and_then(|()| connection.await_descriptor(patience))
                {
                    Ok(Some(handle)) => return entered(GroupHandle(handle), Some(connection)),
                    Err(error) if error.raw_os_error() == Some(libc::EMFILE) => return Err(failed(error)),
                    _ => {}
                }
            }
            std::thread::sleep(RETRY_PAUSE);
        }
        Err(NetError::Unanswered { netdev: netdev.to_owned() })
    }

    /// Tells the stand-in, or the next one, who we are.
    pub fn introduce(&mut self, slot: u8, farewells: RawFd) -> io::Result<()> {
        let connect = || unix::connect_to(&self.names.group(self.owner)?).map(Connection::new);
        let connection = self.connection.take().map_or_else(connect, Ok)?;
        connection.send_with(&Message::Attach { slot }, &[self.handle.0.as_raw_fd(), farewells])?;
        self.connection = Some(connection);
        Ok(())
    }

    /// Starts a stand-in, unless there is one. We must be connected, or it would find no client and end.
    ///
    /// That waits for an `exec`, so under a shard's lock it is put off. A failure then shows as a stand-in's silence.
    pub fn ensure_stand_in(&mut self, slots: &SlotTable, is_under_lock: bool) -> io::Result<()> {
        let Some(theirs) = slots.elect_stand_in()? else { return Ok(()) };
        self.failed_starts = self.failed_starts.saturating_add(1);
        let (link, owner) = (self.names.link, self.owner);
        let may_be_process = self.failed_starts <= MAX_FAILED_STARTS;
        let start = move |handle: &GroupHandle| {
            if may_be_process && stand_in::as_process(handle, &theirs, link, owner).is_ok() {
                return Ok(());
            }
            tracing::debug!("the stand-in cannot be started as a process, and runs as a thread");
            stand_in::as_thread(handle, theirs, link, owner)
        };
        if !is_under_lock {
            return start(&self.handle);
        }
        let handle = GroupHandle(Descriptor::new(self.handle.0.as_fd().try_clone_to_owned()?));
        after_unlock::schedule(None, move || _ = start(&handle));
        Ok(())
    }

    /// A stand-in has answered.
    pub fn confirm(&mut self) {
        self.failed_starts = 0;
    }

    pub fn send(&mut self, message: &Message<'_>) {
        // While there is no connection, packets are lost, and the rest is said again to the next stand-in.
        self.connection.iter_mut().for_each(|connection| connection.send(message));
    }
}
