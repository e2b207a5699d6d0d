//! XRC's objects as the engine holds them: numbered shared receive queues, and targets that several handles have open.

use veroce_proto::{Mtu, QpAttributes, QpId, QpState};
use veroce_wire::{Header, Protocol, Qpn, Service};

use super::{DomainId, Engine, Reporter};
use crate::{Error, EventKind};

/// What a shared receive queue has if XRC requests can name it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct XrcSrq {
    /// The process's slot, then 16 bits of key. So another process's number never names a queue here.
    pub number: u32,
    pub xrc_domain: DomainId,
    /// The protection domain of its buffers, and of the rkeys in requests that name it.
    pub domain: DomainId,
    pub cq: usize,
}

impl XrcSrq {
    #[inline]
    pub fn key_of(number: u32) -> usize {
        usize::from(number as u16)
    }
}

impl Engine {
    /// Lets the targets of an XRC domain reach a shared receive queue, and returns its number.
    pub(crate) fn add_to_xrc_domain(
        &mut self,
        key: usize,
        xrc_domain: DomainId,
        domain: DomainId,
        cq: usize,
    ) -> u32 {
        let number = u32::from(self.resources.network.slot()) << u16::BITS | key as u32;
        self.resources.srqs[key].xrc = Some(XrcSrq { number, xrc_domain, domain, cq });
        number
    }

    /// Fails the targets that are part way through a message to a queue that is about to go.
    pub(crate) fn abandon_xrc_srq(&mut self, number: u32) {
        let holders: Vec<QpId> =
            self.endpoint.qps().filter(|(_, qp)| qp.holds_receives_of(number)).map(|(key, _)| key).collect();
        for key in holders {
            _ = self.modify_qp(key, &QpAttributes::to(QpState::Error), None);
            let (qp, entry) = self.endpoint.attached_mut(key);
            entry.failure = Some(format!(
                "QP {} was receiving into XRC SRQ {number:#08x} when that was destroyed\nhelp: stop the senders first",
                qp.qpn()
            ));
            entry.report(EventKind::QpFatal);
        }
    }

    /// The active MTU leaves room for RC's headers over IPv6, and those of one veRoCE XRC packet are a word longer.
    pub(super) fn check_xrc_mtu(&self, key: QpId, changes: &QpAttributes) -> Result<(), Error> {
        let (Some(mtu), Some(route), qp) = (changes.mtu, changes.route, self.endpoint.qp(key)) else {
            return Ok(());
        };
        let is_veroce = changes.protocol.unwrap_or(qp.settings().protocol) == Protocol::Veroce;
        let extra = (Header::MAX_LEN - Header::MAX_RC_LEN) as u32;
        let most = Mtu::for_link(self.resources.network.clear_mtu().saturating_sub(extra));
        if qp.spec().service == Service::Xrc && is_veroce && route.destination.is_ipv6() && mtu > most {
            return Err(Error::invalid(format!(
                "XRC's headers leave room for a path MTU of only {most}; use that, or raise the MTU of {}",
                self.interface.netdev()
            )));
        }
        Ok(())
    }

    /// Adds a handle to a target of this domain. Returns the QP, and the handle's key among its openers.
    pub(crate) fn open_xrc_target(
        &mut self,
        xrc_domain: DomainId,
        qpn: Qpn,
        reporter: Reporter,
    ) -> Result<(QpId, usize), Error> {
        let is_ours = |key: &QpId| self.endpoint.attached(*key).attached.xrc_domain == Some(xrc_domain);
        let key = self.numbers.find(qpn).filter(is_ours).ok_or_else(|| {
            Error::invalid(format!(
                "this process has no XRC target {qpn} in that domain\nhelp: veroce shares XRC domains only within a process, so give each process its own targets"
            ))
        })?;
        Ok((key, self.endpoint.attached_mut(key).1.openers.insert(reporter)))
    }

    /// Gives up an opener's handle on a QP, or its creator's. The QP goes with the last.
    pub(crate) fn close_qp(&mut self, key: QpId, opener: Option<usize>) {
        let entry = self.endpoint.attached_mut(key).1;
        let reporter = opener.map(|opener| entry.openers.remove(opener));
        entry.has_creator &= opener.is_some();
        reporter.as_ref().unwrap_or(&entry.reporter).withdraw(EventKind::is_about_qp);
        if !entry.has_creator && entry.openers.is_empty() {
            self.destroy_qp(key);
        }
    }
}
