//! The `[fabric]`, `[link.NAME]` and `[switch]` tables.

use std::path::Path;

use super::document::{Node, Value};
use super::values::{self, boolean, buffer_size, count, factor, share, speed, time, word};
use crate::error::Result;
use crate::fabric::config::{
    Class, FabricConfig, FlowControl, LinkChange, Marking, Routing, SwitchConfig, Trust,
};
use crate::fabric::packet::Framing;
use crate::import::{Text, hpcc};
use crate::time::{Speed, Time};
use crate::topology::{Cable, Cabling, Shape, Topology};

const CABLE_KEYS: [&str; 5] = ["rate", "delay", "loss", "uplink-rate", "uplink-delay"];
const CLASS_KEYS: [&str; 8] = ["tc0", "tc1", "tc2", "tc3", "tc4", "tc5", "tc6", "tc7"];
const ROUTINGS: &[(&str, Routing)] =
    &[("ecmp", Routing::Ecmp), ("spray", Routing::Spray), ("adaptive", Routing::Adaptive)];
const FLOW_CONTROLS: &[(&str, FlowControl)] = &[
    ("none", FlowControl::None),
    ("pfc", FlowControl::Pfc),
    ("pause", FlowControl::Pause),
    ("credits", FlowControl::Credits),
];
const MARKINGS: &[(&str, Option<Marking>)] = &[
    ("auto", None),
    ("off", Some(Marking::OFF)),
    ("dcqcn", Some(Marking::DCQCN)),
    ("hpcc", Some(Marking::HPCC)),
];

pub fn topology(fabric: &Node, directory: &Path) -> Result<Topology> {
    fabric.allow(&[&["topology", "routing", "routed", "reroute"], &CABLE_KEYS[..]].concat())?;
    let host = Cable {
        speed: fabric.get("rate", speed)?.unwrap_or(Speed::new(100e9)),
        delay: fabric.get("delay", time)?.unwrap_or(Time::from_micros(1)),
        loss: fabric.get("loss", share)?.unwrap_or(0.0),
    };
    let uplink = Cable {
        speed: fabric.get("uplink-rate", speed)?.unwrap_or(host.speed),
        delay: fabric.get("uplink-delay", time)?.unwrap_or(host.delay),
        ..host
    };
    fabric.need("topology")?.read(|name| {
        if let Some(shape) = Shape::parse(name)? {
            return shape.build(Cabling { host, uplink });
        }
        if let Some((key, node)) = CABLE_KEYS.iter().find_map(|key| Some((key, fabric.child(key)?))) {
            return Err(node
                .error(format!("`{key}` is for generated topologies, and a file gives its own"))
                .help("change the file, or change single links with a [link.NAME] table"));
        }
        let help = "a topology is star:HOSTS, leaf-spine:LEAVESxSPINESxHOSTS_PER_LEAF, fat-tree:K, or a file in HPCC's format";
        hpcc::topology(&Text::read(&directory.join(name)).map_err(|error| error.help(help))?)
    })
}

pub fn trust(root: &Node) -> Result<Trust> {
    Ok(root
        .section("switch")
        .get("trust", word(&[("l2", Trust::L2), ("l3", Trust::L3)]))?
        .unwrap_or(Trust::L3))
}

pub fn flow_control(root: &Node) -> Result<FlowControl> {
    Ok(root.section("switch").get("flow-control", word(FLOW_CONTROLS))?.unwrap_or(FlowControl::None))
}

/// What the switches' defaults follow.
pub struct Traffic {
    pub marking: Marking,
    /// The most payload in a packet.
    pub mtu: u32,
    /// The priorities that flow files name. Each gets a class like TC3.
    pub priorities: [bool; 8],
}

pub fn config(root: &Node, topology: &Topology, traffic: &Traffic) -> Result<FabricConfig> {
    let (fabric, links) = (root.section("fabric"), root.section("link"));
    let reroute =
        |text: &str| if text.eq_ignore_ascii_case("never") { Ok(None) } else { time(text).map(Some) };
    Ok(FabricConfig {
        routing: fabric.get("routing", word(ROUTINGS))?.unwrap_or(Routing::Ecmp),
        routed: fabric.get("routed", boolean)?.unwrap_or(true),
        reroute: fabric.get("reroute", reroute)?.flatten(),
        changes: links.entries()?.iter().map(|(_, link)| change(link, topology)).collect::<Result<_>>()?,
        switch: switch(root, traffic)?,
        max_frame: Framing::max_size(traffic.mtu),
    })
}

fn change(link: &Node, topology: &Topology) -> Result<LinkChange> {
    link.allow(&["between", "at", "state", "rate", "loss"])?;
    let ports = link.need("between")?.items().iter().map(|ends| ends.read(|ends| topology.find_link(ends)));
    let change = LinkChange {
        at: link.get("at", time)?.unwrap_or_default(),
        ports: ports.collect::<Result<Vec<_>>>()?.concat(),
        up: link.get("state", word(&[("up", true), ("down", false)]))?,
        speed: link.get("rate", speed)?,
        loss: link.get("loss", share)?,
    };
    if change.up.is_none() && change.speed.is_none() && change.loss.is_none() {
        return Err(link
            .error("nothing happens to this link")
            .help("give it a `state`, a `rate` or a `loss`"));
    }
    Ok(change)
}

fn switch(root: &Node, traffic: &Traffic) -> Result<SwitchConfig> {
    let switch = root.section("switch");
    let keys = ["flow-control", "ecn", "trimming", "trust", "buffer", "lossless-share", "lossy-alpha"];
    let more = ["lossless-alpha", "queue-limit", "xoff", "headroom", "credits"];
    switch.allow(&[&keys[..], &more, &CLASS_KEYS].concat())?;
    let frame = u32::from(Framing::max_size(traffic.mtu));
    let credits = switch.get("credits", |text| match buffer_size(text)? {
        bytes if bytes < frame => Err(crate::Error::new(format!("`{text}` of credit cannot hold one frame"))
            .help(format!("give at least {frame} bytes"))),
        bytes => Ok(bytes),
    })?;
    Ok(SwitchConfig {
        buffer: switch.get("buffer", buffer_size)?.map(u64::from),
        lossless_share: switch.get("lossless-share", share)?.unwrap_or(0.75),
        lossy_alpha: switch.get("lossy-alpha", factor)?.unwrap_or(1.0),
        lossless_alpha: switch.get("lossless-alpha", factor)?.unwrap_or(0.125),
        queue_limit: switch.get("queue-limit", buffer_size)?.unwrap_or(u32::MAX),
        xoff: switch.get("xoff", buffer_size)?.unwrap_or(u32::MAX),
        headroom: switch.get("headroom", buffer_size)?,
        credits,
        flow_control: flow_control(root)?,
        trust: trust(root)?,
        marking: switch.child("ecn").map(marking).transpose()?.flatten().unwrap_or(traffic.marking),
        trimming: switch.get("trimming", boolean)?.unwrap_or(false),
        classes: classes(&switch, traffic.priorities)?,
    })
}

fn marking(ecn: &Node) -> Result<Option<Marking>> {
    if !matches!(ecn.value, Value::Table(_)) {
        return ecn.read(word(MARKINGS));
    }
    ecn.allow(&["min", "max", "probability"])?;
    let (min, max) = (ecn.need("min")?.read(buffer_size)?, ecn.need("max")?.read(buffer_size)?);
    if min > max {
        return Err(ecn.error("ECN's `min` is above its `max`"));
    }
    Ok(Some(Marking { min, max, probability: ecn.get("probability", share)?.unwrap_or(1.0), per_rate: None }))
}

fn classes(switch: &Node, priorities: [bool; 8]) -> Result<Vec<Class>> {
    let mut classes = Vec::new();
    let mut claims = Vec::new();
    for (key, number) in CLASS_KEYS.into_iter().zip(0u8..) {
        let listed = priorities[usize::from(number)];
        if switch.child(key).is_none() && !listed && ![0, 3, 6].contains(&number) {
            continue;
        }
        let table = switch.section(key);
        table.allow(&["dscp", "weight", "strict", "lossless"])?;
        let weight = table.get("weight", count(1..=1000))?;
        let strict = table.get("strict", boolean)?.unwrap_or(number == 6 && weight.is_none());
        if strict && weight.is_some() {
            return Err(table.error("a strict class has no weight").help("remove `weight` or `strict`"));
        }
        for item in table.child("dscp").map_or(&[][..], Node::items) {
            let dscp = item.read(values::count(0..=63))? as u8;
            if let Some((_, other)) = claims.iter().find(|(claimed, _)| *claimed == dscp) {
                return Err(item.error(format!("DSCP {dscp} already belongs to TC{other}")));
            }
            claims.push((dscp, number));
        }
        let lossless = table.get("lossless", boolean)?.unwrap_or(number == 3 || listed);
        let dscps = (number * 8..number * 8 + 8).collect();
        classes.push(Class {
            number,
            dscps,
            weight: (!strict).then(|| weight.unwrap_or(1) as u32),
            lossless,
        });
    }
    for class in &mut classes {
        class.dscps.retain(|dscp| claims.iter().all(|(claimed, _)| claimed != dscp));
        class.dscps.extend(claims.iter().filter(|(_, number)| *number == class.number).map(|(dscp, _)| dscp));
    }
    Ok(classes)
}
