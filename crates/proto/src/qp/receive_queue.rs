//! The receive requests that a QP holds: all that were posted to it, or those claimed from a shared queue.
//! They complete in order.

use std::collections::VecDeque;

use veroce_wire::{Header, Kind};

use super::Cx;
use super::access::{self, Places, Refusal};
use crate::{
    Completed, Completion, DatagramSource, Failure, Host, MAX_MESSAGE, PostError, QpSpec, ReceiveRequest,
    Status, Violation,
};

/// The most requests that one QP may claim from a shared queue for messages that are not yet complete.
const MAX_CLAIMED: usize = 256;

#[derive(Debug)]
pub(super) struct ReceiveQueue {
    requests: VecDeque<ReceiveRequest>,
    depth: u32,
    max_sges: u32,
    is_shared: bool,
}

impl ReceiveQueue {
    pub fn new(spec: &QpSpec) -> Self {
        let max_sges = spec.receive_sges.min(crate::MAX_SGES);
        Self {
            requests: VecDeque::new(),
            depth: spec.receive_depth,
            max_sges,
            is_shared: spec.shared_receive,
        }
    }

    #[inline]
    pub fn post(&mut self, request: ReceiveRequest) -> Result<(), PostError> {
        match request.sges.len() {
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
        self.requests.iter()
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
    pub fn locate(
        &mut self,
        host: &mut impl Host,
        ahead: usize,
        (offset, len): (u64, usize),
        places: &mut Places,
    ) -> Result<(), Refusal> {
        let sges = &self.claim(host, ahead)?.sges;
        let (end, room) = (offset + len as u64, access::total_len(sges).min(MAX_MESSAGE.into()));
        if end > room {
            return Err(Failure::ReceiveTooShort(end, room).into());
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
                .invalidate_for_peer(key)
                .map_err(|fault| Failure::RemoteAccess(Violation { key, address: 0, len: 0, fault }))?;
        }
        let request =
            self.requests.pop_front().ok_or(Failure::InvalidRequest("its RQMSN is out of order"))?;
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
        for request in self.requests.drain(..) {
            let status = std::mem::replace(&mut first, Status::Flushed);
            cx.host.complete(Completion::new(request.id, Completed::Receive, status, cx.link.qpn, cx.now));
        }
    }
}
