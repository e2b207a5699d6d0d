//! What inquiries have found to be wrong with a path: ours, and our peers'.

use std::net::IpAddr;

use veroce_proto::Instant;
use veroce_wire::Envelope;

use super::inquiry::{Inquiry, Statement, Subject};
use super::{Diagnosis, Network, News, Target};

/// What is wrong between us and a peer.
pub(crate) struct Finding {
    /// The peer's address, as it has it and as it reached us.
    pub peer: [IpAddr; 2],
    pub cause: Diagnosis,
    /// The sender need not be the peer of a QP: it has the key, was asked, or wants to connect.
    pub is_from_anyone: bool,
}

impl Network {
    /// Reads what silent peers' stand-ins have said, and asks them again.
    pub fn run_inquiries(&mut self, now: Instant) -> Vec<(Target, News)> {
        self.inquirer.on_timer(now, self.output.sealing.keyed())
    }

    /// What the answers about a peer have shown, if there were any.
    pub fn conclude_inquiry(&mut self, now: Instant, target: Target) -> Option<Diagnosis> {
        self.inquirer.conclude(now, target, self.output.sealing.keyed().as_deref())
    }

    /// Takes what the stand-in has passed on.
    pub fn take_findings(&mut self, now: Instant) -> Vec<Finding> {
        let packets = std::mem::take(&mut self.group.findings);
        packets.iter().filter_map(|(envelope, packet)| self.read_finding(now, envelope, packet)).collect()
    }

    fn read_finding(&mut self, now: Instant, arrived: &Envelope, packet: &[u8]) -> Option<Finding> {
        let (inquiry, sealer) = (Inquiry::parse(packet)?, self.output.sealing.keyed());
        let [claimed, second] = inquiry.addresses;
        let peer = [claimed, arrived.source];
        if inquiry.statement == Statement::Echo {
            let cause = self.inquirer.hear_echo(now, &inquiry, arrived.source, sealer.as_deref())?;
            return Some(Finding { peer, cause, is_from_anyone: true });
        }
        let is_from_anyone = match sealer {
            Some(sealer) => sealer.check_finding(packet).then_some(true)?,
            None => matches!(inquiry.subject, Subject::Listener(_)),
        };
        let (address, seen_as) = match inquiry.statement {
            Statement::PathDropsOver(passes) => {
                return Some(Finding { peer, cause: Diagnosis::DropsLarge { passes }, is_from_anyone });
            }
            Statement::SeenAs => (arrived.destination, second),
            _ if claimed != arrived.source => (claimed, arrived.source),
            _ => (second, arrived.destination),
        };
        Some(Finding { peer, cause: Diagnosis::Translated { address, seen_as }, is_from_anyone })
    }
}
