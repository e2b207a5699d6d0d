//! Asks the host for the pages that an access needs, before it is made. Memory that fails its checks needs none: the
//! access itself reports that.

use veroce_wire::{Kind, Protocol, Reth};

use super::Cx;
use super::access::{self, Places};
use crate::{Access, Fault, Host, Incoming, Place, Sge};

/// The bytes of a message that are asked for when one of its packets finds a page absent.
pub(super) const READ_AHEAD: u32 = 1 << 20;

/// Whether a request must wait for the memory that its own headers name.
#[inline]
pub(super) fn request_awaits(cx: &mut Cx<'_, impl Host>, packet: &Incoming<'_>) -> bool {
    cx.host.pages_on_demand() && named_memory_awaits(cx, packet)
}

#[inline(never)]
fn named_memory_awaits(cx: &mut Cx<'_, impl Host>, packet: &Incoming<'_>) -> bool {
    let (header, opcode) = (packet.header, packet.header.bth.opcode);
    let (reth, access) = match opcode.kind() {
        _ if packet.trimmed => return false,
        Kind::Write if !opcode.position().starts() && packet.envelope.protocol != Protocol::Veroce => {
            return false;
        }
        Kind::Write | Kind::AtomicWrite => {
            (Reth { len: packet.payload.len() as u32, ..header.reth }, Access::REMOTE_WRITE)
        }
        Kind::ReadRequest => (header.reth, Access::REMOTE_READ),
        Kind::CompareSwap | Kind::FetchAdd => {
            (Reth { address: header.atomic.address, rkey: header.atomic.rkey, len: 8 }, Access::REMOTE_ATOMIC)
        }
        _ => return false,
    };
    access::select_xrc_srq(cx, header.xrc_srq).is_ok() && remote_awaits(cx, reth, access)
}

/// Whether this access of the peer's must wait.
#[inline]
pub(super) fn remote_awaits(cx: &mut Cx<'_, impl Host>, reth: Reth, access: Access) -> bool {
    cx.host.pages_on_demand()
        && access::remote(cx, reth, access)
            .is_ok_and(|place| cx.host.awaits_pages(reth.rkey, place, access != Access::REMOTE_READ))
}

/// Whether an access to this offset and length of a scatter-gather list must wait. `locate` checks each piece.
#[inline(never)]
pub(super) fn local_awaits<H: Host>(
    host: &mut H,
    locate: impl Fn(&mut H, u32, u64, u32) -> Result<Place, Fault>,
    (sges, range): (&[Sge], (u32, u32)),
    writes: bool,
) -> bool {
    let mut awaits = false;
    let find = |key, address, len| {
        locate(host, key, address, len).inspect(|place| awaits |= host.awaits_pages(key, *place, writes))
    };
    _ = access::locate_by(find, sges, range, &mut Places::new());
    awaits
}
