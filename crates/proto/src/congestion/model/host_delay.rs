//! The time for which packets wait in hosts that are off the CPU. It lengthens the round trip, but is no queue.
//!
//! A stall mostly ends within a step, and the round trips after it show the path. Two hosts that take turns on one core
//! never time a packet without one. Only probes, which are stamped on arrival, then tell the hosts' part. Times are in seconds.

use veroce_wire::RttEth;

use super::Ack;
use super::path::PathModel;
use super::scale::Scale;
use crate::Instant;

#[derive(Debug)]
pub(super) struct HostDelay {
    least_network_rtt: f64,
    /// Of the last two probes: the hosts' delay, and the round trip in the network.
    hosts: [f64; 2],
    network: [f64; 2],
}

impl Default for HostDelay {
    fn default() -> Self {
        Self { least_network_rtt: f64::MAX, hosts: [0.0; 2], network: [0.0; 2] }
    }
}

impl HostDelay {
    pub fn on_probe(&mut self, now: Instant, probe: &RttEth) {
        let network = probe.network_rtt().as_secs_f64();
        self.least_network_rtt = self.least_network_rtt.min(network);
        self.network = [network, self.network[0]];
        // Its answer may have waited in our own socket too.
        let until_read = f64::from((now.as_nanos() as u32).wrapping_sub(probe.tx1)) * 1e-9;
        self.hosts = [until_read - network, self.hosts[0]];
    }

    /// What the hosts may have added to an acknowledgment's round trip, if they have delayed both probes for long.
    /// What the network has added to either probe is not theirs.
    #[inline]
    pub fn within(&self, ack: &Ack, path: &PathModel, scale: &Scale) -> f64 {
        let [one, other] = self.hosts;
        let Some(rtt) = ack.rtt.filter(|_| one.min(other) > scale.jitter / 4.0) else { return 0.0 };
        let queue = self.network[0].max(self.network[1]) - self.least_network_rtt;
        (rtt.saturating_sub(ack.detour).as_secs_f64() - path.min_rtt - queue).clamp(0.0, one + other)
    }
}
