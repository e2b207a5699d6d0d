//! The link layer: Ethernet, Linux cooked and raw IP framing, VLAN tags, and pause frames.

pub const IPV4: u16 = 0x0800;
pub const IPV6: u16 = 0x86DD;
pub const MAC_CONTROL: u16 = 0x8808;
const VLAN_TYPES: [u16; 3] = [0x8100, 0x88A8, 0x9100];

/// The cooked header's packet type for a frame that the host sent.
const OUTGOING: u8 = 4;
const GLOBAL_PAUSE: u16 = 0x0001;
const PRIORITY_PAUSE: u16 = 0x0101;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkType {
    Ethernet,
    /// `tcpdump -i any`, before version 4.99.
    Cooked,
    /// `tcpdump -i any`.
    CookedV2,
    RawIp,
    /// Raw IP behind a four-byte address family.
    BsdLoopback,
    Other,
}

impl LinkType {
    pub fn from_code(code: u16) -> Self {
        match code {
            1 => Self::Ethernet,
            113 => Self::Cooked,
            276 => Self::CookedV2,
            12 | 14 | 101 | 228 | 229 => Self::RawIp,
            0 | 108 => Self::BsdLoopback,
            _ => Self::Other,
        }
    }
}

/// An 802.1Q tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Vlan {
    /// The VLAN.
    pub id: u16,
    /// The priority code point.
    pub priority: u8,
}

/// A frame with its link header read.
pub struct Link<'a> {
    /// All zeros where the framing has none.
    pub source: [u8; 6],
    /// The outermost tag, whose priority is the one that switches obey.
    pub vlan: Option<Vlan>,
    /// Where it was seen: the interface and the direction if the framing names them, or else the last hop.
    pub tap: u32,
    pub ether_type: u16,
    pub payload: &'a [u8],
}

pub fn word(bytes: &[u8], at: usize) -> Option<u16> {
    bytes.get(at..)?.first_chunk().copied().map(u16::from_be_bytes)
}

impl<'a> Link<'a> {
    pub fn parse(link_type: LinkType, frame: &'a [u8]) -> Option<Self> {
        let mac = |at: usize| frame.get(at..)?.first_chunk().copied();
        let ip = |at: usize| Some(if frame.get(at)? >> 4 == 4 { IPV4 } else { IPV6 });
        let outgoing = |at: usize| u32::from(frame.get(at) == Some(&OUTGOING));
        let (source, tap, ether_type, len) = match link_type {
            LinkType::Ethernet => (
                mac(6)?,
                u32::from(word(frame, 8)?) << 16 | u32::from(word(frame, 10)?),
                word(frame, 12)?,
                14,
            ),
            LinkType::Cooked => (mac(6)?, outgoing(1), word(frame, 14)?, 16),
            LinkType::CookedV2 => {
                (mac(12)?, u32::from(word(frame, 6)?) << 1 | outgoing(10), word(frame, 0)?, 20)
            }
            LinkType::RawIp => ([0; 6], 0, ip(0)?, 0),
            LinkType::BsdLoopback => ([0; 6], 0, ip(4)?, 4),
            LinkType::Other => return None,
        };
        let mut link = Self { source, vlan: None, tap, ether_type, payload: frame.get(len..)? };
        while VLAN_TYPES.contains(&link.ether_type) {
            let tag = word(link.payload, 0)?;
            link.vlan.get_or_insert(Vlan { id: tag & 0xFFF, priority: (tag >> 13) as u8 });
            link.ether_type = word(link.payload, 2)?;
            link.payload = &link.payload[4..];
        }
        Some(link)
    }
}

/// A PFC or a global pause frame. Times are in quanta of 512 bit times, and zero means resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Stops the whole link.
    Global(u16),
    /// Stops each priority that has a time.
    Priority([Option<u16>; 8]),
}

impl Pause {
    pub(crate) fn parse(control: &[u8]) -> Option<Self> {
        match word(control, 0)? {
            GLOBAL_PAUSE => word(control, 2).map(Self::Global),
            PRIORITY_PAUSE => {
                let (enabled, times) = (word(control, 2)?, control.get(4..20)?);
                let time = |priority| word(times, 2 * priority).filter(|_| enabled >> priority & 1 == 1);
                Some(Self::Priority(std::array::from_fn(time)))
            }
            _ => None,
        }
    }

    /// The MAC control opcode.
    pub(crate) fn opcode(&self) -> u16 {
        match self {
            Self::Global(_) => GLOBAL_PAUSE,
            Self::Priority(_) => PRIORITY_PAUSE,
        }
    }
}
