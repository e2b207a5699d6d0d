//! HPCC's, ConWeave's and htsim's files, and the graphs that only a file can give.

use std::num::NonZeroUsize;

use veroce_sim::report::{Outcome, Run};
use veroce_sim::{Batch, Progress, Scenario};

use crate::checked;

/// Switch 0 with three hosts, and the prose that HPCC's sample ends with.
const TOPOLOGY: &str =
    "4 1 3\n0\n0 1 100Gbps 0.001ms 0\n0 2 100Gbps 1000ns 0.000000\n0 3 100Gbps 1us 0\n\nFirst line: nodes\n";
const HPCC: &str = "2\n2 1 3 100 4096 2\n3 2 3 200 8192 2.001\n1 2 3 100 5000 3\n\nsrc0 dst0 3 dst_port0\n";
const MATRIX: &str =
    "Nodes 3\nConnections 2\n1->0 id 1 start 2000000000000 size 4096\n2->1 start 2.001e12 size 8192\n";

/// Runs files as they are, and returns the run and its `fct.txt`.
fn run_files(topology: &[u8], flows: &[u8], settings: &[(&str, &str)]) -> Result<(Run, String), String> {
    let directory = tempfile::tempdir().unwrap();
    let [topology_path, flows_path] = ["topology", "flows"].map(|name| directory.path().join(name));
    std::fs::write(&topology_path, topology).unwrap();
    std::fs::write(&flows_path, flows).unwrap();
    let mut scenario = Scenario::from_files(topology_path.to_str().unwrap(), &flows_path).unwrap();
    settings.iter().for_each(|(key, value)| scenario.set(key, value).unwrap());
    let prefix = format!("{}/", directory.path().display());
    let mut batch = Batch::new(&scenario).map_err(|error| error.to_string().replace(&prefix, ""))?;
    batch.keep_flows();
    let (run, mut fct) =
        (batch.run(NonZeroUsize::MIN, &Progress::default()).unwrap().runs.remove(0), Vec::new());
    run.write_fct(&mut fct).unwrap();
    Ok((run, String::from_utf8(fct).unwrap()))
}

fn fct(topology: &str, flows: &str) -> String {
    run_files(topology.as_bytes(), flows.as_bytes(), &[]).unwrap().1
}

#[test]
fn each_flow_format_gives_hpccs_fct_file() {
    let expected = "0b000201 0b000101 10000 100 4096 2000000000 4686 4686\n\
                    0b000301 0b000201 10000 100 8192 2001000000 5022 5022\n";
    assert_eq!(fct(TOPOLOGY, HPCC), expected.replace("100 8192", "200 8192"));
    assert_eq!(fct(TOPOLOGY, "2\n2 1 3 4096 2\n3 2 3 8192 2.001\n"), expected);
    assert_eq!(fct(TOPOLOGY, MATRIX), expected);
}

#[test]
fn line_ends_spacing_case_and_byte_order_marks_change_nothing() {
    let savings: [fn(&str) -> Vec<u8>; 7] = [
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\r").into(),
        |text| text.replace(' ', " \t ").replace('\n', " \n\n ").replace("->", " -> ").into(),
        |text| text.replace("Gbps", "\u{a0}Gbps").to_uppercase().into(),
        |text| format!("\u{feff}{}", text.trim_end()).into(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        |text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    for (save, flows) in savings.iter().flat_map(|save| [(save, HPCC), (save, MATRIX)]) {
        assert_eq!(run_files(&save(TOPOLOGY), &save(flows), &[]).unwrap().1, fct(TOPOLOGY, flows));
    }
}

#[test]
fn triggers_chain_flows() {
    let matrix = "Nodes 3\nConnections 6\nTriggers 3
        0->1 id 1 start 0 size 1 recv_done_trigger 1 send_done_trigger 2
        1->2 id 2 trigger 1 size 2 send_done_trigger 2
        2->0 id 3 trigger 2 size 3 send_done_trigger 3
        0->2 id 4 trigger 3 size 4 send_done_trigger 3
        0->2 id 5 trigger 3 size 5
        0->2 id 6 trigger 3 size 6
        trigger id 1 oneshot\ntrigger id 2 barrier count 2\ntrigger id 3 multishot";
    let (run, fct) = run_files(TOPOLOGY.as_bytes(), matrix.as_bytes(), &[]).unwrap();
    let starts: Vec<_> =
        fct.lines().map(|line| line.split(' ').nth(5).unwrap().parse::<u64>().unwrap() / 1000).collect();
    assert_eq!(starts, [0, 2, 6, 10, 14]);
    assert_eq!((run.outcome, run.workloads[0].unfinished), (Outcome::Unfinished, 1));
}

#[test]
fn a_mistake_in_a_file_is_reported_with_its_line() {
    for (topology, flows, expected) in [
        (TOPOLOGY, "1\n0 1 3 100 10 0", "flows:2: node 0 is a switch"),
        (TOPOLOGY, "1\n\n2 9 3 100 10 0", "flows:3: the topology has no host 9"),
        (TOPOLOGY, "2\n2 1 3 100 10 0\n2 1 3 10 0", "flows:3: cannot read"),
        (TOPOLOGY, "1\n2 1 3 10 0,5", "flows:2: `0,5` is not a time"),
        (TOPOLOGY, "2\n2 1 3 100 10 0", "flows: the file ends after 1 of its 2 flows"),
        (TOPOLOGY, "99999999999\n", "flows:1: the scenario is too large"),
        (TOPOLOGY, "Nodes 16\n", "flows:1: the matrix is for 16 hosts"),
        (TOPOLOGY, "Connections 2\n0->1 start 0 size 1", "flows:1: the file promises 2"),
        (TOPOLOGY, "0->1 start 0 size 1 send_done_trigger 4", "flows:1: trigger 4 is never defined"),
        ("4 1 1\n0\n0 4 1Gbps 1us 0", HPCC, "topology:3: there is no node 4"),
        ("4 1 1\n0\n0 1 100 1us 0", HPCC, "topology:3: `100` is not a rate"),
        ("4000000000 1 1", HPCC, "topology:1: the scenario is too large"),
        ("4 0 2\n0 1 1Gbps 1us 0\n2 3 1Gbps 1us 0", HPCC, "--flows: no path leads from host 2 to host 1"),
    ] {
        let error = run_files(topology.as_bytes(), flows.as_bytes(), &[]).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn a_ring_deadlocks_under_flow_control_and_the_cycle_is_named() {
    let links =
        (0..5).map(|n| format!("{n} {0} 100Gbps 1us 0\n{0} {1} 100Gbps 1us 0\n", n + 5, (n + 1) % 5 + 5));
    let topology = format!("10 5 10\n5 6 7 8 9\n{}", links.collect::<String>());
    let flows: String =
        (0..5).map(|host| format!("{host}->{} start 0 size 5000000\n", (host + 2) % 5)).collect();
    for control in ["pfc", "pause", "credits", "none"] {
        let settings =
            [("switch.flow-control", control), ("transport.cc", "none:window=4MB"), ("switch.xoff", "20KB")];
        let (run, _) = run_files(topology.as_bytes(), flows.as_bytes(), &settings).unwrap();
        let cycle = run.deadlock.map(|deadlock| deadlock.cycle.join(" "));
        match control {
            "none" => assert_eq!((run.outcome, cycle), (Outcome::Finished, None)),
            _ => assert_eq!(
                (run.outcome, cycle.unwrap()),
                (Outcome::Deadlock, "switch5 switch6 switch7 switch8 switch9".into())
            ),
        }
    }
}

#[test]
fn a_host_with_two_links_uses_both_and_outlives_one() {
    let topology = b"4 2 4\n2 3\n0 2 10Gbps 1us 0\n0 3 10Gbps 1us 0\n1 2 10Gbps 1us 0\n1 3 10Gbps 1us 0\n";
    let flows = "0->1 start 0 size 100000\n".repeat(32);
    let (run, _) = run_files(topology, flows.as_bytes(), &[]).unwrap();
    assert!(run.workloads[0].goodput_gbps > 13.0);
    let cut = [
        ("link.a.between", "0-2"),
        ("link.a.state", "down"),
        ("link.a.at", "50us"),
        ("fabric.reroute", "10us"),
    ];
    let (run, _) = run_files(topology, flows.as_bytes(), &cut).unwrap();
    assert!(run.outcome == Outcome::Finished && run.packets.drops.link_down > 0);
}

#[test]
fn a_size_distribution_ends_at_100_or_at_1() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("scenario.toml");
    let toml = "\u{feff}Version = 1\r\nTIME_LIMIT = '1 US'\r\nfabric.topology = 'Star:4'\r\n\
                workload.w = { kind = 'Poisson', load = '50%', duration = '1ms', sizes = 'sizes.txt' }";
    std::fs::write(&path, toml).unwrap();
    let totals = ["0 0\n1000 25\n9000 100\n", "0 0\n1e3 0.25\n9e3 1\n"].map(|sizes| {
        std::fs::write(directory.path().join("sizes.txt"), sizes).unwrap();
        let workload = checked(&Scenario::load(&path).unwrap()).runs.remove(0).workloads.remove(0);
        (workload.flows as u64, workload.bytes)
    });
    assert_eq!(totals[0], totals[1]);
    assert!((totals[0].1 / totals[0].0).abs_diff(3875) < 100);
}
