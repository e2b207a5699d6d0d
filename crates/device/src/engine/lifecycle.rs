//! Making, changing and destroying QPs, and retiring regions.

use std::sync::Arc;

use veroce_proto::{Key, Qp, QpAttributes, QpSpec, QpState, Route, Settings};
use veroce_wire::{Protocol, Qpn};

use super::Engine;
use super::host::Attachments;
use super::ipv4_id::IdTrust;
use super::qps::QpEntry;
use super::queues::Reporter;
use crate::{Error, EventKind};

impl Engine {
    /// `attached` is given the QP's number here.
    pub(crate) fn create_qp(
        &mut self,
        spec: &QpSpec,
        settings: &Arc<Settings>,
        mut attached: Attachments,
        reporter: Reporter,
    ) -> Result<(usize, Qpn), Error> {
        let qpn = self.qps.unused_number(self.resources.network.slot())?;
        attached.user.qpn = qpn;
        let settings = changed(settings, &self.overrides)?;
        if settings.impair != self.settings.impair {
            self.resources.network.set_impairment(Some(qpn), settings.impair);
        }
        Ok((self.qps.insert(QpEntry::new(Qp::new(qpn, spec, settings), attached, reporter)), qpn))
    }

    pub(crate) fn modify_qp(&mut self, key: usize, changes: &QpAttributes) -> Result<(), Error> {
        let mut changes = *changes;
        // A program may connect through the CM and yet move its QP itself, in attributes that name no protocol.
        if let (None, Some(route), Some(peer)) = (changes.protocol, changes.route, changes.peer) {
            changes.protocol = self.agent.cm.agreed_protocol(route.destination, peer);
        }
        let active = self.active_mtu(self.qps.all[key].qp.settings());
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
        let entry = &mut self.qps.all[key];
        if entry.qp.spec().service == veroce_wire::Service::Ud && entry.qp.settings().mtu != active {
            let mut settings = Settings::clone(entry.qp.settings());
            settings.mtu = active;
            entry.qp.configure(Arc::new(settings));
        }
        changes.protocol = changes.protocol.filter(|_| entry.qp.spec().service == veroce_wire::Service::Rc);
        // Packets that are waiting in a socket belong to the QP's old life, and its next may reuse their PSNs.
        if changes.state == Some(QpState::Reset) {
            const MOST_READS: usize = 16;
            _ = (0..MOST_READS).any(|_| self.receive(now, true).packets == 0);
        }
        // What was posted before the change goes out before it.
        self.flush_posts(now);
        let entry = &mut self.qps.all[key];
        let (qp, mut host) = entry.split(now, &mut self.resources);
        qp.modify(now, &changes, &mut host)?;
        if qp.state() == QpState::Reset {
            (entry.failure, entry.next_retry, entry.ids, entry.icrc_failures) =
                (None, None, IdTrust::default(), 0);
            // As on cards: a program that reuses the QP must not meet the flushes of its former life.
            let Attachments { user, send_cq, receive_cq, .. } = entry.attached;
            for cq in [send_cq, receive_cq] {
                self.resources.cqs.all[cq].entries.retain(|completion| completion.qpn != user.qpn);
            }
        }
        if entry.qp.state() == QpState::Reset {
            self.leave_peer(key);
        } else if let (Some(route), Some(peer), None) = (changes.route, changes.peer, &entry.share) {
            entry.share = Some(self.peers.join(key, route.destination, peer));
        }
        self.settle(key);
        self.qps.make_ready(key);
        self.flush_posts(now);
        Ok(())
    }

    fn leave_peer(&mut self, key: usize) {
        let next = self.qps.all[key].share.take().and_then(|share| self.peers.leave(share));
        next.into_iter().for_each(|next| self.qps.make_ready(next));
    }

    pub(crate) fn check_route(&mut self, route: &Route) -> Result<(), Error> {
        if !self.interface.addresses().contains(&route.source) {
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

    pub(crate) fn destroy_qp(&mut self, key: usize) {
        let now = self.clock.now();
        self.flush_posts(now);
        self.detach_from(key, |_| true);
        self.leave_peer(key);
        let mut entry = self.qps.remove(key);
        let (qp, mut host) = entry.split(now, &mut self.resources);
        _ = qp.modify(now, &QpAttributes::to(QpState::Reset), &mut host);
        self.resources.network.flush(now);
        self.resources.events.clear();
        self.resources.has_lost_completion = false;
        let qpn = entry.qp.qpn();
        if entry.qp.settings().impair != self.settings.impair {
            self.resources.network.forget(qpn);
        }
        self.resources.keys.forget_qp(qpn);
        self.departed += entry.qp.counters();
        entry.reporter.withdraw(EventKind::is_about_qp);
        self.reap_regions();
    }

    /// Closes a region to peers now, and frees it once no request of ours names it.
    pub(crate) fn retire_region(&mut self, lkey: u32) {
        self.resources.keys.revoke(lkey);
        self.retired.push(lkey);
        self.reap_regions();
    }

    pub(crate) fn reap_regions(&mut self) {
        let resources = &mut self.resources;
        self.retired.retain(|lkey| {
            let mut shared =
                resources.srqs.iter().flat_map(|(_, srq)| &srq.requests).flat_map(|request| request.sges());
            let is_used = shared.any(|sge| sge.lkey == *lkey)
                || self.qps.all.iter().any(|(_, entry)| entry.qp.uses_key(*lkey));
            if !is_used {
                resources.keys.remove(*lkey);
            }
            is_used
        });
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
        let keys: Vec<usize> =
            match qpn {
                Some(qpn) => vec![self.qps.find(qpn).ok_or_else(|| {
                    Error::invalid(format!("there is no QP {qpn}; `veroce stat` lists them"))
                })?],
                None => self.qps.all.iter().map(|(key, _)| key).collect(),
            };
        if qpn.is_none() {
            if device.impair != self.settings.impair {
                self.resources.network.set_impairment(None, device.impair);
            }
            self.settings = device;
            self.overrides.retain(|(name, _)| changes.iter().all(|(changed, _)| changed != name));
            self.overrides.extend_from_slice(changes);
        }
        for key in keys {
            let qp = &mut self.qps.all[key].qp;
            qp.configure(changed(qp.settings(), changes)?);
            if qp.settings().impair == self.settings.impair {
                self.resources.network.forget(qp.qpn());
            } else {
                self.resources.network.set_impairment(Some(qp.qpn()), qp.settings().impair);
            }
            self.qps.make_ready(key);
        }
        Ok(())
    }

    /// Sends what is posted or owed, and acknowledges everything, for a process that is about to end.
    pub(crate) fn say_farewell(&mut self) {
        let now = self.clock.now();
        self.flush_posts(now);
        for (_, entry) in &mut self.qps.all {
            let (qp, mut host) = entry.split(now, &mut self.resources);
            qp.say_farewell(now, &mut host);
        }
        self.resources.network.flush(now);
        self.end_connections();
        // Packets that an impairment delays would otherwise die with the process.
        let patience = now + std::time::Duration::from_secs(1);
        while let Some(due) = self.resources.network.deadline().filter(|due| *due < patience) {
            std::thread::sleep(due - self.clock.now());
            self.resources.network.flush(self.clock.now());
        }
    }
}

fn changed(settings: &Arc<Settings>, changes: &[(String, String)]) -> Result<Arc<Settings>, Error> {
    let mut settings = Arc::clone(settings);
    changes.iter().try_for_each(|(name, value)| Arc::make_mut(&mut settings).set(name, value))?;
    Ok(settings)
}
