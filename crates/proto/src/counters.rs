//! What a QP has done and met.

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A QP's running totals. Data packets are those that take a PSN: requests and responses.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Counters {
            $($(#[$doc])* pub $name: u64,)*
        }

        impl Counters {
            /// Each counter's name and value.
            pub fn iter(&self) -> impl Iterator<Item = (&'static str, u64)> + use<> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }

        impl std::ops::AddAssign<&Counters> for Counters {
            fn add_assign(&mut self, other: &Counters) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    /// Data packets sent, retransmissions included.
    packets_sent,
    /// Data packets sent again.
    packets_retransmitted,
    /// Payload sent, retransmissions included.
    bytes_sent,
    /// Send requests that have succeeded, signalled or not.
    requests_completed,
    /// Data packets accepted.
    packets_received,
    /// Payload accepted.
    bytes_received,
    /// Data packets that arrived after one with a later PSN.
    packets_reordered,
    /// Data packets that arrived with an ECN mark.
    marks_received,
    /// Acknowledgments sent, of every kind.
    acks_sent,
    /// SACKs sent.
    sacks_sent,
    /// CNPs sent.
    cnps_sent,
    /// CNPs received.
    cnps_received,
    /// Acknowledgments received with BECN.
    becns_received,
    /// RNR NAKs sent.
    rnr_naks_sent,
    /// RNR NAKs received.
    rnr_naks_received,
    /// Sequence-error and Packet Drop NAKs sent.
    drop_naks_sent,
    /// Sequence-error and Packet Drop NAKs received.
    drop_naks_received,
    /// Slow-Packet Signals sent.
    slow_signals_sent,
    /// Slow-Packet Signals received.
    slow_signals_received,
    /// Probes for a lost tail.
    tail_probes,
    /// Prompts to a responder whose responses are late.
    prompts_sent,
    /// Retransmission timeouts.
    timeouts,
    /// Dropped: it had arrived before.
    dropped_duplicate,
    /// Dropped: it was out of sequence, or beyond the receive window.
    dropped_sequence,
    /// Dropped: a switch had trimmed it.
    dropped_trimmed,
    /// Dropped: there was no receive request or other resource for it.
    dropped_no_resource,
    /// Dropped: its headers make no sense on this connection.
    dropped_malformed,
    /// Dropped: it came from an address that is not the peer's.
    dropped_stranger,
    /// Dropped: it was in another protocol.
    dropped_protocol,
    /// Dropped: its P_Key, Q_Key or rkey was wrong.
    dropped_key,
    /// Dropped: the QP's state does not receive.
    dropped_state,
}
