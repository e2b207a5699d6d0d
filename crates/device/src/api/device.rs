//! A handle on one interface.

use std::fmt;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use veroce_proto::{Instant, Mtu, Route, Settings};
use veroce_wire::Qpn;

use crate::engine::{Clock, Reporter};
use crate::mailbox::Mailbox;
use crate::shards::Shards;
use crate::shared::{Guard, Shared};
use crate::{DeviceCounters, Error, Event, Interface, diagnostics, process};

/// An open device. Clones are the same handle.
///
/// Handles that one process opens on one interface share its sockets and its progress threads, and each has its
/// own settings and events.
#[derive(Clone)]
pub struct Device(Arc<Handle>);

struct Handle {
    shards: Arc<Shards>,
    settings: Arc<Settings>,
    events: Arc<Mailbox<Event>>,
    /// As it was when the handle was opened.
    interface: Interface,
    clock: Clock,
}

/// A number that no other object in the process has.
pub(super) fn unique() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl Device {
    /// Opens the device that the settings name, or else the one with the default route.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let first = Interface::list(settings)?.into_iter().next();
        Self::open_on(
            &first.ok_or_else(|| {
                Error::invalid(
                    "no network interface has an address; bring up loopback with `ip link set lo up`",
                )
            })?,
            settings,
        )
    }

    /// Opens the device on one of the interfaces that [`Interface::list`] gives.
    pub fn open_on(interface: &Interface, settings: &Settings) -> Result<Self, Error> {
        let shards = process::engine(interface, settings)?;
        let events = Arc::new(Mailbox::new()?);
        let mut settings = settings.clone();
        let mut engine = shards.first().lock()?;
        // The peer's receive buffer is unknown, and ours is the best guess at it.
        settings.platform.receive_capacity = Some(engine.resources.network.receive_capacity() as u64);
        settings.platform.burst_bytes =
            settings.platform.burst_bytes.saturating_sub(engine.resources.network.batch_overhead());
        engine.handles.retain(|handle| handle.strong_count() > 0);
        engine.handles.push(Arc::downgrade(&events));
        engine.intercept_for(&settings);
        let clock = engine.clock;
        drop(engine);
        Ok(Self(Arc::new(Handle {
            shards,
            settings: Arc::new(settings),
            events,
            interface: interface.clone(),
            clock,
        })))
    }

    /// This handle's settings.
    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    /// Its limits, which a profile may have lowered.
    #[doc(hidden)]
    pub fn limits(&self) -> veroce_proto::testing::Limits {
        crate::limits::under(self.settings())
    }

    /// The interface, as it is now.
    pub fn interface(&self) -> Interface {
        self.lock().map_or_else(|_| self.0.interface.clone(), |engine| engine.interface.clone())
    }

    /// Its first address, which is GID 0.
    pub fn address(&self) -> IpAddr {
        self.0.interface.addresses()[0]
    }

    /// The largest path MTU that the interface carries and the settings allow.
    pub fn active_mtu(&self) -> Mtu {
        self.lock().map_or(Mtu::MIN, |engine| engine.active_mtu(self.settings()))
    }

    /// Checks that a route starts at this device and leads to one host, or to a multicast group.
    pub fn check_route(&self, route: &Route) -> Result<(), Error> {
        self.lock_alive()?.check_route(route)
    }

    /// The time on the clock that completions are stamped with.
    pub fn now(&self) -> Instant {
        self.0.clock.now()
    }

    /// The packets that were dropped before any QP saw them.
    pub fn counters(&self) -> DeviceCounters {
        self.lock().map(|mut engine| engine.device_counters()).unwrap_or_default()
    }

    /// Changes a setting while QPs run: for one, or for all that the process has and will have on this interface.
    pub fn set(&self, qpn: Option<Qpn>, name: &str, value: &str) -> Result<(), Error> {
        self.lock()?.configure_device(qpn, &[(name.to_owned(), value.to_owned())]).map(drop)
    }

    /// The next event, if there is one within `timeout`.
    pub fn next_event(&self, timeout: Duration) -> Option<Event> {
        let event = self.0.events.pop(Some(timeout)).filter(|_| !self.shared().is_inherited());
        event.inspect(|_| diagnostics::await_unwritten())
    }

    /// Drops all later events of this handle and its objects.
    #[doc(hidden)]
    pub fn end_events(&self) {
        self.0.events.close();
    }

    #[inline]
    pub(super) fn shards(&self) -> &Shards {
        &self.0.shards
    }

    /// The first shard.
    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        self.0.shards.first()
    }

    #[inline]
    pub(crate) fn lock(&self) -> Result<Guard<'_>, Error> {
        self.shared().lock()
    }

    /// Locks for a call that makes something, which a dead device cannot.
    pub(crate) fn lock_alive(&self) -> Result<Guard<'_>, Error> {
        self.lock().and_then(|engine| engine.require_life().map(|()| engine))
    }

    pub(super) fn shared_settings(&self) -> &Arc<Settings> {
        &self.0.settings
    }

    pub(super) fn reporter(&self) -> Reporter {
        Reporter { events: Arc::clone(&self.0.events), tag: unique() }
    }

    /// Objects of different engines cannot be used together.
    pub(super) fn check_owns(&self, other: &Self, what: &str) -> Result<(), Error> {
        if Arc::ptr_eq(&self.0.shards, &other.0.shards) {
            Ok(())
        } else {
            Err(Error::invalid(format!("the {what} belongs to another device")))
        }
    }
}

/// It is readable while [`Device::next_event`] has an event.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.events.as_fd()
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.0.interface.name()).finish()
    }
}
