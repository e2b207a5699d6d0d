//! Memory windows. Any shard may bind one, so all shards share its state, behind a lock of its own.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use veroce_wire::Qpn;

use super::keys::{Grant, Region};
use crate::WindowType;

#[derive(Debug)]
pub(super) struct Window {
    pub kind: WindowType,
    state: Mutex<WindowState>,
}

#[derive(Debug, Default)]
pub(super) struct WindowState {
    /// The key that its last bind chose, if it has had one.
    pub key: Option<u32>,
    /// A shard holds a clone for as long as it copies through the window.
    pub bound: Option<Arc<Binding>>,
}

#[derive(Debug)]
pub(super) struct Binding {
    pub lkey: u32,
    pub region: Arc<Region>,
    /// The QP that bound it, which for a type 2 window is the only one that may use it.
    pub qp: Qpn,
    pub grant: Grant,
}

impl Window {
    pub fn new(kind: WindowType) -> Self {
        Self { kind, state: Mutex::default() }
    }

    pub fn lock(&self) -> MutexGuard<'_, WindowState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Opens a window on `next`, or closes it, and waits for other shards' copies through its former binding. The caller
/// has no copy of its own in progress.
pub(super) fn rebind(mut state: MutexGuard<'_, WindowState>, next: Option<Binding>) {
    next.iter().for_each(|next| _ = next.region.windows.fetch_add(1, Relaxed));
    let former = std::mem::replace(&mut state.bound, next.map(Arc::new));
    drop(state);
    if let Some(mut former) = former {
        while Arc::get_mut(&mut former).is_none() {
            std::thread::yield_now();
        }
        former.region.windows.fetch_sub(1, Relaxed);
    }
}
