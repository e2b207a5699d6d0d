//! XRC, Atomic Write and Flush: random programs over random networks, and what they look like on the wire.

use fastrand::Rng;
use veroce_proto::{
    Access, Failure, Fault, Flushed, Operation, QpState, ReceiveRequest, Remote, SendRequest, Sge, Status,
};
use veroce_wire::{Header, Kind, Opcode, Protocol, Service};

use crate::rig::{ALL, Flushing, MTU, PROTOCOLS, Pair, Setup, Side, Verdict, ms, packets, psn, us};

const SRQS: [u32; 3] = [0, 0x01_0002, 0xFF_FFFF];
const MEMORY: u32 = 512 << 10;
/// The peer's memory below this is written over and over, and flushed. The rest is given out once.
const SHARED: u32 = packets(4);

fn key_of(srq: u32) -> u32 {
    100 + srq
}

fn pair(protocol: Protocol, service: Service) -> Pair {
    let mut pair = Setup::new(protocol)
        .with(|setup| (setup.spec.service, setup.memory, setup.timeout) = (service, MEMORY as usize, 20))
        .with(|setup| (setup.first_psns, setup.messages_before) = ([psn(0xFF_FFF0); 2], 0xFF_FFF8))
        .pair();
    for srq in SRQS {
        pair.b.register(key_of(srq), 0, MEMORY.into(), Access::FULL | Access::FLUSH);
        if service == Service::Xrc {
            pair.b.host.xrc_srqs.entry(srq).or_default().key = key_of(srq);
        }
    }
    pair
}

fn offer(pair: &mut Pair, srq: u32, request: ReceiveRequest) {
    match pair.b.host.xrc_srqs.get_mut(&srq) {
        Some(srq) => srq.requests.push_back(request),
        None => pair.b.offer(request),
    }
}

fn span(address: u64, len: u32) -> std::ops::Range<usize> {
    address as usize..address as usize + len as usize
}

/// Posts a random program, and checks memory, completions and what each Flush saw against running it in sequence.
fn run(mut pair: Pair, rng: &mut Rng) {
    let (mut ours, mut theirs) = (pair.a.host.bytes.clone(), pair.b.host.bytes.clone());
    let (mut receives, mut flushed) = (Vec::new(), Vec::new());
    let count = rng.u64(1..60);
    pair.b.buffer(SHARED);
    let mut is_after_flush = false;
    for id in 0..count {
        let srq = SRQS[rng.usize(..SRQS.len())];
        let len = [0, 8, MTU, rng.u32(..packets(3))][rng.usize(..4)];
        let shared = Remote { address: rng.u64(..u64::from(MTU)) & !7, rkey: key_of(srq) };
        let fresh = Sge { lkey: key_of(srq), ..pair.b.buffer(len.next_multiple_of(8) + 8) };
        let at = Remote { address: fresh.address, rkey: fresh.lkey };
        let (operation, len, to) = match rng.u32(..9) {
            0..=2 => (Operation::Send, len, Some(at)),
            3 => (Operation::WriteWithImmediate(shared, 7), len, Some(shared)),
            4 => (Operation::Write(shared), len, Some(shared)),
            5 => (Operation::AtomicWrite(shared), 8, Some(shared)),
            6 => (Operation::Read(at), len, None),
            7 => (Operation::FetchAdd(at, 0), 8, None),
            _ => (Operation::Flush { at: shared, len: Some(packets(3)), placement: Access::FLUSH }, 0, None),
        };
        let local = pair.a.buffer(len);
        match to {
            Some(to) => theirs[span(to.address, len)].copy_from_slice(&ours[span(local.address, len)]),
            None => ours[span(local.address, len)].copy_from_slice(&theirs[span(at.address, len)]),
        }
        let sges = [local];
        let mut request = SendRequest::new(id, operation, &sges).to_srq(srq);
        // A later Write may overtake a Flush, and must not blur what that is seen to cover.
        request.fence = std::mem::take(&mut is_after_flush);
        match operation {
            Operation::Send | Operation::WriteWithImmediate(..) => receives.push((srq, id, len, fresh)),
            Operation::Flush { .. } => {
                flushed.push(theirs[span(shared.address, packets(3))].to_vec());
                is_after_flush = true;
            }
            _ => {}
        }
        pair.a.post_request(request);
    }
    let lag = us([0, 100][rng.usize(..2)]);
    for &(srq, id, _, buffer) in &receives {
        offer(&mut pair, srq, ReceiveRequest::new(id, &[buffer]));
        if !lag.is_zero() {
            pair.run_for(lag);
        }
    }
    while pair.b.host.is_slow_to_flush && pair.a.statuses().len() < count as usize {
        pair.run_until(|pair| {
            pair.b.host.flushing == Flushing::Started || pair.a.statuses().len() == count as usize
        });
        if pair.b.host.flushing == Flushing::Started {
            pair.run_for(us([0, 30, 5000][rng.usize(..3)]));
            pair.end_flush(Ok(Flushed::Now));
        }
    }
    pair.run_until_idle();
    assert_eq!(pair.a.statuses(), vec![Status::Success; count as usize]);
    assert!(pair.a.host.bytes == ours && pair.b.host.bytes == theirs && pair.b.host.flushed == flushed);
    let received = pair.b.host.completions.iter().map(|done| (done.id, done.len, done.status));
    assert!(received.eq(receives.iter().map(|&(_, id, len, _)| (id, len, Status::Success))));
    for (number, srq) in &pair.b.host.xrc_srqs {
        let sent = receives.iter().filter(|(to, ..)| to == number).map(|(_, id, ..)| *id);
        assert!(sent.eq(srq.completions.iter().map(|done| done.id)));
    }
    let service = pair.a.qp().spec().service;
    assert!(
        pair.link.log.iter().all(|seen| seen
            .header
            .bth
            .opcode
            .service()
            .is_none_or(|named| named == service))
    );
}

#[test]
fn random_programs_equal_their_run_in_sequence() {
    for seed in 0..600 {
        let mut rng = Rng::with_seed(seed);
        let (protocol, service) =
            (PROTOCOLS[seed as usize % 2], if seed % 3 == 0 { Service::Rc } else { Service::Xrc });
        let mut pair = pair(protocol, service);
        pair.b.host.is_slow_to_flush = seed % 4 >= 2;
        let (link, mut share) = (&mut pair.link, |most: f64| most * f64::from(rng.u8(..3)) / 2.0);
        (link.faults.loss, link.faults.reorder, link.faults.duplicate) = (share(0.2), share(0.3), share(0.2));
        (link.faults.trim, link.faults.lateness, link.rng) = (share(0.1), us(100), Rng::with_seed(seed));
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| run(pair, &mut rng)));
        assert!(outcome.is_ok(), "{service} in {protocol:?} fails with seed {seed}");
    }
}

/// A pair whose Flush has begun, with an Atomic Write, a long Write and a second Flush behind it.
fn flushing(protocol: Protocol) -> Pair {
    let mut pair = Pair::new(protocol).warmed_up();
    pair.b.register(ALL, 0, MEMORY.into(), Access::FULL | Access::FLUSH);
    pair.b.host.is_slow_to_flush = true;
    let at = Remote { address: 0, rkey: ALL };
    let flush = Operation::Flush { at, len: Some(8), placement: Access::FLUSH };
    pair.a.post(flush, 0);
    pair.a.post(Operation::AtomicWrite(at), 8);
    pair.a.post(Operation::Write(at.offset(8)), packets(8));
    pair.a.post(flush, 0);
    pair.run_until(|pair| pair.b.host.flushing == Flushing::Started);
    pair
}

#[test]
fn a_slow_flush_holds_later_requests_back_and_outlasts_the_requesters_timeout() {
    for protocol in PROTOCOLS {
        let mut pair = flushing(protocol);
        let before = pair.b.host.bytes.clone();
        pair.run_for(pair.a.qp().patience().unwrap() * 10);
        assert_eq!((pair.a.statuses(), pair.b.host.bytes == before), (vec![], true), "{protocol}");
        assert!(pair.link.log.len() < 4000, "{} packets in {protocol}", pair.link.log.len());
        pair.end_flush(Ok(Flushed::Now));
        // Nothing had to come again.
        assert_ne!(pair.b.host.bytes[..8], before[..8]);
        pair.end_flush(Ok(Flushed::Now));
        pair.run_until_idle();
        assert_eq!(pair.a.statuses(), [Status::Success; 4]);
        assert_eq!(pair.b.qp().counters().packets_received, 1 + 11);
    }
}

#[test]
fn nothing_behind_a_slow_flush_is_done_if_that_or_its_qp_fails() {
    for (protocol, is_qp) in PROTOCOLS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut pair = flushing(protocol);
        let before = pair.b.host.bytes.clone();
        pair.run_for(ms(1));
        if is_qp {
            pair.b.modify(pair.now, &veroce_proto::QpAttributes::to(QpState::Error)).unwrap();
        }
        pair.end_flush(if is_qp { Ok(Flushed::Now) } else { Err(Fault::NotPersisted) });
        pair.run_until(|pair| pair.a.statuses().len() == 4);
        let first = if is_qp { Status::RetryExceeded } else { Status::RemoteAccess };
        assert_eq!(pair.a.statuses(), [first, Status::Flushed, Status::Flushed, Status::Flushed]);
        assert!(pair.b.host.bytes == before);
    }
}

fn post_send(pair: &mut Pair, srq: u32, len: u32) {
    let (from, to) = (pair.a.buffer(len), Sge { lkey: key_of(srq), ..pair.b.buffer(len) });
    if SRQS.contains(&srq) {
        offer(pair, srq, ReceiveRequest::new(to.address, &[to]));
    }
    pair.a.post_request(SendRequest::new(0, Operation::Send, &[from]).to_srq(srq));
}

#[test]
fn sends_for_several_srqs_are_placed_beyond_a_hole_and_not_sent_again() {
    let mut pair = pair(Protocol::Veroce, Service::Xrc);
    post_send(&mut pair, SRQS[0], 0);
    pair.run_until_idle();
    pair.link.on_request(psn(0xFF_FFF1), Verdict::Drop);
    (0..9).for_each(|index| post_send(&mut pair, SRQS[index % 3], MTU));
    pair.run_until_idle();
    assert_eq!((pair.b.statuses().len(), pair.a.qp().counters().packets_retransmitted), (10, 1));
}

#[test]
fn an_unknown_srq_or_a_key_of_anothers_domain_is_refused_in_its_turn() {
    for protocol in PROTOCOLS {
        for (srq, rkey, status) in
            [(5, ALL, Status::RemoteInvalidRequest), (SRQS[1], key_of(SRQS[2]), Status::RemoteAccess)]
        {
            let mut pair = pair(protocol, Service::Xrc);
            pair.link.on_request(psn(0xFF_FFF0), Verdict::Delay(us(50)));
            post_send(&mut pair, SRQS[0], 8);
            let (write, sge) = (Operation::Write(Remote { address: 64, rkey }), pair.a.buffer(8));
            pair.a.post_request(SendRequest::new(0, write, &[sge]).to_srq(srq));
            post_send(&mut pair, SRQS[2], 8);
            pair.run_until_idle();
            assert_eq!(pair.a.statuses(), [Status::Success, status, Status::Flushed]);
            assert_eq!(pair.b.failure() == Some(Failure::UnknownXrcSrq(5)), srq == 5);
            // What was claimed beyond the failure goes back to the program, through its own queue.
            let last = &pair.b.host.xrc_srqs[&SRQS[2]];
            assert_eq!(last.requests.len() + last.completions.len(), 1);
            assert!(last.completions.iter().all(|done| done.status == Status::Flushed));
        }
    }
}

#[test]
fn a_message_cannot_change_its_srq_halfway() {
    let mut pair = pair(Protocol::RoceV2, Service::Xrc);
    for (index, opcode) in [Opcode::SEND_FIRST, Opcode::SEND_LAST].into_iter().enumerate() {
        let buffer = Sge { lkey: key_of(SRQS[index]), ..pair.b.buffer(packets(2)) };
        offer(&mut pair, SRQS[index], ReceiveRequest::new(0, &[buffer]));
        let header = Header::new(
            opcode.in_service(Service::Xrc).unwrap(),
            Side::B.qpn(),
            psn(0xFF_FFF0) + index as u32,
        );
        pair.inject(Side::B, &Header { xrc_srq: SRQS[index], ..header }, &[0; MTU as usize]);
    }
    assert_eq!((pair.b.qp().state(), pair.b.statuses()), (QpState::Error, vec![Status::Flushed]));
}

#[test]
fn rc_and_xrc_take_nothing_from_each_other() {
    for protocol in PROTOCOLS {
        let mut mixed = Pair::new(protocol);
        mixed.b = pair(protocol, Service::Xrc).b;
        mixed.a.post_write(8);
        mixed.run_until_idle();
        assert_eq!(
            (mixed.a.statuses(), mixed.b.qp().counters().packets_received),
            (vec![Status::RetryExceeded], 0)
        );
    }
}

#[test]
fn an_atomic_write_is_answered_by_an_empty_read_response_and_not_done_twice() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(protocol);
        pair.link.drop_all(|seen| seen.from == Side::B);
        let word = pair.a.post(Operation::AtomicWrite(Remote { address: 0, rkey: ALL }), 8);
        pair.run_for(ms(1));
        assert_eq!(pair.b.at(word), pair.a.at(word));
        pair.b.host.bytes[..8].fill(0);
        pair.link.mend();
        pair.run_until_idle();
        assert_eq!((pair.a.statuses(), pair.b.at(word)), (vec![Status::Success], &[0; 8][..]));
        let mut responses = pair.link.log.iter().filter(|seen| seen.kind().is_response()).peekable();
        assert!(
            responses.peek().is_some()
                && responses.all(|seen| seen.header.bth.opcode == Opcode::READ_RESPONSE_ONLY)
        );
        assert!(
            pair.link.log.iter().any(|seen| seen.kind() == Kind::AtomicWrite && seen.header.reth.len == 8)
        );
    }
}
