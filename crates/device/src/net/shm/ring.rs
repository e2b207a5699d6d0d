//! A queue of packets in a sealed `memfd`, with one writer and one reader, neither of which trusts the other.
//!
//! The memory is a row of *blocks*. The writer fills one with *records*, and ends it with a link to the lowest block
//! that the reader has left. So a ring touches only as many pages as it has ever had in flight. With a large window,
//! several blocks are filled as one.
//!
//! A record is a packet or a train: a cache line with a tag and the transport headers, then the payload in whole lines.
//! It counts only once the writer has published its number, so a writer that dies halfway leaves the ring whole. Each end keeps its own
//! position, and checks every word that it loads before it uses it.

#![allow(unsafe_code)]

use std::arch::asm;
use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};
use veroce_proto::Mtu;
use veroce_wire::Header;

use crate::net::Descriptor;

const LINE: usize = 64;
/// Five pages, which hold four of the largest records with room for acknowledgments between them.
const BLOCK: usize = 20 << 10;
/// A set of blocks is one bit for each.
type Blocks = u128;
const LEN: usize = BLOCK * Blocks::BITS as usize;
const MAX_RECORDS: u64 = (LEN / LINE) as u64;
const MAX_PAYLOAD: usize = Mtu::MAX.bytes() as usize;
/// So many blocks as one hold a whole burst, which is then one copy at each end. They start at a multiple of this.
const WIDE: u32 = 4;
/// The least window that has wide blocks. Two nearly empty ones add under a third to its pages.
const WIDE_WINDOW: u64 = 512 << 10;
/// How far ahead the writer asks for the lines that it will write. The reader's cache has them from their last use.
const WRITE_AHEAD: usize = 8 * LINE;

/// A tag is a payload's length. That of a train has the code of its MTU too.
const MTU_SHIFT: u32 = 24;
/// Or else it has this and the number of the next block, and says whether that is wide.
const LINK: u32 = 1 << 31;
const LINK_IS_WIDE: u32 = 1 << 30;
const TAG_LEN: usize = size_of::<u32>();

/// A packet's transport headers, and whatever follows those that are shorter than the longest.
pub(crate) type Headers = [u8; Header::MAX_LEN];
const _: () = assert!(TAG_LEN + size_of::<Headers>() <= LINE);

/// The words at the start of block 0, by offset. They are two lines apart, since CPUs fetch lines in pairs.
#[derive(Clone, Copy)]
enum Word {
    /// The records that the writer has published.
    Published = 0,
    /// The links that the reader has followed.
    BlocksLeft = 128,
    /// Not zero while the reader wants to be woken.
    Asleep = 256,
}
const WORDS_LEN: usize = 384;

/// What the ring holds is not what a writer could have put there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Corrupt;

struct Mapping(MmapRaw);

impl Mapping {
    fn new(file: &Descriptor) -> io::Result<Self> {
        let map = MmapOptions::new().len(LEN).map_raw(file.as_raw_fd())?;
        // A forked child would keep the pages alive, and a huge page would bring in blocks that nobody uses.
        _ = map.advise(Advice::DontFork);
        _ = map.advise(Advice::NoHugePage);
        Ok(Self(map))
    }

    #[inline]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(offset + len <= LEN);
        self.0.as_mut_ptr().wrapping_add(offset)
    }

    /// Asks for two lines from `offset` on, unless they are past `end`, so that stores to them will not wait.
    #[inline]
    fn prefetch_to_write(&self, offset: usize, end: usize) {
        for line in [offset, offset + LINE].into_iter().filter(|line| *line < end) {
            let line = self.0.as_ptr().wrapping_add(line);
            // SAFETY: a prefetch changes nothing that a program can see, whatever its address.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!("prfm pstl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    }

    /// Asks for the lines of a short record and an acknowledgment, so that they come together.
    #[inline]
    fn prefetch_to_read(&self, offset: usize) {
        for line in [offset, offset + LINE, offset + 2 * LINE] {
            let line = self.0.as_ptr().wrapping_add(line);
            // SAFETY: as above.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!("prfm pldl1keep, [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
    }

    #[inline]
    fn word(&self, word: Word) -> &AtomicU64 {
        // SAFETY: the word is aligned, lives as long as the mapping, and is only ever used as an atomic here.
        unsafe { AtomicU64::from_ptr(self.at(word as usize, size_of::<u64>()).cast()) }
    }
}

/// Where the next record goes, and where its block ends.
#[derive(Clone, Copy)]
struct Cursor {
    at: usize,
    end: usize,
}

impl Cursor {
    const FIRST: Self = Self { at: WORDS_LEN, end: BLOCK };

    /// The start of the block that a link leads to, if it is in the ring.
    fn after(link: u32) -> Option<Self> {
        let (block, width) = (link & !(LINK | LINK_IS_WIDE), if link & LINK_IS_WIDE == 0 { 1 } else { WIDE });
        let end = Some(block + width).filter(|end| *end <= Blocks::BITS)?;
        Some(Self { at: (block as usize * BLOCK).max(WORDS_LEN), end: end as usize * BLOCK })
    }

    /// The longest payload that fits.
    #[inline]
    fn room(self) -> usize {
        (self.end - self.at).saturating_sub(2 * LINE)
    }

    /// Whether a record fits, with a line left for the link.
    #[inline]
    fn has_room(self, payload_len: usize) -> bool {
        self.at + record_len(payload_len) + LINE <= self.end
    }
}

#[inline]
fn record_len(payload_len: usize) -> usize {
    LINE + payload_len.next_multiple_of(LINE)
}

pub(crate) struct Writer {
    mapping: Mapping,
    cursor: Cursor,
    written: u64,
    /// What had been written when the reader was last asked whether it sleeps.
    announced: u64,
    /// The blocks that the reader has not left, oldest first, and how many it has.
    in_use: VecDeque<Blocks>,
    blocks_left: u64,
    free: Blocks,
    /// The blocks that have pages.
    touched: Blocks,
    is_wide: bool,
}

impl Writer {
    /// Makes a ring, and the file by which a reader maps it.
    pub(super) fn create() -> io::Result<(Self, Descriptor)> {
        // Passing this limit would raise SIGXFSZ.
        if getrlimit(Resource::RLIMIT_FSIZE)?.0 < LEN as libc::rlim_t {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let file = Descriptor::new(memfd_create(
            "veroce-ring",
            MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING,
        )?);
        nix::unistd::ftruncate(&file, LEN as libc::off_t)?;
        let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
        fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
        let writer = Self {
            mapping: Mapping::new(&file)?,
            cursor: Cursor::FIRST,
            written: 0,
            announced: 0,
            in_use: [1].into(),
            blocks_left: 0,
            free: !1,
            touched: 1,
            is_wide: false,
        };
        Ok((writer, file))
    }

    /// Lends the room for a packet to `fill`, which only writes there. It becomes a record unless `fill` fails.
    /// Returns `None` if the ring is full.
    #[inline]
    pub fn push<E>(
        &mut self,
        payload_len: usize,
        fill: impl FnOnce(&mut Headers, &mut [u8]) -> Result<(), E>,
    ) -> Option<Result<(), E>> {
        assert!(payload_len <= MAX_PAYLOAD);
        if !self.cursor.has_room(payload_len) {
            self.link()?;
        }
        self.mapping.prefetch_to_write(self.cursor.at + WRITE_AHEAD, self.cursor.end);
        Some(self.fill(payload_len as u32, payload_len, fill))
    }

    /// The same for as many as fit in one record of a train's `packets`. It tells `fill` how many, and returns that.
    #[inline]
    pub fn push_train<E>(
        &mut self,
        mtu: Mtu,
        packets: u32,
        fill: impl FnOnce(u32, &mut Headers, &mut [u8]) -> Result<(), E>,
    ) -> Option<Result<u32, E>> {
        if !self.cursor.has_room(mtu.bytes() as usize) {
            self.link()?;
        }
        let packets = packets.min(self.cursor.room() as u32 / mtu.bytes());
        let len = packets * mtu.bytes();
        let tag = u32::from(mtu.code()) << MTU_SHIFT | len;
        Some(self.fill(tag, len as usize, |headers, room| fill(packets, headers, room)).map(|()| packets))
    }

    #[inline]
    fn fill<E>(
        &mut self,
        tag: u32,
        payload_len: usize,
        fill: impl FnOnce(&mut Headers, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let record = self.mapping.at(self.cursor.at, LINE + payload_len);
        // SAFETY: the record is aligned and within the mapping, and its three parts do not overlap. A reader that
        // keeps the rules leaves it alone until it is published. One that does not changes bytes that we never load.
        let (headers, payload) = unsafe {
            record.cast::<u32>().write(tag);
            (&mut *record.add(TAG_LEN).cast(), std::slice::from_raw_parts_mut(record.add(LINE), payload_len))
        };
        fill(headers, payload).map(|()| {
            self.cursor.at += record_len(payload_len);
            self.written += 1;
        })
    }

    /// Goes on in another block, and lets the reader start on this one meanwhile.
    fn link(&mut self) -> Option<()> {
        self.reclaim();
        const WIDE_BLOCK: Blocks = (1 << WIDE) - 1;
        let is_free = |first: &u32| self.free >> first & WIDE_BLOCK == WIDE_BLOCK;
        let wide = self.is_wide.then(|| (0..Blocks::BITS).step_by(WIDE as usize).find(is_free)).flatten();
        let narrow = self.free.trailing_zeros();
        let link = wide.map_or(LINK | narrow, |first| LINK | LINK_IS_WIDE | first);
        let cursor = Cursor::after(link)?;
        let blocks = wide.map_or_else(|| 1 << narrow, |first| WIDE_BLOCK << first);
        // SAFETY: every block keeps an aligned line for its link.
        unsafe { self.mapping.at(self.cursor.at, TAG_LEN).cast::<u32>().write(link) };
        self.written += 1;
        self.show();
        self.free &= !blocks;
        self.touched |= blocks;
        self.in_use.push_back(blocks);
        self.cursor = cursor;
        Some(())
    }

    fn reclaim(&mut self) {
        let claimed = self.mapping.word(Word::BlocksLeft).load(Acquire).saturating_sub(self.blocks_left);
        let count = claimed.min(self.in_use.len() as u64 - 1);
        self.in_use.drain(..count as usize).for_each(|blocks| self.free |= blocks);
        self.blocks_left += count;
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.written != self.announced
    }

    /// Lets a reader that is awake start on the records so far.
    #[inline]
    pub(super) fn show(&self) {
        self.mapping.word(Word::Published).store(self.written, Release);
    }

    /// Shows the reader all records. Returns whether it sleeps, and must be woken.
    #[inline]
    pub(super) fn publish(&mut self) -> bool {
        self.announced = self.written;
        // With the fence of a reader that is going to sleep: it sees these records, or we see its word.
        self.mapping.word(Word::Published).store(self.written, SeqCst);
        let asleep = self.mapping.word(Word::Asleep);
        asleep.load(SeqCst) != 0 && asleep.swap(0, Relaxed) != 0
    }

    /// Fits the ring to so many bytes in flight, and gives back the pages of the free blocks that they do not need.
    pub(super) fn trim(&mut self, window: u64) {
        self.is_wide = window >= WIDE_WINDOW;
        let width = if self.is_wide { WIDE as usize } else { 1 };
        let full_records = (width * BLOCK - LINE) / record_len(MAX_PAYLOAD);
        // The first block in use and the last may be nearly empty.
        let needed = (window as usize / (full_records * record_len(MAX_PAYLOAD)) + 2) * width;
        let surplus = self.touched & Blocks::MAX.unbounded_shl(needed as u32);
        if surplus == 0 {
            return;
        }
        self.reclaim();
        for block in (0..Blocks::BITS as usize).filter(|block| (surplus & self.free) >> block & 1 == 1) {
            // Where pages are larger, the advice would reach into the neighbouring blocks.
            if BLOCK.is_multiple_of(page_size()) {
                // SAFETY: the block is free, so nothing refers to its bytes.
                _ = unsafe {
                    self.mapping.0.unchecked_advise_range(UncheckedAdvice::Remove, block * BLOCK, BLOCK)
                };
            }
            self.touched &= !(1 << block);
        }
    }
}

fn page_size() -> usize {
    nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)
        .ok()
        .flatten()
        .map_or(usize::MAX, |size| size as usize)
}

/// A packet or a train that the ring lends until its next is asked for.
pub(crate) struct Record<'a> {
    /// A copy, which cannot change between its checks and its use.
    pub headers: Headers,
    /// In the ring, where a faulty writer may change it. It is only to be copied, never looked at.
    pub payload: &'a [u8],
    /// For a train: the payload of each packet, of which it has a whole number.
    pub mtu: Option<Mtu>,
}

pub(crate) struct Reader {
    mapping: Mapping,
    cursor: Cursor,
    read: u64,
    /// The records that the writer had published when we last looked.
    published: u64,
    blocks_left: u64,
}

impl Reader {
    /// Maps a ring, if no access to it can raise SIGBUS: it is ordinary memory, whole, and cannot shrink.
    pub(super) fn open(file: &Descriptor) -> io::Result<Self> {
        let seals = SealFlag::from_bits_retain(fcntl(file, FcntlArg::F_GET_SEALS)?);
        let is_safe = seals.contains(SealFlag::F_SEAL_SHRINK)
            && fstatfs(file.as_fd())?.filesystem_type() == TMPFS_MAGIC
            && nix::sys::stat::fstat(file)?.st_size == LEN as libc::off_t;
        if !is_safe {
            return Err(io::ErrorKind::InvalidData.into());
        }
        Ok(Self {
            mapping: Mapping::new(file)?,
            cursor: Cursor::FIRST,
            read: 0,
            published: 0,
            blocks_left: 0,
        })
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.mapping.word(Word::Published).load(Relaxed) == self.read
    }

    /// Finds how many records there are now. [`pop`](Self::pop) gives no later ones.
    #[inline]
    pub fn refresh(&mut self) -> Result<(), Corrupt> {
        let published = self.mapping.word(Word::Published).load(Acquire);
        if published.wrapping_sub(self.read) > MAX_RECORDS {
            return Err(Corrupt);
        }
        self.published = published;
        self.mapping.prefetch_to_read(self.cursor.at);
        Ok(())
    }

    #[inline]
    pub fn pop(&mut self) -> Result<Option<Record<'_>>, Corrupt> {
        while self.read != self.published {
            self.read = self.read.wrapping_add(1);
            let line = self.mapping.at(self.cursor.at, LINE);
            // SAFETY: the line is aligned and within the mapping. The load is volatile, so it is made only once.
            let tag = unsafe { line.cast::<u32>().read_volatile() };
            if tag & LINK != 0 {
                self.cursor = Cursor::after(tag).ok_or(Corrupt)?;
                self.blocks_left += 1;
                self.mapping.word(Word::BlocksLeft).store(self.blocks_left, Release);
                continue;
            }
            let (len, mtu) = ((tag % (1 << MTU_SHIFT)) as usize, Mtu::from_code((tag >> MTU_SHIFT) as u8));
            let is_whole = mtu.map_or(tag as usize <= MAX_PAYLOAD, |mtu| {
                len > 0 && len.is_multiple_of(mtu.bytes() as usize)
            });
            if !is_whole || !self.cursor.has_room(len) {
                return Err(Corrupt);
            }
            let payload = self.mapping.at(self.cursor.at + LINE, len);
            self.cursor.at += record_len(len);
            let mut headers = [0; size_of::<Headers>()];
            for (index, word) in headers.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                // SAFETY: as for the tag.
                *word = unsafe { line.add(TAG_LEN).cast::<u32>().add(index).read_volatile() }.to_ne_bytes();
            }
            // SAFETY: the payload is within the mapping, and the writer leaves it alone until we leave its block,
            // which takes another call. If it does not, the bytes are wrong, but nothing depends on their value.
            let payload = unsafe { std::slice::from_raw_parts(payload, len) };
            return Ok(Some(Record { headers, payload, mtu }));
        }
        Ok(None)
    }

    /// Asks the writer to wake us for its next record. Returns whether the ring is still empty.
    pub(super) fn ask_to_be_woken(&self) -> bool {
        let asleep = self.mapping.word(Word::Asleep);
        if asleep.load(Relaxed) == 0 {
            asleep.store(1, Relaxed);
        }
        fence(SeqCst);
        self.is_empty()
    }
}

#[cfg(test)]
mod tests;
