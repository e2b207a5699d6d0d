//! Header prediction, as TCP has it: the packets of a batch that go on where the one before left off are a train.
//!
//! Only its first packet is parsed. The others are compared with what their headers must be, and the QP checks and
//! places them all at once. Anything else, and whatever the QP declines, takes the general path.

use veroce_proto::{IncomingTrain, Instant, Mtu, Train};
use veroce_wire::icrc::{self, Icrc};
use veroce_wire::{Envelope, Header, Opcode, Packet, Position, Protocol, Template};

use super::ipv4_id::IdTrust;
use super::{Arrivals, Engine};

/// What became of so many packets.
pub(super) enum Prediction {
    /// A QP took them, and they are at least two.
    Taken(usize),
    /// They are for the general path.
    Declined(usize),
}

impl Engine {
    /// Looks for a train at the start of `bytes`, which are packets of `stride` bytes. Unless they were sealed,
    /// `check` has their ICRC and the IPv4 ID that the first should have.
    #[inline]
    pub(super) fn receive_predicted(
        &mut self,
        now: Instant,
        envelope: &Envelope,
        (bytes, stride): (&[u8], usize),
        check: Option<(Icrc, u16)>,
        arrivals: &mut Arrivals,
    ) -> Prediction {
        if envelope.protocol != Protocol::Veroce || stride < Mtu::MIN.bytes() as usize {
            return Prediction::Declined(bytes.len() / stride);
        }
        let Some((mut first, mtu)) = start_of_train(&bytes[..stride]) else { return Prediction::Declined(1) };
        let template = Template::new(&first, mtu.bytes());
        let mut count = 0;
        for packet in bytes.chunks_exact(stride) {
            let Some(asks) = template.predicts(count.into(), packet) else { break };
            (first.bth.ack_request, count) = (asks, count + 1);
            if asks {
                break;
            }
        }
        let (declined, bytes) =
            (Prediction::Declined(count.max(1).into()), &bytes[..usize::from(count) * stride]);
        let Some(key) = self.numbers.find(first.bth.dest_qp).filter(|_| count > 1) else { return declined };
        let (qp, entry) = self.endpoint.attached_mut(key);
        let train = Train { envelope, first: &first, mtu, packets: count.into() };
        let passes = |(icrc, id): (Icrc, u16)| {
            IdTrust::are_small(id, count)
                && bytes.chunks(stride).zip(id..).all(|(packet, id)| icrc.check(id, packet))
        };
        if entry.attached.ring.is_some()
            || qp.is_trimmed(envelope)
            || !qp.expects(&train)
            || !check.is_none_or(passes)
        {
            return declined;
        }
        let bytes = &bytes[template.header_len()..bytes.len() - icrc::LEN];
        if !self.deliver_train(now, key, &IncomingTrain { train, bytes, stride }) {
            return declined;
        }
        let (_, entry) = self.endpoint.attached_mut(key);
        entry.icrc_failures = 0;
        entry.ids.count_small(count);
        arrivals.count_train(&train);
        arrivals.is_mid_message = true;
        Prediction::Taken(count.into())
    }
}

#[inline]
fn start_of_train(packet: &[u8]) -> Option<(Header, Mtu)> {
    // The general path parses every other packet, so here its opcode is enough.
    Opcode::new(*packet.first()?, Protocol::Veroce).filter(|opcode| opcode.position() == Position::Middle)?;
    let Packet { header, payload } = Packet::parse(Protocol::Veroce, packet).ok()?;
    Mtu::new(payload.len() as u32).filter(|_| Train::can_hold(&header)).map(|mtu| (header, mtu))
}
