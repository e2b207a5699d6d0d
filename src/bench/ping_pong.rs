//! The latency test: one message at a time. The listener answers a Send or a Write in kind; a Read or an
//! atomic is its own round trip.

use std::time::{Duration, Instant};

use super::control::{Control, TICK};
use super::report::Measured;
use super::side::Side;
use super::stream::finished;

/// The client's part. `tend` is called often, with the time and the time so far.
pub fn ask(
    side: &mut Side,
    mut tend: impl FnMut(Instant, Duration) -> anyhow::Result<()>,
) -> anyhow::Result<Measured> {
    let test = side.test;
    let (mut measured, mut moved) = (Measured::start(&test), Vec::new());
    let mut sent = measured.origin;
    side.post(0, 1)?;
    loop {
        side.advance(TICK, &mut moved)?;
        let (now, lane) = (Instant::now(), &side.lanes[0]);
        let elapsed = now - measured.origin;
        tend(now, elapsed)?;
        let answers = if test.is_echoed() { lane.received } else { lane.completed };
        if answers >= lane.posted && has_room(side) {
            measured.record_round_trip(now - sent, elapsed);
            if elapsed >= test.duration {
                return Ok(measured);
            }
            sent = Instant::now();
            side.post(0, 1)?;
            side.replenish(0)?;
        }
    }
}

/// The listener's part: answers until the client finishes, and gives the client's counts.
pub fn answer(side: &mut Side, control: &mut Control) -> anyhow::Result<Vec<u64>> {
    let mut moved = Vec::new();
    loop {
        side.advance(TICK, &mut moved)?;
        if side.lanes[0].posted < side.lanes[0].received && has_room(side) {
            side.post(0, 1)?;
            // After the reply, while there is nothing else to do.
            side.replenish(0)?;
        }
        if let Some(counts) = finished(side, control)? {
            return Ok(counts);
        }
    }
}

fn has_room(side: &Side) -> bool {
    side.lanes[0].posted - side.lanes[0].completed < side.test.depth.into()
}
