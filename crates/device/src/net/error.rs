//! Why a device cannot use the network.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use super::Diagnosis;
use crate::limits::{DESCRIPTORS_HELP, THREADS_HELP};

/// Why a device cannot use the network. The message gives the cause, then a `help:` line with the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum NetError {
    #[error(
        "`{wanted}` is not a device, an interface or an address of this host\nhelp: choose one of {choices}"
    )]
    NoSuchInterface { wanted: String, choices: String },
    #[error(
        "user {uid} already has UDP port {} on {}, and no stand-in of theirs answers to share it\n\
         help: find the program with `ss -uapn`, or pick another address with --device ADDRESS",
        .address.port(), .address.ip()
    )]
    OtherUser { address: SocketAddr, uid: u32 },
    #[error(
        "a program of user {uid} that runs on an older veroce has UDP port {} on {}, and cannot share it with this one\n\
         help: run all programs on the same veroce, or pick another address with --device ADDRESS",
        .address.port(), .address.ip()
    )]
    OlderRelease { address: SocketAddr, uid: u32 },
    #[error(
        "UDP port {} on {} is taken by another program, or by the kernel's Soft-RoCE\n\
         help: find it with `ss -uapn sport = {}` or `rdma link`, or pick another address with --device ADDRESS",
        .address.port(), .address.ip(), .address.port()
    )]
    PortInUse { address: SocketAddr },
    #[error(
        "{limit} processes already use {netdev}, which is the most that can share it\n\
         help: end one (`veroce stat` lists them), or pick another interface with --device"
    )]
    TooManyProcesses { netdev: String, limit: u8 },
    #[error(
        "the processes that already use {netdev} do not answer, so this one cannot join them\n\
         help: they and their `veroce-stand-in` are probably stopped or in a debugger; let one of them run, or end them"
    )]
    Unanswered { netdev: String },
    #[error(
        "user {uid} holds the local socket through which our processes share {netdev}\n\
         help: find the program with `ss -xap | grep veroce`, and end it"
    )]
    Impostor { netdev: String, uid: u32 },
    #[error("service {service_id:#x} is already taken on this device\nhelp: choose another port")]
    ServiceInUse { service_id: u64 },
    #[error(
        "the packet datapath needs CAP_NET_RAW, which this process lacks\n\
         help: run as root or with that capability, or use RoCEv2 or veRoCE with --datapath udp"
    )]
    NeedsRawSockets,
    #[error(
        "{netdev} is not an Ethernet interface, which the packet datapath needs\nhelp: pick another with --device, or use --datapath udp"
    )]
    NotEthernet { netdev: String },
    #[error(
        "an 802.1Q tag needs the packet datapath\nhelp: add --datapath packet, or pick one of the kernel's VLAN interfaces with --device"
    )]
    TagNeedsPackets,
    #[error("cannot reach {peer}: {}\nhelp: {}", Diagnosis::NotRoutable, Diagnosis::NotRoutable.help())]
    NotRoutable { peer: IpAddr },
    #[error("cannot write the capture {}: {cause}\nhelp: give --pcap a file that you may create", .path.display())]
    Capture { path: PathBuf, cause: io::Error },
    #[error(transparent)]
    KeyFile(#[from] crate::key_file::KeyFileError),
    #[error(
        "{what} cannot be encrypted, and with a key nothing is sent clear\nhelp: {instead}, or run without --key-file"
    )]
    CannotSeal { what: &'static str, instead: &'static str },
    #[error("cannot {action}: {cause}\nhelp: {}", remedy(.action, .cause))]
    System { action: &'static str, cause: io::Error },
}

impl NetError {
    /// The nearest `errno` value.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NoSuchInterface { .. } => libc::ENODEV,
            Self::OtherUser { .. }
            | Self::OlderRelease { .. }
            | Self::PortInUse { .. }
            | Self::Impostor { .. }
            | Self::ServiceInUse { .. } => libc::EADDRINUSE,
            Self::TooManyProcesses { .. } => libc::EUSERS,
            Self::Unanswered { .. } => libc::ETIMEDOUT,
            Self::KeyFile(_) => libc::ENOKEY,
            Self::CannotSeal { .. } => libc::EOPNOTSUPP,
            Self::NeedsRawSockets => libc::EPERM,
            Self::NotRoutable { .. } => libc::ENETUNREACH,
            Self::NotEthernet { .. } | Self::TagNeedsPackets => libc::EINVAL,
            Self::Capture { cause, .. } | Self::System { cause, .. } => {
                cause.raw_os_error().unwrap_or(libc::EIO)
            }
        }
    }

    /// For `map_err`: says what a failed system call was for.
    pub(super) fn cannot<E: Into<io::Error>>(action: &'static str) -> impl Fn(E) -> Self {
        move |cause| Self::System { action, cause: cause.into() }
    }
}

fn remedy(action: &str, cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EMFILE | libc::ETOOMANYREFS) => DESCRIPTORS_HELP,
        Some(libc::EAGAIN) if action.starts_with("start ") => THREADS_HELP,
        Some(libc::EPERM | libc::EACCES) => "a sandbox or a security policy forbids it; allow it there",
        _ => "`veroce doctor` checks this host's set-up",
    }
}
