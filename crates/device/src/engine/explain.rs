//! Acts on what QPs report, and says on standard error why something failed, since verbs returns only a number.

use veroce_proto::{Event, Failure, QpAttributes, QpId, QpState};
use veroce_wire::{Envelope, Protocol, Service};

use super::Engine;
use crate::net::NAT_HELP;
use crate::{EventKind, diagnostics};

/// This many ICRC failures in a row for one QP are not noise.
const ICRC_FAILURES: u32 = 8;
const OVERRUN_HELP: &str =
    "poll more often, or make the completion queue as deep as all the queues that feed it";

impl Engine {
    /// Acts on what QPs have reported.
    #[inline]
    pub(crate) fn settle(&mut self) {
        while let Some(key) = self.resources.overruns.pop() {
            self.on_overrun(key);
        }
        if !self.resources.events.is_empty() {
            for (key, event) in std::mem::take(&mut self.resources.events) {
                self.on_event(key, event);
            }
        }
    }

    /// A QP that went on would take messages of which its program never hears.
    #[cold]
    fn on_overrun(&mut self, key: QpId) {
        if self.endpoint.qp(key).state() != QpState::Error {
            self.check(|checker, engine| checker.on_overrun(engine, key));
            _ = self.endpoint.modify(
                self.clock.now(),
                key,
                &QpAttributes::to(QpState::Error),
                &mut self.resources,
            );
            let (qp, entry) = self.endpoint.attached_mut(key);
            entry.failure =
                Some(format!("QP {} lost a completion to a full queue\nhelp: {OVERRUN_HELP}", qp.qpn()));
            entry.report(EventKind::QpFatal);
        }
    }

    #[cold]
    fn on_event(&mut self, key: QpId, event: Event) {
        let kind = match event {
            Event::Established => Some(EventKind::Established),
            Event::Drained => Some(EventKind::SendQueueDrained),
            Event::LastReceiveTaken => Some(EventKind::LastReceiveTaken),
            Event::PeerSilent => {
                self.on_silent_qp(key);
                None
            }
            Event::Dropped(cause) if !self.explained.contains(cause.help()) => {
                let text = format!("QP {} {cause}, and dropped it", self.endpoint.qp(key).qpn());
                self.explain_qp(key, &text, cause.help());
                None
            }
            Event::Failed(failure) => {
                self.on_failure(key, failure);
                self.check(|checker, engine| checker.on_failure(engine, key, failure));
                // The other failures are reported by the completion of the request that met them.
                match failure {
                    Failure::RemoteAccess(_) | Failure::ImmediateAccess(_) => {
                        Some(EventKind::AccessViolation)
                    }
                    Failure::InvalidRequest(_) | Failure::UnknownXrcSrq(_) => Some(EventKind::InvalidRequest),
                    Failure::Internal => Some(EventKind::QpFatal),
                    _ => None,
                }
            }
            _ => None,
        };
        kind.into_iter().for_each(|kind| self.endpoint.attached(key).report(kind));
    }

    /// Why a QP's peer is silent, and the remedy, if anything is known.
    fn diagnose(&mut self, key: QpId) -> Option<(String, String)> {
        let (qp, entry) = self.endpoint.attached_mut(key);
        let (envelope, counters) = (*qp.envelope(), qp.counters());
        if entry.icrc_failures > 0 && counters.packets_received == 0 {
            return Some(("its answers fail their ICRC".to_owned(), NAT_HELP.to_owned()));
        }
        if counters.dropped_protocol > 0 {
            return Some((
                format!("it does not speak {}", envelope.protocol),
                protocol_help(other_than(envelope.protocol)),
            ));
        }
        let diagnosis = self.diagnose_path(key)?;
        Some((diagnosis.to_string(), diagnosis.help().to_owned()))
    }

    fn on_failure(&mut self, key: QpId, failure: Failure) {
        let qp = self.endpoint.qp(key);
        let (qpn, peer, protocol) = (qp.qpn(), qp.envelope().destination, qp.envelope().protocol);
        let (text, help) = match failure {
            Failure::RetriesExceeded(waited) => {
                let unknown = || {
                    (
                        "it does not answer".to_owned(),
                        format!("{}, and both use --protocol {}", failure.help(), protocol.name()),
                    )
                };
                let (cause, help) = self.diagnose(key).unwrap_or_else(unknown);
                (format!("QP {qpn} gave up on {peer} after {:.2} s: {cause}", waited.as_secs_f64()), help)
            }
            _ => (format!("QP {qpn} {failure}"), failure.help().to_owned()),
        };
        self.explain_qp(key, &text, &help);
        self.endpoint.attached_mut(key).1.failure = Some(format!("{text}\nhelp: {help}"));
    }

    pub(super) fn on_icrc_failure(&mut self, key: QpId, envelope: &Envelope) {
        let (qp, entry) = self.endpoint.attached_mut(key);
        entry.icrc_failures = entry.icrc_failures.saturating_add(1);
        if entry.icrc_failures == ICRC_FAILURES && qp.counters().packets_received == 0 {
            let text = format!("QP {}: every packet from {} fails its ICRC", qp.qpn(), envelope.source);
            self.explain_qp(key, &text, NAT_HELP);
        } else if entry.icrc_failures == 1
            && qp.counters().packets_received == 0
            && qp.spec().service == Service::Uc
        {
            // Its peer waits for no answer, and so will never ask.
            self.survey_path(key);
        }
    }

    pub(super) fn on_other_protocol(&mut self, key: QpId, envelope: &Envelope) {
        let qp = self.endpoint.qp(key);
        if envelope.protocol != qp.envelope().protocol
            && qp.counters().dropped_protocol == 1
            && qp.counters().packets_received == 0
        {
            let (ours, theirs) = (qp.envelope().protocol, envelope.protocol);
            let text =
                format!("QP {} speaks {ours}, and its peer {} speaks {theirs}", qp.qpn(), envelope.source);
            self.explain_qp(key, &text, &protocol_help(theirs));
        }
    }

    /// Prints an explanation, unless one with the same remedy has been printed: a thousand QPs fail together.
    pub(super) fn explain(&mut self, is_quiet: bool, text: &str, help: &str) {
        if self.explained.insert(help.to_owned()) {
            diagnostics::report_under_lock(&format!("{text}\nhelp: {help}"), is_quiet);
        }
    }

    fn explain_qp(&mut self, key: QpId, text: &str, help: &str) {
        self.explain(self.endpoint.qp(key).settings().quiet, text, help);
    }
}

fn other_than(protocol: Protocol) -> Protocol {
    if protocol == Protocol::RoceV2 { Protocol::Veroce } else { Protocol::RoceV2 }
}

fn protocol_help(theirs: Protocol) -> String {
    format!("both ends must use one protocol: run this one with --protocol {}", theirs.name())
}
