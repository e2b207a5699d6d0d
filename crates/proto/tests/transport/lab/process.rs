//! A process with one QP and a workload. It moves no bytes, and reads its socket only when it is awake.

use std::collections::VecDeque;
use std::time::Duration;

use veroce_proto::{
    Access, Atomic, Completion, Event, Fault, Host, Incoming, Instant, Memory, Operation, Outgoing, Place,
    Pool, Qp, ReceiveRequest, Remote, SendRequest, Sge, Status,
};
use veroce_wire::{Envelope, Header};

use crate::rig::{Side, us};

const ETHERNET_IP_UDP: u32 = 42;
static ZEROS: [u8; 4096] = [0; 4096];

#[derive(Clone, Copy, Debug)]
pub struct Datagram {
    pub envelope: Envelope,
    pub header: Header,
    pub payload_len: usize,
}

impl Datagram {
    pub fn wire_bytes(&self) -> u32 {
        ETHERNET_IP_UDP + self.header.packet_len(self.envelope.protocol, self.payload_len) as u32
    }
}

/// A host whose every key is good for every address.
#[derive(Default)]
pub struct HollowHost {
    pub outbox: Vec<Datagram>,
    completions: Vec<Completion>,
    /// The bytes stored, and the sum of the addresses that they were stored at.
    pub stored: (u64, u64),
    pool: Pool,
}

impl Memory for HollowHost {
    fn locate(&mut self, _key: u32, address: u64, len: u32, _access: Access) -> Result<Place, Fault> {
        Ok(Place { address, len })
    }

    fn store(&mut self, place: Place, bytes: &[u8]) {
        self.stored = (self.stored.0 + bytes.len() as u64, self.stored.1 + place.address);
    }

    fn atomic(&mut self, _place: Place, _atomic: Atomic) -> u64 {
        0
    }
}

impl Host for HollowHost {
    fn send(&mut self, packet: Outgoing<'_>) {
        self.outbox.push(Datagram {
            envelope: packet.envelope,
            header: *packet.header,
            payload_len: packet.payload.len(),
        });
    }

    fn complete(&mut self, completion: Completion) {
        assert_eq!(completion.status, Status::Success);
        self.completions.push(completion);
    }

    fn notify(&mut self, event: Event) {
        assert!(!matches!(event, Event::Failed(_)), "{event:?}");
    }

    fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Workload {
    /// It only answers, with a Send for a Send.
    Serve,
    /// It keeps `depth` requests of `len` bytes outstanding.
    Stream { operation: Operation, len: u32, depth: usize },
    /// It posts one request.
    Once { operation: Operation, len: u32 },
    /// It sends 64 bytes whenever the last 64 have come back.
    Ping,
}

impl Workload {
    const ANYWHERE: Remote = Remote { address: 0, rkey: 0 };
    pub const WRITES: Self =
        Self::Stream { operation: Operation::Write(Self::ANYWHERE), len: 1 << 20, depth: 8 };
    pub const READS: Self =
        Self::Stream { operation: Operation::Read(Self::ANYWHERE), len: 1 << 20, depth: 8 };
}

pub struct Process {
    pub qp: Qp,
    pub host: HollowHost,
    pub side: Side,
    pub workload: Workload,
    /// The payload that its socket holds.
    pub capacity: usize,
    /// Out of each period, the time that it is off the CPU.
    pub stall: Option<(Duration, Duration)>,
    /// The time from each completion to the next, or each ping's round trip.
    pub intervals: Vec<Duration>,
    pub wakes_at: Instant,
    socket: VecDeque<Datagram>,
    waiting: usize,
    last_completion: Instant,
}

impl Process {
    pub fn new(qp: Qp, side: Side, workload: Workload, now: Instant) -> Self {
        let capacity = qp.settings().platform.receive_capacity.map_or(usize::MAX, |bytes| bytes as usize);
        Self {
            qp,
            host: HollowHost::default(),
            side,
            workload,
            capacity,
            stall: None,
            intervals: Vec::new(),
            wakes_at: now,
            socket: VecDeque::new(),
            waiting: 0,
            last_completion: now,
        }
    }

    pub fn start(&mut self) {
        self.qp.post_receive(ReceiveRequest::new(0, &[Sge { address: 0, len: 64, lkey: 0 }])).unwrap();
        match self.workload {
            Workload::Ping => self.post(Operation::Send, 64),
            Workload::Once { operation, len } => self.post(operation, len),
            _ => {}
        }
    }

    fn post(&mut self, operation: Operation, len: u32) {
        self.qp.post_send(&SendRequest::new(0, operation, &[Sge { address: 0, len, lkey: 0 }])).unwrap();
    }

    fn wake_by(&mut self, time: Instant) {
        let delay = self.stall.map_or(us(0), |(stall, period)| {
            stall.saturating_sub(Duration::from_nanos(time.as_nanos() % period.as_nanos() as u64))
        });
        self.wakes_at = self.wakes_at.min(time + delay);
    }

    /// Queues a datagram in the socket, unless that is full. The process takes `latency` to notice.
    pub fn arrive(&mut self, now: Instant, latency: Duration, datagram: Datagram) -> bool {
        let fits = self.waiting + datagram.payload_len <= self.capacity;
        if fits {
            if self.socket.is_empty() {
                self.wake_by(now + latency);
            }
            self.waiting += datagram.payload_len;
            self.socket.push_back(datagram);
        }
        fits
    }

    pub fn run(&mut self, now: Instant) {
        while let Some(Datagram { envelope, header, payload_len }) = self.socket.pop_front() {
            let packet = Incoming {
                envelope: &envelope,
                header: &header,
                payload: &ZEROS[..payload_len],
                trimmed: false,
            };
            self.qp.receive(now, &packet, &mut self.host);
        }
        self.waiting = 0;
        if self.qp.deadline().is_some_and(|due| due <= now) {
            self.qp.on_timer(now, &mut self.host);
        }
        while let Some(completion) = self.host.completions.pop() {
            let is_receive = completion.completed.is_receive();
            if is_receive {
                self.start();
            }
            match self.workload {
                Workload::Serve if is_receive => self.post(Operation::Send, 64),
                Workload::Serve | Workload::Ping if !is_receive => {}
                _ => self.intervals.push(now - std::mem::replace(&mut self.last_completion, now)),
            }
        }
        if let Workload::Stream { operation, len, depth } = self.workload {
            (self.qp.send_backlog().0..depth).for_each(|_| self.post(operation, len));
        }
        while self.qp.transmit(now, &mut self.host) {}
        if self.qp.has_control() {
            self.qp.transmit_control(now, &mut self.host);
        }
        self.wakes_at = Instant::NEVER;
        if let Some(due) = self.qp.deadline() {
            self.wake_by(due);
        }
    }
}
