//! A datagram that carries RoCE: its network headers, and how much of it the capture has.

use std::net::IpAddr;

use etherparse::{IpNumber, UdpHeaderSlice};
use veroce_wire::icrc::Icrc;
use veroce_wire::{Bth, Envelope, Opcode, Protocol, Qpn, Service, guest, sealed};

use crate::ip::Ip;

pub const UDP_LEN: usize = 8;
const MAX_HEADERS_LEN: usize = 60 + UDP_LEN;

/// One packet, or one batch of them, with its network headers read.
#[derive(Clone, Copy)]
pub struct Datagram<'a> {
    pub envelope: Envelope,
    pub ip: Ip<'a>,
    /// The UDP header, which RoCEv1 lacks.
    udp: &'a [u8],
    /// What was captured from the first BTH on.
    pub bytes: &'a [u8],
    /// How long that was on the wire.
    pub len: usize,
    /// It has the DSCP that a switch gives to what it trims.
    pub has_trimmed_dscp: bool,
    /// It was cut short on its way to the capture, and not by the snap length.
    pub is_sliced: bool,
}

impl<'a> Datagram<'a> {
    /// `snapped` is how many bytes of the frame the capture left out.
    #[inline]
    pub fn parse(ip: Ip<'a>, snapped: usize, trimmed_dscp: Option<u8>) -> Option<Self> {
        let (protocol, source_port, udp, udp_len) = match ip.protocol {
            None => (Protocol::RoceV1, 0, &[][..], 0),
            Some(IpNumber::UDP) => {
                let udp = UdpHeaderSlice::from_slice(ip.payload).ok()?;
                let protocol = Protocol::from_udp_port(udp.destination_port())
                    .or_else(|| guest_protocol(&udp, &ip.payload[UDP_LEN..]))?;
                (protocol, udp.source_port(), &ip.payload[..UDP_LEN], udp.length().into())
            }
            Some(_) => return None,
        };
        let Ip { source, destination, traffic_class, .. } = ip;
        let has_trimmed_dscp = protocol == Protocol::Veroce && trimmed_dscp == Some(traffic_class.dscp());
        let arrived = ip.payload.len() + snapped;
        let stated = ip.stated_len.unwrap_or(arrived);
        // Those who cut a packet do not all correct its lengths. The least says what a trimmed packet has
        // become, and the greatest what a fragment or a mirror's copy is a part of.
        let len = if has_trimmed_dscp { stated } else { stated.max(udp_len) };
        Some(Self {
            envelope: Envelope { protocol, source, destination, source_port, traffic_class },
            ip,
            udp,
            bytes: &ip.payload[udp.len()..],
            len: len - udp.len(),
            has_trimmed_dscp,
            is_sliced: arrived < len && !ip.is_fragment,
        })
    }

    /// The IPv4 ID of packet `index` once the batch is split.
    pub fn id_of(&self, index: usize) -> Option<u16> {
        self.ip.ipv4_id.map(|first| first.wrapping_add(index as u16))
    }

    /// Whether `packet`, the whole of packet `index` of this batch, ends in its ICRC.
    pub fn seals(&self, index: usize, packet: &[u8]) -> bool {
        let mut copy = [0; MAX_HEADERS_LEN];
        let headers = &mut copy[..self.ip.header.len() + self.udp.len()];
        let (ip, udp) = headers.split_at_mut(self.ip.header.len());
        ip.copy_from_slice(self.ip.header);
        udp.copy_from_slice(self.udp);
        // The ICRC covers the standard port, also on the way to a guest's.
        if let Some(port) = self.envelope.protocol.udp_port() {
            udp[2..4].copy_from_slice(&port.to_be_bytes());
        }
        if self.ip.has_extensions {
            self.undo_extensions(ip);
        }
        if packet.len() != self.len || self.ip.has_extensions {
            self.restate_lengths(headers, packet.len());
        }
        Icrc::from_network_headers(headers).is_some_and(|(icrc, first)| {
            // Segmentation counts IDs up. Receive offload merges those, and also packets with one fixed ID.
            icrc.check(self.id_of(index).unwrap_or(0), packet) || index > 0 && icrc.check(first, packet)
        })
    }

    /// Makes an IPv6 header what it was before a router inserted extension headers.
    fn undo_extensions(&self, ip: &mut [u8]) {
        ip[6] = IpNumber::UDP.0;
        if let IpAddr::V6(destination) = self.ip.destination {
            ip[24..].copy_from_slice(&destination.octets());
        }
    }

    /// Makes a batch's headers those of one of its packets.
    fn restate_lengths(&self, headers: &mut [u8], packet_len: usize) {
        let len = headers.len();
        let mut state = |at: usize, headers_counted: usize| {
            headers[at..at + 2].copy_from_slice(&((headers_counted + packet_len) as u16).to_be_bytes());
        };
        match self.ip.ipv4_id {
            Some(_) => state(2, len),
            None => state(4, UDP_LEN),
        }
        state(len - 4, UDP_LEN);
    }
}

/// The protocol of a datagram to a guest's port. Any program may use such a port, so the header must fit it too.
/// The dissector has the same rule.
fn guest_protocol(udp: &UdpHeaderSlice, bytes: &[u8]) -> Option<Protocol> {
    let (slot, protocol) = guest::from_port(udp.destination_port())?;
    let bth: &[u8; Bth::LEN] = bytes.first_chunk()?;
    let fits = match sealed::Header::parse(protocol, bytes) {
        Some(header) => [slot, sealed::ANY_SLOT].contains(&header.dest_slot),
        None => {
            let qp = Bth::peek_dest_qp(bth)?;
            let is_cm = protocol == Protocol::RoceV2
                && Opcode::new(bth[0], protocol) == Opcode::SEND_ONLY.in_service(Service::Ud)
                && qp == Qpn::MANAGEMENT;
            // The header's version, and the reserved bits before the QP number.
            bth[1] & 0x0F == 0 && bth[4] & 0x3F == 0 && (qp.slot() == slot || is_cm)
        }
    };
    (fits && udp.source_port() >= guest::FIRST_SOURCE_PORT).then_some(protocol)
}
