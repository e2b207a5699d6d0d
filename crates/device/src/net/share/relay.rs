//! A guest's connection to another user's stand-in, which relays its packets on the addresses whose ports that user has.
//!
//! The stand-in answers each list of addresses with `Ready`. Only one list is out at a time, so it is clear which.

use std::net::IpAddr;

use super::connection::{Connection, Message};

pub(super) struct Relay {
    pub uid: u32,
    pub connection: Connection,
    /// The addresses that it has agreed to, those that it was last told, and those that it is to have.
    agreed: Vec<IpAddr>,
    told: Vec<IpAddr>,
    wanted: Vec<IpAddr>,
    awaits_ready: bool,
}

impl Relay {
    pub fn new(uid: u32, connection: Connection) -> Self {
        Self {
            uid,
            connection,
            agreed: Vec::new(),
            told: Vec::new(),
            wanted: Vec::new(),
            awaits_ready: false,
        }
    }

    pub fn serves(&self, address: IpAddr) -> bool {
        self.agreed.contains(&address)
    }

    pub fn awaits_ready(&self) -> bool {
        self.awaits_ready
    }

    pub fn add(&mut self, address: IpAddr) {
        if !self.wanted.contains(&address) {
            self.wanted.push(address);
        }
        self.tell();
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&IpAddr) -> bool) {
        self.wanted.retain(&is_wanted);
        self.agreed.retain(is_wanted);
        self.tell();
    }

    pub fn on_ready(&mut self) {
        self.awaits_ready = false;
        self.agreed = self.told.iter().copied().filter(|address| self.wanted.contains(address)).collect();
        self.tell();
    }

    fn tell(&mut self) {
        if !self.awaits_ready && self.told != self.wanted {
            (self.told, self.awaits_ready) = (self.wanted.clone(), true);
            self.connection.send(&Message::Addresses(self.told.clone()));
        }
    }
}
