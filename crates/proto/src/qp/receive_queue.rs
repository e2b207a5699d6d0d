//! The receive requests that a QP holds: all that were posted to it, or those claimed from a shared queue.
//! They complete in order. An XRC target has such a queue for each shared receive queue, and turns from one to another.

use std::collections::{BTreeMap, VecDeque};

use veroce_wire::{Header, Kind, RqMsn, Service};

use super::access::{self, Places, Refusal};
use super::{Cx, paging};
use crate::{
    Completed, Completion, DatagramSource, Failure, Host, MAX_MESSAGE, PostError, QpSpec, ReceiveRequest,
    Status, Violation,
};

/// The most requests that one QP may claim from a shared queue for messages that are not yet complete.
const MAX_CLAIMED: usize = 256;

#[derive(Debug)]
pub(super) struct ReceiveQueue {
    requests: VecDeque<ReceiveRequest>,
    /// The RQMSN of the oldest request.
    pub msn: RqMsn,
    xrc: Option<Box<XrcQueues>>,
    depth: u32,
    max_sges: u32,
    is_shared: bool,
}

/// RQMSNs count for each shared receive queue apart, so a packet finds its request whatever is missing before it.
#[derive(Debug, Default)]
struct XrcQueues {
    /// The shared receive queue that `requests` and `msn` are of.
    current: u32,
    others: BTreeMap<u32, (VecDeque<ReceiveRequest>, RqMsn)>,
}

impl ReceiveQueue {
    pub fn new(spec: &QpSpec) -> Self {
        let max_sges = spec.receive_sges.min(crate::MAX_SGES);
        Self {
            requests: VecDeque::new(),
            msn: RqMsn::new(0),
            xrc: (spec.service == Service::Xrc).then(Box::default),
            depth: spec.receive_depth,
            max_sges,
            is_shared: spec.shared_receive,
        }
    }

    /// Numbers requests as if `messages` had gone before. Those of XRC always count from 0.
    pub fn number_from(&mut self, messages: u32) {
        self.msn = RqMsn::new(if self.xrc.is_some() { 0 } else { messages });
    }

    /// On XRC, turns itself and the host to this shared receive queue.
    #[inline]
    pub fn select(&mut self, cx: &mut Cx<'_, impl Host>, xrc_srq: u32) -> Result<(), Failure> {
        let Some(xrc) = &mut self.xrc else { return Ok(()) };
        access::select_xrc_srq(cx, xrc_srq)?;
        if xrc.current != xrc_srq {
            let (requests, msn) = xrc.others.remove(&xrc_srq).unwrap_or_default();
            let left =
                (std::mem::replace(&mut self.requests, requests), std::mem::replace(&mut self.msn, msn));
            xrc.others.insert(std::mem::replace(&mut xrc.current, xrc_srq), left);
        }
        Ok(())
    }

    /// Whether `select` would leave it as it is.
    #[inline]
    pub fn is_at(&self, xrc_srq: u32) -> bool {
        self.xrc.as_ref().is_none_or(|xrc| xrc.current == xrc_srq)
    }

    /// What `msn` would be after `select`.
    #[inline]
    pub fn msn_of(&self, xrc_srq: u32) -> RqMsn {
        match &self.xrc {
            Some(xrc) if xrc.current != xrc_srq => {
                xrc.others.get(&xrc_srq).map_or(RqMsn::new(0), |other| other.1)
            }
            _ => self.msn,
        }
    }

    pub fn holds_any_of(&self, xrc_srq: u32) -> bool {
        self.xrc.as_ref().is_some_and(|xrc| match xrc.others.get(&xrc_srq) {
            Some((requests, _)) => !requests.is_empty(),
            None => xrc.current == xrc_srq && !self.requests.is_empty(),
        })
    }

    #[inline]
    pub fn post(&mut self, request: ReceiveRequest) -> Result<(), PostError> {
        match request.sges.len() {
            _ if self.xrc.is_some() => {
                Err(PostError::Invalid("an XRC QP has no receive queue; post to an XRC SRQ"))
            }
            _ if self.is_shared => {
                Err(PostError::Invalid("this QP takes its receive requests from a shared queue"))
            }
            count if count > self.max_sges as usize => Err(PostError::TooManySges(count, self.max_sges)),
            _ if self.requests.len() >= self.depth as usize => Err(PostError::Full(self.depth)),
            _ => {
                self.requests.push_back(request);
                Ok(())
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &ReceiveRequest> {
        let others = self.xrc.iter().flat_map(|xrc| xrc.others.values()).flat_map(|(requests, _)| requests);
        self.requests.iter().chain(others)
    }

    /// Makes sure of the request that is `ahead` after the oldest.
    #[inline]
    pub fn claim(&mut self, host: &mut impl Host, ahead: usize) -> Result<&ReceiveRequest, Refusal> {
        while self.is_shared && self.requests.len() <= ahead {
            if ahead >= MAX_CLAIMED {
                return Err(Refusal::Busy);
            }
            self.requests.push_back(host.take_shared_receive().ok_or(Refusal::NotReady)?);
        }
        self.requests.get(ahead).ok_or(Refusal::NotReady)
    }

    /// Finds where `len` bytes at `offset` of a message go.
    #[inline]
    pub fn locate<H: Host>(
        &mut self,
        host: &mut H,
        ahead: usize,
        (offset, len): (u64, usize),
        places: &mut Places,
    ) -> Result<(), Refusal> {
        let sges = &self.claim(host, ahead)?.sges;
        let (end, room) = (offset + len as u64, access::total_len(sges).min(MAX_MESSAGE.into()));
        if end > room {
            return Err(Failure::ReceiveTooShort(end, room).into());
        }
        let awaits = |host: &mut H, len| {
            paging::local_awaits(host, H::locate_receive, (sges, (offset as u32, len)), true)
        };
        if host.pages_on_demand() && awaits(host, len as u32) {
            // A message's length is not known before its end, and the buffer may be far longer.
            awaits(host, (offset as u32).min(paging::READ_AHEAD));
            return Err(Refusal::Paging);
        }
        let find = |key, address, len| host.locate_receive(key, address, len);
        let found = access::locate_by(find, sges, (offset as u32, len as u32), places);
        Ok(found.map_err(Failure::ReceiveMemory)?)
    }

    /// Completes the oldest request, for the message of `len` bytes that `last` ends.
    #[inline]
    pub fn complete(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        last: &Header,
        len: u32,
        source: Option<DatagramSource>,
    ) -> Result<(), Failure> {
        let opcode = last.bth.opcode;
        let invalidated = opcode.invalidates().then_some(last.immediate);
        if let Some(key) = invalidated {
            cx.host
                .invalidate(key)
                .map_err(|fault| Failure::RemoteAccess(Violation { key, address: 0, len: 0, fault }))?;
        }
        let request =
            self.requests.pop_front().ok_or(Failure::InvalidRequest("its RQMSN is out of order"))?;
        self.msn += 1;
        let completed =
            if opcode.kind() == Kind::Write { Completed::ReceiveWrite } else { Completed::Receive };
        cx.host.complete(Completion {
            len,
            immediate: opcode.has_immediate().then_some(last.immediate),
            invalidated,
            source,
            solicited: last.bth.solicited,
            ..Completion::new(request.id, completed, Status::Success, cx.link.qpn, cx.now)
        });
        Ok(())
    }

    /// Ends every request: the oldest with `first`, and the others as flushed.
    pub fn flush(&mut self, cx: &mut Cx<'_, impl Host>, mut first: Status) {
        let mut end = |xrc_srq: u32, requests: &mut VecDeque<ReceiveRequest>| {
            let mut status = std::mem::replace(&mut first, Status::Flushed);
            let has_queue = access::select_xrc_srq(cx, xrc_srq).is_ok();
            for request in requests.drain(..).filter(|_| has_queue) {
                cx.host.complete(Completion::new(
                    request.id,
                    Completed::Receive,
                    status,
                    cx.link.qpn,
                    cx.now,
                ));
                status = Status::Flushed;
            }
        };
        end(self.xrc.as_ref().map_or(0, |xrc| xrc.current), &mut self.requests);
        for (xrc_srq, (requests, _)) in self.xrc.iter_mut().flat_map(|xrc| &mut xrc.others) {
            end(*xrc_srq, requests);
        }
    }
}
