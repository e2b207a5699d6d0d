//! Many QPs that send to one process, with the receive buffer that most hosts allow.

use veroce_proto::{Operation, QpId, QpState, Remote};

use crate::lab::{Lab, Workload};
use crate::rig::{ms, us};

const PROTOCOLS: [&str; 2] = ["veroce", "rocev2"];

fn stock(lab: Lab, protocol: &str) -> Lab {
    lab.set("receive-buffer", "212992").set("protocol", protocol)
}

#[test]
fn thousands_of_small_requests_fit_the_buffer_with_their_answers() {
    let at = Remote::default();
    let operations = [Operation::Write(at), Operation::Read(at), Operation::FetchAdd(at, 1)];
    for (protocol, operation) in PROTOCOLS.into_iter().flat_map(|name| operations.map(|each| (name, each))) {
        let workloads = [Workload::Stream { operation, len: 64, depth: 1 }; 4000];
        let mut lab = stock(Lab::direct(0), protocol).start_process(&workloads);
        lab.processes.iter_mut().for_each(|process| process.stall = Some((us(800), ms(3))));
        let measured = lab.measure(ms(60));
        let case = format!("{protocol} {operation:?}");
        assert_eq!(lab.processes.iter().map(|process| process.overruns).sum::<u64>(), 0, "{case}");
        let least = (0..4000).map(|qp| lab.processes[0].intervals(qp).len()).min();
        assert!(least >= Some(5) && measured.retransmitted_share() < 0.01, "{case}: {least:?}");
    }
}

#[test]
fn a_thousand_qps_press_no_harder_than_one() {
    for protocol in PROTOCOLS {
        let lab =
            stock(Lab::routed(1, 1000, 0), protocol).start_process(&[Workload::writes(64 << 10, 2); 1000]);
        let measured = lab.start(Workload::WRITES).settled().measure(ms(3000));
        let (alone, total) = (measured.goodputs[1000], measured.goodput());
        assert!(total > 950.0 && (0.35..0.65).contains(&(alone / total)), "{protocol}: {alone} of {total}");
        assert!(measured.retransmitted_share() < 0.001, "{protocol}: {}", measured.retransmitted);
    }
}

#[test]
fn two_dozen_processes_settle_below_the_top_of_a_small_buffer() {
    let resent = |seed| {
        let mut lab = Lab::routed(1, 500, seed);
        lab.network.routes[0].set_queue(192 << 10);
        let mut lab = (0..24).fold(lab, |lab, _| lab.start(Workload::WRITES));
        lab.run_for(ms(2000));
        lab.measure(ms(2000)).retransmitted_share()
    };
    let mean = (0..4).map(resent).sum::<f64>() / 4.0;
    assert!(mean < 0.05, "{mean}");
}

/// Those that join late find the buffer full from the start, which looks like a longer path with noise.
#[test]
fn a_crowd_resends_little_from_its_start() {
    for (processes, buffer, gap) in [(24, 192, 0), (24, 192, 10), (32, 400, 10)] {
        let resent = |seed| {
            let mut lab = Lab::routed(1, 500, seed);
            lab.network.routes[0].set_queue(buffer << 10);
            for _ in 0..processes {
                lab.run_for(ms(gap));
                lab = lab.start(Workload::WRITES);
            }
            lab.measure(ms(4000)).retransmitted_share()
        };
        let mean = (0..3).map(resent).sum::<f64>() / 3.0;
        assert!(mean < 0.05, "{processes} processes, {gap} ms apart: {mean}");
    }
}

/// Stalls make the buffer look deeper than it is.
#[test]
fn a_crowd_on_busy_hosts_tells_overflow_from_noise() {
    for (processes, noise, least) in [(24, 0.0, 0.75), (5, 0.03, 0.9)] {
        for seed in 0..4 {
            let mut lab = Lab::routed(1, 500, seed);
            lab.network.routes[0].set_queue(192 << 10);
            lab.network.loss = noise;
            for index in 0..processes {
                lab = lab.start(Workload::WRITES);
                let process = lab.processes.last_mut().unwrap();
                process.stall = Some((ms(6), ms(90 + index)));
                lab.run_for(ms(10));
            }
            lab.run_for(ms(1000));
            let measured = lab.measure(ms(2000));
            let is_good = measured.retransmitted_share() < 0.05
                && measured.goodput() > 450.0
                && measured.fairness() > least;
            assert!(is_good, "{processes}, seed {seed}: {measured:?}");
        }
    }
}

#[test]
fn qps_get_equal_bytes_whatever_their_messages() {
    for protocol in PROTOCOLS {
        let workloads =
            [Workload::writes(1 << 20, 8), Workload::writes(2000, 512), Workload::writes(20_000, 64)];
        let measured =
            stock(Lab::routed(1, 1000, 0), protocol).start_process(&workloads).settled().measure(ms(500));
        assert!(measured.fairness() > 0.995, "{protocol}: {measured:?}");
    }
}

#[test]
fn a_short_message_does_not_wait_behind_bulk() {
    for protocol in PROTOCOLS {
        let mut workloads = vec![Workload::writes(64 << 10, 1); 500];
        workloads[0] = Workload::Ping;
        // The link's queue must be short, for the scheduler's to show.
        let lab = stock(Lab::routed(1, 1000, 0), protocol).set("cc", "model");
        let mut lab = lab.start_process(&workloads).settled();
        lab.measure(ms(500));
        // A turn of all the others takes a quarter of a second.
        let longest = *lab.processes[0].intervals(0).iter().max().unwrap();
        assert!(longest < ms(3), "{protocol}: {longest:?}");
    }
}

#[test]
fn short_messages_do_not_starve_bulk() {
    for protocol in PROTOCOLS {
        let mut workloads = vec![Workload::writes(4096, 1); 500];
        workloads[0] = Workload::WRITES;
        let measured =
            stock(Lab::routed(1, 1000, 0), protocol).start_process(&workloads).settled().measure(ms(500));
        assert!(measured.goodputs[0] > 200.0, "{protocol}: {}", measured.goodputs[0]);
    }
}

#[test]
fn qps_whose_peers_are_gone_fail_without_stopping_the_others() {
    for protocol in PROTOCOLS {
        let mut lab =
            stock(Lab::routed(1, 1000, 0), protocol).start_process(&[Workload::WRITES; 201]).settled();
        let [a, b] = &mut lab.processes[..] else { unreachable!() };
        a.host.expects_failure = true;
        (1..=200).for_each(|index| _ = b.endpoint.remove_silently(QpId::from_index(index), &mut b.host));
        lab.run_for(ms(300));
        let goodput = lab.measure(ms(200)).goodputs[0];
        assert!(goodput > 300.0, "{protocol}: {goodput}");
        lab.run_for(ms(600));
        let failed = lab.processes[0].endpoint.qps().filter(|(_, qp)| qp.state() == QpState::Error);
        assert_eq!(
            failed.map(|(id, _)| id.index()).collect::<Vec<_>>(),
            Vec::from_iter(1..=200),
            "{protocol}"
        );
    }
}

#[test]
fn a_responder_in_line_is_waited_for() {
    let mut lab = stock(Lab::routed(1, 20, 0), "veroce").start_process(
        &[Workload::Stream { operation: Operation::Read(Remote::default()), len: 1 << 20, depth: 1 }; 500],
    );
    // A turn of all takes over 0.8 s, and a QP gives up on a silent peer after 0.54 s.
    let measured = lab.measure(ms(5000));
    assert!(
        measured.goodputs.iter().all(|goodput| *goodput > 0.0) && measured.goodput() > 16.0,
        "{}",
        measured.goodput()
    );
}

#[test]
fn a_queue_longer_than_the_qps_timeout_is_outwaited() {
    for protocol in PROTOCOLS {
        let mut lab = Lab::routed(1, 5, 0).set("protocol", protocol).set("cc", "none:window=480kB");
        lab = lab.start_process(&[Workload::writes(4096, 1); 128]);
        let measured = lab.measure(ms(10_000));
        assert!(
            measured.goodput() > 4.5 && measured.retransmitted_share() < 0.05,
            "{protocol}: {measured:?}"
        );
    }
}
