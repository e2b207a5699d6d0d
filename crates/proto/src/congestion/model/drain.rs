//! The drain: it sends less than the path holds, until the queue is gone or is seen not to go.
//!
//! Sizes are in bytes, times in seconds, and rates in bytes a second.

use super::loss::{LossModel, MOST_NOISE, Tally};
use super::path::PathModel;
use super::scale::Scale;
use super::step::{Outcome, seconds};
use crate::Instant;

/// BBR's gain for draining.
pub(super) const GAIN: f64 = 0.75;
/// What is left of that in a dip. It empties a buffer that was offered twice what the link carries.
const DIP: f64 = 0.5;
/// It may deepen to this share of its first rate. Less still would leave too few packets to judge their loss by.
const DEEPEST: f64 = 0.25;
/// A mean delay of this many times the path's resolution shows that the queue was empty only for a moment.
const BRIEF: f64 = 4.0;

/// Why it began.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cause {
    /// The queue is longer than it should be, or has stood for a cycle.
    Delay,
    /// Other flows are draining now: the clock says so, or the least round trip has fallen.
    Joint,
    /// Startup has ended, having met these packets.
    Startup(Tally),
    /// These packets have lost more than the noise explains.
    Alarm(Tally),
}

impl Cause {
    /// The loss that the drain is to judge.
    pub fn suspect(self) -> Tally {
        match self {
            Self::Delay | Self::Joint => Tally::default(),
            Self::Startup(packets) | Self::Alarm(packets) => packets,
        }
    }
}

/// What a drain has found.
#[derive(Clone, Copy, Debug)]
pub(super) struct Finding {
    /// The queue went. If not, it is another's, or no queue at all.
    pub is_empty: bool,
    /// What it sent last, and whether that was clear of the buffer's top.
    pub packets: Tally,
    pub had_room: bool,
    /// All of that met under half the queue from before.
    pub is_lull: bool,
    /// Even the drain lost more than any noise, so the window from before it was far too large.
    pub has_flooded: bool,
    /// The longest of its steps' standing round trips, and how far apart they were.
    pub crest: f64,
    pub spread: f64,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Drain {
    pub cause: Cause,
    pub window: f64,
    pub rate: f64,
    pub has_surveyed: bool,
    first_rate: f64,
    /// It is in its *dip*, in which it sends half as much.
    is_dipping: bool,
    began: Instant,
    /// The path's least round trip when the present step began.
    min_rtt: f64,
    /// The least standing round trip of its steps, and when that step ended.
    trough: (f64, Instant),
    /// The greatest of them, and the latest.
    crest: f64,
    last_rtt: f64,
    packets: Tally,
    is_lull: bool,
    was_empty: bool,
    has_flooded: bool,
}

impl Drain {
    /// `pipe` is what the path holds, and `arrived` the rate that it has delivered. If every flow sends less than
    /// that, the queue must fall, even where what each took for noise was its overflow.
    ///
    /// A crowd that has filled a buffer from the start sees no queue to wait for. So a drain that `dips` must empty it
    /// at one go.
    pub fn new(
        now: Instant,
        cause: Cause,
        (pipe, arrived): (f64, f64),
        dips: bool,
        path: &PathModel,
    ) -> Self {
        let rate = GAIN * arrived * if dips { DIP } else { 1.0 };
        Self {
            cause,
            window: GAIN * pipe,
            rate,
            has_surveyed: false,
            first_rate: rate,
            is_dipping: dips,
            began: now,
            min_rtt: path.min_rtt,
            trough: (f64::MAX, now),
            crest: 0.0,
            last_rtt: f64::MAX,
            packets: Tally::default(),
            is_lull: true,
            was_empty: false,
            has_flooded: false,
        }
    }

    /// Takes a step that sent `packets`, and says what it has found if it is over.
    pub fn step(
        &mut self,
        now: Instant,
        (before, outcome, packets): (&Outcome, &Outcome, Tally),
        (path, loss, scale): (&mut PathModel, &LossModel, &Scale),
    ) -> Option<Finding> {
        path.max_rtt = path.max_rtt.max(self.crest.min(outcome.standing_rtt));
        self.crest = self.crest.max(outcome.standing_rtt);
        // While the queue is going, others may be draining it too.
        let last = std::mem::replace(&mut self.last_rtt, outcome.standing_rtt);
        let is_going = outcome.standing_rtt < last - (last - path.min_rtt) * (1.0 - GAIN) / 4.0;
        if outcome.standing_rtt < self.trough.0 {
            self.trough = (outcome.standing_rtt, now);
        }
        // A slow flow may have had no packet there at the moment itself, and sees the others fill the queue again.
        let trough = self.trough.0 - path.min_rtt;
        if 4.0 * trough < path.delay(before) && path.delay(outcome) > 2.0 * trough + path.resolution {
            path.emptied = path.emptied.max(self.trough.1);
        }
        let is_empty = path.emptied > self.began;
        let is_lull = path.is_lull(outcome.standing_rtt, path.delay(before));
        let had_room = path.had_room(outcome) && (is_lull || !loss.is_overflow(self.cause.suspect().share()));
        if !had_room && !path.is_level() || had_room && packets.is_flood() {
            (self.packets, self.is_lull) = (Tally::default(), true);
        }
        self.is_lull &= is_lull;
        self.packets.add(packets);
        let suspect = self.cause.suspect();
        let is_judged = suspect.lost == 0.0
            || had_room && self.packets.total >= suspect.packets_to_judge()
            || had_room && self.packets.is_enough()
            || loss.has_gone(suspect, self.packets);
        // It holds an empty queue for a step, so that the other flows see it too.
        let is_brief = is_empty
            && !self.was_empty
            && outcome.mean_rtt - outcome.detour - path.min_rtt > BRIEF * path.resolution;
        let is_late = !is_going && self.is_late(now, (before, outcome), path, scale);
        let is_over = is_empty && is_judged && !packets.is_flood() || is_late;
        // If the noise is a crowd's overflow, the slowest flows need a step to join in, and the queue another to fall.
        let dip_left = 2.0 * scale.longest_step() - seconds(now, self.began);
        let is_early = self.is_dipping && dip_left > 0.0 && !loss.is_quiet() && path.may_be_full();
        if is_over && !is_brief && !is_early && !path.has_fallen_from(self.min_rtt) {
            return Some(Finding {
                is_empty,
                packets: self.packets,
                had_room,
                is_lull: self.is_lull,
                has_flooded: self.has_flooded,
                crest: self.crest,
                spread: self.crest - self.trough.0,
            });
        }

        if !is_empty && outcome.standing_rtt >= self.crest && outcome.sending_rate < GAIN * self.rate {
            // The link may have slowed since it began, and then the queue is ours at less than it would ever go to.
            self.first_rate = self.first_rate.min(outcome.sending_rate);
        }
        let is_flooding = packets.is_flood();
        self.has_flooded |= is_flooding;
        let is_overflowing = !had_room && packets.lost > 0.0 || is_flooding;
        if !is_empty || is_overflowing {
            let least = match is_overflowing {
                true if is_flooding || self.packets.is_flood() => scale.least_rate(),
                true => DEEPEST * self.first_rate,
                false => GAIN * GAIN * self.first_rate,
            };
            // No noise explains sending more than this.
            let sent = outcome.sending_rate.min(outcome.delivery_rate / (1.0 - MOST_NOISE));
            self.rate = (GAIN * self.rate.min(sent)).max(least.min(self.rate));
        } else if self.is_dipping && dip_left < -outcome.mean_rtt && path.fell < self.began {
            // The dip has found no queue, and the loss can be judged at the usual rate.
            (self.is_dipping, self.rate, self.first_rate) = (false, self.rate / DIP, self.first_rate / DIP);
        }
        self.window = self.window.min(GAIN * path.pipe(before));
        (self.min_rtt, self.was_empty) = (path.min_rtt, is_empty);
        None
    }

    /// Whether every flow like this one must have drained by now. Each does within a cycle of seeing the queue
    /// empty, and that shows two round trips later.
    fn is_late(
        &self,
        now: Instant,
        (before, outcome): (&Outcome, &Outcome),
        path: &PathModel,
        scale: &Scale,
    ) -> bool {
        let waited = seconds(now, self.began);
        let is_overdue =
            seconds(now, path.emptied) > scale.cycle(path.min_rtt + before.detour) + scale.patience();
        waited > scale.patience() + 2.0 * outcome.standing_rtt
            || is_overdue && waited > 2.0 * before.standing_rtt + scale.jitter
    }
}
