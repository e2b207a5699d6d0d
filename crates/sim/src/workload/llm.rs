//! One step of training a large model, with data, pipeline and expert parallelism.
//!
//! The schedule is GPipe's: each stage runs every microbatch forward, then every one backward, and then
//! all-reduces its gradients with its replicas. Tensor parallelism stays inside a host.

use std::collections::HashMap;

use super::{Firing, Flow, Plan, TriggerId};
use crate::error::{Error, Result};
use crate::limits;
use crate::time::Time;
use crate::topology::NodeId;

#[derive(Clone, Copy, Debug)]
pub struct TrainingStep {
    pub replicas: usize,
    pub stages: usize,
    /// The replicas of one stage that share a set of experts.
    pub experts: usize,
    pub microbatches: usize,
    /// The computation of one stage on one microbatch.
    pub forward: Time,
    pub backward: Time,
    /// What one microbatch passes between two stages.
    pub activations: u64,
    /// What each host sends each other of its expert group, to dispatch and again to combine.
    pub tokens: u64,
    /// What each stage all-reduces.
    pub gradients: u64,
}

struct Builder<'a> {
    plan: &'a mut Plan,
    step: TrainingStep,
    connections: HashMap<(NodeId, NodeId), u32>,
}

impl Plan {
    /// `hosts` holds each stage's replicas in turn.
    pub fn training_step(&mut self, hosts: &[NodeId], step: TrainingStep, start: Time) -> Result<()> {
        let [replicas, stages, experts, passes] =
            [step.replicas, step.stages, step.experts, 2 * step.microbatches].map(|count| count as u64);
        Error::limit(passes * replicas * stages, limits::FLOWS, "computations")?;
        let each_pass = replicas * (stages - 1) + replicas * stages * 2 * (experts - 1);
        self.expect_flows(passes * each_pass + stages * Self::ring_flows(replicas))?;

        let stages: Vec<_> = hosts.chunks(step.replicas).take(step.stages).collect();
        let begin = self.trigger(Firing::After(0), start);
        // For each host, the trigger that fires when it has done all its work so far.
        let mut idle = vec![vec![begin; step.replicas]; step.stages];
        let mut builder = Builder { plan: self, step, connections: HashMap::new() };
        let mut order: Vec<_> = (0..step.stages).collect();
        for computation in [step.forward, step.backward] {
            for _ in 0..step.microbatches {
                for (position, &stage) in order.iter().enumerate() {
                    let inputs = builder.then(&idle[stage], Time::ZERO);
                    if let Some(before) = position.checked_sub(1).map(|position| order[position]) {
                        for replica in 0..step.replicas {
                            let hosts = (stages[before][replica], stages[stage][replica]);
                            builder.send([idle[before][replica], inputs[replica]], hosts, step.activations);
                        }
                    }
                    idle[stage] = builder.compute(stages[stage], &inputs, computation);
                }
            }
            order.reverse();
        }
        for (hosts, ready) in stages.into_iter().zip(idle) {
            self.ring(hosts, step.gradients, ready);
        }
        Ok(())
    }
}

impl Builder<'_> {
    fn then(&mut self, earlier: &[TriggerId], delay: Time) -> Vec<TriggerId> {
        earlier.iter().map(|&trigger| self.plan.after(trigger, delay)).collect()
    }

    fn send(&mut self, triggers: [TriggerId; 2], (from, to): (NodeId, NodeId), bytes: u64) {
        let connection = *self.connections.entry((from, to)).or_insert_with(|| self.plan.connection());
        self.plan.add_between(triggers, connection, Flow::new(from, to, bytes, None));
    }

    /// Half of the computation comes before the tokens are dispatched, and half before they are combined.
    fn compute(&mut self, hosts: &[NodeId], inputs: &[TriggerId], computation: Time) -> Vec<TriggerId> {
        let mut ready = inputs.to_vec();
        let size = self.step.experts;
        for _ in 0..2 {
            let computed = self.then(&ready, Time(computation.0 / 2));
            ready = self.then(&computed, Time::ZERO);
            for (rank, shift) in (0..hosts.len()).flat_map(|rank| (1..size).map(move |shift| (rank, shift))) {
                let other = rank / size * size + (rank + shift) % size;
                self.send([computed[rank], ready[other]], (hosts[rank], hosts[other]), self.step.tokens);
            }
        }
        ready
    }
}
