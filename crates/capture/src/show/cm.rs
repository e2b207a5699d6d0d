//! A connection management message, in brief and field by field.

use std::fmt;

use veroce_wire::Qpn;
use veroce_wire::cm::{CommId, IpHeader, Mad, Message, Rep, Req, ServiceId, VendorId};

use super::Value::{Flag, Hex, Text};
use super::{Octets, Visit, hex, number, qp};

/// The QP that a message is about, where it says.
pub fn named_qp(mad: &Mad) -> Option<Qpn> {
    match &mad.message {
        Message::Req(req) => Some(req.local_qpn),
        Message::Rep(rep) => Some(rep.local_qpn),
        Message::Dreq(dreq) => Some(dreq.remote_qpn),
        Message::SidrRep(rep) => Some(rep.qpn),
        _ => None,
    }
}

/// The sender's communication id, and the receiver's once it is known.
fn ids(message: &Message) -> (CommId, Option<CommId>) {
    match message {
        Message::Req(req) => (req.local_id, None),
        Message::Mra(mra) => (mra.local_id, Some(mra.remote_id)),
        Message::Rej(rej) => (rej.local_id, Some(rej.remote_id)),
        Message::Rep(rep) => (rep.local_id, Some(rep.remote_id)),
        Message::Rtu(rtu) => (rtu.local_id, Some(rtu.remote_id)),
        Message::Dreq(dreq) => (dreq.local_id, Some(dreq.remote_id)),
        Message::Drep(drep) => (drep.local_id, Some(drep.remote_id)),
        Message::SidrReq(req) => (req.request_id, None),
        Message::SidrRep(rep) => (rep.request_id, None),
        _ => (CommId::default(), None),
    }
}

pub struct Brief<'a>(pub &'a Mad);

impl fmt::Display for Brief<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        brief(self.0, f)
    }
}

fn brief(mad: &Mad, f: &mut fmt::Formatter<'_>) -> fmt::Result {
    let (local, remote) = ids(&mad.message);
    write!(f, "CM {}  id {local}", mad.message.name())?;
    if let Some(remote) = remote {
        write!(f, " > {remote}")?;
    }
    if let Some(qp) = named_qp(mad) {
        write!(f, " qp {qp}")?;
    }
    let profile = |id: VendorId, f: &mut fmt::Formatter<'_>| match id.profile() {
        Some(profile) => write!(f, " veRoCE profile P{profile}"),
        None => Ok(()),
    };
    match &mad.message {
        Message::Req(req) => {
            write!(f, " psn {} service {} mtu {}", req.starting_psn, req.service_id, 128 << req.mtu)?;
            profile(req.vendor_id, f)
        }
        Message::Rep(rep) => {
            write!(f, " psn {}", rep.starting_psn)?;
            // Linux echoes the offer, which accepts nothing.
            if rep.vendor_id == VendorId::OFFER { Ok(()) } else { profile(rep.vendor_id, f) }
        }
        Message::Rej(rej) => write!(f, ": {}", rej.reason),
        Message::SidrReq(req) => write!(f, " service {}", req.service_id),
        Message::SidrRep(rep) => write!(f, ": {}", rep.status),
        _ => Ok(()),
    }
}

pub fn visit(mad: &Mad, put: &mut Visit) {
    let (local, remote) = ids(&mad.message);
    put("CM", &[("cm", Text(&mad.message.name())), ("cm_attribute", hex(mad.message.attribute()))]);
    put("CM", &[("cm_transaction", hex(mad.transaction)), ("cm_modifier", hex(mad.attribute_modifier))]);
    put("CM", &[("cm_local_id", hex(local.0))]);
    if let Some(remote) = remote {
        put("CM", &[("cm_remote_id", hex(remote.0))]);
    }
    if let Some(named) = named_qp(mad) {
        put("CM", &[("cm_qp", qp(named))]);
    }
    let private = mad.message.private_data();
    match &mad.message {
        Message::Req(req) => {
            request(req, put);
            service(req.service_id, private, put);
        }
        Message::Rep(rep) => reply(rep, put),
        Message::Rej(rej) => {
            put("CM", &[("cm_subject", number(rej.subject.0)), ("cm_reason", number(rej.reason.0))]);
            put("CM", &[("cm_reason_name", Text(&rej.reason)), ("cm_info_len", number(rej.info_len))]);
            put(
                "CM",
                &[("cm_info", Text(&Octets(&rej.info[..rej.info.len().min(rej.info_len.into())], "")))],
            );
        }
        Message::Mra(mra) => {
            put(
                "CM",
                &[
                    ("cm_subject", number(mra.subject.0)),
                    ("cm_service_timeout", number(mra.service_timeout.0)),
                ],
            );
        }
        Message::SidrReq(req) => {
            put("CM", &[("cm_pkey", hex(req.pkey))]);
            service(req.service_id, private, put);
        }
        Message::SidrRep(rep) => {
            put("CM", &[("cm_status", number(rep.status.0)), ("cm_qkey", hex(rep.qkey))]);
            put("CM", &[("cm_service_id", hex(rep.service_id.0))]);
        }
        _ => {}
    }
    let used = private.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    put("CM", &[("cm_private_data", Text(&Octets(&private[..used], "")))]);
}

fn service(id: ServiceId, private_data: &[u8], put: &mut Visit) {
    put("CM", &[("cm_service_id", hex(id.0))]);
    if let Some(ip) = id.port_space().and_then(|_| IpHeader::parse(private_data)) {
        put("CM", &[("cm_source", Text(&ip.source.ip())), ("cm_source_port", number(ip.source.port()))]);
        put("CM", &[("cm_destination", Text(&ip.destination)), ("cm_destination_port", number(id.port()))]);
    }
}

/// The fields that a REQ and a REP both have.
macro_rules! terms {
    ($message:expr) => {
        [
            ("cm_vendor_id", Hex($message.vendor_id.0.into(), 6)),
            ("cm_guid", hex($message.local_guid)),
            ("cm_qkey", hex($message.local_qkey)),
            ("cm_starting_psn", number($message.starting_psn.get())),
            ("cm_responder_resources", number($message.responder_resources)),
            ("cm_initiator_depth", number($message.initiator_depth)),
            ("cm_flow_control", Flag($message.flow_control)),
            ("cm_rnr_retry_count", number($message.rnr_retry_count)),
            ("cm_srq", Flag($message.srq)),
        ]
    };
}

fn request(req: &Req, put: &mut Visit) {
    put("CM", &terms!(req));
    let (local_gid, remote_gid) = (req.local_gid.to_canonical(), req.remote_gid.to_canonical());
    let fields = [
        ("cm_transport", number(req.transport)),
        ("cm_remote_response_timeout", number(req.remote_response_timeout.0)),
        ("cm_local_response_timeout", number(req.local_response_timeout.0)),
        ("cm_retry_count", number(req.retry_count)),
        ("cm_max_retries", number(req.max_retries)),
        ("cm_pkey", hex(req.pkey)),
        ("cm_mtu_code", number(req.mtu)),
        ("cm_local_lid", number(req.local_lid)),
        ("cm_remote_lid", number(req.remote_lid)),
        ("cm_local_gid", Text(&local_gid)),
        ("cm_remote_gid", Text(&remote_gid)),
        ("cm_flow_label", Hex(req.flow_label.into(), 5)),
        ("cm_packet_rate", number(req.packet_rate)),
        ("cm_traffic_class", number(req.traffic_class)),
        ("cm_hop_limit", number(req.hop_limit)),
        ("cm_service_level", number(req.service_level)),
        ("cm_subnet_local", Flag(req.subnet_local)),
        ("cm_ack_timeout", number(req.ack_timeout.0)),
    ];
    put("CM", &fields);
}

fn reply(rep: &Rep, put: &mut Visit) {
    put("CM", &terms!(rep));
    put(
        "CM",
        &[("cm_target_ack_delay", number(rep.target_ack_delay.0)), ("cm_failover", number(rep.failover))],
    );
}
