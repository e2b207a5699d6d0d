//! Judges each packet of one PSN space: new, late, or sent again, and if so whether it had to be.
//!
//! The verdicts hold wherever the capture was taken. A packet lost before that point leaves a gap which
//! its retransmission fills; one lost after it appears twice, and the acknowledgments tell whether the
//! first copy had arrived.

use std::collections::BTreeMap;

use veroce_wire::assumed::RECEIVE_WINDOW;
use veroce_wire::{Header, Kind, Psn, SackEth};

/// How far behind the highest PSN anything is remembered.
const MEMORY: i64 = 2 * RECEIVE_WINDOW as i64;
/// A jump this long is a new use of the QP number. A 2 GiB Read takes 2^19 PSNs at the greatest MTU.
const RESTART: i64 = 1 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Recovery {
    Selective,
    GoBack,
    /// UC: what is lost stays lost.
    None,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// The first sight of its PSN, and not known to be a retransmission.
    Original,
    /// A retransmission, and the first sight of its PSN.
    Repair,
    /// Its PSN was seen before.
    Repeat,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// Retransmissions of packets that the receiver lacked.
    pub needed: u64,
    /// Those among them that the network is not to blame for.
    pub refused: u64,
    pub needless: u64,
    pub reordered: u64,
    pub reorder_depth: u64,
    /// PSNs passed over and never seen.
    pub unseen: u64,
}

/// PSNs that were passed over.
#[derive(Clone, Copy)]
struct Gap {
    end: i64,
    /// Whether packets must have had them. A Read in RoCEv2 passes over PSNs on purpose.
    certain: bool,
}

/// What is known of one PSN's retransmissions.
#[derive(Clone, Copy, Default)]
struct Resends {
    /// Those counted as needed, until the receiver reports a duplicate.
    lost: u32,
    /// Those counted as needless before that report comes.
    foreseen: u32,
}

/// PSNs are unwrapped into positions, which count from the first one seen.
pub struct Space {
    recovery: Recovery,
    first: Psn,
    highest: i64,
    previous: i64,
    acked: i64,
    /// The packet at `highest`.
    last: Header,
    gaps: BTreeMap<i64, Gap>,
    resends: BTreeMap<i64, Resends>,
    /// Words of 128 positions, with a bit for each that a SACK reported.
    sacked: BTreeMap<i64, u128>,
    /// The position that drew the last RNR NAK, until it is resent.
    not_ready: Option<i64>,
    refused_through: i64,
    /// The position that the last NAK asked for.
    asked_for: i64,
    /// Under go-back-N, packets that filled gaps: late, unless the sender turns out to have gone back.
    fillers: Counts,
    going_back: bool,
    counts: Counts,
}

impl Space {
    pub fn new(recovery: Recovery, first: &Header) -> Self {
        Self {
            recovery,
            first: first.bth.psn,
            highest: -1,
            previous: -1,
            acked: i64::MIN,
            last: *first,
            gaps: BTreeMap::from([(-MEMORY, Gap { end: 0, certain: false })]),
            resends: BTreeMap::new(),
            sacked: BTreeMap::new(),
            not_ready: None,
            refused_through: i64::MIN,
            asked_for: i64::MIN,
            fillers: Counts::default(),
            going_back: false,
            counts: Counts::default(),
        }
    }

    pub fn first_psn(&self) -> Psn {
        self.first
    }

    pub fn position(&self, psn: Psn) -> i64 {
        let highest = self.first + self.highest as u32;
        if highest.is_after(psn) {
            self.highest - i64::from(highest.distance_from(psn))
        } else {
            self.highest + i64::from(psn.distance_from(highest))
        }
    }

    /// Whether an acknowledgment with this PSN could be about this space.
    pub fn spans(&self, psn: Psn) -> bool {
        (-1..=self.highest + 1).contains(&self.position(psn))
    }

    pub fn counts(&self) -> Counts {
        let mut counts = self.counts;
        counts.reordered += self.fillers.reordered;
        counts.reorder_depth = counts.reorder_depth.max(self.fillers.reorder_depth);
        counts
    }

    pub fn packet(&mut self, header: &Header) -> Verdict {
        let mut at = self.position(header.bth.psn);
        if (at - self.highest).abs() > RESTART {
            *self = Self { counts: self.counts(), ..Self::new(self.recovery, header) };
            at = 0;
        }
        let reads_again = self.recovery == Recovery::GoBack && self.reads_again(at, header);
        let ahead = at > self.highest;
        let fresh = ahead || self.fill(at);
        if ahead {
            self.advance(at, header);
        }
        let resent = match self.recovery {
            Recovery::GoBack => self.go_back(at, fresh, ahead, reads_again),
            _ => self.select(at, fresh, header.bth.retransmission),
        };
        self.previous = at;
        match (fresh, resent) {
            (false, _) => Verdict::Repeat,
            (true, true) => Verdict::Repair,
            (true, false) => Verdict::Original,
        }
    }

    /// Whether a RoCEv2 Read Request asks again for a response that was lost, or for the rest of one.
    fn reads_again(&self, at: i64, header: &Header) -> bool {
        let end = |read: &Header| {
            (read.bth.opcode.kind() == Kind::ReadRequest)
                .then(|| read.reth.address.wrapping_add(read.reth.len.into()))
        };
        let is_rest = end(header) == end(&self.last) && header.reth.len < self.last.reth.len;
        let within_last = at - self.highest < i64::from(self.last.reth.len / 256);
        end(header).is_some() && (at <= self.acked.min(self.highest) || is_rest && within_last)
    }

    fn advance(&mut self, at: i64, header: &Header) {
        if at > self.highest + 1 {
            let (before, after) = (self.last.bth.opcode, header.bth.opcode);
            let between_responses =
                after.kind().is_response() && (before.position().ends() || after.position().starts());
            let certain =
                self.recovery != Recovery::GoBack || before.kind() != Kind::ReadRequest && !between_responses;
            self.gaps.insert(self.highest + 1, Gap { end: at, certain });
            self.counts.unseen += if certain { (at - self.highest - 1) as u64 } else { 0 };
        }
        (self.highest, self.last) = (at, *header);
        let oldest = at - MEMORY;
        forget(&mut self.gaps, |_, gap| gap.end <= oldest);
        forget(&mut self.resends, |at, _| at < oldest);
        forget(&mut self.sacked, |word, _| word < oldest >> 7);
    }

    /// Takes a position out of its gap, and says whether it was in one.
    fn fill(&mut self, at: i64) -> bool {
        let Some((&start, &gap)) = self.gaps.range(..=at).next_back().filter(|(_, gap)| at < gap.end) else {
            return false;
        };
        if start < at {
            self.gaps.insert(start, Gap { end: at, ..gap });
        } else {
            self.gaps.remove(&start);
        }
        if at + 1 < gap.end {
            self.gaps.insert(at + 1, gap);
        }
        self.counts.unseen -= u64::from(gap.certain);
        true
    }

    /// veRoCE flags what it resends.
    fn select(&mut self, at: i64, fresh: bool, flagged: bool) -> bool {
        if flagged && (fresh || !self.is_known_received(at)) {
            if self.need(at) && self.remembers(at) {
                self.resends.entry(at).or_default().lost += 1;
            }
        } else if !flagged && fresh {
            self.counts.late(self.highest - at);
        } else {
            // An original that comes after its retransmission was only late.
            if !flagged && self.acquit(at) {
                self.counts.late(self.highest - at);
            } else {
                self.counts.needless += 1;
            }
            if self.remembers(at) {
                self.resends.entry(at).or_default().foreseen += 1;
            }
        }
        flagged
    }

    /// RoCEv2 flags nothing, but resends everything from the first packet that the receiver lacks.
    fn go_back(&mut self, at: i64, fresh: bool, ahead: bool, reads_again: bool) -> bool {
        let turns_back = at <= self.previous;
        let was_late = turns_back && at == self.previous && self.fillers.reordered > 0;
        if !fresh && !turns_back && self.fillers.reordered > 0 {
            self.counts.needed += std::mem::take(&mut self.fillers).reordered;
        } else if ahead || turns_back {
            self.counts = self.counts();
            self.fillers = Counts::default();
        }
        self.going_back = !fresh || self.going_back && !ahead && !turns_back;
        let answered = at <= self.acked;
        if reads_again && (turns_back || fresh) && (fresh || answered) {
            self.counts.needed += 1;
            self.counts.refused += 1;
        } else if fresh && !self.going_back {
            self.fillers.late(self.highest - at);
            // The counts can wait for the packets that follow, but a chart needs its best guess now.
            return at == self.asked_for;
        } else if fresh || turns_back && !answered && !was_late {
            self.need(at);
        } else {
            self.counts.needless += 1;
        }
        true
    }

    /// Counts a needed retransmission, and says whether the packet was lost rather than refused.
    fn need(&mut self, at: i64) -> bool {
        let drew_rnr = self.not_ready.take_if(|refused| *refused == at).is_some();
        // A selective receiver refuses the packets behind that one too, and each is needed again.
        if drew_rnr && self.recovery == Recovery::Selective {
            self.refused_through = self.highest;
        }
        let refused = drew_rnr || at <= self.refused_through;
        self.counts.needed += 1;
        self.counts.refused += u64::from(refused);
        !refused
    }

    /// Takes back the verdict that a retransmission of this position was needed, if there was one.
    fn acquit(&mut self, at: i64) -> bool {
        let Some(resends) = self.resends.get_mut(&at).filter(|resends| resends.lost > 0) else {
            return false;
        };
        resends.lost -= 1;
        self.counts.needed -= 1;
        self.counts.needless += 1;
        true
    }

    fn remembers(&self, at: i64) -> bool {
        (self.highest - at).abs() <= MEMORY
    }

    fn is_known_received(&self, at: i64) -> bool {
        at <= self.acked || self.sacked.get(&(at >> 7)).is_some_and(|word| word >> (at & 127) & 1 == 1)
    }

    pub fn acknowledge(&mut self, psn: Psn) {
        let at = self.position(psn);
        if at <= self.highest + RESTART {
            self.acked = self.acked.max(at);
        }
    }

    pub fn nak(&mut self, psn: Psn) {
        self.acknowledge(psn - 1);
        self.asked_for = self.position(psn);
    }

    pub fn not_ready(&mut self, psn: Psn) {
        self.nak(psn);
        self.not_ready = Some(self.position(psn));
    }

    pub fn sack(&mut self, sack: &SackEth) {
        let (start, received) = (self.position(sack.start), sack.bitmap & sack.valid());
        if !self.remembers(start) {
            return;
        }
        let shift = (start & 127) as u32;
        *self.sacked.entry(start >> 7).or_default() |= received << shift;
        *self.sacked.entry((start >> 7) + 1).or_default() |= received.unbounded_shr(128 - shift);
        // A SACK of one packet reports a duplicate.
        if (sack.len, received) == (1, 1) {
            match self.resends.get_mut(&start) {
                Some(resends) if resends.foreseen > 0 => resends.foreseen -= 1,
                _ => drop(self.acquit(start)),
            }
        }
    }
}

impl Counts {
    fn late(&mut self, depth: i64) {
        self.reordered += u64::from(depth > 0);
        self.reorder_depth = self.reorder_depth.max(depth as u64);
    }
}

fn forget<T>(map: &mut BTreeMap<i64, T>, is_old: impl Fn(i64, &T) -> bool) {
    while let Some(oldest) = map.first_entry().filter(|entry| is_old(*entry.key(), entry.get())) {
        oldest.remove();
    }
}
