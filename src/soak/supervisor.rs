//! Starts the workers, pauses and kills them, and judges the run.

use std::io::Write;
use std::sync::mpsc::{self, Sender};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use fastrand::Rng;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Serialize;
use veroce_proto::units::format_size;

use super::Soak;
use super::worker::{News, Tally};
use crate::child::Child;

/// The time between two blows to a worker, in milliseconds.
const CALM: std::ops::Range<u64> = 100..700;
const PAUSE: std::ops::Range<u64> = 1..150;
/// Growth that the allocator and the number of episodes under way can explain.
const MEMORY_SLACK: u64 = 8 << 20;
const DESCRIPTOR_SLACK: u64 = 16;
/// A run with fewer samples in each quarter cannot tell growth from warming up.
const LEAST_SAMPLES: usize = 10;

/// What the spared worker holds.
#[derive(Clone, Copy, Serialize)]
struct Holdings {
    bytes: u64,
    descriptors: u64,
}

#[derive(Serialize)]
struct Summary {
    seed: u64,
    seconds: f64,
    #[serde(flatten)]
    tally: Tally,
    /// The medians over the second quarter of the run and over the last; null if it was too short.
    memory: Option<[Holdings; 2]>,
}

pub fn run(soak: &Soak, seed: u64) -> anyhow::Result<()> {
    let progress = crate::bench::progress(soak.duration);
    let summary = supervise(soak, seed, &progress);
    progress.finish_and_clear();
    let summary = summary
        .map_err(|error| anyhow::anyhow!("{error:#}\nhelp: please report this, with --seed {seed}"))?;
    let out = &mut std::io::stdout().lock();
    if soak.json {
        return Ok(writeln!(out, "{}", serde_json::to_string(&summary)?)?);
    }
    writeln!(
        out,
        "In {:.0} s with seed {seed}, every request completed once and no byte was wrong.",
        summary.seconds
    )?;
    for (name, count) in &summary.tally.0 {
        writeln!(
            out,
            "{:>18}  {}",
            indicatif::HumanCount(*count).to_string(),
            name.replace('_', " ").replace("qps", "QPs")
        )?;
    }
    let Some([early, late]) = summary.memory else {
        return Ok(writeln!(out, "The run was too short to judge memory.")?);
    };
    Ok(writeln!(out, "Memory is flat: {early} early on, and {late} at the end.")?)
}

fn supervise(soak: &Soak, seed: u64, progress: &indicatif::ProgressBar) -> anyhow::Result<Summary> {
    let (started, mut rng) = (Instant::now(), Rng::with_seed(seed));
    let (sender, news) = mpsc::channel();
    let hired = (0..soak.processes).map(|index| hire(soak, index, rng.u64(..), &sender));
    let mut workers = hired.collect::<anyhow::Result<Vec<_>>>()?;
    let (mut tally, mut samples) = (Tally::default(), Vec::new());
    while let Some(left) = soak.duration.checked_sub(started.elapsed()) {
        std::thread::sleep(Duration::from_millis(rng.u64(CALM)).min(left));
        for (pid, news) in news.try_iter() {
            match news {
                Some(News::Progress(more)) => more.0.iter().for_each(|(name, count)| tally.add(name, *count)),
                Some(News::Fault(fault)) => bail!(fault),
                None => {
                    ensure!(workers.iter().all(|worker| worker.pid() != pid), "worker {pid} ended by itself")
                }
            }
        }
        samples.push(Holdings::of(workers[0].pid())?);
        progress.set_position(started.elapsed().as_millis() as u64);
        progress.set_message(format!("{} requests", indicatif::HumanCount(tally.get("requests"))));

        let victim = rng.usize(..workers.len());
        // The first worker lives through the whole run, so that a leak would show.
        if victim > 0 && rng.u8(..3) == 0 {
            drop(workers.remove(victim));
            workers.insert(victim, hire(soak, victim as u32, rng.u64(..), &sender)?);
            tally.add("processes_killed", 1);
        } else {
            kill(workers[victim].pid(), Signal::SIGSTOP)?;
            std::thread::sleep(Duration::from_millis(rng.u64(PAUSE)));
            kill(workers[victim].pid(), Signal::SIGCONT)?;
            tally.add("processes_paused", 1);
        }
    }
    ensure!(tally.get("requests") > 0, "no request completed in the time given");
    Ok(Summary { seed, seconds: started.elapsed().as_secs_f64(), tally, memory: judge(&samples)? })
}

/// Starts a worker, whose news goes to `sender`, and then `None` when it ends.
fn hire(soak: &Soak, index: u32, seed: u64, sender: &Sender<(Pid, Option<News>)>) -> anyhow::Result<Child> {
    let Soak { processes, threads, .. } = soak;
    let rate = soak.rate.map(|rate| format!("--rate {rate}")).unwrap_or_default();
    let arguments =
        format!("soak --worker {index} --seed {seed} --processes {processes} --threads {threads} {rate}");
    let (child, lines) = Child::start(arguments.split_whitespace())?;
    let (pid, sender) = (child.pid(), sender.clone());
    std::thread::spawn(move || {
        let news = lines.map_while(|line| serde_json::from_str(&line.ok()?).ok());
        news.map(Some).chain([None]).try_for_each(|news| sender.send((pid, news)))
    });
    Ok(child)
}

/// Compares the last quarter of the run with the second, by when the worker has warmed up.
fn judge(samples: &[Holdings]) -> anyhow::Result<Option<[Holdings; 2]>> {
    let quarter = samples.len() / 4;
    if quarter < LEAST_SAMPLES {
        return Ok(None);
    }
    let [early, late] = [&samples[quarter..2 * quarter], &samples[3 * quarter..]].map(|part| {
        let median = |field: fn(&Holdings) -> u64| {
            *part.iter().map(field).collect::<Vec<_>>().select_nth_unstable(part.len() / 2).1
        };
        Holdings { bytes: median(|held| held.bytes), descriptors: median(|held| held.descriptors) }
    });
    ensure!(
        late.bytes <= early.bytes + early.bytes / 10 + MEMORY_SLACK
            && late.descriptors <= early.descriptors + DESCRIPTOR_SLACK,
        "a worker grew from {early} to {late}"
    );
    Ok(Some([early, late]))
}

impl Holdings {
    fn of(pid: Pid) -> anyhow::Result<Self> {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let kib = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:")?.trim_end_matches("kB").trim().parse().ok());
        let kib: u64 = kib.with_context(|| format!("worker {pid} ended by itself"))?;
        Ok(Self {
            bytes: kib << 10,
            descriptors: std::fs::read_dir(format!("/proc/{pid}/fd"))?.count() as u64,
        })
    }
}

impl std::fmt::Display for Holdings {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} and {} descriptors", format_size(self.bytes), self.descriptors)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_fails_and_warming_up_does_not() {
        let run = |held: fn(u64) -> (u64, u64)| {
            let samples: Vec<_> =
                (0..100).map(held).map(|(bytes, descriptors)| Holdings { bytes, descriptors }).collect();
            judge(&samples).map(|judged| judged.is_some()).map_err(|error| error.to_string())
        };
        assert_eq!(run(|time| (time.min(20) << 20, 80 + time % 9)), Ok(true));
        assert_eq!(
            run(|time| (time << 18, 80)).unwrap_err(),
            "a worker grew from 9.25 MiB and 80 descriptors to 21.75 MiB and 80 descriptors"
        );
        assert!(run(|time| (1 << 20, time)).is_err());
    }
}
