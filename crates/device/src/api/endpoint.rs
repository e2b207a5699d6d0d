//! What two programs tell each other to connect their QPs without the connection manager.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use veroce_proto::{Mtu, Peering, QpAttributes, Route};
use veroce_wire::{Protocol, Psn, Qpn};

use crate::engine::random;
use crate::{Error, QueuePair};

/// One end of a connection. It travels as one line of text, through `Display` and `FromStr`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// Its address.
    pub address: IpAddr,
    /// Its QP.
    pub qpn: Qpn,
    /// Its first PSN.
    pub psn: Psn,
    /// The largest path MTU that it can use.
    pub mtu: Mtu,
    /// The protocol that it would like.
    pub protocol: Protocol,
}

impl QueuePair {
    /// This QP as an end of a connection from `address`, which is one of the device's, with a random first PSN.
    pub fn endpoint(&self, address: IpAddr) -> Result<Endpoint, Error> {
        let device = self.domain().device();
        let (mtu, protocol) = (device.active_mtu(), device.settings().protocol);
        Ok(Endpoint {
            address: address.to_canonical(),
            qpn: self.qpn(),
            psn: Psn::new(random()?),
            mtu,
            protocol,
        })
    }

    /// Takes a new RC or UC QP to RTS, with the smaller MTU, and with RoCEv2 if the ends would like different protocols.
    pub fn connect(&self, ours: &Endpoint, theirs: &Endpoint) -> Result<(), Error> {
        let mut peering =
            Peering::new(Route::new(ours.address, theirs.address), theirs.qpn, ours.mtu.min(theirs.mtu));
        (peering.send_psn, peering.receive_psn) = (ours.psn, theirs.psn);
        let protocol = match (ours.protocol, theirs.protocol) {
            (Protocol::Veroce, other) | (other, Protocol::Veroce) if other != Protocol::RoceV1 => other,
            (ours, theirs) if ours == theirs => ours,
            _ => {
                return Err(Error::invalid(
                    "only one end speaks RoCEv1; use --protocol rocev1 at both or at neither",
                ));
            }
        };
        self.connect_with(&peering, protocol)
    }

    /// Takes a new RC or UC QP to RTS, on terms that the caller has agreed with the peer.
    pub fn connect_with(&self, peering: &Peering, protocol: Protocol) -> Result<(), Error> {
        peering.steps(self.spec().service).into_iter().try_for_each(|mut step: QpAttributes| {
            step.protocol = Some(protocol);
            self.modify(&step)
        })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {} {} {}", self.protocol.name(), self.address, self.qpn, self.psn, self.mtu)
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let parse = || {
            let [protocol, address, qpn, psn, mtu, ..] = text.split_whitespace().collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some(Self {
                address: address.parse().ok()?,
                qpn: Qpn::new(u32::from_str_radix(qpn.strip_prefix("0x")?, 16).ok()?),
                psn: Psn::new(psn.parse().ok()?),
                mtu: Mtu::new(mtu.parse().ok()?)?,
                protocol: [Protocol::Veroce, Protocol::RoceV2, Protocol::RoceV1]
                    .into_iter()
                    .find(|it| it.name() == protocol)?,
            })
        };
        parse().ok_or_else(|| {
            Error::invalid(format!(
                "`{text}` is not an endpoint such as `veroce 10.0.0.7 0x3a91c2 5021 4096`"
            ))
        })
    }
}
