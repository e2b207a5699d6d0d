//! Faults on demand.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use super::keys::{pairs, unknown};
use crate::units::{format_duration, parse_duration, parse_fraction};

/// Faults to inflict on each packet sent, written as `loss=2%,reorder=5%,delay=200us,seed=7`.
/// The shares run from 0 to 1.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Impairment {
    /// The share dropped.
    pub loss: f64,
    /// The share overtaken by later packets.
    pub reorder: f64,
    /// The share sent twice.
    pub duplicate: f64,
    /// The share with a bit flipped.
    pub corrupt: f64,
    /// The share of veRoCE data packets cut to their headers, as a congested switch would.
    pub trim: f64,
    /// The time added to every packet.
    pub delay: Duration,
    /// Makes the choice of packets repeatable.
    pub seed: Option<u64>,
}

const FAULTS: [&str; 7] = ["loss", "reorder", "duplicate", "corrupt", "trim", "delay", "seed"];

impl Impairment {
    /// Whether every packet goes out as it is.
    pub fn is_none(&self) -> bool {
        Self { seed: None, ..*self } == Self::default()
    }
}

impl FromStr for Impairment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut faults = Self::default();
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(faults);
        }
        for (name, value) in pairs(text, "loss=2%")? {
            let share = || parse_fraction(&value).map_err(|error| format!("{name}: {error}"));
            match name.as_str() {
                "loss" => faults.loss = share()?,
                "reorder" => faults.reorder = share()?,
                "duplicate" => faults.duplicate = share()?,
                "corrupt" => faults.corrupt = share()?,
                "trim" => faults.trim = share()?,
                "delay" => {
                    faults.delay = parse_duration(&value).map_err(|error| format!("delay: {error}"))?
                }
                "seed" => {
                    faults.seed =
                        Some(value.parse().map_err(|_| format!("seed: `{value}` is not a whole number"))?)
                }
                _ => return Err(unknown("fault", &name, &FAULTS)),
            }
        }
        Ok(faults)
    }
}

impl fmt::Display for Impairment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shares = FAULTS.iter().zip([self.loss, self.reorder, self.duplicate, self.corrupt, self.trim]);
        let mut parts: Vec<_> = shares
            .filter(|(_, share)| *share > 0.0)
            .map(|(name, share)| format!("{name}={}%", (share * 1e12).round() / 1e10))
            .collect();
        if !self.delay.is_zero() {
            parts.push(format!("delay={}", format_duration(self.delay).replace(' ', "")));
        }
        parts.extend(self.seed.map(|seed| format!("seed={seed}")));
        f.pad(&if parts.is_empty() { "none".to_owned() } else { parts.join(",") })
    }
}
