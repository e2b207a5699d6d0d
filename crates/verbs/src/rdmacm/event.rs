//! Turns a channel's notices into the program's events, and takes the steps that go with them.

use std::ffi::{CStr, c_char, c_int};
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use veroce_device::Error;
use veroce_device::cm::{ConnectError, Event, Offer, Port, RejectReason, Request};
use veroce_proto::MAX_READS;

use super::abi::*;
use super::adapter::Adapter;
use super::channel::{Channel, Notice};
use super::id::{Hold, Id, Phase, State};
use crate::calls::wait_in;
use crate::cancellation::deferred;
use crate::errno::{Errno, Result, or_minus_one};

/// An event in the program's hands.
#[repr(C)]
pub struct Delivered {
    pub c: rdma_cm_event,
    private_data: Vec<u8>,
    hold: Option<Hold>,
}

impl Delivered {
    pub fn new(id: &Id, event: u32, status: c_int) -> Self {
        let c = rdma_cm_event { id: id.as_ptr(), event, status, ..rdma_cm_event::default() };
        Self { c, private_data: Vec::new(), hold: None }
    }

    fn with_data(self, private_data: Vec<u8>) -> Self {
        Self { private_data, ..self }
    }

    /// The depths are reported from our side, and within our limits: what the peer initiates, we must answer.
    fn with_offer(mut self, state: &State, offer: Offer) -> Self {
        let most = state.adapter.map_or(MAX_READS, |adapter| adapter.device.limits().reads as u8);
        self.c.param.conn = rdma_conn_param {
            responder_resources: offer.initiator_depth.min(most),
            initiator_depth: offer.responder_resources.min(most),
            flow_control: offer.flow_control.into(),
            retry_count: offer.retry_count,
            rnr_retry_count: offer.rnr_retry_count,
            srq: offer.srq.into(),
            qp_num: offer.qpn.get(),
            ..rdma_conn_param::default()
        };
        self.with_data(offer.private_data)
    }

    /// What the call that waited for this event returns.
    pub fn result(&self) -> Result<()> {
        match self.c.status {
            0 => Ok(()),
            1.. => Err(Errno(libc::ECONNREFUSED)),
            status => Err(Errno(-status)),
        }
    }

    pub fn into_raw(mut self) -> *mut rdma_cm_event {
        if !self.private_data.is_empty() {
            self.c.param.conn.private_data = self.private_data.as_ptr();
            self.c.param.conn.private_data_len = self.private_data.len() as u8;
        }
        Box::into_raw(Box::new(self)).cast()
    }

    /// Lets the id be destroyed before this event is acknowledged.
    pub fn unhold(&mut self) {
        self.hold = None;
    }
}

/// Waits for an event, unless the program made the channel's descriptor non-blocking.
pub fn next_event(channel: &Channel) -> Result<Delivered> {
    wait_in("rdma_get_cm_event", channel.fd(), || take_event(channel))
}

fn take_event(channel: &Channel) -> Option<Delivered> {
    loop {
        let (id, notice) = channel.pop()?;
        let event = match notice {
            Notice::Local(event, status) => Some(Delivered::new(&id, event, status)),
            Notice::Request(port, request) => on_request(&id, port, request),
            Notice::Peer(event) => on_peer_event(&id, event),
            Notice::Joined(group) => id.on_joined(group),
        };
        if let Some(event) = event {
            return Some(Delivered { hold: Some(id), ..event });
        }
    }
}

/// Makes the id of a new connection. Gives `None` if its listener is being destroyed, or descriptors run out.
fn on_request(listener: &Id, interface: u32, request: Request) -> Option<Delivered> {
    let (listening, fields) = (listener.state(), listener.fields());
    let is_its = |(index, port): &&(u32, Port)| {
        *index == interface && port.address().is_ipv4() == request.route.local.is_ipv4()
    };
    let (_, port) = listening.ports.iter().find(is_its)?;
    let channel = (!listening.synchronous).then(|| listener.channel());
    let made = Adapter::on_interface(interface)
        .and_then(|adapter| Ok((adapter, Id::new(channel, fields.context, fields.ps, fields.qp_type)?)));
    let Ok((adapter, id)) = made else {
        drop(port.adopt(&request, drop));
        return None;
    };
    let mut state = id.state();
    let owner = id.clone();
    // Linux reports nothing of a request that has not been accepted. If it is withdrawn, `rdma_accept` fails.
    let report = move |event| _ = owner.is_accepted.load(Relaxed).then(|| owner.notify(Notice::Peer(event)));
    state.handshake = Some(port.adopt(&request, report));
    (state.phase, state.options) = (Phase::Requested, listening.options);
    id.set_route(&mut state, adapter, request.route);
    let mtu = state.terms().map_or(adapter.device.active_mtu(), |terms| terms.mtu);
    id.set_path(&mut state, mtu);
    let mut event = Delivered::new(&id, RDMA_CM_EVENT_CONNECT_REQUEST, 0).with_offer(&state, request.offer);
    drop(state);
    (event.c.id, event.c.listen_id) = (id.into_raw(), listener.as_ptr());
    Some(event)
}

fn on_peer_event(id: &Id, event: Event) -> Option<Delivered> {
    let mut state = id.state();
    let new = |event, status| Delivered::new(id, event, status);
    let route = state.handshake.as_ref().and(state.route)?;
    match ConnectError::from_event(route.remote, &event) {
        // A program that refuses or withdraws means to, and its peer hears of it in the event.
        None
        | Some(ConnectError::Rejected { reason: RejectReason::CONSUMER | RejectReason::TIMEOUT, .. }) => {}
        Some(ConnectError::TimedOut { peer })
            if state.handshake.as_ref()?.has_explained_silence(peer.ip()) => {}
        // The conversion says why on standard error.
        Some(failure) => _ = Errno::from(Error::from(failure)),
    }
    state.phase = match event {
        _ if state.phase == Phase::Removed => return None,
        Event::Replied(_) if id.fields().qp.is_null() => Phase::Connecting,
        Event::Replied(_) | Event::Established | Event::Resolved(_) => Phase::Established,
        _ => Phase::Ended,
    };
    Some(match event {
        Event::Replied(offer) if id.fields().qp.is_null() => {
            new(RDMA_CM_EVENT_CONNECT_RESPONSE, 0).with_offer(&state, offer)
        }
        Event::Replied(offer) => match establish(id, &state) {
            Ok(()) => new(RDMA_CM_EVENT_ESTABLISHED, 0).with_offer(&state, offer),
            Err(Errno(errno)) => {
                id.flush_qp();
                state.handshake = None;
                new(RDMA_CM_EVENT_CONNECT_ERROR, -errno)
            }
        },
        Event::Established => new(RDMA_CM_EVENT_ESTABLISHED, 0),
        Event::Resolved(offer) => match state.address(state.options.tos.unwrap_or(0)) {
            Ok(ah_attr) => {
                let mut event = new(RDMA_CM_EVENT_ESTABLISHED, 0);
                let (qp_num, qkey) = (offer.qpn.get(), offer.qkey);
                event.c.param.ud = rdma_ud_param { ah_attr, qp_num, qkey, ..rdma_ud_param::default() };
                event.with_data(offer.private_data)
            }
            Err(Errno(errno)) => new(RDMA_CM_EVENT_ADDR_ERROR, -errno),
        },
        Event::Unresolved { status, private_data } => {
            new(RDMA_CM_EVENT_UNREACHABLE, status.0.into()).with_data(private_data)
        }
        Event::Rejected { reason, private_data } => {
            id.flush_qp();
            new(RDMA_CM_EVENT_REJECTED, reason.0.max(1).into()).with_data(private_data)
        }
        Event::TimedOut => new(RDMA_CM_EVENT_UNREACHABLE, -libc::ETIMEDOUT),
        Event::Disconnected if state.handshake.as_ref()?.has_timed_out() => {
            new(RDMA_CM_EVENT_DISCONNECTED, -libc::ETIMEDOUT)
        }
        Event::Disconnected => new(RDMA_CM_EVENT_DISCONNECTED, 0),
        Event::TimeWaitOver => new(RDMA_CM_EVENT_TIMEWAIT_EXIT, 0),
        _ => return None,
    })
}

fn establish(id: &Id, state: &State) -> Result<()> {
    id.ready_qp(state, state.terms())?;
    Ok(state.handshake.as_ref().ok_or(Errno::INVALID)?.establish()?)
}

/// `pthread_cancel` may unwind a thread that waits here.
pub unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *mut rdma_event_channel,
    event: *mut *mut rdma_cm_event,
) -> c_int {
    if channel.is_null() || event.is_null() {
        return or_minus_one(|| Err(Errno::INVALID));
    }
    // rping, for one, destroys its channel while its event thread is on the way back here. That thread must
    // fare like one that came a moment sooner, which waits for ever.
    let waited = Channel::find(channel).map_or_else(Channel::new, Ok).and_then(|channel| {
        // Cancellation must find nothing to drop, and so leaks this reference.
        let channel = ManuallyDrop::new(channel);
        let waited = next_event(&channel);
        deferred(|| drop(ManuallyDrop::into_inner(channel)));
        waited
    });
    // SAFETY: the verbs contract.
    or_minus_one(|| waited.map(|next| unsafe { *event = next.into_raw() }))
}

pub unsafe extern "C" fn rdma_ack_cm_event(event: *mut rdma_cm_event) -> c_int {
    or_minus_one(|| {
        if event.is_null() {
            return Err(Errno::INVALID);
        }
        // SAFETY: by the verbs contract it came from `into_raw`, and is acknowledged once.
        drop(unsafe { Box::from_raw(event.cast::<Delivered>()) });
        Ok(())
    })
}

pub extern "C" fn rdma_event_str(event: u32) -> *const c_char {
    const NAMES: [&CStr; 16] = [
        c"RDMA_CM_EVENT_ADDR_RESOLVED",
        c"RDMA_CM_EVENT_ADDR_ERROR",
        c"RDMA_CM_EVENT_ROUTE_RESOLVED",
        c"RDMA_CM_EVENT_ROUTE_ERROR",
        c"RDMA_CM_EVENT_CONNECT_REQUEST",
        c"RDMA_CM_EVENT_CONNECT_RESPONSE",
        c"RDMA_CM_EVENT_CONNECT_ERROR",
        c"RDMA_CM_EVENT_UNREACHABLE",
        c"RDMA_CM_EVENT_REJECTED",
        c"RDMA_CM_EVENT_ESTABLISHED",
        c"RDMA_CM_EVENT_DISCONNECTED",
        c"RDMA_CM_EVENT_DEVICE_REMOVAL",
        c"RDMA_CM_EVENT_MULTICAST_JOIN",
        c"RDMA_CM_EVENT_MULTICAST_ERROR",
        c"RDMA_CM_EVENT_ADDR_CHANGE",
        c"RDMA_CM_EVENT_TIMEWAIT_EXIT",
    ];
    NAMES.get(event as usize).unwrap_or(&c"UNKNOWN EVENT").as_ptr()
}
