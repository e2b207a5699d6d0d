//! The connection manager inside a device: its ports, and whom each event is for.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::Range;

use veroce_proto::cm::{Capabilities, Cm, Event};
use veroce_proto::{Instant, Settings};
use veroce_wire::Service;
use veroce_wire::cm::{CommId, Mad, Message, PortSpace, RejectReason, ServiceId, SidrStatus};

use super::Request;
use super::backlog::{Backlog, Place};
use crate::engine::random;
use crate::testing::Action;
use crate::{Error, Interface};

/// Where a port is chosen from when the program leaves it to us: Linux's range.
pub(super) const EPHEMERAL: Range<u16> = 32768..61000;

type Callback<T> = Box<dyn FnMut(T) + Send>;
type PortKey = (ServiceId, IpAddr);

#[derive(Default)]
struct Reservation {
    on_request: Option<Callback<Request>>,
    has_had_early_request: bool,
    backlog: Backlog,
}

enum Owner {
    /// A request that its listener has yet to adopt, and what has happened to it since.
    Awaited {
        port: PortKey,
        missed: Vec<Event>,
        _place: Place,
    },
    Adopted(Callback<Event>),
}

pub(crate) struct Agent {
    pub cm: Cm,
    ports: BTreeMap<PortKey, Reservation>,
    owners: HashMap<CommId, Owner>,
    /// The connections that `--fail` has dropped, whose owners know already that they are over.
    dropped: HashSet<CommId>,
}

impl Agent {
    pub fn new(slot: u8, interface: &Interface, settings: &Settings) -> Result<Self, Error> {
        let [a, b, c, d, e, f] = interface.mac();
        let guid = u64::from_be_bytes([a ^ 2, b, c, 0xFF, 0xFE, d, e, f]);
        let capabilities = Capabilities {
            slot,
            guid,
            protocol: settings.protocol,
            mtu: settings.mtu,
            read_depth: crate::limits::under(settings).reads as u8,
        };
        // A generator that has answered once goes on answering, unless a sandbox closes in on the process.
        let mut fallback = fastrand::Rng::with_seed(random()?.into());
        let mut cm = Cm::new(capabilities, move || random().unwrap_or_else(|_| fallback.u32(..)));
        cm.track_farewells();
        Ok(Self { cm, ports: BTreeMap::new(), owners: HashMap::new(), dropped: HashSet::new() })
    }

    /// Readies the ports that a message asks for, whose backlogs other devices may have used. Says whether to go on
    /// with it: the first request for a port that is bound and does not listen yet is left for its sender to repeat,
    /// since servers such as qperf's announce their port before they listen.
    pub fn prepare_for(&mut self, mad: &[u8]) -> bool {
        let (service, connects) = match Mad::parse(mad).map(|mad| mad.message) {
            Ok(Message::Req(request)) => (request.service_id, true),
            Ok(Message::SidrReq(request)) => (request.service_id, false),
            _ => return true,
        };
        let Some(space) = service.port_space() else { return true };
        let from = self.ports.range_mut((service, Ipv4Addr::UNSPECIFIED.into())..);
        from.take_while(|(key, _)| key.0 == service).all(|(&(_, ip), port)| {
            self.cm.set_room(space, (ip, service.port()).into(), port.backlog.room());
            !connects || port.on_request.is_some() || std::mem::replace(&mut port.has_had_early_request, true)
        })
    }

    /// Gives each event to its callback.
    pub fn report_events(&mut self) {
        while let Some((id, event)) = self.cm.poll_event() {
            self.report(id, event);
        }
    }

    /// The same, but rejects the requests for which `judge` gives a reason.
    pub fn screen_requests(&mut self, now: Instant, judge: impl Fn() -> Option<Action>) {
        while let Some((id, event)) = self.cm.poll_event() {
            let Some(Action::Reject(reason)) =
                matches!(event, Event::Requested { .. }).then(&judge).flatten()
            else {
                self.report(id, event);
                continue;
            };
            _ = self.cm.reject(now, id, RejectReason(reason), &[]);
            self.cm.release(now, id);
        }
    }

    /// Ends a request of ours that has only just been made, and has not been sent, as if the peer had done `action`.
    pub(super) fn fail_request(&mut self, now: Instant, id: CommId, service: Service, action: Action) {
        self.cm.release(now, id);
        while self.cm.poll_transmit().is_some() {}
        let private_data = Vec::new();
        let event = match action {
            Action::Reject(_) if service == Service::Ud => {
                Event::Unresolved { status: SidrStatus::REJECTED, private_data }
            }
            Action::Reject(reason) => Event::Rejected { reason: RejectReason(reason), private_data },
            _ => Event::TimedOut,
        };
        self.report(id, event);
    }

    /// Disconnects, and tells the connection's owner at once, as its peer will be told.
    pub fn drop_connection(&mut self, now: Instant, id: CommId) {
        _ = self.cm.disconnect(now, id);
        self.report(id, Event::Disconnected);
        self.dropped.insert(id);
    }

    fn report(&mut self, id: CommId, event: Event) {
        match (event, self.owners.get_mut(&id)) {
            (Event::Disconnected, _) if self.dropped.contains(&id) => {}
            (Event::Requested { listener, route, offer }, _) => {
                let port = key(route.space, listener);
                if let Some(Reservation { on_request: Some(report), backlog, .. }) = self.ports.get_mut(&port)
                {
                    self.owners.insert(
                        id,
                        Owner::Awaited { port, missed: Vec::new(), _place: backlog.take_place() },
                    );
                    report(Request { id, route, offer });
                }
            }
            (event, Some(Owner::Adopted(report))) => report(event),
            (event, Some(Owner::Awaited { missed, .. })) => missed.push(event),
            (_, None) => {}
        }
    }

    /// Notes a port that this process alone has claimed.
    pub(super) fn bind(&mut self, space: PortSpace, address: SocketAddr) {
        self.ports.insert(key(space, address), Reservation::default());
    }

    pub(super) fn listen(
        &mut self,
        space: PortSpace,
        address: SocketAddr,
        service: Service,
        backlog: Backlog,
        report: Callback<Request>,
    ) {
        if let Some(port) = self.ports.get_mut(&key(space, address)) {
            (port.on_request, port.backlog) = (Some(report), backlog);
            self.cm.listen(space, address, service);
        }
    }

    /// Frees a port, and rejects the requests that nobody adopted from it.
    pub(super) fn unbind(&mut self, now: Instant, space: PortSpace, address: SocketAddr) {
        let key = key(space, address);
        if self.ports.remove(&key).is_some_and(|port| port.on_request.is_some()) {
            self.cm.unlisten(space, address);
            for (id, _) in self
                .owners
                .extract_if(|_, owner| matches!(owner, Owner::Awaited { port, .. } if *port == key))
            {
                self.cm.release(now, id);
            }
        }
    }

    pub(super) fn adopt(&mut self, id: CommId, mut report: Callback<Event>) {
        if let Some(Owner::Awaited { missed, .. }) = self.owners.remove(&id) {
            missed.into_iter().for_each(&mut report);
        }
        self.owners.insert(id, Owner::Adopted(report));
    }

    pub fn release_all(&mut self, now: Instant) {
        for (service, ip) in std::mem::take(&mut self.ports).into_keys() {
            service
                .port_space()
                .into_iter()
                .for_each(|space| self.cm.unlisten(space, (ip, service.port()).into()));
        }
        self.owners.drain().for_each(|(id, _)| self.cm.release(now, id));
    }

    pub(super) fn release(&mut self, now: Instant, id: CommId) {
        self.owners.remove(&id);
        self.dropped.remove(&id);
        self.cm.release(now, id);
    }
}

fn key(space: PortSpace, address: SocketAddr) -> PortKey {
    (ServiceId::new(space, address.port()), address.ip())
}

pub(super) fn ephemeral_port() -> u16 {
    EPHEMERAL.start + (random().unwrap_or_default() % EPHEMERAL.len() as u32) as u16
}
