//! Puts together Sends and Writes whose packets come in order, as in RoCEv1, RoCEv2 and UC.

use veroce_wire::{Header, Kind, Reth};

use super::access::{self, Places, Refusal};
use super::receive_queue::ReceiveQueue;
use super::{Cx, paging};
use crate::{Access, Failure, Host};

/// The message that has begun and not ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Assembler {
    #[default]
    Idle,
    Send {
        placed: u32,
    },
    Write {
        whole: Reth,
        placed: u32,
    },
}

pub(super) const OUT_OF_ORDER: Failure =
    Failure::InvalidRequest("its opcode cannot follow the one before it");

impl Assembler {
    /// Places the next packet. A refusal leaves everything as it was.
    #[inline]
    pub fn accept(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        receives: &mut ReceiveQueue,
        header: &Header,
        payload: &[u8],
    ) -> Result<(), Refusal> {
        let opcode = header.bth.opcode;
        let (position, len) = (opcode.position(), payload.len() as u32);
        access::check_payload_len(cx, header, payload.len())?;
        let message = match (*self, opcode.kind(), position.starts()) {
            (Self::Idle, Kind::Send, true) => Self::Send { placed: 0 },
            (Self::Idle, Kind::Write, true) => Self::Write { whole: header.reth, placed: 0 },
            (Self::Send { .. }, Kind::Send, false) | (Self::Write { .. }, Kind::Write, false) => *self,
            _ => return Err(OUT_OF_ORDER.into()),
        };
        let next = match message {
            Self::Idle => Self::Idle,
            Self::Send { placed } => {
                let mut places = Places::new();
                receives.locate(cx.host, 0, (placed.into(), payload.len()), &mut places)?;
                access::pieces(&places, payload).for_each(|(place, bytes)| cx.host.store(place, bytes));
                cx.host.check_copied().map_err(Failure::ReceiveMemory)?;
                if position.ends() {
                    receives.complete(cx, header, placed + len, None)?;
                }
                Self::Send { placed: placed + len }
            }
            Self::Write { whole, placed } => {
                let left = whole.len - placed;
                if if position.ends() { len != left } else { len >= left } {
                    return Err(Failure::InvalidRequest(
                        "its packets do not add up to the length in its RETH",
                    )
                    .into());
                }
                if position.starts() && !position.ends() {
                    access::write(cx, header, whole)?;
                }
                let part = Reth { address: whole.address.wrapping_add(placed.into()), rkey: whole.rkey, len };
                if paging::remote_awaits(cx, part, Access::REMOTE_WRITE) {
                    let ahead = Reth { len: left.min(paging::READ_AHEAD), ..part };
                    paging::remote_awaits(cx, ahead, Access::REMOTE_WRITE);
                    return Err(Refusal::Paging);
                }
                let place = access::write(cx, header, part)?;
                if opcode.has_immediate() {
                    receives.claim(cx.host, 0)?;
                }
                match len {
                    0 => {}
                    _ if position.ends() => cx.host.store_last(place, payload),
                    _ => cx.host.store(place, payload),
                }
                cx.host.check_copied().map_err(Failure::RemoteAccess)?;
                if opcode.has_immediate() {
                    receives.complete(cx, header, whole.len, None)?;
                }
                Self::Write { whole, placed: placed + len }
            }
        };
        *self = if position.ends() { Self::Idle } else { next };
        Ok(())
    }
}
