//! Reads ahead what a batch of events will need.
//!
//! A large fabric does not fit the processor's cache. An event waits for its misses one after another, but the
//! misses of a loop that only reads overlap. Nothing here changes any state.

use super::Engine;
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
        // These addresses come from what the first loop read.
        for (_, event) in events {
            sum ^= match event {
                Event::Arrive(node, packet) if *node == packet.destination => {
                    self.hosts.touch_qp(self.fabric.receiver_of(packet))
                }
                Event::Wake(port) if self.fabric.ports[*port as usize].on_host => {
                    self.hosts.touch_turn(*port)
                }
                Event::Wake(port) => self.fabric.touch_heads(*port),
                Event::Timer(qp) => self.hosts.touch_qp(*qp),
                _ => 0,
            };
        }
        std::hint::black_box(sum);
    }
}
