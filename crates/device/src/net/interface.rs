//! The host's network interfaces, named and ordered as devices.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::{fs, io};

use nix::errno::Errno;
use nix::ifaddrs::{InterfaceAddress, getifaddrs};
use nix::net::if_::InterfaceFlags;
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recv};
use veroce_proto::Settings;

use super::{Descriptor, NetError, socket};

/// A network interface that a device can be opened on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    name: String,
    netdev: String,
    index: u32,
    mtu: u32,
    flags: InterfaceFlags,
    mac: [u8; 6],
    addresses: Vec<IpAddr>,
    gids: Vec<Option<IpAddr>>,
    /// The addresses that the settings chose, if they did. The interface's others are then left alone.
    pinned: Vec<IpAddr>,
    is_present: bool,
}

impl Interface {
    /// The interfaces that have an address. `veroce0` is the one with the default route, else the first
    /// whose link is up, else loopback. Loopback is otherwise `veroce1`.
    ///
    /// If the settings name devices, interfaces or addresses, only those are listed, numbered in that order.
    pub fn list(settings: &Settings) -> Result<Vec<Self>, NetError> {
        let mut all = Self::read_all().map_err(NetError::cannot("list the network interfaces"))?;
        all.retain(|interface| !interface.addresses.is_empty());
        let routes = |table| fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
        let default = default_route(&routes("route"), &routes("ipv6_route"));
        let working = all.iter().filter(|it| it.is_up() && !it.is_loopback());
        let first = (all.iter().find(|it| Some(&it.netdev) == default.as_ref()))
            .or_else(|| working.min_by_key(|it| (is_link_local(&it.addresses[0]), it.index)))
            .map(|it| it.index);
        // A script for a card takes the second name for a second card.
        let profile = &settings.profile;
        all.sort_by_key(|it| (Some(it.index) != first, it.is_loopback() == profile.renames(), it.index));
        for (number, interface) in all.iter_mut().enumerate() {
            interface.name = profile.device_name(number);
        }
        let Some(wanted) = &settings.device else { return Ok(all) };
        let mut picked: Vec<Self> = Vec::new();
        for wanted in wanted.split(',') {
            let next = Self::pick(&all, wanted.trim())?;
            match picked.iter_mut().find(|it| it.index == next.index) {
                Some(same) => {
                    same.set_addresses(&[&same.addresses[..], &next.addresses].concat());
                    let are_both_pinned = !same.pinned.is_empty() && !next.pinned.is_empty();
                    same.pinned = if are_both_pinned { same.addresses.clone() } else { Vec::new() };
                }
                None => picked.push(Self { name: profile.device_name(picked.len()), ..next }),
            }
        }
        Ok(picked)
    }

    /// The device's name, such as `veroce0`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The kernel's name for the interface, such as `eth0`.
    pub fn netdev(&self) -> &str {
        &self.netdev
    }

    /// The kernel's index for the interface.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// The longest IP packet that the link carries, in bytes.
    pub fn mtu(&self) -> u32 {
        self.mtu
    }

    /// Whether the interface is up and has a carrier.
    pub fn is_up(&self) -> bool {
        self.flags.contains(InterfaceFlags::IFF_UP | InterfaceFlags::IFF_LOWER_UP)
    }

    /// Whether this is the loopback interface.
    pub fn is_loopback(&self) -> bool {
        self.flags.contains(InterfaceFlags::IFF_LOOPBACK)
    }

    /// The Ethernet address, or zeros if the link has none.
    pub fn mac(&self) -> [u8; 6] {
        self.mac
    }

    /// The addresses that it has now: IPv4, IPv6, then link-local. While a device is open, a new one goes last.
    pub fn addresses(&self) -> &[IpAddr] {
        &self.addresses
    }

    /// The GID table. While a device is open an address keeps its index: a removed one leaves a gap, and a
    /// new one takes the first gap.
    pub fn gids(&self) -> &[Option<IpAddr>] {
        &self.gids
    }

    /// Whether the interface still exists. One that does not is down, and has no address.
    pub fn is_present(&self) -> bool {
        self.is_present
    }

    /// Whether the settings chose its addresses.
    pub(crate) fn is_pinned(&self) -> bool {
        !self.pinned.is_empty()
    }

    /// The same interface as it is now.
    pub(crate) fn refreshed(&self) -> io::Result<Self> {
        let mut fresh = self.clone();
        let Some(now) = Self::read_all()?.into_iter().find(|it| it.index == self.index) else {
            fresh.flags.remove(InterfaceFlags::IFF_UP);
            fresh.set_addresses(&[]);
            return Ok(Self { is_present: false, ..fresh });
        };
        let pinned: Vec<_> = self.pinned.iter().copied().filter(|&address| now.owns(address)).collect();
        fresh.set_addresses(if self.is_pinned() { &pinned } else { &now.addresses });
        Ok(Self {
            netdev: now.netdev,
            mtu: now.mtu,
            flags: now.flags,
            mac: now.mac,
            is_present: true,
            ..fresh
        })
    }

    /// Changes the addresses, and moves none of those that stay.
    pub(super) fn set_addresses(&mut self, wanted: &[IpAddr]) {
        self.addresses.retain(|address| wanted.contains(address));
        for gid in &mut self.gids {
            gid.take_if(|address| !wanted.contains(address));
        }
        for &address in wanted {
            if !self.addresses.contains(&address) {
                self.addresses.push(address);
                match self.gids.iter_mut().find(|gid| gid.is_none()) {
                    Some(gap) => *gap = Some(address),
                    None => self.gids.push(Some(address)),
                }
            }
        }
    }

    /// Loopback has all of 127.0.0.0/8.
    fn owns(&self, address: IpAddr) -> bool {
        self.addresses.contains(&address) || self.is_loopback() && address.is_ipv4() && address.is_loopback()
    }

    fn pick(all: &[Self], wanted: &str) -> Result<Self, NetError> {
        let address = wanted.parse::<IpAddr>().ok();
        let matches =
            |it: &&Self| it.name == wanted || it.netdev == wanted || address.is_some_and(|a| it.owns(a));
        let Some(mut picked) = all.iter().find(matches).cloned() else {
            let choices: Vec<_> =
                all.iter().map(|it| format!("{} ({}, {})", it.name, it.netdev, it.addresses[0])).collect();
            return Err(NetError::NoSuchInterface { wanted: wanted.to_owned(), choices: choices.join(", ") });
        };
        if let Some(address) = address {
            (picked.addresses, picked.gids, picked.pinned) =
                (vec![address], vec![Some(address)], vec![address]);
        }
        Ok(picked)
    }

    fn read_all() -> io::Result<Vec<Self>> {
        let entries: Vec<_> = getifaddrs()?.collect();
        Ok(entries.iter().filter_map(|entry| Self::from_link(entry, &entries)).collect())
    }

    fn from_link(entry: &InterfaceAddress, entries: &[InterfaceAddress]) -> Option<Self> {
        let netdev = entry.interface_name.clone();
        // Each interface has one entry for its link, which a tunnel gives no address.
        let link = match &entry.address {
            Some(address) => Some(address.as_link_addr()?),
            None => None,
        };
        // An alias such as eth0:1 is a label on an address of eth0.
        let mut addresses: Vec<IpAddr> = entries
            .iter()
            .filter(|it| it.interface_name.split(':').next() == Some(&netdev))
            .filter_map(|it| Some(socket::ip_and_port(it.address.as_ref()?)?.0))
            .collect();
        addresses.sort_by_key(|it| (it.is_ipv6(), is_link_local(it)));
        addresses.dedup();
        Some(Self {
            name: String::new(),
            index: nix::net::if_::if_nametoindex(netdev.as_str()).ok()?,
            mtu: socket::link_mtu(&netdev).ok()?,
            flags: entry.flags,
            mac: link.and_then(|link| link.addr()).unwrap_or_default(),
            gids: addresses.iter().copied().map(Some).collect(),
            addresses,
            pinned: Vec::new(),
            is_present: true,
            netdev,
        })
    }
}

fn is_link_local(address: &IpAddr) -> bool {
    matches!(address, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

/// The interface of the best default route in the kernel's two tables, IPv4's for choice.
fn default_route(ipv4: &str, ipv6: &str) -> Option<String> {
    let is_zero = |field: &str| field.bytes().all(|digit| digit == b'0');
    let routes = ipv4.lines().chain(ipv6.lines()).filter_map(|line| {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            [netdev, _, _, _, _, _, metric, mask, _, _, _] if is_zero(mask) && netdev != "*" => {
                Some((4, metric.parse().ok()?, netdev))
            }
            // A route that rejects everything is listed on loopback.
            [_, prefix, _, _, _, metric, _, _, _, netdev] if is_zero(prefix) && netdev != "lo" => {
                Some((6, u32::from_str_radix(metric, 16).ok()?, netdev))
            }
            _ => None,
        }
    });
    routes.min().map(|(_, _, netdev)| netdev.to_owned())
}

/// Becomes readable when any link or address changes.
pub(super) struct Watch(Descriptor);

impl Watch {
    pub fn open() -> io::Result<Self> {
        let socket = socket::open(libc::AF_NETLINK, libc::SOCK_RAW, libc::NETLINK_ROUTE)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        // A sandbox may announce nothing, and its interfaces do not change.
        _ = bind(socket.as_raw_fd(), &NetlinkAddr::new(0, groups as u32));
        Ok(Self(socket))
    }

    pub fn descriptor(&self) -> RawFd {
        self.0.as_raw_fd()
    }

    /// Whether anything changed since the last call. An overflow counts, so no change is missed.
    pub fn take_change(&self) -> bool {
        let mut changed = false;
        while let Ok(_) | Err(Errno::ENOBUFS) = recv(self.descriptor(), &mut [0], MsgFlags::empty()) {
            changed = true;
        }
        changed
    }
}

#[cfg(test)]
mod tests {
    use super::default_route;

    const IPV4: &str = "Iface Destination Gateway Flags RefCnt Use Metric Mask MTU Window IRTT\n\
        wlan0 00000000 0101A8C0 0003 0 0 600 00000000 0 0 0\n\
        tun0 00000000 0101A8C0 0003 0 0 0 00000080 0 0 0\n\
        eth1 00000000 0100000A 0003 0 0 100 00000000 0 0 0\n";
    const REJECT: &str = "0000 00 0000 00 0000 ffffffff 00000001 00000000 00200200 lo\n";
    const IPV6: &str = "0000 00 0000 00 fe80 00000001 00000001 00000000 00000003 eth2\n";

    #[test]
    fn the_default_route_is_the_cheapest_that_covers_everything() {
        assert_eq!(default_route(IPV4, IPV6).as_deref(), Some("eth1"));
        assert_eq!(default_route("", &[REJECT, IPV6].concat()).as_deref(), Some("eth2"));
        assert_eq!(default_route("", REJECT), None);
    }
}
