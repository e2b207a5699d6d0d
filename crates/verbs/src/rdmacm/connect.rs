//! The steps of a handshake that the program takes: connect, accept, reject and disconnect.

use std::ffi::c_int;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use veroce_device::cm::{Handshake, Offer, Proposal, RejectReason};
use veroce_proto::MAX_READS;
use veroce_wire::{Qpn, Service};

use super::abi::*;
use super::channel::Notice;
use super::id::{Id, Phase, State};
use crate::abi::{IBV_EVENT_COMM_EST, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND};
use crate::calls::enter;
use crate::check::{judges_portability, report_unportable};
use crate::errno::{Errno, Result, or_minus_one};
use crate::explain::invalid;

/// As an `rnr_retry`.
const FOR_EVER: u8 = 7;

impl State {
    fn handshake(&self) -> Result<&Handshake> {
        self.handshake.as_ref().ok_or(Errno::INVALID)
    }
}

impl Id {
    /// What to tell the peer of the id's QP, or of the one that `param` names.
    unsafe fn offer(&self, param: *const rdma_conn_param) -> Result<Offer> {
        // SAFETY: the caller passes on the verbs contract.
        let (param, qp) = unsafe { (param.as_ref(), self.fields().qp.as_ref()) };
        let mut offer = match param {
            None if qp.is_none() && !self.is_datagram() => return Err(Errno::INVALID),
            None => Offer::most(),
            Some(param) => {
                let depths = [param.responder_resources, param.initiator_depth];
                let most =
                    self.state().adapter.map_or(MAX_READS, |adapter| adapter.device.limits().reads as u8);
                if !self.is_datagram()
                    && depths.iter().any(|&depth| depth > most && depth != RDMA_MAX_RESP_RES)
                {
                    let reason = format!("responder_resources and initiator_depth can be at most {most}");
                    return Err(invalid("rdma_conn_param", reason));
                }
                Offer {
                    qpn: Qpn::new(param.qp_num),
                    qkey: 0,
                    responder_resources: param.responder_resources,
                    initiator_depth: param.initiator_depth,
                    retry_count: param.retry_count,
                    rnr_retry_count: param.rnr_retry_count,
                    flow_control: param.flow_control != 0,
                    srq: param.srq != 0,
                    // SAFETY: as above.
                    private_data: unsafe { bytes(param.private_data, param.private_data_len) }.to_vec(),
                }
            }
        };
        if let Some(qp) = qp {
            (offer.qpn, offer.srq) = (Qpn::new(qp.qp_num), !qp.srq.is_null());
        }
        offer.qkey = if self.is_datagram() { RDMA_UDP_QKEY } else { 0 };
        Ok(offer)
    }

    fn connect(self: &Arc<Self>, offer: Offer) -> Result<()> {
        let mut state = self.state();
        let (Phase::RouteResolved, Some(adapter), Some(route)) = (state.phase, state.adapter, state.route)
        else {
            return Err(invalid("rdma_connect", "call it once, after RDMA_CM_EVENT_ROUTE_RESOLVED"));
        };
        let fields = self.fields();
        // SAFETY: by the verbs contract, an id's QP lives until `rdma_destroy_qp` clears the field.
        let mut proposal =
            Proposal::new(match unsafe { fields.qp.as_ref() }.map_or(fields.qp_type, |qp| qp.qp_type) {
                IBV_QPT_UD => Service::Ud,
                IBV_QPT_UC => Service::Uc,
                // As in Linux, an XRC QP on an ordinary id is announced as RC. libfabric connects so.
                IBV_QPT_XRC_SEND if fields.qp_type == IBV_QPT_XRC_SEND => Service::Xrc,
                _ => Service::Rc,
            });
        proposal.traffic_class.0 = state.options.tos.unwrap_or(proposal.traffic_class.0);
        proposal.ack_timeout.0 = state.options.ack_timeout.unwrap_or(proposal.ack_timeout.0);
        let id = self.clone();
        let report = move |event| id.notify(Notice::Peer(event));
        state.handshake = Some(Handshake::connect(&adapter.device, route, proposal, &offer, report)?);
        state.phase = Phase::Connecting;
        state.peer_retries_for_ever = offer.rnr_retry_count >= FOR_EVER;
        drop(state);
        self.complete()
    }

    fn accept(&self, offer: Offer) -> Result<()> {
        let mut state = self.state();
        state.peer_retries_for_ever = offer.rnr_retry_count >= FOR_EVER;
        if self.is_datagram() {
            return Ok(state.handshake()?.accept(&offer)?);
        }
        let terms = state.terms().ok_or(Errno::INVALID)?.accepting(&offer);
        if state.phase != Phase::Requested {
            return Err(invalid(
                "rdma_accept",
                "call it once, on the id of an RDMA_CM_EVENT_CONNECT_REQUEST",
            ));
        }
        self.ready_qp(&state, Some(terms))?;
        let handshake = state.handshake()?;
        self.is_accepted.store(true, Relaxed);
        handshake.accept(&offer).inspect_err(|_| {
            self.flush_qp();
            _ = handshake.reject(RejectReason::CONSUMER, &[]);
        })?;
        state.phase = Phase::Accepted;
        drop(state);
        self.complete()
    }

    fn disconnect(&self) -> Result<()> {
        let state = self.state();
        // As in rdma-core, the QP is flushed whatever the id's state.
        self.flush_qp();
        if state.phase == Phase::Listening {
            // One on a wildcard address has no device.
            return state.adapter.map(drop).ok_or(Errno::INVALID);
        }
        let handshake = state.handshake()?;
        if let Some(settings) = state.adapter.map(|adapter| adapter.device.settings())
            && judges_portability(settings)
            && handshake.is_unconfirmed()
        {
            let text =
                "the connection is not established yet, so Linux would only flush the QP, and tell no peer";
            report_unportable(
                "rdma_disconnect",
                text,
                "wait for RDMA_CM_EVENT_ESTABLISHED, or destroy the id",
            );
            if settings.profile.is_card() {
                return Ok(());
            }
        }
        // As in Linux, it is no error to disconnect what was asked for and never came to be connected.
        let awaits_event =
            handshake.disconnect().is_ok() && state.phase != Phase::Ended && !self.is_datagram();
        drop(state);
        if awaits_event { self.complete() } else { Ok(()) }
    }
}

unsafe fn bytes<'a>(data: *const u8, len: u8) -> &'a [u8] {
    // SAFETY: the caller passes on the verbs contract.
    if data.is_null() { &[] } else { unsafe { std::slice::from_raw_parts(data, len.into()) } }
}

unsafe fn reject(id: *mut rdma_cm_id, reason: RejectReason, data: *const u8, len: u8) -> c_int {
    // SAFETY: the caller passes on the verbs contract.
    or_minus_one(|| unsafe {
        enter("rdma_reject")?;
        Ok(Id::of(id)?.state().handshake()?.reject(reason, bytes(data, len))?)
    })
}

pub unsafe extern "C" fn rdma_connect(id: *mut rdma_cm_id, param: *const rdma_conn_param) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe {
        enter("rdma_connect")?;
        Id::of(id).and_then(|id| id.connect(id.offer(param)?))
    })
}

pub unsafe extern "C" fn rdma_accept(id: *mut rdma_cm_id, param: *const rdma_conn_param) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe {
        enter("rdma_accept")?;
        Id::of(id).and_then(|id| id.accept(id.offer(param)?))
    })
}

pub unsafe extern "C" fn rdma_reject(id: *mut rdma_cm_id, data: *const u8, len: u8) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { reject(id, RejectReason::CONSUMER, data, len) }
}

pub unsafe extern "C" fn rdma_reject_ece(id: *mut rdma_cm_id, data: *const u8, len: u8) -> c_int {
    // SAFETY: the verbs contract.
    unsafe { reject(id, RejectReason::VENDOR_OPTION, data, len) }
}

pub unsafe extern "C" fn rdma_establish(id: *mut rdma_cm_id) -> c_int {
    or_minus_one(|| {
        // SAFETY: the verbs contract.
        let id = unsafe { Id::of(id) }?;
        let mut state = id.state();
        if !id.fields().qp.is_null() || state.phase != Phase::Connecting {
            return Err(Errno::INVALID);
        }
        state.handshake()?.establish()?;
        state.phase = Phase::Established;
        Ok(())
    })
}

pub unsafe extern "C" fn rdma_notify(id: *mut rdma_cm_id, event: u32) -> c_int {
    or_minus_one(|| {
        // SAFETY: the verbs contract.
        let id = unsafe { Id::of(id) }?;
        if event != IBV_EVENT_COMM_EST {
            return Err(Errno::INVALID);
        }
        let state = id.state();
        match state.phase {
            // The confirmation may be among the events that the program has yet to take.
            Phase::Accepted => state.handshake()?.establish().map_err(|_| Errno(libc::EISCONN)),
            Phase::Established => Err(Errno(libc::EISCONN)),
            _ => Err(Errno::INVALID),
        }
    })
}

pub unsafe extern "C" fn rdma_disconnect(id: *mut rdma_cm_id) -> c_int {
    or_minus_one(|| {
        enter("rdma_disconnect")?;
        // SAFETY: the verbs contract.
        unsafe { Id::of(id) }?.disconnect()
    })
}

/// The Vendor ID negotiates veRoCE, so the peer has no vendor options to report.
pub unsafe extern "C" fn rdma_get_remote_ece(_id: *mut rdma_cm_id, ece: *mut ibv_ece) -> c_int {
    or_minus_one(|| {
        // SAFETY: the verbs contract.
        *unsafe { ece.as_mut() }.ok_or(Errno::INVALID)? = ibv_ece::default();
        Ok(())
    })
}
