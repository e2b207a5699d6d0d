//! Page faults in sparse regions. Threads of the shard's bring the pages in, while only the QP that asked waits.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Weak};

use rustc_hash::FxHashMap;
use veroce_proto::Defer;
use veroce_wire::Qpn;

use super::Engine;
use crate::memory::Pages;
use crate::process;
use crate::shared::Shared;

/// The QPs of a shard whose faults are served at once.
const MAX_THREADS: usize = 16;

pub(super) struct Job {
    pub pages: Arc<Pages>,
    pub bytes: Range<u64>,
    pub writes: bool,
}

#[derive(Default)]
pub(crate) struct Pager {
    pub shard: Weak<Shared>,
    /// The jobs that no thread has taken, for each QP that is in the queue or is being served.
    jobs: FxHashMap<Qpn, Vec<Job>>,
    queue: VecDeque<Qpn>,
    /// One starts when none is idle. They end when this is dropped.
    threads: usize,
    idle: Vec<Sender<()>>,
}

impl Pager {
    /// Returns whether the QP will be told that the job is done. If no thread can start, it must take the fault itself.
    #[cold]
    pub(super) fn ask(&mut self, qpn: Qpn, job: Job) -> bool {
        if !self.jobs.contains_key(&qpn) {
            if !self.wake_thread() {
                return false;
            }
            self.queue.push_back(qpn);
        }
        let jobs = self.jobs.entry(qpn).or_default();
        let is_continued = |last: &&mut Job| {
            Arc::ptr_eq(&last.pages, &job.pages)
                && last.writes == job.writes
                && (last.bytes.start..=last.bytes.end).contains(&job.bytes.start)
        };
        match jobs.last_mut().filter(is_continued) {
            Some(last) => last.bytes.end = last.bytes.end.max(job.bytes.end),
            None => jobs.push(job),
        }
        true
    }

    /// Returns whether there is any.
    fn wake_thread(&mut self) -> bool {
        if self.idle.pop().is_none_or(|thread| thread.send(()).is_err()) && self.threads < MAX_THREADS {
            let shard = Weak::clone(&self.shard);
            self.threads += usize::from(process::spawn("veroce-pager", move || _ = serve(&shard)).is_ok());
        }
        self.threads > 0
    }
}

fn serve(shard: &Weak<Shared>) -> Option<()> {
    process::prefer_prompt_wakes();
    let mut served = None;
    loop {
        let shard = shard.upgrade()?;
        let mut engine = shard.lock().ok()?;
        served.into_iter().for_each(|qpn| engine.on_paged_in(qpn));
        let (pager, (bell, rung)) = (&mut engine.resources.pager, channel());
        served = pager.queue.pop_front();
        let jobs = served.and_then(|qpn| pager.jobs.get_mut(&qpn)).map(std::mem::take);
        pager.idle.extend(jobs.is_none().then_some(bell));
        drop(engine);
        drop(shard);
        let Some(jobs) = jobs else {
            rung.recv().ok()?;
            continue;
        };
        for Job { pages, bytes, writes } in jobs {
            if !pages.are_in(&bytes, writes) {
                _ = pages.bring_in(&bytes, writes);
            }
        }
    }
}

impl Engine {
    fn on_paged_in(&mut self, qpn: Qpn) {
        if let Some(qp) = self.numbers.find(qpn) {
            let now = self.clock.now();
            self.guarded(|engine| engine.endpoint.on_paged_in(now, qp, &mut engine.resources));
            self.transmit(self.clock.now(), Defer::None);
        }
        let pager = &mut self.resources.pager;
        if pager.jobs.get(&qpn).is_some_and(|jobs| !jobs.is_empty()) {
            pager.queue.push_back(qpn);
        } else {
            pager.jobs.remove(&qpn);
        }
    }
}
