//! The receiving end of one veRoCE PSN space: which packets have arrived, and the acknowledgments that say so.

use std::collections::VecDeque;

use arrayvec::ArrayVec;
use veroce_wire::assumed::{RECEIVE_WINDOW, SACK_BITS};
use veroce_wire::{Aeth, Header, Msn, Nak, Opcode, Psn, SackEth, Syndrome};

use crate::qp::echo::Echo;
use crate::qp::retry::AckDue;
use crate::qp::{Cx, Heard};
use crate::{Host, Incoming, Payload, Train};

/// The most stretches that one round of SACKs reports as changed. The rest wait for their turn in the sweep.
const MAX_CHANGED: usize = 8;
/// The most Packet Drop NAKs that wait to be sent: two batches' worth.
const MAX_TRIMMED: usize = 128;

/// The opcodes of a space's plain and selective acknowledgments.
pub(super) type AckOpcodes = [Opcode; 2];

#[derive(Debug)]
pub(super) struct Window {
    /// aPSN + 1.
    next: Psn,
    /// hPSN + 1.
    end: Psn,
    /// A bit for each PSN, in stretches that start at multiples of 128, from the one that holds `next`.
    /// It is empty while there is no hole.
    stretches: VecDeque<u128>,
    /// aMSN.
    pub msn: Msn,
    /// The PO of packet aPSN + 1.
    pub next_po: u32,
    pub ack: AckDue,
    pub has_received: bool,
    opcodes: AckOpcodes,
    /// The first PSNs of the stretches that have changed since the last SACK.
    changed: ArrayVec<Psn, MAX_CHANGED>,
    /// Those that the last round reported as changed. The next repeats them, in case their SACKs were lost.
    repeated: ArrayVec<Psn, MAX_CHANGED>,
    /// Which other stretch the next round repeats.
    sweep: usize,
    duplicate: Option<Psn>,
    trimmed: Vec<(u16, Psn)>,
    /// The source port of the latest packet. Answering from it keeps acknowledgments on many paths.
    port: u16,
    since_sack: u32,
}

fn stretch_of(psn: Psn) -> Psn {
    psn - psn.get() % SACK_BITS
}

impl Window {
    pub fn new(first: Psn, msn: Msn, opcodes: AckOpcodes) -> Self {
        Self {
            next: first,
            end: first,
            stretches: VecDeque::new(),
            msn,
            next_po: 0,
            ack: AckDue::No,
            has_received: false,
            opcodes,
            changed: ArrayVec::new(),
            repeated: ArrayVec::new(),
            sweep: 0,
            duplicate: None,
            trimmed: Vec::new(),
            port: 0,
            since_sack: 0,
        }
    }

    #[inline]
    pub fn next(&self) -> Psn {
        self.next
    }

    #[inline]
    pub fn has_hole(&self) -> bool {
        self.next != self.end
    }

    /// Counts and drops a packet, unless it is whole, is in the window and has not arrived before.
    #[inline]
    pub fn turn_away(
        &mut self,
        cx: &mut Cx<'_, impl Host>,
        echo: &mut Echo,
        packet: &Incoming<'_>,
    ) -> Option<Heard> {
        let (psn, port) = (packet.header.bth.psn, packet.envelope.source_port);
        let is_inside = psn.distance_from(self.next) < RECEIVE_WINDOW;
        if !is_inside && !self.next.is_after(psn) {
            cx.counters.dropped_sequence += 1;
            return Some(Heard::Refused);
        }
        if !is_inside || self.contains(psn) {
            self.hear(cx, echo, packet);
            cx.counters.dropped_duplicate += 1;
            // The sender may have missed the acknowledgment, and should learn that it resent for nothing.
            (self.ack, self.duplicate) = (AckDue::Now, Some(psn));
            self.touch(psn);
            return Some(Heard::Taken);
        }
        if packet.trimmed {
            self.hear(cx, echo, packet);
            cx.counters.dropped_trimmed += 1;
            if self.trimmed.len() < MAX_TRIMMED {
                self.trimmed.push((port, psn));
            }
            // What the packet would have asked about is still to be answered.
            if packet.header.bth.ack_request && self.ack != AckDue::No {
                self.ack = AckDue::Now;
            }
            return Some(Heard::Taken);
        }
        None
    }

    /// Notes the path and the ECN mark of a packet that will be answered.
    #[inline]
    pub fn hear(&mut self, cx: &mut Cx<'_, impl Host>, echo: &mut Echo, packet: &Incoming<'_>) {
        self.port = packet.envelope.source_port;
        echo.on_data(cx, packet, true);
    }

    pub fn tidy(&mut self) {
        self.stretches.shrink_to_fit();
        self.trimmed.shrink_to_fit();
    }

    #[inline]
    fn contains(&self, psn: Psn) -> bool {
        let offset = psn.distance_from(stretch_of(self.next));
        self.stretches
            .get((offset / SACK_BITS) as usize)
            .is_some_and(|bits| bits >> (offset % SACK_BITS) & 1 == 1)
    }

    fn touch(&mut self, psn: Psn) {
        let stretch = stretch_of(psn);
        if self.has_hole() && !self.changed.contains(&stretch) {
            if self.changed.is_full() {
                self.changed.remove(0);
            }
            self.changed.push(stretch);
        }
    }

    /// Marks an admitted packet as received. One that is `next` is not behind us until `step` passes it.
    #[inline]
    pub fn mark(&mut self, cx: &mut Cx<'_, impl Host>, echo: &mut Echo, packet: &Incoming<'_>) {
        let bth = &packet.header.bth;
        let psn = bth.psn;
        cx.count_accepted(packet.payload);
        self.has_received = true;
        if psn == self.end && !self.has_hole() {
            self.end += 1;
            return self.ack.owe(cx, bth.ack_request || bth.retransmission);
        }
        let settings = &cx.link.settings;
        let offset = psn.distance_from(stretch_of(self.next));
        let index = (offset / SACK_BITS) as usize;
        self.stretches.resize(self.stretches.len().max(index + 1), 0);
        self.stretches[index] |= 1 << (offset % SACK_BITS);
        if self.end.is_after(psn) {
            cx.counters.packets_reordered += 1;
            let threshold = settings.slow_packet_threshold;
            if threshold > 0 && (self.end - 1).distance_from(psn) > threshold && !bth.retransmission {
                echo.on_slow_packet(packet.envelope.source_port, psn);
            }
        } else {
            // The holes that this packet shows may begin in the stretch before its own.
            let first_hole = std::mem::replace(&mut self.end, psn + 1);
            self.touch(first_hole);
        }
        self.touch(psn);
        // Mild reordering draws no SACK. Past the threshold, one goes out for each threshold's worth of packets.
        self.since_sack += 1;
        let is_deep = self.end.distance_from(self.next) > settings.sack_threshold
            && self.since_sack > settings.sack_threshold;
        self.ack.owe(cx, bth.ack_request || bth.retransmission || is_deep);
    }

    /// Whether a train is next in order, with no hole about it.
    #[inline]
    pub fn expects(&self, train: &Train<'_>) -> bool {
        train.first.bth.psn == self.next && !self.has_hole()
    }

    /// Does what `hear`, `mark` and `step` would for each packet of a train that it expects, and that has no ECN mark.
    #[inline]
    pub fn pass_train(&mut self, cx: &mut Cx<'_, impl Host>, train: &Train<'_>) {
        cx.counters.packets_received += u64::from(train.packets);
        cx.counters.bytes_received += u64::from(train.payload_len());
        self.next += train.packets;
        (self.end, self.port) = (self.next, train.envelope.source_port);
        self.ack.owe(cx, train.first.bth.ack_request);
    }

    /// Moves aPSN over packet `next`, and says whether the one after it has arrived too.
    #[inline]
    pub fn step(&mut self) -> bool {
        self.next += 1;
        if !self.has_hole() {
            self.stretches.clear();
            self.changed.clear();
            self.repeated.clear();
            self.since_sack = 0;
            return false;
        }
        if self.next == stretch_of(self.next) {
            self.stretches.pop_front();
        }
        self.contains(self.next)
    }

    /// Takes back the mark of packet `next`, which proved in its turn to be one that must be refused.
    pub fn unmark_next(&mut self) {
        match self.stretches.front_mut() {
            Some(bits) => *bits &= !(1 << (self.next.get() % SACK_BITS)),
            None => self.end = self.next,
        }
    }

    /// Chooses the source port of the next acknowledgment, where no packet has prompted it.
    pub fn answer_from(&mut self, port: u16) {
        self.port = port;
    }

    #[inline]
    pub fn owes_ack(&self) -> bool {
        self.ack == AckDue::Now || !self.trimmed.is_empty()
    }

    /// An ACK, whose PSN is aPSN, or a NAK of the packet after it.
    pub fn header(&self, cx: &Cx<'_, impl Host>, syndrome: Syndrome) -> Header {
        let psn = self.next - u32::from(syndrome == Syndrome::ACK);
        Header { aeth: Aeth { syndrome, msn: self.msn }, po: self.next_po, ..cx.header(self.opcodes[0], psn) }
    }

    pub fn send_nak(&self, cx: &mut Cx<'_, impl Host>, syndrome: Syndrome) {
        cx.counters.acks_sent += 1;
        cx.send(self.port, &self.header(cx, syndrome), Payload::NONE);
    }

    /// Sends what is owed. From `open_port`, where a burst has just left, it can ride in that burst's batch.
    pub fn acknowledge(&mut self, cx: &mut Cx<'_, impl Host>, echo: &mut Echo, open_port: Option<u16>) {
        if !self.trimmed.is_empty() {
            let mut nak = Header { po: Header::UNKNOWN_PO, ..self.header(cx, Syndrome::Nak(Nak::Sequence)) };
            for (port, psn) in self.trimmed.drain(..) {
                nak.bth.psn = psn;
                cx.counters.drop_naks_sent += 1;
                cx.send(port, &nak, Payload::NONE);
            }
        }
        if self.ack != AckDue::Now {
            return;
        }
        self.ack = AckDue::No;
        let mut header = self.header(cx, Syndrome::ACK);
        let port = echo.mark(&mut header).or(open_port).unwrap_or(self.port);
        let mut sacks = self.sacks();
        // A SACK of one packet that was acknowledged before tells the sender of a duplicate.
        sacks.extend(self.duplicate.take().map(|start| SackEth { len: 1, start, bitmap: 1 }));
        cx.counters.acks_sent += sacks.len().max(1) as u64;
        cx.counters.sacks_sent += sacks.len() as u64;
        if sacks.is_empty() {
            return cx.send(port, &header, Payload::NONE);
        }
        header.bth.opcode = cx.link.opcode(self.opcodes[1]);
        for sack in sacks {
            header.sack = sack;
            cx.send(port, &header, Payload::NONE);
            header.bth.becn = false;
        }
    }

    /// The whole window if one SACK holds it; else the stretches that changed lately, and one more in turn.
    fn sacks(&mut self) -> ArrayVec<SackEth, { 2 * MAX_CHANGED + 2 }> {
        let mut sacks = ArrayVec::new();
        let base = stretch_of(self.next);
        self.since_sack = 0;
        if self.end.distance_from(self.next) > SACK_BITS {
            self.sweep = (self.sweep + 1) % self.stretches.len().max(1);
            let swept = base + self.sweep as u32 * SACK_BITS;
            let repeated = self.repeated.iter().filter(|start| !self.changed.contains(start));
            let changed = self
                .changed
                .iter()
                .chain(repeated)
                .filter(|start| **start != swept && !base.is_after(**start));
            let starts = changed.copied().chain([swept]);
            sacks.extend(starts.map(|start| self.sack(if start == base { self.next } else { start })));
            // Read first, a later stretch would make an arrival in an earlier one look overtaken.
            sacks.sort_unstable_by_key(|sack| sack.start.distance_from(self.next));
        } else if !self.stretches.is_empty() {
            sacks.push(self.sack(self.next));
        }
        self.repeated = self.changed.take();
        sacks
    }

    fn sack(&self, start: Psn) -> SackEth {
        let offset = start.distance_from(stretch_of(self.next));
        let (index, shift) = ((offset / SACK_BITS) as usize, offset % SACK_BITS);
        let bits = |index| self.stretches.get(index).copied().unwrap_or(0);
        let bitmap = bits(index) >> shift | bits(index + 1).unbounded_shl(SACK_BITS - shift);
        SackEth { len: self.end.distance_from(start).min(SACK_BITS) as u8, start, bitmap }
    }
}
