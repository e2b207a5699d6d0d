//! How a QP moves between its states: because the program asks, or because something has failed.

use std::sync::Arc;

use veroce_wire::Service;

use super::transport::Transport;
use super::{Cx, Link, Qp};
use crate::peer::Peer;
use crate::{Event, Failure, Host, Instant, ModifyError, Payload, Pool, QpAttributes, QpState, Status};

/// Nothing resends the last acknowledgment of a QP that is going, so it goes out this often, on as many paths.
const FAREWELL_COPIES: usize = 3;

impl Qp {
    /// Changes its state or its attributes. An error changes nothing.
    pub(crate) fn modify(
        &mut self,
        now: Instant,
        changes: &QpAttributes,
        peer: &mut Peer,
        host: &mut impl Host,
    ) -> Result<(), ModifyError> {
        let (from, to) = (self.state, changes.check(&self.spec, self.state)?);
        if to == QpState::Reset {
            self.reset(now, peer, host);
            return Ok(());
        }
        if to == QpState::Error {
            self.close(now, None, peer, host);
            return Ok(());
        }
        // The protocol is fixed when the transport is made.
        let is_fixed = !matches!(from, QpState::Reset | QpState::Init);
        self.attributes
            .update(&QpAttributes { protocol: changes.protocol.filter(|_| !is_fixed), ..*changes });
        self.link =
            Link::new(self.link.qpn, self.spec.service, Arc::clone(&self.link.settings), &self.attributes);
        self.state = to;
        self.queues.sends.is_open = to == QpState::ReadyToSend;
        self.awaited_event = match (from, to) {
            (QpState::Init, QpState::ReadyToReceive) => {
                self.attributes.protocol = Some(self.link.envelope.protocol);
                self.transport =
                    Transport::new(&self.link, changes.receive_psn.unwrap_or_default(), self.messages_before);
                self.queues.receives.number_from(self.messages_before);
                (self.spec.service != Service::Ud).then_some(Event::Established)
            }
            (QpState::ReadyToReceive, QpState::ReadyToSend) => {
                let first = changes.send_psn.unwrap_or_default();
                self.queues.sends.number_from(first, self.messages_before);
                self.transport.begin_sending(first, self.messages_before);
                None
            }
            (QpState::ReadyToSend, QpState::Draining) => {
                (changes.notify_drained == Some(true)).then_some(Event::Drained)
            }
            (QpState::Draining, QpState::Draining) => self.awaited_event,
            _ => None,
        };
        self.settle(now, Ok(()), peer, host);
        Ok(())
    }

    /// Sends its last acknowledgment, and becomes as new but for its counters.
    pub(crate) fn reset(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        self.say_farewell(now, peer, host);
        self.release(peer, host.pool());
        let fresh = Self::new(self.qpn(), &self.spec, Arc::clone(&self.link.settings));
        *self = Self { counters: self.counters, ..fresh };
    }

    /// Gives back what it holds of the window and of the pool.
    pub(crate) fn release(&mut self, peer: &mut Peer, pool: &mut Pool) {
        self.transport.close(peer, pool);
        self.host_wait.take().into_iter().for_each(|wait| wait.release(pool));
    }

    /// Fails it, if it is in use, without a look at its transport, which may be in any state.
    pub(crate) fn abort(&mut self, now: Instant, failure: Failure, peer: &mut Peer, host: &mut impl Host) {
        (self.transport, self.host_wait) = (Transport::Closed, None);
        if !matches!(self.state, QpState::Reset | QpState::Error) {
            host.notify(Event::Failed(failure));
            self.close(now, None, peer, host);
        }
    }

    /// Acknowledges all that it has taken, for a QP or a process that is about to go.
    pub(crate) fn say_farewell(&mut self, now: Instant, peer: &mut Peer, host: &mut impl Host) {
        let cx = cx!(self, now, peer, host);
        let acks = self.transport.last_acks(cx, None);
        for ack in acks.iter().flatten().chain(self.last_ack.as_deref()) {
            for copy in 0..FAREWELL_COPIES {
                cx.send(cx.link.port(copy % cx.link.path_count()), ack, Payload::NONE);
            }
        }
    }

    #[inline]
    pub(super) fn settle(
        &mut self,
        now: Instant,
        outcome: Result<(), Failure>,
        peer: &mut Peer,
        host: &mut impl Host,
    ) {
        match outcome {
            Err(failure) => self.fail(now, failure, peer, host),
            Ok(()) if self.awaited_event == Some(Event::Drained) && !self.is_draining() => {
                self.awaited_event = None;
                host.notify(Event::Drained);
            }
            Ok(()) => {}
        }
    }

    #[cold]
    fn fail(&mut self, now: Instant, failure: Failure, peer: &mut Peer, host: &mut impl Host) {
        host.notify(Event::Failed(failure));
        if !self.spec.service.is_reliable() && !failure.is_responders() {
            (self.state, self.queues.sends.is_open) = (QpState::SendError, false);
            return self.queues.sends.flush(cx!(self, now, peer, host), Some(failure));
        }
        self.close(now, Some(failure), peer, host);
    }

    /// Enters the error state.
    fn close(&mut self, now: Instant, failure: Option<Failure>, peer: &mut Peer, host: &mut impl Host) {
        if std::mem::replace(&mut self.state, QpState::Error) == QpState::Error {
            return;
        }
        let (responders, requesters) =
            (failure.filter(Failure::is_responders), failure.filter(|failure| !failure.is_responders()));
        let cx = cx!(self, now, peer, host);
        let acks = self.transport.last_acks(cx, responders.map(|failure| failure.nak()));
        acks.iter().flatten().for_each(|ack| cx.send(cx.link.envelope.source_port, ack, Payload::NONE));
        self.last_ack = acks[0].map(Box::new);
        self.last_expected = self.transport.expected().unwrap_or_default();
        self.transport.close(cx.peer, cx.host.pool());
        self.host_wait.take().into_iter().for_each(|wait| wait.release(cx.host.pool()));
        self.awaited_event = None;
        self.queues.sends.is_open = false;
        self.queues.sends.flush(cx, requesters);
        self.queues.receives.flush(cx, responders.map_or(Status::Flushed, |failure| failure.status()));
        if self.spec.shared_receive {
            host.notify(Event::LastReceiveTaken);
        }
    }
}
