//! Memory for queued events: each thread carves slots out of a chunk, and a chunk whose slots have
//! all been freed is used again. This replaces a call to the allocator, and a free from another
//! thread, for every event.
#![allow(unsafe_code)]

use std::alloc::{Layout, alloc, dealloc, handle_alloc_error};
use std::cell::Cell;
use std::ptr::NonNull;

use crossbeam::queue::ArrayQueue;
use crossbeam::utils::CachePadded;
use once_cell::sync::Lazy;

use crate::runtime::sync::atomic::{AtomicUsize, Ordering};
use crate::runtime::sync::thread_local;

/// Every slot is aligned to this, and its size is a multiple of it.
pub(super) const ALIGN: usize = 16;
pub(super) const MAX_SLOT: usize = CHUNK / 4;
const CHUNK: usize = 8 << 10;
const SHARES: usize = usize::MAX / 4;
const MAX_SPARE_CHUNKS: usize = 512;

/// The start of a chunk: one share for each owner of a slot, plus those that its thread may still hand
/// out. It starts at `SHARES`, so that thread need not touch it.
type Live = CachePadded<AtomicUsize>;

const LAYOUT: Layout = match Layout::from_size_align(CHUNK, align_of::<Live>()) {
    Ok(layout) => layout,
    Err(_) => panic!("a power of two is a valid alignment"),
};

struct Spare(NonNull<u8>);
// SAFETY: a spare chunk is plain memory that nothing else points to.
unsafe impl Send for Spare {}

static SPARES: Lazy<ArrayQueue<Spare>> = Lazy::new(|| ArrayQueue::new(MAX_SPARE_CHUNKS));

/// Frees the spare chunks, and says how many they were.
#[cfg(all(test, shuttle))]
pub(crate) fn free_spares() -> usize {
    // SAFETY: nothing else points to a spare chunk, and it was allocated with this layout.
    let free = |spare: Spare| unsafe { dealloc(spare.0.as_ptr(), LAYOUT) };
    std::iter::from_fn(|| SPARES.pop()).map(free).count()
}

struct Arena {
    chunk: Cell<Option<NonNull<u8>>>,
    used: Cell<usize>,
    shares: Cell<usize>,
}

thread_local! {
    static ARENA: Arena = const { Arena::new() };
}

/// A slot of `size` bytes, and its offset in its chunk. It comes with one share, for `Freed::add`.
#[inline(always)]
pub(super) fn allocate(size: usize) -> (NonNull<u8>, u16) {
    assert!(size <= MAX_SLOT && size > 0 && size.is_multiple_of(ALIGN));
    // A thread that is ending has no arena any more, so the slot gets a chunk to itself.
    ARENA
        .try_with(|arena| arena.carve(size))
        .unwrap_or_else(|_| Arena::new().carve(size))
}

/// Adds a share of the slot's chunk.
///
/// # Safety
/// The pair came from `allocate`, and the caller has a share already.
#[inline]
pub(super) unsafe fn share(slot: NonNull<u8>, offset: u16) {
    // SAFETY: `carve` added this offset to the chunk's address.
    let chunk = unsafe { slot.sub(offset.into()) };
    let from_own = ARENA.try_with(|arena| {
        let is_own = arena.chunk.get() == Some(chunk) && arena.shares.get() < SHARES / 2;
        arena.shares.set(arena.shares.get() + usize::from(is_own));
        is_own
    });
    // SAFETY: the caller's share keeps the chunk alive.
    let live = unsafe { chunk.cast::<Live>().as_ref() };
    if !from_own.unwrap_or(false) && live.fetch_add(1, Ordering::Relaxed) > 2 * SHARES {
        std::process::abort();
    }
}

/// Asks for the memory a little after `written`, which is about to be written too. A worker's core
/// had it last, and the next atomic step would otherwise wait for it.
#[inline(always)]
pub(crate) fn prefetch_after<T>(written: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch has no effect but on the cache, whatever the address.
    unsafe {
        std::arch::asm!("prefetchw [{} + 256]", in(reg) written.addr(), options(nostack, nomem, preserves_flags));
    }
    let _ = written;
}

/// Asks for memory that is about to be read.
#[inline(always)]
pub(super) fn prefetch<T>(wanted: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: as in `prefetch_after`.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) wanted.addr(), options(nostack, nomem, preserves_flags));
    }
    let _ = wanted;
}

impl Arena {
    const fn new() -> Self {
        Self {
            chunk: Cell::new(None),
            used: Cell::new(0),
            shares: Cell::new(0),
        }
    }

    #[inline(always)]
    fn carve(&self, size: usize) -> (NonNull<u8>, u16) {
        let chunk = match self.chunk.get() {
            Some(chunk) if self.used.get() + size <= CHUNK => chunk,
            _ => self.renew(),
        };
        let offset = self.used.replace(self.used.get() + size);
        self.shares.set(self.shares.get() + 1);
        prefetch_after(chunk.as_ptr().wrapping_add(offset + size));
        // SAFETY: `offset + size` is within the chunk: checked above, or the chunk is new.
        (unsafe { chunk.add(offset) }, offset as u16)
    }

    #[cold]
    fn renew(&self) -> NonNull<u8> {
        self.retire();
        let chunk = SPARES.pop().map(|spare| spare.0).unwrap_or_else(|| {
            // SAFETY: the layout's size is not zero.
            NonNull::new(unsafe { alloc(LAYOUT) }).unwrap_or_else(|| handle_alloc_error(LAYOUT))
        });
        // SAFETY: the chunk is ours alone, and aligned for `Live`.
        unsafe { chunk.cast().write(Live::new(AtomicUsize::new(SHARES))) };
        self.chunk.set(Some(chunk));
        self.used.set(size_of::<Live>().next_multiple_of(ALIGN));
        chunk
    }

    fn retire(&self) {
        if let Some(chunk) = self.chunk.take() {
            // SAFETY: this gives up the share of the count that was not handed out.
            unsafe { release(chunk, SHARES - self.shares.take()) };
        }
    }
}

impl Drop for Arena {
    fn drop(&mut self) {
        self.retire();
    }
}

/// Frees slots when dropped, with one atomic operation for each run of them in one chunk.
#[derive(Default)]
pub(super) struct Freed(Option<(NonNull<u8>, usize)>);

impl Freed {
    /// # Safety
    /// The pair came from `allocate`, and the caller gives up one share and its use of the slot.
    #[inline]
    pub(super) unsafe fn add(&mut self, slot: NonNull<u8>, offset: u16) {
        // SAFETY: `carve` added this offset to the chunk's address.
        let chunk = unsafe { slot.sub(offset.into()) };
        match &mut self.0 {
            Some((run, slots)) if *run == chunk => *slots += 1,
            _ => *self = Self(Some((chunk, 1))),
        }
    }
}

impl Drop for Freed {
    #[inline]
    fn drop(&mut self) {
        if let Some((chunk, slots)) = self.0 {
            // SAFETY: `add` took over this many shares.
            unsafe { release(chunk, slots) };
        }
    }
}

/// # Safety
/// The caller owns `shares` of the chunk's count, and gives them up.
unsafe fn release(chunk: NonNull<u8>, shares: usize) {
    // SAFETY: the caller's shares keep the chunk alive up to this subtraction.
    let live: &AtomicUsize = unsafe { chunk.cast::<Live>().as_ref() };
    // AcqRel: every use of a slot comes before the chunk's next life.
    if live.fetch_sub(shares, Ordering::AcqRel) == shares && SPARES.push(Spare(chunk)).is_err() {
        // SAFETY: no share is left, and the chunk was allocated with this layout.
        unsafe { dealloc(chunk.as_ptr(), LAYOUT) };
    }
}
