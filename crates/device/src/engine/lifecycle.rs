//! Making, changing and destroying QPs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use veroce_proto::{Key, Qp, QpAttributes, QpId, QpSpec, QpState, Route, Settings};
use veroce_wire::{Protocol, Qpn};

use super::Engine;
use super::host::Attachments;
use super::ipv4_id::IdTrust;
use super::qps::QpEntry;
use super::queues::Reporter;
use crate::net::Diagnosis;
use crate::{Error, EventKind, limits};

impl Engine {
    /// `attached` is given the QP's number here.
    pub(crate) fn create_qp(
        &mut self,
        spec: &QpSpec,
        settings: &Arc<Settings>,
        mut attached: Attachments,
        reporter: Reporter,
    ) -> Result<(QpId, Qpn), Error> {
        self.require_life()?;
        limits::make_room("QPs", self.kin.qps.load(Relaxed), limits::under(settings).qps)?;
        let qpn = self.numbers.unused()?;
        attached.user.qpn = qpn;
        let settings = changed(settings, &self.overrides)?;
        if settings.impair != self.settings.impair {
            self.resources.network.set_impairment(Some(qpn), settings.impair);
        }
        self.offer_rings(&settings);
        let key = self.endpoint.insert(Qp::new(qpn, spec, settings), QpEntry::new(attached, reporter));
        self.numbers.set(qpn, Some(key));
        self.kin.qps.fetch_add(1, Relaxed);
        self.check(|checker, engine| checker.on_create(engine, key));
        Ok((key, qpn))
    }

    /// `is_unroutable` says of a new route whether it leads from loopback to another host.
    pub(crate) fn modify_qp(
        &mut self,
        key: QpId,
        changes: &QpAttributes,
        is_unroutable: Option<bool>,
    ) -> Result<(), Error> {
        let mut changes = *changes;
        if matches!(changes.state, Some(QpState::Reset | QpState::Error)) {
            self.check(|checker, engine| checker.before_end(engine, key));
        } else {
            self.require_life()?;
        }
        // The transport has its own words for a depth that is over its own limit.
        let depth = changes.max_reads.max(changes.max_peer_reads).filter(|depth| *depth <= limits::MAX_READS);
        let most = limits::under(self.endpoint.qp(key).settings()).reads;
        limits::enforce("Reads and atomics in flight", depth.unwrap_or(0).into(), most)?;
        let active = self.active_mtu(self.endpoint.qp(key).settings());
        self.check_xrc_mtu(key, &changes)?;
        if let Some(mtu) = changes.mtu.filter(|mtu| *mtu > active) {
            return Err(Error::invalid(format!(
                "the path MTU of {mtu} is over the port's active MTU of {active}; use {active}, or raise the MTU of {}",
                self.interface.netdev()
            )));
        }
        if changes.route.is_some_and(|route| route.destination.is_multicast()) {
            return Err(Error::invalid("a connection cannot lead to a multicast group; use a UD QP"));
        }
        changes.route.iter().try_for_each(|route| self.check_route(route))?;
        if changes.protocol.is_some_and(|protocol| {
            (protocol == Protocol::RoceV1) != (self.settings.protocol == Protocol::RoceV1)
        }) {
            return Err(Error::invalid(
                "RoCEv1 cannot be mixed with other protocols on one device; use --protocol rocev1 at both ends",
            ));
        }
        // A datagram has no path MTU of its own, so the port's holds.
        let now = self.clock.now();
        let qp = self.endpoint.qp(key);
        changes.protocol = changes.protocol.filter(|_| qp.spec().service.is_reliable());
        if qp.spec().service == veroce_wire::Service::Ud && qp.settings().mtu != active {
            let mut settings = Settings::clone(qp.settings());
            settings.mtu = active;
            self.endpoint.configure(key, Arc::new(settings));
        }
        // Packets that are waiting in a socket belong to the QP's old life, and its next may reuse their PSNs.
        if changes.state == Some(QpState::Reset) {
            self.receive_all();
        }
        // What was posted before the change goes out before it.
        self.flush_posts(now);
        let was = self.endpoint.qp(key).state();
        self.endpoint.modify(now, key, &changes, &mut self.resources)?;
        self.choose_datapath(key, was);
        if let Some(peer) = changes.peer {
            self.resources.network.expect_peer(now, self.endpoint.qp(key).envelope(), peer.slot());
        }
        self.check(|checker, engine| checker.on_modify(engine, key, was));
        // Said now, since a QP that only answers would never time out.
        if let Some(route) = changes.route.filter(|_| is_unroutable == Some(true)) {
            self.explain_path(route.destination, Diagnosis::SourceIsLoopback);
        }
        let (qp, entry) = self.endpoint.attached_mut(key);
        entry.is_unroutable = is_unroutable.unwrap_or(entry.is_unroutable);
        if qp.state() == QpState::Reset {
            (entry.failure, entry.ids, entry.icrc_failures) = (None, IdTrust::default(), 0);
            // As on cards: a program that reuses the QP must not meet the flushes of its former life.
            let Attachments { user, send_cq, receive_cq, .. } = entry.attached;
            for cq in [send_cq, receive_cq] {
                self.resources.cqs.all[cq].entries.retain(|completion| completion.qpn != user.qpn);
            }
            self.forget_late(key);
        }
        self.settle();
        self.flush_posts(now);
        Ok(())
    }

    pub(crate) fn check_route(&mut self, route: &Route) -> Result<(), Error> {
        if !self.has_address(route.source) {
            return Err(Error::invalid(format!(
                "{} is not an address of {}; use one of its GIDs",
                route.source,
                self.interface.name()
            )));
        }
        if route.destination.is_multicast() {
            self.check_multicast()?;
        }
        if route.destination.is_unspecified() {
            return Err(Error::invalid(format!(
                "{} is not the address of one host; give the peer's GID",
                route.destination
            )));
        }
        if self.settings.protocol == veroce_wire::Protocol::RoceV1 {
            self.resources.network.check_segment(self.clock.now(), route.source, route.destination)?;
        }
        Ok(())
    }

    pub(crate) fn destroy_qp(&mut self, key: QpId) {
        let now = self.clock.now();
        self.flush_posts(now);
        self.detach_from(key, |_| true);
        self.settle();
        self.check(|checker, engine| checker.on_destroy(engine, key));
        self.forget_rules(key);
        let (qp, entry) = self.endpoint.remove(now, key, &mut self.resources);
        self.resources.network.flush(now);
        entry.attached.ring.into_iter().for_each(|ring| self.leave_ring(ring));
        let qpn = qp.qpn();
        self.numbers.set(qpn, None);
        self.kin.qps.fetch_sub(1, Relaxed);
        if qp.settings().impair != self.settings.impair {
            self.resources.network.forget(qpn);
        }
        self.resources.keys.forget_qp(qpn);
        self.departed += qp.counters();
        entry.reporter.withdraw(EventKind::is_about_qp);
        self.reap_regions();
    }

    /// Changes settings while the device runs: for one QP, or for all that it has and will have.
    pub(crate) fn configure(&mut self, qpn: Option<Qpn>, changes: &[(String, String)]) -> Result<(), Error> {
        for (name, _) in changes {
            let key = Key::named(name)?;
            if !key.live {
                return Err(Error::invalid(format!(
                    "`{}` cannot change while a program runs; set it when starting the program",
                    key.name
                )));
            }
        }
        let device = changed(&self.settings, changes)?;
        let keys: Vec<QpId> =
            match qpn {
                Some(qpn) => vec![self.numbers.find(qpn).ok_or_else(|| {
                    Error::invalid(format!("there is no QP {qpn}; `veroce stat` lists them"))
                })?],
                None => self.endpoint.qps().map(|(key, _)| key).collect(),
            };
        if changes.iter().any(|(name, _)| Key::named(name).is_ok_and(|key| key.name == "fail")) {
            self.change_rules(&device, qpn)?;
        }
        if qpn.is_none() {
            if device.impair != self.settings.impair {
                self.resources.network.set_impairment(None, device.impair);
            }
            self.settings = device;
            self.overrides.retain(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
            self.overrides.extend_from_slice(changes);
        }
        for key in keys {
            self.give_settings(key, changed(self.given_settings(key), changes)?);
            self.follow_rings();
            let qp = self.endpoint.qp(key);
            if qp.settings().impair == self.settings.impair {
                self.resources.network.forget(qp.qpn());
            } else {
                self.resources.network.set_impairment(Some(qp.qpn()), qp.settings().impair);
            }
        }
        Ok(())
    }

    /// Sends what is posted or owed, acknowledges everything, and ends every connection, as the kernel would for a
    /// process that exits.
    pub(crate) fn send_last_words(&mut self) {
        self.kin.is_ending = true;
        let now = self.clock.now();
        self.flush_posts(now);
        self.check(|checker, engine| checker.on_exit(engine));
        self.endpoint.say_farewell(now, &mut self.resources);
        self.resources.network.flush(now);
        self.manage(|agent, now, _| agent.release_all(now));
    }
}

fn changed(settings: &Arc<Settings>, changes: &[(String, String)]) -> Result<Arc<Settings>, Error> {
    let mut settings = Arc::clone(settings);
    changes.iter().try_for_each(|(name, value)| Arc::make_mut(&mut settings).set(name, value))?;
    Ok(settings)
}
