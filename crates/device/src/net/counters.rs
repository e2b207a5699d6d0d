//! What has happened below the transport.

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What has happened below the transport, since the device was opened.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct NetCounters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl NetCounters {
            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Packets given to the kernel.
    packets_sent,
    /// The batches that they went in.
    batches_sent,
    /// Packets taken from the kernel.
    packets_received,
    /// The batches that they came in.
    batches_received,
    /// Packets that the kernel refused to send.
    send_failures,
    /// Packets or batches that the kernel dropped because a receive buffer was full.
    receive_overruns,
    /// Batches passed on to another process on this address.
    passed_on,
    /// Batches that could not be written to the capture file.
    capture_failures,
    /// Packets dropped on purpose.
    impaired_lost,
    /// Packets held back on purpose.
    impaired_reordered,
    /// Packets sent twice on purpose.
    impaired_duplicated,
    /// Packets damaged on purpose.
    impaired_corrupted,
    /// Packets trimmed on purpose.
    impaired_trimmed,
    /// With a key: packets that were not sealed.
    dropped_clear,
    /// Sealed packets and handshake messages that were not authentic: damaged, forged or moved.
    dropped_forged,
    /// Sealed packets whose counter had been seen, or was too old to tell, and farewells that ended no connection.
    dropped_replayed,
    /// Sealed packets for a session or a process that there is not.
    dropped_no_session,
    /// Handshakes that offered none of our keys.
    dropped_wrong_key,
    /// With no key: sealed packets, handshakes and notices.
    dropped_no_key,
    /// Handshakes over the limit on their rate.
    dropped_handshakes,
    /// With a key: challenges and inquiries about this process that its stand-in left unanswered, since they came too fast.
    dropped_challenges,
    /// Our own packets, for which no session could be had.
    dropped_unsent,
    /// Handshakes that peers started and we answered.
    handshakes_answered,
    /// Handshake messages that came again, or too late.
    handshakes_repeated,
    /// Notices that a peer lacks our key or our session.
    key_notices,
    /// Sessions that both ends have confirmed.
    sessions_established,
    /// Packets written to shared memory.
    shared_memory_sent,
    /// Packets read from shared memory.
    shared_memory_received,
    /// Packets lost because a ring was full.
    shared_memory_overruns,
    /// Rings given up because they held nonsense.
    shared_memory_corrupt,
}
