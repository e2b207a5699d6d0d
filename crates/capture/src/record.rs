//! Turns a frame into records: its RoCE packets, or its pause.

use std::time::Duration;

use veroce_wire::{Bth, Envelope, Header, Layout, Opcode, Packet, ParseError, Protocol, Qpn, cm, icrc};

use crate::batch::{Division, divide};
use crate::link::{Link, MAC_CONTROL, Pause, Vlan};
use crate::network::Datagram;
use crate::{Frame, tunnel};

/// One packet of interest. It displays as one line, or with `{:#}` as every field, and serializes as
/// one flat object.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Record<'a> {
    /// The frame that holds it, counted from 1 as Wireshark does.
    pub frame: u64,
    /// Its place in that frame, from 1, if the frame is a batch.
    pub segment: Option<usize>,
    /// When it was captured, since 1970.
    pub time: Duration,
    /// Its outermost VLAN tag.
    pub vlan: Option<Vlan>,
    /// What it is.
    pub body: Body<'a>,
    pub(crate) since_start_nanos: i64,
    /// Tells apart the places at which one capture saw a packet.
    pub(crate) tap: (u32, u32),
}

/// What a record is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[expect(clippy::large_enum_variant, reason = "nearly every record is the large one")]
pub enum Body<'a> {
    /// A RoCEv1, RoCEv2 or veRoCE packet.
    Transport(Transport<'a>),
    /// Such a packet with less than a BTH, on the wire or in the capture.
    Stub {
        /// Its network headers.
        envelope: Envelope,
        /// Its length on the wire, after those.
        len: usize,
    },
    /// A PFC or a global pause frame.
    Pause {
        /// The MAC address of the port that asks for the pause.
        source: [u8; 6],
        /// What it asks for.
        pause: Pause,
    },
}

/// What became of checking an ICRC.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IcrcCheck {
    /// It is right.
    Ok,
    /// It is wrong.
    Bad,
    /// The packet was not captured whole.
    Unchecked,
}

/// A transport packet, as far as it was captured and makes sense.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transport<'a> {
    /// Its network headers.
    pub envelope: Envelope,
    /// Its IPv4 identification field.
    pub ipv4_id: Option<u16>,
    /// Its opcode, if the protocol defines that one. Read this rather than the BTH's.
    pub opcode: Option<Opcode>,
    /// Its headers.
    pub header: Header,
    /// The extension headers that are present and were captured.
    pub layout: Layout,
    /// Whether a switch cut it down to its headers.
    pub trimmed: bool,
    /// Its payload's length on the wire, if that can be known.
    pub payload_len: Option<usize>,
    /// Whether its ICRC is right.
    pub icrc: IcrcCheck,
    /// The rule of the format that it breaks.
    pub malformed: Option<ParseError>,
    /// Whether the snap length hides the packets that follow it in its batch.
    pub hides_rest: bool,
    /// What was captured, from the BTH on.
    pub bytes: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The frame's records, of which other traffic has none.
    pub fn records(&self) -> impl Iterator<Item = Record<'a>> + use<'a> {
        let frame = *self;
        let (link, datagram) = self.innermost();
        let (vlan, tap) = link.as_ref().map_or((None, 0), |link| (link.vlan, link.tap));
        let division = datagram.as_ref().map_or(Division::Single, divide);
        let pause = link
            .filter(|link| link.ether_type == MAC_CONTROL)
            .and_then(|link| Some((link.source, Pause::parse(link.payload)?)));
        (0..).map_while(move |index| {
            let body = match pause {
                Some((source, pause)) if index == 0 => Body::Pause { source, pause },
                _ => packet(datagram.as_ref()?, division, index)?,
            };
            Some(Record {
                frame: frame.number,
                segment: matches!(division, Division::Every(_) | Division::Unknown).then_some(index + 1),
                time: frame.origin.time,
                vlan,
                body,
                since_start_nanos: frame.since_start_nanos,
                tap: (frame.origin.interface, tap),
            })
        })
    }

    /// The frame inside any tunnels, and its RoCE.
    #[inline]
    fn innermost(&self) -> (Option<Link<'a>>, Option<Datagram<'a>>) {
        let Some(mut link) = Link::parse(self.origin.link, self.bytes) else { return (None, None) };
        let mut snapped = self.origin.snapped;
        loop {
            let datagram = Datagram::parse(&link, snapped);
            let Some(inner) = datagram.is_none().then(|| tunnel::open(&link)).flatten() else {
                return (Some(link), datagram);
            };
            link = inner.link;
            if inner.is_mirrored {
                // Only the packet's own headers say how long it was.
                snapped = u16::MAX.into();
            }
        }
    }
}

/// Packet `index` of a datagram, if it has one and that was captured.
#[inline(always)]
fn packet<'a>(datagram: &Datagram<'a>, division: Division, index: usize) -> Option<Body<'a>> {
    let each = if let Division::Every(each) = division { each } else { datagram.len };
    let (start, end) = (index * each, datagram.len.min((index + 1) * each));
    let captured = datagram.bytes.len();
    let bytes = datagram.bytes.get(start..end.min(captured))?;
    let (envelope, len) = (datagram.envelope, end - start);
    if bytes.len() < Bth::LEN {
        let was_runt = len > 0 && bytes.len() == len;
        return (index == 0 || was_runt).then_some(Body::Stub { envelope, len });
    }
    let mut packet = Transport::parse(envelope, bytes, len)?;
    packet.ipv4_id = datagram.id_of(index);
    packet.icrc = match division {
        _ if bytes.len() < len => IcrcCheck::Unchecked,
        Division::Sealed => IcrcCheck::Ok,
        Division::Every(_) | Division::Unknown if datagram.seals(index, bytes) => IcrcCheck::Ok,
        _ => IcrcCheck::Bad,
    };
    packet.hides_rest = end < datagram.len && captured < datagram.len.min(end + Bth::LEN);
    if matches!(division, Division::Unknown) {
        (packet.payload_len, packet.hides_rest) = (None, captured < datagram.len);
    }
    Some(Body::Transport(packet))
}

impl<'a> Transport<'a> {
    /// Reads what was captured of a packet of `len` bytes.
    #[inline(always)]
    fn parse(envelope: Envelope, bytes: &'a [u8], len: usize) -> Option<Self> {
        let protocol = envelope.protocol;
        let opcode = Opcode::new(bytes[0], protocol);
        let mut layout = opcode.map_or(Layout::empty(), |opcode| opcode.layout(protocol));
        let trimmed = len == Header::TRIMMED_LEN && layout.contains(Layout::MSNETH);
        let (header, payload_len, malformed);
        match (bytes.len() == len).then(|| Packet::parse(protocol, bytes)) {
            Some(Ok(packet)) => {
                (header, payload_len, malformed) = (packet.header, Some(packet.payload.len()), None)
            }
            parsed => {
                let overhead = layout.header_len() + Header::pad_count(bytes) + icrc::LEN;
                payload_len = if trimmed { Some(0) } else { opcode.and(len.checked_sub(overhead)) };
                malformed = match parsed {
                    _ if trimmed => None,
                    Some(parsed) => parsed.err(),
                    None => Header::parse(protocol, bytes)
                        .err()
                        .filter(|error| !matches!(error, ParseError::Truncated { .. })),
                };
                header = salvage(protocol, opcode, bytes)?;
                layout = within(layout, bytes.len().min(len - icrc::LEN));
            }
        }
        let (ipv4_id, icrc, hides_rest) = (None, IcrcCheck::Unchecked, false);
        Some(Self {
            envelope,
            ipv4_id,
            opcode,
            header,
            layout,
            trimmed,
            payload_len,
            icrc,
            malformed,
            hides_rest,
            bytes,
        })
    }

    /// The connection management message that it carries.
    pub fn cm(&self) -> Option<cm::Mad> {
        if self.header.bth.dest_qp != Qpn::MANAGEMENT || !self.layout.contains(Layout::DETH) {
            return None;
        }
        cm::Mad::parse(self.bytes.get(self.layout.header_len()..)?.get(..self.payload_len?)?).ok()
    }

    /// The ICRC's bytes, if they were captured.
    pub(crate) fn stored_icrc(&self) -> Option<[u8; icrc::LEN]> {
        self.bytes.last_chunk().copied().filter(|_| self.icrc != IcrcCheck::Unchecked)
    }
}

/// Parses headers that are cut short or break a rule, by mending a copy of them.
fn salvage(protocol: Protocol, opcode: Option<Opcode>, bytes: &[u8]) -> Option<Header> {
    const ALL_BUT_VERSION: u8 = 0xF0;
    let mut mended = [0; Header::MAX_LEN];
    let len = bytes.len().min(mended.len());
    mended[..len].copy_from_slice(&bytes[..len]);
    mended[0] = opcode.unwrap_or(Opcode::SEND_ONLY).code();
    mended[1] &= ALL_BUT_VERSION;
    Header::parse(protocol, &mended).ok()
}

/// The headers of `layout` that end within `len` bytes.
fn within(layout: Layout, len: usize) -> Layout {
    let prefixes = layout.iter().scan(Layout::empty(), |prefix, header| {
        *prefix |= header;
        Some(*prefix)
    });
    prefixes.take_while(|prefix| prefix.header_len() <= len).last().unwrap_or(Layout::empty())
}

impl Record<'_> {
    /// Whether the packet is for this QP, is a datagram from it, or is a CM message that names it.
    pub fn involves(&self, qp: Qpn) -> bool {
        let Body::Transport(packet) = &self.body else { return false };
        packet.header.bth.dest_qp == qp
            || packet.layout.contains(Layout::DETH) && packet.header.deth.source_qp == qp
            || packet.cm().is_some_and(|mad| crate::show::named_qp(&mad) == Some(qp))
    }
}
