//! What carries a transport packet: the protocol, and the network headers around it.

use std::fmt;
use std::net::IpAddr;

use crate::{ROCEV2_PORT, VEROCE_PORT};

/// A member of the RoCE family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Protocol {
    /// InfiniBand's transport directly on Ethernet. It does not route.
    RoceV1,
    /// InfiniBand's transport on UDP, with go-back-N recovery.
    RoceV2,
    /// RoCEv2 extended with multipath, direct placement and selective retransmission.
    #[default]
    Veroce,
}

impl Protocol {
    /// The UDP destination port, which RoCEv1 lacks.
    #[inline]
    pub const fn udp_port(self) -> Option<u16> {
        match self {
            Self::RoceV1 => None,
            Self::RoceV2 => Some(ROCEV2_PORT),
            Self::Veroce => Some(VEROCE_PORT),
        }
    }

    /// The protocol that a UDP destination port stands for.
    pub const fn from_udp_port(port: u16) -> Option<Self> {
        match port {
            ROCEV2_PORT => Some(Self::RoceV2),
            VEROCE_PORT => Some(Self::Veroce),
            _ => None,
        }
    }

    /// The name in settings and in JSON.
    pub const fn name(self) -> &'static str {
        match self {
            Self::RoceV1 => "rocev1",
            Self::RoceV2 => "rocev2",
            Self::Veroce => "veroce",
        }
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::RoceV1 => "RoCEv1",
            Self::RoceV2 => "RoCEv2",
            Self::Veroce => "veRoCE",
        })
    }
}

/// The ECN field of an IP header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ecn {
    /// The sender does not take part.
    NotEct = 0,
    /// The sender takes part, with the code point that RoCE does not use.
    Ect1 = 1,
    /// The sender takes part.
    Ect0 = 2,
    /// A switch met congestion.
    Ce = 3,
}

/// The IPv4 ToS or IPv6 traffic class: a DSCP and an ECN field.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TrafficClass(pub u8);

impl TrafficClass {
    /// Joins a six-bit DSCP and an ECN field.
    #[inline]
    pub const fn new(dscp: u8, ecn: Ecn) -> Self {
        Self(dscp << 2 | ecn as u8)
    }

    /// The DSCP.
    #[inline]
    pub const fn dscp(self) -> u8 {
        self.0 >> 2
    }

    /// The ECN field.
    #[inline]
    pub const fn ecn(self) -> Ecn {
        match self.0 & 3 {
            0 => Ecn::NotEct,
            1 => Ecn::Ect1,
            2 => Ecn::Ect0,
            _ => Ecn::Ce,
        }
    }
}

/// The network headers of a packet: IP and UDP, or RoCEv1's GRH.
///
/// Both addresses are of one family. In a GRH, an IPv4 address is the GID `::ffff:a.b.c.d`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The protocol, which also gives the UDP destination port.
    pub protocol: Protocol,
    /// The sender.
    pub source: IpAddr,
    /// The receiver.
    pub destination: IpAddr,
    /// The UDP source port, which names a path. RoCEv1 has none.
    pub source_port: u16,
    /// The DSCP and the ECN field.
    pub traffic_class: TrafficClass,
}

const IPV4_LEN: usize = 20;
const IPV6_LEN: usize = 40;
const UDP_LEN: usize = 8;
const UDP: u8 = 17;
const INFINIBAND_TRANSPORT: u8 = 0x1B;
const DONT_FRAGMENT: u8 = 0x40;
const HOP_LIMIT: u8 = 64;

impl Envelope {
    /// The most bytes that [`encode`](Self::encode) writes.
    pub const MAX_LEN: usize = IPV6_LEN + UDP_LEN;

    /// Whether the packet has an IPv4 header, and so an identification field.
    #[inline]
    pub fn is_ipv4(&self) -> bool {
        self.protocol != Protocol::RoceV1 && self.source.is_ipv4() && self.destination.is_ipv4()
    }

    /// The bytes before the BTH, not counting Ethernet's.
    #[inline]
    pub fn encoded_len(&self) -> usize {
        let ip = if self.is_ipv4() { IPV4_LEN } else { IPV6_LEN };
        ip + self.protocol.udp_port().map_or(0, |_| UDP_LEN)
    }

    /// Writes the headers that precede `transport_len` bytes (BTH to ICRC), and returns their length.
    ///
    /// The UDP checksum is zero, as hardware sends it.
    ///
    /// # Panics
    /// If `out` is shorter than [`encoded_len`](Self::encoded_len).
    pub fn encode(&self, transport_len: usize, ipv4_id: u16, out: &mut [u8]) -> usize {
        let len = self.encoded_len();
        let (ip, udp) = out[..len].split_at_mut(if self.is_ipv4() { IPV4_LEN } else { IPV6_LEN });
        let ip_payload = (udp.len() + transport_len) as u16;
        let class = self.traffic_class.0;
        match (self.source, self.destination) {
            (IpAddr::V4(source), IpAddr::V4(destination)) if self.is_ipv4() => {
                ip[..2].copy_from_slice(&[0x45, class]);
                ip[2..4].copy_from_slice(&ip_payload.wrapping_add(IPV4_LEN as u16).to_be_bytes());
                ip[4..6].copy_from_slice(&ipv4_id.to_be_bytes());
                ip[6..12].copy_from_slice(&[DONT_FRAGMENT, 0, HOP_LIMIT, UDP, 0, 0]);
                ip[12..16].copy_from_slice(&source.octets());
                ip[16..20].copy_from_slice(&destination.octets());
                let checksum = internet_checksum(ip);
                ip[10..12].copy_from_slice(&checksum.to_be_bytes());
            }
            (source, destination) => {
                ip[..4].copy_from_slice(&[0x60 | class >> 4, class << 4, 0, 0]);
                ip[4..6].copy_from_slice(&ip_payload.to_be_bytes());
                ip[6..8]
                    .copy_from_slice(&[if udp.is_empty() { INFINIBAND_TRANSPORT } else { UDP }, HOP_LIMIT]);
                ip[8..24].copy_from_slice(&gid(source));
                ip[24..40].copy_from_slice(&gid(destination));
            }
        }
        if let Some(port) = self.protocol.udp_port() {
            udp[..2].copy_from_slice(&self.source_port.to_be_bytes());
            udp[2..4].copy_from_slice(&port.to_be_bytes());
            udp[4..6].copy_from_slice(&ip_payload.to_be_bytes());
            udp[6..8].fill(0);
        }
        len
    }
}

fn gid(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(v4) => v4.to_ipv6_mapped().octets(),
        IpAddr::V6(v6) => v6.octets(),
    }
}

fn internet_checksum(header: &[u8]) -> u16 {
    let sum: u32 = header.chunks_exact(2).map(|word| u32::from(u16::from_be_bytes([word[0], word[1]]))).sum();
    let sum = (sum & 0xFFFF) + (sum >> 16);
    !((sum + (sum >> 16)) as u16)
}
