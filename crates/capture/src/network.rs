//! The network headers of a frame that carries RoCE: IP and UDP, or a GRH.

use std::net::IpAddr;

use etherparse::{IpNumber, Ipv4HeaderSlice, Ipv6HeaderSlice, UdpHeaderSlice};
use veroce_wire::icrc::Icrc;
use veroce_wire::{Envelope, Protocol, ROCEV1_ETHERTYPE, TrafficClass};

use crate::link::{IPV4, IPV6, Link};

const UDP_LEN: usize = 8;
const MAX_HEADERS_LEN: usize = 60 + UDP_LEN;

/// One packet, or one batch of them, with its network headers read.
#[derive(Clone, Copy)]
pub struct Datagram<'a> {
    pub envelope: Envelope,
    pub ipv4_id: Option<u16>,
    headers: &'a [u8],
    /// What was captured from the first BTH on.
    pub bytes: &'a [u8],
    /// How long that was on the wire.
    pub len: usize,
}

impl<'a> Datagram<'a> {
    /// `snapped` is how many bytes of the frame were not captured.
    pub fn parse(link: &Link<'a>, snapped: usize) -> Option<Self> {
        let bytes = link.payload;
        let (addresses, class, ipv4_id, next, ip_len, payload_len): ([IpAddr; 2], _, _, _, _, _) = match link
            .ether_type
        {
            IPV4 => {
                let ip = Ipv4HeaderSlice::from_slice(bytes).ok().filter(|ip| !ip.is_fragmenting_payload())?;
                let (addresses, len) = ([ip.source_addr(), ip.destination_addr()], ip.slice().len());
                let payload_len = usize::from(ip.total_len()).saturating_sub(len);
                (
                    addresses.map(Into::into),
                    bytes[1],
                    Some(ip.identification()),
                    ip.protocol(),
                    len,
                    payload_len,
                )
            }
            IPV6 | ROCEV1_ETHERTYPE => {
                let ip = Ipv6HeaderSlice::from_slice(bytes).ok()?;
                let addresses = [ip.source_addr(), ip.destination_addr()].map(|gid| gid.to_canonical());
                (
                    addresses,
                    ip.traffic_class(),
                    None,
                    ip.next_header(),
                    ip.slice().len(),
                    ip.payload_length().into(),
                )
            }
            _ => return None,
        };
        let (protocol, source_port, start) = if link.ether_type == ROCEV1_ETHERTYPE {
            (Protocol::RoceV1, 0, ip_len)
        } else {
            let udp = UdpHeaderSlice::from_slice(&bytes[ip_len..]).ok().filter(|_| next == IpNumber::UDP)?;
            (Protocol::from_udp_port(udp.destination_port())?, udp.source_port(), ip_len + UDP_LEN)
        };
        // Ethernet's padding and checksum follow the stated length. A batch over 64 KiB states none.
        let on_wire = bytes.len() + snapped;
        let end = if payload_len == 0 { on_wire } else { (ip_len + payload_len).clamp(start, on_wire) };
        let [source, destination] = addresses;
        Some(Self {
            envelope: Envelope {
                protocol,
                source,
                destination,
                source_port,
                traffic_class: TrafficClass(class),
            },
            ipv4_id,
            headers: &bytes[..start],
            bytes: &bytes[start..end.min(bytes.len())],
            len: end - start,
        })
    }

    /// The IPv4 ID of packet `index` once the batch is split.
    pub fn id_of(&self, index: usize) -> Option<u16> {
        self.ipv4_id.map(|first| first.wrapping_add(index as u16))
    }

    /// Whether `packet`, the whole of packet `index` of this batch, ends in its ICRC.
    pub fn seals(&self, index: usize, packet: &[u8]) -> bool {
        let mut copy = [0; MAX_HEADERS_LEN];
        let headers = &mut copy[..self.headers.len()];
        headers.copy_from_slice(self.headers);
        if packet.len() != self.len {
            self.restate_lengths(headers, packet.len());
        }
        Icrc::from_network_headers(headers).is_some_and(|(icrc, first)| {
            // Segmentation counts IDs up. Receive offload merges those, and also packets with one fixed ID.
            icrc.check(self.id_of(index).unwrap_or(0), packet) || index > 0 && icrc.check(first, packet)
        })
    }

    /// Makes a batch's headers those of one of its packets.
    fn restate_lengths(&self, headers: &mut [u8], packet_len: usize) {
        let len = headers.len();
        let mut state = |at: usize, headers_counted: usize| {
            headers[at..at + 2].copy_from_slice(&((headers_counted + packet_len) as u16).to_be_bytes());
        };
        match self.ipv4_id {
            Some(_) => state(2, len),
            None => state(4, UDP_LEN),
        }
        state(len - 4, UDP_LEN);
    }
}
