//! The functions that name an enumeration's values, and convert rates.

use std::ffi::{CStr, c_char, c_int};

use crate::export::export;

export!("IBVERBS_1.0": ibv_rate_to_mult, mult_to_ibv_rate);
export!("IBVERBS_1.1":
    ibv_rate_to_mbps, mbps_to_ibv_rate,
    ibv_node_type_str, ibv_port_state_str, ibv_event_type_str, ibv_wc_status_str,
);
export!(private: ibv_wr_opcode_str);

/// Programs and scripts match these names, so they are part of the ABI.
macro_rules! names {
    ($($function:ident: $($name:literal),+;)+) => {$(
        extern "C" fn $function(value: c_int) -> *const c_char {
            const NAMES: &[&CStr] = &[$($name),+];
            NAMES.get(value as usize).unwrap_or(&c"unknown").as_ptr()
        }
    )+};
}

names! {
    ibv_node_type_str:
        c"unknown", c"InfiniBand channel adapter", c"InfiniBand switch", c"InfiniBand router", c"iWARP NIC",
        c"usNIC", c"usNIC UDP", c"unspecified";
    ibv_port_state_str: c"no state change (NOP)", c"down", c"init", c"armed", c"active", c"active defer";
    ibv_event_type_str:
        c"CQ error", c"local work queue catastrophic error", c"invalid request local work queue error",
        c"local access violation work queue error", c"communication established", c"send queue drained",
        c"path migrated", c"path migration request error", c"local catastrophic error", c"port active",
        c"port error", c"LID change", c"P_Key change", c"SM change", c"SRQ catastrophic error",
        c"SRQ limit reached", c"last WQE reached", c"client reregistration", c"GID table change", c"WQ fatal",
        c"Device link speed change";
    ibv_wc_status_str:
        c"success", c"local length error", c"local QP operation error", c"local EE context operation error",
        c"local protection error", c"Work Request Flushed Error", c"memory management operation error",
        c"bad response error", c"local access error", c"remote invalid request error", c"remote access error",
        c"remote operation error", c"transport retry counter exceeded", c"RNR retry counter exceeded",
        c"local RDD violation error", c"remote invalid RD request", c"aborted error",
        c"invalid EE context number", c"invalid EE context state", c"fatal error", c"response timeout error",
        c"general error", c"TM error", c"TM software rendezvous";
    ibv_wr_opcode_str:
        c"rdma-write", c"rdma-write-with-imm", c"send", c"send-with-imm", c"rdma-read", c"atomic-cmp-and-swp",
        c"atomic-fetch-and-add", c"local-inv", c"bind-mw", c"send-with-inv", c"tso", c"driver1", c"unknown",
        c"unknown", c"flush", c"atomic-write";
}

const NONE: c_int = -1;
/// By `enum ibv_rate`: the rate in Mbit/s.
const MBPS: [c_int; 25] = [
    NONE, NONE, 2500, 10_000, 30_000, 5000, 20_000, 40_000, 60_000, 80_000, 120_000, 14_062, 56_250, 112_500,
    168_750, 25_781, 103_125, 206_250, 309_375, 28_125, 53_125, 425_000, 637_500, 850_000, 1_275_000,
];
/// By `enum ibv_rate`: the rate in multiples of 2.5 Gbit/s.
const MULTIPLES: [c_int; 25] = [
    NONE, NONE, 1, 4, 12, 2, 8, 16, 24, 32, 48, NONE, NONE, NONE, NONE, NONE, NONE, NONE, NONE, 11, 20, 160,
    240, 320, 480,
];

extern "C" fn ibv_rate_to_mbps(rate: c_int) -> c_int {
    *MBPS.get(rate as usize).unwrap_or(&NONE)
}

extern "C" fn ibv_rate_to_mult(rate: c_int) -> c_int {
    *MULTIPLES.get(rate as usize).unwrap_or(&NONE)
}

extern "C" fn mbps_to_ibv_rate(mbps: c_int) -> c_int {
    MBPS.iter().position(|&known| known == mbps).unwrap_or(0) as c_int
}

extern "C" fn mult_to_ibv_rate(multiple: c_int) -> c_int {
    MULTIPLES.iter().position(|&known| known == multiple).unwrap_or(0) as c_int
}
