//! Gives the wire to QPs in turn, and decides which acknowledgments wait for a reply to ride with.

use veroce_proto::{Instant, Qp};

use super::Engine;

/// The bursts that one QP sends in its turn. Fewer would leave a busy QP's window unused among many.
const TURN: u32 = 16;
/// The bursts that one pass sends before the sockets are read again.
const PASS: u32 = 16;

/// Which acknowledgments may wait, if no data leaves with them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Defer {
    None,
    /// Those of QPs whose program has been replying.
    Conversations,
    All,
}

impl Engine {
    /// Sends what the ready QPs have, up to a pass's worth. Returns whether there was data.
    #[inline]
    pub(crate) fn transmit(&mut self, mut now: Instant, defer: Defer) -> bool {
        let mut bursts = 0;
        while bursts < PASS
            && let Some(key) = self.qps.next_ready()
        {
            let entry = &mut self.qps.all[key];
            if let Some(share) = &mut entry.share {
                let crowd = self.peers.crowd(share, || entry.qp.has_lone_packet());
                entry.qp.set_crowd(crowd);
            }
            entry.deferred_bytes = 0;
            let may_wait = defer == Defer::All || defer == Defer::Conversations && entry.is_conversing;
            let mut turn = 0;
            while turn < TURN {
                // A burst takes long enough to matter to the round trips measured from it.
                if bursts + turn > 0 {
                    now = self.clock.now();
                }
                let (qp, mut host) = entry.split(now, &mut self.resources);
                let before = host.resources.sent;
                if !qp.transmit(now, &mut host) {
                    break;
                }
                turn += 1;
                let is_short = host.resources.sent - before == 1;
                if qp.has_control() {
                    qp.transmit_control(now, &mut host);
                }
                // A lone packet is likely a reply, and the peer is waiting for it.
                if is_short && turn == 1 && qp.send_backlog().1 == 0 {
                    host.resources.network.flush(now);
                }
            }
            bursts += turn;
            let next =
                entry.share.as_mut().and_then(|share| self.peers.account(now, share, entry.qp.flight()));
            let (qp, mut host) = entry.split(now, &mut self.resources);
            match qp.has_control() {
                true if may_wait => self.qps.make_owing(key),
                true => qp.transmit_control(now, &mut host),
                false => {}
            }
            next.into_iter().for_each(|next| self.qps.make_ready(next));
            if turn == TURN {
                self.qps.make_ready(key);
            }
            self.settle(key);
            self.qps.schedule(key);
        }
        self.resources.network.flush(now);
        bursts > 0
    }

    /// Sends the acknowledgments that have waited. No reply came for them, so those QPs are not conversing.
    #[inline]
    pub(crate) fn pay_acks(&mut self, now: Instant) {
        self.acks_due = None;
        if !self.qps.has_owing() {
            return;
        }
        while let Some(key) = self.qps.next_owing() {
            let entry = &mut self.qps.all[key];
            if entry.qp.has_control() {
                entry.is_conversing = false;
                let (qp, mut host) = entry.split(now, &mut self.resources);
                qp.transmit_control(now, &mut host);
            }
        }
        self.resources.network.flush(now);
    }

    #[inline]
    pub(super) fn run_timers(&mut self, now: Instant) {
        while let Some(key) = self.qps.next_expired(now) {
            let entry = &mut self.qps.all[key];
            if let Some(share) = &entry.share {
                entry.qp.set_crowd(self.peers.crowd_for_timer(share));
            }
            let (qp, mut host) = entry.split(now, &mut self.resources);
            let retries =
                |qp: &Qp| qp.counters().timeouts + qp.counters().tail_probes + qp.counters().prompts_sent;
            let before = retries(qp);
            qp.on_timer(now, &mut host);
            if retries(qp) != before {
                self.qps.space_retries(key, now);
            }
            self.settle(key);
            self.qps.make_ready(key);
        }
        self.peers.on_timer(now, |key| self.qps.make_ready(key));
        self.run_management_timer(now);
    }
}
