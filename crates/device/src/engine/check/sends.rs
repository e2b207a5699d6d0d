//! Follows each send request from its post to the poll of its completion, or of a later one if it has none.
//!
//! Its buffer must stay as it is until then. But programs also take a reply as proof that their message arrived,
//! which is sound. So the buffer is compared at the poll, or else just before the QP takes the peer's next
//! packet of data, or the program polls one of its receives.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;
use veroce_proto::{Data, Operation, Qp, QpId, QpState, SendRequest, Sge, Status};
use veroce_wire::Service;

use super::marks::Marks;
use super::memory::{self, Checksum, Contents};
use super::{Checker, Engine};
use crate::testing::{Check, Site, checks, report_under_lock};

#[derive(Clone)]
pub(super) struct Posted {
    pub id: u64,
    pub is_signaled: bool,
    /// The device will write its memory, and not read it.
    pub fetches: bool,
    is_write: bool,
    pub pieces: SmallVec<[Sge; 1]>,
    /// What its buffer held at the post, if that was noted and has not been compared since.
    checksum: Option<Checksum>,
    site: Arc<Site>,
    is_own_site: bool,
}

impl Posted {
    pub fn report_change(&self, qp: &Qp) {
        let help = "leave a buffer alone until its completion, or a later one of its QP, is polled; or use IBV_SEND_INLINE";
        self.report(qp, Check::SendBuffer, "changed", help);
    }

    fn report(&self, qp: &Qp, check: Check, what: &str, help: &str) {
        let len: u64 = self.pieces.iter().map(|sge| u64::from(sge.len)).sum();
        let text = format_args!(
            "QP {}: the send buffer of wr_id {} ({len} bytes at {:#x}) {what} before its completion was polled",
            qp.qpn(),
            self.id,
            self.pieces[0].address
        );
        report_under_lock(check, text, self.origin(), help);
    }

    pub fn origin(&self) -> (&'static str, &Site) {
        let role =
            if self.is_own_site { "it was posted by" } else { "an earlier request of this QP was posted by" };
        (role, &self.site)
    }
}

#[derive(Default)]
pub(super) struct Sends {
    /// The last requests that were posted. Those that the QP still holds are at the back.
    pub posted: VecDeque<Posted>,
    /// How many at the front had been sent when the peer last sent data.
    pub answered: usize,
    /// The unsignalled requests since the last signalled one.
    unsignaled: u32,
    /// At least as many as the PSNs that all its requests take.
    pub psns: u64,
    last_site: Option<Arc<Site>>,
    pub marks: Marks,
}

impl Sends {
    /// The oldest request that the QP has not completed.
    pub fn oldest_incomplete(&self, qp: &Qp) -> Option<&Posted> {
        self.posted.get(self.posted.len().saturating_sub(qp.send_backlog().0))
    }
}

impl Checker {
    pub fn on_post(&mut self, engine: &Engine, key: QpId, request: &SendRequest<'_>) {
        let (qp, Some(watch)) = (engine.endpoint.qp(key), self.qps.get_mut(&key)) else { return };
        memory::report_deferred(watch);
        let (sends, spec) = (&mut watch.sends, qp.spec());
        if matches!(qp.state(), QpState::Error | QpState::SendError) {
            return;
        }
        let (pieces, len) = match request.data {
            Data::Gather(sges) => (sges, sges.iter().map(|sge| u64::from(sge.len)).sum()),
            Data::Inline(bytes) => (&[][..], bytes.len() as u64),
        };
        sends.psns += 1 + len / u64::from(veroce_proto::Mtu::MIN.bytes());
        self.messages += u64::from(request.operation.takes_receive());
        let is_signaled = request.signaled || spec.signal_all;
        sends.unsignaled = if is_signaled { 0 } else { sends.unsignaled.saturating_add(1) };
        // udaddy and its like size a UD QP for all the datagrams that they will ever send.
        let most = spec.send_depth + u32::from(spec.service == Service::Ud);
        if sends.unsignaled == most {
            let text = format_args!(
                "QP {}: all {} entries of its send queue hold unsignalled requests, so on a card it is full for good",
                qp.qpn(),
                spec.send_depth
            );
            let help =
                "set IBV_SEND_SIGNALED on at least one request in every max_send_wr, and poll its completion";
            report_under_lock(Check::Unsignaled, text, ("the last was posted by", &Site::under_lock()), help);
        } else if sends.unsignaled > most {
            // It has been reported, and nothing would ever take these off the list.
            return;
        }
        let is_own_site = sends.last_site.is_none() || self.budget.allows_backtrace(&engine.clock);
        sends.last_site.take_if(|_| is_own_site);
        let site = Arc::clone(sends.last_site.get_or_insert_with(|| Arc::new(Site::under_lock())));
        let fetches = request.operation.has_result();
        // A fenced request may be waiting for a Read to fill its buffer.
        let is_watched = !pieces.is_empty()
            && !fetches
            && !request.fence
            && checks().has(Check::SendBuffer)
            && self.budget.allows_reading(&engine.clock, len);
        let checksum = match is_watched.then(|| memory::contents(engine, key, pieces, &mut self.scratch)) {
            Some(Contents::Checksum(checksum)) => Some(checksum),
            _ => None,
        };
        if let (Operation::Write(to), Some(checksum)) = (request.operation, checksum) {
            sends.marks.note_write((to, pieces[0], checksum));
        }
        let (id, pieces) = (request.id, SmallVec::from_slice(pieces));
        let is_write = matches!(request.operation, Operation::Write(_));
        sends.posted.push_back(Posted {
            id,
            is_signaled,
            fetches,
            is_write,
            pieces,
            checksum,
            site,
            is_own_site,
        });
        if is_signaled && !spec.signal_all {
            self.await_completion(engine, key);
        }
    }

    /// The program is about to be given the first `count` completions of a CQ.
    pub fn on_poll(&mut self, engine: &Engine, cq: usize, count: usize) {
        for done in engine.resources.cqs.all[cq].entries.range(..count) {
            let Some(key) = engine.numbers.find(done.qpn) else { continue };
            if done.completed.is_receive() {
                self.before_answer(engine, key);
                continue;
            }
            let Some(sends) = self.qps.get_mut(&key).map(|watch| &mut watch.sends) else { continue };
            let position = sends.posted.iter().position(|posted| posted.is_signaled);
            let is_it =
                |position: &usize| done.status == Status::Success && sends.posted[*position].id == done.id;
            let Some(position) = position.filter(is_it) else {
                self.forget_sends(engine, key);
                continue;
            };
            sends.answered = sends.answered.saturating_sub(position + 1);
            for _ in 0..=position {
                sends
                    .posted
                    .pop_front()
                    .into_iter()
                    .for_each(|mut it| compare(engine, key, (&mut it, &mut sends.marks), &mut self.scratch));
            }
            self.stop_awaiting(engine, key, 1);
        }
    }

    /// The peer has sent data, from which the program may learn that its own has arrived.
    pub(super) fn before_answer(&mut self, engine: &Engine, key: QpId) {
        let Some(sends) = self.qps.get_mut(&key).map(|watch| &mut watch.sends) else { return };
        let sent = sends.posted.len().saturating_sub(engine.endpoint.qp(key).send_backlog().1);
        if sent > sends.answered {
            sends
                .posted
                .range_mut(sends.answered..sent)
                .for_each(|it| compare(engine, key, (it, &mut sends.marks), &mut self.scratch));
            sends.answered = sent;
        }
    }

    pub(super) fn forget_sends(&mut self, engine: &Engine, key: QpId) {
        let Some(watch) = self.qps.get_mut(&key) else { return };
        watch.sends.marks.judge(engine.endpoint.qp(key));
        let signaled =
            std::mem::take(&mut watch.sends).posted.iter().filter(|posted| posted.is_signaled).count();
        self.stop_awaiting(engine, key, signaled as u64);
    }
}

#[inline]
fn compare(engine: &Engine, key: QpId, (posted, marks): (&mut Posted, &mut Marks), scratch: &mut Vec<u8>) {
    let Some(before) = posted.checksum.take() else { return };
    let qp = engine.endpoint.qp(key);
    // A program that knows its QP to have failed need not wait for the completions.
    if qp.state() == QpState::Error {
        return;
    }
    match memory::contents(engine, key, &posted.pieces, scratch) {
        Contents::Checksum(now) if now == before => {}
        Contents::Checksum(now) if now.0 == before.0 && posted.is_write => marks.suspect(posted),
        Contents::Checksum(_) => posted.report_change(qp),
        Contents::Unmapped => posted.report(qp, Check::MemoryInUse, "was unmapped", memory::UNMAPPED_HELP),
        Contents::Unknown => {}
    }
}
