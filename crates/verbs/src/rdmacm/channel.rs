//! Event channels: a queue of notices, and a descriptor that is readable while it holds any.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::sync::{Arc, Mutex};

use veroce_device::Readiness;
use veroce_device::cm::{Event, Request};

use super::abi::rdma_event_channel;
use super::id::{Hold, Id};
use crate::calls::enter;
use crate::errno::{Result, or_null};
use crate::ibverbs::lock;

/// What happened to an id, before the program takes it as an event.
pub enum Notice {
    /// The result of a step that needs no peer: an event type and a status.
    Local(u32, c_int),
    /// A request that came on the interface of that index.
    Request(u32, Request),
    Peer(Event),
    Joined(std::net::IpAddr),
}

/// The channels that the program has made and not destroyed, by their C address.
static OPEN: Mutex<BTreeMap<usize, Arc<Channel>>> = Mutex::new(BTreeMap::new());

/// Notices by their order of arrival, and an index, so that destroying an id costs nothing for the others' notices.
#[derive(Default)]
struct Queue {
    notices: BTreeMap<u64, (Arc<Id>, Notice)>,
    by_id: BTreeSet<(usize, u64)>,
    arrivals: u64,
}

impl Queue {
    fn remove(&mut self, number: u64) -> Option<(Arc<Id>, Notice)> {
        self.notices.remove(&number).inspect(|(id, _)| _ = self.by_id.remove(&(id.as_ptr().addr(), number)))
    }
}

pub struct Channel {
    c: rdma_event_channel,
    queue: Mutex<Queue>,
    ready: Readiness,
}

impl Channel {
    pub fn new() -> Result<Arc<Self>> {
        let ready =
            Readiness::new().map_err(|error| veroce_device::Error::System("make an event channel", error))?;
        let fd = ready.as_fd().as_raw_fd();
        let channel = Arc::new(Self { c: rdma_event_channel { fd }, queue: Mutex::default(), ready });
        lock(&OPEN).insert(channel.as_ptr() as usize, channel.clone());
        Ok(channel)
    }

    pub fn find(channel: *mut rdma_event_channel) -> Option<Arc<Self>> {
        lock(&OPEN).get(&(channel as usize)).cloned()
    }

    pub fn as_ptr(&self) -> *mut rdma_event_channel {
        (&raw const self.c).cast_mut()
    }

    pub fn push(&self, id: Arc<Id>, notice: Notice) {
        let mut queue = lock(&self.queue);
        let number = queue.arrivals;
        queue.arrivals += 1;
        queue.by_id.insert((id.as_ptr().addr(), number));
        queue.notices.insert(number, (id, notice));
        self.ready.raise(queue.notices.len() == 1);
    }

    pub fn fd(&self) -> RawFd {
        self.c.fd
    }

    /// The hold is taken under the lock, so that whoever destroys the id sees the notice or the hold.
    pub fn pop(&self) -> Option<(Hold, Notice)> {
        self.change(|queue| {
            queue.remove(*queue.notices.first_key_value()?.0).map(|(id, notice)| (Hold::new(id), notice))
        })
    }

    /// Takes out an id's notices, in order.
    pub fn take(&self, id: &Arc<Id>) -> Vec<Notice> {
        self.change(|queue| {
            let id = id.as_ptr().addr();
            let numbers: Vec<_> =
                queue.by_id.range((id, 0)..=(id, u64::MAX)).map(|&(_, number)| number).collect();
            numbers.into_iter().filter_map(|number| queue.remove(number)).map(|(_, notice)| notice).collect()
        })
    }

    fn change<T>(&self, shorten: impl FnOnce(&mut Queue) -> T) -> T {
        let mut queue = lock(&self.queue);
        let was_empty = queue.notices.is_empty();
        let result = shorten(&mut queue);
        if queue.notices.is_empty() && !was_empty {
            self.ready.clear();
        }
        result
    }
}

pub extern "C" fn rdma_create_event_channel() -> *mut rdma_event_channel {
    or_null(|| {
        enter("rdma_create_event_channel")?;
        Ok(Channel::new()?.as_ptr())
    })
}

/// A thread that is waiting on the channel goes on waiting, as it does in the kernel.
pub extern "C" fn rdma_destroy_event_channel(channel: *mut rdma_event_channel) {
    lock(&OPEN).remove(&(channel as usize));
}
