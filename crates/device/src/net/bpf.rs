//! The few classic BPF instructions that our socket filters use. Jumps count the instructions skipped.

use libc::{BPF_A, BPF_ABS, BPF_B, BPF_H, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, sock_filter};

const fn instruction(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

pub(super) const fn load_u8(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_B | BPF_ABS, offset as u32)
}

pub(super) const fn load_u16(offset: usize) -> sock_filter {
    instruction(BPF_LD | BPF_H | BPF_ABS, offset as u32)
}

/// Loads one of the `SKF_AD_*` facts that the kernel knows about a packet.
pub(super) const fn load_fact(fact: libc::c_int) -> sock_filter {
    instruction(BPF_LD | libc::BPF_W | BPF_ABS, (libc::SKF_AD_OFF + fact) as u32)
}

pub(super) const fn if_equal(value: u32, then_skip: u8, else_skip: u8) -> sock_filter {
    sock_filter { jt: then_skip, jf: else_skip, ..instruction(BPF_JMP | BPF_JEQ | BPF_K, value) }
}

pub(super) const fn return_value(value: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, value)
}

pub(super) const RETURN_LOADED: sock_filter = instruction(BPF_RET | BPF_A, 0);
pub(super) const ACCEPT: sock_filter = return_value(u32::MAX);
pub(super) const DROP: sock_filter = return_value(0);
/// Where the destination QP starts in a BTH.
pub(super) const DEST_QP: usize = 5;
