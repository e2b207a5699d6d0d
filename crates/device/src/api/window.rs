//! Memory windows.

use crate::{Error, ProtectionDomain};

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
        Ok(MemoryWindow {
            domain: self.clone(),
            key: self.device().lock()?.resources.keys.add_window(self.id(), kind)?,
        })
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
            engine.resources.keys.remove(self.key);
        }
    }
}
