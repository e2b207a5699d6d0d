//! The two kernel calls that have no safe wrapper: reading offloads, and probing past the path MTU.

#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd};

use nix::libc;

/// The `ETHTOOL_G*` command that reads each.
#[derive(Clone, Copy)]
pub enum Offload {
    Checksum = 0x16,
    ScatterGather = 0x18,
    Gro = 0x2B,
}

impl Offload {
    /// The name that `ethtool -K` takes.
    pub fn name(self) -> &'static str {
        match self {
            Self::Checksum => "tx",
            Self::ScatterGather => "sg",
            Self::Gro => "gro",
        }
    }

    /// `None` if the driver does not say.
    pub fn is_on(self, socket: &impl AsFd, netdev: &str) -> Option<bool> {
        let mut command_and_value = [self as u32, 0];
        let mut request = libc::ifreq {
            ifr_name: [0; _],
            ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_data: command_and_value.as_mut_ptr().cast() },
        };
        for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(netdev.bytes()) {
            *to = from as libc::c_char;
        }
        // SAFETY: each of these commands takes an `ifreq` that points to an `ethtool_value`, which is two words.
        let status = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), libc::SIOCETHTOOL as _, &mut request) };
        (status == 0).then(|| command_and_value[1] != 0)
    }
}

/// Sends long packets whatever the kernel believes about the path, and never in fragments.
pub fn ignore_path_mtu(socket: &impl AsFd, is_ipv4: bool) -> std::io::Result<()> {
    let (level, name, value) = match is_ipv4 {
        true => (libc::SOL_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_PROBE),
        false => (libc::SOL_IPV6, libc::IPV6_MTU_DISCOVER, libc::IPV6_PMTUDISC_PROBE),
    };
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of_val(&value) as libc::socklen_t);
    // SAFETY: the pointer and the length describe one integer.
    let status = unsafe { libc::setsockopt(fd, level, name, (&raw const value).cast(), len) };
    Ok(nix::errno::Errno::result(status).map(drop)?)
}
