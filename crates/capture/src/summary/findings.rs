//! Turns figures into sentences about what went wrong, and where to look.

use veroce_wire::Protocol;

use super::Marking;
use super::pairing::MAX_FLOWS;
use super::report::{Direction, Report};
use super::text::{count, percent};

pub fn of_connection(protocol: Protocol, directions: &[Direction], marking: Marking) -> Vec<String> {
    let mut findings = Vec::new();
    for (index, sent) in directions.iter().enumerate() {
        let mut say = |text: String| findings.push(format!("{}: {text}", end_name(directions, index)));
        let answers = directions.get(1 - index);
        integrity(sent, &mut say);
        recovery(protocol, sent, &mut say);
        congestion(sent, answers, &mut say);
        let classes = [
            ("data packet", &sent.unexpected_data_dscp, marking.data),
            ("CNP", &sent.unexpected_cnp_dscp, marking.cnp),
        ];
        for (what, found, expected) in classes {
            for (dscp, &packets) in found {
                say(format!(
                    "{} with DSCP {dscp}, not {expected}: switches may queue that in the wrong class",
                    count(packets, what)
                ));
            }
        }
    }
    findings
}

/// The sender of a direction: its address, and its QP too where both ends share one address.
fn end_name(directions: &[Direction], index: usize) -> String {
    let route = directions[index].route;
    match directions.get(1 - index) {
        Some(opposite) if route.source == route.destination => format!("qp {:#08x}", opposite.route.dest_qp),
        _ => route.source.to_string(),
    }
}

fn integrity(sent: &Direction, say: &mut impl FnMut(String)) {
    if sent.bad_icrc > 0 {
        let cause = if sent.bad_icrc == sent.packets && sent.packets > 1 {
            "as all are, something rewrites addresses, ports or IPv4 IDs (NAT?), or a card fills it in after the capture"
        } else {
            "something on the way damages packets"
        };
        say(format!("{} with a bad ICRC: {cause}", count(sent.bad_icrc, "packet")));
    }
    if sent.malformed > 0 {
        say(format!("{} malformed, or with an opcode unknown here", count(sent.malformed, "packet")));
    }
    if let Some(error) = &sent.first_error {
        say(format!("sent a fatal {error}"));
    }
    if sent.cut_batches > 0 {
        say(format!(
            "the snap length hides part of {} of its frames, which are batches, so these figures fall short: capture with `-s 0`",
            sent.cut_batches
        ));
    } else if sent.unseen > 0 {
        say(format!(
            "{} never seen: the capture dropped them or ended first, or they took another link",
            count(sent.unseen, "PSN")
        ));
    }
}

fn recovery(protocol: Protocol, sent: &Direction, say: &mut impl FnMut(String)) {
    if sent.lost > 0 {
        say(format!("lost {} ({})", count(sent.lost, "packet"), sent.loss()));
    }
    if sent.needless > 0 {
        let cause = match protocol {
            Protocol::Veroce => "it took delay or reordering for loss, or ACKs were lost",
            _ => "go-back-N resends everything behind a gap",
        };
        say(format!(
            "{} of {} needless: {cause}",
            sent.needless,
            count(sent.retransmitted, "retransmission")
        ));
    }
    // Reordering is how veRoCE works, and harms only the others.
    if sent.reordered > 0 && protocol != Protocol::Veroce {
        let (packets, depth) = (count(sent.reordered, "packet"), sent.reorder_depth);
        say(format!("{packets} out of order, by up to {depth}: {protocol} takes that for loss"));
    }
    if sent.trimmed > 0 {
        say(format!("a congested switch trimmed {}", count(sent.trimmed, "packet")));
    }
    if sent.rnr_naks > 0 {
        say(format!("sent {}: its program posts receive requests too late", count(sent.rnr_naks, "RNR NAK")));
    }
}

fn congestion(sent: &Direction, answers: Option<&Direction>, say: &mut impl FnMut(String)) {
    let signals = answers.map(|answers| answers.cnps + answers.ecn_echoes);
    if sent.ecn_marked > 0 {
        let unheard = if signals == Some(0) { ", and neither a CNP nor an echo came back" } else { "" };
        let share = percent(sent.ecn_marked, sent.data_packets);
        say(format!("congestion marked {} ({share}){unheard}", count(sent.ecn_marked, "packet")));
    } else if let Some(signals @ 1..) = signals {
        say(format!("told of congestion {}, by CNP or echo", count(signals, "time")));
    }
    if sent.slow_packet_signals > 0 {
        say(format!(
            "sent {}: one path lags the others",
            count(sent.slow_packet_signals, "Slow-Packet Signal")
        ));
    }
}

pub fn of_capture(report: &Report) -> Vec<String> {
    let mut findings = Vec::new();
    findings
        .extend(report.rejections.iter().map(|(text, &times)| format!("{text} ({})", count(times, "REJ"))));
    for pauses in &report.pauses {
        let source = &pauses.source;
        if pauses.global > 0 {
            findings.push(format!("{source} paused its whole link {}", count(pauses.global, "time")));
        }
        for (priority, &times) in pauses.by_priority.iter().enumerate().filter(|(_, times)| **times > 0) {
            findings.push(format!("{source} paused priority {priority} {}", count(times, "time")));
        }
    }
    if report.unreadable > 0 {
        let packets = count(report.unreadable, "packet");
        findings.push(format!(
            "{packets} with less than a BTH: if the snap length is to blame, capture with `-s 0`"
        ));
    }
    if report.unfollowed > 0 {
        findings.push(format!(
            "{} left out, as only the first {MAX_FLOWS} flows are followed",
            count(report.unfollowed, "packet")
        ));
    }
    findings
}
