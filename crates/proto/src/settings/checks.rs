//! The kinds of misuse that `--check` looks for.

use std::fmt;
use std::str::FromStr;

use super::keys::unknown;

/// A kind of misuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Check {
    /// A send buffer changed before its completion was polled.
    SendBuffer,
    /// Memory was deregistered or unmapped under a request.
    MemoryInUse,
    /// A CQ has less room than its queues can need.
    CqSize,
    /// A send queue is full of unsignalled requests.
    Unsignaled,
    /// A Send found no receive request.
    NoReceive,
    /// The two ends of a connection disagree.
    Attributes,
    /// An object is destroyed with events unacknowledged.
    UnackedEvent,
    /// Objects are left at exit.
    Leak,
    /// A call works here and would not on Linux.
    Portability,
}

const NAMES: [&str; 9] = [
    "send-buffer",
    "memory-in-use",
    "cq-size",
    "unsignaled",
    "no-receive",
    "attributes",
    "unacked-event",
    "leak",
    "portability",
];

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize])
    }
}

/// A set of [`Check`]s, written as `true`, `false`, `send-buffer,leak` or, for all but some, `-cq-size,-leak`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Checks(pub u16);

impl Checks {
    const ALL: Self = Self((1 << NAMES.len()) - 1);

    /// Whether any check is on.
    #[inline]
    pub fn any(self) -> bool {
        self.0 != 0
    }

    /// Whether this one is.
    #[inline]
    pub fn has(self, check: Check) -> bool {
        self.0 >> check as u8 & 1 == 1
    }
}

impl FromStr for Checks {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let plain = text.to_lowercase().replace('_', "-");
        let mut checks = if plain.starts_with('-') { Self::ALL } else { Self(0) };
        for word in plain.split(',').map(str::trim) {
            let name = word.trim_start_matches('-');
            match (word, NAMES.iter().position(|known| *known == name)) {
                ("true" | "1" | "yes" | "on" | "all", _) => checks = Self::ALL,
                ("false" | "0" | "no" | "off" | "none", _) => checks = Self(0),
                (_, Some(bit)) if word == name => checks.0 |= 1 << bit,
                (_, Some(bit)) => checks.0 &= !(1 << bit),
                _ => return Err(unknown("check", name, &[&NAMES[..], &["true", "false"]].concat())),
            }
        }
        Ok(checks)
    }
}

impl fmt::Display for Checks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chosen = NAMES.iter().zip(0..).filter(|(_, bit)| self.0 >> bit & 1 == 1);
        match *self {
            Self::ALL => f.pad("true"),
            Self(0) => f.pad("false"),
            _ => f.pad(&chosen.map(|(name, _)| *name).collect::<Vec<_>>().join(",")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn checks_are_chosen_or_left_out_by_name() {
        let read = |text: &str| text.parse::<Checks>().map(|checks| checks.to_string());
        assert_eq!(read("ON").unwrap(), "true");
        assert_eq!(read("leak, Send_Buffer").unwrap(), "send-buffer,leak");
        let most = "send-buffer,memory-in-use,unsignaled,no-receive,attributes,unacked-event,portability";
        assert_eq!(read("-cq-size,-leak").unwrap(), most);
        assert!(read("-leek").unwrap_err().contains("`leek`; did you mean `leak`?"));
    }
}
