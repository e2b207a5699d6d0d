//! Somebody on the path, with no key. Nothing of theirs opens, no session suffers, and each try is counted.

use veroce_seal::{Counters, Limits};
use veroce_wire::cm::MAD_LEN;
use veroce_wire::sealed::{Header, Kind};
use veroce_wire::{Bth, Envelope, Protocol, icrc};

use crate::wire::{Frame, MS, Wire, key};

fn refusals(wire: &Wire, process: usize) -> u64 {
    let it: Counters = wire.processes[process].sealer.counters();
    it.dropped_clear
        + it.dropped_forged
        + it.dropped_replayed
        + it.dropped_no_session
        + it.dropped_wrong_key
        + it.handshakes_repeated
        + it.key_notices
}

fn assert_refused(wire: &mut Wire, to: usize, frame: Frame) {
    let state = |wire: &Wire| (wire.processes[to].opened.len(), wire.processes[to].sealer.session_count());
    let (before, refused) = (state(wire), refusals(wire, to));
    wire.inject(to, frame.clone());
    assert_eq!((state(wire), refusals(wire, to)), (before, refused + 1), "{frame:02x?}");
}

fn assert_still_works(wire: &mut Wire) {
    wire.settle();
    wire.processes.iter_mut().for_each(|process| process.opened.clear());
    wire.send(0, 1, 77);
    wire.send(1, 0, 77);
    wire.settle();
    assert_eq!([0, 1].map(|index| wire.processes[index].numbers()), [[77], [77]]);
}

#[test]
fn every_flipped_bit_and_every_cut_of_every_message_is_refused() {
    let mut wire = Wire::pair();
    wire.send(0, 1, 1);
    for (kind, to) in [(Kind::Initiation, 1), (Kind::Response, 0), (Kind::Data, 1)] {
        let frame = wire.take();
        assert_eq!(frame.header().kind, kind);
        for bit in 0..frame.bytes.len() * 8 {
            let mut forged = frame.clone();
            forged.bytes[bit / 8] ^= 1 << (bit % 8);
            assert_refused(&mut wire, to, forged);
        }
        for len in (1..frame.bytes.len() + 80).filter(|len| *len != frame.bytes.len()) {
            let mut forged = frame.clone();
            forged.bytes.resize(len, 0);
            assert_refused(&mut wire, to, forged);
        }
        wire.in_flight.clear();
        wire.deliver(frame);
    }
    assert_eq!(wire.processes[1].numbers(), [1]);
    assert_still_works(&mut wire);
}

#[test]
fn a_packet_opens_once_however_far_it_was_reordered() {
    let mut wire = Wire::pair();
    wire.send(0, 1, 0);
    wire.settle();
    (1..20_000).for_each(|number| wire.send(0, 1, number));
    wire.in_flight.make_contiguous().reverse();
    wire.settle();
    assert_eq!(wire.processes[1].opened.len(), 20_000);
    wire.recording.clone().into_iter().skip(2).for_each(|frame| assert_refused(&mut wire, 1, frame));
    assert_eq!(wire.processes[1].sealer.counters().dropped_replayed, 20_000);
}

#[test]
fn a_whole_recorded_connection_opens_nothing_before_or_after_a_restart() {
    let key = key();
    let mut wire = Wire::new(&[(1, 1, &key), (2, 1, &key)], Limits::default());
    assert_still_works(&mut wire);
    let recording = wire.recording.clone();
    for restarted in [None, Some(1), Some(0)] {
        restarted.into_iter().for_each(|process| wire.restart(process, &key));
        wire.run(30);
        wire.send(0, 1, 0);
        wire.run(30);
        assert_still_works(&mut wire);
        for frame in &recording {
            wire.deliver(frame.clone());
            // Even with the receiver's newest number for a session.
            for session in
                wire.recording.iter().rev().take(4).map(|it| it.header().session).collect::<Vec<_>>()
            {
                let mut renumbered = frame.clone();
                renumbered.bytes[..Header::LEN]
                    .copy_from_slice(&Header { session, ..frame.header() }.encode());
                wire.deliver(renumbered);
            }
        }
        wire.settle();
        assert_eq!([0, 1].map(|index| wire.processes[index].numbers()), [[77], [77]]);
        assert_still_works(&mut wire);
    }
}

#[test]
fn a_message_that_is_reflected_or_moved_is_refused() {
    let key = key();
    let mut wire = Wire::new(&[(1, 1, &key), (2, 1, &key), (2, 2, &key), (3, 1, &key)], Limits::default());
    wire.send(0, 1, 1);
    for (from, to) in [(0, 1), (1, 0), (0, 1)] {
        let frame = wire.take();
        let (header, envelope) = (frame.header(), frame.envelope);
        let moved = |envelope: Envelope, header: Header| Frame {
            envelope,
            bytes: [&header.encode(), &frame.bytes[Header::LEN..]].concat(),
        };
        let (source, destination, other) = (envelope.destination, envelope.source, wire.processes[3].address);
        // The initiator's number for the session, which is what a packet to it must carry.
        let session = wire.recording[0].header().session;
        assert_refused(
            &mut wire,
            from,
            moved(Envelope { source, destination, ..envelope }, Header { session, ..header }),
        );
        assert_refused(&mut wire, 2, moved(envelope, Header { dest_slot: 2, ..header }));
        assert_refused(&mut wire, 3, moved(Envelope { destination: other, ..envelope }, header));
        assert_refused(&mut wire, to, moved(Envelope { source: other, ..envelope }, header));
        let protocol = Protocol::RoceV2;
        assert_refused(&mut wire, to, moved(Envelope { protocol, ..envelope }, header));
        assert_refused(
            &mut wire,
            to,
            moved(Envelope { protocol, ..envelope }, Header { protocol, ..header }),
        );
        if header.kind == Kind::Data {
            assert_refused(&mut wire, to, moved(Envelope { source_port: 9, ..envelope }, header));
            assert_refused(
                &mut wire,
                to,
                moved(Envelope { source_port: 9, ..envelope }, Header { source_port: 9, ..header }),
            );
        }
        wire.in_flight.clear();
        wire.deliver(frame);
    }
    assert_eq!(wire.processes[1].numbers(), [1]);
}

#[test]
fn the_offer_of_the_preferred_key_cannot_be_struck_out() {
    let both = key() + &key();
    let mut wire = Wire::new(&[(1, 1, &both), (2, 1, &both)], Limits::default());
    wire.send(0, 1, 1);
    let mut initiation = wire.take();
    initiation.bytes[Header::LEN + 8] ^= 1;
    assert_refused(&mut wire, 1, initiation);
}

#[test]
fn changes_to_an_offer_that_is_not_taken_make_no_new_handshake() {
    let both = key() + &key();
    let mut wire = Wire::new(&[(1, 1, &both), (2, 1, &both)], Limits::default());
    wire.send(0, 1, 1);
    let initiation = wire.take();
    wire.deliver(initiation.clone());
    for bit in 0..initiation.bytes.len() * 8 {
        let mut forged = initiation.clone();
        forged.bytes[bit / 8] ^= 1 << (bit % 8);
        assert_refused(&mut wire, 1, forged);
    }
    assert_eq!(wire.processes[1].sealer.counters().handshakes_answered, 1);
}

#[test]
fn a_packet_that_is_held_back_while_psns_come_round_is_refused() {
    for is_session_replaced in [false, true] {
        let (key, limits) = (key(), Limits { epoch_packets: 100, ..Limits::default() });
        let mut wire = Wire::new(&[(1, 1, &key), (2, 1, &key)], limits);
        assert_still_works(&mut wire);
        wire.run(30);
        (0..10).for_each(|number| wire.send(0, 1, number));
        let mut held: Vec<_> = wire.in_flight.drain(..).collect();
        let last = held.pop().unwrap();
        if is_session_replaced {
            let Envelope { source, destination, .. } = wire.envelope(0, 1);
            wire.processes[0].sealer.on_silence(wire.now, source, destination);
            wire.run(1);
        }
        // As with Reads: few requests, and many responses. The attacker keeps the old session from falling idle.
        for trickled in held.into_iter().take(5) {
            wire.send(0, 1, 100);
            (0..100).for_each(|number| wire.send(1, 0, number));
            wire.settle();
            wire.deliver(trickled);
        }
        assert_refused(&mut wire, 1, last);
        wire.run(30);
        wire.send(0, 1, 0);
        assert_still_works(&mut wire);
    }
}

#[test]
fn forged_notices_end_nothing_and_cause_little_work() {
    let mut wire = Wire::pair();
    let mut sent = 0;
    for _ in 0..200 {
        wire.send(0, 1, sent);
        sent += 1;
        let seen = wire.in_flight.back().unwrap().header();
        for kind in [Kind::NoSession, Kind::WrongKey, Kind::NoKey, Kind::KeyNeeded].repeat(10) {
            let bytes = Header { kind, source_port: 0, ..seen }.encode().to_vec();
            let envelope = wire.envelope(1, 0);
            assert_refused(&mut wire, 0, Frame { envelope, bytes });
        }
        wire.run(1);
    }
    assert!(wire.processes[1].numbers().into_iter().eq(0..sent));
    assert!(wire.count(Kind::Initiation) <= 11);
    assert_still_works(&mut wire);
}

#[test]
fn a_flood_of_recorded_handshakes_is_bounded_and_displaces_no_session() {
    let key = key();
    let mut wire = Wire::new(&[(1, 1, &key), (2, 1, &key), (1, 1, &key)], Limits::default());
    assert_still_works(&mut wire);
    // Each is authentic and different, and seems to come from the live peer.
    let mut flood = Vec::new();
    for _ in 0..5000 {
        wire.restart(2, &key);
        wire.send(2, 1, 0);
        flood.push(wire.take());
    }
    wire.processes.pop();
    flood.iter().for_each(|frame| wire.inject(1, frame.clone()));
    let counters = wire.processes[1].sealer.counters();
    assert!(
        counters.handshakes_answered <= 2048 && counters.dropped_handshakes >= 5000 - 2048,
        "{counters:?}"
    );
    for frame in flood {
        wire.advance(MS);
        wire.inject(1, frame);
    }
    assert!((4096..4100).contains(&wire.processes[1].sealer.session_count()));
    assert_eq!(wire.processes[1].sealer.counters().sessions_established, counters.sessions_established);
    assert_still_works(&mut wire);
}

#[test]
fn a_flood_with_no_key_holds_nothing_and_draws_fewer_bytes_than_it_sent() {
    let mut wire = Wire::new(&[(1, 1, &key()), (2, 1, &key())], Limits::default());
    wire.send(0, 1, 0);
    let mut frame = wire.take();
    for source in 0..20_000_u32 {
        frame.envelope.source = source.to_be_bytes().into();
        assert_refused(&mut wire, 1, frame.clone());
    }
    assert!(wire.in_flight.len() <= 256 && wire.in_flight.iter().all(|it| it.bytes.len() == Header::LEN));
    assert_eq!(std::iter::from_fn(|| wire.processes[1].sealer.poll_mismatch()).count(), 64);
}

#[test]
fn a_farewell_opens_with_no_session_under_any_shared_key_and_only_whole_and_in_place() {
    let (ours, shared) = (key(), key());
    let both = format!("{ours}{shared}");
    let mut wire = Wire::new(&[(1, 1, &both), (2, 1, &shared), (2, 2, &shared)], Limits::default());
    let envelope = wire.envelope(0, 1);
    let seal = |packet: &[u8]| -> [Frame; 2] {
        let sealed = wire.processes[0].sealer.seal_farewell(&envelope, 1, packet);
        std::array::from_fn(|index| Frame { envelope, bytes: sealed[index].clone() })
    };
    let mut packet = wire.packet(1, 7);
    packet.resize(Bth::LEN + 8 + MAD_LEN + icrc::LEN, 0);
    let [_, data] = seal(&packet);
    packet[5..8].copy_from_slice(&[0, 0, 1]);
    let ([under_ours, farewell], [_, again]) = (seal(&packet), seal(&packet));
    let ([_, short], [_, long]) = (seal(&packet[..packet.len() - 4]), seal(&[&packet[..], &[0; 4]].concat()));
    assert_ne!(farewell.bytes[Header::LEN..], again.bytes[Header::LEN..]);

    assert_refused(&mut wire, 1, data);
    assert_refused(&mut wire, 1, under_ours);
    assert_refused(&mut wire, 1, short);
    assert_refused(&mut wire, 1, long);
    assert_refused(&mut wire, 2, farewell.clone());
    // It was not even tried.
    assert_eq!(wire.processes[2].sealer.counters().dropped_no_session, 1);
    let moved = Envelope { source: [10, 0, 0, 3].into(), ..envelope };
    assert_refused(&mut wire, 1, Frame { envelope: moved, ..farewell.clone() });
    for bit in 0..farewell.bytes.len() * 8 {
        let mut forged = farewell.clone();
        forged.bytes[bit / 8] ^= 1 << (bit % 8);
        assert_refused(&mut wire, 1, forged);
    }
    for len in 1..farewell.bytes.len() {
        assert_refused(&mut wire, 1, Frame { envelope, bytes: farewell.bytes[..len].to_vec() });
    }
    wire.inject(1, farewell);
    let receiver = &mut wire.processes[1];
    let ((_, opened), len) = (receiver.sealer.poll_farewell().unwrap(), packet.len() - icrc::LEN);
    assert_eq!((opened.len(), &opened[..len]), (packet.len(), &packet[..len]));
    assert!(receiver.sealer.poll_farewell().is_none() && receiver.opened.is_empty());
}
