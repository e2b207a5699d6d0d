//! Tells a route that has become longer from a queue, for an algorithm that takes delay for congestion.
//!
//! A new route raises the least round trip in one step, and it then stays level whatever the flow sends. A queue
//! builds up over several rounds, or overflows, or shortens when the flow holds back.

/// The level rounds after which the flow holds back, and after which the route is taken to be longer.
const HOLD_BACK: u32 = 3;
const VERDICT: u32 = 6;
/// The rounds after which a step that has not proved level is forgotten.
const PATIENCE: u32 = 32;
/// How far the round trip may wander, as a share of the step.
const LEVEL: f64 = 1.0 / 8.0;

/// What the flow must do after a round.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Finding {
    Nothing,
    /// Send next to nothing for a round trip.
    HoldBack,
    /// Take this for the round trip with no queue.
    Longer(f64),
}

/// Times are in nanoseconds.
#[derive(Debug, Default)]
pub(super) struct Reroute {
    /// The last round's least round trip.
    last: Option<f64>,
    step: Option<Step>,
    /// The rounds in which a step may be the flow's own doing, since it held back.
    resting: u32,
}

#[derive(Debug)]
struct Step {
    /// The least round trip of the round before it, and of all the rounds since.
    before: f64,
    after: f64,
    rounds: u32,
    level_rounds: u32,
}

impl Reroute {
    /// `least` is the round's least round trip, and `is_troubled` says that it met loss or marks.
    pub fn end_round(&mut self, least: f64, is_troubled: bool, target: f64) -> Finding {
        self.resting = self.resting.saturating_sub(1);
        let before = self.last.replace(least).unwrap_or(least);
        if least - before > target && self.resting == 0 {
            self.step = Some(Step { before, after: f64::MAX, rounds: 0, level_rounds: 0 });
        }
        let Some(step) = &mut self.step else { return Finding::Nothing };
        let distance = (least - step.after).abs();
        step.after = step.after.min(least);
        let (after, height) = (step.after, step.after - step.before);
        let is_level = !is_troubled && distance <= LEVEL * height;
        let is_refuted = !is_level && step.level_rounds >= HOLD_BACK;
        step.level_rounds = if is_level { step.level_rounds + 1 } else { 0 };
        step.rounds += 1;
        if is_refuted || height <= target || step.rounds > PATIENCE {
            self.step = None;
        } else if step.level_rounds == HOLD_BACK {
            self.resting = 2 * VERDICT;
            return Finding::HoldBack;
        } else if step.level_rounds == VERDICT {
            self.step = None;
            return Finding::Longer(after);
        }
        Finding::Nothing
    }
}
