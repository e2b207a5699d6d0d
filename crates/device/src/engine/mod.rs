//! Everything that one [shard](crate::shards) of a device has, behind one lock.
//!
//! Whoever holds the lock does the work: a program's thread in its posts and polls, or else the progress thread.

mod channels;
mod check;
mod clock;
mod encryption;
mod explain;
mod faults;
mod flushes;
mod host;
mod intercept;
mod ipv4_id;
mod keys;
mod lease;
mod lifecycle;
mod management;
mod multicast;
mod pager;
mod posting;
mod prediction;
mod qps;
mod queues;
mod receive;
mod regions;
mod shards;
mod shared_memory;
mod silence;
mod transmit;
mod windows;
mod xrc;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

pub(crate) use clock::Clock;
pub(crate) use host::Attachments;
use host::Resources;
pub(crate) use intercept::ReceiveQueue;
pub(crate) use keys::{DomainId, Entry, Grant, Region, User};
use lease::Lease;
use qps::{QpEntry, QpNumbers};
pub(crate) use queues::{Cq, Moderation, Reporter, Srq};
pub(crate) use receive::Arrivals;
use regions::Retired;
use shards::{Explained, Kin};
use shared_memory::SocketWatch;
use silence::Waiter;
pub(crate) use silence::is_unroutable_loopback;
use veroce_proto::{Counters, Defer, Endpoint, Instant, Mtu, QpId, Settings};
use veroce_wire::{Psn, icrc};

use crate::cm::Agent;
use crate::mailbox::Mailbox;
use crate::net::{HostState, Inbox, Network, Target, Tenant};
use crate::{Error, Event, EventKind, Interface};

/// No more packets than this make a message that a program might answer at once. More are a stream.
const CONVERSATION: u32 = 4;
/// How long the progress thread lets an acknowledgment wait for the program's reply.
const REPLY_WAIT: Duration = Duration::from_micros(50);

/// A link that goes down makes Linux forget its neighbours. If it asks for one while the link is still down, it asks
/// again only after `retrans_time`, which is 1 s; the half on top leaves time for a few retries of ours.
const NEIGHBOUR_WAIT: Duration = Duration::from_millis(1500);

/// QP numbers, keys and PSNs come from the system's secure generator, since guessing them is how RDMA is attacked.
pub(crate) fn random() -> Result<u32, Error> {
    getrandom::u32()
        .map_err(|error| Error::System("get random numbers", std::io::Error::other(error.to_string())))
}

/// Packets that were dropped before any QP saw them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceCounters {
    /// Its ICRC was wrong.
    pub dropped_icrc: u64,
    /// It could not be parsed.
    pub dropped_malformed: u64,
    /// No QP has its number.
    pub dropped_no_qp: u64,
}

pub(crate) struct Engine {
    pub clock: Clock,
    pub interface: Interface,
    /// Those of the first handle, which the network was opened with.
    pub settings: Arc<Settings>,
    pub resources: Resources,
    pub endpoint: Endpoint<QpEntry>,
    numbers: QpNumbers,
    pub counters: DeviceCounters,
    /// The totals of the QPs that have been destroyed.
    pub departed: Counters,
    pub domains: usize,
    /// Each handle's events, for those of the port.
    pub handles: Vec<Weak<Mailbox<Event>>>,
    /// The QPs attached to each multicast group.
    groups: HashMap<IpAddr, Vec<QpId>>,
    /// It is taken out while its packets are read.
    inbox: Option<Box<Inbox>>,
    /// For the packets of a batch, and for a short last one.
    icrcs: [icrc::Recent; 2],
    agent: Agent,
    management_psn: Psn,
    /// What a management program has changed, which later QPs get too.
    overrides: Vec<(String, String)>,
    retired: Retired,
    explained: Explained,
    pub kin: Kin,
    /// Who waits for each peer that is being asked after.
    waiters: BTreeMap<Target, BTreeSet<Waiter>>,
    /// When the acknowledgments that the progress thread left for a reply must go without one.
    acks_due: Option<Instant>,
    pub lease: Lease,
    /// With `--check`.
    checker: Option<Box<check::Checker>>,
    socket_watch: SocketWatch,
    /// The settings that were last adapted to a ring, its window, and the result.
    adapted: Option<(Arc<Settings>, u32, Arc<Settings>)>,
}

impl Engine {
    pub fn open(interface: &Interface, settings: &Settings, tenant: Tenant) -> Result<Self, Error> {
        let network = Network::open(interface, settings, tenant)?;
        let agent = Agent::new(network.slot(), interface, settings)?;
        Ok(Self {
            clock: Clock::start(),
            interface: interface.clone(),
            settings: Arc::new(settings.clone()),
            numbers: QpNumbers::new(network.slot()),
            resources: Resources::new(network),
            endpoint: Endpoint::default(),
            counters: DeviceCounters::default(),
            departed: Counters::default(),
            domains: 0,
            handles: Vec::new(),
            groups: HashMap::new(),
            inbox: Some(Box::new(
                Inbox::new().map_err(|error| Error::System("allocate receive buffers", error))?,
            )),
            icrcs: Default::default(),
            agent,
            management_psn: Psn::default(),
            overrides: Vec::new(),
            retired: Retired::default(),
            explained: Explained::default(),
            kin: Kin::default(),
            waiters: BTreeMap::new(),
            acks_due: None,
            socket_watch: SocketWatch::default(),
            adapted: None,
            lease: Lease::default(),
            checker: None,
        })
    }

    pub fn active_mtu(&self, settings: &Settings) -> Mtu {
        Mtu::for_link(self.resources.network.clear_mtu()).min(settings.mtu)
    }

    /// Whether the program is asleep on a completion, or about to be.
    #[inline]
    pub fn is_awaited(&self) -> bool {
        self.resources.cqs.awaited > 0
    }

    /// Sends what has been posted and deferred.
    #[inline]
    pub fn flush_posts(&mut self, now: Instant) {
        if self.endpoint.has_work() {
            self.transmit(now, Defer::None);
        }
    }

    /// Sends what has been posted, and leaves the acknowledgments for a reply to carry.
    #[inline]
    pub fn flush_posts_only(&mut self) {
        if self.endpoint.has_work() {
            self.transmit(self.clock.now(), Defer::All);
        }
    }

    /// One pass for a program that polls. Returns whether anything moved.
    #[inline]
    pub fn poll(&mut self) -> bool {
        let now = self.clock.now();
        // The program has had its chance to reply, and to post more.
        let had_work = self.endpoint.has_work();
        self.flush_posts(now);
        self.pay_acks(now);
        let completions = self.resources.cqs.total;
        let arrivals = self.receive(now, false);
        // The holder of the lease comes back as surely as a program that polls.
        let will_call = !self.is_awaited() || self.lease.is_held_here();
        let is_message = arrivals.has_sends && !arrivals.has_fetches && arrivals.packets <= CONVERSATION;
        if is_message && self.resources.cqs.total != completions && will_call {
            // The program's next call does the rest, most likely behind its reply.
            self.run_timers(now);
            return true;
        }
        if arrivals.packets == 0 && self.deadline().is_none_or(|due| due > now) {
            return had_work;
        }
        let now = self.clock.now();
        self.run_timers(now);
        self.transmit(
            now,
            if arrivals.packets <= CONVERSATION && will_call { Defer::All } else { Defer::None },
        );
        true
    }

    /// One pass for the progress thread. Returns what arrived, and whether data left.
    pub fn progress(&mut self, thorough: bool) -> (Arrivals, bool) {
        let arrivals = self.receive(self.clock.now(), thorough);
        let now = self.clock.now();
        if self.acks_due.is_none_or(|due| due <= now) {
            self.pay_acks(now);
        }
        self.run_timers(now);
        let has_sent = self
            .transmit(now, if arrivals.packets <= CONVERSATION { Defer::Conversations } else { Defer::None });
        if self.endpoint.has_deferred() {
            self.acks_due.get_or_insert(now + REPLY_WAIT);
        }
        (arrivals, has_sent)
    }

    /// Whether a pass has been left undone, for the program's next call or else for the progress thread.
    #[inline]
    pub fn has_deferred(&self) -> bool {
        self.endpoint.has_work() || self.endpoint.has_deferred() && self.acks_due.is_none()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        Instant::earliest([
            self.endpoint.deadline(),
            self.retired.deadline(),
            self.resources.faults.deadline,
            self.resources.cqs.deadline(),
            self.resources.network.deadline(),
            self.resources.network.group.deadline(),
            self.resources.network.inquirer.deadline(),
            self.agent.cm.deadline(),
            self.acks_due,
            self.lease.deadline(),
        ])
    }

    /// Does the network's chores. Any question that it gives is to be asked under no lock, for `follow_interface`.
    pub fn housekeep(&mut self) -> Option<impl FnOnce() -> HostState + use<>> {
        self.reap_regions();
        self.resources.network.housekeep(self.clock.now())
    }

    /// The network's descriptors may change.
    pub fn follow_interface(&mut self, host: HostState) {
        let interface = self.resources.network.follow(self.clock.now(), host);
        let before = std::mem::replace(&mut self.interface, interface);
        let port = match (before.is_up(), self.interface.is_up()) {
            (false, true) => Some(EventKind::PortUp),
            (true, false) => Some(EventKind::PortDown),
            _ => None,
        };
        if port == Some(EventKind::PortUp) {
            let now = self.clock.now();
            self.endpoint.on_link_up(now, NEIGHBOUR_WAIT, &mut self.resources);
            self.resources.network.flush(now);
        }
        let gids = (before.addresses() != self.interface.addresses()).then_some(EventKind::AddressesChanged);
        let removal =
            (before.is_present() && !self.interface.is_present()).then_some(EventKind::DeviceRemoved);
        if gids.is_some() {
            self.in_later_shards(|engine| engine.kin.first_addresses = self.interface.addresses().to_vec());
        }
        crate::process::announce_interface_change();
        for events in self.handles.iter().filter_map(Weak::upgrade) {
            let reporter = Reporter { events, tag: 0 };
            port.into_iter().chain(gids).chain(removal).for_each(|kind| reporter.report(kind));
        }
    }
}
