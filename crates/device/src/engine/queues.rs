//! Completion queues and shared receive queues, as the engine holds them.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use veroce_proto::{Completion, Instant, ReceiveRequest, Status};

use super::xrc::XrcSrq;
use crate::mailbox::Mailbox;
use crate::shards::Forwarder;
use crate::{Event, EventKind, Notify};

/// Where one object's events go, and the tag that they carry.
#[derive(Clone, Debug)]
pub(crate) struct Reporter {
    pub events: Arc<Mailbox<Event>>,
    pub tag: u64,
}

impl Reporter {
    /// In a long queue an event replaces its unread copies, which bounds the queue of a program that reads none.
    pub fn report(&self, kind: EventKind) {
        const LONG_QUEUE: usize = 1024;
        let event = Event { kind, tag: self.tag };
        if self.events.len() >= LONG_QUEUE {
            self.events.retain(|other| *other != event);
        }
        self.events.push(event);
    }

    pub fn withdraw(&self, is_ours: fn(EventKind) -> bool) {
        self.events.retain(|event| !(event.tag == self.tag && is_ours(event.kind)));
    }
}

/// An announcement waits until there are `count` completions, or the first of them is `period` old.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Moderation {
    pub count: u16,
    pub period: Duration,
}

#[derive(Debug)]
pub(crate) struct Cq {
    pub entries: VecDeque<Completion>,
    pub depth: u32,
    pub has_overrun: bool,
    pub reporter: Reporter,
    pub channel: Option<Arc<Mailbox<u64>>>,
    pub armed: Option<Notify>,
    pub moderation: Moderation,
    /// While moderation holds back an announcement: when it is due, and the completions that it stands for.
    pub held: Option<(Instant, u16)>,
    /// The threads that are asleep until it has a completion.
    pub sleepers: u32,
    /// It only stands for a queue of another shard, to which its completions go.
    pub forwarder: Option<Arc<Forwarder>>,
}

impl Cq {
    pub fn new(depth: u32, reporter: Reporter, channel: Option<Arc<Mailbox<u64>>>) -> Self {
        Self {
            entries: VecDeque::new(),
            depth,
            has_overrun: false,
            reporter,
            channel,
            armed: None,
            moderation: Moderation::default(),
            held: None,
            sleepers: 0,
            forwarder: None,
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Cqs {
    pub all: Slab<Cq>,
    /// The armed queues and the sleeping threads. While there are any, the program is not to be relied on to poll.
    pub awaited: u32,
    /// A queue with sleepers has had a completion.
    pub must_wake: bool,
    /// How many completions there have been.
    pub total: u64,
    /// How many announcements there have been, wrapping.
    pub announced: u32,
    /// The queues whose announcements are held back, by when those are due.
    held: BTreeSet<(Instant, usize)>,
}

impl Cqs {
    /// Returns whether there was room.
    #[inline]
    pub fn push(&mut self, key: usize, completion: Completion) -> bool {
        let cq = &mut self.all[key];
        self.total += 1;
        if let Some(forwarder) = &cq.forwarder {
            return forwarder.forward(completion);
        }
        self.must_wake |= cq.sleepers > 0;
        if cq.entries.len() < cq.depth as usize && !cq.has_overrun {
            cq.entries.push_back(completion);
        } else if !std::mem::replace(&mut cq.has_overrun, true) {
            cq.reporter.report(EventKind::CqOverrun);
        }
        let is_urgent = completion.solicited || completion.status != Status::Success;
        let had_room = !cq.has_overrun;
        if cq.armed.is_some_and(|armed| armed == Notify::Any || is_urgent || cq.held.is_some()) {
            self.moderate(key, completion.time);
        }
        had_room
    }

    /// Counts a completion that the queue is armed for.
    fn moderate(&mut self, key: usize, now: Instant) {
        let cq = &mut self.all[key];
        let (due, before) = cq.held.unwrap_or((now + cq.moderation.period, 0));
        if before + 1 >= cq.moderation.count || due <= now {
            return self.announce(key);
        }
        cq.held = Some((due, before + 1));
        self.held.insert((due, key));
    }

    fn announce(&mut self, key: usize) {
        self.disarm(key);
        self.announced = self.announced.wrapping_add(1);
        let cq = &self.all[key];
        cq.channel.iter().for_each(|channel| channel.push(cq.reporter.tag));
    }

    fn disarm(&mut self, key: usize) {
        let cq = &mut self.all[key];
        self.awaited -= u32::from(cq.armed.take().is_some());
        if let Some((due, _)) = cq.held.take() {
            self.held.remove(&(due, key));
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.held.first().map(|(due, _)| *due)
    }

    #[inline]
    pub fn on_timer(&mut self, now: Instant) {
        while let Some(&(_, key)) = self.held.first().filter(|(due, _)| *due <= now) {
            self.announce(key);
        }
    }

    pub fn arm(&mut self, key: usize, notify: Notify) {
        let cq = &mut self.all[key];
        self.awaited += u32::from(cq.armed.is_none());
        cq.armed = Some(if cq.armed == Some(Notify::Any) { Notify::Any } else { notify });
    }

    /// Moves a queue that has had no QP to another shard, and gives its key there. What is left here still counts
    /// toward the limit, and the threads that sleep on it wake to find the new one.
    pub fn move_to(&mut self, key: usize, other: &mut Self) -> usize {
        let old = &mut self.all[key];
        let (cq, armed) = (Cq::new(old.depth, old.reporter.clone(), old.channel.take()), old.armed);
        let moved = other.all.insert(Cq { moderation: old.moderation, ..cq });
        self.must_wake |= old.sleepers > 0;
        self.disarm(key);
        armed.into_iter().for_each(|notify| other.arm(moved, notify));
        moved
    }

    pub fn remove(&mut self, key: usize) {
        self.disarm(key);
        let cq = self.all.remove(key);
        cq.reporter.withdraw(|kind| kind == EventKind::CqOverrun);
        cq.channel.iter().for_each(|channel| channel.retain(|tag| *tag != cq.reporter.tag));
    }
}

#[derive(Debug)]
pub(crate) struct Srq {
    pub requests: VecDeque<ReceiveRequest>,
    pub depth: u32,
    /// An event is due when fewer than this many requests are left. Zero asks for none.
    pub limit: u32,
    pub reporter: Reporter,
    pub xrc: Option<XrcSrq>,
}

impl Srq {
    /// The same queue for another shard, with all its requests.
    pub fn move_out(&mut self) -> Self {
        Self { requests: std::mem::take(&mut self.requests), reporter: self.reporter.clone(), ..*self }
    }

    #[inline]
    pub fn take(&mut self) -> Option<ReceiveRequest> {
        let request = self.requests.pop_front()?;
        if self.requests.len() < self.limit as usize {
            self.limit = 0;
            self.reporter.report(EventKind::SrqLimitReached);
        }
        Some(request)
    }
}
