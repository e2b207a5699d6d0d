//! How a process gets the keyring: from whichever member is running, or by being the first.

use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::errno::Errno;
use nix::sys::socket::{
    Backlog, MsgFlags, UnixAddr, bind, connect, getsockname, getsockopt, listen, sockopt,
};
use nix::unistd::geteuid;

use super::keyring::{self, Keyring};
use super::local::{self, Names};
use super::{JOIN_TIMEOUT, RETRY_PAUSE};
use crate::net::{Descriptor, NetError, socket};

const NAME: &str = "door";
/// How long a running member may take to answer, before we suspect that all are stopped.
const ANSWER_TIME: Duration = Duration::from_millis(200);

/// Finds the group's keyring, or founds the group.
pub(super) fn enter(names: &Names, netdev: &str) -> Result<Keyring, NetError> {
    let deadline = Instant::now() + JOIN_TIMEOUT;
    while Instant::now() < deadline {
        match knock(names).map_err(NetError::cannot("join the processes that share this interface"))? {
            Answer::Keyring(keyring) => return Ok(keyring),
            Answer::Stranger(uid) => return Err(NetError::Impostor { netdev: netdev.to_owned(), uid }),
            Answer::None => std::thread::sleep(RETRY_PAUSE),
        }
    }
    Err(NetError::Unanswered { netdev: netdev.to_owned() })
}

/// Hands the keyring to this user's processes that are waiting. All members listen on the one door.
pub(super) fn answer(door: &Descriptor, keyring: &Keyring) {
    /// A flood of callers must not hold up the datapath.
    const AT_ONCE: usize = 16;
    for caller in std::iter::from_fn(|| door.accept(false).ok()).take(AT_ONCE) {
        if peer_uid(&caller).is_ok_and(|uid| uid == geteuid().as_raw()) {
            // A caller that gets nothing knocks again.
            _ = local::send_descriptors(&caller, &[0], &[keyring.as_raw_fd()]);
        }
    }
}

enum Answer {
    Keyring(Keyring),
    Stranger(u32),
    None,
}

fn knock(names: &Names) -> io::Result<Answer> {
    let (socket, name) = (socket::open(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0)?, names.address(NAME)?);
    // Only one process can bind the name, which elects it.
    match bind(socket.as_raw_fd(), &name) {
        Ok(()) => {
            listen(&socket, Backlog::MAXCONN)?;
            return Ok(Answer::Keyring(Keyring::found(names, &socket)?));
        }
        Err(Errno::EADDRINUSE) => {}
        Err(errno) => return Err(errno.into()),
    }
    match connect(socket.as_raw_fd(), &name) {
        Ok(()) => {}
        // The group is just starting or just ending, or its queue is full.
        Err(Errno::ECONNREFUSED | Errno::EAGAIN) => return Ok(Answer::None),
        Err(errno) => return Err(errno.into()),
    }
    let uid = peer_uid(&socket)?;
    if uid != geteuid().as_raw() {
        return Ok(Answer::Stranger(uid));
    }
    let keyring = if socket::poll(&mut [socket::interest(socket.as_raw_fd(), libc::POLLIN)], ANSWER_TIME) {
        match local::receive_descriptors(&socket, &mut [0], MsgFlags::empty()) {
            Ok((_, mut descriptors)) => descriptors.pop(),
            Err(error) if error.kind() == io::ErrorKind::ConnectionReset => None,
            Err(error) => return Err(error),
        }
    } else {
        take_from_stopped_member(names)
    };
    Ok(keyring.map_or(Answer::None, |keyring| Answer::Keyring(Keyring::from(keyring))))
}

fn peer_uid(socket: &Descriptor) -> io::Result<u32> {
    Ok(getsockopt(socket, sockopt::PeerCredentials)?.uid())
}

/// Copies the keyring out of a member that cannot answer, as when the only one is stopped in a debugger.
fn take_from_stopped_member(names: &Names) -> Option<Descriptor> {
    let prefix = names.text(keyring::NAME);
    let sockets = fs::read_to_string("/proc/thread-self/net/unix").ok()?;
    let inodes = sockets.lines().filter_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [.., inode, name] if name.strip_prefix('@')?.starts_with(&prefix) => {
            Some(format!("socket:[{inode}]"))
        }
        _ => None,
    });
    let links: Vec<_> = inodes.collect();
    let numbered = |path: String| {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry)))
    };
    let is_ours = |entry: &fs::DirEntry| {
        use std::os::unix::fs::MetadataExt;
        entry.metadata().is_ok_and(|it| it.uid() == geteuid().as_raw())
    };
    numbered("/proc".to_owned()).filter(|(_, process)| is_ours(process)).find_map(|(pid, _)| {
        let is_keyring = |entry: &fs::DirEntry| {
            fs::read_link(entry.path())
                .is_ok_and(|to| links.iter().any(|link| to.as_os_str() == link.as_str()))
        };
        let (number, _) = numbered(format!("/proc/{pid}/fd")).find(|(_, entry)| is_keyring(entry))?;
        let copy = local::copy_from(pid, number).ok()?;
        // The number may have been given to something else meanwhile.
        let name: UnixAddr = getsockname(copy.as_raw_fd()).ok()?;
        name.as_abstract()?.starts_with(prefix.as_bytes()).then_some(copy)
    })
}
