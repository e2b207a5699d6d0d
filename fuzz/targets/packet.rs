//! Any bytes as a packet of each protocol: what parses survives encoding, and the ICRC's ID is solved.

#![no_main]

use veroce_wire::icrc::Icrc;
use veroce_wire::{Bth, Header, Packet, Protocol};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for protocol in [Protocol::RoceV1, Protocol::RoceV2, Protocol::Veroce] {
        let Ok(packet) = Packet::parse(protocol, bytes) else { continue };
        assert_eq!(Header::parse(protocol, bytes), Ok(packet.header));
        assert_eq!(Bth::peek_dest_qp(bytes), Some(packet.header.bth.dest_qp));
        let again = packet.header.to_packet(protocol, packet.payload);
        assert_eq!(again.len(), bytes.len());
        assert_eq!(Packet::parse(protocol, &again), Ok(packet));
    }
    if let Ok(trimmed) = Header::parse_trimmed(bytes) {
        assert_eq!(Header::parse_trimmed(&trimmed.to_packet(Protocol::Veroce, &[])), Ok(trimmed));
    }
    // The first byte says how many of the others are network headers.
    if let Some((&len, rest)) = bytes.split_first()
        && let Some((network, packet)) = rest.split_at_checked(len.into())
        && let Some((icrc, id)) = Icrc::from_network_headers(network)
    {
        if let Some(solved) = icrc.solve_id(id, packet) {
            assert!(icrc.check(solved, packet));
        }
        let mut sealed = packet.to_vec();
        icrc.seal(id, &mut sealed);
        assert!(sealed.len() < Bth::LEN || icrc.solve_id(0, &sealed) == Some(id));
    }
});
