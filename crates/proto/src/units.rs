//! Rates, sizes, times and shares, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

/// Text that is not the quantity asked for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not {expected}")]
pub struct UnitError {
    text: String,
    expected: &'static str,
}

/// A rate of transmission.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rate(u64);

impl Rate {
    /// So many bits a second.
    #[inline]
    pub const fn from_bps(bits_per_second: u64) -> Self {
        Self(bits_per_second)
    }

    /// So many gigabits a second.
    pub const fn from_gbps(gigabits_per_second: u64) -> Self {
        Self(gigabits_per_second * 1_000_000_000)
    }

    /// Bits a second.
    #[inline]
    pub const fn bps(self) -> u64 {
        self.0
    }

    /// The bytes sent in `span`.
    #[inline]
    pub fn bytes_in(self, span: Duration) -> u64 {
        (self.0 as f64 * span.as_secs_f64() / 8.0) as u64
    }
}

impl FromStr for Rate {
    type Err = UnitError;

    /// Reads `400Gbps`, `1 gbit`, `2.5 Gbit/s`, `100G` or, in bytes, `50MB/s` or `50MBps`.
    fn from_str(text: &str) -> Result<Self, UnitError> {
        quantity(text, "a rate such as 400Gbps or 500 Mbit/s", |unit| {
            let (prefix, bits) = match unit.strip_suffix("B/s").or(unit.strip_suffix("Bps")) {
                Some(prefix) => (prefix.to_lowercase(), 8.0),
                None => {
                    let unit = unit.to_lowercase();
                    let suffixes = ["bits/s", "bit/s", "bits", "bit", "bps", "b/s", "b"];
                    (
                        suffixes
                            .iter()
                            .find_map(|suffix| unit.strip_suffix(suffix))
                            .unwrap_or(&unit)
                            .to_owned(),
                        1.0,
                    )
                }
            };
            (!unit.is_empty()).then_some(decimal_prefix(&prefix)? * bits)
        })
        .map(Self)
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [(1e12, "Tbit/s"), (1e9, "Gbit/s"), (1e6, "Mbit/s"), (1e3, "kbit/s"), (1.0, "bit/s")];
        f.pad(&scaled(self.0 as f64, &units))
    }
}

/// Reads bytes: `4096`, `4KiB`, `1.5 MB`. A bare `K`, `M` or `G` is binary, as in most programs' options.
pub fn parse_size(text: &str) -> Result<u64, UnitError> {
    quantity(text, "a size such as 4096, 64KiB or 1MB", |unit| {
        let unit = unit.to_lowercase();
        let binary = |prefix: &str| ["", "k", "m", "g", "t"].iter().position(|p| *p == prefix);
        let bare =
            unit.strip_suffix("ib").or_else(|| unit.strip_suffix('i')).filter(|prefix| !prefix.is_empty());
        match binary(bare.unwrap_or(&unit)) {
            Some(power) => Some(1024f64.powi(power as i32)),
            None => {
                decimal_prefix(["bytes", "byte", "b"].iter().find_map(|suffix| unit.strip_suffix(suffix))?)
            }
        }
    })
}

/// Reads a time: `200us`, `1.5 ms`, `2s`. Only zero needs no unit.
pub fn parse_duration(text: &str) -> Result<Duration, UnitError> {
    let is_zero = text.trim().parse() == Ok(0.0);
    quantity(text, "a time such as 200us, 1.5ms or 2s", |unit| match unit.to_lowercase().as_str() {
        "ps" => Some(1e-3),
        "ns" | "nsec" => Some(1.0),
        "us" | "\u{b5}s" | "\u{3bc}s" | "usec" => Some(1e3),
        "ms" | "msec" => Some(1e6),
        "s" | "sec" | "second" | "seconds" => Some(1e9),
        "m" | "min" | "minute" | "minutes" => Some(60e9),
        "h" | "hour" | "hours" => Some(3600e9),
        "" if is_zero => Some(1.0),
        _ => None,
    })
    .map(Duration::from_nanos)
}

/// Reads a share from 0 to 1: `2%`, `0.02` or `1/256`.
pub fn parse_fraction(text: &str) -> Result<f64, UnitError> {
    let number = |text: &str| text.trim().parse::<f64>().ok();
    let share = match (text.trim().strip_suffix('%'), text.split_once('/')) {
        (Some(percent), _) => number(percent).map(|percent| percent / 100.0),
        (None, Some((above, below))) => number(above).zip(number(below)).map(|(above, below)| above / below),
        (None, None) => number(text),
    };
    share.filter(|share| (0.0..=1.0).contains(share)).ok_or_else(|| UnitError {
        text: text.to_owned(),
        expected: "a share from 0% to 100%, such as 2% or 0.02",
    })
}

/// Writes bytes to three decimals: `1.5 MiB`.
pub fn format_size(bytes: u64) -> String {
    scaled(bytes as f64, &[(1024f64.powi(3), "GiB"), (1024f64.powi(2), "MiB"), (1024.0, "KiB"), (1.0, "B")])
}

/// Writes a time to three decimals: `1.5 us`.
pub fn format_duration(span: Duration) -> String {
    scaled(span.as_nanos() as f64, &[(1e9, "s"), (1e6, "ms"), (1e3, "us"), (1.0, "ns")])
}

fn scaled(value: f64, units: &[(f64, &str)]) -> String {
    let (scale, unit) = units.iter().find(|(scale, _)| value >= *scale).unwrap_or(&units[units.len() - 1]);
    format!("{} {unit}", (value / scale * 1e3).round() / 1e3)
}

fn decimal_prefix(prefix: &str) -> Option<f64> {
    ["", "k", "m", "g", "t"].iter().position(|p| *p == prefix).map(|power| 1e3f64.powi(power as i32))
}

/// A number that is not negative, times what `scale` makes of the unit after it.
fn quantity(
    text: &str,
    expected: &'static str,
    scale: impl Fn(&str) -> Option<f64>,
) -> Result<u64, UnitError> {
    let plain = text.trim().replace('_', "");
    let end = plain.find(|c: char| !(c.is_ascii_digit() || ".eE+-".contains(c))).unwrap_or(plain.len());
    let (number, unit) = plain.split_at(end);
    let value = number.parse::<f64>().ok().zip(scale(unit.trim())).map(|(number, scale)| number * scale);
    value
        .filter(|value| (0.0..u64::MAX as f64).contains(value))
        .map(|value| value.round() as u64)
        .ok_or_else(|| UnitError { text: text.to_owned(), expected })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_are_bits_unless_they_say_bytes() {
        for text in [
            "400Gbps",
            "400 gbit",
            "400 Gbit/s",
            "400G",
            "400GBPS",
            "400Gb/s",
            "50GB/s",
            "50GBps",
            "4e5 Mbps",
        ] {
            assert_eq!(text.parse(), Ok(Rate::from_gbps(400)), "{text}");
        }
        for text in ["400", "fast", "-1Gbps", "", "1e99Gbps"] {
            assert!(text.parse::<Rate>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_tell_binary_from_decimal() {
        let sizes = ["4096", "4KiB", "4k", "4 kB", "1.5MB", "1_000 bytes", "2gib"]
            .map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [4096, 4096, 4096, 4000, 1_500_000, 1000, 2 << 30]);
        assert!(parse_size("4 apples").is_err());
    }

    #[test]
    fn a_time_needs_its_unit() {
        let times = ["1.5 us", "0.001ms", "1.5\u{b5}s", "0", "2S"]
            .map(|text| parse_duration(text).unwrap().as_nanos());
        assert_eq!(times, [1500, 1000, 1500, 0, 2_000_000_000]);
        assert_eq!(
            parse_duration("5").unwrap_err().to_string(),
            "`5` is not a time such as 200us, 1.5ms or 2s"
        );
    }

    #[test]
    fn a_share_is_at_most_the_whole() {
        assert_eq!(["2%", "0.02", "1/50", " 2 % "].map(parse_fraction), [const { Ok(0.02) }; 4]);
        assert!(["2", "101%", "nan", "1/0", "-1%"].iter().all(|text| parse_fraction(text).is_err()));
    }
}
