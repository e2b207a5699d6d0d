//! Keeps from a packet socket every frame that is not RoCE for this process.

use libc::sock_filter;
use veroce_wire::{ROCEV1_ETHERTYPE, ROCEV2_PORT, VEROCE_PORT};

use crate::net::bpf::{ACCEPT, DEST_QP, DROP, if_equal, load_fact, load_u8, load_u16};
use crate::net::frame::{ETHERNET_LEN, ETHERTYPE, IPV4_LEN, IPV4_PROTOCOL, IPV6_LEN, IPV6_PROTOCOL, UDP_LEN};

/// Takes packets for `slot` and for slot 0, where the CM's are.
pub(super) fn program(slot: u8, with_udp: bool) -> Vec<sock_filter> {
    let by_slot =
        |bth| vec![load_u8(bth + DEST_QP), if_equal(slot.into(), 1, 0), if_equal(0, 0, 1), ACCEPT, DROP];
    let by_port = |protocol, udp: usize| {
        let is_udp = [load_u8(ETHERNET_LEN + protocol), if_equal(libc::IPPROTO_UDP as u32, 0, 3)];
        let is_roce =
            [load_u16(udp + 2), if_equal(ROCEV2_PORT.into(), 2, 0), if_equal(VEROCE_PORT.into(), 1, 0)];
        [&is_udp[..], &is_roce, &[DROP], &by_slot(udp + UDP_LEN)].concat()
    };
    let cases = [
        (ROCEV1_ETHERTYPE.into(), by_slot(ETHERNET_LEN + IPV6_LEN)),
        (libc::ETH_P_IP as u32, by_port(IPV4_PROTOCOL, ETHERNET_LEN + IPV4_LEN)),
        (libc::ETH_P_IPV6 as u32, by_port(IPV6_PROTOCOL, ETHERNET_LEN + IPV6_LEN)),
    ];
    let mut program = vec![
        load_fact(libc::SKF_AD_PKTTYPE),
        if_equal(libc::PACKET_HOST.into(), 1, 0),
        DROP,
        load_u16(ETHERTYPE),
    ];
    for (ethertype, case) in &cases[..if with_udp { cases.len() } else { 1 }] {
        program.push(if_equal(*ethertype, 0, case.len() as u8));
        program.extend(case);
    }
    program.push(DROP);
    program
}
