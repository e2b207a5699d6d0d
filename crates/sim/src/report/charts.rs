//! Which charts a report has, and what goes in them.

use super::plot::{self, Line, Scale};
use super::table::{distinct, time_unit};
use super::{Parameter, Quantity, Report, Run, Workload};

/// The most lines or bars that one chart can show and still be read.
const MAX_LINES: usize = 24;
/// The most points of a sweep that get charts of their own.
const MAX_POINTS: usize = 32;

/// A picture.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Chart {
    /// A name fit for a file, such as `summary` or `queue-2`, where 2 counts the points of the sweep.
    pub name: String,
    /// The point of the sweep that it is about. It is empty for the summary, and without a sweep.
    pub point: String,
    /// An SVG document.
    pub svg: String,
}

impl Quantity {
    pub const NAMES: &[(&str, Self)] = &[
        ("completion", Self::Completion),
        ("goodput", Self::Goodput),
        ("fct-mean", Self::MeanFct),
        ("fct-p99", Self::TailFct),
        ("slowdown-mean", Self::MeanSlowdown),
        ("slowdown-p99", Self::TailSlowdown),
    ];

    fn title(self) -> &'static str {
        match self {
            Self::Completion => "completion time",
            Self::Goodput => "goodput",
            Self::MeanFct => "mean flow completion time",
            Self::TailFct => "99th-percentile flow completion time",
            Self::MeanSlowdown => "mean slowdown",
            Self::TailSlowdown => "99th-percentile slowdown",
        }
    }

    fn of(self, workload: &Workload) -> Option<f64> {
        match self {
            Self::Completion => workload.completion_ns,
            Self::Goodput => Some(workload.goodput_gbps),
            Self::MeanFct => workload.fct_ns.mean,
            Self::TailFct => workload.fct_ns.p99,
            Self::MeanSlowdown => workload.slowdown.mean,
            Self::TailSlowdown => workload.slowdown.p99,
        }
    }

    fn unit(self, most: f64) -> (f64, &'static str) {
        match self {
            Self::Goodput => (1.0, "Gbit/s"),
            Self::MeanSlowdown | Self::TailSlowdown => (1.0, "times ideal"),
            _ => time_unit(most),
        }
    }
}

/// A run's parameters but for its seed, which the summary averages over.
fn axes(run: &Run) -> Vec<&Parameter> {
    run.parameters.iter().filter(|parameter| !parameter.key.eq_ignore_ascii_case("seed")).collect()
}

fn describe(parameters: &[&Parameter]) -> Vec<String> {
    parameters.iter().map(|parameter| format!("{} {}", parameter.name(), parameter.value)).collect()
}

impl Report {
    /// The summary; and for each point of the sweep each workload's completion times and throughput, the queues
    /// and the load of the links. Of several seeds, those show the first.
    pub fn charts(&self) -> Vec<Chart> {
        let mut charts = vec![Chart { name: "summary".into(), point: String::new(), svg: self.summary() }];
        let points = distinct(self.runs.iter().map(axes));
        for (point, number) in points.iter().take(MAX_POINTS).zip(1..) {
            let first = self.runs.iter().find(|run| axes(run) == *point).map(|run| &run.parameters);
            let runs: Vec<_> =
                self.runs.iter().filter(|run| Some(&run.parameters) == first).take(MAX_LINES).collect();
            let mut add = |name: &str, svg| {
                let name = name.replace(|c: char| !c.is_ascii_alphanumeric(), "-");
                let name = if points.len() > 1 { format!("{name}-{number}") } else { name };
                charts.push(Chart { name, point: describe(point).join(", "), svg });
            };
            for name in self.workload_names() {
                if runs.iter().any(|run| run.workload(name).is_some_and(|workload| workload.flows > 1)) {
                    add(&format!("fct-{name}"), completion_times(&runs, name));
                }
                let throughput = |run: &Run| {
                    let samples =
                        run.workload(name).into_iter().flat_map(|workload| &workload.throughput_gbps);
                    samples.map(|&gbps| gbps.into()).collect()
                };
                let title = format!("Throughput of {name}");
                add(&format!("throughput-{name}"), over_time(&title, "goodput (Gbit/s)", &runs, throughput));
            }
            let queue =
                |run: &Run| run.timeline.queue_bytes.iter().map(|&bytes| f64::from(bytes) / 1e3).collect();
            add("queue", over_time("The longest queue of any switch port", "queue (kB)", &runs, queue));
            add("links", link_load(&runs));
        }
        charts
    }

    /// Bars, or with a sweep lines along its first key.
    fn summary(&self) -> String {
        let quantity = self.headline.quantity;
        let value = |run: &Run| quantity.of(run.workload(&self.headline.workload)?);
        let (size, unit) = quantity.unit(self.runs.iter().filter_map(value).fold(0.0, f64::max));
        let series = |run: &Run| {
            let variant = Some(run.variant.clone()).filter(|name| !name.is_empty());
            variant
                .into_iter()
                .chain(describe(axes(run).get(1..).unwrap_or_default()))
                .collect::<Vec<_>>()
                .join(", ")
        };
        let step = |run: &Run| axes(run).first().map(|parameter| parameter.value.clone());
        let placed: Vec<_> = self.runs.iter().map(|run| (series(run), step(run), value(run))).collect();
        let mean = |name: &String, at: &Option<String>| {
            let values =
                placed.iter().filter(|(series, step, _)| series == name && step == at).map(|entry| entry.2);
            let values: Vec<_> = values.collect::<Option<_>>()?;
            (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64 / size)
        };
        let names = distinct(placed.iter().map(|entry| entry.0.clone())).into_iter().take(MAX_LINES);
        let Some(key) = self.runs.first().and_then(|run| axes(run).first().copied()) else {
            let bars: Vec<_> = names.map(|name| (name.clone(), mean(&name, &None))).collect();
            let of = if self.workload_names().len() > 1 {
                format!(" of {}", self.headline.workload)
            } else {
                String::new()
            };
            return plot::bars(&format!("{}: {}{of}", self.title, quantity.title()), unit, &bars);
        };
        let steps = distinct(placed.iter().map(|entry| entry.1.clone()));
        let line = |name| {
            let points =
                steps.iter().zip(0..).filter_map(|(at, index)| Some((f64::from(index), mean(&name, at)?)));
            Line { points: points.collect(), name }
        };
        let lines: Vec<_> = names.map(line).collect();
        let x = (key.name(), Scale::Steps(steps.into_iter().flatten().collect()));
        let scale =
            if quantity == Quantity::Goodput { Scale::Linear } else { scale_for(&lines, |point| point.1) };
        plot::lines(&self.title, x, (&format!("{} ({unit})", quantity.title()), scale), &lines)
    }
}

/// Logarithmic for values that lie far apart.
fn scale_for(lines: &[Line], part: impl Fn(&(f64, f64)) -> f64) -> Scale {
    let values = lines.iter().flat_map(|line| &line.points).map(part);
    let (least, most) =
        values.fold((f64::MAX, 0.0), |(least, most), value| (value.min(least), value.max(most)));
    if most > 20.0 * least { Scale::Logarithmic } else { Scale::Linear }
}

fn line_each(runs: &[&Run], points: impl Fn(&Run) -> Vec<(f64, f64)>) -> Vec<Line> {
    runs.iter().map(|run| Line { name: run.variant.clone(), points: points(run) }).collect()
}

fn completion_times(runs: &[&Run], name: &str) -> String {
    let cdf = |run: &Run| run.workload(name).map(|workload| workload.fct_ns.cdf.clone()).unwrap_or_default();
    let (size, unit) = time_unit(runs.iter().filter_map(|run| Some(cdf(run).last()?.0)).fold(0.0, f64::max));
    let lines = line_each(runs, |run| {
        let cdf = cdf(run);
        let foot = cdf.first().map(|&(time, _)| (time, 0.0));
        foot.into_iter().chain(cdf).map(|(time, share)| (time / size, share * 100.0)).collect()
    });
    let x = (&*format!("completion time ({unit})"), scale_for(&lines, |point| point.0));
    plot::lines(&format!("Flow completion times of {name}"), x, ("flows finished (%)", Scale::Linear), &lines)
}

fn over_time(title: &str, label: &str, runs: &[&Run], samples: impl Fn(&Run) -> Vec<f64>) -> String {
    let (size, unit) = time_unit(runs.iter().map(|run| run.simulated_ns).fold(0.0, f64::max));
    let lines = line_each(runs, |run| {
        let times = (0..).map(|index| (f64::from(index) + 0.5) * run.timeline.interval_ns / size);
        times.zip(samples(run)).collect()
    });
    plot::lines(title, (&format!("time ({unit})"), Scale::Linear), (label, Scale::Linear), &lines)
}

fn link_load(runs: &[&Run]) -> String {
    let lines = line_each(runs, |run| {
        let width = 100.0 / run.links.len() as f64;
        let steps = run.links.iter().zip(0..).flat_map(|(link, rank)| {
            [rank, rank + 1].map(|edge| (f64::from(edge) * width, link.load * 100.0))
        });
        steps.collect()
    });
    let x = ("links between switches (in a star, to hosts), busiest first (%)", Scale::Linear);
    plot::lines("Link load over the whole run", x, ("load (%)", Scale::Linear), &lines)
}
