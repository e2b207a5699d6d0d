//! The scheduler: which QP sends the next burst, and which acknowledgments wait for a reply to ride with.
//!
//! Peers take turns, a batch at a time. Within a peer, what no window holds goes first, then short messages, then
//! bulk by deficit round robin (Shreedhar and Varghese, 1995), so QPs get equal bytes whatever their packets' size.

use super::{Driver, Endpoint, Owner, PeerId, QpId};
use crate::Instant;
use crate::peer::Turn;
use crate::qp::Demand;

/// Which acknowledgments may wait for [`Endpoint::transmit_deferred`], in the hope of leaving with a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Defer {
    /// None of them.
    None,
    /// Those of QPs whose program has been replying.
    Conversations,
    /// All of them.
    All,
}

/// What came of offering the wire to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Offer {
    Taken,
    /// It has nothing to send, or must wait for its window or its pace.
    Declined,
    /// Its next packet is for another of the host's ports.
    Elsewhere,
}

impl<T> Endpoint<T> {
    /// Whether `transmit` may have something to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.touched.is_empty() || !self.ready.is_empty()
    }

    /// Whether acknowledgments wait for `transmit_deferred`.
    #[inline]
    pub fn has_deferred(&self) -> bool {
        !self.deferred.is_empty()
    }

    /// Sends one burst, with the acknowledgments that its QP owes. Returns whether there was one.
    #[inline]
    pub fn transmit(&mut self, now: Instant, driver: &mut impl Driver<T>) -> bool {
        self.review(now, driver);
        for _ in 0..self.ready.len() {
            let Some(id) = self.ready.pop_front() else { break };
            if !self.peers.get(id).is_some_and(|peer| peer.is_ready) {
                continue;
            }
            let offer = self.offer(now, id, driver);
            let peer = &mut self.peers[id];
            match offer {
                Offer::Taken if peer.line.is_empty() => peer.is_ready = false,
                Offer::Taken if peer.state.turn.leaves_room => self.ready.push_front(id),
                Offer::Taken | Offer::Elsewhere => self.ready.push_back(id),
                Offer::Declined => {
                    let due = peer.deadline();
                    peer.is_ready = false;
                    self.timers.arm(&mut peer.armed, due, Owner::Peer(id));
                }
            }
            if offer == Offer::Taken {
                return true;
            }
        }
        false
    }

    /// Sends the acknowledgments and signals that are owed, but for those that may wait.
    #[inline]
    pub fn transmit_control(&mut self, now: Instant, defer: Defer, driver: &mut impl Driver<T>) {
        self.review(now, driver);
        let mut owing = std::mem::take(&mut self.owing);
        for id in owing.drain(..) {
            let Some(slot) = self.slots.get_mut(id.index()).filter(|slot| slot.is_owing) else { continue };
            slot.is_owing = false;
            if !slot.qp.has_control() {
                continue;
            }
            if defer == Defer::None || defer == Defer::Conversations && !slot.is_conversing {
                self.acknowledge(now, id, driver);
            } else if !std::mem::replace(&mut slot.is_deferred, true) {
                self.deferred.push(id);
            }
        }
        self.owing = owing;
    }

    /// Sends the acknowledgments that have waited. No reply came for them, so those QPs are not conversing.
    #[inline]
    pub fn transmit_deferred(&mut self, now: Instant, driver: &mut impl Driver<T>) {
        while let Some(id) = self.deferred.pop() {
            if let Some(slot) = self.slots.get_mut(id.index())
                && std::mem::take(&mut slot.is_deferred)
                && slot.qp.has_control()
            {
                slot.is_conversing = false;
                self.acknowledge(now, id, driver);
            }
        }
    }

    #[inline]
    fn acknowledge(&mut self, now: Instant, id: QpId, driver: &mut impl Driver<T>) {
        self.visit(now, id, driver, |qp, peer, driver| qp.transmit_control(now, peer, driver));
    }

    /// Looks at the QPs to which something has happened: what they now owe, want to send and wait for.
    #[inline]
    fn review(&mut self, now: Instant, driver: &mut impl Driver<T>) {
        if self.touched.is_empty() {
            return;
        }
        let mut touched = std::mem::take(&mut self.touched);
        for id in touched.drain(..) {
            let Some(slot) = self.slots.get_mut(id.index()).filter(|slot| slot.is_touched) else { continue };
            slot.is_touched = false;
            if slot.qp.has_control() && !std::mem::replace(&mut slot.is_owing, true) {
                self.owing.push(id);
            }
            if slot.qp.has_failed() {
                driver.select(now, id, &slot.attached);
                slot.qp.flush(now, &mut self.peers[slot.peer].state, driver);
            }
            let (peer, demand) = (slot.peer, slot.qp.demand());
            self.line_up(id, demand);
            self.arm(now, id);
            self.wake(peer);
        }
        self.touched = touched;
    }

    #[inline]
    fn arm(&mut self, now: Instant, id: QpId) {
        let slot = &mut *self.slots[id.index()];
        slot.qp.watch_for_idleness(now);
        let due = slot.qp.deadline(&self.peers[slot.peer].state);
        self.timers.arm(&mut slot.armed, due, Owner::Qp(id));
    }

    /// Puts a QP at the back of the queue for its demand, unless it is in that queue already.
    #[inline]
    fn line_up(&mut self, id: QpId, demand: Option<Demand>) {
        let slot = &mut *self.slots[id.index()];
        if slot.place.map(|(queued, _)| queued) != demand {
            slot.place = demand.map(|demand| (demand, self.tickets.next()));
            if let Some((demand, ticket)) = slot.place {
                self.peers[slot.peer].line.queue(demand).push_back((id, ticket));
            }
        }
        if demand.is_none() {
            slot.spent = 0;
        }
    }

    #[inline]
    pub(super) fn wake(&mut self, id: PeerId) {
        let peer = &mut self.peers[id];
        if !peer.line.is_empty() && !std::mem::replace(&mut peer.is_ready, true) {
            self.ready.push_back(id);
        }
    }

    #[inline]
    fn offer(&mut self, now: Instant, id: PeerId, driver: &mut impl Driver<T>) -> Offer {
        let mut held_until = None;
        for demand in [Demand::Unwindowed, Demand::Short, Demand::Bulk] {
            while let Some(first) = self.first_in_line(id, demand) {
                let (slot, peer) = (&mut self.slots[first.index()], &mut self.peers[id]);
                if demand == Demand::Bulk && slot.spent > 0 && !peer.state.is_mid_run() {
                    let quantum = slot.qp.quantum(&peer.state).max(1);
                    if slot.spent >= quantum {
                        slot.spent -= quantum;
                        peer.line.queue(demand).rotate_left(1);
                        continue;
                    }
                }
                if !driver.carries(&slot.attached) {
                    return Offer::Elsewhere;
                }
                if demand == Demand::Short && peer.line.short_yields(|| slot.qp.quantum(&peer.state)) {
                    break;
                }
                if self.serve(now, first, demand, driver) {
                    return Offer::Taken;
                }
                if let Some(until) = self.peers[id].state.held_until {
                    held_until = Some(held_until.map_or(until, |other| until.min(other)));
                    break;
                }
            }
        }
        // Short messages may have yielded to bulk that proved to have nothing.
        if held_until.is_none() && !self.peers[id].line.is_empty() {
            return self.offer(now, id, driver);
        }
        self.peers[id].state.held_until = held_until;
        Offer::Declined
    }

    #[inline]
    fn first_in_line(&mut self, id: PeerId, demand: Demand) -> Option<QpId> {
        let queue = self.peers[id].line.queue(demand);
        loop {
            let &(first, ticket) = queue.front()?;
            if self.slots.get(first.index()).is_some_and(|slot| slot.place == Some((demand, ticket))) {
                return Some(first);
            }
            queue.pop_front();
        }
    }

    /// Asks the first QP of a queue for a burst. Unless it is held back or its turn goes on, it leaves that place.
    #[inline]
    fn serve(&mut self, now: Instant, id: QpId, demand: Demand, driver: &mut impl Driver<T>) -> bool {
        let slot = &mut *self.slots[id.index()];
        let peer = &mut self.peers[slot.peer];
        let is_followed = demand != Demand::Unwindowed && peer.line.queue(demand).len() > 1;
        peer.state.turn = Turn { is_short: demand == Demand::Short, is_followed, ..Turn::default() };
        peer.state.held_until = None;
        driver.select(now, id, &slot.attached);
        let has_sent = slot.qp.transmit(now, &mut peer.state, driver);
        // An acknowledgment is short, and so would end a batch that the next QP can add to.
        let ends_batch = has_sent && !(is_followed && peer.state.turn.leaves_room);
        if slot.qp.has_control() && (ends_batch || !slot.is_owing) {
            slot.qp.transmit_control(now, &mut peer.state, driver);
        }
        if !has_sent && peer.state.held_until.is_some() {
            return false;
        }
        let bytes = peer.state.turn.bytes;
        peer.line.served(demand, bytes);
        let next = if has_sent { slot.qp.demand() } else { None };
        if demand == Demand::Bulk && is_followed {
            slot.spent += bytes;
        }
        // Bulk keeps its place until its quantum is spent. Others go to the back, unless their run goes on.
        if next != Some(demand) || demand != Demand::Bulk && !peer.state.is_mid_run() {
            peer.line.queue(demand).pop_front();
            slot.place = None;
            self.line_up(id, next);
        }
        self.arm(now, id);
        has_sent
    }
}
