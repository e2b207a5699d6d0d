//! The last step out: seals a batch, sends it and records it.

use std::io;

use veroce_proto::Instant;

use super::batch::{Batch, dest_qp, steering};
use super::datapath::Datapath;
use super::pcap::{Direction, Recorder};
use super::{Datagram, NetCounters};

pub(super) struct Output {
    pub datapath: Box<dyn Datapath>,
    pub recorder: Option<Recorder>,
    pub counters: NetCounters,
    /// The destination of the last send that failed, and its `errno`.
    pub last_error: Option<(std::net::IpAddr, i32)>,
    /// Cleared for good once the interface has refused a batch and then taken its packets one by one.
    batching: bool,
    slot: u8,
}

impl Output {
    pub fn new(datapath: Box<dyn Datapath>, recorder: Option<Recorder>, slot: u8) -> Self {
        let batching = datapath.takes_batches();
        Self { datapath, recorder, counters: NetCounters::default(), last_error: None, batching, slot }
    }

    /// Sends and empties a batch.
    #[inline]
    pub fn send(&mut self, now: Instant, batch: &mut Batch) {
        if batch.is_empty() {
            return;
        }
        if let Err(error) = self.try_send(now, batch) {
            self.counters.send_failures += batch.packets().len() as u64;
            self.last_error = error.raw_os_error().map(|errno| (batch.envelope.destination, errno));
        }
        batch.clear();
    }

    #[inline]
    fn try_send(&mut self, now: Instant, batch: &mut Batch) -> io::Result<()> {
        self.datapath.prepare(now, &mut batch.envelope)?;
        let is_single = batch.bytes().len() <= batch.segment_len;
        if self.batching || is_single {
            batch.seal(1);
            match self.put(now, batch, batch.bytes()) {
                // These are what a driver without checksum offload, or IPsec, makes of a batch.
                Err(error)
                    if !is_single && matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL)) =>
                {
                    batch.flip_damage();
                }
                outcome => return outcome,
            }
        }
        batch.seal(0);
        batch.packets().try_for_each(|packet| self.put(now, batch, packet))?;
        self.batching = false;
        Ok(())
    }

    #[inline]
    fn put(&mut self, now: Instant, batch: &Batch, bytes: &[u8]) -> io::Result<()> {
        let Batch { envelope, segment_len, .. } = *batch;
        self.datapath.send(now, &envelope, bytes, segment_len)?;
        self.counters.batches_sent += 1;
        self.counters.packets_sent += bytes.len().div_ceil(segment_len) as u64;
        // A packet to ourselves is recorded once, when it arrives.
        if let Some(recorder) = &mut self.recorder
            && (envelope.source != envelope.destination || steering(dest_qp(bytes)) != self.slot)
        {
            let datagram = Datagram { envelope, bytes, segment_len, ipv4_id: Some(0) };
            recorder.record(Direction::Sent, &datagram, self.datapath.link(&envelope));
        }
        Ok(())
    }
}
