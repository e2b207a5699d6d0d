//! Any bytes as an Ethernet frame on the packet datapath: its packets lie within it, and its headers survive encoding.

#![no_main]

#[expect(dead_code, reason = "the device crate keeps this private, and only the parser is wanted here")]
#[path = "../../crates/device/src/net/frame.rs"]
mod frame;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some(parsed) = frame::parse(bytes) else { return };
    let packets = &bytes[parsed.packets.clone()];
    let mut headers = [0; frame::MAX_HEADERS_LEN];
    let id = parsed.ipv4_id.unwrap_or(0);
    let headers = parsed.link.encode(&parsed.envelope, packets.len(), id, &mut headers);
    assert_eq!(frame::parse(&[headers, packets].concat()), Some(parsed));
});
