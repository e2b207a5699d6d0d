//! A process with an endpoint, and a workload for each of its QPs. It moves no bytes, and reads its socket only when it is awake.

use std::collections::VecDeque;
use std::time::Duration;

use veroce_proto::congestion::CongestionStatus;
use veroce_proto::{
    Access, Atomic, Completion, Defer, Driver, Endpoint, Event, Fault, Host, Incoming, Instant, Memory,
    Operation, Outgoing, Place, Pool, Qp, QpId, ReceiveRequest, Remote, SendRequest, Sge, Status,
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
    /// Both ends of a connection have the same name in their endpoints.
    pub qp: QpId,
}

impl Datagram {
    pub fn wire_bytes(&self) -> u32 {
        ETHERNET_IP_UDP + self.header.packet_len(self.envelope.protocol, self.payload_len) as u32
    }

    /// What Linux takes of a socket's buffer for it: a power of two that also holds 320 bytes of its own, and 256 more.
    fn truesize(&self) -> usize {
        (self.wire_bytes() as usize + 320).next_power_of_two().max(576) + 256
    }
}

/// A host whose every key is good for every address.
#[derive(Default)]
pub struct HollowHost {
    pub outbox: Vec<Datagram>,
    completions: Vec<(QpId, Completion)>,
    selected: QpId,
    /// Whether its QPs may fail.
    pub expects_failure: bool,
    /// The bytes stored, and the sum of the addresses that they were stored at.
    pub stored: (u64, u64),
    /// The packets that asked for an acknowledgment, which is one for each run.
    pub runs: u64,
    pool: Pool,
}

impl Driver<Job> for HollowHost {
    fn select(&mut self, _now: Instant, id: QpId, _job: &Job) {
        self.selected = id;
    }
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
        self.runs += u64::from(packet.header.bth.ack_request);
        self.outbox.push(Datagram {
            envelope: packet.envelope,
            header: *packet.header,
            payload_len: packet.payload.len(),
            qp: self.selected,
        });
    }

    fn complete(&mut self, completion: Completion) {
        assert!(completion.status == Status::Success || self.expects_failure, "{completion:?}");
        self.completions
            .extend((completion.status == Status::Success).then_some((self.selected, completion)));
    }

    fn notify(&mut self, event: Event) {
        assert!(!matches!(event, Event::Failed(_)) || self.expects_failure, "{event:?}");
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
    pub const WRITES: Self = Self::writes(1 << 20, 128);
    pub const READS: Self =
        Self::Stream { operation: Operation::Read(Self::ANYWHERE), len: 1 << 20, depth: 128 };

    pub const fn writes(len: u32, depth: usize) -> Self {
        Self::Stream { operation: Operation::Write(Self::ANYWHERE), len, depth }
    }
}

/// What a process does with one QP.
#[derive(Debug)]
pub struct Job {
    workload: Workload,
    /// The time from each completion to the next, or each ping's round trip.
    pub intervals: Vec<Duration>,
    last_completion: Instant,
}

pub struct Process {
    pub endpoint: Endpoint<Job>,
    pub host: HollowHost,
    pub side: Side,
    /// What its socket holds, as the kernel counts.
    pub buffer: usize,
    /// Out of each period, the time that it is off the CPU.
    pub stall: Option<(Duration, Duration)>,
    /// Added to each of its packets, after the shared links.
    pub delay: Duration,
    pub wakes_at: Instant,
    /// The datagrams that found its socket full.
    pub overruns: u64,
    socket: VecDeque<(Instant, Datagram)>,
    waiting: usize,
}

impl Process {
    pub fn new(side: Side, buffer: usize, now: Instant) -> Self {
        Self {
            endpoint: Endpoint::default(),
            host: HollowHost::default(),
            side,
            buffer,
            stall: None,
            delay: us(0),
            wakes_at: now,
            overruns: 0,
            socket: VecDeque::new(),
            waiting: 0,
        }
    }

    pub fn add(&mut self, now: Instant, qp: Qp, workload: Workload) -> QpId {
        self.endpoint.insert(qp, Job { workload, intervals: Vec::new(), last_completion: now })
    }

    /// The congestion state of its first QP.
    pub fn congestion(&self, now: Instant) -> CongestionStatus {
        self.endpoint.congestion(now, QpId::default())
    }

    pub fn intervals(&self, qp: usize) -> &[Duration] {
        &self.endpoint.attached(QpId::from_index(qp as u32)).intervals
    }

    pub fn start(&mut self, id: QpId) {
        let receive = ReceiveRequest::new(0, &[Sge { address: 0, len: 64, lkey: 0 }]);
        self.endpoint.post_receive(id, receive).unwrap();
        match self.endpoint.attached(id).workload {
            Workload::Ping => self.post(id, Operation::Send, 64),
            Workload::Once { operation, len } => self.post(id, operation, len),
            Workload::Stream { operation, len, depth } => {
                (0..depth).for_each(|_| self.post(id, operation, len))
            }
            Workload::Serve => {}
        }
    }

    fn post(&mut self, id: QpId, operation: Operation, len: u32) {
        let sges = [Sge { address: 0, len, lkey: 0 }];
        self.endpoint.post_send(id, &SendRequest::new(0, operation, &sges)).unwrap();
    }

    fn wake_by(&mut self, time: Instant) {
        // The two sides are not off the CPU together.
        let delay = self.stall.map_or(us(0), |(stall, period)| {
            let phase = time.as_nanos() + self.side as u64 * period.as_nanos() as u64 / 3;
            stall.saturating_sub(Duration::from_nanos(phase % period.as_nanos() as u64))
        });
        self.wakes_at = self.wakes_at.min(time + delay);
    }

    /// Queues a datagram in the socket, unless that is full. The process takes `latency` to notice.
    pub fn arrive(&mut self, now: Instant, latency: Duration, datagram: Datagram) -> bool {
        let fits = self.waiting + datagram.truesize() <= self.buffer;
        if fits {
            if self.socket.is_empty() {
                self.wake_by(now + latency);
            }
            self.waiting += datagram.truesize();
            self.socket.push_back((now, datagram));
        }
        self.overruns += u64::from(!fits);
        fits
    }

    /// A timer wakes it `latency` late.
    pub fn run(&mut self, now: Instant, latency: Duration) {
        while let Some((arrived, Datagram { envelope, header, payload_len, qp })) = self.socket.pop_front() {
            let (payload, waited) = (&ZEROS[..payload_len], now - arrived);
            let packet = Incoming::new(&envelope, &header, payload).waited(waited);
            if self.endpoint.contains(qp) {
                self.endpoint.receive(now, qp, &packet, &mut self.host);
            }
        }
        self.waiting = 0;
        self.endpoint.on_timer(now, &mut self.host);
        while let Some((id, completion)) = self.host.completions.pop() {
            let is_receive = completion.completed.is_receive();
            if is_receive {
                self.start(id);
            }
            let (_, job) = self.endpoint.attached_mut(id);
            if is_receive == (job.workload == Workload::Ping) && job.workload != Workload::Serve {
                let interval = now - std::mem::replace(&mut job.last_completion, now);
                allocation_counter::opt_out(|| job.intervals.push(interval));
            }
            match job.workload {
                Workload::Serve if is_receive => self.post(id, Operation::Send, 64),
                Workload::Stream { operation, len, .. } => self.post(id, operation, len),
                _ => {}
            }
        }
        while self.endpoint.transmit(now, &mut self.host) {}
        self.endpoint.transmit_control(now, Defer::None, &mut self.host);
        self.wakes_at = Instant::NEVER;
        if let Some(due) = self.endpoint.deadline() {
            self.wake_by(due.max(now) + latency);
        }
    }
}
