//! Challenges about a guest, which come to the first user's stand-in, while only the guest's own has its credentials.
//!
//! The first passes each to the second, and sends the proof back from port 4791. So it learns nothing that the challenger
//! does not, and can withhold a proof but not make one.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use veroce_seal::Challenge;
use veroce_wire::Envelope;

use super::super::connection::Message;
use super::super::unix;
use super::StandIn;
use super::client::{Client, MAX_PENDING, Role};
use super::routing::Question;
use crate::net::Datagram;
use crate::net::inquiry::Subject;

impl StandIn {
    /// Passes a challenge to the stand-in of the guest at this index.
    pub(super) fn refer(&mut self, guest: usize, slot: u8, envelope: &Envelope, packet: &[u8]) {
        let known = self.clients.iter().position(|client| client.role == Role::GuestsStandIn(slot));
        let Some(index) = known.or_else(|| self.call_stand_in_of(guest, slot).ok()) else { return };
        let Client { connection, referred, .. } = &mut self.clients[index];
        if !connection.has_waiting() {
            referred.truncate(MAX_PENDING - 1);
            referred.push_front(*envelope);
            connection.send(&Message::Packets(Datagram::lone(envelope, packet)));
        }
    }

    /// To that stand-in we are a stranger, so it soon hangs up, and the next challenge calls it again.
    fn call_stand_in_of(&mut self, guest: usize, slot: u8) -> io::Result<usize> {
        let uid = unix::peer_uid(&self.clients[guest].connection.socket)?;
        let socket = unix::connect_to(&self.names.group(uid)?)?;
        if uid == self.owner || unix::peer_uid(&socket)? != uid {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        self.clients.push(Client { role: Role::GuestsStandIn(slot), ..Client::new(socket, self.owner) });
        Ok(self.clients.len() - 1)
    }

    /// Another user may send from our port only one packet for each challenge: of its length, and to its source.
    pub(super) fn on_proof(&mut self, index: usize, proof: &Datagram<'_>) {
        let referred = &mut self.clients[index].referred;
        let place = referred.iter().position(|envelope| *envelope == proof.envelope);
        if place.and_then(|place| referred.remove(place)).is_some() && proof.bytes.len() == Challenge::LEN {
            self.send_back(&proof.envelope, proof.bytes);
        }
    }

    /// Anybody may ask, as anybody on the network may.
    pub(super) fn on_referral(&mut self, index: usize, referral: &Datagram<'_>) -> Option<()> {
        let challenge = Challenge::parse(referral.bytes)?;
        let asker = self.clients[index].connection.socket.as_raw_fd();
        let slot = self.slot_of(Subject::from_number(challenge.subject), &referral.envelope);
        if let Some(member) = self.client_of(slot).filter(|&it| !self.clients[it].credentials.is_empty()) {
            self.clients[member].ask((referral.envelope, Question::Sealed(challenge, Some(asker))));
        }
        Some(())
    }

    pub(super) fn answer_referral(&mut self, asker: RawFd, arrived: &Envelope, proof: &[u8]) {
        let mut strangers = self.clients.iter_mut().filter(|it| matches!(it.role, Role::Stranger(_)));
        let asker = strangers.find(|it| it.connection.socket.as_raw_fd() == asker);
        if let Some(Client { connection, .. }) = asker.filter(|it| !it.connection.has_waiting()) {
            connection.send(&Message::Packets(Datagram::lone(arrived, proof)));
        }
    }

    /// Hangs up on the stand-ins whose guests have gone, so that neither of us keeps the other alive.
    pub(super) fn end_referrals(&mut self) {
        for index in 0..self.clients.len() {
            if matches!(self.clients[index].role, Role::GuestsStandIn(slot) if self.client_of(slot).is_none())
            {
                self.dismiss(index);
            }
        }
    }
}
