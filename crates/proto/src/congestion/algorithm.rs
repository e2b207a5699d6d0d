//! The interface between congestion signals and the algorithms that act on them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use veroce_wire::RttEth;

use crate::settings::{pairs, unknown};
use crate::units::{Rate, UnitError};
use crate::{EcnEcho, Instant, Mtu, Platform};

/// One congestion context: it hears signals, and says how much may be sent. Bytes are payload, with a
/// small allowance for each packet's headers.
pub trait Algorithm: Send + fmt::Debug {
    /// How much may be sent now. It is read after every signal.
    fn limit(&self) -> Limit;

    /// Packets were acknowledged.
    fn on_ack(&mut self, _now: Instant, _ack: &Ack) {}

    /// A CNP arrived.
    fn on_cnp(&mut self, _now: Instant) {}

    /// Packets were lost.
    fn on_loss(&mut self, _now: Instant, _loss: &Loss) {}

    /// An RTT probe left.
    fn on_probe_sent(&mut self, _now: Instant) {}

    /// An RTT probe came back. It gives three delays: the network's round trip, the far host's, and one way.
    fn on_probe(&mut self, _now: Instant, _probe: &RttEth) {}

    /// The switches on a packet's path reported on their links. Its acknowledgment follows.
    fn on_telemetry(&mut self, _now: Instant, _hops: &[HopReport]) {}

    /// A burst of packets left.
    fn on_sent(&mut self, _now: Instant, _bytes: u32) {}

    /// Whether the paths' lengths should be compared now, because its own queues are as short as they will be.
    /// It is asked after every acknowledgment, and each yes costs a probe on every path. See [`Ack::detour`].
    fn wants_survey(&mut self) -> bool {
        false
    }

    /// Whether its rate also holds back RoCEv2's Read responses, which nothing acknowledges. One that follows round
    /// trips must say no: two hosts that read from each other would take each other's pacing for a queue.
    fn paces_responses(&self) -> bool {
        true
    }
}

/// How much a context may send.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The most bytes in flight. One packet may always be.
    pub window: u64,
    /// The rate to pace packets at, if any.
    pub rate: Option<Rate>,
}

/// What one acknowledgment says.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Ack {
    /// The bytes newly acknowledged.
    pub bytes: u32,
    /// The packets that they were in.
    pub packets: u32,
    /// When the latest of those was sent.
    pub sent: Instant,
    /// What was in flight before it, as the window counts: see [`Platform::packet_charge`].
    pub in_flight: u64,
    /// The round trip that it measured, if it is unambiguous.
    pub rtt: Option<Duration>,
    /// The part of that round trip by which its path is longer than the shortest. It is zero before a survey.
    pub detour: Duration,
    /// Whether it carried BECN.
    pub marked: bool,
    /// Whether the window has held a packet back since the acknowledgment before.
    pub was_window_full: bool,
    /// Whether the pace has.
    pub was_paced: bool,
}

/// In-band telemetry: what a switch wrote into a packet as that left it.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct HopReport {
    /// Tells the link that it left by from all others.
    pub link: u32,
    /// The switch's clock.
    pub at: Instant,
    /// All that the link had sent until then.
    pub bytes_sent: u64,
    /// What waited behind the packet.
    pub queue_bytes: u32,
    /// The link's rate.
    pub rate: Rate,
}

/// Packets that did not arrive.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// Their bytes.
    pub bytes: u32,
    /// The bytes sent after them that go-back-N must send again too. Any of those may also have been lost.
    pub discarded: u64,
    /// When the last of them was sent.
    pub sent: Instant,
    /// How it became known.
    pub cause: LossCause,
}

/// How a loss became known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LossCause {
    /// Later packets arrived. The loss may be congestion or noise.
    Hole,
    /// The same, but several packets in a row are gone, which noise seldom does.
    Run,
    /// A congested switch trimmed it.
    Trimmed,
    /// Nothing came back for a retransmission timeout.
    Timeout,
}

/// What a new context runs on.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Environment {
    /// The port and the host.
    pub platform: Platform,
    /// The path MTU.
    pub mtu: Mtu,
    /// How many contexts share the QP's paths, this one included.
    pub contexts: u32,
}

/// Makes a context from the user's parameters, or says which of them is wrong.
pub type Build = fn(&mut Parameters<'_>, &Environment) -> Result<Box<dyn Algorithm>, String>;

/// An algorithm that `--cc` can name.
#[derive(Debug)]
pub struct Definition {
    /// Its name.
    pub name: &'static str,
    /// How it prefers to hear of ECN marks. It must cope with either way.
    pub echo: EcnEcho,
    /// Makes a context.
    pub build: Build,
}

/// The parameters that the user gave an algorithm. One that it never asks for is an error.
#[derive(Debug)]
pub struct Parameters<'a> {
    given: &'a [(String, String)],
    asked: Vec<&'static str>,
}

impl Parameters<'_> {
    /// The parameter `name` as `parse` reads it, or else `default`.
    pub fn get<T, E: fmt::Display>(
        &mut self,
        name: &'static str,
        default: T,
        parse: impl Fn(&str) -> Result<T, E>,
    ) -> Result<T, String> {
        if self.given.is_empty() {
            return Ok(default);
        }
        self.asked.push(name);
        match self.given.iter().rfind(|(given, _)| given == name) {
            Some((_, value)) => parse(value).map_err(|error| format!("{name}: {error}")),
            None => Ok(default),
        }
    }

    /// The same, for a rate.
    pub fn rate(&mut self, name: &'static str, default: Rate) -> Result<Rate, String> {
        self.get::<_, UnitError>(name, default, str::parse)
    }
}

/// An algorithm with its parameters, written as `dcqcn` or `dcqcn:preset=hpcc,g=1/16`.
#[derive(Clone, Debug)]
pub struct Choice {
    definition: &'static Definition,
    parameters: Vec<(String, String)>,
}

impl Choice {
    /// Any algorithm, built in or not, with parameters written as `a=1,b=2`.
    pub fn new(definition: &'static Definition, parameters: &str) -> Result<Self, String> {
        let choice = Self { definition, parameters: pairs(parameters, "target=50us")? };
        let mut parameters = Parameters { given: &choice.parameters, asked: Vec::new() };
        (definition.build)(
            &mut parameters,
            &Environment { platform: Platform::default(), mtu: Mtu::MAX, contexts: 1 },
        )?;
        match choice.parameters.iter().find(|(name, _)| !parameters.asked.contains(&name.as_str())) {
            Some((name, _)) => {
                Err(unknown(&format!("{} parameter", definition.name), name, &parameters.asked))
            }
            None => Ok(choice),
        }
    }

    pub(super) fn with_defaults(definition: &'static Definition) -> Self {
        Self { definition, parameters: Vec::new() }
    }

    /// What a QP of this protocol runs: this choice, unless it is `auto`.
    #[doc(hidden)]
    pub fn for_protocol(&self, protocol: veroce_wire::Protocol) -> &Self {
        let is_auto = std::ptr::eq(self.definition, &super::auto::DEFINITION);
        if is_auto { super::auto::for_protocol(protocol) } else { self }
    }

    /// The algorithm's name.
    pub fn name(&self) -> &'static str {
        self.definition.name
    }

    /// Whether it works only where switches write [`HopReport`]s.
    pub fn needs_telemetry(&self) -> bool {
        std::ptr::eq(self.definition, &super::hpcc::DEFINITION)
    }

    /// Whether it needs the mark of each packet, and so BECN even on RoCEv2, where a CNP stands for many.
    pub(crate) fn needs_each_mark(&self) -> bool {
        [&super::nscc::DEFINITION, &super::dctcp::DEFINITION]
            .iter()
            .any(|it| std::ptr::eq(self.definition, *it))
    }

    pub(crate) fn echo(&self) -> EcnEcho {
        self.definition.echo
    }

    /// A new context. An algorithm that accepted its parameters once and now refuses them gives way to the default.
    pub(crate) fn build(&self, environment: &Environment) -> Box<dyn Algorithm> {
        let mut parameters = Parameters { given: &self.parameters, asked: Vec::new() };
        (self.definition.build)(&mut parameters, environment)
            .unwrap_or_else(|_| Self::default().build(environment))
    }
}

impl Default for Choice {
    fn default() -> Self {
        Self::with_defaults(super::ALGORITHMS[0])
    }
}

impl PartialEq for Choice {
    fn eq(&self, other: &Self) -> bool {
        self.name() == other.name() && self.parameters == other.parameters
    }
}

impl FromStr for Choice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, parameters) = text.split_once([':', ',']).unwrap_or((text, ""));
        let name = name.trim().to_lowercase();
        let name = if name == "default" { Self::default().name() } else { &name };
        match super::ALGORITHMS.iter().find(|definition| definition.name == name) {
            Some(definition) => Self::new(definition, parameters),
            None => {
                Err(unknown("algorithm", name, &super::ALGORITHMS.iter().map(|d| d.name).collect::<Vec<_>>()))
            }
        }
    }
}

impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parameters: Vec<_> =
            self.parameters.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let colon = if parameters.is_empty() { "" } else { ":" };
        f.pad(&format!("{}{colon}{}", self.name(), parameters.join(",")))
    }
}
