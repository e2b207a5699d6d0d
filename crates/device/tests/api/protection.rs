use std::net::UdpSocket;

use veroce_device::*;
use veroce_wire::{Envelope, Header, Opcode, Reth, TrafficClass, icrc};

use crate::rig::*;

#[test]
fn a_wrong_key_right_or_bound_is_refused_and_touches_nothing() {
    type Aim = fn(&End, &End, &MemoryRegion) -> Remote;
    let aims: [(Aim, &str); 5] = [
        (
            |_, b, _| Remote { rkey: b.memory.key() ^ 1, ..b.memory.remote(0) },
            "no region or bound window has that key",
        ),
        (|a, _, _| a.memory.remote(0), "another protection domain"),
        (|_, _, read_only| read_only.remote(0), "registered without REMOTE_WRITE"),
        (|_, b, _| b.memory.remote(64 - 7), "covers only 64 bytes"),
        (|_, b, _| Remote { address: u64::MAX - 3, ..b.memory.remote(0) }, "covers only 64 bytes"),
    ];
    for (protocol, (aim, reason)) in
        ["veroce", "rocev2"].into_iter().flat_map(|protocol| aims.map(|aim| (protocol, aim)))
    {
        let device = open(&[("protocol", protocol)]);
        let (a, b) = pair(&device, 64);
        let read_only = b.qp.domain().allocate(64, Access::REMOTE_READ).unwrap();
        a.qp.post_send(&SendRequest::inline(0, Operation::Write(aim(&a, &b, &read_only)), &[0xFF; 8]))
            .unwrap();
        assert_eq!(a.next().status, Status::RemoteAccess, "{reason}");
        assert_eq!(device.next_event(PATIENCE).unwrap().kind, EventKind::AccessViolation);
        assert!(b.qp.failure().unwrap().contains(reason), "{:?}", b.qp.failure());
        assert!(
            [&a.memory, &b.memory, &read_only].iter().all(|memory| memory.to_vec(..).unwrap() == [0; 64])
        );
    }
}

#[test]
fn a_window_opens_only_its_part_and_only_until_it_is_invalidated() {
    let (a, b) = pair(&open(&[]), 64);
    let window = b.qp.domain().window(WindowType::Two).unwrap();
    let at = Remote { rkey: window.key() ^ 1, ..b.memory.remote(8) };
    let bind = Bind {
        window: window.key(),
        rkey: at.rkey,
        lkey: b.memory.key(),
        address: at.address,
        len: 8,
        access: Access::REMOTE_WRITE,
    };
    assert_eq!(b.run(Operation::Bind(bind), &[]), Status::Success);

    let [stranger, neighbour] = [&a, &b].map(|end| End::new(end.qp.domain(), 1));
    connect(&stranger.qp, &neighbour.qp);
    neighbour.qp.post_receive(0, &[]).unwrap();
    assert_eq!(stranger.run(Operation::SendWithInvalidate(at.rkey), &[]), Status::RemoteAccess);

    a.memory.fill(.., 1).unwrap();
    assert_eq!(a.run(Operation::Write(at), &[a.memory.sge(..8)]), Status::Success);
    b.qp.post_receive(0, &[]).unwrap();
    assert_eq!(a.run(Operation::SendWithInvalidate(at.rkey), &[]), Status::Success);
    assert_eq!(b.next().invalidated, Some(at.rkey));
    a.memory.fill(.., 2).unwrap();
    assert_eq!(a.run(Operation::Write(at), &[a.memory.sge(..8)]), Status::RemoteAccess);
    assert_eq!(b.memory.to_vec(7..17).unwrap(), [0, 1, 1, 1, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn junk_a_bad_icrc_and_a_stranger_are_counted_and_change_nothing() {
    // An address of its own keeps other tests' packets out of the counters.
    let device = open(&[("device", "127.0.0.41"), ("protocol", "rocev2")]);
    let (a, b) = pair(&device, 8);
    let Remote { address, rkey } = b.memory.remote(0);
    let psn = b.qp.attributes().receive_psn.unwrap();
    let write =
        Header { reth: Reth { address, rkey, len: 8 }, ..Header::new(Opcode::WRITE_ONLY, b.qp.qpn(), psn) };
    let send = |from: &str, before_seal: fn(&mut Vec<u8>), after_seal: fn(&mut Vec<u8>)| {
        let socket = UdpSocket::bind((from, 0)).unwrap();
        let (source, source_port) = (socket.local_addr().unwrap().ip(), socket.local_addr().unwrap().port());
        let envelope = Envelope {
            protocol: Protocol::RoceV2,
            source,
            destination: device.address(),
            source_port,
            traffic_class: TrafficClass(0),
        };
        let mut packet = write.to_packet(Protocol::RoceV2, &[0xFF; 8]);
        before_seal(&mut packet);
        icrc::seal(&envelope, 0, &mut packet);
        after_seal(&mut packet);
        socket.send_to(&packet, (device.address(), veroce_wire::ROCEV2_PORT)).unwrap();
    };
    send("127.0.0.42", |_| {}, |_| {});
    send("127.0.0.41", |_| {}, |packet| packet[30] ^= 1);
    send("127.0.0.41", |packet| packet[0] = 0x1F, |_| {});
    until(|| {
        (
            b.qp.counters().dropped_stranger,
            device.counters().dropped_icrc,
            device.counters().dropped_malformed,
        ) == (1, 1, 1)
    });
    assert_eq!((b.memory.to_vec(..).unwrap(), b.qp.state()), (vec![0; 8], QpState::ReadyToSend));
    // The same packet, whole and from the peer's address, is taken: so it was the damage that stopped the others.
    send("127.0.0.41", |_| {}, |_| {});
    until(|| b.memory.to_vec(..).unwrap() == [0xFF; 8]);
    drop(a);
}

#[test]
fn a_refused_transition_names_what_it_lacks() {
    let end = End::new(&open(&[]).protection_domain().unwrap(), 8);
    let mut init = QpAttributes::to(QpState::Init);
    init.port = Some(1);
    let error = end.qp.modify(&init).unwrap_err();
    assert_eq!(
        error.to_string(),
        "going from RESET to INIT also needs IBV_QP_ACCESS_FLAGS, IBV_QP_PKEY_INDEX"
    );
    assert_eq!((error.errno(), end.qp.state()), (libc::EINVAL, QpState::Reset));
}
