//! The send queue: requests start in order, are numbered as they start, and complete in order.

use std::collections::{BTreeMap, VecDeque};

use smallvec::SmallVec;
use veroce_wire::{Msn, Protocol, Psn, RqMsn, Service};

use super::access::{self, Places};
use super::request::{Local, Request};
use super::{Cx, Link, paging};
use crate::{
    Access, Completion, Data, Destination, Failure, Host, MAX_MESSAGE, MAX_READS, Operation, PostError,
    QpSpec, SendRequest, Status, Violation,
};

/// The requests whose pages are asked for together, so that a stream does not stop at each.
const PAGED_AHEAD: usize = 256;

#[derive(Debug)]
pub(super) struct SendQueue {
    requests: VecDeque<Request>,
    /// On a UD QP, one for each request.
    destinations: VecDeque<Destination>,
    spare_inline: Vec<Vec<u8>>,
    spec: QpSpec,
    /// The requests at the front that have their numbers.
    started: usize,
    /// The started Reads and atomics that still await a response.
    fetching: u32,
    /// Those, and the ones whose responses arrived beyond a hole. The responder keeps them all.
    unretired_fetches: u32,
    /// The started Sends with Invalidate.
    invalidating: u32,
    /// The requests that will make a completion.
    signaled: u32,
    next_psn: Psn,
    next_msn: Msn,
    next_rq_msn: RqMsn,
    /// On XRC, the same for each of the peer's shared receive queues.
    xrc_rq_msns: BTreeMap<u32, RqMsn>,
    /// The request that will fail once those before it are complete, and why.
    doomed: Option<(usize, Failure)>,
    /// Whether requests may start.
    pub is_open: bool,
    /// The next request starts only once the host has brought in its memory.
    pub awaits_pages: bool,
}

impl SendQueue {
    pub fn new(spec: &QpSpec) -> Self {
        Self {
            requests: VecDeque::new(),
            destinations: VecDeque::new(),
            spare_inline: Vec::new(),
            spec: QpSpec { send_sges: spec.send_sges.min(crate::MAX_SGES), ..*spec },
            started: 0,
            fetching: 0,
            unretired_fetches: 0,
            invalidating: 0,
            signaled: 0,
            next_psn: Psn::new(0),
            next_msn: Msn::new(1),
            next_rq_msn: RqMsn::new(0),
            xrc_rq_msns: BTreeMap::new(),
            doomed: None,
            is_open: false,
            awaits_pages: false,
        }
    }

    pub fn number_from(&mut self, psn: Psn, messages: u32) {
        (self.next_psn, self.next_msn, self.next_rq_msn) =
            (psn, Msn::new(1) + messages, RqMsn::new(messages));
    }

    /// The first PSN of the next request to start.
    pub fn next_psn(&self) -> Psn {
        self.next_psn
    }

    /// Checks a request, apart from whether there is room for it, and returns its bytes.
    #[inline]
    pub fn check(&self, request: &SendRequest<'_>) -> Result<u32, PostError> {
        let spec = &self.spec;
        let operation = &request.operation;
        let len = match request.data {
            _ if !operation.has_local_memory() => 0,
            Data::Gather(sges) if sges.len() > spec.send_sges as usize => {
                return Err(PostError::TooManySges(sges.len(), spec.send_sges));
            }
            Data::Gather(sges) => access::total_len(sges),
            Data::Inline(_) if operation.has_result() => {
                return Err(PostError::Invalid("a Read or an atomic cannot be inline"));
            }
            Data::Inline(bytes) if bytes.len() > spec.inline as usize => {
                return Err(PostError::TooMuchInline(bytes.len(), spec.inline));
            }
            Data::Inline(bytes) => bytes.len() as u64,
        };
        let is_atomic = operation.has_result() && !matches!(operation, Operation::Read(_));
        let is_send = matches!(operation, Operation::Send | Operation::SendWithImmediate(_));
        let needs_rc = operation.fetches() || matches!(operation, Operation::SendWithInvalidate(_));
        Err(PostError::Invalid(match spec.service {
            _ if len > MAX_MESSAGE.into() => return Err(PostError::TooLong(len)),
            Service::Ud if !is_send => "a UD QP can only Send",
            Service::Ud if request.destination.is_none() => "a datagram needs a destination",
            Service::Uc if needs_rc => "Reads, atomics, Flushes and Sends with Invalidate need an RC QP",
            Service::Xrc if spec.shared_receive => "an XRC target has no send queue",
            Service::Xrc if request.xrc_srq >> 24 != 0 => "the number of an XRC SRQ has 24 bits",
            _ => match operation {
                _ if is_atomic && len < 8 => "an atomic needs 8 bytes of local memory for its result",
                Operation::AtomicWrite(_) if len != 8 => "an Atomic Write needs exactly 8 bytes",
                Operation::Flush { placement, .. }
                    if placement.is_empty() || !Access::FLUSH.contains(*placement) =>
                {
                    "a Flush's placement is global, persistent or both"
                }
                _ => return Ok(if is_atomic && !spec.exact_atomics { 8 } else { len as u32 }),
            },
        }))
    }

    #[inline]
    pub fn post(&mut self, request: &SendRequest<'_>) -> Result<(), PostError> {
        let len = self.check(request)?;
        if self.room() == 0 {
            return Err(PostError::Full(self.spec.send_depth));
        }
        let local = match request.data {
            _ if !request.operation.has_local_memory() => Local::Gather(SmallVec::new()),
            Data::Gather(sges) => Local::Gather(SmallVec::from_slice(sges)),
            Data::Inline(bytes) => {
                let mut copy = self.spare_inline.pop().unwrap_or_default();
                copy.clear();
                copy.extend_from_slice(bytes);
                Local::Inline(copy)
            }
        };
        self.destinations.extend(request.destination.filter(|_| self.spec.service == Service::Ud));
        let signaled = request.signaled || self.spec.signal_all;
        self.signaled += u32::from(signaled);
        self.requests.push_back(Request {
            id: request.id,
            operation: request.operation,
            local,
            len,
            signaled,
            fence: request.fence,
            solicited: request.solicited,
            failure: request.failure,
            xrc_srq: request.xrc_srq,
            first_psn: Psn::default(),
            psns: 0,
            msn: Msn::default(),
            rq_msn: RqMsn::default(),
            awaited: 0,
        });
        Ok(())
    }

    #[inline]
    pub fn room(&self) -> u32 {
        self.spec.send_depth - self.requests.len() as u32
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Request> {
        self.requests.iter()
    }

    #[inline]
    pub fn started(&self) -> usize {
        self.started
    }

    /// The started request at `position`.
    #[inline]
    pub fn get(&self, position: usize) -> Option<&Request> {
        self.requests.get(position).filter(|_| position < self.started)
    }

    /// Where the oldest request goes, on a UD QP.
    pub fn destination(&self) -> Option<&Destination> {
        self.destinations.front()
    }

    /// The position of the started request with this MSN.
    #[inline]
    pub fn position_of(&self, msn: Msn) -> Option<usize> {
        Some(msn.distance_from(self.get(0)?.msn) as usize).filter(|position| *position < self.started)
    }

    /// The position of the started request that has this PSN.
    pub fn position_holding(&self, psn: Psn) -> Option<usize> {
        self.requests
            .range(..self.started)
            .position(|request| psn.distance_from(request.first_psn) < request.psns)
    }

    /// Whether this PSN is a Flush's, which a responder may take long over.
    #[cold]
    pub fn is_flush_at(&self, psn: Psn) -> bool {
        let request = self.position_holding(psn).and_then(|position| self.get(position));
        request.is_some_and(|request| matches!(request.operation, Operation::Flush { .. }))
    }

    /// Whether the program waits for no acknowledgment: not for a completion, a request's turn, or room in the queue.
    #[inline]
    pub fn is_patient(&self) -> bool {
        self.started == self.requests.len()
            && self.room() as usize > self.started
            && self.signaled == 0
            && self.fetching == 0
    }

    pub fn is_fetching(&self) -> bool {
        self.fetching > 0
    }

    /// Whether the next request can start, or be done here.
    #[inline]
    pub fn can_start(&self, link: &Link) -> bool {
        let Some(next) = self.requests.get(self.started) else { return false };
        let waits = match &next.operation {
            // A retransmission may still need the key that a local operation changes.
            operation if operation.is_local() => self.started > 0,
            operation if operation.fetches() && self.fetching >= link.max_reads => true,
            operation if operation.fetches() && self.unretired_fetches >= MAX_READS.into() => true,
            // Placed on arrival, this could overtake the invalidation of its own key.
            operation
                if self.invalidating > 0
                    && operation.remote().is_some_and(|at| self.is_invalidating(at.rkey)) =>
            {
                true
            }
            _ => next.fence && self.fetching > 0,
        };
        self.is_open && !self.awaits_pages && self.doomed.is_none() && !waits
    }

    /// The packets of the requests that are ready to start, counted only as far as `most`.
    #[inline]
    pub fn packets_ready(&self, link: &Link, most: u32) -> u32 {
        if !self.can_start(link) {
            return 0;
        }
        let packets = |request: &Request| match request.operation.fetches()
            && link.envelope.protocol == Protocol::Veroce
        {
            true => 1,
            false => link.mtu.packets(request.len),
        };
        self.requests.range(self.started..).take(most as usize).map(packets).sum()
    }

    fn is_invalidating(&self, rkey: u32) -> bool {
        self.requests
            .range(..self.started)
            .any(|request| request.operation == Operation::SendWithInvalidate(rkey))
    }

    /// Starts the next request that needs the wire, if one can start, and does the local ones before it.
    #[inline]
    pub fn start(&mut self, cx: &mut Cx<'_, impl Host>) -> Result<bool, Failure> {
        while self.can_start(cx.link) {
            if cx.host.pages_on_demand() && self.ask_for_pages(cx.host) {
                break;
            }
            let request = &mut self.requests[self.started];
            if let Err(failure) = prepare(cx, request) {
                self.doom(self.started, failure);
                return self.check_doom().map(|()| false);
            }
            if request.operation.is_local() {
                self.finish(cx, Status::Success);
                continue;
            }
            let packets = cx.link.mtu.packets(request.len);
            let fetches = request.operation.fetches();
            request.awaited = if fetches { packets } else { 0 };
            request.psns = if fetches && cx.link.envelope.protocol == Protocol::Veroce { 1 } else { packets };
            let next_rq_msn = if cx.link.is_xrc {
                self.xrc_rq_msns.entry(request.xrc_srq).or_default()
            } else {
                &mut self.next_rq_msn
            };
            (request.first_psn, request.msn, request.rq_msn) = (self.next_psn, self.next_msn, *next_rq_msn);
            self.next_psn += request.psns;
            self.next_msn += 1;
            *next_rq_msn += u32::from(request.operation.takes_receive());
            self.fetching += u32::from(fetches);
            self.unretired_fetches += u32::from(fetches);
            self.invalidating += u32::from(matches!(request.operation, Operation::SendWithInvalidate(_)));
            self.started += 1;
            return Ok(true);
        }
        Ok(false)
    }

    /// Returns whether the next request must wait for its memory. If so, that of those behind it is asked for too.
    #[inline(never)]
    fn ask_for_pages<H: Host>(&mut self, host: &mut H) -> bool {
        let mut awaited = self.requests.range(self.started..).take(PAGED_AHEAD).map(|request| {
            let writes = request.operation.has_result();
            let access = if writes { Access::LOCAL_WRITE } else { Access::empty() };
            let locate = |host: &mut H, key, address, len| host.locate(key, address, len, access);
            paging::local_awaits(host, locate, (request.sges(), (0, request.len)), writes)
        });
        self.awaits_pages = awaited.next() == Some(true);
        if self.awaits_pages {
            awaited.for_each(drop);
        }
        self.awaits_pages
    }

    /// More response packets have arrived for the request at `position`.
    #[inline]
    pub fn responses_arrived(&mut self, position: usize, packets: u32) {
        let request = &mut self.requests[position];
        request.awaited -= packets;
        self.fetching -= u32::from(request.awaited == 0);
    }

    /// Completes the requests that lie wholly before `unacked` and await no response. Returns how many, and
    /// how many of them were Reads or atomics.
    #[inline]
    pub fn retire(&mut self, cx: &mut Cx<'_, impl Host>, unacked: Psn) -> Result<(usize, u32), Failure> {
        let (mut retired, mut fetched) = (0, 0);
        self.check_doom()?;
        while let Some(request) = self.get(0)
            && request.awaited == 0
            && unacked.distance_from(request.first_psn) >= request.psns
        {
            retired += 1;
            let fetches = u32::from(request.operation.fetches());
            self.invalidating -= u32::from(matches!(request.operation, Operation::SendWithInvalidate(_)));
            self.unretired_fetches -= fetches;
            fetched += fetches;
            self.started -= 1;
            self.finish(cx, Status::Success);
            self.doomed = self.doomed.map(|(position, failure)| (position - 1, failure));
            self.check_doom()?;
        }
        Ok((retired, fetched))
    }

    /// The request at `position` will fail when its turn comes, and no more will start.
    pub fn doom(&mut self, position: usize, failure: Failure) -> Failure {
        if self.doomed.is_none_or(|(earlier, _)| position < earlier) {
            self.doomed = Some((position, failure));
        }
        failure
    }

    #[inline]
    fn check_doom(&self) -> Result<(), Failure> {
        match self.doomed {
            Some((0, failure)) => Err(failure),
            _ => Ok(()),
        }
    }

    /// Ends every request. `failure` falls on the request that was doomed to it, or else on the oldest.
    pub fn flush(&mut self, cx: &mut Cx<'_, impl Host>, failure: Option<Failure>) {
        let culprit =
            self.doomed.take().filter(|(_, doom)| Some(*doom) == failure).map_or(0, |(position, _)| position);
        for position in 0..self.requests.len() {
            self.finish(
                cx,
                failure.filter(|_| position == culprit).map_or(Status::Flushed, |failure| failure.status()),
            );
        }
        (self.started, self.fetching, self.unretired_fetches, self.invalidating) = (0, 0, 0, 0);
    }

    #[inline]
    fn finish(&mut self, cx: &mut Cx<'_, impl Host>, status: Status) {
        let Some(request) = self.requests.pop_front() else { return };
        self.destinations.pop_front();
        self.signaled -= u32::from(request.signaled);
        cx.counters.requests_completed += u64::from(status == Status::Success);
        if request.signaled || status != Status::Success {
            let completion =
                Completion::new(request.id, request.operation.completed(), status, cx.link.qpn, cx.now);
            cx.host.complete(Completion { len: request.len, ..completion });
        }
        if let Local::Inline(bytes) = request.local {
            self.spare_inline.push(bytes);
        }
    }
}

/// Does a local request, or checks all the data of another, so that no part of a bad message is sent.
#[inline]
fn prepare(cx: &mut Cx<'_, impl Host>, request: &Request) -> Result<(), Failure> {
    if let Some(status) = request.failure {
        return Err(Failure::OnDemand(status));
    }
    let window = |key, address, len| move |fault| Failure::Window(Violation { key, address, len, fault });
    match request.operation {
        Operation::Bind(bind) => cx.host.bind(&bind).map_err(window(bind.window, bind.address, bind.len)),
        Operation::Invalidate(key) => cx.host.invalidate(key).map_err(window(key, 0, 0)),
        _ if cx.link.service == Service::Ud && request.len > cx.link.mtu.bytes() => {
            Err(Failure::DatagramTooLong(request.len, cx.link.mtu.bytes()))
        }
        Operation::CompareSwap { .. } | Operation::FetchAdd(..) if request.len != 8 => {
            Err(Failure::AtomicTooLong(request.len))
        }
        // As on cards, the memory for a result is checked when that arrives.
        operation if operation.has_result() => Ok(()),
        _ => access::locate(cx.host, request.sges(), (0, request.len), Access::empty(), &mut Places::new())
            .map_err(Failure::SendMemory),
    }
}
