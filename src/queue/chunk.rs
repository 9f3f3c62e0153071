//! The memory that events live in: chunks that are filled from the front and reused when empty, and
//! `EventRef`, which keeps one event alive wherever it is. This replaces a call to the allocator, and
//! a free from another thread, for every event.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, dealloc, handle_alloc_error};
use std::any::TypeId;
use std::mem::ManuallyDrop;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::event::{DeadEvent, Event, Kind, Unsent, View};
use crate::runtime::cold_path;
use crate::runtime::sync::preemption_point;
use crate::runtime::unwind;

/// A record is one word and a body. Bodies are aligned to this, and records are multiples of it.
pub(super) const ALIGN: usize = 16;
/// From a record's start to its body.
pub(super) const BODY: usize = 8;
/// The longest record. A larger event goes in an `Arc`.
const MAX_RECORD: usize = 2048;
/// The shares of a new chunk, which its writer hands out without touching the count.
const WRITER_SHARES: usize = usize::MAX / 4;
/// How many spare chunks of each size the process keeps, beside those that rings have asked for.
const MAX_SPARES: usize = 512;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Size {
    /// For a queue that is mostly idle.
    Small,
    Large,
}

impl Size {
    const fn layout(self) -> Layout {
        let layout = match self {
            Self::Small => Layout::from_size_align(256, ALIGN),
            Self::Large => Layout::from_size_align(8 << 10, 64),
        };
        match layout {
            Ok(layout) => layout,
            Err(_) => panic!("both alignments are powers of two"),
        }
    }

    /// Where the first record starts. In a large chunk the count has a cache line to itself.
    const fn first_record(self) -> usize {
        self.layout().align() + ALIGN - BODY
    }

    /// The bytes for records. The last `ALIGN` are kept for the jump to the next chunk.
    pub(super) const fn room(self) -> usize {
        self.layout().size() - self.first_record() - ALIGN
    }
}

struct Head {
    /// The chunk is reused when this comes to 0.
    shares: AtomicUsize,
    size: Size,
}

/// The address of a chunk. It is valid only while its holder has a share.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Chunk(NonNull<Head>);

// SAFETY: a chunk's head is atomic or constant, and what is in the rest is its users' concern.
unsafe impl Send for Chunk {}
// SAFETY: as above.
unsafe impl Sync for Chunk {}

struct Spares {
    chunks: Vec<Chunk>,
    limit: usize,
}

fn spares(size: Size) -> MutexGuard<'static, Spares> {
    static SPARES: [Mutex<Spares>; 2] = [const {
        Mutex::new(Spares {
            chunks: Vec::new(),
            limit: MAX_SPARES,
        })
    }; 2];
    let spares = SPARES[size as usize].lock();
    spares.unwrap_or_else(PoisonError::into_inner)
}

/// Chunks that somebody has a share of.
#[cfg(all(test, shuttle))]
pub(crate) static IN_USE: AtomicUsize = AtomicUsize::new(0);

impl Chunk {
    fn allocate(size: Size) -> Self {
        // SAFETY: the layout's size is not zero.
        let memory = NonNull::new(unsafe { alloc(size.layout()) });
        Self(
            memory
                .unwrap_or_else(|| handle_alloc_error(size.layout()))
                .cast(),
        )
    }

    /// # Safety
    /// The chunk is of this size, and nothing else points to it.
    unsafe fn free(self, size: Size) {
        // SAFETY: by the caller's promise.
        unsafe { dealloc(self.0.as_ptr().cast(), size.layout()) }
    }

    /// # Safety
    /// The caller has a share.
    pub(super) unsafe fn first_record(self) -> NonNull<u8> {
        // SAFETY: the share keeps the chunk alive, and it is longer than this offset.
        unsafe { self.0.cast().add(self.0.as_ref().size.first_record()) }
    }

    /// # Safety
    /// The caller has a share already.
    #[inline]
    pub(super) unsafe fn add_share(self) {
        preemption_point();
        // SAFETY: the caller's share keeps the chunk alive.
        let shares = unsafe { &self.0.as_ref().shares };
        if shares.fetch_add(1, Ordering::Relaxed) > 2 * WRITER_SHARES {
            std::process::abort();
        }
    }

    /// # Safety
    /// The caller has this many shares, and gives them up.
    #[inline(never)]
    pub(super) unsafe fn release(self, shares: usize) {
        preemption_point();
        // SAFETY: the caller's shares keep the chunk alive up to the subtraction.
        let (count, size) = unsafe { (&self.0.as_ref().shares, self.0.as_ref().size) };
        // AcqRel: every use of a record comes before the chunk's next life.
        if count.fetch_sub(shares, Ordering::AcqRel) != shares {
            return;
        }
        #[cfg(all(test, shuttle))]
        {
            IN_USE.fetch_sub(1, Ordering::Relaxed);
            // SAFETY: no share is left. A model that reads the chunk from now on finds nonsense.
            unsafe { self.0.cast::<u8>().write_bytes(0x5a, size.layout().size()) };
        }
        let mut spares = spares(size);
        // Under a sanitizer, reuse would hide a use after the last share.
        if spares.chunks.len() < spares.limit && !cfg!(any(miri, sanitized)) {
            spares.chunks.push(self);
        } else {
            // SAFETY: no share is left.
            unsafe { self.free(size) };
        }
    }
}

/// Large chunks that are allocated beforehand, and stay among the spares until this is dropped.
pub(super) struct Preallocated(usize);

impl Preallocated {
    pub(super) fn new(bytes: usize) -> Self {
        let count = bytes.div_ceil(Size::Large.room()) + 2;
        let chunks: Vec<_> = (0..count).map(|_| Chunk::allocate(Size::Large)).collect();
        let mut spares = spares(Size::Large);
        spares.limit += count;
        spares.chunks.extend(chunks);
        Self(count)
    }
}

impl Drop for Preallocated {
    fn drop(&mut self) {
        let mut spares = spares(Size::Large);
        spares.limit -= self.0;
        let kept = spares.chunks.len().saturating_sub(self.0);
        for chunk in spares.chunks.drain(kept..) {
            // SAFETY: nothing else points to a spare chunk.
            unsafe { chunk.free(Size::Large) };
        }
    }
}

/// The unused rest of a chunk, and the writer's shares of it.
///
/// Invariant: `at` is a record's start in `chunk`, with `left + ALIGN` unused bytes from there.
pub(super) struct Space {
    at: NonNull<u8>,
    left: usize,
    chunk: Chunk,
    size: Size,
    /// Shares that it has handed out.
    lent: usize,
}

// SAFETY: it is the only way to the unused bytes.
unsafe impl Send for Space {}

impl Space {
    pub(super) fn new(size: Size) -> Self {
        let spare = spares(size).chunks.pop();
        let chunk = spare.unwrap_or_else(|| Chunk::allocate(size));
        #[cfg(all(test, shuttle))]
        IN_USE.fetch_add(1, Ordering::Relaxed);
        let shares = AtomicUsize::new(WRITER_SHARES);
        // SAFETY: the chunk is ours alone, aligned for a head, and longer than `first_record`.
        let at = unsafe {
            chunk.0.write(Head { shares, size });
            chunk.first_record()
        };
        Self {
            at,
            left: size.room(),
            chunk,
            size,
            lent: 0,
        }
    }

    #[inline(always)]
    pub(super) fn at(&self) -> NonNull<u8> {
        self.at
    }

    pub(super) fn size(&self) -> Size {
        self.size
    }

    #[inline(always)]
    pub(super) fn fits(&self, stride: usize) -> bool {
        stride <= self.left
    }

    /// Uses up a record of `stride` bytes, a multiple of `ALIGN`, and returns its start.
    #[inline(always)]
    pub(super) fn take(&mut self, stride: usize) -> NonNull<u8> {
        if !self.fits(stride) {
            no_space();
        }
        let record = self.at;
        // SAFETY: by the invariant and the check, this stays within the chunk.
        (self.at, self.left) = (unsafe { record.add(stride) }, self.left - stride);
        record
    }

    /// Hands out this many shares. One chunk's records and readers are far fewer than it has.
    #[inline(always)]
    pub(super) fn lend(&mut self, shares: usize) -> Chunk {
        self.lent += shares;
        self.chunk
    }
}

#[cold]
fn no_space() -> ! {
    unreachable!("a writer asks whether its record fits")
}

impl Drop for Space {
    fn drop(&mut self) {
        // SAFETY: these are the shares that were not handed out.
        unsafe { self.chunk.release(WRITER_SHARES - self.lent) }
    }
}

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
        match (&*event.owner, &mut self.0) {
            (Owner::Chunk(chunk), Some(space))
                if ptr::eq(chunk.0.as_ptr(), space.chunk.0.as_ptr())
                    && space.lent > 0
                    && !event.kind.needs_drop() =>
            {
                space.lent -= 1;
                std::mem::forget(event);
                None
            }
            _ => {
                cold_path();
                Some(event)
            }
        }
    }
}
