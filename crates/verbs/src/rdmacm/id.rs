//! The `rdma_cm_id`: its life, its channel and its options.
//!
//! Locks nest in this order: an id's state, the device, an id's channel, that channel's queue.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::net::SocketAddr;
use std::ops::Deref;
use std::ptr;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use veroce_device::cm::{Backlog, Handshake, Port, PortSpace, Route};

use super::abi::*;
use super::adapter::Adapter;
use super::channel::{Channel, Notice, rdma_destroy_event_channel};
use super::event::{next_event, rdma_ack_cm_event};
use super::multicast::Membership;
use crate::abi::{IBV_QPT_RC, IBV_QPT_UD, ibv_qp_init_attr};
use crate::calls::enter;
use crate::check;
use crate::errno::{Errno, Result, or_minus_one};
use crate::ibverbs::lock;

/// A QP's `timeout` has five bits.
const LONGEST_TIMEOUT: u8 = 31;

/// How far an id has come.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    New,
    Bound,
    Listening,
    AddressResolved,
    RouteResolved,
    /// A peer's request, which the program has not accepted.
    Requested,
    Accepted,
    Connecting,
    Established,
    /// The program has been told that the connection is over.
    Ended,
    /// Its interface has gone.
    Removed,
}

/// What `rdma_set_option` sets. A listener's pass to the ids that it makes.
#[derive(Clone, Copy, Default)]
pub struct Options {
    pub tos: Option<u8>,
    pub ack_timeout: Option<u8>,
    pub reuse_address: bool,
    /// Whether a wildcard address covers only its own family, if the program has said.
    pub one_family: Option<bool>,
}

#[derive(Default)]
pub struct State {
    pub phase: Phase,
    /// Whether the id has a channel of its own, on which each call waits for its result.
    pub synchronous: bool,
    pub options: Options,
    pub adapter: Option<&'static Adapter>,
    pub local: Option<SocketAddr>,
    pub route: Option<Route>,
    pub path: Box<ibv_sa_path_rec>,
    /// One for each device and family that the local address covers, with its interface's index.
    pub ports: Vec<(u32, Port)>,
    pub backlog: Backlog,
    /// The ports are reserved along with other ids that reuse an address, and so cannot listen.
    pub shares_port: bool,
    pub handshake: Option<Handshake>,
    pub memberships: Vec<Membership>,
    /// Whether we gave the peer an `rnr_retry` without end.
    pub peer_retries_for_ever: bool,
    /// The QP that a passive endpoint makes for each request.
    pub qp_template: Option<ibv_qp_init_attr>,
}

/// Counts an id's events.
#[derive(Default)]
struct Holds {
    taken: u64,
    acknowledged: u64,
}

#[repr(C)]
pub struct Id {
    c: UnsafeCell<rdma_cm_id>,
    state: Mutex<State>,
    channel: Mutex<Arc<Channel>>,
    holds: Mutex<Holds>,
    unheld: Condvar,
    /// Apart from the state, since it is read with the device locked.
    pub is_accepted: AtomicBool,
}

// SAFETY: the pointers are to verbs objects, which any thread may use. The C structure is shared with
// the program, which by the verbs contract does not race calls that change it.
unsafe impl Send for Id {}
// SAFETY: as above.
unsafe impl Sync for Id {}

impl Id {
    /// Without a channel, the id is synchronous.
    pub fn new(
        channel: Option<Arc<Channel>>,
        context: *mut c_void,
        ps: u32,
        qp_type: u32,
    ) -> Result<Arc<Self>> {
        if !matches!(ps, RDMA_PS_TCP | RDMA_PS_UDP | RDMA_PS_IB) {
            return Err(if ps == RDMA_PS_IPOIB { Errno::UNSUPPORTED } else { Errno::INVALID });
        }
        let state = State { synchronous: channel.is_none(), ..State::default() };
        let channel = channel.map_or_else(Channel::new, Ok)?;
        let c = rdma_cm_id { channel: channel.as_ptr(), context, ps, qp_type, ..rdma_cm_id::default() };
        let (state, channel) = (Mutex::new(state), Mutex::new(channel));
        Ok(Arc::new(Self {
            c: c.into(),
            state,
            channel,
            holds: Mutex::default(),
            unheld: Condvar::new(),
            is_accepted: AtomicBool::new(false),
        }))
    }

    /// Gives the program its reference, which `rdma_destroy_id` takes back.
    pub fn into_raw(self: Arc<Self>) -> *mut rdma_cm_id {
        check::on_create(Arc::into_raw(self).cast_mut().cast(), "rdma_cm_id")
    }

    /// # Safety
    /// `id` is null, or came from [`Id::into_raw`] and has not been destroyed.
    pub unsafe fn of(id: *mut rdma_cm_id) -> Result<Arc<Self>> {
        if id.is_null() {
            return Err(Errno::INVALID);
        }
        // SAFETY: the caller's promise; the C structure is the first field.
        unsafe {
            Arc::increment_strong_count(id.cast::<Self>());
            Ok(Arc::from_raw(id.cast::<Self>()))
        }
    }

    pub fn as_ptr(&self) -> *mut rdma_cm_id {
        self.c.get()
    }

    /// A copy of the fields that the program sees, and may have set.
    pub fn fields(&self) -> rdma_cm_id {
        // SAFETY: see `Sync`.
        unsafe { *self.c.get() }
    }

    pub fn set_fields<T>(&self, change: impl FnOnce(&mut rdma_cm_id) -> T) -> T {
        // SAFETY: see `Sync`; no caller's closure comes back to the id.
        change(unsafe { &mut *self.c.get() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub fn space(&self) -> PortSpace {
        PortSpace(self.fields().ps as u16)
    }

    pub fn is_datagram(&self) -> bool {
        self.fields().qp_type == IBV_QPT_UD
    }

    pub fn channel(&self) -> Arc<Channel> {
        lock(&self.channel).clone()
    }

    pub fn notify(self: &Arc<Self>, notice: Notice) {
        lock(&self.channel).push(self.clone(), notice);
    }

    /// On a synchronous id, waits for the next event, keeps it in the id, and turns its status into a result.
    pub fn complete(&self) -> Result<()> {
        if !self.state().synchronous {
            return Ok(());
        }
        self.keep_event(ptr::null_mut());
        let event = next_event(&self.channel())?;
        let result = event.result();
        self.keep_event(event.into_raw());
        result
    }

    /// Acknowledges the event that the id kept, and keeps another.
    pub fn keep_event(&self, event: *mut rdma_cm_event) {
        let previous = self.set_fields(|c| std::mem::replace(&mut c.event, event));
        if !previous.is_null() {
            // SAFETY: the id owned it.
            unsafe { rdma_ack_cm_event(previous) };
        }
    }

    /// Ends the id's part in the protocol, and waits until the program has acknowledged its events.
    pub fn close(self: &Arc<Self>) {
        self.stop_following_interfaces();
        let mut state = self.state();
        // No event may follow.
        state.phase = Phase::Removed;
        (state.handshake, state.ports) = (None, Vec::new());
        let synchronous = state.synchronous;
        drop(state);
        self.channel().take(self);
        self.keep_event(ptr::null_mut());
        let taken = lock(&self.holds).taken;
        self.wait_for_acknowledgments_before(taken);
        check::disown(self.as_ptr());
        if synchronous {
            rdma_destroy_event_channel(self.channel().as_ptr());
        }
    }

    fn wait_for_acknowledgments_before(&self, taken: u64) {
        let pending = |holds: &Holds| taken.saturating_sub(holds.acknowledged);
        check::wait_for_acknowledgments(self.as_ptr().addr(), (&self.unheld, lock(&self.holds)), pending);
    }
}

/// Keeps an id from being destroyed while the program has one of its events.
pub struct Hold(Arc<Id>);

impl Hold {
    pub fn new(id: Arc<Id>) -> Self {
        lock(&id.holds).taken += 1;
        Self(id)
    }
}

impl Deref for Hold {
    type Target = Arc<Id>;

    fn deref(&self) -> &Arc<Id> {
        &self.0
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        lock(&self.holds).acknowledged += 1;
        self.unheld.notify_all();
    }
}

/// Null stands for a synchronous id's own channel.
fn optional_channel(channel: *mut rdma_event_channel) -> Result<Option<Arc<Channel>>> {
    if channel.is_null() { Ok(None) } else { Channel::find(channel).map(Some).ok_or(Errno(libc::EBADF)) }
}

pub unsafe extern "C" fn rdma_create_id(
    channel: *mut rdma_event_channel,
    id: *mut *mut rdma_cm_id,
    context: *mut c_void,
    ps: u32,
) -> c_int {
    or_minus_one(|| {
        enter("rdma_create_id")?;
        // SAFETY: the verbs contract.
        let id = unsafe { id.as_mut() }.ok_or(Errno::INVALID)?;
        let qp_type = if ps == RDMA_PS_UDP { IBV_QPT_UD } else { IBV_QPT_RC };
        *id = Id::new(optional_channel(channel)?, context, ps, qp_type)?.into_raw();
        Ok(())
    })
}

pub unsafe extern "C" fn rdma_destroy_id(id: *mut rdma_cm_id) -> c_int {
    or_minus_one(|| {
        enter("rdma_destroy_id")?;
        // SAFETY: the verbs contract; this takes back the program's reference.
        unsafe {
            Id::of(id)?.close();
            Arc::decrement_strong_count(id.cast::<Id>());
        }
        Ok(())
    })
}

pub unsafe extern "C" fn rdma_migrate_id(id: *mut rdma_cm_id, channel: *mut rdma_event_channel) -> c_int {
    or_minus_one(|| {
        enter("rdma_migrate_id")?;
        // SAFETY: the verbs contract.
        let id = unsafe { Id::of(id) }?;
        let was_synchronous = id.state().synchronous;
        if was_synchronous && channel.is_null() {
            return Err(Errno::INVALID);
        }
        let new = optional_channel(channel)?.map_or_else(Channel::new, Ok)?;
        let mut current = lock(&id.channel);
        let old = std::mem::replace(&mut *current, new.clone());
        let notices = old.take(&id);
        let moved_at = lock(&id.holds).taken;
        notices.into_iter().for_each(|notice| new.push(id.clone(), notice));
        id.set_fields(|c| c.channel = new.as_ptr());
        drop(current);
        id.state().synchronous = channel.is_null();
        if was_synchronous {
            id.keep_event(ptr::null_mut());
            rdma_destroy_event_channel(old.as_ptr());
        }
        // So that no thread is still handling one of its events from the old channel.
        id.wait_for_acknowledgments_before(moved_at);
        Ok(())
    })
}

pub unsafe extern "C" fn rdma_set_option(
    id: *mut rdma_cm_id,
    level: c_int,
    name: c_int,
    value: *const u8,
    len: usize,
) -> c_int {
    or_minus_one(|| {
        if value.is_null() {
            return Err(Errno::INVALID);
        }
        // SAFETY: the verbs contract.
        let (id, value) = unsafe { (Id::of(id)?, std::slice::from_raw_parts(value, len)) };
        let State { options, phase, .. } = &mut *id.state();
        let is_on = value != [0; 4];
        match (level, name, value) {
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &[tos]) => options.tos = Some(tos),
            (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &[timeout]) if !id.is_datagram() => {
                options.ack_timeout = Some(timeout.min(LONGEST_TIMEOUT))
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_REUSEADDR, [_, _, _, _])
                if *phase == Phase::New || is_on && *phase != Phase::Listening =>
            {
                options.reuse_address = is_on
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, [_, _, _, _])
                if matches!(phase, Phase::New | Phase::Bound) =>
            {
                options.one_family = Some(is_on)
            }
            (RDMA_OPTION_ID, RDMA_OPTION_ID_TOS..=RDMA_OPTION_ID_ACK_TIMEOUT, _) => {
                return Err(Errno::INVALID);
            }
            (RDMA_OPTION_IB, RDMA_OPTION_IB_PATH, _) => return Err(Errno::UNSUPPORTED),
            _ => return Err(Errno(libc::ENOSYS)),
        }
        Ok(())
    })
}
