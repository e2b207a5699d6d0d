//! A device is shards: whole engines, each with its own lock, slot, sockets, rings and progress thread.
//!
//! To the network a shard is like another process. The *first* always exists, and has all that a device has only one
//! of: the CM, XRC targets, the port's events and the counts of objects. Others open as [`placement`] asks for them,
//! and last as long as the device.
//!
//! Locks are taken in the order of the shards. A later shard reaches an earlier one only by a [`Letter`].

mod companions;
mod letters;
mod placement;

use std::sync::{Arc, Mutex, OnceLock};

use veroce_proto::Settings;

pub(crate) use self::companions::Driver;
pub(crate) use self::letters::{Forwarder, Letter, Letters};
pub(crate) use self::placement::Affinity;
use self::placement::Placement;
use crate::engine::Engine;
use crate::net::Tenant;
use crate::progress::Running;
use crate::shared::Shared;
use crate::{Error, Interface, control};

/// The most shards of one device, however many cores there are.
pub(crate) const MAX_SHARDS: usize = 16;

pub(crate) struct Shards {
    /// Those that are open come first.
    later: [OnceLock<Running>; MAX_SHARDS - 1],
    /// After them, so that their last acknowledgments leave before its CM disconnects.
    first: Running,
    placement: Mutex<Placement>,
    _control: control::Server,
}

impl Shards {
    pub fn open(interface: &Interface, settings: &Settings) -> Result<Self, Error> {
        let first = Shared::new(Engine::open(interface, settings, Tenant::Process)?)?;
        let _control = control::serve(Arc::downgrade(&first))
            .map_err(|error| Error::System("open the control socket", error))?;
        let placement = Mutex::new(Placement::new());
        Ok(Self { later: Default::default(), first: Running::start(first)?, placement, _control })
    }

    #[inline]
    pub fn first(&self) -> &Arc<Shared> {
        &self.first.shared
    }

    #[inline]
    pub fn get(&self, index: usize) -> Option<&Arc<Shared>> {
        let Some(later) = index.checked_sub(1) else { return Some(self.first()) };
        Some(&self.later.get(later)?.get()?.shared)
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Arc<Shared>> {
        (0..).map_while(|index| self.get(index))
    }

    #[inline]
    fn are_several(&self) -> bool {
        self.later[0].get().is_some()
    }

    /// Opens one more. The caller holds the placement's lock, and no shard's: joining an interface waits for others.
    fn add(&self) -> Result<&Arc<Shared>, Error> {
        let first = self.first().lock()?;
        let (interface, settings) = (first.interface.clone(), Arc::clone(&first.settings));
        drop(first);
        let index = self.iter().count();
        let mut engine = Engine::open(&interface, &settings, Tenant::Shard)?;
        engine.become_shard(index, self.first().lock()?.shared_parts(), self.first().downgrade());
        let running = Running::start(Shared::new(engine)?)?;
        let mut first = self.first().lock()?;
        first.adopt_shard(&running.shared)?;
        Ok(&self.later[index - 1].get_or_init(|| running).shared)
    }
}
