//! Frames inside frames: overlay networks, and the remote mirror ports that switches capture with.

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, Ipv6RawExtHeaderSlice, UdpHeaderSlice};

use crate::link::{IPV4, IPV6, Link, LinkType, word};

/// The standard port, and the one that Linux uses unless told otherwise.
const VXLAN_PORTS: [u16; 2] = [4789, 8472];
const GENEVE_PORT: u16 = 6081;

/// What SRv6 puts before a whole frame.
const ETHERNET_IN_IP: IpNumber = IpNumber(143);

const BRIDGED_ETHERNET: u16 = 0x6558;
const ERSPAN_I_OR_II: u16 = 0x88BE;
const ERSPAN_III: u16 = 0x22EB;
/// The mirror of Spectrum switches, which has no header of its own.
const SPECTRUM_MIRROR: u16 = 0x8949;

/// Each of these GRE flags adds a word to the header.
const GRE_CHECKSUM: u16 = 0x8000;
const GRE_KEY: u16 = 0x2000;
const GRE_SEQUENCE: u16 = 0x1000;

pub struct Inner<'a> {
    pub link: Link<'a>,
    /// A switch copied it, and may have cut the copy short without saying so.
    pub is_mirrored: bool,
}

/// What this frame carries, if it is a tunnel's.
pub fn open<'a>(outer: &Link<'a>) -> Option<Inner<'a>> {
    let (protocol, bytes) = ip_payload(outer)?;
    let (ether_type, bytes) = match protocol {
        IpNumber::IPV4 => (IPV4, bytes),
        IpNumber::IPV6 => (IPV6, bytes),
        ETHERNET_IN_IP => (BRIDGED_ETHERNET, bytes),
        IpNumber::GRE => gre(bytes)?,
        IpNumber::UDP => udp_overlay(bytes)?,
        _ => return None,
    };
    let is_mirrored = [ERSPAN_I_OR_II, ERSPAN_III, SPECTRUM_MIRROR].contains(&ether_type);
    let link_type = match ether_type {
        IPV4 | IPV6 => LinkType::RawIp,
        _ if is_mirrored || ether_type == BRIDGED_ETHERNET => LinkType::Ethernet,
        _ => return None,
    };
    let link = Link::parse(link_type, bytes)?;
    Some(Inner { link: Link { tap: link.tap ^ outer.tap.rotate_left(16), ..link }, is_mirrored })
}

/// The protocol and the payload of an IP packet that is no fragment.
fn ip_payload<'a>(link: &Link<'a>) -> Option<(IpNumber, &'a [u8])> {
    let (protocol, start, end) = match link.ether_type {
        IPV4 => {
            let ip =
                Ipv4HeaderSlice::from_slice(link.payload).ok().filter(|ip| !ip.is_fragmenting_payload())?;
            (ip.protocol(), ip.slice().len(), ip.total_len().into())
        }
        IPV6 => {
            let ip = Ipv6HeaderSlice::from_slice(link.payload).ok()?;
            let (protocol, start) = skip_extensions(link.payload, ip.next_header(), ip.slice().len())?;
            (protocol, start, ip.slice().len() + usize::from(ip.payload_length()))
        }
        _ => return None,
    };
    // A batch over 64 KiB states no length.
    let end = if end > start { end.min(link.payload.len()) } else { link.payload.len() };
    Some((protocol, &link.payload[start..end]))
}

/// What follows IPv6's options and routing headers, such as SRv6's, and where it starts.
fn skip_extensions(packet: &[u8], mut next: IpNumber, mut start: usize) -> Option<(IpNumber, usize)> {
    while let IpNumber::IPV6_HEADER_HOP_BY_HOP
    | IpNumber::IPV6_ROUTE_HEADER
    | IpNumber::IPV6_DESTINATION_OPTIONS = next
    {
        let header = Ipv6RawExtHeaderSlice::from_slice(&packet[start..]).ok()?;
        (next, start) = (header.next_header(), start + header.slice().len());
    }
    Some((next, start))
}

fn udp_overlay(datagram: &[u8]) -> Option<(u16, &[u8])> {
    let udp = UdpHeaderSlice::from_slice(datagram).ok()?;
    let bytes = &datagram[udp.slice().len()..];
    match udp.destination_port() {
        port if VXLAN_PORTS.contains(&port) => Some((BRIDGED_ETHERNET, bytes.get(8..)?)),
        GENEVE_PORT => {
            let option_words = usize::from(bytes.first()? & 0x3F);
            Some((word(bytes, 2)?, bytes.get(8 + 4 * option_words..)?))
        }
        _ => None,
    }
}

fn gre(packet: &[u8]) -> Option<(u16, &[u8])> {
    let (flags, ether_type) = (word(packet, 0)?, word(packet, 2)?);
    let words = 1 + (flags & (GRE_CHECKSUM | GRE_KEY | GRE_SEQUENCE)).count_ones() as usize;
    let bytes = packet.get(4 * words..)?;
    let mirror_header_len = match ether_type {
        // Type I has no sequence number, and no header.
        ERSPAN_I_OR_II if flags & GRE_SEQUENCE != 0 => 8,
        // Its last bit announces eight bytes that the platform defines.
        ERSPAN_III => 12 + 8 * usize::from(bytes.get(11)? & 1),
        _ => 0,
    };
    Some((ether_type, bytes.get(mirror_header_len..)?))
}
