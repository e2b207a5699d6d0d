//! What the first engine of a device does to the later ones, so that together they behave as one device.
//!
//! It takes their locks one at a time while its own is held, so these changes never interleave.

use std::collections::HashSet;
use std::net::IpAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use veroce_proto::{Datapath, Key, QpAttributes, Settings};
use veroce_wire::cm::{Mad, Message};
use veroce_wire::{Protocol, Qpn};

use super::keys::Entry;
use super::{Clock, DeviceCounters, Engine, random};
use crate::shared::Shared;
use crate::{Error, testing};

/// The reads that empty the sockets of what was there, without being held by a flood.
const MOST_READS: usize = 16;

/// An engine's place among the shards of its device.
#[derive(Default)]
pub(crate) struct Kin {
    pub index: usize,
    /// In the first: all the others.
    pub later: Vec<Arc<Shared>>,
    /// In the others.
    pub first: Weak<Shared>,
    pub first_addresses: Vec<IpAddr>,
    /// The QPs of all of them.
    pub qps: Arc<AtomicUsize>,
    /// The process may be exiting from a signal handler that interrupted the holder of another shard's lock.
    pub is_ending: bool,
}

/// What a device has said on standard error, so that it says each thing once.
#[derive(Clone, Default)]
pub(super) struct Explained(Arc<Mutex<HashSet<String>>>);

impl Explained {
    fn lock(&self) -> MutexGuard<'_, HashSet<String>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn len(&self) -> usize {
        self.lock().len()
    }

    pub fn contains(&self, subject: &str) -> bool {
        self.lock().contains(subject)
    }

    /// Returns whether it is new.
    pub fn insert(&self, subject: String) -> bool {
        self.lock().insert(subject)
    }
}

/// What all the shards of a device have in common from their start.
pub(crate) struct SharedParts(Clock, Explained, Arc<AtomicUsize>);

impl Engine {
    /// Whether QPs with these settings may go to later shards. What observes or limits a device needs one order of events.
    pub(crate) fn may_have_shards(&self, handle: &Settings) -> bool {
        let plain = Settings::default();
        let allows = |it: &Settings| {
            it.datapath == Datapath::Udp
                && it.protocol != Protocol::RoceV1
                && it.pcap.is_none()
                && it.fail.all.is_empty()
                && (it.impair, &it.profile) == (plain.impair, &plain.profile)
        };
        allows(&self.settings) && allows(handle) && !self.resources.is_intercepted && !testing::checks().any()
    }

    pub(crate) fn shared_parts(&self) -> SharedParts {
        SharedParts(self.clock, self.explained.clone(), Arc::clone(&self.kin.qps))
    }

    /// For an engine that has not run yet.
    pub(crate) fn become_shard(&mut self, index: usize, parts: SharedParts, first: Weak<Shared>) {
        let SharedParts(clock, explained, qps) = parts;
        (self.clock, self.explained, self.kin) =
            (clock, explained, Kin { index, first, qps, ..Kin::default() });
    }

    /// Gives a new shard the keys and the settings as they are now, and from now on every change to them.
    pub(crate) fn adopt_shard(&mut self, shard: &Arc<Shared>) -> Result<(), Error> {
        let mut engine = shard.lock()?;
        engine.resources.keys = self.resources.keys.copy_for(engine.kin.index, |key| !self.retired.has(key));
        engine.kin.first_addresses = self.interface.addresses().to_vec();
        let is_rule = |name: &str| Key::named(name).is_ok_and(|key| key.name == "fail");
        let changes: Vec<_> = self.overrides.iter().filter(|(name, _)| !is_rule(name)).cloned().collect();
        engine.configure(None, &changes)?;
        engine.drop_nested();
        self.kin.later.push(Arc::clone(shard));
        Ok(())
    }

    /// Runs `work` on each later shard in turn. So it also waits for whatever copies they have in progress.
    pub(crate) fn in_later_shards(&self, mut work: impl FnMut(&mut Engine)) {
        self.resources.keys.end_access();
        for mut engine in self.kin.later.iter().filter_map(|shard| shard.lock().ok()) {
            work(&mut engine);
            engine.drop_nested();
        }
    }

    pub(crate) fn in_all_shards(&mut self, mut work: impl FnMut(&mut Engine)) {
        work(self);
        self.in_later_shards(work);
    }

    /// Gives an entry a key, by which every shard knows it.
    pub(crate) fn add_key(&mut self, entry: &Entry) -> Result<u32, Error> {
        loop {
            // A retired region stays in the shards whose requests name it.
            let (key, mut is_free) = (random()?, true);
            self.in_all_shards(|engine| is_free &= engine.resources.keys.is_free(key));
            if is_free {
                self.in_all_shards(|engine| engine.resources.keys.insert(key, entry));
                return Ok(key);
            }
        }
    }

    /// Once it returns, no shard touches the memory.
    pub(crate) fn remove_key(&mut self, key: u32) {
        self.in_all_shards(|engine| engine.resources.keys.remove(key));
    }

    /// Changes settings for one QP or for the device. Returns how many QPs took the changes.
    pub(crate) fn configure_device(
        &mut self,
        qpn: Option<Qpn>,
        changes: &[(String, String)],
    ) -> Result<usize, Error> {
        let (mut outcome, mut count) = (None, 0);
        if qpn.is_none_or(|qpn| self.numbers.find(qpn).is_none()) {
            if qpn.is_none() {
                self.configure(None, changes)?;
                (outcome, count) = (Some(Ok(())), self.endpoint.qps().len());
            }
            self.in_later_shards(|engine| {
                if qpn.is_none_or(|qpn| engine.numbers.find(qpn).is_some()) {
                    outcome = Some(engine.configure(qpn, changes));
                    count += engine.endpoint.qps().len();
                }
            });
        }
        outcome.unwrap_or_else(|| self.configure(qpn, changes))?;
        if !self.kin.later.is_empty() {
            self.follow_rules(self.clock.now());
        }
        Ok(if qpn.is_some() { 1 } else { count })
    }

    pub(crate) fn device_counters(&mut self) -> DeviceCounters {
        let mut total = DeviceCounters::default();
        self.in_all_shards(|engine| {
            let DeviceCounters { dropped_icrc, dropped_malformed, dropped_no_qp } = engine.counters;
            total.dropped_icrc += dropped_icrc;
            total.dropped_malformed += dropped_malformed;
            total.dropped_no_qp += dropped_no_qp;
        });
        total
    }

    /// A program may connect through the CM and yet move its QP itself, in attributes that name no protocol.
    pub(crate) fn add_agreed_protocol(&self, changes: &mut QpAttributes) {
        if let (None, Some(route), Some(peer)) = (changes.protocol, changes.route, changes.peer) {
            changes.protocol = self.agent.cm.agreed_protocol(route.destination, peer);
        }
    }

    /// Whether it may send from an address. A later shard hears of a new one by itself, perhaps after the program has.
    pub(super) fn has_address(&self, address: IpAddr) -> bool {
        self.interface.addresses().contains(&address) || self.kin.first_addresses.contains(&address)
    }

    /// What a peer sent before it disconnected must arrive before that does, on every shard.
    pub(super) fn before_management(&mut self, mad: &[u8]) {
        let ends =
            || Mad::parse(mad).is_ok_and(|it| matches!(it.message, Message::Dreq(_) | Message::Drep(_)));
        if !self.kin.later.is_empty() && !self.kin.is_ending && ends() {
            self.in_later_shards(Engine::receive_all);
        }
    }

    /// Reads what is waiting in the rings and the sockets.
    pub(super) fn receive_all(&mut self) {
        let now = self.clock.now();
        self.empty_rings();
        _ = (0..MOST_READS).any(|_| self.receive(now, true).packets == 0);
    }
}
