//! The end of an episode that exposes memory, and checks every message that it receives.

use std::time::Duration;

use anyhow::{bail, ensure};
use veroce_device::{CompletionQueue, Error, MemoryRegion, QueuePair};
use veroce_proto::{Access, Completed, Completion, QpAttributes, QpState, Remote, Status};

use super::episode::{
    Cue, End, Ending, Episode, Line, MESSAGE_BYTES, PATIENCE, PeerDied, TARGET_BYTES, TICK,
};

/// Fewer than the requester may have in flight, so that it sometimes finds none.
const RECEIVES: u64 = 8;

struct Responder<'a> {
    episode: &'a Episode,
    cq: CompletionQueue,
    /// Until the ending destroys it.
    qp: Option<QueuePair>,
    buffers: MemoryRegion,
    posted: u64,
    completed: u64,
    received: u64,
}

pub fn run(episode: &Episode, theirs: &str, line: &mut Line) -> anyhow::Result<()> {
    let End { domain, cq, qp, endpoint } = episode.open()?;
    qp.connect(&endpoint, &theirs.parse()?)?;
    let target = domain.allocate(TARGET_BYTES, Access::FULL)?;
    let Remote { address, rkey } = target.remote(0);
    let mut target = Some(target);
    let buffers = domain.allocate(RECEIVES as usize * MESSAGE_BYTES, Access::LOCAL_WRITE)?;
    let mut responder =
        Responder { episode, cq, qp: Some(qp), buffers, posted: 0, completed: 0, received: 0 };
    (0..RECEIVES).try_for_each(|_| responder.post())?;
    line.say(&Cue::Ready { endpoint: endpoint.to_string(), address, rkey })?;
    loop {
        while responder.take(TICK)? {}
        match line.try_hear() {
            Ok(None) => continue,
            Ok(Some(Cue::Destroy)) if episode.ending == Ending::PeerQpDestroyed => responder.qp = None,
            Ok(Some(Cue::Destroy)) => drop(target.take()),
            Ok(Some(Cue::Finish { delivered, posted })) => {
                responder.close(delivered..=posted)?;
                return line.say(&Cue::Done);
            }
            Ok(Some(_)) => bail!("the requester spoke out of turn"),
            Err(error) if error.is::<PeerDied>() => return responder.close(0..=u64::MAX),
            Err(error) => return Err(error),
        }
        line.say(&Cue::Done)?;
    }
}

impl Responder<'_> {
    fn post(&mut self) -> anyhow::Result<()> {
        if let Some(qp) = &self.qp {
            let start = slot(self.posted);
            qp.post_receive(self.posted, &[self.buffers.sge(start..start + MESSAGE_BYTES)])?;
            self.posted += 1;
        }
        Ok(())
    }

    /// Checks the next completion, if one comes in time.
    fn take(&mut self, timeout: Duration) -> anyhow::Result<bool> {
        let Completion { id, status, completed, len, immediate, .. } = match self.cq.wait(timeout) {
            Err(Error::Timeout(_)) => return Ok(false),
            completion => completion?,
        };
        ensure!(
            id == self.completed && id < self.posted,
            "receive {id} completed, when {} was due",
            self.completed
        );
        self.completed += 1;
        // A Write with Immediate to a destroyed region may fail the receive request that it took.
        if status == Status::Flushed
            || (status != Status::Success && self.episode.ending == Ending::PeerRegionDestroyed)
        {
            return Ok(true);
        }
        ensure!(status == Status::Success, "receive {id} ended in {status}");
        ensure!(id == self.received, "receive {id} succeeded after a failure");
        ensure!(immediate.is_none_or(|number| number == id as u32), "receive {id} got message {immediate:?}");
        if completed == Completed::Receive {
            let found = self.buffers.to_vec(slot(id)..slot(id) + len as usize)?;
            ensure!(found == self.episode.letter(id), "receive {id} got {len} bytes that were not sent");
        }
        self.received += 1;
        self.post().map(|()| true)
    }

    /// Flushes the receive requests that are left, each of which must then complete.
    fn close(&mut self, expected: std::ops::RangeInclusive<u64>) -> anyhow::Result<()> {
        if let Some(qp) = &self.qp {
            qp.modify(&QpAttributes::to(QpState::Error))?;
            while self.completed < self.posted {
                ensure!(self.take(PATIENCE)?, "receive {} never completed", self.completed);
            }
            ensure!(
                expected.contains(&self.received),
                "{} messages arrived, not {expected:?}",
                self.received
            );
        }
        while self.take(Duration::ZERO)? {}
        Ok(())
    }
}

fn slot(id: u64) -> usize {
    (id % RECEIVES) as usize * MESSAGE_BYTES
}
