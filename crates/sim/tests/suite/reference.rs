//! The analytic reference points.

use std::num::NonZeroUsize;

use veroce_sim::report::Outcome;
use veroce_sim::{Batch, Progress};

use crate::{assert_near, completion, run, runs, scenario};

/// Ethernet's preamble, header, checksum and gap, then IPv4, UDP, the BTH and the ICRC.
const HEADERS: f64 = 38.0 + 20.0 + 8.0 + 12.0 + 4.0;
const NS_PER_BYTE: f64 = 0.08;

#[test]
fn an_idle_path_takes_serialisation_propagation_and_store_and_forward() {
    // Each protocol's headers on a first packet, on the others and on an acknowledgment.
    for (protocol, first, other, ack) in [("rocev2", 16.0, 0.0, 4.0), ("veroce", 20.0, 24.0, 8.0)] {
        let run = run(&format!(
            "fabric.topology = 'fat-tree:4'
             transport.protocol = '{protocol}'
             workload.w = {{ kind = 'flows', from = 0, to = 15, size = '400KiB' }}"
        ));
        let [first, other] = [first, other].map(|extra| (4096.0 + HEADERS + extra) * NS_PER_BYTE);
        let data = first + 99.0 * other + 5.0 * f64::max(first, other);
        let expected = data + 6.0 * (HEADERS + ack) * NS_PER_BYTE + 12.0 * 1000.0;
        assert_near(completion(&run), expected, 1.0);
        assert_near(run.workloads[0].ideal_ns.unwrap(), expected, 0.001);
    }
}

#[test]
fn the_ideal_follows_a_path_of_unequal_links() {
    let all = runs(
        "fabric = { topology = 'leaf-spine:2x1x1', delay = '300ns', uplink-delay = '1.5us' }
         transport = { protocol = 'rocev2', cc = 'none' }
         workload.w = { kind = 'flows', from = 0, to = 1 }
         [sweep]
         fabric.uplink-rate = ['40Gbps', '400Gbps']
         workload.w.size = [1, 4096, 4097, 30000]",
    );
    all.iter().for_each(|run| assert_near(completion(run), run.workloads[0].ideal_ns.unwrap(), 1.0));
}

#[test]
fn selective_repeat_keeps_all_but_the_share_that_is_lost() {
    let all = runs(
        "fabric.topology = 'star:2'
         transport.cc = 'none:window=1MB'
         link.noisy.between = 'host1-switch0'
         workload.w = { kind = 'flows', from = 0, to = 1, size = '100MB' }
         sweep.link.noisy.loss = [0, 0.01, 0.05]",
    );
    assert_near(completion(&all[0]) / completion(&all[1]), 0.99, 0.007);
    assert_near(completion(&all[0]) / completion(&all[2]), 0.95, 0.01);
}

#[test]
fn go_back_n_loses_a_flight_for_each_loss() {
    let all = runs(
        "fabric = { topology = 'star:2', delay = '4us' }
         transport = { protocol = 'rocev2', cc = 'none' }
         link.noisy.between = 'host1-switch0'
         workload.w = { kind = 'flows', from = 0, to = 1, size = '400MB' }
         sweep.link.noisy.loss = [0, 0.005]",
    );
    // In flight: the 16 us round trip, the packet that the switch stores, the lost one and the one that shows it.
    let flight = 16_000.0 / ((4096.0 + HEADERS) * NS_PER_BYTE) + 3.0;
    let (share, bound) = (completion(&all[0]) / completion(&all[1]), 0.995 / (1.0 + (flight - 1.0) * 0.005));
    assert!((bound - 0.05..bound + 0.02).contains(&share), "{share} against {bound}");
}

#[test]
fn hashed_flows_use_as_many_uplinks_as_chance_gives() {
    let all = runs(&format!(
        "fabric.topology = 'leaf-spine:2x8x8'
         transport.protocol = 'rocev2'
         workload.w = {{ kind = 'flows', from = '0-7', to = '8-15', size = 1 }}
         sweep.seed = {:?}",
        (1..=400).collect::<Vec<_>>()
    ));
    let used =
        all.iter().flat_map(|run| &run.links).filter(|link| link.from == "leaf0" && link.bytes > 0).count();
    assert_near(used as f64 / 400.0, 8.0 * (1.0 - (7.0f64 / 8.0).powi(8)), 0.15);
}

const INCAST: &str = "
    fabric = { topology = 'leaf-spine:3x2x8', delay = '2us' }
    transport = { protocol = 'rocev2', cc = 'none' }
    workload.w = { kind = 'incast', size = '500KB' }
    switch.buffer = '500KB'
";

#[test]
fn flow_control_with_enough_room_drops_nothing_and_keeps_the_link_busy() {
    for run in runs(&format!("{INCAST} sweep.switch.flow-control = ['pfc', 'pause', 'credits']")) {
        assert_eq!((run.packets.drops.total(), run.workloads[0].counters["packets_retransmitted"]), (0, 0));
        assert!(
            run.paused_ns > 0.0 && completion(&run) < 1.05 * run.workloads[0].ideal_ns.unwrap(),
            "{}",
            run.label()
        );
    }
}

#[test]
fn too_little_headroom_drops() {
    // The link's round trip is 50 KB, and a pause takes all of it to bite.
    let run = run(&format!("{INCAST} switch.flow-control = 'pfc' \n switch.headroom = '40KB'"));
    assert!(run.packets.drops.headroom > 0);
    assert_eq!(run.packets.drops.total(), run.packets.drops.headroom);
}

const EVERYTHING: &str = "
    fabric = { topology = 'fat-tree:4', loss = '0.2%', reroute = '30us' }
    switch = { buffer = '300KB', trimming = true }
    link.cut = { between = ['leaf0-spine0', 'leaf7-spine6', 'leaf7-spine7'], at = '20us', state = 'down' }
    link.mend = { between = 'leaf7-spine6', at = '100us', state = 'up' }
    workload.a = { kind = 'all-to-all', size = '50KB' }
    workload.b = { kind = 'background', from = '1-3', to = 8, rate = '40Gbps' }
    [sweep]
    time-limit = ['70us', '1s']
    transport.protocol = ['veroce', 'rocev2']
    switch.flow-control = ['none', 'pfc', 'pause', 'credits']
";

#[test]
fn every_packet_is_accounted_for_whenever_a_run_stops() {
    let all = runs(EVERYTHING);
    let (cut_short, whole) = all.split_at(8);
    assert!(cut_short.iter().all(|run| run.outcome == Outcome::TimeLimit && run.packets.in_fabric > 0));
    assert!(whole.iter().all(|run| run.outcome == Outcome::Finished));
    let drops = whole[0].packets.drops;
    assert!(
        [drops.buffer, drops.link_loss, drops.link_down, drops.no_route].iter().all(|count| *count > 0),
        "{drops:?}"
    );
}

#[test]
fn the_same_seed_gives_the_same_bytes_on_any_number_of_threads() {
    let output = |seed, jobs| {
        let mut scenario = scenario(EVERYTHING);
        [("seed", seed), ("time-limit", "150us")]
            .iter()
            .for_each(|(key, value)| scenario.set(key, value).unwrap());
        let report = Batch::new(&scenario)
            .unwrap()
            .run(NonZeroUsize::new(jobs).unwrap(), &Progress::default())
            .unwrap();
        serde_json::to_string(&report).unwrap() + &report.html()
    };
    let first = output("7", 1);
    assert!(first == output("7", 3));
    assert!(first.replace("\"seed\":7", "\"seed\":8") != output("8", 1));
}
