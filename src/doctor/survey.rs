//! Probes from many source ports at once. ECMP gives each port one route, so a fault on one link shows on only some.

use std::net::SocketAddr;
use std::thread;
use std::time::Duration;

use veroce_device::Interface;

use super::prober::{Answer, Ask, Prober, Silence};

/// A source port that gets answers.
pub struct Route {
    pub prober: Prober,
    pub first: Answer,
}

pub struct Survey {
    /// Never empty, and the quickest first.
    routes: Vec<Route>,
    pub ports_tried: usize,
}

impl Survey {
    /// Fails only if no port gets an answer.
    pub fn new(
        interface: &Interface,
        target: SocketAddr,
        ports: usize,
        patience: Duration,
    ) -> Result<Self, Silence> {
        let probers = (0..ports).map(|_| Prober::new(interface, target)).collect::<Result<Vec<_>, _>>();
        let probers = probers.map_err(|error| Silence::Error(error.kind()))?;
        let answers = at_once(&probers, |prober| prober.exchange(&[Ask::default()], patience)[0]);
        let (mut routes, mut silence) = (Vec::new(), Silence::Lost);
        for (prober, answer) in probers.into_iter().zip(answers) {
            match answer {
                Ok(first) => routes.push(Route { prober, first }),
                // Hosts limit their ICMP errors, so one that came speaks for the ports that heard nothing.
                Err(error @ Silence::Error(_)) => silence = error,
                Err(Silence::Lost) => {}
            }
        }
        routes.sort_by_key(|route| route.first.rtt);
        if routes.is_empty() { Err(silence) } else { Ok(Self { routes, ports_tried: ports }) }
    }

    pub fn ports_answered(&self) -> usize {
        self.routes.len()
    }

    pub fn quickest(&self) -> &Route {
        &self.routes[0]
    }

    /// The route for which `test` gives the most, and what it gave.
    pub fn most<T: Send, K: Ord>(
        &self,
        test: impl Fn(&Route) -> T + Sync,
        rank: impl Fn(&T) -> K,
    ) -> (&Route, T) {
        let outcomes = self.routes.iter().zip(at_once(&self.routes, test));
        outcomes.rev().max_by_key(|(_, outcome)| rank(outcome)).expect("a survey has a route")
    }
}

/// Runs `work` on every item, each in a thread where threads are to be had, so that the waits overlap.
fn at_once<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> =
            items.iter().map(|item| thread::Builder::new().spawn_scoped(scope, move || work(item))).collect();
        let finish = |(thread, item): (std::io::Result<thread::ScopedJoinHandle<'_, T>>, _)| match thread {
            Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            Err(_) => work(item),
        };
        threads.into_iter().zip(items).map(finish).collect()
    })
}
