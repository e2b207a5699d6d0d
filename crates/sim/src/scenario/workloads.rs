//! The `[workload.NAME]` tables.

use std::path::Path;

use fastrand::Rng;
use veroce_proto::units::parse_size;
use veroce_wire::Protocol;

use super::document::{Node, Value};
use super::transport;
use super::values::{self, count, flow_size, share, speed, time, word};
use crate::error::{Error, Result};
use crate::fabric::packet::mix;
use crate::import::{self, Text, hpcc};
use crate::limits;
use crate::time::Time;
use crate::topology::{NodeId, Topology};
use crate::workload::{Group, Idle, Plan, Sizes, Stream, TrainingStep};

const MAX_WORKLOADS: u64 = 64;
/// What fills a 1500-byte IP packet.
const BACKGROUND_PAYLOAD: u64 = 1472;

type Build = fn(&mut Workload<'_>) -> Result<()>;

/// Each kind, the keys that it takes beyond the common ones, and how it is built.
const KINDS: &[(&str, (&[&str], Build))] = &[
    ("flows", (&["file", "from", "to", "size"], flows)),
    ("permutation", (&["hosts", "size"], permutation)),
    ("incast", (&["from", "senders", "to", "size"], incast)),
    ("all-to-all", (&["hosts", "size", "group", "stride"], all_to_all)),
    ("all-reduce", (&["hosts", "size", "group", "stride"], all_reduce)),
    ("poisson", (&["hosts", "load", "duration", "size", "sizes"], poisson)),
    ("llm", (LLM_KEYS, llm)),
    ("background", (&["from", "to", "rate", "stop", "payload", "dscp"], background)),
];
const LLM_KEYS: &[&str] = &[
    "hosts",
    "data-parallel",
    "pipeline-parallel",
    "expert-parallel",
    "microbatches",
    "forward",
    "backward",
    "activations",
    "tokens",
    "gradients",
];

/// What the workloads are built on.
pub struct Ground<'a> {
    pub idle: Idle<'a>,
    pub directory: &'a Path,
    pub seed: u64,
    pub is_lossless: bool,
    pub routed: bool,
}

struct Workload<'a> {
    table: &'a Node,
    topology: &'a Topology,
    directory: &'a Path,
    plan: &'a mut Plan,
    notes: &'a mut Vec<String>,
    start: Time,
    rng: Rng,
}

pub fn plan(root: &Node, ground: &Ground<'_>, notes: &mut Vec<String>) -> Result<Plan> {
    let mut plan = Plan::default();
    let workloads = root.section("workload");
    let is_unnamed = workloads.child("kind").is_some_and(|kind| matches!(kind.value, Value::Text(_)));
    if is_unnamed || workloads.entries().map_or(true, <[_]>::is_empty) {
        return Err(workloads
            .error("the scenario has no named workload")
            .help("add a table such as [workload.NAME] with kind = \"permutation\" and size = \"1MB\""));
    }
    Error::limit(workloads.entries()?.len() as u64, MAX_WORKLOADS, "workloads")?;
    for ((name, table), index) in workloads.entries()?.iter().zip(0..) {
        table.entries()?;
        let (keys, build) = table.need("kind")?.read(word(KINDS))?;
        let has_transport = !keys.contains(&"dscp");
        table.allow(
            &[&["kind", "start"][..], keys, if has_transport { &["transport"] } else { &[] }].concat(),
        )?;
        let mut settings = root.section("transport");
        settings.merge(&table.section("transport"));
        let settings = transport::settings(&settings, &ground.idle, ground.is_lossless)?;
        let start = table.get("start", time)?.unwrap_or_default();
        let settings = if has_transport { settings } else { Vec::new() };
        plan.groups.push(Group { name: name.clone(), start, settings });

        let (first, rng) = (plan.flows.len(), Rng::with_seed(mix(mix(ground.seed) + index)));
        let (topology, directory) = (ground.idle.topology, ground.directory);
        build(&mut Workload { table, topology, directory, plan: &mut plan, notes, start, rng })
            .and_then(|()| check(&plan, first, ground))
            .map_err(|error| error.at(&table.place))?;
    }
    if plan.flows.is_empty()
        && plan.triggers.is_empty()
        && plan.streams.iter().all(|stream| stream.stop == Time::NEVER)
    {
        return Err(workloads.error("the scenario has no flow").help(
            "add one, raise a Poisson workload's `duration` or `load`, or give background traffic a `stop`",
        ));
    }
    Ok(plan)
}

/// Refuses the flows from `first` on if they are too much, or cannot reach their hosts.
fn check(plan: &Plan, first: usize, ground: &Ground<'_>) -> Result<()> {
    let settings = |group: u16| &plan.groups[usize::from(group)].settings[0].1;
    let packets = plan.flows.iter().map(|flow| flow.bytes.div_ceil(settings(flow.group).mtu.bytes().into()));
    Error::limit(packets.sum(), limits::PACKETS, "packets")?;
    let Idle { topology, routes, .. } = ground.idle;
    let flows = plan.flows[first..].iter().map(|flow| (flow.source, flow.destination, Some(flow.group)));
    for (from, to, group) in
        flows.chain(plan.streams.iter().map(|stream| (stream.source, stream.destination, None)))
    {
        let last = routes.path(topology, from, to).enumerate().last();
        let Some((switches, _)) = last.filter(|&(_, port)| topology.port(port).peer_node == to) else {
            return Err(Error::new(format!("no path leads from host {from} to host {to}"))
                .help("join them by switches; hosts do not forward"));
        };
        if ground.routed
            && switches > 1
            && group.is_some_and(|group| settings(group).protocol == Protocol::RoceV1)
        {
            return Err(Error::new(format!(
                "RoCEv1 does not route, and hosts {from} and {to} are in different L2 domains"
            ))
            .help("set `routed = false` in [fabric] to make it one domain, or use rocev2"));
        }
    }
    Ok(())
}

impl Workload<'_> {
    fn size(&self) -> Result<u64> {
        self.table.need("size")?.read(flow_size)
    }

    /// The hosts that take part: by default, all.
    fn hosts(&self) -> Result<Vec<NodeId>> {
        let Some(node) = self.table.child("hosts") else { return Ok(self.topology.hosts.clone()) };
        let hosts = values::hosts(node, self.topology)?;
        if hosts.len() < 2 || hosts.iter().collect::<std::collections::HashSet<_>>().len() < hosts.len() {
            return Err(node.error("`hosts` must name at least two hosts, each once"));
        }
        Ok(hosts)
    }

    /// The hosts of each of several collectives that run side by side: `group` hosts each, `stride` apart.
    fn teams(&self) -> Result<Vec<Vec<NodeId>>> {
        let hosts = self.hosts()?;
        let all = hosts.len() as u64;
        let stride = self.table.get("stride", count(1..=all / 2))?.unwrap_or(1) as usize;
        let size =
            self.table.get("group", count(2..=all))?.map_or(hosts.len() / stride, |size| size as usize);
        if !hosts.len().is_multiple_of(size * stride) {
            return Err(Error::new(format!(
                "{all} hosts do not divide into groups of {size} that are {stride} apart"
            )));
        }
        let blocks = hosts.chunks(size * stride);
        Ok(blocks
            .flat_map(|block| {
                (0..stride).map(|first| block[first..].iter().step_by(stride).copied().collect())
            })
            .collect())
    }

    /// `from` and `to`, matched one to one. A single host on either side goes with all of the other.
    fn pairs(&self) -> Result<Vec<(NodeId, NodeId)>> {
        let [from, to] = ["from", "to"].map(|key| values::hosts(self.table.need(key)?, self.topology));
        let (from, to) = (from?, to?);
        if from.len() != to.len() && from.len().min(to.len()) > 1 {
            return Err(Error::new(format!("`from` names {} hosts, and `to` {}", from.len(), to.len()))
                .help("name as many in each, or just one in either"));
        }
        let pair = |index| (from[index % from.len()], to[index % to.len()]);
        let pairs = (0..from.len().max(to.len())).map(pair);
        pairs.map(|(from, to)| import::listed_flow(from, to, 1, None).map(|_| (from, to))).collect()
    }
}

fn flows(workload: &mut Workload<'_>) -> Result<()> {
    let Some(file) = workload.table.child("file") else {
        return workload.plan.pairs(&workload.pairs()?, workload.size()?, workload.start);
    };
    workload.table.allow(&["kind", "file", "transport"])?;
    let text = file.read(|name| Text::read(&workload.directory.join(name)))?;
    let plan = &mut *workload.plan;
    import::flows(&text, workload.topology, plan, workload.notes)?;
    let group = plan.group();
    let starts = plan.flows.iter().filter(|flow| flow.group == group).filter_map(|flow| flow.start);
    plan.groups[usize::from(group)].start = starts.min().ok_or_else(|| {
        Error::new("the file lists no flow with a start time")
            .help("at least one must start by itself")
            .at(&text.name)
    })?;
    Ok(())
}

fn permutation(workload: &mut Workload<'_>) -> Result<()> {
    workload.plan.permutation(&workload.hosts()?, workload.size()?, workload.start, &mut workload.rng)
}

fn incast(workload: &mut Workload<'_>) -> Result<()> {
    let (table, topology) = (workload.table, workload.topology);
    let to = table
        .get("to", |text| topology.host(count(0..=u32::MAX.into())(text)?))?
        .unwrap_or(topology.hosts[0]);
    let mut from =
        table.child("from").map_or(Ok(topology.hosts.clone()), |node| values::hosts(node, topology))?;
    from.retain(|&host| host != to);
    if from.is_empty() {
        return Err(Error::new("the incast has no sender"));
    }
    if let Some(senders) = table.get("senders", count(1..=from.len() as u64))? {
        workload.rng.shuffle(&mut from);
        from.truncate(senders as usize);
    }
    let pairs: Vec<_> = from.into_iter().map(|from| (from, to)).collect();
    workload.plan.pairs(&pairs, workload.size()?, workload.start)
}

fn all_to_all(workload: &mut Workload<'_>) -> Result<()> {
    let size = workload.size()?;
    workload.teams()?.iter().try_for_each(|hosts| workload.plan.all_to_all(hosts, size, workload.start))
}

fn all_reduce(workload: &mut Workload<'_>) -> Result<()> {
    let size = workload.size()?;
    workload.teams()?.iter().try_for_each(|hosts| workload.plan.all_reduce(hosts, size, workload.start))
}

fn poisson(workload: &mut Workload<'_>) -> Result<()> {
    let table = workload.table;
    let sizes = match (table.child("sizes"), table.child("size")) {
        (Some(_), Some(size)) => return Err(size.error("give `size` or `sizes`, not both")),
        (None, _) => Sizes::fixed(workload.size()?),
        (Some(list @ Node { value: Value::List(points), .. }), None) => {
            let mut sizes = Sizes::default();
            for point in points {
                let [bytes, part] = point.items() else {
                    return Err(
                        point.error("a point is a size and a cumulative share, as in [\"10KB\", \"15%\"]")
                    );
                };
                let (bytes, part) =
                    (bytes.read(|text| parse_size(text).map_err(Error::new))?, part.read(share)?);
                sizes.push(bytes as f64, part).map_err(|error| error.at(&point.place))?;
            }
            sizes.finish().map_err(|error| error.at(&list.place))?
        }
        (Some(file), None) => file.read(|name| hpcc::sizes(&Text::read(&workload.directory.join(name))?))?,
    };
    let load = table.need("load")?.read(|text| match share(text)? {
        0.0 => Err(Error::new("the load must be above zero")),
        load => Ok(load),
    })?;
    let (hosts, when) = (workload.hosts()?, (workload.start, table.need("duration")?.read(time)?));
    workload.plan.poisson((workload.topology, &hosts), (&sizes, load), when, &mut workload.rng)
}

fn llm(workload: &mut Workload<'_>) -> Result<()> {
    let (table, hosts) = (workload.table, workload.hosts()?);
    let degree = |key| Ok(table.get(key, count(1..=limits::NODES))?.map(|degree| degree as usize));
    let (stages, experts) =
        (degree("pipeline-parallel")?.unwrap_or(1), degree("expert-parallel")?.unwrap_or(1));
    let replicas = degree("data-parallel")?.unwrap_or((hosts.len() / stages).max(1));
    if replicas * stages > hosts.len() {
        return Err(Error::new(format!(
            "{replicas} replicas of {stages} stages need more than {} hosts",
            hosts.len()
        )));
    }
    if !replicas.is_multiple_of(experts) {
        return Err(Error::new(format!(
            "`expert-parallel` ({experts}) must divide `data-parallel` ({replicas})"
        )));
    }
    let size = |key, degree| {
        if degree > 1 {
            table.need(key)?.read(flow_size)
        } else {
            Ok(table.get(key, flow_size)?.unwrap_or(0))
        }
    };
    let forward = table.need("forward")?.read(time)?;
    let step = TrainingStep {
        replicas,
        stages,
        experts,
        microbatches: degree("microbatches")?.unwrap_or(1),
        forward,
        backward: table.get("backward", time)?.unwrap_or(forward.times(2)),
        activations: size("activations", stages)?,
        tokens: size("tokens", experts)?,
        gradients: size("gradients", replicas)?,
    };
    workload.plan.training_step(&hosts, step, workload.start)
}

fn background(workload: &mut Workload<'_>) -> Result<()> {
    let table = workload.table;
    for (source, destination) in workload.pairs()? {
        workload.plan.streams.push(Stream {
            source,
            destination,
            speed: table.need("rate")?.read(speed)?,
            payload: table.get("payload", count(1..=4096))?.unwrap_or(BACKGROUND_PAYLOAD) as u16,
            dscp: table.get("dscp", count(0..=63))?.unwrap_or(0) as u8,
            start: workload.start,
            stop: table.get("stop", time)?.unwrap_or(Time::NEVER),
            group: workload.plan.group(),
        });
    }
    Ok(())
}
