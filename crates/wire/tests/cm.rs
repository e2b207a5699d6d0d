//! The CM's messages against those recorded between two Soft-RoCE hosts, and against themselves.

use pcap_file::pcap::PcapReader;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use veroce_wire::cm::*;
use veroce_wire::{Packet, Protocol, Psn, Qpn};

/// The MADs of a capture over IPv4.
fn recorded(name: &str) -> Vec<Vec<u8>> {
    let file = std::fs::File::open(format!("{}/tests/captures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut reader = PcapReader::new(file).unwrap();
    let mut mads = Vec::new();
    while let Some(frame) = reader.next_packet() {
        let frame = frame.unwrap().data;
        let packet = Packet::parse(Protocol::RoceV2, &frame[42..]).unwrap();
        if packet.header.bth.dest_qp == Qpn::MANAGEMENT {
            assert_eq!(packet.header.deth.qkey, QKEY);
            mads.push(packet.payload.to_vec());
        }
    }
    mads
}

#[test]
fn recorded_messages_encode_to_the_same_bytes() {
    let mut names = Vec::new();
    for bytes in [recorded("cm-rping.pcap"), recorded("cm-reject.pcap")].concat() {
        let mad = Mad::parse(&bytes).unwrap();
        assert_eq!(mad.encode()[..], bytes);
        names.push(mad.message.name());
    }
    assert_eq!(names, ["REQ", "REP", "RTU", "DREQ", "DREP", "REQ", "REJ"]);
}

#[test]
fn a_recorded_handshake_says_what_rping_asked_for() {
    let mads = recorded("cm-rping.pcap");
    let Message::Req(req) = Mad::parse(&mads[0]).unwrap().message else { panic!() };
    let Message::Rep(rep) = Mad::parse(&mads[1]).unwrap().message else { panic!() };
    assert_eq!(req.service_id, ServiceId::new(PortSpace::TCP, 7174));
    assert_eq!((req.local_qpn, req.starting_psn), (Qpn::new(0x22), Psn::new(0x9D9D83)));
    assert_eq!((req.mtu, req.retry_count, req.rnr_retry_count, req.max_retries), (5, 7, 7, 15));
    assert_eq!((req.remote_response_timeout, req.ack_timeout), (Timeout(20), Timeout(19)));
    assert_eq!((rep.remote_id, rep.local_qpn, rep.responder_resources), (req.local_id, Qpn::new(0x20), 1));
    let header = IpHeader::parse(&req.private_data).unwrap();
    assert_eq!(format!("{} {}", header.source, header.destination), "10.77.0.3:41012 10.77.0.2");
    assert_eq!(header.encode(), req.private_data[..IpHeader::LEN]);
}

#[test]
fn a_reps_vendor_id_ends_three_words() {
    let bytes = Mad::new(0, Rep { vendor_id: VendorId(0xAABBCC), ..Rep::default() }).encode();
    assert_eq!(bytes[24 + 12..][..12], [0, 0, 0, 0xAA, 0, 0, 0, 0xBB, 0, 0, 0, 0xCC]);
    let bytes = Mad::new(0, Req { vendor_id: VendorId(0xAABBCC), ..Req::default() }).encode();
    assert_eq!(bytes[24 + 4..][..4], [0, 0xAA, 0xBB, 0xCC]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_message_survives_encoding_and_names_its_recipient(
        attribute in 0x10..=0x18u8,
        mut bytes in prop::collection::vec(any::<u8>(), MAD_LEN),
    ) {
        bytes[..4].copy_from_slice(&[1, 7, 2, 3]);
        bytes[16..18].copy_from_slice(&[0, attribute]);
        let mad = Mad::parse(&bytes).unwrap();
        prop_assert_eq!(&Mad::parse(&mad.encode()).unwrap(), &mad);
        let recipient = match mad.message {
            Message::Req(Req { service_id, .. }) | Message::SidrReq(SidrReq { service_id, .. }) => {
                Recipient::Listener(service_id)
            }
            Message::Rep(Rep { remote_id, .. })
            | Message::Rtu(Rtu { remote_id, .. })
            | Message::Rej(Rej { remote_id, .. })
            | Message::Mra(Mra { remote_id, .. })
            | Message::Dreq(Dreq { remote_id, .. })
            | Message::Drep(Drep { remote_id, .. })
            | Message::SidrRep(SidrRep { request_id: remote_id, .. }) => Recipient::Connection(remote_id),
            other => panic!("{other:?}"),
        };
        prop_assert_eq!(Mad::peek_recipient(&bytes), Some(recipient));
        prop_assert_eq!(Mad::parse(&bytes[..255]), Err(MadError::Short(255)));
    }
}
