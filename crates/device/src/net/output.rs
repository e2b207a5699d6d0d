//! The last step out: checksums or seals a batch, sends it and records it.

use std::io;

use veroce_proto::Instant;
use veroce_wire::Envelope;

use super::backlog::Backlog;
use super::batch::{Batch, dest_qp};
use super::datapath::Datapath;
use super::pcap::{Direction, Recorder};
use super::sealing::Sealing;
use super::share::{GuestRoutes, Held, Route};
use super::{Datagram, NetCounters};

pub(super) struct Output {
    pub datapath: Box<dyn Datapath>,
    pub recorder: Option<Recorder>,
    pub counters: NetCounters,
    /// The destination of the last send that failed, and its `errno`.
    pub last_error: Option<(std::net::IpAddr, i32)>,
    /// Cleared for good once the interface has refused a batch and then taken its packets one by one.
    pub batching: bool,
    pub sealing: Sealing,
    pub guests: GuestRoutes,
    pub backlog: Backlog,
    slot: u8,
}

impl Output {
    pub fn new(datapath: Box<dyn Datapath>, recorder: Option<Recorder>, sealing: Sealing, slot: u8) -> Self {
        let batching = datapath.takes_batches();
        Self {
            datapath,
            recorder,
            counters: NetCounters::default(),
            last_error: None,
            batching,
            sealing,
            guests: GuestRoutes::default(),
            backlog: Backlog::default(),
            slot,
        }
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
        if self.sealing.is_on() {
            return self.send_sealed(now, batch);
        }
        let is_single = batch.bytes().len() <= batch.segment_len;
        if self.batching || is_single {
            batch.write_icrcs(1);
            match self.put(now, batch, batch.bytes()) {
                Err(error) if !is_single && Self::refuses_batches(&error) => {
                    batch.flip_damage();
                }
                outcome => return outcome,
            }
        }
        batch.write_icrcs(0);
        batch.packets().try_for_each(|packet| self.put(now, batch, packet))?;
        self.batching = false;
        Ok(())
    }

    /// These are what a driver without checksum offload, or IPsec, makes of a batch.
    pub fn refuses_batches(error: &io::Error) -> bool {
        matches!(error.raw_os_error(), Some(libc::EIO | libc::EINVAL))
    }

    #[inline]
    fn put(&mut self, now: Instant, batch: &Batch, bytes: &[u8]) -> io::Result<()> {
        let Batch { envelope, segment_len, .. } = *batch;
        self.deliver(now, &envelope, bytes, segment_len)?;
        self.counters.batches_sent += 1;
        self.counters.packets_sent += bytes.len().div_ceil(segment_len) as u64;
        self.record(batch, bytes);
        Ok(())
    }

    /// Gives finished packets to the datapath, for the port on which their process receives.
    #[inline]
    pub fn deliver_now(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        packets: &[u8],
        segment_len: usize,
    ) -> io::Result<()> {
        match self.guests.route(now, envelope, packets) {
            Route::Standard => self.datapath.send(now, envelope, packets, segment_len),
            Route::Port(port) => self.datapath.send_to_port(now, envelope, port, packets, segment_len),
            Route::Pending => self.guests.hold(envelope, packets, segment_len),
        }
    }

    /// Probes guests' ports, and sends what has waited for that.
    #[inline]
    pub fn run_guest_timer(&mut self, now: Instant) {
        if self.guests.deadline().is_some_and(|due| due <= now) {
            for Held { mut envelope, packets, segment_len, .. } in self.guests.on_timer(now) {
                let prepared = self.datapath.prepare(now, &mut envelope);
                if prepared.and_then(|()| self.deliver(now, &envelope, &packets, segment_len)).is_err() {
                    self.counters.send_failures += packets.len().div_ceil(segment_len) as u64;
                }
            }
        }
    }

    #[inline]
    pub fn record(&mut self, batch: &Batch, bytes: &[u8]) {
        let Batch { envelope, segment_len, .. } = *batch;
        // A packet to ourselves is recorded once, when it arrives.
        if let Some(recorder) = &mut self.recorder
            && (envelope.source != envelope.destination || dest_qp(bytes).slot() != self.slot)
        {
            let datagram = Datagram { envelope, bytes, segment_len, ipv4_id: Some(0), arrived: None };
            recorder.record(Direction::Sent, &datagram, self.datapath.link(&envelope));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::BorrowedFd;
    use std::sync::mpsc::{Sender, channel};

    use veroce_wire::Qpn;
    use veroce_wire::icrc::Icrc;

    use super::*;
    use crate::net::share::Group;
    use crate::net::{Diagnosis, Inbox, Interface, NetError};

    /// Refuses batches, as older kernels do on a link without checksum offload. It reports for each
    /// send whether the ICRC was right for ID 0, or `None` for a batch.
    struct NoOffload(Sender<Option<bool>>);

    impl Datapath for NoOffload {
        fn listen(&mut self, _: &Interface, _: &mut Group) -> Result<(), NetError> {
            Ok(())
        }
        fn socket(&self, _: usize) -> Option<BorrowedFd<'_>> {
            None
        }
        fn receive(&mut self, _: usize, _: usize, _: &mut Inbox) -> usize {
            0
        }
        fn overruns(&self) -> u64 {
            0
        }
        fn prepare(&mut self, _: Instant, _: &mut Envelope) -> io::Result<()> {
            Ok(())
        }
        fn takes_batches(&self) -> bool {
            true
        }
        fn send(&mut self, _: Instant, envelope: &Envelope, packets: &[u8], len: usize) -> io::Result<()> {
            let verdict = (packets.len() <= len).then(|| Icrc::new(envelope, len).check(0, packets));
            self.0.send(verdict).unwrap();
            verdict.map(drop).ok_or(io::Error::from_raw_os_error(libc::EIO))
        }
        fn diagnose(&mut self, _: Instant, _: &Envelope) -> Option<Diagnosis> {
            None
        }
    }

    #[test]
    fn a_refused_batch_gets_new_icrcs_and_is_sent_singly_and_no_other_is_tried() {
        let (sender, sends) = channel();
        let (mut output, mut batch) = (
            Output::new(Box::new(NoOffload(sender)), None, Sealing::new(None, 1, true).unwrap(), 1),
            Batch::new(),
        );
        let envelope = batch.envelope;
        for _ in 0..2 {
            batch.push(&envelope, Qpn::new(2), 64);
            batch.damage_last(100);
            batch.push(&envelope, Qpn::new(2), 64);
            output.send(Instant::ZERO, &mut batch);
        }
        assert!(sends.try_iter().eq([None, Some(false), Some(true), Some(false), Some(true)]));
        assert_eq!((output.counters.packets_sent, output.counters.send_failures), (4, 0));
    }
}
