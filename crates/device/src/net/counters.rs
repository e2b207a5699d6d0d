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
}
