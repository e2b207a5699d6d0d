//! The RDMA IP service: ports as service ids, and addresses at the front of a request's private data.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use super::field;

/// A set of 65,536 ports, apart from TCP's and UDP's own. The values are those of `rdma_port_space`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortSpace(pub u16);

impl PortSpace {
    /// For connected QPs.
    pub const TCP: Self = Self(0x106);
    /// For UD QPs.
    pub const UDP: Self = Self(0x111);
    /// For any kind of QP.
    pub const IB: Self = Self(0x13F);
}

/// What a listener listens for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ServiceId(pub u64);

impl ServiceId {
    /// The id of a port.
    pub const fn new(space: PortSpace, port: u16) -> Self {
        Self((space.0 as u64) << 16 | port as u64)
    }

    /// The port space, if this is the id of a port.
    pub const fn port_space(self) -> Option<PortSpace> {
        if self.0 >> 24 == 1 { Some(PortSpace((self.0 >> 16) as u16)) } else { None }
    }

    /// The port, if there is a [`port_space`](Self::port_space).
    pub const fn port(self) -> u16 {
        self.0 as u16
    }
}

impl fmt::Display for ServiceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port_space() {
            Some(PortSpace::TCP) => write!(f, "tcp/{}", self.port()),
            Some(PortSpace::UDP) => write!(f, "udp/{}", self.port()),
            _ => write!(f, "{:#018x}", self.0),
        }
    }
}

/// The front of the private data of a REQ or a SIDR_REQ for a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpHeader {
    /// The sender's address and port.
    pub source: SocketAddr,
    /// The receiver's address, of the same family. Its port is in the service id.
    pub destination: IpAddr,
}

impl IpHeader {
    /// The bytes that it takes.
    pub const LEN: usize = 36;

    /// Reads the header, or gives `None` if its version or its IP version is unknown.
    pub fn parse(private_data: &[u8]) -> Option<Self> {
        let bytes = private_data.get(..Self::LEN).filter(|bytes| bytes[0] == 0)?;
        let address = |at: usize| match bytes[1] >> 4 {
            4 => Some(IpAddr::from(Ipv4Addr::from_bits(field::read(bytes, (at + 12) * 8, 32)))),
            6 => Some(IpAddr::from(field::read::<Ipv6Addr>(bytes, at * 8, 128))),
            _ => None,
        };
        Some(Self {
            source: SocketAddr::new(address(4)?, field::read(bytes, 16, 16)),
            destination: address(20)?,
        })
    }

    /// The header's bytes.
    pub fn encode(&self) -> [u8; Self::LEN] {
        let octets = |address| match address {
            IpAddr::V4(v4) => v4.to_ipv6_compatible().octets(),
            IpAddr::V6(v6) => v6.octets(),
        };
        let mut bytes = [0; Self::LEN];
        bytes[1] = if self.source.is_ipv4() { 0x40 } else { 0x60 };
        bytes[2..4].copy_from_slice(&self.source.port().to_be_bytes());
        bytes[4..20].copy_from_slice(&octets(self.source.ip()));
        bytes[20..].copy_from_slice(&octets(self.destination));
        bytes
    }
}
