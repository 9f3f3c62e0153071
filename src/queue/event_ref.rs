//! An event in a chunk, and `EventRef`, which keeps one event alive wherever it is.
#![allow(unsafe_code)]

use std::alloc::Layout;
use std::any::TypeId;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::chunk::{ALIGN, BODY, Chunk, MAX_RECORD, Size, Space};
use crate::event::{DeadEvent, Event, Kind, Unsent, View};
use crate::runtime::sync::preemption_point;
use crate::runtime::{cold_path, unwind};

/// The length of a record that holds an event of this layout, if a record can.
#[inline(always)]
pub(super) const fn stride_of(event: Layout, needs_drop: bool) -> Option<usize> {
    let owners = if needs_drop {
        size_of::<AtomicUsize>()
    } else {
        0
    };
    let stride = (BODY + event.size() + owners).next_multiple_of(ALIGN);
    if event.align() <= ALIGN && stride <= MAX_RECORD {
        Some(stride)
    } else {
        None
    }
}

/// An event in a record. If it has a destructor, the count of its owners follows it.
#[derive(Clone, Copy)]
pub(super) struct Stored {
    pub(super) event: NonNull<()>,
    pub(super) chunk: Chunk,
}

impl Stored {
    /// Writes the count of owners of an event with this layout. The caller then writes the event.
    ///
    /// # Safety
    /// `record` is unused, in `chunk`, and as long as `stride_of` says for that event.
    #[inline(always)]
    pub(super) unsafe fn prepare(
        record: NonNull<u8>,
        chunk: Chunk,
        layout: Layout,
        owners: Option<usize>,
    ) -> Self {
        // SAFETY: by the caller's promise there is room for both, and a body is aligned to `ALIGN`.
        unsafe {
            let event = record.add(BODY).cast();
            let this = Self { event, chunk };
            if let Some(owners) = owners {
                this.owners(layout).write(AtomicUsize::new(owners));
            }
            this
        }
    }

    #[inline(always)]
    fn owners(self, event: Layout) -> *mut AtomicUsize {
        let offset = event.size().next_multiple_of(size_of::<usize>());
        self.event.as_ptr().wrapping_byte_add(offset).cast()
    }

    /// Drops the event if the caller is its last owner. It leaves the chunk's shares alone.
    ///
    /// # Safety
    /// The event is of this kind. The caller is one of its owners, has a share of the chunk, and
    /// does not use the event afterwards.
    #[inline(always)]
    pub(super) unsafe fn release_event(self, kind: &Kind) {
        // SAFETY: by the caller's promise, and an event with a destructor has the count.
        unsafe {
            if kind.needs_drop() && is_last_owner(&*self.owners(kind.layout())) {
                kind.drop_in_place(self.event);
            }
        }
    }

    /// # Safety
    /// The event is of this kind. The caller is one of its owners, and has a share of the chunk.
    pub(super) unsafe fn to_ref(self, kind: &'static Kind) -> EventRef {
        // SAFETY: by the caller's promise. The count cannot overflow before the chunk's does.
        unsafe {
            if kind.needs_drop() {
                (*self.owners(kind.layout())).fetch_add(1, Ordering::Relaxed);
            }
            self.chunk.add_share();
            self.into_ref(kind)
        }
    }

    /// # Safety
    /// The event is of this kind. The caller hands over one place among its owners, and one share of
    /// the chunk.
    #[inline(always)]
    pub(super) unsafe fn into_ref(self, kind: &'static Kind) -> EventRef {
        EventRef::new(self.event, kind, Owner::Chunk(self.chunk))
    }
}

/// Gives up one count, and says whether it was the last.
#[inline(always)]
pub(super) fn is_last_owner(owners: &AtomicUsize) -> bool {
    preemption_point();
    // A sole owner cannot be cloned meanwhile. Acquire pairs with the other owners' subtractions.
    owners.load(Ordering::Acquire) == 1 || owners.fetch_sub(1, Ordering::AcqRel) == 1
}

/// One published event, kept alive as by an `Arc`. It keeps no other event from being dropped.
///
/// Invariant: `event` points to a live value of `kind`'s type, of which `owner` owns a part.
pub(crate) struct EventRef {
    event: NonNull<()>,
    kind: &'static Kind,
    owner: ManuallyDrop<Owner>,
}

enum Owner {
    /// A share of the chunk, and a place among the record's owners.
    Chunk(Chunk),
    /// In this form so that a subscriber of dead events can borrow one.
    Arc(DeadEvent),
}

// SAFETY: events are `Send + Sync`, and the counts are atomic.
unsafe impl Send for EventRef {}
// SAFETY: as above.
unsafe impl Sync for EventRef {}

impl EventRef {
    #[inline(always)]
    fn new(event: NonNull<()>, kind: &'static Kind, owner: Owner) -> Self {
        let owner = ManuallyDrop::new(owner);
        Self { event, kind, owner }
    }

    #[inline(always)]
    pub(crate) fn in_arc(event: Unsent<'_>) -> Self {
        let kind = event.kind();
        let arc: Arc<dyn Event> = event.into_arc();
        let event = NonNull::from(&*arc).cast();
        Self::new(event, kind, Owner::Arc(DeadEvent(arc)))
    }

    #[inline(always)]
    pub(crate) fn view(&self) -> View<'_> {
        // SAFETY: by the invariant.
        unsafe { View::from_raw(self.event, self.kind) }
    }

    /// The event's `Arc`, if it is in one.
    #[inline(always)]
    pub(crate) fn arc(&self) -> Option<&DeadEvent> {
        match &*self.owner {
            Owner::Arc(arc) => Some(arc),
            Owner::Chunk(_) => None,
        }
    }

    /// The event as an `Arc<E>`, if it is in an `Arc` and is an `E` as a whole.
    #[inline]
    pub(crate) fn share<E: Event + ?Sized>(&self) -> Option<Arc<E>> {
        self.view().share(self.arc()?)
    }

    /// As `share` for the event's own type, with no reference counted. Any other is handed back.
    #[inline(always)]
    pub(crate) fn into_arc<E: Event + ?Sized>(self) -> Result<Arc<E>, Self> {
        let is_own_type =
            size_of::<&E>() == size_of::<&()>() && self.kind.id() == TypeId::of::<E>();
        if !is_own_type || self.arc().is_none() {
            return Err(self);
        }
        let mut this = ManuallyDrop::new(self);
        // SAFETY: `this` is not dropped, so its owner is taken once. By the invariant and the checks,
        // that is an `Arc` of an `E`, to which a pointer is thin.
        unsafe {
            let Owner::Arc(DeadEvent(arc)) = ManuallyDrop::take(&mut this.owner) else {
                unreachable!("it has been checked");
            };
            let event = Arc::into_raw(arc).cast::<()>();
            Ok(Arc::from_raw(
                std::mem::transmute_copy::<*const (), *const E>(&event),
            ))
        }
    }

    fn stored(&self, chunk: Chunk) -> Stored {
        let event = self.event;
        Stored { event, chunk }
    }
}

impl Clone for EventRef {
    fn clone(&self) -> Self {
        match &*self.owner {
            Owner::Arc(arc) => Self::new(self.event, self.kind, Owner::Arc(arc.clone())),
            // SAFETY: by the invariant.
            Owner::Chunk(chunk) => unsafe { self.stored(*chunk).to_ref(self.kind) },
        }
    }
}

impl Drop for EventRef {
    fn drop(&mut self) {
        // SAFETY: by the invariant, and nothing follows a drop.
        unsafe {
            match ManuallyDrop::take(&mut self.owner) {
                Owner::Arc(arc) => unwind::contain("an event's destructor", || drop(arc)),
                Owner::Chunk(chunk) => {
                    self.stored(chunk).release_event(self.kind);
                    chunk.release(1);
                }
            }
        }
    }
}

/// One thread's memory for the events that it cannot write straight into a queue.
#[derive(Default)]
pub(crate) struct Storage(Option<Space>);

impl Storage {
    #[inline(always)]
    pub(crate) fn store(&mut self, event: Unsent<'_>) -> EventRef {
        let kind = event.kind();
        let Some(stride) = stride_of(kind.layout(), kind.needs_drop()) else {
            cold_path();
            return EventRef::in_arc(event);
        };
        let Some(space) = self.0.as_mut().filter(|space| space.fits(stride)) else {
            return self.renew_and_store(event);
        };
        // SAFETY: the record is new and of this kind's stride. The reference gets the share that is
        // lent here, and is the one owner.
        unsafe {
            let owners = kind.needs_drop().then_some(1);
            let stored = Stored::prepare(space.take(stride), space.lend(1), kind.layout(), owners);
            event.move_to(stored.event);
            stored.into_ref(kind)
        }
    }

    #[cold]
    #[inline(never)]
    fn renew_and_store(&mut self, event: Unsent<'_>) -> EventRef {
        self.0 = Some(Space::new(Size::Large));
        self.store(event)
    }

    /// Drops a reference with no atomic step, if that runs no user code and it is to this thread's
    /// current chunk. Any other is handed back.
    #[inline(always)]
    pub(crate) fn take_back(&mut self, event: EventRef) -> Option<EventRef> {
        if let (&Owner::Chunk(chunk), Some(space)) = (&*event.owner, &mut self.0)
            && !event.kind.needs_drop()
            && space.take_back(chunk)
        {
            std::mem::forget(event);
            return None;
        }
        cold_path();
        Some(event)
    }
}
