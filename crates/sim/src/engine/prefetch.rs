//! Reads ahead what a batch of events will need.
//!
//! A large fabric does not fit the processor's cache. An event waits for its misses one after another, but the
//! misses of a loop that only reads overlap. Nothing here changes any state.

use super::Engine;
use super::connection::End;
use crate::fabric::Event;
use crate::time::Time;

/// A smaller batch has too few misses to overlap.
const MIN_BATCH: usize = 8;
/// What so many events need still fits the nearest cache.
pub const CHUNK: usize = 64;

impl Engine<'_> {
    #[inline]
    pub(super) fn prefetch(&self, events: &[(Time, Event)]) {
        if events.len() < MIN_BATCH {
            return;
        }
        let mut sum = 0;
        for (_, event) in events {
            sum ^= match event {
                Event::Arrive(node, packet) if *node == packet.destination => {
                    self.fabric.receiver_of(packet).into()
                }
                Event::Arrive(node, packet) => self.fabric.touch_route(*node, packet),
                Event::Wake(port) => self.fabric.touch_port(*port),
                _ => 0,
            };
        }
        // Each loop's addresses come from what the one before it read.
        let (mut qps, mut count) = ([0; CHUNK], 0);
        for (_, event) in events {
            let qp = match *event {
                Event::Arrive(node, packet) if node == packet.destination => {
                    Some(self.fabric.receiver_of(&packet))
                }
                Event::Wake(port) if self.fabric.ports[port as usize].on_host => self.hosts.next_qp(port),
                Event::Wake(port) => {
                    sum ^= self.fabric.touch_heads(port);
                    None
                }
                Event::Timer(qp) => Some(qp),
                _ => None,
            };
            qps[count] = qp.unwrap_or_default();
            count += usize::from(qp.is_some());
        }
        let ends = qps[..count].iter().filter_map(|&id| {
            self.hosts.connection(id).map(|connection| (connection, &connection.ends[id as usize % 2]))
        });
        for (connection, End { qp, armed, .. }) in ends.clone() {
            let counters = qp.counters();
            sum ^= armed.0 ^ u64::from(connection.remaining) ^ u64::from(qp.envelope().source_port);
            sum ^=
                counters.packets_sent ^ counters.acks_sent ^ qp.send_backlog().0 as u64 ^ qp.state() as u64;
        }
        ends.clone().for_each(|(_, end)| sum ^= u64::from(end.qp.has_control()));
        ends.for_each(|(_, end)| sum ^= end.qp.deadline().map_or(0, |deadline| deadline.as_nanos()));
        std::hint::black_box(sum);
    }
}
