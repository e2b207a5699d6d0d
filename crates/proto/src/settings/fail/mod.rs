//! Failures on demand: the rules of `--fail`, as they are written.

mod words;

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

pub use self::words::verb_of;
use self::words::{FORMS, VERBS};
use super::keys::{nearest, number, time, unknown, word};
use super::profile::device_name;
use crate::Status;
use crate::units::parse_fraction;

/// Every request and call is held against every rule.
const MAX_RULES: usize = 64;
/// Far off, and still within the range of any clock.
const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);
/// The reason in a rejection by the peer's program.
const CONSUMER_REJECT: u16 = 28;

const ACTIONS: [(&str, Action); 8] = [
    ("completion", Action::Complete(Status::RetryExceeded)),
    ("late", Action::Late(Duration::from_millis(10))),
    ("qp-error", Action::QpError),
    ("port-down", Action::PortDown),
    ("device-fatal", Action::DeviceFatal),
    ("reject", Action::Reject(CONSUMER_REJECT)),
    ("unreachable", Action::Unreachable),
    ("disconnect", Action::Disconnect),
];
const KINDS: &[(&str, RequestKind)] = &[
    ("send", RequestKind::Send),
    ("write", RequestKind::Write),
    ("read", RequestKind::Read),
    ("atomic", RequestKind::Atomic),
    ("recv", RequestKind::Receive),
];

/// What a rule makes happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    /// A call to this verb fails with this error number.
    Call(&'static str, i32),
    /// A request completes with this status.
    Complete(Status),
    /// A completion comes this late.
    Late(Duration),
    /// A QP enters the error state.
    QpError,
    /// The port goes down.
    PortDown,
    /// The device dies.
    DeviceFatal,
    /// A connection is rejected for this reason.
    Reject(u16),
    /// A request to connect gets no answer.
    Unreachable,
    /// A connection is dropped.
    Disconnect,
}

impl Action {
    /// Whether it befalls the device or a connection, and so can happen at a time as well as at a request.
    pub fn is_event(self) -> bool {
        matches!(self, Self::QpError | Self::PortDown | Self::DeviceFatal | Self::Disconnect)
    }

    /// The parameters that it takes. A value with no name is for the first.
    fn parameters(self) -> Vec<&'static str> {
        let own: &[&str] = match self {
            Self::Call(..) => &["errno"],
            Self::Complete(_) => &["status", "op", "device"],
            Self::Late(_) => &["by", "op", "device"],
            Self::Reject(_) => &["reason", "device"],
            Self::Unreachable => &["nth", "device"],
            _ => &["after", "op", "device"],
        };
        let common = ["nth", "every", "share", "times", "after", "for", "seed"];
        own.iter().copied().chain(common.into_iter().filter(|name| !own.contains(name))).collect()
    }
}

/// The requests that a rule can be kept to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RequestKind {
    /// Sends.
    Send,
    /// Writes.
    Write,
    /// Reads.
    Read,
    /// Atomics.
    Atomic,
    /// Receive requests.
    Receive,
}

/// One rule, such as `ibv_reg_mr:errno=ENOMEM,nth=3`. It fires on the occasions that meet all its conditions.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// What happens.
    pub action: Action,
    /// The occasions, counted from 1.
    pub nth: Option<RangeInclusive<u64>>,
    /// Only those whose number is a multiple of this.
    pub every: Option<u64>,
    /// Only this share of them, at random.
    pub share: Option<f64>,
    /// The most times that it fires.
    pub times: Option<u64>,
    /// How long it waits before it starts to count.
    pub after: Duration,
    /// How long the port or the device is out; for other rules, how long they apply.
    pub lasting: Option<Duration>,
    /// The only requests that count.
    pub kind: Option<RequestKind>,
    /// The only device that counts.
    pub device: Option<String>,
    text: String,
}

impl Rule {
    /// Whether it fires at a time, and not on an occasion.
    pub fn is_timed(&self) -> bool {
        let counts =
            self.nth.is_some() || self.every.is_some() || self.share.is_some() || self.kind.is_some();
        self.action.is_event() && !counts
    }

    fn new(name: &str) -> Result<Self, String> {
        let (verb, hyphenated) = (name.replace('-', "_"), name.replace('_', "-"));
        let by_verb = || {
            let verb = VERBS.iter().find(|known| **known == verb_of(&verb))?;
            let allocates = ["create", "alloc_", "reg_", "post"].iter().any(|word| verb[4..].contains(word));
            let errno = if allocates && !verb.contains("_de") { "ENOMEM" } else { "EIO" };
            Some(Action::Call(verb, words::errno(errno).ok()?))
        };
        let action = ACTIONS.iter().find(|(known, _)| *known == hyphenated).map(|(_, action)| *action);
        let Some(action) = action.or_else(by_verb) else {
            let actions = ACTIONS.map(|(name, _)| name);
            let verbs = VERBS.iter().copied().chain(FORMS.iter().map(|(form, _)| *form));
            let prefixed = ["ibv_", "rdma_"].map(|prefix| format!("{prefix}{verb}"));
            let nearest = (verbs.clone().find(|known| prefixed.iter().any(|it| it == known)))
                .or_else(|| nearest(name, verbs.chain(actions).chain(["seed"])));
            return Err(format!(
                "there is no failure `{name}`; did you mean `{}`? (valid: {}, or a verb such as ibv_reg_mr)",
                nearest.unwrap_or_default(),
                actions.join(", ")
            ));
        };
        let (nth, every, share, times, lasting, kind, device) = Default::default();
        let (after, text) = (Duration::ZERO, name.to_owned());
        Ok(Self { action, nth, every, share, times, after, lasting, kind, device, text })
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let span = || time(value).map(|span| span.min(LONGEST));
        match (name, &mut self.action) {
            ("errno", Action::Call(_, errno)) => *errno = words::errno(value)?,
            ("status", Action::Complete(status)) => *status = words::status(value)?,
            ("by", Action::Late(by)) => *by = span()?,
            ("reason", Action::Reject(reason)) => *reason = number(value, 1..=u16::MAX)?,
            ("nth", _) => self.nth = Some(occasions(value)?),
            ("every", _) => self.every = Some(count(value)?),
            ("share", _) => self.share = Some(parse_fraction(value).map_err(|error| error.to_string())?),
            ("times", _) => self.times = Some(count(value)?),
            ("after", _) => self.after = span()?,
            ("for", _) => self.lasting = Some(span()?),
            ("op", _) => self.kind = Some(word(value, KINDS)?),
            _ => self.device = Some(device_name(value)?),
        }
        let separator = if self.text.contains(':') { ',' } else { ':' };
        self.text += &format!("{separator}{name}={value}");
        Ok(())
    }

    /// Refuses what could never happen.
    fn check(&self) -> Result<(), &'static str> {
        let is_for_receives = self.kind == Some(RequestKind::Receive);
        match self.action {
            Action::Complete(Status::LocalLength | Status::LocalProtection) | Action::Late(_) => Ok(()),
            Action::Complete(_) if is_for_receives => {
                Err("a receive request can fail only with status=LOC_LEN_ERR or status=LOC_PROT_ERR")
            }
            _ if is_for_receives => Err("it counts send requests, so op is send, write, read or atomic"),
            Action::QpError | Action::Disconnect if self.is_timed() && self.lasting.is_some() => {
                Err("it happens once and is not undone, so `for` has no meaning")
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

/// Failures on demand, written as rules with `;` between them.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Rules {
    /// In the order given.
    pub all: Vec<Rule>,
    /// Chooses the occasions of the rules that have a share.
    pub seed: u64,
}

impl Rules {
    fn add(&mut self, text: &str) -> Result<(), String> {
        let (head, rest) = text.split_once([':', '=', ',', ' ']).unwrap_or((text, ""));
        let head = head.to_lowercase();
        let seed = |value: &str| number(value, 0..=u64::MAX).map_err(|reason| format!("seed: {reason}"));
        if head == "seed" {
            return seed(rest.trim_start_matches([' ', '='])).map(|seed| self.seed = seed);
        }
        let mut rule = Rule::new(&head)?;
        let (valid, mut given) = (rule.action.parameters(), Vec::new());
        let parts = rest.trim_start_matches([' ', ':']).split([',', ':']).map(str::trim);
        for part in parts.filter(|part| !part.is_empty()) {
            let unnamed = if part.ends_with('%') { "share" } else { valid[0] };
            let (name, value) = part.split_once('=').unwrap_or((unnamed, part));
            let (name, value) = (name.trim().to_lowercase(), value.trim());
            if !valid.contains(&name.as_str()) {
                return Err(format!("{head}: {}", unknown("parameter", &name, &valid)));
            } else if given.contains(&name) {
                return Err(format!("{head}: `{part}` is a second `{name}`; put `;` between two rules"));
            } else if name == "seed" {
                self.seed = seed(value)?;
            } else {
                rule.set(&name, value).map_err(|reason| format!("{head}: {name}: {reason}"))?;
            }
            given.push(name);
        }
        rule.check().map_err(|reason| format!("{rule}: {reason}"))?;
        self.all.push(rule);
        Ok(())
    }
}

impl FromStr for Rules {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut rules = Self::default();
        let is_rule = |text: &&str| !text.is_empty() && !text.eq_ignore_ascii_case("none");
        for text in text.split([';', '\n']).map(str::trim).filter(is_rule) {
            rules.add(text)?;
            if rules.all.len() > MAX_RULES {
                return Err(format!(
                    "there are more than {MAX_RULES} rules; `every` or `nth=3..9` covers many calls"
                ));
            }
        }
        Ok(rules)
    }
}

impl fmt::Display for Rules {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seed = (self.seed != 0).then(|| format!("seed={}", self.seed));
        let parts: Vec<_> = self.all.iter().map(Rule::to_string).chain(seed).collect();
        f.pad(&if parts.is_empty() { "none".to_owned() } else { parts.join(";") })
    }
}

fn count(text: &str) -> Result<u64, String> {
    let count = text.trim().parse().ok().filter(|count| *count > 0);
    count.ok_or_else(|| format!("`{text}` is not a whole number of at least 1"))
}

/// Reads `3`, `3..9` or `3..`.
fn occasions(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once("..").unwrap_or((text, text));
    let range = count(first)?..=if last.is_empty() { u64::MAX } else { count(last)? };
    if range.is_empty() { Err(format!("`{text}` ends before it starts")) } else { Ok(range) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Rules, String> {
        text.parse()
    }

    #[test]
    fn rules_read_back_as_they_are_shown() {
        let rules =
            read("IBV_WR_COMPLETE: eagain, 5%; completion:ibv_wc_rem_access_err,nth=3..,seed=7;").unwrap();
        assert_eq!(
            (rules.all[0].action, rules.all[0].share, rules.seed),
            (Action::Call("ibv_post_send", 11), Some(0.05), 7)
        );
        assert_eq!(rules.all[1].action, Action::Complete(Status::RemoteAccess));
        assert_eq!(rules.all[1].nth, Some(3..=u64::MAX));
        assert_eq!(read(&rules.to_string()).unwrap(), rules);
        assert_eq!(read("none").unwrap(), Rules::default());
    }

    #[test]
    fn what_allocates_runs_out_of_memory_unless_told_otherwise() {
        let errno = |verb| match read(verb).unwrap().all[0].action {
            Action::Call(_, errno) => errno,
            other => panic!("{other:?}"),
        };
        assert_eq!(["ibv_reg_mr", "rdma_create_qp", "ibv_post_recv"].map(errno), [12; 3]);
        assert_eq!(["ibv_dereg_mr", "ibv_dealloc_pd", "ibv_modify_qp"].map(errno), [5; 3]);
    }

    #[test]
    fn a_mistake_names_its_word_and_the_nearest() {
        for (text, complaint) in [
            ("ibv_reg_rm", "`ibv_reg_rm`; did you mean `ibv_reg_mr`?"),
            ("post_send:nth=1", "`post_send`; did you mean `ibv_post_send`?"),
            ("port-dwon", "`port-dwon`; did you mean `port-down`?"),
            ("ibv_reg_mr:errno=ENOMEN", "`ENOMEN`; did you mean `ENOMEM`?"),
            ("ibv_reg_mr:shar=1%", "`shar`; did you mean `share`?"),
            ("completion:status=RETRY_EXCEEDED", "did you mean `RETRY_EXC_ERR`?"),
            ("completion:op=wirte", "`wirte`; did you mean `write`?"),
            ("completion:op=recv", "only with status=LOC_LEN_ERR"),
            ("late:by=5", "`5` is not a time"),
            ("qp-error:nth=0", "`0` is not a whole number"),
            ("qp-error:nth=5..3", "ends before it starts"),
            ("qp-error:for=1s", "`for` has no meaning"),
            ("ibv_reg_mr:EIO,ibv_alloc_pd", "put `;` between two rules"),
            (&"late;".repeat(65), "more than 64 rules"),
        ] {
            assert!(read(text).unwrap_err().contains(complaint), "{text}: {:?}", read(text));
        }
    }
}
