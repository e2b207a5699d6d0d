//! Any bytes as a key file, as a sealed batch, and as changes to a true handshake, packet, farewell, challenge and answer.
//! Only the true ones are believed, and all but the farewell only once.

#![no_main]

use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;
use std::time::Duration;

use veroce_proto::Instant;
use veroce_seal::{Challenge, Challenger, ClusterKeys, Limits, Packets, Presence, Sealer};
use veroce_wire::cm::MAD_LEN;
use veroce_wire::{Envelope, Header, Opcode, Protocol, Psn, Qpn, TrafficClass, icrc, sealed};

static KEY: LazyLock<String> = LazyLock::new(|| ClusterKeys::generate().unwrap());

/// The input's first byte says where its others are XORed in, and they may run past the end.
fn changed(original: &[u8], input: &[u8]) -> Vec<u8> {
    let (at, changes) = input.split_first().map_or((0, input), |(at, rest)| (usize::from(*at), rest));
    let mut bytes = original.to_vec();
    bytes.resize(bytes.len().max(at + changes.len()), 0);
    bytes[at..].iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
    bytes
}

fn open_farewells([sender, receiver]: &mut [Sealer; 2], envelope: &Envelope, input: &[u8]) {
    let clear = Header::new(Opcode::SEND_ONLY, Qpn::MANAGEMENT, Psn::new(0))
        .to_packet(Protocol::RoceV2, &[0; 8 + MAD_LEN]);
    let farewell = sender.seal_farewell(envelope, 2, &clear).remove(0);
    for bytes in [&changed(&farewell, input), &farewell] {
        assert_eq!(receiver.open(Instant::ZERO, envelope, &mut bytes.clone(), bytes.len()), 0);
        assert_eq!(receiver.poll_farewell().is_some(), *bytes == farewell);
    }
}

fn prove_presence([asker, process]: &mut [Sealer; 2], address: IpAddr, input: &[u8]) {
    let (credential, stopped) =
        (process.credentials(address).next().unwrap(), Presence::Stopped(Duration::from_secs(1)));
    let answer_to = |bytes: &[u8]| credential.answer(&Challenge::parse(bytes)?, [address; 2], stopped);
    let mut challenger = Challenger::new(7, [address; 2], 2);
    let challenge = asker.challenge(&mut challenger).unwrap();
    let answer = answer_to(&challenge).unwrap();
    let mut heard = vec![input.to_vec(), changed(&answer, input)];
    for forged in [input, &changed(&challenge, input)] {
        heard.extend(answer_to(forged).inspect(|answer| assert!(answer.len() <= forged.len())));
    }
    heard.extend([answer.clone(), answer.clone()]);
    let believed: Vec<_> =
        heard.iter().filter_map(|it| Some((it, asker.open_answer(Some(&mut challenger), it)?))).collect();
    assert_eq!(believed, [(&answer, stopped)]);
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let _ = ClusterKeys::parse(&String::from_utf8_lossy(input));
    let keys = ClusterKeys::parse(&KEY).unwrap();
    if let Ok(read) = ClusterKeys::parse(&String::from_utf8_lossy(&changed(KEY.as_bytes(), input))) {
        assert_eq!(read, keys);
    }
    if let Some(header) = sealed::Header::parse(Protocol::Veroce, input) {
        assert_eq!(header.encode(), input[..sealed::Header::LEN]);
    }

    let (now, address) = (Instant::ZERO, Ipv4Addr::LOCALHOST.into());
    let envelope = Envelope {
        protocol: Protocol::Veroce,
        source: address,
        destination: address,
        source_port: 0xFA00,
        traffic_class: TrafficClass(0),
    };
    let mut ends = [1, 2].map(|slot| Sealer::new(keys.clone(), slot, Limits::default()).unwrap());
    let mut keyless = Sealer::new(ClusterKeys::default(), 2, Limits::default()).unwrap();
    let clear =
        Header::new(Opcode::SEND_ONLY, Qpn::new(2 << 16), Psn::new(7)).to_packet(envelope.protocol, b"text");
    ends[0].seal(now, Packets { envelope, bytes: &clear, segment_len: clear.len() }, &mut Vec::new());
    let segment_len = 1 + input.last().map_or(0, |byte| usize::from(*byte) * 4);
    let mut opened = Vec::new();
    // The initiation, the response and the packet: each changed, then whole, then changed again.
    for from in [0, 1, 0] {
        let sent: Vec<_> = std::iter::from_fn(|| ends[from].poll_transmit()).collect();
        for message in sent {
            let forged = changed(&message.bytes, input);
            for (bytes, len) in [
                (input, segment_len),
                (&forged, forged.len()),
                (&message.bytes, message.segment_len),
                (&forged, segment_len),
            ] {
                assert_eq!(keyless.open(now, &message.envelope, &mut bytes.to_vec(), len), 0);
                let mut bytes = bytes.to_vec();
                let len = ends[1 - from].open(now, &message.envelope, &mut bytes, len);
                opened.extend((len > 0).then(|| bytes[..len - icrc::LEN].to_vec()));
            }
        }
    }
    assert_eq!(opened, [&clear[..clear.len() - icrc::LEN]]);
    open_farewells(&mut ends, &envelope, input);
    prove_presence(&mut ends, address, input);
});
