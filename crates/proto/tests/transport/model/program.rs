//! Draws one side's requests, and runs them in sequence on plain memory: this is the reference model.
//!
//! Each request has keys of its own, which cover just its buffers, so every touch names its request.

use std::ops::Range;

use fastrand::Rng;
use veroce_proto::{Access, Bind, Operation, Remote, Sge};

use super::scenario::{Scenario, pick};
use crate::rig::{ALL, Pair, Side};

/// The zones of a side's memory: what it sends, where its results go, and two for its peer to work on.
const SOURCES: u32 = 0;
const RESULTS: u32 = 1;
const TARGETS: u32 = 2;
/// Keys below this belong to no request.
const FIRST_KEY: u32 = 0x100;
/// A request's keys: four for each side's buffers, and one to invalidate.
pub const KEYS_PER_REQUEST: u32 = 16;
const REMOTE_KEYS: u32 = 4;
const WINDOW_KEY: u32 = 8;

pub fn first_key(side: Side, index: usize) -> u32 {
    FIRST_KEY + (2 * index as u32 + side as u32) * KEYS_PER_REQUEST
}

/// The side that posted the request that has this key, and its index.
pub fn owner(key: u32) -> (Side, usize) {
    let request = (key - FIRST_KEY) / KEYS_PER_REQUEST;
    ([Side::A, Side::B][request as usize % 2], request as usize / 2)
}

pub fn span(sge: &Sge) -> Range<usize> {
    sge.address as usize..sge.address as usize + sge.len as usize
}

#[derive(Debug)]
pub struct Step {
    pub operation: Operation,
    pub len: u32,
    pub local: Vec<Sge>,
    pub inline: Option<Vec<u8>>,
    /// The receive request that it takes.
    pub receive: Option<Vec<Sge>>,
    pub signaled: bool,
    pub fence: bool,
    pub solicited: bool,
    /// What it changes in the peer's memory, and in its own.
    pub changes: [Vec<Range<usize>>; 2],
}

#[derive(Debug)]
pub struct Program {
    pub side: Side,
    pub steps: Vec<Step>,
}

struct Author<'a> {
    rng: &'a mut Rng,
    scenario: &'a Scenario,
    pair: &'a mut Pair,
    side: Side,
    /// The bytes of each zone that have been given out once.
    used: [u32; 3],
    /// What the Reads and atomics since the last fence touch, and whether each is a Read.
    outstanding: Vec<(Range<usize>, bool)>,
}

impl Program {
    /// Leaves in `memories` what the program should.
    pub fn draw(
        rng: &mut Rng,
        scenario: &Scenario,
        side: Side,
        memories: &mut [Vec<u8>; 2],
        pair: &mut Pair,
    ) -> Self {
        let count = if side == Side::B && rng.u32(..4) == 0 { 0 } else { rng.usize(1..=scenario.requests) };
        let [a, b] = memories;
        let (own, peers) = if side == Side::A { (a, b) } else { (b, a) };
        let mut author = Author { rng, scenario, pair, side, used: [0; 3], outstanding: Vec::new() };
        let mut steps: Vec<_> = (0..count).map_while(|index| author.step(index, own, peers)).collect();
        if let Some(last) = steps.last_mut() {
            last.signaled = true;
        }
        Self { side, steps }
    }
}

impl Author<'_> {
    fn len(&mut self) -> u32 {
        let mtu = self.scenario.setup.mtu.bytes();
        match self.rng.u32(..8) {
            0 => pick(self.rng, &[0, 1, mtu - 1, mtu, mtu + 1, 2 * mtu]),
            1..=3 => self.rng.u32(1..64),
            4..=6 => self.rng.u32(..4 * mtu),
            _ => self.rng.u32(..self.scenario.zone / if self.scenario.requests > 100 { 32 } else { 3 }),
        }
    }

    /// Room for `len` bytes in a zone, unless it is full and nothing may overlap.
    fn room(&mut self, zone: u32, len: u32) -> Option<u64> {
        let size = self.scenario.zone * if zone == TARGETS { 2 } else { 1 };
        let used = &mut self.used[zone as usize];
        let is_full = *used + len > size;
        let reuses =
            self.scenario.overlaps && (is_full || self.rng.u32(..if zone == TARGETS { 2 } else { 6 }) == 0);
        let offset = if zone == SOURCES {
            self.rng.u32(..=size - len)
        } else if reuses {
            // Most land near the start, so that they meet.
            let reach = pick(self.rng, &[0, 64, self.scenario.setup.mtu.bytes() * 4, size]);
            self.rng.u32(..=reach.min(size - len))
        } else if is_full {
            return None;
        } else {
            std::mem::replace(used, (*used + len + self.rng.u32(..16)).next_multiple_of(8))
        };
        Some((zone * self.scenario.zone + offset).into())
    }

    /// `len` bytes in up to four pieces, in any order, with gaps between them.
    fn scatter(&mut self, side: Side, zone: u32, len: u32, first_key: u32) -> Option<Vec<Sge>> {
        const MAX_GAP: u32 = 8;
        let count = pick(self.rng, &[1, 1, 2, 4]);
        let (mut address, mut left) = (self.room(zone, len + count * MAX_GAP)?, len);
        let access = if zone == SOURCES { Access::empty() } else { Access::LOCAL_WRITE };
        let mut sges = Vec::new();
        for piece in 0..count {
            let len = if piece + 1 == count { left } else { self.rng.u32(..=left) };
            sges.push(Sge { address, len, lkey: first_key + piece });
            self.pair.node(side).register(first_key + piece, address, len.into(), access);
            (address, left) = (address + u64::from(len + self.rng.u32(..MAX_GAP)), left - len);
        }
        self.rng.shuffle(&mut sges);
        Some(sges)
    }

    fn remote(&mut self, len: u32, key: u32, access: Access) -> Option<Remote> {
        let address = self.room(TARGETS, len)?;
        let address = if access == Access::REMOTE_ATOMIC { address & !7 } else { address };
        Some(self.pair.node(self.side.other()).register(key + REMOTE_KEYS, address, len.into(), access))
    }

    fn step(&mut self, index: usize, own: &mut [u8], peers: &mut [u8]) -> Option<Step> {
        let (key, side, peer) = (first_key(self.side, index), self.side, self.side.other());
        let (mut len, value) = (self.len(), self.rng.u64(..));
        let word = |at: Remote| u64::from_ne_bytes(peers[at.address as usize..][..8].try_into().unwrap());
        let operation = match self.rng.u32(..24) {
            0..=2 => Operation::Send,
            3..=4 => Operation::SendWithImmediate(value as u32),
            5 => Operation::SendWithInvalidate(
                self.pair.node(peer).register(key + WINDOW_KEY, 0, 0, Access::REMOTE).rkey,
            ),
            6..=11 => Operation::Write(self.remote(len, key, Access::REMOTE_WRITE)?),
            12..=13 => {
                Operation::WriteWithImmediate(self.remote(len, key, Access::REMOTE_WRITE)?, value as u32)
            }
            14..=18 => Operation::Read(self.remote(len, key, Access::REMOTE_READ)?),
            19..=20 => Operation::FetchAdd(self.remote(8, key, Access::REMOTE_ATOMIC)?, value),
            21..=22 => {
                let at = self.remote(8, key, Access::REMOTE_ATOMIC)?;
                Operation::CompareSwap { at, compare: word(at) ^ self.rng.u64(..2), swap: value }
            }
            _ => {
                let rkey = key + WINDOW_KEY;
                Operation::Bind(Bind {
                    window: rkey,
                    rkey,
                    lkey: ALL,
                    address: 0,
                    len: 0,
                    access: Access::REMOTE,
                })
            }
        };
        let at = |at: Remote, len: u32| vec![Sge { address: at.address, len, lkey: at.rkey }];
        let (mut receive, mut inline, mut fetched) = (None, None, None);
        let (local, changes) = match operation {
            Operation::Bind(_) => {
                len = 0;
                (Vec::new(), [Vec::new(), Vec::new()])
            }
            Operation::Read(from) => {
                let (local, from) = (self.scatter(side, RESULTS, len, key)?, span(&at(from, len)[0]));
                let results = fill(own, &local, &peers[from.clone()]);
                fetched = Some((from, true));
                (local, [Vec::new(), results])
            }
            Operation::FetchAdd(target, _) | Operation::CompareSwap { at: target, .. } => {
                len = 8;
                let (local, original) = (self.scatter(side, RESULTS, 8, key)?, word(target));
                let new = match operation {
                    Operation::CompareSwap { compare, .. } if compare != original => original,
                    Operation::CompareSwap { .. } => value,
                    _ => original.wrapping_add(value),
                };
                fetched = Some((span(&at(target, 8)[0]), false));
                let changes = [
                    fill(peers, &at(target, 8), &new.to_ne_bytes()),
                    fill(own, &local, &original.to_ne_bytes()),
                ];
                (local, changes)
            }
            _ => {
                let local = self.scatter(side, SOURCES, len, key)?;
                let bytes: Vec<u8> = local.iter().map(|sge| &own[span(sge)]).collect::<Vec<_>>().concat();
                let into = match operation {
                    Operation::Write(to) => at(to, len),
                    Operation::WriteWithImmediate(to, _) => {
                        receive = Some(Vec::new());
                        at(to, len)
                    }
                    _ => {
                        let room = len + pick(self.rng, &[0, 0, 100]);
                        receive.insert(self.scatter(peer, TARGETS, room, key + REMOTE_KEYS)?).clone()
                    }
                };
                let changes = fill(peers, &into, &bytes);
                if len <= self.scenario.setup.spec.inline && self.rng.bool() {
                    inline = Some(bytes);
                }
                (local, [changes, Vec::new()])
            }
        };
        // Atomics keep their order among themselves. Anything else may overtake a Read or an atomic.
        let disturbs = |(touched, is_read): &(Range<usize>, bool)| {
            (*is_read || fetched.is_none())
                && changes[0].iter().any(|changed| changed.start < touched.end && touched.start < changed.end)
        };
        let fence = self.outstanding.iter().any(disturbs) || self.rng.u32(..20) == 0;
        if fence {
            self.outstanding.clear();
        }
        self.outstanding.extend(fetched);
        let (signaled, solicited) = (self.rng.u32(..4) > 0, self.rng.bool());
        Some(Step { operation, len, local, inline, receive, signaled, fence, solicited, changes })
    }
}

/// Scatters `bytes`, and returns where they went.
fn fill(memory: &mut [u8], sges: &[Sge], mut bytes: &[u8]) -> Vec<Range<usize>> {
    let filled = sges.iter().map(|sge| {
        let (piece, rest) = bytes.split_at(bytes.len().min(sge.len as usize));
        let range = span(&Sge { len: piece.len() as u32, ..*sge });
        memory[range.clone()].copy_from_slice(piece);
        bytes = rest;
        range
    });
    filled.filter(|range| !range.is_empty()).collect()
}
