//! A process's part in [proofs of presence](crate::presence): it equips its stand-in, and challenges those of its peers.

use std::net::IpAddr;

use super::Sealer;
use crate::presence::Refusal;
use crate::{Challenger, Credential, Presence};

impl Sealer {
    /// What a stand-in needs to answer for this process at an address: one for each key, since a peer may have only one.
    pub fn credentials(&self, address: IpAddr) -> impl Iterator<Item = Credential> {
        self.keys.0.iter().map(move |key| Credential::derive(key, address, self.slot))
    }

    /// A new challenge, for RoCEv2's port at the peer's address.
    pub fn challenge(&self, challenger: &mut Challenger) -> Option<Vec<u8>> {
        challenger.next(&self.keys)
    }

    /// What an answer says, if it is authentic and fresh. `challenger` is the one that it addresses, if there is one.
    pub fn open_answer(&mut self, challenger: Option<&mut Challenger>, packet: &[u8]) -> Option<Presence> {
        let outcome =
            challenger.map_or(Err(Refusal::Stale), |challenger| challenger.check(&self.keys, packet));
        match outcome {
            Ok(_) => {}
            Err(Refusal::Forged) => self.counters.dropped_forged += 1,
            Err(Refusal::Stale) => self.counters.dropped_replayed += 1,
        }
        outcome.ok()
    }
}
