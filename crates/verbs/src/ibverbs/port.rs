//! The one port of a device: its state, its GIDs and its partition.

use std::ffi::c_int;
use std::mem::{MaybeUninit, offset_of};

use veroce_device::{Interface, testing};
use veroce_proto::Mtu;

use super::{Context, GidTable};
use crate::abi::*;
use crate::calls::enter;
use crate::errno::{Errno, Result, or_errno, or_minus_one};
use crate::export::export;

export!("IBVERBS_1.1": ibv_query_port, ibv_query_gid, ibv_query_pkey);
export!("IBVERBS_1.5": ibv_get_pkey_index);
export!("IBVERBS_1.11": _ibv_query_gid_ex, _ibv_query_gid_table);
export!("IBVERBS_1.16": ibv_query_port_speed);
export!(private: ibv_query_gid_type);

pub const PORT: u8 = 1;
const DEFAULT_PKEY: u16 = 0xffff;
const PHYSICAL_DISABLED: u8 = 3;
const PHYSICAL_LINK_UP: u8 = 5;

fn check(port: impl Into<u32>) -> Result<()> {
    if port.into() == u32::from(PORT) { Ok(()) } else { Err(Errno::INVALID) }
}

pub fn is_active(interface: &Interface) -> bool {
    interface.is_up() && !testing::is_port_down(interface.index())
}

impl Context {
    /// Refuses a query of a device that `--fail` has killed.
    pub fn require_life(&self) -> Result<()> {
        if testing::is_dead(self.device.interface().index()) { Err(Errno(libc::EIO)) } else { Ok(()) }
    }

    /// The GIDs that are in use, and the table's length.
    fn gids(&self) -> (Vec<ibv_gid_entry>, usize) {
        let interface = self.device.interface();
        let table = GidTable::new(&interface, self.device.settings());
        let used = table.entries.iter().zip(0..).filter_map(|(&gid, index)| gid.zip(Some(index)));
        let entries = used.map(|(gid, gid_index)| ibv_gid_entry {
            gid: gid.shown.into(),
            gid_index,
            port_num: PORT.into(),
            gid_type: if gid.is_v1 { IBV_GID_TYPE_ROCE_V1 } else { IBV_GID_TYPE_ROCE_V2 },
            ndev_ifindex: interface.index(),
        });
        (entries.collect(), table.len)
    }

    /// `None` for an entry that is not in use.
    fn gid(&self, port: u32, index: u32) -> Result<Option<ibv_gid_entry>> {
        check(port)?;
        let (entries, len) = self.gids();
        let entry = entries.into_iter().find(|entry| entry.gid_index == index);
        if (index as usize) < len { Ok(entry) } else { Err(Errno::INVALID) }
    }
}

pub unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
    size: usize,
) -> c_int {
    or_errno(|| {
        enter("ibv_query_port")?;
        check(port)?;
        // SAFETY: the verbs contract.
        let context = unsafe { Context::of(context) };
        context.require_life()?;
        let device = &context.device;
        let (is_active, rate) = (is_active(&device.interface()), device.settings().profile.rate);
        let attributes = ibv_port_attr {
            state: if is_active { IBV_PORT_ACTIVE } else { IBV_PORT_DOWN },
            phys_state: if is_active { PHYSICAL_LINK_UP } else { PHYSICAL_DISABLED },
            max_mtu: Mtu::MAX.code().into(),
            active_mtu: device.active_mtu().code().into(),
            gid_tbl_len: context.gids().1 as u32,
            port_cap_flags: IBV_PORT_CM_SUP | IBV_PORT_IP_BASED_GIDS,
            max_msg_sz: device.limits().message,
            pkey_tbl_len: 1,
            max_vl_num: 1,
            active_width: rate.width,
            active_speed: rate.speed,
            link_layer: IBV_LINK_LAYER_ETHERNET,
            flags: IBV_QPF_GRH_REQUIRED,
            ..Default::default()
        };
        // SAFETY: the program's structure has `size` bytes.
        unsafe { write_sized(&attributes, offset_of!(ibv_port_attr, port_cap_flags2) + 2, out, size) };
        Ok(())
    })
}

/// For programs built when the structure ended after `flags`.
pub unsafe extern "C" fn ibv_query_port(
    context: *mut ibv_context,
    port: u8,
    out: *mut ibv_port_attr,
) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { query_port(context, port, out, offset_of!(ibv_port_attr, port_cap_flags2)) }
}

/// In units of 100 Mbit/s.
unsafe extern "C" fn ibv_query_port_speed(
    context: *mut ibv_context,
    port: u32,
    speed: &mut MaybeUninit<u64>,
) -> c_int {
    or_errno(|| {
        check(port)?;
        // SAFETY: the verbs contract.
        speed.write(u64::from(unsafe { Context::of(context) }.device.settings().profile.rate.mbps) / 100);
        Ok(())
    })
}

unsafe extern "C" fn ibv_query_gid(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut ibv_gid,
) -> c_int {
    or_minus_one(|| {
        enter("ibv_query_gid")?;
        // SAFETY: the verbs contract. Programs keep GIDs in packed structures.
        unsafe { out.write_unaligned(Context::of(context).gid(port.into(), index)?.unwrap_or_default().gid) };
        Ok(())
    })
}

/// Gives 1 for RoCEv2, and 0 otherwise.
unsafe extern "C" fn ibv_query_gid_type(
    context: *mut ibv_context,
    port: u8,
    index: u32,
    out: *mut u32,
) -> c_int {
    or_minus_one(|| {
        // SAFETY: the verbs contract.
        unsafe {
            let entry = Context::of(context).gid(port.into(), index)?.unwrap_or_default();
            out.write((entry.gid_type == IBV_GID_TYPE_ROCE_V2).into());
        }
        Ok(())
    })
}

unsafe extern "C" fn _ibv_query_gid_ex(
    context: *mut ibv_context,
    port: u32,
    index: u32,
    out: *mut ibv_gid_entry,
    flags: u32,
    size: usize,
) -> c_int {
    or_errno(|| {
        enter("ibv_query_gid_ex")?;
        if flags != 0 {
            return Err(Errno::INVALID);
        }
        // SAFETY: the verbs contract.
        unsafe {
            let entry = Context::of(context).gid(port, index)?.ok_or(Errno(libc::ENODATA))?;
            write_sized(&entry, size_of_val(&entry), out, size);
        }
        Ok(())
    })
}

/// Gives the number of entries, or an error number negated.
unsafe extern "C" fn _ibv_query_gid_table(
    context: *mut ibv_context,
    out: *mut ibv_gid_entry,
    room: usize,
    flags: u32,
    size: usize,
) -> isize {
    // SAFETY: the verbs contract.
    let (entries, _) = unsafe { Context::of(context) }.gids();
    if flags != 0 || room == 0 || entries.len() > room {
        return -(Errno::INVALID.set() as isize);
    }
    for (index, entry) in entries.iter().enumerate() {
        // SAFETY: `out` has `room` entries of `size` bytes.
        unsafe { write_sized(entry, size_of_val(entry), out.byte_add(index * size), size) };
    }
    entries.len() as isize
}

unsafe extern "C" fn ibv_query_pkey(_: *mut ibv_context, port: u8, index: c_int, out: *mut u16) -> c_int {
    or_minus_one(|| {
        // rdma-core reads it from a file in sysfs.
        if (port, index) != (PORT, 0) {
            return Err(Errno(libc::ENOENT));
        }
        // SAFETY: the verbs contract.
        unsafe { out.write(DEFAULT_PKEY.to_be()) };
        Ok(())
    })
}

extern "C" fn ibv_get_pkey_index(_: *mut ibv_context, port: u8, pkey: u16) -> c_int {
    or_minus_one(|| {
        if (port, u16::from_be(pkey)) == (PORT, DEFAULT_PKEY) { Ok(()) } else { Err(Errno(libc::ENOENT)) }
    })
}
