//! The topologies, flow lists and size distributions of HPCC's simulator, and ConWeave's flow lists.
//!
//! Each file counts its rows first. What follows the counted ones is not read, as HPCC's own samples need.

use super::listed_flow;
use super::text::{Row, Text, number, whole};
use crate::error::{Error, Result};
use crate::limits;
use crate::scenario::values;
use crate::time::Time;
use crate::topology::{Cable, Link, NodeId, Topology};
use crate::workload::{Flow, Plan, Sizes};

fn next_row<'a>(
    rows: &mut impl Iterator<Item = Row<'a>>,
    text: &Text,
    missing: impl Fn() -> String,
) -> Result<Row<'a>> {
    rows.next().ok_or_else(|| {
        Error::new(format!("the file ends {}", missing()))
            .help("correct the count on its first line, or add what is missing")
            .at(&text.name)
    })
}

pub fn topology(text: &Text) -> Result<Topology> {
    let mut rows = text.rows();
    let header = next_row(&mut rows, text, || "before its first line".into())?;
    let [nodes, switches, count] = header.read(|words| {
        let &[nodes, switches, links] = words else {
            return Err(header.is_not("the numbers of nodes, switches and links, as in `66 1 65`"));
        };
        let counts = [whole(nodes, "a count")?, whole(switches, "a count")?, whole(links, "a count")?];
        Error::limit(counts[0].max(counts[1]), limits::NODES, "hosts and switches")?;
        Error::limit(counts[2], limits::LINKS, "links").map(|()| counts)
    })?;
    let node = |word: &str| match whole(word, "a node's number")? {
        id if id < nodes => Ok(id as NodeId),
        id => Err(Error::new(format!("there is no node {id}"))
            .help(format!("the first line says that there are {nodes}, numbered from 0"))),
    };

    let (mut is_switch, mut named) = (vec![false; nodes as usize], 0);
    while named < switches {
        let row = next_row(&mut rows, text, || format!("after {named} of its {switches} switches"))?;
        row.read(|words| {
            named += words.len() as u64;
            if named > switches {
                return Err(
                    row.is_not(&format!("the numbers of {switches} switches, as the first line says"))
                );
            }
            words.iter().try_for_each(|word| {
                match std::mem::replace(&mut is_switch[usize::from(node(word)?)], true) {
                    true => Err(Error::new(format!("switch {word} is listed twice"))),
                    false => Ok(()),
                }
            })
        })?;
    }

    let mut links = Vec::new();
    for read in 0..count {
        let row = next_row(&mut rows, text, || format!("after {read} of its {count} links"))?;
        links.push(row.read(|words| {
            let [a, b, rate, delay, loss] = &with_units_joined(words)[..] else {
                return Err(row.is_not("`node node rate delay error_rate`, as in `0 1 100Gbps 0.001ms 0`"));
            };
            let ends = [node(a)?, node(b)?];
            if ends[0] == ends[1] {
                return Err(Error::new(format!("a link joins node {a} to itself")));
            }
            let cable = Cable {
                speed: values::speed(rate)?,
                delay: values::time(delay)?,
                loss: values::share(loss)?,
            };
            Ok(Link { ends, cable })
        })?);
    }
    Topology::new(is_switch, &links, Vec::new()).map_err(|error| error.at(&text.name))
}

/// Makes one word of `100 Gbps`.
fn with_units_joined(words: &[&str]) -> Vec<String> {
    let mut joined = Vec::<String>::new();
    for word in words {
        match joined.last_mut().filter(|_| word.starts_with(|c: char| c.is_alphabetic() || c == '%')) {
            Some(number) => number.push_str(word),
            None => joined.push((*word).to_owned()),
        }
    }
    joined
}

pub fn flows(text: &Text, topology: &Topology, plan: &mut Plan, notes: &mut Vec<String>) -> Result<()> {
    let mut rows = text.rows();
    let header = next_row(&mut rows, text, || "before its first line".into())?;
    let count = header.read(|words| match words {
        [count] => {
            whole(count, "a count of flows").and_then(|count| plan.expect_flows(count).map(|()| count))
        }
        _ => Err(header.is_not("the number of flows, or htsim's `Nodes N`")),
    })?;
    let mut columns = None;
    for read in 0..count {
        let row = next_row(&mut rows, text, || format!("after {read} of its {count} flows"))?;
        let flow = row.read(|words| {
            // A row that lacks a column must not pass for one of the other format.
            let (source, destination, priority, port, bytes, start) =
                match (words, *columns.get_or_insert(words.len())) {
                    (&[a, b, priority, port, bytes, start], 6) => (a, b, priority, port, bytes, start),
                    (&[a, b, priority, bytes, start], 5) => (a, b, priority, "100", bytes, start),
                    (_, 5) => {
                        return Err(row.is_not("`src dst priority bytes start_seconds`, as in the first row"));
                    }
                    _ => return Err(row.is_not("`src dst priority dport bytes start_seconds`")),
                };
            let host = |word| topology.host(whole(word, "a host's number")?);
            let start = Time::from_nanos((number(start, "a time in seconds")? * 1e9).round() as u64);
            let flow = listed_flow(
                host(source)?,
                host(destination)?,
                whole(bytes, "a size in bytes")?,
                Some(start),
            )?;
            let priority = values::count(0..=7)(&whole(priority, "a priority")?.to_string())? as u8;
            let port = values::count(0..=65_535)(&whole(port, "a port")?.to_string())? as u16;
            Ok(Flow { priority: Some(priority), port, ..flow })
        })?;
        plan.add(flow);
    }
    if let Some(row) = rows.next().filter(|row| row.text.starts_with(|c: char| c.is_ascii_digit())) {
        notes.push(format!("{}: not read from here on, as the first line counts {count} flows", row.place()));
    }
    Ok(())
}

pub fn sizes(text: &Text) -> Result<Sizes> {
    let mut sizes = Sizes::default();
    for row in text.rows() {
        let words = row.text.split(|c: char| c.is_whitespace() || c == ',' || c == ';');
        let &[bytes, share] = &words.filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] else {
            return Err(row.is_not("`bytes percent`, as in `10000 15`"));
        };
        let share = share.trim_end_matches('%');
        row.read(|_| sizes.push(number(bytes, "a size in bytes")?, number(share, "a percentage")?))?;
    }
    sizes.finish().map_err(|error| error.at(&text.name))
}
