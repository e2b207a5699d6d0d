//! `veroce soak`: random operations among several processes, while things are broken on purpose.
//!
//! Each thread of each worker runs *episodes*: it connects to some worker, runs random requests against a model of
//! the far memory, and ends the connection in one of several ways. A supervisor pauses and kills the workers, and
//! watches the memory of the one that it spares.

mod episode;
mod requester;
mod responder;
mod script;
mod supervisor;
mod worker;

use std::hash::{BuildHasher, RandomState};
use std::process::ExitCode;
use std::time::Duration;

use clap::value_parser;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run random operations on loopback while QPs, regions, links and processes fail, and check every result
    ///
    /// Every request must complete exactly once, no byte may be wrong, and memory must stay flat.
    /// The seed decides the requests and the faults; their timing is the machine's.
    Soak(Soak),
}

#[derive(clap::Args)]
pub struct Soak {
    /// How long to run, in seconds or as in 30min
    #[arg(long, value_name = "TIME", value_parser = crate::bench::seconds, default_value = "60")]
    duration: Duration,
    /// Repeat an earlier run's requests and faults
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The worker processes
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(2..=32))]
    processes: u32,
    /// The threads that make requests in each
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = value_parser!(u32).range(1..=32))]
    threads: u32,
    /// The most requests a second, of all threads together [default: no limit]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
    #[arg(long, hide = true, requires = "seed")]
    worker: Option<u32>,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let Self::Soak(soak) = self;
        let seed = soak.seed.unwrap_or_else(|| RandomState::new().hash_one(0) % 1_000_000_000);
        match soak.worker {
            Some(index) => worker::run(&soak, index, seed)?,
            None => supervisor::run(&soak, seed)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}
