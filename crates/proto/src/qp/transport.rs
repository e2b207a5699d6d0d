//! The part in which the services and protocols differ. Everything else about a QP is shared.

use veroce_wire::{Header, Nak, Protocol, Psn, Service};

use super::go_back_n::GoBackN;
use super::selective::Selective;
use super::unreliable::Unreliable;
use super::{Cx, Demand, Link, Queues};
use crate::peer::Peer;
use crate::{Failure, Host, Incoming, Instant, Pool};

/// What a transport made of a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Heard {
    Taken,
    /// It was counted, and has changed nothing else.
    Refused,
    /// It has led to a Flush that the host has yet to finish, and that the transport must then be given again.
    Flushing,
    /// It needs pages that the host is bringing in, and the transport must then be given it again.
    Paging,
}

impl Heard {
    /// Counts a refusal.
    pub fn refused(counter: &mut u64) -> Result<Self, Failure> {
        *counter += 1;
        Ok(Self::Refused)
    }
}

#[derive(Debug, Default)]
pub(super) enum Transport {
    /// Before RTR, and after an error.
    #[default]
    Closed,
    Unreliable(Unreliable),
    GoBackN(Box<GoBackN>),
    Selective(Box<Selective>),
}

impl Transport {
    pub fn new(link: &Link, expected: Psn, messages: u32) -> Self {
        match (link.service, link.envelope.protocol) {
            (Service::Rc, Protocol::Veroce) => Self::Selective(Box::new(Selective::new(expected, messages))),
            (Service::Rc, _) => Self::GoBackN(Box::new(GoBackN::new(expected))),
            _ => Self::Unreliable(Unreliable::new(expected)),
        }
    }

    pub fn begin_sending(&mut self, first: Psn, messages: u32) {
        match self {
            Self::GoBackN(rc) => rc.begin_sending(first),
            Self::Selective(rc) => rc.begin_sending(first, messages),
            _ => {}
        }
    }

    #[inline]
    pub fn receive(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        queues: &mut Queues,
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        match self {
            Self::Closed => Ok(Heard::Refused),
            Self::Unreliable(unreliable) => unreliable.receive(cx, queues, packet),
            Self::GoBackN(rc) => rc.receive(cx, queues, packet),
            Self::Selective(rc) => rc.receive(cx, queues, packet),
        }
    }

    /// The PSN of the peer's next request packet in order.
    pub fn expected(&self) -> Option<Psn> {
        match self {
            Self::Closed => None,
            Self::Unreliable(unreliable) => Some(unreliable.expected()),
            Self::GoBackN(rc) => Some(rc.expected()),
            Self::Selective(rc) => Some(rc.expected()),
        }
    }

    /// After [`Heard::Flushing`]: the Flush, which need not be the packet that led to it.
    pub fn take_flush(&mut self, packet: &Incoming<'_>) -> Header {
        let held = if let Self::Selective(rc) = self { rc.take_flush() } else { None };
        held.unwrap_or(*packet.header)
    }

    /// An ACK of all the requests that have been taken, unless it would overtake responses that it must not.
    pub fn plain_ack(&self, cx: &Cx<'_, impl Host>) -> Option<Header> {
        match self {
            Self::GoBackN(rc) => rc.plain_ack(cx),
            Self::Selective(rc) => Some(rc.plain_ack(cx)),
            _ => None,
        }
    }

    #[inline]
    pub fn demand(&mut self, link: &Link, queues: &Queues) -> Option<Demand> {
        match self {
            Self::Closed => None,
            Self::Unreliable(_) => {
                (queues.sends.started() > 0 || queues.sends.can_start(link)).then_some(Demand::Unwindowed)
            }
            Self::GoBackN(rc) => rc.demand(link, queues),
            Self::Selective(rc) => rc.demand(link, queues),
        }
    }

    #[inline]
    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>, queues: &mut Queues) -> Result<bool, Failure> {
        match self {
            Self::Closed => Ok(false),
            Self::Unreliable(unreliable) => unreliable.transmit(cx, queues),
            Self::GoBackN(rc) => rc.transmit(cx, queues),
            Self::Selective(rc) => rc.transmit(cx, queues),
        }
    }

    #[inline]
    pub fn has_control(&self) -> bool {
        match self {
            Self::GoBackN(rc) => rc.has_control(),
            Self::Selective(rc) => rc.has_control(),
            _ => false,
        }
    }

    #[inline]
    pub fn transmit_control(&mut self, cx: &mut Cx<'_, impl Host>) {
        match self {
            Self::GoBackN(rc) => rc.transmit_control(cx),
            Self::Selective(rc) => rc.transmit_control(cx),
            _ => {}
        }
    }

    #[inline]
    pub fn deadline(&self, link: &Link, peer: &Peer, queues: &Queues) -> Option<Instant> {
        match self {
            Self::GoBackN(rc) => rc.deadline(link, peer),
            Self::Selective(rc) => rc.deadline(link, peer, queues),
            _ => None,
        }
    }

    pub fn on_timer(&mut self, cx: &mut Cx<'_, impl Host>, queues: &Queues) -> Result<(), Failure> {
        match self {
            Self::GoBackN(rc) => rc.on_timer(cx),
            Self::Selective(rc) => rc.on_timer(cx, queues),
            _ => Ok(()),
        }
    }

    /// The acknowledgments that sum up what has been taken, in the request space and in the response space.
    pub fn last_acks(&self, cx: &Cx<'_, impl Host>, nak: Option<Nak>) -> [Option<Header>; 2] {
        match self {
            Self::GoBackN(rc) => rc.last_ack(cx, nak),
            Self::Selective(rc) => rc.last_ack(cx, nak),
            _ => [None; 2],
        }
    }

    /// Frees the room that lists have grown and no longer use.
    pub fn tidy(&mut self) {
        match self {
            Self::GoBackN(rc) => rc.tidy(),
            Self::Selective(rc) => rc.tidy(),
            _ => {}
        }
    }

    pub fn close(&mut self, peer: &mut Peer, pool: &mut Pool) {
        self.forget_flight(peer);
        if let Self::Selective(mut rc) = std::mem::take(self) {
            rc.release(pool);
        }
    }

    #[inline]
    pub fn is_reliable(&self) -> bool {
        matches!(self, Self::GoBackN(_) | Self::Selective(_))
    }

    pub fn forget_flight(&mut self, peer: &mut Peer) {
        match self {
            Self::GoBackN(rc) => rc.forget_flight(peer),
            Self::Selective(rc) => rc.forget_flight(peer),
            _ => {}
        }
    }
}
