//! A process that is connected to the stand-in, and what it may ask.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use veroce_seal::Credential;
use veroce_wire::Envelope;

use super::super::connection::{Connection, Message};
use super::super::farewells::FarewellReader;
use super::super::socket_store::SocketStore;
use super::super::{guest_ports, unix};
use super::StandIn;
use super::question_limit::QuestionLimit;
use super::routing::Pending;
use crate::net::Descriptor;

/// How long another user's process may stay connected before it shows that it has a slot.
const INTRODUCTION: Duration = Duration::from_secs(2);
pub(super) const MAX_PENDING: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// It is of the group's user, and has yet to attach.
    Joining,
    /// It is of another user, and is dropped at this time unless it has attached.
    Stranger(Instant),
    Member(u8),
    /// Another user's process on an address that this group holds. It gets its own packets, and nothing else.
    Guest(u8),
    /// The stand-in of the guest in this slot, which we have called to [refer](super::referral) challenges to.
    GuestsStandIn(u8),
    Gone,
}

pub(super) struct Client {
    pub connection: Connection,
    pub role: Role,
    pub addresses: Vec<IpAddr>,
    /// It waits for an answer to its `Addresses`.
    pub awaits_ready: bool,
    /// The addresses on which it needs its sockets made.
    pub needs_sockets: Vec<IpAddr>,
    pub farewells: Option<FarewellReader>,
    pub credentials: Vec<Credential>,
    /// When the ping left that it has not answered, and the inquiries that wait for that.
    pub pinged: Option<Instant>,
    pub inquiries: Vec<Pending>,
    /// It applies once there are credentials.
    pub limit: QuestionLimit,
    /// Of the challenges that were referred to it and are unanswered, newest first.
    pub referred: VecDeque<Envelope>,
}

impl Client {
    pub fn new(socket: Descriptor, owner: u32) -> Self {
        let is_owners = unix::peer_uid(&socket).is_ok_and(|uid| uid == owner);
        Self {
            connection: Connection::new(socket),
            role: if is_owners { Role::Joining } else { Role::Stranger(Instant::now() + INTRODUCTION) },
            addresses: Vec::new(),
            awaits_ready: false,
            needs_sockets: Vec::new(),
            farewells: None,
            credentials: Vec::new(),
            pinged: None,
            inquiries: Vec::new(),
            limit: QuestionLimit::new(Instant::now()),
            referred: VecDeque::new(),
        }
    }

    /// Keeps a question until the process has answered a ping, or has failed to.
    pub fn ask(&mut self, question: Pending) {
        let (now, has_room) = (Instant::now(), self.inquiries.len() < MAX_PENDING);
        if !self.credentials.is_empty() && !self.limit.admits(now, has_room) {
            return;
        }
        if self.pinged.is_none() {
            self.pinged = Some(now);
            self.connection.send(&Message::Ping);
        }
        if has_room {
            self.inquiries.push(question);
        }
    }

    pub fn slot(&self) -> Option<u8> {
        if let Role::Member(slot) | Role::Guest(slot) = self.role { Some(slot) } else { None }
    }
}

impl StandIn {
    /// Acts on one message. An error ends the connection.
    pub(super) fn serve(
        &mut self,
        index: usize,
        message: Message<'_>,
        descriptors: &[Descriptor],
    ) -> io::Result<()> {
        let refused = || io::Error::from(io::ErrorKind::PermissionDenied);
        let client = &mut self.clients[index];
        match (message, client.role) {
            (Message::Join, Role::Joining) => {
                client.connection.send_with(&Message::Handle, &[self.handle.0.as_raw_fd()])?
            }
            (Message::Attach { slot }, Role::Joining | Role::Stranger(_)) => {
                let role = match descriptors {
                    _ if !(1..=*guest_ports::SLOTS.end()).contains(&slot) => return Err(refused()),
                    [] if self.names.has_slot(&client.connection.socket, slot)? => Role::Guest(slot),
                    [handle, farewells] if self.handle.is_same_as(handle) => {
                        client.farewells = FarewellReader::new(farewells).ok();
                        Role::Member(slot)
                    }
                    _ => return Err(refused()),
                };
                self.attach(index, slot, role)?;
            }
            (Message::Addresses(addresses), Role::Member(_) | Role::Guest(_)) => {
                (client.addresses, client.awaits_ready) = (addresses, true);
                self.refresh_at = Some(Instant::now());
            }
            (Message::Provide(addresses), Role::Member(_)) => {
                client.needs_sockets = addresses;
                self.refresh_at = Some(Instant::now());
            }
            (Message::Packets(datagram), Role::Member(slot)) => self.route(&datagram, Some(slot)),
            (Message::Packets(referral), Role::Stranger(_)) => {
                self.on_referral(index, &referral).ok_or_else(refused)?
            }
            (Message::Packets(proof), Role::GuestsStandIn(_)) => self.on_proof(index, &proof),
            (Message::Credentials(credentials), Role::Member(_)) => client.credentials = credentials,
            (Message::Pong, Role::Member(_) | Role::Guest(_)) => self.on_pong(index),
            _ => return Err(refused()),
        }
        Ok(())
    }

    fn attach(&mut self, index: usize, slot: u8, role: Role) -> io::Result<()> {
        // Whoever had the slot has given up its name.
        if let Some(former) = self.client_of(slot) {
            self.dismiss(former);
        }
        self.clients[index].role = role;
        // A guest's slot stays diverted and marked when it leaves, so that its peers' last packets reach no member.
        let is_guest = role == Role::Guest(slot) || guest_ports::SLOTS.contains(&slot);
        if is_guest == self.diverted.contains(&slot) {
            return Ok(());
        }
        if is_guest {
            self.diverted.push(slot);
            self.slots.mark(slot)?;
        } else {
            self.diverted.retain(|&other| other != slot);
            self.slots.unmark(slot);
        }
        self.steer();
        Ok(())
    }

    pub(super) fn dismiss(&mut self, index: usize) {
        let client = &mut self.clients[index];
        client.role = Role::Gone;
        client.credentials.clear();
        self.outbox.add_farewells(client.farewells.take().map(FarewellReader::read).unwrap_or_default());
    }

    /// Makes the sockets that members have asked for. They ask again until they find them.
    pub(super) fn provide(clients: &mut [Client], store: &mut SocketStore<'_>) {
        for client in clients {
            for address in std::mem::take(&mut client.needs_sockets) {
                if let (Some(slot), Ok(Ok(()))) = (client.slot(), store.acquire(address)) {
                    _ = store.listeners(slot, &[address]);
                }
            }
        }
    }
}
