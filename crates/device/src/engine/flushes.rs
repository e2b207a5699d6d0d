//! Persistent Flushes. A thread of the shard's writes the memory to its file, while only the QP that asked waits.

use std::ops::Range;
use std::sync::Weak;
use std::sync::mpsc::{Sender, channel};

use rustc_hash::FxHashMap;
use veroce_proto::{Defer, Fault, Flushed, QpId};

use super::Engine;
use crate::memory::persistence;
use crate::process;
use crate::shared::Shared;

struct Job {
    qp: QpId,
    number: u64,
    bytes: Range<u64>,
}

#[derive(Default)]
pub(crate) struct Flushes {
    pub shard: Weak<Shared>,
    /// The thread starts with the first Flush, and ends when this is dropped.
    jobs: Option<Sender<Job>>,
    started: u64,
    /// The number of each QP's job. One that is from a QP's former life must not answer for a later Flush.
    awaited: FxHashMap<QpId, u64>,
    /// While a QP takes its Flush again: the bytes that were written, and whether that succeeded.
    outcome: Option<(Range<u64>, bool)>,
}

impl Flushes {
    #[cold]
    pub fn persist(&mut self, qp: QpId, bytes: Range<u64>) -> Result<Flushed, Fault> {
        // The key may have been given other memory meanwhile.
        if let Some((_, has_succeeded)) = self.outcome.take().filter(|(written, _)| *written == bytes) {
            return if has_succeeded { Ok(Flushed::Now) } else { Err(Fault::NotPersisted) };
        }
        self.started += 1;
        let job = Job { qp, number: self.started, bytes };
        self.jobs().and_then(|jobs| jobs.send(job).ok()).ok_or(Fault::NotPersisted)?;
        self.awaited.insert(qp, self.started);
        Ok(Flushed::Later)
    }

    fn jobs(&mut self) -> Option<&Sender<Job>> {
        if self.jobs.is_none() {
            let ((sender, jobs), shard) = (channel::<Job>(), Weak::clone(&self.shard));
            let work = move || {
                for job in jobs {
                    let has_succeeded = persistence::write_back(job.bytes.clone());
                    let Some(shard) = shard.upgrade() else { return };
                    _ = shard.lock().map(|mut engine| engine.on_flushed(job, has_succeeded));
                }
            };
            self.jobs = process::spawn("veroce-flush", work).ok().map(|_| sender);
        }
        self.jobs.as_ref()
    }
}

impl Engine {
    fn on_flushed(&mut self, Job { qp, number, bytes }: Job, has_succeeded: bool) {
        let flushes = &mut self.resources.flushes;
        if flushes.awaited.get(&qp) != Some(&number) {
            return;
        }
        flushes.awaited.remove(&qp);
        if self.endpoint.contains(qp) {
            flushes.outcome = Some((bytes, has_succeeded));
            let now = self.clock.now();
            self.guarded(|engine| engine.endpoint.on_flushed(now, qp, &mut engine.resources));
            self.resources.flushes.outcome = None;
            self.transmit(now, Defer::None);
        }
    }
}
