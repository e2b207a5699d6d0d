//! The completion channels that the holder of the lease blocks on.
//!
//! A reply and the acknowledgment of a request come together, and make two events. The thread takes the first as it
//! arrives, and nearly always comes back for the second at once. Making a descriptor readable for that moment would take
//! two system calls. So it stays as it is until the thread next waits, or its lease ends.

use std::sync::{Arc, Weak};

use crate::mailbox::Mailbox;

#[derive(Debug, Default)]
pub(crate) struct Channels {
    /// The latest, and the one before it: a program may have one for its sends and one for its receives.
    recent: [Weak<Mailbox<u64>>; 2],
    /// Their descriptors may not show their events.
    is_hushed: bool,
}

impl Channels {
    /// The thread is about to wait on `channel`. Returns the one that it waited on before, if that was another.
    pub fn turn_to(&mut self, channel: &Arc<Mailbox<u64>>) -> Option<Arc<Mailbox<u64>>> {
        self.show();
        if self.recent[0].as_ptr() != Arc::as_ptr(channel) {
            self.recent.swap(0, 1);
            self.recent[0] = Arc::downgrade(channel);
        }
        self.recent[1].upgrade()
    }

    /// The thread has taken an event, and may have left others unshown.
    pub fn hush(&mut self) {
        self.is_hushed = true;
    }

    #[inline]
    pub fn show(&mut self) {
        if std::mem::take(&mut self.is_hushed) {
            self.recent.iter().filter_map(Weak::upgrade).for_each(|channel| channel.show());
        }
    }
}
