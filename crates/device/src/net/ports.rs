//! Who has a UDP port, by the kernel's tables.

use std::net::{IpAddr, SocketAddr};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Holder {
    pub uid: u32,
    /// It has the port on every address.
    pub is_wildcard: bool,
}

/// The tables, as they were when they were read.
#[derive(Default)]
pub(super) struct UdpPorts([String; 2]);

impl UdpPorts {
    pub fn read() -> Self {
        let read =
            |table| std::fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
        Self(["udp", "udp6"].map(read))
    }

    pub fn holder(&self, address: SocketAddr) -> Option<Holder> {
        self.0.iter().find_map(|table| find(table, address))
    }
}

pub(crate) fn port_is_bound(address: SocketAddr) -> bool {
    UdpPorts::read().holder(address).is_some()
}

fn find(table: &str, wanted: SocketAddr) -> Option<Holder> {
    table.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let (address, port) = fields.nth(1)?.split_once(':')?;
        let (address, uid) = (parse_address(address)?, fields.nth(5)?.parse().ok()?);
        let is_wildcard = address.is_unspecified() && (address.is_ipv6() || wanted.is_ipv4());
        let matches =
            u16::from_str_radix(port, 16) == Ok(wanted.port()) && (is_wildcard || address == wanted.ip());
        matches.then_some(Holder { uid, is_wildcard })
    })
}

/// The kernel prints an address as words in its own byte order.
fn parse_address(hex: &str) -> Option<IpAddr> {
    let word = |at: usize| Some(u32::from_str_radix(hex.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    if hex.len() == 8 {
        return Some(word(0)?.into());
    }
    let octets: [u8; 16] = [word(0)?, word(8)?, word(16)?, word(24)?].as_flattened().try_into().ok()?;
    Some(IpAddr::from(octets).to_canonical())
}
