//! A published event on its way: one copy, counted like an `Arc`, in the publisher's arena.
#![allow(unsafe_code)]

use std::any::TypeId;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::arena::{self, Freed};
use super::{Envelope, Event, Kind, View};
use crate::runtime::sync::atomic::{AtomicPtr, AtomicU32, Ordering};
use crate::runtime::unwind;

struct Header {
    /// Counted only if the body has a destructor. Otherwise nobody writes to a slot that is shared.
    owners: AtomicU32,
    offset: u16,
    enveloped: bool,
    kind: &'static Kind,
}

impl Header {
    #[inline(always)]
    fn needs_drop(&self) -> bool {
        self.enveloped || self.kind.needs_drop()
    }
}

const BODY: usize = size_of::<Header>().next_multiple_of(arena::ALIGN);

const fn slot_size<T>() -> usize {
    BODY + size_of::<T>().next_multiple_of(arena::ALIGN)
}

const fn fits<T>() -> bool {
    align_of::<T>() <= arena::ALIGN && slot_size::<T>() <= arena::MAX_SLOT
}

/// Invariant: it points to an arena slot that holds a `Header`, and at `BODY` an `Envelope` if the
/// header says so, or else a value of the header's `kind`. It has a share of the slot's chunk,
/// and is one of the header's `owners`.
pub(crate) struct Parcel(NonNull<Header>);

// SAFETY: events and envelopes are `Send + Sync`, and the counts are atomic.
unsafe impl Send for Parcel {}
// SAFETY: as above.
unsafe impl Sync for Parcel {}

impl Parcel {
    /// # Panics
    /// If `kind` is another type's.
    #[inline(always)]
    pub(crate) fn new<E: Event>(event: E, kind: &'static Kind) -> Self {
        assert!(kind.id() == TypeId::of::<E>());
        if fits::<E>() {
            Self::place(event, kind, false)
        } else {
            Self::enveloped(Envelope::new(Arc::new(event)), kind)
        }
    }

    pub(crate) fn enveloped(envelope: Envelope, kind: &'static Kind) -> Self {
        Self::place(envelope, kind, true)
    }

    #[inline(always)]
    fn place<T>(body: T, kind: &'static Kind, enveloped: bool) -> Self {
        assert!(fits::<T>());
        let (slot, offset) = arena::allocate(slot_size::<T>());
        // SAFETY: the slot is new, and large and aligned enough for both parts.
        unsafe {
            slot.cast().write(Header {
                owners: AtomicU32::new(1),
                offset,
                enveloped,
                kind,
            });
            slot.add(BODY).cast().write(body);
        }
        Self(slot.cast())
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: by the invariant.
        unsafe { self.0.as_ref() }
    }

    #[inline(always)]
    fn body(&self) -> *mut () {
        self.0.as_ptr().wrapping_byte_add(BODY).cast()
    }

    #[inline]
    pub(crate) fn kind(&self) -> &'static Kind {
        self.header().kind
    }

    #[inline(always)]
    pub(crate) fn envelope(&self) -> Option<&Envelope> {
        // SAFETY: by the invariant; the body is not written to while it has an owner.
        self.header()
            .enveloped
            .then(|| unsafe { &*self.body().cast() })
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_> {
        match self.envelope() {
            Some(envelope) => View::enveloped(envelope, self.kind()),
            // SAFETY: by the invariant the body is of `kind`'s type, and lives as long as `self`.
            None => unsafe { View::from_raw(self.body(), self.kind()) },
        }
    }

    /// Starts fetching the event from its publisher's core, to have it by the time it is handled.
    #[inline]
    pub(crate) fn prefetch(&self) {
        arena::prefetch(self.0.as_ptr());
    }

    /// The event alone, for keeping: the publisher's span must be free to end.
    pub(crate) fn keepsake(&self) -> Self {
        match self.envelope() {
            Some(envelope) => Self::enveloped(Envelope::new(envelope.event().clone()), self.kind()),
            None => self.clone(),
        }
    }

    /// Drops many parcels for less than it costs one by one.
    pub(crate) fn drop_all(parcels: impl Iterator<Item = Self>) {
        let mut freed = Freed::default();
        // SAFETY: `ManuallyDrop` sees to it that this is the parcel's only release and last use.
        parcels.for_each(|parcel| unsafe { ManuallyDrop::new(parcel).release(&mut freed) });
    }

    /// # Safety
    /// `self` must not be used or dropped afterwards.
    #[inline(always)]
    unsafe fn release(&self, freed: &mut Freed) {
        let header @ Header {
            owners,
            enveloped,
            kind,
            ..
        } = self.header();
        // A sole owner cannot be cloned meanwhile. Acquire pairs with the other owners' subtractions.
        if header.needs_drop()
            && (owners.load(Ordering::Acquire) == 1 || owners.fetch_sub(1, Ordering::AcqRel) == 1)
        {
            // SAFETY: this was the last owner, and the invariant gives the body's type.
            unwind::contain("an event's destructor", || unsafe {
                match enveloped {
                    true => self.body().cast::<Envelope>().drop_in_place(),
                    false => kind.widen(self.body()).drop_in_place(),
                }
            });
        }
        // SAFETY: the slot came from `allocate` with this offset, and the parcel has a share.
        unsafe { freed.add(self.0.cast(), header.offset) };
    }
}

impl Clone for Parcel {
    #[inline]
    fn clone(&self) -> Self {
        let header = self.header();
        if header.needs_drop() && header.owners.fetch_add(1, Ordering::Relaxed) > u32::MAX / 2 {
            std::process::abort();
        }
        // SAFETY: as in `release`.
        unsafe { arena::share(self.0.cast(), header.offset) };
        Self(self.0)
    }
}

impl Drop for Parcel {
    fn drop(&mut self) {
        // SAFETY: nothing follows a drop.
        unsafe { self.release(&mut Freed::default()) };
    }
}

/// Preallocated cells that any thread fills without a lock, and that one `Collector` empties.
///
/// A cell's lowest bit says whether it was filled on an even or an odd lap. So the collector need not
/// clear it, which would take the cache line from the publishers.
pub(crate) struct Cells(Arc<[AtomicPtr<Header>]>);

/// Goes round its `Cells` in order. Invariant: each cell behind it is null or has that lap's bit.
pub(crate) struct Collector {
    cells: Arc<[AtomicPtr<Header>]>,
    position: u64,
}

impl Cells {
    /// At least `count` cells. Positions wrap round them.
    pub(crate) fn new(count: usize) -> (Self, Collector) {
        let cells = (0..count.next_power_of_two()).map(|_| AtomicPtr::new(ptr::null_mut()));
        let cells: Arc<[_]> = cells.collect();
        (Self(cells.clone()), Collector { cells, position: 0 })
    }

    /// Fills a cell. A parcel there that the collector has not taken would be leaked.
    #[inline(always)]
    pub(crate) fn put(&self, position: u64, parcel: Parcel) {
        let marked = ManuallyDrop::new(parcel)
            .0
            .as_ptr()
            .map_addr(|address| address | lap(&self.0, position));
        arena::prefetch_after(cell(&self.0, position));
        // Release: pairs with the load in `filling`.
        cell(&self.0, position).store(marked, Ordering::Release);
    }

    #[inline]
    pub(crate) fn is_filled(&self, position: u64) -> bool {
        filling(&self.0, position).is_some()
    }
}

impl Collector {
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// By the invariant a cell with this lap's bit was filled since the last visit, so no parcel is
    /// taken twice.
    #[inline]
    pub(crate) fn take(&mut self) -> Option<Parcel> {
        let parcel = Parcel(filling(&self.cells, self.position)?);
        self.position += 1;
        Some(parcel)
    }

    /// Passes over a cell that nobody will fill on this lap.
    pub(crate) fn skip(&mut self) {
        cell(&self.cells, self.position).store(ptr::null_mut(), Ordering::Relaxed);
        self.position += 1;
    }
}

#[inline(always)]
fn lap<T>(cells: &[T], position: u64) -> usize {
    usize::from(position & cells.len() as u64 != 0)
}

#[inline(always)]
fn filling(cells: &[AtomicPtr<Header>], position: u64) -> Option<NonNull<Header>> {
    let marked = cell(cells, position).load(Ordering::Acquire);
    NonNull::new(marked.map_addr(|address| address & !1))
        .filter(|_| marked.addr() & 1 == lap(cells, position))
}

#[inline(always)]
fn cell<T>(cells: &[T], position: u64) -> &T {
    &cells[position as usize & (cells.len() - 1)]
}
