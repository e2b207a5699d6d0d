//! Gives an id its addresses and its device: binding, listening and resolving.

use std::ffi::c_int;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;

use veroce_device::cm::{self, Backlog, Port, Proposal, Route};
use veroce_device::{Device, Error, Mtu};
use veroce_proto::cm::BACKLOG;
use veroce_wire::{DEFAULT_PKEY, Service};

use super::abi::*;
use super::adapter::Adapter;
use super::channel::Notice;
use super::id::{Id, Phase, State};
use super::sockaddr;
use crate::calls::enter;
use crate::errno::{Errno, Result, or_minus_one};
use crate::explain::invalid;
use crate::ibverbs::{HOP_LIMIT, PORT, all_devices, list_loopback_from_now};

/// In a path record: the value is exact, and not a bound.
const EXACTLY: u8 = 2;
/// How often a free port of one device may turn out to be taken on another.
const PORT_TRIES: usize = 16;
const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

impl Id {
    fn attach(self: &Arc<Self>, state: &mut State, adapter: &'static Adapter, address: IpAddr) {
        state.adapter = Some(adapter);
        self.follow_interfaces();
        if address.is_loopback() {
            list_loopback_from_now();
        }
        self.set_fields(|c| {
            (c.verbs, c.port_num) = (adapter.context, PORT);
            (c.route.gids.sgid, c.route.gids.pkey) = (address.into(), DEFAULT_PKEY);
            if c.pd.is_null() {
                c.pd = adapter.pd;
            }
        });
    }

    fn set_local(&self, state: &mut State, local: SocketAddr) {
        state.local = Some(local);
        self.set_fields(|c| sockaddr::write(local, &mut c.route.source));
    }

    pub fn set_route(self: &Arc<Self>, state: &mut State, adapter: &'static Adapter, route: Route) {
        self.attach(state, adapter, route.local.ip());
        self.set_local(state, route.local);
        state.route = Some(route);
        self.set_fields(|c| {
            sockaddr::write(route.remote, &mut c.route.destination);
            c.route.gids.dgid = route.remote.ip().into();
        });
    }

    pub fn set_path(&self, state: &mut State, mtu: Mtu) {
        let gids = self.fields().route.gids;
        let usual = state.terms().map_or(Proposal::new(Service::Rc).ack_timeout, |terms| terms.ack_timeout);
        let ack_timeout = state.options.ack_timeout.unwrap_or(usual.0);
        *state.path = ibv_sa_path_rec {
            dgid: gids.dgid,
            sgid: gids.sgid,
            hop_limit: HOP_LIMIT,
            traffic_class: state.options.tos.unwrap_or(0),
            reversible: 1,
            numb_path: 1,
            pkey: DEFAULT_PKEY,
            mtu_selector: EXACTLY,
            mtu: mtu.code(),
            rate_selector: EXACTLY,
            packet_life_time_selector: EXACTLY,
            // Half the ACK timeout, which a program that connects its own QP derives from it.
            packet_life_time: ack_timeout.saturating_sub(1),
            ..ibv_sa_path_rec::default()
        };
        self.set_fields(|c| (c.route.path_rec, c.route.num_paths) = (&raw mut *state.path, 1));
    }

    pub fn bind(self: &Arc<Self>, address: SocketAddr) -> Result<()> {
        let state = &mut *self.state();
        if state.phase != Phase::New {
            return Err(invalid("rdma_bind_addr", "the id has an address already"));
        }
        let address = canonical(address);
        check_scope(address)?;
        if (1..FIRST_UNPRIVILEGED_PORT).contains(&address.port()) && !may_bind_any_port() {
            let help = "choose a higher port, or give the program CAP_NET_BIND_SERVICE";
            invalid(
                "rdma_bind_addr",
                format_args!("ports below {FIRST_UNPRIVILEGED_PORT} need privilege\nhelp: {help}"),
            );
            return Err(Errno(libc::EACCES));
        }
        // As on Linux, loopback chooses no device yet. libfabric lists the devices only if it sees that.
        let chooses_device = !address.ip().is_unspecified() && !address.ip().is_loopback();
        let adapter = chooses_device.then(|| Adapter::with_address(address)).transpose()?;
        // Ids that reuse an address may share its port until one of them listens.
        self.reserve(state, address, state.options.reuse_address && address.port() != 0)?;
        if let Some(adapter) = adapter {
            self.attach(state, adapter, address.ip());
        }
        state.phase = Phase::Bound;
        Ok(())
    }

    /// Takes the port on every device and in every family that `address` covers.
    fn reserve(&self, state: &mut State, mut address: SocketAddr, is_shared: bool) -> Result<()> {
        let mut places = Vec::new();
        if address.ip().is_unspecified() {
            for adapter in Adapter::all(&all_devices()?)? {
                places.extend(wildcards(state, address).map(|ip| (adapter, ip)));
            }
        } else {
            let ip = Adapter::substitute(address.ip())?;
            places.push((Adapter::with_address(with_ip(address, ip))?, ip));
        }
        let attempt = || {
            let mut number = address.port();
            let take = |&(adapter, ip): &(&'static Adapter, IpAddr)| {
                let bind = if is_shared { Port::bind_shared } else { Port::bind };
                let port = bind(&adapter.device, self.space(), SocketAddr::new(ip, number))?;
                number = port.address().port();
                Ok((adapter.index, port))
            };
            places.iter().map(take).collect::<std::result::Result<Vec<_>, Error>>()
        };
        let retries = if address.port() == 0 { PORT_TRIES } else { 0 };
        let ports = (0..retries).fold(attempt(), |ports, _| ports.or_else(|_| attempt()));
        state.ports = ports.map_err(|error| {
            // Linux gives EADDRINUSE only if neither address is a wildcard.
            let is_wildcard = |&(adapter, ip): &(&Adapter, IpAddr)| {
                let theirs =
                    Port::holder_is_wildcard(&adapter.device, self.space(), (ip, address.port()).into());
                ip.is_unspecified() || theirs == Some(true)
            };
            match Errno::from(error) {
                Errno(libc::EADDRINUSE) if places.iter().any(is_wildcard) => Errno(libc::EADDRNOTAVAIL),
                errno => errno,
            }
        })?;
        state.shares_port = is_shared;
        address.set_port(state.ports.first().ok_or(Errno(libc::ENODEV))?.1.address().port());
        self.set_local(state, address);
        Ok(())
    }

    fn listen(self: &Arc<Self>, backlog: usize) -> Result<()> {
        if self.state().phase == Phase::New {
            self.bind((Ipv4Addr::UNSPECIFIED, 0).into())?;
        }
        let state = &mut *self.state();
        let (Phase::Bound, Some(local)) = (state.phase, state.local) else { return Err(Errno::INVALID) };
        if state.shares_port {
            state.ports.clear();
            self.reserve(state, local, false).inspect_err(|_| _ = self.reserve(state, local, true))?;
        }
        state.backlog = Backlog::new(backlog);
        state
            .ports
            .iter()
            .try_for_each(|(interface, port)| self.take_requests(*interface, port, &state.backlog))?;
        state.phase = Phase::Listening;
        self.follow_interfaces();
        Ok(())
    }

    fn take_requests(
        self: &Arc<Self>,
        interface: u32,
        port: &Port,
        backlog: &Backlog,
    ) -> std::result::Result<(), Error> {
        let (id, service) = (self.clone(), if self.is_datagram() { Service::Ud } else { Service::Rc });
        port.listen_with_backlog(service, backlog.clone(), move |request| {
            id.notify(Notice::Request(interface, request))
        })
    }

    /// Extends a wildcard listener to a new device.
    pub fn listen_on(self: &Arc<Self>, state: &mut State, device: &Device) -> std::result::Result<(), Error> {
        let (Some(local), interface) = (state.local, device.interface().index()) else { return Ok(()) };
        for ip in wildcards(state, local) {
            let port = Port::bind(device, self.space(), SocketAddr::new(ip, local.port()))?;
            self.take_requests(interface, &port, &state.backlog)?;
            state.ports.push((interface, port));
        }
        Ok(())
    }

    pub fn resolve_address(self: &Arc<Self>, source: Option<SocketAddr>, remote: SocketAddr) -> Result<()> {
        let bound = self.state().local;
        let source = bound.or(source).map(canonical);
        if source.is_some_and(|source| source.is_ipv4() != canonical(remote).is_ipv4()) {
            return Err(invalid(
                "rdma_resolve_addr",
                "the source and the destination are of different families",
            ));
        }
        // A port of our choosing is reserved later, on the one device that the route takes.
        if let Some(source) = source.filter(|source| source.port() != 0 && self.state().phase == Phase::New) {
            self.bind(source)?;
        } else if let Some(source) = source.filter(|it| !it.ip().is_unspecified() && !it.ip().is_loopback()) {
            check_scope(source).and_then(|()| Adapter::with_address(source))?;
        }
        let mut state = self.state();
        if !matches!(state.phase, Phase::New | Phase::Bound) {
            return Err(invalid(
                "rdma_resolve_addr",
                "the id has been used; make a new one for each connection",
            ));
        }
        let notice = match self.find_route(state.local.or(source), canonical(remote)) {
            Ok((adapter, mut route)) => {
                // Servers tell their clients apart by it. As in Linux, connections go on when the ports run out.
                if state.ports.is_empty()
                    && let Some(port) = Port::bind_source(&adapter.device, self.space(), route.local.ip())
                {
                    route.local.set_port(port.address().port());
                    state.ports.push((adapter.index, port));
                }
                self.set_route(&mut state, adapter, route);
                state.phase = Phase::AddressResolved;
                Notice::Local(RDMA_CM_EVENT_ADDR_RESOLVED, 0)
            }
            // Linux asks the routing table within the call.
            Err(errno @ Errno(libc::ENETUNREACH | libc::EHOSTUNREACH)) if poses_as_card() => {
                return Err(errno);
            }
            Err(Errno(errno)) => Notice::Local(RDMA_CM_EVENT_ADDR_ERROR, -errno),
        };
        drop(state);
        self.notify(notice);
        self.complete()
    }

    fn find_route(
        &self,
        source: Option<SocketAddr>,
        mut remote: SocketAddr,
    ) -> Result<(&'static Adapter, Route)> {
        let bound = source.filter(|source| !source.ip().is_unspecified());
        if remote.ip().is_unspecified() {
            let loopback =
                if remote.is_ipv4() { IpAddr::from(Ipv4Addr::LOCALHOST) } else { Ipv6Addr::LOCALHOST.into() };
            remote.set_ip(bound.map_or(loopback, |bound| bound.ip()));
        }
        // A name for this host means our own device, unless only another that has that very address can be meant.
        let own = with_ip(remote, Adapter::substitute(remote.ip())?);
        let has_port = |it: &Adapter| Port::holder_is_wildcard(&it.device, self.space(), own).is_some();
        if own == remote || !cm::is_served(remote.ip()) || Adapter::with_address(own).is_ok_and(has_port) {
            remote = own;
        }
        // A multicast group needs no route, once an address says which link is meant.
        let mut local = cm::source_for(bound.filter(|_| remote.ip().is_multicast()).unwrap_or(remote))?;
        if let Some(bound) = bound {
            local = with_ip(with_port(bound, local.port()), Adapter::substitute(bound.ip())?);
        } else if let Err(Errno(libc::EADDRNOTAVAIL | libc::ENODEV)) = Adapter::with_address(local) {
            // The settings leave out the address that the routing table prefers.
            local.set_ip(Adapter::address_like(local.ip())?);
        }
        if let Some(source) = source.filter(|source| source.port() != 0) {
            local.set_port(source.port());
        }
        Ok((Adapter::with_address(local)?, Route { space: self.space(), local, remote }))
    }

    pub fn resolve_route(self: &Arc<Self>) -> Result<()> {
        let mut state = self.state();
        let (Phase::AddressResolved, Some(adapter)) = (state.phase, state.adapter) else {
            return Err(invalid("rdma_resolve_route", "call it once, after RDMA_CM_EVENT_ADDR_RESOLVED"));
        };
        // Programs are ready for a route to fail here, and often not for `rdma_connect` to.
        let way = state.route.map(|route| veroce_device::Route::new(route.local.ip(), route.remote.ip()));
        let notice = match way.map_or(Ok(()), |way| adapter.device.check_route(&way)).map_err(Errno::from) {
            Ok(()) => {
                self.set_path(&mut state, adapter.device.active_mtu());
                state.phase = Phase::RouteResolved;
                Notice::Local(RDMA_CM_EVENT_ROUTE_RESOLVED, 0)
            }
            Err(Errno(errno)) => Notice::Local(RDMA_CM_EVENT_ROUTE_ERROR, -errno),
        };
        drop(state);
        self.notify(notice);
        self.complete()
    }
}

/// The wildcard of each family that a wildcard address covers.
fn wildcards(state: &State, address: SocketAddr) -> impl Iterator<Item = IpAddr> + use<> {
    let other =
        if address.is_ipv4() { IpAddr::from(Ipv6Addr::UNSPECIFIED) } else { Ipv4Addr::UNSPECIFIED.into() };
    let is_one_family = state.options.one_family.unwrap_or_else(|| address.is_ipv4() || binds_ipv6_only());
    std::iter::once(address.ip()).chain((!is_one_family).then_some(other))
}

fn check_scope(address: SocketAddr) -> Result<()> {
    match address {
        SocketAddr::V6(v6) if v6.ip().is_unicast_link_local() && v6.scope_id() == 0 => Err(invalid(
            "rdma_bind_addr",
            "a link-local address needs its interface\nhelp: write it as fe80::1%eth0",
        )),
        _ => Ok(()),
    }
}

/// Whether this thread has CAP_NET_BIND_SERVICE.
fn may_bind_any_port() -> bool {
    const CAP_NET_BIND_SERVICE: u64 = 1 << 10;
    crate::capabilities::has(CAP_NET_BIND_SERVICE)
}

fn poses_as_card() -> bool {
    all_devices().is_ok_and(|devices| devices.iter().any(|device| device.settings.profile.is_card()))
}

fn binds_ipv6_only() -> bool {
    fs::read_to_string("/proc/sys/net/ipv6/bindv6only").is_ok_and(|value| value.trim() == "1")
}

/// `::ffff:a.b.c.d` is an IPv4 address.
fn canonical(address: SocketAddr) -> SocketAddr {
    with_ip(address, address.ip().to_canonical())
}

fn with_ip(mut address: SocketAddr, ip: IpAddr) -> SocketAddr {
    address.set_ip(ip);
    address
}

fn with_port(mut address: SocketAddr, port: u16) -> SocketAddr {
    address.set_port(port);
    address
}

pub unsafe extern "C" fn rdma_bind_addr(id: *mut rdma_cm_id, address: *const libc::sockaddr) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe {
        enter("rdma_bind_addr")?;
        Id::of(id)?.bind(sockaddr::read(address)?.ok_or(Errno::INVALID)?)
    })
}

/// The backlog counts the requests that the program has yet to take from its channel.
pub unsafe extern "C" fn rdma_listen(id: *mut rdma_cm_id, backlog: c_int) -> c_int {
    let backlog = usize::try_from(backlog).ok().filter(|it| (1..BACKLOG).contains(it)).unwrap_or(BACKLOG);
    or_minus_one(|| {
        enter("rdma_listen")?;
        // SAFETY: the verbs contract.
        unsafe { Id::of(id) }?.listen(backlog)
    })
}

/// Resolving asks only the kernel's routing table, so it needs no timeout.
pub unsafe extern "C" fn rdma_resolve_addr(
    id: *mut rdma_cm_id,
    source: *const libc::sockaddr,
    destination: *const libc::sockaddr,
    _timeout_ms: c_int,
) -> c_int {
    // SAFETY: the verbs contract.
    or_minus_one(|| unsafe {
        enter("rdma_resolve_addr")?;
        let given = |address| sockaddr::read(address)?.ok_or(Errno::INVALID);
        Id::of(id)?
            .resolve_address((!source.is_null()).then(|| given(source)).transpose()?, given(destination)?)
    })
}

pub unsafe extern "C" fn rdma_resolve_route(id: *mut rdma_cm_id, timeout_ms: c_int) -> c_int {
    if timeout_ms == 0 {
        return or_minus_one(|| Err(invalid("rdma_resolve_route", "Linux refuses a timeout of 0")));
    }
    // SAFETY: the verbs contract.
    or_minus_one(|| enter("rdma_resolve_route").and_then(|()| unsafe { Id::of(id) })?.resolve_route())
}

pub unsafe extern "C" fn rdma_get_src_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the verbs contract.
    unsafe { Id::of(id) }.ok().and_then(|id| id.state().local).map_or(0, |local| local.port().to_be())
}

pub unsafe extern "C" fn rdma_get_dst_port(id: *mut rdma_cm_id) -> u16 {
    // SAFETY: the verbs contract.
    unsafe { Id::of(id) }.ok().and_then(|id| id.state().route).map_or(0, |route| route.remote.port().to_be())
}
