//! Faults on demand. Each packet meets its own fate, and the survivors are batched again.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use veroce_proto::{Impairment, Instant};
use veroce_wire::{Envelope, Header, Layout, Opcode, Protocol, Qpn, TrafficClass, icrc};

use super::batch::{Batch, dest_qp};
use super::output::Output;

/// A reordered packet is overtaken by up to this many.
const REORDER_DEPTH: u32 = 16;
/// It waits no longer than this for them.
const REORDER_WAIT: Duration = Duration::from_micros(200);
/// Beyond this the delay line drops packets, as a full queue does.
const MAX_DELAYED_BYTES: usize = 256 << 20;
const MAX_SPARE_BUFFERS: usize = 4096;

/// A packet on its way through.
#[derive(Clone, Copy)]
struct Passing<'a> {
    envelope: Envelope,
    bytes: &'a [u8],
    damage: Option<usize>,
    delay: Duration,
}

/// A packet that is kept for later.
struct Kept {
    packet: Passing<'static>,
    bytes: Vec<u8>,
}

struct Reordered {
    kept: Kept,
    /// The value of `passed` at which it may go.
    after: u64,
    due: Instant,
}

pub(super) struct Impairer {
    everyone: Impairment,
    by_qp: HashMap<Qpn, Impairment>,
    trimmed_dscp: u8,
    random: fastrand::Rng,
    survivors: Batch,
    passed: u64,
    reordered: Vec<Reordered>,
    /// By time, then in order of arrival.
    delayed: BTreeMap<(Instant, u64), Kept>,
    delayed_ever: u64,
    delayed_bytes: usize,
    spare: Vec<Vec<u8>>,
}

impl Impairer {
    pub fn new(everyone: Impairment, trimmed_dscp: u8) -> Self {
        Self {
            everyone,
            by_qp: HashMap::new(),
            trimmed_dscp,
            random: fastrand::Rng::with_seed(everyone.seed.or(getrandom::u64().ok()).unwrap_or(0)),
            survivors: Batch::new(),
            passed: 0,
            reordered: Vec::new(),
            delayed: BTreeMap::new(),
            delayed_ever: 0,
            delayed_bytes: 0,
            spare: Vec::new(),
        }
    }

    /// A setting for the whole process replaces those of single QPs.
    pub fn set(&mut self, qp: Option<Qpn>, impairment: Impairment) {
        if let Some(seed) = impairment.seed {
            self.random.seed(seed);
        }
        match qp {
            Some(qp) => _ = self.by_qp.insert(qp, impairment),
            None => (self.everyone, self.by_qp) = (impairment, HashMap::new()),
        }
    }

    pub fn forget(&mut self, qp: Qpn) {
        self.by_qp.remove(&qp);
    }

    /// The sender, if it has faults of its own.
    #[inline]
    pub fn singled_out(&self, sender: Qpn) -> Option<Qpn> {
        (!self.by_qp.is_empty() && self.by_qp.contains_key(&sender)).then_some(sender)
    }

    #[inline]
    pub fn of(&self, qp: Option<Qpn>) -> &Impairment {
        qp.and_then(|qp| self.by_qp.get(&qp)).unwrap_or(&self.everyone)
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        let delayed = self.delayed.first_key_value().map(|((due, _), _)| *due);
        self.reordered.first().map(|it| it.due).into_iter().chain(delayed).min()
    }

    /// When the last packet leaves of those that are due before `limit`.
    pub fn last_due(&self, limit: Instant) -> Option<Instant> {
        let delayed = self.delayed.range(..(limit, 0)).next_back().map(|((due, _), _)| *due);
        // A reordered packet has its delay still to come.
        let reordered = self.reordered.iter().map(|it| it.due + it.kept.packet.delay);
        reordered.filter(|due| *due < limit).chain(delayed).max()
    }

    /// Empties a batch into the faulty link.
    pub fn inflict(&mut self, now: Instant, qp: Option<Qpn>, batch: &mut Batch, output: &mut Output) {
        let faults = *self.of(qp);
        for bytes in batch.packets() {
            let mut packet = Passing { envelope: batch.envelope, bytes, damage: None, delay: faults.delay };
            if self.happens(faults.loss) {
                output.counters.impaired_lost += 1;
                continue;
            }
            let mut headers = [0; Header::MAX_LEN + icrc::LEN];
            if let Some(len) = trimmed_len(&packet).filter(|_| self.happens(faults.trim)) {
                headers[..len - icrc::LEN].copy_from_slice(&bytes[..len - icrc::LEN]);
                // A switch leaves the pad count as it was. With the largest, a peer that knows trimmed packets only
                // by a length of 20 finds this one malformed, where it would take it for an empty Send.
                headers[1] |= 0x30;
                packet.bytes = &headers[..len];
                packet.envelope.traffic_class =
                    TrafficClass::new(self.trimmed_dscp, batch.envelope.traffic_class.ecn());
                output.counters.impaired_trimmed += 1;
            }
            if self.happens(faults.duplicate) {
                self.pass(now, packet, output);
                output.counters.impaired_duplicated += 1;
            }
            if self.happens(faults.corrupt) {
                packet.damage = Some(self.random.usize(..packet.bytes.len() * 8));
                output.counters.impaired_corrupted += 1;
            }
            if self.happens(faults.reorder) {
                let after = self.passed + u64::from(self.random.u32(1..=REORDER_DEPTH));
                let kept = self.keep(packet);
                self.reordered.push(Reordered { kept, after, due: now + REORDER_WAIT });
                output.counters.impaired_reordered += 1;
            } else {
                self.pass(now, packet, output);
                self.passed += 1;
                self.release_reordered(now, output);
            }
        }
        batch.clear();
        self.release(now, output);
    }

    /// Sends what is due.
    pub fn release(&mut self, now: Instant, output: &mut Output) {
        self.release_reordered(now, output);
        while let Some(first) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let kept = first.remove();
            self.delayed_bytes -= kept.bytes.len();
            self.emit(now, Passing { bytes: &kept.bytes, ..kept.packet }, output);
            self.recycle(kept);
        }
        output.send(now, &mut self.survivors);
    }

    fn release_reordered(&mut self, now: Instant, output: &mut Output) {
        while let Some(index) = self.reordered.iter().position(|it| it.after <= self.passed || it.due <= now)
        {
            let kept = self.reordered.remove(index).kept;
            self.pass(now, Passing { bytes: &kept.bytes, ..kept.packet }, output);
            self.recycle(kept);
        }
    }

    fn happens(&mut self, share: f64) -> bool {
        share > 0.0 && self.random.f64() < share
    }

    fn pass(&mut self, now: Instant, packet: Passing<'_>, output: &mut Output) {
        if packet.delay.is_zero() {
            self.emit(now, packet, output);
        } else if self.delayed_bytes < MAX_DELAYED_BYTES {
            let kept = self.keep(packet);
            self.delayed_bytes += kept.bytes.len();
            self.delayed_ever += 1;
            self.delayed.insert((now + packet.delay, self.delayed_ever), kept);
        } else {
            output.counters.impaired_lost += 1;
        }
    }

    fn emit(
        &mut self,
        now: Instant,
        Passing { envelope, bytes, damage, .. }: Passing<'_>,
        output: &mut Output,
    ) {
        if !self.survivors.accepts(&envelope, dest_qp(bytes), bytes.len()) {
            output.send(now, &mut self.survivors);
        }
        self.survivors.push(&envelope, dest_qp(bytes), bytes.len()).copy_from_slice(bytes);
        if let Some(bit) = damage {
            self.survivors.damage_last(bit);
        }
    }

    fn keep(&mut self, packet: Passing<'_>) -> Kept {
        let mut bytes = self.spare.pop().unwrap_or_default();
        packet.bytes.clone_into(&mut bytes);
        Kept { packet: Passing { bytes: &[], ..packet }, bytes }
    }

    fn recycle(&mut self, kept: Kept) {
        if self.spare.len() < MAX_SPARE_BUFFERS {
            self.spare.push(kept.bytes);
        }
    }
}

/// What a switch would leave of a packet: its headers and an ICRC. It trims only veRoCE's packets with a payload.
fn trimmed_len(packet: &Passing<'_>) -> Option<usize> {
    let protocol = Some(packet.envelope.protocol).filter(|protocol| *protocol == Protocol::Veroce)?;
    let opcode = Opcode::new(*packet.bytes.first()?, protocol)?;
    let len = opcode.header_len(protocol) + icrc::LEN;
    (opcode.layout(protocol).contains(Layout::MSNETH | Layout::PAYLOAD) && packet.bytes.len() > len)
        .then_some(len)
}
