//! An episode's random requests, with what each must find if they run one after another.

use fastrand::Rng;
use veroce_proto::{Completed, Operation, Remote};

use super::episode::{Episode, TARGET_BYTES, length, noise};

pub struct Step {
    pub operation: Operation,
    /// What it sends, or what it must fetch.
    pub bytes: Vec<u8>,
}

pub struct Script<'a> {
    episode: &'a Episode,
    rng: Rng,
    target: Remote,
    /// The responder's target after every step so far.
    model: Vec<u8>,
    /// The steps so far that take a receive request.
    pub letters: u64,
}

impl Step {
    pub fn completed(&self) -> Completed {
        match self.operation {
            Operation::Read(_) => Completed::Read,
            Operation::FetchAdd(..) => Completed::FetchAdd,
            Operation::CompareSwap { .. } => Completed::CompareSwap,
            Operation::Write(_) | Operation::WriteWithImmediate(..) => Completed::Write,
            _ => Completed::Send,
        }
    }

    pub fn fetches(&self) -> bool {
        !matches!(self.completed(), Completed::Write | Completed::Send)
    }

    pub fn changes_target(&self) -> bool {
        !matches!(self.completed(), Completed::Read | Completed::Send)
    }

    pub fn takes_receive(&self) -> bool {
        self.completed() == Completed::Send || matches!(self.operation, Operation::WriteWithImmediate(..))
    }
}

impl<'a> Script<'a> {
    pub fn new(episode: &'a Episode, target: Remote) -> Self {
        Self { episode, rng: Rng::with_seed(!episode.seed), target, model: vec![0; TARGET_BYTES], letters: 0 }
    }

    pub fn step(&mut self) -> Step {
        let len = length(&mut self.rng);
        let at = self.rng.usize(..=TARGET_BYTES - len);
        let (remote, number) = (self.target.offset(at as u64), self.letters as u32);
        let step = match self.rng.u8(..10) {
            0..3 => self.write(Operation::Write(remote), at, len),
            3 => self.write(Operation::WriteWithImmediate(remote, number), at, len),
            4..6 => Step { operation: Operation::Read(remote), bytes: self.model[at..at + len].to_vec() },
            6..8 => self.atomic(),
            8 => Step { operation: Operation::Send, bytes: self.episode.letter(self.letters) },
            _ => Step {
                operation: Operation::SendWithImmediate(number),
                bytes: self.episode.letter(self.letters),
            },
        };
        self.letters += u64::from(step.takes_receive());
        step
    }

    /// A Read of the whole target, which finds any byte that no earlier Read looked at.
    pub fn audit(&self) -> Step {
        Step { operation: Operation::Read(self.target), bytes: self.model.clone() }
    }

    fn write(&mut self, operation: Operation, at: usize, len: usize) -> Step {
        let bytes = noise(&mut self.rng, len);
        self.model[at..at + len].copy_from_slice(&bytes);
        Step { operation, bytes }
    }

    fn atomic(&mut self) -> Step {
        let index = self.rng.usize(..TARGET_BYTES / 8);
        let (at, operand) = (self.target.offset(index as u64 * 8), self.rng.u64(..));
        let word = &mut self.model.as_chunks_mut::<8>().0[index];
        let old = u64::from_ne_bytes(*word);
        let (operation, new) = match self.rng.u8(..3) {
            0 => (Operation::CompareSwap { at, compare: old, swap: operand }, operand),
            1 => (Operation::CompareSwap { at, compare: !old, swap: operand }, old),
            _ => (Operation::FetchAdd(at, operand), old.wrapping_add(operand)),
        };
        *word = new.to_ne_bytes();
        Step { operation, bytes: old.to_ne_bytes().to_vec() }
    }
}
