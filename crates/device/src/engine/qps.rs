//! The QP table, and the QPs that need attention: now, soon, or at a deadline.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Duration;

use slab::Slab;
use veroce_proto::{Instant, Qp};
use veroce_wire::Qpn;

use super::host::{Attachments, QpHost, Resources};
use super::ipv4_id::IdTrust;
use super::peers::Share;
use super::queues::Reporter;
use super::random;
use crate::{Error, limits};

#[derive(Debug)]
pub(crate) struct QpEntry {
    pub qp: Qp,
    pub attached: Attachments,
    pub reporter: Reporter,
    pub ids: IdTrust,
    /// The packets in a row that failed their ICRC.
    pub icrc_failures: u32,
    /// Why it entered the error state, with the remedy.
    pub failure: Option<String>,
    /// The payload that has been posted and not yet offered to the wire.
    pub deferred_bytes: usize,
    /// The program has been answering what arrives, so an acknowledgment can wait for its next request.
    pub is_conversing: bool,
    /// The posts that may still be replies to the peer's last request, and so go out at once.
    pub replies_left: u8,
    /// While it retries and gets no further: the earliest time for its next try, and how far it had got.
    pub next_retry: Option<(Instant, u64)>,
    /// While it is connected.
    pub share: Option<Share>,
    is_ready: bool,
    is_owing: bool,
    /// The earliest time for which it is in the heap.
    timer: Option<Instant>,
}

impl QpEntry {
    pub fn new(qp: Qp, attached: Attachments, reporter: Reporter) -> Self {
        Self {
            qp,
            attached,
            reporter,
            ids: IdTrust::default(),
            icrc_failures: 0,
            failure: None,
            deferred_bytes: 0,
            is_conversing: false,
            replies_left: 0,
            next_retry: None,
            share: None,
            is_ready: false,
            is_owing: false,
            timer: None,
        }
    }

    /// It grows whenever data moves, in either direction.
    pub fn progress(&self) -> u64 {
        self.qp.flight().delivered + self.qp.counters().packets_received
    }

    /// The QP, and the device as it sees it.
    #[inline]
    pub fn split<'a>(&'a mut self, now: Instant, resources: &'a mut Resources) -> (&'a mut Qp, QpHost<'a>) {
        (&mut self.qp, QpHost { now, resources, attached: &self.attached })
    }
}

/// A QP number is the process's slot, then 16 random bits.
const NUMBERS: usize = 1 << 16;
/// The time between the repeated retries of all QPs together. Each QP backs off, but thousands that retry at once
/// would still bury a peer that is only slow, and it would never catch up.
const RETRY_GAP: Duration = Duration::from_micros(200);

#[derive(Debug)]
pub(crate) struct Qps {
    pub all: Slab<Box<QpEntry>>,
    /// For each number's low bits: its key in `all`, plus one.
    keys: Vec<u16>,
    /// Those that may have something to send, in turn.
    ready: VecDeque<usize>,
    /// Those whose acknowledgments are waiting for a reply to ride with.
    owing: Vec<usize>,
    timers: BinaryHeap<Reverse<(Instant, usize)>>,
    /// The last turn given out for a repeated retry.
    last_retry: Instant,
}

impl Default for Qps {
    fn default() -> Self {
        Self {
            all: Slab::new(),
            keys: vec![0; NUMBERS],
            ready: VecDeque::new(),
            owing: Vec::new(),
            timers: BinaryHeap::new(),
            last_retry: Instant::ZERO,
        }
    }
}

impl Qps {
    pub fn unused_number(&self, slot: u8) -> Result<Qpn, Error> {
        limits::make_room("QPs", self.all.len(), limits::MAX_QPS)?;
        loop {
            let low = random()? as u16;
            // All ones is the multicast QP.
            if self.keys[usize::from(low)] == 0 && low != u16::MAX {
                return Ok(Qpn::new(u32::from(slot) << 16 | u32::from(low)));
            }
        }
    }

    pub fn insert(&mut self, entry: QpEntry) -> usize {
        let number = entry.qp.qpn().get() as usize % NUMBERS;
        let key = self.all.insert(Box::new(entry));
        self.keys[number] = key as u16 + 1;
        key
    }

    pub fn remove(&mut self, key: usize) -> Box<QpEntry> {
        let entry = self.all.remove(key);
        self.keys[entry.qp.qpn().get() as usize % NUMBERS] = 0;
        self.ready.retain(|other| *other != key);
        self.owing.retain(|other| *other != key);
        entry
    }

    #[inline]
    pub fn find(&self, qpn: Qpn) -> Option<usize> {
        let key = usize::from(self.keys[qpn.get() as usize % NUMBERS]).checked_sub(1)?;
        (self.all[key].qp.qpn() == qpn).then_some(key)
    }

    #[inline]
    pub fn make_ready(&mut self, key: usize) {
        if !std::mem::replace(&mut self.all[key].is_ready, true) {
            self.ready.push_back(key);
        }
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<usize> {
        self.ready.pop_front().inspect(|key| self.all[*key].is_ready = false)
    }

    #[inline]
    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    #[inline]
    pub fn make_owing(&mut self, key: usize) {
        if !std::mem::replace(&mut self.all[key].is_owing, true) {
            self.owing.push(key);
        }
    }

    #[inline]
    pub fn next_owing(&mut self) -> Option<usize> {
        self.owing.pop().inspect(|key| self.all[*key].is_owing = false)
    }

    #[inline]
    pub fn has_owing(&self) -> bool {
        !self.owing.is_empty()
    }

    /// Notes that the QP has retried, or has been told to. If its last try was fruitless too, its next waits for a turn.
    pub fn space_retries(&mut self, key: usize, now: Instant) {
        let mut next = now;
        if self.all[key].next_retry.is_some() {
            // Turns that were given out and not needed must not pile up.
            next = (self.last_retry + RETRY_GAP).clamp(now, now + RETRY_GAP * self.all.len() as u32);
            self.last_retry = next;
        }
        self.all[key].next_retry = Some((next, self.all[key].progress()));
    }

    /// Makes sure that the QP is woken by its deadline. A deadline that moves later costs nothing: the QP is
    /// woken early, and asked again.
    #[inline]
    pub fn schedule(&mut self, key: usize) {
        let entry = &mut self.all[key];
        let due = entry.qp.deadline().map(|due| entry.next_retry.map_or(due, |(turn, _)| due.max(turn)));
        if let Some(due) = due.filter(|due| entry.timer.is_none_or(|timer| *due < timer)) {
            entry.timer = Some(due);
            self.timers.push(Reverse((due, key)));
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.peek().map(|Reverse((due, _))| *due)
    }

    #[inline]
    pub fn next_expired(&mut self, now: Instant) -> Option<usize> {
        while self.deadline()? <= now {
            let Reverse((due, key)) = self.timers.pop()?;
            if self.all.get_mut(key).is_some_and(|entry| entry.timer.take_if(|timer| *timer == due).is_some())
            {
                return Some(key);
            }
        }
        None
    }
}
