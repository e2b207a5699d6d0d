//! What the transport must reach with no PFC. These are simulated times, so they are the same on any machine.

use veroce_sim::Scenario;
use veroce_sim::report::Run;

use crate::{checked, completion};

fn target(variant: &str) -> Run {
    let mut scenario = Scenario::parse("targets.toml", include_str!("../../scenarios/targets.toml")).unwrap();
    scenario.keep_variant(variant);
    checked(&scenario).runs.remove(0)
}

fn over_ideal(variant: &str) -> f64 {
    let run = target(variant);
    completion(&run) / run.workloads[0].ideal_ns.unwrap()
}

#[test]
fn two_percent_loss_leaves_97_percent_of_the_goodput() {
    let kept = completion(&target("no loss")) / completion(&target("2% loss"));
    assert!(kept >= 0.97, "{kept}");
}

#[test]
fn a_permutation_ends_within_15_percent_of_the_ideal() {
    let ratio = over_ideal("permutation");
    assert!(ratio <= 1.15, "{ratio}");
}

#[test]
fn an_incast_ends_within_10_percent_of_the_ideal() {
    let ratio = over_ideal("incast");
    assert!(ratio <= 1.10, "{ratio}");
}
