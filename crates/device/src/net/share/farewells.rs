//! The CM messages that end a process's connections, kept where the stand-in can read them once it has died.
//!
//! The file has a record for each open connection, and with keys one for each key: a state, the two addresses and the
//! message. Writing one wakes nobody.

#![allow(unsafe_code)]

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, Ipv6Addr};

use memmap2::Mmap;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::uio::pwrite;
use slab::Slab;
use veroce_wire::cm::{CommId, MAD_LEN};
use veroce_wire::{Bth, icrc, sealed};

use crate::net::{Descriptor, gid};

const HEAD_LEN: usize = 1 + 16 + 16;
/// A MAD behind a BTH and a DETH.
const SEALED_LEN: usize = Bth::LEN + 8 + MAD_LEN + icrc::LEN + sealed::OVERHEAD;
const RECORD_LEN: usize = HEAD_LEN + SEALED_LEN;
/// Twice the most QPs. The file takes memory only where it is written.
const MAX_RECORDS: usize = 1 << 16;
/// A record's first byte. Records are used from the front, so none follows one that has never been used.
const NEVER_USED: u8 = 0;
const VACANT: u8 = 1;
const CLEAR: u8 = 2;
const SEALED: u8 = 3;

/// It goes by UDP even for a connection in RoCEv1, since the stand-in has no privilege.
pub(in crate::net) struct Farewell {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub is_sealed: bool,
    /// A MAD, or if sealed a whole packet.
    pub bytes: Vec<u8>,
}

/// The process's end.
pub(super) struct Farewells {
    pub file: Descriptor,
    records: Slab<()>,
    by_id: HashMap<CommId, Vec<usize>>,
    room: usize,
    has_overflowed: bool,
}

impl Farewells {
    pub fn new() -> io::Result<Self> {
        let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
        let file = Descriptor::new(memfd_create(c"veroce-farewells", flags)?);
        // To pass `ulimit -f` would raise SIGXFSZ.
        let room = MAX_RECORDS.min(getrlimit(Resource::RLIMIT_FSIZE)?.0 as usize / RECORD_LEN);
        nix::unistd::ftruncate(&file, (room * RECORD_LEN) as i64)?;
        fcntl(&file, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
        Ok(Self { file, records: Slab::new(), by_id: HashMap::new(), room, has_overflowed: false })
    }

    /// How many there is room for, if one has found none since this was last asked.
    pub fn take_overflow(&mut self) -> Option<usize> {
        std::mem::take(&mut self.has_overflowed).then_some(self.room)
    }

    /// Replaces a connection's farewells.
    pub fn set(&mut self, id: CommId, farewells: &[Farewell]) {
        let write = |index: usize, record: &[u8]| _ = pwrite(&self.file, record, (index * RECORD_LEN) as i64);
        let mut places = self.by_id.remove(&id).unwrap_or_default();
        for index in places.drain(farewells.len().min(places.len())..) {
            self.records.remove(index);
            write(index, &[VACANT]);
        }
        while places.len() < farewells.len() && self.records.len() < self.room {
            places.push(self.records.insert(()));
        }
        self.has_overflowed |= places.len() < farewells.len();
        for (&index, Farewell { source, destination, is_sealed, bytes }) in places.iter().zip(farewells) {
            let state = if *is_sealed { SEALED } else { CLEAR };
            write(index, &[&[state][..], &gid(*source), &gid(*destination), bytes].concat());
        }
        if !places.is_empty() {
            self.by_id.insert(id, places);
        }
    }
}

/// The stand-in's end, which takes no descriptor.
pub(super) struct FarewellReader(Mmap);

impl FarewellReader {
    pub fn new(file: &Descriptor) -> io::Result<Self> {
        // SAFETY: the file cannot shrink, and is read only after its writer has gone.
        unsafe { Mmap::map(file) }.map(Self)
    }

    pub fn read(self) -> Vec<Farewell> {
        let records = self.0.as_chunks::<RECORD_LEN>().0.iter().take_while(|record| record[0] != NEVER_USED);
        let parse = |record: &[u8; RECORD_LEN]| {
            let address = |at: usize| Some(Ipv6Addr::from(*record[at..].first_chunk::<16>()?).to_canonical());
            let (is_sealed, len) =
                (record[0] == SEALED, if record[0] == SEALED { SEALED_LEN } else { MAD_LEN });
            let bytes = record[HEAD_LEN..][..len].to_vec();
            Some(Farewell { source: address(1)?, destination: address(17)?, is_sealed, bytes })
        };
        records.filter(|record| record[0] != VACANT).filter_map(parse).collect()
    }
}
