//! A record as one line: where and when, then what matters most for its kind, then anything amiss.

use std::fmt::{self, Formatter};
use std::net::SocketAddr;

use veroce_wire::{Bth, Ecn, Envelope, Header, Kind, Layout, ParseError, Protocol, SackEth, Syndrome, icrc};

use super::{Octets, verdict};
use crate::{Body, IcrcCheck, Pause, Record, Transport};

/// A SACK's line names at most this many stretches of missing packets.
const HOLES_SHOWN: usize = 4;

pub fn write(record: &Record, f: &mut Formatter<'_>) -> fmt::Result {
    match record.segment {
        Some(segment) => write!(f, "{:>6}.{segment:<2}", record.frame)?,
        None => write!(f, "{:>6}   ", record.frame)?,
    }
    let micros = record.since_start_nanos.unsigned_abs() / 1000;
    let sign = if record.since_start_nanos < 0 { '-' } else { ' ' };
    write!(f, "{sign}{}.{:06}  ", micros / 1_000_000, micros % 1_000_000)?;
    match &record.body {
        Body::Transport(packet) => transport(packet, f)?,
        Body::Stub { envelope, len } => {
            route(envelope, f)?;
            match runt(*len) {
                Some(error) => write!(f, "[malformed: {error}]")?,
                None => write!(f, "{len} bytes [the snap length cuts the BTH]")?,
            }
        }
        Body::Pause { source, pause } => mac_control(source, pause, f)?,
    }
    record.vlan.map_or(Ok(()), |vlan| write!(f, " vlan {} priority {}", vlan.id, vlan.priority))
}

/// What is wrong with a packet of this length, if it is too short for any opcode.
pub fn runt(len: usize) -> Option<ParseError> {
    let needed = Bth::LEN + icrc::LEN;
    (len < needed).then_some(ParseError::Truncated { len, needed })
}

fn route(envelope: &Envelope, f: &mut Formatter<'_>) -> fmt::Result {
    let Envelope { protocol, source, destination, source_port, .. } = *envelope;
    match protocol {
        Protocol::RoceV1 => write!(f, "{source} > {destination}  {protocol}  "),
        _ => write!(f, "{} > {destination}  {protocol}  ", SocketAddr::new(source, source_port)),
    }
}

fn transport(packet: &Transport, f: &mut Formatter<'_>) -> fmt::Result {
    let bth = &packet.header.bth;
    route(&packet.envelope, f)?;
    if let Some(mad) = packet.cm() {
        super::cm::brief(&mad, f)?;
    } else {
        write!(f, "qp {} psn {:<8} ", bth.dest_qp, bth.psn)?;
        match packet.opcode {
            Some(opcode) => write!(f, "{opcode}")?,
            None => write!(f, "opcode {:#04x}", packet.bytes[0])?,
        }
        extensions(packet, f)?;
    }
    let flags = [
        (bth.ack_request, " [ack request]"),
        (bth.solicited, " [solicited]"),
        (bth.retransmission, " [resent]"),
        (packet.envelope.traffic_class.ecn() == Ecn::Ce, " [CE]"),
        (bth.becn && bth.opcode.kind() != Kind::Cnp, " [BECN]"),
        (packet.trimmed, " [trimmed]"),
        (packet.icrc == IcrcCheck::Bad, " [bad ICRC]"),
        (packet.hides_rest, " [the snap length hides the rest of the batch]"),
    ];
    flags.iter().filter(|(set, _)| *set).try_for_each(|(_, flag)| f.write_str(flag))?;
    packet.malformed.map_or(Ok(()), |error| write!(f, " [malformed: {error}]"))
}

fn extensions(packet: &Transport, f: &mut Formatter<'_>) -> fmt::Result {
    let header = &packet.header;
    let Header { reth, atomic, aeth, rtt, .. } = header;
    let kind = header.bth.opcode.kind();
    let is_ack = matches!(kind, Kind::Ack | Kind::ResponseAck);
    for which in packet.layout {
        match which {
            Layout::DETH => write!(f, " from qp {} qkey {:#x}", header.deth.source_qp, header.deth.qkey)?,
            Layout::MSNETH => write!(f, " msn {}", header.msn)?,
            Layout::RETH => write!(f, " va {:#x} rkey {:#x} len {}", reth.address, reth.rkey, reth.len)?,
            Layout::ATOMIC_ETH => {
                write!(f, " va {:#x} rkey {:#x}", atomic.address, atomic.rkey)?;
                match kind {
                    Kind::FetchAdd => write!(f, " add {}", atomic.swap_or_add)?,
                    _ => write!(f, " compare {:#x} swap {:#x}", atomic.compare, atomic.swap_or_add)?,
                }
            }
            Layout::AETH => match aeth.syndrome {
                Syndrome::Ack(_) if is_ack => write!(f, " msn {}", aeth.msn)?,
                Syndrome::Ack(_) => {}
                Syndrome::Rnr(timer) => write!(f, " [RNR NAK: wait {:?}]", Syndrome::rnr_wait(timer))?,
                other => write!(f, " [{}]", verdict(packet.envelope.protocol, other))?,
            },
            Layout::POETH if !is_ack => write!(f, " po {}", header.po)?,
            Layout::IMMDT => write!(f, " imm {:#x}", header.immediate)?,
            Layout::IETH => write!(f, " invalidate {:#x}", header.immediate)?,
            Layout::ATOMIC_ACK_ETH => write!(f, " original {:#x}", header.original)?,
            Layout::SACKETH => holes(&header.sack, f)?,
            Layout::RTT if kind == Kind::RttResponse => write!(f, " host delay {:?}", rtt.host_delay())?,
            _ => {}
        }
    }
    match packet.payload_len {
        Some(len @ 1..) => write!(f, " {len} B"),
        _ => Ok(()),
    }
}

fn holes(sack: &SackEth, f: &mut Formatter<'_>) -> fmt::Result {
    let mut missing = !sack.bitmap & sack.valid();
    match (sack.len, missing) {
        (0, _) => return Ok(()),
        (1, 0) => return write!(f, " duplicate {}", sack.start),
        (_, 0) => return write!(f, " has {}-{}", sack.start, sack.start + (sack.valid().count_ones() - 1)),
        _ => f.write_str(" missing")?,
    }
    for _ in 0..HOLES_SHOWN {
        let first = missing.trailing_zeros();
        let end = first + (missing >> first).trailing_ones();
        write!(f, " {}", sack.start + first)?;
        if end > first + 1 {
            write!(f, "-{}", sack.start + (end - 1))?;
        }
        missing &= u128::MAX.unbounded_shl(end);
        if missing == 0 {
            return Ok(());
        }
    }
    write!(f, " and {} more", missing.count_ones())
}

fn mac_control(source: &[u8], pause: &Pause, f: &mut Formatter<'_>) -> fmt::Result {
    let time = |quanta: u16, f: &mut Formatter<'_>| match quanta {
        0 => f.write_str("resume"),
        _ => write!(f, "pause {quanta} quanta"),
    };
    write!(f, "{}  ", Octets(source, ":"))?;
    match *pause {
        Pause::Global(quanta) => f.write_str("Pause  whole link: ").and_then(|()| time(quanta, f)),
        Pause::Priority(times) => {
            f.write_str("PFC")?;
            let mut named =
                times.into_iter().enumerate().filter_map(|(priority, time)| Some((priority, time?)));
            named.try_for_each(|(priority, quanta)| {
                write!(f, "  priority {priority}: ").and_then(|()| time(quanta, f))
            })
        }
    }
}
