//! How a QP moves between its states: because the program asks, or because something has failed.

use std::sync::Arc;

use veroce_wire::Service;

use super::transport::Transport;
use super::{Cx, Link, Qp};
use crate::{Event, Failure, Host, Instant, ModifyError, Payload, Peering, QpAttributes, QpState, Status};

/// Nothing resends the last acknowledgment of a QP that is going, so it goes out this often, on as many paths.
const FAREWELL_COPIES: usize = 3;

impl Qp {
    /// Takes a new RC or UC QP to RTS.
    pub fn connect(
        &mut self,
        now: Instant,
        peering: &Peering,
        host: &mut impl Host,
    ) -> Result<(), ModifyError> {
        peering.steps(self.spec.service).iter().try_for_each(|step| self.modify(now, step, host))
    }

    /// Changes its state or its attributes. An error changes nothing. Move a QP to reset before dropping it, so
    /// that its last acknowledgment goes out and its buffers go back to the pool.
    pub fn modify(
        &mut self,
        now: Instant,
        changes: &QpAttributes,
        host: &mut impl Host,
    ) -> Result<(), ModifyError> {
        let (from, to) = (self.state, changes.check(self.spec.service, self.state)?);
        if to == QpState::Reset {
            self.say_farewell(now, host);
            self.transport.close(host);
            let fresh = Self::new(self.qpn(), &self.spec, Arc::clone(&self.link.settings));
            *self = Self { counters: self.counters, ..fresh };
            return Ok(());
        }
        if to == QpState::Error {
            self.close(now, None, host);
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
        self.settle(now, Ok(()), host);
        Ok(())
    }

    /// Acknowledges all that it has taken, for a QP or a process that is about to go.
    pub fn say_farewell(&mut self, now: Instant, host: &mut impl Host) {
        let cx = cx!(self, now, host);
        let acks = self.transport.last_acks(cx, None);
        for ack in acks.iter().flatten().chain(self.last_ack.as_deref()) {
            for copy in 0..FAREWELL_COPIES {
                cx.send(cx.link.port(copy % cx.link.path_count()), ack, Payload::NONE);
            }
        }
    }

    #[inline]
    pub(super) fn settle(&mut self, now: Instant, outcome: Result<(), Failure>, host: &mut impl Host) {
        match outcome {
            Err(failure) => self.fail(now, failure, host),
            Ok(()) if self.awaited_event == Some(Event::Drained) && !self.is_draining() => {
                self.awaited_event = None;
                host.notify(Event::Drained);
            }
            Ok(()) => {}
        }
    }

    #[cold]
    fn fail(&mut self, now: Instant, failure: Failure, host: &mut impl Host) {
        host.notify(Event::Failed(failure));
        if self.spec.service != Service::Rc && !failure.is_responders() {
            (self.state, self.queues.sends.is_open) = (QpState::SendError, false);
            return self.queues.sends.flush(cx!(self, now, host), Some(failure));
        }
        self.close(now, Some(failure), host);
    }

    /// Enters the error state.
    fn close(&mut self, now: Instant, failure: Option<Failure>, host: &mut impl Host) {
        if std::mem::replace(&mut self.state, QpState::Error) == QpState::Error {
            return;
        }
        let (responders, requesters) =
            (failure.filter(Failure::is_responders), failure.filter(|failure| !failure.is_responders()));
        let cx = cx!(self, now, host);
        let acks = self.transport.last_acks(cx, responders.map(|failure| failure.nak()));
        acks.iter().flatten().for_each(|ack| cx.send(cx.link.envelope.source_port, ack, Payload::NONE));
        self.last_ack = acks[0].map(Box::new);
        self.transport.close(cx.host);
        self.awaited_event = None;
        self.queues.sends.is_open = false;
        self.queues.sends.flush(cx, requesters);
        self.queues.receives.flush(cx, responders.map_or(Status::Flushed, |failure| failure.status()));
        if self.spec.shared_receive {
            host.notify(Event::LastReceiveTaken);
        }
    }
}
