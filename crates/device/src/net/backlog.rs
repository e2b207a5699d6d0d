//! Packets that a full socket or an unresolved neighbour could not take yet.
//!
//! The datapath says so at once, and has the thread wait once it has let go of its shard. Meanwhile later packets queue
//! here in order, and the engine makes no more data, so a sender with no window is still held to the link's rate.

use std::collections::VecDeque;
use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use veroce_proto::Instant;
use veroce_wire::Envelope;

use super::output::Output;
use super::socket;
use crate::after_unlock::{self, Key};

/// How long a batch waits for room in its socket. The interface is draining that, and a loss costs more.
const PATIENCE: Duration = Duration::from_millis(2);
/// How often a neighbour that is being resolved is looked up.
const NEIGHBOUR_PAUSE: Duration = Duration::from_micros(100);
/// Answers are still made while the backlog lasts. Those beyond this are lost.
const MAX_BYTES: usize = 4 << 20;

/// Why a batch must be sent again, as the cause of a `WouldBlock`.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Stall {
    #[error("the socket is full, after {sent} packets of the batch")]
    Full { socket: RawFd, sent: usize },
    /// The datapath gives up by itself.
    #[error("the neighbour is being resolved")]
    Neighbour,
}

impl From<Stall> for io::Error {
    fn from(stall: Stall) -> Self {
        Self::new(io::ErrorKind::WouldBlock, stall)
    }
}

impl Stall {
    /// Marks an error that says that `socket` is full.
    pub fn if_full(error: io::Error, socket: RawFd, sent: usize) -> io::Error {
        if error.kind() == io::ErrorKind::WouldBlock { Self::Full { socket, sent }.into() } else { error }
    }

    fn of(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref().copied()
    }

    fn wait_after_unlock(self) {
        after_unlock::schedule(Some(Key::Wait), move || match self {
            Self::Full { socket, .. } => {
                _ = socket::poll(&mut [socket::interest(socket, libc::POLLOUT)], PATIENCE)
            }
            Self::Neighbour => std::thread::sleep(NEIGHBOUR_PAUSE),
        });
    }
}

struct Waiting {
    envelope: Envelope,
    packets: Vec<u8>,
    segment_len: usize,
    /// How many of them have left, and since when its socket has been full.
    sent: usize,
    full_since: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Backlog {
    batches: VecDeque<Waiting>,
    bytes: usize,
}

impl Backlog {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    #[cold]
    fn push(
        &mut self,
        envelope: &Envelope,
        packets: &[u8],
        segment_len: usize,
        sent: usize,
    ) -> io::Result<()> {
        if self.bytes + packets.len() > MAX_BYTES {
            return Err(io::Error::from_raw_os_error(libc::ENOBUFS));
        }
        self.bytes += packets.len();
        let (envelope, packets) = (*envelope, packets.to_vec());
        self.batches.push_back(Waiting { envelope, packets, segment_len, sent, full_since: None });
        Ok(())
    }
}

impl Output {
    /// Sends finished packets, in the envelope last prepared: now, or else when there is room.
    #[inline]
    pub fn deliver(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        if !self.backlog.is_empty() {
            return self.backlog.push(envelope, packets, segment_len, 0);
        }
        self.deliver_now(now, envelope, packets, segment_len).or_else(|error| match Stall::of(&error) {
            Some(Stall::Full { sent, .. }) => self.backlog.push(envelope, packets, segment_len, sent),
            Some(Stall::Neighbour) => self.backlog.push(envelope, packets, segment_len, 0),
            None => Err(error),
        })
    }

    /// Sends what there is room for, and drops what has waited for it too long.
    #[cold]
    pub fn send_backlog(&mut self, now: Instant) {
        while let Some(mut batch) = self.backlog.batches.pop_front() {
            let Waiting { envelope, packets, segment_len, sent, full_since } = &mut batch;
            let outcome = self.datapath.prepare(now, envelope).and_then(|()| match *sent {
                0 => self.deliver_now(now, envelope, packets, *segment_len),
                sent => self.datapath.send_rest(envelope, packets, *segment_len, sent),
            });
            let mut stall = outcome.as_ref().err().and_then(Stall::of);
            if let Some(Stall::Full { sent: so_far, .. }) = stall {
                if std::mem::replace(sent, so_far) != so_far {
                    *full_since = None;
                }
                stall = stall.filter(|_| now < *full_since.get_or_insert(now) + PATIENCE);
            }
            if let Some(stall) = stall {
                stall.wait_after_unlock();
                return self.backlog.batches.push_front(batch);
            }
            self.backlog.bytes -= packets.len();
            if let Err(error) = outcome {
                self.counters.send_failures += (packets.len().div_ceil(*segment_len) - *sent) as u64;
                self.last_error = error.raw_os_error().map(|errno| (envelope.destination, errno));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::BorrowedFd;
    use std::sync::{Arc, Mutex};

    use super::*;
    use crate::net::batch::Batch;
    use crate::net::datapath::Datapath;
    use crate::net::sealing::Sealing;
    use crate::net::share::Group;
    use crate::net::{Diagnosis, Inbox, Interface, NetError};

    /// How many more packets a socket has room for, and those that it took. Each is one byte.
    #[derive(Clone, Default)]
    struct Narrow(Arc<Mutex<(usize, Vec<u8>)>>);

    impl Datapath for Narrow {
        fn listen(&mut self, _: &Interface, _: &mut Group) -> Result<(), NetError> {
            Ok(())
        }
        fn socket(&self, _: usize) -> Option<BorrowedFd<'_>> {
            None
        }
        fn receive(&mut self, _: usize, _: usize, _: &mut Inbox) -> usize {
            0
        }
        fn overruns(&self) -> u64 {
            0
        }
        fn prepare(&mut self, _: Instant, _: &mut Envelope) -> io::Result<()> {
            Ok(())
        }
        fn takes_batches(&self) -> bool {
            true
        }
        fn send(&mut self, _: Instant, envelope: &Envelope, packets: &[u8], len: usize) -> io::Result<()> {
            self.send_rest(envelope, packets, len, 0)
        }
        fn send_rest(&mut self, _: &Envelope, packets: &[u8], _: usize, first: usize) -> io::Result<()> {
            let (room, taken) = &mut *self.0.lock().unwrap();
            for (sent, packet) in packets.iter().enumerate().skip(first) {
                *room = room.checked_sub(1).ok_or(Stall::Full { socket: -1, sent })?;
                taken.push(*packet);
            }
            Ok(())
        }
        fn diagnose(&mut self, _: Instant, _: &Envelope) -> Option<Diagnosis> {
            None
        }
    }

    #[test]
    fn packets_leave_once_and_in_order_and_a_batch_that_gets_no_room_is_dropped() {
        let socket = Narrow::default();
        let mut output = Output::new(Box::new(socket.clone()), None, Sealing::new(None, 1, true).unwrap(), 1);
        let make_room = |room| socket.0.lock().unwrap().0 = room;
        make_room(2);
        for packets in [&[1, 2, 3, 4][..], &[5, 6], &[7]] {
            output.deliver(Instant::ZERO, &Batch::new().envelope, packets, 1).unwrap();
        }
        let mut now = Instant::ZERO;
        for room in [1, 1, 0, 1] {
            make_room(room);
            output.send_backlog(now);
            assert!(after_unlock::has_jobs());
            now += PATIENCE;
        }
        assert_eq!(socket.0.lock().unwrap().1, [1, 2, 3, 4, 7]);
        assert_eq!((output.counters.send_failures, output.backlog.is_empty()), (2, true));
    }
}
