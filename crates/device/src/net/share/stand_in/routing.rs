//! Gives the packets that the kernel could not steer to their processes, and answers for those that cannot.

use std::io::IoSliceMut;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use nix::sys::socket::{ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendto};
use veroce_seal::{Challenge, Presence};
use veroce_wire::icrc::Icrc;
use veroce_wire::{Envelope, Protocol, TrafficClass};

use super::super::connection::Message;
use super::super::socket_store::Listener;
use super::super::steering::{self, Addressee, COMMON};
use super::StandIn;
use super::client::{Client, Role};
use crate::net::inquiry::{Inquiry, Statement, Subject, management_payload};
use crate::net::{Datagram, socket};

/// A process that has not answered a ping in this time counts as stopped. To be wrong only makes its peer patient.
pub(super) const PING_PATIENCE: Duration = Duration::from_millis(2);

pub(super) enum Question {
    Inquiry(Inquiry),
    /// From a peer that has a key, perhaps [referred](super::referral) to us over this connection.
    Sealed(Challenge, Option<RawFd>),
}

/// A question, with the envelope that it came in.
pub(super) type Pending = (Envelope, Question);

impl<'a> Datagram<'a> {
    pub(super) fn lone(envelope: &Envelope, packet: &'a [u8]) -> Self {
        Self { envelope: *envelope, bytes: packet, segment_len: packet.len(), ipv4_id: None, arrived: None }
    }
}

/// The next datagram on a common socket.
pub(super) fn read<'a>(listener: &Listener, buffer: &'a mut [u8]) -> Option<Datagram<'a>> {
    let mut control = nix::cmsg_space!(libc::c_int, libc::c_int, libc::timespec);
    let mut parts = [IoSliceMut::new(buffer)];
    let fd = listener.socket.as_raw_fd();
    let received = recvmsg::<SockaddrStorage>(fd, &mut parts, Some(&mut control), MsgFlags::empty()).ok()?;
    let (source, source_port) = socket::ip_and_port(&received.address?)?;
    let (len, mut segment_len, mut class) = (received.bytes, received.bytes, 0);
    for control in received.cmsgs().into_iter().flatten() {
        match control {
            ControlMessageOwned::UdpGroSegments(len) => segment_len = len as usize,
            ControlMessageOwned::Ipv4Tos(tos) => class = tos,
            ControlMessageOwned::Ipv6TClass(traffic_class) => class = traffic_class as u8,
            _ => {}
        }
    }
    let (protocol, destination) = (listener.protocol, listener.address);
    let envelope =
        Envelope { protocol, source, destination, source_port, traffic_class: TrafficClass(class) };
    Some(Datagram {
        envelope,
        bytes: &buffer[..len],
        segment_len: segment_len.max(1),
        ipv4_id: None,
        arrived: None,
    })
}

impl StandIn {
    pub(super) fn client_of(&self, slot: u8) -> Option<usize> {
        self.clients.iter().position(|client| client.slot() == Some(slot))
    }

    /// `from` is the slot of the member that has passed the datagram on, if one has.
    pub(super) fn route(&mut self, datagram: &Datagram<'_>, from: Option<u8>) {
        for (addressee, run) in steering::runs(datagram) {
            let owner = match addressee {
                Addressee::Slot(slot) => Some(slot),
                Addressee::Service(service) => self.ports.listener(service, run.envelope.destination),
                Addressee::Everyone => {
                    let listeners =
                        self.clients.iter_mut().filter(|it| it.addresses.contains(&run.envelope.destination));
                    listeners.for_each(|client| client.connection.send(&Message::Packets(run)));
                    continue;
                }
            };
            match owner.and_then(|slot| self.client_of(slot)) {
                Some(index) => self.clients[index].connection.send(&Message::Packets(run)),
                // Its member is between this stand-in and the last, and the sender will try again.
                None if owner.is_some_and(|slot| self.slots.is_taken(slot)) => {}
                None => {
                    let is_junk =
                        !run.bytes.chunks(run.segment_len).all(|packet| self.answer(&run.envelope, packet));
                    if is_junk && from.is_none() && owner.is_none_or(|slot| !self.diverted.contains(&slot)) {
                        self.have_counted(run);
                    }
                }
            }
        }
    }

    /// Gives what is nobody's to a member, in whose counters it then shows.
    fn have_counted(&mut self, junk: Datagram<'_>) {
        let members = self.clients.iter_mut().filter(|it| matches!(it.role, Role::Member(_)));
        let mut able = members.filter(|it| it.addresses.contains(&junk.envelope.destination));
        if let Some(member) = able.find(|it| !it.connection.has_waiting()) {
            member.connection.send(&Message::Packets(junk));
        }
    }

    /// Answers a packet that is for no process, and says whether it made sense.
    fn answer(&mut self, envelope: &Envelope, packet: &[u8]) -> bool {
        if let Some(challenge) = Challenge::parse(packet).filter(|_| envelope.protocol == Protocol::RoceV2) {
            // That a process has gone cannot be proved, and shows as silence.
            let slot = self.slot_of(Subject::from_number(challenge.subject), envelope);
            match self.client_of(slot).map(|index| (index, &mut self.clients[index])) {
                Some((index, Client { role: Role::Guest(_), .. })) => {
                    self.refer(index, slot, envelope, packet)
                }
                Some((_, client)) if !client.credentials.is_empty() => {
                    client.ask((*envelope, Question::Sealed(challenge, None)))
                }
                _ => {}
            }
            return true;
        }
        let is_intact = || Icrc::new(envelope, packet.len()).solve_id(0, packet).is_some();
        match (Inquiry::parse(packet), management_payload(packet)) {
            _ if envelope.protocol != Protocol::RoceV2 => return false,
            (Some(inquiry), _) => self.on_inquiry(envelope, packet, inquiry),
            (None, Some(mad)) if is_intact() => {
                self.refuser.receive(veroce_proto::Instant::ZERO, envelope, mad);
                while let Some(refusal) = self.refuser.poll_transmit() {
                    self.outbox.send(&refusal);
                }
            }
            _ => return false,
        }
        true
    }

    pub(super) fn slot_of(&self, subject: Subject, envelope: &Envelope) -> u8 {
        match subject {
            Subject::Slot(slot) => slot,
            Subject::Listener(service) => {
                self.ports.listener(service, envelope.destination).unwrap_or(COMMON)
            }
        }
    }

    fn on_inquiry(&mut self, envelope: &Envelope, packet: &[u8], inquiry: Inquiry) {
        let slot = self.slot_of(inquiry.subject, envelope);
        let inquiry = Inquiry { len: packet.len() as u32, ..inquiry };
        match (inquiry.statement, self.client_of(slot).map(|index| &mut self.clients[index])) {
            (Statement::Question, Some(client)) => client.ask((*envelope, Question::Inquiry(inquiry))),
            // A process that was stopped when the last stand-in died has not come to this one.
            (Statement::Question, None) if self.slots.is_taken(slot) => {
                self.reply(envelope, inquiry, Statement::Stopped)
            }
            (Statement::Question, None) => self.reply(envelope, inquiry, Statement::Gone),
            (
                Statement::PathDropsOver(_) | Statement::Translated | Statement::SeenAs | Statement::Echo,
                Some(client),
            ) => {
                client.connection.send(&Message::Finding(Datagram::lone(envelope, packet)));
            }
            _ => {}
        }
    }

    pub(super) fn on_pong(&mut self, index: usize) {
        self.clients[index].pinged = None;
        self.reply_for(index, Presence::Running);
    }

    pub(super) fn reply_for(&mut self, index: usize, presence: Presence) {
        for (arrived, question) in std::mem::take(&mut self.clients[index].inquiries) {
            match question {
                Question::Inquiry(inquiry) => self.reply(&arrived, inquiry, presence.into()),
                Question::Sealed(challenge, asker) => {
                    let addresses = [arrived.source, arrived.destination];
                    let mut credentials = self.clients[index].credentials.iter();
                    let proof = credentials.find_map(|it| it.answer(&challenge, addresses, presence));
                    proof.inspect(|proof| match asker {
                        Some(asker) => self.answer_referral(asker, &arrived, proof),
                        None => self.send_back(&arrived, proof),
                    });
                }
            }
        }
    }

    fn reply(&mut self, arrived: &Envelope, inquiry: Inquiry, statement: Statement) {
        if let Some(slot) = inquiry.echo_to {
            let (subject, addresses) = (Subject::Slot(slot.get()), [arrived.destination, arrived.source]);
            let echo = Inquiry { subject, statement: Statement::Echo, addresses, echo_to: None, ..inquiry };
            return self
                .outbox
                .send_packet(addresses, |envelope| echo.to_packet(envelope, Inquiry::SHORTEST));
        }
        let source_port = veroce_wire::ROCEV2_PORT;
        let back =
            Envelope { source: arrived.destination, destination: arrived.source, source_port, ..*arrived };
        let answer = Inquiry { statement, addresses: [arrived.source, arrived.destination], ..inquiry };
        self.send_back(arrived, &answer.to_packet(&back, inquiry.len as usize));
    }

    pub(super) fn send_back(&self, arrived: &Envelope, packet: &[u8]) {
        let is_its = |it: &&Listener| (it.protocol, it.address) == (arrived.protocol, arrived.destination);
        let Some(listener) = self.common.iter().find(is_its) else { return };
        let to = socket::endpoint(arrived.source, arrived.source_port, self.names.link);
        _ = sendto(listener.socket.as_raw_fd(), packet, &to, MsgFlags::empty());
    }
}
