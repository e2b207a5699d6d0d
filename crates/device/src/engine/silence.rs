//! What to do about a peer that has fallen silent: ask why, wait for one that is only stopped, and name the cause.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use veroce_proto::{Instant, QpId, QpState};
use veroce_wire::cm::CommId;
use veroce_wire::{Envelope, Header, Qpn, icrc};

use super::Engine;
use crate::net::{Diagnosis, Finding, News, Subject, Target};

/// How long a handshake asks after its peer. One that is still unanswered then starts again.
const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(2);

/// Who waits for a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Waiter {
    Qp(QpId, Qpn),
    Handshake(CommId),
}

impl Engine {
    /// Inquiries go over UDP, even for RoCEv1.
    fn target_of(&self, key: QpId) -> Option<Target> {
        let qp = self.endpoint.qp(key);
        let Envelope { source, destination, .. } = *qp.envelope();
        let subject = Subject::Slot(qp.attributes().peer?.slot());
        Some(Target { source, destination, subject })
    }

    /// Half of a QP's patience is spent.
    pub(super) fn on_silent_qp(&mut self, key: QpId) {
        let qp = self.endpoint.qp(key);
        if let (Some(target), Some(patience), Some(mtu)) =
            (self.target_of(key), qp.patience(), qp.attributes().mtu)
        {
            self.waiters.entry(target).or_default().insert(Waiter::Qp(key, qp.qpn()));
            self.resources.network.inquirer.ask(self.clock.now(), target, mtu.bytes() as usize, patience);
        }
        self.resources.network.probe(self.clock.now(), qp.envelope());
    }

    /// Looks for NAT between a QP and its peer.
    pub(super) fn survey_path(&mut self, key: QpId) {
        if let Some(target) = self.target_of(key) {
            self.resources.network.inquirer.survey(self.clock.now(), target);
        }
    }

    pub(super) fn on_silent_handshake(
        &mut self,
        id: CommId,
        route: veroce_proto::cm::Route,
        peer: Option<CommId>,
    ) {
        let listener = Subject::Listener(veroce_wire::cm::ServiceId::new(route.space, route.remote.port()));
        let subject = peer.map_or(listener, |peer| Subject::Slot(peer.slot()));
        let target = Target { source: route.local.ip(), destination: route.remote.ip(), subject };
        self.waiters.entry(target).or_default().insert(Waiter::Handshake(id));
        self.resources.network.inquirer.ask(self.clock.now(), target, 0, HANDSHAKE_PATIENCE);
    }

    #[cold]
    pub(super) fn run_inquiries(&mut self, now: Instant) {
        let is_over = |waiters: &BTreeSet<Waiter>| !waiters.iter().any(|&waiter| self.is_waiting(waiter));
        let over: Vec<_> =
            self.waiters.iter().filter(|(_, it)| is_over(it)).map(|(&target, _)| target).collect();
        over.into_iter().for_each(|target| self.resources.network.inquirer.forget(target));
        for (target, news) in self.resources.network.run_inquiries(now) {
            match news {
                News::Stopped(patience) => self.excuse(target, now + patience),
                News::Translated(cause) => self.explain_path(target.destination, cause),
            }
        }
        self.waiters.retain(|target, _| self.resources.network.inquirer.is_asking(target));
    }

    fn is_waiting(&self, waiter: Waiter) -> bool {
        match waiter {
            Waiter::Qp(key, qpn) => {
                self.numbers.find(qpn) == Some(key)
                    && !matches!(self.endpoint.qp(key).state(), QpState::Reset | QpState::Error)
            }
            Waiter::Handshake(id) => self.agent.cm.is_waiting(id),
        }
    }

    fn excuse(&mut self, target: Target, until: Instant) {
        for &waiter in self.waiters.get(&target).into_iter().flatten() {
            match waiter {
                Waiter::Qp(key, _) if self.is_waiting(waiter) => self.endpoint.excuse(key, until),
                Waiter::Qp(..) => {}
                Waiter::Handshake(id) => self.agent.cm.excuse(id),
            }
        }
    }

    /// Says what peers have found to be wrong between them and us.
    #[cold]
    pub(super) fn hear_findings(&mut self) {
        for Finding { peer, cause, is_from_anyone } in self.resources.network.take_findings(self.clock.now())
        {
            let has_qp = || self.endpoint.qps().any(|(_, qp)| peer.contains(&qp.envelope().destination));
            if is_from_anyone || self.is_asking_about(peer[0]) || has_qp() {
                self.explain_path(peer[0], cause);
            }
        }
    }

    fn is_asking_about(&self, peer: IpAddr) -> bool {
        self.waiters.keys().any(|target| target.destination == peer)
    }

    pub(super) fn explain_path(&mut self, peer: IpAddr, cause: Diagnosis) {
        self.explain(self.settings.quiet, &format!("cannot work with {peer}: {cause}"), cause.help());
    }

    /// Whether the reason why a handshake with this peer has had no answer has been said.
    pub(crate) fn has_explained_silence(&self, peer: IpAddr) -> bool {
        let (now, network) = (self.clock.now(), &self.resources.network);
        let is_keys = network.mismatch(now, peer).is_some_and(|it| self.has_explained_keys(peer, it));
        is_keys || network.inquirer.has_found_nat(now, peer)
    }

    /// Why a QP's peer is silent, if anything is known.
    pub(super) fn diagnose_path(&mut self, key: QpId) -> Option<Diagnosis> {
        let (now, target) = (self.clock.now(), self.target_of(key));
        let told = target.and_then(|target| self.resources.network.conclude_inquiry(now, target));
        let qp = self.endpoint.qp(key);
        let Envelope { source, destination, .. } = *qp.envelope();
        let has_heard = qp.counters().packets_received + qp.counters().requests_completed > 0;
        let is_localhost =
            destination == std::net::Ipv4Addr::LOCALHOST || destination == std::net::Ipv6Addr::LOCALHOST;
        match (self.ask_network(key), told) {
            _ if self.endpoint.attached(key).is_unroutable => Some(Diagnosis::SourceIsLoopback),
            (seen @ Some(Diagnosis::MtuTooBig { .. } | Diagnosis::OtherProtocol | Diagnosis::Keys(_)), _) => {
                seen
            }
            _ if !has_heard && destination.is_loopback() && (is_localhost || !source.is_loopback()) => {
                Some(Diagnosis::PeerIsLoopback)
            }
            (_, Some(Diagnosis::Translated { .. } | Diagnosis::DropsLarge { .. })) => told,
            (seen, _) => seen.or(told),
        }
    }

    fn ask_network(&mut self, key: QpId) -> Option<Diagnosis> {
        let qp = self.endpoint.qp(key);
        let mtu = qp.attributes().mtu.map_or(0, |mtu| mtu.bytes() as usize);
        self.resources.network.diagnose(self.clock.now(), qp.envelope(), mtu + Header::MAX_RC_LEN + icrc::LEN)
    }
}

/// Whether a route leads from loopback to another host. It may ask the kernel.
pub(crate) fn is_unroutable_loopback(source: IpAddr, destination: IpAddr) -> bool {
    let is_local =
        || crate::cm::source_for((destination, 0).into()).is_ok_and(|from| from.ip() == destination);
    source.is_loopback() && !destination.is_loopback() && !is_local()
}
