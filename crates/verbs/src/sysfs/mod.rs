//! The files that the kernel would show for our devices, under /sys/class/infiniband and /dev/infiniband.
//!
//! UCX and others look there beside calling verbs. Nothing is on disk: `interpose` answers libc's calls.

// A test binary must keep libc's own functions.
#![cfg_attr(test, allow(dead_code))]

#[cfg(not(test))]
mod interpose;
#[cfg(not(test))]
mod listing;

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};

use crate::ibverbs::{Listed, list_devices};

pub const CLASS: &str = "/sys/class/infiniband";
const DEVICES: &str = "/dev/infiniband";

#[derive(Clone)]
pub enum Node {
    Directory(BTreeSet<String>),
    File(String),
    CharacterDevice,
}

/// What we have at `path`. Every `open` of the program comes through here, so other paths leave at once.
///
/// # Safety
/// `path` is null or a C string.
#[inline]
pub unsafe fn lookup(path: *const c_char) -> Option<Node> {
    // SAFETY: the caller's promise.
    let path = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) })?.to_bytes();
    let ours = path.starts_with(CLASS.as_bytes()) || path.starts_with(DEVICES.as_bytes());
    if ours { crate::cancellation::deferred(|| find(str::from_utf8(path).ok()?)) } else { None }
}

#[cold]
pub fn find(path: &str) -> Option<Node> {
    let wanted: String =
        path.split('/').filter(|part| !part.is_empty()).flat_map(|part| ["/", part]).collect();
    let mut children = BTreeSet::new();
    for (path, node) in list_devices().ok()?.iter().flat_map(files) {
        match path.strip_prefix(&wanted) {
            Some("") => return Some(node),
            Some(below) if below.starts_with('/') => {
                children.extend(below.split('/').nth(1).map(str::to_owned))
            }
            _ => {}
        }
    }
    (!children.is_empty()).then_some(Node::Directory(children))
}

fn files(device: &Listed) -> Vec<(String, Node)> {
    let interface = &device.interface;
    let groups = |bytes: &[u8]| {
        bytes.chunks(2).map(|pair| format!("{:02x}{:02x}", pair[0], pair[1])).collect::<Vec<_>>().join(":")
    };
    let (state, physical) =
        if interface.is_up() { ("4: ACTIVE", "5: LinkUp") } else { ("1: DOWN", "3: Disabled") };
    let mut lines: Vec<(String, String)> = [
        ("node_type", "1: CA"),
        ("node_guid", &groups(&device.guid())),
        ("sys_image_guid", &groups(&device.guid())),
        ("fw_ver", env!("CARGO_PKG_VERSION")),
        ("ports/1/link_layer", "Ethernet"),
        ("ports/1/state", state),
        ("ports/1/phys_state", physical),
        ("ports/1/pkeys/0", "0xffff"),
        (&format!("device/net/{}/ifindex", interface.netdev()), &interface.index().to_string()),
    ]
    .map(|(path, line)| (path.to_owned(), line.to_owned()))
    .into();
    for (index, &address) in interface.addresses().iter().enumerate() {
        let kind = if device.is_roce_v1() { "IB/RoCE v1" } else { "RoCE v2" };
        lines.extend([
            (format!("ports/1/gids/{index}"), groups(&crate::abi::ibv_gid::from(address).0)),
            (format!("ports/1/gid_attrs/types/{index}"), kind.to_owned()),
            (format!("ports/1/gid_attrs/ndevs/{index}"), interface.netdev().to_owned()),
        ]);
    }
    (lines.into_iter())
        .map(|(path, line)| (format!("{CLASS}/{}/{path}", interface.name()), Node::File(line + "\n")))
        .chain([(format!("{DEVICES}/{}", device.node_name()), Node::CharacterDevice)])
        .collect()
}
