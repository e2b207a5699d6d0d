//! The network of `tools/netlab`, and more: hosts that send at a finite speed, shaped links under ECMP, delay, noise
//! that may come in bursts, and policers that mark or drop.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;
use veroce_proto::Instant;

use crate::rig::{Side, us};

/// The shaper's bucket and queue, in bytes.
const BURST: f64 = 128.0 * 1024.0;
const QUEUE: u32 = 512 * 1024;

/// Credit that grows at a rate, up to a depth. It goes into debt for a packet that must wait.
#[derive(Clone, Debug)]
pub struct Bucket {
    bytes_per_second: f64,
    depth: f64,
    tokens: f64,
    filled: Instant,
}

impl Bucket {
    pub fn new(megabits: f64, depth: f64) -> Self {
        Self { bytes_per_second: megabits * 1e6 / 8.0, depth, tokens: depth, filled: Instant::ZERO }
    }

    /// As nftables' `limit rate over`, whose bucket holds a second's worth besides its burst.
    pub fn policer(mebibytes_per_second: f64) -> Self {
        let bytes_per_second = mebibytes_per_second * f64::from(1 << 20);
        Self::new(bytes_per_second * 8e-6, bytes_per_second + 2.0 * BURST)
    }

    /// How long `bytes` would wait for their credit.
    fn wait(&mut self, now: Instant, bytes: u32) -> Duration {
        self.tokens = self.depth.min(self.tokens + (now - self.filled).as_secs_f64() * self.bytes_per_second);
        self.filled = now.max(self.filled);
        Duration::from_secs_f64((f64::from(bytes) - self.tokens).max(0.0) / self.bytes_per_second)
    }

    /// Takes credit for `bytes` if there is enough, and says whether there was not.
    fn is_exceeded(&mut self, now: Instant, bytes: u32) -> bool {
        let is_over = !self.wait(now, bytes).is_zero();
        self.tokens -= if is_over { 0.0 } else { f64::from(bytes) };
        is_over
    }
}

/// One direction of a link.
#[derive(Clone, Debug)]
struct Shaper {
    bucket: Bucket,
    queue: VecDeque<(Instant, u32)>,
    queued: u32,
    capacity: u32,
    /// Its last packet was lost to noise.
    is_in_burst: bool,
}

impl Shaper {
    /// When a packet leaves, unless the queue is full.
    fn admit(&mut self, now: Instant, bytes: u32) -> Option<Instant> {
        while let Some((_, bytes)) = self.queue.front().filter(|(leaves, _)| *leaves <= now) {
            self.queued -= bytes;
            self.queue.pop_front();
        }
        if self.queued + bytes > self.capacity {
            return None;
        }
        let leaves = now + self.bucket.wait(now, bytes);
        self.bucket.tokens -= f64::from(bytes);
        self.queued += bytes;
        self.queue.push_back((leaves, bytes));
        Some(leaves)
    }
}

#[derive(Clone, Debug)]
pub struct Route {
    shapers: [Shaper; 2],
    pub is_cut: bool,
    /// Added one way, from a to b.
    pub extra_delay: Duration,
    /// The same from b to a.
    pub return_delay: Duration,
    /// Beyond the shaper, packets from a to b are held in pauses of up to this long, as on a radio link.
    pub jitter: Duration,
    pause: Range<Instant>,
    /// The bytes that it has carried from a to b.
    pub carried: u64,
}

impl Route {
    /// Changes the bytes that its queues hold.
    pub fn set_queue(&mut self, bytes: u32) {
        self.shapers.iter_mut().for_each(|shaper| shaper.capacity = bytes);
    }

    pub fn set_rate(&mut self, megabits: f64) {
        self.shapers.iter_mut().for_each(|shaper| shaper.bucket.bytes_per_second = megabits * 1e6 / 8.0);
    }

    /// Changes the bytes that may pass at once after a lull. A real link has next to none.
    pub fn set_burst(&mut self, bytes: f64) {
        self.shapers
            .iter_mut()
            .for_each(|shaper| (shaper.bucket.depth, shaper.bucket.tokens) = (bytes, bytes));
    }

    /// When a packet that leaves the shaper at `time` goes on. Pauses take half of the time.
    fn after_pause(&mut self, time: Instant, rng: &mut Rng) -> Instant {
        while !self.jitter.is_zero() && self.pause.end < time {
            let start = self.pause.end + self.jitter.mul_f64(rng.f64());
            self.pause = start..start + self.jitter.mul_f64(rng.f64());
        }
        if self.pause.contains(&time) { self.pause.end } else { time }
    }

    pub fn set_round_trip(&mut self, round_trip: Duration) {
        (self.extra_delay, self.return_delay) = (round_trip / 2, round_trip / 2);
    }
}

pub struct Network {
    pub routes: Vec<Route>,
    /// The share of packets lost each way after the shaper, and how many go in a row on average if that is over 1.
    pub loss: f64,
    pub loss_burst: f64,
    /// That is the share for full packets, and shorter ones lose less in proportion, as they do to bit errors.
    pub has_bit_errors: bool,
    /// It marks what exceeds its rate, from a to b.
    pub policer: Option<Bucket>,
    /// One each way that drop it instead.
    pub droppers: Option<[Bucket; 2]>,
    /// Whether each packet takes a route at random, whatever its ports.
    pub sprays: bool,
    /// The packets from a to b that were lost or found a queue full.
    pub dropped: u64,
    pub rng: Rng,
    host_gigabits: u64,
    host_busy_until: [Instant; 2],
    hash_seed: u64,
}

impl Network {
    pub fn new(links: usize, megabits: f64, host_gigabits: u64, seed: u64) -> Self {
        let bucket = Bucket::new(megabits, BURST);
        let shaper =
            Shaper { bucket, queue: VecDeque::new(), queued: 0, capacity: QUEUE, is_in_burst: false };
        let shapers = [shaper.clone(), shaper];
        let route = Route {
            shapers,
            is_cut: false,
            extra_delay: us(0),
            return_delay: us(0),
            jitter: us(0),
            pause: Instant::ZERO..Instant::ZERO,
            carried: 0,
        };
        let mut rng = Rng::with_seed(seed);
        Self {
            routes: vec![route; links],
            loss: 0.0,
            loss_burst: 1.0,
            has_bit_errors: false,
            policer: None,
            droppers: None,
            sprays: false,
            dropped: 0,
            hash_seed: rng.u64(..),
            rng,
            host_gigabits,
            host_busy_until: [Instant::ZERO; 2],
        }
    }

    /// The route that ECMP gives a source port. The two routers hash differently.
    pub fn route_of(&self, from: Side, port: u16) -> usize {
        Rng::with_seed(self.hash_seed ^ (u64::from(port) << 1 | from as u64)).usize(..self.routes.len())
    }

    /// When a packet arrives and whether it is over the policer's rate, unless it is dropped.
    pub fn carry(&mut self, now: Instant, from: Side, port: u16, bytes: u32) -> Option<(Instant, bool)> {
        let busy_until = &mut self.host_busy_until[from as usize];
        *busy_until = now.max(*busy_until) + Duration::from_nanos(u64::from(bytes) * 8 / self.host_gigabits);
        let (now, is_forward) = (*busy_until, from == Side::A);
        let is_over =
            self.policer.as_mut().is_some_and(|policer| is_forward && policer.is_exceeded(now, bytes));
        let is_policed =
            self.droppers.as_mut().is_some_and(|each| each[from as usize].is_exceeded(now, bytes));
        let index = if self.sprays { self.rng.usize(..self.routes.len()) } else { self.route_of(from, port) };
        let route = &mut self.routes[index];
        let shaper = &mut route.shapers[from as usize];
        let leaves = if is_policed { None } else { shaper.admit(now, bytes) };
        // Gilbert's model: a burst ends with the chance 1 / length, and begins as often as gives the share.
        let chance = match shaper.is_in_burst {
            _ if self.loss_burst <= 1.0 => self.loss,
            true => 1.0 - 1.0 / self.loss_burst,
            false => self.loss / (1.0 - self.loss) / self.loss_burst,
        };
        let chance = if self.has_bit_errors { chance * f64::from(bytes) / 4200.0 } else { chance };
        let leaves = leaves.filter(|_| {
            shaper.is_in_burst = self.rng.f64() < chance;
            !route.is_cut && !shaper.is_in_burst
        });
        if is_forward {
            self.dropped += u64::from(leaves.is_none());
            route.carried += leaves.map_or(0, |_| bytes.into());
        }
        let arrives = match is_forward {
            true => route.after_pause(leaves?, &mut self.rng) + route.extra_delay,
            false => leaves? + route.return_delay,
        };
        Some((arrives + us(8), is_over))
    }
}
