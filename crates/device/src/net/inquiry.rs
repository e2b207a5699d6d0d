//! What a process asks the stand-in at a silent peer's address, and what it is told.
//!
//! Both are management datagrams of a vendor's class, sent to QP 1 on UDP port 4791 with a Q_Key that a card drops.
//! The answer goes back to the port that the inquiry came from, so it returns even through NAT. It is as long as the
//! inquiry, so that it tests the way back and amplifies nothing.
//!
//! With a key, the same fields follow a sealed packet's header instead. They are neither encrypted nor, but for a
//! finding, authenticated.

use std::net::{IpAddr, Ipv6Addr};
use std::num::NonZeroU8;

use veroce_seal::Presence;
use veroce_wire::cm::{MAD_LEN, QKEY, ServiceId};
use veroce_wire::sealed::{self, ANY_SLOT, Kind};
use veroce_wire::{Bth, Deth, Envelope, Header, Opcode, Packet, Protocol, Psn, Qpn, Service, icrc};

use super::gid;

/// Base version 1, a vendor's class, class version 1, and the method Send.
const PREAMBLE: [u8; 4] = [1, 0x0F, 1, 3];
/// The fields start after the common header and the two ids by which the kernel steers, which are zero.
const BODY: usize = 32;
const MAGIC: &[u8; 6] = b"veroce";
/// Not QP 1's own. With that, an inquiry longer than a management datagram would overrun a receive request of Linux's,
/// which fails its QP 1, and with it the whole host's connection manager.
const INQUIRY_QKEY: u32 = u32::from_be_bytes(*b"vero");
const HEADERS_LEN: usize = Bth::LEN + 8;
const SEALED_HEADER: sealed::Header = sealed::Header {
    kind: Kind::Inquiry,
    source_port: 0,
    source_slot: ANY_SLOT,
    dest_slot: ANY_SLOT,
    protocol: Protocol::RoceV2,
    session: 0,
    counter: 0,
};

/// What an inquiry is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Subject {
    /// The process that has this slot, which is the top byte of its QP numbers and communication ids.
    Slot(u8),
    /// The process that has this port.
    Listener(ServiceId),
}

impl Subject {
    /// Its form on the wire. No service id is as small as a slot.
    pub fn number(self) -> u64 {
        match self {
            Self::Slot(slot) => slot.into(),
            Self::Listener(service) => service.0,
        }
    }

    pub fn from_number(number: u64) -> Self {
        u8::try_from(number).map_or(Self::Listener(ServiceId(number)), Self::Slot)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Statement {
    /// Asks what the process is doing.
    Question,
    Running,
    /// The process exists, and does not run.
    Stopped,
    /// There is no such process.
    Gone,
    /// Tells the process that packets of more than this many bytes do not reach it.
    PathDropsOver(u32),
    /// Tells the process that our addresses are changed on the way.
    Translated,
    /// Tells the process that its own address is changed on the way to us, to the second of the addresses.
    SeenAs,
    /// The answer to a question that gave a slot. It has the addresses that it was sent with.
    Echo,
}

impl From<Presence> for Statement {
    fn from(presence: Presence) -> Self {
        match presence {
            Presence::Running => Self::Running,
            Presence::Stopped(_) => Self::Stopped,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Inquiry {
    /// Random, and repeated in the answer.
    pub token: u64,
    pub subject: Subject,
    pub statement: Statement,
    /// The inquiry's source and destination: as its sender had them, or in an answer, as they arrived.
    pub addresses: [IpAddr; 2],
    /// The length of the inquiry's packet, from BTH to ICRC.
    pub len: u32,
    /// In a question, the asker's slot, if the answer is to be an echo. That goes from a new source port to port 4791, as the
    /// peer's own packets would, and so meets NAT that acts only in that direction.
    pub echo_to: Option<NonZeroU8>,
    pub has_sealed_header: bool,
}

impl Inquiry {
    pub const SHORTEST: usize = HEADERS_LEN + MAD_LEN + icrc::LEN;

    /// The packet, padded to about `len` bytes.
    pub fn to_packet(self, envelope: &Envelope, len: usize) -> Vec<u8> {
        let (statement, bytes) = match self.statement {
            Statement::Question => (0, 0),
            Statement::Running => (1, 0),
            Statement::Stopped => (2, 0),
            Statement::Gone => (3, 0),
            Statement::PathDropsOver(bytes) => (4, bytes),
            Statement::Translated => (5, 0),
            Statement::SeenAs => (6, 0),
            Statement::Echo => (7, 0),
        };
        let fields = [
            MAGIC,
            &[statement, self.echo_to.map_or(0, NonZeroU8::get)][..],
            [self.token, self.subject.number()].map(u64::to_be_bytes).as_flattened(),
            [bytes, self.len].map(u32::to_be_bytes).as_flattened(),
            self.addresses.map(gid).as_flattened(),
        ]
        .concat();
        let len = len.max(Self::SHORTEST) / 4 * 4;
        if self.has_sealed_header {
            let mut packet = [&SEALED_HEADER.encode()[..], &fields].concat();
            packet.resize(len, 0);
            return packet;
        }
        let mut mad = [&PREAMBLE[..], &[0; BODY - PREAMBLE.len()], &fields].concat();
        mad.resize(len - HEADERS_LEN - icrc::LEN, 0);
        packet_for_qp1(envelope, INQUIRY_QKEY, &mad)
    }

    /// Does not check the ICRC, which NAT breaks.
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let has_sealed_header = sealed::Header::parse(Protocol::RoceV2, packet) == Some(SEALED_HEADER);
        let fields = if has_sealed_header {
            packet.get(sealed::Header::LEN..Self::SHORTEST)?
        } else {
            payload_for_qp1(packet, INQUIRY_QKEY)
                .filter(|mad| mad.starts_with(&PREAMBLE))?
                .get(BODY..MAD_LEN)?
        };
        let ([statement, echo_to], body) = fields.strip_prefix(MAGIC)?.split_first_chunk()?;
        let long = |at: usize| body[at..].first_chunk().copied().map(u64::from_be_bytes);
        let word = |at: usize| body[at..].first_chunk().copied().map(u32::from_be_bytes);
        let address = |at: usize| Some(Ipv6Addr::from(*body[at..].first_chunk::<16>()?).to_canonical());
        Some(Self {
            token: long(0)?,
            subject: Subject::from_number(long(8)?),
            statement: match statement {
                0 => Statement::Question,
                1 => Statement::Running,
                2 => Statement::Stopped,
                3 => Statement::Gone,
                4 => Statement::PathDropsOver(word(16)?),
                5 => Statement::Translated,
                6 => Statement::SeenAs,
                7 => Statement::Echo,
                _ => return None,
            },
            len: word(20)?,
            addresses: [address(24)?, address(40)?],
            echo_to: NonZeroU8::new(*echo_to),
            has_sealed_header,
        })
    }
}

fn datagram_opcode() -> Opcode {
    Opcode::SEND_ONLY.in_service(Service::Ud).unwrap_or_default()
}

/// A sealed RoCEv2 packet for QP 1, to send from an unconnected socket, whose IPv4 ID is 0.
pub(super) fn management_packet(envelope: &Envelope, mad: &[u8]) -> Vec<u8> {
    packet_for_qp1(envelope, QKEY, mad)
}

fn packet_for_qp1(envelope: &Envelope, qkey: u32, mad: &[u8]) -> Vec<u8> {
    let deth = Deth { qkey, source_qp: Qpn::MANAGEMENT };
    let header = Header { deth, ..Header::new(datagram_opcode(), Qpn::MANAGEMENT, Psn::new(0)) };
    let mut packet = header.to_packet(Protocol::RoceV2, mad);
    icrc::seal(envelope, 0, &mut packet);
    packet
}

/// What a packet for QP 1 carries.
pub(super) fn management_payload(packet: &[u8]) -> Option<&[u8]> {
    payload_for_qp1(packet, QKEY)
}

fn payload_for_qp1(packet: &[u8], qkey: u32) -> Option<&[u8]> {
    let Packet { header, payload } = Packet::parse(Protocol::RoceV2, packet).ok()?;
    let is_management = header.bth.dest_qp == Qpn::MANAGEMENT
        && header.bth.opcode == datagram_opcode()
        && header.deth.qkey == qkey;
    is_management.then_some(payload)
}

#[cfg(test)]
mod tests {
    use veroce_wire::TrafficClass;
    use veroce_wire::cm::PortSpace;

    use super::*;

    #[test]
    fn an_inquiry_reads_back_at_any_length_and_no_damage_panics() {
        let addresses @ [source, destination] = ["10.0.0.1", "10.0.0.2"].map(|it| it.parse().unwrap());
        let (protocol, traffic_class) = (Protocol::RoceV2, TrafficClass(0));
        let envelope = Envelope { protocol, source, destination, source_port: 50_000, traffic_class };
        let mut random = fastrand::Rng::with_seed(1);
        let subjects = [Subject::Slot(128), Subject::Listener(ServiceId::new(PortSpace::TCP, 7))];
        for (subject, has_sealed_header) in subjects.into_iter().flat_map(|it| [(it, false), (it, true)]) {
            let (token, statement, echo_to) =
                (random.u64(..), Statement::PathDropsOver(1024), NonZeroU8::new(3));
            let inquiry =
                Inquiry { token, subject, statement, addresses, len: 9, echo_to, has_sealed_header };
            for len in [Inquiry::SHORTEST, 1100, 4200] {
                let mut packet = inquiry.to_packet(&envelope, len);
                assert_eq!((packet.len(), Inquiry::parse(&packet)), (len, Some(inquiry)));
                assert!(super::super::share::is_for_common_slot(&packet));
                assert!((0..Inquiry::SHORTEST).all(|cut| Inquiry::parse(&packet[..cut]).is_none()));
                for _ in 0..1000 {
                    packet[random.usize(..120)] = random.u8(..);
                    Inquiry::parse(&packet);
                }
            }
        }
    }
}
