//! An `Endpoint`: a host's whole transport, which decides all that the host sends, and when.
//!
//! It has no clock, socket or thread. A [`Driver`] gives it requests, packets and the time. After any of those it
//! calls [`transmit`](Endpoint::transmit) while it has room for a burst and gets one, then
//! [`transmit_control`](Endpoint::transmit_control), and [`on_timer`](Endpoint::on_timer) at the
//! [`deadline`](Endpoint::deadline).

mod line;
mod peers;
mod scheduler;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use line::Ticket;
use peers::{PeerId, Peers};
pub use scheduler::Defer;
use slab::Slab;
use timers::{Owner, Timers};

use crate::congestion::{CongestionStatus, HopReport};
use crate::peer::Peer;
use crate::qp::Demand;
use crate::{
    Failure, Host, Incoming, IncomingTrain, Instant, ModifyError, Peering, PostError, Qp, QpAttributes,
    QpState, ReceiveRequest, SendRequest, Settings,
};

/// One of an endpoint's QPs. Once that is removed, the name may go to another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(u32);

impl QpId {
    /// A small number, which no other of the endpoint's QPs has.
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// The QP with this [`index`](Self::index).
    #[inline]
    pub fn from_index(index: u32) -> Self {
        Self(index)
    }
}

/// What runs an [`Endpoint`]. `T` is what it keeps with each QP.
pub trait Driver<T>: Host {
    /// The calls to the [`Host`] that follow are for this QP.
    fn select(&mut self, now: Instant, id: QpId, attached: &T);

    /// Whether the wire that asks for a burst is this QP's. Only a host with several ports says no.
    #[inline]
    fn carries(&self, _attached: &T) -> bool {
        true
    }
}

#[derive(Debug)]
struct Slot<T> {
    qp: Qp,
    attached: T,
    peer: PeerId,
    /// Its place in its peer's line.
    place: Option<(Demand, Ticket)>,
    /// The bytes that it has sent while others waited, less a quantum for each turn that has ended.
    spent: u64,
    /// The earliest time for which it has a timer.
    armed: Option<Instant>,
    is_touched: bool,
    is_owing: bool,
    is_deferred: bool,
    /// The program has been answering what arrives, so an acknowledgment can wait for its next request.
    is_conversing: bool,
}

/// A host's QPs, the congestion state that they share, and the order in which they send.
#[derive(Debug)]
pub struct Endpoint<T> {
    slots: Slab<Box<Slot<T>>>,
    peers: Peers,
    timers: Timers,
    /// The QPs to which something has happened since they were last looked at.
    touched: Vec<QpId>,
    /// The peers whose QPs may be able to send, in turn.
    ready: VecDeque<PeerId>,
    /// The QPs that owe acknowledgments or signals, and those of them that wait for a reply to ride with.
    owing: Vec<QpId>,
    deferred: Vec<QpId>,
    tickets: Ticket,
}

impl<T> Default for Endpoint<T> {
    fn default() -> Self {
        Self {
            slots: Slab::new(),
            peers: Peers::default(),
            timers: Timers::default(),
            touched: Vec::new(),
            ready: VecDeque::new(),
            owing: Vec::new(),
            deferred: Vec::new(),
            tickets: Ticket::default(),
        }
    }
}

impl<T> Endpoint<T> {
    /// Takes a QP that is in the reset state.
    pub fn insert(&mut self, qp: Qp, attached: T) -> QpId {
        let slot = Slot {
            peer: self.peers.join(None),
            qp,
            attached,
            place: None,
            spent: 0,
            armed: None,
            is_touched: false,
            is_owing: false,
            is_deferred: false,
            is_conversing: false,
        };
        QpId(self.slots.insert(Box::new(slot)) as u32)
    }

    /// Resets a QP, which sends its last acknowledgment, and gives it back.
    pub fn remove(&mut self, now: Instant, id: QpId, driver: &mut impl Driver<T>) -> (Qp, T) {
        self.visit(now, id, driver, |qp, peer, driver| qp.reset(now, peer, driver));
        self.discard(id)
    }

    /// The same with no word to the peer, for a simulation that ends both QPs of a connection at once.
    pub fn remove_silently(&mut self, id: QpId, driver: &mut impl Driver<T>) -> (Qp, T) {
        let slot = &mut self.slots[id.index()];
        slot.qp.release(&mut self.peers[slot.peer].state, driver.pool());
        self.discard(id)
    }

    fn discard(&mut self, id: QpId) -> (Qp, T) {
        let slot = self.slots.remove(id.index());
        self.leave(slot.peer);
        (slot.qp, slot.attached)
    }

    /// What a QP held of a window may be what others wait for.
    fn leave(&mut self, peer: PeerId) {
        if self.peers.leave(peer) {
            self.wake(peer);
        }
    }

    /// A QP.
    #[inline]
    pub fn qp(&self, id: QpId) -> &Qp {
        &self.slots[id.index()].qp
    }

    /// What the driver keeps with a QP.
    #[inline]
    pub fn attached(&self, id: QpId) -> &T {
        &self.slots[id.index()].attached
    }

    /// Both, the second to change.
    #[inline]
    pub fn attached_mut(&mut self, id: QpId) -> (&Qp, &mut T) {
        let slot = &mut *self.slots[id.index()];
        (&slot.qp, &mut slot.attached)
    }

    /// Whether a QP has this name.
    #[inline]
    pub fn contains(&self, id: QpId) -> bool {
        self.slots.contains(id.index())
    }

    /// Its QPs.
    pub fn qps(&self) -> impl ExactSizeIterator<Item = (QpId, &Qp)> {
        self.slots.iter().map(|(key, slot)| (QpId(key as u32), &slot.qp))
    }

    /// The window, the rate and the paths that a QP has, or shares with others.
    pub fn congestion(&self, now: Instant, id: QpId) -> CongestionStatus {
        let slot = &self.slots[id.index()];
        slot.qp.congestion(now, &self.peers[slot.peer].state)
    }

    /// Queues a send request. In an error state, the next `transmit` flushes it.
    #[inline]
    pub fn post_send(&mut self, id: QpId, request: &SendRequest<'_>) -> Result<(), PostError> {
        let slot = &mut self.slots[id.index()];
        slot.qp.post_send(request)?;
        slot.is_conversing = true;
        self.touch(id);
        Ok(())
    }

    /// Queues a receive request. In the error state, the next `transmit` flushes it.
    #[inline]
    pub fn post_receive(&mut self, id: QpId, request: ReceiveRequest) -> Result<(), PostError> {
        let qp = &mut self.slots[id.index()].qp;
        qp.post_receive(request)?;
        if qp.state() == QpState::Error {
            self.touch(id);
        }
        Ok(())
    }

    /// Takes a new RC or UC QP to RTS.
    pub fn connect(
        &mut self,
        now: Instant,
        id: QpId,
        peering: &Peering,
        driver: &mut impl Driver<T>,
    ) -> Result<(), ModifyError> {
        peering
            .steps(self.qp(id).spec().service)
            .iter()
            .try_for_each(|step| self.modify(now, id, step, driver))
    }

    /// Changes a QP's state or its attributes. An error changes nothing.
    pub fn modify(
        &mut self,
        now: Instant,
        id: QpId,
        changes: &QpAttributes,
        driver: &mut impl Driver<T>,
    ) -> Result<(), ModifyError> {
        let was = self.qp(id).state();
        self.visit(now, id, driver, |qp, peer, driver| qp.modify(now, changes, peer, driver))?;
        // A QP that starts a new life must not find the paths and the round trip of its last.
        let is_new = self.qp(id).state() == QpState::Reset && was != QpState::Reset;
        self.regroup(id, is_new);
        Ok(())
    }

    /// Changes a QP's settings while it runs. Its congestion control starts afresh if that has changed.
    pub fn configure(&mut self, id: QpId, settings: Arc<Settings>) {
        let has_changed = self.slots[id.index()].qp.configure(settings);
        self.regroup(id, has_changed);
    }

    /// Moves a QP to the peer that it now belongs with.
    fn regroup(&mut self, id: QpId, has_changed: bool) {
        let slot = &mut self.slots[id.index()];
        let (key, old) = (slot.qp.peer_key(), slot.peer);
        if key != self.peers[old].key || key.is_none() && has_changed {
            slot.qp.forget_flight(&mut self.peers[old].state);
            (slot.peer, slot.place) = (self.peers.join(key), None);
            self.leave(old);
        }
        self.touch(id);
    }

    /// Gives a QP a packet that is addressed to it. Returns whether the QP took notice; if not, nothing has
    /// changed but a counter.
    #[inline]
    pub fn receive(
        &mut self,
        now: Instant,
        id: QpId,
        packet: &Incoming<'_>,
        driver: &mut impl Driver<T>,
    ) -> bool {
        let is_taken = self.visit(now, id, driver, |qp, peer, driver| qp.receive(now, packet, peer, driver));
        if is_taken {
            self.touch(id);
        }
        is_taken
    }

    /// Offers a QP a train. If it is not taken, its packets are still to be [received](Self::receive) one by one.
    #[inline]
    pub fn receive_train(
        &mut self,
        now: Instant,
        id: QpId,
        train: &IncomingTrain<'_>,
        driver: &mut impl Driver<T>,
    ) -> bool {
        let is_taken =
            self.visit(now, id, driver, |qp, peer, driver| qp.receive_train(now, train, peer, driver));
        if is_taken {
            self.touch(id);
        }
        is_taken
    }

    /// The host has finished a Flush that it left for [later](crate::Flushed::Later).
    pub fn on_flushed(&mut self, now: Instant, id: QpId, driver: &mut impl Driver<T>) {
        self.visit(now, id, driver, |qp, peer, driver| qp.take_held(now, peer, driver));
        self.touch(id);
    }

    /// The host has brought in pages that a QP [awaits](crate::Memory::awaits_pages). The QP asks again for any others.
    pub fn on_paged_in(&mut self, now: Instant, id: QpId, driver: &mut impl Driver<T>) {
        self.visit(now, id, driver, |qp, peer, driver| qp.on_paged_in(now, peer, driver));
        self.touch(id);
    }

    /// Gives a QP the telemetry that an acknowledgment from the source port `port` carries, before that is received.
    pub fn on_telemetry(&mut self, now: Instant, id: QpId, port: u16, hops: &[HopReport]) {
        self.peers[self.slots[id.index()].peer].state.on_telemetry(now, port, hops);
    }

    /// Has every QP acknowledge all that it has taken, for a process that is about to end.
    pub fn say_farewell(&mut self, now: Instant, driver: &mut impl Driver<T>) {
        for id in self.ids() {
            self.visit(now, id, driver, |qp, peer, driver| qp.say_farewell(now, peer, driver));
        }
    }

    /// The host's link was down and is back. No QP gives up for `grace`, in which the host's neighbours may have
    /// to be found again; and each peer is sent a packet, which makes the host introduce itself to them.
    pub fn on_link_up(&mut self, now: Instant, grace: Duration, driver: &mut impl Driver<T>) {
        for id in self.ids() {
            self.visit(now, id, driver, |qp, peer, driver| {
                if std::mem::replace(&mut peer.excused_until, now + grace) != now + grace {
                    qp.say_farewell(now, peer, driver);
                }
            });
        }
    }

    /// A QP's peer is known to be alive, though it does not answer. No QP that shares it gives up before `until`.
    pub fn excuse(&mut self, id: QpId, until: Instant) {
        let peer = &mut self.peers[self.slots[id.index()].peer].state;
        peer.excused_until = peer.excused_until.max(until);
    }

    /// Fails every QP that is in use, and forgets all that they shared, after a call that did not return.
    pub fn fail_all(&mut self, now: Instant, failure: Failure, driver: &mut impl Driver<T>) {
        *self = Self { slots: std::mem::take(&mut self.slots), ..Self::default() };
        for (key, slot) in &mut self.slots {
            (slot.peer, slot.place, slot.armed) = (self.peers.join(None), None, None);
            (slot.is_touched, slot.is_owing, slot.is_deferred) = (false, false, false);
            driver.select(now, QpId(key as u32), &slot.attached);
            slot.qp.abort(now, failure, &mut self.peers[slot.peer].state, driver);
        }
    }

    /// No timer is due before this. It may be early, since a timer that is put off is not moved until it comes.
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.timers.deadline()
    }

    /// When a timer is really due, which takes longer to find.
    pub fn exact_deadline(&mut self) -> Option<Instant> {
        while let Some((due, owner)) = self.timers.peek() {
            let real = match owner {
                Owner::Qp(id) => {
                    self.slots.get(id.index()).and_then(|slot| slot.qp.deadline(&self.peers[slot.peer].state))
                }
                Owner::Peer(id) => self.peers.get(id).and_then(|peer| peer.deadline()),
            };
            if real.is_some_and(|real| real <= due) {
                return Some(due);
            }
            self.timers.pop_due(due);
            if let Some(armed) = armed(&mut self.slots, &mut self.peers, owner) {
                armed.take_if(|armed| *armed == due);
                self.timers.arm(armed, real, owner);
            }
        }
        None
    }

    /// Acts on the timers that are due. Calling it early is harmless.
    #[inline]
    pub fn on_timer(&mut self, now: Instant, driver: &mut impl Driver<T>) {
        while let Some((due, owner)) = self.timers.pop_due(now) {
            if armed(&mut self.slots, &mut self.peers, owner)
                .and_then(|armed| armed.take_if(|armed| *armed == due))
                .is_none()
            {
                continue;
            }
            match owner {
                Owner::Qp(id) => {
                    self.visit(now, id, driver, |qp, peer, driver| qp.on_timer(now, peer, driver));
                    self.touch(id);
                }
                Owner::Peer(id) => self.wake(id),
            }
        }
    }

    fn ids(&self) -> Vec<QpId> {
        self.qps().map(|(id, _)| id).collect()
    }

    #[inline]
    fn visit<D: Driver<T>, R>(
        &mut self,
        now: Instant,
        id: QpId,
        driver: &mut D,
        act: impl FnOnce(&mut Qp, &mut Peer, &mut D) -> R,
    ) -> R {
        let slot = &mut *self.slots[id.index()];
        driver.select(now, id, &slot.attached);
        act(&mut slot.qp, &mut self.peers[slot.peer].state, driver)
    }

    #[inline]
    fn touch(&mut self, id: QpId) {
        if !std::mem::replace(&mut self.slots[id.index()].is_touched, true) {
            self.touched.push(id);
        }
    }
}

/// The time for which a timer's owner, if it still lives, has it set.
#[inline]
fn armed<'a, T>(
    slots: &'a mut Slab<Box<Slot<T>>>,
    peers: &'a mut Peers,
    owner: Owner,
) -> Option<&'a mut Option<Instant>> {
    match owner {
        Owner::Qp(id) => slots.get_mut(id.index()).map(|slot| &mut slot.armed),
        Owner::Peer(id) => peers.get_mut(id).map(|peer| &mut peer.armed),
    }
}
