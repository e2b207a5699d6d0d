//! UC and UD: a request is complete once it is sent, and a message that lacks a packet is dropped.

use veroce_wire::{Deth, Envelope, Psn, Service};

use super::access::{self, Places, Refusal};
use super::assembler::Assembler;
use super::{Cx, Heard, Queues};
use crate::peer::{Load, cost};
use crate::{DatagramSource, Event, Failure, Host, Incoming, Outgoing};

/// The room for a GRH at the start of a datagram's buffer.
const GRH_LEN: usize = 40;
const IPV4_HEADER_LEN: usize = 20;
/// A Q_Key with this bit set stands for the sending QP's own.
const OWN_QKEY: u32 = 1 << 31;

#[derive(Debug)]
pub(super) struct Unreliable {
    /// The packets of the oldest request that have been sent.
    sent: u32,
    expected: Psn,
    assembler: Assembler,
}

impl Unreliable {
    pub fn new(expected: Psn) -> Self {
        Self { sent: 0, expected, assembler: Assembler::Idle }
    }

    pub fn expected(&self) -> Psn {
        self.expected
    }

    pub fn transmit(&mut self, cx: &mut Cx<'_, impl Host>, queues: &mut Queues) -> Result<bool, Failure> {
        let sends = &mut queues.sends;
        let Some(mut burst) = cx.peer.open(cx.now, cx.link, Load::Unacknowledged) else { return Ok(false) };
        while burst.has_room() {
            if sends.started() == 0 {
                self.sent = 0;
                sends.start(cx)?;
            }
            let Some(request) = sends.get(0) else { break };
            let mut header = request.header(cx, self.sent);
            let mut envelope = cx.link.envelope;
            if let Some(to) = sends.destination() {
                envelope = cx.link.envelope_to(&to.route, to.qpn);
                header.bth.dest_qp = to.qpn;
                header.deth = Deth {
                    qkey: if to.qkey & OWN_QKEY == 0 { to.qkey } else { cx.link.qkey },
                    source_qp: cx.link.qpn,
                };
            }
            {
                let mut places = Places::new();
                let payload = request.payload(cx, self.sent, &mut places)?;
                cx.counters.packets_sent += 1;
                cx.counters.bytes_sent += payload.len() as u64;
                burst.add(cost(payload.len() as u32), true);
                cx.host.send(Outgoing { envelope, header: &header, payload });
                cx.host.check_copied().map_err(Failure::SendMemory)?;
            }
            self.sent += 1;
            sends.retire(cx, header.bth.psn + 1)?;
        }
        Ok(cx.peer.close(cx.now, cx.link, &burst))
    }

    pub fn receive(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        queues: &mut Queues,
        packet: &Incoming<'_>,
    ) -> Result<Heard, Failure> {
        let bth = &packet.header.bth;
        let outcome = if cx.link.service == Service::Ud {
            if packet.header.deth.qkey != cx.link.qkey {
                return Heard::refused(&mut cx.counters.dropped_key);
            }
            receive_datagram(cx, queues, packet)
        } else {
            let starts = bth.opcode.position().starts();
            if starts || bth.psn != self.expected {
                self.assembler = Assembler::Idle;
            }
            self.expected = bth.psn + 1;
            if !starts && self.assembler == Assembler::Idle {
                cx.counters.dropped_sequence += 1;
                return Ok(Heard::Taken);
            }
            self.assembler.accept(cx, &mut queues.receives, packet.header, packet.payload)
        };
        let Err(refusal) = outcome else {
            cx.count_accepted(packet.payload);
            return Ok(Heard::Taken);
        };
        match refusal {
            Refusal::Paging => {
                self.expected = bth.psn;
                return Ok(Heard::Paging);
            }
            Refusal::NotReady | Refusal::Busy | Refusal::Flushing => cx.counters.dropped_no_resource += 1,
            Refusal::Fatal(Failure::RemoteAccess(_) | Failure::ImmediateAccess(_)) => {
                cx.counters.dropped_key += 1
            }
            Refusal::Fatal(Failure::InvalidRequest(_)) => cx.counters.dropped_malformed += 1,
            // Anybody may send a datagram, so one that is too long takes no request and fails no QP.
            Refusal::Fatal(failure @ Failure::ReceiveTooShort(..)) if cx.link.service == Service::Ud => {
                cx.counters.dropped_no_resource += 1;
                cx.host.notify(Event::Dropped(failure));
            }
            Refusal::Fatal(failure) => return Err(failure),
        }
        self.assembler = Assembler::Idle;
        Ok(Heard::Taken)
    }
}

fn receive_datagram(
    cx: &mut Cx<'_, impl Host>,
    queues: &mut Queues,
    packet: &Incoming<'_>,
) -> Result<(), Refusal> {
    let (envelope, payload) = (packet.envelope, packet.payload);
    if payload.len() > crate::Mtu::MAX.bytes() as usize {
        return Err(Failure::InvalidRequest("it is longer than any MTU").into());
    }
    let mut network = [0; IPV4_HEADER_LEN + Envelope::MAX_LEN];
    let start = if envelope.is_ipv4() { GRH_LEN - IPV4_HEADER_LEN } else { 0 };
    envelope.encode(packet.header.packet_len(envelope.protocol, payload.len()), 0, &mut network[start..]);
    // The payload goes first, as it is what may not fit.
    for (offset, bytes) in [(GRH_LEN, payload), (0, &network[..GRH_LEN])] {
        let mut places = Places::new();
        queues.receives.locate(cx.host, 0, (offset as u64, bytes.len()), &mut places)?;
        access::pieces(&places, bytes).for_each(|(place, bytes)| cx.host.store(place, bytes));
        cx.host.check_copied().map_err(Failure::ReceiveMemory)?;
    }
    let source = DatagramSource { qpn: packet.header.deth.source_qp, is_ipv4: envelope.is_ipv4() };
    Ok(queues.receives.complete(cx, packet.header, (GRH_LEN + payload.len()) as u32, Some(source))?)
}
