//! Networks that talk over loopback. Each test has an address of its own, so none needs a namespace.

use std::net::{IpAddr, Ipv4Addr, UdpSocket};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use veroce_wire::cm::{PortSpace, ServiceId};
use veroce_wire::icrc::Icrc;
use veroce_wire::{Header, Opcode, Protocol, Psn, TrafficClass};

use super::*;

const NOW: Instant = Instant::ZERO;
const LATER: Instant = Instant::from_nanos(1_000_000_000);
const PAYLOAD: usize = 1024;

/// Slots and services belong to the interface, so the tests take turns.
pub(super) struct Host {
    settings: Settings,
    address: IpAddr,
    _turn: MutexGuard<'static, ()>,
}

#[derive(Debug)]
struct Arrival {
    envelope: Envelope,
    bytes: Vec<u8>,
    is_intact: bool,
}

impl Arrival {
    fn psn(&self) -> u32 {
        u32::from_be_bytes([0, self.bytes[9], self.bytes[10], self.bytes[11]])
    }
}

impl Host {
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        static NEXT: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let address = Ipv4Addr::new(127, high | 1, low, NEXT.fetch_add(1, Ordering::Relaxed)).into();
        let mut settings = Settings::default();
        settings.device = Some(format!("{address}"));
        Self { settings, address, _turn: TURN.lock().unwrap_or_else(PoisonError::into_inner) }
    }

    pub fn join(&self) -> Result<Network, NetError> {
        Network::open(&Interface::list(&self.settings)?[0], &self.settings, super::Tenant::Process)
    }

    fn members<const N: usize>(&self) -> [Network; N] {
        std::array::from_fn(|_| self.join().unwrap())
    }

    fn envelope(&self, protocol: Protocol) -> Envelope {
        let (source, destination) = (self.address, self.address);
        Envelope { protocol, source, destination, source_port: 0xFA07, traffic_class: TrafficClass(0x62) }
    }
}

fn qp_of(slot: u8) -> Qpn {
    Qpn::new(u32::from(slot) << 16 | 0x1234)
}

fn push_sends(from: &mut Network, envelope: &Envelope, slot: u8, psns: std::ops::Range<u32>) {
    for psn in psns {
        let header = Header::new(Opcode::SEND_ONLY, qp_of(slot), Psn::new(psn));
        let packet = from.push(NOW, envelope, qp_of(slot), header.packet_len(envelope.protocol, PAYLOAD));
        packet.fill(psn as u8);
        header.encode(envelope.protocol, PAYLOAD, packet);
    }
}

/// A CM message with this attribute, two communication ids and a service id.
fn push_mad(from: &mut Network, host: &Host, attribute: u8, ids: [u32; 2], service: u64) {
    let packet = from.push(NOW, &host.envelope(Protocol::RoceV2), Qpn::MANAGEMENT, 280);
    packet.fill(0);
    packet[..8].copy_from_slice(&[0x64, 0, 0xFF, 0xFF, 0, 0, 0, 1]);
    packet[20..24].copy_from_slice(&[1, 7, 2, 3]);
    packet[37] = attribute;
    packet[44..52].copy_from_slice(ids.map(u32::to_be_bytes).as_flattened());
    packet[52..60].copy_from_slice(&service.to_be_bytes());
    from.flush(NOW);
}

/// Everything that is waiting. Loopback delivers within the send.
fn drain(network: &mut Network) -> Vec<Arrival> {
    let (mut inbox, mut arrivals) = (Inbox::new().unwrap(), Vec::new());
    while network.receive(NOW, &mut inbox, true) {
        for Datagram { envelope, bytes, segment_len, .. } in inbox.datagrams() {
            arrivals.extend(bytes.chunks(segment_len).map(|packet| {
                let id = Icrc::new(&envelope, packet.len()).solve_id(0, packet);
                Arrival { envelope, bytes: packet.to_vec(), is_intact: id.is_some_and(|id| id < 64) }
            }));
        }
    }
    arrivals
}

/// This many packets, which come by way of the stand-in.
fn relayed(network: &mut Network, count: usize) -> Vec<Arrival> {
    let mut arrivals = drain(network);
    while arrivals.len() < count {
        let mut interest = [socket::interest(network.group.descriptor(), libc::POLLIN)];
        assert!(socket::poll(&mut interest, Duration::from_secs(10)), "only {} came", arrivals.len());
        arrivals.extend(drain(network));
    }
    arrivals
}

fn psns(network: &mut Network) -> Vec<u32> {
    drain(network).iter().map(Arrival::psn).collect()
}

fn impaired(faults: &str, count: u32) -> (Vec<Arrival>, NetCounters) {
    let host = Host::new();
    let [mut a, mut b] = host.members();
    a.set_impairment(None, faults.parse().unwrap());
    let mut arrivals = Vec::new();
    for start in (0..count).step_by(50) {
        push_sends(&mut a, &host.envelope(Protocol::Veroce), b.slot(), start..start + 50);
        a.flush(NOW);
        arrivals.extend(drain(&mut b));
    }
    a.flush(LATER);
    arrivals.extend(drain(&mut b));
    assert_eq!(a.deadline(), None);
    (arrivals, a.counters())
}

#[test]
fn packets_travel_in_batches_with_their_envelope() {
    let host = Host::new();
    let [mut a, mut b] = host.members();
    for (protocol, class) in [(Protocol::Veroce, 0x62), (Protocol::RoceV2, 0xC3)] {
        let envelope = Envelope { traffic_class: TrafficClass(class), ..host.envelope(protocol) };
        push_sends(&mut a, &envelope, b.slot(), 0..100);
        a.flush(NOW);
        let arrivals = drain(&mut b);
        assert!(arrivals.iter().map(Arrival::psn).eq(0..100));
        assert!(arrivals.iter().all(|it| it.is_intact && it.envelope == envelope));
    }
    assert_eq!((a.counters().packets_sent, a.counters().batches_sent), (200, 4));
}

#[test]
fn a_member_that_leaves_disturbs_nobody_and_its_slot_is_reused() {
    let host = Host::new();
    let [first, mut second, mut third] = host.members();
    let (envelope, slot) = (host.envelope(Protocol::Veroce), first.slot());
    drop(first);
    push_sends(&mut second, &envelope, slot, 0..1);
    push_sends(&mut second, &envelope, third.slot(), 1..2);
    second.flush(NOW);
    assert_eq!((psns(&mut second), psns(&mut third)), (vec![], vec![1]));

    let mut newcomer = host.join().unwrap();
    push_sends(&mut second, &envelope, newcomer.slot(), 2..3);
    second.flush(NOW);
    assert_eq!(psns(&mut newcomer), [2]);
    assert_eq!(second.counters().passed_on + third.counters().passed_on, 0);
}

#[test]
fn strays_in_a_merged_batch_are_passed_on() {
    let host = Host::new();
    let [mut a, mut b] = host.members();
    let envelope = host.envelope(Protocol::Veroce);
    for (psn, slot) in [a.slot(), b.slot(), b.slot(), a.slot()].into_iter().enumerate() {
        let header = Header::new(Opcode::SEND_ONLY, qp_of(slot), Psn::new(psn as u32));
        header.encode(envelope.protocol, 0, a.push(NOW, &envelope, qp_of(a.slot()), 64));
    }
    a.flush(NOW);
    assert_eq!(psns(&mut a), [0, 3]);
    let strays = relayed(&mut b, 2);
    assert!(strays.iter().map(Arrival::psn).eq([1, 2]));
    assert!(strays.iter().all(|it| it.is_intact && it.envelope == envelope));
}

#[test]
fn cm_messages_find_their_process() {
    const REQ: u8 = 0x10;
    const REJ: u8 = 0x12;
    const REP: u8 = 0x13;
    const SIDR_REP: u8 = 0x18;
    let host = Host::new();
    let [mut a, mut b] = host.members();
    let (service, b_id) = (0x0106_0000 + u64::from(std::process::id() as u16), u32::from(b.slot()) << 24);

    push_mad(&mut a, &host, REP, [7, b_id], 0);
    push_mad(&mut a, &host, SIDR_REP, [b_id, 7], 0);
    assert_eq!((drain(&mut b).len(), a.counters().passed_on), (2, 0));
    push_mad(&mut a, &host, REJ, [7, 0], 0);
    assert_eq!((relayed(&mut a, 1).len(), relayed(&mut b, 1).len()), (1, 1));

    let _claim = b.group.claim_port(ServiceId(service), host.address, Sharing::Exclusive).unwrap();
    for _ in 0..6 {
        (0..100).for_each(|_| push_mad(&mut a, &host, REQ, [7, 0], service));
        assert_eq!((relayed(&mut b, 100).len(), drain(&mut a).len()), (100, 0));
    }
}

#[test]
fn ports_clash_between_processes_as_within_one() {
    use Sharing::{Exclusive, Shared};
    let host = Host::new();
    let [a, b] = host.members();
    let service = ServiceId::new(PortSpace::UDP, std::process::id() as u16);
    let [one, two, any, any6] =
        ["10.0.0.1", "10.0.0.2", "0.0.0.0", "::"].map(|it| it.parse::<IpAddr>().unwrap());
    let pairs = [
        ((one, Exclusive), (two, Exclusive), false),
        ((one, Exclusive), (one, Exclusive), true),
        ((one, Exclusive), (any, Exclusive), true),
        ((any, Exclusive), (two, Shared), true),
        ((any, Shared), (two, Shared), false),
        ((any, Exclusive), (any6, Exclusive), false),
    ];
    for (first, second, clashes) in pairs {
        for other in [&a, &b] {
            let held = a.group.claim_port(service, first.0, first.1).unwrap();
            assert_eq!(other.group.claim_port(service, second.0, second.1).is_err(), clashes);
            // Neither a refusal nor a release takes anything from the first.
            let holder = b.group.port_holder(service, one).unwrap();
            assert_eq!((holder.slot, holder.is_wildcard), (a.slot(), first.0 == any));
            drop(held);
            assert_eq!(b.group.port_holder(service, any), None);
        }
    }
}

#[test]
fn a_port_that_another_program_has_is_refused_by_name() {
    let host = Host::new();
    let squatter = UdpSocket::bind((host.address, 4791)).unwrap();
    let error = host.join().err().unwrap();
    assert!(matches!(error, NetError::PortInUse { address } if address == squatter.local_addr().unwrap()));
}

#[test]
fn only_roce_source_ports_are_borrowed_and_only_a_few() {
    let host = Host::new();
    let [mut a] = host.members();
    let mut port_used = |source_port| {
        let slot = a.slot();
        push_sends(&mut a, &Envelope { source_port, ..host.envelope(Protocol::Veroce) }, slot, 0..1);
        a.flush(NOW);
        let arrival = drain(&mut a).remove(0);
        assert!(arrival.is_intact);
        arrival.envelope.source_port
    };
    assert!([0, 53, 5353].into_iter().all(|port| port_used(port) >> 8 == 0xFA));
    assert_eq!((0xF000..0xF100).filter(|&port| port_used(port) == port).count(), 16);
}

#[test]
fn loss_is_per_packet_and_survivors_stay_batched() {
    let (arrivals, counters) = impaired("loss=10%,seed=1", 2000);
    assert!((150..250).contains(&counters.impaired_lost));
    assert_eq!(arrivals.len() as u64, 2000 - counters.impaired_lost);
    assert!(arrivals.iter().all(|it| it.is_intact) && arrivals.is_sorted_by_key(Arrival::psn));
    assert_eq!(counters.batches_sent, 40);
    assert!(
        impaired("loss=10%,seed=1", 2000).0.iter().map(Arrival::psn).eq(arrivals.iter().map(Arrival::psn))
    );
}

#[test]
fn reordering_and_duplication_lose_nothing() {
    let (arrivals, counters) = impaired("reorder=10%,duplicate=5%,seed=2", 1000);
    let mut psns: Vec<_> = arrivals.iter().map(Arrival::psn).collect();
    assert_eq!(psns.len() as u64, 1000 + counters.impaired_duplicated);
    assert!(
        psns.windows(2).filter(|pair| pair[1] < pair[0]).count() > 50 && counters.impaired_duplicated > 25
    );
    psns.sort_unstable();
    psns.dedup();
    assert!(psns.into_iter().eq(0..1000));
}

#[test]
fn corruption_breaks_the_icrc_and_trimming_does_not() {
    let (arrivals, counters) = impaired("corrupt=5%,trim=5%,seed=3", 1000);
    let damaged = arrivals.iter().filter(|it| !it.is_intact).count() as u64;
    // The ICRC does not cover one byte of the BTH.
    assert!(
        damaged > 25 && (counters.impaired_corrupted - 2..=counters.impaired_corrupted).contains(&damaged)
    );
    let (trimmed, whole): (Vec<_>, Vec<_>) = arrivals.iter().partition(|it| it.bytes.len() < Header::MAX_LEN);
    assert!(trimmed.iter().filter(|it| it.is_intact).count() > 25);
    assert!(trimmed.iter().all(|it| it.envelope.traffic_class.dscp() == Settings::default().trimmed_dscp));
    assert!(whole.iter().all(|it| it.envelope.traffic_class.dscp() == 24));
}

#[test]
fn one_qps_delay_holds_back_no_other() {
    let host = Host::new();
    let [mut a, mut b] = host.members();
    a.set_impairment(Some(Qpn::new(5)), "delay=200us".parse().unwrap());
    for sender in [5, 6] {
        a.set_sender(Qpn::new(sender));
        push_sends(&mut a, &host.envelope(Protocol::Veroce), b.slot(), sender..sender + 1);
    }
    a.flush(NOW);
    assert_eq!((psns(&mut b), a.deadline()), (vec![6], Some(NOW + Duration::from_micros(200))));
    a.flush(NOW + Duration::from_micros(200));
    assert_eq!(psns(&mut b), [5]);
}

#[test]
fn a_silent_peer_is_explained() {
    let host = Host::new();
    let [mut a] = host.members();
    let IpAddr::V4(ours) = host.address else { unreachable!() };
    let to = |step: u32| Envelope {
        destination: Ipv4Addr::from_bits(ours.to_bits() + step).into(),
        ..host.envelope(Protocol::Veroce)
    };
    // A refusal must not cost the next packet from that socket.
    let slot = a.slot();
    push_sends(&mut a, &to(100), slot, 0..1);
    push_sends(&mut a, &to(0), slot, 1..2);
    a.flush(NOW);
    assert_eq!(psns(&mut a), [1]);

    let _card = UdpSocket::bind((to(101).destination, 4791)).unwrap();
    [100, 101, 0, 102, 103].into_iter().for_each(|host| a.probe(NOW, &to(host)));
    crate::after_unlock::run();
    assert_eq!(a.diagnose(NOW, &to(100), 64), Some(Diagnosis::NoListener { port: 4794 }));
    assert_eq!(a.diagnose(NOW, &to(101), 64), Some(Diagnosis::OtherProtocol));
    assert_eq!(a.diagnose(NOW, &to(0), 64), None);
    assert!(matches!(a.diagnose(NOW, &to(0), 70_000), Some(Diagnosis::MtuTooBig { .. })));
}

#[test]
fn a_reader_that_falls_behind_is_told() {
    let mut host = Host::new();
    host.settings.receive_buffer = 200 << 10;
    let [mut a, mut b] = host.members();
    let (envelope, mut inbox) = (host.envelope(Protocol::Veroce), Inbox::new().unwrap());
    let mut send = |count: usize, slot| {
        for psn in 0..count as u32 {
            push_sends(&mut a, &envelope, slot, psn..psn + 1);
            a.flush(NOW);
        }
    };
    let capacity = b.receive_capacity() / PAYLOAD;
    send(capacity, b.slot());
    assert_eq!((drain(&mut b).len(), b.counters().receive_overruns), (capacity, 0));
    send(4 * capacity, b.slot());
    let mut was_backlogged = false;
    while b.receive(NOW, &mut inbox, true) {
        was_backlogged |= inbox.is_backlogged();
    }
    assert!(was_backlogged && !inbox.is_backlogged() && b.counters().receive_overruns > 0);
}
