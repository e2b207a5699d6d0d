//! The shared-memory datapath: a [ring] from each process to each local peer of its QPs.
//!
//! A writer makes its ring when its first QP connects, hands it over by a [connection], and writes at once. Whatever
//! goes wrong closes that connection, and the writer's QPs go on over UDP, where the transport resends what was lost.

mod connection;
mod ring;

use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags, EpollTimeout};
use slab::Slab;
use veroce_proto::{Instant, Train};

pub(crate) use self::connection::Station;
use self::connection::{Closed, Connection};
pub(crate) use self::ring::{Corrupt, Headers, Record};
use self::ring::{Reader, Writer};
use super::{Descriptor, Interface};

/// What all of a process's rings in one direction may have in flight. With 128 peers each has the least window, which
/// takes three blocks: 15 MiB for both directions.
const ALL_WINDOWS: u32 = 4 << 20;
const MIN_WINDOW: u32 = 32 << 10;
/// More would only push the ring out of the CPUs' caches.
const MAX_WINDOW: u32 = 512 << 10;
/// The most rings in one direction: one for each process on two interfaces. Further peers get UDP.
const MAX_RINGS: usize = 256;
/// How often a program that polls looks at the connections.
const SERVICE_INTERVAL: Duration = Duration::from_micros(200);
const EVENTS_AT_ONCE: usize = 64;

/// A ring that we write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RingId(u16);

struct Outbound {
    writer: Writer,
    /// `None` once the reader has gone.
    connection: Option<Connection>,
    source: IpAddr,
    reader: Station,
    /// The reader's limit on our window, and the window that our QPs have been given.
    granted: u32,
    window: u32,
    qps: u32,
}

/// A ring that we read.
pub(crate) struct Inbound {
    pub reader: Reader,
    pub writer: Station,
    pub destination: IpAddr,
    /// `None` once the writer has gone. What it published is still read.
    connection: Option<Connection>,
    granted: u32,
}

/// What a descriptor in the epoll set is.
#[derive(Clone, Copy)]
enum Source {
    Listener,
    Caller,
    Inbound,
    Outbound,
}

impl Source {
    const ALL: [Self; 4] = [Self::Listener, Self::Caller, Self::Inbound, Self::Outbound];

    fn event(self, key: usize) -> EpollEvent {
        EpollEvent::new(EpollFlags::EPOLLIN, (key * Self::ALL.len() + self as usize) as u64)
    }

    fn of(event: &EpollEvent) -> (Self, usize) {
        (Self::ALL[event.data() as usize % Self::ALL.len()], event.data() as usize / Self::ALL.len())
    }
}

/// What has happened on this datapath.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RingCounters {
    pub sent: u64,
    pub received: u64,
    pub overruns: u64,
    pub corrupt: u64,
}

/// All of one process's rings on one interface.
pub(crate) struct Rings {
    /// The engine takes them out while it reads them.
    pub inbound: Slab<Inbound>,
    pub counters: RingCounters,
    slot: u8,
    link: u32,
    readiness: Epoll,
    listeners: Slab<(IpAddr, Descriptor)>,
    /// Connections whose greeting has not come, and the address that each called.
    callers: Slab<(IpAddr, Connection)>,
    outbound: Slab<Outbound>,
    /// The rings that may have unpublished records.
    unpublished: Vec<RingId>,
    /// The rings that have a new window, or have closed.
    changed: Vec<RingId>,
    next_service: Instant,
    /// Every writer will wake us, or has done so by a message that is still unread.
    is_armed: bool,
}

impl Rings {
    pub(super) fn new(interface: &Interface, slot: u8) -> io::Result<Self> {
        Ok(Self {
            inbound: Slab::new(),
            counters: RingCounters::default(),
            slot,
            link: interface.index(),
            readiness: crate::net::descriptor::open_epoll()?,
            listeners: Slab::new(),
            callers: Slab::new(),
            outbound: Slab::new(),
            unpublished: Vec::new(),
            changed: Vec::new(),
            next_service: Instant::NEVER,
            is_armed: true,
        })
    }

    /// It is readable while [`service`](Self::service) has something to do.
    pub fn descriptor(&self) -> RawFd {
        self.readiness.0.as_raw_fd()
    }

    /// Whether any QP has ever been able to use shared memory.
    #[inline]
    pub fn is_in_use(&self) -> bool {
        self.next_service != Instant::NEVER
    }

    /// Lets local peers find us at these addresses, and at no others. Where that fails, they use UDP.
    pub fn listen(&mut self, addresses: &[IpAddr]) {
        self.next_service = Instant::ZERO;
        self.listeners.retain(|_, (address, listener)| {
            addresses.contains(address) || self.readiness.delete(&*listener).is_err()
        });
        for &address in addresses {
            if self.listeners.iter().all(|(_, (other, _))| *other != address)
                && let Ok(listener) = (Station { address, slot: self.slot }).listen(self.link)
                && self.readiness.add(&listener, Source::Listener.event(self.listeners.vacant_key())).is_ok()
            {
                self.listeners.insert((address, listener));
            }
        }
    }

    /// The ring for one more QP from `source` to `reader`, if that is a process here that shares memory.
    pub fn join(&mut self, source: IpAddr, reader: Station) -> Option<RingId> {
        let is_it = |it: &Outbound| (it.source, it.reader) == (source, reader) && it.connection.is_some();
        let found = self.outbound.iter().find(|(_, it)| is_it(it)).map(|(key, _)| key);
        let key = found.or_else(|| self.connect(source, reader).ok())?;
        self.outbound[key].qps += 1;
        Some(RingId(key as u16))
    }

    fn connect(&mut self, source: IpAddr, reader: Station) -> io::Result<usize> {
        if self.outbound.len() == MAX_RINGS {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        let connection = Connection::to(reader, self.link)?;
        let (writer, file) = Writer::create()?;
        connection.greet(Station { address: source, slot: self.slot }, &file)?;
        self.readiness.add(&connection, Source::Outbound.event(self.outbound.vacant_key()))?;
        let (connection, granted, window) = (Some(connection), MIN_WINDOW, MIN_WINDOW);
        let key =
            self.outbound.insert(Outbound { writer, connection, source, reader, granted, window, qps: 0 });
        self.share_windows();
        Ok(key)
    }

    /// A QP no longer uses a ring, which closes with its last.
    pub fn leave(&mut self, id: RingId) {
        self.flush();
        let key = usize::from(id.0);
        self.outbound[key].qps -= 1;
        if self.outbound[key].qps == 0 {
            close(&self.readiness, self.outbound.remove(key).connection);
            self.changed.retain(|other| *other != id);
            self.share_windows();
        }
    }

    /// The bytes that a ring's QPs may have in flight together, or `None` if it has closed.
    pub fn window(&self, id: RingId) -> Option<u32> {
        let ring = &self.outbound[usize::from(id.0)];
        ring.connection.as_ref().map(|_| ring.window)
    }

    /// The rings whose [`window`](Self::window) has changed since the last call.
    pub fn take_changed(&mut self) -> Vec<RingId> {
        std::mem::take(&mut self.changed)
    }

    /// Lends `fill` the room for a packet. If the ring is full, the packet is lost.
    #[inline]
    pub fn push<E>(
        &mut self,
        id: RingId,
        payload_len: usize,
        fill: impl FnOnce(&mut Headers, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let Some(outcome) = self.writer(id).push(payload_len, fill) else {
            self.counters.overruns += 1;
            return Ok(());
        };
        outcome.map(|()| self.counters.sent += 1)
    }

    /// The same for a train, in as few records as hold it. `fill` is told which of its packets each is for.
    #[inline]
    pub fn push_train<E>(
        &mut self,
        id: RingId,
        train: &Train<'_>,
        mut fill: impl FnMut(Range<u32>, &mut Headers, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut start = 0;
        while start < train.packets {
            let (writer, left) = (self.writer(id), train.packets - start);
            let fill = |packets, headers: &mut _, room: &mut _| fill(start..start + packets, headers, room);
            let Some(packets) = writer.push_train(train.mtu, left, fill).transpose()? else {
                self.counters.overruns += u64::from(left);
                break;
            };
            writer.show();
            self.counters.sent += u64::from(packets);
            start += packets;
        }
        Ok(())
    }

    /// A ring's writer, whose records the next flush publishes.
    #[inline]
    fn writer(&mut self, id: RingId) -> &mut Writer {
        let writer = &mut self.outbound[usize::from(id.0)].writer;
        if !writer.has_news() {
            self.unpublished.push(id);
        }
        writer
    }

    /// Publishes what has been pushed, and wakes the readers that sleep.
    #[inline]
    pub(super) fn flush(&mut self) {
        while let Some(id) = self.unpublished.pop() {
            let Outbound { writer, connection, .. } = &mut self.outbound[usize::from(id.0)];
            if writer.publish() {
                connection.iter().for_each(|connection| connection.tell(0));
            }
        }
    }

    /// Asks every writer to wake us. Returns whether all rings are still empty, so that we may sleep.
    pub fn arm(&mut self) -> bool {
        self.is_armed = self.inbound.iter().all(|(_, ring)| ring.reader.ask_to_be_woken());
        self.is_armed
    }

    /// Whether a thread that has slept on the [`descriptor`](Self::descriptor) since [`arm`](Self::arm) may sleep on.
    #[inline]
    pub fn is_armed(&self) -> bool {
        self.is_armed
    }

    #[inline]
    pub fn is_service_due(&self, now: Instant) -> bool {
        now >= self.next_service
    }

    /// Takes new rings, doorbells and windows, and notices who has gone.
    pub fn service(&mut self, now: Instant) {
        self.next_service = now + SERVICE_INTERVAL;
        let mut events = [EpollEvent::empty(); EVENTS_AT_ONCE];
        // Enough to hear every connection once, and no more, so that a flood does not hold us here.
        for _ in 0..3 * MAX_RINGS / EVENTS_AT_ONCE {
            let count = self.readiness.wait(&mut events, EpollTimeout::ZERO).unwrap_or(0);
            for event in &events[..count] {
                match Source::of(event) {
                    (Source::Listener, key) => self.accept(key),
                    (Source::Caller, key) => self.admit(key),
                    (Source::Inbound, key) => self.hear_writer(key),
                    (Source::Outbound, key) => self.hear_reader(key),
                }
            }
            if count < EVENTS_AT_ONCE {
                break;
            }
        }
    }

    fn accept(&mut self, key: usize) {
        for _ in 0..MAX_RINGS {
            let (address, listener) = &self.listeners[key];
            let caller = match listener.accept(false) {
                Ok(socket) => Connection::of_this_user(socket),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                // We are out of descriptors or memory. Closing tells those who wait to use UDP.
                Err(_) => return close(&self.readiness, Some(self.listeners.remove(key).1)),
            };
            if let Ok(caller) = caller
                && self.callers.len() + self.inbound.len() < MAX_RINGS
                && self.readiness.add(&caller, Source::Caller.event(self.callers.vacant_key())).is_ok()
            {
                let key = self.callers.insert((*address, caller));
                self.admit(key);
            }
        }
    }

    fn admit(&mut self, key: usize) {
        let Some(greeting) = self.callers.get(key).and_then(|(_, caller)| caller.greeting().transpose())
        else {
            return;
        };
        let (destination, connection) = self.callers.remove(key);
        if let Ok((writer, file)) = greeting
            && let Ok(reader) = Reader::open(&file)
            && self
                .readiness
                .modify(&connection, &mut Source::Inbound.event(self.inbound.vacant_key()))
                .is_ok()
        {
            let connection = Some(connection);
            self.inbound.insert(Inbound { reader, writer, destination, connection, granted: MIN_WINDOW });
            self.is_armed = false;
            self.share_windows();
        } else {
            close(&self.readiness, Some(connection));
        }
    }

    fn hear_writer(&mut self, key: usize) {
        let Some(ring) = self.inbound.get_mut(key) else { return };
        self.is_armed = false;
        if ring.connection.as_ref().is_some_and(|connection| connection.hear() == Err(Closed)) {
            close(&self.readiness, ring.connection.take());
            self.remove_if_finished(key);
        }
    }

    fn hear_reader(&mut self, key: usize) {
        let Some(ring) = self.outbound.get_mut(key) else { return };
        match ring.connection.as_ref().map(Connection::hear) {
            Some(Ok(Some(window))) => {
                ring.granted = window.clamp(MIN_WINDOW, MAX_WINDOW);
                self.share_windows();
            }
            Some(Err(Closed)) => {
                close(&self.readiness, ring.connection.take());
                self.changed.push(RingId(key as u16));
            }
            _ => {}
        }
    }

    /// Lets go of a ring whose writer has gone, once it has been read.
    pub fn remove_if_finished(&mut self, key: usize) {
        if self.inbound[key].is_orphaned() && self.inbound[key].reader.is_empty() {
            self.remove(key);
        }
    }

    /// Stops reading a ring. Its writer, if it lives, goes on over UDP.
    pub fn remove(&mut self, key: usize) {
        close(&self.readiness, self.inbound.remove(key).connection);
        self.share_windows();
    }

    /// Gives each ring an equal share of its direction's memory. A writer keeps to the lesser of both ends' shares.
    fn share_windows(&mut self) {
        let grant = share(self.inbound.len());
        for (_, ring) in &mut self.inbound {
            if std::mem::replace(&mut ring.granted, grant) != grant {
                ring.connection.iter().for_each(|connection| connection.tell(grant));
            }
        }
        let own = share(self.outbound.len());
        for (key, ring) in &mut self.outbound {
            let window = own.min(ring.granted);
            if std::mem::replace(&mut ring.window, window) != window {
                self.changed.push(RingId(key as u16));
                ring.writer.trim(window.into());
            }
        }
    }

    /// Gives back the pages that rings have touched beyond their windows.
    pub(super) fn trim(&mut self) {
        self.outbound.iter_mut().for_each(|(_, ring)| ring.writer.trim(ring.window.into()));
    }
}

impl Inbound {
    #[inline]
    pub fn is_orphaned(&self) -> bool {
        self.connection.is_none()
    }
}

/// A power of two, so that it seldom changes as peers come and go.
fn share(rings: usize) -> u32 {
    (ALL_WINDOWS / rings.next_power_of_two() as u32).clamp(MIN_WINDOW, MAX_WINDOW)
}

/// Closing alone would leave the socket in the set while a child that is about to `exec` has a copy.
fn close(readiness: &Epoll, socket: Option<impl AsFd>) {
    socket.into_iter().for_each(|socket| _ = readiness.delete(socket));
}
