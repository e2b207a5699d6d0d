//! Which pages of a sparse region we have brought in. Any thread may look or add, with no lock.
//!
//! It is only advice. The kernel may take a page away again unannounced, and an access then faults as any other would.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use super::{MIN_PAGE, check_mapped};
use crate::Error;

/// A table has up to 2 to this power entries. Three levels cover 2^48 bytes.
const TABLE_BITS: u32 = 12;

/// It is made when a page under it first comes in.
type Table<T> = OnceLock<Box<[T]>>;

#[derive(Debug)]
pub(crate) struct Pages {
    /// The region's, by number.
    all: Range<u64>,
    /// The [`level`] of each, or 0.
    levels: Table<Table<Table<AtomicU8>>>,
}

/// A page that has been read may be a shared one, and fault again when it is written.
fn level(writes: bool) -> u8 {
    1 + u8::from(writes)
}

fn numbers(bytes: &Range<u64>) -> Range<u64> {
    let first = bytes.start / MIN_PAGE as u64;
    first..if bytes.is_empty() { first } else { bytes.end.div_ceil(MIN_PAGE as u64) }
}

/// Where a page is in its table, this many levels above the last.
fn index(page: u64, height: u32) -> usize {
    (page >> (TABLE_BITS * height)) as usize % (1 << TABLE_BITS)
}

impl Pages {
    pub fn new(bytes: Range<u64>) -> Self {
        Self { all: numbers(&bytes), levels: Table::new() }
    }

    /// Those of the region's pages that hold these bytes, counted from its first.
    fn holding(&self, bytes: &Range<u64>) -> impl Iterator<Item = u64> {
        let Range { start, end } = numbers(bytes);
        (start.max(self.all.start)..end.min(self.all.end)).map(|page| page - self.all.start)
    }

    pub fn are_in(&self, bytes: &Range<u64>, writes: bool) -> bool {
        let find =
            |page| Some(&self.levels.get()?[index(page, 2)].get()?[index(page, 1)].get()?[index(page, 0)]);
        self.holding(bytes).all(|page| find(page).is_some_and(|it| it.load(Relaxed) >= level(writes)))
    }

    /// Waits for them. Those that cannot come count as in too, so that an access goes ahead and fails.
    pub fn bring_in(&self, bytes: &Range<u64>, writes: bool) -> Result<(), Error> {
        let outcome = check_mapped(bytes.start as usize, (bytes.end - bytes.start) as usize, writes);
        for page in self.holding(bytes) {
            self.entry(self.entry(self.entry(&self.levels, page, 2), page, 1), page, 0)
                .fetch_max(level(writes), Relaxed);
        }
        outcome
    }

    fn entry<'a, T: Default>(&self, table: &'a Table<T>, page: u64, height: u32) -> &'a T {
        let len =
            || (self.all.end - self.all.start).div_ceil(1 << (TABLE_BITS * height)).min(1 << TABLE_BITS);
        &table.get_or_init(|| (0..len()).map(|_| T::default()).collect())[index(page, height)]
    }
}
