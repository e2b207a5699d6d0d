//! One process of a soak: it answers episodes, starts its own, and tells the supervisor how they went.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use fastrand::Rng;
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::{Deserialize, Serialize};

use super::episode::{Cue, Episode, Line, PeerDied};
use super::{Soak, requester, responder};

/// How often each kind of thing has happened.
#[derive(Default, Serialize, Deserialize)]
pub struct Tally(pub BTreeMap<String, u64>);

/// One line of a worker's output.
#[derive(Serialize, Deserialize)]
pub enum News {
    Progress(Tally),
    Fault(String),
}

impl Tally {
    pub fn add(&mut self, name: &str, amount: u64) {
        *self.0.entry(name.to_owned()).or_default() += amount;
    }

    pub fn get(&self, name: &str) -> u64 {
        self.0.get(name).copied().unwrap_or_default()
    }
}

/// Runs until the supervisor ends it.
pub fn run(soak: &Soak, index: u32, seed: u64) -> anyhow::Result<()> {
    crate::child::exit_with_parent();
    std::panic::set_hook(Box::new(|panic| tell(&News::Fault(panic.to_string()))));
    let listener = UnixListener::bind_addr(&address(index)?)?;
    let mut rng = Rng::with_seed(seed);
    std::thread::scope(|threads| {
        for _ in 0..soak.threads {
            let rng = rng.fork();
            threads.spawn(move || report(request(soak, rng)));
        }
        loop {
            let (stream, _) = listener.accept()?;
            if getsockopt(&stream, PeerCredentials)?.uid() == nix::unistd::geteuid().as_raw() {
                std::thread::spawn(move || report(respond(stream)));
            }
        }
    })
}

/// Where a worker of this soak listens. The name is abstract, so that nothing is left behind.
fn address(index: u32) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("veroce-soak-{}-{index}", nix::unistd::getppid()))
}

fn request(soak: &Soak, mut rng: Rng) -> anyhow::Result<()> {
    loop {
        let (started, episode, peer) = (Instant::now(), Episode::new(rng.u64(..)), rng.u32(..soak.processes));
        // A worker that was just killed does not listen yet.
        let Ok(stream) = UnixStream::connect_addr(&address(peer)?) else { continue };
        let mut tally = Tally::default();
        match requester::run(&episode, &mut Line::new(stream)?, &mut tally) {
            Err(error) if error.is::<PeerDied>() => tally.add("peers_lost", 1),
            outcome => outcome.with_context(|| format!("the requester of {episode:?}"))?,
        }
        tally.add("connections", 1);
        tell(&News::Progress(tally));
        // Resting between episodes keeps each as intense as it is with no limit.
        if let Some(rate) = soak.rate {
            let share = Duration::from_secs(episode.requests) * soak.processes * soak.threads / rate;
            std::thread::sleep(share.saturating_sub(started.elapsed()));
        }
    }
}

fn respond(stream: UnixStream) -> anyhow::Result<()> {
    let mut line = Line::new(stream)?;
    let Cue::Begin { seed, endpoint } = line.hear()? else { bail!("the requester spoke out of turn") };
    let episode = Episode::new(seed);
    responder::run(&episode, &endpoint, &mut line).with_context(|| format!("the responder of {episode:?}"))
}

fn report(outcome: anyhow::Result<()>) {
    if let Some(error) = outcome.err().filter(|error| !error.is::<PeerDied>()) {
        tell(&News::Fault(format!("{error:#}")));
    }
}

fn tell(news: &News) {
    // If the supervisor is gone, this process is about to end.
    let _ = writeln!(std::io::stdout(), "{}", serde_json::to_string(news).unwrap_or_default());
}
