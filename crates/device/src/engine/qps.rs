//! What the device keeps with each QP, and the table that finds a QP by its number.

use std::sync::Arc;

use slab::Slab;
use veroce_proto::{QpId, Settings};
use veroce_wire::Qpn;

use super::host::Attachments;
use super::ipv4_id::IdTrust;
use super::posting::Posting;
use super::queues::Reporter;
use super::random;
use crate::{Error, EventKind};

#[derive(Debug)]
pub(crate) struct QpEntry {
    pub attached: Attachments,
    /// Its creator's.
    pub reporter: Reporter,
    pub has_creator: bool,
    /// Those of the other handles on an XRC target.
    pub openers: Slab<Reporter>,
    pub ids: IdTrust,
    /// The packets in a row that failed their ICRC.
    pub icrc_failures: u32,
    /// Why it entered the error state, with the remedy.
    pub failure: Option<String>,
    /// Its route leads from loopback to another host.
    pub is_unroutable: bool,
    pub posting: Posting,
    /// The slot of the process whose ring may reach it.
    pub peer_slot: Option<u8>,
    /// While it has a ring, and so runs by adapted settings: those that it was given.
    pub wire_settings: Option<Arc<Settings>>,
}

impl QpEntry {
    pub fn new(attached: Attachments, reporter: Reporter) -> Self {
        Self {
            attached,
            reporter,
            has_creator: true,
            openers: Slab::new(),
            ids: IdTrust::default(),
            icrc_failures: 0,
            failure: None,
            is_unroutable: false,
            posting: Posting::default(),
            peer_slot: None,
            wire_settings: None,
        }
    }

    /// Tells every handle on the QP.
    pub fn report(&self, kind: EventKind) {
        let openers = self.openers.iter().map(|(_, reporter)| reporter);
        openers.chain(self.has_creator.then_some(&self.reporter)).for_each(|reporter| reporter.report(kind));
    }
}

/// A QP number is the process's slot, then 16 random bits.
#[derive(Debug)]
pub(crate) struct QpNumbers {
    slot: u8,
    /// By those bits: the index of the QP that has them, plus one. Pages that no number falls in cost nothing.
    indices: Vec<u16>,
}

impl QpNumbers {
    pub fn new(slot: u8) -> Self {
        Self { slot, indices: vec![0; 1 << u16::BITS] }
    }

    pub fn unused(&self) -> Result<Qpn, Error> {
        loop {
            let low = random()? as u16;
            // All ones is the multicast QP.
            if self.indices[usize::from(low)] == 0 && low != u16::MAX {
                return Ok(Qpn::new(u32::from(self.slot) << u16::BITS | u32::from(low)));
            }
        }
    }

    pub fn set(&mut self, qpn: Qpn, id: Option<QpId>) {
        self.indices[usize::from(qpn.get() as u16)] = id.map_or(0, |id| id.index() as u16 + 1);
    }

    #[inline]
    pub fn find(&self, qpn: Qpn) -> Option<QpId> {
        let index = self.indices[usize::from(qpn.get() as u16)].checked_sub(1)?;
        (qpn.slot() == self.slot).then(|| QpId::from_index(index.into()))
    }
}
