//! The three forms of a record: one line, every field, and JSON. The last two share one list of fields.

mod cm;
mod fields;
mod ink;
mod line;

use std::fmt;

use serde::ser::{Serialize, SerializeMap, Serializer};
use veroce_wire::{Layout, Nak, Protocol, Syndrome};

pub(crate) use cm::named_qp;

use crate::Record;

/// A field's value. Only 32 bits or fewer are a number in JSON, since many readers round longer ones.
#[derive(Clone, Copy)]
enum Value<'a> {
    Number(u64),
    /// A number that people know in this many hexadecimal digits.
    Hex(u64, usize),
    Seconds(f64),
    Flag(bool),
    Text(&'a dyn fmt::Display),
}

/// Takes a header's name and some of its fields.
type Visit<'a> = dyn FnMut(&'static str, &[(&'static str, Value)]) + 'a;

fn number(value: impl Into<u64>) -> Value<'static> {
    Value::Number(value.into())
}

fn hex<T: Into<u64>>(value: T) -> Value<'static> {
    Value::Hex(value.into(), 2 * size_of::<T>())
}

fn qp(qpn: veroce_wire::Qpn) -> Value<'static> {
    Value::Hex(qpn.get().into(), 6)
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Hex(number, digits) => write!(f, "0x{number:0digits$x}"),
            Self::Seconds(seconds) => write!(f, "{seconds:.9}"),
            Self::Flag(set) => f.write_str(if *set { "yes" } else { "no" }),
            Self::Text(text) => text.fmt(f),
        }
    }
}

impl Serialize for Value<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Number(number) | Self::Hex(number, ..=8) => to.serialize_u64(number),
            Self::Seconds(seconds) => to.serialize_f64(seconds),
            Self::Flag(set) => to.serialize_bool(set),
            Self::Hex(..) | Self::Text(_) => to.collect_str(self),
        }
    }
}

impl Serialize for Record<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let (mut map, mut outcome) = (to.serialize_map(None)?, Ok(()));
        fields::visit(self, &mut |_, fields| {
            if outcome.is_ok() {
                outcome = fields.iter().try_for_each(|(name, value)| map.serialize_entry(name, value));
            }
        });
        outcome.and_then(|()| map.end())
    }
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = ink::Ink::new();
        line::write(self, &mut line);
        let (mut outcome, mut current) = (f.write_str(line.as_str()), "");
        if f.alternate() {
            fields::visit(self, &mut |header, fields| {
                for (name, value) in fields {
                    let label = if std::mem::replace(&mut current, header) == header { "" } else { header };
                    outcome = outcome.and_then(|()| write!(f, "\n    {label:<13}{name:<28}{value}"));
                }
            });
        }
        outcome
    }
}

/// A layout's extension headers, in order. Its own iterator would try every flag there is.
fn headers(layout: Layout) -> impl Iterator<Item = Layout> {
    let mut rest = (layout - Layout::PAYLOAD).bits();
    std::iter::from_fn(move || {
        let lowest = rest & rest.wrapping_neg();
        rest ^= lowest;
        (lowest != 0).then_some(Layout::from_bits_retain(lowest))
    })
}

/// Bytes in hexadecimal, with a separator.
pub(crate) struct Octets<'a>(pub &'a [u8], pub &'static str);

impl fmt::Display for Octets<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut bytes = self.0.iter().enumerate();
        bytes.try_for_each(|(index, byte)| write!(f, "{}{byte:02x}", if index == 0 { "" } else { self.1 }))
    }
}

/// What a syndrome says.
pub(crate) fn verdict(protocol: Protocol, syndrome: Syndrome) -> &'static str {
    match syndrome {
        Syndrome::Ack(_) => "ACK",
        Syndrome::Rnr(_) => "RNR NAK",
        Syndrome::Nak(Nak::Sequence) if protocol == Protocol::Veroce => "Packet Drop NAK",
        Syndrome::Nak(Nak::Sequence) => "NAK: PSN sequence error",
        Syndrome::Nak(Nak::InvalidRequest) => "NAK: invalid request",
        Syndrome::Nak(Nak::RemoteAccess) => "NAK: remote access error",
        Syndrome::Nak(Nak::RemoteOperation) => "NAK: remote operational error",
        Syndrome::Reserved(_) => "reserved syndrome",
    }
}
