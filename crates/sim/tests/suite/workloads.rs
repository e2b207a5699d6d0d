//! The traffic patterns.

use veroce_sim::{Batch, Study};

use crate::{assert_near, completion, run};

#[test]
fn ring_all_reduce_takes_two_laps_less_two_steps() {
    let run = run("fabric.topology = 'star:4'
         workload.w = { kind = 'all-reduce', size = '4MiB', start = '1ms' }");
    let workload = &run.workloads[0];
    assert_eq!((workload.flows, workload.bytes), (24, 24 << 20));
    let step = 257.0 * 4202.0 * 0.08 + 2000.0;
    assert_near(workload.ideal_ns.unwrap(), 6.0 * step + 2000.0, 50.0);
    assert_near(completion(&run) / workload.ideal_ns.unwrap(), 1.01, 0.01);
}

#[test]
fn a_pipeline_has_its_bubble() {
    let run = run("fabric = { topology = 'star:4', delay = '1ns' }
         [workload.w]
         kind = 'llm'
         pipeline-parallel = 4
         microbatches = 5
         forward = '1ms'
         activations = 1");
    assert_eq!(run.workloads[0].flows, 30);
    assert_near(completion(&run), (5.0 + 3.0) * 3e6, 500.0);
}

#[test]
fn a_training_step_waits_for_its_experts_and_its_gradients() {
    let run = run("fabric.topology = 'star:8'
         [workload.w]
         kind = 'llm'
         pipeline-parallel = 2
         expert-parallel = 2
         forward = '100us'
         activations = '100KB'
         tokens = '200KB'
         gradients = '4MB'");
    assert_eq!(run.workloads[0].bytes, 8 * 100_000 + 32 * 200_000 + 48 * 1_000_000);
    // On the critical path: four computations, two activations, eight exchanges and six steps of a ring.
    let flow = |bytes: f64| bytes * 4202.0 / 4096.0 * 0.08 + 2336.0;
    assert_near(
        completion(&run) / (600e3 + 2.0 * flow(1e5) + 8.0 * flow(2e5) + 6.0 * flow(1e6)),
        1.005,
        0.01,
    );
}

#[test]
fn poisson_arrivals_offer_the_load_asked_for() {
    let run = run("fabric.topology = 'star:16'
         time-limit = '1us'
         [workload.w]
         kind = 'poisson'
         load = '30%'
         duration = '20ms'
         sizes = [['1KB', 0], ['9KB', '50%'], ['381KB', '100%']]");
    let workload = &run.workloads[0];
    assert_near(workload.bytes as f64 * 8.0 / 0.02 / 16.0 / 100e9, 0.3, 0.01);
    assert_near(workload.bytes as f64 / workload.flows as f64, 100e3, 3e3);
}

#[test]
fn collectives_run_side_by_side_in_their_groups() {
    let run = run("fabric.topology = 'leaf-spine:4x2x4'
         workload.racks = { kind = 'all-to-all', group = 4, size = 1 }
         workload.rails = { kind = 'all-to-all', stride = 4, size = 1, start = '1ms' }");
    let [racks, rails] = [0, 1].map(|index| &run.workloads[index]);
    assert_eq!((racks.flows, rails.flows), (48, 48));
    assert!(racks.fct_ns.max.unwrap() < 5000.0 && rails.fct_ns.cdf[0].0 > 8000.0);
}

#[test]
fn every_study_is_valid_and_compares_variants() {
    for study in Study::ALL {
        let batch = Batch::new(&study.scenario().unwrap()).unwrap_or_else(|error| panic!("{error}"));
        assert!(batch.runs() >= 3, "{}", study.name);
    }
}
