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

pub(super) const fn if_equal(value: u32, then_skip: u8, else_skip: u8) -> sock_filter {
    sock_filter { jt: then_skip, jf: else_skip, ..instruction(BPF_JMP | BPF_JEQ | BPF_K, value) }
}

pub(super) const fn return_value(value: u32) -> sock_filter {
    instruction(BPF_RET | BPF_K, value)
}

pub(super) const RETURN_LOADED: sock_filter = instruction(BPF_RET | BPF_A, 0);
/// A whole filter, for a socket that wants nothing.
pub(super) const DROP_ALL: [sock_filter; 1] = [return_value(0)];
