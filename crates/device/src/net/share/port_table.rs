//! Who has which of the CM's ports on which address, by the rules of Linux's `cma_check_port`.
//!
//! A claim is a lock in the group's file, and in that of each other user whose address we share. Its offset is
//! made of the service, the family and the address, and a wildcard covers its whole family. The low byte of its
//! length is its holder's slot.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use veroce_wire::cm::ServiceId;

use super::lock_file::{LockFile, Sharing};
use crate::net::NetError;

const SLOT_BITS: u32 = 8;
/// An address is folded into these. Two of one interface that fold alike would share their ports.
const ADDRESS_BITS: u32 = 29;
const FAMILY_SPAN: i64 = 1 << (ADDRESS_BITS + SLOT_BITS);
/// A port and its space.
const SERVICE_MASK: u64 = (1 << 24) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortHolder {
    pub slot: u8,
    pub is_wildcard: bool,
    pub sharing: Sharing,
}

pub(super) struct PortTable {
    slot: u8,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// With the user whose group it is. Our own group's is first, and so is believed before another user's.
    files: Vec<(u32, LockFile)>,
    /// Ours, by offset and serial number, since an opening's own locks never conflict.
    claims: BTreeMap<(i64, u64), (Range<i64>, Sharing)>,
    serial: u64,
}

/// The right to a port on an address, until it is dropped or the process ends.
pub(crate) struct PortClaim {
    table: Arc<PortTable>,
    key: (i64, u64),
}

impl PortTable {
    pub fn new(slot: u8) -> Self {
        Self { slot, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts to use a group's file, and takes there what we already have, as far as that is free.
    pub fn add_file(&self, uid: u32, file: LockFile) {
        let mut state = self.state();
        // The file outlasts a stand-in, and our ports must not be free even for a moment.
        if state.files().any(|known| super::unix::are_same(&known.0, &file.0)) {
            return;
        }
        state.claims.values().for_each(|(bytes, sharing)| _ = file.try_lock(bytes, *sharing));
        state.files.retain(|(other, _)| *other != uid);
        state.files.push((uid, file));
    }

    /// Gives up everything, for a process that leaves. A claim may outlive it.
    pub fn close(&self) {
        self.state().files.clear();
    }

    pub fn claim(
        self: &Arc<Self>,
        service: ServiceId,
        address: IpAddr,
        sharing: Sharing,
    ) -> Result<PortClaim, NetError> {
        let (mut state, bytes) = (self.state(), bytes_of(service, address, self.slot));
        let in_use = NetError::ServiceInUse { service_id: service.0 };
        if state.overlapping(&bytes).any(|(_, theirs)| [*theirs, sharing].contains(&Sharing::Exclusive)) {
            return Err(in_use);
        }
        let lock = |file: &LockFile| file.try_lock(&bytes, sharing);
        let outcome: io::Result<bool> = state.files().try_fold(true, |all, file| Ok(all && lock(file)?));
        if !outcome.as_ref().is_ok_and(|all| *all) {
            state.unlock(&bytes);
            return Err(outcome.map_or_else(NetError::cannot("claim a port"), |_| in_use));
        }
        Ok(self.record(&mut state, bytes, sharing))
    }

    /// Claims a port that will never listen. The kernel walks a file's locks for each new one, so a process that
    /// has many keeps further ones only from itself.
    pub fn claim_source(self: &Arc<Self>, service: ServiceId, address: IpAddr) -> Option<PortClaim> {
        const MOST_LOCKS: usize = 256;
        if self.state().claims.len() < MOST_LOCKS {
            return self.claim(service, address, Sharing::Exclusive).ok();
        }
        let (mut state, bytes) = (self.state(), bytes_of(service, address, self.slot));
        let is_free = state.overlapping(&bytes).next().is_none()
            && state.files().all(|file| file.holder(&bytes).is_none());
        is_free.then(|| self.record(&mut state, bytes, Sharing::Exclusive))
    }

    fn record(self: &Arc<Self>, state: &mut State, bytes: Range<i64>, sharing: Sharing) -> PortClaim {
        state.serial += 1;
        let key = (bytes.start, state.serial);
        state.claims.insert(key, (bytes, sharing));
        PortClaim { table: Arc::clone(self), key }
    }

    /// Who has the port on this address, or on any of a wildcard's family.
    pub fn holder(&self, service: ServiceId, address: IpAddr) -> Option<PortHolder> {
        service.port_space()?;
        let (state, bytes) = (self.state(), bytes_of(service, address, 1));
        let ours = state.overlapping(&bytes).next().cloned();
        let (held, sharing) = ours.or_else(|| state.files().find_map(|file| file.holder(&bytes)))?;
        let len = held.end - held.start;
        Some(PortHolder { slot: len as u8, is_wildcard: len >> SLOT_BITS != 0, sharing })
    }

    /// The slot that a request for this service at this address is for.
    pub fn listener(&self, service: ServiceId, address: IpAddr) -> Option<u8> {
        self.holder(service, address).filter(|it| it.sharing == Sharing::Exclusive).map(|it| it.slot)
    }
}

impl State {
    fn files(&self) -> impl Iterator<Item = &LockFile> {
        self.files.iter().map(|(_, file)| file)
    }

    fn overlapping(&self, bytes: &Range<i64>) -> impl Iterator<Item = &(Range<i64>, Sharing)> {
        let family = bytes.start - bytes.start % FAMILY_SPAN;
        let earlier = self.claims.range((family, 0)..(bytes.end, 0)).map(|(_, claim)| claim);
        earlier.filter(|(theirs, _)| theirs.end > bytes.start)
    }

    /// Frees these bytes, but for what our other claims cover.
    fn unlock(&self, bytes: &Range<i64>) {
        for file in self.files() {
            file.unlock(bytes);
            self.overlapping(bytes).for_each(|(kept, sharing)| _ = file.try_lock(kept, *sharing));
        }
    }
}

impl Drop for PortClaim {
    fn drop(&mut self) {
        let mut state = self.table.state();
        if let Some((bytes, _)) = state.claims.remove(&self.key) {
            state.unlock(&bytes);
        }
    }
}

fn bytes_of(service: ServiceId, address: IpAddr, slot: u8) -> Range<i64> {
    // The last place of a family is no address's, so that a wildcard can end within it.
    const PLACES: u128 = (1 << ADDRESS_BITS) - 1;
    let family = (2 * (service.0 & SERVICE_MASK) as i64 + i64::from(address.is_ipv6())) * FAMILY_SPAN;
    let at = |place: u128| family + ((place as i64) << SLOT_BITS);
    let place = u128::from_be_bytes(crate::net::gid(address)) % PLACES;
    if address.is_unspecified() {
        family..at(PLACES) + i64::from(slot)
    } else {
        at(place)..at(place) + i64::from(slot)
    }
}
