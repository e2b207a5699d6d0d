//! Drives the endpoint: gives it the wire and the time, and fails its QPs if it should ever panic.

use std::panic::{AssertUnwindSafe, catch_unwind};

use veroce_proto::{Defer, Failure, Instant};

use super::Engine;

/// The packets that one pass sends before the sockets are read again: 16 batches of the largest.
const PASS: u64 = 256;

impl Engine {
    /// Sends what the endpoint has, up to a pass's worth. Returns whether there was data.
    #[inline]
    pub(crate) fn transmit(&mut self, mut now: Instant, defer: Defer) -> bool {
        self.guarded(|engine| {
            let (endpoint, resources) = (&mut engine.endpoint, &mut engine.resources);
            let (start, mut has_sent) = (resources.sent, false);
            while resources.sent - start < PASS
                && !resources.network.is_backlogged()
                && endpoint.transmit(now, resources)
            {
                if !endpoint.has_work() {
                    has_sent = true;
                    break;
                }
                // Other QPs' acknowledgments do not wait for the whole pass.
                if !std::mem::replace(&mut has_sent, true) && resources.sent - start > 1 {
                    endpoint.transmit_control(now, defer, resources);
                }
                // A burst takes long enough to matter to the round trips measured from it.
                now = engine.clock.now();
            }
            endpoint.transmit_control(now, defer, resources);
            resources.network.flush(now);
            engine.settle();
            has_sent
        })
    }

    /// Sends the acknowledgments that have waited for a reply in vain.
    #[inline]
    pub(crate) fn pay_acks(&mut self, now: Instant) {
        self.acks_due = None;
        if self.endpoint.has_deferred() {
            self.endpoint.transmit_deferred(now, &mut self.resources);
            self.resources.network.flush(now);
        }
    }

    #[inline]
    pub(super) fn run_timers(&mut self, now: Instant) {
        if self.endpoint.deadline().is_some_and(|due| due <= now) {
            self.guarded(|engine| engine.endpoint.on_timer(now, &mut engine.resources));
            self.settle();
        }
        self.run_management_timer(now);
        self.resources.network.group.on_timer(now);
        if self.resources.network.inquirer.deadline().is_some_and(|due| due <= now) {
            self.run_inquiries(now);
        }
        if !self.resources.network.group.findings.is_empty() {
            self.hear_findings();
        }
        if self.resources.faults.deadline.is_some_and(|due| due <= now) {
            self.follow_rules(now);
        }
        self.reap_regions_if_due(now);
        self.resources.cqs.on_timer(now);
        self.lease.on_timer(now);
    }

    /// Runs `work`. If that panics, the device must not go on half deaf: every QP fails, and says why.
    #[inline]
    pub(super) fn guarded<R: Default>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|_| {
            self.on_panic();
            R::default()
        })
    }

    #[cold]
    fn on_panic(&mut self) {
        // The last packet may be half written.
        self.resources.network.discard();
        self.resources.pool = Default::default();
        self.endpoint.fail_all(self.clock.now(), Failure::Internal, &mut self.resources);
        self.settle();
    }
}
