//! Which UD QPs are attached to which multicast groups. Each of them gets every datagram to the group.

use std::net::IpAddr;

use veroce_proto::{Datapath, Incoming, Instant, QpId};
use veroce_wire::{Protocol, Service};

use super::Engine;
use crate::net::Membership;
use crate::{Error, NetError, limits};

impl Engine {
    pub(super) fn check_multicast(&self) -> Result<(), Error> {
        if self.resources.network.is_sealed() {
            return Err(
                NetError::CannotSeal { what: "multicast", instead: "send to each peer by itself" }.into()
            );
        }
        if self.settings.datapath == Datapath::Udp && self.settings.protocol != Protocol::RoceV1 {
            return Ok(());
        }
        Err(Error::invalid("multicast needs the UDP datapath, which RoCEv1 cannot use"))
    }

    /// Returns false, and does nothing, if the group is new and must be given a membership.
    pub(crate) fn attach(
        &mut self,
        key: QpId,
        group: IpAddr,
        membership: &mut Option<Membership>,
    ) -> Result<bool, Error> {
        self.check_multicast()?;
        if self.endpoint.qp(key).spec().service != Service::Ud || !group.is_multicast() {
            return Err(Error::invalid("only a UD QP can be attached, and only to an IP multicast address"));
        }
        if !self.groups.contains_key(&group) {
            limits::make_room("multicast groups", self.groups.len(), limits::MAX_GROUPS)?;
            let Some(membership) = membership.take() else { return Ok(false) };
            self.resources.network.join(membership)?;
        }
        let members = self.groups.entry(group).or_default();
        if !members.contains(&key) {
            members.push(key);
        }
        Ok(true)
    }

    pub(crate) fn detach(&mut self, key: QpId, group: IpAddr) -> Result<(), Error> {
        if !self.groups.get(&group).is_some_and(|members| members.contains(&key)) {
            return Err(Error::invalid(format!("the QP is not attached to {group}")));
        }
        self.detach_from(key, |other| other == group);
        Ok(())
    }

    pub(super) fn detach_from(&mut self, key: QpId, is_chosen: impl Fn(IpAddr) -> bool) {
        self.groups.retain(|&group, members| {
            members.retain(|&member| member != key || !is_chosen(group));
            if members.is_empty() {
                self.resources.network.leave(group);
            }
            !members.is_empty()
        });
    }

    pub(super) fn receive_multicast(&mut self, now: Instant, packet: &Incoming<'_>) {
        let member = |engine: &Self, index: usize| {
            engine.groups.get(&packet.envelope.destination)?.get(index).copied()
        };
        for index in 0.. {
            let Some(key) = member(self, index) else { break };
            self.deliver(now, key, packet);
            self.settle();
        }
    }
}
