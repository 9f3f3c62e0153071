//! Each thread's nested publishes, which wait for the inline handler that made them to return.
//!
//! It is the thread's own memory, and its snapshots are leased, so a nested publish takes no atomic
//! step. With a lock and two `Arc`s it took several times as long as a plain one.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::VecDeque;

use crate::bus::routing::RouteSnapshot;
use crate::event::Unsent;
use crate::queue::{Epoch, EventRef, Job, Storage};
use crate::runtime::cold_path;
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
    /// The next publish, if it is leased. Most handlers publish one event, which then needs no deque.
    first: Option<NestedPublish<'bus>>,
    rest: VecDeque<Deferred<'bus>>,
    /// A nested publish has returned, so a flush must wait for its handlers. This holds the epoch of
    /// the leased ones, and a job holds its own.
    pub(super) epoch: Option<Lease<'bus, Epoch, ThreadState>>,
    pub(super) storage: Storage,
}

/// An event for the inline handlers of a snapshot.
pub(super) struct NestedPublish<'bus> {
    pub(super) event: EventRef,
    pub(super) snapshot: Lease<'bus, RouteSnapshot, ThreadState>,
    pub(super) epoch: u64,
}

pub(super) enum Deferred<'bus> {
    Leased(NestedPublish<'bus>),
    Job(Job),
    /// Something whose destructor may publish. Dropping it in turn keeps the stack flat.
    Drop(Box<dyn Send + Sync>),
}

/// The most nested publishes that a thread keeps space for between cascades.
const KEPT_SPACE: usize = 1024;

impl<'bus> Cascade<'bus> {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.first.is_none() && self.rest.is_empty()
    }

    #[inline(always)]
    pub(super) fn push_leased(&mut self, leased: NestedPublish<'bus>) {
        if self.is_empty() {
            // It is `None`, and dropping that would be a test.
            std::mem::forget(self.first.replace(leased));
        } else {
            cold_path();
            self.push(Deferred::Leased(leased));
        }
    }

    /// Holds the epoch, where it holds none, and returns its id.
    #[inline(always)]
    pub(super) fn hold(&mut self, epoch: Lease<'bus, Epoch, ThreadState>) -> u64 {
        let id = epoch.id;
        std::mem::forget(self.epoch.replace(epoch));
        id
    }

    #[inline(never)]
    pub(super) fn push(&mut self, deferred: Deferred<'bus>) {
        self.rest.push_back(deferred);
    }

    pub(super) fn push_front(&mut self, job: Job) {
        if let Some(first) = self.first.take() {
            self.rest.push_front(Deferred::Leased(first));
        }
        self.rest.push_front(Deferred::Job(job));
    }

    #[inline(always)]
    pub(super) fn pop_first(&mut self) -> Option<NestedPublish<'bus>> {
        self.first.take()
    }

    pub(super) fn pop(&mut self) -> Option<Deferred<'bus>> {
        let next = self
            .pop_first()
            .map(Deferred::Leased)
            .or_else(|| self.rest.pop_front());
        if self.rest.is_empty() {
            self.rest.shrink_to(KEPT_SPACE);
        }
        next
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
        // SAFETY: the lifetime is only that of the leases. `inline.rs` alone puts in leases
        // of the bus that owns `self`, whose routes, epochs and threads last as long as it does, and
        // only inside a frame, which takes them all out again before it ends. Those that a panic
        // might leave are dropped before the rest of the bus, as this is the first field of `Core`.
        unsafe { &*std::ptr::from_ref(cascade).cast() }
    }

    #[inline]
    pub(super) fn store(&self, event: Unsent<'_>) -> EventRef {
        self.current().borrow_mut().storage.store(event)
    }
}
