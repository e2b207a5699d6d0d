//! Ports and handshakes, which never block and report through callbacks.
//!
//! A callback runs on whichever thread drives the device, with the device locked. It should only pass its
//! argument on: calling into the device, or dropping one of its objects, would deadlock.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use veroce_proto::Instant;
use veroce_proto::cm::{BACKLOG, Cm, CmError};
use veroce_wire::cm::{CommId, ServiceId};
use veroce_wire::{ROCEV2_PORT, Service};

use super::agent::{EPHEMERAL, ephemeral_port};
use super::{Backlog, ConnectError, Event, Offer, PortSpace, Proposal, RejectReason, Route, Terms};
use crate::net::{PortClaim, Sharing};
use crate::{Device, Error, NetError};

/// A port, reserved among all the processes on a device until it is dropped.
pub struct Port {
    device: Device,
    space: PortSpace,
    address: SocketAddr,
    sharing: Sharing,
    _claims: Vec<PortClaim>,
}

/// A peer's request, as a [`Port`] reports it. It waits until it is adopted or its port is dropped.
#[derive(Debug)]
pub struct Request {
    pub(super) id: CommId,
    /// Who asks whom.
    pub route: Route,
    /// What the peer says of its QP.
    pub offer: Offer,
}

impl Port {
    /// Reserves a port on one of the device's addresses, or on all of a family if the address is
    /// unspecified. Port 0 stands for any free one.
    pub fn bind(device: &Device, space: PortSpace, address: SocketAddr) -> Result<Self, Error> {
        Self::reserve(device, space, address, Sharing::Exclusive)
    }

    /// Reserves a port along with any others who do so in this way, as `RDMA_OPTION_ID_REUSEADDR` does. It cannot listen.
    #[doc(hidden)]
    pub fn bind_shared(device: &Device, space: PortSpace, address: SocketAddr) -> Result<Self, Error> {
        Self::reserve(device, space, address, Sharing::Shared)
    }

    /// Reserves a port for the active side of a connection, which cannot listen. It gives up soon, where [`bind`](Self::bind) tries every port.
    #[doc(hidden)]
    pub fn bind_source(device: &Device, space: PortSpace, address: IpAddr) -> Option<Self> {
        const TRIES: usize = 32;
        let engine = device.lock().ok()?;
        let (port, claim) = std::iter::repeat_with(ephemeral_port).take(TRIES).find_map(|port| {
            Some((
                port,
                engine.resources.network.group.claim_source_port(ServiceId::new(space, port), address)?,
            ))
        })?;
        let address = SocketAddr::new(address, port);
        Some(Self {
            device: device.clone(),
            space,
            address,
            sharing: Sharing::Exclusive,
            _claims: vec![claim],
        })
    }

    /// If any process has this port on this address, whether it has it on all addresses.
    #[doc(hidden)]
    pub fn holder_is_wildcard(device: &Device, space: PortSpace, address: SocketAddr) -> Option<bool> {
        let service = ServiceId::new(space, address.port());
        Some(device.lock().ok()?.resources.network.group.port_holder(service, address.ip())?.is_wildcard)
    }

    fn reserve(
        device: &Device,
        space: PortSpace,
        address: SocketAddr,
        sharing: Sharing,
    ) -> Result<Self, Error> {
        let (interface, ip) = (device.interface(), address.ip());
        if !ip.is_unspecified() && !interface.addresses().contains(&ip) {
            return Err(ConnectError::NoAddress { address: ip }.into());
        }
        // A device that has only some of its interface's addresses leaves the others' ports alone.
        let mut places = vec![ip];
        if ip.is_unspecified() && interface.is_pinned() {
            places =
                interface.addresses().iter().copied().filter(|it| it.is_ipv4() == ip.is_ipv4()).collect();
        }
        let first = if address.port() == 0 { ephemeral_port() } else { address.port() };
        let others = (first.saturating_add(1)..EPHEMERAL.end)
            .chain(EPHEMERAL.start..first)
            .filter(|_| address.port() == 0);
        let mut engine = device.lock()?;
        for port in std::iter::once(first).chain(others) {
            let claim = |&place| {
                engine.resources.network.group.claim_port(ServiceId::new(space, port), place, sharing)
            };
            let _claims = match places.iter().map(claim).collect() {
                Err(NetError::ServiceInUse { .. }) => continue,
                claims => claims?,
            };
            let address = SocketAddr::new(ip, port);
            if sharing == Sharing::Exclusive {
                engine.manage(|agent, _, _| agent.bind(space, address));
            }
            return Ok(Self { device: device.clone(), space, address, sharing, _claims });
        }
        Err(ConnectError::PortInUse { port: first }.into())
    }

    /// What was reserved.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Starts to report requests: for a QP's number if `service` is UD, and to connect otherwise.
    pub fn listen(
        &self,
        service: Service,
        report: impl FnMut(Request) + Send + 'static,
    ) -> Result<(), Error> {
        self.listen_with_backlog(service, Backlog::new(BACKLOG), report)
    }

    /// The same, with only as many requests waiting to be adopted as `backlog` has room for. The senders of others
    /// try again.
    #[doc(hidden)]
    pub fn listen_with_backlog(
        &self,
        service: Service,
        backlog: Backlog,
        report: impl FnMut(Request) + Send + 'static,
    ) -> Result<(), Error> {
        let settings = self.device.settings();
        self.device.lock()?.manage(|agent, _, _| {
            agent.cm.prefer(settings.protocol, settings.mtu);
            agent.listen(self.space, self.address, service, backlog, Box::new(report));
        });
        Ok(())
    }

    /// Takes charge of one of this port's requests. Events since it came are reported at once.
    pub fn adopt(&self, request: &Request, report: impl FnMut(Event) + Send + 'static) -> Handshake {
        if let Ok(mut engine) = self.device.lock() {
            engine.manage(|agent, _, _| agent.adopt(request.id, Box::new(report)));
        }
        Handshake { device: self.device.clone(), id: request.id }
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if let (Sharing::Exclusive, Ok(mut engine)) = (self.sharing, self.device.lock()) {
            engine.manage(|agent, now, _| agent.unbind(now, self.space, self.address));
        }
    }
}

/// One end's part in a connection, from request to disconnection. It never touches a QP: [`Terms`] says how
/// to set one up. Dropping it withdraws, rejects or disconnects, as its state requires.
pub struct Handshake {
    device: Device,
    id: CommId,
}

impl Handshake {
    /// Asks to connect, or with a UD proposal, for the number of a QP.
    pub fn connect(
        device: &Device,
        route: Route,
        proposal: Proposal,
        offer: &Offer,
        report: impl FnMut(Event) + Send + 'static,
    ) -> Result<Self, Error> {
        device.check_route(&crate::Route::new(route.local.ip(), route.remote.ip()))?;
        if route.local.is_ipv4() != route.remote.is_ipv4() {
            return Err(ConnectError::NoAddress { address: route.remote.ip() }.into());
        }
        let mut engine = device.lock()?;
        let failure = engine.resources.faults.for_connections().and_then(|faults| faults.judge(true));
        let id = engine.manage(|agent, now, _| {
            agent.cm.prefer(device.settings().protocol, device.settings().mtu);
            agent.cm.connect(now, route, proposal, offer).inspect(|&id| {
                agent.adopt(id, Box::new(report));
                failure.inspect(|&action| agent.fail_request(now, id, proposal.service, action));
            })
        });
        drop(engine);
        Ok(Self { device: device.clone(), id: id.map_err(ConnectError::from)? })
    }

    /// How this end's QP must be set up, once the peer has spoken.
    pub fn terms(&self) -> Option<Terms> {
        self.device.lock().ok()?.manage(|agent, _, _| agent.cm.terms(self.id))
    }

    /// Whether the connection ended because the peer never answered our disconnection.
    pub fn has_timed_out(&self) -> bool {
        self.device
            .lock()
            .is_ok_and(|mut engine| engine.manage(|agent, _, _| agent.cm.has_timed_out(self.id)))
    }

    /// Whether it has accepted, and the peer has yet to confirm.
    #[doc(hidden)]
    pub fn is_unconfirmed(&self) -> bool {
        self.device
            .lock()
            .is_ok_and(|mut engine| engine.manage(|agent, _, _| agent.cm.is_unconfirmed(self.id)))
    }

    /// Whether the device has said why `peer` does not answer, so that a timeout needs no message of its own.
    #[doc(hidden)]
    pub fn has_explained_silence(&self, peer: IpAddr) -> bool {
        self.device.lock().is_ok_and(|engine| engine.has_explained_silence(peer))
    }

    /// Accepts a request. The QP must be ready by [`Terms::accepting`], as the peer may send at once.
    pub fn accept(&self, offer: &Offer) -> Result<(), Error> {
        self.step(|cm, now| cm.accept(now, self.id, offer))
    }

    /// Refuses a request or a reply.
    pub fn reject(&self, reason: RejectReason, private_data: &[u8]) -> Result<(), Error> {
        self.step(|cm, now| cm.reject(now, self.id, reason, private_data))
    }

    /// Confirms a reply once the QP is ready; or, having accepted, stops waiting for the confirmation.
    pub fn establish(&self) -> Result<(), Error> {
        self.step(|cm, now| cm.establish(now, self.id))
    }

    /// Starts to disconnect, or answers the peer that did.
    pub fn disconnect(&self) -> Result<(), Error> {
        self.step(|cm, now| cm.disconnect(now, self.id))
    }

    fn step(&self, step: impl FnOnce(&mut Cm, Instant) -> Result<(), CmError>) -> Result<(), Error> {
        Ok(self
            .device
            .lock()?
            .manage(|agent, now, _| step(&mut agent.cm, now))
            .map_err(ConnectError::from)?)
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.device.lock() {
            engine.manage(|agent, now, _| agent.release(now, self.id));
        }
    }
}

/// The address that this host would send from to reach `peer`, with a port for the peer to know us by.
pub fn source_for(mut peer: SocketAddr) -> Result<SocketAddr, Error> {
    let any = if peer.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    peer.set_port(ROCEV2_PORT);
    // Connecting a UDP socket asks the routing table, and sends nothing.
    let ask = || UdpSocket::bind((any, 0)).and_then(|socket| socket.connect(peer).and(socket.local_addr()));
    let mut source = ask().map_err(|cause| ConnectError::NoRoute { peer: peer.ip(), cause })?;
    source.set_port(ephemeral_port());
    Ok(source)
}

/// Whether a device, of any process or user, has this address of this host.
#[doc(hidden)]
pub fn is_served(address: IpAddr) -> bool {
    crate::net::port_is_bound((address, ROCEV2_PORT).into())
}
