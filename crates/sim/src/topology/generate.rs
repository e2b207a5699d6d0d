//! The topologies that are made from a few numbers.

use super::{Cable, Link, NodeId, Topology};
use crate::error::{Error, Result};
use crate::limits;

/// The links of a generated topology.
#[derive(Clone, Copy, Debug)]
pub struct Cabling {
    pub host: Cable,
    /// Between two switches.
    pub uplink: Cable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    Star { hosts: usize },
    LeafSpine { leaves: usize, spines: usize, hosts_per_leaf: usize },
    FatTree { k: usize },
}

impl Shape {
    /// Reads `star:N`, `leaf-spine:LxSxH` or `fat-tree:K`. Any other name is not a shape, but may be a file.
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let text = text.to_ascii_lowercase();
        let (name, numbers) = text.split_once(':').unwrap_or((&text, ""));
        let numbers: Option<Vec<usize>> = numbers
            .split('x')
            .map(|number| number.trim().parse::<u32>().ok().filter(|&n| n > 0).map(|n| n as usize))
            .collect();
        let help = match (name.replace(['-', '_', ' '], "").as_str(), numbers.as_deref()) {
            ("star", Some(&[hosts])) => return Ok(Some(Self::Star { hosts })),
            ("leafspine", Some(&[leaves, spines, hosts_per_leaf])) => {
                return Ok(Some(Self::LeafSpine { leaves, spines, hosts_per_leaf }));
            }
            ("fattree", Some(&[k])) if k.is_multiple_of(2) => return Ok(Some(Self::FatTree { k })),
            ("star", _) => "write `star:HOSTS`, as in `star:16`",
            ("leafspine", _) => "write `leaf-spine:LEAVESxSPINESxHOSTS_PER_LEAF`, as in `leaf-spine:4x8x8`",
            ("fattree", _) => "write `fat-tree:K` with an even K; `fat-tree:8` has 128 hosts",
            _ => return Ok(None),
        };
        Err(Error::new(format!("`{text}` is not a topology")).help(help))
    }

    /// The name and the number of each kind of node, hosts first, and the links between switches.
    fn census(self) -> (Vec<(&'static str, usize)>, usize) {
        match self {
            Self::Star { hosts } => (vec![("host", hosts), ("switch", 1)], 0),
            Self::LeafSpine { leaves, spines, hosts_per_leaf } => (
                vec![("host", leaves * hosts_per_leaf), ("leaf", leaves), ("spine", spines)],
                leaves * spines,
            ),
            Self::FatTree { k } => {
                let hosts = (k * k / 4).saturating_mul(k);
                let tiers =
                    vec![("host", hosts), ("leaf", k * k / 2), ("spine", k * k / 2), ("core", k * k / 4)];
                (tiers, hosts.saturating_mul(2))
            }
        }
    }

    pub fn build(self, cabling: Cabling) -> Result<Topology> {
        let (tiers, uplinks) = self.census();
        let mut names = Vec::new();
        let mut nodes = 0usize;
        for &(name, count) in &tiers {
            names.push((name, nodes));
            nodes = nodes.saturating_add(count);
        }
        let hosts = tiers[0].1;
        Error::limit(nodes as u64, limits::NODES, "hosts and switches")?;
        Error::limit((hosts + uplinks) as u64, limits::LINKS, "links")?;

        let mut links = Vec::with_capacity(hosts + uplinks);
        let mut join = |tier: usize, lower: usize, upper: usize| {
            let ends = [names[tier].1 + lower, names[tier + 1].1 + upper].map(|node| node as NodeId);
            links.push(Link { ends, cable: if tier == 0 { cabling.host } else { cabling.uplink } });
        };
        let hosts_per_switch = hosts / tiers[1].1;
        (0..hosts).for_each(|host| join(0, host, host / hosts_per_switch));
        match self {
            Self::Star { .. } => {}
            Self::LeafSpine { leaves, spines, .. } => {
                (0..leaves * spines).for_each(|link| join(1, link / spines, link % spines));
            }
            Self::FatTree { k } => {
                let half = k / 2;
                for (switch, uplink) in (0..k * half * half).map(|link| (link / half, link % half)) {
                    join(1, switch, switch / half * half + uplink);
                    join(2, switch, switch % half * half + uplink);
                }
            }
        }
        Topology::new((0..nodes).map(|node| node >= hosts).collect(), &links, names)
    }
}
