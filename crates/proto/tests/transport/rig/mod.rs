//! Two QPs and the link between them, in virtual time. Every step checks that neither QP can hang or spin.

mod host;
mod link;
mod node;

use std::time::Duration;

pub use host::{Deed, Flushing, Region};
pub use link::{Faults, Frame, Link, Seen, Side, Verdict};
pub use node::{ALL, Node, QKEY};
use veroce_proto::{Fault, Flushed, Instant, Mtu, Peering, QpAttributes, QpSpec, Route, Settings};
use veroce_wire::{Header, Protocol, Psn, Service};

/// The path MTU of a conversation, unless it chooses another.
pub const MTU: u32 = 1024;
/// Both RC protocols.
pub const PROTOCOLS: [Protocol; 2] = [Protocol::Veroce, Protocol::RoceV2];
/// A conversation that lasts longer than this is taken for a hang.
const FOR_EVER: Duration = Duration::from_secs(600);

pub const fn packets(count: u32) -> u32 {
    count * MTU
}

pub const fn psn(number: u32) -> Psn {
    Psn::new(number)
}

pub const fn us(micros: u64) -> Duration {
    Duration::from_micros(micros)
}

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// How a pair is made.
#[derive(Clone, Debug)]
pub struct Setup {
    pub settings: Settings,
    pub spec: QpSpec,
    pub mtu: Mtu,
    pub first_psns: [Psn; 2],
    pub messages_before: u32,
    pub timeout: u8,
    pub rnr_retry: u8,
    pub max_reads: u8,
    /// The bytes of each side's memory.
    pub memory: usize,
    /// Whether `b` stays only ready to receive.
    pub b_only_receives: bool,
}

impl Setup {
    pub fn new(protocol: Protocol) -> Self {
        let mut settings = Settings::default();
        settings.protocol = protocol;
        Self {
            settings,
            spec: QpSpec::new(Service::Rc).depth(1024),
            mtu: Mtu::new(MTU).unwrap(),
            first_psns: [psn(0); 2],
            messages_before: 0,
            timeout: 14,
            rnr_retry: 7,
            max_reads: 128,
            memory: 1 << 20,
            b_only_receives: false,
        }
    }

    pub fn veroce() -> Self {
        Self::new(Protocol::Veroce)
    }

    /// Changes a setting by the name that users know it by.
    pub fn set(mut self, key: &str, value: &str) -> Self {
        self.settings.set(key, value).unwrap();
        self
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    pub fn pair(&self) -> Pair {
        let [a, b] = [Side::A, Side::B].map(|side| {
            let mut node = Node::new(side, self);
            for step in
                self.steps(side).iter().take(if side == Side::B && self.b_only_receives { 2 } else { 3 })
            {
                node.modify(Instant::ZERO, step).unwrap();
            }
            node
        });
        Pair { now: Instant::ZERO, a, b, link: Link::new(), batching: Duration::ZERO }
    }

    /// The changes that take one side to RTS.
    pub fn steps(&self, side: Side) -> [QpAttributes; 3] {
        let peer = side.other();
        let mut peering = Peering::new(Route::new(side.address(), peer.address()), peer.qpn(), self.mtu);
        (peering.send_psn, peering.receive_psn) =
            (self.first_psns[side as usize], self.first_psns[peer as usize]);
        (peering.timeout, peering.rnr_retry) = (self.timeout, self.rnr_retry);
        let mut steps = peering.steps(self.spec.service);
        steps[2].max_reads = steps[2].max_reads.and(Some(self.max_reads));
        if self.spec.service == Service::Ud {
            (steps[0].access, steps[0].qkey) = (None, Some(QKEY));
            (steps[1].route, steps[1].mtu, steps[1].peer, steps[1].receive_psn) = (None, None, None, None);
        }
        steps
    }
}

pub struct Pair {
    pub now: Instant,
    pub a: Node,
    pub b: Node,
    pub link: Link,
    /// Packets that arrive within this time are read together before any is answered, as from a socket.
    pub batching: Duration,
}

impl Pair {
    pub fn veroce() -> Self {
        Setup::veroce().pair()
    }

    pub fn new(protocol: Protocol) -> Self {
        Setup::new(protocol).pair()
    }

    pub fn node(&mut self, side: Side) -> &mut Node {
        if side == Side::A { &mut self.a } else { &mut self.b }
    }

    pub fn elapsed(&self) -> Duration {
        self.now - Instant::ZERO
    }

    /// Puts on the link what the QPs have to send now.
    pub fn flush(&mut self) {
        for node in [&mut self.a, &mut self.b] {
            node.transmit(self.now);
            node.host.outbox.drain(..).for_each(|frame| self.link.carry(self.now, frame));
        }
    }

    /// Moves to the next arrival or deadline, unless there is none by `limit`.
    pub fn step(&mut self, limit: Instant) -> bool {
        self.flush();
        let arrival = self.link.next_arrival().map(|time| time + self.batching);
        let next = [arrival, self.a.deadline(), self.b.deadline()].into_iter().flatten().min();
        let Some(next) = next.filter(|next| *next <= limit) else { return false };
        let now = self.now.max(next);
        self.now = now;
        let frames: Vec<Frame> = std::iter::from_fn(|| self.link.take_arrival(now)).collect();
        for batch in frames.chunk_by(|one, other| one.from == other.from) {
            self.node(batch[0].from.other()).receive_batch(now, batch);
        }
        self.a.run_timers(now);
        self.b.run_timers(now);
        true
    }

    pub fn run_for(&mut self, span: Duration) {
        let limit = self.now + span;
        while self.step(limit) {}
        self.now = limit;
    }

    #[track_caller]
    pub fn run_until(&mut self, is_done: impl Fn(&Self) -> bool) {
        let limit = self.now + FOR_EVER;
        while !is_done(self) {
            assert!(self.step(limit) || is_done(self), "what was waited for never happened");
        }
    }

    /// Runs until no packet is in flight and no timer is set.
    #[track_caller]
    pub fn run_until_idle(&mut self) {
        let limit = self.now + FOR_EVER;
        while self.step(limit) {}
        assert_eq!([self.a.deadline(), self.b.deadline()], [None; 2], "a QP never went idle");
    }

    /// Ends the Flush that `b`'s host has left for later.
    #[track_caller]
    pub fn end_flush(&mut self, outcome: Result<Flushed, Fault>) {
        assert_eq!(std::mem::replace(&mut self.b.host.flushing, Flushing::Ended(outcome)), Flushing::Started);
        self.b.endpoint.on_flushed(self.now, self.b.id, &mut self.b.host);
    }

    /// Gives the QPs a round trip to go by, and forgets the packets and the completion that it took.
    pub fn warmed_up(mut self) -> Self {
        self.a.post_write(0);
        self.run_until_idle();
        self.a.host.completions.clear();
        self.link.log.clear();
        self
    }

    /// Hands `to` a packet as if from its peer.
    pub fn inject(&mut self, to: Side, header: &Header, payload: &[u8]) {
        let frame = Frame::new(to.other(), *self.node(to.other()).qp().envelope(), header, payload);
        let now = self.now;
        self.node(to).receive(now, &frame);
    }
}
