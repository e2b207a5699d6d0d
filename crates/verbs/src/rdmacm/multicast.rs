//! Joins and leaves multicast groups. On RoCE a group is an IP multicast address, and nobody is asked.

use std::ffi::{c_int, c_void};
use std::net::IpAddr;
use std::sync::Arc;

use veroce_proto::Route;
use veroce_wire::Qpn;

use super::abi::*;
use super::channel::Notice;
use super::event::Delivered;
use super::id::{Id, Phase, State};
use super::sockaddr;
use crate::abi::ibv_ah_attr;
use crate::calls::enter;
use crate::check::linux_refuses;
use crate::errno::{Errno, Result, or_minus_one};
use crate::ibverbs::{Qp, vector_of};

#[derive(Clone, Copy)]
pub struct Membership {
    group: IpAddr,
    receives: bool,
    /// The program's own pointer, which comes back in the event.
    context: usize,
}

impl State {
    fn way_to(&self, group: IpAddr) -> Result<ibv_ah_attr> {
        let (adapter, local) = self.adapter.zip(self.local).ok_or(Errno::INVALID)?;
        let mut route = Route::new(local.ip(), group);
        route.traffic_class = self.options.tos.unwrap_or(0);
        vector_of(&adapter.device, &route)
            .filter(|_| local.is_ipv4() == group.is_ipv4())
            .ok_or(Errno::INVALID)
    }
}

impl Id {
    fn queue_pair(&self) -> Option<&Qp> {
        // SAFETY: an id's QP is one of ours, and callers lock the state, which keeps it.
        unsafe { self.fields().qp.cast::<Qp>().as_ref() }
    }

    fn join(self: &Arc<Self>, group: IpAddr, receives: bool, context: *mut c_void) -> Result<()> {
        let mut state = self.state();
        let is_idle = matches!(state.phase, Phase::Bound | Phase::AddressResolved | Phase::RouteResolved);
        if !self.is_datagram() || !is_idle || !group.is_multicast() {
            return Err(Errno::INVALID);
        }
        state.way_to(group)?;
        if let Some(adapter) = state.adapter.filter(|_| state.phase == Phase::RouteResolved) {
            let (what, help) = ("to join a group after rdma_resolve_route", "leave that call out");
            linux_refuses(adapter.device.settings(), "rdma_join_multicast", Errno::INVALID, what, help)?;
        }
        state.memberships.push(Membership { group, receives, context: context.expose_provenance() });
        drop(state);
        self.notify(Notice::Joined(group));
        self.complete()
    }

    /// Attaches the QP as the program takes the event, as rdma-core does. `None` if it has left meanwhile.
    pub fn on_joined(&self, group: IpAddr) -> Option<Delivered> {
        let state = self.state();
        let membership = state.memberships.iter().rfind(|membership| membership.group == group)?;
        let attach = || {
            if let Some(qp) = self.queue_pair().filter(|_| membership.receives) {
                qp.inner.attach(group)?;
            }
            state.way_to(group)
        };
        let (mut event, ah_attr) = match attach() {
            Ok(ah_attr) => (Delivered::new(self, RDMA_CM_EVENT_MULTICAST_JOIN, 0), ah_attr),
            Err(Errno(errno)) => {
                (Delivered::new(self, RDMA_CM_EVENT_MULTICAST_ERROR, -errno), ibv_ah_attr::default())
            }
        };
        let private_data = std::ptr::with_exposed_provenance(membership.context);
        let (qp_num, qkey) = (Qpn::MULTICAST.get(), RDMA_UDP_QKEY);
        event.c.param.ud = rdma_ud_param { private_data, private_data_len: 0, ah_attr, qp_num, qkey };
        Some(event)
    }

    fn leave(&self, group: IpAddr) -> Result<()> {
        let mut state = self.state();
        let index = state.memberships.iter().position(|membership| membership.group == group);
        state.memberships.remove(index.ok_or(Errno(libc::EADDRNOTAVAIL))?);
        // A QP that only sends, or whose event is still queued, was never attached.
        _ = self.queue_pair().map(|qp| qp.inner.detach(group));
        Ok(())
    }
}

unsafe fn group_at(address: *const libc::sockaddr) -> Result<IpAddr> {
    // SAFETY: the caller passes on the verbs contract.
    Ok(unsafe { sockaddr::read(address) }?.ok_or(Errno::INVALID)?.ip().to_canonical())
}

pub unsafe extern "C" fn rdma_join_multicast(
    id: *mut rdma_cm_id,
    address: *const libc::sockaddr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe {
        enter("rdma_join_multicast")?;
        Id::of(id)?.join(group_at(address)?, true, context)
    })
}

pub unsafe extern "C" fn rdma_join_multicast_ex(
    id: *mut rdma_cm_id,
    attr: Option<&rdma_cm_join_mc_attr_ex>,
    context: *mut c_void,
) -> c_int {
    or_minus_one(|| {
        enter("rdma_join_multicast")?;
        let attr = attr
            .filter(|attr| attr.comp_mask & !RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS == RDMA_CM_JOIN_MC_ATTR_ADDRESS);
        let attr = attr.ok_or(Errno::INVALID)?;
        let receives = match (attr.comp_mask & RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, attr.join_flags) {
            (0, _) | (_, RDMA_MC_JOIN_FLAG_FULLMEMBER) => true,
            (_, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER) => false,
            _ => return Err(Errno::INVALID),
        };
        // SAFETY: the verbs contract.
        unsafe { Id::of(id)?.join(group_at(attr.addr)?, receives, context) }
    })
}

pub unsafe extern "C" fn rdma_leave_multicast(id: *mut rdma_cm_id, address: *const libc::sockaddr) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe { Id::of(id)?.leave(group_at(address)?) })
}
