-- A Wireshark dissector for veRoCE. Its fields have the names that `veroce decode --json` gives them.
--
--   veroce dissector > ~/.local/lib/wireshark/plugins/veroce.lua
--   tshark -X lua_script:veroce.lua -r capture.pcap

-- The codec's tables go here.

local BTH_LEN, ICRC_LEN = 12, 4
local SHORTEST = BTH_LEN + ICRC_LEN
local PATH_MTUS = { 256, 512, 1024, 2048, 4096 }

set_plugin_info({ version = VERSION, description = "veRoCE: RoCEv2 with multipath and selective retransmission" })
local veroce = Proto("veroce", "veRoCE")

veroce.prefs.trimmed_dscp = Pref.uint("Trimmed DSCP", TRIMMED_DSCP, "The DSCP that switches give to what they trim")
local dscp_fields = { Field.new("ip.dsfield.dscp"), Field.new("ipv6.tclass.dscp") }

-- Whether the IP header nearest before this packet has that DSCP.
local function has_trimmed_dscp()
    local nearest
    for _, field in ipairs(dscp_fields) do
        for _, found in ipairs({ field() }) do
            if not nearest or found.offset > nearest.offset then nearest = found end
        end
    end
    return nearest ~= nil and nearest.value == veroce.prefs.trimmed_dscp
end

local opcode_names, syndrome_names = {}, {}
for code, opcode in pairs(OPCODES) do opcode_names[code] = opcode.name end
for code = 0, 0xFF do
    syndrome_names[code] = NAKS[code] or (code < 0x20 and "ACK") or (code < 0x40 and "RNR NAK") or "reserved syndrome"
end

local fields = {}
local function define(kind, name, label, ...)
    fields[name] = ProtoField[kind]("veroce." .. name, label, ...)
end
define("uint8", "opcode", "Opcode", base.HEX, opcode_names)
define("bool", "solicited", "Solicited event", 8, nil, 0x80)
define("bool", "migration", "Migration state", 8, nil, 0x40)
define("uint8", "pad", "Pad count", base.DEC, nil, 0x30)
define("uint16", "pkey", "Partition key", base.HEX)
define("bool", "fecn", "FECN", 8, nil, 0x80)
define("bool", "becn", "BECN", 8, nil, 0x40)
define("uint24", "dest_qp", "Destination QP", base.HEX)
define("bool", "ack_request", "Acknowledge request", 8, nil, 0x80)
define("bool", "retransmission", "Retransmission", 8, nil, RETRANSMISSION_FLAG)
define("uint24", "psn", "PSN", base.DEC)
define("uint24", "msn", "MSN", base.DEC)
define("uint24", "xrc_srq", "XRC shared receive queue", base.HEX)
define("uint8", "flush_selectivity", "Selectivity level", base.DEC, nil, 0x30)
define("uint8", "flush_placement", "Placement type", base.DEC, nil, 0x0F)
define("uint64", "address", "Virtual address", base.HEX)
define("uint32", "rkey", "Remote key", base.HEX)
define("uint32", "dma_len", "DMA length", base.DEC)
define("uint64", "swap_or_add", "Swap or add", base.HEX)
define("uint64", "compare", "Compare", base.HEX)
define("uint8", "syndrome", "Syndrome", base.HEX, syndrome_names)
define("uint24", "aeth_msn", "MSN", base.DEC)
define("uint24", "rq_msn", "Receive request number", base.DEC)
define("uint24", "po", "Packet offset", base.DEC)
define("uint32", "immediate", "Immediate data", base.HEX)
define("uint32", "invalidate_rkey", "Key to invalidate", base.HEX)
define("uint64", "original", "Original value", base.HEX)
define("uint8", "sack_len", "Valid length", base.DEC)
define("uint24", "sack_start", "Start PSN", base.DEC)
define("bytes", "sack_bitmap", "Bitmap")
define("uint32", "rtt_context", "Congestion context", base.DEC)
define("uint32", "rtt_tx1", "Request left (ns)", base.DEC)
define("uint32", "rtt_rx1", "Request arrived (ns)", base.DEC)
define("uint32", "rtt_tx2", "Response left (ns)", base.DEC)
define("uint32", "rtt_rx2", "Response arrived (ns)", base.DEC)
define("bool", "trimmed", "Trimmed by a switch")
define("uint32", "payload_len", "Payload length", base.DEC)
define("bytes", "payload", "Payload")
define("uint32", "icrc_value", "Invariant CRC", base.HEX)
veroce.fields = fields

local experts = {
    malformed = ProtoExpert.new("veroce.malformed", "Malformed packet", expert.group.MALFORMED, expert.severity.ERROR),
    nak = ProtoExpert.new("veroce.nak", "Negative acknowledgment", expert.group.SEQUENCE, expert.severity.WARN),
}
veroce.experts = experts

-- A header's title and length, then each field's name, offset and length.
local BTH = {
    "Base Transport Header", BTH_LEN,
    { "opcode", 0, 1 }, { "solicited", 1, 1 }, { "migration", 1, 1 }, { "pad", 1, 1 }, { "pkey", 2, 2 },
    { "fecn", 4, 1 }, { "becn", 4, 1 }, { "dest_qp", 5, 3 },
    { "ack_request", 8, 1 }, { "retransmission", 8, 1 }, { "psn", 9, 3 },
}
local RQETH = { "RQETH", 4, { "rq_msn", 1, 3 } }
local HEADERS = {
    MSNETH = { "MSNETH", 4, { "msn", 1, 3 } },
    XRCETH = { "XRCETH", 4, { "xrc_srq", 1, 3 } },
    FETH = { "FETH", 4, { "flush_selectivity", 3, 1 }, { "flush_placement", 3, 1 } },
    RETH = { "RETH", 16, { "address", 0, 8 }, { "rkey", 8, 4 }, { "dma_len", 12, 4 } },
    ATOMIC_ETH = { "AtomicETH", 28, { "address", 0, 8 }, { "rkey", 8, 4 }, { "swap_or_add", 12, 8 }, { "compare", 20, 8 } },
    AETH = { "AETH", 4, { "syndrome", 0, 1 }, { "aeth_msn", 1, 3 } },
    SEND_RQETH = RQETH,
    WRITE_RQETH = RQETH,
    POETH = { "POETH", 4, { "po", 1, 3 } },
    IMMDT = { "ImmDt", 4, { "immediate", 0, 4 } },
    IETH = { "IETH", 4, { "invalidate_rkey", 0, 4 } },
    ATOMIC_ACK_ETH = { "AtomicAckETH", 8, { "original", 0, 8 } },
    SACKETH = { "SACKETH", 20, { "sack_len", 0, 1 }, { "sack_start", 1, 3 }, { "sack_bitmap", 4, 16 } },
    RTT = {
        "RTT header", 20,
        { "rtt_context", 0, 4 }, { "rtt_tx1", 4, 4 }, { "rtt_rx1", 8, 4 }, { "rtt_tx2", 12, 4 }, { "rtt_rx2", 16, 4 },
    },
}

-- Adds a header if it ends by `limit`. Returns the offset after it, or nothing.
local function add_header(tree, tvb, at, limit, header)
    if at + header[2] > limit then return nil end
    local subtree = tree:add(tvb(at, header[2]), header[1])
    for index = 3, #header do
        local field = header[index]
        subtree:add(fields[field[1]], tvb(at + field[2], field[3]))
    end
    return at + header[2]
end

-- Dissects the packet of `len` bytes at `start`, and returns its description.
local function dissect_packet(tvb, root, start, len)
    local captured, icrc_at = math.min(tvb:len(), start + len), start + len - ICRC_LEN
    local tree = root:add(veroce, tvb(start, captured - start))
    -- veroce's own encryption: a manufacturer's opcode, and the UDP port where a QP number would end.
    if captured >= start + SHORTEST and tvb(start, 1):uint() == 0xFE and tvb(start + 6, 2):uint() == PORT then
        tree:append_text(", Sealed")
        return string.format("Sealed Session=0x%08x", tvb(start + 8, 4):uint())
    end
    local at = add_header(tree, tvb, start, captured, BTH)
    local opcode = at and OPCODES[tvb(start, 1):uint()]
    if not opcode then
        if at or len < SHORTEST then tree:add_proto_expert_info(experts.malformed) end
        return at and "Unknown opcode" or "Too short"
    end
    local text = string.format("%s QP=0x%06x PSN=%d", opcode.name, tvb(start + 5, 3):uint(), tvb(start + 9, 3):uint())
    for _, name in ipairs(opcode.headers) do
        local after = add_header(tree, tvb, at, math.min(captured, icrc_at), HEADERS[name])
        if not after then break end
        if name == "AETH" and tvb(at, 1):uint() >= 0x20 then
            text = text .. " [" .. syndrome_names[tvb(at, 1):uint()] .. "]"
            tree:add_proto_expert_info(experts.nak)
        end
        at = after
    end
    local payload_len = len - opcode.len - tvb(start + 1, 1):bitfield(2, 2) - ICRC_LEN
    if opcode.headers[1] == "MSNETH" and (len == SHORTEST_TRIMMED_LEN or has_trimmed_dscp()) then
        tree:add(fields.trimmed, true):set_generated()
        text, payload_len = text .. " [trimmed]", math.max(len - opcode.len - ICRC_LEN, 0)
    elseif payload_len < 0 or len % 4 ~= 0 or (payload_len > 0 and opcode.payload == "none") then
        tree:add_proto_expert_info(experts.malformed)
    end
    if payload_len >= 0 then tree:add(fields.payload_len, payload_len):set_generated() end
    if payload_len > 0 and at == start + opcode.len and at < captured then
        tree:add(fields.payload, tvb(at, math.min(payload_len, captured - at)))
    end
    if captured == start + len then tree:add(fields.icrc_value, tvb(icrc_at, ICRC_LEN)) end
    if tvb(start + 8, 1):uint() % (2 * RETRANSMISSION_FLAG) >= RETRANSMISSION_FLAG then text = text .. " [resent]" end
    tree:append_text(", " .. text)
    return text
end

-- A capture taken on a host with offloads holds whole batches: packets of one length, of which the last
-- may be shorter. Returns that length.
local function packet_len(tvb)
    local len, bytes = tvb:reported_len(), tvb:raw()
    local opcode = #bytes >= BTH_LEN and OPCODES[bytes:byte(1)]
    if not opcode then return len end
    -- The packets of a batch share a partition, and a process, which the QP's top byte names.
    local function divides(each)
        if each + SHORTEST > len or each + BTH_LEN > #bytes then return false end
        for at = each, #bytes - BTH_LEN, each do
            if not OPCODES[bytes:byte(at + 1)] or bytes:byte(at + 2) % 16 ~= 0
                or bytes:sub(at + 3, at + 4) ~= bytes:sub(3, 4) or bytes:byte(at + 6) ~= bytes:byte(6) then
                return false
            end
        end
        return true
    end
    local overhead = opcode.len + ICRC_LEN
    if opcode.headers[1] == "MSNETH" and divides(SHORTEST_TRIMMED_LEN) then return SHORTEST_TRIMMED_LEN end
    -- A trimmed packet's headers no longer tell its length.
    if opcode.payload == "any" or opcode.headers[1] == "MSNETH" and has_trimmed_dscp() then
        for each = overhead, math.min(#bytes, overhead + PATH_MTUS[#PATH_MTUS]), 4 do
            if divides(each) then return each end
        end
    elseif opcode.payload == "full" then
        for _, mtu in ipairs(PATH_MTUS) do
            if divides(overhead + mtu) then return overhead + mtu end
        end
    elseif opcode.payload == "none" or #bytes >= opcode.len then
        -- A Write's RETH follows its MSNETH and any XRCETH, and states this packet's own length.
        local len_at = opcode.headers[2] == "XRCETH" and 32 or 28
        local each = overhead + (opcode.payload == "stated" and math.ceil(tvb(len_at, 4):uint() / 4) * 4 or 0)
        if each + SHORTEST <= len and (each + BTH_LEN > #bytes or divides(each)) then return each end
    end
    return len
end

function veroce.dissector(tvb, pinfo, root)
    if tvb:len() == 0 then return 0 end
    local len, each = tvb:reported_len(), packet_len(tvb)
    local text = dissect_packet(tvb, root, 0, each)
    for start = each, tvb:len() - BTH_LEN, each do
        dissect_packet(tvb, root, start, math.min(each, len - start))
    end
    pinfo.cols.protocol = "veRoCE"
    pinfo.cols.info = each < len and string.format("%s (first of a batch of %d)", text, math.ceil(len / each)) or text
    return tvb:len()
end

local udp_ports = DissectorTable.get("udp.port")
udp_ports:add(PORT, veroce)

-- A later user's process has two ports of its own: for veRoCE, and the next for RoCEv2.
local guest = Proto("veroce_guest", "RoCE to a later user's port")

-- Any program may use such a port, so the header must fit it too. `veroce decode` has the same rule.
local function fits(tvb, slot, standard_port)
    if tvb:len() < BTH_LEN then return false end
    local opcode, flags, _, _, congestion, top = tvb:raw(0, 6):byte(1, 6)
    if tvb:len() >= SHORTEST and opcode == 0xFE and tvb(6, 2):uint() == standard_port then
        return top == slot or top == 0
    end
    local is_cm = standard_port == ROCEV2_PORT and opcode == 0x64 and tvb(5, 3):uint() == 1
    return flags % 0x10 == 0 and congestion % 0x40 == 0 and (top == slot or is_cm)
end

function guest.dissector(tvb, pinfo, root)
    if pinfo.match_uint ~= pinfo.dst_port or pinfo.src_port < FIRST_SOURCE_PORT then return 0 end
    local offset = pinfo.dst_port - GUEST_BASE_PORT
    local standard_port = offset % 2 == 0 and PORT or ROCEV2_PORT
    if not fits(tvb, math.floor(offset / 2), standard_port) then return 0 end
    udp_ports:try(standard_port, tvb, pinfo, root)
    return tvb:len()
end

for port = GUEST_BASE_PORT + 2 * FIRST_GUEST_SLOT, GUEST_BASE_PORT + 2 * LAST_GUEST_SLOT + 1 do
    udp_ports:add(port, guest)
end
