use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use veroce_device::*;

use crate::rig::*;

const ROUGH: &str = "loss=3%,reorder=5%,duplicate=1%,corrupt=1%,seed=7";

#[test]
fn every_operation_moves_the_right_bytes_in_both_protocols() {
    let wires = [("veroce", "none"), ("veroce", ROUGH), ("rocev2", "none"), ("rocev2", ROUGH)];
    for wire in wires.map(Some).into_iter().chain([None]) {
        let (protocol, impair) = wire.unwrap_or(("the default", "none"));
        let named = [("protocol", protocol), ("impair", impair)];
        let (a, b) = pair(&open(if wire.is_some() { &named } else { &[] }), 1 << 20);
        for (seed, len) in (0..).step_by(3).zip([0, 1, 4095, 4096, 4097, 8193, 300_001]) {
            let case = format!("{protocol}, {impair}, {len} bytes");
            a.memory.write(0, &noise(seed, len)).unwrap();
            assert_eq!(
                a.run(Operation::Write(b.memory.remote(3)), &[a.memory.sge(..len)]),
                Status::Success,
                "{case}"
            );
            assert!(b.memory.to_vec(3..3 + len).unwrap() == noise(seed, len), "Write: {case}");

            b.memory.write(0, &noise(seed + 1, len)).unwrap();
            assert_eq!(
                a.run(
                    Operation::Read(b.memory.remote(0)),
                    &[a.memory.sge(..len / 3), a.memory.sge(len / 3..len)]
                ),
                Status::Success
            );
            assert!(a.memory.to_vec(..len).unwrap() == noise(seed + 1, len), "Read: {case}");

            a.memory.write(0, &noise(seed + 2, len)).unwrap();
            b.qp.post_receive(seed, &[b.memory.sge(..)]).unwrap();
            assert_eq!(
                a.run(Operation::SendWithImmediate(77), &[a.memory.sge(..len)]),
                Status::Success,
                "{case}"
            );
            let received = b.next();
            assert_eq!(
                (received.id, received.len as usize, received.immediate),
                (seed, len, Some(77)),
                "{case}"
            );
            assert!(b.memory.to_vec(..len).unwrap() == noise(seed + 2, len), "Send: {case}");
        }
        b.memory.write(0, &40u64.to_ne_bytes()).unwrap();
        let at = b.memory.remote(0);
        a.run(Operation::FetchAdd(at, 2), &[a.memory.sge(..8)]);
        a.run(Operation::CompareSwap { at, compare: 42, swap: 7 }, &[a.memory.sge(8..16)]);
        assert_eq!(a.memory.to_vec(..16).unwrap(), [40u64.to_ne_bytes(), 42u64.to_ne_bytes()].concat());
        assert_eq!(b.memory.to_vec(..8).unwrap(), 7u64.to_ne_bytes());
        let resent = a.qp.counters().packets_retransmitted + b.qp.counters().packets_retransmitted;
        assert!(impair == "none" || resent > 0);
    }
}

#[test]
fn a_packet_gathered_from_pieces_has_the_right_icrc() {
    const LEN: usize = 3 * 4096 + 1024;
    let device = open(&[("device", "127.0.0.47"), ("protocol", "veroce")]);
    let (a, b) = pair(&device, LEN);
    for (seed, [first, second]) in (0..).zip([[1, 2], [7, 70], [63, 4095], [4097, 4162], [5000, LEN - 3]]) {
        a.memory.write(0, &noise(seed, LEN)).unwrap();
        let pieces = [0..first, first..second, second..LEN].map(|piece| a.memory.sge(piece));
        assert_eq!(a.run(Operation::Write(b.memory.remote(0)), &pieces), Status::Success);
        assert!(b.memory.to_vec(..).unwrap() == noise(seed, LEN));
    }
    assert_eq!(device.counters().dropped_icrc, 0);
}

#[test]
fn posts_go_out_and_are_served_with_no_call_at_all() {
    let (a, b) = pair(&open(&[]), 4096);
    for index in 0..200 {
        let write = Operation::Write(b.memory.remote(index));
        a.qp.post_send(&SendRequest::inline(0, write, &[1]).unsignaled()).unwrap();
    }
    until(|| b.memory.to_vec(..200).unwrap() == [1; 200]);
}

#[test]
fn a_read_of_memory_that_keeps_changing_succeeds() {
    let (a, b) = pair(&open(&[("impair", "loss=2%,seed=1")]), 256 << 10);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for byte in (1..=255).cycle().take_while(|_| !is_done.load(Ordering::Relaxed)) {
                b.memory.fill(.., byte).unwrap();
                std::thread::yield_now();
            }
        });
        let statuses: Vec<_> =
            (0..20).map(|_| a.run(Operation::Read(b.memory.remote(0)), &[a.memory.sge(..)])).collect();
        is_done.store(true, Ordering::Relaxed);
        assert_eq!(statuses, [Status::Success; 20]);
    });
}

#[test]
fn an_armed_queue_announces_only_what_it_was_armed_for() {
    let device = open(&[]);
    let domain = device.protection_domain().unwrap();
    let channel = CompletionChannel::new().unwrap();
    let cq = device.completion_queue_on(8, &channel).unwrap();
    cq.set_tag(9).unwrap();
    let (a, b) = (End::new(&domain, 8), domain.queue_pair(&QpSpec::new(Service::Rc), &cq, &cq).unwrap());
    connect(&a.qp, &b);
    (0..2).for_each(|id| b.post_receive(id, &[]).unwrap());
    cq.arm(Notify::Solicited).unwrap();
    a.run(Operation::Send, &[]);
    assert_eq!(channel.next(Duration::ZERO), None);
    a.qp.post_send(&SendRequest::new(0, Operation::Send, &[]).solicit()).unwrap();
    assert_eq!(channel.next(PATIENCE), Some(9));
    assert_eq!(cq.poll(8, drop).unwrap(), 2);
}

#[test]
fn a_shared_queue_serves_several_qps_and_reports_its_limit() {
    let device = open(&[]);
    let domain = device.protection_domain().unwrap();
    let (shared, cq) = (domain.shared_receive_queue(4, 1).unwrap(), device.completion_queue(4).unwrap());
    (0..4).for_each(|id| shared.post(id, &[]).unwrap());
    assert!(matches!(shared.post(4, &[]), Err(Error::Post(PostError::Full(4)))));
    shared.set_tag(5).unwrap();
    shared.set_limit(3).unwrap();
    for id in 0..2 {
        assert_eq!(device.next_event(Duration::ZERO), None);
        let (a, b) = (
            End::new(&domain, 8),
            domain.queue_pair_sharing(&QpSpec::new(Service::Rc), &cq, &cq, &shared).unwrap(),
        );
        connect(&a.qp, &b);
        a.run(Operation::Send, &[]);
        let received = cq.wait(PATIENCE).unwrap();
        assert_eq!((received.id, received.qpn), (id, b.qpn()));
    }
    assert_eq!(
        device.next_event(Duration::ZERO).map(|event| (event.kind, event.tag)),
        Some((EventKind::SrqLimitReached, 5))
    );
}

#[test]
fn a_dead_peer_ends_in_an_error_that_says_why() {
    let device = open(&[]);
    let a = End::new(&device.protection_domain().unwrap(), 8);
    // Nothing is bound to this address, so the kernel answers that the port is closed.
    let mut peering = Peering::new(
        Route::new(device.address(), "127.0.0.77".parse().unwrap()),
        Qpn::new(0x01_0203),
        Mtu::MAX,
    );
    peering.timeout = 14;
    a.qp.connect_with(&peering, Protocol::Veroce).unwrap();
    a.qp.post_send(&SendRequest::new(1, Operation::Send, &[]).unsignaled()).unwrap();
    a.qp.post_send(&SendRequest::new(2, Operation::Send, &[]).unsignaled()).unwrap();
    assert_eq!(
        [a.next(), a.next()].map(|it| (it.id, it.status)),
        [(1, Status::RetryExceeded), (2, Status::Flushed)]
    );
    let failure = a.qp.failure().unwrap();
    assert!(
        failure.contains("gave up on 127.0.0.77") && failure.contains("nothing listens on UDP port 4794"),
        "{failure}"
    );
}

#[test]
fn a_full_completion_queue_says_that_it_overran() {
    let device = open(&[]);
    let domain = device.protection_domain().unwrap();
    let cq = device.completion_queue(2).unwrap();
    let (a, b) = (domain.queue_pair(&QpSpec::new(Service::Rc), &cq, &cq).unwrap(), End::new(&domain, 8));
    connect(&a, &b.qp);
    a.post_send_all(&[SendRequest::inline(0, Operation::Write(b.memory.remote(0)), &[1]); 3]).unwrap();
    assert_eq!(device.next_event(PATIENCE).unwrap().kind, EventKind::CqOverrun);
    assert_eq!(cq.poll(8, drop).unwrap(), 2);
    assert!(matches!(cq.poll(8, drop), Err(Error::Overrun(2))));
    assert_eq!(device.next_event(PATIENCE).unwrap().kind, EventKind::QpFatal);
    assert_eq!(a.state(), QpState::Error);
}

#[test]
fn posting_until_refused_does_not_overrun_a_queue_of_the_same_depth() {
    let domain = open(&[]).protection_domain().unwrap();
    let cq = domain.device().completion_queue(8).unwrap();
    let a = domain.queue_pair(&QpSpec::new(Service::Rc).depth(8), &cq, &cq).unwrap();
    let b = End::new(&domain, 8);
    connect(&a, &b.qp);
    let write = SendRequest::inline(0, Operation::Write(b.memory.remote(0)), &[1]);
    a.post_send_all(&[write; 8]).unwrap();
    until(|| a.counters().requests_completed == 8);
    assert!(a.post_send(&write).is_err());
    assert_eq!(cq.poll(1, drop).unwrap(), 1);
    a.post_send(&write).unwrap();
}

#[test]
fn hundreds_of_busy_qps_do_not_overrun_a_small_receive_buffer() {
    const LEN: usize = 128 << 10;
    let device = open(&[("device", "127.0.0.44"), ("receive-buffer", "208KiB")]);
    let pairs: Vec<_> = (0..300).map(|_| pair(&device, LEN)).collect();
    for (seed, (a, b)) in (0..).zip(&pairs) {
        b.memory.write(0, &noise(seed, LEN)).unwrap();
        a.qp.post_send(&SendRequest::new(0, Operation::Read(b.memory.remote(0)), &[a.memory.sge(..)]))
            .unwrap();
    }
    for (seed, (a, _)) in (0..).zip(&pairs) {
        assert_eq!(a.next().status, Status::Success);
        assert_eq!(a.memory.to_vec(..).unwrap(), noise(seed, LEN));
    }
    let resent: u64 = pairs.iter().map(|(_, b)| b.qp.counters().packets_retransmitted).sum();
    // A pause of this process may cost a few probes. With no budget for the peer, about 500 packets are resent.
    assert!(resent < 200, "{resent}");
}
