//! A QP among others that send to the same receiver.

use veroce_proto::{Crowd, Instant, Status, Turn};

use crate::rig::{PROTOCOLS, Pair, Setup, Verdict, ms, packets, psn};

fn data_packets(pair: &Pair) -> usize {
    pair.link.log.iter().filter(|seen| seen.is_data()).count()
}

fn crowd(turn: Turn) -> Crowd {
    Crowd { in_flight: 1 << 20, turn, ..Crowd::default() }
}

#[test]
fn a_qp_waits_for_its_turn() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(protocol);
        pair.a.post_write(packets(20));
        for (turn, sent) in [(Turn::Wait, 0), (Turn::Scout, 1), (Turn::Wait, 1)] {
            pair.a.qp.set_crowd(crowd(turn));
            pair.flush();
            assert!(pair.a.qp.flight().wants_turn);
            pair.a.qp.set_crowd(crowd(Turn::Wait));
            pair.run_for(ms(5000));
            assert_eq!(data_packets(&pair), sent);
        }
        pair.a.qp.set_crowd(crowd(Turn::Full));
        pair.run_for(ms(1));
        assert_eq!(pair.a.statuses(), [Status::Success]);
        let flight = pair.a.qp.flight();
        assert!(!flight.wants_turn && flight.bytes == 0 && flight.delivered > packets(20).into());
    }
}

#[test]
fn what_is_lost_is_resent_out_of_turn() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(protocol);
        pair.a.post_write(packets(20));
        pair.link.on_request(psn(7), Verdict::Drop);
        pair.flush();
        pair.a.qp.set_crowd(crowd(Turn::Wait));
        pair.run_until_idle();
        assert_eq!(pair.a.statuses(), [Status::Success]);
    }
}

#[test]
fn a_responder_in_line_is_waited_for_as_long_as_it_lives() {
    for (is_gone, status) in [(false, Status::Success), (true, Status::RetryExceeded)] {
        let mut pair = Pair::veroce();
        pair.b.qp.set_crowd(crowd(Turn::Wait));
        pair.a.post_read(packets(20));
        pair.run_for(ms(5000));
        assert_eq!((pair.a.statuses().len(), data_packets(&pair)), (0, 1));
        assert_eq!(pair.a.qp.counters().prompts_sent, 40);
        pair.b.is_gone = is_gone;
        pair.b.qp.set_crowd(crowd(Turn::Full));
        pair.run_for(ms(1000));
        assert_eq!(pair.a.statuses(), [status]);
    }
}

#[test]
fn a_flight_says_since_when_nobody_has_answered() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(protocol).warmed_up();
        pair.b.is_gone = true;
        pair.a.post_write(packets(20));
        let sent = pair.now;
        pair.run_for(ms(100));
        let flight = pair.a.qp.flight();
        assert!(flight.answered < sent && (sent..sent + ms(5)).contains(&flight.unanswered_since.unwrap()));
    }
}

#[test]
fn runs_are_longer_where_others_keep_the_paths_busy() {
    for (in_flight, runs) in [(0, 8), (70_000, 4), (500_000, 1)] {
        let mut pair = Setup::veroce().set("cc", "none:window=70000").pair();
        pair.a.qp.set_crowd(Crowd { in_flight, ..Crowd::default() });
        pair.a.post_write(packets(64));
        pair.flush();
        assert_eq!(pair.link.log.iter().filter(|seen| seen.header.bth.ack_request).count(), runs);
    }
}

#[test]
fn a_qp_outwaits_a_queue_that_others_are_still_coming_out_of() {
    // With no lag, the others' later packets are answered, so this QP's peer is at fault.
    for (lag, gives_up_within) in [(ms(0), ms(530)..ms(600)), (ms(1000), ms(1260)..ms(1330))] {
        let mut pair = Pair::veroce();
        pair.link.drop_all(|_| true);
        pair.a.post_write(1);
        while pair.a.failure().is_none() {
            let answered = Instant::ZERO + pair.elapsed().saturating_sub(lag);
            pair.a.qp.set_crowd(Crowd { delivered_at: pair.now, answered, ..Crowd::default() });
            pair.run_for(ms(10));
        }
        assert!(gives_up_within.contains(&pair.elapsed()), "{:?}", pair.elapsed());
    }
}

#[test]
fn a_qp_does_not_retry_within_the_round_trip_that_others_see() {
    for protocol in PROTOCOLS {
        let mut pair = Pair::new(protocol).warmed_up();
        pair.link.delay = ms(100);
        pair.a.qp.set_crowd(Crowd { rtt: ms(150), ..crowd(Turn::Full) });
        pair.a.post_write(packets(8));
        pair.run_until_idle();
        assert_eq!((pair.a.statuses(), pair.link.retransmitted()), (vec![Status::Success], vec![]));
    }
}

#[test]
fn only_a_single_short_request_is_a_lone_packet() {
    for (lens, is_lone) in [(vec![packets(1)], true), (vec![packets(1) + 1], false), (vec![1, 1], false)] {
        let mut pair = Pair::veroce();
        lens.into_iter().for_each(|len| _ = pair.a.post_write(len));
        assert_eq!(pair.a.qp.has_lone_packet(), is_lone);
    }
}
