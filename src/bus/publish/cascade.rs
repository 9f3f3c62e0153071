//! Each thread's nested publishes, which wait for the inline handler that made them to return.
//!
//! It is the thread's own memory, and its snapshots are leased, so a nested publish takes no atomic
//! step. With a lock and two `Arc`s it took several times as long as a plain one.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use crate::bus::routing::RouteSnapshot;
use crate::event::Unsent;
use crate::queue::{Epoch, EventRef, Job, Storage};
use crate::runtime::lease::Lease;
use crate::runtime::sync::ThreadLocal;
use crate::worker::ThreadState;

pub(in crate::bus) struct Cascades(ThreadLocal<RefCell<Cascade<'static>>>);

// SAFETY: each thread reaches only its own cascade, and a reference to a `RefCell` cannot be sent.
// What is left in a cascade between two publishes is memory, which any thread may inherit or drop.
unsafe impl Sync for Cascades {}
// SAFETY: as above.
unsafe impl Send for Cascades {}

/// `'bus` is the life of the bus that it belongs to.
#[derive(Default)]
pub(super) struct Cascade<'bus> {
    pub(super) deferred: VecDeque<Deferred<'bus>>,
    /// A nested publish has returned, so a flush must wait for its handlers. This holds their epoch,
    /// unless the worker that is running on this thread does.
    pub(super) epoch: Option<HeldEpoch<'bus>>,
    pub(super) storage: Storage,
}

pub(super) enum Deferred<'bus> {
    /// For the inline handlers of this snapshot, in this epoch.
    Leased(EventRef, Lease<'bus, RouteSnapshot, ThreadState>, u64),
    Job(Job),
    /// Something whose destructor may publish. Dropping it in turn keeps the stack flat.
    Drop(Box<dyn Send + Sync>),
}

pub(super) enum HeldEpoch<'bus> {
    Leased(Lease<'bus, Epoch, ThreadState>),
    Owned(Arc<Epoch>),
}

impl HeldEpoch<'_> {
    #[inline(always)]
    pub(super) fn id(&self) -> u64 {
        match self {
            Self::Leased(epoch) => epoch.id,
            Self::Owned(epoch) => epoch.id,
        }
    }
}

impl Cascades {
    pub(in crate::bus) fn new() -> Self {
        Self(ThreadLocal::new())
    }

    /// This thread's cascade. Only leases of this bus may be put in it.
    #[inline(always)]
    pub(super) fn current(&self) -> &RefCell<Cascade<'_>> {
        let cascade: &RefCell<Cascade<'static>> = self.0.get_or_default();
        // SAFETY: the lifetime is only that of the leases. `inline.rs`, the one user, puts in leases
        // of the bus that owns `self`, whose routes, epochs and threads last as long as it does, and
        // only inside a frame, which takes them all out again before it ends.
        unsafe { &*std::ptr::from_ref(cascade).cast() }
    }

    #[inline]
    pub(super) fn store(&self, event: Unsent<'_>) -> EventRef {
        self.current().borrow_mut().storage.store(event)
    }
}
