//! The CM messages that the stand-in sends: refusals for ports that nobody has, and dead processes' farewells.
//! Echoes leave by the same sockets.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use nix::sys::socket::{MsgFlags, sendto};
use veroce_proto::cm::Transmit;
use veroce_wire::{Envelope, Protocol, ROCEV2_PORT, TrafficClass};

use super::super::farewells::Farewell;
use crate::net::inquiry::management_packet;
use crate::net::{Descriptor, socket};

/// The waits between the copies of a farewell. Its answer would go to the dead process's socket, so every one is
/// sent five times, which a peer takes as it takes any repeat.
const WAITS: [Duration; 4] = [
    Duration::from_millis(20),
    Duration::from_millis(80),
    Duration::from_millis(200),
    Duration::from_millis(400),
];
/// Thousands of farewells must not overrun the peer's socket: this many leave in each `PACE`.
const AT_ONCE: usize = 32;
const PACE: Duration = Duration::from_millis(1);

pub(super) struct Outbox {
    link: u32,
    sockets: HashMap<IpAddr, (Descriptor, u16)>,
    /// By the copies sent so far, and so each in the order that they are due.
    farewells: [VecDeque<(Instant, Farewell)>; WAITS.len() + 1],
    next_turn: Instant,
}

impl Outbox {
    pub fn new(link: u32) -> Self {
        Self { link, sockets: HashMap::new(), farewells: Default::default(), next_turn: Instant::now() }
    }

    pub fn send(&mut self, Transmit { source, destination, mad, .. }: &Transmit) {
        let bytes = mad.encode().to_vec();
        self.send_message(&Farewell { source: *source, destination: *destination, is_sealed: false, bytes });
    }

    fn send_message(&mut self, Farewell { source, destination, is_sealed, bytes }: &Farewell) {
        self.send_packet([*source, *destination], |envelope| {
            if *is_sealed { bytes.clone() } else { management_packet(envelope, bytes) }
        });
    }

    /// Sends to port 4791. A failure loses the packet, as the network may.
    pub fn send_packet(
        &mut self,
        [source, destination]: [IpAddr; 2],
        packet: impl FnOnce(&Envelope) -> Vec<u8>,
    ) {
        let open = || -> io::Result<_> {
            let socket = socket::open_udp(source)?;
            socket::bind(&socket, source, 0, self.link)?;
            socket::local_port(&socket).map(|port| (socket, port))
        };
        if !self.sockets.contains_key(&source) {
            self.sockets.extend(open().map(|opened| (source, opened)));
        }
        let Some((socket, source_port)) = self.sockets.get(&source) else { return };
        let envelope = Envelope {
            protocol: Protocol::RoceV2,
            source,
            destination,
            source_port: *source_port,
            traffic_class: TrafficClass(0),
        };
        let to = socket::endpoint(destination, ROCEV2_PORT, self.link);
        _ = sendto(socket.as_raw_fd(), &packet(&envelope), &to, MsgFlags::empty());
    }

    pub fn close_sockets(&mut self) {
        self.sockets.clear();
    }

    pub fn add_farewells(&mut self, farewells: Vec<Farewell>) {
        let now = Instant::now();
        self.farewells[0].extend(farewells.into_iter().map(|farewell| (now, farewell)));
    }

    pub fn deadline(&self) -> Option<Instant> {
        let first = self.farewells.iter().filter_map(|queue| Some(queue.front()?.0)).min()?;
        Some(first.max(self.next_turn))
    }

    pub fn on_timer(&mut self, now: Instant) {
        if self.deadline().is_none_or(|due| due > now) {
            return;
        }
        self.next_turn = now + PACE;
        for _ in 0..AT_ONCE {
            let is_due = |queue: &VecDeque<(Instant, _)>| queue.front().is_some_and(|(due, _)| *due <= now);
            let Some(copies) = self.farewells.iter().position(is_due) else { return };
            let Some((_, farewell)) = self.farewells[copies].pop_front() else { return };
            self.send_message(&farewell);
            if let Some(&wait) = WAITS.get(copies) {
                self.farewells[copies + 1].push_back((now + wait, farewell));
            }
        }
    }
}
