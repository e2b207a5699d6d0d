//! `veroce sim`: runs a scenario, a built-in study or another simulator's files.

mod output;
mod watch;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use clap::ArgGroup;
use output::Outputs;
use veroce_sim::report::Outcome;
use veroce_sim::{Batch, Scenario, Study};

/// What a shell reports for a program that SIGINT ended.
const INTERRUPTED: u8 = 130;
/// The flags that mean something only to a run.
const RUN_FLAGS: [&str; 12] =
    ["protocol", "cc", "pfc", "seed", "set", "variant", "jobs", "json", "html", "svg", "fct", "pcap"];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Simulate a fabric, packet by packet, with the real transport on every host
    #[command(after_help = "Examples:
  veroce sim                                 list the built-in studies
  veroce sim incast --html incast.html       run one, and draw it
  veroce sim incast --print > mine.toml      start a scenario from it
  veroce sim --topology fat-tree:8 --flows permutation.cm --protocol rocev2 --pfc --fct fct.txt")]
    Sim(Box<Sim>),
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("input").args(["scenario", "flows"]))]
#[command(group = ArgGroup::new("changes").multiple(true).requires("input").args(RUN_FLAGS))]
pub struct Sim {
    /// A scenario file, or the name of a built-in study
    #[arg(value_name = "SCENARIO")]
    scenario: Option<PathBuf>,
    /// Print the study's scenario file instead of running it
    #[arg(long, requires = "scenario", conflicts_with = "changes")]
    print: bool,
    /// star:HOSTS, leaf-spine:LEAVESxSPINESxHOSTS_PER_LEAF, fat-tree:K, or a file in HPCC's format
    #[arg(long, value_name = "TOPOLOGY", requires = "flows")]
    topology: Option<String>,
    /// An HPCC or ConWeave flow file, or an htsim connection matrix
    #[arg(long, value_name = "FILE", requires = "topology")]
    flows: Option<PathBuf>,
    /// The hosts' protocol: veroce, rocev2 or rocev1
    #[arg(long, value_name = "NAME")]
    protocol: Option<String>,
    /// The hosts' congestion control, such as window or dcqcn:preset=hpcc
    #[arg(long, value_name = "ALGORITHM")]
    cc: Option<String>,
    /// Make the data's class lossless with PFC
    #[arg(long)]
    pfc: bool,
    /// The seed of all randomness
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Give a key of the scenario one value in every run, as in switch.trimming=true
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
    /// Run only this variant
    #[arg(long, value_name = "NAME")]
    variant: Option<String>,
    /// The runs to do at once [default: one for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    #[command(flatten)]
    outputs: Outputs,
}

impl Command {
    pub fn run(self) -> Result<ExitCode> {
        let Self::Sim(sim) = self;
        let mut scenario = match (&sim.scenario, &sim.topology, &sim.flows) {
            (Some(path), ..)
                if sim.print && path.is_file() && Study::named(&path.to_string_lossy()).is_none() =>
            {
                bail!("--print is for built-in studies, and {} is a file already", path.display());
            }
            (Some(name), ..) if sim.print => {
                std::io::stdout().write_all(study(name)?.toml.as_bytes())?;
                return Ok(ExitCode::SUCCESS);
            }
            (Some(path), ..) if path.exists() && !path.is_dir() => Scenario::load(path)?,
            (Some(name), ..) => study(name)?.scenario()?,
            (None, Some(topology), Some(flows)) => Scenario::from_files(topology, flows)?,
            (None, ..) => return list_studies(),
        };
        sim.apply(&mut scenario)?;
        let mut batch = Batch::new(&scenario)?;
        batch.notes().iter().for_each(|note| eprintln!("note: {note}"));
        for key in scenario.overridden().filter(|_| batch.runs() > 1) {
            eprintln!("note: every variant now has the same {key}, whatever its name says");
        }
        sim.outputs.spare(scenario.files().iter().chain(&sim.scenario))?;
        sim.outputs.prepare(&mut batch)?;
        let jobs = sim.jobs.or(std::thread::available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN);
        let report = watch::run(batch, jobs)?;
        sim.outputs.write(&report)?;
        let was_interrupted =
            report.runs_skipped > 0 || report.runs.iter().any(|run| run.outcome == Outcome::Interrupted);
        Ok(if was_interrupted { ExitCode::from(INTERRUPTED) } else { ExitCode::SUCCESS })
    }
}

impl Sim {
    fn apply(&self, scenario: &mut Scenario) -> Result<()> {
        let seed = self.seed.map(|seed| seed.to_string());
        let flags = [
            ("transport.protocol", self.protocol.as_deref()),
            ("transport.cc", self.cc.as_deref()),
            ("switch.flow-control", self.pfc.then_some("pfc")),
            ("seed", seed.as_deref()),
        ];
        for (key, value) in flags {
            value.map_or(Ok(()), |value| scenario.set(key, value))?;
        }
        for pair in &self.set {
            let (key, value) = pair.split_once('=').with_context(|| {
                format!("--set {pair} has no value\nhelp: write KEY=VALUE, as in fabric.loss=1%")
            })?;
            scenario.set(key, value)?;
        }
        self.variant.iter().for_each(|name| scenario.keep_variant(name));
        Ok(())
    }
}

fn study(name: &Path) -> Result<Study> {
    let name = name.to_string_lossy();
    let Some(study) = Study::named(&name) else {
        let names: Vec<_> = Study::ALL.iter().map(|study| study.name).collect();
        bail!(
            "there is no scenario file or built-in study `{name}`\nhelp: the studies are {}",
            names.join(", ")
        );
    };
    Ok(study)
}

fn list_studies() -> Result<ExitCode> {
    let mut out = std::io::stdout().lock();
    let width = Study::ALL.iter().map(|study| study.name.len()).max().unwrap_or(0);
    writeln!(out, "Built-in studies:\n")?;
    Study::ALL.iter().try_for_each(|study| writeln!(out, "  {:width$}  {}", study.name, study.question))?;
    writeln!(
        out,
        "\nRun one with `veroce sim NAME`, or start your own with `veroce sim NAME --print > mine.toml`."
    )?;
    Ok(ExitCode::SUCCESS)
}
