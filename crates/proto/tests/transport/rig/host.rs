//! A host whose memory is checked: a QP may touch only what it has located, and every touch is recorded.

use std::collections::{HashMap, HashSet, VecDeque};
use std::time::Duration;

use veroce_proto::{
    Access, Atomic, Bind, Completion, Driver, Event, Fault, Flushed, Host, Instant, Memory, Outgoing,
    Payload, Place, Pool, QpId, ReceiveRequest,
};

use super::{Frame, Side};

#[derive(Clone, Copy, Debug)]
pub struct Region {
    pub start: u64,
    pub len: u64,
    pub access: Access,
}

/// Something that a QP did to its host. Memory is named with the key that led to it.
#[derive(Clone, Copy, Debug)]
pub enum Deed {
    Load(u32, Place),
    Store(u32, Place),
    StoreLast(u32, Place),
    Atomic(u32, Place),
    Complete(Completion),
}

/// An XRC shared receive queue, and the one key of its protection domain.
#[derive(Default)]
pub struct XrcSrq {
    pub key: u32,
    pub requests: VecDeque<ReceiveRequest>,
    pub completions: Vec<Completion>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flushing {
    No,
    Started,
    Ended(Result<Flushed, Fault>),
}

/// Memory whose pages must be asked for before they are touched.
#[derive(Default)]
pub struct Paging {
    /// How long they take to come.
    pub delay: Option<Duration>,
    pub due: Option<Instant>,
    /// Each page's number, and whether it is for writing.
    asked: Vec<(u64, bool)>,
    present: HashSet<(u64, bool)>,
}

impl Paging {
    const PAGE: u64 = 1024;

    pub fn bring_in(&mut self) {
        self.present.extend(self.asked.drain(..).flat_map(|(page, writes)| [(page, writes), (page, false)]));
    }

    fn absent(&self, place: Place, writes: bool) -> Vec<(u64, bool)> {
        let pages = place.address / Self::PAGE..(place.address + u64::from(place.len)).div_ceil(Self::PAGE);
        let pages = pages.take_while(|_| self.delay.is_some() && place.len > 0).map(|page| (page, writes));
        pages.filter(|page| !self.present.contains(page)).collect()
    }
}

pub struct CheckedHost {
    side: Side,
    pub bytes: Vec<u8>,
    pub regions: HashMap<u32, Region>,
    /// What has passed its checks since the QP was last called.
    located: Vec<(u32, Place, Access)>,
    pub journal: Vec<Deed>,
    pub outbox: Vec<Frame>,
    pub completions: Vec<Completion>,
    pub events: Vec<Event>,
    pub shared_receives: VecDeque<ReceiveRequest>,
    pub xrc_srqs: HashMap<u32, XrcSrq>,
    selected_srq: Option<u32>,
    /// What each range held as it was flushed.
    pub flushed: Vec<Vec<u8>>,
    /// Whether it leaves Flushes for later, and how far the present one has come.
    pub is_slow_to_flush: bool,
    pub flushing: Flushing,
    pub paging: Paging,
    now: Instant,
    pool: Pool,
}

impl CheckedHost {
    pub fn new(side: Side, bytes: Vec<u8>) -> Self {
        Self {
            side,
            bytes,
            regions: HashMap::new(),
            located: Vec::new(),
            journal: Vec::new(),
            outbox: Vec::new(),
            completions: Vec::new(),
            events: Vec::new(),
            shared_receives: VecDeque::new(),
            xrc_srqs: HashMap::new(),
            selected_srq: None,
            flushed: Vec::new(),
            is_slow_to_flush: false,
            flushing: Flushing::No,
            paging: Paging::default(),
            now: Instant::ZERO,
            pool: Pool::default(),
        }
    }

    /// The key under which `place` was located for one of `rights`, or for anything if there are none.
    fn permit(&self, place: Place, rights: Access) -> u32 {
        assert_eq!(
            self.paging.absent(place, !rights.is_empty()),
            [],
            "{place:?} was touched before it was in"
        );
        let covers = |located: &Place| {
            located.address <= place.address
                && place.address + u64::from(place.len) <= located.address + u64::from(located.len)
        };
        let found = self.located.iter().rfind(|(_, located, access)| {
            covers(located) && (rights.is_empty() || access.intersects(rights))
        });
        found.unwrap_or_else(|| panic!("{place:?} was touched without passing its checks")).0
    }

    fn xrc_srq(&mut self) -> Option<&mut XrcSrq> {
        assert_eq!(
            self.selected_srq.is_none(),
            self.xrc_srqs.is_empty(),
            "a target acts with no SRQ selected"
        );
        self.xrc_srqs.get_mut(&self.selected_srq?)
    }

    fn at(&mut self, place: Place) -> &mut [u8] {
        &mut self.bytes[place.address as usize..][..place.len as usize]
    }

    fn write(&mut self, place: Place, bytes: &[u8]) -> u32 {
        self.at(place).copy_from_slice(bytes);
        self.permit(place, Access::LOCAL_WRITE | Access::REMOTE_WRITE)
    }
}

impl Driver<()> for CheckedHost {
    /// Places are good only during the call that located them.
    fn select(&mut self, now: Instant, _id: QpId, _attached: &()) {
        self.now = now;
        self.located.clear();
        self.selected_srq = None;
    }
}

impl Memory for CheckedHost {
    fn locate(&mut self, key: u32, address: u64, len: u32, access: Access) -> Result<Place, Fault> {
        if self.xrc_srq().is_some_and(|srq| srq.key != key) {
            return Err(Fault::Domain);
        }
        let region = self.regions.get(&key).ok_or(Fault::UnknownKey)?;
        if !region.access.contains(access) {
            return Err(Fault::Rights(access));
        }
        let end = address.checked_add(len.into());
        if address < region.start || end.is_none_or(|end| end > region.start + region.len) {
            return Err(Fault::Bounds { start: region.start, len: region.len });
        }
        let place = Place { address, len };
        self.located.push((key, place, access));
        Ok(place)
    }

    fn pages_on_demand(&self) -> bool {
        self.paging.delay.is_some()
    }

    fn awaits_pages(&mut self, _key: u32, place: Place, writes: bool) -> bool {
        let absent = self.paging.absent(place, writes);
        if !absent.is_empty() {
            self.paging.due.get_or_insert(self.now + self.paging.delay.unwrap());
            self.paging.asked.extend(&absent);
        }
        !absent.is_empty()
    }

    fn store(&mut self, place: Place, bytes: &[u8]) {
        let key = self.write(place, bytes);
        self.journal.push(Deed::Store(key, place));
    }

    fn store_last(&mut self, place: Place, bytes: &[u8]) {
        let key = self.write(place, bytes);
        self.journal.push(Deed::StoreLast(key, place));
    }

    fn atomic(&mut self, place: Place, atomic: Atomic) -> u64 {
        assert!(place.address.is_multiple_of(8), "an atomic on {place:?}");
        self.journal.push(Deed::Atomic(self.permit(place, Access::REMOTE_ATOMIC), place));
        let original = u64::from_ne_bytes((*self.at(place)).try_into().unwrap());
        let new = match atomic {
            Atomic::CompareSwap { compare, swap } if compare == original => swap,
            Atomic::CompareSwap { .. } => original,
            Atomic::FetchAdd(add) => original.wrapping_add(add),
        };
        self.at(place).copy_from_slice(&new.to_ne_bytes());
        original
    }

    fn flush(&mut self, rkey: u32, range: Option<(u64, u32)>, placement: Access) -> Result<Flushed, Fault> {
        let region = self.regions.get(&rkey).ok_or(Fault::UnknownKey)?;
        let (address, len) = range.unwrap_or((region.start, region.len as u32));
        let place = self.locate(rkey, address, len, placement)?;
        match std::mem::replace(&mut self.flushing, Flushing::No) {
            Flushing::Ended(outcome) => return outcome,
            Flushing::Started => panic!("a Flush began before the last had ended"),
            Flushing::No => {}
        }
        let bytes = self.at(place).to_vec();
        self.flushed.push(bytes);
        if !self.is_slow_to_flush {
            return Ok(Flushed::Now);
        }
        self.flushing = Flushing::Started;
        Ok(Flushed::Later)
    }

    fn bind(&mut self, bind: &Bind) -> Result<(), Fault> {
        self.regions.get(&bind.lkey).ok_or(Fault::UnknownKey)?;
        self.regions.insert(bind.rkey, Region { start: bind.address, len: bind.len, access: bind.access });
        Ok(())
    }

    fn invalidate(&mut self, rkey: u32) -> Result<(), Fault> {
        self.regions.remove(&rkey).map(drop).ok_or(Fault::UnknownKey)
    }
}

impl Host for CheckedHost {
    fn send(&mut self, packet: Outgoing<'_>) {
        let mut payload = Vec::with_capacity(packet.payload.len());
        match packet.payload {
            Payload::Bytes(bytes) => payload.extend_from_slice(bytes),
            Payload::Places(places) => {
                for place in places {
                    self.journal.push(Deed::Load(self.permit(*place, Access::empty()), *place));
                    payload.extend_from_slice(self.at(*place));
                }
            }
        }
        self.outbox.push(Frame::new(self.side, packet.envelope, packet.header, &payload));
    }

    fn complete(&mut self, completion: Completion) {
        self.journal.push(Deed::Complete(completion));
        self.xrc_srq().into_iter().for_each(|srq| srq.completions.push(completion));
        self.completions.push(completion);
    }

    fn notify(&mut self, event: Event) {
        self.events.push(event);
    }

    fn take_shared_receive(&mut self) -> Option<ReceiveRequest> {
        match self.xrc_srq() {
            Some(srq) => srq.requests.pop_front(),
            None => self.shared_receives.pop_front(),
        }
    }

    fn select_xrc_srq(&mut self, number: u32) -> bool {
        self.selected_srq = Some(number).filter(|number| self.xrc_srqs.contains_key(number));
        self.selected_srq.is_some()
    }

    fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }
}
