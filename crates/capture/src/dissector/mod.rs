//! A Wireshark dissector for veRoCE, whose opcode table and constants are written from the codec's own.

use veroce_wire::{Layout, Opcode, Protocol, ROCEV2_PORT, Syndrome, VEROCE_PORT, assumed, guest};

use crate::Marking;
use crate::show::verdict;
use crate::transport::SHORTEST_TRIMMED_LEN;

/// The dissector, as Lua source.
pub fn dissector() -> String {
    let opcodes: String =
        (0..=u8::MAX).filter_map(|code| Opcode::new(code, Protocol::Veroce)).map(row).collect();
    let syndromes: String = (0x60..=0x63)
        .map(|code| {
            format!("    [{code:#04x}] = {:?},\n", verdict(Protocol::Veroce, Syndrome::from_byte(code)))
        })
        .collect();
    let tables = format!(
        "local VERSION = {:?}\nlocal PORT = {VEROCE_PORT}\nlocal RETRANSMISSION_FLAG = {:#04x}\n\
         local TRIMMED_DSCP, SHORTEST_TRIMMED_LEN = {}, {SHORTEST_TRIMMED_LEN}\n\
         local ROCEV2_PORT, GUEST_BASE_PORT, FIRST_SOURCE_PORT = {ROCEV2_PORT}, {}, {}\n\
         local FIRST_GUEST_SLOT, LAST_GUEST_SLOT = {}, {}\n\
         local OPCODES = {{\n{opcodes}}}\nlocal NAKS = {{\n{syndromes}}}\n",
        env!("CARGO_PKG_VERSION"),
        assumed::RETRANSMISSION_FLAG,
        Marking::default().trimmed,
        guest::BASE_PORT,
        guest::FIRST_SOURCE_PORT,
        guest::SLOTS.start(),
        guest::SLOTS.end(),
    );
    include_str!("veroce.lua").replacen("-- The codec's tables go here.\n", &tables, 1)
}

fn row(opcode: Opcode) -> String {
    let layout = opcode.layout(Protocol::Veroce);
    let headers: Vec<_> =
        (layout - Layout::PAYLOAD).iter_names().map(|(name, _)| format!("{name:?}")).collect();
    let payload = match (layout.contains(Layout::PAYLOAD), layout.contains(Layout::RETH)) {
        (false, _) => "none",
        (true, true) => "stated",
        (true, false) if opcode.position().ends() => "any",
        (true, false) => "full",
    };
    format!(
        "    [{:#04x}] = {{ name = \"{opcode}\", len = {}, payload = {payload:?}, headers = {{ {} }} }},\n",
        opcode.code(),
        layout.header_len(),
        headers.join(", "),
    )
}
