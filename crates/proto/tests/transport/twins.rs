//! The benchmark's rows on `tools/netlab`, with their targets, in virtual time. A seed changes how ECMP hashes.

use std::time::Duration;

use veroce_proto::congestion::PathState;
use veroce_proto::{Operation, Remote};

use crate::lab::{Bucket, Lab, Workload};
use crate::rig::{Side, ms, us};

const SEEDS: std::ops::Range<u64> = 0..4;
const SECOND: Duration = ms(1000);

/// Checks a figure, and shows it to a run with `--nocapture`.
macro_rules! expect {
    ($what:expr, $value:expr, $target:expr) => {{
        let (what, value, target) = (format!($what), $value, $target);
        println!("{what}: {value:.4?}");
        assert!(target.contains(&value), "{what} is {value:?}, outside {target:?}");
    }};
}

fn four_links(seed: u64) -> Lab {
    Lab::routed(4, 500, seed)
}

fn one_link(seed: u64) -> Lab {
    Lab::routed(1, 1000, seed)
}

#[test]
fn loss_costs_little_more_than_what_is_lost() {
    for (name, workload) in [("Writes", Workload::WRITES), ("Reads", Workload::READS)] {
        let measure = |loss| {
            let mut lab = one_link(0);
            lab.network.loss = loss;
            lab.start(workload).settled().measure(SECOND)
        };
        let lossless = measure(0.0).goodput();
        expect!("{name}, of the link", lossless / 1000.0, 0.93..);
        for (loss, target) in [(0.02, 0.96), (0.05, 0.92)] {
            let lossy = measure(loss);
            expect!("{name} at loss {loss}, of lossless", lossy.goodput() / lossless, target..);
            if workload == Workload::WRITES {
                expect!("resent for each drop", lossy.retransmitted as f64 / lossy.dropped as f64, ..=1.15);
            }
        }
    }
}

#[test]
fn one_qp_fills_four_links() {
    for seed in SEEDS {
        let measured = four_links(seed).start(Workload::WRITES).measure(SECOND);
        expect!("four links, seed {seed}", measured.goodput() / 2000.0, 0.88..);
        expect!("four links, retransmitted", measured.retransmitted_share(), ..0.005);
    }
    let rocev2 = four_links(0).set("protocol", "rocev2").start(Workload::WRITES).settled().measure(SECOND);
    expect!("RoCEv2, of one link", rocev2.goodput() / 500.0, 0.93..1.0);
}

#[test]
fn one_qp_fills_four_lossy_links() {
    for seed in SEEDS {
        let mut lab = four_links(seed).start(Workload::WRITES);
        lab.network.loss = 0.02;
        expect!("four lossy links, seed {seed}", lab.measure(SECOND).goodput() / 2000.0, 0.85..);
    }
}

#[test]
fn a_slow_link_does_not_hold_back_the_others() {
    for seed in SEEDS {
        let mut lab = four_links(seed).start(Workload::WRITES);
        lab.network.routes[seed as usize % 4].set_rate(100.0);
        expect!("one slow link, seed {seed}", lab.measure(SECOND).goodput() / 1600.0, 0.80..);
    }
}

#[test]
fn links_that_differ_five_times_in_rate_and_in_delay_are_all_used() {
    const MEGABITS: [f64; 4] = [100.0, 200.0, 300.0, 500.0];
    for (seed, lengths) in (0..).zip([[1, 2, 3, 5], [5, 3, 2, 1], [2, 5, 1, 3]]) {
        for unit in [1, 4, 10] {
            let mut lab = four_links(seed);
            for ((route, megabits), length) in lab.network.routes.iter_mut().zip(MEGABITS).zip(lengths) {
                route.set_rate(megabits);
                route.set_round_trip(ms(unit * length));
            }
            let mut lab = lab.start(Workload::writes(1 << 20, 64));
            lab.run_for(SECOND);
            let share = lab.measure(SECOND).goodput() / MEGABITS.iter().sum::<f64>();
            expect!("round trips of {lengths:?} x {unit} ms", share, 0.85..);
        }
    }
}

#[test]
fn a_cut_link_is_left_and_taken_back() {
    for seed in SEEDS {
        let link = seed as usize % 4;
        let mut lab = four_links(seed).start(Workload::WRITES).settled();
        lab.network.routes[link].is_cut = true;
        lab.measure(ms(300));
        expect!(
            "cut {link}, the longest pause",
            *lab.processes[0].intervals(0).iter().max().unwrap(),
            ..ms(100)
        );
        expect!("cut {link}, of the other three", lab.measure(SECOND).goodput() / 1500.0, 0.85..);
        let paths = lab.processes[0].congestion(lab.now).paths;
        let on_link = paths.iter().filter(|path| lab.network.route_of(Side::A, path.port) == link);
        assert!(on_link.map(|path| path.state).all(|state| state == PathState::Dead));

        lab.network.routes[link].is_cut = false;
        lab.run_for(ms(500));
        expect!("cut {link}, mended, of all four", lab.measure(ms(200)).goodput() / 2000.0, 0.88..);
    }
}

#[test]
fn eight_qps_share_a_link_fairly() {
    for seed in SEEDS {
        let staggered = |lab: Lab, _| {
            let mut lab = lab.start(Workload::WRITES);
            lab.run_for(ms(10 * seed));
            lab
        };
        let measured = (0..8).fold(one_link(seed), staggered).measure(3 * SECOND);
        expect!("eight QPs, seed {seed}", measured.goodput() / 1000.0, 0.90..);
        expect!("eight QPs, fairness", measured.fairness(), 0.95..);
        expect!("eight QPs, retransmitted", measured.retransmitted_share(), ..0.01);
    }
}

#[test]
fn neither_a_qp_nor_tcp_starves_the_other() {
    let qp_first = one_link(0).start(Workload::WRITES).settled().start_tcp();
    let tcp_first = one_link(1).start_tcp().settled().start(Workload::WRITES);
    for lab in [qp_first, tcp_first] {
        let measured = lab.settled().measure(3 * SECOND);
        expect!("the QP beside TCP", measured.goodput() / 1000.0, 0.2..);
        expect!("TCP beside the QP", measured.tcp_goodput / 1000.0, 0.2..);
    }
}

#[test]
fn marks_settle_the_rate_by_either_echo() {
    const MARKING_MEGABITS: f64 = 50.0 * 8.0 * 1.048_576;
    let cases = ["model", "window", "dcqcn"].into_iter().flat_map(|cc| [("veroce", cc), ("rocev2", cc)]);
    for ((protocol, cc), echo) in cases.flat_map(|case| [(case, "cnp"), (case, "becn")]) {
        let mut lab =
            one_link(0).set("protocol", protocol).set("cc", cc).set("ecn-echo", echo).start(Workload::WRITES);
        lab.network.policer = Some(Bucket::policer(50.0));
        lab.run_for(ms(1500));
        expect!("{protocol} {cc} by {echo}", lab.measure(SECOND).goodput() / MARKING_MEGABITS, 0.7..1.3);
        let counters = lab.counters();
        assert_eq!(
            (counters.cnps_received > 0, counters.becns_received > 0),
            (echo == "cnp", echo == "becn")
        );
    }
}

#[test]
fn a_bulk_qp_delays_a_ping_less_than_tcp_does() {
    let p99 = |lab: Lab| {
        let mut lab = lab.settled().start(Workload::Ping);
        lab.measure(2 * SECOND);
        let mut trips = lab.processes[lab.processes.len() - 2].intervals(0).to_vec();
        trips.sort();
        trips[trips.len() * 99 / 100]
    };
    let (beside_qp, beside_tcp) = (p99(one_link(0).start(Workload::WRITES)), p99(one_link(0).start_tcp()));
    expect!("a ping's p99, against {beside_tcp:?}", beside_qp.div_duration_f64(beside_tcp), ..=0.5);
}

#[test]
fn a_small_receive_buffer_is_not_overrun() {
    let mut lab = Lab::direct(0).set("receive-buffer", "208KiB").start(Workload::WRITES);
    lab.processes[1].stall = Some((us(1500), ms(5)));
    let measured = lab.measure(ms(200));
    expect!("capped buffers, retransmitted", measured.retransmitted_share(), ..0.01);
    expect!("capped buffers, Mbit/s", measured.goodput(), 5000.0..);
}

#[test]
fn a_small_receive_buffer_leaves_runs_long_on_a_fast_path() {
    for protocol in ["veroce", "rocev2"] {
        // This is 20 Gbit/s at the lab's round trip, and an eighth of its window is 9 packets.
        let lab = Lab::direct(0).set("protocol", protocol).set("receive-buffer", "416KiB");
        let mut lab = lab.start(Workload::WRITES);
        lab.run_for(ms(100));
        let before = lab.processes[0].host.runs;
        let sent = lab.measure(ms(50)).sent;
        expect!(
            "{protocol}, packets in a run",
            sent as f64 / (lab.processes[0].host.runs - before) as f64,
            13.0..
        );
    }
}

#[test]
fn a_small_receive_buffer_still_keeps_several_links_busy() {
    for (megabits, target) in [(500, 0.93), (1000, 0.93), (2500, 0.72)] {
        let mut lab = Lab::routed(4, megabits, 0).set("receive-buffer", "208KiB").start(Workload::WRITES);
        lab.run_for(ms(300));
        expect!(
            "capped buffers, of four links of {megabits} Mbit/s",
            lab.measure(ms(200)).goodput() / 4.0 / f64::from(megabits),
            target..
        );
    }
}

#[test]
fn a_small_receive_buffer_does_not_limit_a_long_path() {
    let mut lab = Lab::direct(0).set("receive-buffer", "208KiB").start(Workload::WRITES);
    lab.network.routes[0].extra_delay = ms(25);
    lab.processes[1].stall = Some((us(300), ms(5)));
    lab.run_for(3 * SECOND);
    expect!("capped buffers on a long path, Mbit/s", lab.measure(SECOND).goodput(), 500.0..);
}

#[test]
fn slow_packet_signals_alone_move_traffic_off_a_delayed_path() {
    // Fixed weights and a fixed window leave the signals as the only thing that can.
    let delayed_share = |threshold| {
        let lab = four_links(0).set("path-weights", "1").set("cc", "none:rate=1Gbps");
        let mut lab = lab.set("slow-packet-threshold", threshold).start(Workload::WRITES);
        lab.network.routes[0].extra_delay = ms(5);
        lab.settled().measure(SECOND).route_shares[0]
    };
    let (with, without) = (delayed_share("64"), delayed_share("0"));
    expect!("the delayed path's share without signals", without, 0.05..);
    expect!("and with them, against that", with / without, ..0.2);
}

#[test]
fn weighted_round_robin_keeps_its_weights() {
    for (text, weights) in [("4,2,1,1", [4.0, 2.0, 1.0, 1.0]), ("1", [1.0; 4])] {
        let mut lab = one_link(0).set("paths", "4").set("path-weights", text).start(Workload::WRITES);
        let sent = lab.measure(SECOND).sent as f64;
        for (path, weight) in lab.processes[0].congestion(lab.now).paths.iter().zip(weights) {
            let due = weight / weights.iter().sum::<f64>();
            expect!(
                "weights {text}, a path's share of its due",
                path.packets_sent as f64 / sent / due,
                0.98..1.02
            );
        }
    }
}

#[test]
fn connection_mode_holds_one_rate_under_spraying() {
    let sprayed = |mode| {
        let mut lab = four_links(0).set("path-mode", mode).start(Workload::WRITES);
        lab.network.sprays = true;
        lab.network.routes.iter_mut().zip(0..).for_each(|(route, index)| route.extra_delay = us(100 * index));
        let measured = lab.measure(SECOND);
        (measured, lab)
    };
    let (measured, mut lab) = sprayed("connection");
    let needless = measured.retransmitted.saturating_sub(measured.dropped);
    expect!("sprayed, resent needlessly", needless as f64 / measured.sent as f64, ..0.01);
    for _ in 0..5 {
        expect!("sprayed, of four links", lab.measure(ms(100)).goodput() / 2000.0, 0.85..);
    }
    assert!(lab.processes[0].congestion(lab.now).paths.iter().all(|path| path.window.is_none()));
    let (by_path, _) = sprayed("per-path");
    expect!(
        "the same by path, resent needlessly",
        by_path.retransmitted.saturating_sub(by_path.dropped),
        needless + 1..
    );
}

fn long_link(megabits: u32, round_trip: Duration, buffer: f64, seed: u64) -> Lab {
    let mut lab = Lab::routed(1, megabits, seed);
    let route = &mut lab.network.routes[0];
    route.set_round_trip(round_trip);
    route.set_queue((buffer * f64::from(megabits) * 125e3 * round_trip.as_secs_f64()) as u32);
    lab
}

#[test]
fn a_long_path_fills_whenever_its_flow_starts() {
    for start in (0..6200).step_by(700) {
        let mut lab = long_link(100, ms(100), 1.0, 0);
        lab.run_for(ms(start));
        let mut lab = lab.start(Workload::WRITES);
        lab.run_for(SECOND);
        expect!(
            "the second second after a start at {start} ms",
            lab.measure(SECOND).goodput() / 100.0,
            0.9..
        );
    }
}

#[test]
fn lost_read_requests_do_not_starve_a_long_lossy_path() {
    let share = |seed| {
        let mut lab = long_link(100, ms(100), 1.0, seed);
        lab.network.loss = 0.3;
        let reads =
            Workload::Stream { operation: Operation::Read(Remote::default()), len: 1 << 20, depth: 10 };
        lab.start(reads).measure(14 * SECOND).goodput() / 70.0
    };
    expect!("the mean of eight runs", (0..8).map(share).sum::<f64>() / 8.0, 0.82..);
}

#[test]
fn jitter_is_not_taken_for_a_queue() {
    for (round_trip, jitter) in [(10, 4), (30, 10), (100, 10), (100, 30)] {
        let mut lab = long_link(100, ms(round_trip), 1.0, 0);
        lab.network.routes[0].jitter = ms(jitter);
        let share = lab.start(Workload::WRITES).measure(4 * SECOND + ms(100 * round_trip)).goodput() / 100.0;
        expect!("{round_trip} ms with pauses of up to {jitter} ms", share, 0.9..);
    }
}

#[test]
fn hosts_that_are_never_on_the_cpu_together_are_not_taken_for_a_queue() {
    for (stall, period) in [(3000, 4000), (9000, 12_000), (14_000, 15_000), (12_000, 16_300)] {
        for (name, workload) in [("Writes", Workload::WRITES), ("Reads", Workload::READS)] {
            let mut lab = Lab::direct(0).start(workload);
            lab.run_for(ms(20));
            lab.processes.iter_mut().for_each(|process| process.stall = Some((us(stall), us(period))));
            lab.run_for(ms(500));
            let bytes = lab.measure(SECOND).goodput() / 8.0 * period as f64;
            expect!("{name}, bytes in each turn of {period} us", bytes, 2e6..);
        }
    }
}

#[test]
fn a_policer_is_found_whatever_its_bucket() {
    for (round_trip, bucket) in
        [(10, 4e6), (0, 128e3), (10, 128e3), (0, 4e6), (2, 1e6), (10, 1e6), (40, 256e3)]
    {
        let mut lab = long_link(5000, ms(round_trip), 1.0, 0);
        lab.network.routes[0].set_queue(4 << 20);
        lab.network.droppers = Some([(); 2].map(|()| Bucket::new(300.0, bucket)));
        let measured = lab.start(Workload::WRITES).measure(4 * SECOND + ms(100 * round_trip));
        expect!("{round_trip} ms and {bucket} bytes, of its rate", measured.goodput() / 300.0, 0.9..);
        expect!("and resent", measured.retransmitted_share(), ..=0.1);
    }
}

#[test]
fn both_directions_of_a_link_fill_at_once() {
    for (protocol, cc, loss, round_trip, least) in [
        ("veroce", "model", 0.0, 0, 0.95),
        ("veroce", "model", 0.003, 0, 0.9),
        ("veroce", "model", 0.01, 0, 0.85),
        ("veroce", "model", 0.05, 0, 0.75),
        ("veroce", "model", 0.0, 10, 0.9),
        ("veroce", "model", 0.01, 10, 0.7),
        ("rocev2", "model", 0.0, 0, 0.7),
        ("rocev2", "model", 0.01, 0, 0.3),
        ("rocev2", "window", 0.0, 0, 0.95),
        ("rocev2", "window", 0.01, 0, 0.4),
    ] {
        for (name, workload) in [("Writes", Workload::WRITES), ("Reads", Workload::READS)] {
            let mut lab = Lab::routed(1, 500, 0).set("protocol", protocol).set("cc", cc);
            (lab.far_workload, lab.network.loss) = (workload, loss);
            lab.network.routes[0].set_round_trip(ms(round_trip));
            let share = lab.start(workload).settled().measure(SECOND).goodput() / 1000.0;
            expect!("{protocol} {cc} {name} at loss {loss} and {round_trip} ms", share, least..);
        }
    }
}
