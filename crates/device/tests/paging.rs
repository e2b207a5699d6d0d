//! A page's first use in a sparse region holds up only its own QP. A `userfaultfd` makes the fault last as long as a
//! test likes. Each test has an address, and so a device, of its own.

#![allow(unsafe_code, reason = "it serves page faults")]

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use rig::*;
use veroce_device::*;

#[allow(dead_code, reason = "these tests use a part of the API tests' rig")]
#[path = "api/rig.rs"]
mod rig;

const SHARED_MEMORY: &str = "auto";
const PATHS: [(&str, &str); 3] = [("shared-memory", "auto"), ("protocol", "veroce"), ("protocol", "rocev2")];
/// A multiple of every page size, and long enough for trains.
const LEN: usize = 128 << 10;
/// With the least `timeout`, a QP gives up after 250 ms.
const BEYOND_PATIENCE: Duration = Duration::from_millis(400);

/// Pages that do not come in until it is dropped.
struct Stall(OwnedFd);

impl Stall {
    /// Stopping the kernel's own faults needs `CAP_SYS_PTRACE`.
    fn is_possible() -> bool {
        let is_possible = Self::open().is_some();
        if !is_possible {
            eprintln!("skipped: no userfaultfd");
        }
        is_possible
    }

    fn open() -> Option<OwnedFd> {
        // SAFETY: it takes no pointer, and gives a new descriptor.
        unsafe {
            let fd = libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | libc::O_NONBLOCK);
            (fd >= 0).then(|| OwnedFd::from_raw_fd(fd as _))
        }
    }

    /// The first [`LEN`] bytes from this address.
    fn at(address: u64) -> Self {
        const UFFDIO_API: u32 = 0xC018_AA3F;
        const UFFDIO_REGISTER: u32 = 0xC020_AA00;
        const VERSION: u64 = 0xAA;
        const MODE_MISSING: u64 = 1;
        let fd = Self::open().unwrap();
        for (request, mut words) in
            [(UFFDIO_API, [VERSION, 0, 0, 0]), (UFFDIO_REGISTER, [address, LEN as u64, MODE_MISSING, 0])]
        {
            // SAFETY: each request's structure is these words, or fewer.
            assert_eq!(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, words.as_mut_ptr()) }, 0);
        }
        Self(fd)
    }

    /// Has `start` lead to a fault, and `probe` run to its end before that is served.
    fn during(self, start: impl FnOnce() + Send, probe: impl FnOnce() + Send) {
        let (sender, ended) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(start);
            let patience = PollTimeout::try_from(PATIENCE).unwrap();
            let faults = poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], patience);
            scope.spawn(move || {
                probe();
                sender.send(())
            });
            let outcome = ended.recv_timeout(PATIENCE);
            drop(self);
            assert_eq!((faults, outcome), (Ok(1), Ok(())));
        });
    }
}

/// Four ends in one shard: `a` and `b` are under test, and the others must work meanwhile.
struct Shard {
    a: End,
    b: End,
    others: [End; 2],
}

impl Shard {
    fn new(host: u8, change: (&str, &str), service: Service) -> Self {
        let device = open(&[("device", &format!("127.0.11.{host}")), change]);
        let (domain, channel) = (device.protection_domain().unwrap(), CompletionChannel::new().unwrap());
        let [a, b, c, d] = [service, service, Service::Rc, Service::Rc].map(|service| {
            let cq = device.completion_queue_on(1024, &channel).unwrap();
            let qp = domain.queue_pair(&QpSpec::new(service).depth(512), &cq, &cq).unwrap();
            End { qp, cq, memory: domain.allocate(LEN, Access::FULL).unwrap() }
        });
        assert!([&b, &c, &d].iter().all(|end| end.qp.qpn().slot() == a.qp.qpn().slot()));
        let route = Route::new(device.address(), device.address());
        for (ours, theirs) in [(&a, &b), (&b, &a)] {
            let mut peering = Peering::new(route, theirs.qp.qpn(), device.active_mtu());
            (peering.timeout, peering.rnr_retry) = (1, 0);
            let [mut init, mut ready, sending] = peering.steps(service);
            if service == Service::Ud {
                (init.access, init.qkey, ready) = (None, Some(1), QpAttributes::to(QpState::ReadyToReceive));
            }
            [init, ready, sending].iter().for_each(|step| ours.qp.modify(step).unwrap());
        }
        connect(&c.qp, &d.qp);
        a.memory.write(0, &noise(1, LEN)).unwrap();
        Self { a, b, others: [c, d] }
    }

    fn sparse(&self, len: usize) -> MemoryRegion {
        self.a.qp.domain().allocate(len, Access::FULL | Access::ON_DEMAND | Access::BIND_WINDOW).unwrap()
    }

    fn post(&self, operation: Operation, sges: &[Sge]) {
        self.a.qp.post_send(&SendRequest::new(0, operation, sges)).unwrap();
    }

    /// The other QPs work, and can have faults of their own served.
    fn works(&self) {
        let (from, to) = (&self.others[0], self.sparse(8));
        assert_eq!(from.run(Operation::Write(to.remote(0)), &[from.memory.sge(..8)]), Status::Success);
    }

    /// Stalls a request of `a`'s in a new region, and gives the region once the request has succeeded.
    fn stall(&self, start: impl FnOnce(&MemoryRegion) + Send) -> MemoryRegion {
        let region = self.sparse(LEN);
        Stall::at(region.remote(0).address).during(|| start(&region), || self.works());
        assert_eq!(self.a.next().status, Status::Success);
        region
    }
}

fn all(region: &MemoryRegion) -> Vec<u8> {
    region.to_vec(..).unwrap()
}

#[test]
fn a_fault_in_any_operation_holds_up_no_other_qp() {
    for (host, path) in (1..).zip(PATHS).filter(|_| Stall::is_possible()) {
        let shard = Shard::new(host, path, Service::Rc);
        let (ours, theirs, data) = (&shard.a.memory, &shard.b.memory, noise(1, LEN));
        let written = shard.stall(|at| shard.post(Operation::Write(at.remote(0)), &[ours.sge(..)]));
        let received = shard.stall(|at| {
            shard.b.qp.post_receive(0, &[at.sge(..)]).unwrap();
            shard.post(Operation::Send, &[ours.sge(..)]);
        });
        assert_eq!(shard.b.next().len as usize, LEN);
        let fetched = shard.stall(|to| shard.post(Operation::Read(ours.remote(0)), &[to.sge(..)]));
        assert!([written, received, fetched].iter().all(|region| all(region) == data));

        let word = shard.stall(|at| shard.post(Operation::AtomicWrite(at.remote(8)), &[ours.sge(..8)]));
        assert_eq!(word.to_vec(8..16).unwrap(), data[..8]);
        let sum = shard.stall(|at| shard.post(Operation::FetchAdd(at.remote(0), 7), &[ours.sge(..8)]));
        assert_eq!(sum.to_vec(..8).unwrap(), 7u64.to_ne_bytes());

        theirs.fill(.., 1).unwrap();
        shard.stall(|from| shard.post(Operation::Write(theirs.remote(0)), &[from.sge(..)]));
        shard.stall(|from| shard.post(Operation::Read(from.remote(0)), &[ours.sge(..)]));
        assert!(all(ours) == [0; LEN] && all(theirs) == [0; LEN]);
    }
}

#[test]
fn a_requester_outwaits_its_peers_fault_and_what_follows_stays_behind_it() {
    let outwait = |host, path| {
        let shard = Shard::new(host, path, Service::Rc);
        let (Shard { a, b, .. }, region) = (&shard, shard.sparse(LEN));
        let start = || {
            shard.post(Operation::Write(b.memory.remote(8)), &[a.memory.sge(..8)]);
            shard.post(Operation::Write(region.remote(0)), &[a.memory.sge(..)]);
            shard.post(Operation::Write(b.memory.remote(0)), &[a.memory.sge(..8)]);
        };
        Stall::at(region.remote(0).address).during(start, || {
            assert_eq!(a.next().status, Status::Success);
            thread::sleep(BEYOND_PATIENCE);
            assert_eq!((a.cq.poll(1, drop).unwrap(), b.memory.to_vec(..8).unwrap()), (0, vec![0; 8]));
        });
        assert_eq!([a.next().status, a.next().status], [Status::Success; 2]);
        assert!(all(&region) == noise(1, LEN) && b.memory.to_vec(..8).unwrap() == noise(1, 8));
    };
    thread::scope(|scope| {
        for (host, path) in (11..).zip(PATHS).filter(|_| Stall::is_possible()) {
            scope.spawn(move || outwait(host, path));
        }
    });
}

#[test]
fn what_is_never_sent_again_is_kept_during_a_fault() {
    for (host, service) in (21..).zip([Service::Uc, Service::Ud]).filter(|_| Stall::is_possible()) {
        let shard = Shard::new(host, PATHS[0], service);
        let (Shard { a, b, .. }, region) = (&shard, shard.sparse(LEN));
        let address = a.qp.domain().device().address();
        let to = Destination { route: Route::new(address, address), qpn: b.qp.qpn(), qkey: 1 };
        let (len, grh) = if service == Service::Ud { (256, 40) } else { (LEN / 4, 0) };
        let start = || {
            for at in [0, LEN / 2] {
                b.qp.post_receive(at as u64, &[region.sge(at..at + LEN / 2)]).unwrap();
                let sges = [a.memory.sge(at..at + len)];
                let mut request = SendRequest::new(0, Operation::Send, &sges);
                request.destination = (service == Service::Ud).then_some(&to);
                a.qp.post_send(&request).unwrap();
            }
        };
        Stall::at(region.remote(0).address).during(start, || {
            assert_eq!([a.next().status, a.next().status], [Status::Success; 2]);
            shard.works();
        });
        for at in [0, LEN / 2] {
            assert_eq!(b.next().id, at as u64);
            assert!(region.to_vec(at + grh..at + grh + len).unwrap() == noise(1, LEN)[at..at + len]);
        }
    }
}

#[test]
fn a_region_can_go_during_a_fault_and_is_then_not_written() {
    if !Stall::is_possible() {
        return;
    }
    let shard = Shard::new(31, PATHS[0], Service::Rc);
    let map = memmap2::MmapRaw::from(memmap2::MmapMut::map_anon(LEN).unwrap());
    // SAFETY: the mapping outlives the region.
    let region =
        unsafe { shard.b.qp.domain().register(map.as_mut_ptr(), LEN, 0, Access::FULL | Access::ON_DEMAND) };
    let region = region.unwrap();
    let write = Operation::Write(Remote { address: 0, rkey: region.key() });
    Stall::at(map.as_ptr().addr() as u64)
        .during(|| shard.post(write, &[shard.a.memory.sge(..)]), || drop(region));
    assert_eq!(shard.a.next().status, Status::RemoteAccess);
    // SAFETY: nothing else has the memory now.
    assert!(unsafe { std::slice::from_raw_parts(map.as_ptr(), LEN) } == [0; LEN]);
}

#[test]
fn a_region_too_large_to_be_brought_in_faults_under_no_lock_for_a_peer_or_for_its_program() {
    if !Stall::is_possible() {
        return;
    }
    const FAR: usize = 299 << 20;
    let shard = Shard::new(32, PATHS[0], Service::Rc);
    let region = shard.a.qp.domain().allocate(FAR + LEN, Access::FULL).unwrap();
    let write = || shard.post(Operation::Write(region.remote(FAR)), &[shard.a.memory.sge(..)]);
    Stall::at(region.remote(FAR).address).during(write, || shard.works());
    assert_eq!(shard.a.next().status, Status::Success);
    Stall::at(region.remote(0).address).during(|| region.write(0, &[1]).unwrap(), || shard.works());
    assert!(region.to_vec(FAR..).unwrap() == noise(1, LEN) && region.to_vec(..1).unwrap() == [1]);
}

#[test]
fn a_first_pass_over_a_lossy_link_keeps_the_order_of_writes_and_reads() {
    const ROUNDS: usize = 8;
    for (host, protocol) in (41..).zip(["veroce", "rocev2"]) {
        let address = format!("127.0.11.{host}");
        let device = open(&[("device", &address), ("protocol", protocol), ("impair", "loss=3%,reorder=10%")]);
        let (a, b) = pair(&device, ROUNDS * LEN);
        let [back, far] = [&a, &b]
            .map(|end| end.qp.domain().allocate(ROUNDS * LEN, Access::FULL | Access::ON_DEMAND).unwrap());
        let data = noise(2, ROUNDS * LEN);
        a.memory.write(0, &data).unwrap();
        for at in (0..ROUNDS * LEN).step_by(LEN) {
            let (write, read) = (Operation::Write(far.remote(at)), Operation::Read(far.remote(at)));
            a.qp.post_send(&SendRequest::new(0, write, &[a.memory.sge(at..at + LEN)])).unwrap();
            a.qp.post_send(&SendRequest::new(0, read, &[back.sge(at..at + LEN)])).unwrap();
        }
        assert!((0..2 * ROUNDS).all(|_| a.next().status == Status::Success));
        assert!(all(&back) == data);
    }
}
