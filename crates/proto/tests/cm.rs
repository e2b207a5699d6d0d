//! Two connection managers in virtual time, on a link that loses, repeats and reorders.

use std::net::SocketAddr;
use std::time::Duration;

use veroce_proto::cm::*;
use veroce_proto::{Instant, Mtu};
use veroce_wire::cm::{CommId, Mad, Message, PortSpace, RejectReason, SidrStatus, VendorId};
use veroce_wire::{Envelope, Protocol, Qpn, Service, TrafficClass};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SECOND: Duration = Duration::from_secs(1);

fn address(text: &str) -> SocketAddr {
    text.parse().unwrap()
}

fn route() -> Route {
    Route { space: PortSpace::TCP, local: address("10.0.0.1:40000"), remote: address("10.0.0.2:7174") }
}

fn capabilities(protocol: Protocol) -> Capabilities {
    Capabilities { slot: 9, guid: 1, protocol, mtu: Mtu::from_code(5).unwrap(), read_depth: 16 }
}

fn offer(qpn: u32, private_data: &[u8]) -> Offer {
    let private_data = private_data.to_vec();
    Offer { qpn: Qpn::new(qpn), initiator_depth: 4, responder_resources: 4, private_data, ..Offer::default() }
}

/// The delays after which copies of a message arrive.
type Link = Box<dyn FnMut(&mut Mad) -> Vec<Duration>>;

struct Pair {
    now: Instant,
    ends: [Cm; 2],
    link: Link,
    in_flight: Vec<(Instant, usize, Transmit)>,
    sent: Vec<&'static str>,
}

impl Pair {
    fn new(capabilities: [Capabilities; 2]) -> Self {
        let mut seeds = fastrand::Rng::with_seed(1);
        let mut ends = capabilities.map(|capabilities| {
            let mut rng = seeds.fork();
            Cm::new(capabilities, move || rng.u32(..))
        });
        assert!(ends[SERVER].listen(PortSpace::TCP, address("0.0.0.0:7174"), Service::Rc));
        let link = Box::new(|_: &mut Mad| vec![Duration::ZERO]);
        Self { now: Instant::ZERO, ends, link, in_flight: Vec::new(), sent: Vec::new() }
    }

    fn veroce() -> Self {
        Self::new([capabilities(Protocol::Veroce); 2])
    }

    fn lose(&mut self, name: &'static str, mut count: usize) {
        self.link = Box::new(move |mad| {
            let lost = mad.message.name() == name && count > 0;
            count -= usize::from(lost);
            if lost { vec![] } else { vec![Duration::ZERO] }
        });
    }

    /// Does the next thing that is due by `limit`, if there is one.
    fn step(&mut self, limit: Instant) -> bool {
        for (from, end) in self.ends.iter_mut().enumerate() {
            while let Some(mut transmit) = end.poll_transmit() {
                self.sent.push(transmit.mad.message.name());
                for delay in (self.link)(&mut transmit.mad) {
                    self.in_flight.push((self.now + delay, 1 - from, transmit.clone()));
                }
            }
        }
        let arrivals = self.in_flight.iter().map(|flight| flight.0);
        let next = arrivals.chain(self.ends.iter().filter_map(Cm::deadline)).min();
        let Some(next) = next.filter(|&next| next <= limit) else { return false };
        self.now = next;
        if let Some(index) = self.in_flight.iter().position(|flight| flight.0 == next) {
            let (_, to, transmit) = self.in_flight.remove(index);
            self.ends[to].receive(next, &envelope(&transmit), &transmit.mad.encode());
        } else {
            self.ends.iter_mut().for_each(|end| end.on_timer(next));
        }
        true
    }

    fn run_for(&mut self, time: Duration) {
        let limit = self.now + time;
        while self.step(limit) {}
        self.now = limit;
    }

    fn event(&mut self, end: usize) -> (CommId, Event) {
        let limit = self.now + 600 * SECOND;
        loop {
            if let Some(event) = self.ends[end].poll_event() {
                return event;
            }
            assert!(self.step(limit), "no event after {:?}", self.sent);
        }
    }

    fn connect(&mut self, offer: &Offer) -> CommId {
        self.ends[CLIENT].connect(self.now, route(), Proposal::new(Service::Rc), offer).unwrap()
    }

    fn handshake_with(&mut self, request: &Offer, reply: &Offer) -> [CommId; 2] {
        let client = self.connect(request);
        let (server, Event::Requested { .. }) = self.event(SERVER) else { panic!() };
        self.ends[SERVER].accept(self.now, server, reply).unwrap();
        assert!(matches!(self.event(CLIENT), (id, Event::Replied(_)) if id == client));
        self.ends[CLIENT].establish(self.now, client).unwrap();
        [client, server]
    }

    fn establish(&mut self) -> [CommId; 2] {
        let ids = self.handshake_with(&offer(11, b""), &offer(22, b""));
        assert_eq!(self.event(SERVER), (ids[SERVER], Event::Established));
        ids
    }

    fn terms(&self, ids: [CommId; 2]) -> [Terms; 2] {
        [CLIENT, SERVER].map(|end| self.ends[end].terms(ids[end]).unwrap())
    }

    fn disconnect(&mut self, ids: [CommId; 2]) {
        self.ends[CLIENT].disconnect(self.now, ids[CLIENT]).unwrap();
        assert_eq!(self.event(SERVER), (ids[SERVER], Event::Disconnected));
        self.ends[SERVER].release(self.now, ids[SERVER]);
        assert_eq!(self.event(CLIENT), (ids[CLIENT], Event::Disconnected));
        self.ends[CLIENT].release(self.now, ids[CLIENT]);
    }
}

fn envelope(transmit: &Transmit) -> Envelope {
    let Transmit { protocol, source, destination, .. } = *transmit;
    Envelope { protocol, source, destination, source_port: 0xC000, traffic_class: TrafficClass(0) }
}

#[test]
fn a_connection_takes_five_messages_and_its_terms_mirror_each_other() {
    let mut pair = Pair::veroce();
    let ids = pair.establish();
    let [client, server] = pair.terms(ids);
    assert_eq!((client.send_psn, client.receive_psn), (server.receive_psn, server.send_psn));
    assert_eq!((client.remote_qpn, server.remote_qpn), (Qpn::new(22), Qpn::new(11)));
    assert_eq!((client.route.local, client.route.remote), (server.route.remote, server.route.local));
    assert_eq!(ids.map(CommId::slot), [9, 9]);
    pair.disconnect(ids);
    pair.run_for(10 * SECOND);
    assert_eq!(pair.sent, ["REQ", "REP", "RTU", "DREQ", "DREP"]);
    assert_eq!(pair.ends.each_ref().map(Cm::connection_count), [0, 0]);
}

#[test]
fn veroce_needs_both_ends() {
    use Protocol::*;
    for (wishes, agreed) in [
        ([Veroce, Veroce], Veroce),
        ([Veroce, RoceV2], RoceV2),
        ([RoceV2, Veroce], RoceV2),
        ([RoceV1, RoceV1], RoceV1),
    ] {
        let mut pair = Pair::new(wishes.map(capabilities));
        let ids = pair.establish();
        assert_eq!(pair.terms(ids).map(|terms| terms.protocol), [agreed; 2]);
        let server = route().remote.ip();
        assert_eq!(pair.ends[CLIENT].agreed_protocol(server, Qpn::new(22)), Some(agreed));
        pair.disconnect(ids);
        assert_eq!(pair.ends[CLIENT].agreed_protocol(server, Qpn::new(22)), None);
    }
}

#[test]
fn an_echo_of_the_offer_means_rocev2() {
    let mut pair = Pair::new([Protocol::Veroce, Protocol::RoceV2].map(capabilities));
    pair.link = Box::new(|mad| {
        if let Message::Rep(rep) = &mut mad.message {
            rep.vendor_id = VendorId::OFFER;
        }
        vec![Duration::ZERO]
    });
    let ids = pair.establish();
    assert_eq!(pair.terms(ids)[CLIENT].protocol, Protocol::RoceV2);
}

#[test]
fn the_smaller_mtu_and_the_lesser_read_depths_win() {
    let small =
        Capabilities { mtu: Mtu::from_code(3).unwrap(), read_depth: 8, ..capabilities(Protocol::Veroce) };
    let mut pair = Pair::new([capabilities(Protocol::Veroce), small]);
    pair.link = Box::new(|_| vec![Duration::ZERO; 2]);
    let request = Offer { initiator_depth: 200, responder_resources: 2, ..offer(11, b"") };
    let reply = Offer { initiator_depth: 6, responder_resources: 200, ..offer(22, b"") };
    let ids = pair.handshake_with(&request, &reply);
    let terms = pair.terms(ids).map(|terms| (terms.mtu, terms.initiator_depth, terms.responder_resources));
    assert_eq!(terms, [(small.mtu, 8, 2), (small.mtu, 2, 8)]);
}

#[test]
fn private_data_arrives_and_too_much_is_refused() {
    let mut pair = Pair::veroce();
    let too_much =
        pair.ends[CLIENT].connect(pair.now, route(), Proposal::new(Service::Rc), &offer(11, &[1; 57]));
    assert_eq!(too_much, Err(CmError::PrivateData { len: 57, max: 56 }));
    pair.connect(&offer(11, &[1; 56]));
    let (id, Event::Requested { offer: request, .. }) = pair.event(SERVER) else { panic!() };
    assert_eq!(request.private_data, [1; 56]);
    assert!(pair.ends[SERVER].accept(pair.now, id, &offer(22, &[2; 197])).is_err());
    pair.ends[SERVER].accept(pair.now, id, &offer(22, &[2; 196])).unwrap();
    assert!(matches!(pair.event(CLIENT).1, Event::Replied(reply) if reply.private_data == [2; 196]));
}

#[test]
fn a_port_without_a_listener_is_refused_without_state() {
    let mut pair = Pair::veroce();
    pair.ends[SERVER].unlisten(PortSpace::TCP, address("0.0.0.0:7174"));
    pair.connect(&offer(11, b""));
    assert!(matches!(pair.event(CLIENT).1, Event::Rejected { reason: RejectReason::INVALID_SERVICE_ID, .. }));
    assert_eq!(pair.now, Instant::ZERO + Duration::from_millis(620));
    assert_eq!(pair.ends[SERVER].connection_count(), 0);
}

#[test]
fn a_listener_may_start_half_a_second_late() {
    let mut pair = Pair::veroce();
    pair.ends[SERVER].unlisten(PortSpace::TCP, address("0.0.0.0:7174"));
    pair.connect(&offer(11, b""));
    pair.run_for(SECOND / 2);
    assert!(pair.ends[SERVER].listen(PortSpace::TCP, address("0.0.0.0:7174"), Service::Rc));
    assert!(matches!(pair.event(SERVER).1, Event::Requested { .. }));
}

#[test]
fn a_lost_rejection_is_repeated_and_the_program_is_asked_once() {
    let mut pair = Pair::veroce();
    pair.lose("REJ", 2);
    pair.connect(&offer(11, b""));
    let (id, _) = pair.event(SERVER);
    pair.ends[SERVER].reject(pair.now, id, RejectReason::CONSUMER, b"busy").unwrap();
    pair.ends[SERVER].release(pair.now, id);
    let Event::Rejected { reason, private_data } = pair.event(CLIENT).1 else { panic!() };
    assert_eq!((reason, &private_data[..5]), (RejectReason::CONSUMER, &b"busy\0"[..]));
    assert_eq!(pair.ends[SERVER].poll_event(), None);
}

#[test]
fn silence_ends_a_request_after_eleven_seconds() {
    let mut pair = Pair::veroce();
    pair.lose("REQ", usize::MAX);
    pair.connect(&offer(11, b""));
    assert_eq!(pair.event(CLIENT).1, Event::TimedOut);
    assert_eq!(pair.now, Instant::ZERO + Duration::from_millis(11_260));
}

#[test]
fn a_slow_program_gets_a_minute_and_no_more() {
    let mut pair = Pair::veroce();
    let client = pair.connect(&offer(11, b""));
    let (server, _) = pair.event(SERVER);
    pair.run_for(60 * SECOND);
    pair.ends[SERVER].accept(pair.now, server, &offer(22, b"")).unwrap();
    assert!(matches!(pair.event(CLIENT).1, Event::Replied(_)));
    pair.run_for(60 * SECOND);
    pair.ends[CLIENT].establish(pair.now, client).unwrap();
    assert_eq!(pair.event(SERVER).1, Event::Established);

    pair.connect(&offer(12, b""));
    pair.event(SERVER);
    assert_eq!(pair.event(CLIENT).1, Event::TimedOut);
    assert!(matches!(pair.event(SERVER).1, Event::Rejected { reason: RejectReason::TIMEOUT, .. }));
}

#[test]
fn a_withdrawal_finds_its_request_by_the_senders_id() {
    let mut pair = Pair::veroce();
    let client = pair.connect(&offer(11, b""));
    let (server, _) = pair.event(SERVER);
    pair.ends[CLIENT].release(pair.now, client);
    assert!(matches!(pair.event(SERVER).1, Event::Rejected { reason: RejectReason::TIMEOUT, .. }));
    assert_eq!(pair.ends[SERVER].accept(pair.now, server, &offer(22, b"")), Err(CmError::State));
}

#[test]
fn a_disconnection_stands_in_for_a_lost_confirmation() {
    let mut pair = Pair::veroce();
    pair.lose("RTU", usize::MAX);
    let ids = pair.handshake_with(&offer(11, b""), &offer(22, b""));
    pair.ends[CLIENT].release(pair.now, ids[CLIENT]);
    assert_eq!([pair.event(SERVER).1, pair.event(SERVER).1], [Event::Established, Event::Disconnected]);
}

#[test]
fn both_ends_may_disconnect_at_once_and_then_wait_out_the_network() {
    let mut pair = Pair::veroce();
    let ids = pair.establish();
    for end in [CLIENT, SERVER] {
        pair.ends[end].disconnect(pair.now, ids[end]).unwrap();
    }
    for end in [CLIENT, SERVER] {
        assert_eq!([pair.event(end).1, pair.event(end).1], [Event::Disconnected, Event::TimeWaitOver]);
    }
}

#[test]
fn only_the_peers_address_can_end_a_connection() {
    let mut pair = Pair::veroce();
    let ids = pair.establish();
    pair.ends[CLIENT].disconnect(pair.now, ids[CLIENT]).unwrap();
    let dreq = Transmit { source: address("10.0.0.3:0").ip(), ..pair.ends[CLIENT].poll_transmit().unwrap() };
    pair.ends[SERVER].receive(pair.now, &envelope(&dreq), &dreq.mad.encode());
    assert_eq!(pair.ends[SERVER].poll_event(), None);
}

#[test]
fn a_ud_qp_is_named_once_though_the_answer_is_lost() {
    let mut pair = Pair::veroce();
    let route = Route { space: PortSpace::UDP, ..route() };
    let ask = |pair: &mut Pair| {
        pair.ends[CLIENT].connect(pair.now, route, Proposal::new(Service::Ud), &offer(0, b"?"))
    };
    ask(&mut pair).unwrap();
    assert!(matches!(pair.event(CLIENT).1, Event::Unresolved { status: SidrStatus::UNSUPPORTED, .. }));

    assert!(pair.ends[SERVER].listen(PortSpace::UDP, route.remote, Service::Ud));
    pair.lose("SIDR_REP", 1);
    ask(&mut pair).unwrap();
    let (id, _) = pair.event(SERVER);
    pair.ends[SERVER].accept(pair.now, id, &Offer { qkey: 7, ..offer(22, b"") }).unwrap();
    assert!(matches!(pair.event(CLIENT).1, Event::Resolved(Offer { qpn, qkey: 7, .. }) if qpn.get() == 22));
    assert_eq!(pair.ends[SERVER].poll_event(), None);
}

#[test]
fn every_event_happens_once_and_in_order_on_a_bad_link() {
    for seed in 0..500 {
        let mut pair = Pair::veroce();
        let mut rng = fastrand::Rng::with_seed(seed);
        pair.link = Box::new(move |_| {
            let copies = [0, 1, 1, 2, 3][rng.usize(..5)];
            (0..copies).map(|_| Duration::from_millis(rng.u64(..100))).collect()
        });
        let ids = pair.establish();
        pair.disconnect(ids);
        pair.run_for(30 * SECOND);
        assert_eq!(pair.ends.each_mut().map(Cm::poll_event), [None, None], "seed {seed}");
        assert_eq!(pair.ends.each_ref().map(Cm::connection_count), [0, 0], "seed {seed}");
    }
}

#[test]
fn a_flood_of_requests_is_bounded_and_spares_a_live_connection() {
    let mut pair = Pair::veroce();
    let ids = pair.establish();
    let withdrawn = pair.connect(&offer(12, b""));
    let mut transmit = pair.ends[CLIENT].poll_transmit().unwrap();
    pair.ends[CLIENT].release(pair.now, withdrawn);
    let mut flood = |server: &mut Cm, id| {
        let Message::Req(req) = &mut transmit.mad.message else { panic!() };
        req.local_id = CommId(id);
        server.receive(pair.now, &envelope(&transmit), &transmit.mad.encode());
    };
    let server = &mut pair.ends[SERVER];
    (1..10_000).for_each(|id| flood(server, id));
    assert_eq!(server.connection_count(), 1 + BACKLOG);
    for id in 10_000..20_000 {
        while let Some((request, _)) = server.poll_event() {
            server.release(pair.now, request);
        }
        while server.poll_transmit().is_some() {}
        flood(server, id);
    }
    assert_eq!(server.connection_count(), 2 + MAX_LINGERING);
    server.poll_event().unwrap();
    pair.disconnect(ids);
}

#[test]
fn a_farewell_ends_its_connection_once_and_is_never_answered() {
    for (is_established, is_disconnecting) in [(false, false), (true, false), (true, true)] {
        let mut pair = Pair::veroce();
        pair.ends[CLIENT].track_farewells();
        let [_, id] = pair.handshake_with(&offer(11, b""), &offer(22, b""));
        if is_established {
            assert_eq!(pair.event(SERVER), (id, Event::Established));
        }
        let farewell = pair.ends[CLIENT].poll_farewell().unwrap().1.unwrap();
        let (now, server) = (pair.now, &mut pair.ends[SERVER]);
        if is_disconnecting {
            server.disconnect(now, id).unwrap();
            server.poll_transmit().unwrap();
        }
        let hear = |cm: &mut Cm| cm.receive_farewell(now, &envelope(&farewell), &farewell.mad.encode());
        assert_eq!([hear(server), hear(server)], [true, false]);
        assert_eq!(std::iter::from_fn(|| server.poll_event()).last(), Some((id, Event::Disconnected)));
        server.release(now, id);
        assert!(!hear(server));
        server.on_timer(now + 600 * SECOND);
        assert_eq!((server.connection_count(), hear(server)), (0, false));
        assert!(server.poll_transmit().is_none());
    }
}
