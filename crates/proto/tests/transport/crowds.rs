//! A QP among others that send to the same receiver.

use veroce_proto::{Crowd, Status};

use crate::rig::{PROTOCOLS, Pair, Setup, ms, packets};

fn data_packets(pair: &Pair) -> usize {
    pair.link.log.iter().filter(|seen| seen.is_data()).count()
}

#[test]
fn a_qp_waits_for_its_turn() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(protocol);
        pair.a.qp.set_crowd(Crowd { in_flight: 1 << 20, has_turn: false });
        pair.a.post_write(packets(20));
        pair.run_for(ms(100));
        assert_eq!(data_packets(&pair), 0);
        assert!(pair.a.qp.flight(pair.now).wants_turn);

        pair.a.qp.set_crowd(Crowd { in_flight: 0, has_turn: true });
        pair.run_for(ms(1));
        assert_eq!(pair.a.statuses(), [Status::Success]);
        let flight = pair.a.qp.flight(pair.now);
        assert!(!flight.wants_turn && flight.bytes == 0 && flight.delivered > packets(20).into());
    }
}

#[test]
fn a_responder_that_never_has_a_turn_is_not_taken_for_dead() {
    let mut pair = Pair::veroce();
    pair.b.qp.set_crowd(Crowd { in_flight: 1 << 20, has_turn: false });
    pair.a.post_read(packets(20));
    pair.run_until_idle();
    assert_eq!(pair.a.statuses(), [Status::Success]);
    assert!(pair.elapsed() > ms(2000));
}

#[test]
fn a_flight_that_nobody_answers_stops_counting() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(protocol).warmed_up();
        pair.b.is_gone = true;
        pair.a.post_write(packets(20));
        for (wait, counts) in [(20, true), (60, false)] {
            pair.run_for(ms(wait));
            assert_eq!(pair.a.qp.flight(pair.now).bytes > 0, counts, "{protocol}");
        }
    }
}

#[test]
fn runs_are_longer_where_others_keep_the_paths_busy() {
    for (in_flight, runs) in [(0, 8), (70_000, 4), (500_000, 1)] {
        let mut pair = Setup::veroce().set("cc", "none:window=70000").pair();
        pair.a.qp.set_crowd(Crowd { in_flight, has_turn: true });
        pair.a.post_write(packets(64));
        pair.flush();
        assert_eq!(pair.link.log.iter().filter(|seen| seen.header.bth.ack_request).count(), runs);
    }
}
