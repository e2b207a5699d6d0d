//! Random programs over random networks, against a model that runs the same requests in sequence.
//!
//! `MODEL_SEEDS=7` runs one seed and prints its packets if it fails; `MODEL_SEEDS=0..100000` runs many.

mod order_checker;
mod program;
mod scenario;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use order_checker::OrderChecker;
use program::Program;
use scenario::{Scenario, pick};
use veroce_proto::{Data, Instant, Ordering, ReceiveRequest, SendRequest};
use veroce_wire::Protocol;

use crate::rig::{Pair, Side, ms, us};

fn seeds(usual: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("MODEL_SEEDS") else { return usual };
    let number = |text: &str| text.parse::<u64>().expect("MODEL_SEEDS is a seed, or a range such as 0..1000");
    text.split_once("..")
        .map_or_else(|| number(&text)..number(&text) + 1, |(from, to)| number(from)..number(to))
}

fn check(protocol: Protocol, seeds: Range<u64>, adapt: fn(&mut Scenario, &mut Rng)) {
    for seed in seeds.clone() {
        let mut rng = Rng::with_seed(seed);
        let mut scenario = Scenario::draw(&mut rng, protocol);
        adapt(&mut scenario, &mut rng);
        let mut pair = scenario.pair(&mut rng);
        if catch_unwind(AssertUnwindSafe(|| run(&mut rng, &scenario, &mut pair))).is_err() {
            for seen in pair.link.log.iter().filter(|_| seeds.end - seeds.start == 1) {
                let (bth, aeth, sack) = (seen.header.bth, seen.header.aeth, seen.header.sack);
                let (time, from, port) = (seen.time - Instant::ZERO, seen.from, seen.port());
                println!(
                    "{time:?} {from:?}:{port} {} {} {:?} {}+{} {:x} {:?}",
                    bth.opcode, bth.psn, aeth.syndrome, sack.start, sack.len, sack.bitmap, seen.verdict
                );
            }
            panic!("{protocol:?} fails with MODEL_SEEDS={seed}: {scenario:?}");
        }
    }
}

/// How far a side has got in posting its requests, and its peer in posting the receive requests for them.
#[derive(Default)]
struct Progress {
    posted: usize,
    offered: usize,
}

fn run(rng: &mut Rng, scenario: &Scenario, pair: &mut Pair) {
    let mut expected = [pair.a.host.bytes.clone(), pair.b.host.bytes.clone()];
    let programs = [Side::A, Side::B].map(|side| Program::draw(rng, scenario, side, &mut expected, pair));
    let is_strict = scenario.setup.settings.ordering == Ordering::Strict;
    let mut checker = OrderChecker::new(&programs, scenario.setup.memory, is_strict);
    let mut progress = [Progress::default(), Progress::default()];
    let is_posted = |progress: &[Progress; 2]| {
        programs
            .iter()
            .zip(progress)
            .all(|(program, done)| done.posted.min(done.offered) == program.steps.len())
    };
    while !is_posted(&progress) {
        for (program, progress) in programs.iter().zip(&mut progress) {
            post_some(rng, scenario, pair, program, progress);
        }
        let limit = pair.now + us(1 << rng.u32(..12));
        while pair.step(limit) {
            checker.review(pair);
        }
        checker.review(pair);
        pair.now = limit;
    }
    let limit = pair.now + ms(3_600_000);
    while pair.step(limit) {
        checker.review(pair);
    }
    checker.review(pair);
    checker.assert_all_complete();
    assert_eq!([pair.a.deadline(), pair.b.deadline()], [None; 2], "a QP with nothing to do keeps a timer");
    for (node, expected) in [&pair.a, &pair.b].into_iter().zip(&expected) {
        assert_eq!(node.congestion(pair.now).in_flight, 0, "an idle QP counts bytes as in flight");
        if node.host.bytes != *expected {
            let wrong = node.host.bytes.iter().zip(expected).position(|(byte, expected)| byte != expected);
            panic!("memory differs from the model's at {wrong:?}");
        }
    }
}

fn post_some(
    rng: &mut Rng,
    scenario: &Scenario,
    pair: &mut Pair,
    program: &Program,
    progress: &mut Progress,
) {
    let count = program.steps.len();
    let posted = count.min(progress.posted + rng.usize(..=scenario.eagerness));
    for (id, step) in program.steps.iter().enumerate().take(posted).skip(progress.posted) {
        let mut request = SendRequest::new(id as u64, step.operation, &step.local);
        (request.signaled, request.fence, request.solicited) = (step.signaled, step.fence, step.solicited);
        if let Some(bytes) = &step.inline {
            request.data = Data::Inline(bytes);
        }
        pair.node(program.side).try_post(&request).unwrap();
    }
    let offered = if scenario.receives_lag {
        count.min(progress.offered + rng.usize(..=scenario.eagerness))
    } else {
        count
    };
    for (id, step) in program.steps.iter().enumerate().take(offered).skip(progress.offered) {
        if let Some(sges) = &step.receive {
            pair.node(program.side.other()).offer(ReceiveRequest::new(id as u64, sges));
        }
    }
    *progress = Progress { posted, offered };
}

#[test]
fn veroce_equals_the_sequential_model() {
    check(Protocol::Veroce, seeds(0..4000), |_, _| {});
}

#[test]
fn rocev2_equals_the_sequential_model() {
    check(Protocol::RoceV2, seeds(0..2000), |_, _| {});
}

#[test]
fn memory_that_is_paged_in_on_demand_equals_the_sequential_model() {
    for protocol in [Protocol::Veroce, Protocol::RoceV2] {
        check(protocol, seeds(0..200), |scenario, rng| {
            scenario.page_delays = [(); 2].map(|()| Some(us(pick(rng, &[1, 50, 2000, 100_000]))));
        });
    }
}

/// A ring keeps its packets in order, but one that is full loses them, and a move to the wire reorders them.
#[test]
fn shared_memorys_settings_equal_the_sequential_model() {
    check(Protocol::Veroce, seeds(0..1000), |scenario, rng| {
        scenario.setup.settings.cc = Default::default();
        scenario.setup.settings = scenario.setup.settings.for_shared_memory(32 << rng.u32(10..15));
        scenario.faults.has_dead_route = false;
    });
}
