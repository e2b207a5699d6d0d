//! The comparison tables, as text that the terminal and the web page both lay out.

use super::{Outcome, Report, Run, Workload};

/// Rows of cells under a title.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Table {
    /// What it is about.
    pub title: String,
    /// The name of each column.
    pub header: Vec<String>,
    /// How many of the first columns name the run. The rest are figures.
    pub labels: usize,
    /// One for each run.
    pub rows: Vec<Vec<String>>,
}

/// Three significant digits, or more for a whole number.
pub fn figure(value: f64) -> String {
    let decimals =
        if value == 0.0 { 0 } else { (2.0 - value.abs().log10().floor()).clamp(0.0, 6.0) as usize };
    format!("{value:.decimals$}")
}

/// The size and the name of the unit that suits a time.
pub fn time_unit(nanos: f64) -> (f64, &'static str) {
    [(1e9, "s"), (1e6, "ms")].into_iter().find(|(size, _)| nanos >= *size).unwrap_or((1e3, "us"))
}

pub fn time(nanos: f64) -> String {
    let (size, unit) = time_unit(nanos);
    if nanos == 0.0 { "0".into() } else { format!("{} {unit}", figure(nanos / size)) }
}

fn workload_row(workload: &Workload) -> Vec<String> {
    let absent = if workload.unfinished > 0 { "unfinished" } else { "-" };
    let or_absent = |value: Option<f64>, show: &dyn Fn(f64) -> String| value.map_or(absent.into(), show);
    let ratio = |ratio| format!("{ratio:.2}");
    let counter = |name| workload.counters.get(name).copied().unwrap_or_default().to_string();
    let over_ideal = workload.completion_ns.zip(workload.ideal_ns).filter(|(_, ideal)| *ideal > 0.0);
    vec![
        or_absent(workload.completion_ns, &time),
        or_absent(over_ideal.map(|(time, ideal)| time / ideal), &ratio),
        or_absent(workload.fct_ns.p50, &time),
        or_absent(workload.fct_ns.p99, &time),
        or_absent(workload.slowdown.p50, &ratio),
        or_absent(workload.slowdown.p99, &ratio),
        figure(workload.goodput_gbps),
        counter("packets_retransmitted"),
        counter("timeouts"),
    ]
}

fn fabric_row(run: &Run) -> Vec<String> {
    let packets = &run.packets;
    let counts = [packets.sent, packets.drops.total(), packets.trimmed, packets.marked];
    let others = [
        time(run.paused_ns),
        format!("{} kB", figure(f64::from(run.peak_queue_bytes) / 1e3)),
        run.uplink_imbalance.map_or("-".into(), |ratio| format!("{ratio:.2}")),
    ];
    counts.iter().map(u64::to_string).chain(others).collect()
}

impl Report {
    /// The names of the workloads, in the order that they first appear.
    pub(super) fn workload_names(&self) -> Vec<&str> {
        distinct(self.runs.iter().flat_map(|run| &run.workloads).map(|workload| workload.name.as_str()))
    }

    /// A table for each workload, and one for the fabric.
    pub fn tables(&self) -> Vec<Table> {
        const WORKLOAD: [&str; 9] = [
            "completion",
            "x ideal",
            "FCT p50",
            "FCT p99",
            "slowdown p50",
            "slowdown p99",
            "goodput Gbit/s",
            "resent",
            "timeouts",
        ];
        const FABRIC: [&str; 7] =
            ["packets", "dropped", "trimmed", "ECN marks", "pause time", "peak queue", "uplink imbalance"];
        let mut tables = Vec::new();
        for name in self.workload_names() {
            let title = match distinct(self.runs.iter().filter_map(|run| Some(run.workload(name)?.flows)))[..]
            {
                [1] => format!("{name}: 1 flow"),
                [flows] if flows > 1 => format!("{name}: {flows} flows"),
                _ => name.to_owned(),
            };
            tables.push(self.table(title, &WORKLOAD, |run| run.workload(name).map(workload_row)));
        }
        tables.push(self.table("fabric".into(), &FABRIC, |run| Some(fabric_row(run))));
        tables
    }

    fn table(&self, title: String, columns: &[&str], row: impl Fn(&Run) -> Option<Vec<String>>) -> Table {
        let has_variants = self.runs.iter().any(|run| !run.variant.is_empty());
        let parameters = self.runs.iter().take(1).flat_map(|run| &run.parameters);
        let names = parameters.map(|parameter| parameter.name()).chain(has_variants.then_some("variant"));
        let header: Vec<_> = names.chain(columns.iter().copied()).map(str::to_owned).collect();
        let rows = self.runs.iter().filter_map(|run| {
            let values = run.parameters.iter().map(|parameter| parameter.value.clone());
            Some(values.chain(has_variants.then(|| run.variant.clone())).chain(row(run)?).collect())
        });
        Table { title, labels: header.len() - columns.len(), header, rows: rows.collect() }
    }

    /// A sentence for each thing that the tables alone would not make plain: unfinished flows, deadlocks, and
    /// drops from a lossless class.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for run in &self.runs {
            let label = Some(run.label())
                .filter(|label| !label.is_empty())
                .map_or(String::new(), |label| label + ": ");
            if let Some(deadlock) = &run.deadlock {
                let cycle: Vec<_> =
                    deadlock.cycle.iter().chain(deadlock.cycle.first()).map(String::as_str).collect();
                let (class, time) = (deadlock.class, time(deadlock.found_at_ns));
                warnings.push(format!("{label}TC{class} is deadlocked by {time}: {}", cycle.join(" -> ")));
            }
            for workload in run.workloads.iter().filter(|workload| workload.unfinished > 0) {
                let cause = match run.outcome {
                    _ if workload.failed > 0 => format!("the QPs of {} gave up", workload.failed),
                    Outcome::TimeLimit => "the time limit came first".into(),
                    Outcome::Interrupted => {
                        format!("the run was interrupted after {}", time(run.simulated_ns))
                    }
                    Outcome::Deadlock => "the fabric deadlocked".into(),
                    _ => "what they wait for never came".into(),
                };
                let Workload { unfinished, flows, name, .. } = workload;
                warnings.push(format!(
                    "{label}{unfinished} of the {flows} flows of `{name}` did not finish: {cause}"
                ));
            }
            if let drops @ 1.. = run.packets.drops.headroom {
                warnings.push(format!("{label}{drops} lossless packets were dropped for want of headroom"));
            }
        }
        if self.runs_skipped > 0 {
            warnings.push(format!("{} runs were not started", self.runs_skipped));
        }
        warnings
    }
}

impl Run {
    /// The workload with this name.
    pub fn workload(&self, name: &str) -> Option<&Workload> {
        self.workloads.iter().find(|workload| workload.name == name)
    }
}

/// The items, each once, in the order that they first appear.
pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut seen = Vec::new();
    for item in items {
        if !seen.contains(&item) {
            seen.push(item);
        }
    }
    seen
}
