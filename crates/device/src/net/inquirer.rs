//! Asks the stand-in at a silent peer's address what is the matter, before a QP or a handshake gives up.
//!
//! Inquiries of several sizes go out in rounds. Their answers show whether the peer's process runs, is stopped or has
//! gone, whether the path drops large packets, and whether it changes addresses. A card answers none of them.
//!
//! With a key, each round starts with a challenge, whose answer proves that the process runs, or how long it has been
//! stopped. Only that can make anybody wait. The other answers are not authenticated, and only choose the message.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::num::NonZeroU8;
use std::os::fd::AsRawFd;
use std::time::Duration;

use nix::sys::socket::{MsgFlags, recv};
use veroce_proto::Instant;
use veroce_seal::{Challenger, Presence, Sealer};
use veroce_wire::{Envelope, Header, Protocol, ROCEV2_PORT, TrafficClass, icrc, sealed};

use super::inquiry::{Inquiry, Statement, Subject};
use super::message::{self, Control};
use super::udp::Egress;
use super::{Descriptor, Diagnosis, socket};

/// The asker starts when half its patience is spent, so this leaves it eight rounds.
const ROUNDS_PER_PATIENCE: u32 = 16;
const ROUND: std::ops::RangeInclusive<Duration> = Duration::from_micros(500)..=Duration::from_millis(50);
/// A size counts as dropped once this many short inquiries that left beside it have been answered.
const ENOUGH_ANSWERS: u32 = 4;
/// The path MTUs whose packets are longer than the shortest inquiry.
const PATH_MTUS: [usize; 4] = [512, 1024, 2048, 4096];
/// The rounds that also ask for an echo.
const ECHO_ROUNDS: u32 = 4;
/// A stand-in that knows no echoes answers as usual, and by this length its answer does not count as a short one.
const ECHO_QUESTION_LEN: usize = Inquiry::SHORTEST + 4;
/// How long the path is asked about when nobody waits for the peer.
const SURVEY_TIME: Duration = Duration::from_millis(500);
/// A program may be slow to take the event of a handshake that has timed out.
const NAT_MEMORY: Duration = Duration::from_secs(60);
const NOTICE_COPIES: usize = 3;
const MAX_CASES: usize = 1024;

/// Whom we ask about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Target {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub subject: Subject,
}

/// What a round has shown that the asker should act on at once.
pub(crate) enum News {
    /// The process is stopped, so whoever waits for it should wait for this long again.
    Stopped(Duration),
    Translated(Diagnosis),
}

struct Case {
    token: u64,
    challenger: Challenger,
    /// The largest path MTU in use, and the largest whose inquiry has been answered.
    mtu: usize,
    passes: usize,
    short_answers: u32,
    rounds: u32,
    latest: Option<Statement>,
    /// A QP or a handshake waits for the peer.
    is_awaited: bool,
    /// A proof since the last round has shown why the peer is silent, so the next asks nothing about the path.
    is_proved_stopped: bool,
    /// Since when every clear answer has said that the process is stopped.
    stopped_since: Option<Instant>,
    /// The address that is changed on the way, and what to.
    translated: Option<[IpAddr; 2]>,
    /// The least and the most that any asker waits.
    patience: (Duration, Duration),
    next_round: Instant,
    until: Instant,
}

type Cases = BTreeMap<Target, Case>;

pub(crate) struct Inquirer {
    link: u32,
    slot: u8,
    cases: Cases,
    /// The peers whose cases have shown NAT, and until when that is remembered.
    behind_nat: BTreeMap<IpAddr, Instant>,
    /// One for each source address that has a case, with its port.
    sockets: BTreeMap<IpAddr, (Descriptor, u16)>,
    /// While there is no socket, since the program may take every other descriptor.
    spare: Option<Descriptor>,
    egress: Egress,
    deadline: Option<Instant>,
}

impl Inquirer {
    pub(super) fn new(link: u32, slot: u8) -> Self {
        Self {
            link,
            slot,
            cases: BTreeMap::new(),
            behind_nat: BTreeMap::new(),
            sockets: BTreeMap::new(),
            spare: Descriptor::spare(),
            egress: Egress::new(link),
            deadline: None,
        }
    }

    /// Starts to ask, for somebody whose packets carry `mtu` bytes and who gives up after `patience` of silence.
    pub fn ask(&mut self, now: Instant, target: Target, mtu: usize, patience: Duration) {
        if self.cases.len() == MAX_CASES && !self.cases.contains_key(&target) {
            return;
        }
        // A survey's patience is nobody's, and must not lengthen a wait.
        if self.cases.get(&target).is_some_and(|case| !case.is_awaited) {
            self.cases.remove(&target);
        }
        let (token, addresses) =
            (getrandom::u64().unwrap_or(now.as_nanos()), [target.source, target.destination]);
        let case = self.cases.entry(target).or_insert_with(|| Case {
            token,
            challenger: Challenger::new(token as u32, addresses, target.subject.number()),
            mtu,
            passes: 0,
            short_answers: 0,
            rounds: 0,
            latest: None,
            is_awaited: true,
            is_proved_stopped: false,
            stopped_since: None,
            translated: None,
            patience: (patience, patience),
            next_round: now,
            until: now,
        });
        case.mtu = case.mtu.max(mtu);
        case.patience = (case.patience.0.min(patience), case.patience.1.max(patience));
        (case.next_round, case.until) =
            (case.next_round.min(now + case.round()), case.until.max(now + patience));
        self.deadline = Instant::earliest([self.deadline, Some(case.next_round)]);
    }

    /// Looks for NAT on the way to a peer that nobody waits for.
    pub fn survey(&mut self, now: Instant, target: Target) {
        // Half of the cases are kept for those whose fate depends on them.
        if !self.is_asking(&target) && self.cases.len() < MAX_CASES / 2 {
            self.ask(now, target, 0, SURVEY_TIME);
            self.cases.entry(target).and_modify(|case| case.is_awaited = false);
        }
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.deadline
    }

    pub fn is_asking(&self, target: &Target) -> bool {
        self.cases.contains_key(target)
    }

    /// Whether answers have lately shown NAT on the way to or from this address.
    pub fn has_found_nat(&self, now: Instant, peer: IpAddr) -> bool {
        self.behind_nat.get(&peer).is_some_and(|until| now < *until)
    }

    /// Stops asking.
    pub fn forget(&mut self, target: Target) {
        self.cases.remove(&target);
    }

    /// Reads the answers, and sends the rounds that are due. There is a sealer if there is a key.
    pub(super) fn on_timer(&mut self, now: Instant, mut sealer: Option<&mut Sealer>) -> Vec<(Target, News)> {
        let news = self.read_answers(now, sealer.as_deref_mut());
        self.cases.retain(|_, case| now < case.until);
        self.behind_nat.retain(|_, until| now < *until);
        let translated = self.cases.iter().filter(|(_, case)| case.translated.is_some());
        self.behind_nat.extend(translated.map(|(target, _)| (target.destination, now + NAT_MEMORY)));
        let (mut inquiries, mut challenges) = (Vec::new(), Vec::new());
        let (has_key, slot) = (sealer.is_some(), NonZeroU8::new(self.slot));
        for (&target, case) in self.cases.iter_mut().filter(|(_, case)| case.next_round <= now) {
            case.next_round = now + case.round();
            if let Some(sealer) = sealer.as_ref().filter(|_| case.is_awaited) {
                challenges.extend(sealer.challenge(&mut case.challenger).map(|packet| (target, packet)));
            }
            if std::mem::take(&mut case.is_proved_stopped) {
                continue;
            }
            let question = Inquiry { token: case.token, ..target.inquiry(Statement::Question, has_key) };
            let is_open = |mtu: &usize| (case.passes + 1..=case.mtu).contains(mtu);
            let lens = PATH_MTUS.into_iter().filter(is_open).map(|mtu| mtu + overhead(has_key));
            inquiries.extend([0].into_iter().chain(lens).map(|len| (target, question, len)));
            if case.rounds < ECHO_ROUNDS {
                case.rounds += 1;
                inquiries.push((target, Inquiry { echo_to: slot, ..question }, ECHO_QUESTION_LEN));
            }
        }
        for (target, packet) in challenges {
            _ = self.send(now, target, |_| packet);
        }
        for (target, question, len) in inquiries {
            _ = self.send(now, target, |envelope| question.to_packet(envelope, len));
        }
        self.sockets.retain(|source, _| self.cases.keys().any(|target| target.source == *source));
        if self.sockets.is_empty() && self.spare.is_none() {
            self.spare = Descriptor::spare();
        }
        self.deadline = self.cases.values().map(|case| case.next_round).min();
        news
    }

    /// What the answers have shown, if there were any. The peer is told of a path that drops large packets.
    pub(super) fn conclude(
        &mut self,
        now: Instant,
        target: Target,
        sealer: Option<&Sealer>,
    ) -> Option<Diagnosis> {
        let case = self.cases.get(&target)?;
        let drops_large = PATH_MTUS.iter().any(|mtu| (case.passes + 1..=case.mtu).contains(mtu));
        match (case.translated, case.latest) {
            (Some([address, seen_as]), _) => Some(Diagnosis::Translated { address, seen_as }),
            (None, Some(Statement::Gone)) => Some(Diagnosis::Ended),
            _ if drops_large && case.short_answers >= ENOUGH_ANSWERS => {
                let passes = case.passes.max(PATH_MTUS[0] / 2) as u32;
                self.notify(
                    now,
                    target,
                    target.inquiry(Statement::PathDropsOver(passes), sealer.is_some()),
                    sealer,
                );
                Some(Diagnosis::DropsLarge { passes })
            }
            (None, Some(Statement::Running)) => Some(Diagnosis::Running),
            _ => None,
        }
    }

    /// Takes an echo that came from `seen_as`. The first to show NAT is news, and the peer is told.
    pub(super) fn hear_echo(
        &mut self,
        now: Instant,
        echo: &Inquiry,
        seen_as: IpAddr,
        sealer: Option<&Sealer>,
    ) -> Option<Diagnosis> {
        let (&target, case) = self.cases.iter_mut().find(|(_, case)| case.token == echo.token)?;
        let address = target.destination;
        // NAT that has changed the question shows in the other answers.
        if seen_as == address || echo.addresses != [address, target.source] || case.translated.is_some() {
            return None;
        }
        case.translated = Some([address, seen_as]);
        let finding = target.inquiry(Statement::SeenAs, sealer.is_some());
        self.notify(now, target, Inquiry { addresses: [target.source, seen_as], ..finding }, sealer);
        Some(Diagnosis::Translated { address, seen_as })
    }

    fn read_answers(&mut self, now: Instant, mut sealer: Option<&mut Sealer>) -> Vec<(Target, News)> {
        let mut buffer = [0; PATH_MTUS[PATH_MTUS.len() - 1] + overhead(true)];
        let (mut stops, mut translated) = (BTreeMap::new(), Vec::new());
        for (socket, _) in self.sockets.values() {
            // The bound keeps a flood from holding us here.
            for _ in 0..8 * MAX_CASES {
                let Ok(len) = recv(socket.as_raw_fd(), &mut buffer, MsgFlags::empty()) else { break };
                let answer =
                    Inquiry::parse(&buffer[..len]).filter(|it| it.has_sealed_header == sealer.is_some());
                let heard = match (answer, sealer.as_deref_mut()) {
                    (Some(answer), _) => hear_answer(&mut self.cases, now, &answer),
                    (None, Some(sealer)) => hear_proof(&mut self.cases, now, sealer, &buffer[..len]),
                    (None, None) => None,
                };
                match heard {
                    Some(it @ (_, News::Translated(_))) => translated.push(it),
                    _ => stops.extend(heard),
                }
            }
        }
        for &(target, _) in &translated {
            self.notify(
                now,
                target,
                target.inquiry(Statement::Translated, sealer.is_some()),
                sealer.as_deref(),
            );
        }
        stops.into_iter().chain(translated).collect()
    }

    fn notify(&mut self, now: Instant, target: Target, finding: Inquiry, sealer: Option<&Sealer>) {
        for _ in 0..NOTICE_COPIES {
            _ = self.send(now, target, |envelope| {
                let mut packet = finding.to_packet(envelope, Inquiry::SHORTEST);
                sealer.inspect(|sealer| sealer.sign_finding(&mut packet));
                packet
            });
        }
    }

    fn send(
        &mut self,
        now: Instant,
        target: Target,
        packet: impl FnOnce(&Envelope) -> Vec<u8>,
    ) -> io::Result<()> {
        let Target { source, destination, .. } = target;
        if !self.sockets.contains_key(&source) {
            self.spare = None;
            let socket = socket::open_udp(source)?;
            socket::bind(&socket, source, 0, self.link)?;
            let port = socket::local_port(&socket)?;
            self.sockets.insert(source, (socket, port));
        }
        let (socket, source_port) = &self.sockets[&source];
        let (protocol, traffic_class) = (Protocol::RoceV2, TrafficClass(0));
        let envelope = Envelope { protocol, source, destination, source_port: *source_port, traffic_class };
        let mut control = Control::new();
        self.egress.steer(now, source, destination, &mut control);
        let to = socket::endpoint(destination, ROCEV2_PORT, self.link);
        message::send(socket.as_raw_fd(), &to, &packet(&envelope), &control)
    }
}

impl Target {
    fn inquiry(self, statement: Statement, has_key: bool) -> Inquiry {
        let (subject, addresses) = (self.subject, [self.source, self.destination]);
        Inquiry { token: 0, subject, statement, addresses, len: 0, echo_to: None, has_sealed_header: has_key }
    }
}

/// The most that a packet has besides its payload.
const fn overhead(has_key: bool) -> usize {
    Header::MAX_RC_LEN + icrc::LEN + if has_key { sealed::OVERHEAD } else { 0 }
}

fn hear_answer(cases: &mut Cases, now: Instant, answer: &Inquiry) -> Option<(Target, News)> {
    let (&target, case) = cases.iter_mut().find(|(_, case)| case.token == answer.token)?;
    case.latest = Some(answer.statement);
    case.short_answers += u32::from(answer.len as usize == Inquiry::SHORTEST);
    let payload = (answer.len as usize).saturating_sub(overhead(answer.has_sealed_header));
    case.passes = case.passes.max(payload.next_multiple_of(4));
    let pairs = [[target.source, answer.addresses[0]], [target.destination, answer.addresses[1]]];
    let news = match pairs.into_iter().find(|[ours, theirs]| ours != theirs) {
        Some([address, seen_as]) => {
            let is_new = case.translated.replace([address, seen_as]).is_none();
            is_new.then_some(News::Translated(Diagnosis::Translated { address, seen_as }))
        }
        // With a key, a stop needs a proof.
        None if answer.has_sealed_header => None,
        None => {
            let is_stopped = answer.statement == Statement::Stopped;
            case.stopped_since = is_stopped.then(|| case.stopped_since.unwrap_or(now));
            case.stopped_since.and_then(|since| case.on_stopped(now, now - since))
        }
    };
    Some((target, news?))
}

/// A proof says nothing of the path, so it leaves nothing to [`conclude`](Inquirer::conclude).
fn hear_proof(cases: &mut Cases, now: Instant, sealer: &mut Sealer, packet: &[u8]) -> Option<(Target, News)> {
    let mut found = cases.iter_mut().find(|(_, case)| case.challenger.is_addressed_by(packet));
    let presence = sealer.open_answer(found.as_mut().map(|(_, case)| &mut case.challenger), packet)?;
    let (&target, case) = found?;
    let Presence::Stopped(span) = presence else { return None };
    let news = case.on_stopped(now, span)?;
    case.is_proved_stopped = true;
    Some((target, news))
}

impl Case {
    /// The process has been stopped for `span`.
    fn on_stopped(&mut self, now: Instant, span: Duration) -> Option<News> {
        if span < self.doubt() {
            return None;
        }
        self.until = self.until.max(now + 2 * self.patience.1);
        Some(News::Stopped(self.patience.1))
    }

    /// How long a process must seem stopped. One on a busy host misses a ping now and then, and each time would
    /// otherwise renew the whole wait. Those with the least patience have no time to make sure.
    fn doubt(&self) -> Duration {
        self.patience.0.saturating_sub(Duration::from_millis(250)) / 8
    }

    fn round(&self) -> Duration {
        (self.patience.0 / ROUNDS_PER_PATIENCE).clamp(*ROUND.start(), *ROUND.end())
    }
}

#[cfg(test)]
mod tests {
    use veroce_seal::{Challenge, ClusterKeys, Limits};

    use super::*;

    #[test]
    fn missed_pings_add_up_to_no_stop_though_every_other_answer_is_dropped() {
        let keys = ClusterKeys::parse(&ClusterKeys::generate().unwrap()).unwrap();
        let [mut ours, theirs] =
            [1, 2].map(|slot| Sealer::new(keys.clone(), slot, Limits::default()).unwrap());
        let addresses @ [source, destination] = [1, 2].map(|host| IpAddr::from([10, 0, 0, host]));
        let (target, mut inquirer) =
            (Target { source, destination, subject: Subject::Slot(2) }, Inquirer::new(0, 1));
        let (credential, millis) = (theirs.credentials(destination).next().unwrap(), Duration::from_millis);
        inquirer.ask(Instant::ZERO, target, 1024, millis(540));
        let mut is_awaited = |round: u64, stopped| {
            let challenge = ours.challenge(&mut inquirer.cases.get_mut(&target).unwrap().challenger).unwrap();
            let answer = credential.answer(
                &Challenge::parse(&challenge).unwrap(),
                addresses,
                Presence::Stopped(stopped),
            );
            hear_proof(&mut inquirer.cases, Instant::ZERO + millis(34 * round), &mut ours, &answer.unwrap())
                .is_some()
        };
        assert!(!(0..15).any(|round| is_awaited(round, millis(2))));
        assert!(is_awaited(15, millis(40)));
    }

    #[test]
    fn with_a_key_an_answer_that_is_no_proof_keeps_nobody_waiting() {
        let [source, destination] = [1, 2].map(|host| IpAddr::from([10, 0, 0, host]));
        let target = Target { source, destination, subject: Subject::Slot(2) };
        let is_awaited = |has_key| {
            let mut inquirer = Inquirer::new(0, 1);
            inquirer.ask(Instant::ZERO, target, 1024, Duration::from_millis(100));
            let answer = Inquiry {
                token: inquirer.cases[&target].token,
                ..target.inquiry(Statement::Stopped, has_key)
            };
            hear_answer(&mut inquirer.cases, Instant::ZERO, &answer).is_some()
        };
        assert_eq!([false, true].map(is_awaited), [true, false]);
    }
}
