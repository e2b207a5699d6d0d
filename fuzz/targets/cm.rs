//! Connection management messages: any bytes for the parser, and altered handshakes for a live CM.

#![no_main]

use std::collections::VecDeque;
use std::net::SocketAddr;

use libfuzzer_sys::arbitrary::{Result, Unstructured};
use veroce_proto::cm::{Capabilities, Cm, Offer, Proposal, Route, Transmit};
use veroce_proto::{Instant, Mtu};
use veroce_wire::cm::{IpHeader, MAD_LEN, Mad, PortSpace, RejectReason};
use veroce_wire::{Envelope, Protocol, Service, TrafficClass};

/// What parses survives encoding.
fn parse(bytes: &[u8]) {
    assert_eq!(Mad::parse(bytes).is_ok(), Mad::peek_recipient(bytes).is_some());
    let Ok(mad) = Mad::parse(bytes) else { return };
    assert_eq!(Mad::peek_recipient(&mad.encode()), Mad::peek_recipient(bytes));
    assert_eq!(Mad::parse(&mad.encode()).as_ref(), Ok(&mad));
    if let Some(addresses) = IpHeader::parse(mad.message.private_data()) {
        assert_eq!(IpHeader::parse(&addresses.encode()), Some(addresses));
    }
}

/// One CM talks to itself, so it plays both parts.
fn converse(input: &mut Unstructured) -> Result<()> {
    let capabilities =
        Capabilities { slot: 9, guid: 1, protocol: Protocol::Veroce, mtu: Mtu::MAX, read_depth: 16 };
    let mut drawn = 0;
    let mut cm = Cm::new(capabilities, move || {
        drawn += 1;
        drawn
    });
    let listener = SocketAddr::from(([10, 0, 0, 1], 7174));
    let services = [(PortSpace::TCP, Service::Rc), (PortSpace::UDP, Service::Ud)];
    assert!(services.iter().all(|&(space, service)| cm.listen(space, listener, service)));
    let (mut now, mut ids, mut link) = (Instant::ZERO, Vec::new(), VecDeque::<Transmit>::new());
    while !input.is_empty() {
        // A call at the wrong step is refused, which is as it should be.
        match input.int_in_range(0..=9)? {
            0 => {
                let &(space, service) = input.choose(&services)?;
                let route = Route {
                    space,
                    local: SocketAddr::new(listener.ip(), input.arbitrary()?),
                    remote: listener,
                };
                ids.extend(cm.connect(now, route, Proposal::new(service), &Offer::most()));
            }
            1 => drop(cm.accept(now, *input.choose(&ids)?, &Offer::most())),
            2 => drop(cm.reject(now, *input.choose(&ids)?, RejectReason::CONSUMER, &[])),
            3 => drop(cm.establish(now, *input.choose(&ids)?)),
            4 => drop(cm.disconnect(now, *input.choose(&ids)?)),
            5 => cm.release(now, *input.choose(&ids)?),
            6 => {
                now = cm.deadline().unwrap_or(now).max(now);
                cm.on_timer(now);
            }
            7 => drop(link.pop_front()),
            action => {
                let Some(Transmit { protocol, source, destination, mad }) = link.front() else { continue };
                let mut bytes = mad.encode();
                for _ in 0..input.int_in_range(0..=4)? {
                    bytes[input.choose_index(MAD_LEN)?] ^= input.arbitrary::<u8>()?;
                }
                parse(&bytes);
                let (protocol, source, destination) = (*protocol, *source, *destination);
                let envelope = Envelope {
                    protocol,
                    source,
                    destination,
                    source_port: 1,
                    traffic_class: TrafficClass(0),
                };
                cm.receive(now, &envelope, &bytes);
                link.drain(..usize::from(action == 8));
            }
        }
        link.extend(std::iter::from_fn(|| cm.poll_transmit()));
        ids.extend(std::iter::from_fn(|| cm.poll_event()).map(|(id, _)| id));
    }
    // Once its owner lets go, every connection is in time forgotten.
    ids.into_iter().for_each(|id| cm.release(now, id));
    while let Some(due) = cm.deadline() {
        cm.on_timer(due);
    }
    assert_eq!(cm.connection_count(), 0);
    Ok(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    parse(bytes);
    // An error only means that the input made no sense as a script.
    let _ = converse(&mut Unstructured::new(bytes));
});
