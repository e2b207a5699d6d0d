//! The stand-in for the kernel: a small process for each user and interface, which lasts as long as they use it.
//!
//! It admits newcomers, reads the common sockets, relays other users' packets, says that a stopped process is only
//! stopped, and ends a dead one's connections. All that it knows, its clients tell it again when they connect, so
//! it can be killed at any time.

mod client;
mod outbox;
mod question_limit;
mod referral;
mod routing;
mod start;

use std::io;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use veroce_proto::cm::{Capabilities, Cm};
use veroce_proto::{MAX_READS, Mtu};
use veroce_seal::Presence;
use veroce_wire::Protocol;

use self::client::{Client, Role};
use self::outbox::Outbox;
use self::routing::PING_PATIENCE;
pub(super) use self::start::{as_process, as_thread};
use super::connection::{LABEL_LEN, Message};
use super::group_handle::{Contents, GroupHandle};
use super::lock_file::LockFile;
use super::port_table::PortTable;
use super::slot_table::SlotTable;
use super::socket_store::{Listener, SocketStore};
use super::steering::{self, COMMON};
use super::unix::Names;
use super::{RETRY_PAUSE, prepare_common};
use crate::net::socket;

/// What is read from one socket before the others have their turn.
const TURN: usize = 64;
const MAX_STRANGERS: usize = 2 * super::MAX_PROCESSES as usize;
/// How long newcomers are left waiting when descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

struct StandIn {
    names: Names,
    owner: u32,
    handle: GroupHandle,
    contents: Contents,
    slots: SlotTable,
    ports: PortTable,
    clients: Vec<Client>,
    common: Vec<Listener>,
    /// The slots whose packets the kernel gives to the common sockets.
    diverted: Vec<u8>,
    /// A connection manager with no listener, which gives the answers that need no state.
    refuser: Cm,
    outbox: Outbox,
    /// When to bring `common` up to date with the clients' addresses.
    refresh_at: Option<Instant>,
    accept_at: Option<Instant>,
}

impl StandIn {
    fn new(handle: GroupHandle, slots: SlotTable, link: u32, owner: u32) -> io::Result<Self> {
        let (contents, ports) = (handle.contents()?, PortTable::new(COMMON));
        ports.add_file(owner, LockFile::open(&contents.ports)?);
        let capabilities = Capabilities {
            slot: COMMON,
            guid: 0,
            protocol: Protocol::RoceV2,
            mtu: Mtu::MAX,
            read_depth: MAX_READS,
        };
        Ok(Self {
            names: Names { link },
            owner,
            handle,
            contents,
            slots,
            ports,
            clients: Vec::new(),
            common: Vec::new(),
            diverted: Vec::new(),
            refuser: Cm::new(capabilities, || 1),
            outbox: Outbox::new(link),
            refresh_at: None,
            accept_at: None,
        })
    }

    fn run(mut self) {
        let mut buffer = vec![0; LABEL_LEN + usize::from(u16::MAX)];
        self.accept();
        while !self.clients.is_empty() || self.accept_at.is_some() {
            self.wait_and_serve(&mut buffer);
            self.run_timers(Instant::now());
            self.end_referrals();
            self.clients.retain(|client| client.role != Role::Gone);
        }
        // The ports are free at once, though the last farewells take a while.
        let mut outbox = std::mem::replace(&mut self.outbox, Outbox::new(self.names.link));
        drop(self);
        while let Some(due) = outbox.deadline() {
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            outbox.on_timer(Instant::now());
        }
    }

    fn wait_and_serve(&mut self, buffer: &mut [u8]) {
        let listener = if self.accept_at.is_none() { self.contents.listener.as_raw_fd() } else { -1 };
        let clients = self.clients.iter().map(|Client { connection, .. }| {
            let room = if connection.has_waiting() { libc::POLLOUT } else { 0 };
            socket::interest(connection.socket.as_raw_fd(), libc::POLLIN | room)
        });
        let others = self.common.iter().map(|it| it.socket.as_raw_fd()).chain([listener]);
        let mut interests: Vec<_> =
            clients.chain(others.map(|fd| socket::interest(fd, libc::POLLIN))).collect();
        let timeout = self.deadline().map(|due| due.saturating_duration_since(Instant::now()));
        crate::process::wait_for(&mut interests, timeout);

        let (clients, sockets) = (self.clients.len(), self.common.len());
        for (index, _) in interests.iter().enumerate().filter(|(_, it)| it.revents != 0) {
            match index.checked_sub(clients) {
                None if self.converse(index, buffer).is_err() => self.dismiss(index),
                None => {}
                Some(socket) if socket < sockets => self.read_common(socket, buffer),
                Some(_) => self.accept(),
            }
        }
    }

    fn converse(&mut self, index: usize, buffer: &mut [u8]) -> io::Result<()> {
        self.clients[index].connection.flush();
        for _ in 0..TURN {
            let received = match self.clients[index].connection.receive(buffer) {
                // It died with our messages unread. Its own are still to come, and its farewells among them.
                Err(error) if error.kind() == io::ErrorKind::ConnectionReset => continue,
                received => received?,
            };
            let Some((message, descriptors)) = received else { break };
            self.serve(index, message, &descriptors)?;
        }
        Ok(())
    }

    fn read_common(&mut self, socket: usize, buffer: &mut [u8]) {
        for _ in 0..TURN {
            let Some(datagram) = routing::read(&self.common[socket], buffer) else { return };
            self.route(&datagram, None);
        }
    }

    fn accept(&mut self) {
        for _ in 0..TURN {
            match self.contents.listener.accept(false) {
                Ok(socket) => self.clients.push(Client::new(socket, self.owner)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(_) => return self.accept_at = Some(Instant::now() + ACCEPT_PAUSE),
            }
        }
        let strangers = self.clients.iter_mut().rev().filter(|it| matches!(it.role, Role::Stranger(_)));
        strangers.skip(MAX_STRANGERS).for_each(|oldest| oldest.role = Role::Gone);
    }

    fn deadline(&self) -> Option<Instant> {
        let clients = self.clients.iter().filter_map(|client| match client.role {
            Role::Stranger(until) => Some(until),
            _ => client.pinged.filter(|_| !client.inquiries.is_empty()).map(|at| at + PING_PATIENCE),
        });
        let reports = self.clients.iter().filter_map(|client| client.limit.report_at);
        clients
            .chain(reports)
            .chain(self.refresh_at)
            .chain(self.accept_at)
            .chain(self.outbox.deadline())
            .min()
    }

    fn run_timers(&mut self, now: Instant) {
        self.accept_at.take_if(|due| *due <= now);
        if self.refresh_at.take_if(|due| *due <= now).is_some() && !self.refresh().unwrap_or(false) {
            self.refresh_at = Some(now + RETRY_PAUSE);
        }
        for index in 0..self.clients.len() {
            match self.clients[index] {
                Client { role: Role::Stranger(until), .. } if until <= now => self.dismiss(index),
                Client { pinged: Some(at), .. } if at + PING_PATIENCE <= now => {
                    self.reply_for(index, Presence::Stopped(now - at))
                }
                _ => {}
            }
        }
        for client in &mut self.clients {
            if let Some(count) = client.limit.poll_report(now) {
                client.connection.send(&Message::Refused(count));
            }
        }
        self.outbox.on_timer(now);
    }

    /// Reads the common sockets of the clients' addresses, and no others. Gives false if the store is busy.
    fn refresh(&mut self) -> io::Result<bool> {
        let wanted: Vec<_> = self.clients.iter().flat_map(|client| &client.addresses).copied().collect();
        self.common.retain(|it| wanted.contains(&it.address));
        self.outbox.close_sockets();
        let is_read = |common: &[Listener], address| common.iter().any(|it| it.address == address);
        let new: Vec<_> = wanted.into_iter().filter(|&address| !is_read(&self.common, address)).collect();
        if !new.is_empty() || self.clients.iter().any(|client| !client.needs_sockets.is_empty()) {
            let Some(lock) = self.slots.try_lock_store()? else { return Ok(false) };
            let mut store = SocketStore::open(&self.contents.store, lock, self.names.link, self.owner)?;
            Self::provide(&mut self.clients, &mut store);
            self.common.extend(store.common(&new)?.into_iter().inspect(prepare_common));
            self.steer();
        }
        for client in self.clients.iter_mut().filter(|client| client.awaits_ready) {
            client.awaits_ready = false;
            if matches!(client.role, Role::Guest(_))
                && !client.addresses.iter().all(|&it| is_read(&self.common, it))
            {
                client.role = Role::Gone;
            } else if client
                .connection
                .send_with(&Message::Ready, &[self.contents.ports.as_raw_fd()])
                .is_err()
            {
                // Its queue is full of packets, so it attached long ago, and has the table.
                client.connection.send(&Message::Ready);
            }
        }
        Ok(true)
    }

    fn steer(&self) {
        self.common.iter().for_each(|listener| _ = steering::attach(&listener.socket, &self.diverted));
    }
}
