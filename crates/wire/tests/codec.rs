//! The codec against packets recorded between two Soft-RoCE hosts, and against itself.

use std::net::IpAddr;
use std::path::Path;

use pcap_file::pcap::PcapReader;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use veroce_wire::icrc::{self, Icrc, PayloadCrc};
use veroce_wire::*;

/// The network headers and the transport bytes of every frame in a folder's captures.
fn recorded(folder: &Path) -> Vec<(Protocol, Vec<u8>, Vec<u8>)> {
    let mut packets = Vec::new();
    for file in folder.read_dir().unwrap() {
        let mut reader = PcapReader::new(std::fs::File::open(file.unwrap().path()).unwrap()).unwrap();
        while let Some(frame) = reader.next_packet() {
            let frame = frame.unwrap().data;
            let word = |at: usize| usize::from(u16::from_be_bytes([frame[at], frame[at + 1]]));
            let (protocol, bth, end) = match word(12) {
                0x0800 => (Protocol::RoceV2, 42, 14 + word(16)),
                0x86DD => (Protocol::RoceV2, 62, 54 + word(18)),
                0x8915 => (Protocol::RoceV1, 54, 54 + word(18)),
                other => panic!("Ethernet type {other:#x}"),
            };
            packets.push((protocol, frame[14..bth].to_vec(), frame[bth..end].to_vec()));
        }
    }
    packets
}

/// `VEROCE_TEST_CAPTURES` names another folder of captures to hold to the same standard.
#[test]
fn recorded_packets_parse_pass_their_icrc_and_encode_to_the_same_bytes() {
    let ours = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures");
    let packets = recorded(&std::env::var_os("VEROCE_TEST_CAPTURES").map_or(ours, Into::into));
    assert!(packets.len() > 100, "only {} packets", packets.len());
    for (protocol, network, bytes) in packets {
        let packet = Packet::parse(protocol, &bytes).unwrap();
        let (icrc, id) = Icrc::from_network_headers(&network).unwrap();
        assert!(icrc.check(id, &bytes), "{packet:?}");
        assert_eq!(icrc.solve_id(0, &bytes), Some(id));
        let mut again = packet.header.to_packet(protocol, packet.payload);
        icrc.seal(id, &mut again);
        assert_eq!(again, bytes);
    }
}

fn envelope(protocol: Protocol, ipv6: bool) -> Envelope {
    let [source, destination] = if ipv6 { ["fd00::1", "fd00::2"] } else { ["10.0.0.1", "10.0.0.2"] }
        .map(|a| a.parse::<IpAddr>().unwrap());
    Envelope {
        protocol,
        source,
        destination,
        source_port: 0xC001,
        traffic_class: TrafficClass::new(24, Ecn::Ect0),
    }
}

#[test]
fn a_9001_byte_rocev2_write_makes_the_known_ip_packets() {
    let network = envelope(Protocol::RoceV2, false).encoded_len();
    let lens = [(Opcode::WRITE_FIRST, 4096), (Opcode::WRITE_MIDDLE, 4096), (Opcode::WRITE_LAST, 809)].map(
        |(opcode, payload)| {
            network + Header::new(opcode, Qpn::new(2), Psn::new(0)).packet_len(Protocol::RoceV2, payload)
        },
    );
    assert_eq!(lens, [4156, 4140, 856]);
}

fn veroce_hex(header: &Header) -> String {
    let packet = header.to_packet(Protocol::Veroce, &[]);
    let words = packet[..packet.len() - icrc::LEN].chunks(4);
    words
        .map(|word| format!("{:08x}", u32::from_be_bytes(word.try_into().unwrap())))
        .collect::<Vec<_>>()
        .join(" ")
}

#[test]
fn veroce_headers_stand_in_the_described_order() {
    let mut header = Header::new(Opcode::WRITE_LAST_IMM, Qpn::new(0xABCDEF), Psn::new(0x123456));
    header.bth.retransmission = true;
    (header.msn, header.po, header.rq_msn, header.immediate) = (Msn::new(1), 2, RqMsn::new(3), 4);
    header.reth = Reth { address: 5, rkey: 6, len: 7 };
    header.aeth.msn = Msn::new(8);
    (header.xrc_srq, header.feth) = (10, Feth { selectivity: Feth::REGION, placement: Feth::PERSISTENT });
    header.sack = SackEth { len: 128, start: Psn::new(9), bitmap: 0b10 };
    let mut after_bth = |opcode| {
        header.bth.opcode = opcode;
        let hex = veroce_hex(&header);
        assert_eq!(hex[2..26], *"00ffff 00abcdef 40123456");
        hex[26..].trim().to_owned()
    };
    assert_eq!(
        after_bth(Opcode::WRITE_LAST_IMM),
        "00000001 00000000 00000005 00000006 00000007 00000002 00000003 00000004"
    );
    assert_eq!(after_bth(Opcode::SEND_LAST_IMM), "00000001 00000003 00000002 00000004");
    assert_eq!(after_bth(Opcode::READ_RESPONSE_MIDDLE), "00000001 1f000008 00000002");
    assert_eq!(after_bth(Opcode::SACK), "1f000008 00000002 80000009 00000000 00000000 00000000 00000002");
    let xrc = |opcode: Opcode| opcode.in_service(Service::Xrc).unwrap();
    assert_eq!(after_bth(xrc(Opcode::SEND_LAST_IMM)), "00000001 0000000a 00000003 00000002 00000004");
    assert_eq!(
        after_bth(xrc(Opcode::FLUSH)),
        "00000001 0000000a 00000012 00000000 00000005 00000006 00000007"
    );
    assert_eq!(after_bth(xrc(Opcode::ACK_RSP)), "1f000008 00000002");
    assert_eq!(after_bth(Opcode::CNP), "");
}

#[test]
fn no_header_is_longer_than_the_stated_most() {
    let most = |codes: std::ops::RangeInclusive<u8>| {
        let len = |code, protocol| Some(Opcode::new(code, protocol)?.header_len(protocol));
        codes.flat_map(|code| [len(code, Protocol::RoceV2), len(code, Protocol::Veroce)]).flatten().max()
    };
    assert_eq!([most(0..=0xFF), most(0..=0x9F)], [Some(Header::MAX_LEN), Some(Header::MAX_RC_LEN)]);
}

fn protocol() -> impl Strategy<Value = Protocol> {
    prop_oneof![Just(Protocol::RoceV1), Just(Protocol::RoceV2), Just(Protocol::Veroce)]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4096, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn whatever_parses_survives_encoding(
        protocol in protocol(),
        code in prop_oneof![0..0x2Cu8, 0x64..0x66u8, 0x81..0x85u8, 0xA0..0xC0u8],
        mut bytes in prop::collection::vec(any::<u8>(), 2..80),
    ) {
        bytes[0] = code;
        bytes[1] &= 0xF0;
        if let Ok(header) = Header::parse(protocol, &bytes) {
            let has_payload = header.bth.opcode.layout(protocol).contains(Layout::PAYLOAD);
            let payload = if has_payload { &bytes[..] } else { &[] };
            let encoded = header.to_packet(protocol, payload);
            prop_assert_eq!(Packet::parse(protocol, &encoded), Ok(Packet { header, payload }));
        }
        if let Ok(packet) = Packet::parse(protocol, &bytes) {
            prop_assert!(packet.header.packet_len(protocol, packet.payload.len()) == bytes.len());
        }
    }

    #[test]
    fn the_id_is_solved_and_a_flipped_bit_is_caught(
        protocol in protocol(), ipv6: bool, id: u16, guess: u16, len in 0..4097usize, flip: prop::sample::Index,
    ) {
        let envelope = envelope(protocol, ipv6);
        let mut packet = Header::new(Opcode::SEND_ONLY, Qpn::new(7), Psn::new(1)).to_packet(protocol, &vec![0xA5; len]);
        icrc::seal(&envelope, id, &mut packet);
        let icrc = Icrc::new(&Envelope { traffic_class: TrafficClass(3), ..envelope }, packet.len());
        prop_assert_eq!(icrc.solve_id(guess, &packet), Some(if envelope.is_ipv4() { id } else { guess }));
        let bit = flip.index(packet.len() * 8);
        packet[bit / 8] ^= 1 << (bit % 8);
        prop_assert_eq!(icrc.check(id, &packet), bit / 8 == 4);
    }

    #[test]
    fn a_payloads_share_gives_the_same_icrc(
        protocol in protocol(), ipv6: bool, id: u16, words in 256..=1024usize, congestion: u8,
    ) {
        let payload: Vec<_> = (0..words * 4).map(|at| (at * at / 7) as u8).collect();
        let mut packet = Header::new(Opcode::SEND_ONLY, Qpn::new(7), Psn::new(1)).to_packet(protocol, &payload);
        packet[4] = congestion;
        let icrc = Icrc::new(&envelope(protocol, ipv6), packet.len());
        icrc.seal_with(id, &mut packet, PayloadCrc::new(payload.len(), veroce_crc::update(0, &payload)));
        prop_assert!(icrc.check(id, &packet));
    }
}
