//! Two live QPs on a link that loses, repeats, reorders, trims, alters and invents packets.
//!
//! Whatever arrives, memory is touched only where a key allows, every packet sent is well formed, no call
//! runs on for ever, and every request completes exactly once.

#![no_main]

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use veroce_proto::*;
use veroce_wire::{Ecn, Envelope, Header, Packet, Psn, Qpn, Service, TrafficClass};

const KEY: u32 = 7;
const REGION_LEN: u64 = 1 << 16;
const MAX_IN_FLIGHT: usize = 256;

#[derive(Default)]
struct Machine {
    sent: VecDeque<(Envelope, Vec<u8>)>,
    pending: HashSet<u64>,
    pool: Pool,
}

fn is_inside(address: u64, len: u32) -> bool {
    address.checked_add(len.into()).is_some_and(|end| end <= REGION_LEN)
}

impl Memory for Machine {
    fn locate(&mut self, key: u32, address: u64, len: u32, _: Access) -> std::result::Result<Place, Fault> {
        match key {
            KEY if is_inside(address, len) => Ok(Place { address, len }),
            KEY => Err(Fault::Bounds { start: 0, len: REGION_LEN }),
            _ => Err(Fault::UnknownKey),
        }
    }

    fn store(&mut self, place: Place, bytes: &[u8]) {
        assert!(is_inside(place.address, place.len) && bytes.len() == place.len as usize, "{place:?}");
    }

    fn flush(
        &mut self,
        key: u32,
        range: Option<(u64, u32)>,
        access: Access,
    ) -> std::result::Result<Flushed, Fault> {
        let (address, len) = range.unwrap_or_default();
        self.locate(key, address, len, access).map(|_| Flushed::Now)
    }

    fn atomic(&mut self, place: Place, _: Atomic) -> u64 {
        assert!(
            is_inside(place.address, 8) && place.len == 8 && place.address.is_multiple_of(8),
            "{place:?}"
        );
        0
    }
}

impl Host for Machine {
    fn send(&mut self, packet: Outgoing<'_>) {
        if let Payload::Places(places) = packet.payload {
            assert!(places.iter().all(|place| is_inside(place.address, place.len)), "{places:?}");
        }
        let bytes = packet.header.to_packet(packet.envelope.protocol, &[0; 256][..packet.payload.len()]);
        Packet::parse(packet.envelope.protocol, &bytes).unwrap();
        if self.sent.len() < MAX_IN_FLIGHT {
            self.sent.push_back((packet.envelope, bytes));
        }
    }

    fn complete(&mut self, completion: Completion) {
        assert!(self.pending.remove(&completion.id), "completed twice: {completion:?}");
    }

    fn notify(&mut self, _: Event) {}

    fn pool(&mut self) -> &mut Pool {
        &mut self.pool
    }
}

impl Driver<()> for Machine {
    fn select(&mut self, _: Instant, _: QpId, (): &()) {}
}

struct End {
    endpoint: Endpoint<()>,
    qp: QpId,
    machine: Machine,
}

impl End {
    fn new(side: u8, service: Service, settings: &Arc<Settings>, psn: Psn) -> Self {
        let [ours, theirs] =
            [side, 1 - side].map(|side| ([10, 0, 0, side + 1].into(), Qpn::new(16 + u32::from(side))));
        let qp = Qp::new(ours.1, &QpSpec::new(service).depth(16), settings.clone());
        let mut endpoint = Endpoint::default();
        let mut end = Self { qp: endpoint.insert(qp, ()), endpoint, machine: Machine::default() };
        let mut peering = Peering::new(Route::new(ours.0, theirs.0), theirs.1, Mtu::MIN);
        (peering.send_psn, peering.receive_psn, peering.timeout) = (psn, psn, 14);
        end.endpoint.connect(Instant::ZERO, end.qp, &peering, &mut end.machine).unwrap();
        end
    }

    fn post(&mut self, id: u64, input: &mut Unstructured) -> Result<()> {
        let at = Remote { address: 8 * u64::from(input.arbitrary::<u8>()?), rkey: KEY };
        let len = input.int_in_range(0..=255)? * input.choose(&[1, 8, 200])?;
        let (operation, len) = match input.int_in_range(0..=11)? {
            0 => (Some(Operation::Send), len),
            1 => (Some(Operation::SendWithImmediate(1)), len),
            2 => (Some(Operation::Write(at)), len),
            3 => (Some(Operation::WriteWithImmediate(at, 1)), len),
            4 => (Some(Operation::Read(at)), len),
            5 => (Some(Operation::FetchAdd(at, 1)), 8),
            6 => (Some(Operation::CompareSwap { at, compare: 0, swap: 1 }), 8),
            7 => (Some(Operation::SendWithInvalidate(KEY)), len),
            8 => (Some(Operation::AtomicWrite(at)), 8),
            9 => (Some(Operation::Flush { at, len: Some(len), placement: Access::FLUSH }), 0),
            _ => (None, len),
        };
        let sges = [
            Sge { address: 0, len: len / 16 * 8, lkey: KEY },
            Sge { address: 8192, len: len - len / 16 * 8, lkey: KEY },
        ];
        let sges = &sges[usize::from(len < 16)..];
        let posted = match operation {
            Some(operation) if input.ratio(1, 8)? => {
                self.endpoint.post_send(self.qp, &SendRequest::new(id, operation, sges).fenced())
            }
            Some(operation) => self.endpoint.post_send(self.qp, &SendRequest::new(id, operation, sges)),
            None => self.endpoint.post_receive(self.qp, ReceiveRequest::new(id, sges)),
        };
        self.machine.pending.extend(posted.map(|()| id));
        Ok(())
    }

    fn receive(&mut self, now: Instant, envelope: &Envelope, bytes: &[u8], trimmed: bool) {
        let parsed = match trimmed {
            true => Header::parse_trimmed(bytes).map(|header| Packet { header, payload: &[] }),
            false => Packet::parse(envelope.protocol, bytes),
        };
        if let Ok(Packet { header, payload }) = &parsed {
            let packet = Incoming::new(envelope, header, payload).trimmed(trimmed);
            self.endpoint.receive(now, self.qp, &packet, &mut self.machine);
        }
    }

    fn work(&mut self, now: Instant) {
        self.endpoint.on_timer(now, &mut self.machine);
        assert!(
            (0..100_000).any(|_| !self.endpoint.transmit(now, &mut self.machine)),
            "it never stops sending"
        );
        self.endpoint.transmit_control(now, Defer::None, &mut self.machine);
    }
}

/// Does one thing to what `from` sends to `to`.
fn step(id: u64, now: &mut Instant, from: &mut End, to: &mut End, input: &mut Unstructured) -> Result<()> {
    let link = &mut from.machine.sent;
    match input.int_in_range(0..=10)? {
        0 | 1 => from.post(id, input)?,
        2 => {
            for (envelope, bytes) in link.drain(..link.len().min(input.int_in_range(1..=64)?)) {
                to.receive(*now, &envelope, &bytes, false);
            }
        }
        3 => drop(link.pop_front()),
        4 => link.rotate_left(input.int_in_range(0..=link.len())?),
        5 => *now += Duration::from_nanos(1 << input.int_in_range(8..=32)?),
        6 => *now = from.endpoint.exact_deadline().map_or(*now, |due| due.max(*now)),
        7 => to.receive(*now, from.endpoint.qp(from.qp).envelope(), input.arbitrary()?, false),
        action => {
            // The packet stays on the link, so each of these is also a duplicate.
            let Some((mut envelope, mut bytes)) = link.front().cloned() else { return Ok(()) };
            if action == 8 {
                envelope.traffic_class = TrafficClass::new(24, Ecn::Ce);
            } else if action == 9 {
                for _ in 0..input.int_in_range(1..=4)? {
                    let at = input.choose_index(bytes.len().min(Header::MAX_LEN))?;
                    bytes[at] = bytes[at].wrapping_add(input.arbitrary()?);
                }
                bytes.resize(bytes.len().saturating_add_signed(4 * input.int_in_range(-8..=8)?), 0);
            }
            to.receive(
                *now,
                &envelope,
                &bytes,
                action == 10 && envelope.protocol == veroce_wire::Protocol::Veroce,
            );
        }
    }
    Ok(())
}

fn run(input: &mut Unstructured) -> Result<()> {
    let mut settings = Settings::default();
    let choices: [(&str, &[&str]); 6] = [
        ("protocol", &["veroce", "veroce", "rocev2"]),
        ("cc", &["model", "window", "dcqcn", "aimd", "none"]),
        ("ordering", &["strict", "relaxed"]),
        ("path-mode", &["shared", "per-path", "connection"]),
        ("paths", &["1", "4"]),
        ("slow-packet-threshold", &["0", "2"]),
    ];
    for (name, values) in choices {
        settings.set(name, input.choose(values)?).unwrap();
    }
    let (settings, psn) = (Arc::new(settings), Psn::new(0) - input.int_in_range(0..=255)?);
    let service = if input.ratio(1, 8)? { Service::Uc } else { Service::Rc };
    let (mut ends, mut now) = ([0, 1].map(|side| End::new(side, service, &settings, psn)), Instant::ZERO);
    for id in 0.. {
        let (side, [a, b]) = (input.arbitrary::<u8>()?, &mut ends);
        let (from, to) = if side & 1 == 0 { (a, b) } else { (b, a) };
        if input.is_empty() || step(id, &mut now, from, to, input).is_err() {
            break;
        }
        if side & 6 != 0 {
            ends.iter_mut().for_each(|end| end.work(now));
        }
    }
    for end in &mut ends {
        end.endpoint.modify(now, end.qp, &QpAttributes::to(QpState::Error), &mut end.machine).unwrap();
        end.work(now);
        assert!(end.machine.pending.is_empty(), "never completed: {:?}", end.machine.pending);
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An error only means that the input ran out.
    let _ = run(&mut Unstructured::new(bytes));
});
