//! The clear header of a sealed packet: veroce's own extension, which docs/security.md specifies.
//!
//! It takes the BTH's place, and has the receiver's slot where a BTH has the top byte of the QP number. So whatever
//! steers RoCE packets to a process steers these too.

use crate::cm::ServiceId;
use crate::{Protocol, icrc};

/// The first byte: an opcode from InfiniBand's range for manufacturers.
pub const OPCODE: u8 = 0xFE;
/// The length of AES-GCM's tag.
pub const TAG_LEN: usize = 16;
/// What sealing adds to a packet: a header, and a tag in place of the ICRC.
pub const OVERHEAD: usize = Header::LEN + TAG_LEN - icrc::LEN;
/// In place of a slot: whichever process listens for the service that follows the header.
pub const ANY_SLOT: u8 = 0;

/// What a sealed packet is. A later format takes new numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A transport packet, encrypted.
    Data = 1,
    /// The handshake's first message.
    Initiation = 2,
    /// The handshake's second message.
    Response = 3,
    /// A notice: the sender does not know the session of a packet that it got.
    NoSession = 4,
    /// A notice: the sender has none of the keys that it was offered.
    WrongKey = 5,
    /// A notice: the sender has no key.
    NoKey = 6,
    /// A notice: the sender has a key, and got a clear packet.
    KeyNeeded = 7,
    /// A CM message that a process sealed in advance, and that is sent once it has died.
    Farewell = 8,
    /// Asks a stand-in about a process that is silent.
    Challenge = 9,
    /// A stand-in's proof that the process runs.
    Running = 10,
    /// A stand-in's proof that the process exists, and is stopped.
    Stopped = 11,
    /// A question about the path, its answer, or what the asker has found.
    Inquiry = 12,
}

impl Kind {
    const ALL: [Self; 12] = [
        Self::Data,
        Self::Initiation,
        Self::Response,
        Self::NoSession,
        Self::WrongKey,
        Self::NoKey,
        Self::KeyNeeded,
        Self::Farewell,
        Self::Challenge,
        Self::Running,
        Self::Stopped,
        Self::Inquiry,
    ];

    /// Its name in decoded captures.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Data => "data",
            Self::Initiation => "initiation",
            Self::Response => "response",
            Self::NoSession => "no-session",
            Self::WrongKey => "wrong-key",
            Self::NoKey => "no-key",
            Self::KeyNeeded => "key-needed",
            Self::Farewell => "farewell",
            Self::Challenge => "challenge",
            Self::Running => "running",
            Self::Stopped => "stopped",
            Self::Inquiry => "inquiry",
        }
    }
}

/// The header. Each of its bits is in a field, so parsing and encoding are exact inverses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What follows.
    pub kind: Kind,
    /// In data, a copy of the UDP source port, so that the tag covers it. Otherwise 0.
    pub source_port: u16,
    /// The sending process.
    pub source_slot: u8,
    /// The receiving process, or [`ANY_SLOT`].
    pub dest_slot: u8,
    /// On the wire, a copy of the UDP destination port.
    pub protocol: Protocol,
    /// In data, the receiver's number for the session. In a handshake, the initiator's. A notice repeats its cause's.
    pub session: u32,
    /// In data, the nonce. In a response, which offer it takes up. In a wrong-key notice, a key's fingerprint.
    pub counter: u32,
}

impl Header {
    /// Its length on the wire.
    pub const LEN: usize = 16;

    /// The header of a packet that came to this protocol's port, if it is a sealed one.
    #[inline]
    pub fn parse(protocol: Protocol, packet: &[u8]) -> Option<Self> {
        let bytes: &[u8; Self::LEN] = packet.first_chunk().filter(|bytes| bytes[0] == OPCODE)?;
        let port = |at: usize| u16::from_be_bytes([bytes[at], bytes[at + 1]]);
        let word = |at: usize| u32::from(port(at)) << 16 | u32::from(port(at + 2));
        (protocol.udp_port() == Some(port(6))).then_some(Self {
            kind: *Kind::ALL.get(usize::from(bytes[1]).checked_sub(1)?)?,
            source_port: port(2),
            source_slot: bytes[4],
            dest_slot: bytes[5],
            protocol,
            session: word(8),
            counter: word(12),
        })
    }

    /// Its bytes.
    #[inline]
    pub fn encode(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..2].copy_from_slice(&[OPCODE, self.kind as u8]);
        bytes[2..4].copy_from_slice(&self.source_port.to_be_bytes());
        bytes[4..6].copy_from_slice(&[self.source_slot, self.dest_slot]);
        bytes[6..8].copy_from_slice(&self.protocol.udp_port().unwrap_or(0).to_be_bytes());
        bytes[8..12].copy_from_slice(&self.session.to_be_bytes());
        bytes[12..].copy_from_slice(&self.counter.to_be_bytes());
        bytes
    }
}

/// The service whose listener a packet is for, if it is an initiation that names no process.
pub fn peek_service(protocol: Protocol, packet: &[u8]) -> Option<ServiceId> {
    Header::parse(protocol, packet).filter(|it| (it.kind, it.dest_slot) == (Kind::Initiation, ANY_SLOT))?;
    packet[Header::LEN..].first_chunk().map(|id| ServiceId(u64::from_be_bytes(*id)))
}
