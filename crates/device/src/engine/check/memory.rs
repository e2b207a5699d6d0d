//! Memory that is deregistered or unmapped while a request still names it.

#![allow(unsafe_code)]

use rustc_hash::FxHashSet;
use veroce_proto::{Access, Failure, Fault, Qp, QpId, QpState, ReceiveRequest, Sge, Violation};
use veroce_wire::Service;

use super::sends::Posted;
use super::{Checker, Engine, Watch};
use crate::engine::User;
use crate::testing::{Check, Site, report_under_lock};

pub(super) const UNMAPPED_HELP: &str =
    "free memory only once its requests have completed, or their QP is destroyed or in the error state";
const DEREGISTERED_HELP: &str =
    "first poll the completions of its requests, or destroy their QP or SRQ, or move the QP to IBV_QPS_ERR";
/// What is copied at a time, so that it stays in the nearest cache.
const CHUNK: usize = 16 << 10;

/// What a buffer holds: the CRC of all but its last byte, and that byte.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Checksum(pub u32, pub Option<u8>);

pub(super) enum Contents {
    Checksum(Checksum),
    Unmapped,
    /// The keys do not cover it, which the QP itself will report. Or reading it might wait for a page.
    Unknown,
}

/// What a QP would now find in these pieces of memory.
pub(super) fn contents(engine: &Engine, key: QpId, pieces: &[Sge], scratch: &mut Vec<u8>) -> Contents {
    read(engine, &engine.endpoint.attached(key).attached.user, pieces, scratch)
}

fn read(engine: &Engine, user: &User, pieces: &[Sge], scratch: &mut Vec<u8>) -> Contents {
    scratch.resize(CHUNK, 0);
    let (mut hasher, mut last) = (crc32fast::Hasher::new(), None);
    let mut left: u64 = pieces.iter().map(|sge| u64::from(sge.len)).sum();
    for sge in pieces.iter().filter(|sge| sge.len > 0) {
        let Ok(place) = engine.resources.keys.locate(user, sge.lkey, sge.address, sge.len, Access::empty())
        else {
            return Contents::Unknown;
        };
        let bytes = place.address..place.address + u64::from(place.len);
        if engine.resources.keys.with_pages(sge.lkey, |pages| pages.are_in(&bytes, false)) == Some(false) {
            return Contents::Unknown;
        }
        for offset in (0..place.len as usize).step_by(CHUNK) {
            let chunk = &mut scratch[..CHUNK.min(place.len as usize - offset)];
            // SAFETY: the engine is locked, and its key table has just vouched for the place.
            if unsafe { crate::memory::load(place.address + offset as u64, chunk) }.is_err() {
                return Contents::Unmapped;
            }
            left -= chunk.len() as u64;
            last = chunk.last().copied();
            hasher.update(&chunk[..chunk.len() - usize::from(left == 0)]);
        }
    }
    Contents::Checksum(Checksum(hasher.finalize(), last))
}

/// The send requests that the program cannot know to be done.
fn outstanding<'a>(qp: &Qp, watch: &'a Watch) -> impl Iterator<Item = &'a Posted> {
    let (sends, has_failed) = (&watch.sends, matches!(qp.state(), QpState::Error | QpState::SendError));
    let complete = sends.posted.len().saturating_sub(qp.send_backlog().0);
    let is_outstanding = move |(position, posted): &(usize, &Posted)| {
        let is_answered = *position < sends.answered && !posted.fetches;
        !has_failed && !is_answered && (posted.is_signaled || *position >= complete)
    };
    sends.posted.iter().enumerate().filter(is_outstanding).map(|(_, posted)| posted)
}

/// A UD QP has no peer that it could wait for. UCX and others free its receive buffers just before they destroy it,
/// so that is misuse only if the QP goes on being used, or is never destroyed.
fn may_free_first(qp: &Qp) -> bool {
    qp.spec().service == Service::Ud
}

pub(super) fn report_deferred(watch: &mut Watch) {
    if let Some(deferred) = watch.deferred.take() {
        report_under_lock(Check::MemoryInUse, &deferred.0, ("in", &deferred.1), DEREGISTERED_HELP);
    }
}

impl Checker {
    /// A region is about to be deregistered or changed.
    pub fn before_deregistering(&mut self, engine: &Engine, lkey: u32) {
        let names_it = |sges: &[Sge]| sges.iter().any(|sge| sge.lkey == lkey && sge.len > 0);
        let receives_into_it = self.receive_keys.remove(&lkey);
        let receive = |request: &&ReceiveRequest| names_it(request.sges());
        let mut searched = FxHashSet::default();
        for (&key, watch) in &mut self.qps {
            let (qp, entry) = (engine.endpoint.qp(key), engine.endpoint.attached(key));
            let send =
                outstanding(qp, watch).find(|posted| names_it(&posted.pieces)).map(|it| ("send", it.id));
            let receives = receives_into_it && !matches!(qp.state(), QpState::Reset | QpState::Error);
            let own = || Some(("receive", qp.receives().find(receive)?.id));
            let shared = || {
                let srq = entry.attached.srq.filter(|srq| searched.insert(*srq))?;
                Some(("SRQ's receive", engine.resources.srqs[srq].requests.iter().find(receive)?.id))
            };
            let Some((what, id)) = send.or_else(|| receives.then(|| own().or_else(shared))?) else {
                continue;
            };
            let text = format!(
                "QP {}: the region with lkey {lkey:#x} is deregistered while its {what} request with wr_id {id} is outstanding",
                qp.qpn()
            );
            watch.deferred.get_or_insert_with(|| Box::new((text, Site::under_lock())));
            if send.is_some() || !may_free_first(qp) {
                return report_deferred(watch);
            }
        }
    }

    /// Nothing tells us of `munmap`, so a QP's buffers are tried before it lets go of them.
    pub(super) fn find_unmapped(&mut self, engine: &Engine, key: QpId) {
        let (qp, Some(watch)) = (engine.endpoint.qp(key), self.qps.get(&key)) else { return };
        let attached = &engine.endpoint.attached(key).attached;
        let mut is_unmapped = |user: &User, sges: &[Sge]| {
            let mut first_bytes = sges.iter().map(|sge| Sge { len: sge.len.min(1), ..*sge });
            first_bytes.any(|sge| matches!(read(engine, user, &[sge], &mut self.scratch), Contents::Unmapped))
        };
        let complain = |what: &str, id: u64, origin| {
            let text = format_args!(
                "QP {}: the buffer of its {what} request with wr_id {id} was unmapped",
                qp.qpn()
            );
            report_under_lock(
                Check::MemoryInUse,
                format_args!("{text} while that was outstanding"),
                origin,
                UNMAPPED_HELP,
            );
        };
        if let Some(posted) =
            outstanding(qp, watch).find(|posted| is_unmapped(&attached.user, &posted.pieces))
        {
            complain("send", posted.id, posted.origin());
        }
        let user = User { domain: attached.receive_domain, ..attached.user };
        if let Some(request) =
            qp.receives().find(|request| !may_free_first(qp) && is_unmapped(&user, request.sges()))
        {
            complain("receive", request.id, watch.connection());
        }
    }
}

pub(super) fn on_failure(qp: &Qp, watch: &Watch, failure: Failure) {
    let (Failure::SendMemory(violation)
    | Failure::ReceiveMemory(violation)
    | Failure::RemoteAccess(violation)) = failure
    else {
        return;
    };
    if let Violation { fault: Fault::Unmapped, address, len, .. } = violation {
        let names_it = |posted: &&Posted| posted.pieces.iter().any(|sge| sge.lkey == violation.key);
        let posted = watch.sends.posted.iter().find(names_it).filter(|_| !failure.is_responders());
        let text = format_args!("QP {}: {len} bytes at {address:#x} were unmapped while in use", qp.qpn());
        report_under_lock(
            Check::MemoryInUse,
            text,
            posted.map_or(watch.connection(), Posted::origin),
            UNMAPPED_HELP,
        );
    }
}
