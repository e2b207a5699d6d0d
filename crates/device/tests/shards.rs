//! Several threads on one device. The top byte of a QP's number tells its shard. Each test has an address, and so a
//! device, of its own.

#![allow(unsafe_code, reason = "only a foreign region's memory can be looked at after it is deregistered")]

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Duration;

use rig::*;
use veroce_device::*;

#[allow(dead_code, reason = "these tests use a part of the API tests' rig")]
#[path = "api/rig.rs"]
mod rig;

const SHARED_MEMORY: &str = "auto";

fn domain(host: u8, changes: &[(&str, &str)]) -> ProtectionDomain {
    let address = format!("127.0.8.{host}");
    open(&[&[("device", &*address)], changes].concat()).protection_domain().unwrap()
}

fn elsewhere<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

fn ends(domain: &ProtectionDomain, len: usize) -> (End, End) {
    let [a, b] = [(); 2].map(|()| End::new(domain, len));
    connect(&a.qp, &b.qp);
    (a, b)
}

fn shard(qp: &QueuePair) -> u8 {
    qp.qpn().slot()
}

/// A pair in the first shard, and one in another.
fn two_shards(domain: &ProtectionDomain, len: usize) -> [(End, End); 2] {
    let pairs = [ends(domain, len), elsewhere(|| ends(domain, len))];
    assert_ne!(shard(&pairs[0].0.qp), shard(&pairs[1].0.qp));
    pairs
}

fn rc() -> QpSpec {
    QpSpec::new(Service::Rc)
}

fn write(from: &End, to: Remote) -> Status {
    from.run(Operation::Write(to), &[from.memory.sge(..8)])
}

#[test]
fn an_event_loop_stays_on_one_shard_and_a_thread_that_prepares_workers_does_not() {
    let domain = domain(1, &[]);
    let announced = |_| {
        let cq = domain.device().completion_queue_on(4, &CompletionChannel::new().unwrap()).unwrap();
        domain.queue_pair(&rc(), &cq, &cq).unwrap()
    };
    let qps: Vec<_> = (0..20).map(announced).collect();
    assert_eq!(qps.iter().map(shard).collect::<BTreeSet<_>>().len(), 1);
    drop(qps);
    let [a, b, c, d] = [(); 4].map(|()| End::new(&domain, 8));
    assert_eq!((shard(&a.qp), shard(&c.qp)), (shard(&b.qp), shard(&d.qp)));
    if thread::available_parallelism().unwrap().get() > 1 {
        assert_ne!(shard(&a.qp), shard(&c.qp));
    }
    connect(&a.qp, &c.qp);
    assert_eq!(write(&a, c.memory.remote(0)), Status::Success);
}

#[test]
fn what_observes_or_limits_a_device_keeps_it_to_one_shard() {
    let directory = tempfile::tempdir().unwrap();
    let pcap = directory.path().join("out.pcap");
    for (host, change) in (2..).zip([("impair", "loss=1%"), ("pcap", pcap.to_str().unwrap())]) {
        let domain = domain(host, &[change]);
        let (ours, theirs) = (End::new(&domain, 8), elsewhere(|| End::new(&domain, 8)));
        assert_eq!(shard(&ours.qp), shard(&theirs.qp), "{change:?}");
    }
}

#[test]
fn a_capture_that_nobody_reads_holds_no_lock() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("pipe");
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut pipe = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    let (a, b) = ends(&domain(4, &[("pcap", path.to_str().unwrap())]), 4 << 20);
    thread::scope(|scope| {
        let writer = scope.spawn(|| a.run(Operation::Write(b.memory.remote(0)), &[a.memory.sge(..)]));
        // Each of these takes the lock, long after the pipe has filled.
        until(|| b.qp.counters().packets_received > 0);
        thread::sleep(Duration::from_millis(100));
        assert!(b.qp.state() == QpState::ReadyToSend && !writer.is_finished());
        thread::spawn(move || std::io::copy(&mut pipe, &mut std::io::sink()));
        // The QP may have given up meanwhile.
        writer.join().unwrap();
    });
}

#[test]
fn a_queue_that_is_armed_slept_on_or_stocked_before_its_first_qp_moves_with_all_that() {
    let domain = domain(5, &[]);
    let (device, sender) = (domain.device(), End::new(&domain, 8));
    let channel = CompletionChannel::new().unwrap();
    let (cq, srq) =
        (device.completion_queue_on(4, &channel).unwrap(), domain.shared_receive_queue(4, 1).unwrap());
    cq.set_tag(77).unwrap();
    cq.arm(Notify::Any).unwrap();
    srq.post(5, &[sender.memory.sge(..)]).unwrap();
    thread::scope(|scope| {
        let sleeper = scope.spawn(|| cq.wait(PATIENCE).unwrap().id);
        thread::sleep(Duration::from_millis(50));
        let qp = elsewhere(|| domain.queue_pair_sharing(&rc(), &cq, &cq, &srq).unwrap());
        assert_ne!(shard(&qp), shard(&sender.qp));
        connect(&sender.qp, &qp);
        let start = std::time::Instant::now();
        assert_eq!(sender.run(Operation::Send, &[]), Status::Success);
        assert_eq!((sleeper.join().unwrap(), channel.next(PATIENCE)), (5, Some(77)));
        assert!(start.elapsed() < PATIENCE / 2);
    });
}

#[test]
fn a_qp_works_with_queues_that_are_at_home_in_different_shards() {
    let domain = domain(6, &[]);
    let (device, peer, channel) = (domain.device(), End::new(&domain, 8), CompletionChannel::new().unwrap());
    let cq = device.completion_queue_on(8, &channel).unwrap();
    let settler = domain.queue_pair(&rc(), &cq, &peer.cq).unwrap();
    let srq = domain.shared_receive_queue(8, 1).unwrap();
    let other = elsewhere(|| {
        let cq = device.completion_queue(1).unwrap();
        domain.queue_pair_sharing(&rc(), &cq, &cq, &srq).unwrap()
    });
    let qp = domain.queue_pair_sharing(&rc().depth(8), &cq, &cq, &srq).unwrap();
    assert!(shard(&qp) == shard(&other) && shard(&qp) != shard(&settler));
    connect(&qp, &peer.qp);

    cq.set_tag(9).unwrap();
    for id in 0..100 {
        cq.arm(Notify::Any).unwrap();
        srq.post(id, &[]).unwrap();
        assert_eq!(peer.run(Operation::Send, &[]), Status::Success);
        assert_eq!((channel.next(PATIENCE), cq.wait(PATIENCE).unwrap().id), (Some(9), id));
    }
    // A program may post until it is refused, however soon its requests end.
    let post = |id: &u64| {
        thread::sleep(Duration::from_millis(2));
        qp.post_send(&SendRequest::new(*id, Operation::Write(peer.memory.remote(0)), &[])).is_ok()
    };
    assert_eq!((0..20).take_while(post).count(), 8);
    assert!((0..4).all(|id| cq.wait(PATIENCE).unwrap().id == id));
    qp.modify(&QpAttributes::to(QpState::Reset)).unwrap();
    assert_eq!((cq.poll(8, drop).unwrap(), channel.next(Duration::ZERO)), (0, None));
}

#[test]
fn a_window_that_one_shard_binds_is_open_and_closed_in_all() {
    let domain = domain(7, &[]);
    let early = domain.window(WindowType::One).unwrap();
    let [(a, b), (c, d)] = two_shards(&domain, 64);
    let bind = |by: &End, window: u32, len| {
        let Remote { address, rkey: lkey } = b.memory.remote(8);
        let rkey = window ^ 1;
        let bind = Bind { window, rkey, lkey, address, len, access: Access::REMOTE_WRITE };
        assert_eq!(by.run(Operation::Bind(bind), &[]), Status::Success);
        Remote { address, rkey }
    };
    let at = bind(&d, early.key(), 8);
    a.memory.fill(.., 1).unwrap();
    assert_eq!([write(&a, at), write(&c, at)], [Status::Success; 2]);
    bind(&b, at.rkey, 0);
    assert_eq!(write(&c, at), Status::RemoteAccess);
    let private = domain.window(WindowType::Two).unwrap();
    let at = bind(&b, private.key(), 8);
    let (e, _f) = elsewhere(|| ends(&domain, 8));
    assert_eq!([write(&a, at), write(&e, at)], [Status::Success, Status::RemoteAccess]);
}

#[test]
fn nothing_lands_in_a_region_once_it_is_deregistered() {
    const LEN: usize = 256 << 10;
    let domain = domain(8, &[]);
    let _first = End::new(&domain, 8);
    for round in 0..20 {
        let (a, _b) = elsewhere(|| ends(&domain, LEN));
        a.memory.fill(.., 1).unwrap();
        let mut bytes = vec![0u8; LEN];
        // SAFETY: the bytes outlive the region, and are not touched until it is dropped.
        let region = unsafe { domain.register(bytes.as_mut_ptr(), LEN, 0, Access::FULL) }.unwrap();
        let (at, (started, has_started)) = (Remote { address: 0, rkey: region.key() }, mpsc::channel());
        thread::scope(|scope| {
            scope.spawn(|| {
                while a.run(Operation::Write(at), &[a.memory.sge(..)]) == Status::Success {
                    started.send(()).unwrap();
                }
            });
            has_started.iter().take(1 + round % 3).count();
            drop(region);
            assert_eq!(bytes[0], 1);
            bytes.fill(2);
        });
        assert!(bytes.iter().all(|byte| *byte == 2));
    }
}

#[test]
fn a_dropped_region_lasts_for_the_requests_of_any_shard_that_name_it() {
    let domain = domain(9, &[]);
    let [_, (c, d)] = two_shards(&domain, 8);
    let buffer = domain.allocate(8, Access::FULL).unwrap();
    let at = buffer.remote(0);
    d.qp.post_receive(1, &[buffer.sge(..)]).unwrap();
    drop(buffer);
    assert_eq!(c.run(Operation::Send, &[c.memory.sge(..)]), Status::Success);
    assert_eq!((d.next().status, write(&c, at)), (Status::Success, Status::RemoteAccess));
}

#[test]
fn the_shards_are_reported_and_set_as_one_device() {
    let domain = domain(10, &[]);
    let device = domain.device();
    let [(a, b), (c, d)] = two_shards(&domain, 8);
    assert_eq!([write(&a, b.memory.remote(0)), write(&c, d.memory.remote(0))], [Status::Success; 2]);
    let is_ours = |it: &control::Endpoint| it.report().is_ok_and(|it| it.addresses == [device.address()]);
    let all: Vec<_> = control::Endpoint::own().unwrap().into_iter().filter(is_ours).collect();
    let [endpoint] = &all[..] else { panic!("{all:?}") };
    let report = endpoint.report().unwrap();
    assert_eq!((report.qps.len(), report.totals["requests_completed"]), (4, 2));

    let set = |qp, value: &str| endpoint.set(qp, &[("cc".to_owned(), value.to_owned())]).unwrap();
    assert_eq!((set(None, "dcqcn"), set(Some(c.qp.qpn().get()), "none")), (4, 1));
    let late = elsewhere(|| End::new(&domain, 8));
    for qp in endpoint.report().unwrap().qps {
        assert!(qp.cc.starts_with(if qp.qpn == c.qp.qpn().get() { "none" } else { "dcqcn" }), "{qp:?}");
    }
    drop(late);
}

#[test]
fn the_cm_serves_a_later_shard_and_data_arrives_before_a_disconnection() {
    for (host, protocol) in [(11, "veroce"), (13, "rocev2")] {
        let [client, server] = [host, host + 1].map(|host| domain(host, &[("protocol", protocol)]));
        let first = End::new(&server, 8);
        let listener = server.device().listen(SocketAddr::new(server.device().address(), 0)).unwrap();
        let address = listener.address();
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..30 {
                    let end = End::new(&client, 8);
                    let connection = client.device().connect(&end.qp, address, &[]).unwrap();
                    end.qp.post_send(&SendRequest::new(0, Operation::Send, &[end.memory.sge(..)])).unwrap();
                    drop(connection);
                }
            });
            let (server, first) = (&server, &first);
            scope.spawn(move || {
                for _ in 0..30 {
                    let end = End::new(server, 8);
                    assert_ne!(shard(&end.qp), shard(&first.qp));
                    let mut init = QpAttributes::to(QpState::Init);
                    (init.port, init.pkey_index, init.access) = (Some(1), Some(0), Some(Access::empty()));
                    end.qp.modify(&init).unwrap();
                    end.qp.post_receive(0, &[end.memory.sge(..)]).unwrap();
                    let mut connection = listener.accept(&end.qp, &[]).unwrap();
                    assert!(connection.wait_for_disconnect(PATIENCE));
                    assert_eq!(end.qp.counters().packets_received, 1);
                }
            });
        });
    }
}

/// Workers move checked data on their own QPs and to one another, and add to one counter, while regions, windows and
/// QPs come and go and the device is reported on.
fn stress(host: u8, shared_memory: &str, seed: u64) {
    const WORKERS: usize = 4;
    const STEPS: usize = 400;
    const LEN: usize = 96 << 10;
    let domain = domain(host, &[("shared-memory", shared_memory)]);
    let (counter, has_ended) = (domain.allocate(8, Access::FULL).unwrap(), AtomicBool::new(false));
    let (barrier, links) = (Barrier::new(WORKERS), [(); WORKERS].map(|()| std::sync::OnceLock::new()));
    let work = |worker: usize| {
        let mut rng = fastrand::Rng::with_seed(seed + worker as u64);
        let (mut own, mut added) = (ends(&domain, LEN), 0);
        let [out, _] = links[worker].get_or_init(|| [(); 2].map(|()| End::new(&domain, LEN)));
        barrier.wait();
        let [_, next] = links[(worker + 1) % WORKERS].get().unwrap();
        connect(&out.qp, &next.qp);
        for _ in 0..STEPS {
            let (from, to) = if rng.bool() { (&own.0, &own.1) } else { (out, next) };
            let data = noise(rng.u64(..), 1 << rng.usize(..=LEN.ilog2() as usize));
            let (source, len) = ([from.memory.sge(..data.len())], data.len());
            from.memory.write(0, &data).unwrap();
            match rng.u8(..20) {
                0 => own = ends(&domain, LEN),
                1..6 => {
                    let add = Operation::FetchAdd(counter.remote(0), 1);
                    assert_eq!(from.run(add, &[from.memory.sge(..8)]), Status::Success);
                    added += 1;
                }
                6..12 => {
                    to.qp.post_receive(0, &[to.memory.sge(..)]).unwrap();
                    assert_eq!(
                        (from.run(Operation::Send, &source), to.next().len),
                        (Status::Success, len as u32)
                    );
                    assert!(to.memory.to_vec(..len).unwrap() == data);
                }
                choice => {
                    let fresh = domain.allocate(len, Access::FULL | Access::BIND_WINDOW).unwrap();
                    let (window, mut at) = (domain.window(WindowType::One).unwrap(), fresh.remote(0));
                    if choice % 2 == 0 {
                        at.rkey = window.key() ^ 1;
                        let Remote { address, rkey } = at;
                        let (window, lkey, len) = (window.key(), fresh.key(), len as u64);
                        let bind = Bind { window, rkey, lkey, address, len, access: Access::REMOTE_WRITE };
                        assert_eq!(from.run(Operation::Bind(bind), &[]), Status::Success);
                    }
                    assert_eq!(from.run(Operation::Write(at), &source), Status::Success);
                    assert!(fresh.to_vec(..).unwrap() == data);
                }
            }
        }
        added
    };
    let added: u64 = thread::scope(|scope| {
        scope.spawn(|| {
            for cc in ["dcqcn", "none"].into_iter().cycle().take_while(|_| !has_ended.load(Relaxed)) {
                domain.device().set(None, "cc", cc).unwrap();
                assert_eq!(domain.device().counters().dropped_icrc, 0);
                thread::sleep(Duration::from_millis(5));
            }
        });
        let workers: Vec<_> = (0..WORKERS).map(|worker| scope.spawn(move || work(worker))).collect();
        let outcomes: Vec<_> = workers.into_iter().map(|worker| worker.join()).collect();
        has_ended.store(true, Relaxed);
        outcomes.into_iter().map(Result::unwrap).sum()
    });
    assert_eq!(counter.to_vec(..).unwrap(), added.to_ne_bytes());
    assert!(links.iter().map(|link| shard(&link.get().unwrap()[0].qp)).collect::<BTreeSet<_>>().len() > 1);
}

#[test]
fn threads_keep_their_data_whole_in_shared_memory() {
    stress(20, "auto", 1);
}

#[test]
fn threads_keep_their_data_whole_over_udp() {
    stress(21, "off", 100);
}
