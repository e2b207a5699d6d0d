//! The device's end of its control socket.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::sync::{Arc, Weak};
use std::thread::JoinHandle;
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{MsgFlags, Shutdown, recv, send, setsockopt, shutdown, sockopt};
use nix::sys::time::TimeVal;
use veroce_wire::Qpn;

use super::message::{Request, Response};
use super::{device, is_user, name_prefix};
use crate::net::{Descriptor, FileId};
use crate::process;
use crate::shared::Shared;

/// How long a caller may keep the next one waiting, with each read or write.
const PATIENCE: TimeVal = TimeVal::new(0, 500_000);

/// Answers callers until it is dropped.
pub(crate) struct Server {
    listener: Arc<Descriptor>,
    thread: Option<JoinHandle<()>>,
    /// The process, and its generation.
    owner: (u32, u32),
}

pub(crate) fn serve(device: Weak<Shared>) -> io::Result<Server> {
    let owner = std::process::id();
    let name = format!("{}{owner}/{:016x}", name_prefix(), getrandom::u64().map_err(|_| Errno::EIO)?);
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    let listener = Arc::new(Descriptor::new(listener));
    // A program that becomes another user is still managed by the one whose name its socket has.
    let user = nix::unistd::geteuid();
    let (theirs, id, spare) = (Arc::clone(&listener), FileId::of(&listener), Descriptor::spare());
    let thread = process::spawn("veroce-control", move || {
        run(&theirs, id, spare, &device, user);
        if FileId::of(&theirs) != id {
            std::mem::forget(theirs);
        }
    })?;
    Ok(Server { listener, thread: Some(thread), owner: (owner, process::generation()) })
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        if self.owner != (std::process::id(), process::generation()) {
            // A forked child has no such thread, and a socket that the program has closed cannot wake it.
            return std::mem::forget(thread);
        }
        _ = shutdown(self.listener.as_raw_fd(), Shutdown::Both);
        _ = thread.join();
    }
}

/// `spare` lets a program that has used up its descriptors be managed.
fn run(
    listener: &Descriptor,
    ours: Option<FileId>,
    mut spare: Option<Descriptor>,
    device: &Weak<Shared>,
    user: nix::unistd::Uid,
) {
    loop {
        // A thread that waited in `accept` would hold the lowest free number, on which the program's `dup2` then fails.
        _ = poll(&mut [PollFd::new(listener.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE);
        if FileId::of(listener) != ours {
            // The program has closed our descriptors, and the numbers are its own.
            return std::mem::forget(spare);
        }
        drop(spare);
        match listener.accept(true) {
            Ok(caller) if is_user(&caller, user) => _ = converse(&caller, device),
            Ok(_stranger) => {}
            Err(_) if has_hung_up(listener) => return,
            // Descriptors have run out, and may come back.
            Err(_) => std::thread::sleep(Duration::from_millis(50)),
        }
        spare = Descriptor::spare();
    }
}

fn converse(caller: &Descriptor, device: &Weak<Shared>) -> io::Result<()> {
    setsockopt(caller, sockopt::ReceiveTimeout, &PATIENCE)?;
    setsockopt(caller, sockopt::SendTimeout, &PATIENCE)?;
    let mut line = Vec::new();
    BufReader::new(Stream(caller).take(Request::MAX_LEN)).read_until(b'\n', &mut line)?;
    // A caller that gave up while we were stopped has reported that its change was not made.
    if line.is_empty() || has_hung_up(caller) {
        return Ok(());
    }
    let response = answer(&line, &*device.upgrade().ok_or(io::ErrorKind::NotFound)?);
    let mut out = io::BufWriter::with_capacity(64 << 10, Stream(caller));
    serde_json::to_writer(&mut out, &response)?;
    out.write_all(b"\n")?;
    out.flush()
}

fn has_hung_up(socket: &Descriptor) -> bool {
    poll(&mut [PollFd::new(socket.as_fd(), PollFlags::empty())], PollTimeout::ZERO) == Ok(1)
}

fn answer(line: &[u8], shared: &Shared) -> Response {
    let act = |request| match request {
        Request::Report => device::report(shared).map(|report| Response::Report(Box::new(report))),
        Request::Set { qp, changes } => {
            device::change(shared, qp.map(Qpn::new), &changes).map(Response::Changed)
        }
    };
    let outcome = Request::parse(line).and_then(|request| act(request).map_err(|error| error.to_string()));
    outcome.unwrap_or_else(Response::Refused)
}

/// A connection whose writes raise no SIGPIPE, which would end a C program.
struct Stream<'a>(&'a Descriptor);

impl Read for Stream<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        Ok(recv(self.0.as_raw_fd(), bytes, MsgFlags::empty())?)
    }
}

impl Write for Stream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(send(self.0.as_raw_fd(), bytes, MsgFlags::MSG_NOSIGNAL)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
