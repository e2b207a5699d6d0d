//! What the hosts are to send: flows, and the triggers that start one when others end.

mod ideal;
mod llm;
mod patterns;
mod sizes;

use std::sync::Arc;

pub use ideal::{Idle, Transfer};
pub use llm::TrainingStep;
pub use sizes::Sizes;
use veroce_proto::Settings;

use crate::error::{Error, Result};
use crate::limits;
use crate::time::{Speed, Time};
use crate::topology::NodeId;

pub type FlowId = u32;
pub type TriggerId = u32;

/// Bytes to write from one host to another.
#[derive(Clone, Copy, Debug)]
pub struct Flow {
    pub source: NodeId,
    pub destination: NodeId,
    pub bytes: u64,
    /// Without one, a trigger starts it.
    pub start: Option<Time>,
    /// Signalled when the sender has its completion.
    pub on_sent: Option<TriggerId>,
    /// Signalled when the receiver has every byte.
    pub on_received: Option<TriggerId>,
    /// The pair of QPs that carries it, which lives from its first flow's start to its last one's end.
    pub connection: u32,
    pub group: u16,
    /// From a flow file. It takes the place of the `dscp` setting.
    pub priority: Option<u8>,
    /// From a flow file, for `fct.txt`.
    pub port: u16,
}

impl Flow {
    pub fn new(source: NodeId, destination: NodeId, bytes: u64, start: Option<Time>) -> Self {
        Self {
            source,
            destination,
            bytes,
            start,
            on_sent: None,
            on_received: None,
            connection: 0,
            group: 0,
            priority: None,
            port: 100,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Firing {
    /// Once, at this signal. A trigger that needs none fires at the start of the run.
    After(u32),
    /// Each signal starts its next flow.
    OneEach,
}

#[derive(Clone, Debug)]
pub struct Trigger {
    pub firing: Firing,
    /// Between its last signal and its firing: a computation.
    pub delay: Time,
    pub flows: Vec<FlowId>,
    pub signals: Vec<TriggerId>,
    pub group: u16,
}

impl Trigger {
    /// Whether it fires at its `count`th signal.
    pub fn fires_at(&self, count: u32) -> bool {
        match self.firing {
            Firing::After(needed) => count == needed,
            Firing::OneEach => count > 0,
        }
    }

    /// The flows that it starts when it has fired `before` times already.
    pub fn flows_after(&self, before: u32) -> &[FlowId] {
        match self.firing {
            Firing::After(_) => &self.flows,
            Firing::OneEach => self.flows.get(before as usize..=before as usize).unwrap_or_default(),
        }
    }
}

/// Plain UDP at a steady rate, which heeds no congestion signal and resends nothing.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub source: NodeId,
    pub destination: NodeId,
    pub speed: Speed,
    pub payload: u16,
    pub dscp: u8,
    pub start: Time,
    pub stop: Time,
    pub group: u16,
}

/// One workload of a scenario, which is reported by itself.
#[derive(Clone, Debug)]
pub struct Group {
    pub name: String,
    pub start: Time,
    /// The transport's settings for each speed that a host's port has. Background traffic has none.
    pub settings: Vec<(Speed, Arc<Settings>)>,
}

impl Group {
    pub fn settings_for(&self, speed: Speed) -> &Arc<Settings> {
        &self.settings.iter().find(|(own, _)| *own == speed).unwrap_or(&self.settings[0]).1
    }
}

#[derive(Debug, Default)]
pub struct Plan {
    pub groups: Vec<Group>,
    pub flows: Vec<Flow>,
    pub triggers: Vec<Trigger>,
    pub streams: Vec<Stream>,
    /// The number of flows on each connection.
    pub connections: Vec<u32>,
}

/// Whatever is added belongs to the group added last.
impl Plan {
    pub fn group(&self) -> u16 {
        (self.groups.len() - 1) as u16
    }

    /// Refuses so many more flows, if they are too many.
    pub fn expect_flows(&self, more: u64) -> Result<()> {
        Error::limit(more.saturating_add(self.flows.len() as u64), limits::FLOWS, "flows")
    }

    pub fn connection(&mut self) -> u32 {
        self.connections.push(0);
        (self.connections.len() - 1) as u32
    }

    /// Adds a flow with QPs of its own.
    pub fn add(&mut self, flow: Flow) -> FlowId {
        let connection = self.connection();
        self.add_on(connection, flow)
    }

    pub fn add_on(&mut self, connection: u32, flow: Flow) -> FlowId {
        self.connections[connection as usize] += 1;
        self.flows.push(Flow { connection, group: self.group(), ..flow });
        (self.flows.len() - 1) as FlowId
    }

    pub fn trigger(&mut self, firing: Firing, delay: Time) -> TriggerId {
        self.triggers.push(Trigger {
            firing,
            delay,
            flows: Vec::new(),
            signals: Vec::new(),
            group: self.group(),
        });
        (self.triggers.len() - 1) as TriggerId
    }

    /// A trigger that fires `delay` after `earlier` has, and after whatever else is later made to signal it.
    fn after(&mut self, earlier: TriggerId, delay: Time) -> TriggerId {
        let later = self.trigger(Firing::After(0), delay);
        self.triggers[earlier as usize].signals.push(later);
        self.expect_signal(later);
        later
    }

    fn expect_signal(&mut self, trigger: TriggerId) {
        if let Firing::After(needed) = &mut self.triggers[trigger as usize].firing {
            *needed += 1;
        }
    }

    /// Adds a flow that the first trigger starts, and whose arrival the second waits for.
    fn add_between(&mut self, [from, to]: [TriggerId; 2], connection: u32, flow: Flow) {
        let flow = self.add_on(connection, Flow { on_received: Some(to), ..flow });
        self.triggers[from as usize].flows.push(flow);
        self.expect_signal(to);
    }
}
