//! Taking a slot. A device's later shards take slots too, and never at a process's cost: for each that they hold,
//! processes may go one slot further.

use std::io;
use std::ops::RangeInclusive;

use super::unix::{self, Names};
use super::{MAX_PROCESSES, guest_ports};
use crate::net::Descriptor;

/// The slots that later shards may have. Where these are all taken, processes already outnumber most hosts' cores.
const SHARD_SLOTS: RangeInclusive<u8> = 1..=32;
/// The last that a group has sockets for.
pub(super) const LAST_SLOT: u8 = MAX_PROCESSES + *SHARD_SLOTS.end();

/// Who asks for a slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tenant {
    /// A process, for its first shard.
    Process,
    Shard,
    /// A later user's process, for a slot that has ports of its own.
    Guest,
}

impl Tenant {
    /// How many of its kind there can be.
    pub(super) fn limit(self) -> u8 {
        match self {
            Self::Process => MAX_PROCESSES,
            Self::Shard => SHARD_SLOTS.len() as u8,
            Self::Guest => guest_ports::SLOTS.len() as u8,
        }
    }
}

/// The names that hold a slot.
pub(super) struct Tenancy {
    _slot: Descriptor,
    _shard_mark: Option<Descriptor>,
}

/// The lowest slot that is free to this tenant. Each slot's sockets are made along with those of all lower ones.
pub(super) fn take(
    names: Names,
    tenant: Tenant,
    is_barred: impl Fn(u8) -> bool,
) -> io::Result<Option<(u8, Tenancy)>> {
    let take_one = |slot| {
        let Some(_slot) = unix::listen_at(&names.slot(slot)?)?.filter(|_| !is_barred(slot)) else {
            return Ok(None);
        };
        let mark =
            (tenant == Tenant::Shard).then(|| unix::listen_at(&names.shard_mark(slot)?)).transpose()?;
        // An unmarked shard would count as a process.
        let is_marked = mark.as_ref().is_none_or(Option::is_some);
        Ok(is_marked.then(|| (slot, Tenancy { _slot, _shard_mark: mark.flatten() })))
    };
    let first_of =
        |mut slots: RangeInclusive<u8>| slots.find_map(|slot| take_one(slot).transpose()).transpose();
    match tenant {
        Tenant::Shard => return first_of(SHARD_SLOTS),
        Tenant::Guest => return first_of(guest_ports::SLOTS),
        Tenant::Process => {}
    }
    if let found @ (Ok(Some(_)) | Err(_)) = first_of(1..=MAX_PROCESSES) {
        return found;
    }
    // Nobody accepts on a mark, so in time its queue is full.
    let is_shards = |slot: &u8| {
        let connection = names.shard_mark(*slot).and_then(|name| unix::connect_to(&name));
        connection.err().is_none_or(|error| error.kind() == io::ErrorKind::WouldBlock)
    };
    first_of(MAX_PROCESSES + 1..=MAX_PROCESSES + SHARD_SLOTS.filter(is_shards).count() as u8)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shards_cost_no_process_its_slot_and_let_no_more_in() {
        // The names of an interface that does not exist.
        let names = Names { link: u32::MAX - std::process::id() };
        let all = |tenant| std::iter::from_fn(move || take(names, tenant, |_| false).unwrap());
        let mut processes: Vec<_> = all(Tenant::Process).take(3).collect();
        let shards: Vec<_> = all(Tenant::Shard).collect();
        processes.extend(all(Tenant::Process));
        assert_eq!((processes.len(), shards.len()), (usize::from(MAX_PROCESSES), SHARD_SLOTS.len() - 3));
        assert!(processes.iter().all(|(slot, _)| !guest_ports::SLOTS.contains(slot)));
    }
}
