//! What is fixed about a QP's connection, and the context that every part of the transport works in.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use veroce_wire::{Ecn, Envelope, Header, Opcode, Protocol, Psn, Qpn, Service, TrafficClass};

use crate::congestion::Choice;
use crate::peer::{Peer, burst_packets};
use crate::time::Nanos;
use crate::{
    Access, Counters, Host, Instant, Mtu, Outgoing, PathMode, Payload, Place, QpAttributes, Route, Settings,
    Train,
};

/// InfiniBand's unit of ACK timeout.
const TIMEOUT_UNIT: Nanos = Nanos(4096);
/// What a responder resends by, while its QP is only ready to receive and so has no timeout of its own.
const DEFAULT_TIMEOUT: u8 = 14;
const DEFAULT_RETRIES: u8 = 7;

/// A QP's attributes and settings, in the form that the datapath reads.
#[derive(Debug)]
pub(crate) struct Link {
    pub qpn: Qpn,
    /// XRC counts as RC here, since it is sent and recovered in the same way.
    pub service: Service,
    pub is_xrc: bool,
    pub settings: Arc<Settings>,
    /// The headers of a packet on the first path.
    pub envelope: Envelope,
    pub peer_qpn: Qpn,
    pub mtu: Mtu,
    pub burst_packets: u32,
    pub access: Access,
    pub qkey: u32,
    pub max_reads: u32,
    pub max_peer_reads: usize,
    pub rnr_timer: u8,
    pub rnr_retry: u8,
    pub retry_count: u8,
    /// How long a silent peer is waited for, unless for ever.
    pub patience: Option<Nanos>,
    /// The DSCP by which its peer's packets are known to be trimmed, unless its own data was meant to have that.
    pub trimmed_dscp: Option<u8>,
    entropy: u32,
}

/// QPs with one key send over the same network into the same socket, in the same way.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct PeerKey {
    addresses: [IpAddr; 2],
    process: u8,
    shape: Shape,
    /// Faults on demand are a network of their own.
    impair: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    protocol: Protocol,
    dscp: u8,
    mtu: u32,
    paths: usize,
    path_mode: PathMode,
    cc: String,
}

impl Link {
    pub fn new(qpn: Qpn, service: Service, settings: Arc<Settings>, attributes: &QpAttributes) -> Self {
        let is_xrc = service == Service::Xrc;
        let service = if is_xrc { Service::Rc } else { service };
        let nowhere = Ipv4Addr::UNSPECIFIED.into();
        let route = attributes.route.unwrap_or(Route::new(nowhere, nowhere));
        let protocol = match attributes.protocol.unwrap_or(settings.protocol) {
            // UC and UD have nothing to recover, so they have no veRoCE format.
            Protocol::Veroce if service != Service::Rc => Protocol::RoceV2,
            protocol => protocol,
        };
        let peer = attributes.peer.unwrap_or_default();
        let mtu = attributes.mtu.unwrap_or(settings.mtu);
        let retry_count = attributes.retry_count.unwrap_or(DEFAULT_RETRIES);
        let timeout = attributes.timeout.unwrap_or(DEFAULT_TIMEOUT);
        let promised = TIMEOUT_UNIT * (1 << timeout) * (u64::from(retry_count) + 1);
        Self {
            qpn,
            service,
            is_xrc,
            envelope: envelope(&settings, protocol, &route, entropy(&route, qpn, peer)),
            peer_qpn: peer,
            mtu,
            burst_packets: burst_packets(&settings.platform, mtu),
            access: attributes.access.unwrap_or_default(),
            qkey: attributes.qkey.unwrap_or_default(),
            // Cards keep this as a power of two, so that 0 means 1.
            max_reads: attributes.max_reads.unwrap_or(1).max(1).into(),
            // Linux's drivers round this up to a power of two, but with 0 they allow none.
            max_peer_reads: match attributes.max_peer_reads {
                Some(0) => 0,
                depth => usize::from(depth.unwrap_or(crate::MAX_READS)).next_power_of_two(),
            },
            rnr_timer: attributes.rnr_timer.unwrap_or_default(),
            rnr_retry: attributes.rnr_retry.unwrap_or_default(),
            retry_count,
            patience: (timeout != 0).then(|| promised.max(settings.platform.min_patience.into())),
            trimmed_dscp: Some(settings.trimmed_dscp)
                .filter(|dscp| protocol == Protocol::Veroce && *dscp != wanted_dscp(&settings, &route)),
            entropy: entropy(&route, qpn, peer),
            settings,
        }
    }

    /// The opcode that stands for one of RC's on this connection.
    #[inline]
    pub fn opcode(&self, rc: Opcode) -> Opcode {
        if self.is_xrc { rc.in_service(Service::Xrc).unwrap_or(rc) } else { rc }
    }

    pub fn cc(&self) -> &Choice {
        self.settings.cc_for(self.envelope.traffic_class.dscp()).for_protocol(self.envelope.protocol)
    }

    pub fn path_count(&self) -> usize {
        if self.envelope.protocol == Protocol::Veroce {
            self.settings.paths.clamp(1, Settings::MAX_PATHS).into()
        } else {
            1
        }
    }

    /// The source port of a path. It does not depend on how many paths there are.
    pub fn port(&self, path: usize) -> u16 {
        port(&self.settings, self.entropy, path as u32)
    }

    /// What it has in common with the QPs whose congestion control it shares, if it shares any.
    pub fn peer_key(&self) -> Option<PeerKey> {
        let (settings, envelope) = (&self.settings, &self.envelope);
        (settings.platform.shares_congestion && self.service == Service::Rc).then(|| PeerKey {
            addresses: [envelope.source, envelope.destination],
            process: self.peer_qpn.slot(),
            shape: self.shape(),
            impair: settings.impair.to_string(),
        })
    }

    /// What its congestion control is built from.
    pub fn shape(&self) -> Shape {
        Shape {
            protocol: self.envelope.protocol,
            dscp: self.envelope.traffic_class.dscp(),
            mtu: self.mtu.bytes(),
            paths: self.path_count(),
            path_mode: self.settings.path_mode,
            cc: self.cc().to_string(),
        }
    }

    /// The headers of a datagram.
    pub fn envelope_to(&self, route: &Route, peer: Qpn) -> Envelope {
        envelope(&self.settings, self.envelope.protocol, route, entropy(route, self.qpn, peer))
    }
}

fn entropy(route: &Route, a: Qpn, b: Qpn) -> u32 {
    // The golden ratio's multiplier spreads neighbouring numbers over the high bits.
    let flow = if route.flow_label == 0 {
        u64::from(a.get()) << 24 | u64::from(b.get())
    } else {
        route.flow_label.into()
    };
    (flow.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 40) as u32
}

fn port(settings: &Settings, entropy: u32, path: u32) -> u16 {
    let ports = u32::from(settings.platform.ports.max(1));
    settings
        .platform
        .first_port
        .wrapping_add(if path < ports { (entropy + path) % ports } else { path } as u16)
}

fn wanted_dscp(settings: &Settings, route: &Route) -> u8 {
    Some(TrafficClass(route.traffic_class).dscp()).filter(|dscp| *dscp != 0).unwrap_or(settings.dscp)
}

fn envelope(settings: &Settings, protocol: Protocol, route: &Route, entropy: u32) -> Envelope {
    let wanted = wanted_dscp(settings, route);
    // Whole packets must not look trimmed. The neighbouring code point is in the same class and priority.
    let dscp = wanted ^ u8::from(protocol == Protocol::Veroce && wanted == settings.trimmed_dscp);
    Envelope {
        protocol,
        source: route.source,
        destination: route.destination,
        source_port: port(settings, entropy, 0),
        traffic_class: TrafficClass::new(dscp, Ecn::Ect0),
    }
}

/// One call into a QP.
pub(crate) struct Cx<'a, H> {
    pub now: Instant,
    pub host: &'a mut H,
    pub link: &'a Link,
    pub peer: &'a mut Peer,
    pub counters: &'a mut Counters,
}

impl<H: Host> Cx<'_, H> {
    /// A header for the peer.
    #[inline]
    pub fn header(&self, opcode: Opcode, psn: Psn) -> Header {
        Header::new(self.link.opcode(opcode), self.link.peer_qpn, psn)
    }

    /// Sends to the peer from `port`.
    #[inline]
    pub fn send(&mut self, port: u16, header: &Header, payload: Payload<'_>) {
        let mut envelope = Envelope { source_port: port, ..self.link.envelope };
        if header.bth.opcode == Opcode::CNP {
            envelope.traffic_class = TrafficClass::new(self.link.settings.cnp_dscp, Ecn::Ect0);
        }
        self.host.send(Outgoing { envelope, header, payload });
    }

    /// Sends a request or a response, and counts it.
    #[inline]
    pub fn send_data(&mut self, port: u16, header: &Header, payload: Payload<'_>) {
        self.counters.packets_sent += 1;
        self.counters.packets_retransmitted += u64::from(header.bth.retransmission);
        self.counters.bytes_sent += payload.len() as u64;
        self.send(port, header, payload);
    }

    /// Sends a train of new packets, and counts them.
    #[inline]
    pub fn send_train(&mut self, port: u16, first: &Header, packets: u32, payload: Place) {
        self.counters.packets_sent += u64::from(packets);
        self.counters.bytes_sent += u64::from(payload.len);
        let envelope = &Envelope { source_port: port, ..self.link.envelope };
        self.host.send_train(&Train { envelope, first, mtu: self.link.mtu, packets }, payload);
    }

    #[inline]
    pub fn count_accepted(&mut self, payload: &[u8]) {
        self.counters.packets_received += 1;
        self.counters.bytes_received += payload.len() as u64;
    }
}
