//! Memory windows.

use crate::engine::Entry;
use crate::{Error, ProtectionDomain, limits};

/// How a window is bound and closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WindowType {
    /// Any QP of its domain can use it. Binding it again moves it, and binding it to no bytes closes it.
    One,
    /// Only the QP that bound it can use it, and invalidation closes it.
    Two,
}

/// A key that [`Operation::Bind`](crate::Operation::Bind) opens on part of a region. Dropping it closes it.
#[derive(Debug)]
pub struct MemoryWindow {
    domain: ProtectionDomain,
    key: u32,
}

impl ProtectionDomain {
    /// Makes a window that is not bound.
    pub fn window(&self, kind: WindowType) -> Result<MemoryWindow, Error> {
        let mut engine = self.device().lock()?;
        limits::make_room("memory windows", engine.resources.keys.windows(), limits::MAX_REGIONS)?;
        let key = engine.add_key(&Entry::window(self.id(), kind))?;
        Ok(MemoryWindow { domain: self.clone(), key })
    }
}

impl MemoryWindow {
    /// Its first key. Each bind chooses the low byte anew.
    pub fn key(&self) -> u32 {
        self.key
    }
}

impl Drop for MemoryWindow {
    fn drop(&mut self) {
        if let Ok(mut engine) = self.domain.device().lock() {
            engine.remove_key(self.key);
        }
    }
}
