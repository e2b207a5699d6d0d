//! Frames that hold a whole batch, and packets that break the rules.

mod recording;

use recording::*;
use serde_json::json;
use veroce_wire::{Envelope, Header, Layout, Opcode, Protocol, Psn, Qpn, SackEth};

fn packet(opcode: Opcode, psn: u32, len: usize) -> (Header, usize) {
    let mut header = Header::new(opcode, Qpn::new(9), Psn::new(psn));
    header.reth.len = len as u32;
    (header, len)
}

#[test]
fn any_batch_splits_into_its_packets() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let protocol = [Protocol::RoceV2, Protocol::Veroce][random.usize(..2)];
        let mut envelope = envelope(protocol, 1);
        if random.bool() {
            envelope = Envelope {
                source: "fd00::1".parse().unwrap(),
                destination: "fd00::2".parse().unwrap(),
                ..envelope
            };
        }
        let opcode = random
            .choice((0..=255).filter_map(|code| Opcode::new(code, protocol)).collect::<Vec<_>>())
            .unwrap();
        let len = if opcode.layout(protocol).contains(Layout::PAYLOAD) { random.usize(8..=4096) } else { 0 };
        let mut packets: Vec<_> = (0..random.u32(1..15)).map(|psn| packet(opcode, psn, len)).collect();
        if len > 0 && random.bool() {
            packets.push(packet(Opcode::ACK, 77, 0));
        }
        packets.iter_mut().for_each(|(header, _)| header.bth.dest_qp = Qpn::new(random.u32(8..11)));
        let records = decode(&whole(&[batch(&envelope, &packets)]));
        let found: Vec<_> = records.iter().map(|r| json!([r["psn"], r["payload_len"], r["icrc"]])).collect();
        let expected: Vec<_> =
            packets.iter().map(|(header, len)| json!([header.bth.psn.get(), len, "ok"])).collect();
        assert_eq!(found, expected, "{protocol} {opcode}");
    }
}

#[test]
fn a_batch_to_a_guests_port_has_the_standard_ports_icrcs() {
    for (protocol, port) in [(Protocol::Veroce, 61762_u16), (Protocol::RoceV2, 61763)] {
        let mut packets = [1, 2, 3].map(|psn| packet(Opcode::SEND_ONLY, psn, 100));
        packets.iter_mut().for_each(|(header, _)| header.bth.dest_qp = Qpn::new(0xA1_0009));
        let mut frame = batch(&envelope(protocol, 1), &packets);
        frame[36..38].copy_from_slice(&port.to_be_bytes());
        *frame.last_mut().unwrap() ^= 1;
        assert_eq!(column(&decode(&whole(&[frame])), "icrc"), json!(["ok", "ok", "bad"]));
    }
}

#[test]
fn damage_is_blamed_on_the_packet_that_has_it() {
    let packets = [1, 2, 3].map(|psn| packet(Opcode::SEND_ONLY, psn, 100));
    for damaged in 0..3 {
        let mut frame = batch(&envelope(Protocol::RoceV2, 1), &packets);
        frame[42 + 116 * damaged + 50] ^= 1;
        let expected = [0, 1, 2].map(|index| if index == damaged { "bad" } else { "ok" });
        assert_eq!(column(&decode(&whole(&[frame])), "icrc"), json!(expected));
    }
}

#[test]
fn a_payload_that_looks_like_a_packet_is_not_split() {
    let (header, envelope) = (packet(Opcode::SEND_ONLY, 1, 0).0, envelope(Protocol::RoceV2, 1));
    let inner = header.to_packet(Protocol::RoceV2, &[]).repeat(9);
    let records = decode(&whole(&[frame(&envelope, vec![header.to_packet(Protocol::RoceV2, &inner)])]));
    assert_eq!(column(&records, "payload_len"), json!([144]));
}

#[test]
fn a_batch_cut_by_the_snap_length_says_so() {
    let cut = |protocol, opcode, snap_len| {
        let frame = batch(&envelope(protocol, 1), &[1, 2, 3, 4].map(|psn| packet(opcode, psn, 1024)));
        let records = decode(&pcap(ETHERNET, snap_len, &[frame]));
        json!(["payload_len", "icrc", "hides_rest"].map(|name| column(&records, name)))
    };
    assert_eq!(cut(Protocol::Veroce, Opcode::WRITE_MIDDLE, 128), json!([[1024], ["unchecked"], [true]]));
    assert_eq!(cut(Protocol::RoceV2, Opcode::WRITE_MIDDLE, 128), json!([[1024], ["unchecked"], [true]]));
    assert_eq!(cut(Protocol::RoceV2, Opcode::SEND_ONLY, 128), json!([[null], ["unchecked"], [true]]));
    assert_eq!(
        cut(Protocol::RoceV2, Opcode::SEND_ONLY, 1500),
        json!([[1024, 1024], ["ok", "unchecked"], [null, true]])
    );
}

#[test]
fn odd_packets_keep_their_bth() {
    let bytes = packet(Opcode::WRITE_MIDDLE, 4, 0).0.to_packet(Protocol::Veroce, &[]);
    let line = |packet: Vec<u8>| {
        lines(&whole(&[frame(&envelope(Protocol::Veroce, 1), vec![packet])]))[0][55..].to_owned()
    };
    assert_eq!(line(bytes[..20].to_vec()), "qp 0x000009 psn 4        RC Write Middle msn 0 [trimmed]");
    assert_eq!(
        line([&[0xB5], &bytes[1..]].concat()),
        "qp 0x000009 psn 4        opcode 0xb5 [malformed: opcode 0xb5 is not defined in this protocol]"
    );
    assert!(
        line(bytes[..24].to_vec())
            .ends_with("msn 0 [malformed: the packet has 24 bytes, and needs at least 36]")
    );
    assert_eq!(line(bytes[..8].to_vec()), "[malformed: the packet has 8 bytes, and needs at least 16]");
    assert!(line(bytes[..12].to_vec()).contains("malformed"));
}

#[test]
fn a_sack_names_its_holes() {
    let line = |len, bitmap| {
        let header =
            Header { sack: SackEth { len, start: Psn::new(10), bitmap }, ..packet(Opcode::SACK, 9, 0).0 };
        lines(&whole(&[batch(&envelope(Protocol::Veroce, 2), &[(header, 0)])]))[0]
            .split("msn 0 ")
            .nth(1)
            .unwrap()
            .to_owned()
    };
    assert_eq!(line(6, 0b10_0010), "missing 10 12-14");
    assert_eq!(line(128, 0), "missing 10-137");
    assert_eq!(line(12, 0xAAA), "missing 10 12 14 16 and 2 more");
    assert_eq!(line(1, 1), "duplicate 10");
}
