//! Other simulators' files, read as they are.

pub mod hpcc;
mod htsim;
mod text;

pub use text::Text;

use crate::error::{Error, Result};
use crate::limits;
use crate::time::Time;
use crate::topology::{NodeId, Topology};
use crate::workload::{Flow, Plan};

/// Adds the flows of an HPCC or ConWeave list, or of an htsim matrix. What it leaves unused goes in `notes`.
pub fn flows(text: &Text, topology: &Topology, plan: &mut Plan, notes: &mut Vec<String>) -> Result<()> {
    let mut rows = text.rows();
    let Some(first) = rows.next() else {
        return Err(Error::new("the file lists no flows").at(&text.name));
    };
    let is_matrix =
        ["nodes", "connections", "trigger", "failures"].iter().any(|word| first.text.starts_with(word));
    if is_matrix || first.text.contains("->") {
        htsim::matrix(text, topology, plan, notes)
    } else {
        hpcc::flows(text, topology, plan, notes)
    }
}

/// A flow that a file or a scenario lists, once it is seen to make sense.
pub fn listed_flow(source: NodeId, destination: NodeId, bytes: u64, start: Option<Time>) -> Result<Flow> {
    if source == destination {
        return Err(Error::new(format!("a flow goes from host {source} to itself"))
            .help("such a flow never enters the fabric; remove it"));
    }
    if bytes == 0 {
        return Err(
            Error::new("a flow has no bytes").help("give it a size; flows without end are not supported")
        );
    }
    Error::limit(bytes, limits::FLOW_BYTES, "bytes in one flow")?;
    Error::limit(start.unwrap_or_default().seconds() as u64, limits::TIME.seconds() as u64, "seconds")?;
    Ok(Flow::new(source, destination, bytes, start))
}
