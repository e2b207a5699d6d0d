//! The card that a device poses as: its names, its GID table, its link rate and its limits.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::keys::{nearest, number, pairs, unknown, unknown_as, word};
use crate::units::{Rate, parse_size};

/// The built-in profiles. The figures are those of published `ibv_devinfo -v` output, for a ConnectX-5 (firmware
/// 16.31) and for Soft-RoCE. It does not show the inline limit: mlx5 has room for 828 bytes in a work request of
/// an RC QP, and Soft-RoCE for as many as its 32 SGEs would take.
const BUILT_IN: [(&str, &str); 3] = [
    (
        "mlx5",
        "name=mlx5_0, gids=v1-and-v2, gid_tbl_len=255, rate=100Gbps, locked_memory=ulimit, max_inline_data=828, \
         max_qp=262144, max_qp_wr=32768, max_sge=30, max_cq=16777216, max_cqe=4194303, max_mr=16777216, \
         max_pd=8388608, max_qp_rd_atom=16, max_srq=8388608, max_srq_wr=32767, max_srq_sge=31, max_msg_sz=1GiB",
    ),
    (
        "rxe",
        "name=rxe0, gids=v2, gid_tbl_len=1024, rate=10Gbps, locked_memory=ulimit, max_inline_data=512, \
         max_qp=1048560, max_qp_wr=1048576, max_sge=32, max_cq=1048576, max_cqe=32767, max_mr=524287, \
         max_pd=1048576, max_qp_rd_atom=128, max_srq=917503, max_srq_wr=1048576, max_srq_sge=27, max_msg_sz=8MiB",
    ),
    ("none", ""),
];
const OTHER_KEYS: [&str; 6] = ["base", "name", "gids", "gid_tbl_len", "rate", "locked_memory"];
const LAYOUTS: &[(&str, GidLayout)] =
    &[("addresses", GidLayout::Addresses), ("v2", GidLayout::V2), ("v1-and-v2", GidLayout::V1AndV2)];
/// `ibv_device` has 64 bytes for a name, and later devices add a number.
const LONGEST_NAME: usize = 56;

/// A link as verbs describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkRate {
    /// All its lanes together, in Mbit/s.
    pub mbps: u32,
    /// The code for the number of lanes, as in `ibv_port_attr`.
    pub width: u8,
    /// The code for a lane's rate, likewise.
    pub speed: u8,
    /// Both, as sysfs names them.
    pub lanes: &'static str,
}

/// One lane of 25 Gbit/s, which is about what UDP sockets carry. Programs use it only for estimates.
const OWN_RATE: LinkRate = LinkRate { mbps: 25_000, width: 1, speed: 32, lanes: "1X EDR" };
const RATES: [LinkRate; 10] = [
    LinkRate { mbps: 2_500, width: 1, speed: 1, lanes: "1X SDR" },
    LinkRate { mbps: 10_000, width: 1, speed: 4, lanes: "1X QDR" },
    OWN_RATE,
    LinkRate { mbps: 40_000, width: 2, speed: 4, lanes: "4X QDR" },
    LinkRate { mbps: 50_000, width: 1, speed: 64, lanes: "1X HDR" },
    LinkRate { mbps: 56_000, width: 2, speed: 16, lanes: "4X FDR" },
    LinkRate { mbps: 100_000, width: 2, speed: 32, lanes: "4X EDR" },
    LinkRate { mbps: 200_000, width: 2, speed: 64, lanes: "4X HDR" },
    LinkRate { mbps: 400_000, width: 2, speed: 128, lanes: "4X NDR" },
    LinkRate { mbps: 800_000, width: 4, speed: 128, lanes: "8X NDR" },
];

/// Where in the GID table the interface's addresses are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GidLayout {
    /// From index 0, IPv4 first.
    Addresses,
    /// After a link-local GID, as Linux has it for a device that speaks only RoCEv2.
    V2,
    /// The same with each GID twice, as RoCEv1 and then as RoCEv2.
    V1AndV2,
}

/// How much memory a process may have registered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LockedMemory {
    /// Any amount.
    Unlimited,
    /// What Linux would let it pin.
    Ulimit,
    /// So many bytes.
    Bytes(u64),
}

macro_rules! limits {
    ($($(#[$doc:meta])* $field:ident: $key:literal from $least:literal,)*) => {
        /// The most that a program may ask for. In a profile they have the names that `ibv_devinfo -v` gives them.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct Limits {
            $($(#[$doc])* pub $field: u32,)*
        }

        impl Limits {
            const KEYS: &[&str] = &[$($key),*];
            const NONE: Self = Self { $($field: u32::MAX,)* };

            /// The lower of each.
            pub fn min(self, other: Self) -> Self {
                Self { $($field: self.$field.min(other.$field),)* }
            }

            /// A limit, and the least that it can be.
            fn named(&mut self, key: &str) -> Option<(&mut u32, u32)> {
                match key {
                    $($key => Some((&mut self.$field, $least)),)*
                    _ => None,
                }
            }
        }
    };
}

limits! {
    /// Bytes inline.
    inline: "max_inline_data" from 0,
    /// QPs.
    qps: "max_qp" from 1,
    /// Requests in a send or a receive queue.
    queue_depth: "max_qp_wr" from 1,
    /// Scatter-gather entries in a request.
    sges: "max_sge" from 1,
    /// Completion queues.
    cqs: "max_cq" from 1,
    /// Completions in a queue.
    cq_depth: "max_cqe" from 1,
    /// Memory regions.
    regions: "max_mr" from 1,
    /// Protection domains.
    domains: "max_pd" from 1,
    /// Reads and atomics in flight on a QP, each way.
    reads: "max_qp_rd_atom" from 1,
    /// Shared receive queues.
    srqs: "max_srq" from 0,
    /// Requests in one.
    srq_depth: "max_srq_wr" from 0,
    /// Scatter-gather entries in each of those.
    srq_sges: "max_srq_sge" from 0,
    /// Bytes in a message.
    message: "max_msg_sz" from 256,
}

/// The card that a device poses as, written as `mlx5`, as `rxe:max_qp=16,name=rxe3`, or as the path of a file.
#[derive(Clone, Debug, PartialEq)]
pub struct Profile {
    /// The first device's name.
    name: String,
    /// The layout of the GID table.
    pub gids: GidLayout,
    /// The least length of the GID table, so that it need not grow when the interface gains an address.
    pub gid_table_len: usize,
    /// What the port reports.
    pub rate: LinkRate,
    /// How much memory may be registered.
    pub locked_memory: LockedMemory,
    /// The device's own limits hold too.
    pub limits: Limits,
    base: &'static str,
    changes: Vec<String>,
    file: Option<PathBuf>,
}

impl Default for Profile {
    fn default() -> Self {
        Self {
            name: "veroce0".to_owned(),
            gids: GidLayout::Addresses,
            gid_table_len: 32,
            rate: OWN_RATE,
            locked_memory: LockedMemory::Unlimited,
            limits: Limits::NONE,
            base: "none",
            changes: Vec::new(),
            file: None,
        }
    }
}

impl Profile {
    /// The built-in profile of this name.
    pub fn built_in(name: &str) -> Result<Self, String> {
        let found = BUILT_IN.iter().find(|(known, _)| known.eq_ignore_ascii_case(name));
        let (base, keys) = found.ok_or_else(|| unknown("profile", name, &BUILT_IN.map(|(name, _)| name)))?;
        let mut profile = Self { base, ..Self::default() };
        pairs(keys, "")?.iter().try_for_each(|(key, value)| profile.set(key, value))?;
        Ok(Self { changes: Vec::new(), ..profile })
    }

    /// The file that is yet to be read, if that is all that is known of it.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Whether it starts from a card's, and so has Linux's refusals too.
    #[doc(hidden)]
    pub fn is_card(&self) -> bool {
        self.base != "none"
    }

    /// Whether the devices have other names than veroce's.
    pub fn renames(&self) -> bool {
        self.name != "veroce0"
    }

    /// The name of the device at this place in the list. The names count on from the first's.
    pub fn device_name(&self, place: usize) -> String {
        let stem = self.name.trim_end_matches(|c: char| c.is_ascii_digit());
        match self.name[stem.len()..].parse::<u32>() {
            _ if place == 0 => self.name.clone(),
            Ok(first) => format!("{stem}{}", first as usize + place),
            Err(_) => format!("{}{place}", self.name),
        }
    }

    /// Changes one key, whose name may be in any letter case and have `-` for `_`.
    pub fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        let key = &*name.to_lowercase().replace('-', "_");
        let outcome = match key {
            "name" => device_name(value).map(|name| self.name = name),
            "gids" => word(value, LAYOUTS).map(|layout| self.gids = layout),
            "gid_tbl_len" => number(value, 1..=1024).map(|len| self.gid_table_len = len),
            "rate" => link_rate(value).map(|rate| self.rate = rate),
            "locked_memory" => locked_memory(value).map(|most| self.locked_memory = most),
            "base" => Err("it is given twice".to_owned()),
            _ => match self.limits.named(key) {
                Some((limit, least)) => amount(value, least).map(|amount| *limit = amount),
                None => return Err(unknown_as("key", name, key, &[&OTHER_KEYS[..], Limits::KEYS].concat())),
            },
        };
        outcome.map_err(|reason| format!("{key}: {reason}"))?;
        self.changes.push(format!("{key}={value}"));
        Ok(())
    }
}

impl FromStr for Profile {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let end = text.find([':', ',', '=']).unwrap_or(text.len());
        let (head, rest) = (text[..end].trim(), &text[end..]);
        let is_word = head.chars().all(|c| c.is_alphanumeric() || "-_".contains(c));
        let (mut profile, changes) = if text.is_empty() {
            (Self::default(), Vec::new())
        } else if is_word && rest.starts_with('=') {
            let mut changes = pairs(text, "max_qp=16")?;
            let base = changes.iter().position(|(key, _)| key == "base").map(|at| changes.remove(at).1);
            (Self::built_in(base.as_deref().unwrap_or("none"))?, changes)
        } else if is_word && rest.contains('=') || Self::built_in(head).is_ok() {
            (Self::built_in(head)?, pairs(rest.get(1..).unwrap_or_default(), "mlx5:max_qp=16")?)
        } else {
            return Ok(Self { file: Some(text.into()), ..Self::default() });
        };
        changes.iter().try_for_each(|(key, value)| profile.set(&key.replace('-', "_"), value))?;
        Ok(profile)
    }
}

impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.file {
            Some(file) => write!(f, "{}", file.display()),
            None if self.changes.is_empty() => f.pad(self.base),
            None => write!(f, "{}:{}", self.base, self.changes.join(",")),
        }
    }
}

/// It becomes the name of a directory, and a part of `UCX_NET_DEVICES`.
pub(super) fn device_name(text: &str) -> Result<String, String> {
    let is_fit = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.len() <= LONGEST_NAME
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_-.".contains(c));
    is_fit.then(|| text.to_owned()).ok_or_else(|| {
        format!("`{text}` is not a name such as mlx5_0: a letter, then letters, digits or `_-.`, {LONGEST_NAME} in all")
    })
}

fn link_rate(text: &str) -> Result<LinkRate, String> {
    let bps = text.parse::<Rate>().map_err(|error| error.to_string())?.bps();
    let bps_of = |rate: &LinkRate| u64::from(rate.mbps) * 1_000_000;
    let closest = RATES.into_iter().min_by_key(|rate| bps_of(rate).abs_diff(bps)).unwrap_or(OWN_RATE);
    if bps_of(&closest) == bps {
        return Ok(closest);
    }
    let name = |rate: LinkRate| format!("{}Gbps", f64::from(rate.mbps) / 1e3);
    let valid = RATES.map(name).join(", ");
    Err(format!("verbs cannot report `{text}`; did you mean `{}`? (valid: {valid})", name(closest)))
}

fn locked_memory(text: &str) -> Result<LockedMemory, String> {
    match text.to_lowercase().as_str() {
        "unlimited" => Ok(LockedMemory::Unlimited),
        "ulimit" => Ok(LockedMemory::Ulimit),
        plain if plain.starts_with(char::is_alphabetic) => {
            let nearest = nearest(plain, ["ulimit", "unlimited"]).unwrap_or_default();
            Err(format!("`{text}` is not `ulimit`, `unlimited` or a size; did you mean `{nearest}`?"))
        }
        _ => parse_size(text).map(LockedMemory::Bytes).map_err(|error| error.to_string()),
    }
}

/// A whole number, which may be in hexadecimal or have a unit such as `MiB`.
fn amount(text: &str, least: u32) -> Result<u32, String> {
    let plain = text.to_lowercase();
    let read = match plain.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None if plain.ends_with(char::is_alphabetic) => parse_size(text).ok(),
        None => plain.parse().ok(),
    };
    let amount = read.map(|amount| amount.try_into().unwrap_or(u32::MAX)).filter(|amount| *amount >= least);
    amount.ok_or_else(|| format!("`{text}` is not a whole number of at least {least}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Profile, String> {
        text.parse()
    }

    #[test]
    fn a_profile_is_a_name_with_changes_or_else_a_file() {
        let changed = read("MLX5: max_qp=0x10, rate=200 Gbit/s").unwrap();
        assert_eq!((changed.limits.qps, changed.limits.sges, changed.rate.lanes), (16, 30, "4X HDR"));
        assert_eq!(read(&changed.to_string()).unwrap(), changed);
        assert_eq!(read("max_qp=0x10,rate=200 Gbit/s,base=mlx5").unwrap(), changed);
        assert_eq!(read("rxe").unwrap().limits.message, 8 << 20);
        for file in ["card.toml", "cards/a=b", "mlx4"] {
            assert_eq!(read(file).unwrap().file(), Some(Path::new(file)));
        }
    }

    #[test]
    fn names_count_on_from_the_first() {
        let names = |first: &str| [0, 2].map(|place| read(first).unwrap().device_name(place));
        assert_eq!(names("mlx5"), ["mlx5_0", "mlx5_2"]);
        assert_eq!(names("name=rocep0s9"), ["rocep0s9", "rocep0s11"]);
        assert_eq!(names("name=card"), ["card", "card2"]);
    }

    #[test]
    fn a_mistake_names_its_word_and_the_nearest() {
        for (text, complaint) in [
            ("mxl5:max_qp=1", "`mxl5`; did you mean `mlx5`?"),
            ("rxe:max_sges=1", "`max_sges`; did you mean `max_sge`?"),
            ("gids=v1-v2", "`v1-v2`; did you mean `v1-and-v2`?"),
            ("rate=90G", "`90G`; did you mean `100Gbps`?"),
            ("locked_memory=ulimt", "did you mean `ulimit`?"),
            ("max_qp=0", "max_qp: `0` is not a whole number of at least 1"),
            ("max_qp=1.5", "`1.5` is not a whole number"),
            ("name=../x", "`../x` is not a name"),
        ] {
            assert!(read(text).unwrap_err().contains(complaint), "{text}: {:?}", read(text));
        }
    }
}
