//! Messages that belong to no connection: which of them open one, and how the rest are answered.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use veroce_wire::cm::{
    Drep, IpHeader, Mad, Message, Rej, RejectReason, Req, ServiceId, SidrRep, SidrStatus, Subject,
};
use veroce_wire::{Envelope, Psn};

use super::{BACKLOG, Cm};
use crate::cm::connection::Connection;
use crate::cm::negotiation::{carrier, transport};
use crate::cm::{Event, Offer, Route};

impl Cm {
    /// Opens a connection for a good request; anything else gets at most an answer that needs no state.
    pub(super) fn receive_from_stranger(&mut self, envelope: &Envelope, mad: &Mad) -> Option<Message> {
        match &mad.message {
            Message::Req(req) => {
                let reason = self.on_request(envelope, mad.transaction, req).err()?;
                let mut rej =
                    Rej { remote_id: req.local_id, subject: Subject::REQ, reason, ..Rej::default() };
                if reason == RejectReason::INVALID_MTU {
                    (rej.info_len, rej.info[0]) = (1, self.capabilities.mtu.code() << 4);
                }
                Some(rej.into())
            }
            Message::SidrReq(req) => {
                let Some((listener, route)) =
                    self.find_listener(envelope, req.service_id, &req.private_data, true)
                else {
                    let (request_id, service_id, status) =
                        (req.request_id, req.service_id, SidrStatus::UNSUPPORTED);
                    return Some(SidrRep { request_id, service_id, status, ..SidrRep::default() }.into());
                };
                let offer =
                    Offer { private_data: req.private_data[IpHeader::LEN..].to_vec(), ..Offer::default() };
                let ids = [self.unused_id(), req.request_id];
                self.admit(
                    listener,
                    Connection::passive(ids, route, carrier(envelope.protocol), mad.transaction),
                    offer,
                );
                None
            }
            Message::Rep(rep) => {
                let (subject, reason) = (Subject::REP, RejectReason::INVALID_COMM_ID);
                Some(
                    Rej {
                        local_id: rep.remote_id,
                        remote_id: rep.local_id,
                        subject,
                        reason,
                        ..Rej::default()
                    }
                    .into(),
                )
            }
            Message::Dreq(dreq) => {
                Some(Drep { local_id: dreq.remote_id, remote_id: dreq.local_id, ..Drep::default() }.into())
            }
            _ => None,
        }
    }

    fn on_request(&mut self, envelope: &Envelope, transaction: u64, req: &Req) -> Result<(), RejectReason> {
        let (listener, route) = self
            .find_listener(envelope, req.service_id, &req.private_data, false)
            .ok_or(RejectReason::INVALID_SERVICE_ID)?;
        transport(req).ok_or(RejectReason::INVALID_TRANSPORT)?;
        let terms = self.capabilities.passive_terms(
            carrier(envelope.protocol),
            route,
            req,
            Psn::new((self.random)()),
        );
        let terms =
            terms.filter(|terms| terms.mtu <= self.capabilities.mtu).ok_or(RejectReason::INVALID_MTU)?;
        let mut connection = Connection::passive(
            [self.unused_id(), req.local_id],
            route,
            carrier(envelope.protocol),
            transaction,
        );
        connection.terms = Some(terms);
        self.admit(listener, connection, req.into());
        Ok(())
    }

    /// The addresses come from the packet and not from the message, so a request cannot aim a QP at a third host.
    fn find_listener(
        &self,
        envelope: &Envelope,
        service_id: ServiceId,
        private_data: &[u8],
        datagram: bool,
    ) -> Option<(SocketAddr, Route)> {
        let route = Route {
            space: service_id.port_space()?,
            local: SocketAddr::new(envelope.destination, service_id.port()),
            remote: SocketAddr::new(envelope.source, IpHeader::parse(private_data)?.source.port()),
        };
        let any: IpAddr =
            if route.local.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        [route.local, SocketAddr::new(any, route.local.port())]
            .into_iter()
            .find(|&address| {
                self.listeners.get(&(route.space, address)).is_some_and(|l| l.datagram == datagram)
            })
            .map(|listener| (listener, route))
    }

    fn admit(&mut self, listener: SocketAddr, mut connection: Connection, offer: Offer) {
        let (id, route) = (connection.id, connection.route);
        if self.listeners[&(route.space, listener)].waiting < BACKLOG {
            connection.backlog = Some(listener);
            self.file(connection);
            self.outbox.events.push_back((id, Event::Requested { listener, route, offer }));
        }
    }
}
