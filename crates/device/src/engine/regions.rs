//! Regions that the program has dropped. Each is closed to peers at once, and freed when no request names it.
//!
//! Counting the requests that name each key would slow every post. So one search of all requests serves all the
//! regions that wait, and searches are spaced to take a small share of the time, however many requests there are.

use rustc_hash::FxHashSet;
use veroce_proto::{Instant, Sge};

use super::Engine;

/// The time from one search to the next, in multiples of what the first took.
const SEARCH_SPACING: u32 = 16;

#[derive(Debug, Default)]
pub(super) struct Retired {
    keys: FxHashSet<u32>,
    /// The earliest time for the next search, and whether anything has happened that calls for one.
    next_search: Instant,
    is_wanted: bool,
}

impl Retired {
    pub fn has(&self, key: u32) -> bool {
        self.keys.contains(&key)
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.is_wanted.then_some(self.next_search)
    }
}

impl Engine {
    pub(crate) fn retire_region(&mut self, lkey: u32) {
        self.resources.keys.revoke(lkey);
        self.retired.keys.insert(lkey);
        self.reap_regions();
    }

    /// Whether a request names a region that has been retired, and which other shards may have let go of.
    #[inline]
    pub(crate) fn names_retired(&self, sges: &[Sge]) -> bool {
        !self.retired.keys.is_empty() && sges.iter().any(|sge| self.retired.has(sge.lkey))
    }

    /// Frees the retired regions that no request names: now, or when the next search is due.
    pub(crate) fn reap_regions(&mut self) {
        self.retired.is_wanted = !self.retired.keys.is_empty();
        self.reap_regions_if_due(self.clock.now());
    }

    #[inline]
    pub(super) fn reap_regions_if_due(&mut self, now: Instant) {
        if self.retired.deadline().is_some_and(|due| due <= now) {
            self.search_requests();
        }
    }

    /// A request that is about to be posted must not bring back a region that was only waiting for the search.
    #[inline]
    pub(crate) fn before_posting(&mut self, sges: &[Sge]) {
        if self.names_retired(sges) {
            self.search_requests();
        }
    }

    #[cold]
    fn search_requests(&mut self) {
        let start = self.clock.now();
        let retired = std::mem::take(&mut self.retired.keys);
        let shared =
            self.resources.srqs.iter().flat_map(|(_, srq)| &srq.requests).flat_map(|request| request.sges());
        let own = self.endpoint.qps().flat_map(|(_, qp)| qp.keys_in_use());
        let keys: FxHashSet<u32> =
            shared.map(|sge| sge.lkey).chain(own).filter(|key| retired.contains(key)).collect();
        let end = self.clock.now();
        retired.difference(&keys).for_each(|key| self.resources.keys.remove(*key));
        self.retired = Retired { keys, next_search: end + (end - start) * SEARCH_SPACING, is_wanted: false };
    }
}
