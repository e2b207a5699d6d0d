//! The processes on one interface share ports 4791 and 4794, as they would share a card.
//!
//! Each process has a *slot*, the top byte of its QP numbers, and the kernel [steers](steering) packets to that slot's
//! sockets. One user's processes are a *group*. Its sockets live in the [`socket_store`], so they outlast any one
//! process, and the CM's ports are in the [`port_table`]. Its [`stand_in`] does what needs the kernel on a card.
//!
//! The kernel lets only one user have a port, and whoever has one of its sockets can disturb the others. So a later
//! user on an address gets no socket. Its processes are *guests*, which receive on [ports of their own](guest_ports). The
//! first user's stand-in relays only what is sent to 4791 and 4794 all the same.

mod addresses;
mod attachment;
mod connection;
mod farewells;
mod group_handle;
pub(super) mod guest_ports;
mod guest_routes;
mod lock_file;
mod port_table;
mod relay;
mod slot_table;
mod slots;
mod socket_store;
mod stand_in;
mod steering;
pub(super) mod unix;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::time::Duration;

use nix::sys::epoll::{Epoll, EpollEvent, EpollFlags};
use veroce_proto::Instant;
use veroce_seal::{Challenge, Credential};
use veroce_wire::Envelope;
use veroce_wire::cm::{CommId, ServiceId};

use self::attachment::{Attachment, START_TIME};
use self::connection::{Connection, LABEL_LEN, Message};
pub(super) use self::farewells::Farewell;
use self::farewells::Farewells;
pub(super) use self::guest_routes::{GuestRoutes, Held, Route};
use self::lock_file::LockFile;
pub(crate) use self::lock_file::Sharing;
pub(crate) use self::port_table::PortClaim;
use self::port_table::PortHolder;
use self::port_table::PortTable;
use self::relay::Relay;
use self::slot_table::SlotTable;
use self::slots::Tenancy;
pub(crate) use self::slots::Tenant;
pub(super) use self::socket_store::Listener;
use self::steering::Addressee;
pub(super) use self::steering::is_for_common_slot;
use self::unix::Names;
pub(crate) use self::unix::open_loop;
use super::batch::dest_qp;
use super::inbox::{BUFFER_LEN, Entry};
use super::inquiry::Inquiry;
use super::ports::UdpPorts;
use super::{Datagram, Inbox, Interface, NetError};

/// The most processes on one interface.
pub(super) const MAX_PROCESSES: u8 = 128;
/// Generous, since a hundred processes may be starting at once on two cores.
const JOIN_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(2);
/// What a common socket asks for. The kernel caps it.
const COMMON_BUFFER: libc::c_int = 4 << 20;
/// What a process with no socket of its own takes its receive buffer to be: Linux's usual one. A relay holds more.
pub(super) const RELAY_BUFFER: usize = 416 << 10;
/// With a key, an idle process wakes this often, and so renews its farewells and credentials if the keys have changed.
const KEY_CHECK: Duration = Duration::from_millis(500);
/// As many as fit one message to the stand-in.
const MAX_CREDENTIALS: usize = u16::MAX as usize / Credential::LEN;
const MAX_FINDINGS: usize = 16;

/// This process's membership.
pub(crate) struct Group {
    slot: u8,
    netdev: String,
    /// The addresses on which our group has ports 4791 and 4794.
    held: Vec<IpAddr>,
    /// In a guest's slot, the addresses on which we have its ports.
    guest_addresses: Vec<IpAddr>,
    relays: Vec<Relay>,
    attachment: Attachment,
    /// Readable while any connection is.
    readiness: Epoll,
    slots: SlotTable,
    ports: Arc<PortTable>,
    farewells: Farewells,
    /// Only our own user's stand-in gets them, so that no other user can speak for this process.
    credentials: Vec<Credential>,
    /// The first call of `listen` has succeeded.
    is_open: bool,
    /// When to look whether the stand-in that we wait for exists, and to send what it had no room for.
    check_at: Option<Instant>,
    awaits_stand_in: bool,
    key_check_at: Option<Instant>,
    /// While some address is not received on: how long to leave between tries, and when the next is.
    relisten_pause: Option<Duration>,
    relisten_at: Option<Instant>,
    /// Who has which port, for the next call of `listen`.
    pub(super) udp_ports: UdpPorts,
    /// The entries of an inbox that is being sorted.
    unsorted: Vec<Entry>,
    /// The packets in which peers say what they have found to be wrong, and echoes. None has been checked.
    pub findings: Vec<(Envelope, Vec<u8>)>,
    /// A packet socket sees what comes from other hosts, so a relay's copy is one too many.
    pub has_tap: bool,
    /// With a key, a clear finding goes to the inbox, to be refused like any clear packet.
    pub has_key: bool,
    /// The questions about this process that its stand-in has refused.
    pub dropped_challenges: u64,
    /// Datagrams passed on to other processes.
    pub passed_on: u64,
    /// Last, so that the slot is free only when all else is.
    _slot_name: Tenancy,
}

impl Group {
    /// Joins again in a slot that has ports of its own, if [`listen`](Self::listen) found that we are a guest.
    pub fn rejoin_as_guest(&self, interface: &Interface, tenant: Tenant) -> Result<Option<Self>, NetError> {
        // Only the UDP datapath reads those ports.
        let is_guest = !self.relays.is_empty() && !self.has_tap;
        if is_guest && tenant == Tenant::Shard {
            // It would cost a later guest its slot.
            return Err(NetError::TooManyProcesses {
                netdev: self.netdev.clone(),
                limit: Tenant::Guest.limit(),
            });
        }
        is_guest.then(|| Self::join(interface, Tenant::Guest)).transpose()
    }

    pub fn join(interface: &Interface, tenant: Tenant) -> Result<Self, NetError> {
        let (names, netdev) = (Names { link: interface.index() }, interface.netdev().to_owned());
        let failed = NetError::cannot::<io::Error>("join the processes that share this interface");
        let are_ports_taken = |slot| {
            let is_taken = |&address| {
                matches!(guest_ports::bind(slot, address, names.link), Err(NetError::PortInUse { .. }))
            };
            tenant == Tenant::Guest && interface.addresses().iter().any(is_taken)
        };
        let Some((slot, slot_name)) = slots::take(names, tenant, are_ports_taken).map_err(&failed)? else {
            return Err(NetError::TooManyProcesses { netdev, limit: tenant.limit() });
        };
        let attachment = Attachment::enter(names, &netdev)?;
        Self::with(attachment, slot, slot_name, netdev).map_err(failed)
    }

    fn with(attachment: Attachment, slot: u8, slot_name: Tenancy, netdev: String) -> io::Result<Self> {
        let (contents, ports) = (attachment.handle.contents()?, Arc::new(PortTable::new(slot)));
        ports.add_file(attachment.owner, LockFile::open(&contents.ports)?);
        let slots = SlotTable::open(&contents.slots)?;
        drop(contents);
        slots.mark(slot)?;
        let mut group = Self {
            slot,
            netdev,
            held: Vec::new(),
            guest_addresses: Vec::new(),
            relays: Vec::new(),
            attachment,
            readiness: crate::net::descriptor::open_epoll()?,
            slots,
            ports,
            farewells: Farewells::new()?,
            credentials: Vec::new(),
            is_open: false,
            check_at: None,
            awaits_stand_in: false,
            key_check_at: None,
            relisten_pause: None,
            relisten_at: None,
            udp_ports: UdpPorts::default(),
            unsorted: Vec::new(),
            findings: Vec::new(),
            has_tap: false,
            has_key: false,
            dropped_challenges: 0,
            passed_on: 0,
            _slot_name: slot_name,
        };
        // If the stand-in has just died, `listen` will find that out.
        _ = group.introduce();
        Ok(group)
    }

    pub fn slot(&self) -> u8 {
        self.slot
    }

    /// Makes CM requests for a service at an address come to this process, until the claim is dropped.
    pub fn claim_port(
        &self,
        service: ServiceId,
        address: IpAddr,
        sharing: Sharing,
    ) -> Result<PortClaim, NetError> {
        self.ports.claim(service, address, sharing)
    }

    pub fn claim_source_port(&self, service: ServiceId, address: IpAddr) -> Option<PortClaim> {
        self.ports.claim_source(service, address)
    }

    pub fn port_holder(&self, service: ServiceId, address: IpAddr) -> Option<PortHolder> {
        self.ports.holder(service, address)
    }

    /// Sets what the stand-in sends for a connection if this process dies.
    pub(super) fn set_farewells(&mut self, id: CommId, farewells: &[Farewell]) {
        self.farewells.set(id, farewells);
    }

    /// How many farewells there is room for, if one has found none since this was last asked.
    pub fn take_farewell_overflow(&mut self) -> Option<usize> {
        self.farewells.take_overflow()
    }

    /// Sets what the stand-in proves with that this process is only stopped.
    pub(super) fn set_credentials(&mut self, mut credentials: Vec<Credential>) {
        credentials.truncate(MAX_CREDENTIALS);
        if credentials != self.credentials {
            self.attachment.send(&Message::Credentials(credentials.clone()));
            self.credentials = credentials;
            self.key_check_at.get_or_insert(Instant::ZERO);
            // In case the stand-in had no room for it.
            self.check_at.get_or_insert(Instant::ZERO);
        }
    }

    /// Readable when [`collect`](Self::collect) has something to do.
    pub fn descriptor(&self) -> RawFd {
        self.readiness.0.as_raw_fd()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        Instant::earliest([self.check_at, self.relisten_at, self.key_check_at])
    }

    #[inline]
    pub fn on_timer(&mut self, now: Instant) {
        if self.check_at.is_some_and(|due| due <= now) {
            self.check_stand_in(now);
        }
        if self.key_check_at.is_some_and(|due| due <= now) {
            self.key_check_at = Some(now + KEY_CHECK);
        }
    }

    /// Whether it is time to call [`listen`](Self::listen) again, for an address that we lost or could not have.
    pub fn must_listen(&mut self, now: Instant) -> bool {
        self.relisten_pause.is_some_and(|pause| *self.relisten_at.get_or_insert(now + pause) <= now)
    }

    /// Moves what the stand-ins have sent to the inbox.
    pub fn collect(&mut self, now: Instant, inbox: &mut Inbox) {
        if self.read_from(now, None, inbox).is_err() {
            _ = self.reattach();
            (self.awaits_stand_in, self.check_at) = (true, Some(now + START_TIME));
        }
        for index in (0..self.relays.len()).rev() {
            if self.read_from(now, Some(index), inbox).is_err() {
                let relay = self.relays.swap_remove(index);
                self.unwatch(&relay.connection);
                // One that has refused an address is asked again no sooner than was planned.
                if !relay.awaits_ready() || self.relisten_pause.is_none() {
                    (self.relisten_pause, self.relisten_at) = (Some(RETRY_PAUSE), Some(now));
                }
            }
        }
    }

    /// Reads a relay's connection, or else that to our own stand-in, for as long as the inbox has room.
    fn read_from(&mut self, now: Instant, relay: Option<usize>, inbox: &mut Inbox) -> io::Result<()> {
        let connection = match relay {
            Some(index) => Some(&mut self.relays[index].connection),
            None => self.attachment.connection.as_mut(),
        };
        let Some(connection) = connection else { return Ok(()) };
        let (mut is_ready, mut table) = (false, None);
        while let (start, buffer @ [_, ..]) = inbox.spare(1) {
            let entry = match connection.receive(&mut buffer[..BUFFER_LEN])? {
                None => break,
                Some((Message::Finding(Datagram { envelope, bytes, .. }), _))
                    if Inquiry::parse(bytes).is_some_and(|it| it.has_sealed_header == self.has_key) =>
                {
                    if self.findings.len() < MAX_FINDINGS {
                        self.findings.push((envelope, bytes.to_vec()));
                    }
                    None
                }
                Some((Message::Packets(datagram) | Message::Finding(datagram), _)) => {
                    let Datagram { envelope, bytes, segment_len, .. } = datagram;
                    let is_local = envelope.source == envelope.destination || envelope.source.is_loopback();
                    let is_copy = self.has_tap && relay.is_some() && !is_local && !is_for_common_slot(bytes);
                    let start = start + LABEL_LEN;
                    (!is_copy).then(|| Entry::new(envelope, start..start + bytes.len(), segment_len))
                }
                Some((Message::Refused(count), _)) if relay.is_none() => {
                    self.dropped_challenges += u64::from(count);
                    None
                }
                Some((Message::Ping, _)) => {
                    connection.send(&Message::Pong);
                    None
                }
                Some((Message::Ready, mut descriptors)) => {
                    (is_ready, table) = (true, descriptors.pop());
                    None
                }
                Some(_) => None,
            };
            // Every message takes a buffer, which bounds the loop.
            inbox.occupy(1);
            inbox.entries.extend(entry);
        }
        match relay {
            _ if !is_ready => {}
            Some(index) => self.on_relay_ready(now, index, table),
            None => {
                self.attachment.confirm();
                self.awaits_stand_in = false;
            }
        }
        Ok(())
    }

    fn watch(&self, connection: &Connection) -> io::Result<()> {
        Ok(self.readiness.add(&connection.socket, EpollEvent::new(EpollFlags::EPOLLIN, 0))?)
    }

    /// Closing is not enough while a child that has yet to `exec` holds a copy.
    fn unwatch(&self, connection: &Connection) {
        _ = self.readiness.delete(&connection.socket);
    }

    fn introduce(&mut self) -> io::Result<()> {
        self.attachment.introduce(self.slot, self.farewells.file.as_raw_fd())?;
        self.attachment.connection.iter().try_for_each(|connection| self.watch(connection))?;
        self.attachment.ensure_stand_in(&self.slots, self.is_open)
    }

    /// Connects to the next stand-in, and starts it if nobody has.
    fn reattach(&mut self) -> io::Result<()> {
        self.attachment.connection.take().inspect(|connection| self.unwatch(connection));
        let outcome = self.introduce();
        self.attachment.send(&Message::Credentials(self.credentials.clone()));
        self.attachment.send(&Message::Addresses(self.held.clone()));
        outcome
    }

    #[cold]
    fn check_stand_in(&mut self, now: Instant) {
        let Some(connection) = &mut self.attachment.connection else {
            _ = self.reattach();
            return self.check_at = Some(now + START_TIME);
        };
        connection.flush();
        self.check_at = connection.has_waiting().then(|| now + RETRY_PAUSE);
        if self.awaits_stand_in {
            _ = self.attachment.ensure_stand_in(&self.slots, self.is_open);
            self.check_at = Some(now + START_TIME);
        }
    }

    /// Takes other processes' packets out of the inbox, and passes them on.
    ///
    /// They are packets that GRO put behind one of ours, or that the kernel could not steer. Those for nobody stay,
    /// to be counted or refused.
    #[inline]
    pub fn sort(&mut self, now: Instant, inbox: &mut Inbox) {
        let is_ours = |packet| dest_qp(packet).slot() == self.slot;
        if !inbox.datagrams().all(|it| it.bytes.chunks(it.segment_len).all(is_ours)) {
            self.sort_each(now, inbox);
        }
    }

    #[cold]
    fn sort_each(&mut self, now: Instant, inbox: &mut Inbox) {
        let mut unsorted = std::mem::replace(&mut inbox.entries, std::mem::take(&mut self.unsorted));
        for mut rest in unsorted.drain(..) {
            loop {
                let first = steering::runs(&inbox.view(&rest)).next();
                let (addressee, count) = first.map_or((Addressee::Slot(self.slot), 1), |(addressee, run)| {
                    (addressee, run.bytes.len().div_ceil(run.segment_len))
                });
                let run = rest.split_off_front(count);
                if !self.pass_on(addressee, inbox, &run) {
                    inbox.entries.push(run);
                }
                if rest.range.is_empty() {
                    break;
                }
            }
        }
        self.unsorted = unsorted;
        if self.attachment.connection.as_ref().is_some_and(Connection::has_waiting) {
            self.check_at.get_or_insert(now + RETRY_PAUSE);
        }
    }

    /// Whether the packets are not for this process to read.
    fn pass_on(&mut self, addressee: Addressee, inbox: &Inbox, run: &Entry) -> bool {
        let owner = match addressee {
            Addressee::Slot(slot) => {
                Some(slot).filter(|&slot| slot == self.slot || self.slots.is_taken(slot))
            }
            Addressee::Service(service) => self.ports.listener(service, run.envelope.destination),
            Addressee::Everyone if run.is_seen_by_all => return false,
            Addressee::Everyone => None,
        };
        if owner == Some(self.slot) {
            return false;
        }
        let datagram = inbox.view(run);
        let is_challenge = datagram.bytes.get(..Challenge::LEN).and_then(Challenge::parse).is_some();
        if run.is_seen_by_all {
            // The owner has its own copy. If there is none, the first process answers for all.
            return owner.is_some() || is_challenge || (1..self.slot).any(|slot| self.slots.is_taken(slot));
        }
        let is_question = is_challenge || Inquiry::parse(datagram.bytes).is_some();
        let is_anothers = owner.is_some() || addressee == Addressee::Everyone || is_question;
        if is_anothers {
            self.attachment.send(&Message::Packets(datagram));
            self.passed_on += 1;
        }
        is_anothers
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.ports.close();
    }
}

fn prepare_common(listener: &Listener) {
    super::udp::prepare_to_receive(&listener.socket, listener.address, COMMON_BUFFER);
}
